"""Queries of sessions and their logs. Each goes by an index, and none grows with the length of a log."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import sqlalchemy as sa

from pilothouse._common.limits import PAGE_BYTES
from pilothouse._server.database import Database
from pilothouse.v1.events_pb2 import Event
from pilothouse.v1.session_pb2 import Turn
from pilothouse_session.core.queries import Activity
from pilothouse_session.store.tables import (
    commits,
    deliveries,
    events_in,
    receipts,
    sessions,
    timers,
    turns,
)
from pilothouse_session.v1.state_pb2 import State

T = TypeVar("T")
_ROWS_PER_PAGE = 500

_STATES = sa.select(sessions.c.state, sessions.c.version)
_STATES_BY_ID = _STATES.where(sessions.c.id.in_(sa.bindparam("ids", expanding=True)))
_RECEIPTS = sa.select(receipts).where(
    receipts.c.session_id.in_(sa.bindparam("ids", expanding=True)),
    receipts.c.key.in_(sa.bindparam("keys", expanding=True)),
)

_DUE = sa.select(sessions.c.id).where(sessions.c.due_ms <= sa.bindparam("ms")).order_by(sessions.c.due_ms)
_NEXT_DUE = sa.select(sa.func.min(sessions.c.due_ms)).where(sessions.c.due_ms > sa.bindparam("ms"))

_READY = (
    sa.select(sessions.c.tenant, sessions.c.id)
    .where(sessions.c.ready_ms.is_not(None), sessions.c.tenant > sa.bindparam("after"))
    .order_by(sessions.c.tenant, sessions.c.ready_ms)
    .limit(sa.bindparam("rows"))
)


@dataclass(slots=True)
class Stored:
    state: State
    version: int
    # Cached beside the state: the latest events that its runner has not been sent, serialized.
    unsent: bytes = b""


@dataclass(frozen=True, slots=True)
class Receipt:
    digest: bytes
    reply: bytes


def load(
    connection: sa.Connection, session_ids: Collection[str], keys: Collection[str] = ()
) -> tuple[dict[str, Stored], dict[tuple[str, str], Receipt]]:
    """States first: then any command that a state reflects has its receipt found."""
    ids = list(session_ids)
    found = [
        Stored(State.FromString(state), version)
        for state, version in connection.execute(_STATES_BY_ID, {"ids": ids})
    ]
    rows = connection.execute(_RECEIPTS, {"ids": ids, "keys": list(keys)}).all() if keys else []
    return (
        {stored.state.session_id: stored for stored in found},
        {(row.session_id, row.key): Receipt(row.digest, row.reply) for row in rows},
    )


def find(connection: sa.Connection, tenant: str | None, column: str, value: str) -> State | None:
    """By id, name or create_key. Only a worker, which serves every tenant, names none."""
    query = sa.select(sessions.c.state).where(sessions.c[column] == value)
    state = connection.scalar(query if tenant is None else query.where(sessions.c.tenant == tenant))
    return None if state is None else State.FromString(state)


def longest_waiting(
    connection: sa.Connection, tenant: str, after: tuple[int, str], limit: int, user: str = ""
) -> list[tuple[int, State]]:
    """Each with the time since which it waits. `after` is such a time and a session's id."""
    since = sessions.c.waiting_ms
    query = (
        sa.select(since, sessions.c.state)
        .where(sessions.c.tenant == tenant, since.is_not(None), sa.tuple_(since, sessions.c.id) > after)
        .order_by(since, sessions.c.id)
        .limit(limit)
    )
    if user:
        # In an order that no index has, or the planner may go through everyone's waiting sessions.
        query = query.filter_by(user_id=user, parent=None).order_by(None).order_by(since + 0, sessions.c.id)
    return [(since_ms, State.FromString(state)) for since_ms, state in connection.execute(query)]


def last_seqs(connection: sa.Connection, session_ids: Collection[str]) -> dict[str, int]:
    query = sa.select(sessions.c.id, sessions.c.seq)
    return {
        session_id: seq
        for ids in in_groups(session_ids)
        for session_id, seq in connection.execute(query.where(sessions.c.id.in_(ids)))
    }


