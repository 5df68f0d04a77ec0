"""The commits that are still to be published, and the lease on publishing them."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from pilothouse._common.clock import now_ms, steady_end_ms, steady_ms
from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.limits import PAGE_BYTES
from pilothouse._server.database import Database
from pilothouse_session.store.tables import batch_in, commits, outbox, relay_lease, sessions

_ROWS = 2000
_BYTES = 16 * PAGE_BYTES


class Unrelayed(NamedTuple):
    session_id: str
    first_seq: int
    last_seq: int
    events: bytes
    tenant: str = DEFAULT_TENANT


def release_lease(connection: sa.Connection, owner: str) -> None:
    connection.execute(relay_lease.update().filter_by(owner=owner).values(until_ms=0))


@functools.cache
def _unrelayed_query(skipping_in: str | None) -> sa.Executable:
    """With a dialect, it skips the sessions in one JSON parameter, as they may be too many for one each."""
    wanted = sa.select(outbox)
    if skipping_in:
        ids = sa.bindparam("skipped", type_=sa.Text)
        if skipping_in == "postgresql":
            skipped = sa.select(sa.func.json_array_elements_text(sa.cast(ids, sa.JSON)))
        else:
            skipped = sa.select(sa.func.json_each(ids).table_valued("value").c.value)
        wanted = wanted.where(outbox.c.session_id.not_in(skipped))
    waiting = wanted.order_by(outbox.c.session_id, outbox.c.last_seq).limit(_ROWS).subquery()

    def of_commit(column: sa.ColumnElement[object]) -> sa.ScalarSelect[object]:
        # A lookup for each row. Given a join, a planner may walk all the commits in order.
        same = (commits.c.session_id == waiting.c.session_id) & (commits.c.last_seq == waiting.c.last_seq)
        return sa.select(column).where(same).scalar_subquery()

    rows = sa.select(
        waiting.c.session_id,
        of_commit(commits.c.first_seq).label("first_seq"),
        waiting.c.last_seq,
        of_commit(commits.c.events).label("events"),
        sa.select(sessions.c.tenant)
        .where(sessions.c.id == waiting.c.session_id)
        .scalar_subquery()
        .label("tenant"),
        of_commit(commits.c.size).label("size"),
    ).subquery()
    order = (rows.c.session_id, rows.c.last_seq)
    sized = sa.select(rows, sa.func.sum(rows.c.size).over(order_by=order).label("total")).subquery()
    return (
        sa.select(*list(sized.c)[:5])
        .where(sized.c.total <= _BYTES)
        .order_by(sized.c.session_id, sized.c.last_seq)
    )


async def unrelayed(
    database: Database, known: Mapping[tuple[str, int], bytes], skipped: Sequence[str] = ()
) -> list[Unrelayed]:
    """The oldest sessions' waiting commits, each session's in order.

    `known` has the events of some, by session and last seq, which saves decompressing them.
    """

    def read(connection: sa.Connection) -> Sequence[Any]:
        query = _unrelayed_query(connection.dialect.name if skipped else None)
        return connection.execute(query, {"skipped": json.dumps(skipped)} if skipped else {}).all()

    rows = await database.read(read)
    return [
        Unrelayed(
            session_id, first_seq, last_seq, known.get((session_id, last_seq)) or batch_in(stored), tenant
        )
        for session_id, first_seq, last_seq, stored, tenant in rows
    ]


def is_full_page(rows: Sequence[Unrelayed]) -> bool:
    """Whether more may be waiting."""
    return len(rows) == _ROWS or sum(len(row.events) for row in rows) > _BYTES // 2


def mark_relayed(connection: sa.Connection, rows: Sequence[Unrelayed]) -> bool:
    """False if some were gone: their session was deleted meanwhile, or another relay sent them too."""
    # A session's commits become visible in order, so all up to the last one that was read are done.
    done = {row.session_id: row.last_seq for row in rows}
    if connection.dialect.name == "postgresql":
        deleted = connection.exec_driver_sql(
            "DELETE FROM outbox USING unnest(%b::text[], %b::int8[]) AS done(session_id, last_seq)"
            " WHERE outbox.session_id = done.session_id AND outbox.last_seq <= done.last_seq",
            (list(done), list(done.values())),
        )
    else:
        deleted = connection.exec_driver_sql(
            "DELETE FROM outbox WHERE session_id = ? AND last_seq <= ?", list(done.items())
        )
    return deleted.rowcount == len(rows)


def clear(connection: sa.Connection, spans: Sequence[tuple[str, int, int]]) -> None:
    """Removes each session's commits from a first seq to a last, and leaves those of other processes."""
    if connection.dialect.name == "postgresql":
        # A locked row is being removed already, and waiting for it could deadlock.
        connection.exec_driver_sql(
            "DELETE FROM outbox WHERE ctid = ANY(ARRAY("
            "SELECT outbox.ctid FROM unnest(%b::text[], %b::int8[], %b::int8[]) AS done(id, first, last)"
            " JOIN outbox ON session_id = id AND last_seq BETWEEN first AND last"
            " FOR UPDATE OF outbox SKIP LOCKED))",
            tuple(map(list, zip(*spans, strict=True))),
        )
    else:
        connection.exec_driver_sql(
            "DELETE FROM outbox WHERE session_id = ? AND last_seq BETWEEN ? AND ?", list(spans)
        )


def oldest(connection: sa.Connection) -> set[tuple[str, int]]:
    """The sessions and last seqs of a page of waiting commits."""
    query = sa.select(outbox.c.session_id, outbox.c.last_seq).order_by(*outbox.primary_key).limit(_ROWS)
    return {(session_id, last_seq) for session_id, last_seq in connection.execute(query)}


class RelayLease:
    """The right to relay, which one replica has at a time. It is timed as in jobs/sweeper.py's LeaseWatch."""

    def __init__(self, database: Database, owner: str, lease_ms: int) -> None:
        self._database = database
        self._owner = owner
        self._lease_ms = lease_ms
        self._held = False
        self._check_at_ms = 0
        # The stored end of another's lease, and its end by the steady clock.
        self._seen_ms = self._end_ms = 0

    async def hold(self) -> bool:
        """Takes or renews it when that is due, and says whether this replica has it."""
        if (now := steady_ms()) >= self._check_at_ms:
            self._held = await self._database.write(self._take)
            self._check_at_ms = now + self._lease_ms // 5
        return self._held

    def _take(self, connection: sa.Connection) -> bool:
        _, owner, until_ms = connection.execute(sa.select(relay_lease)).one()
        if owner != self._owner and until_ms:
            if until_ms != self._seen_ms:
                self._seen_ms, self._end_ms = until_ms, steady_end_ms(until_ms, self._lease_ms)
            if steady_ms() <= self._end_ms:
                return False
        unchanged = relay_lease.update().filter_by(owner=owner, until_ms=until_ms)
        taken = unchanged.values(owner=self._owner, until_ms=now_ms() + self._lease_ms)
        return bool(connection.execute(taken).rowcount)
