"""The part of `fold` that follows calls: those of the open step, their approvals, and parked ones."""

import hashlib

from pilothouse._log.approvals import TAKEN_BACK, arguments_key
from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.core import queries
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import OpenCall, State, WaitingInput


def open_call(state: State, event: ev.Event) -> None:
    made = event.tool_call
    call = state.calls.add(
        call_id=made.call_id,
        turn_id=event.turn_id,
        seq=event.seq,
        name=made.name,
        arguments_hash=hashlib.sha256(made.arguments).hexdigest(),
        stage=st.CALL_STAGE_READY,
        yields_to_steers=made.yields_to_steers,
        internal=made.internal,
    )
    if made.await_number:
        call.awaited, state.unread_seq = True, event.seq
        queries.add_spending(state.turn.spent, "steps", made.joins_step)
    if made.parked_call_id:
        parked = next(each for each in state.parked_calls if each.call.call_id == made.parked_call_id)
        call.approved, call.was_parked = parked.call.approved, True
        call.arguments_key, call.guard_verdict = parked.call.arguments_key, parked.call.guard_verdict
        state.parked_calls.remove(parked)
        state.step_stage = st.STEP_STAGE_ANSWERED


def set_stage(state: State, call_id: str, stage: st.CallStage.ValueType, request_id: str = "") -> OpenCall:
    call = next(call for call in state.calls if call.call_id == call_id)
    call.stage = stage
    call.request_id = request_id
    call.expires_ms = call.lease_until_ms = 0
    if stage == st.CALL_STAGE_READY and call.awaited:
        state.unread_seq = state.seq
    return call


def close_call(state: State, result: ev.ToolResult) -> None:
    index = [call.call_id for call in state.calls].index(result.call_id)
    call = state.calls[index]
    cancelled = result.status == ev.RESULT_STATUS_UNKNOWN and result.source
    if cancelled and call.stage in (st.CALL_STAGE_RUNNING, st.CALL_STAGE_UNKNOWN):
        if state.abandoned and state.abandoned[0].turn_id != call.turn_id:
            state.ClearField("abandoned")
        state.abandoned.add(
            call_id=call.call_id, turn_id=call.turn_id, dispatch=call.dispatch, stopped_by=result.source
        )
    if call.awaited:
        state.unread_seq = state.seq
    del state.calls[index]
    state.crashes = 0


def ask_approval(state: State, event: ev.Event) -> None:
    asked = event.approval_asked
    call = set_stage(state, asked.call_id, st.CALL_STAGE_ASKED, asked.request_id)
    call.approved, call.asked_seq, call.arguments_key = False, event.seq, asked.arguments_key
    call.expires_ms = asked.expire_time.ToMilliseconds()
    if asked.background:
        parked = state.parked_calls.add(
            call=call,
            asked_ms=event.time.ToMilliseconds(),
            later_call_id=asked.later_call_id,
            arguments_key=asked.arguments_key,
        )
        parked.call.ClearField("suspect")
        # The request goes with the parked copy, and the step's own call is about to get its result.
        set_stage(state, asked.call_id, st.CALL_STAGE_READY)


def decide_approval(state: State, event: ev.Event) -> None:
    decided = event.approval_decided
    if (parked := queries.find_parked(state, decided.call_id)) is None:
        call = set_stage(state, decided.call_id, st.CALL_STAGE_READY)
        state.stalled = False
    elif decided.outcome in TAKEN_BACK:
        state.parked_calls.remove(parked)
        return
    else:
        call = parked.call
        call.stage, call.expires_ms = st.CALL_STAGE_READY, 0
    call.approved = decided.outcome == ev.APPROVAL_OUTCOME_ALLOWED
    if decided.arguments:
        call.arguments_hash = hashlib.sha256(decided.arguments).hexdigest()
        call.arguments_key, call.edited_seq = arguments_key(decided.arguments), event.seq
        # The guard has judged only the old arguments.
        call.guard_verdict = ""


def accept_outcome(state: State, item: WaitingInput, call_id: str) -> None:
    """`item` tells the model what became of a parked call."""
    if parked := queries.find_parked(state, call_id):
        if item.kind == ev.INPUT_KIND_REQUEST:
            parked.later_turn_id = item.turn_id
            item.restored = parked.restored and parked.call.approved
        else:
            state.parked_calls.remove(parked)


def apply_input(state: State, item: WaitingInput) -> None:
    """What a step's reading of an input means for the parked calls."""
    for parked in list(state.parked_calls):
        if not parked.later_turn_id:
            if queries.is_users_message(item):
                parked.said_seqs[:] = sorted([*parked.said_seqs, item.seq])[-queries.SAID_SINCE :]
        elif parked.later_turn_id == item.turn_id and not parked.call.approved:
            state.parked_calls.remove(parked)
