"""All the judge's tables, as the latest migration leaves them, and the helpers that their writers share."""

import enum
import zlib
from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from pilothouse._common.clock import now_ms
from pilothouse._server.database import Id

# PostgreSQL's advisory locks of this class keep an erasure apart from the writes of its tenant.
_ERASURE_LOCKS = 0x6A756467


metadata = sa.MetaData()


def _tenant_column() -> sa.Column[str]:
    return sa.Column("tenant", Id, primary_key=True)


def _session_column() -> sa.Column[str]:
    """The session that a row is erased with. Empty if it came from none, and null if that is not known."""
    return sa.Column("session_id", Id)


# Questions, labels and heads.

# What users wrote is stored as bytes, since PostgreSQL's text refuses NUL.
questions = sa.Table(
    "judge_questions",
    metadata,
    _tenant_column(),
    sa.Column("key", Id, primary_key=True),
    # System One JSON.
    sa.Column("question", sa.LargeBinary, nullable=False),
    # The promoted version, and those that rollbacks return to, the next one last. Null stands for none.
    sa.Column("serving", sa.Integer),
    sa.Column("served_before", sa.JSON, nullable=False),
    # Counts the erasures that took some of its labels.
    sa.Column("erasures", sa.Integer, nullable=False, server_default="0"),
    # An operator went back to what serves, so no head that a cascade teaches takes over.
    sa.Column("is_held", sa.Boolean, nullable=False, server_default=sa.false()),
)


_promoted = questions.c.serving.is_not(None)
sa.Index(
    "judge_questions_serving",
    questions.c.tenant,
    questions.c.key,
    questions.c.serving,
    postgresql_where=_promoted,
    sqlite_where=_promoted,
)


labels = sa.Table(
    "judge_labels",
    metadata,
    _tenant_column(),
    sa.Column("key", Id, primary_key=True),
    sa.Column("state_digest", Id, primary_key=True),
    sa.Column("source", Id, primary_key=True),
    # JSON.
    sa.Column("state", sa.LargeBinary, nullable=False),
    sa.Column("label", sa.LargeBinary, nullable=False),
    _session_column(),
    # The heads from this version on may have learned from it.
    sa.Column("first_head", sa.Integer, nullable=False, server_default="0"),
    # When a model gave it. Null for one that never expires.
    sa.Column("time_ms", sa.BigInteger),
)


_expires = labels.c.time_ms.is_not(None)
sa.Index(
    "judge_labels_time", labels.c.tenant, labels.c.time_ms, postgresql_where=_expires, sqlite_where=_expires
)


class HeadState(enum.IntEnum):
    CLEAN = 0
    # It learned from a label that has been erased since.
    OUTDATED = 1
    # Its data is gone. The row stays, so that no other head gets its version.
    REMOVED = 2
    # Release 0.1.0 taught it that approved calls are safe.
    FROM_APPROVALS = 3


