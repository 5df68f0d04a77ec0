"""Asking for an approval, and answering it. A call waits in its turn, or is parked (see `parking`)."""

import hashlib

from pilothouse._log.approvals import MAX_PARKED_CALLS, WITHDRAW_TOOL, arguments_key
from pilothouse._log.events import enum_word
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.core import lifecycle, parking, queries
from pilothouse_session.core.change import StateChange, timestamp
from pilothouse_session.v1 import state_pb2 as st

_PARKED = (
    "Not run yet: this call {}. It is parked as request {}. Say that it waits, and "
    "do not make it again: its outcome will reach you in a later turn. "
    f"If it is no longer wanted, call {WITHDRAW_TOOL}."
)
_ALREADY_PARKED = (
    "Not made again: the same call is already parked as request {}. "
    "Its outcome will reach you in a later turn."
)
_TOO_MANY = (
    f"Not run: it needs an approval, and {MAX_PARKED_CALLS} calls are already parked, which is the limit. "
    f"Make it again when one of them has its outcome, or take one back with {WITHDRAW_TOOL}."
)


def ask(change: StateChange, call: st.OpenCall, request: wk.Dispatch) -> None:
    ttl_ms = request.approval_ttl_ms
    asked = ev.ApprovalAsked(
        reason=request.approval_reason,
        summary=request.approval_summary,
        expire_time=timestamp(change.context.now_ms + ttl_ms) if ttl_ms else None,
        # A child has one turn, so no later one could run the call.
        background=request.background and not change.state.HasField("parent"),
        arguments_key=request.arguments_key,
    )
    _ask(change, call, asked)


def ask_again(change: StateChange, call: st.OpenCall, cause: str) -> None:
    """For an approved call that cannot start. A result would let the turn complete with nothing done.

    It does not expire: somebody has said yes, and has yet to learn that nothing happened.
    """
    asked = ev.ApprovalAsked(
        reason=f"it was approved, but cannot run: {cause}",
        # Parking would change its id, by which an idempotent tool knows an attempt that was lost.
        background=call.was_parked and not (call.HasField("dispatch") or call.was_reconciled),
        arguments_key=call.arguments_key,
    )
    _ask(change, call, asked)


def _ask(change: StateChange, call: st.OpenCall, asked: ev.ApprovalAsked) -> None:
    if asked.background and len(change.state.parked_calls) >= MAX_PARKED_CALLS:
        lifecycle.close_call(change, call, ev.ToolResult(status=ev.RESULT_STATUS_FORBIDDEN, text=_TOO_MANY))
        return
    asked.request_id = change.context.mint("req")
    asked.call_id, asked.arguments_hash = call.call_id, call.arguments_hash
    if asked.background:
        # Chosen this early so that a restored backup gives an idempotent tool the same id again.
        asked.later_call_id = change.context.mint("call")
    change.emit(approval_asked=asked)
    if asked.background:
        why = "could not start, and needs approval again" if call.was_parked else "needs a person's approval"
        _close_as_parked(change, call, _PARKED.format(why, asked.request_id))


def close_if_parked_already(change: StateChange, call: st.OpenCall, key: str) -> bool:
    """Otherwise one wish could be approved, and carried out, twice."""
    for parked in () if call.approved or call.HasField("dispatch") else change.state.parked_calls:
        if key and parked.call.name == call.name and key in (parked.arguments_key, parked.call.arguments_key):
            _close_as_parked(change, call, _ALREADY_PARKED.format(parked.call.request_id))
            return True
    return False


def _close_as_parked(change: StateChange, call: st.OpenCall, text: str) -> None:
    lifecycle.close_call(change, call, ev.ToolResult(status=ev.RESULT_STATUS_PARKED, text=text))


def answer(change: StateChange, call: st.OpenCall, request: api.RespondRequest) -> str:
    """Returns the turn that acts on the answer."""
    decided = ev.ApprovalDecided(
        outcome=ev.APPROVAL_OUTCOME_ALLOWED if request.approved else ev.APPROVAL_OUTCOME_DENIED,
        reason=request.reason,
        decided_by=change.context.caller,
        on_behalf_of=request.on_behalf_of,
        arguments=request.arguments if request.approved and _differ(call, request.arguments) else b"",
    )
    return _decide(change, call, decided)


def _differ(call: st.OpenCall, arguments: bytes) -> bool:
    same_text = hashlib.sha256(arguments).hexdigest() == call.arguments_hash
    return bool(arguments) and not same_text and arguments_key(arguments) != call.arguments_key


def expire(change: StateChange) -> None:
    for call in queries.unanswered_calls(change.state):
        if 0 < call.expires_ms <= change.context.now_ms and call.stage == st.CALL_STAGE_ASKED:
            _decide(change, call, ev.ApprovalDecided(outcome=ev.APPROVAL_OUTCOME_EXPIRED))


def _decide(change: StateChange, call: st.OpenCall, decided: ev.ApprovalDecided) -> str:
    decided.request_id, decided.call_id = call.request_id, call.call_id
    decided.internal = call.awaited or call.internal
    if queries.find_parked(change.state, call.call_id):
        return parking.queue_later_turn(change, call, decided)
    change.emit(approval_decided=decided)
    if decided.outcome != ev.APPROVAL_OUTCOME_ALLOWED:
        text = f"Not run: the approval for this call was {enum_word(ev.ApprovalOutcome, decided.outcome)}."
        if decided.reason:
            text += f" Reason: {decided.reason}"
        lifecycle.close_call(change, call, ev.ToolResult(status=ev.RESULT_STATUS_DENIED, text=text))
    return change.state.turn.turn_id
