"""Keeps the file tools inside the workspace and away from Pilothouse's own files."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from pilothouse.tools import ToolError
from pilothouse_tools.builtins.beneath import open_file, open_folder

FilePath = Annotated[str, Field(description="Relative to the workspace")]

# They would crowd out everything else. Naming one as the path still enters it.
_UNWALKED = frozenset({".git", ".hg", ".svn", ".venv", "node_modules", "__pycache__"})


@contextlib.contextmanager
def os_errors_as_results(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"Cannot {action} {path}: {error.strerror}.") from None


class Entry(NamedTuple):
    path: Path
    # Where it leads, and what is there.
    real: Path
    mode: int


class Workspace:
    """The workspace as one call finds it.

    A command may change it at any moment. So a resolved path is used only through `open`, `folder` and
    `mode`, which follow no link.
    """

    called = "the workspace"

    def __init__(self, root: Path, protected: Sequence[Path]) -> None:
        self.root = root.resolve()
        # A workspace that was placed within the data folder is still meant to be used.
        self._protected = [path for path in protected if path not in self.root.parents]
        self._protected_ids = {identity(path) for path in self._protected} - {None}

    def resolve(self, path: str) -> Path:
        """Where `path` really leads, whether or not anything is there."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        real = Path(os.path.realpath(self.root / os.path.expanduser(path)))  # noqa: PTH111
        if not real.is_relative_to(self.root):
            raise ToolError(f"{path} is outside {self.called}. Use a relative path.")
        # realpath gives up at a loop, and leaves the links after it unresolved.
        if os.path.realpath(real) != str(real) or real.is_symlink():
            raise ToolError(f"{path} goes through a loop of symbolic links.")
        if any(self._is_protected(part) for part in (real, *real.parents) if part.is_relative_to(self.root)):
            raise ToolError(f"{path} is part of Pilothouse's own config or data, which tools may not use.")
        return real

    def resolve_file(self, path: str) -> Path:
        """Like `resolve`, but refuses a folder, and a FIFO or device, where opening could hang."""
        real = self.resolve(path)
        with contextlib.suppress(FileNotFoundError):
            mode = self.mode(real)
            if stat.S_ISDIR(mode):
                raise ToolError(f"{path or '.'} is a folder. Name a file.")
            if not stat.S_ISREG(mode):
                raise ToolError(f"{path} is not a regular file.")
        return real

    def shown(self, path: Path) -> str:
        return os.fsencode(path.relative_to(self.root)).decode(errors="replace")

    def parts(self, real: Path) -> tuple[str, ...]:
        return real.relative_to(self.root).parts

    def open(self, real: Path) -> int:
        return open_file(self.root, self.parts(real))

    def folder(self, real: Path, *, create: bool = False) -> contextlib.AbstractContextManager[int]:
        return open_folder(self.root, self.parts(real), create=create)

    def mode(self, real: Path) -> int:
        with self.folder(real if real == self.root else real.parent) as folder:
            name = "." if real == self.root else real.name
            return os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode

    def children(self, folder: Path) -> list[Entry]:
        """What a resolved folder holds, by name, without what `resolve` would refuse."""
        entries = []
        with self.folder(folder) as descriptor:
            for name in sorted(os.listdir(descriptor)):  # noqa: PTH208
                path = real = folder / name
                with contextlib.suppress(ToolError, OSError):
                    mode = os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_mode
                    if stat.S_ISLNK(mode):
                        real = self.resolve(str(path))
                        with contextlib.suppress(OSError):  # It dangles.
                            mode = self.mode(real)
                    if not self._is_protected(path):
                        entries.append(Entry(path, real, mode))
        return entries

    def files_under(self, folder: Path, glob: str) -> Iterator[Entry]:
        """The regular files whose name, or path from `folder`, matches. Enters no linked folder."""
        # In fnmatch `*` already crosses folders, but `**/` must also match none.
        globs = {glob, glob.replace("**/", "")}
        waiting = self.children(folder)[::-1]
        while waiting:
            path, real, mode = entry = waiting.pop()
            if stat.S_ISREG(mode):
                names = (path.name, str(path.relative_to(folder)))
                if any(fnmatchcase(name, each) for name in names for each in globs):
                    yield entry
            elif stat.S_ISDIR(mode) and path == real and path.name not in _UNWALKED:
                with contextlib.suppress(OSError):  # One unreadable folder does not spoil the rest.
                    waiting += self.children(path)[::-1]

    def _is_protected(self, path: Path) -> bool:
        # Identity catches a hard link, and another spelling where the disk ignores case.
        return path in self._protected or identity(path) in self._protected_ids


def identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
