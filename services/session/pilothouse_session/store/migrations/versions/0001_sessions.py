"""The session service's tables. tables.py says what the columns mean."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    _create_sessions()
    _create_log()
    _create_deletion()
    _create_deliveries()
    _create_relay()


def _create_table(name: str, *columns: sa.schema.SchemaItem) -> None:
    op.create_table(name, sa.Column("session_id", Id, primary_key=True), *columns)


def _index_where_set(name: str, column: str, columns: list[str], *, unique: bool = False) -> sa.Index:
    present = sa.text(f"{column} IS NOT NULL")
    return sa.Index(name, *columns, unique=unique, postgresql_where=present, sqlite_where=present)


def _create_sessions() -> None:
    op.create_table(
        "sessions",
        sa.Column("id", Id, primary_key=True),
        sa.Column("name", Id),
        sa.Column("create_key", Id),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("due_ms", sa.BigInteger),
        sa.Column("ready_ms", sa.BigInteger),
        sa.Column("state", sa.LargeBinary, nullable=False),
        sa.Column("waiting_ms", sa.BigInteger),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("activity", sa.BigInteger, nullable=False),
        sa.Column("active_ms", sa.BigInteger, nullable=False),
        sa.Column("parent", Id),
        sa.Index("sessions_tenant", "tenant", "id"),
        sa.Index("sessions_activity", "activity", "active_ms"),
        _index_where_set("sessions_name", "name", ["tenant", "name"], unique=True),
        _index_where_set("sessions_create_key", "create_key", ["tenant", "create_key"], unique=True),
        _index_where_set("sessions_due_ms", "due_ms", ["due_ms"]),
        _index_where_set("sessions_ready_ms", "ready_ms", ["tenant", "ready_ms"]),
        _index_where_set("sessions_waiting", "waiting_ms", ["tenant", "waiting_ms", "id"]),
        _index_where_set("sessions_parent", "parent", ["parent", "id"]),
    )


def _create_log() -> None:
    _create_table(
        "commits",
        sa.Column("last_seq", sa.BigInteger, primary_key=True),
        sa.Column("first_seq", sa.BigInteger, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("events", sa.LargeBinary, nullable=False),
    )
    _create_table(
        "turns", sa.Column("turn_id", Id, primary_key=True), sa.Column("turn", sa.LargeBinary, nullable=False)
    )
    _create_table(
        "receipts",
        sa.Column("key", Id, primary_key=True),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("reply", sa.LargeBinary, nullable=False),
        sa.Column("stored_ms", sa.BigInteger, nullable=False),
        sa.Index("receipts_stored_ms", "stored_ms"),
    )


def _create_deletion() -> None:
    _create_table(
        "tombstones",
        sa.Column("tenant", Id, nullable=False),
        sa.Column("key", Id, nullable=False),
        sa.Column("stored_ms", sa.BigInteger, nullable=False),
        sa.Index("tombstones_stored_ms", "stored_ms"),
    )
    _create_table(
        "erasures",
        sa.Column("part", Id, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("due_ms", sa.BigInteger, nullable=False),
        sa.Column("repeats", sa.Integer, nullable=False),
        sa.Index("erasures_due", "part", "due_ms"),
    )


def _create_deliveries() -> None:
    _create_table(
        "deliveries",
        sa.Column("id", Id, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("webhook", Id, nullable=False),
        sa.Column("type", Id, nullable=False),
        sa.Column("turn_id", Id, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("created_ms", sa.BigInteger, nullable=False),
        sa.Column("due_ms", sa.BigInteger),
        sa.Column("status", sa.Integer, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("error", sa.Text, nullable=False),
        sa.Index("deliveries_tenant", "tenant", "id"),
        sa.Index("deliveries_created_ms", "created_ms"),
        _index_where_set("deliveries_due", "due_ms", ["webhook", "due_ms"]),
    )


def _create_relay() -> None:
    _create_table("outbox", sa.Column("last_seq", sa.BigInteger, primary_key=True))
    lease = op.create_table(
        "relay_lease",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("owner", Id, nullable=False),
        sa.Column("until_ms", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(lease, [{"id": 1, "owner": "", "until_ms": 0}])
