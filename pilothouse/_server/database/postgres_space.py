"""Keeps a delete possible in PostgreSQL when the disk of its tables is full.

Deleted rows give their room to later writes only after a vacuum. Both steps write a little themselves, so
a small table holds room for that. Nothing here helps a server whose write-ahead log has none: it stops.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar, cast

import psycopg
import sqlalchemy as sa

from pilothouse._server.database.postgres import SESSION_TABLES
from pilothouse._server.database.postgres_schema import RESERVE_TABLE
from pilothouse._server.database.transactions import transaction

T = TypeVar("T")

_FULL = ("No space left on device", "could not write init file")
_RESERVE_LOCK = 0x70696C6F75
_ROW_BYTES = 92
_RESERVE_ROWS = 16_000
# On a full disk it settles for less.
_LEAST_ROWS = 1000


class PostgresSpace:
    """Its methods run on the database's threads."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        # Held while the reserve's room is in use, so that it is not taken back too soon.
        self._using_reserve = threading.Lock()

    def is_full(self, error: BaseException | None) -> bool:
        # A new connection may have to write a cache file, and its errors have no code.
        uncoded = isinstance(error, psycopg.OperationalError) and not error.sqlstate
        return isinstance(error, psycopg.errors.DiskFull) or (uncoded and any(w in str(error) for w in _FULL))

    def write(self, work: Callable[[sa.Connection], T]) -> T:
        with self._engine.connect() as connection:
            return work(connection)

    def free(self, work: Callable[[sa.Connection], T]) -> T:
        """For work that makes room, or that must be done without any."""
        try:
            return self.write(work)
        except sa.exc.DBAPIError as error:
            if not self.is_full(error.orig):
                raise
        with self._using_reserve, self._engine.connect() as connection:
            _release_reserve(connection)
            return work(connection)

    def keep_reserve(self) -> None:
        """A user that may create no table does without."""
        rows = _RESERVE_ROWS
        while rows >= _LEAST_ROWS:
            try:
                with self._using_reserve, self._engine.connect() as connection:
                    _fill_reserve(connection, rows)
                return
            except sa.exc.DBAPIError as error:
                rows = rows // 2 if self.is_full(error.orig) else 0

    def vacuum(self) -> None:
        """What fails here is left to the server's own vacuum."""
        with contextlib.suppress(sa.exc.DBAPIError), self._engine.connect() as connection:
            names = connection.exec_driver_sql(
                "SELECT relnamespace::regnamespace || '.' || relname FROM unnest(%s::text[]) AS name"
                " JOIN pg_class ON oid = to_regclass(name)",
                (SESSION_TABLES,),
            )
            # It must come alone, without the settings that a pooled connection's own cursor adds.
            cursor = psycopg.Cursor(cast(psycopg.Connection, connection.connection.driver_connection))
            for name in names.scalars().all():
                with contextlib.suppress(psycopg.Error):
                    vacuum = f"VACUUM (SKIP_LOCKED) {name}"
                    try:
                        cursor.execute(vacuum)
                    except psycopg.errors.DiskFull:
                        _release_reserve(connection)
                        cursor.execute(vacuum)
        self.keep_reserve()


def _release_reserve(connection: sa.Connection) -> None:
    with contextlib.suppress(sa.exc.ProgrammingError):
        connection.exec_driver_sql(f"DROP TABLE {RESERVE_TABLE}")


def _fill_reserve(connection: sa.Connection, rows: int) -> None:
    """It is made anew, since a failed insert would keep all the room that it took."""
    size = connection.scalar(sa.select(sa.func.pg_relation_size(sa.func.to_regclass(RESERVE_TABLE))))
    if (size or 0) < rows * _ROW_BYTES:
        with transaction(connection):
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_RESERVE_LOCK)))
            connection.exec_driver_sql(
                f"DROP TABLE IF EXISTS {RESERVE_TABLE}; CREATE TABLE {RESERVE_TABLE} AS"
                f" SELECT ''::name AS filler FROM generate_series(1, {rows})"
            )
