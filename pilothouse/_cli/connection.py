"""Connects a command to a server, or to a runtime started in this process, and finds its session."""

import json
import shlex
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pilothouse._cli.options import Setup, Target
from pilothouse._cli.render.output import Output
from pilothouse._common.data_folder import API_KEY_VARIABLE, DataFolder
from pilothouse._common.ids import is_session_id
from pilothouse._common.text import checked_address
from pilothouse.errors import ConfigError, Refused, invalid
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

if TYPE_CHECKING:
    from pilothouse._launcher.discovery import ResolvedConfig
    from pilothouse._launcher.embedded import Runtime
    from pilothouse._launcher.stores import Store
    from pilothouse.client import AsyncClient


@dataclass(frozen=True)
class Deployment:
    client: "AsyncClient"
    # None with a server, where turns run no matter what this process does.
    runtime: "Runtime | None"


@asynccontextmanager
async def connect(
    target: Target, *, run_turns: bool = False, needs_default: bool = False, read_only: bool = False
) -> AsyncIterator[Deployment]:
    from pilothouse.client import AsyncClient

    if running := running_client(target):
        async with running as client:
            await _warn_of_stale_config(client)
            yield Deployment(client, None)
        return

    from pilothouse._launcher.embedded import open_runtime
    from pilothouse.config import find_config

    store = store_of(target, for_sessions=True)
    opening = open_runtime(
        find_config(target.config),
        store,
        workspace=target.workspace,
        run_turns=run_turns,
        needs_default=needs_default,
        read_only=read_only,
    )
    async with (
        opening as runtime,
        AsyncClient(runtime.listening.address, runtime.listening.api_key, tls=False) as client,
    ):
        if runtime.notice:
            Output().notice(runtime.notice, "yellow")
        runtime.on_mcp_problem(lambda text: Output().notice(text, "yellow"))
        # On PostgreSQL, a command that runs no turn leaves them to the processes that do.
        yield Deployment(client, None if store.url and not run_turns else runtime)


@asynccontextmanager
async def judge_client(target: Target) -> AsyncIterator["AsyncClient"]:
    """With no server it starts only the judge, which works while another process has the data folder."""
    if running := running_client(target):
        async with running as client:
            yield client
        return

    from pilothouse._launcher.embedded import embedded_judge
    from pilothouse.client import AsyncClient
    from pilothouse.config import find_config

    url = store_of(target, for_sessions=True).url
    async with (
        embedded_judge(find_config(target.config), data_dir=target.data_dir, database_url=url) as listening,
        # The judge is in this process, so retrying would not bring it back.
        AsyncClient(listening.address, listening.api_key, retry_for=0, tls=False) as client,
    ):
        yield client


def running_client(target: Target) -> "AsyncClient | None":
    """For --server, or else for a process that serves the data folder's PostgreSQL store."""
    if target.server is not None:
        return server_client(target, target.server)
    from pilothouse.client import AsyncClient

    address = _running_address(target)
    return AsyncClient(address, _key(target, address), tls=False) if address else None


def _running_address(target: Target) -> str | None:
    from pilothouse._launcher.stores import find_process
    from pilothouse.config import find_config

    folder = DataFolder(target.data_dir)
    return find_process(lambda: find_config(target.config), folder, target.database_url)


async def _warn_of_stale_config(client: "AsyncClient") -> None:
    try:
        reply = await client._call(client._sessions.ListAgents, api.ListAgentsRequest())
    except Refused as refused:
        # The command would only wait as long again. Any other refusal is its own to meet.
        if refused.retryable:
            raise
    else:
        if names := ", ".join(reply.changed_files):
            Output().notice(
                f"{names} changed, but the server still runs the earlier version. "
                "Restart it, or run `pilothouse up --reload`.",
                "yellow",
            )


def store_of(setup: Setup, *, for_sessions: bool = False) -> "Store":
    """It tells the person if their sessions may be elsewhere."""
    store = _find_store(setup, for_sessions=for_sessions)
    if store.notice:
        Output().notice(store.notice, "yellow")
    return store


def _find_store(setup: Setup, *, for_sessions: bool) -> "Store":
    from pilothouse._launcher.stores import find_store
    from pilothouse.config import find_config

    config, folder = find_config(setup.config), DataFolder(setup.data_dir)
    return find_store(config, folder, setup.database_url, for_sessions=for_sessions)


def server_client(target: Target, server: str) -> "AsyncClient":
    from pilothouse.client import AsyncClient

    return AsyncClient(_address(server), _key(target, server))


