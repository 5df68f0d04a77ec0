"""What the file tools may touch.

They stay inside the workspace, and away from Pilothouse's own files, from credentials, and from code that
Pilothouse would import.
"""

import contextlib
import importlib.util
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from pilothouse._common.decoding import GIVE_ENCODING, NotText, UnknownEncoding, decode, plain_line_ends
from pilothouse._common.limits import KIB
from pilothouse._gates.credential_files import UNWALKED, CredentialFiles
from pilothouse.config import Config
from pilothouse.config._imports import module_file
from pilothouse.tools import ToolError
from pilothouse_tools.backends.builtin.nofollow import open_file, open_folder

FilePath = Annotated[str, Field(description="Relative to the workspace")]
Encoding = Annotated[str, Field(description="If not UTF-8, such as cp1252")]

_CODE_SUFFIXES = tuple(all_suffixes())

_SAVE_AS_UTF8 = "Save it as UTF-8, or set `encoding` in the agent's context."


class NeedsApproval(ToolError):
    def __init__(self, path: str) -> None:
        self.reason = f"{path} is a file that usually holds credentials"
        super().__init__(f"{self.reason}, which is used only with an approval.")


@contextlib.contextmanager
def errors_as_results(action: str, path: str, if_not_text: str = GIVE_ENCODING) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"Cannot {action} {path}: {error.strerror}.") from None
    except NotText as error:
        raise ToolError(f"{path} {error}. {if_not_text}") from None
    except UnknownEncoding as error:
        raise ToolError(f"{error}. Give one such as cp1252 or utf-16.") from None
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise ToolError(f"Cannot {action} {path}: its encoding has no {character!r}.") from None


