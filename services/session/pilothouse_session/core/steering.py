"""A client's commands on work that is already submitted: steer, stop, resume, answer and edit."""

import copy

from pilothouse._common.limits import MAX_REASON_BYTES, check_size
from pilothouse._log.events import enum_word
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_INPUT
from pilothouse_session.core import approvals, budgets, goals, lifecycle, queries, restores, timers, waits
from pilothouse_session.core.change import StateChange, cancel_queued
from pilothouse_session.core.lifecycle import accept_input, require_live_turn, require_status
from pilothouse_session.core.queries import hold_kind
from pilothouse_session.core.refusals import AskedByDescendant
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.commands_pb2 import EditInputRequest
from pilothouse_session.v1.state_pb2 import State, WaitingInput

_NEEDS = {
    st.CALL_STAGE_ASKED: ("an approval", "approve or deny it"),
    st.CALL_STAGE_EXTERNAL: ("an external tool's result", "respond with the result"),
    st.CALL_STAGE_UNKNOWN: ("a reconciliation", "reconcile it with its result, or have it run again"),
}


def compact(change: StateChange, request: api.CompactRequest) -> api.CompactResponse:
    turn_id = change.context.mint("turn")
    accept_input(change, turn_id, ev.Input(kind=ev.INPUT_KIND_REQUEST, text=request.focus, compacts=True))
    return api.CompactResponse(turn_id=turn_id)


def steer(change: StateChange, request: api.SteerRequest) -> api.SteerResponse:
    require_status(change, request.turn_id, ev.TURN_STATUS_RUNNING)
    if not change.context.limits.takes_steers:
        raise Refused(
            errors_pb2.REFUSAL_REASON_WRONG_STATUS,
            f"{change.state.agent} is a workflow, whose function reads no steers",
            "steer the child session of an agent that it has asked, or submit another request",
        )
    accepted = ev.Input(kind=ev.INPUT_KIND_STEER, text=request.text)
    return api.SteerResponse(input_seq=accept_input(change, request.turn_id, accepted))


def inject(change: StateChange, request: api.InjectRequest) -> api.InjectResponse:
    if not change.context.limits.takes_steers:
        raise invalid(
            f"{change.state.agent} is a workflow, whose function reads no injected text",
            "send it as the context of a request",
        )
    return api.InjectResponse(
        input_seq=accept_input(change, "", ev.Input(kind=ev.INPUT_KIND_INJECT, text=request.text))
    )


def interrupt(change: StateChange, request: api.InterruptRequest) -> api.InterruptResponse:
    stoppable = [ev.TURN_STATUS_RUNNING]
    if (change.state.children or queries.next_timer_ms(change.state)) and not change.state.HasField("parent"):
        # Its descendants and its timers may go on while a call waits for a person.
        stoppable.append(ev.TURN_STATUS_SUSPENDED)
    require_status(change, request.turn_id, *stoppable)
    if request.run_id and request.run_id != change.state.turn.run_id:
        raise Refused(
            errors_pb2.REFUSAL_REASON_STALE_RUN,
            f"{request.run_id!r} is not the current run of turn {request.turn_id}",
            "leave the run id out to stop the turn whichever run it is in",
        )
    lifecycle.interrupt(change, ev.STOP_SOURCE_USER, request.reason)
    return api.InterruptResponse()


def resume(change: StateChange, request: api.ResumeRequest) -> api.ResumeResponse:
    _require_hold(change.state, request)
    require_status(change, request.turn_id, ev.TURN_STATUS_INTERRUPTED, ev.TURN_STATUS_FAILED)
    if pending := lifecycle.must_be_answered_first(change.state):
        raise Refused(
            errors_pb2.REFUSAL_REASON_ACTIONS_PENDING,
            f"turn {request.turn_id} waits on {', '.join(call.request_id for call in pending)}",
            "answer its pending actions first, or cancel it",
        )
    budgets.require_some_left(change)
    change.emit(turn_resume=ev.TurnResume(renews_step_limit=True))
    lifecycle.advance(change)
    return api.ResumeResponse(run_id=change.state.turn.run_id)


def cancel(change: StateChange, request: api.CancelRequest) -> api.CancelResponse:
    _require_hold(change.state, request)
    turn = require_live_turn(change, request.turn_id)
    if turn.HasField("due_time"):
        timer = next(timer for timer in change.state.timers if timer.turn_id == turn.turn_id)
        timers.cancel(change, timer.timer_id, request.reason)
    elif turn.status == ev.TURN_STATUS_QUEUED:
        cancel_queued(change, turn.turn_id, turn.input_seq, ev.STOP_SOURCE_USER, request.reason)
        # Another turn may hold the lease, and then nothing else looks at the goal.
        goals.end_with_its_round(change)
    else:
        lifecycle.cancel(change, ev.STOP_SOURCE_USER, request.reason)
    return api.CancelResponse()


def start(change: StateChange) -> api.StartResponse:
    waiting = {item.seq: item.turn_id for item in queries.queue(change.state) if item.manual}
    if waiting:
        change.emit_outside("", inbox_spliced=ev.InboxSpliced(released_seqs=list(waiting)))
    return api.StartResponse(released_turn_ids=waiting.values())


def _require_hold(state: State, request: api.ResumeRequest | api.CancelRequest) -> None:
    if request.if_held and (state.turn.turn_id, hold_kind(state)) != (request.turn_id, request.if_held):
        raise Refused(
            errors_pb2.REFUSAL_REASON_WRONG_STATUS,
            f"turn {request.turn_id!r} is no longer held as {enum_word(api.HoldKind, request.if_held)}",
            "look at where it stands now",
        )


# Answers to pending actions.


