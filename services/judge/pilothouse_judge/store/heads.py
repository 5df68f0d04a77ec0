"""The versions of each question's head, and which of them serves. None stands for no promoted head."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import sqlalchemy as sa

from pilothouse._common.clock import now_ms
from pilothouse._server.database import transaction
from pilothouse.errors import invalid
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge.questions import READER
from pilothouse_judge.store import labels, tables
from pilothouse_judge.store.labels import lock_question
from pilothouse_judge.store.tables import HeadState, heads, questions

if TYPE_CHECKING:
    from pilothouse_judge.training.pipeline import TrainedHead

_BIN_FIELDS = ("low", "high", "rows", "probability", "accuracy")
_EXISTS = heads.c.state != HeadState.REMOVED
_LABELS_AS_OF = sa.func.coalesce(heads.c.labels_as_of, heads.c.version)
_IS_PROMOTED = sa.and_(
    questions.c.serving.is_not(None),
    questions.c.tenant == heads.c.tenant,
    questions.c.key == heads.c.key,
    questions.c.serving == heads.c.version,
)
# The reader teaches without being asked, so only the latest of its heads are kept.
_KEPT_OF_READER = 3


class Serving(NamedTuple):
    version: int
    teacher: str


def version_name(version: int) -> str:
    return f"v{version}"


def add(connection: sa.Connection, tenant: str, key: str, trained: "TrainedHead", erasures: int) -> int:
    """Returns its version. `erasures` is the question's count from before its labels were read."""
    with transaction(connection):
        lock_question(connection, tenant, key)
        version = _insert(connection, tenant, key, trained, erasures, None)
        history = _history(connection, tenant, key)
        for old in _of_reader(connection, tenant, key)[:-_KEPT_OF_READER]:
            if old not in history:
                _remove(connection, tenant, key, old, history)
        return version


def _of_reader(connection: sa.Connection, tenant: str, key: str) -> list[int]:
    """Oldest first."""
    query = sa.select(heads.c.version).filter_by(tenant=tenant, key=key, teacher=READER)
    return list(connection.scalars(query.where(_EXISTS).order_by(heads.c.version)))


def _insert(
    connection: sa.Connection, tenant: str, key: str, trained: "TrainedHead", erasures: int, as_of: int | None
) -> int:
    version = labels.next_version(connection, tenant, key)
    is_clean = erasures == labels.erasures(connection, tenant, key)
    connection.execute(
        heads.insert().values(
            tenant=tenant,
            key=key,
            version=version,
            created_ms=now_ms(),
            trained_rows=trained.trained_rows,
            quality=None if trained.quality is None else trained.quality.SerializeToString(),
            data=trained.data,
            reliability=[{name: getattr(each, name) for name in _BIN_FIELDS} for each in trained.reliability],
            labels_as_of=as_of,
            teacher=trained.teacher,
            state=HeadState.CLEAN if is_clean else HeadState.OUTDATED,
        )
    )
    return version


def describe(connection: sa.Connection, tenant: str, key: str) -> dict[int, pb.Head]:
    """By version, oldest first."""
    facts = sa.select(*heads.c["version", "created_ms", "trained_rows", "quality", "teacher"])
    query = facts.where(heads.c.tenant == tenant, heads.c.key == key, _EXISTS).order_by(heads.c.version)
    found: dict[int, pb.Head] = {}
    for row in connection.execute(query):
        found[row.version] = head = pb.Head(
            version=version_name(row.version),
            trained_rows=row.trained_rows,
            teacher=row.teacher,
            quality=None if row.quality is None else pb.Quality.FromString(row.quality),
        )
        head.create_time.FromMilliseconds(row.created_ms)
    return found


def reliability(connection: sa.Connection, tenant: str, key: str, version: int) -> list[pb.ReliabilityBin]:
    stored = connection.scalar(
        sa.select(heads.c.reliability).filter_by(tenant=tenant, key=key, version=version)
    )
    return [pb.ReliabilityBin(**each) for each in stored or ()]


def promoted(connection: sa.Connection) -> dict[tuple[str, str], Serving]:
    """Every promoted head that may answer, by tenant and key."""
    serving = (
        sa.select(*questions.c["tenant", "key", "serving"], heads.c.teacher)
        .join(heads, _IS_PROMOTED)
        .where(heads.c.state != HeadState.FROM_APPROVALS)
    )
    return {(row.tenant, row.key): Serving(row.serving, row.teacher) for row in connection.execute(serving)}


def data(connection: sa.Connection, tenant: str, key: str, version: int) -> bytes | None:
    query = sa.select(heads.c.data).filter_by(tenant=tenant, key=key, version=version).where(_EXISTS)
    stored: bytes | None = connection.scalar(query)
    return stored


def is_held(connection: sa.Connection, tenant: str, key: str) -> bool:
    return bool(connection.scalar(sa.select(questions.c.is_held).filter_by(tenant=tenant, key=key)))


def hold(connection: sa.Connection, tenant: str, key: str, held: bool) -> None:
    connection.execute(questions.update().filter_by(tenant=tenant, key=key).values(is_held=held))


def promote(connection: sa.Connection, tenant: str, key: str, version: int | None) -> None:
    """Any but the latest version holds the question there."""
    with transaction(connection):
        history, stored = _history(connection, tenant, key), describe(connection, tenant, key)
        if version in _from_approvals(connection, tenant, key):
            raise invalid(
                f"head v{version} learned that approved calls are safe",
                f"train one on the labels alone with `pilothouse judge learn --key {key}`",
            )
        # It may have been removed a moment ago.
        if history[-1] != version and version in (None, *stored):
            _set_history(connection, tenant, key, [*history, version])
        hold(connection, tenant, key, version != max(stored, default=0))


