"""The index of waiting timers."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "timers",
        sa.Column("session_id", Id, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("user_id", Id, nullable=False),
        sa.Column("due_ms", sa.BigInteger, nullable=False),
        sa.Column("restored", sa.BigInteger, nullable=False),
        sa.Column("timer", sa.LargeBinary, nullable=False),
        sa.Index("timers_tenant", "tenant", "due_ms", "session_id", "seq"),
        sa.Index("timers_user", "tenant", "user_id", "due_ms", "session_id", "seq"),
    )
