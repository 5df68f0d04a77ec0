"""`Harness` and `AsyncHarness`. Their docstrings and headings make the reference page."""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from pilothouse._log.events import enum_word, payload
from pilothouse.client import AsyncClient, Client
from pilothouse.client._sync import _block_on
from pilothouse.config import Config
from pilothouse.errors import ConfigError
from pilothouse.model import ModelRequest
from pilothouse.plugin import Plugin
from pilothouse.testing._calls import Call, indented, signature
from pilothouse.testing._crashes import Crash
from pilothouse.testing._failures import HarnessError, suggestion
from pilothouse.testing._runtime import Options, Runtime
from pilothouse.testing._script import ANY_AGENT
from pilothouse.testing._setup import load
from pilothouse.tools import Tool
from pilothouse.tools._hooks import defaults_in
from pilothouse.tools._json import to_json_data
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import Event

P = ParamSpec("P")
T = TypeVar("T")

# pytest and unittest then show the test's own line as the place of a failure.
__tracebackhide__ = __unittest = True


class _Base:
    """What needs no event loop."""

    # Making one

    def __init__(
        self,
        subject: object = None,
        /,
        replies: Sequence[object] | Mapping[str, Sequence[object]] = (),
        *,
        config: Config | Path | str | None = None,
        judge: Mapping[str, object] | None = None,
        replace: Mapping[str, object] | None = None,
        tools: Sequence[Tool] = (),
        plugins: Sequence[Plugin] = (),
        workspace: Path | str | None = None,
        crash: Crash | None = None,
        now: datetime | None = None,
        schedules: bool = False,
        own_models: bool = False,
        network: bool = False,
        timeout: float = 30,
    ) -> None:
        """`subject` is an agent of any kind, a list or a mapping of them, or a config or its path.

        `config`, `tools` and `plugins` are those of `Client.embedded`, which also reads `./pilothouse.toml`.
        `replies` is the model's script, or a script for each agent, and `judge` has the judge's answers.
        `replace` maps a tool's name to a result, an exception or a function, which stands in for its body.
        `workspace` is an empty temporary folder by default, and the clock starts at `now`.
        Schedules fire only with `schedules`, so that other tests do not depend on the time of day.
        With `own_models` the agents ask their real models. That, or `network`, lets them open connections.
        `timeout` is how many real seconds the runtime may work without coming to rest.
        """
        options = Options(
            tools, dict(replace or {}), plugins, workspace, own_models, network or own_models, schedules
        )
        started_at = now.timestamp() if now else time.time()
        self._runtime = Runtime(load(subject, config), options, round(started_at * 1000))
        self._timeout = timeout
        for agent, script in replies.items() if isinstance(replies, Mapping) else [(ANY_AGENT, replies)]:
            if not isinstance(script, list | tuple):
                raise TypeError(f"the replies are {script!r:.80}; write replies=[...], even for one")
            self.script(*script, agent=agent)
        self.script_judge(judge or {})
        if crash:
            self._runtime.crashes.append(crash)

    # Scripting

    def script(self, *replies: object, agent: str = "") -> None:
        """Adds replies to the script of one agent, or to the script that all others share."""
        if agent and agent not in (agents := self._runtime.config.agents):
            raise ConfigError(
                f"there are replies for {agent!r}, which is no agent; {suggestion(agent, agents)}"
            )
        self._runtime.script.add(agent, replies)

    def script_judge(self, answers: Mapping[str, object]) -> None:
        """Sets or changes the judge's answers, by the name of the question."""
        self._runtime.answers.update(answers)

    def crash_before(self, event: str = "", *, tool: str = "", nth: int = 1) -> None:
        """Kills the runtime just before its nth commit from here on with this type of event, or tool."""
        self._runtime.crashes.append(Crash(False, event, tool, nth))

    def crash_after(self, event: str = "", *, tool: str = "", nth: int = 1) -> None:
        """The same, just after that commit, so that nothing that should follow from it has happened."""
        self._runtime.crashes.append(Crash(True, event, tool, nth))

    def crash_before_effect(self, tool: str) -> None:
        """Kills the runtime when the log says that the tool is about to run, and it has not."""
        self.crash_after("tool/dispatch", tool=tool)

    def crash_after_effect(self, tool: str) -> None:
        """Kills the runtime when the tool has run, and its result is not yet in the log."""
        self.crash_before("tool/result", tool=tool)

    # What happened

    @property
    def calls(self) -> list[Call]:
        """Every call that was asked for, in all sessions, whether or not it ran."""
        return self._runtime.record.listed_calls()

    @property
    def requests(self) -> list[ModelRequest]:
        """What the scripted model was sent, with `model`, `system`, `tools`, `settings` and `messages`."""
        return list(self._runtime.script.requests)

    @property
    def events(self) -> list[Event]:
        """The events of all sessions, in the order of their commits."""
        return list(self._runtime.record.events)

    @property
    def now(self) -> datetime:
        """The runtime's clock. It moves with `advance`, and by a millisecond at each commit."""
        return datetime.fromtimestamp(self._runtime.clock.ms / 1000, UTC)

    @property
    def workspace(self) -> Path:
        """The folder that the tools work in."""
        return self._runtime.workspace

    def assert_called(self, tool: str, /, **arguments: object) -> Call:
        """The tool ran with these arguments, and perhaps others. Returns the last such call."""
        if not (matching := self._that_ran(tool, arguments)):
            raise self._mismatch(f"{signature(tool, arguments)} did not run.")
        return matching[-1]

    def assert_called_once(self, tool: str, /, **arguments: object) -> Call:
        """The tool ran exactly once in all, and with these arguments."""
        call = self.assert_called(tool, **arguments)
        if (runs := sum(each.runs for each in self._that_ran(tool, {}))) > 1:
            raise self._mismatch(f"{tool} ran {runs} times, not once.")
        return call

    def assert_not_called(self, tool: str, /, **arguments: object) -> None:
        """The tool did not run with these arguments. It may have been asked for, and denied or held."""
        if ran := self._that_ran(tool, arguments):
            raise self._mismatch(f"{signature(tool, ran[0].arguments)} ran.")
        if tool not in (known := self._runtime.known_tools()):
            raise HarnessError(f"No tool is called {tool!r}, so this cannot fail; {suggestion(tool, known)}")
        schemas = self._runtime.schemas_of(tool)
        if schemas and all("properties" in each and not each.get("additionalProperties") for each in schemas):
            asked = (each for each in self.calls if each.tool == tool and isinstance(each.arguments, dict))
            keys = {key for each in schemas for key in each["properties"]}
            keys.update(key for call in asked for key in call.arguments)
            for key in sorted(arguments.keys() - keys):
                fix = suggestion(key, sorted(keys))
                raise HarnessError(f"{tool} has no argument {key!r}, so this cannot fail; {fix}")

    def assert_calls(self, *tools: str) -> None:
        """Exactly these tools ran, in this order. A workflow's sleeps, inputs and judgements do not count."""
        ran = tuple(tool for tool in self._runtime.record.runs() if not tool.startswith("flow."))
        if ran != tools:
            raise self._mismatch(f"The tools that ran are {list(ran)}, not {list(tools)}.")

    def _that_ran(self, tool: str, arguments: Mapping[str, object]) -> list[Call]:
        expected = {key: _as_sent(value) for key, value in arguments.items()}
        defaults = {
            key: value for each in self._runtime.schemas_of(tool) for key, value in defaults_in(each).items()
        }
        ran = (call for call in self.calls if call.tool == tool and call.runs)
        return [call for call in ran if call._has(expected, defaults)]

    def _mismatch(self, problem: str) -> HarnessError:
        return self._failure(indented(f"{problem}\nCalls:", self.calls or ["none"]))

    def _failure(self, problem: str) -> HarnessError:
        return HarnessError(f"{problem}\n{self._runtime.record.story()}")

    def _raise_any_error(self) -> None:
        if errors := self._runtime.errors:
            first = errors[0]
            errors.clear()
            if isinstance(first, HarnessError):
                raise self._failure(str(first))
            first.add_note(self._runtime.record.story())
            raise first

    def _unused(self) -> list[str]:
        runtime = self._runtime
        crashes = [each for each in runtime.crashes if not (each.happened_at or each._is_optional)]
        return [
            *runtime.script.unused(),
            *(f"the judge's answer to {name!r}" for name in runtime.answers.unused()),
            *(f"a crash {crash}" for crash in crashes),
        ]

    def _explain(self, error: BaseException) -> None:
        """For a failure of the test's own."""
        for cause in self._runtime.errors[:1]:
            error.add_note(f"Before that: {cause}")
        if not isinstance(error, HarnessError):
            error.add_note(self._runtime.record.story())


