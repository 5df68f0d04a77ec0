"""Deletes sessions and users, and keeps the list of what is still to be erased elsewhere."""

import asyncio
import enum
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from pilothouse._common.clock import SKEW_MS
from pilothouse._common.derived_ids import direct_calls_id
from pilothouse._server.database import Database, transaction
from pilothouse.errors import unavailable
from pilothouse_session.core.queries import Activity
from pilothouse_session.store import reads, replays, schedules, search_index, tables
from pilothouse_session.store.json_rows import given, is_postgres, run
from pilothouse_session.store.tables import erasures, sessions, tombstones
from pilothouse_session.v1.state_pb2 import State

_ADMISSION_TRIES, _ADMISSION_PAUSE_SECONDS = 20, 0.1


class Part(enum.StrEnum):
    # Of a session, whose id is the erasure's. A user's direct calls to the judge leave labels too.
    STREAM = "stream"
    LABELS = "labels"
    FILES = "files"
    # Of a user, with an id from `user_key`. The first stands for their sessions, and leads to the others.
    USER = "user"
    WORKSPACE = "workspace"
    # Of a tenant, whose name is the id: the heads that learned from deleted sessions.
    HEADS = "heads"


SESSION_PARTS = (Part.STREAM, Part.LABELS, Part.FILES)

# A relay that dies as it publishes, the tool of a cancelled call, or a head that was in training may write
# after the first erasure. The judge ignores labels that arrive late.
_REPEATS = {Part.STREAM: 1, Part.LABELS: 0, Part.FILES: 1, Part.USER: 0, Part.WORKSPACE: 1, Part.HEADS: 1}


_TABLES_BY_SESSION = (
    *(tables.outbox, tables.commits, tables.turns, tables.receipts),
    *(tables.deliveries, tables.log_index, tables.session_metadata, tables.timers),
)


@dataclass(frozen=True, slots=True)
class Target:
    session_id: str
    tenant: str
    # The version on which its deletion was decided.
    version: int


@dataclass(frozen=True, slots=True)
class Erasure:
    session_id: str
    part: str
    tenant: str
    due_ms: int
    repeats: int

    @property
    def user(self) -> str:
        return self.session_id.removeprefix(user_key(self.tenant, ""))


def delete(
    connection: sa.Connection, targets: Sequence[Target], key: str, parts: Collection[Part], now_ms: int
) -> list[str]:
    """Removes one tenant's sessions with their descendants, and returns all the ids.

    One whose version has moved on stays. The same transaction schedules the erasures.
    """
    tenant, roots = targets[0].tenant, [target.session_id for target in targets]
    with transaction(connection):
        versions: dict[str, int] = {}
        # In the order in which a commit locks them.
        for ids in reads.in_groups(sorted([*roots, *reads.ids_below(connection, *roots)])):
            locked = sa.select(sessions.c.id, sessions.c.version).where(sessions.c.id.in_(ids))
            rows = connection.execute(locked.order_by(sessions.c.id).with_for_update())
            versions |= {row.id: row.version for row in rows}
        roots = [each.session_id for each in targets if versions.get(each.session_id) == each.version]
        removed = sorted([*roots, *reads.ids_below(connection, *roots)])
        for ids in reads.in_groups(removed):
            search_index.forget(connection, ids)
            replays.forget(connection, ids)
            connection.execute(sessions.delete().where(sessions.c.id.in_(ids)))
            for table in _TABLES_BY_SESSION:
                connection.execute(table.delete().where(table.c.session_id.in_(ids)))
            _schedule_erasures(connection, ids, tenant, parts, now_ms)
        for session_id in roots if key else ():
            connection.execute(tombstones.insert().values((session_id, tenant, key, now_ms)))
    return removed


def was_deleted_with(connection: sa.Connection, tenant: str, session_id: str, key: str) -> bool:
    query = sa.select(tombstones).filter_by(session_id=session_id, tenant=tenant, key=key)
    return connection.execute(query).first() is not None


