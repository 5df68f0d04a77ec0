"""Makes a hosted agent's dependencies for each step and call, and carries over what was changed in them.

A framework passes one object through a whole run, and tools keep notes in its fields. Here the next call may
be in another process, so such a change is logged, and made again on the new object.
"""

import dataclasses
import functools
import hashlib
import inspect
import typing
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel, JsonValue, TypeAdapter
from pydantic_core import from_json, to_json

from pilothouse._common.tasks import on_daemon_thread
from pilothouse.config import SessionContext
from pilothouse.config._code import Callback
from pilothouse.config._hosted import as_context_manager

# Before a field's name, in the session's state.
PREFIX = "deps."
_SCALARS = (str, int, float, bool, type(None), Enum, date, time, timedelta, Decimal, UUID)
_MAX_DEPTH = 20
_SHARED = "pilothouse.shared"


@dataclasses.dataclass
class Made:
    deps: Any
    context: SessionContext
    # The fields that hold something which outlives a call, such as a cache. It needs no help to last,
    # and a logged copy must never take its place. They may differ from one user to the next.
    shared: set[str] = dataclasses.field(default_factory=set)
    # By field, as JSON: what the function gave, and what the step or call began with.
    given: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    restored: Mapping[str, bytes] = dataclasses.field(default_factory=dict)


class Dependencies:
    def __init__(self, callback: Callback | None, *, on_the_loop: bool = False) -> None:
        """With `on_the_loop`, a sync function runs in the thread of async tools, as `sqlite3` demands."""
        self._callback, self._on_the_loop = callback, on_the_loop
        self._yields = callback is not None and as_context_manager(callback.function)[1]

    @asynccontextmanager
    async def made(
        self, context: SessionContext, state: Mapping[str, JsonValue], cache: dict[str, Any]
    ) -> AsyncIterator[Made]:
        """`state` and `cache` are the session's."""
        if self._callback is None:
            yield Made(None, context)
            return
        async with self._call(context) as deps:
            if _SHARED not in cache:
                cache[_SHARED] = await self._find_shared(deps, context)
            shared = cache[_SHARED]
            given = _as_json(deps, shared)
            is_restored = [
                _restore(deps, name, data, state.get(PREFIX + name)) for name, data in given.items()
            ]
            for key, logged in state.items():
                if key.startswith(PREFIX) and (name := key.removeprefix(PREFIX)) not in _fields(deps):
                    is_restored.append(_restore(deps, name, b"", logged))
            yield Made(deps, context, shared, given, _as_json(deps, shared) if any(is_restored) else given)

    async def changes(self, made: Made) -> dict[str, JsonValue]:
        """For the session's state: each changed field's new value, and a hash of the one it replaces."""
        now = _as_json(made.deps, made.shared)
        if now == made.restored:
            return {}
        made.shared |= await self._find_shared(made.deps, made.context)
        present = _fields(made.deps)
        changed: dict[str, JsonValue] = {
            name: {"value": from_json(data)} for name, data in now.items() if data != made.restored.get(name)
        }
        changed |= {name: {} for name in made.restored if name not in present}
        return {
            PREFIX + name: {"replaces": _hash(made.given.get(name, b"")), **change}
            for name, change in changed.items()
            if name not in made.shared and isinstance(change, dict)
        }

    async def _find_shared(self, deps: object, context: SessionContext) -> set[str]:
        """What two calls of the function have in common is shared."""
        async with self._call(context) as other:
            theirs = {id(part) for value in _fields(other).values() for part in _containers(value)}
            return {
                name
                for name, value in _fields(deps).items()
                if other is deps or any(id(part) in theirs for part in _containers(value))
            }

    @asynccontextmanager
    async def _call(self, context: SessionContext) -> AsyncIterator[Any]:
        assert self._callback is not None
        arguments, keywords = self._callback.arguments(context, ())
        call = functools.partial(self._callback.function, *arguments, **keywords)
        if not self._yields:
            is_async = inspect.iscoroutinefunction(self._callback.function)
            made = call() if is_async else await self._call_sync(call)
            yield await made if inspect.isawaitable(made) else made
        elif isinstance(manager := call(), AbstractAsyncContextManager):
            async with manager as made:
                yield made
        else:
            made = await self._call_sync(manager.__enter__)
            try:
                yield made
            except BaseException as error:
                await self._call_sync(
                    functools.partial(manager.__exit__, type(error), error, error.__traceback__)
                )
                raise
            await self._call_sync(functools.partial(manager.__exit__, None, None, None))

    async def _call_sync(self, call: Callable[[], Any]) -> Any:
        return call() if self._on_the_loop else await on_daemon_thread(call, "deps")


