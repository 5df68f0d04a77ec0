"""Child sessions: a parent sends each child orders, and the child sends back reports.

Both are worked out from the state after every command and stored with it, in `State.agenda`, until the other
session has committed them. An order or a report replaces all earlier ones, so repeats do no harm.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from pilothouse._log.events import is_stuck
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.session_pb2 import Turn
from pilothouse_session.core import budgets, lifecycle, queries
from pilothouse_session.core.change import StateChange
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import State


@dataclass(frozen=True, slots=True)
class Delivered:
    """The children and the parent have stored these messages, so they need not be sent again."""

    # The number of the order that each child has, and what it had spent by then.
    orders: Mapping[str, tuple[int, ev.Spending]]
    # The seq as of which the parent has a report.
    reported_seq: int = 0


@dataclass(frozen=True, slots=True)
class Forwarded:
    """A descendant has taken this answer. The session that was asked gives the reply, and keeps its key."""

    request: api.RespondRequest | api.ReconcileRequest


@dataclass(frozen=True, slots=True)
class ApplyOrder:
    """A parent's order. It may come twice, or after a later one."""

    order: st.Order
    # For a child that does not exist yet: its link and its request.
    creation: tuple[ev.ParentLinked, ev.Input] | None = None


@dataclass(frozen=True, slots=True)
class ApplyReport:
    """A child's report. It may come twice, or after a later one."""

    report: ev.ChildReport
    # Of the child's log.
    seq: int
    # Set when the child has no more to say.
    result: ev.ToolResult | None = None
    failure: ev.Failure | None = None


def update_messages(change: StateChange) -> None:
    """After every command."""
    if change.state.agenda.orders:
        _update_orders(change)
    if change.state.HasField("parent"):
        _update_report(change)


def mark_delivered(change: StateChange, delivered: Delivered) -> None:
    for session_id, (number, spent) in delivered.orders.items():
        _mark_order_delivered(change, session_id, number, spent)
    _mark_reported(change, delivered.reported_seq)


def reply_to_forwarded(
    change: StateChange, forwarded: Forwarded
) -> api.RespondResponse | api.ReconcileResponse:
    lifecycle.advance(change)
    turn = change.state.turn if change.state.turn.turn_id else change.state.ended_turn
    responds = isinstance(forwarded.request, api.RespondRequest)
    reply = api.RespondResponse if responds else api.ReconcileResponse
    return reply(turn_id=turn.turn_id, status=turn.status)


# The parent's side.


def start_child(
    change: StateChange, call: st.OpenCall, dispatch: ev.ToolDispatch, asked: ev.ChildStart
) -> None:
    if len(change.state.children) >= (most := change.context.limits.max_children):
        text = (
            f"Not run: this session already has {most} children at work, which is its limit. "
            "Make this call again when they have answered."
        )
        lifecycle.close_call(change, call, ev.ToolResult(status=ev.RESULT_STATUS_FORBIDDEN, text=text))
        return
    change.emit(tool_dispatch=dispatch)
    given = asked.input
    start = ev.ChildStart(
        call_id=call.call_id,
        session_id=change.context.mint("ses"),
        agent=asked.agent,
        tools=asked.tools,
        input=ev.Input(
            kind=ev.INPUT_KIND_REQUEST,
            text=given.text,
            context=given.context,
            images=given.images,
            request=given.request,
            answer_schema=given.answer_schema,
            priority=change.state.turn.priority,
        ),
    )
    event = change.emit(child_start=start)
    change.state.agenda.orders.add(
        session_id=start.session_id,
        start_seq=event.seq,
        turn_id=event.turn_id,
        start_seconds=queries.session_spending(change.state).seconds,
    )


def parent_link(parent: st.State, start: ev.ChildStart) -> ev.ParentLinked:
    above = queries.bounds(parent)
    return ev.ParentLinked(
        session_id=parent.session_id,
        call_id=start.call_id,
        root_session_id=queries.root_id(parent),
        lineage=[*(above.lineage if above else ()), parent.agent],
        tools=start.tools,
    )


def apply_report(change: StateChange, reported: ApplyReport) -> None:
    state, report = change.state, reported.report
    order, child = find_order(state, report.session_id), _find_child(state, report.session_id)
    if order is None or child is None or reported.seq <= order.heard_seq:
        return
    order.heard_seq = reported.seq
    order.heard.CopyFrom(report.spent)
    if reported.result is None:
        if report != child.report:
            change.emit(child_report=report)
        return
    end = ev.ChildEnd(
        call_id=report.call_id,
        session_id=report.session_id,
        status=report.status,
        spent=report.spent,
        failure=reported.failure,
    )
    change.emit(child_end=end)
    call = queries.find_call(state, report.call_id)
    assert call is not None
    lifecycle.close_call(change, call, reported.result)
    # One that is only held keeps its order, which now becomes a cancel.
    if report.status not in (ev.TURN_STATUS_FAILED, ev.TURN_STATUS_INTERRUPTED):
        state.agenda.orders.remove(order)


def _mark_order_delivered(change: StateChange, session_id: str, number: int, spent: ev.Spending) -> None:
    """`spent` is the child's in all, which a cancel has made final."""
    order = find_order(change.state, session_id)
    if order and order.number == number:
        order.delivered = True
        if order.wish == st.WISH_CANCEL:
            _count_unreported(change, order, spent)
            change.state.agenda.orders.remove(order)