def due(connection: sa.Connection, before_ms: int, limit: int | None) -> list[str]:
    return list(connection.scalars(_DUE.limit(limit), {"ms": before_ms}))


def due_for_work(connection: sa.Connection, before_ms: int, limit: int | None) -> list[str]:
    """Without those that are at rest until a timer fires, which hold no lease and may be very many."""
    # Not EXISTS, for which PostgreSQL may read every timer.
    first = sa.select(sa.func.min(timers.c.due_ms)).where(timers.c.session_id == sessions.c.id)
    is_other = sessions.c.due_ms.is_distinct_from(first.scalar_subquery())
    query = _DUE.where(sa.or_(sessions.c.activity > int(Activity.HELD), is_other))
    return list(connection.scalars(query.limit(limit), {"ms": before_ms}))


def next_due_ms(connection: sa.Connection, after_ms: int) -> int | None:
    first: int | None = connection.scalar(_NEXT_DUE, {"ms": after_ms})
    return first


def ready(connection: sa.Connection, limit: int) -> dict[str, list[str]]:
    """Each tenant's oldest sessions that want a runner. It jumps over the rest of a long backlog."""
    found: dict[str, list[str]] = {}
    after = ""
    while True:
        rows = connection.execute(_READY, {"after": after, "rows": limit}).all()
        page: dict[str, list[str]] = {}
        for tenant, session_id in rows:
            page.setdefault(tenant, []).append(session_id)
        found |= page
        if len(rows) < limit:
            return found
        # The last tenant's list may be cut short, so it is read again unless it filled the page.
        after = list(page)[-2:][0]


def leased(connection: sa.Connection) -> dict[str, str]:
    """The tenant of each session that has a runner."""
    query = sa.select(sessions.c.id, sessions.c.tenant).filter_by(activity=int(Activity.LEASED))
    return {row.id: row.tenant for row in connection.execute(query)}


def ended_turn(connection: sa.Connection, session_id: str, turn_id: str) -> Turn | None:
    turn = connection.scalar(sa.select(turns.c.turn).filter_by(session_id=session_id, turn_id=turn_id))
    return None if turn is None else Turn.FromString(turn)


def _page_query() -> sa.Executable:
    rows = (
        sa.select(commits.c.last_seq, commits.c.events, commits.c.size)
        .where(commits.c.session_id == sa.bindparam("session_id"), commits.c.last_seq > sa.bindparam("after"))
        .order_by(commits.c.last_seq)
        .limit(sa.bindparam("rows"))
        .subquery()
    )
    before = sa.func.sum(rows.c.size).over(order_by=rows.c.last_seq) - rows.c.size
    sized = sa.select(rows.c.last_seq, rows.c.events, before.label("before")).subquery()
    return sa.select(sized.c.events).where(sized.c.before < PAGE_BYTES).order_by(sized.c.last_seq)


_PAGE = _page_query()


async def events_after(database: Database, session_id: str, after: int) -> list[Event]:
    """One page: whole commits, until they pass PAGE_BYTES."""
    return _unpack_page(await database.read(_page, session_id, after, _ROWS_PER_PAGE), after)


def _page(connection: sa.Connection, session_id: str, after: int, rows: int) -> Sequence[bytes]:
    return connection.scalars(_PAGE, {"session_id": session_id, "after": after, "rows": rows}).all()


def _unpack_page(page: Sequence[bytes], after: int) -> list[Event]:
    return [event for event in events_in(page) if event.seq > after]


def events_at(connection: sa.Connection, session_id: str, seqs: Collection[int]) -> dict[int, Event]:
    found: dict[int, Event] = {}
    for seq in sorted(seqs):
        if seq not in found:
            commit = _page(connection, session_id, seq - 1, rows=1)
            found.update((event.seq, event) for event in _unpack_page(commit, seq - 1))
    return found


