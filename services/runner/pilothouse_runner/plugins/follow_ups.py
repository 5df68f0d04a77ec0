"""The built-in plugin with which an agent sets timers for itself."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse._common.clock import now_ms
from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._common.text import byte_length, clip
from pilothouse._log.events import payload
from pilothouse._log.history import History
from pilothouse._log.timers import CANCEL_FOLLOW_UP, LIST_FOLLOW_UPS, SET_FOLLOW_UP, FollowUp, utc
from pilothouse.config import AgentConfig
from pilothouse.config._agents import FollowUpsConfig
from pilothouse.plugin import StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.plugins.builtin import BuiltinPlugin

_LISTED_BYTES = 400
_WHEN = (
    'give either "in_minutes", a number, or "at", a time with its offset such as 2030-01-31T09:00:00+01:00'
)


class _NotDone(Exception):
    def __init__(
        self, why: str, status: ev.ResultStatus.ValueType = ev.RESULT_STATUS_INVALID_ARGUMENTS
    ) -> None:
        self.result = ev.ToolResult(status=status, text=f"Not done: {why}")


class FollowUpTools(BuiltinPlugin):
    """A follow-up is an event in the agent's own session, so it needs neither a dispatch nor an approval."""

    name = "FollowUps"

    @staticmethod
    def is_needed(agent: AgentConfig, history: History) -> bool:
        """A child session has only the one turn that its parent asked for."""
        return agent.follow_ups is not None and history.parent is None

    @property
    def _limits(self) -> FollowUpsConfig:
        assert self.agent.follow_ups is not None
        return self.agent.follow_ups

    def tools(self) -> Sequence[ev.ToolSchema]:
        """They list no follow-ups, since schemas that changed with those would spoil the provider's cache."""
        return [
            _schema(
                SET_FOLLOW_UP,
                "Sets a timer that wakes you later in this conversation, with your note. Use it to check on "
                "something or to get back to the user. Give either in_minutes or at. "
                f"It must be {self._range()} from now, and at most {self._limits.max_waiting} can wait.",
                {
                    "note": {"type": "string", "description": "What you should do then."},
                    "in_minutes": {"type": "number", "description": "A day is 1440."},
                    "at": {"type": "string", "description": "An ISO 8601 time, with its UTC offset."},
                },
                "note",
            ),
            _schema(LIST_FOLLOW_UPS, "Lists your follow-ups that are still to come.", {}),
            _schema(
                CANCEL_FOLLOW_UP,
                "Cancels one of your follow-ups. Use it as soon as one is no longer needed.",
                {"id": {"type": "integer", "description": "As given when it was set."}},
                "id",
            ),
        ]

    def _range(self) -> str:
        return f"{self._limits.min_delay / 60:.10g} to {self._limits.max_delay / 60:.10g} minutes"

    async def answer_call(self, context: StepContext, call: ev.ToolCall) -> ev.ToolResult | None:
        answers = {SET_FOLLOW_UP: self._set, LIST_FOLLOW_UPS: self._list, CANCEL_FOLLOW_UP: self._cancel}
        if (answer := answers.get(call.name)) is None:
            return None
        # The limits count what the step's earlier calls have set.
        await self.journal.commit()
        given = payload(call.arguments or b"{}")
        try:
            if call.cut_off or not isinstance(given, dict):
                raise _NotDone("the arguments must be a JSON object.")
            # Its notes are for itself, and not for a user token to read.
            return ev.ToolResult(status=ev.RESULT_STATUS_OK, text=answer(call, given), internal=True)
        except _NotDone as refused:
            return refused.result

    def _set(self, call: ev.ToolCall, given: Mapping[str, Any]) -> str:
        follow_ups = self.history.follow_ups
        # The id follows from the call's, so a call that is made again after a crash finds its own timer.
        timer_id = "timer_" + call.call_id.partition("_")[2]
        if (made := follow_ups.of_turn.get(timer_id)) is None:
            trigger = ev.Trigger(timer_id=timer_id, due_time=self._due_time(given))
            timer = ev.TimerSet(input=ev.Input(text=_note(given), trigger=trigger))
            self._require_room()
            self.journal.add(timer_set=timer)
            made = FollowUp(follow_ups.count + 1, timer)
        return f"Follow-up {made.number} is set for {utc(made.timer.input.trigger.due_time)}."

    def _due_time(self, given: Mapping[str, Any]) -> Timestamp:
        now, limits = now_ms(), self._limits
        seconds = _delay_seconds(given, now)
        if not limits.min_delay <= seconds <= limits.max_delay:
            time = utc(Timestamp(seconds=now // 1000))
            raise _NotDone(f"a follow-up must be {self._range()} from now. The time is {time}.")
        due = Timestamp()
        due.FromMilliseconds(now + round(seconds * 1000))
        return due

    def _require_room(self) -> None:
        follow_ups, limits = self.history.follow_ups, self._limits
        if len(follow_ups.waiting) >= limits.max_waiting:
            why = f"at most {limits.max_waiting} follow-ups can wait. Cancel one first.\n{self._listing()}"
            raise _NotDone(why, ev.RESULT_STATUS_FORBIDDEN)
        # Those that wait count too, or each wake could set several more.
        if follow_ups.in_a_row + len(follow_ups.waiting) >= limits.max_in_a_row:
            raise _NotDone(
                f"you may wake yourself {limits.max_in_a_row} times in a row, and that is used up. You can "
                "set another after the next message. Do not promise a follow-up.",
                ev.RESULT_STATUS_FORBIDDEN,
            )

    def _list(self, call: ev.ToolCall, given: Mapping[str, Any]) -> str:
        return self._listing()

    def _listing(self) -> str:
        lines = [
            f"{number}: due {utc(timer.input.trigger.due_time)}: "
            + json.dumps(clip(timer.input.text, _LISTED_BYTES), ensure_ascii=False)
            for number, timer in self.history.follow_ups.waiting.values()
        ]
        return "\n".join(["Your follow-ups, by id:", *lines]) if lines else "No follow-up is waiting."

    def _cancel(self, call: ev.ToolCall, given: Mapping[str, Any]) -> str:
        # Small models quote numbers.
        follow_ups, number = self.history.follow_ups, str(given.get("id"))
        for timer_id, each in follow_ups.waiting.items():
            if str(each.number) == number:
                # Even if it fires meanwhile, its turn is behind this one, and is cancelled there.
                self.journal.add(timer_end=ev.TimerEnd(timer_id=timer_id))
                return f"Follow-up {number} is cancelled."
        if number in map(str, range(1, follow_ups.count + 1)):
            return f"Follow-up {number} no longer waits: it was cancelled, or has woken you already."
        raise _NotDone(f"no follow-up has that id. {self._listing()}")


def _schema(name: str, description: str, properties: Mapping[str, Any], *required: str) -> ev.ToolSchema:
    parameters = {"type": "object", "properties": properties, "required": required}
    encoded = json.dumps(parameters, separators=(",", ":")).encode()
    return ev.ToolSchema(name=name, description=description, parameters=encoded)


def _note(given: Mapping[str, Any]) -> str:
    note = given.get("note")
    if not (isinstance(note, str) and note.strip()) or byte_length(note) > MAX_REASON_BYTES:
        raise _NotDone(f'give a "note" that says what to do then, in at most {MAX_REASON_BYTES} bytes.')
    return loggable(note, MAX_REASON_BYTES)


def _delay_seconds(given: Mapping[str, Any], now: int) -> float:
    # Models give null or an empty text for what they leave out.
    minutes, at = given.get("in_minutes"), given.get("at")
    try:
        if not at:
            return float(str(minutes)) * 60
        if not minutes and (moment := datetime.fromisoformat(str(at))).tzinfo:
            return moment.timestamp() - now / 1000
    except ValueError:
        pass
    raise _NotDone(f"{_WHEN}.")
