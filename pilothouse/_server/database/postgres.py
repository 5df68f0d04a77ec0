"""Connections to PostgreSQL, direct or through a pooler such as PgBouncer.

A direct connection takes its settings once, and prepares its statements. A pooler may give each transaction
another server connection, which its other clients use too. There nothing is prepared, and each transaction
starts with settings that end with it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import psycopg
import sqlalchemy as sa
from psycopg import sql
from psycopg.pq import TransactionStatus
from psycopg.types.numeric import Int8BinaryDumper

from pilothouse._server.database.postgres_schema import VERSION_TABLES, choice
from pilothouse._server.database.postgres_url import PostgresUrl

# Every statement goes by an index. A plan that was made while a table was small must not scan it later.
_SETTINGS = ("enable_seqscan = off", "jit = off", "idle_in_transaction_session_timeout = '5s'")
_MIGRATION_LOCK = 0x70696C6F74
SESSION_TABLES = [
    "commits",
    "turns",
    "receipts",
    "sessions",
    "deliveries",
    "outbox",
    "erasures",
    "tombstones",
    "session_metadata",
    "search_queue",
    "search_cursors",
    "search_texts",
    "usage_totals",
]
# Names that an application may well have, whichever service uses them.
_COMMON_NAMES = [*SESSION_TABLES, "relay_lease", "api_keys"]
# A server or pooler that says so will not change its mind. Errors in connecting have no code.
_REFUSALS = (
    *("password", "authentication failed", "does not exist", "no such database", "no such user"),
    *("pg_hba", "permission"),
)


def _search_path(url: PostgresUrl, chosen: str | None) -> str:
    return sql.SQL(", ").join(map(sql.Identifier, [chosen] if chosen else url.schemas)).as_string()


def _settings(url: PostgresUrl, chosen: str | None, scope: str) -> str:
    path = _search_path(url, chosen)
    settings = (*_SETTINGS, f"search_path = {path}") if path else _SETTINGS
    return "".join(f"SET {scope} {setting}; " for setting in settings)


def _is_pooled(connection: psycopg.BaseConnection[Any], server_process: int) -> bool:
    """A pooler greets its clients with a made-up process id, since it has no server for them yet."""
    return server_process != connection.info.backend_pid


class _PooledCursor(psycopg.ClientCursor[Any]):
    """Sends the settings and a statement as one message, which the server runs as one transaction.

    That takes values quoted by the driver. With bound values it would take several messages, and a process
    that was paused between them would keep its locks.
    """

    settings: ClassVar[str]

    def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
        if self.connection.info.transaction_status != TransactionStatus.IDLE:
            return super().execute(query, params, **options)
        return super().execute(self.settings + self.mogrify(query, params)).set_result(-1)

    def executemany(self, query: Any, params_seq: Iterable[Any], **options: Any) -> None:
        if self.connection.info.transaction_status != TransactionStatus.IDLE:
            return super().executemany(query, params_seq, **options)
        with self.connection.transaction():
            super().execute(self.settings)
            return super().executemany(query, params_seq, **options)


def connect(url: PostgresUrl) -> psycopg.Connection[Any]:
    connection = psycopg.connect(**url.parameters, autocommit=True)
    try:
        [(process, schema)] = connection.execute(*choice(url.schemas)).fetchall()
        if _is_pooled(connection, process):
            connection.prepare_threshold = None
            connection.cursor_factory = type(
                "Cursor", (_PooledCursor,), {"settings": _settings(url, schema, "LOCAL")}
            )
        else:
            connection.execute(_settings(url, schema, "SESSION"))
    except BaseException:
        connection.close()
        raise
    return connection


class LoopConnection:
    """A connection that the event loop drives itself, for the few statements of the hot path."""

    def __init__(self, connection: psycopg.AsyncConnection[Any], pooled_settings: str | None) -> None:
        self._connection = connection
        self._pooled_settings = pooled_settings
        # A cursor that repeats its statement keeps what it has worked out about the values' types.
        self._cursors: dict[str, psycopg.AsyncCursor[Any]] = {}

    @classmethod
    async def open(cls, url: PostgresUrl) -> Self:
        connection = await psycopg.AsyncConnection.connect(**url.parameters, autocommit=True)
        try:
            [(process, schema)] = await (await connection.execute(*choice(url.schemas))).fetchall()
            if _is_pooled(connection, process):
                return cls(connection, _settings(url, schema, "LOCAL").replace("%", "%%"))
            await connection.execute(_settings(url, schema, "SESSION"))
        except BaseException:
            await connection.close()
            raise
        # Otherwise each mix of small and large numbers is prepared as a statement of its own.
        connection.adapters.register_dumper(int, Int8BinaryDumper)
        return cls(connection, None)

    async def execute(self, statement: str, values: Sequence[object]) -> list[tuple[Any, ...]]:
        if self._pooled_settings:
            pooled = psycopg.AsyncClientCursor(self._connection)
            await pooled.execute(self._pooled_settings + statement, values)
            return await (await pooled.set_result(-1)).fetchall()
        if (cursor := self._cursors.get(statement)) is None:
            cursor = self._cursors[statement] = self._connection.cursor()
        await cursor.execute(statement, values, prepare=True)
        return await cursor.fetchall()

    async def close(self) -> None:
        await self._connection.close()


async def listen(
    url: PostgresUrl, channel: str, on_listening: Callable[[], None], receive: Callable[[str], None]
) -> None:
    """Returns only behind a pooler, where LISTEN would stay with a connection that others use."""
    async with await psycopg.AsyncConnection.connect(**url.parameters, autocommit=True) as connection:
        [(process,)] = await (await connection.execute("SELECT pg_backend_pid()")).fetchall()
        if not _is_pooled(connection, process):
            await connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
            on_listening()
            async for notification in connection.notifies():
                receive(notification.payload)


def begin_migration(connection: sa.Connection, url: PostgresUrl) -> None:
    """Call it first in the transaction. Replicas that start together take turns from here."""
    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    # Unlike that lock, one on a table makes the server forget what it had looked up before the wait.
    connection.exec_driver_sql("SELECT FROM pg_catalog.pg_namespace LIMIT 1")
    _enter_schema(connection, url)
    # By name, whether each has Alembic's column.
    versioned = connection.exec_driver_sql(
        "SELECT name, EXISTS (SELECT FROM pg_attribute WHERE attrelid = oid AND attname = 'version_num')"
        " FROM unnest(%s::text[]) AS name, to_regclass(name) AS oid WHERE oid IS NOT NULL",
        (VERSION_TABLES,),
    ).all()
    taken = [name for name, is_ours in versioned if not is_ours]
    if not versioned:
        # The first service looks out for the others, so that none fills a schema that must then be left.
        taken += connection.exec_driver_sql(
            "SELECT name FROM unnest(%s::text[]) AS name"
            " WHERE to_regclass(quote_ident(current_schema()) || '.' || name) IS NOT NULL",
            (_COMMON_NAMES,),
        ).scalars()
    if taken:
        error = psycopg.errors.DuplicateTable(f'relation "{taken[0]}" already exists')
        raise sa.exc.ProgrammingError(None, None, error)


def _enter_schema(connection: sa.Connection, url: PostgresUrl) -> None:
    """Chooses again under the lock, since tables may have come while this connection was open."""

    def current_schema() -> str | None:
        name: str | None = connection.scalar(sa.select(sa.func.current_schema()))
        return name

    def search(path: str) -> str | None:
        connection.execute(sa.select(sa.func.set_config("search_path", path, True)))
        return current_schema()

    own_path = connection.exec_driver_sql("SHOW search_path").scalar_one()
    connection.exec_driver_sql("SET LOCAL search_path TO DEFAULT")
    _, chosen = connection.exec_driver_sql(*choice(url.schemas)).one()
    path = _search_path(url, chosen)
    schema = search(path) if path else current_schema()
    if path and schema is None:
        schema = chosen or url.schemas[0]
        connection.execute(sa.schema.CreateSchema(sa.quoted_name(schema, quote=True)))
    if search(own_path) != schema:
        # The next attempt has a new connection.
        raise sa.exc.OperationalError(None, None, psycopg.OperationalError("its tables have just changed"))


def way_out(error: BaseException | None, url: PostgresUrl) -> str | None:
    """Of a migration that failed. None means that the server may yet come up."""
    if isinstance(error, psycopg.errors.DuplicateTable | psycopg.errors.DuplicateObject):
        return (
            "Pilothouse needs that name and has changed nothing, so give it a schema of its own: run"
            " CREATE SCHEMA pilothouse AUTHORIZATION the user of database_url, or name an empty one by"
            " putting options=-csearch_path%3DNAME after a ? or & at the end of database_url"
        )
    if "unsupported startup parameter" in str(error):
        return "this pooler takes no options in database_url but search_path, so set them with ALTER ROLE"
    if "statement pooling" in str(error):
        return "set the pooler's pool_mode to transaction"
    if isinstance(error, psycopg.errors.InsufficientPrivilege | psycopg.errors.InvalidSchemaName):
        return "let the user of database_url create tables, as in a schema that it owns"
    refused = any(words in str(error) for words in _REFUSALS)
    return None if isinstance(error, psycopg.OperationalError) and not refused else "check database_url"