def _count_unreported(change: StateChange, order: st.Order, spent: ev.Spending) -> None:
    more = {
        name: max(0, getattr(spent, name) - getattr(order.heard, name)) for name in queries.SUMMED_MEASURES
    }
    beyond = order.start_seconds + spent.seconds - queries.session_spending(change.state).seconds
    late = ev.ChildLate(
        session_id=order.session_id, spent=ev.Spending(**more, seconds=max(0, round(beyond, 3)))
    )
    if late.spent.ByteSize():
        change.emit_outside(order.turn_id, ignorable=True, child_late=late)


def _update_orders(change: StateChange) -> None:
    """Orders follow from the state, so no command has to remember the children."""
    state = change.state
    going = state.turn.status in (ev.TURN_STATUS_RUNNING, ev.TURN_STATUS_SUSPENDED)
    ceiling = budgets.ceiling(change)
    spent = bool(budgets.reached(change)) or budgets.allowance_is_spent(change)
    if spent:
        # Each child may finish its step, and take no other.
        ceiling.steps = 0
    if state.agenda.obeyed.wish == st.WISH_STOP:
        going = False
    for order in state.agenda.orders:
        child = _find_child(state, order.session_id)
        wish = st.WISH_CANCEL if child is None else st.WISH_GO if going else st.WISH_STOP
        if wish != order.wish or (wish == st.WISH_GO and ceiling != order.ceiling):
            order.number += 1
            order.wish, order.delivered = wish, False
            order.ceiling.CopyFrom(ceiling)
            if child:
                order.allowance.CopyFrom(_allowance(state, child, ceiling))


def find_order(state: st.State, session_id: str) -> st.Order | None:
    return next((order for order in state.agenda.orders if order.session_id == session_id), None)


def _find_child(state: st.State, session_id: str) -> st.Child | None:
    return next((child for child in state.children if child.report.session_id == session_id), None)


def _allowance(state: st.State, child: st.Child, ceiling: ev.Allowance) -> ev.Allowance:
    """What the child has spent, and all that is left. Its siblings may use that first."""
    allowance = ev.Allowance()
    for field, most in ceiling.ListFields():
        name = field.name
        if name in queries.SUMMED_MEASURES:
            others = getattr(state.turn.spent, name) - getattr(child.report.spent, name)
        else:
            others = child.start_seconds
        setattr(allowance, name, max(0, most - max(0, others)))
    return allowance


# The child's side.


def apply_order(change: StateChange, command: ApplyOrder) -> None:
    state, order = change.state, command.order
    if command.creation and not state.seq:
        link, request = command.creation
        turn_id = change.context.mint("turn")
        change.emit_outside("", parent_linked=link)
        change.emit_outside(turn_id, inbox_spliced=ev.InboxSpliced(accepted=request))
        change.emit_outside(turn_id, turn_start=ev.TurnStart(agent=state.agent))
    if order.number <= state.agenda.obeyed.number:
        return
    state.agenda.obeyed.CopyFrom(order)
    if order.wish == st.WISH_CANCEL and state.turn.turn_id:
        lifecycle.cancel(change, ev.STOP_SOURCE_PARENT, "its parent no longer waits for it")
    elif order.wish == st.WISH_STOP and state.turn.run_id:
        lifecycle.hold_for_parent(change, "its parent's turn was stopped")


def only_turn(state: State) -> Turn:
    return state.turn if state.turn.turn_id else state.ended_turn


def make_report(state: State) -> ev.ChildReport:
    return ev.ChildReport(
        call_id=state.parent.call_id,
        session_id=state.session_id,
        status=only_turn(state).status,
        spent=queries.session_spending(state),
        actions=queries.pending_actions(state),
        wait=wait if (wait := queries.model_wait(state)) and is_stuck(wait) else None,
    )


def _update_report(change: StateChange) -> None:
    state = change.state
    report, over = make_report(state), _is_over(state)
    # They change with every chunk, and the child keeps to its time by itself.
    report.spent.seconds = 0
    if (report, over) != (state.agenda.standing, state.agenda.over):
        state.agenda.standing.CopyFrom(report)
        state.agenda.over, state.agenda.unreported_seq = over, state.seq


def _mark_reported(change: StateChange, seq: int) -> None:
    if 0 < change.state.agenda.unreported_seq <= seq:
        change.state.agenda.unreported_seq = 0


def not_for_a_child(state: State) -> Refused:
    return Refused(
        errors_pb2.REFUSAL_REASON_WRONG_STATUS,
        f"session {state.session_id} is a child, and works only on what its parent asked",
        f"send this to {queries.root_id(state)}, or steer or cancel the child",
    )


def _is_over(state: State) -> bool:
    """Nobody resumes a child that stopped by itself. It first learns what its open calls have done."""
    if not state.turn.turn_id:
        return True
    stopped = state.turn.status in (ev.TURN_STATUS_FAILED, ev.TURN_STATUS_INTERRUPTED)
    return (
        stopped
        and not queries.is_held_by_parent(state)
        and not (queries.running_calls(state) or queries.pending_actions(state))
    )