def purge_again_if_deleted(connection: sa.Connection, tenants: Mapping[str, str], now_ms: int) -> None:
    """`tenants` has the sessions whose messages may have reached the stream after a purge."""
    for session_id in tenants.keys() - reads.last_seqs(connection, tenants).keys():
        _schedule_erasures(connection, [session_id], tenants[session_id], [Part.STREAM], now_ms)


def _schedule_erasures(
    connection: sa.Connection, ids: Collection[str], tenant: str, parts: Collection[Part], due_ms: int
) -> None:
    statement = (
        "INSERT INTO erasures SELECT id, part, :tenant, :due_ms, repeats"
        f" FROM {given(connection, id=str, part=str, repeats=int)} WHERE true"
        " ON CONFLICT (session_id, part) DO UPDATE SET repeats = excluded.repeats,"
        # The time always changes, so that an erasure that is under way does not settle this one too.
        " due_ms = CASE WHEN erasures.due_ms > :due_ms THEN :due_ms ELSE erasures.due_ms - 1 END"
    )
    rows = [(each, part.value, _REPEATS[part]) for each in ids for part in parts]
    run(connection, statement, rows, tenant=tenant, due_ms=due_ms)


def due_erasures(connection: sa.Connection, part: Part, now_ms: int, limit: int) -> list[Erasure]:
    query = sa.select(erasures).where(erasures.c.part == part.value, erasures.c.due_ms <= now_ms)
    return [Erasure(*row) for row in connection.execute(query.order_by(erasures.c.due_ms).limit(limit))]


def bring_forward(connection: sa.Connection, part: Part, now_ms: int, repeat_at_ms: int) -> None:
    """Shortens the waits that were set by a later clock. Only a repeat has any to serve."""
    for repeats, latest_ms in (
        (erasures.c.repeats == _REPEATS[part], now_ms),
        (erasures.c.repeats < _REPEATS[part], repeat_at_ms),
    ):
        late = (erasures.c.part == part.value, erasures.c.due_ms > latest_ms + SKEW_MS, repeats)
        connection.execute(erasures.update().where(*late).values(due_ms=latest_ms))


def settle(
    connection: sa.Connection, tried: Sequence[tuple[Erasure, bool]], now_ms: int, repeat_at_ms: int
) -> None:
    """Takes each erasure with whether it succeeded. One that failed goes to the back of the line."""
    with transaction(connection):
        # Locking in one order keeps two replicas from deadlocking.
        for erasure, done in sorted(tried, key=lambda each: each[0].session_id):
            same = {"session_id": erasure.session_id, "part": erasure.part, "due_ms": erasure.due_ms}
            update = erasures.update().filter_by(**same)
            if not done:
                connection.execute(update.values(due_ms=now_ms))
            elif erasure.repeats:
                connection.execute(update.values(due_ms=repeat_at_ms, repeats=erasure.repeats - 1))
            else:
                connection.execute(erasures.delete().filter_by(**same))


def expired(connection: sa.Connection, activity: Activity, before_ms: int, limit: int) -> list[Target]:
    """A child stays as long as its root, and a session as long as it has a timer."""
    query = (
        sa.select(sessions.c.id, sessions.c.tenant, sessions.c.version)
        .where(sessions.c.activity == int(activity), sessions.c.active_ms < before_ms)
        .where(sessions.c.parent.is_(None), ~sa.exists().where(tables.timers.c.session_id == sessions.c.id))
        .order_by(sessions.c.active_ms)
        .limit(limit)
    )
    return [Target(*row) for row in connection.execute(query)]


def forget_keys(connection: sa.Connection, before_ms: int, limit: int) -> int:
    """Removes some old receipts and tombstones, and says how many."""
    forgotten = 0
    for table in (tables.receipts, tombstones):
        key = table.primary_key.columns
        old = sa.select(*key).where(table.c.stored_ms < before_ms).order_by(table.c.stored_ms).limit(limit)
        forgotten += connection.execute(table.delete().where(sa.tuple_(*key).in_(old))).rowcount
    return forgotten


# Users.


def user_key(tenant: str, user: str) -> str:
    """A tenant's name has no slash."""
    return f"{tenant}/{user}"