def is_empty(target: Target) -> bool:
    """Whether there can be no session, so that nothing need be started or created to say so."""
    if target.server is not None or DataFolder(target.data_dir).database.exists() or _running_address(target):
        return False
    return not _find_store(target, for_sessions=True).url


def _address(server: str) -> str:
    try:
        return checked_address(server)
    except ValueError as error:
        raise invalid(f"--server {server!r} is not an address", str(error)) from None


def _without_password(url: str) -> str:
    from pilothouse._common.redaction import keep_url_secret, redact

    keep_url_secret(url)
    return redact(url)


def _key(target: Target, server: str) -> str:
    folder = DataFolder(target.data_dir)
    if key := folder.find_key(API_KEY_VARIABLE):
        return key
    raise ConfigError(
        f"there is no key for {server} in {folder.path}; "
        f"set {API_KEY_VARIABLE}, or pass the server's --data-dir"
    )


@contextmanager
def ignoring(reason: errors_pb2.RefusalReason.ValueType) -> Iterator[None]:
    """Suppresses a refusal that has this reason."""
    try:
        yield
    except Refused as refused:
        if refused.reason != reason:
            raise


class OpenSession:
    """The session that a command works on."""

    def __init__(self, target: Target, deployment: Deployment, found: api.Session) -> None:
        self.client = deployment.client
        self.id = found.session_id
        # As it stood before the command did anything.
        self.initial = found
        self.is_embedded = deployment.runtime is not None
        self._target = target
        self._deployment = deployment
        self._runtime = deployment.runtime

    @property
    def label(self) -> str:
        """Its name, or its id if a command line could not take the name."""
        name = self.initial.name
        return name if name and not name.startswith("-") else self.id

    def command(self, *words: str) -> str:
        """A command line for the same deployment."""
        target = self._target
        given = {
            "--config": target.config,
            "--data-dir": target.data_dir,
            "--database-url": target.database_url and _without_password(target.database_url),
            "--workspace": target.workspace,
            "--server": target.server,
        }
        options = [str(word) for flag, value in given.items() if value for word in (flag, value)]
        return shlex.join(["pilothouse", *words, *options])

    async def other(self, session_id: str) -> "OpenSession":
        return OpenSession(self._target, self._deployment, await self.client.get_session(session_id))

    async def root_if_embedded(self) -> "OpenSession":
        """Answering a child continues its ancestors too. If they run here, the command must follow them."""
        is_child = self.is_embedded and self.initial.parent.session_id
        return await self.other(self.initial.parent.root_session_id) if is_child else self

    async def child_agent(self, action: api.PendingAction) -> str:
        """The agent of the descendant that made the call. Empty if this session did."""
        if action.session_id in ("", self.id):
            return ""
        return (await self.client.get_session(action.session_id)).agent

    async def begin_turns(self) -> None:
        """Runs only this session and its children. Others would get the wrong workspace, and be cut short."""
        if self._runtime:
            await self._runtime.begin_turns(self.id)

    async def require_tool(self, request_id: str) -> None:
        """Refuses to let a call run in a process that lacks its tool, since that would use up the answer."""
        if not (runtime := self._runtime):
            return
        for action in await self.client.pending(self.id):
            if action.request_id != request_id:
                continue
            agent = await self.child_agent(action) or self.initial.agent
            if not runtime.offers_tool(agent, action.tool):
                raise ConfigError(
                    f"this config does not give {agent} the tool {action.tool}; answer from the "
                    "program that has it, or pass its --config or --server"
                )

    async def state(self) -> api.Session:
        return await self.client.get_session(self.id)

    def turn_id(self, given: str = "") -> str:
        """The given turn, or else the current one."""
        if turn_id := given or self.initial.turn_id:
            return turn_id
        message = f"session {self.label!r} has no turn yet"
        raise Refused(errors_pb2.REFUSAL_REASON_UNKNOWN_TURN, message, "submit one")

    async def awaits_start(self, turn: api.Turn) -> bool:
        """Whether manual dispatch keeps the turn, or one ahead of it, in the queue."""
        if turn.status != ev.TURN_STATUS_QUEUED or not (queue := list((await self.state()).queued_turn_ids)):
            return False
        first = await self.client.get_turn(self.id, queue[0])
        ahead = queue[: queue.index(turn.turn_id) + 1] if turn.turn_id in queue else []
        unreleased: set[int] = set()
        for event in await self.client.events(self.id, first.input_seq - 1):
            splice = event.inbox_spliced
            if splice.accepted.manual and event.turn_id in ahead:
                unreleased.add(event.seq)
            unreleased -= {*splice.released_seqs, *splice.discarded_seqs, splice.replaced_seq}
        return bool(unreleased)

    async def interrupt_if_running(self, turn_id: str) -> None:
        with ignoring(errors_pb2.REFUSAL_REASON_WRONG_STATUS):
            await self.client.interrupt(self.id, turn_id)

    async def descendants(self, session_id: str = "") -> list[api.Session]:
        """In the order that they started, each followed by its own."""
        found: list[api.Session] = []
        for child in reversed([each async for each in self.client.list_children(session_id or self.id)]):
            found += [child, *await self.descendants(child.session_id)]
        return found

    async def until_settled(self, action: api.PendingAction, after: int) -> None:
        """Returns when someone else answers the action, or it expires or is cancelled."""
        async with aclosing(self.client.watch(self.id, after)) as events:
            async for event in events:
                settled = (event.approval_decided, event.tool_reconciled, event.tool_result)
                if any(body.call_id == action.call_id for body in settled):
                    return
                if event.HasField("child_report") or event.HasField("child_end"):
                    pending = await self.client.pending(self.id)
                    if all(each.request_id != action.request_id for each in pending):
                        return


