"""Tells the store from a copy of it, and from its own past.

The store records facts about where it lives. A copy takes that record along, and it no longer fits.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import struct
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from pilothouse._common.clock import SKEW_MS, now_ms
from pilothouse._server.database import transaction
from pilothouse.v1.webhooks_pb2 import DELIVERY_STATUS_FAILED
from pilothouse_session.core.queries import Activity
from pilothouse_session.store import schedules
from pilothouse_session.store.tables import deliveries, sessions, store_identity, timers

# In place of the facts, once an operator has said that the store was restored.
DECLARED = {"declared": "restored"}
_NOT_SENT = "held, since the store was restored and it may have been sent already; redeliver it if not"

# It is cheap enough for every commit, and changes whenever any of the facts can have.
POSTGRES_TOKEN = (
    "concat_ws('/', generation, xmin, 'sessions'::regclass::oid,"
    " (SELECT oid FROM pg_database WHERE datname = current_database()),"
    " extract(epoch FROM pg_postmaster_start_time()), pg_is_in_recovery())"
)
_SQLITE_TOKEN = "generation || facts"
_POSTGRES_FACTS = {
    "sessions table": "'sessions'::regclass::oid",
    "database": "(SELECT oid FROM pg_database WHERE datname = current_database())",
    "cluster": "(pg_control_system()).system_identifier",
    "timeline": "left(pg_walfile_name(pg_current_wal_lsn()), 8)",
    # A base backup that is simply started stays on its timeline, and leaves this file.
    "base backup": "concat(extract(epoch FROM (pg_stat_file('backup_label.old', true)).modification))",
}
# Not permitted, not there, not supported, or not on a standby. Such a fact is left out.
_WITHHELD = ("42501", "42883", "0A000", "55000")


@dataclass(frozen=True, slots=True)
class Record:
    generation: int
    # Empty until a service has opened the store.
    facts: dict[str, str]
    # On SQLite, the count that the mark file follows.
    commits: int
    # Some unfinished turns may not show their hold yet.
    holding: bool
    token: str
    # On PostgreSQL: the row was put there by something else than the transaction that it names.
    was_loaded: bool


@dataclass(frozen=True, slots=True)
class Fence:
    """Keeps a replica from writing to a database that was restored or replaced without its noticing.

    It holds the database's identity as this replica last checked it. A commit is stored only if that still
    matches. If not, nothing is written, and the replica checks for a restore before it tries again.
    """

    # Rises with each restore.
    generation: int
    # What a commit compares. It changes whenever the database's identity may have.
    token: str
    # On SQLite only: the file that shows whether the database has gone back to an earlier commit.
    mark: MarkFile | None


def read(connection: sa.Connection) -> Record:
    if connection.dialect.name == "postgresql":
        derived = f"{POSTGRES_TOKEN}, xmin::text::int8 <> written_by"
    else:
        derived = f"{_SQLITE_TOKEN}, false"
    generation, facts, commits, holding, token, was_loaded = connection.exec_driver_sql(
        f"SELECT generation, facts, commits, holding, {derived} FROM store_identity WHERE id = 1"
    ).one()
    return Record(generation, json.loads(facts), commits, bool(holding), token, bool(was_loaded))


def postgres_facts(connection: sa.Connection) -> dict[str, str]:
    facts = {}
    for name, expression in _POSTGRES_FACTS.items():
        try:
            facts[name] = str(connection.exec_driver_sql(f"SELECT {expression}").scalar())
        except sa.exc.DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) not in _WITHHELD:
                raise
    return facts


def save(
    connection: sa.Connection, seen: Record, generation: int, facts: Mapping[str, str], commits: int
) -> bool:
    """False if another replica was first. A later generation holds deliveries, timers and schedules too."""
    restored = generation > seen.generation
    values = {"generation": generation, "facts": json.dumps(facts), "commits": commits}
    with transaction(connection):
        saved = _update(connection, seen.token, holding=restored or seen.holding, **values)
        if saved and restored:
            connection.execute(
                deliveries.update()
                .where(deliveries.c.due_ms.is_not(None))
                .values(status=int(DELIVERY_STATUS_FAILED), due_ms=None, error=_NOT_SENT)
            )
            # A later one cannot have fired yet.
            connection.execute(
                timers.update().where(timers.c.due_ms <= now_ms() + SKEW_MS).values(restored=1)
            )
            schedules.mark_restored(connection, now_ms() + SKEW_MS)
    return saved


def end_holding(connection: sa.Connection, fence: Fence) -> None:
    _update(connection, fence.token, holding=False)


def _update(connection: sa.Connection, token: str, **values: object) -> bool:
    on_postgres = connection.dialect.name == "postgresql"
    if on_postgres:
        values["written_by"] = sa.literal_column("txid_current() & 4294967295")
    same = sa.literal_column(POSTGRES_TOKEN if on_postgres else _SQLITE_TOKEN, sa.Text) == token
    return bool(
        connection.execute(store_identity.update().filter_by(id=1).where(same).values(values)).rowcount
    )


def declare_restored(connection: sa.Connection) -> None:
    """It migrates nothing, so that the version that took a backup can still open it."""
    store_identity.create(connection, checkfirst=True)
    if not connection.execute(
        store_identity.update().filter_by(id=1).values(facts=json.dumps(DECLARED))
    ).rowcount:
        connection.execute(store_identity.insert().values((1, 0, json.dumps(DECLARED), 0, False, 0)))


def count_commit(connection: sa.Connection, fence: Fence, mark: MarkFile) -> int | None:
    """On SQLite. None if the store is not the one that was checked, or has gone back."""
    return connection.exec_driver_sql(
        f"UPDATE store_identity SET commits = commits + 1 WHERE {_SQLITE_TOKEN} = ? AND commits >= ?"
        " RETURNING commits",
        (fence.token, mark.count),
    ).scalar()


def move_mark(connection: sa.Connection, fence: Fence, mark: MarkFile) -> None:
    with transaction(connection):
        count = count_commit(connection, fence, mark)
    if count:
        mark.move_to(count)


def has_sessions(connection: sa.Connection) -> bool:
    return connection.scalar(sa.select(sessions.c.id).order_by(sessions.c.id).limit(1)) is not None


def unfinished(connection: sa.Connection) -> list[str]:
    """The sessions with a turn that has not ended, the most active first."""
    query = sa.select(sessions.c.id).where(sessions.c.activity > int(Activity.IDLE))
    return list(connection.scalars(query.order_by(sessions.c.activity.desc(), sessions.c.active_ms.desc())))


_AT_FDCWD = -100
_STATX_BTIME = 0x800
# The size of struct statx, and its mask and birth time.
_STATX_BYTES = 256
_STATX = struct.Struct("=I76xqI")

# Several services of one process may share a file.
_RENAMING = threading.Lock()


class MarkFile:
    """For SQLite: an empty file beside the database, renamed as commits are made. The database counts along.

    Copying old files over the folder leaves the later name there. Any other way back makes a new file, which
    the file system tells from the old one. Change times and device numbers are no use: chown and a remount
    change them.
    """

    def __init__(self, database: Path) -> None:
        self._database = database
        self._prefix = f"{database.name}-mark-"
        # The highest count that this process knows to be committed.
        self.count = 0
        # There have been commits since.
        self.is_behind = False

    def inspect(self) -> tuple[int | None, dict[str, str]]:
        """The count in its name, or None if it had to be made, and what identifies it and the database."""
        with _RENAMING:
            counts = self._counts()
            latest = counts.pop() if counts else None
            for count in counts:
                self._path(count).unlink()
            mark = self._path(latest or 0)
            if latest is None:
                mark.touch()
                _sync(mark.parent)
            return latest, _identify("database file", self._database) | _identify("mark file", mark)

    def move_to(self, count: int) -> None:
        """After the commit, and with no sync: a name that lags behind the database is no sign of anything."""
        with _RENAMING, contextlib.suppress(OSError):
            if count <= self.count:
                return
            before, self.count, self.is_behind = self.count, count, False
            try:
                self._path(before).rename(self._path(count))
            except FileNotFoundError:
                for latest in self._counts()[-1:]:
                    self._path(latest).rename(self._path(max(latest, count)))

    def _path(self, count: int) -> Path:
        return self._database.with_name(f"{self._prefix}{count}")

    def _counts(self) -> list[int]:
        names = (file.name for file in self._database.parent.iterdir() if file.name.startswith(self._prefix))
        return sorted(int(end) for name in names if (end := name.removeprefix(self._prefix)).isdecimal())


def _identify(name: str, path: Path) -> dict[str, str]:
    facts = {f"{name}'s inode": str(path.stat().st_ino)}
    if birth := _birth_time(path):
        facts[f"{name}'s birth time"] = birth
    return facts


def _birth_time(path: Path) -> str | None:
    """Linux alone, where inode numbers are reused at once. os.stat does not give it there."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    found = ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, found):
        return None
    mask, seconds, nanoseconds = _STATX.unpack_from(found)
    return f"{seconds}.{nanoseconds:09}" if mask & _STATX_BTIME and seconds else None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some file systems cannot sync a folder.
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