def begin_user(connection: sa.Connection, tenant: str, user: str, due_ms: int) -> None:
    """From here on they get no new session, and some replica will finish the work."""
    with transaction(connection):
        _schedule_erasures(connection, [user_key(tenant, user)], tenant, [Part.USER], due_ms)
        schedules.forget_user(connection, tenant, user)


def is_deleting_user(connection: sa.Connection, tenant: str, user: str) -> bool:
    return Part.USER in _owed_for_user(connection, user_key(tenant, user))


def lock_user(connection: sa.Connection, tenant: str, user: str) -> None:
    """Until the transaction ends, no other changes their notes. SQLite has only one writer anyway."""
    if is_postgres(connection):
        number = int.from_bytes(hashlib.sha256(user_key(tenant, user).encode()).digest()[:8], signed=True)
        run(connection, "SELECT pg_advisory_xact_lock(CAST(:number AS int8))", number=number)


def sessions_to_delete(connection: sa.Connection, tenant: str, user: str, limit: int) -> list[reads.Stored]:
    """None once the deletion is over, when a session of that name would be a new user's."""
    under_way = (
        sa.select(erasures).filter_by(session_id=user_key(tenant, user), part=Part.USER.value).exists()
    )
    query = sa.select(sessions.c.state, sessions.c.version).filter_by(
        tenant=tenant, user_id=user, parent=None
    )
    rows = connection.execute(query.where(under_way).limit(limit))
    return [reads.Stored(State.FromString(state), version) for state, version in rows]


def end_user(connection: sa.Connection, tenant: str, user: str, now_ms: int) -> None:
    """Once their sessions are gone."""
    key = user_key(tenant, user)
    with transaction(connection):
        lock_user(connection, tenant, user)
        if connection.execute(erasures.delete().filter_by(session_id=key, part=Part.USER.value)).rowcount:
            for table in (tables.notes, tables.note_versions):
                connection.execute(table.delete().filter_by(tenant=tenant, user_id=user))
            _schedule_erasures(connection, [key], tenant, [Part.WORKSPACE], now_ms)
            _schedule_erasures(connection, [direct_calls_id(tenant, user)], tenant, [Part.LABELS], now_ms)
            _schedule_erasures(connection, [tenant], tenant, [Part.HEADS], now_ms)


def owes_labels(connection: sa.Connection, tenant: str) -> bool:
    query = sa.select(erasures.c.session_id).filter_by(part=Part.LABELS.value, tenant=tenant)
    return connection.execute(query.limit(1)).first() is not None


def may_erase_workspace(connection: sa.Connection, erasure: Erasure) -> bool:
    """Not if another replica has done it since, or if it is a repeat and the name is in use again."""
    same = sa.select(erasures).filter_by(
        session_id=erasure.session_id, part=erasure.part, repeats=erasure.repeats
    )
    in_use = sa.select(sessions.c.id).filter_by(tenant=erasure.tenant, user_id=erasure.user, parent=None)
    return bool(
        connection.execute(same).first() and (erasure.repeats or not connection.scalar(in_use.limit(1)))
    )


def _owed_for_user(connection: sa.Connection, key: str) -> dict[str, int]:
    rows = run(connection, "SELECT part, repeats FROM erasures WHERE session_id = :key", key=key)
    return {row.part: row.repeats for row in rows}


def _drop_repeat(connection: sa.Connection, key: str) -> None:
    connection.execute(erasures.delete().filter_by(session_id=key, part=Part.WORKSPACE.value, repeats=0))


async def admit_user(database: Database, tenant: str, user: str) -> None:
    """Before a user gets a session. It must not see the files of a deleted namesake, or lose its own."""
    key = user_key(tenant, user)
    for _ in range(_ADMISSION_TRIES):
        owed = await database.read(_owed_for_user, key)
        if Part.USER not in owed and not owed.get(Part.WORKSPACE):
            if owed:
                await database.write(_drop_repeat, key)
            return
        await asyncio.sleep(_ADMISSION_PAUSE_SECONDS)
    raise unavailable(
        "this user is being deleted, and can have no new session until their files are erased",
        "try again; if it lasts, check that the tools service is up",
    )
