"""The commands that pass between a parent and its children, and what any command leaves owed."""

from collections.abc import Mapping
from dataclasses import dataclass

from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import lifecycle, obeying, parenting
from pilothouse_session.core.draft import Draft


@dataclass(frozen=True, slots=True)
class Delivered:
    """The relatives have stored these, so they are owed no longer."""

    # The number of the order that each child has, and what it had spent by then.
    orders: Mapping[str, tuple[int, ev.Spending]]
    # The seq as of which the parent has a report.
    reported_seq: int = 0


@dataclass(frozen=True, slots=True)
class Forwarded:
    """A descendant has taken this answer. The session that was asked gives the reply, and keeps its key."""

    request: api.RespondRequest | api.ReconcileRequest


def note_delivered(draft: Draft, delivered: Delivered) -> None:
    for session_id, (number, spent) in delivered.orders.items():
        parenting.note_delivery(draft, session_id, number, spent)
    obeying.note_report(draft, delivered.reported_seq)


def reply_to(draft: Draft, forwarded: Forwarded) -> api.RespondResponse | api.ReconcileResponse:
    lifecycle.advance(draft)
    turn = draft.state.turn if draft.state.turn.turn_id else draft.state.ended_turn
    responds = isinstance(forwarded.request, api.RespondRequest)
    reply = api.RespondResponse if responds else api.ReconcileResponse
    return reply(turn_id=turn.turn_id, status=turn.status)


def note_debts(draft: Draft) -> None:
    if draft.state.agenda.orders:
        parenting.update_orders(draft)
    if draft.state.HasField("parent"):
        obeying.note_standing(draft)
