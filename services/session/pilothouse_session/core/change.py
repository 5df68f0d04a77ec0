"""What a command is decided with, and the events and state that it builds up."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse._common.limits import DEFAULT_TIMERS, MAX_CALLS_PER_STEP, MAX_WAITING_INPUTS
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.events_pb2 import Budget, Event, EventBatch, SessionRestored
from pilothouse.v1.session_pb2 import Turn
from pilothouse_session.core.fold import apply, turn_ended_by
from pilothouse_session.v1.state_pb2 import State

_Target = TypeVar("_Target", bound=Message)


@dataclass(frozen=True)
class AgentLimits:
    """What the config sets for a session's agent."""

    budget: Budget = field(default_factory=Budget)
    max_children: int = MAX_CALLS_PER_STEP
    takes_steers: bool = True

    @functools.cached_property
    def limits_time(self) -> bool:
        return self.budget.turn.HasField("seconds") or self.budget.session.HasField("seconds")


NO_LIMITS = AgentLimits()


@dataclass(slots=True)
class DecisionContext:
    """All that a decision knows of the world outside its session."""

    now_ms: int
    lease_ms: int
    mint: Callable[[str], str]
    # Gives a runner with a free slot, if there is one.
    find_runner: Callable[[], str | None] = lambda: None
    manual_dispatch: bool = False
    # The name of the client that sent the command.
    caller: str = ""
    max_waiting_inputs: int = MAX_WAITING_INPUTS
    limits: AgentLimits = NO_LIMITS
    # The command came with a user token.
    from_user: bool = False
    max_timers: int = DEFAULT_TIMERS

    @property
    def lease_until_ms(self) -> int:
        return self.now_ms + self.lease_ms


@dataclass(slots=True)
class Decision:
    state: State
    batch: EventBatch
    ended_turns: list[Turn]
    reply: Message


class StateChange:
    """Applies each event to a private copy of the state, so that a refusal leaves no trace."""

    def __init__(self, state: State, context: DecisionContext) -> None:
        self.state = State()
        self.state.CopyFrom(state)
        self.context = context
        self.batch = EventBatch()
        self.ended_turns: list[Turn] = []
        # The session has been picked from those that wait for a runner or a model.
        self.is_dispatch = False

    def emit(self, **body: Any) -> Event:
        """Logs an event of the current turn, run and step."""
        return self._record(self._place(self.batch.events.add(**body)))

    def emit_copy(self, written: Event) -> Event:
        """Like `emit`, for an event that a runner wrote."""
        event = self.batch.events.add()
        event.CopyFrom(written)
        return self._record(self._place(event))

    def emit_outside(self, turn_id: str, **body: Any) -> Event:
        """Logs an event that is no part of the current run."""
        return self._record(self.batch.events.add(turn_id=turn_id, **body))

    def skip_to(self, seq: int, restored: SessionRestored) -> None:
        """Logs the one event whose seq does not follow from the last."""
        self.state.seq = seq - 1
        self.emit_outside("", session_restored=restored)

    def _place(self, event: Event) -> Event:
        turn = self.state.turn
        event.turn_id = turn.turn_id
        event.run_id = turn.run_id
        if self.state.step_stage:
            event.step = turn.steps
        else:
            event.step = turn.steps + 1 if event.HasField("step_start") else 0
        return event

    def _record(self, event: Event) -> Event:
        state, now_ms = self.state, self.context.now_ms
        event.MergeFromString(_timed(now_ms))
        event.session_id = state.session_id
        event.seq = state.seq + 1
        apply(state, event, now_ms)
        state.updated_ms = now_ms
        if (ended := turn_ended_by(state, event)) is not None:
            self.ended_turns.append(ended)
        return event


@functools.lru_cache(1)
def _timed(unix_ms: int) -> bytes:
    """An event with only its time, which the many events of one millisecond share."""
    return Event(time=timestamp(unix_ms)).SerializeToString()


def convert(source: Message, target: type[_Target], **overrides: Any) -> _Target:
    """A `target` with each field that `source` has under the same name.

    This is how a request's fields reach the log: a new one needs only the same name in both messages.
    """
    names = target.DESCRIPTOR.fields_by_name
    shared = {field.name: value for field, value in source.ListFields() if field.name in names}
    return target(**shared | overrides)


def timestamp(unix_ms: int) -> Timestamp:
    return Timestamp(seconds=unix_ms // 1000, nanos=unix_ms % 1000 * 1_000_000)


def cancel_queued(
    change: StateChange, turn_id: str, input_seq: int, source: ev.StopSource.ValueType, reason: str
) -> None:
    splice = ev.InboxSpliced(discarded_seqs=[input_seq], reason="the turn was cancelled")
    change.emit_outside(turn_id, inbox_spliced=splice)
    who = change.context.caller if source == ev.STOP_SOURCE_USER else ""
    end = ev.TurnEnd(status=ev.TURN_STATUS_CANCELLED, source=source, reason=reason, cancelled_by=who)
    change.emit_outside(turn_id, turn_end=end)
