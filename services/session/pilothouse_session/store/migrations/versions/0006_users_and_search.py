"""Users, filters, text search and usage. No log is read here: each one is queued for the indexer."""

import json

import sqlalchemy as sa
from alembic import op

from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.v1.state_pb2 import State

revision = "0006"
down_revision = "0005"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

_SESSIONS_AT_ONCE = 5000
_FILL = {
    "sqlite": "UPDATE sessions SET agent = :agent, status = :status"
    " WHERE id IN (SELECT value FROM json_each(:ids))",
    "postgresql": "UPDATE sessions SET agent = :agent, status = :status"
    " WHERE id = ANY (ARRAY(SELECT json_array_elements_text(CAST(:ids AS json))))",
}
_FULL_TEXT = {
    "sqlite": "CREATE VIRTUAL TABLE search_fts USING fts5(checksums, content='', detail=none)",
    "postgresql": "CREATE INDEX search_fts ON search_texts"
    " USING gin (array_to_tsvector(string_to_array(btrim(terms), ' ')))",
}
_SUMS = (
    *("requests", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
    *("cache_write_tokens", "cost", "estimated"),
)


def upgrade() -> None:
    connection = op.get_bind()
    op.drop_index("sessions_roots")
    op.add_column("sessions", sa.Column("user_id", Id))
    op.add_column("sessions", sa.Column("agent", Id))
    op.add_column("sessions", sa.Column("status", sa.BigInteger))
    _fill_columns(connection)
    _index_where("sessions_recent", "sessions", "tenant active_ms id status agent", "parent IS NULL")
    _index_where(
        "sessions_user", "sessions", "tenant user_id active_ms id", "parent IS NULL AND user_id IS NOT NULL"
    )
    op.create_table(
        "session_metadata",
        sa.Column("session_id", Id, primary_key=True),
        sa.Column("digest", Id, primary_key=True),
        sa.Index("session_metadata_digest", "digest", "session_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "search_queue",
        sa.Column("session_id", Id, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sqlite_with_rowid=False,
    )
    op.execute("INSERT INTO search_queue SELECT id, seq, tenant FROM sessions")
    op.create_table(
        "search_cursors",
        sa.Column("session_id", Id, primary_key=True),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("fold", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "search_texts",
        sa.Column("session_id", Id, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("piece", sa.BigInteger, primary_key=True),
        sa.Column("last_seq", sa.BigInteger, nullable=False),
        sa.Column("internal", sa.BigInteger, nullable=False),
        sa.Column("fts_row", sa.BigInteger),
        sa.Column("terms", Id, nullable=False),
    )
    _index_where("search_texts_fts_row", "search_texts", "fts_row session_id", "fts_row IS NOT NULL")
    op.execute(_FULL_TEXT[connection.dialect.name])
    op.create_table(
        "usage_totals",
        sa.Column("tenant", Id, primary_key=True),
        sa.Column("level", sa.BigInteger, primary_key=True),
        sa.Column("user_id", Id, primary_key=True),
        sa.Column("start_ms", sa.BigInteger, primary_key=True),
        sa.Column("agent", Id, primary_key=True),
        sa.Column("model", Id, primary_key=True),
        *(sa.Column(name, sa.Double, nullable=False) for name in _SUMS),
        sa.Index("usage_totals_time", "tenant", "level", "start_ms"),
        sqlite_with_rowid=False,
    )


def _index_where(name: str, table: str, columns: str, condition: str) -> None:
    where = sa.text(condition)
    op.create_index(name, table, columns.split(), postgresql_where=where, sqlite_where=where)


def _fill_columns(connection: sa.Connection) -> None:
    page = sa.text(f"SELECT id, state FROM sessions WHERE id > :after ORDER BY id LIMIT {_SESSIONS_AT_ONCE}")
    after = ""
    while rows := connection.execute(page, {"after": after}).all():
        alike: dict[tuple[str, int], list[str]] = {}
        for session_id, stored in rows:
            state = State.FromString(stored)
            queued = any(item.kind == ev.INPUT_KIND_REQUEST for item in state.inbox)
            status = state.turn.status or (ev.TURN_STATUS_QUEUED if queued else state.ended_turn.status)
            alike.setdefault((state.agent, status), []).append(session_id)
        for (agent, number), ids in alike.items():
            values = {"agent": agent, "status": number, "ids": json.dumps(ids)}
            connection.execute(sa.text(_FILL[connection.dialect.name]), values)
        after = rows[-1].id
