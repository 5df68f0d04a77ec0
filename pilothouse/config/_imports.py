"""Imports the user's code that a config names."""

import contextvars
import importlib
import inspect
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from pilothouse.config._actions import ActionSpace
from pilothouse.config._hosted import extra_with
from pilothouse.config._sources import noting_import
from pilothouse.errors import ConfigError, one_line

T = TypeVar("T")

# In a ConfigMap or a Secret, each file is a link through this one. An update points it at a new folder, and
# deletes the old.
_KUBELET_LINK = "..data"
_MOST_LINKS = 40


def lasting_path(path: Path) -> Path:
    """Absolute. Unlike `resolve`, it follows only a link that is the path's last part, and no folder's."""
    path = path.absolute()
    for _ in range(_MOST_LINKS):
        if ".." in path.parts:
            after = len(path.parts) - path.parts[::-1].index("..")
            path = Path(*path.parts[:after]).resolve().joinpath(*path.parts[after:])
        if not path.is_symlink() or path.readlink().parts[:1] == (_KUBELET_LINK,):
            break
        path = path.parent / path.readlink()
    return path


def is_from_kubelet(path: Path) -> bool:
    return any((folder / _KUBELET_LINK).is_symlink() for folder in path.parents)


def module_file(name: str, folder: Path) -> Path:
    return lasting_path(folder / name.replace("\\", "/"))


def import_module(name: str, folder: Path, key: str) -> ModuleType:
    """Imports a module by name or by the path of its file, looking in the config's folder too."""
    file = module_file(name, folder) if name.endswith(".py") else None
    if file and not file.is_file():
        raise ConfigError(f"{key}: there is no file {file}; give its path from the config's folder")
    search = str(file.parent if file else folder)
    if search not in sys.path:
        sys.path.append(search)
    importlib.invalidate_caches()
    try:
        with noting_import(module_name := file.stem if file else name, folder):
            module = _import(module_name)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise ConfigError(f"{key}: cannot import {name}: {cause}; {_way_out(error)}") from error
    if file and Path(module.__file__ or "").resolve() != file.resolve():
        raise ConfigError(f"{key}: another module is already called {file.stem}; rename {name}")
    return module


def _way_out(error: BaseException) -> str:
    """A framework's package is not named as its module is: `agents` on PyPI is another project."""
    if isinstance(error, ModuleNotFoundError) and (extra := extra_with(error.name or "")):
        return f"install Pilothouse with the extra {extra}"
    return "fix the module, install it, or put it beside the config"


def _import(name: str) -> ModuleType:
    """A module may call `asyncio.run`, as to list an MCP server's tools, and our own loop forbids that."""
    try:
        return importlib.import_module(name)
    except RuntimeError as error:
        if "cannot be called from a running event loop" not in str(error):
            raise
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        # Or else Python warns that it was never awaited.
        for coroutine in filter(inspect.iscoroutine, frame.f_locals.values()):
            coroutine.close()
    # Only now, since another module may need the main thread, or make objects that belong to theirs.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, importlib.import_module, name).result()


def import_class(target: str, base: type[T], folder: Path, key: str) -> type[T]:
    """Imports `module:Class`, which must extend `base`."""
    module_name, _, class_name = target.rpartition(":")
    if not module_name:
        raise ConfigError(f'{key}: {target!r} does not name a class; write "module:Class"')
    found = getattr(import_module(module_name, folder, key), class_name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(
            f"{key}: {module_name} has no {class_name} that extends pilothouse.{base.__name__}; "
            "check the name and its base class"
        )
    return found


def import_object(target: str, folder: Path, key: str) -> object:
    """Imports `module:name`. Raises ValueError, since it is part of a config's validation."""
    module_name, _, name = target.rpartition(":")
    if not (module_name and name):
        raise ValueError(f'{key} is {target!r}; name a module and a variable in it, as in "app.py:agent"')
    try:
        module = _running(module_name, folder) or import_module(module_name, folder, key)
    except ConfigError as error:
        raise ValueError(str(error)) from error
    if not hasattr(module, name):
        raise ValueError(f"{key}: {module_name} has no {name}; define it at the module's top level")
    return getattr(module, name)


def _running(name: str, folder: Path) -> ModuleType | None:
    """The program itself may be the module. Importing it would run it twice, or wait for its own import."""
    file = module_file(name if name.endswith(".py") else f"{name.replace('.', '/')}.py", folder).resolve()
    for module in map(sys.modules.get, (file.stem if name.endswith(".py") else name, "__main__")):
        if Path(getattr(module, "__file__", None) or "").resolve() == file:
            return module
    return None


def import_space(target: str, folder: Path) -> ActionSpace:
    """Imports `module:name`. Raises ValueError, since it is part of a config's validation."""
    module_name, _, name = target.rpartition(":")
    if not module_name:
        raise ValueError('write a table, or name an ActionSpace as "desk.py:space"')
    try:
        found = getattr(import_module(module_name, folder, target), name, None)
    except ConfigError as error:
        raise ValueError(str(error).removeprefix(f"{target}: ")) from error
    if not isinstance(found, ActionSpace):
        raise ValueError(f"{module_name} has no pilothouse.ActionSpace called {name}; check the name")
    return found