def _as_sent(value: object) -> object:
    """A date or a model as JSON has it. One with its own equality, such as `mock.ANY`, stays."""
    if isinstance(value, dict):
        return {key: _as_sent(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_sent(each) for each in value]
    if type(value).__module__.startswith(("unittest.", "_pytest.", "dirty_equals")):
        return value
    try:
        return to_json_data(value)
    except Exception:
        return value


class AsyncHarness(_Base):
    """Runs the session, runner and tools services on the running event loop, within `async with`.

    Each method that acts returns once nothing more will happen until the test acts again, with the current
    session's latest turn. On exit it fails if a reply, a judge's answer or a crash was left unused.
    """

    # The whole API, for what the methods below leave out. It keeps working through a crash.
    client: AsyncClient
    # The current session. Empty until there is one.
    session_id = ""
    _owner: tuple[object, ...] = ()
    _is_open = False

    async def __aenter__(self) -> Self:
        runtime = self._runtime
        await runtime.start()
        self._is_open = True
        self.client = AsyncClient(runtime.address, runtime.keys.user, tls=False, pack_calls=False)
        self.client._connection.pause = self._before_a_retry
        return self

    async def _check_all_was_used(self) -> None:
        self._raise_any_error()
        if self._unused():
            # What the test began through the client may not have got that far yet.
            await self._settle()
        if unused := self._unused():
            raise self._failure(indented("The test ended, and these were never used:", unused))

    async def _before_a_retry(self) -> None:
        await self._runtime.until_up()
        await asyncio.sleep(0.001)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._is_open:
            return
        try:
            if error is None:
                await self._check_all_was_used()
            else:
                self._explain(error)
        finally:
            self._is_open = False
            await self.client.close()
            await self._runtime.stop()

    # Acting

    async def run(
        self,
        /,
        text: str = "",
        *,
        agent: str = "",
        user: str | None = None,
        metadata: Mapping[str, object] | None = None,
        **request: Any,
    ) -> api.Turn:
        """Submits a request. It goes on with the current session, unless it names another owner or agent.

        Other arguments, such as `context`, `images` or `after`, are those of the client's `submit`.
        """
        owner = (agent, user, metadata)
        if not self.session_id or any(
            new and new != old for new, old in zip(owner, self._owner, strict=True)
        ):
            await self.new_session(agent, user=user, metadata=metadata)
        receipt = await self.client.submit(self.session_id, text, **request)
        await self._settle()
        return await self.client.get_turn(self.session_id, receipt.turn_id)

    async def new_session(
        self, agent: str = "", *, user: str | None = None, metadata: Mapping[str, object] | None = None
    ) -> str:
        """Creates a session, makes it the current one, and returns its id."""
        self._require_open()
        self.session_id = await self.client.create_session(agent, user=user, metadata=metadata)
        self._owner = (agent or self._runtime.config.default_agent, user, metadata)
        return self.session_id

    async def wait(self) -> api.Turn:
        """Does nothing but wait. Call it after acting through `client`."""
        await self._settle()
        return await self.client.get_turn(self.session_id, await self._turn_id())

    async def pending(self) -> list[api.PendingAction]:
        """What the current session and its subagents wait for."""
        await self._settle()
        return await self.client.pending(self._current())

    async def approve(self, tool: str = "", *, arguments: Mapping[str, object] | None = None) -> api.Turn:
        """Approves the first call that waits, or the first of this tool. `arguments` replace the model's."""
        request_id = await self._request_id(api.ACTION_KIND_APPROVAL, tool)
        await self.client.respond(self.session_id, request_id, approved=True, arguments=arguments)
        return await self.wait()

    async def deny(self, tool: str = "", *, reason: str = "") -> api.Turn:
        """Denies it. The model reads the `reason`."""
        request_id = await self._request_id(api.ACTION_KIND_APPROVAL, tool)
        await self.client.respond(self.session_id, request_id, approved=False, reason=reason)
        return await self.wait()

    async def respond(self, result: object, *, tool: str = "", is_error: bool = False) -> api.Turn:
        """Gives an external or client tool its result, or a workflow the input that it waits for."""
        request_id = await self._request_id(api.ACTION_KIND_EXTERNAL, tool)
        await self.client.respond(self.session_id, request_id, result=result, is_error=is_error)
        return await self.wait()

    async def reconcile(
        self, result: object = None, *, tool: str = "", run_again: bool = False, is_error: bool = False
    ) -> api.Turn:
        """Settles a call whose outcome a crash left unknown: give its `result`, or `run_again`."""
        request_id = await self._request_id(api.ACTION_KIND_RECONCILE, tool)
        await self.client.reconcile(
            self.session_id,
            request_id,
            reason="a test",
            result=result,
            run_again=run_again,
            is_error=is_error,
        )
        return await self.wait()

    async def steer(self, text: str) -> api.Turn:
        """Corrects the running turn. Keep it running with `hold` in the script."""
        await self.client.steer(self._current(), await self._turn_id(), text)
        return await self.wait()

    async def interrupt(self) -> api.Turn:
        """Stops the running turn."""
        await self.client.interrupt(self._current(), await self._turn_id())
        return await self.wait()

    async def resume(self) -> api.Turn:
        """Continues an interrupted or failed turn."""
        await self.client.resume(self._current(), await self._turn_id())
        return await self.wait()

    async def cancel(self) -> api.Turn:
        """Ends the turn for good."""
        await self.client.cancel(self._current(), await self._turn_id())
        return await self.wait()

    async def release(self) -> api.Turn:
        """Lets the model answer each request that `hold` keeps open."""
        await self._settle()
        if not (held := self._runtime.script.held):
            raise self._failure("No request to the model is held.")
        while held:
            held.popitem()[1].set()
        return await self.wait()

    async def advance(self, seconds: float | timedelta) -> api.Turn:
        """Moves the clock. Timers fire, approvals expire, retries are made and workflows wake, in order."""
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not 0 <= seconds < math.inf:
            raise ValueError(f"the clock cannot move by {seconds} seconds; give a number, 0 or more")
        self._runtime.record.note(f"the clock moves by {seconds:g} s")
        await self._runtime.advance(math.ceil(seconds * 1000), self._settle)
        return await self._latest_turn()

    async def restart(self, subject: object = None, *, config: Config | Path | str | None = None) -> api.Turn:
        """Kills the runtime now and starts it again, with other agents or another config if given."""
        self._require_open()
        await self._runtime.until_up()
        if subject is not None or config is not None:
            self._runtime.config = load(subject, config)
        self._runtime.crash("restart")
        await self._settle()
        return await self._latest_turn()

    async def _latest_turn(self) -> api.Turn:
        """Empty while there is none, as when the session's only request waits for its timer."""
        has_turn = self.session_id and (await self.client.get_session(self.session_id)).turn_id
        return await self.wait() if has_turn else api.Turn()

    def _require_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("the harness is not running; use it within `with` or `async with`")

    def _current(self) -> str:
        if not self.session_id:
            raise HarnessError("There is no session yet; call run() or new_session() first.")
        return self.session_id

    async def _turn_id(self) -> str:
        if turn_id := (await self.client.get_session(self._current())).turn_id:
            return turn_id
        raise HarnessError("The session has no turn yet; call run() first.")

    async def _request_id(self, kind: api.ActionKind.ValueType, tool: str) -> str:
        actions = await self.pending()
        for action in actions:
            if action.kind == kind and tool in ("", action.tool):
                return action.request_id
        waiting = [
            f"{enum_word(api.ActionKind, each.kind)}: {signature(each.tool, payload(each.arguments))}"
            for each in actions
        ]
        problem = f"No {enum_word(api.ActionKind, kind)} action{f' for {tool}' * bool(tool)} is pending."
        raise self._failure(indented(f"{problem} These are:", waiting) if waiting else problem)

    async def _settle(self) -> None:
        self._require_open()
        try:
            async with asyncio.timeout(self._timeout) as limit:
                await self._runtime.settle()
        except TimeoutError:
            if not limit.expired():
                raise
            problem = f"The runtime was still at work after {self._timeout:g} s; if need be, raise timeout=."
            raise self._failure(indented(problem, self._runtime.at_work())) from None
        self._raise_any_error()


def _wait_for(work: Callable[[], Awaitable[T]]) -> T:
    try:
        return _block_on(work)
    except HarnessError as error:
        # The frames between the threads tell the user nothing.
        raise error.with_traceback(None) from None


def _blocking(
    method: Callable[Concatenate[AsyncHarness, P], Awaitable[T]],
) -> "Callable[Concatenate[Harness, P], T]":
    @functools.wraps(method)
    def call(self: "Harness", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait_for(lambda: method(self._async, *args, **kwargs))

    return call


class Harness(_Base):
    """Has the arguments and methods of `AsyncHarness`, and blocks. Use it within `with`."""

    client: Client

    @functools.cached_property
    def _async(self) -> AsyncHarness:
        twin = AsyncHarness.__new__(AsyncHarness)
        twin._runtime, twin._timeout = self._runtime, self._timeout
        return twin

    def __enter__(self) -> Self:
        _wait_for(self._async.__aenter__)
        self.client = Client.__new__(Client)
        self.client.address, self.client._client = self._runtime.address, self._async.client
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _wait_for(lambda: self._async.__aexit__(kind, error, traceback))

    @property
    def session_id(self) -> str:
        return self._async.session_id

    run = _blocking(AsyncHarness.run)
    new_session = _blocking(AsyncHarness.new_session)
    wait = _blocking(AsyncHarness.wait)
    pending = _blocking(AsyncHarness.pending)
    approve = _blocking(AsyncHarness.approve)
    deny = _blocking(AsyncHarness.deny)
    respond = _blocking(AsyncHarness.respond)
    reconcile = _blocking(AsyncHarness.reconcile)
    steer = _blocking(AsyncHarness.steer)
    interrupt = _blocking(AsyncHarness.interrupt)
    resume = _blocking(AsyncHarness.resume)
    cancel = _blocking(AsyncHarness.cancel)
    release = _blocking(AsyncHarness.release)
    advance = _blocking(AsyncHarness.advance)
    restart = _blocking(AsyncHarness.restart)
