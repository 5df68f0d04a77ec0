"""Runs a replay: several sessions at once, each compared and saved as soon as it is done."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.ids import mint_replay_id
from pilothouse._common.limits import (
    MAX_COMPARISON_BYTES,
    MAX_COMPARISONS_AT_ONCE,
    MAX_NAME_LENGTH,
    MAX_REASON_BYTES,
)
from pilothouse._common.redaction import loggable
from pilothouse._launcher.discovery import resolve_config
from pilothouse.client import AsyncClient
from pilothouse.config import Config
from pilothouse.errors import ConfigError, Refused, invalid
from pilothouse.replay._checks import Check, Judge
from pilothouse.replay._comparing import ANSWER, Played, compare_turn, conclude, within_limit
from pilothouse.replay._matching import Keys
from pilothouse.replay._player import NotCompared, Player
from pilothouse.replay._report import Limits, Report
from pilothouse.replay._runtime import Players, Setup, scratch_runtime, without_workers
from pilothouse.replay._sources import Source
from pilothouse.v1 import replays_pb2 as pb
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_SESSION
from pilothouse.v1.replays_pb2_grpc import ReplayServiceStub

# With the model down, every session would wait out its retries.
_ERRORS_IN_A_ROW = 8
_TITLE_LENGTH = 80
_MAX_CONCURRENCY = 1000


@dataclass(frozen=True)
class Options:
    """`replay` says what each means."""

    limits: Limits
    checks: Sequence[Check]
    ignore: Sequence[str]
    with_agent: str
    concurrency: int
    timeout: float
    run_ask_if: bool
    mcp: bool
    save: bool
    name: str

    def __post_init__(self) -> None:
        if not 1 <= self.concurrency <= _MAX_CONCURRENCY:
            raise invalid(f"the concurrency is {self.concurrency!r}", f"give 1 to {_MAX_CONCURRENCY}")
        if not self.timeout > 0:
            raise invalid(f"the timeout is {self.timeout!r}", "give seconds, above 0")
        if len(self.name) > MAX_NAME_LENGTH or not self.name.isprintable():
            raise invalid("the name is not valid", f"use at most {MAX_NAME_LENGTH} printable characters")


class Replayer:
    def __init__(
        self, setup: Setup, options: Options, sources: Sequence[Source], client: AsyncClient | None
    ) -> None:
        """`client` is the deployment's, which some of the sources are in."""
        self._setup = setup
        self._options = options
        self._sources = sources
        self._client = client
        self._keys = Keys(options.ignore)
        path = setup.config.path
        self.replay = pb.Replay(
            replay_id=mint_replay_id(),
            name=options.name or (path.name if path else ""),
            sessions=len(sources),
        )
        self.replay.create_time.GetCurrentTime()
        # In order, and each once.
        self._notices: dict[str, None] = {}
        self._assumed_hooks: set[str] = set()
        self._done: dict[str, pb.SessionComparison] = {}
        self._errors_in_a_row = 0
        self.saver = Saver(client if options.save else None, self.replay, self._notices)

    async def run(self, on_session: Callable[[pb.SessionComparison], None]) -> None:
        """If it is cancelled, what is done is still saved, and is in the report."""
        if not self._sources:
            return
        setup, options = await self._prepare(), self._options
        players = Players(setup.config)
        tenant = (await self._client.who_am_i()).tenant if self._client else DEFAULT_TENANT
        try:
            async with scratch_runtime(setup, players, tenant, self._note_trouble) as scratch:
                judge = Judge(scratch, options.checks, self._notices)
                await judge.try_out()
                waiting = iter(self._sources)

                async def work() -> None:
                    for source in waiting:
                        if self._errors_in_a_row >= _ERRORS_IN_A_ROW:
                            return
                        comparison = await self._compare(source, setup, scratch, players, judge)
                        self._done[source.session_id] = comparison
                        if source.is_stored:
                            self.saver.add(comparison)
                        on_session(comparison)

                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(options.concurrency, len(self._sources))):
                        workers.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            await self.saver.finish()

    def report(self) -> Report:
        sessions = [self._done[each.session_id] for each in self._sources if each.session_id in self._done]
        stopped, notices = "", list(self._notices)
        if len(sessions) < len(self._sources):
            stopped = f"it stopped after {len(sessions):,} of {len(self._sources):,} sessions"
            if self._errors_in_a_row >= _ERRORS_IN_A_ROW:
                stopped += f", as {_ERRORS_IN_A_ROW} in a row could not be compared"
        if names := ", ".join(sorted(self._assumed_hooks)):
            notices.append(
                f"Whether a call of {names} itself asks for approval was taken from the record. "
                "To test a change of that, pass --run-ask-if."
            )
        notices += _ignored_in_vain(self._options.ignore, sessions)
        labels = {each.session_id: each.label for each in self._sources}
        return Report(self.replay, sessions, self._options.limits, notices, stopped, labels)

    async def _prepare(self) -> Setup:
        """Raises ConfigError for what would keep every session from running."""
        setup, agent = self._setup, self._options.with_agent
        resolved = await resolve_config(setup.config, setup.providers or {}, may_fall_back=False)
        if agent and agent not in resolved.config.agents:
            raise ConfigError(
                f"the config has no agent {agent!r}; use one of: {', '.join(setup.config.agents)}"
            )
        for name in {agent} if agent else {each.agent for each in self._sources}:
            resolved.require_model(name)
        _refuse_remote_tools(resolved.config)
        setup = replace(setup, config=resolved.config)
        return await without_workers(setup, self._sources, self._notices, lists_mcp=self._options.mcp)

    def _note_trouble(self, trouble: str) -> None:
        self._notices[f"{trouble.rstrip('.')}. To take MCP tools from the record, pass --no-mcp."] = None

    async def _compare(
        self, source: Source, setup: Setup, scratch: AsyncClient, players: Players, judge: Judge
    ) -> pb.SessionComparison:
        options, agent = self._options, self._options.with_agent or source.agent
        comparison = pb.SessionComparison(session_id=source.session_id, agent=source.agent)
        if agent not in setup.config.agents:
            comparison.error = (
                f"The config has no agent {agent!r}. Add it, or name another with --with-agent."
            )
            conclude(comparison, options.limits.fail_on)
            return comparison
        played: list[Played] = []
        try:
            recording = await source.read()
            comparison.child_session_ids.extend(recording.children)
            player = Player(
                scratch,
                players.by_root,
                players.discard,
                recording,
                agent,
                self._keys,
                runs_ask_if=options.run_ask_if,
            )
            played = player.played
            try:
                await player.play(options.timeout)
            finally:
                self._assumed_hooks |= player.assumed_hooks
                await player.close()
        except (NotCompared, Refused) as error:
            if not played and isinstance(error, Refused) and error.reason == REFUSAL_REASON_UNKNOWN_SESSION:
                comparison.verdict, comparison.error = pb.REPLAY_VERDICT_SKIPPED, "It has been deleted."
                return comparison
            comparison.error = _sentence(error)
        comparison.turns.extend(compare_turn(each, self._keys) for each in played)
        try:
            for turn in comparison.turns:
                await judge.check(turn, comparison.session_id)
        except Refused as refused:
            comparison.error = comparison.error or _sentence(f"a check got no answer: {refused}")
        if comparison.turns:
            comparison.title = " ".join(comparison.turns[0].request[: 4 * _TITLE_LENGTH].split())[
                :_TITLE_LENGTH
            ]
        self._notices.update(dict.fromkeys(_untested(played)))
        self._errors_in_a_row = self._errors_in_a_row + 1 if comparison.error else 0
        conclude(comparison, options.limits.fail_on)
        return comparison


