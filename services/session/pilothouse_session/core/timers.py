"""Timers: requests that wait for their time, outside the queue.

A timer's due time is one more of the session's deadlines, which the sweep finds in their index. The commit
that ends a timer also queues its turn, so it fires exactly once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse._common.limits import MAX_TIMER_SECONDS
from pilothouse._log.events import detached
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import queries
from pilothouse_session.core.change import StateChange, cancel_queued, timestamp
from pilothouse_session.v1.state_pb2 import WaitingTimer


@dataclass(frozen=True, slots=True)
class DueTimer:
    timer_id: str
    # The state has no room for it, so it is read from the store.
    request: ev.Input
    # It was due when a backup was restored.
    restored: bool = False


@dataclass(frozen=True, slots=True)
class Fire:
    # The soonest first.
    timers: Sequence[DueTimer]
    # The store's, when they were read.
    generation: int = 0


def set_for_client(change: StateChange, request: api.SubmitRequest, later: ev.Input) -> api.SubmitResponse:
    context = change.context
    # One that has fired still counts while it is queued, or a held session's queue could grow without end.
    # A user's count apart, or a customer could keep the application from setting its reminder.
    waiting = sum(
        not timer.by_agent and timer.from_user == context.from_user
        for timer in queries.unstarted_timers(change.state)
    )
    if waiting >= context.max_timers:
        raise Refused(
            errors_pb2.REFUSAL_REASON_INBOX_FULL,
            f"{waiting} timers are already waiting in this session",
            "cancel some, or raise [limits] timers",
        )
    if request.HasField("at"):
        delay_ms = request.at.seconds * 1000 - (-request.at.nanos // 1_000_000) - context.now_ms
    else:
        delay_ms = round(request.after * 1000)
    if delay_ms > MAX_TIMER_SECONDS * 1000:
        raise invalid("the timer is due in over ten years", "give an earlier time")
    later.from_user = context.from_user
    later.trigger.timer_id = context.mint("timer")
    timer = _timer(change, later, context.now_ms + max(0, delay_ms))
    return api.SubmitResponse(
        turn_id=timer.turn_id,
        status=ev.TURN_STATUS_QUEUED,
        input_seq=change.emit_outside("", timer_set=timer).seq,
        timer_id=later.trigger.timer_id,
        due_time=timer.input.trigger.due_time,
    )


def set_for_agent(change: StateChange, asked: ev.Input) -> None:
    """The runner has checked the agent's limits. Nothing else adds to what they count."""
    timer_id = asked.trigger.timer_id
    if all(timer.timer_id != timer_id for timer in queries.unstarted_timers(change.state)):
        trigger = ev.Trigger(timer_id=timer_id, by_agent=True)
        later = ev.Input(kind=ev.INPUT_KIND_REQUEST, text=asked.text, trigger=trigger)
        change.emit(timer_set=_timer(change, later, asked.trigger.due_time.ToMilliseconds()))


def _timer(change: StateChange, later: ev.Input, due_ms: int) -> ev.TimerSet:
    later.trigger.due_time.CopyFrom(timestamp(due_ms))
    later.trigger.set_time.CopyFrom(timestamp(change.context.now_ms))
    return ev.TimerSet(input=later, turn_id=change.context.mint("turn"))


def fire(change: StateChange, command: Fire) -> None:
    """A full inbox does not refuse their turns, which the limits on timers bound."""
    state, context = change.state, change.context
    if command.generation < state.generation:
        return  # Only a new read can tell which of them were due at the restore.
    read = {due.timer_id: due for due in command.timers}
    for timer in list(map(detached, state.timers)):
        # None overtakes an earlier one that was set since the read.
        if timer.due_ms > context.now_ms or (due := read.get(timer.timer_id)) is None:
            return
        splice = ev.InboxSpliced(accepted=due.request)
        splice.accepted.manual = context.manual_dispatch
        change.emit_outside(timer.turn_id, inbox_spliced=splice)
        end = _end(timer)
        end.fired, end.restored = True, due.restored
        change.emit_outside(timer.turn_id, timer_end=end)


def cancel_for_client(change: StateChange, request: api.CancelTimerRequest) -> api.CancelTimerResponse:
    if not cancel(change, request.timer_id, request.reason):
        raise Refused(
            errors_pb2.REFUSAL_REASON_UNKNOWN_INPUT,
            f"no timer {request.timer_id[:80]!r} is waiting in this session",
            "list the timers again; if its turn has started, cancel that turn",
        )
    return api.CancelTimerResponse()


def cancel_for_agent(change: StateChange, timer_id: str) -> None:
    """A client may have been first."""
    if any(each.timer_id == timer_id and each.by_agent for each in queries.unstarted_timers(change.state)):
        cancel(change, timer_id, "the agent cancelled its follow-up", ev.STOP_SOURCE_DISPOSE)


def cancel(
    change: StateChange, timer_id: str, reason: str, source: ev.StopSource.ValueType = ev.STOP_SOURCE_USER
) -> bool:
    """False if there is no such timer, or if its turn has started."""
    for timer in change.state.timers:
        if timer.timer_id == timer_id:
            end = _end(timer)
            end.reason = reason
            end.cancelled_by = change.context.caller if source == ev.STOP_SOURCE_USER else ""
            change.emit_outside("", timer_end=end)
            return True
    for item in queries.queue(change.state):
        if timer_id and item.timer.timer_id == timer_id:
            cancel_queued(change, item.turn_id, item.seq, source, reason)
            return True
    return False


def _end(timer: WaitingTimer) -> ev.TimerEnd:
    return ev.TimerEnd(timer_id=timer.timer_id, turn_id=timer.turn_id, due_time=timestamp(timer.due_ms))
