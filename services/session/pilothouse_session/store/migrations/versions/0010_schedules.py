"""Schedules."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "schedules",
        sa.Column("tenant", Id, primary_key=True),
        sa.Column("name", Id, primary_key=True),
        sa.Column("version", Id, nullable=False),
        sa.Column("due_ms", sa.BigInteger),
        sa.Column("restored_ms", sa.BigInteger),
        sa.Column("user_id", Id, nullable=False),
        sa.Column("from_config", sa.Boolean, nullable=False),
        sa.Column("record", sa.LargeBinary, nullable=False),
        sa.Index("schedules_due_ms", "due_ms"),
        sa.Index("schedules_user", "tenant", "user_id", "name"),
    )
