"""Stores many sessions in one transaction. A session whose version has moved on loses, and only that one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from pilothouse._server.database import Database, transaction
from pilothouse.v1.events_pb2 import TURN_STATUS_QUEUED
from pilothouse_session.core import queries
from pilothouse_session.core.search_terms import metadata_digests
from pilothouse_session.store import identity, tables
from pilothouse_session.store.identity import POSTGRES_TOKEN, Fence
from pilothouse_session.store.tables import Row
from pilothouse_session.v1.state_pb2 import State


@dataclass(slots=True)
class Write:
    """What one session stores in one commit."""

    session_id: str
    # The version that this was decided on.
    version: int
    seq: int
    due_ms: int | None
    ready_ms: int | None
    state: bytes
    # If the session waits already, the earlier time stays.
    waiting_ms: int | None = None
    activity: int = 0
    active_ms: int = 0
    status: int = 0
    # Empty unless the turn queues for a model, which that of a new session never does.
    model_queue: str = ""
    model_rank: int | None = None
    # Rows to insert, with their columns in the table's order.
    commits: list[Row] = field(default_factory=list)
    turns: list[Row] = field(default_factory=list)
    receipts: list[Row] = field(default_factory=list)
    deliveries: list[Row] = field(default_factory=list)
    search_queue: list[Row] = field(default_factory=list)
    session_metadata: list[Row] = field(default_factory=list)
    timers: list[Row] = field(default_factory=list)
    # The keys of rows to delete.
    ended_timers: list[Row] = field(default_factory=list)
    # For a session that this write creates: its tenant, and its name and idempotency key, which may be empty.
    new: tuple[str, str, str] | None = None
    # Stored only at creation. The first two may be empty.
    parent: str = ""
    user: str = ""
    agent: str = ""
    # An effect may follow this write.
    has_open_calls: bool = False

    def create(self, state: State, key: str) -> None:
        self.new = (queries.tenant(state), state.name, key)
        self.parent, self.user, self.agent = state.parent.session_id, state.user, state.agent
        digests = metadata_digests(queries.tenant(state), state.metadata)
        self.session_metadata = [(self.session_id, digest) for digest in digests]

    def queue_for_search(self, state: State) -> None:
        self.search_queue = [(self.session_id, self.seq, queries.tenant(state))]


def write_of(state: State, version: int) -> Write:
    """The state with the columns that sweeps search by."""
    activity = queries.activity(state)
    leased = activity is queries.Activity.LEASED
    model_queue, model_rank = queries.model_queue(state) or ("", None)
    ready_ms = None
    if queries.wants_runner(state):
        ready_ms = queries.queue_rank(state.updated_ms, batch=queries.is_batch(state))
    return Write(
        session_id=state.session_id,
        version=version,
        seq=state.seq,
        due_ms=queries.next_deadline_ms(state),
        ready_ms=ready_ms,
        model_queue=model_queue,
        model_rank=model_rank,
        waiting_ms=queries.waiting_since_ms(state),
        activity=activity.value,
        # It is indexed, and PostgreSQL updates a row in place only while no indexed column changes.
        active_ms=state.run_started_ms if leased else queries.last_active_ms(state),
        status=_turn_status(state),
        state=state.SerializeToString(),
    )


def _turn_status(state: State) -> int:
    """As in the API's Session."""
    return state.turn.status or (TURN_STATUS_QUEUED if queries.queue(state) else state.ended_turn.status)


async def commit(
    database: Database, writes: Sequence[Write], outbox: bool, fence: Fence | None = None
) -> set[str]:
    """Returns the sessions that won. One also loses if its receipt, name or creation key is taken.

    All lose if the store is no longer the one that `fence` describes.
    """
    if database.is_postgres:
        won = await database.write_on_loop(
            *_postgres_statement(writes, outbox, fence.token if fence else None)
        )
        return {session_id for (session_id,) in won}
    return await database.write(_commit_on_sqlite, writes, outbox, fence)


def commit_copy(connection: sa.Connection, write: Write, history: Sequence[Row], outbox: bool) -> bool:
    """Creates a session with earlier commits, which stay out of the outbox. False if it lost."""
    columns = tables.commits.columns.keys()
    with transaction(connection):
        for row in history:
            connection.execute(tables.commits.insert(), dict(zip(columns, row, strict=True)))
        # Last, so that nobody waits long for the lock on its name.
        if connection.dialect.name == "postgresql":
            won = bool(connection.exec_driver_sql(*_postgres_statement([write], outbox)).all())
        else:
            won = bool(_put_on_sqlite(connection, [write], outbox))
        if not won:
            connection.execute(tables.commits.delete().filter_by(session_id=write.session_id))
    return won


