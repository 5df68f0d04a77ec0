"""The scratch runtime that a replay runs on, and the way in to a store that no server is serving.

The scratch runtime has the config under test, and shares nothing with a deployment: its stores are in memory,
it has no port, and it sends no webhook, event or span.
"""

import functools
import json
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from pilothouse._common.data_folder import DataFolder
from pilothouse._common.dates import time_note, wait_note
from pilothouse._common.identity import DEFAULT_TENANT, Role
from pilothouse._common.ids import new_runtime_key
from pilothouse._launcher import services
from pilothouse._launcher.hosting import Host, Ports
from pilothouse._launcher.stores import Store
from pilothouse._log.awaits import SLEEP, WAIT_FOR_INPUT
from pilothouse._log.notes import OPENING_NOTES
from pilothouse._server.database import Database, _is_up_to_date
from pilothouse._server.database.memory import MemoryDatabase
from pilothouse._server.grpc_server import Keys, Service
from pilothouse._server.telemetry.spans import untraced
from pilothouse.client import AsyncClient
from pilothouse.config import AgentConfig, ClusterConfig, Config
from pilothouse.config._deployment import AccessConfig, RetentionConfig, TlsConfig
from pilothouse.config._tools import SEPARATOR
from pilothouse.errors import Refused, StartupError
from pilothouse.plugin import Interrupt, Plugin, StepContext
from pilothouse.provider import Provider
from pilothouse.replay._player import Player, RecordedTool
from pilothouse.replay._sources import Source
from pilothouse.replay._workflows import RecordedFlow, as_recorded
from pilothouse.tools import Tool
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_judge.service import JudgeService
from pilothouse_judge.store import MIGRATIONS, copying
from pilothouse_runner.service import RunnerService
from pilothouse_session.service import SessionService
from pilothouse_session.store import MIGRATIONS as SESSION_MIGRATIONS
from pilothouse_tools.recorded import RecordedAnswer

# A deployment waits out an outage for an hour.
_MAX_WAIT_SECONDS = 30
_GRACE_SECONDS = 0.1
# No other process could take over, and a busy event loop must not count as a crash.
_LEASE_SECONDS = 120
_NO_LIMIT = 10**9
_EVENTS_DELETED_AT_ONCE = 500


@dataclass(frozen=True)
class Setup:
    """What is under test, as `Client.embedded` takes it."""

    config: Config
    workspace: Path | str | None = None
    tools: Sequence[Tool] = ()
    plugins: Sequence[Plugin] = ()
    providers: Mapping[str, Provider] | None = None
    # The store of a judge whose heads it is to have.
    heads: str | Path | None = None


class Players(Plugin):
    """Passes what the runner and the tools service ask on to the player of the session."""

    redacts_results = False

    def __init__(self, config: Config) -> None:
        self._workflows = {name for name, agent in config.agents.items() if agent.code.workflow}
        self.by_root: dict[str, Player] = {}
        # By the replayed turn's id, for as long as its player keeps it.
        self.flows: WeakValueDictionary[str, RecordedFlow] = WeakValueDictionary()
        self.client: AsyncClient | None = None
        self.delete: Callable[[Sequence[str]], Awaitable[None]] | None = None
        # By id, how many events each session has that waits to be deleted.
        self._finished: dict[str, int] = {}

    async def discard(self, session: api.Session) -> None:
        """Several go at once, which costs little more than one."""
        self._finished[session.session_id] = session.last_seq
        if sum(self._finished.values()) >= _EVENTS_DELETED_AT_ONCE:
            assert self.delete
            finished, self._finished = self._finished, {}
            await self.delete(list(finished))

    def answer(
        self, root_id: str, agent: str, call: ev.ToolCall, tool: Tool, *, is_hosted: bool
    ) -> RecordedAnswer:
        return self.by_root[root_id].answer(agent, call, tool, is_hosted=is_hosted)

    async def find(self, context: StepContext) -> Player:
        if player := self.by_root.get(context.session_id):
            return player
        assert self.client
        root_id = (await self.client.get_session(context.session_id)).parent.root_session_id
        if root_id not in self.by_root:
            raise Interrupt("the replay of this session is over")
        return self.by_root[root_id]

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> None:
        player = await self.find(context)
        is_root = context.session_id == player.session_id
        if not await player.before_step(context.turn_id, context.step, is_root=is_root):
            raise Interrupt("the record goes no further")
        if context.agent in self._workflows and context.turn_id not in self.flows:
            assert self.client
            parent = (await self.client.get_session(context.session_id)).parent
            if turn := player.recorded_turn(parent.call_id):
                self.flows[context.turn_id] = player.flows[context.turn_id] = RecordedFlow(turn)

    async def execute(
        self, context: StepContext, call: ev.ToolCall, proceed: Callable[[], Awaitable[ev.ToolResult | None]]
    ) -> ev.ToolResult | None:
        flow = self.flows.get(context.turn_id)
        async with flow.in_recorded_order(call) if flow else nullcontext():
            if call.name in (SLEEP, WAIT_FOR_INPUT):
                player = await self.find(context)
                agent = "" if context.session_id == player.session_id else context.agent
                is_timeout = bool(flow and call.name == SLEEP and flow.is_timeout(call))
                if (result := player.end_wait(agent, call, is_timeout=is_timeout)) is not None:
                    return result
            return await proceed()

    async def turn_stopping(self, context: StepContext) -> None:
        if player := self.by_root.get(context.session_id):
            await player.before_completing(context.turn_id)


