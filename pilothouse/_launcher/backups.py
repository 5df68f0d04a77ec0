"""Backs up a deployment's store into a folder, and restores it from one. Neither overwrites anything.

A data folder's SQLite files are copied. PostgreSQL's tables go through COPY, and not pg_dump: that needs no
program of the server's version, leaves the database's other tables alone, and restores into any schema.
"""

import asyncio
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import alembic.util
import sqlalchemy as sa
from pydantic import BaseModel, ValidationError

from pilothouse._common.data_folder import DataFolder, FolderInUse
from pilothouse._common.limits import MIB
from pilothouse._common.zstd import zstd
from pilothouse._launcher import services
from pilothouse._server.database import Database, migrate_to, transaction
from pilothouse.errors import ConfigError, Refused, StartupError

_MANIFEST = "manifest.json"
# In the order of `services.migrations`.
_VERSION_TABLES = ("session_schema", "judge_schema", "access_schema")
# How the names of SQLite's full-text indexes start. PostgreSQL's are ordinary indexes, which a restore fills.
_FTS5_TABLES = "search_fts"
_NO_TIMEOUTS = "SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0"
_WITH_CHECKSUM: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


async def back_up(url: str | None, folder: DataFolder, backup: Path) -> str:
    """Returns the name of what was backed up. `url` is None for the data folder."""
    if backup.exists() and (not backup.is_dir() or any(backup.iterdir())):
        raise ConfigError(f"{backup} is already there; name a new folder for each backup")
    if not url and not folder.database.exists():
        raise _no_store(str(folder.path))
    backup.parent.mkdir(parents=True, exist_ok=True)
    with _staged(backup) as staging:
        if url:
            return await dump_tables(url, staging)
        await asyncio.to_thread(_copy_files, folder.path, staging)
        return str(folder.path)


async def restore(url: str | None, folder: DataFolder, backup: Path) -> str:
    """Returns the name of the store, whose unfinished turns the next service to open it will hold."""
    is_dump = (backup / _MANIFEST).is_file()
    if not (is_dump or (backup / folder.database.name).is_file()):
        raise ConfigError(
            f"{backup} is not a backup; name a folder that `pilothouse backup` made. "
            "Load a pg_dump file with pg_restore, and then run `pilothouse restore --mark`"
        )
    if is_dump and not url:
        raise ConfigError(f"{backup} is a backup of PostgreSQL; set database_url to an empty database")
    if url and not is_dump:
        raise ConfigError(f"{backup} is a backup of a data folder; restore it with no database_url set")
    if url:
        return await load_tables(url, backup)
    try:
        with folder.exclusively():
            await _restore_files(folder, backup)
    except FolderInUse:
        raise StartupError(
            f"Pilothouse is running on {folder.path}; stop it and move that folder aside, "
            "or restore to another --data-dir"
        ) from None
    return str(folder.path)


async def mark_restored(url: str | None, folder: DataFolder) -> str:
    """For a store that was put back some other way. Services that run on it notice too."""
    if not url and not folder.database.exists():
        raise _no_store(str(folder.path))
    return await _declare_restored(url or folder.database)


async def _declare_restored(location: str | Path) -> str:
    def declare(connection: sa.Connection) -> None:
        if not sa.inspect(connection).has_table("session_schema"):
            raise _no_store(str(database.name))
        with transaction(connection):
            services.declare_restored(connection)

    database = Database(location)
    return await _run(database, declare)


async def _run(database: Database, work: Callable[[sa.Connection], None]) -> str:
    """Closes the database, and returns its name. Unlike a service's, its errors tell their cause."""
    try:
        await database.write(work)
    except Refused as refused:
        # Only its first line, since later ones may quote a row.
        error = getattr(refused.__cause__, "orig", None)
        cause = str(error or refused.message).partition("\n")[0]
        way_out = database.way_out(error) if database.is_postgres else None
        raise StartupError(
            f"cannot use {database.name}: {cause}; {way_out or 'put that right'}, and repeat"
        ) from None
    finally:
        await database.close()
    return str(database.name)