def _rows_by_table(writes: Sequence[Write]) -> dict[str, list[Row]]:
    rows = {
        "commits": [row for write in writes for row in write.commits],
        "turns": [row for write in writes for row in write.turns],
        "receipts": [row for write in writes for row in write.receipts],
        "deliveries": [row for write in writes for row in write.deliveries],
        "search_queue": [row for write in writes for row in write.search_queue],
        "session_metadata": [row for write in writes for row in write.session_metadata],
        "timers": [row for write in writes for row in write.timers],
        "ended_timers": [row for write in writes for row in write.ended_timers],
    }
    return {table: values for table, values in rows.items() if values}


# PostgreSQL: one statement, which returns the sessions that won. It is one round trip, and no lock is held
# while this process runs, so a paused replica blocks nobody.


_TYPES = {str: "text", int: "int8", bytes: "bytea"}


_HEAD = {
    "id": str,
    **dict.fromkeys(("version", "seq", "due_ms", "ready_ms", "waiting_ms", "activity", "active_ms"), int),
    "status": int,
    "state": bytes,
}


_COLUMNS: dict[str, Mapping[str, type]] = {
    "changed": _HEAD | {"model_queue": str, "model_rank": int},
    "fresh": _HEAD | dict.fromkeys(("tenant", "name", "create_key", "parent", "user_id", "agent"), str),
    "ended_timers": {"session_id": str, "seq": int},
    **{
        name: {column.name: column.type.python_type for column in table.columns}
        for name, table in tables.metadata.tables.items()
    },
}
_UPDATE = (
    "UPDATE sessions SET version = head.version + 1, seq = head.seq, state = head.state,"
    " due_ms = nullif(head.due_ms, -1), ready_ms = nullif(head.ready_ms, -1),"
    " activity = head.activity, active_ms = head.active_ms, status = head.status,"
    " model_queue = nullif(head.model_queue, ''), model_rank = nullif(head.model_rank, 0),"
    " waiting_ms = CASE WHEN head.waiting_ms >= 0 THEN coalesce(sessions.waiting_ms, head.waiting_ms) END"
)


_CREATE = (
    "INSERT INTO sessions"
    " (id, version, seq, due_ms, ready_ms, waiting_ms, activity, active_ms, status, state,"
    " tenant, name, create_key, parent, user_id, agent)"
    " SELECT id, version + 1, seq, nullif(due_ms, -1), nullif(ready_ms, -1), nullif(waiting_ms, -1),"
    " activity, active_ms, status, state, tenant, nullif(name, ''), nullif(create_key, ''),"
    " nullif(parent, ''), nullif(user_id, ''), agent"
    " FROM new_fresh ORDER BY tenant, name, create_key ON CONFLICT DO NOTHING RETURNING id"
)


def _postgres_statement(writes: Sequence[Write], outbox: bool, token: str | None = None) -> tuple[str, Row]:
    """The statement and its values: an array for each column, or plain values if no table has two rows."""
    rows = _rows_by_table(writes)
    for write in writes:
        if write.new:
            rows.setdefault("fresh", []).append(
                (*_head(write), *write.new, write.parent, write.user, write.agent)
            )
        else:
            rows.setdefault("changed", []).append((*_head(write), write.model_queue, write.model_rank or 0))
    if single := all(len(table) == 1 for table in rows.values()):
        values = tuple(value for [row] in rows.values() for value in row)
    else:
        values = tuple(list(column) for table in rows.values() for column in zip(*table, strict=True))
    return _postgres_sql(tuple(rows), single, outbox, bool(token)), (token, *values) if token else values


def _head(write: Write) -> Row:
    # An array of nothing but NULL has no type to be sent as. 0 is a time like any other.
    times = [-1 if ms is None else ms for ms in (write.due_ms, write.ready_ms, write.waiting_ms)]
    listed = (write.activity, write.active_ms, write.status)
    return (write.session_id, write.version, write.seq, *times, *listed, write.state)


@functools.cache
def _postgres_sql(filled: tuple[str, ...], single: bool, outbox: bool, fenced: bool) -> str:
    parts = (
        {"fence": f"SELECT FROM store_identity WHERE id = 1 AND {POSTGRES_TOKEN} = %b::text"}
        if fenced
        else {}
    )
    for name in filled:
        guard = " WHERE EXISTS (TABLE fence)" if fenced and name in ("changed", "fresh") else ""
        parts[f"new_{name}"] = _rows_sql(name, single) + guard
    if "changed" in filled:
        parts["updated"] = _update_sql(single, "receipts" in filled)
    if "fresh" in filled:
        parts["created"] = _CREATE
    parts["won"] = " UNION ALL ".join(f"TABLE {name}" for name in ("updated", "created") if name in parts)
    of_winners = "WHERE session_id IN (SELECT id FROM won)"
    for name in filled:
        if name in tables.metadata.tables:
            parts[f"put_{name}"] = f"INSERT INTO {name} SELECT * FROM new_{name} {of_winners}"
    if "ended_timers" in filled:
        parts["end_timers"] = (
            f"DELETE FROM timers WHERE (session_id, seq) IN (SELECT * FROM new_ended_timers {of_winners})"
        )
    if outbox and "commits" in filled:
        parts["put_outbox"] = f"INSERT INTO outbox SELECT session_id, last_seq FROM new_commits {of_winners}"
    return f"WITH {', '.join(f'{name} AS ({query})' for name, query in parts.items())} SELECT id FROM won"


