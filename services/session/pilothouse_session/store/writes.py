"""Commits many sessions at once. A session whose version has moved on loses, and only that one."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from pilothouse.database import transaction
from pilothouse_session.store import tables

Row = tuple[Any, ...]


@dataclass(slots=True)
class Write:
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
    # Rows to insert, with their columns in the table's order.
    commits: list[Row] = field(default_factory=list)
    turns: list[Row] = field(default_factory=list)
    receipts: list[Row] = field(default_factory=list)
    deliveries: list[Row] = field(default_factory=list)
    # For a session that this write creates: its tenant, and its name and idempotency key, which may be empty.
    new: tuple[str, str, str] | None = None
    # Stored only at creation. Empty for a session that is nobody's child.
    parent: str = ""


def commit(connection: sa.Connection, writes: Sequence[Write], outbox: bool) -> set[str]:
    """Returns the sessions that won. One also loses if its receipt, name or creation key is taken."""
    if connection.dialect.name == "postgresql":
        return _commit_in_one_statement(connection, writes, outbox)
    with transaction(connection):
        return _commit_sqlite(connection, writes, outbox)


def commit_copy(connection: sa.Connection, write: Write, history: Sequence[Row], outbox: bool) -> bool:
    """Creates a session with earlier commits, which stay out of the outbox. False if it lost."""
    put = _commit_in_one_statement if connection.dialect.name == "postgresql" else _commit_sqlite
    columns = tables.commits.columns.keys()
    with transaction(connection):
        for row in history:
            connection.execute(tables.commits.insert(), dict(zip(columns, row, strict=True)))
        # Last, so that nobody waits long for the lock on its name.
        if not (won := bool(put(connection, [write], outbox))):
            connection.execute(tables.commits.delete().filter_by(session_id=write.session_id))
    return won


def _commit_sqlite(connection: sa.Connection, writes: Sequence[Write], outbox: bool) -> set[str]:
    winners = [write for write in writes if _put_session_sqlite(connection, write)]
    rows = _rows_by_table(winners)
    if outbox and "commits" in rows:
        rows["outbox"] = [row[:2] for row in rows["commits"]]
    for table, values in rows.items():
        connection.exec_driver_sql(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values[0]))})", values)
    return {write.session_id for write in winners}


def _rows_by_table(writes: Sequence[Write]) -> dict[str, list[Row]]:
    rows = {
        "commits": [row for write in writes for row in write.commits],
        "turns": [row for write in writes for row in write.turns],
        "receipts": [row for write in writes for row in write.receipts],
        "deliveries": [row for write in writes for row in write.deliveries],
    }
    return {table: values for table, values in rows.items() if values}


def _put_session_sqlite(connection: sa.Connection, write: Write) -> bool:
    if write.new:
        inserted = connection.exec_driver_sql(
            "INSERT INTO sessions (id, version, seq, due_ms, ready_ms, waiting_ms, state,"
            " activity, active_ms, tenant, name, create_key, parent)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, nullif(?, ''), nullif(?, ''), nullif(?, ''))"
            " ON CONFLICT DO NOTHING",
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
                *write.new,
                write.parent,
            ),
        )
        return inserted.rowcount == 1
    taken = "SELECT 1 FROM receipts WHERE session_id = ? AND key = ?"
    if any(connection.exec_driver_sql(taken, receipt[:2]).first() for receipt in write.receipts):
        return False
    updated = connection.exec_driver_sql(
        "UPDATE sessions SET version = version + 1, seq = ?, due_ms = ?, ready_ms = ?, state = ?,"
        " activity = ?, active_ms = ?,"
        " waiting_ms = CASE WHEN ? THEN coalesce(waiting_ms, ?) END WHERE id = ? AND version = ?",
        (
            write.seq,
            write.due_ms,
            write.ready_ms,
            write.state,
            write.activity,
            write.active_ms,
            write.waiting_ms is not None,
            write.waiting_ms,
            write.session_id,
            write.version,
        ),
    )
    return updated.rowcount == 1


def _commit_in_one_statement(connection: sa.Connection, writes: Sequence[Write], outbox: bool) -> set[str]:
    """One round trip, and no lock is held while this process runs, so a paused replica blocks nobody."""
    rows = _rows_by_table(writes)
    # Locking in one order keeps two replicas from deadlocking.
    creates = any(write.new for write in writes)
    heads = sorted(
        (w.session_id, w.version, w.seq, *map(_in_array, (w.due_ms, w.ready_ms, w.waiting_ms)), w.state)
        + (w.activity, w.active_ms)
        + ((int(bool(w.new)), *(w.new or ("", "", "")), w.parent) if creates else ())
        for w in writes
    )
    columns = [list(column) for table in (heads, *rows.values()) for column in zip(*table, strict=True)]
    won = connection.exec_driver_sql(_statement(tuple(rows), creates, outbox), tuple(columns))
    return set(won.scalars())


def _in_array(time_ms: int | None) -> int:
    """An array of nothing but NULL has no type to be sent as. 0 is a time like any other."""
    return -1 if time_ms is None else time_ms


@functools.cache
def _statement(filled: tuple[str, ...], creates: bool, outbox: bool) -> str:
    """Each table's rows arrive as one binary array for each column."""
    arrays = "%b::text[], %b::int8[], %b::int8[], %b::int8[], %b::int8[], %b::int8[], %b::bytea[]"
    arrays += ", %b::int8[], %b::int8[]"
    names = "id, version, seq, due_ms, ready_ms, waiting_ms, state, activity, active_ms"
    if creates:
        arrays += ", %b::int8[], %b::text[], %b::text[], %b::text[], %b::text[]"
        names += ", is_new, tenant, name, create_key, parent"
    parts = [f"heads AS (SELECT * FROM unnest({arrays}) AS head({names}))"]
    for name in filled:
        columns = tables.metadata.tables[name].columns
        arrays = ", ".join(f"%b::{_array_type(column.type)}" for column in columns)
        parts.append(f"new_{name} AS (SELECT * FROM unnest({arrays}) AS new({', '.join(columns.keys())}))")
    repeats = "SELECT session_id FROM new_receipts JOIN receipts USING (session_id, key)"
    fresh = f" AND heads.id NOT IN ({repeats})" if "receipts" in filled else ""
    parts += [
        "locked AS (SELECT heads.* FROM heads JOIN sessions USING (id)"
        f" WHERE sessions.version = heads.version{fresh} ORDER BY id FOR UPDATE OF sessions)",
        "updated AS (UPDATE sessions SET version = locked.version + 1, seq = locked.seq,"
        " state = locked.state, due_ms = nullif(locked.due_ms, -1), ready_ms = nullif(locked.ready_ms, -1),"
        " activity = locked.activity, active_ms = locked.active_ms,"
        " waiting_ms = CASE WHEN locked.waiting_ms >= 0"
        " THEN coalesce(sessions.waiting_ms, locked.waiting_ms) END"
        " FROM locked WHERE sessions.id = locked.id RETURNING sessions.id)",
    ]
    if creates:
        parts += [
            "created AS (INSERT INTO sessions"
            " (id, version, seq, due_ms, ready_ms, waiting_ms, state, activity, active_ms,"
            " tenant, name, create_key, parent)"
            " SELECT id, version + 1, seq, nullif(due_ms, -1), nullif(ready_ms, -1), nullif(waiting_ms, -1),"
            " state, activity, active_ms, tenant, nullif(name, ''),"
            " nullif(create_key, ''), nullif(parent, '')"
            " FROM heads WHERE is_new = 1"
            " ORDER BY tenant, name, create_key ON CONFLICT DO NOTHING RETURNING id)",
            "won AS (TABLE updated UNION ALL TABLE created)",
        ]
    else:
        parts.append("won AS (TABLE updated)")
    of_winners = "WHERE session_id IN (SELECT id FROM won)"
    parts += [f"put_{name} AS (INSERT INTO {name} SELECT * FROM new_{name} {of_winners})" for name in filled]
    if outbox and "commits" in filled:
        parts.append(
            f"put_outbox AS (INSERT INTO outbox SELECT session_id, last_seq FROM new_commits {of_winners})"
        )
    return f"WITH {', '.join(parts)} SELECT id FROM won"


def _array_type(column_type: sa.types.TypeEngine[Any]) -> str:
    return {str: "text[]", int: "int8[]", bytes: "bytea[]"}[column_type.python_type]
