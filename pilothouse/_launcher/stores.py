"""Decides whether a deployment's store is PostgreSQL or the data folder's SQLite files.

A program may pass its database in code, where no command can see it. So the data folder remembers the store
that it was last served with, though never a password, and lists the processes that are serving it.
"""

import fcntl
import json
import os
import secrets
import socket
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pilothouse._common.data_folder import DataFolder
from pilothouse.errors import ConfigError

if TYPE_CHECKING:
    from sqlalchemy import URL

    from pilothouse.config import Config

# Who opens a store: a short-lived command, `up`, or `Client.embedded`.
Role = Literal["command", "server", "program"]

DATABASE_VARIABLE = "PILOTHOUSE_DATABASE_URL"
_FOR_SQLITE = "give sqlite:// as the database URL"


@dataclass(frozen=True, repr=False)
class Store:
    folder: DataFolder
    # None for the data folder's files.
    url: str | None = None
    # What a person must be told, since they may expect their sessions to be elsewhere.
    notice: str = ""
    # Whether the folder should remember it, once it is being served.
    is_settled: bool = True

    @property
    def sessions(self) -> str | Path:
        return self.url or self.folder.database

    @property
    def judge(self) -> str | Path:
        return self.url or self.folder.judge_database

    @property
    def keys(self) -> str | Path:
        return self.url or self.folder.key_database

    @property
    def name(self) -> str:
        """With no password."""
        return _describe(self.url)["name"] if self.url else str(self.folder.database)

    @property
    def id(self) -> str:
        """The same for two ways to write one store, as far as that shows."""
        return _describe(self.url)["id"] if self.url else self.name

    def remember(self) -> None:
        if self.is_settled:
            # A container's folder may be read-only, and a full disk must not stop a start.
            with suppress(OSError):
                draft = self.folder.path / f".store-{secrets.token_hex(4)}"
                draft.write_text(json.dumps(_describe(self.url) if self.url else {}) + "\n")
                draft.replace(self.folder.store_record)

    @contextmanager
    def served_at(self, address: str) -> Iterator[None]:
        """Lets commands find this process. Its file is locked for as long as it lives."""
        assert self.url
        record = {"host": socket.gethostname(), "address": address, "store": self.id}
        path = self.folder.processes / f"{os.getpid()}-{secrets.token_hex(4)}.json"
        with ExitStack() as stack:
            with suppress(OSError):
                path.parent.mkdir(exist_ok=True)
                _running(self.folder)
                draft = stack.enter_context(path.with_suffix(".new").open("wb", buffering=0))
                fcntl.flock(draft, fcntl.LOCK_EX)
                draft.write(json.dumps(record).encode())
                path.with_suffix(".new").replace(path)
                stack.callback(path.unlink, missing_ok=True)
            yield


def find_store(
    config: "Config",
    folder: DataFolder,
    given: "str | URL | None" = None,
    *,
    for_sessions: bool = False,
    for_program: bool = False,
) -> Store:
    """The given database, else the variable's, the config's, the one that the folder remembers, or SQLite.

    `for_sessions` is for whatever may have been using the folder's sessions while a URL was set for `serve`.
    A program gets no database that neither it nor its settings name.
    """
    url, remembered = _named_url(config, given), _read(folder.store_record)
    if url and url.startswith("sqlite"):
        ignored = f"Pilothouse keeps its SQLite files in {folder.path}, not in the file that the URL names."
        return Store(folder, notice=ignored if url.partition("://")[2] else "")
    if not url and remembered:
        if for_program:
            notice = (
                f"This program uses SQLite, but {folder.path} was last served with {remembered['name']}, "
                f"where commands will go on looking. Pass that as database_url, or {_FOR_SQLITE}."
            )
            return Store(folder, notice=notice, is_settled=False)
        if not (url := remembered.get("url")):
            raise ConfigError(
                f"the sessions of {folder.path} are in {remembered['name']}, whose password is not kept "
                f"there; set {DATABASE_VARIABLE} or pass --database-url. For SQLite, {_FOR_SQLITE}"
            )
    store = Store(folder, url)
    if not (url and _has_sessions(folder)):
        return store
    if for_sessions and not given and remembered is None:
        notice = (
            f"Using SQLite, since {folder.path} holds sessions, although the settings name {store.name}. "
            "To move to that database, which those sessions are not copied to, start once with "
            "--database-url or database_url=. To stay, remove that setting."
        )
        return Store(folder, notice=notice, is_settled=False)
    notice = (
        f"Using {store.name}. The sessions in {folder.database} are not in it, and their turns do not run. "
        f"To reach or export them, {_FOR_SQLITE}."
    )
    return replace(store, notice=notice)


def find_process(config: Callable[[], "Config"], folder: DataFolder, given: str | None = None) -> str | None:
    """The address of a process on this machine that serves the folder's PostgreSQL store."""
    if not (running := _running(folder)):
        return None
    try:
        settings: Config | None = config()
    except ConfigError:
        # A mistake in the file must not keep anyone from the process that runs an earlier version of it.
        settings = None
    if (url := _named_url(settings, given)) and url.startswith("sqlite"):
        return None
    wanted = (_describe(url) if url else _read(folder.store_record) or {}).get("id")
    return next((each["address"] for each in running if each["store"] == wanted), None)


def _named_url(config: "Config | None", given: "str | URL | None") -> str | None:
    if render := getattr(given, "render_as_string", None):
        # As text, SQLAlchemy's URL would have stars for its password.
        given = render(hide_password=False)
    named = (given, os.environ.get(DATABASE_VARIABLE), config and config.cluster.database_url)
    return next((text for each in named if (text := str(each or "").strip())), None)


def _describe(url: str) -> dict[str, str]:
    # Imported late, since SQLite does without psycopg.
    from pilothouse._server.database.postgres_url import PostgresUrl

    parsed = PostgresUrl.parse(url)
    described = {"name": str(parsed), "id": " ".join([str(parsed), *parsed.schemas])}
    return described if parsed.has_password else described | {"url": url}


def _read(file: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(file.read_bytes()), dict):
            return found
    return None


def _running(folder: DataFolder) -> list[dict[str, Any]]:
    """It removes the files of processes that were killed."""
    found = []
    for path in sorted(folder.processes.glob("*.json")):
        if (record := _read(path)) and record["host"] == socket.gethostname():
            with suppress(OSError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    found.append(record)
                else:
                    path.unlink()
    return found


def _has_sessions(folder: DataFolder) -> bool:
    if not folder.database.exists():
        return False
    try:
        with closing(sqlite3.connect(f"{folder.database.as_uri()}?mode=ro", uri=True)) as connection:
            return connection.execute("SELECT 1 FROM sessions LIMIT 1").fetchone() is not None
    except sqlite3.Error as error:
        return "no such table" not in str(error)
