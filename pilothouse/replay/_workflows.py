"""Gives a replayed workflow what the recorded one had besides results: its ids, chance, clock and races."""

import asyncio
import functools
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from pilothouse._log.approvals import canonical_arguments
from pilothouse._log.awaits import DECIDE, SLEEP, WAIT_FOR_INPUT, Outcome
from pilothouse._log.events import payload
from pilothouse._workflows import Flow
from pilothouse.config._agents import DELEGATE
from pilothouse.config._code import WorkflowCode
from pilothouse.replay._turns import Call, Turn
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.workflow.execution import Execution

# If no call ends for this long, the one that the others wait for is taken never to come.
_PATIENCE_SECONDS = 5
# While a child session or the judge is at work, which takes real time.
_LONG_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.01
_WAITS = (SLEEP, WAIT_FOR_INPUT)


class RecordedFlow:
    """One turn of a workflow."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        own = [call for call in turn.calls if call.session_id == turn.session_id]
        self._unmade: defaultdict[tuple[str, bytes], deque[Call]] = defaultdict(deque)
        for call in own:
            self._unmade[_key(call.call)].append(call)
        # By the replayed call's id.
        self._pairs: dict[str, Call] = {}
        self._sleeps_ms: dict[str, int] = {}
        # The seqs at which calls that overlapped began and ended. The rest end when they are due.
        self._ahead = deque(sorted(seq for call in own if call.overlaps for seq in _milestones(call)))
        self._passed: set[int] = set()
        self._waiting: dict[Call, asyncio.Event] = {}
        self._execution: Execution | None = None

    def take_over(self, flow: Flow) -> None:
        """Before the function starts."""
        turn, execution = self._turn, flow._driver
        assert isinstance(execution, Execution)
        flow.session_id, flow.turn_id = turn.session_id, turn.turn_id
        flow.random.seed(turn.turn_id)
        execution.use_clock(turn.start_ms, functools.partial(self._time_of, execution))
        self._execution = execution

    def _time_of(self, execution: Execution, outcome: Outcome) -> int:
        recorded = self._pairs.get(outcome.result.call_id)
        if recorded and recorded.result and not recorded.is_withdrawn:
            return recorded.end_ms
        return execution.now_ms + self._sleeps_ms.get(outcome.result.call_id, 0)

    def is_timeout(self, call: ev.ToolCall) -> bool:
        """Whether a timer is to wait, so that the call beside it can end first and withdraw it."""
        if self._execution is None or len(self._execution.logged) == 1:
            return False
        if recorded := self._pairs.get(call.call_id):
            return recorded.is_withdrawn
        # Its length has changed, or it is new.
        timers = (each for (name, _), calls in self._unmade.items() if name == SLEEP for each in calls)
        return all(each.is_withdrawn for each in timers)

    @asynccontextmanager
    async def in_recorded_order(self, call: ev.ToolCall) -> AsyncIterator[None]:
        """Answers come at once, so without this the first call to start would win every race."""
        if call.name == SLEEP and isinstance(given := payload(call.arguments), dict):
            self._sleeps_ms[call.call_id] = round(given["seconds"] * 1000)
        if call.call_id not in self._pairs and (alike := self._unmade.get(_key(call))):
            self._pairs[call.call_id] = alike.popleft()
        recorded = self._pairs.get(call.call_id)
        if recorded and not _runs_in_tools(recorded):
            self._pass(recorded.start_seq)
            if _ends_in_order(recorded):
                await self._wait_for_earlier(recorded)
            elif recorded.is_withdrawn and not recorded.start_seq and call.name not in _WAITS:
                await self._wait_for_earlier(recorded)
                await self._wait_for_withdrawal(call)
        try:
            yield
        finally:
            if recorded:
                self._pass(recorded.start_seq, recorded.end_seq)

    async def while_running(self, call: ev.ToolCall) -> None:
        """A tool waits only once it has started, since until then a timeout would withdraw it."""
        if (recorded := self._pairs.get(call.call_id)) and _runs_in_tools(recorded):
            self._pass(recorded.start_seq)
            await self._wait_for_earlier(recorded)

    def _is_due(self, recorded: Call) -> bool:
        return not self._ahead or self._ahead[0] >= recorded.end_seq

    @property
    def _patience(self) -> float:
        # The function's thread may be changing it.
        requests = list(self._execution.logged.values()) if self._execution else []
        is_slow = any(each.name in (DELEGATE, DECIDE) for each in requests)
        return _LONG_PATIENCE_SECONDS if is_slow else _PATIENCE_SECONDS

    async def _wait_for_withdrawal(self, call: ev.ToolCall) -> None:
        """For a call that never started. If it goes ahead after all, it has no record."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while self._execution and call.call_id in self._execution.logged:
                    await asyncio.sleep(_POLL_SECONDS)

    async def _wait_for_earlier(self, recorded: Call) -> None:
        due = self._waiting[recorded] = asyncio.Event()
        try:
            while not self._is_due(recorded):
                passed = len(self._passed)
                try:
                    async with asyncio.timeout(self._patience):
                        await due.wait()
                except TimeoutError:
                    if len(self._passed) == passed:
                        self._pass(*self._ahead)
        finally:
            self._waiting.pop(recorded, None)

    def _pass(self, *seqs: int) -> None:
        self._passed.update(seqs)
        while self._ahead and self._ahead[0] in self._passed:
            self._ahead.popleft()
        for recorded, due in self._waiting.items():
            if self._is_due(recorded):
                due.set()


def _ends_in_order(call: Call) -> bool:
    """The end of any other is up to a child, an approval or the function itself."""
    return call.result is not None and not (call.child_id or call.asked or call.is_withdrawn)


def _runs_in_tools(call: Call) -> bool:
    return _ends_in_order(call) and call.dispatch is not None and not call.dispatch.HasField("wait")


def _milestones(call: Call) -> Iterator[int]:
    """What a later result waits for."""
    if call.start_seq and (_ends_in_order(call) or call.is_withdrawn):
        yield call.start_seq
    if _ends_in_order(call):
        yield call.end_seq


def _key(call: ev.ToolCall) -> tuple[str, bytes]:
    return call.name, canonical_arguments(call.arguments)


def as_recorded(code: WorkflowCode, find: Callable[[str], RecordedFlow | None]) -> WorkflowCode:
    """`find` takes the id of the replayed turn."""

    @functools.wraps(code.function)
    async def function(flow: Flow, *given: object) -> object:
        if recorded := find(flow.turn_id):
            recorded.take_over(flow)
        return await code.function(flow, *given)

    return replace(code, function=function)
