"""Keys a call by its session too, since a fork goes on with its source's turn and seqs."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    # A call that names no session takes that of its turn's decisions. With none, nothing reads it.
    op.execute(
        "UPDATE judge_calls SET session_id = (SELECT min(d.session_id) FROM judge_decisions d "
        "WHERE d.tenant = judge_calls.tenant AND d.turn_id = judge_calls.turn_id) WHERE session_id IS NULL"
    )
    op.execute("DELETE FROM judge_calls WHERE session_id IS NULL")
    names = {"pk": "%(table_name)s_pkey"}
    with op.batch_alter_table("judge_calls", naming_convention=names) as calls:
        calls.drop_constraint("judge_calls_pkey")
        calls.alter_column("session_id", existing_type=Id, nullable=False)
        calls.create_primary_key("judge_calls_pkey", ["tenant", "turn_id", "seq", "session_id"])