def _no_store(name: str) -> ConfigError:
    return ConfigError(f"{name} has no sessions store; check --data-dir, --config and database_url")


@contextmanager
def _staged(backup: Path) -> Iterator[Path]:
    """A backup gets its name only when it is whole and on the disk. Only its owner can read it."""
    backup = backup.resolve()
    # An empty folder that is there may be a mount point, which cannot be replaced.
    within = backup if backup.exists() else backup.parent
    with tempfile.TemporaryDirectory(prefix=f".{backup.name}.partial-", dir=within) as name:
        staging = Path(name) / "backup"
        staging.mkdir(mode=0o700)
        yield staging
        if within == backup:
            _move_files(staging, backup)
        else:
            _sync_files(staging)
            staging.rename(backup)
            _sync(within)


# SQLite


async def _restore_files(folder: DataFolder, backup: Path) -> None:
    if taken := sorted(file.name for pattern in ("*.db", "*.db-wal") for file in folder.path.glob(pattern)):
        raise StartupError(
            f"{folder.path} already has {taken[0]}, which a restore never overwrites; "
            "move that folder aside, or restore to another --data-dir"
        )
    with tempfile.TemporaryDirectory(prefix=".restoring-", dir=folder.path) as name:
        staging = Path(name)
        await asyncio.to_thread(_copy_files, backup, staging)
        await _declare_restored(staging / folder.database.name)
        _move_files(staging, folder.path)


def _copy_files(source: Path, target: Path) -> None:
    """Each database as of one moment, the sessions' first: the judge may be ahead of them, but not behind."""
    for file in sorted(source.glob("*.db"), key=lambda file: not _completes_a_backup(file)):
        try:
            with closing(
                sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", timeout=60, uri=True)
            ) as opened:
                opened.execute("VACUUM INTO ?", [str((target / file.name).resolve())])
        except sqlite3.Error as error:
            raise StartupError(f"cannot copy {file}: {error}; check the file and the free space") from None
    for file in source.glob("*-key"):
        shutil.copy(file, target)


def _completes_a_backup(file: Path) -> bool:
    return file.name in (_MANIFEST, DataFolder(file.parent).database.name)


def _move_files(source: Path, target: Path) -> None:
    """A key that the target has stays, since its clients may hold it."""
    _sync_files(source)
    for file in sorted(source.iterdir(), key=_completes_a_backup):
        if not (target / file.name).exists():
            file.rename(target / file.name)
    _sync(target)


def _sync_files(folder: Path) -> None:
    for file in folder.iterdir():
        file.chmod(0o600)
        _sync(file)
    _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# PostgreSQL


class _Manifest(BaseModel):
    # By version table. A service that has never run has none.
    revisions: dict[str, str]
    # By table.
    rows: dict[str, int]


async def dump_tables(url: str, folder: Path) -> str:
    """Returns the database's name, with no password."""

    def work(connection: sa.Connection) -> None:
        with transaction(connection):
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            connection.exec_driver_sql(_NO_TIMEOUTS)
            if not (revisions := _revisions(connection)):
                raise ConfigError(f"{database.name} has no tables of Pilothouse's; check database_url")
            rows = {
                table.name: _copy_out(connection, table, _file(folder, table))
                for table in _tables(revisions, str(database.name))
            }
        (folder / _MANIFEST).write_text(json.dumps({"revisions": revisions, "rows": rows}, indent=2) + "\n")

    database = Database(url)
    return await _run(database, work)