def _refuse_remote_tools(config: Config) -> None:
    """Anthropic calls these servers' tools itself, within the request, where no record can answer."""
    for kind, tables in (("agent", config.agents), ("model", config.models)):
        for name, table in tables.items():
            if table.settings.get("mcp_servers"):
                raise ConfigError(
                    f"the {kind} {name} has mcp_servers in its settings, so its provider would run their "
                    "tools again; declare the servers under [mcp]"
                )


def _ignored_in_vain(ignored: Iterable[str], sessions: Iterable[pb.SessionComparison]) -> Iterator[str]:
    calls = (call for session in sessions for turn in session.turns for call in turn.calls)
    tools = {ANSWER, *(side.tool for call in calls for side in (call.old, call.new))}
    for each in ignored:
        if (tool := each.rpartition(".")[0]) and not any(fnmatchcase(name, tool) for name in tools):
            yield f"--ignore {each} had no effect, as no tool called {tool} was used. Check its spelling."


def _sentence(error: object) -> str:
    text = loggable(str(error), MAX_REASON_BYTES).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


def _untested(played: Iterable[Played]) -> Iterator[str]:
    for old, new in ((each.old, each.new) for each in played if each.old and each.new):
        if any(call.child_id and not call.child for call in old.calls):
            yield (
                "Some subagents were not replayed, and their recorded answers were used. They were stopped, "
                "or ran before their parent was forked or imported."
            )
        if any(is_taught and new.taught.get(question) is False for question, is_taught in old.taught.items()):
            yield (
                "A gate was answered by a taught head in the record, and not in the replay. Heads come from "
                "the data folder, or from --database-url."
            )


class Saver:
    """Sends comparisons to the deployment in the background, as many at once as are waiting."""

    def __init__(self, client: AsyncClient | None, replay: pb.Replay, notices: dict[str, None]) -> None:
        self._client = client
        self._replay = replay
        self._notices = notices
        self._waiting: list[pb.SessionComparison] = []
        self._task: asyncio.Task[None] | None = None
        self.saved = 0

    def add(self, comparison: pb.SessionComparison) -> None:
        if self._client:
            self._waiting.append(within_limit(comparison))
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._save(self._client))

    async def finish(self) -> None:
        if self._task:
            await self._task

    async def _save(self, client: AsyncClient) -> None:
        replay, method = self._replay, ReplayServiceStub(client._connection.channel).SaveComparisons
        while self._waiting:
            request = pb.SaveComparisonsRequest(
                replay_id=replay.replay_id, name=replay.name, sessions=replay.sessions
            )
            size = 0
            while (
                self._waiting
                and size < MAX_COMPARISON_BYTES
                and len(request.comparisons) < MAX_COMPARISONS_AT_ONCE
            ):
                request.comparisons.append(self._waiting.pop())
                size += request.comparisons[-1].ByteSize()
            try:
                self.saved += (await client._call(method, request)).saved
            except Refused as refused:
                self._notices[_sentence(f"the report was not saved for the console: {refused}")] = None
                self._client, self._waiting = None, []
