"""The folder that holds the embedded database and the generated keys."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from pilothouse._common.decoding import NotText, decode
from pilothouse._common.identity import is_personal
from pilothouse._common.ids import new_runtime_key
from pilothouse.errors import ConfigError, StartupError

DEFAULT_DATA_DIR = Path(".pilothouse")
API_KEY_VARIABLE = "PILOTHOUSE_API_KEY"
SERVICE_KEY_VARIABLE = "PILOTHOUSE_SERVICE_KEY"
_KEY_FILES = {API_KEY_VARIABLE: "api-key", SERVICE_KEY_VARIABLE: "service-key"}


class FolderInUse(StartupError):
    """Another process has its lock."""


class DataFolder:
    def __init__(self, path: Path | str | None = None) -> None:
        self.path = Path(path or DEFAULT_DATA_DIR).expanduser().resolve()
        self.database = self.path / "pilothouse.db"
        # A file of its own, which any process may open, so that teaching works beside a server.
        self.judge_database = self.path / "judge.db"
        self.key_database = self.path / "keys.db"
        self.shop_database = self.path / "shop.db"
        # Which database it was last served with, and the processes that are serving one on PostgreSQL.
        self.store_record = self.path / "store.json"
        self.processes = self.path / "processes"
        self._address = self.path / "address"

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """The lock goes with the process, so a crash leaves nothing to clean up."""
        lock = filelock.FileLock(self.path / "lock", blocking=False, thread_local=False)
        with self._writing():
            try:
                lock.acquire()
            except filelock.Timeout:
                address = (self._address.exists() and self._address.read_text().strip()) or "ADDRESS"
                raise FolderInUse(
                    f"the data folder {self.path} is in use by another Pilothouse; "
                    f"use that one with --server {address}, stop it, or pass another --data-dir. "
                    "SQLite serves one process: to run several, as with uvicorn --workers, give each a "
                    "PostgreSQL URL as database_url= or --database-url"
                ) from None
        try:
            yield
        finally:
            self._address.unlink(missing_ok=True)
            lock.release()

    def create(self) -> None:
        with self._writing():
            pass

    @property
    def is_left_open(self) -> bool:
        """A runtime is using it, or was killed."""
        return self._address.exists()

    def announce(self, address: str) -> None:
        """Lets whoever finds the folder in use be told where its server listens."""
        # On a full disk it must still start, to delete.
        with suppress(OSError):
            self._address.write_text(address + "\n")

    def find_key(self, variable: str) -> str | None:
        """From the environment, or else the one that a server made here."""
        return self._given_or_saved(os.environ.get(variable, "").strip(), variable)

    def _given_or_saved(self, given: str, variable: str) -> str | None:
        file = self.path / _KEY_FILES[variable]
        try:
            key = given or decode(file.read_bytes()).strip()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StartupError(f"cannot read {file}: {error.strerror}; set {variable} instead") from None
        except NotText as error:
            raise ConfigError(f"the key file {file} {error}; save it as printable ASCII") from None
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"the key in {variable} or {file} is not plain text; use printable ASCII")
        return key or None

    def key_source(self, variable: str) -> str:
        """Where a server's key comes from, for telling a person without showing it."""
        return variable if _given_to_a_server(variable) else str(self.path / _KEY_FILES[variable])

    def key(self, variable: str) -> str:
        """A server's own. It makes one if there is none."""
        given = _given_to_a_server(variable)
        if key := self._given_or_saved(given, variable):
            return key
        # Services that start together must agree on it.
        with self._writing(), filelock.FileLock(self.path / "keys.lock"):
            if key := self._given_or_saved(given, variable):
                return key
            key = new_runtime_key()
            draft = self.path / "new-key"
            draft.touch(mode=0o600)
            draft.write_text(key + "\n")
            draft.replace(self.path / _KEY_FILES[variable])
            return key

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            if not self.path.is_dir():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                (self.path / ".gitignore").write_text("*\n")
            yield
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise StartupError(
                f"cannot use {self.path} as the data folder: {cause}; pass another --data-dir"
            ) from None


def _given_to_a_server(variable: str) -> str:
    """Clients read PILOTHOUSE_API_KEY too. A person's credential left there must not become the owner's."""
    given = os.environ.get(variable, "").strip()
    if not is_personal(given):
        return given
    if variable == SERVICE_KEY_VARIABLE:
        raise ConfigError(f"{variable} holds a user's key or token; set it to a random text of its own")
    return ""