def _rows_sql(name: str, single: bool) -> str:
    columns = _COLUMNS[name]
    if single:
        return "SELECT " + ", ".join(f"%b::{_TYPES[kind]} AS {column}" for column, kind in columns.items())
    arrays = ", ".join(f"%b::{_TYPES[kind]}[]" for kind in columns.values())
    return f"SELECT * FROM unnest({arrays}) AS new({', '.join(columns)})"


def _update_sql(single: bool, has_receipts: bool) -> str:
    current = "sessions.id = head.id AND sessions.version = head.version"
    if has_receipts:
        repeats = "SELECT session_id FROM new_receipts JOIN receipts USING (session_id, key)"
        current += f" AND head.id NOT IN ({repeats})"
    if single:
        return f"{_UPDATE} FROM new_changed AS head WHERE {current} RETURNING sessions.id"
    # Locking in one order keeps two replicas from deadlocking.
    return (
        f"WITH head AS (SELECT head.* FROM new_changed AS head, sessions WHERE {current}"
        " ORDER BY head.id FOR UPDATE OF sessions)"
        f" {_UPDATE} FROM head WHERE sessions.id = head.id RETURNING sessions.id"
    )


# SQLite: a statement for each session, within one transaction.


def _commit_on_sqlite(
    connection: sa.Connection, writes: Sequence[Write], outbox: bool, fence: Fence | None
) -> set[str]:
    mark, count = fence.mark if fence else None, None
    with transaction(connection):
        # The mark must show any commit that an effect follows. It shows the others a moment later.
        counts = any(write.has_open_calls for write in writes)
        if fence and mark and counts and not (count := identity.count_commit(connection, fence, mark)):
            return set()
        winners = _put_on_sqlite(connection, writes, outbox)
    if mark and count:
        mark.move_to(count)
    elif mark:
        mark.is_behind = True
    return winners


def _put_on_sqlite(connection: sa.Connection, writes: Sequence[Write], outbox: bool) -> set[str]:
    winners = [write for write in writes if _put_session(connection, write)]
    rows = _rows_by_table(winners)
    if outbox and "commits" in rows:
        rows["outbox"] = [row[:2] for row in rows["commits"]]
    if ended := rows.pop("ended_timers", None):
        connection.exec_driver_sql("DELETE FROM timers WHERE session_id = ? AND seq = ?", ended)
    for table, values in rows.items():
        connection.exec_driver_sql(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values[0]))})", values)
    return {write.session_id for write in winners}


def _put_session(connection: sa.Connection, write: Write) -> bool:
    if write.new:
        inserted = connection.exec_driver_sql(
            "INSERT INTO sessions (id, version, seq, due_ms, ready_ms, waiting_ms, state,"
            " activity, active_ms, status, tenant, name, create_key, parent, user_id, agent)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, nullif(?, ''), nullif(?, ''), nullif(?, ''),"
            " nullif(?, ''), ?) ON CONFLICT DO NOTHING",
            (
                write.session_id,
                write.version + 1,
                write.seq,
                write.due_ms,
                write.ready_ms,
                write.waiting_ms,
                write.state,
                write.activity,
                write.active_ms,
                write.status,
                *write.new,
                write.parent,
                write.user,
                write.agent,
            ),
        )
        return inserted.rowcount == 1
    taken = "SELECT 1 FROM receipts WHERE session_id = ? AND key = ?"
    if any(connection.exec_driver_sql(taken, receipt[:2]).first() for receipt in write.receipts):
        return False
    updated = connection.exec_driver_sql(
        "UPDATE sessions SET version = version + 1, seq = ?, due_ms = ?, ready_ms = ?, state = ?,"
        " activity = ?, active_ms = ?, status = ?, model_queue = nullif(?, ''), model_rank = ?,"
        " waiting_ms = CASE WHEN ? THEN coalesce(waiting_ms, ?) END WHERE id = ? AND version = ?",
        (
            write.seq,
            write.due_ms,
            write.ready_ms,
            write.state,
            write.activity,
            write.active_ms,
            write.status,
            write.model_queue,
            write.model_rank,
            write.waiting_ms is not None,
            write.waiting_ms,
            write.session_id,
            write.version,
        ),
    )
    return updated.rowcount == 1
