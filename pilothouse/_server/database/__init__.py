"""A service's connections to SQLite or PostgreSQL. Most statements are synchronous, and run on threads."""

import asyncio
import logging
import re
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from pilothouse._common.clock import steady_ms
from pilothouse._server.database.sqlite_space import SqliteSpace
from pilothouse._server.database.transactions import transaction as transaction
from pilothouse.errors import Refused, StartupError, unavailable

if TYPE_CHECKING:
    from pilothouse._server.database.postgres import LoopConnection
    from pilothouse._server.database.postgres_space import PostgresSpace
    from pilothouse._server.database.postgres_url import PostgresUrl

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

# Ids are ASCII, and comparing bytes is faster than comparing by locale.
Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

_READERS = 4
# Alembic keeps the current migration in module globals.
_ALEMBIC = threading.Lock()
_PRAGMAS = ("busy_timeout = 10000", "journal_mode = WAL", "synchronous = FULL")
_ENGINE_OPTIONS: dict[str, Any] = {
    "isolation_level": "AUTOCOMMIT",
    "skip_autocommit_rollback": True,
    "pool_size": _READERS + 1,
    "hide_parameters": True,
}
# The disk counts as full for this long after a write has found it so. Smaller ones may succeed meanwhile.
_FULL_FOR_MS = 10_000
_MAKE_ROOM = "free or add space there, or delete sessions, which still works"
_READ_ONLY = "25006"
_ATTEMPT = re.compile(r"^- host: .*?hostaddr: \S+: (?:connection failed: )?(.*)", re.MULTILINE)