async def load_tables(url: str, folder: Path) -> str:
    """The tables are those of the version that took the backup, which can therefore still open them."""
    from pilothouse._server.database import postgres
    from pilothouse._server.database.postgres_url import PostgresUrl

    try:
        manifest = _Manifest.model_validate_json((folder / _MANIFEST).read_bytes())
    except ValidationError:
        raise _damaged(folder / _MANIFEST) from None

    def work(connection: sa.Connection) -> None:
        tables = _tables(manifest.revisions, str(folder))
        if not tables:
            raise _damaged(folder / _MANIFEST)
        with transaction(connection):
            postgres.begin_migration(connection, PostgresUrl.parse(url))
            connection.exec_driver_sql(_NO_TIMEOUTS)
            if _revisions(connection):
                raise StartupError(
                    f"{database.name} already has Pilothouse's tables, which services may be using and a "
                    "restore never overwrites; stop every service, and set database_url to an empty "
                    "database or schema"
                )
            _create_tables(connection, manifest.revisions)
            for table in tables:
                # A migration may have put a first row there.
                connection.execute(table.delete())
                if _copy_in(connection, table, file := _file(folder, table)) != manifest.rows.get(table.name):
                    raise _damaged(file)
            if "session_schema" in manifest.revisions:
                services.declare_restored(connection)

    database = Database(url)
    return await _run(database, work)


def _revisions(connection: sa.Connection) -> dict[str, str]:
    return {
        name: connection.exec_driver_sql(f"SELECT version_num FROM {name}").scalar_one()
        for name in _VERSION_TABLES
        if connection.scalar(sa.select(sa.func.to_regclass(name)))
    }


def _create_tables(connection: sa.Connection, revisions: Mapping[str, str]) -> None:
    for name, scripts in zip(_VERSION_TABLES, services.migrations(), strict=True):
        if name in revisions:
            migrate_to(connection, scripts, revisions[name])


def _tables(revisions: Mapping[str, str], source: str) -> list[sa.Table]:
    """Those that the migrations make up to these revisions, found by running them in memory."""
    tables = sa.MetaData()
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as scratch:
        try:
            _create_tables(scratch, revisions)
        except alembic.util.CommandError:
            raise StartupError(f"{source} was written by a later version; upgrade Pilothouse") from None
        tables.reflect(scratch, only=lambda name, _: not name.startswith(_FTS5_TABLES))
    return [table for table in tables.sorted_tables if table.name not in _VERSION_TABLES]


def _file(folder: Path, table: sa.Table) -> Path:
    return folder / f"{table.name}.copy.zst"


def _copy(connection: sa.Connection, table: sa.Table, direction: str, transfer: Callable[[Any], None]) -> int:
    """Returns the number of rows. SQLAlchemy has no COPY, so the driver's errors are wrapped here."""
    quote = connection.dialect.identifier_preparer.quote
    columns = ", ".join(quote(column.name) for column in table.columns)
    cursor: Any = connection.connection.cursor()
    try:
        with cursor.copy(f"COPY {quote(table.name)} ({columns}) {direction} (ENCODING 'UTF8')") as copy:
            transfer(copy)
    except connection.dialect.loaded_dbapi.Error as error:
        raise sa.exc.DBAPIError(None, None, error) from None
    return int(cursor.rowcount)


def _copy_out(connection: sa.Connection, table: sa.Table, file: Path) -> int:
    with zstd.open(file, "wb", options=_WITH_CHECKSUM) as opened:
        # Or an empty table would leave a file with no frame, which cannot be read.
        opened.write(b"")
        return _copy(connection, table, "TO STDOUT", opened.writelines)


def _copy_in(connection: sa.Connection, table: sa.Table, file: Path) -> int:
    def send(copy: Any) -> None:
        while data := opened.read(MIB):
            copy.write(data)

    try:
        with zstd.open(file) as opened:
            return _copy(connection, table, "FROM STDIN", send)
    except (FileNotFoundError, EOFError, zstd.ZstdError):
        raise _damaged(file) from None


def _damaged(file: Path) -> StartupError:
    return StartupError(f"{file} is missing or damaged, so nothing was restored; use another backup")
