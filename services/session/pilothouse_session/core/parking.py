"""What becomes of a parked call, which waits for its approval while the conversation goes on.

Its answer queues a turn, behind whatever the user has already sent, so the model can still withdraw the call.
If it was approved, that turn's first step is the call itself. From there it is a call like any other.
"""

import hashlib

from pilothouse._log.approvals import APPROVALS_PLUGIN
from pilothouse._log.events import detached
from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.core import queries
from pilothouse_session.core.change import StateChange, cancel_queued
from pilothouse_session.v1 import state_pb2 as st

_OUTCOMES = {
    ev.APPROVAL_OUTCOME_ALLOWED: "was approved{}, and is made now. Tell the user how it turns out.",
    ev.APPROVAL_OUTCOME_DENIED: "was denied, and will not run. Tell the user.",
    ev.APPROVAL_OUTCOME_EXPIRED: "was not approved in time, and will not run. Tell the user.",
}


def queue_later_turn(change: StateChange, call: st.OpenCall, decided: ev.ApprovalDecided) -> str:
    """Logs the answer, and returns the turn.

    The answer is the go-ahead, so the turn does not wait for Start. A full inbox does not refuse it either:
    the limit on parked calls bounds these turns.
    """
    change.emit_outside(call.turn_id, approval_decided=decided)
    outcome = _OUTCOMES[decided.outcome].format(" with changed arguments" if decided.arguments else "")
    if decided.reason:
        outcome += f" The approver's reason: {decided.reason}"
    turn_id = change.context.mint("turn")
    _tell_model(change, turn_id, call, decided, outcome)
    return turn_id


def _tell_model(
    change: StateChange, turn_id: str, call: st.OpenCall, decided: ev.ApprovalDecided, outcome: str
) -> None:
    """With a turn, it is that turn's request. Without, the next step of any turn reads it."""
    note = ev.Input(
        kind=ev.INPUT_KIND_REQUEST if turn_id else ev.INPUT_KIND_INJECT,
        plugin=APPROVALS_PLUGIN,
        text=f"[Your parked call to {call.name}, request {call.request_id}, {outcome}]",
        approval=ev.ApprovalDecided(
            request_id=call.request_id, call_id=call.call_id, outcome=decided.outcome, reason=decided.reason
        ),
    )
    change.emit_outside(turn_id, inbox_spliced=ev.InboxSpliced(accepted=note))


def make_approved_call(change: StateChange, arguments: bytes) -> None:
    """As a step begins. If its turn is for an approved call, the step is that call and asks no model."""
    turn_id = change.state.turn.turn_id
    if parked := next((each for each in change.state.parked_calls if each.later_turn_id == turn_id), None):
        call = parked.call
        if hashlib.sha256(arguments).hexdigest() != call.arguments_hash:
            raise invalid(
                f"the arguments are not those approved for call {call.call_id}",
                "run one version of all the services",
            )
        change.emit(
            tool_call=ev.ToolCall(
                call_id=parked.later_call_id,
                name=call.name,
                arguments=arguments,
                parked_call_id=call.call_id,
                internal=call.internal,
            )
        )


def withdraw(change: StateChange, call_id: str) -> None:
    """A call that has been denied or has expired meanwhile will not run either."""
    if (parked := queries.find_parked(change.state, call_id)) and _may_run(parked):
        _take_back(change, detached(parked), ev.APPROVAL_OUTCOME_WITHDRAWN, "the model withdrew the call")


def drop_with_ended_turns(change: StateChange) -> None:
    """A cancel takes with it the calls that its turn parked, and the one that its turn was to run."""
    ended = {turn.turn_id: turn.status for turn in change.ended_turns}
    for parked in list(map(detached, change.state.parked_calls)) if ended else ():
        if parked.later_turn_id in ended:
            drop(change, parked, "the turn that was to act on the answer ended first")
        elif ended.get(parked.call.turn_id) == ev.TURN_STATUS_CANCELLED:
            drop(change, parked, "the turn that made it was cancelled")


def drop(change: StateChange, parked: st.ParkedCall, reason: str) -> None:
    """`parked` is a copy. The model is told at its next step, or it would go on waiting for the call."""
    if _may_run(parked):
        _take_back(change, parked, ev.APPROVAL_OUTCOME_CANCELLED, reason)
        outcome = f"was cancelled, as {reason}. It will not run in this conversation."
    else:
        _cancel_later_turn(change, parked, reason)
        outcome = "was not approved, and will not run."
    _tell_model(change, "", parked.call, ev.ApprovalDecided(outcome=ev.APPROVAL_OUTCOME_CANCELLED), outcome)


def _may_run(parked: st.ParkedCall) -> bool:
    return parked.call.approved or not parked.later_turn_id


def _take_back(
    change: StateChange, parked: st.ParkedCall, outcome: ev.ApprovalOutcome.ValueType, reason: str
) -> None:
    call = parked.call
    decided = ev.ApprovalDecided(
        request_id=call.request_id, call_id=call.call_id, outcome=outcome, reason=reason
    )
    change.emit_outside(call.turn_id, approval_decided=decided)
    _cancel_later_turn(change, parked, reason)


def _cancel_later_turn(change: StateChange, parked: st.ParkedCall, reason: str) -> None:
    for seq in [item.seq for item in queries.queue(change.state) if item.turn_id == parked.later_turn_id]:
        cancel_queued(change, parked.later_turn_id, seq, ev.STOP_SOURCE_DISPOSE, reason)
