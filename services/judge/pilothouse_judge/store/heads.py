"""The versions of each question's head, and which of them serves. None stands for no promoted head."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import sqlalchemy as sa

from pilothouse._common.clock import now_ms
from pilothouse._server.database import transaction
from pilothouse.errors import invalid
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge.store import labels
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


def version_name(version: int) -> str:
    return f"v{version}"


def add(connection: sa.Connection, tenant: str, key: str, trained: "TrainedHead", erasures: int) -> int:
    """Returns its version. `erasures` is the question's count from before its labels were read."""
    with transaction(connection):
        lock_question(connection, tenant, key)
        return _insert(connection, tenant, key, trained, erasures, None)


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
            state=HeadState.CLEAN if is_clean else HeadState.OUTDATED,
        )
    )
    return version


def describe(connection: sa.Connection, tenant: str, key: str) -> dict[int, pb.Head]:
    """By version, oldest first."""
    facts = sa.select(heads.c.version, heads.c.created_ms, heads.c.trained_rows, heads.c.quality)
    query = facts.where(heads.c.tenant == tenant, heads.c.key == key, _EXISTS).order_by(heads.c.version)
    found: dict[int, pb.Head] = {}
    for row in connection.execute(query):
        found[row.version] = head = pb.Head(
            version=version_name(row.version),
            trained_rows=row.trained_rows,
            quality=None if row.quality is None else pb.Quality.FromString(row.quality),
        )
        head.create_time.FromMilliseconds(row.created_ms)
    return found


def reliability(connection: sa.Connection, tenant: str, key: str, version: int) -> list[pb.ReliabilityBin]:
    stored = connection.scalar(
        sa.select(heads.c.reliability).filter_by(tenant=tenant, key=key, version=version)
    )
    return [pb.ReliabilityBin(**each) for each in stored or ()]


def promoted(connection: sa.Connection) -> dict[tuple[str, str], int]:
    """The version of every promoted head that may answer, by tenant and key."""
    serving = (
        sa.select(*questions.c["tenant", "key", "serving"])
        .join(heads, _IS_PROMOTED)
        .where(heads.c.state != HeadState.FROM_APPROVALS)
    )
    return {(row.tenant, row.key): row.serving for row in connection.execute(serving)}


def data(connection: sa.Connection, tenant: str, key: str, version: int) -> bytes | None:
    query = sa.select(heads.c.data).filter_by(tenant=tenant, key=key, version=version).where(_EXISTS)
    stored: bytes | None = connection.scalar(query)
    return stored


def promote(connection: sa.Connection, tenant: str, key: str, version: int | None) -> None:
    with transaction(connection):
        history = _history(connection, tenant, key)
        if version in _from_approvals(connection, tenant, key):
            raise invalid(
                f"head v{version} learned that approved calls are safe",
                f"train one on the labels alone with `pilothouse judge learn --key {key}`",
            )
        # It may have been removed a moment ago.
        if history[-1] != version and version in (None, *describe(connection, tenant, key)):
            _set_history(connection, tenant, key, [*history, version])


def promote_over(
    connection: sa.Connection, tenant: str, key: str, version: int, expected: int | None
) -> bool:
    """Only if `expected` still serves."""
    with transaction(connection):
        history = _history(connection, tenant, key)
        promotes = history[-1] == expected and version in describe(connection, tenant, key)
        if promotes:
            _set_history(connection, tenant, key, [*history, version])
    return promotes


def roll_back(connection: sa.Connection, tenant: str, key: str, leaving: int | None) -> bool:
    """Undoes the last promotion if it was that of `leaving`. False if there is none to undo."""
    with transaction(connection):
        history = _fit_history(connection, tenant, key)
        if history[-1] == leaving and len(history) > 1:
            _set_history(connection, tenant, key, history[:-1])
    return history != [leaving]


def mark_outdated(connection: sa.Connection, tenant: str, first_heads: Mapping[str, int]) -> None:
    """In the transaction that erased labels. `first_heads` has their least `first_head`, by question."""
    for key, first_head in sorted(first_heads.items()):
        connection.execute(
            questions.update().filter_by(tenant=tenant, key=key).values(erasures=questions.c.erasures + 1)
        )
        clean = heads.update().filter_by(tenant=tenant, key=key, state=HeadState.CLEAN)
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
