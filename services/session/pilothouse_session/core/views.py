"""A state as the API describes it."""

from collections.abc import Iterable

from pilothouse._log.awaits import question_in
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import budgets, queries
from pilothouse_session.core.change import NO_LIMITS, AgentLimits, timestamp
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import State

_ACTION_KINDS = {
    st.CALL_STAGE_ASKED: api.ACTION_KIND_APPROVAL,
    st.CALL_STAGE_EXTERNAL: api.ACTION_KIND_EXTERNAL,
    st.CALL_STAGE_UNKNOWN: api.ACTION_KIND_RECONCILE,
}


def phase(state: State) -> api.Phase.ValueType:
    if state.turn.run_id and not state.compacting:
        return api.PHASE_RUNNING
    return api.PHASE_MAINTENANCE if state.turn.status == ev.TURN_STATUS_RUNNING else api.PHASE_IDLE


def session(state: State, limits: AgentLimits = NO_LIMITS) -> api.Session:
    queued = [item.turn_id for item in queries.queue(state)]
    if state.HasField("turn"):
        turn_id, status = state.turn.turn_id, state.turn.status
    elif queued:
        turn_id, status = queued[0], ev.TURN_STATUS_QUEUED
    else:
        turn_id, status = state.ended_turn.turn_id, state.ended_turn.status
    budget = budgets.in_force(state, limits.budget)
    return api.Session(
        session_id=state.session_id,
        name=state.name,
        agent=state.agent,
        user=state.user,
        metadata=state.metadata,
        phase=phase(state),
        create_time=timestamp(state.created_ms),
        update_time=timestamp(queries.last_active_ms(state)),
        last_seq=state.seq,
        title=state.title,
        preview=state.preview,
        turn_id=turn_id,
        turn_status=status,
        queued_turn_ids=queued,
        pending_actions=len(queries.pending_actions(state)) + len(queries.unanswered_parked(state)),
        usage=state.usage,
        parent=state.parent if state.HasField("parent") else None,
        children=[child.report for child in state.children],
        budget=budget if budget.ByteSize() else None,
        spent=queries.session_spending(state),
        goal=state.goal if state.HasField("goal") else None,
        copied=state.copied if state.HasField("copied") else None,
        wait=queries.model_wait(state),
        wake_time=timestamp(end_ms) if (end_ms := queries.next_timer_ms(state)) else None,
        timers=len(state.timers),
        next_timer_time=timestamp(state.timers[0].due_ms) if state.timers else None,
    )


def live_turn(state: State, turn_id: str) -> api.Turn | None:
    """The turn, if it waits for its timer, or is queued, running or held."""
    if turn_id and turn_id == state.turn.turn_id:
        return state.turn
    for item in queries.queue(state):
        if item.turn_id == turn_id:
            return api.Turn(
                turn_id=turn_id,
                status=ev.TURN_STATUS_QUEUED,
                input_seq=item.seq,
                held_turn_id=queries.held_turn_id(state),
                priority="batch" if item.batch else "",
                trigger=item.trigger if item.HasField("trigger") else None,
            )
    for timer in state.timers:
        if timer.turn_id == turn_id:
            return api.Turn(turn_id=turn_id, status=ev.TURN_STATUS_QUEUED, due_time=timestamp(timer.due_ms))
    return None


def pending_action(
    call: st.OpenCall, arguments: bytes, session_id: str = "", asked: ev.ApprovalAsked | None = None
) -> api.PendingAction:
    return api.PendingAction(
        request_id=call.request_id,
        kind=_ACTION_KINDS[call.stage],
        turn_id=call.turn_id,
        call_id=call.call_id,
        tool=call.name,
        arguments=arguments,
        session_id=session_id,
        reason=asked.reason if asked else "",
        summary=asked.summary if asked else question_in(call.name, arguments),
        internal=call.awaited or call.internal,
        awaited=call.awaited,
        background=asked.background if asked else False,
        expire_time=timestamp(call.expires_ms) if call.expires_ms else None,
    )


def describe_loss(action: api.PendingAction, events: Iterable[ev.Event]) -> bool:
    """Fills in a reconciliation from the events after its call. True once they have reached the loss."""
    for event in events:
        if event.tool_dispatch.call_id == action.call_id:
            action.start_time.CopyFrom(event.time)
        elif event.tool_lost.request_id == action.request_id:
            action.loss_time.CopyFrom(event.time)
            # Earlier versions logged only whether it was a crash.
            action.loss_cause = ev.LOSS_CAUSE_CRASH if event.tool_lost.crashed else event.tool_lost.cause
            return True
    return False