class Clock(Plugin):
    """Tells the time of the recorded turn, under the name that the runner's own clock has in the log."""

    def __init__(self, config: Config, players: Players) -> None:
        self._zones = {
            name: each.context.time_zone for name, each in config.agents.items() if each.context.time
        }
        self._deciding = {name for name, each in config.agents.items() if each.decision}
        self._players = players

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | None:
        if context.agent in self._deciding and inputs:
            # For its "tomorrow", and so that a yes is as early or as late as it was.
            player = await self._players.find(context)
            wait_ms = player.wait_ms(context.step)
            return time_note(player.said_ms, "UTC") + ("" if wait_ms is None else wait_note(wait_ms))
        if context.agent in self._zones and any(item.kind == ev.INPUT_KIND_REQUEST for item in inputs):
            return time_note((await self._players.find(context)).start_ms, self._zones[context.agent])
        return None


class RecordedNotes(Plugin):
    """Gives a turn the notes that the recorded one started with. The scratch store has none."""

    def __init__(self, config: Config, players: Players) -> None:
        agents = config.agents.items()
        self._agents = {name for name, each in agents if each.memory.enabled and each.memory.opening_tokens}
        self._players = players

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | None:
        if context.agent not in self._agents or context.step > 1:
            return None
        player = await self._players.find(context)
        assert self._players.client
        parent = (await self._players.client.get_session(context.session_id)).parent
        turn = player.recorded_turn(parent.call_id)
        return turn.opening_notes if turn else None


# The log has an input under its plugin's name, and a summary spares the notes by that name.
RecordedNotes.__name__ = OPENING_NOTES


@asynccontextmanager
async def scratch_runtime(
    setup: Setup, players: Players, tenant: str, on_trouble: Callable[[str], None]
) -> AsyncIterator[AsyncClient]:
    """`setup.config` is resolved, and has no remote tools."""
    async with AsyncExitStack() as stack:
        stack.callback(untraced.reset, untraced.set(True))
        # It holds no text of any session: only marks, keys and empty workspaces.
        folder = DataFolder(stack.enter_context(tempfile.TemporaryDirectory(prefix="pilothouse-replay-")))
        keys = _new_keys()
        config = _isolated(setup.config, folder, players)
        host = Host(stack, keys, Ports(grpc=None), config=config, key_database=folder.key_database)
        address, key = host.listening.address, keys.user
        here = {name: [address] for name in ("session", "tools", "judge")}
        config = config.model_copy(update={"cluster": ClusterConfig().model_copy(update=here)})
        tenant = tenant if config.access.multi_tenant else DEFAULT_TENANT
        if tenant != DEFAULT_TENANT:
            key = await _key_for(tenant, folder)
        judge = JudgeService(config, await _judge_store(folder, setup.heads, tenant))
        session = SessionService(
            config,
            MemoryDatabase(folder.database),
            None,
            reclaim=True,
            service_key=keys.service,
            is_scratch=True,
        )
        tools = services.tools(config, keys.service, folder, setup.workspace, setup.tools, players)
        tools.on_trouble(on_trouble)
        own = (players, Clock(setup.config, players), RecordedNotes(setup.config, players))
        runner = RunnerService(config, keys.service, setup.plugins, setup.providers, own)
        await _start(stack, host, [judge, session, tools, runner])
        await host.wait_until(lambda: host.is_ready() and session.has_runner)
        players.delete = functools.partial(session.delete_idle, tenant)
        players.client = await stack.enter_async_context(_client(address, key))
        yield players.client


@asynccontextmanager
async def open_sessions(store: Store) -> AsyncIterator[AsyncClient]:
    """Answers requests and runs no job, so that no config under test can expire, send or run anything."""
    async with AsyncExitStack() as stack:
        if not store.url:
            stack.enter_context(store.folder.exclusively())
        else:
            await _require_up_to_date(store.url)
        keys = _new_keys()
        host = Host(stack, keys, Ports(grpc=None))
        session = services.session(
            Config(), store.sessions, None, reclaim=False, runs_turns=False, runs_jobs=False
        )
        await _start(stack, host, [session])
        yield await stack.enter_async_context(_client(host.listening.address, keys.user))


async def _require_up_to_date(url: str) -> None:
    """The service would migrate it, and the servers of an earlier version could then not start again."""
    database = Database(url)
    try:
        if not await database.read(_is_up_to_date, SESSION_MIGRATIONS):
            raise StartupError(
                f"{database.name} does not have this version's tables, and a replay does not migrate them; "
                "use --server or exports, or run `pilothouse migrate`"
            )
    except Refused:
        raise StartupError(
            f"cannot reach {database.name}: {database.last_failure}; start it, or check the URL"
        ) from None
    finally:
        await database.close()


