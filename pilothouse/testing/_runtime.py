"""The services under test: starting them, killing them at a commit, and knowing when they are at rest."""

import asyncio
import contextvars
import json
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pilothouse._common.clock import ManualClock, manual_clock
from pilothouse._common.data_folder import DataFolder
from pilothouse._common.ids import new_runtime_key
from pilothouse._launcher import services
from pilothouse._server.auth.authenticator import Authenticator, Keys
from pilothouse._server.crash_suspects import Suspects, own_suspects
from pilothouse._server.grpc_server import RpcServer
from pilothouse._server.local_transport import new_address
from pilothouse._server.telemetry.spans import untraced
from pilothouse.config import Config
from pilothouse.errors import ConfigError
from pilothouse.plugin import Plugin
from pilothouse.testing._calls import Record
from pilothouse.testing._crashes import Crash
from pilothouse.testing._failures import suggestion
from pilothouse.testing._judge import Answers, ScriptedJudge
from pilothouse.testing._network import guard_connections, on_connection
from pilothouse.testing._process import Process, never, outside
from pilothouse.testing._script import Script
from pilothouse.testing._setup import isolate, run_replacement
from pilothouse.testing._store import ScratchDatabase
from pilothouse.tools import Tool, ToolContext
from pilothouse.v1.events_pb2 import Event
from pilothouse_runner.service import RunnerService
from pilothouse_session.service import SessionService
from pilothouse_tools.registry import Registered
from pilothouse_tools.service import RunTool, StandIn, ToolsService

# A tool that ignores its cancellation is killed after this long.
_STOP_SECONDS = 10


@dataclass(frozen=True)
class Options:
    tools: Sequence[Tool]
    replace: Mapping[str, object]
    plugins: Sequence[Plugin]
    workspace: Path | str | None
    own_models: bool
    network: bool
    schedules: bool


@dataclass
class _Life:
    """From one start to its crash or its stop."""

    process: Process
    stack: AsyncExitStack
    server: RpcServer | None = None
    session: SessionService | None = None
    tools: ToolsService | None = None


