"""A goal: the session submits turns to itself until it is met."""

from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import queries
from pilothouse_session.core.change import StateChange, cancel_queued

_DEFAULT_ROUNDS = 20


def pursue(change: StateChange) -> None:
    """Called whenever no run holds the lease, before the next turn is started."""
    state, goal = change.state, change.state.goal
    if goal.status != ev.GOAL_STATUS_ACTIVE:
        return
    end_with_its_round(change)
    if goal.status != ev.GOAL_STATUS_ACTIVE or state.turn.turn_id or queries.queue(state):
        return
    if state.parked_calls:
        # Further rounds would be used up in waiting for the answer.
        return
    if goal.rounds >= goal.max_rounds:
        _end(change, ev.GOAL_STATUS_OUT_OF_ROUNDS, f"it was not met by round {goal.rounds}")
        return
    # The text is the user's own and no more, since the guard and hooks take it for theirs.
    request = ev.Input(
        kind=ev.INPUT_KIND_REQUEST,
        text=goal.objective,
        goal_round=goal.rounds + 1,
        manual=change.context.manual_dispatch,
    )
    change.emit_outside(change.context.mint("turn"), inbox_spliced=ev.InboxSpliced(accepted=request))


def end_with_its_round(change: StateChange) -> None:
    """If this decision has cancelled or rejected the round. The next would only meet the same fate."""
    for turn in list(change.ended_turns):
        if turn.turn_id != change.state.round_turn_id:
            continue
        if turn.status == ev.TURN_STATUS_CANCELLED:
            _end(change, ev.GOAL_STATUS_CLEARED, turn.reason or "its round was cancelled")
        elif turn.status == ev.TURN_STATUS_REJECTED:
            _end(change, ev.GOAL_STATUS_BLOCKED, turn.reason or "a hook rejected its round")


def set_goal(change: StateChange, request: api.SetGoalRequest) -> api.SetGoalResponse:
    goal = ev.GoalSet(objective=request.objective, max_rounds=request.max_rounds or _DEFAULT_ROUNDS)
    change.emit_outside("", goal_set=goal)
    _drop_queued_round(change, ev.STOP_SOURCE_USER, "the goal was replaced")
    pursue(change)
    return api.SetGoalResponse(goal=change.state.goal)


def clear_goal(change: StateChange, request: api.ClearGoalRequest) -> api.ClearGoalResponse:
    if change.state.goal.status == ev.GOAL_STATUS_ACTIVE:
        _end(change, ev.GOAL_STATUS_CLEARED, request.reason)
    return api.ClearGoalResponse()


def end_from_runner(change: StateChange, end: ev.GoalEnd) -> None:
    if end.status not in (ev.GOAL_STATUS_MET, ev.GOAL_STATUS_BLOCKED):
        raise invalid(
            "a runner can only say that a goal is met or blocked", "run one version of all the services"
        )
    state = change.state
    # The model cannot have meant a goal that was set after it spoke.
    if state.goal.status == ev.GOAL_STATUS_ACTIVE and state.goal_seq < state.turn.answer_seq:
        change.emit(goal_end=end)
        _drop_queued_round(change, ev.STOP_SOURCE_HOOK, "the goal has ended")


def _end(change: StateChange, status: ev.GoalStatus.ValueType, reason: str) -> None:
    change.emit_outside("", goal_end=ev.GoalEnd(status=status, reason=reason))
    _drop_queued_round(change, ev.STOP_SOURCE_USER, "the goal has ended")


def _drop_queued_round(change: StateChange, source: ev.StopSource.ValueType, reason: str) -> None:
    for turn_id, seq in [(i.turn_id, i.seq) for i in queries.queue(change.state) if i.goal_round]:
        cancel_queued(change, turn_id, seq, source, reason)