class Database:
    def __init__(self, location: str | Path) -> None:
        """`location` is a PostgreSQL URL, or the path of a SQLite file."""
        self._url: PostgresUrl | None = None
        self._space: SqliteSpace | PostgresSpace
        if isinstance(location, Path):
            self._engine = sa.create_engine(
                sa.URL.create("sqlite", database=str(location)), **_ENGINE_OPTIONS
            )
            sa.event.listen(self._engine, "connect", _configure_sqlite)
            self._space = SqliteSpace(location, self._engine)
        else:
            # Imported late, since SQLite does without psycopg.
            from pilothouse._server.database import postgres, postgres_space, postgres_url

            url = self._url = postgres_url.PostgresUrl.parse(location)
            self._engine = sa.create_engine(
                "postgresql+psycopg://",
                creator=lambda: postgres.connect(url),
                use_native_hstore=False,
                **_ENGINE_OPTIONS,
            )
            self._space = postgres_space.PostgresSpace(self._engine)
        self.is_postgres = self._url is not None
        self.name = str(self._url) if self._url else location
        self.failures = 0
        self.reachable = True
        # Why the latest migration found no server.
        self.last_failure = ""
        self._full_until_ms = 0
        # Deletes under way, and whether any came since the last vacuum.
        self._freeing, self._has_freed = 0, False
        self._closed = False
        self._writer = ThreadPoolExecutor(1, "database-writer")
        self._readers = ThreadPoolExecutor(_READERS, "database-reader")
        self._vacuumer = ThreadPoolExecutor(1, "database-vacuum")
        self._vacuum: Future[None] | None = None
        self._on_loop: LoopConnection | None = None
        self._on_loop_in_doubt = False

    async def read(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        def connected() -> T:
            with self._engine.connect() as connection:
                return work(connection, *args, **kw)

        return await self._run(self._readers, connected)

    async def write(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """Writes share one thread, since SQLite takes one at a time and makes the others sleep."""
        return await self._run(self._writer, lambda: self._space.write(lambda on: work(on, *args, **kw)))

    async def free(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        """A write that deletes or revokes. On a full disk it gets the room that is kept for that."""
        self._freeing += 1
        try:
            result = await self._run(self._writer, lambda: self._space.free(lambda on: work(on, *args, **kw)))
        finally:
            self._freeing -= 1
        self._has_freed = True
        if self.is_full:
            self._vacuum_soon()
        return result

    async def keep_reserve(self) -> None:
        """For the session service, now and then. SQLite's reserve follows every write."""
        if not isinstance(self._space, SqliteSpace):
            await asyncio.get_running_loop().run_in_executor(self._vacuumer, self._space.keep_reserve)

    def _vacuum_soon(self) -> None:
        idle = self._vacuum is None or self._vacuum.running() or self._vacuum.done()
        if self._has_freed and idle and not (self._closed or isinstance(self._space, SqliteSpace)):
            self._has_freed = False
            self._vacuum = self._vacuumer.submit(self._space.vacuum)

    @property
    def is_full(self) -> bool:
        return steady_ms() < self._full_until_ms

    def _in_thread(self, threads: ThreadPoolExecutor, call: Callable[[], T]) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(threads, call)

    async def _run(self, threads: ThreadPoolExecutor, call: Callable[[], T]) -> T:
        self._require_open()
        try:
            result = await self._in_thread(threads, call)
        except sa.exc.DBAPIError as error:
            if self._space.is_full(error.orig):
                raise self._found_full() from error
            if getattr(error.orig, "sqlstate", None) == _READ_ONLY:
                # Another host may be the primary now.
                self._engine.dispose()
            raise self._failed(error.orig) from error
        self.reachable = True
        return result

    async def write_on_loop(self, statement: str, values: Sequence[object]) -> list[tuple[Any, ...]]:
        """One PostgreSQL statement, for one caller at a time. It saves the two switches of thread."""
        self._require_open()
        while self.is_full and (self._freeing or (self._vacuum and not self._vacuum.done())):
            # It would take the room that a delete or its vacuum has just been given.
            await asyncio.sleep(0.01)
        try:
            if self._on_loop is None or self._on_loop_in_doubt:
                self._on_loop = await self._connect_on_loop()
                self._on_loop_in_doubt = False
            rows = await self._on_loop.execute(statement, values)
        except self._engine.dialect.loaded_dbapi.Error as error:
            if self._space.is_full(error):
                raise self._found_full() from None
            self._engine.dispose()
            # The error itself may quote a row.
            raise self._failed(error) from None
        self.reachable = True
        return rows

    async def _connect_on_loop(self) -> "LoopConnection":
        from pilothouse._server.database.postgres import LoopConnection

        assert self._url
        if self._on_loop:
            await self._on_loop.close()
        return await LoopConnection.open(self._url)

    async def listen(
        self, channel: str, on_listening: Callable[[], None], receive: Callable[[str], None]
    ) -> None:
        """Passes on PostgreSQL's notifications. Returns if there can be none. Raises Refused if cut off."""
        from pilothouse._server.database import postgres

        assert self._url
        try:
            await postgres.listen(self._url, channel, on_listening, receive)
        except self._engine.dialect.loaded_dbapi.Error:
            raise unavailable("the database is not available") from None

    def _require_open(self) -> None:
        # A request may still be under way when its service stops.
        if self._closed:
            raise unavailable("the service is stopping")

    def _found_full(self) -> Refused:
        """The service stays ready, since it answers reads and deletes."""
        self._warn_of_full_disk()
        self._full_until_ms = steady_ms() + _FULL_FOR_MS
        self.failures += 1
        self._vacuum_soon()
        return unavailable("the database's disk is full", f"{_MAKE_ROOM}, and try again")

    def _warn_of_full_disk(self) -> None:
        if not self.is_full:
            log.warning(
                "the disk of %s is full, so writes are refused and turns wait; %s", self.name, _MAKE_ROOM
            )

    def _failed(self, error: BaseException | None) -> Refused:
        if self.reachable:
            log.warning("the database at %s failed: %s", self.name, _cause(error))
        self.reachable = False
        self.failures += 1
        # Whatever broke one connection has probably broken them all.
        self._on_loop_in_doubt = True
        return unavailable("the database is not available")

    async def migrate(self, scripts: Path) -> bool:
        """Brings a service's tables up to date. False means that the server is not up yet."""
        try:
            await self._in_thread(
                self._writer, lambda: self._space.free(lambda connection: self._migrate(connection, scripts))
            )
        except sa.exc.DBAPIError as error:
            cause = _cause(error.orig)
            if self._space.is_full(error.orig):
                raise StartupError(f"the disk of {self.name} is full; free or add space there") from None
            if way_out := self.way_out(error.orig):
                raise StartupError(f"cannot use the database at {self.name}: {cause}; {way_out}") from None
            if self.reachable:
                log.warning("waiting for the database at %s: %s", self.name, cause)
            self.reachable, self.last_failure = False, cause
            return False
        if isinstance(self._space, SqliteSpace) and self._space.is_short():
            self._warn_of_full_disk()
        self.reachable = True
        return True

    def way_out(self, error: BaseException | None) -> str | None:
        """Of an error in setting up tables. None if the server may yet come up."""
        if not self._url:
            return "restore the file, or use another --data-dir"
        from pilothouse._server.database import postgres

        return postgres.way_out(error, self._url)

    def _migrate(self, connection: sa.Connection, scripts: Path) -> None:
        with transaction(connection):
            if self._url:
                from pilothouse._server.database import postgres

                postgres.begin_migration(connection, self._url)
            elif _is_up_to_date(connection, scripts):
                return
            from alembic.util import CommandError

            try:
                migrate_to(connection, scripts, "head")
            except CommandError:
                raise StartupError(
                    f"{self.name} was written by a later version; upgrade Pilothouse"
                ) from None

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._writer.shutdown)
        await asyncio.to_thread(self._readers.shutdown)
        await asyncio.to_thread(self._vacuumer.shutdown, cancel_futures=True)
        self._engine.dispose()
        if isinstance(self._space, SqliteSpace):
            self._space.trim()
        if self._on_loop:
            await self._on_loop.close()


def _is_up_to_date(connection: sa.Connection, scripts: Path) -> bool:
    """Spares most commands the import of Alembic. A migration's file is named after its revision."""
    table = re.search(r'version_table="(\w+)"', (scripts / "env.py").read_text())
    if not (table and sa.inspect(connection).has_table(table[1])):
        return False
    head = max(file.name for file in scripts.glob("versions/*.py")).partition("_")[0]
    return connection.exec_driver_sql(f"SELECT version_num FROM {table[1]}").scalar() == head


def migrate_to(connection: sa.Connection, scripts: Path, revision: str) -> None:
    import alembic.command
    import alembic.config

    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    with _ALEMBIC:
        alembic.command.upgrade(config, revision)


def _configure_sqlite(connection: Any, _: object) -> None:
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _cause(error: BaseException | None) -> str:
    """The first line, since later ones may quote a row. Of several hosts, what each one said."""
    text = str(error)
    each_host = [] if getattr(error, "sqlstate", None) else _ATTEMPT.findall(text)
    return " ".join((", and ".join(each_host) or text.partition("\n")[0]).split())
