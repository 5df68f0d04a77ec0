"""The answers of the reader and of remote engines, which are kept as labels for a limited time."""

from dataclasses import dataclass

import sqlalchemy as sa

from pilothouse._server.database import transaction
from pilothouse_judge.questions import PEOPLE, READER, Example, Question, question_key
from pilothouse_judge.store import heads, labels, tables
from pilothouse_judge.store.tables import HeadState, lock_for_erasure

# A tenant keeps as many answers as this many questions may.
QUESTIONS_A_TENANT = 10
# Past a limit, this share stays, so that deletions are rare.
_KEPT_SHARE = 0.9
_LABELS = tables.labels.c
_IS_KEPT = _LABELS.time_ms.is_not(None)


@dataclass(frozen=True)
class Growth:
    """How many of a question's labels came before and after its latest head was taught."""

    old: int
    new: int


def add(
    connection: sa.Connection,
    tenant: str,
    question: Question,
    example: Example,
    session_id: str | None,
    most: int,
) -> Growth | None:
    """None while an operator holds the question at its version. The reader's answer is then not kept."""
    key = question_key(question)
    is_held = heads.is_held(connection, tenant, key)
    if is_held and example.teacher == READER:
        return None
    labels.add(connection, tenant, question, [example], example.teacher, False, session_id)
    _keep_newest(connection, tenant, most, _LABELS.key == key)
    return None if is_held else _growth(connection, tenant, key, example.teacher)


def _growth(connection: sa.Connection, tenant: str, key: str, teacher: str) -> Growth:
    of_heads = tables.heads.c
    latest = sa.select(sa.func.max(of_heads.version)).where(
        of_heads.tenant == tenant, of_heads.key == key, of_heads.state != HeadState.REMOVED
    )
    if teacher == READER:
        latest = latest.where(of_heads.teacher != PEOPLE)
    is_new = _LABELS.first_head > (connection.scalar(latest) or 0)
    counts = sa.select(sa.func.count().filter(~is_new), sa.func.count().filter(is_new)).where(
        _LABELS.tenant == tenant, _LABELS.key == key, _LABELS.source.in_(labels.sources_with(teacher))
    )
    return Growth(*connection.execute(counts).one())


def sweep(connection: sa.Connection, oldest_ms: int, most: int) -> None:
    """Deletes what is too old, and a tenant's oldest if it has too many. `most` is for one question."""
    for tenant in connection.scalars(sa.select(_LABELS.tenant).where(_IS_KEPT).distinct()).all():
        _delete(connection, tenant, _LABELS.time_ms < oldest_ms)
        _keep_newest(connection, tenant, QUESTIONS_A_TENANT * most, sa.true())


def erase_unattributed(connection: sa.Connection, tenant: str) -> None:
    """Deletes those that came with no session or user, since they may be a deleted user's."""
    _delete(connection, tenant, _IS_KEPT & _LABELS.session_id.is_(None))


def _keep_newest(connection: sa.Connection, tenant: str, most: int, among: sa.ColumnElement[bool]) -> None:
    kept = (_LABELS.tenant == tenant) & _IS_KEPT & among
    count = connection.execute(sa.select(sa.func.count()).where(kept)).scalar_one()
    if count > most:
        identity = tables.labels.primary_key.columns
        oldest = (
            sa.select(*identity).where(kept).order_by(_LABELS.time_ms).limit(count - int(most * _KEPT_SHARE))
        )
        _delete(connection, tenant, sa.tuple_(*identity).in_(oldest))


def _delete(connection: sa.Connection, tenant: str, match: sa.ColumnElement[bool]) -> None:
    """It counts as an erasure, since their sessions may be deleted later and would no longer find them."""
    with transaction(connection):
        lock_for_erasure(connection, tenant)
        heads.erase_labels(connection, tenant, match)
