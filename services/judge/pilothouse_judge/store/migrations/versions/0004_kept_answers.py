"""Records which heads a model taught, and when its answers were kept. See store/tables.py."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column(
        "judge_questions", sa.Column("is_held", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("judge_heads", sa.Column("teacher", sa.Text, nullable=False, server_default="people"))
    op.add_column("judge_labels", sa.Column("time_ms", sa.BigInteger))
    expires = sa.text("time_ms IS NOT NULL")
    op.create_index(
        "judge_labels_time",
        "judge_labels",
        ["tenant", "time_ms"],
        postgresql_where=expires,
        sqlite_where=expires,
    )
    op.execute(
        "UPDATE judge_heads SET teacher = 'upstream' WHERE EXISTS (SELECT 1 FROM judge_labels l"
        " WHERE l.tenant = judge_heads.tenant AND l.key = judge_heads.key AND l.source = 'upstream'"
        " AND l.first_head <= judge_heads.version)"
    )
