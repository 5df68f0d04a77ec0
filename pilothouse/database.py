"""A service's connections to SQLite or PostgreSQL. Most statements are synchronous, and run on threads."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy as sa

from pilothouse.clock import now_ms
from pilothouse.errors import ConfigError, Refused, StartupError, unavailable

if TYPE_CHECKING:
    from pilothouse.loop_connection import LoopConnection

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

# Ids are ASCII, and comparing bytes is faster than comparing by locale.
Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

_READERS = 4
_MIGRATION_LOCK = 0x70696C6F74
# Alembic keeps the current migration in module globals.
_ALEMBIC = threading.Lock()
_SESSION_SETTINGS = {
    "sqlite": ["PRAGMA journal_mode = WAL", "PRAGMA synchronous = FULL", "PRAGMA busy_timeout = 10000"],
    # Every statement goes by an index. A plan that was cached while a table was small must not scan it later.
    "postgresql": [
        "SET enable_seqscan = off",
        "SET jit = off",
        "SET idle_in_transaction_session_timeout = '5s'",
    ],
}


class Database:
    def __init__(self, location: str | Path) -> None:
        """`location` is a PostgreSQL URL, or the path of a SQLite file."""
        url = _url(location)
        self.is_postgres = url.get_backend_name() == "postgresql"
        self.name = (
            url.set(drivername="postgresql", query={}).render_as_string() if self.is_postgres else location
        )
        self.last_failure_ms = 0
        self.reachable = True
        self._closed = False
        self._engine = sa.create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            skip_autocommit_rollback=True,
            pool_size=_READERS + 1,
            hide_parameters=True,
        )
        sa.event.listen(self._engine, "connect", self._configure)
        self._writer = ThreadPoolExecutor(1, "database-writer")
        self._readers = ThreadPoolExecutor(_READERS, "database-reader")
        self._on_loop: LoopConnection | None = None
        self._on_loop_in_doubt = False

    def _configure(self, connection: Any, _: object) -> None:
        for statement in _SESSION_SETTINGS[self._engine.dialect.name]:
            connection.execute(statement)

    async def read(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        return await self._run(self._readers, lambda connection: work(connection, *args, **kw))

    async def write(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Writes share one thread, since SQLite takes one at a time and makes the others sleep."""
        return await self._run(self._writer, lambda connection: work(connection, *args, **kw))

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[sa.Connection], T]) -> T:
        def connected() -> T:
            with self._engine.connect() as connection:
                return work(connection)

        self._require_open()
        try:
            result = await asyncio.get_running_loop().run_in_executor(threads, connected)
        except sa.exc.DBAPIError as error:
            raise self._failed(error.orig) from error
        self.reachable = True
        return result

    async def write_on_loop(self, statement: str, values: Sequence[object]) -> list[tuple[Any, ...]]:
        """One PostgreSQL statement, for one caller at a time. It saves the two switches of thread."""
        self._require_open()
        try:
            if self._on_loop is None or self._on_loop_in_doubt:
                self._on_loop = await self._connect_on_loop()
                self._on_loop_in_doubt = False
            rows = await self._on_loop.execute(statement, values)
        except self._engine.dialect.loaded_dbapi.Error as error:
            self._engine.dispose()
            # The error itself may quote a row.
            raise self._failed(error) from None
        self.reachable = True
        return rows

    async def _connect_on_loop(self) -> "LoopConnection":
        # Imported late, since SQLite does without psycopg.
        from pilothouse.loop_connection import LoopConnection

        if self._on_loop:
            await self._on_loop.close()
        _, options = self._engine.dialect.create_connect_args(self._engine.url)
        return await LoopConnection.open(options, _SESSION_SETTINGS["postgresql"])

    def _require_open(self) -> None:
        # A request may still be under way when its service stops.
        if self._closed:
            raise unavailable("the service is stopping")

    def _failed(self, error: BaseException | None) -> Refused:
        if self.reachable:
            log.warning("the database at %s failed: %s", self.name, _cause(error))
        self.reachable = False
        self.last_failure_ms = now_ms()
        # Whatever broke one connection has probably broken them all.
        self._on_loop_in_doubt = True
        return unavailable("the database is not available")

    async def migrate(self, scripts: Path) -> bool:
        """Brings a service's tables up to date. False means that the server is not up yet."""
        try:
            await asyncio.get_running_loop().run_in_executor(self._writer, self._migrate, scripts)
        except alembic.util.CommandError:
            raise StartupError(f"{self.name} was written by a later version; upgrade Pilothouse") from None
        except sa.exc.DBAPIError as error:
            cause = _cause(error.orig)
            # A server that answers with a refusal of these settings will not change its mind.
            refused = any(word in cause for word in ("password", "does not exist", "pg_hba", "permission"))
            if self.is_postgres and isinstance(error, sa.exc.OperationalError) and not refused:
                if self.reachable:
                    log.warning("waiting for the database at %s: %s", self.name, cause)
                self.reachable = False
                return False
            fix = "check database_url" if self.is_postgres else "restore the file, or use another --data-dir"
            raise StartupError(f"cannot use the database at {self.name}: {cause}; {fix}") from None
        self.reachable = True
        return True

    def _migrate(self, scripts: Path) -> None:
        with self._engine.connect() as connection, transaction(connection):
            if self.is_postgres:
                # Replicas that start together take turns.
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config = alembic.config.Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(scripts).replace("%", "%%"))
            with _ALEMBIC:
                alembic.command.upgrade(config, "head")

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._writer.shutdown)
        await asyncio.to_thread(self._readers.shutdown)
        self._engine.dispose()
        if self._on_loop:
            await self._on_loop.close()


@contextmanager
def transaction(connection: sa.Connection) -> Iterator[None]:
    """Connections commit each statement by itself, which saves two round trips. This groups several."""
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.dialect.name == "sqlite" else "BEGIN")
    try:
        yield
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        connection.invalidate()
        raise


def _url(location: str | Path) -> sa.URL:
    if isinstance(location, Path):
        return sa.URL.create("sqlite", database=str(location))
    bad = ConfigError("database_url is not valid; write it as postgresql://USER@HOST/DATABASE")
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        raise bad from None
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise bad
    timeouts = {"connect_timeout": "5", "tcp_user_timeout": "10000", "keepalives_idle": "5"}
    return url.set(drivername="postgresql+psycopg", query={**timeouts, **url.query})


def _cause(error: BaseException | None) -> str:
    return " ".join(str(error).partition("\n")[0].split())
