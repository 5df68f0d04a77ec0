"""Records which heads learned from which labels. store/tables.py says what the columns mean."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("judge_questions", sa.Column("erasures", sa.Integer, nullable=False, server_default="0"))
    op.add_column("judge_labels", sa.Column("first_head", sa.Integer, nullable=False, server_default="0"))
    op.add_column("judge_heads", sa.Column("labels_as_of", sa.Integer))
    op.add_column("judge_heads", sa.Column("state", sa.Integer, nullable=False, server_default="0"))