def respond(change: StateChange, request: api.RespondRequest) -> api.RespondResponse:
    # After an outage, an answer must not overtake a timeout that the sweep has yet to find.
    waits.expire(change)
    if request.HasField("approved"):
        call = _pending_call(change, request.request_id, st.CALL_STAGE_ASKED)
        # A parked call's later turn is held instead, as it starts.
        is_parked = queries.find_parked(change.state, call.call_id) is not None
        if request.approved and queries.is_held_by_restore(change.state) and not is_parked:
            raise restores.ApprovalHeld(change.state)
        turn_id = approvals.answer(change, call, request)
    else:
        call = _pending_call(change, request.request_id, st.CALL_STAGE_EXTERNAL)
        lifecycle.close_call(change, call, _stated_result(request))
        turn_id = change.state.turn.turn_id
    lifecycle.advance(change)
    return api.RespondResponse(turn_id=turn_id, status=require_live_turn(change, turn_id).status)


def reconcile(change: StateChange, request: api.ReconcileRequest) -> api.ReconcileResponse:
    _refuse_while_running(change, request.request_id)
    call = _pending_call(change, request.request_id, st.CALL_STAGE_UNKNOWN)
    reconciled = ev.ToolReconciled(
        request_id=call.request_id,
        call_id=call.call_id,
        run_again=request.run_again,
        reason=request.reason,
        decided_by=change.context.caller,
        on_behalf_of=request.on_behalf_of,
    )
    change.emit(tool_reconciled=reconciled)
    if not request.run_again:
        lifecycle.close_call(change, call, _stated_result(request))
    lifecycle.advance(change)
    return api.ReconcileResponse(turn_id=change.state.turn.turn_id, status=change.state.turn.status)


def _refuse_while_running(change: StateChange, request_id: str) -> None:
    for call in change.state.calls:
        named = request_id and request_id in (call.request_id, call.call_id)
        if named and call.lease_until_ms > change.context.now_ms:
            raise Refused(
                errors_pb2.REFUSAL_REASON_BODY_RUNNING,
                f"the body of {call.name} is still running",
                "wait for it to report its own result, or cancel the turn",
            )


def _pending_call(change: StateChange, request_id: str, stage: st.CallStage.ValueType) -> st.OpenCall:
    for child in change.state.children:
        for action in child.report.actions:
            if action.request_id == request_id:
                raise AskedByDescendant(request_id, action.session_id)
    call = next(
        (call for call in queries.unanswered_calls(change.state) if call.request_id == request_id), None
    )
    if call is None or 0 < call.expires_ms <= change.context.now_ms:
        raise Refused(
            errors_pb2.REFUSAL_REASON_UNKNOWN_REQUEST,
            f"request {request_id!r} is not pending: it is unknown, answered, expired or cancelled",
            "list the session's pending actions",
        )
    if call.stage != stage:
        needs, way_out = _NEEDS[call.stage]
        raise Refused(errors_pb2.REFUSAL_REASON_WRONG_ANSWER, f"request {request_id} needs {needs}", way_out)
    return call


def _stated_result(request: api.RespondRequest | api.ReconcileRequest) -> ev.ToolResult:
    status = ev.RESULT_STATUS_ERROR if request.is_error else ev.RESULT_STATUS_OK
    return ev.ToolResult(status=status, text=request.result)


# Changes to what waits in the inbox.


def edit_input(change: StateChange, request: EditInputRequest) -> api.EditInputResponse:
    """The new seq makes a step that has claimed the old text plan again, hooks and all."""
    seq, original = request.input_seq, request.original
    item = _waiting_input(change, seq)
    if not request.HasField("original"):
        raise _not_waiting(seq)
    from_parent = item.kind == ev.INPUT_KIND_REQUEST and change.state.HasField("parent")
    if item.from_plugin or item.goal_round or from_parent or item.HasField("trigger"):
        way_out = "set another goal" if item.goal_round else "remove it instead"
        raise Refused(REFUSAL_REASON_UNKNOWN_INPUT, f"input {seq} is not a client's", way_out)
    if original.request:
        raise invalid(f"input {seq} is a typed request, which has no text", "remove it, and submit another")
    if original.compacts:
        check_size("focus", request.text, MAX_REASON_BYTES)
        # No step claims it, so the summariser may have read it already.
        if item.turn_id == change.state.turn.turn_id:
            raise Refused(
                REFUSAL_REASON_UNKNOWN_INPUT, "its compaction has begun", "cancel it, and ask again"
            )
    edited = copy.deepcopy(original)
    edited.text, edited.manual = request.text, item.manual
    splice = ev.InboxSpliced(accepted=edited, replaced_seq=seq)
    return api.EditInputResponse(input_seq=change.emit_outside(item.turn_id, inbox_spliced=splice).seq)


def remove_input(change: StateChange, request: api.RemoveInputRequest) -> api.RemoveInputResponse:
    item = _waiting_input(change, request.input_seq)
    if item.kind == ev.INPUT_KIND_REQUEST:
        cancel(change, api.CancelRequest(turn_id=item.turn_id, reason="its request was removed"))
    else:
        splice = ev.InboxSpliced(discarded_seqs=[item.seq], reason="it was removed")
        change.emit_outside(item.turn_id, inbox_spliced=splice)
    return api.RemoveInputResponse()


def _waiting_input(change: StateChange, seq: int) -> WaitingInput:
    for item in change.state.inbox:
        if item.seq == seq:
            return item
    raise _not_waiting(seq)


def _not_waiting(seq: int) -> Refused:
    return Refused(
        REFUSAL_REASON_UNKNOWN_INPUT,
        f"no input {seq} is waiting, though it may have been applied, edited or removed",
        "list the inputs again, or steer the turn",
    )