def in_groups(items: Collection[T]) -> Iterator[list[T]]:
    """Keeps an IN list under the databases' limits on parameters."""
    remaining = iter(items)
    while group := list(itertools.islice(remaining, 1000)):
        yield group


def waiting_until(
    connection: sa.Connection, tenant: str, cutoff_ms: int | None, after: tuple[int, str], limit: int
) -> tuple[int, list[tuple[int, State]]]:
    """The cutoff, and the next sessions that began to wait by then, each with that time.

    A new cutoff is the latest such time in the store, so it does not depend on this replica's clock.
    """
    if cutoff_ms is None:
        since = sessions.c.waiting_ms
        latest = sa.select(sa.func.max(since)).where(sessions.c.tenant == tenant, since.is_not(None))
        cutoff_ms = int(connection.scalar(latest) or 0)
    found = longest_waiting(connection, tenant, after, limit)
    return cutoff_ms, [(since_ms, state) for since_ms, state in found if since_ms <= cutoff_ms]


# A session's descendants, by the index of parents.


def descendants(session_id: str) -> sa.Select[str]:
    found = sa.select(sessions.c.id).where(sessions.c.parent == session_id).cte(recursive=True)
    found = found.union_all(sa.select(sessions.c.id).where(sessions.c.parent == found.c.id))
    return sa.select(found.c.id)


def ids_below(connection: sa.Connection, *ancestor_ids: str) -> list[str]:
    """A level at a time. For the recursive query, PostgreSQL may read every session's children."""
    found, level = [], list(ancestor_ids)
    while level:
        queries = (sa.select(sessions.c.id).where(sessions.c.parent.in_(ids)) for ids in in_groups(level))
        level = [child for query in queries for child in connection.scalars(query)]
        found += level
    return found


def descendant_with_receipt(connection: sa.Connection, ancestor_id: str, key: str) -> str | None:
    """The descendant that has a receipt for the key."""
    below = receipts.c.session_id.in_(descendants(ancestor_id))
    query = sa.select(receipts.c.session_id).where(below, receipts.c.key == key)
    return connection.scalars(query).first()


def family_members(connection: sa.Connection, root_id: str) -> list[str]:
    return [root_id, *connection.scalars(descendants(root_id))]


def oldest_descendants(connection: sa.Connection, ancestor_id: str, limit: int) -> tuple[int, list[State]]:
    """How many descendants there are, and the oldest of them."""
    below = sorted(ids_below(connection, ancestor_id))
    query = sa.select(sessions.c.state).where(sessions.c.id.in_(below[:limit])).order_by(sessions.c.id)
    return len(below), [State.FromString(state) for state in connection.scalars(query)] if below else []


def pending_deliveries(connection: sa.Connection, session_id: str) -> int:
    """Of the session and its descendants."""
    pending = sa.select(sa.func.count()).where(deliveries.c.due_ms.is_not(None))
    groups = in_groups([session_id, *ids_below(connection, session_id)])
    return sum(connection.scalar(pending.where(deliveries.c.session_id.in_(ids))) or 0 for ids in groups)


def busy_descendants(connection: sa.Connection, ancestor_id: str) -> list[State]:
    below = sessions.c.id.in_(descendants(ancestor_id))
    query = sa.select(sessions.c.state).where(below, sessions.c.activity >= int(Activity.BUSY))
    return [State.FromString(state) for state in connection.scalars(query)]


def ready_in_family(connection: sa.Connection, session_id: str) -> tuple[str, list[str]]:
    """The root of the session's family, and the members that want a runner, the longest waiting first."""
    stored = connection.scalar(sa.select(sessions.c.state).filter_by(id=session_id))
    root_id = (stored and State.FromString(stored).parent.root_session_id) or session_id
    members = sessions.c.id.in_(descendants(root_id).union_all(sa.select(sa.literal(root_id))))
    query = sa.select(sessions.c.id).where(members, sessions.c.ready_ms.is_not(None))
    return root_id, list(connection.scalars(query.order_by(sessions.c.ready_ms)))
