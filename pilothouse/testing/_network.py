"""Keeps the code under test from opening connections, such as a guardrail's to its own real model.

It acts only in the context of a runtime under test, so the test itself and other threads are left alone.
"""

import asyncio
import functools
import socket
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from pilothouse.testing._failures import HarnessError

# Gets the failure of each attempt. None where connections are allowed.
on_connection = ContextVar[Callable[[BaseException], None] | None]("connections", default=None)

_Target = Callable[..., object]


def guard_connections(loop: asyncio.AbstractEventLoop) -> None:
    for name in ("connect", "connect_ex"):
        _guard(socket.socket, name, lambda _, address: address)
    _guard(socket, "getaddrinfo", lambda host, port, *_, **__: (host, port))
    # uvloop connects without the `socket` module, and asyncio resolves names outside the caller's context.
    _guard(loop, "getaddrinfo", lambda host, port, **_: (host, port))
    _guard(loop, "create_connection", lambda _, host=None, port=None, **__: (host, port))
    _guard(loop, "create_unix_connection", lambda _, path=None, **__: path)
    _guard(loop, "sock_connect", lambda _, address: address)


def _guard(owner: object, name: str, target_of: _Target) -> None:
    original = getattr(owner, name)
    if getattr(original, "is_guarded", False):
        return

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if (fail := on_connection.get()) is None:
            return original(*args, **kwargs)
        target = target_of(*args, **kwargs)
        if isinstance(target, tuple):
            target = ":".join(part.decode() if isinstance(part, bytes) else str(part) for part in target[:2])
        fail(
            HarnessError(
                f"The code under test tried to connect to {target}. Stand in for the tool that does so with "
                "replace={...} or tools=[...], or allow connections with network=True."
            )
        )
        raise PermissionError(f"the test allows no connection, such as this one to {target}")

    guarded.is_guarded = True  # type: ignore[attr-defined]
    setattr(owner, name, guarded)