def approval_reason(use_file: Callable[[], object]) -> str:
    """Why using the file needs an approval, if it does. Any other failure is left for the call to report."""
    try:
        use_file()
    except NeedsApproval as error:
        return error.reason
    except (ToolError, OSError):
        pass
    return ""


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

    label = "the workspace"

    def __init__(self, root: Path, protected: Sequence[Path], not_credentials: Sequence[str] = ()) -> None:
        self.root = root.resolve()
        self.credentials = CredentialFiles(self.root, not_credentials)
        # A workspace that was placed within the data folder is still meant to be used.
        self._protected = [path for path in protected if path not in self.root.parents]
        self._protected_ids = {_file_id(path) for path in self._protected} - {None}

    def resolve(self, path: str) -> Path:
        """Where `path` really leads, whether or not anything is there."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        real = Path(os.path.realpath(self.root / os.path.expanduser(path)))  # noqa: PTH111
        if not real.is_relative_to(self.root):
            raise ToolError(f"{path} is outside {self.label}. Use a relative path.")
        # realpath gives up at a loop, and leaves the links after it unresolved.
        if os.path.realpath(real) != str(real) or real.is_symlink():
            raise ToolError(f"{path} goes through a loop of symbolic links.")
        if any(self._is_protected(part) for part in (real, *real.parents) if part.is_relative_to(self.root)):
            raise ToolError(f"{path} is part of Pilothouse's own config or data, which tools may not use.")
        return real

    def resolve_file(self, path: str, *, approved: bool = False) -> Path:
        """Like `resolve`, but refuses a folder, and a FIFO or device, where opening could hang.

        Unless the call is `approved`, it refuses a credential file too.
        """
        real = self.resolve(path)
        with contextlib.suppress(FileNotFoundError):
            mode = self.mode(real)
            if stat.S_ISDIR(mode):
                raise ToolError(f"{path or '.'} is a folder. Name a file.")
            if not stat.S_ISREG(mode):
                raise ToolError(f"{path} is not a regular file.")
            if not approved and self.credentials.includes(self.root / os.path.expanduser(path), real):  # noqa: PTH111
                raise NeedsApproval(path)
        return real

    def read_text(
        self,
        path: str,
        limit: int,
        encoding: str,
        *,
        approved: bool = False,
        if_not_text: str = _SAVE_AS_UTF8,
    ) -> str:
        """A whole file, with plain line ends. Raises ToolError, which names the file and the cause."""
        with errors_as_results("read", path, if_not_text):
            with os.fdopen(self.open(self.resolve_file(path, approved=approved)), "rb") as file:
                data = file.read(limit + 1)
            if len(data) > limit:
                raise ToolError(f"{path} is over the limit of {limit // KIB} KiB. Shorten it.")
            return plain_line_ends(decode(data, encoding))

    def has(self, path: str) -> bool:
        """A link counts wherever it leads, so that its refusal is reported."""
        return os.path.lexists(self.root / path)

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
            elif stat.S_ISDIR(mode) and path == real and path.name not in UNWALKED:
                with contextlib.suppress(OSError):  # One unreadable folder does not spoil the rest.
                    waiting += self.children(path)[::-1]

    def _is_protected(self, path: Path) -> bool:
        # Identity catches a hard link, and another spelling where the disk ignores case.
        return path in self._protected or _file_id(path) in self._protected_ids


def _file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class ImportedCode:
    """The code that Pilothouse imports, now or at its next start. It is found without importing any.

    Guarding the files of the config's modules is not enough. Their folder is on the import path, where a
    new file can shadow them, or stand in for a module that they or any library try to import.
    """

    def __init__(self, config: Config) -> None:
        named = [_locate(name, config.folder) for name in _named_modules(config)]
        self._folders = {folder for folder, _ in named}
        self._folders.update(folder for _, top in named for folder in _installed_in(top))
        search_path = {*self._folders, *(Path(entry).resolve() for entry in sys.path)}
        # Without a suffix, so that each stands for a package and for a file.
        self._modules = {folder / top for folder in search_path for _, top in named}
        self._link_targets = {
            Path(os.path.realpath(link)) for folder in self._folders for link in _links_in(folder)
        }
        self._environment = Path(sys.prefix).resolve()

    @property
    def places(self) -> list[Path]:
        """The folders and files that hold it."""
        return list({*self._folders, *self._modules, *self._link_targets, self._environment})

    def refuse_change(self, real: Path, workspace: Workspace) -> None:
        """`real` is a resolved path in the workspace."""
        shown = workspace.shown(real)
        # A workspace that was placed below one of these folders is still meant to be used.
        within = {_file_id(part) for part in (real, *real.parents) if part.is_relative_to(workspace.root)}
        within.discard(None)
        if _file_id(self._environment) in within:
            raise ToolError(
                f"{shown} is part of the Python that runs Pilothouse, which tools may not change."
            )
        if real.name.lower().endswith(_CODE_SUFFIXES) and (
            any(_file_id(place) in within for place in (*self._folders, *self._link_targets))
            or any(
                part.parent / part.name.partition(".")[0] in self._modules for part in (real, *real.parents)
            )
        ):
            raise ToolError(
                f"{shown} is where Pilothouse imports its own tools, plugins or providers from, so tools may "
                "not write Python there. The user can move those modules to a folder of their own."
            )


def _named_modules(config: Config) -> Iterator[str]:
    yield from config.tools.python
    classes = [plugin.target for agent in config.agents.values() for plugin in agent.plugins]
    agents = [target for agent in config.agents.values() for target in agent.imports]
    for target in (*classes, *agents, *(model.protocol for model in config.models.values())):
        if module := target.rpartition(":")[0]:
            yield module


def _locate(name: str, config_folder: Path) -> tuple[Path, str]:
    """The folder that importing `name` adds to the import path, and the top-level name imported."""
    if name.endswith(".py"):
        file = module_file(name, config_folder)
        return file.parent.resolve(), file.stem.partition(".")[0]
    return config_folder.resolve(), name.partition(".")[0]


def _installed_in(top: str) -> list[Path]:
    """Finding a top-level name runs none of its code, unlike finding a dotted one."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
            return [Path(place).parent.resolve() for place in places]
    return []


def _links_in(folder: Path) -> list[Path]:
    return [child for child in folder.glob("*") if child.is_symlink()]
