"""The reports of replays."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "replay_comparisons",
        sa.Column("session_id", Id, primary_key=True),
        sa.Column("replay_id", Id, primary_key=True),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("verdict", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("sessions", sa.BigInteger, nullable=False),
        sa.Column("stored_ms", sa.BigInteger, nullable=False),
        *(
            sa.Column(f"{side}_{measure}", sa.Double, nullable=False)
            for side in ("old", "new")
            for measure in ("steps", "tokens", "cost")
        ),
        sa.Column("summary", sa.LargeBinary, nullable=False),
        sa.Column("turns", sa.LargeBinary, nullable=False),
        sa.Index("replay_comparisons_replay", "tenant", "replay_id", "verdict", "session_id"),
    )
