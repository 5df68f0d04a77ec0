"""The HTTP API for users' browsers, and the console, as an ASGI app to mount in your own web application."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

from pilothouse._common.tasks import Tasks
from pilothouse._http.app import make_app, make_end_user_app
from pilothouse._http.grpc_client import GrpcClient
from pilothouse.client import AsyncClient, Client
from pilothouse.client._sync import _loop_of
from pilothouse.config import Config

__all__ = ["http_app"]

P = ParamSpec("P")
T = TypeVar("T")

_SHUTDOWN_POLL_SECONDS = 0.25


def http_app(
    client: Client | AsyncClient | Callable[[], Client | AsyncClient], *, console: bool = False
) -> ASGIApp:
    """Serves AG-UI and the routes that a user token may call, under `/api/v1`.

    It uses the client's connection and never its key: each request brings its own. For a client that is made
    in your application's lifespan, pass a function that returns it. With `console`, it also serves the web
    console and all other routes, for staff who have a key.
    """
    gateway: _Gateway | None = None

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal gateway
        if scope["type"] != "http":
            return
        current = client() if callable(client) else client
        if not isinstance(current, Client | AsyncClient):
            raise TypeError(f"http_app got {current!r}; give it a Client or an AsyncClient")
        inner = current._client if isinstance(current, Client) else current
        if gateway is None or gateway.client is not inner:
            gateway = _Gateway(inner, console)
        if inner is current:
            await gateway(scope, receive, send)
        else:
            # A channel belongs to one event loop, and Client has its own.
            here = asyncio.get_running_loop()
            await _on(_loop_of(os.getpid()), gateway)(scope, _on(here, receive), _on(here, send))

    return app


class _Gateway:
    def __init__(self, client: AsyncClient, console: bool) -> None:
        self.client = client
        self._calls = GrpcClient(client.address, (), client._connection.channel)
        self._app = make_app(self._calls, Config()) if console else make_end_user_app(self._calls)
        self._open_requests = 0
        self._is_polling = False
        self._tasks = Tasks()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open_requests += 1
        if not self._is_polling:
            self._is_polling = True
            self._tasks.spawn(self._end_streams_at_shutdown())
        try:
            await self._app(scope, receive, send)
        finally:
            self._open_requests -= 1

    async def _end_streams_at_shutdown(self) -> None:
        """uvicorn waits for open responses before it tells an app that it is stopping, so this asks it."""
        while self._open_requests:
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
            server: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
            if getattr(server, "should_exit", False):
                self._calls.end_calls()
        self._is_polling = False


def _on(loop: asyncio.AbstractEventLoop, function: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return await function(*args, **kwargs)

    return lambda *args, **kwargs: asyncio.wrap_future(
        asyncio.run_coroutine_threadsafe(run(*args, **kwargs), loop)
    )
