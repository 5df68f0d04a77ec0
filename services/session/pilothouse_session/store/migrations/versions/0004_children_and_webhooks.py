"""Child sessions, and the deliveries to webhooks."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("sessions", sa.Column("parent", Id))
    child = sa.column("parent").is_not(None)
    op.create_index(
        "sessions_parent", "sessions", ["parent", "id"], postgresql_where=child, sqlite_where=child
    )
    op.create_table(
        "deliveries",
        sa.Column("session_id", Id, primary_key=True),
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
    )
    op.create_index("deliveries_tenant", "deliveries", ["tenant", "id"])
    op.create_index("deliveries_created_ms", "deliveries", ["created_ms"])
    pending = sa.column("due_ms").is_not(None)
    op.create_index(
        "deliveries_due", "deliveries", ["webhook", "due_ms"], postgresql_where=pending, sqlite_where=pending
    )
