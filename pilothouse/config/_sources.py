"""The files that a config came from, and whether they still hold what was loaded.

Files are compared by content, through any links. A rename or a swapped link is a change, and a touch is not.
"""

import contextlib
import functools
import hashlib
import site
import sys
import sysconfig
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pilothouse.config import Config

# Each file's digest, which is empty if it cannot be read.
Sources = dict[Path, str]

_OWN_PACKAGES = {"pilothouse", *(f"pilothouse_{name}" for name in ("session", "runner", "judge", "tools"))}
_CLOCK_RESOLUTION_SECONDS = 2
# By config folder. Like `sys.modules`, it lasts as long as the process.
_imported: dict[Path, Sources] = {}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_of_file(file: Path) -> str:
    try:
        stat = file.stat()
        # A second write within the clock's resolution would leave the same times.
        is_settled = time.time() - stat.st_ctime > _CLOCK_RESOLUTION_SECONDS
        read = _read_once if is_settled else _read_once.__wrapped__
        return read(file, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    except OSError:
        return ""


@functools.lru_cache(maxsize=4096)
def _read_once(file: Path, *_version: int) -> str:
    return digest(file.read_bytes())


@contextlib.contextmanager
def noting_import(module: str, folder: Path) -> Iterator[None]:
    """Records the module's file, and those of the user's own modules that it brings in, or fails in."""
    before = set(sys.modules)
    files: list[str | None] = []
    try:
        yield
    except BaseException as error:
        files += [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        files += [error.filename] if isinstance(error, SyntaxError) else []
        raise
    finally:
        files += [_file_of(name) for name in sys.modules.keys() - before]
        libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<")
        own = [file for file in files if file and not file.startswith(libraries)]
        noted = _imported.setdefault(folder, {})
        for file in map(Path, filter(None, (_file_of(module), *own))):
            if file not in noted:
                noted[file] = digest_of_file(file)


def _file_of(module: str) -> str | None:
    if module.partition(".")[0] in _OWN_PACKAGES:
        return None
    # Not `getattr`, which would make a lazy module load.
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def sources_of(config: "Config") -> Sources:
    """Its file, and the modules that this process has imported for it."""
    return config._sources | _imported.get(config.folder, {})


def all_imported() -> Sources:
    return {file: found for of_folder in _imported.values() for file, found in of_folder.items()}


def changed(sources: Mapping[Path, str]) -> list[Path]:
    return [file for file, loaded in sources.items() if digest_of_file(file) != loaded]


def changed_names(config: "Config") -> list[str]:
    """For callers, who need not learn the server's folders."""
    return [file.name for file in changed(sources_of(config))]