@asynccontextmanager
async def existing_session(
    target: Target, name: str, *, run_turns: bool = False
) -> AsyncIterator[OpenSession]:
    if is_empty(target):
        raise Refused(
            errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION,
            f"there is no session {name!r}, since {DataFolder(target.data_dir).path} holds none",
            "check --data-dir, or pass --server",
        )
    async with connect(target, run_turns=run_turns) as deployment:
        found = await deployment.client.get_session(name)
        if deployment.runtime:
            deployment.runtime.resolved.require_model(found.agent)
        yield OpenSession(target, deployment, found)


@asynccontextmanager
async def find_or_create_session(
    target: Target,
    name: str,
    agent: str,
    *,
    user: str | None = None,
    metadata: Mapping[str, object] | None = None,
    idempotency_key: str = "",
    run_turns: bool = False,
) -> AsyncIterator[OpenSession]:
    """The session with this id or name. A new name, or none, creates one."""
    if is_session_id(name):
        async with existing_session(target, name, run_turns=run_turns) as session:
            if agent not in ("", session.initial.agent):
                raise invalid(
                    f"session {name} belongs to the agent {session.initial.agent!r}", "leave --agent out"
                )
            _require_owner(session.initial, user, metadata)
            yield session
        return
    async with connect(target, run_turns=run_turns, needs_default=not agent) as deployment:
        if deployment.runtime and (resolved := deployment.runtime.resolved).no_model:
            await _check_without_a_model(deployment.client, resolved, name, agent, run_turns=run_turns)
        # With no name to find it by, only the key can lead a repeat to the same session.
        key = "" if name else idempotency_key
        is_new = not (name and await _find(deployment.client, name))
        session_id = await deployment.client.create_session(
            agent, name=name, user=user, metadata=metadata, idempotency_key=key
        )
        session = OpenSession(target, deployment, await deployment.client.get_session(session_id))
        _require_owner(session.initial, user, metadata)
        try:
            yield session
        except Refused as refused:
            if is_new and refused.reason == errors_pb2.REFUSAL_REASON_INVALID:
                await _delete_if_unused(session)
            raise


def _require_owner(found: api.Session, user: str | None, metadata: Mapping[str, object] | None) -> None:
    if user not in (None, found.user):
        raise invalid(f"session {found.session_id} is not this user's", "leave --user out")
    if metadata not in (None, json.loads(found.metadata or "{}")):
        raise invalid(f"session {found.session_id} has other metadata, for good", "leave --metadata out")


async def _find(client: "AsyncClient", name: str) -> api.Session | None:
    with ignoring(errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION):
        return await client.get_session(name)
    return None


async def _delete_if_unused(session: OpenSession) -> None:
    """It stays if the caller's role may not delete."""
    with suppress(Refused):
        if not ((await session.state()).turn_id or await session.client.inputs(session.id)):
            await session.client.delete_session(session.id)


async def _check_without_a_model(
    client: "AsyncClient", resolved: "ResolvedConfig", name: str, agent: str, *, run_turns: bool
) -> None:
    """Before anything is stored, refuses an agent that needs a model, or says that `support` will answer."""
    from pilothouse._launcher.discovery import NO_MODEL_NOTICE

    if name and not agent and (found := await _find(client, name)):
        agent = found.agent
    if run_turns:
        resolved.require_model(agent)
    if resolved.fell_back_to_support and not agent:
        Output().notice(NO_MODEL_NOTICE, "yellow")
