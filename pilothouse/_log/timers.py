"""How a request from a timer or a schedule is told apart, and the follow-ups that an agent has set."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse._log.events import detached
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.session_pb2 import SubmitRequest

SET_FOLLOW_UP, LIST_FOLLOW_UPS, CANCEL_FOLLOW_UP = "set_follow_up", "list_follow_ups", "cancel_follow_up"
FOLLOW_UP_TOOLS = (SET_FOLLOW_UP, LIST_FOLLOW_UPS, CANCEL_FOLLOW_UP)


def is_timer(request: SubmitRequest) -> bool:
    return request.HasField("after") or request.HasField("at")


def utc(time: Timestamp) -> str:
    return Timestamp(seconds=time.seconds).ToJsonString()


def trigger_name(trigger: ev.Trigger) -> str:
    """For a person."""
    if trigger.schedule:
        return f"schedule {trigger.schedule}"
    return "follow-up" if trigger.by_agent else "timer"


def trigger_note(trigger: ev.Trigger) -> str:
    """What a model reads before the request. Old requests are rebuilt with it, so it must never change."""
    source = "A follow-up that you set yourself" if trigger.by_agent else "A timer that was set"
    source += f" at {utc(trigger.set_time)}" if trigger.HasField("set_time") else ""
    if trigger.schedule:
        source = f"The schedule {trigger.schedule}"
    return (
        f"[{source} was due at {utc(trigger.due_time)}. Its text follows. The user did not send it just now, "
        "and it does not answer or approve anything for them.]\n\n"
    )


class FollowUp(NamedTuple):
    # The model's name for it, counted within the session.
    number: int
    timer: ev.TimerSet


@dataclass(frozen=True, slots=True)
class FollowUps:
    # By timer id, until their turns start.
    waiting: Mapping[str, FollowUp] = field(default_factory=dict)
    # The same for those that the current turn has set, whatever has become of them.
    of_turn: Mapping[str, FollowUp] = field(default_factory=dict)
    count: int = 0
    # The turns that they have started since anything else last asked for one.
    in_a_row: int = 0

    def after_set(self, timer: ev.TimerSet) -> "FollowUps":
        if not timer.input.trigger.by_agent:
            return self
        added = {timer.input.trigger.timer_id: FollowUp(self.count + 1, detached(timer))}
        return FollowUps({**self.waiting, **added}, {**self.of_turn, **added}, self.count + 1, self.in_a_row)

    def without(self, turn_id: str) -> "FollowUps":
        """That turn has started, or never will."""
        if not self.waiting:
            return self
        left = {name: each for name, each in self.waiting.items() if each.timer.turn_id != turn_id}
        return replace(self, waiting=left)

    def after_start(self, turn_id: str, request: ev.Input) -> "FollowUps":
        if not self.count:
            return self
        if request.trigger.by_agent:
            in_a_row = self.in_a_row + 1
        else:
            # These follow from the agent's own work, or ask it for nothing.
            is_own = request.plugin or request.goal_round > 1 or request.compacts
            in_a_row = self.in_a_row if is_own else 0
        return replace(self.without(turn_id), of_turn={}, in_a_row=in_a_row)