def _fields(deps: object) -> Mapping[str, Any]:
    if isinstance(deps, dict):
        return {name: value for name, value in deps.items() if isinstance(name, str)}
    if isinstance(deps, BaseModel):
        return dict(deps)
    if dataclasses.is_dataclass(deps):
        return {each.name: getattr(deps, each.name, None) for each in dataclasses.fields(deps)}
    # A library's object, such as a client, keeps its own affairs in private attributes.
    return {name: value for name, value in getattr(deps, "__dict__", {}).items() if name[0] != "_"}


def _as_json(deps: object, shared: set[str]) -> dict[str, bytes]:
    fields = _fields(deps).items()
    return {name: to_json(value) for name, value in fields if name not in shared and _is_data(value)}


def _parts(value: object) -> typing.Iterable[object] | None:
    """None for what is not a container of data."""
    if isinstance(value, dict):
        return (*value, *value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return _fields(value).values()
    return None


def _is_data(value: object, depth: int = 0) -> bool:
    """Pydantic would also take a cursor or a file, by reading it to its end."""
    if isinstance(value, _SCALARS):
        return True
    parts = _parts(value)
    return parts is not None and depth < _MAX_DEPTH and all(_is_data(part, depth + 1) for part in parts)


def _containers(value: object) -> Iterator[object]:
    """Those within it that can be changed in place."""
    waiting, seen = [value], set()
    for each in waiting:
        if id(each) not in seen and (parts := _parts(each)) is not None:
            seen.add(id(each))
            waiting += parts
            if not isinstance(each, tuple | frozenset):
                yield each


def _restore(deps: Any, name: str, given: bytes, logged: JsonValue) -> bool:
    """Unless the function now gives another value, as when it reads the field from a database."""
    if not isinstance(logged, dict) or logged.get("replaces") != _hash(given):
        return False
    fields = deps if isinstance(deps, dict) else None
    if "value" not in logged:
        if name in _fields(deps):
            delattr(deps, name) if fields is None else fields.pop(name)
        return True
    current = _fields(deps).get(name)
    types: tuple[Any, Any] = (type(deps), type(current))
    value = _adapter(name, *types).validate_json(to_json(logged["value"]))
    if fields is not None:
        fields[name] = value
    else:
        # A frozen class's list may still have been appended to.
        object.__setattr__(deps, name, value)
    return True


@functools.lru_cache(1024)
def _adapter(name: str, owner: type, current: type) -> TypeAdapter[Any]:
    """By the field's annotation, or else by the class of its first value."""
    if issubclass(owner, BaseModel) and name in owner.model_fields:
        return TypeAdapter(owner.model_fields[name].annotation or Any)
    for each in owner.__mro__:
        if name in (annotations := inspect.get_annotations(each)):
            with suppress(Exception):
                # This one alone, since another may name a type that only type checkers import.
                holder = SimpleNamespace(__annotations__={name: annotations[name]})
                return TypeAdapter(typing.get_type_hints(holder, vars(inspect.getmodule(each)))[name])
    return TypeAdapter(Any if issubclass(current, str | int | float | type(None)) else current)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