class Runtime:
    def __init__(self, config: Config, options: Options, now_ms: int) -> None:
        self.config = config
        self.options = options
        self.address = new_address()
        self.keys = Keys(user=new_runtime_key(), service=new_runtime_key())
        self.clock = ManualClock(now_ms)
        # What went wrong inside, until it is raised in the test.
        self.errors: list[BaseException] = []
        self.crashes: list[Crash] = []
        self.record = Record(self._agent_of)
        self.script = Script(self._agent_of, self.fail, self._note_change)
        self.answers = Answers(self.fail)
        self.life: _Life | None = None
        self._changed = asyncio.Event()
        # Calls of tools that run on threads.
        self._unstoppable: dict[asyncio.Task[object], str] = {}

    async def start(self) -> None:
        self._context, self._loop = contextvars.copy_context(), asyncio.get_running_loop()
        if not self.options.network:
            guard_connections(self._loop)
        self._folder = Path(tempfile.mkdtemp(prefix="pilothouse-test-")).resolve()
        self.data = DataFolder(self._folder / "data")
        self.data.create()
        self.workspace = Path(self.options.workspace or self._folder / "workspace")
        if not self.options.workspace:
            self.workspace.mkdir()
        self._database = ScratchDatabase(self.data.database, self._at_commit)
        self._starting = outside(self._begin_life(), self._context)
        try:
            await self.until_up()
        except BaseException:
            await self.stop()
            raise

    async def _begin_life(self) -> None:
        # Nothing can stop a thread, so a crash counts as having come just after its function ended.
        while self._on_threads():
            await asyncio.sleep(0.001)
        await self._until_disconnected()
        suspects = Suspects()

        def prepare() -> None:
            manual_clock.set(self.clock)
            own_suspects.set(suspects)
            untraced.set(True)
            on_connection.set(None if self.options.network else self._fail_from_any_thread)

        life = self.life = _Life(Process(prepare), AsyncExitStack())
        await _unless_killed(life.process.spawn(self._serve(life)))

    async def _until_disconnected(self) -> None:
        if self.life and (holders := self.life.process.holders):
            await asyncio.wait(holders, timeout=_STOP_SECONDS)

    def _on_threads(self) -> list[str]:
        others = ["a function"] if self.life and self.life.process.threads else []
        return [*self._unstoppable.values(), *others]

    async def _serve(self, life: _Life) -> None:
        options, stack, key = self.options, life.stack, self.keys.service
        isolated = isolate(
            self.config, self.address, options.tools, self.script, own_models=options.own_models
        )
        config = isolated.config
        authenticator = Authenticator(self.keys, config, self.data.key_database)
        stack.push_async_callback(authenticator.close)
        server = life.server = RpcServer(authenticator, self.address, None)
        stack.push_async_callback(server.stop)
        session = life.session = SessionService(
            config,
            self._database,
            None,
            reclaim=True,
            service_key=key,
            fires_schedules=self.options.schedules,
        )
        tools = life.tools = services.tools(config, key, self.data, self.workspace, isolated.tools)
        tools.intercept(self._run_tool)
        runner = RunnerService(config, key, options.plugins, isolated.providers)
        # Its other RPCs answer UNIMPLEMENTED.
        judge = ScriptedJudge(config, self.answers, self._agent_of)  # type: ignore[abstract]
        await server.start([judge, session, tools, runner])
        for service in (session, tools):
            stack.push_async_callback(service.stop)
            await service.start()
        # Before any turn can run. A misspelt name would leave the real tool in place.
        await self._check_replacements(tools)
        stack.push_async_callback(runner.stop)
        await runner.start()
        while not (tools.ready and runner.ready and session.has_runner):
            await asyncio.sleep(0)

    async def _check_replacements(self, tools: ToolsService) -> None:
        if self.options.replace:
            known = await tools.runnable_tools()
            for name in self.options.replace:
                if name not in known and not self._has_unlisted_tools():
                    raise ConfigError(
                        f"replace names {name!r}, which is not a tool that runs; {suggestion(name, known)}"
                    )

    def _has_unlisted_tools(self) -> bool:
        """A hosted agent may learn of some only as it runs."""
        return any(
            each.code.hosted and each.code.hosted.has_unlisted_tools for each in self.config.agents.values()
        )

    def _listed_tools(self) -> Mapping[str, Registered]:
        return self.life.tools.tools_by_name() if self.life and self.life.tools else {}

    def schemas_of(self, tool: str) -> list[dict[str, Any]]:
        """Of its arguments. Agents may have different tools of one name."""
        shown = [json.loads(each or "{}") for each in sorted(self.record.shown_tools.get(tool, ()))]
        listed = self._listed_tools().get(tool)
        return [*shown, listed.tool.parameters] if listed else shown

    def known_tools(self) -> list[str]:
        return sorted(
            {
                *self._listed_tools(),
                *self.record.shown_tools,
                *(call.tool for call in self.record.calls.values()),
            }
        )

    async def until_up(self) -> _Life:
        """Raises what kept it from starting."""
        while True:
            starting = self._starting
            await asyncio.shield(starting)
            if starting is self._starting:
                assert self.life
                return self.life

    def crash(self, note: str) -> None:
        """Kills it at once, and starts it again."""
        self._kill()
        self.record.note(note)
        self.script.on_crash()
        self._starting = outside(self._begin_life(), self._context)
        self._note_change()

    def _kill(self) -> None:
        if life := self.life:
            life.process.kill()
            if life.server and life.server.local:
                life.server.local.disconnect()

    async def stop(self) -> None:
        self.crashes = []
        self._starting.cancel()
        try:
            if (life := self.life) and not life.process.is_dead:
                await _unless_killed(life.process.spawn(life.stack.aclose()), _STOP_SECONDS)
        finally:
            self._kill()
            self._database.dispose()
            shutil.rmtree(self._folder, ignore_errors=True)
        await self._until_disconnected()

    def fail(self, error: BaseException) -> None:
        self.errors.append(error)
        self._note_change()

    def _fail_from_any_thread(self, error: BaseException) -> None:
        self.errors.append(error)
        self._loop.call_soon_threadsafe(self._note_change)

    def _note_change(self) -> None:
        self._changed.set()

    def _agent_of(self, session_id: str) -> str:
        return self._database.agent_of(session_id)

    async def _at_commit(self, events: Sequence[Event], is_made: bool) -> None:
        if is_made:
            # So that what happens later has a later time.
            self.clock.ms += 1
            for event in events:
                self.record.add(event)
            self.script.on_commit(events)
            self._note_change()
        due = [
            each
            for each in self.crashes
            if each.after == is_made and each._is_due(events, self.record.tool_of)
        ]
        if due:
            self.crash(f"crash {due[0]}")
            await never()

    async def _run_tool(
        self, run: RunTool, tool: Tool, arguments: dict[str, Any], context: ToolContext
    ) -> object:
        self.record.count_run(context.call_id)
        if tool.name in self.options.replace:
            return StandIn(await run_replacement(self.options.replace[tool.name], tool, arguments, context))
        # One that is not listed may be an MCP server's, and could not end without the tasks that are killed.
        if tool.stoppable or tool.name not in self._listed_tools():
            return await run(tool, arguments, context)
        task = outside(run(tool, arguments, context), contextvars.copy_context())
        self._unstoppable[task] = tool.name
        task.add_done_callback(self._unstoppable.pop)
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    async def settle(self) -> None:
        """Returns when nothing more will happen until the test acts, or when something has gone wrong."""
        swept_at = None
        while not self.errors:
            life = await self.until_up()
            await life.process.until_idle()
            self._changed.clear()
            if life.process.is_dead or self.errors:
                swept_at = None
            elif self.at_work():
                await self._changed.wait()
            elif swept_at == len(self.record.events):
                return
            else:
                assert life.session
                swept_at = len(self.record.events)
                await _unless_killed(life.process.spawn(life.session.sweep()))

    def at_work(self) -> list[str]:
        """A line for each session that is."""
        if self.life and self.life.process.is_dead:
            return [f"{name} runs on a thread, which a crash cannot stop" for name in self._on_threads()]
        return [
            f"{state.agent} is in " + (", ".join(call.name for call in state.calls) or "a step")
            for state in self._database.working_sessions()
            if state.session_id not in self.script.held
        ]

    async def advance(self, milliseconds: int, settle: Callable[[], Awaitable[None]]) -> None:
        """Stops at each deadline on the way, since what happens at one may set the next."""
        await settle()
        while milliseconds > 0:
            due_ms = self._database.next_due_ms(self.clock.ms)
            jump = milliseconds if due_ms is None else min(milliseconds, due_ms - self.clock.ms)
            self.clock.ms += jump
            milliseconds -= jump
            await settle()


async def _unless_killed(task: asyncio.Task[Any], seconds: float | None = None) -> None:
    await asyncio.wait([task], timeout=seconds)
    if task.done() and not task.cancelled():
        task.result()