def promote_over(
    connection: sa.Connection, tenant: str, key: str, version: int, expected: int | None, unless_held: bool
) -> bool:
    """Only if `expected` still serves."""
    with transaction(connection):
        history = _history(connection, tenant, key)
        promotes = history[-1] == expected and version in describe(connection, tenant, key)
        if not promotes or (unless_held and is_held(connection, tenant, key)):
            return False
        # So that one rollback returns to the reader.
        if {expected, version} <= set(_of_reader(connection, tenant, key)):
            history.pop()
        _set_history(connection, tenant, key, [*history, version])
    return True


def roll_back(connection: sa.Connection, tenant: str, key: str, leaving: int | None) -> bool:
    """Undoes the last promotion if it was that of `leaving`. False if there is none to undo."""
    with transaction(connection):
        history = _fit_history(connection, tenant, key)
        if history[-1] == leaving and len(history) > 1:
            _set_history(connection, tenant, key, history[:-1])
            hold(connection, tenant, key, True)
    return history != [leaving]


def erase_labels(connection: sa.Connection, tenant: str, match: sa.ColumnElement[bool]) -> None:
    """Deletes them, and marks the heads that learned from them. Call it in a transaction."""
    deletion = tables.labels.delete().where(tables.labels.c.tenant == tenant, match)
    first_heads: dict[tuple[str, bool], int] = {}
    for key, source, first in connection.execute(
        deletion.returning(*tables.labels.c["key", "source", "first_head"])
    ):
        group = key, source == READER
        first_heads[group] = min(first, first_heads.get(group, first))
    for (key, of_reader), first_head in sorted(first_heads.items()):
        connection.execute(
            questions.update().filter_by(tenant=tenant, key=key).values(erasures=questions.c.erasures + 1)
        )
        clean = heads.update().filter_by(tenant=tenant, key=key, state=HeadState.CLEAN)
        if of_reader:
            clean = clean.filter_by(teacher=READER)
        connection.execute(clean.where(first_head <= _LABELS_AS_OF).values(state=HeadState.OUTDATED))


def outdated(connection: sa.Connection, tenant: str) -> dict[str, dict[int, int]]:
    """By question and by version, the version whose labels each outdated head learned from."""
    found: dict[str, dict[int, int]] = {}
    query = sa.select(heads.c.key, heads.c.version, _LABELS_AS_OF).filter_by(tenant=tenant)
    for key, version, as_of in connection.execute(query.where(_EXISTS, heads.c.state != HeadState.CLEAN)):
        found.setdefault(key, {})[version] = as_of
    return found


def promoted_from_approvals(connection: sa.Connection) -> list[tuple[str, str, int, int]]:
    """Each such head's tenant, key and version, and the version whose labels it learned from."""
    query = (
        sa.select(*heads.c["tenant", "key", "version"], _LABELS_AS_OF.label("as_of"))
        .join(questions, _IS_PROMOTED)
        .where(heads.c.state == HeadState.FROM_APPROVALS)
    )
    return [(row.tenant, row.key, row.version, row.as_of) for row in connection.execute(query)]


def _from_approvals(connection: sa.Connection, tenant: str, key: str) -> set[int]:
    marked = sa.select(heads.c.version).filter_by(tenant=tenant, key=key, state=HeadState.FROM_APPROVALS)
    return set(connection.scalars(marked))


def remove(connection: sa.Connection, tenant: str, key: str, version: int) -> None:
    """Unless it serves."""
    with transaction(connection):
        history = _history(connection, tenant, key)
        if history[-1] != version:
            _remove(connection, tenant, key, version, history)


def replace(
    connection: sa.Connection,
    tenant: str,
    key: str,
    version: int,
    trained: "TrainedHead | None",
    erasures: int,
    as_of: int,
) -> None:
    """Removes a head if it still serves. `trained` takes over, or else the head that served before it."""
    with transaction(connection):
        history = _fit_history(connection, tenant, key)
        if history[-1] == version:
            if trained:
                history.append(_insert(connection, tenant, key, trained, erasures, as_of))
            _remove(connection, tenant, key, version, history)


def _remove(
    connection: sa.Connection, tenant: str, key: str, version: int, history: list[int | None]
) -> None:
    others = (each for each in history if each != version)
    _set_history(connection, tenant, key, [each for each, _ in itertools.groupby(others)])
    connection.execute(
        heads.update()
        .filter_by(tenant=tenant, key=key, version=version)
        .values(state=HeadState.REMOVED, data=b"", quality=None, reliability=None)
    )


def _history(connection: sa.Connection, tenant: str, key: str) -> list[int | None]:
    """What has served, ending with what does."""
    columns = sa.select(questions.c.served_before, questions.c.serving)
    before, serving = connection.execute(columns.filter_by(tenant=tenant, key=key).with_for_update()).one()
    return [*before, serving]


def _fit_history(connection: sa.Connection, tenant: str, key: str) -> list[int | None]:
    """Without the earlier heads that must not serve again."""
    *before, serving = _history(connection, tenant, key)
    unfit = _from_approvals(connection, tenant, key)
    return [*(each for each in before if each not in unfit), serving]


def _set_history(connection: sa.Connection, tenant: str, key: str, history: list[int | None]) -> None:
    connection.execute(
        questions.update()
        .filter_by(tenant=tenant, key=key)
        .values(served_before=history[:-1], serving=history[-1])
    )
