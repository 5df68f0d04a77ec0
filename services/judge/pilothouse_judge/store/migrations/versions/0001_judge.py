"""The judge's tables. The tables.py of store, usage and actions say what the columns mean."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    _create_teaching()
    _create_usage()
    _create_agents()
    _create_erasure()


def _create_table(name: str, *columns: sa.schema.SchemaItem) -> None:
    """The tenant has no default, so a write that names none fails."""
    op.create_table(name, sa.Column("tenant", Id, primary_key=True), *columns)


def _create_teaching() -> None:
    promoted = sa.text("serving IS NOT NULL")
    _create_table(
        "judge_questions",
        sa.Column("key", Id, primary_key=True),
        sa.Column("question", sa.LargeBinary, nullable=False),
        sa.Column("serving", sa.Integer),
        sa.Column("served_before", sa.JSON, nullable=False),
        sa.Index(
            "judge_questions_serving",
            "tenant",
            "key",
            "serving",
            postgresql_where=promoted,
            sqlite_where=promoted,
        ),
    )
    _create_table(
        "judge_labels",
        sa.Column("key", Id, primary_key=True),
        sa.Column("state_digest", Id, primary_key=True),
        sa.Column("source", Id, primary_key=True),
        sa.Column("state", sa.LargeBinary, nullable=False),
        sa.Column("label", sa.LargeBinary, nullable=False),
        sa.Column("session_id", Id),
    )
    _create_table(
        "judge_heads",
        sa.Column("key", Id, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("created_ms", sa.BigInteger, nullable=False),
        sa.Column("trained_rows", sa.Integer, nullable=False),
        sa.Column("quality", sa.LargeBinary),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.Column("reliability", sa.JSON),
    )


def _create_usage() -> None:
    _create_table(
        "judge_decisions",
        sa.Column("id", Id, primary_key=True),
        sa.Column("session_id", Id, nullable=False),
        sa.Column("turn_id", Id, nullable=False, index=True),
        sa.Column("call_id", Id, nullable=False, index=True),
        sa.Column("gate", sa.Integer, nullable=False),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("time_ms", sa.BigInteger, nullable=False, index=True),
        sa.Column("precedence", sa.BigInteger, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("feedback", sa.Text),
        sa.Index("judge_decisions_of_agent", "tenant", "agent", "gate", "time_ms", "id"),
        sa.Index("judge_decisions_of_tenant", "tenant", "time_ms"),
    )
    _create_table(
        "judge_approvals",
        sa.Column("call_id", Id, primary_key=True),
        sa.Column("turn_id", Id, nullable=False),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("outcome", sa.Integer, nullable=False),
        sa.Column("settled", sa.Boolean, nullable=False),
        sa.Column("expire_ms", sa.BigInteger, nullable=False, index=True),
        sa.Column("session_id", Id),
    )
    _create_table(
        "judge_calls",
        sa.Column("turn_id", Id, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("expire_ms", sa.BigInteger, nullable=False, index=True),
        sa.Column("session_id", Id, primary_key=True),
    )


def _create_agents() -> None:
    _create_table(
        "judge_agents",
        sa.Column("name", Id, primary_key=True),
        sa.Column("declared", sa.Integer, nullable=False),
        sa.Column("rollout", sa.Double, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("history", sa.JSON, nullable=False),
    )
    _create_table(
        "judge_agent_versions",
        sa.Column("agent", Id, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("declaration", Id, nullable=False),
        sa.Column("space", sa.LargeBinary, nullable=False),
        sa.Column("engine", sa.LargeBinary, nullable=False),
        sa.Column("lesson", Id, nullable=False),
        sa.Column("lesson_owner", Id, nullable=False),
        sa.Column("learned_from", sa.Integer),
        sa.Column("created_ms", sa.BigInteger, nullable=False),
    )
    _create_table(
        "judge_lessons",
        sa.Column("key", Id, primary_key=True),
        sa.Column("unmarked_key", Id, nullable=False),
        sa.Column("examples", sa.Integer, nullable=False),
        sa.Column("marks", sa.Integer, nullable=False),
        sa.Column("syllabus", sa.LargeBinary, nullable=False),
    )
    _create_table(
        "judge_lesson_heads",
        sa.Column("lesson", Id, primary_key=True),
        sa.Column("question_key", Id, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    _create_table(
        "judge_settled",
        sa.Column("agent", Id, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("state_hash", Id, primary_key=True),
        sa.Column("time_ms", sa.BigInteger, nullable=False, index=True),
        sa.Column("choice", sa.LargeBinary, nullable=False),
        sa.Column("session_id", Id),
    )
    _create_table(
        "judge_marks",
        sa.Column("agent", Id, primary_key=True),
        sa.Column("digest", Id, primary_key=True),
        sa.Column("text", sa.LargeBinary, nullable=False),
        sa.Column("label", sa.Text, nullable=False),
        sa.Column("time_ms", sa.BigInteger, nullable=False),
        sa.Column("session_id", Id),
    )


def _create_erasure() -> None:
    _create_table(
        "judge_erased",
        sa.Column("session_id", Id, primary_key=True),
        sa.Column("time_ms", sa.BigInteger, nullable=False, index=True),
    )
    for table in ("labels", "decisions", "approvals", "calls", "settled", "marks"):
        op.create_index(f"judge_{table}_of_session", f"judge_{table}", ["session_id", "tenant"])
