"""A workflow's turn in the log: the calls that its function awaited, and their results, in order.

Running the function against these records brings it back to where it stood.
"""

import bisect
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pilothouse._common.text import storable
from pilothouse._log.events import payload
from pilothouse.v1 import events_pb2 as ev

if TYPE_CHECKING:
    # It would load pydantic for every command.
    from pilothouse._log.conversation import OpenStep

# The calls that the runner answers. No tool can have such a name.
SLEEP = "flow.sleep"
WAIT_FOR_INPUT = "flow.wait_for_input"
DECIDE = "flow.decide"


def changed_kind(agent: str, *, was_workflow: bool) -> str:
    """Why a turn cannot go on: a workflow and another kind of agent cannot read each other's steps."""
    before, now = ("a workflow", "no longer") if was_workflow else ("not a workflow", "one now")
    return f"{agent} was {before} when the turn began, and is {now}"


def question_in(name: str, arguments: bytes) -> str:
    """What a call to WAIT_FOR_INPUT asks. Empty for any other call."""
    given = payload(arguments) if name == WAIT_FOR_INPUT else None
    return storable(str(given.get("prompt", ""))) if isinstance(given, dict) else ""


def is_for_user(call: ev.ToolCall) -> bool:
    """Whether it asks a question that the session's end user may read."""
    given = payload(call.arguments) if call.name == WAIT_FOR_INPUT else None
    return isinstance(given, dict) and given.get("for_user") is True


@dataclass(slots=True)
class Outcome:
    result: ev.ToolResult
    time_ms: int
    # The call never started, or it has no effects.
    is_harmless: bool
    # The function does not get the result, and the call is made again.
    is_void: bool


@dataclass(slots=True)
class Awaited:
    """A call that has no result yet."""

    call: ev.ToolCall
    # The seq since which it can start. 0 while it runs, or waits for something.
    ready_seq: int
    time_ms: int
    may_have_effects: bool = False


class Awaits:
    def __init__(self, start_ms: int) -> None:
        self.start_ms = start_ms
        self.records: list[ev.ToolCall | Outcome] = []
        self.open: dict[str, Awaited] = {}
        # Counts the changes to earlier records, after which the function must run from its start.
        self.revision = 0
        # Of the open step's calls and results.
        self.step_bytes = 0
        # For each call, its place among the records and its time.
        self._call_times: list[tuple[int, int]] = []

    def apply(self, event: ev.Event, step: "OpenStep") -> None:
        """For an event of the open step, once `step` has it."""
        match event.WhichOneof("body"):
            case "tool_call":
                call, time_ms = step.calls[-1], event.time.ToMilliseconds()
                self._call_times.append((len(self.records), time_ms))
                self.records.append(call)
                self.open[call.call_id] = Awaited(call, event.seq, time_ms)
                self.step_bytes += call.ByteSize()
            case "tool_result" if awaited := self.open.pop(event.tool_result.call_id, None):
                result = step.results[awaited.call.call_id]
                is_harmless = result.no_effect or not awaited.may_have_effects
                # A stop, as by a fork, says nothing about the call itself.
                is_void = is_harmless and bool(result.source)
                self.records.append(Outcome(result, event.time.ToMilliseconds(), is_harmless, is_void))
                self.step_bytes += result.ByteSize()
            case "tool_dispatch" if awaited := self.open.get(event.tool_dispatch.call_id):
                awaited.may_have_effects |= not event.tool_dispatch.read_only
                awaited.ready_seq = 0
            case "approval_asked":
                self._set_ready(event.approval_asked.call_id, 0)
            case "approval_decided":
                self._set_ready(event.approval_decided.call_id, event.seq)
            case "tool_lost":
                self._set_ready(event.tool_lost.call_id, 0 if event.tool_lost.request_id else event.seq)
            case "tool_reconciled":
                self._set_ready(event.tool_reconciled.call_id, event.seq)
            case "step_end":
                self.step_bytes = 0

    def _set_ready(self, call_id: str, seq: int) -> None:
        if awaited := self.open.get(call_id):
            awaited.ready_seq = seq

    def queued_ms(self, call_id: str, position: int) -> int:
        """How long at least an open call waited for room, if it was asked for after that many records."""
        _, first_ms = self._call_times[bisect.bisect_left(self._call_times, (position, 0))]
        return self.open[call_id].time_ms - first_ms

    def repeatable_failures(self) -> list[Outcome]:
        """The failures that had no effect, and that no later call can have depended on."""
        found = []
        for record in reversed(self.records):
            if not isinstance(record, Outcome) or record.result.source == ev.STOP_SOURCE_WORKFLOW:
                break
            if record.is_harmless and record.result.status != ev.RESULT_STATUS_OK:
                found.append(record)
        return found

    def after_failure(self, failure: ev.Failure) -> None:
        """If a failed call ended the function, a resume makes it again."""
        if failure.kind == ev.FAILURE_KIND_WORKFLOW and failure.call_id:
            for outcome in self.repeatable_failures():
                outcome.is_void = True
            self.revision += 1