def _new_keys() -> Keys:
    return Keys(user=new_runtime_key(), service=new_runtime_key())


def _client(address: str, key: str) -> AsyncClient:
    return AsyncClient(address, key, retry_for=0, tls=False, pack_calls=False)


async def _start(stack: AsyncExitStack, host: Host, parts: Sequence[Service]) -> None:
    await host.open(parts)
    for service in parts:
        stack.push_async_callback(service.stop)
        await service.start()


async def _key_for(tenant: str, folder: DataFolder) -> str:
    """Instructions, plugins and dependencies may depend on the tenant."""
    from pilothouse._server.auth.key_store import KeyStore

    store = KeyStore(folder.key_database)
    try:
        return (await store.create("replay", tenant, Role.ADMIN))[1]
    finally:
        await store.aclose()


async def _judge_store(folder: DataFolder, heads: str | Path | None, tenant: str) -> Database:
    scratch = MemoryDatabase(folder.judge_database)
    await scratch.migrate(MIGRATIONS)
    if heads is not None and (isinstance(heads, str) or heads.exists()):
        real = Database(heads)
        try:
            await scratch.write(copying.write_heads, await real.read(copying.read_heads, tenant))
        except Refused:
            raise StartupError(
                f"cannot read the judge's heads in {real.name}; check it, or run `pilothouse migrate`"
            ) from None
        finally:
            await real.close()
    return scratch


def _isolated(config: Config, folder: DataFolder, players: Players) -> Config:
    limits = {"requests_per_second": _NO_LIMIT, "watchers": _NO_LIMIT, "running_turns": None}
    changes = {
        # So that a goal's next round waits for its place among the recorded turns.
        "dispatch": "manual",
        "agents": {name: _for_replay(agent, players) for name, agent in config.agents.items()},
        "models": {
            name: model.model_copy(update={"max_wait": min(model.wait_limit, _MAX_WAIT_SECONDS)})
            for name, model in config.models.items()
        },
        "webhooks": {},
        "retention": RetentionConfig(),
        "tls": TlsConfig(),
        "access": AccessConfig(multi_tenant=config.access.multi_tenant),
        "limits": config.limits.model_copy(update=limits),
        "runtime": config.runtime.model_copy(update={"grace": _GRACE_SECONDS, "lease": _LEASE_SECONDS}),
        "sandbox": config.sandbox.model_copy(update={"sessions_folder": str(folder.path / "sessions")}),
    }
    return config.model_copy(update=changes)


def _for_replay(agent: AgentConfig, players: Players) -> AgentConfig:
    changes: dict[str, object] = {"approval_expiry": None}
    if agent.context.time:
        changes["context"] = agent.context.model_copy(update={"time": False})
    if agent.decision:
        # Every session gets the version under test.
        changes["decision"] = agent.decision.model_copy(update={"rollout": 1})
    agent = agent.model_copy(update=changes)
    if workflow := agent.code.workflow:
        return agent.with_code(replace(agent.code, workflow=as_recorded(workflow, players.flows.get)))
    return agent


async def without_workers(
    setup: Setup, sources: Iterable[Source], notices: dict[str, None], *, lists_mcp: bool
) -> Setup:
    """No worker connects to a replay. A remote tool that no code defines is shown as the record showed it."""
    config = setup.config
    # The tools service refuses anything but a tool, by name.
    given = {name for tool in setup.tools if isinstance(tool, Tool) for name in tool.names}
    of_agents = (tool for agent in config.agents.values() for tool in agent.code.remote_tools)
    tools = {tool.name: tool for tool in of_agents if tool.name not in given}
    defined = given | {name for tool in tools.values() for name in tool.names}
    missing = set(config.tools.remote) - defined
    prefixes = () if lists_mcp else tuple(server + SEPARATOR for server in config.mcp)
    for source in sources:
        if not (missing or prefixes):
            break
        try:
            recording = await source.read()
        except Refused:
            # Its own replay reports that.
            continue
        for events in (recording.events, *recording.children.values()):
            for schema in (each for event in reversed(events) for each in event.request_header.tools):
                if schema.name in missing or (
                    schema.name.startswith(prefixes) and schema.name not in defined
                ):
                    parameters = {**json.loads(schema.parameters or "{}"), "type": "object"}
                    tools[schema.name] = RecordedTool(
                        name=schema.name, description=schema.description, parameters=parameters
                    )
                    missing.discard(schema.name)
                    defined.add(schema.name)
    for name in sorted(missing):
        tools[name] = RecordedTool(name=name, description="", parameters={"type": "object"})
        notices[
            f"No chosen session was shown the remote tool {name}, so it has no description or parameters. "
            "Give its definition with --python."
        ] = None
    changes = {
        "tools": config.tools.model_copy(update={"remote": []}),
        "mcp": config.mcp if lists_mcp else {},
    }
    return replace(setup, config=config.model_copy(update=changes), tools=[*setup.tools, *tools.values()])