heads = sa.Table(
    "judge_heads",
    metadata,
    _tenant_column(),
    sa.Column("key", Id, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("created_ms", sa.BigInteger, nullable=False),
    sa.Column("trained_rows", sa.Integer, nullable=False),
    # A Quality of judge.proto.
    sa.Column("quality", sa.LargeBinary),
    sa.Column("data", sa.LargeBinary, nullable=False),
    # The bins of the held-out rows.
    sa.Column("reliability", sa.JSON),
    # Set if it learned only from the labels that an earlier version had.
    sa.Column("labels_as_of", sa.Integer),
    sa.Column("state", sa.Integer, nullable=False, server_default="0"),
    # `people` if their labels taught or tested it. Else the model that it must be shown to agree with.
    sa.Column("teacher", sa.Text, nullable=False, server_default="people"),
)


# Deleted sessions, so that nothing of theirs is stored when it comes late.
erased = sa.Table(
    "judge_erased",
    metadata,
    _tenant_column(),
    sa.Column("session_id", Id, primary_key=True),
    sa.Column("time_ms", sa.BigInteger, nullable=False, index=True),
)


# The judge's own copy of the few events that it learns from.


decisions = sa.Table(
    "judge_decisions",
    metadata,
    _tenant_column(),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("session_id", sa.Text, nullable=False),
    sa.Column("turn_id", sa.Text, nullable=False),
    sa.Column("call_id", sa.Text, nullable=False),
    sa.Column("gate", sa.Integer, nullable=False),
    sa.Column("agent", sa.Text, nullable=False),
    sa.Column("time_ms", sa.BigInteger, nullable=False),
    # A call or a turn may be judged twice under one id. The lowest stands.
    sa.Column("precedence", sa.BigInteger, nullable=False),
    # A JudgeDecision.
    sa.Column("body", sa.LargeBinary, nullable=False),
    sa.Column("feedback", sa.Text),
)


approvals = sa.Table(
    "judge_approvals",
    metadata,
    _tenant_column(),
    sa.Column("call_id", sa.Text, primary_key=True),
    sa.Column("turn_id", sa.Text, nullable=False),
    sa.Column("seq", sa.BigInteger, nullable=False),
    # An ApprovalOutcome.
    sa.Column("outcome", sa.Integer, nullable=False),
    sa.Column("expire_ms", sa.BigInteger, nullable=False),
    _session_column(),
)


calls = sa.Table(
    "judge_calls",
    metadata,
    _tenant_column(),
    sa.Column("turn_id", sa.Text, primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    sa.Column("step", sa.Integer, nullable=False),
    sa.Column("tool", sa.Text, nullable=False),
    sa.Column("expire_ms", sa.BigInteger, nullable=False),
    # A fork goes on with its source's turn and seqs.
    sa.Column("session_id", Id, primary_key=True),
)


# Decision agents.


agents = sa.Table(
    "judge_agents",
    metadata,
    _tenant_column(),
    sa.Column("name", sa.Text, primary_key=True),
    # The version that was last declared, and with what rollout.
    sa.Column("declared", sa.Integer, nullable=False),
    sa.Column("rollout", sa.Double, nullable=False),
    # Counts the changes of shares.
    sa.Column("revision", sa.Integer, nullable=False),
    # Shares by version number. The last are in force, and rollbacks return to the others.
    sa.Column("history", sa.JSON, nullable=False),
)


# A row never changes, here or in the next two tables, with one exception: deleting a user gives each version
# that learned from them a new training set.
versions = sa.Table(
    "judge_agent_versions",
    metadata,
    _tenant_column(),
    sa.Column("agent", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    # A hash of the whole space and the engine's settings.
    sa.Column("declaration", sa.Text, nullable=False),
    # JSON: an ActionSpace without its examples, and a JudgeConfig.
    sa.Column("space", sa.LargeBinary, nullable=False),
    sa.Column("engine", sa.LargeBinary, nullable=False),
    # The key of its training set.
    sa.Column("lesson", sa.Text, nullable=False),
    # The tenant of that training set: this one, or SHARED.
    sa.Column("lesson_owner", sa.Text, nullable=False),
    sa.Column("learned_from", sa.Integer),
    sa.Column("created_ms", sa.BigInteger, nullable=False),
)


# One that was taught from the config's examples alone has SHARED as its tenant.
training_sets = sa.Table(
    "judge_lessons",
    metadata,
    _tenant_column(),
    sa.Column("key", sa.Text, primary_key=True),
    # The key of the same training set without marks.
    sa.Column("unmarked_key", sa.Text, nullable=False),
    sa.Column("examples", sa.Integer, nullable=False),
    sa.Column("marks", sa.Integer, nullable=False),
    # A TrainingSet as JSON. Each mark has a digest in place of its text.
    sa.Column("syllabus", sa.LargeBinary, nullable=False),
)


agent_heads = sa.Table(
    "judge_lesson_heads",
    metadata,
    _tenant_column(),
    sa.Column("lesson", sa.Text, primary_key=True),
    sa.Column("question_key", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)


settled = sa.Table(
    "judge_settled",
    metadata,
    _tenant_column(),
    sa.Column("agent", sa.Text, primary_key=True),
    sa.Column("version", sa.Integer, primary_key=True),
    sa.Column("state_hash", sa.Text, primary_key=True),
    # When it was last used.
    sa.Column("time_ms", sa.BigInteger, nullable=False),
    # An ActionChoice.
    sa.Column("choice", sa.LargeBinary, nullable=False),
    _session_column(),
)


# The right action for a text. They outlive the decisions that they were given on.
marks = sa.Table(
    "judge_marks",
    metadata,
    _tenant_column(),
    sa.Column("agent", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("text", sa.LargeBinary, nullable=False),
    sa.Column("label", sa.Text, nullable=False),
    sa.Column("time_ms", sa.BigInteger, nullable=False),
    _session_column(),
)


def upsert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that can say what to do on a conflict."""
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)


def erased_among(connection: sa.Connection, tenant: str, session_ids: Collection[str]) -> set[str]:
    """Call it first in a transaction. No session of the tenant is erased until that ends."""
    _lock(connection, tenant, "pg_advisory_xact_lock_shared")
    found = (
        sa.select(erased.c.session_id).filter_by(tenant=tenant).where(erased.c.session_id.in_(session_ids))
    )
    return set(connection.scalars(found))


def lock_for_erasure(connection: sa.Connection, tenant: str) -> None:
    """Call it first in a transaction. It waits for the writes that are under way."""
    _lock(connection, tenant, "pg_advisory_xact_lock")


def mark_erased(connection: sa.Connection, tenant: str, session_id: str) -> None:
    """Call it first in a transaction."""
    lock_for_erasure(connection, tenant)
    new = upsert(connection, erased).values(tenant=tenant, session_id=session_id, time_ms=now_ms())
    connection.execute(new.on_conflict_do_nothing())


def _lock(connection: sa.Connection, tenant: str, function: str) -> None:
    # A transaction of SQLite already excludes other writers.
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SELECT {function}({_ERASURE_LOCKS}, {zlib.crc32(tenant.encode()) >> 1})")
