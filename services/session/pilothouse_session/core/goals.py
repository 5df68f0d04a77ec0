"""A goal: the session submits turns to itself until it is met."""

from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import queries
from pilothouse_session.core.draft import Draft
from pilothouse_session.core.queued_turns import cancel_queued

_DEFAULT_ROUNDS = 20


def pursue(draft: Draft) -> None:
    """Called whenever no run holds the lease, before the next turn is started."""
    state, goal = draft.state, draft.state.goal
    if goal.status != ev.GOAL_STATUS_ACTIVE:
        return
    end_with_its_round(draft)
    if goal.status != ev.GOAL_STATUS_ACTIVE or state.turn.turn_id or queries.queue(state):
        return
    if goal.rounds >= goal.max_rounds:
        _end(draft, ev.GOAL_STATUS_OUT_OF_ROUNDS, f"it was not met by round {goal.rounds}")
        return
    # The text is the user's own and no more, since the guard and hooks take it for theirs.
    request = ev.Input(
        kind=ev.INPUT_KIND_REQUEST,
        text=goal.objective,
        goal_round=goal.rounds + 1,
        manual=draft.moment.manual_dispatch,
    )
    draft.emit_outside(draft.moment.mint("turn"), inbox_spliced=ev.InboxSpliced(accepted=request))


def end_with_its_round(draft: Draft) -> None:
    """If this decision has cancelled or rejected the round. The next would only meet the same fate."""
    for turn in list(draft.ended_turns):
        if turn.turn_id != draft.state.round_turn_id:
            continue
        if turn.status == ev.TURN_STATUS_CANCELLED:
            _end(draft, ev.GOAL_STATUS_CLEARED, turn.reason or "its round was cancelled")
        elif turn.status == ev.TURN_STATUS_REJECTED:
            _end(draft, ev.GOAL_STATUS_BLOCKED, turn.reason or "a hook rejected its round")


def set_goal(draft: Draft, request: api.SetGoalRequest) -> api.SetGoalResponse:
    goal = ev.GoalSet(objective=request.objective, max_rounds=request.max_rounds or _DEFAULT_ROUNDS)
    draft.emit_outside("", goal_set=goal)
    _drop_queued_round(draft, ev.STOP_SOURCE_USER, "the goal was replaced")
    pursue(draft)
    return api.SetGoalResponse(goal=draft.state.goal)


def clear_goal(draft: Draft, request: api.ClearGoalRequest) -> api.ClearGoalResponse:
    if draft.state.goal.status == ev.GOAL_STATUS_ACTIVE:
        _end(draft, ev.GOAL_STATUS_CLEARED, request.reason)
    return api.ClearGoalResponse()


def end_from_runner(draft: Draft, end: ev.GoalEnd) -> None:
    if end.status not in (ev.GOAL_STATUS_MET, ev.GOAL_STATUS_BLOCKED):
        raise invalid(
            "a runner can only say that a goal is met or blocked", "run one version of all the services"
        )
    state = draft.state
    # The model cannot have meant a goal that was set after it spoke.
    if state.goal.status == ev.GOAL_STATUS_ACTIVE and state.goal_seq < state.turn.answer_seq:
        draft.emit(goal_end=end)
        _drop_queued_round(draft, ev.STOP_SOURCE_HOOK, "the goal has ended")


def _end(draft: Draft, status: ev.GoalStatus.ValueType, reason: str) -> None:
    draft.emit_outside("", goal_end=ev.GoalEnd(status=status, reason=reason))
    _drop_queued_round(draft, ev.STOP_SOURCE_USER, "the goal has ended")


def _drop_queued_round(draft: Draft, source: ev.StopSource.ValueType, reason: str) -> None:
    for turn_id, seq in [(i.turn_id, i.seq) for i in queries.queue(draft.state) if i.goal_round]:
        cancel_queued(draft, turn_id, seq, source, reason)
