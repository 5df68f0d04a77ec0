"""Approvals are no longer labels. The stored ones stay unused, and the heads that learned them are marked."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.drop_column("judge_approvals", "settled")
    # The states are those of HeadState: 2 is REMOVED, and 3 is FROM_APPROVALS.
    op.execute("""
        UPDATE judge_heads SET state = 3 WHERE state <> 2 AND EXISTS (
            SELECT 1 FROM judge_labels
            WHERE judge_labels.tenant = judge_heads.tenant AND judge_labels.key = judge_heads.key
                AND source = 'approval' AND first_head <= coalesce(labels_as_of, version)
        )
    """)
