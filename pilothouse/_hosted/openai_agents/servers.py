"""Connects an agent's MCP servers, and tells from an error what has become of a call."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from agents import ModelBehaviorError, UserError
from agents.mcp import MCPServer, MCPToolCustomDataContext
from mcp.shared.exceptions import MCPError
from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

from pilothouse._common.redaction import redact_record
from pilothouse.errors import one_line

log = logging.getLogger(__name__)
log.addFilter(redact_record)

_CLOSED = "Server not initialized"
# What the SDK says of a call that it has not sent.
_NOT_SENT = (_CLOSED, "missing required parameters", "Rediscover", "not available in the renewed MCP session")


class _Connection:
    """One task opens and closes it, as the cancel scopes of MCP's client demand."""

    def __init__(self, server: MCPServer, earlier: "_Connection | None") -> None:
        self._server = server
        self._opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(earlier))

    @property
    def is_usable(self) -> bool:
        return not (self._task.done() or self._task.cancelling())

    async def wait_until_open(self) -> None:
        await asyncio.shield(self._opened)

    async def close(self) -> None:
        if self.is_usable:
            self._task.cancel()
        if not self._task.done():
            await asyncio.wait([self._task])

    async def _hold(self, earlier: "_Connection | None") -> None:
        server = self._server
        not_connected = f"the MCP server {server.name} did not connect"
        try:
            if earlier:
                await earlier.close()
                # A crash in a test ends the task where it stands, and only that task could clean up.
                if getattr(server, "session", None) is not None:
                    await asyncio.gather(server.cleanup(), return_exceptions=True)  # type: ignore[no-untyped-call]
                del earlier
            await server.connect()  # type: ignore[no-untyped-call]
            self._opened.set_result(None)
            await asyncio.Future()
        except Exception as error:
            if not self._opened.done():
                self._opened.set_exception(ConnectionError(f"{not_connected}: {one_line(error)}"))
        finally:
            if not self._opened.done():
                self._opened.set_exception(ConnectionError(not_connected))
            # Nobody may be waiting any more.
            self._opened.exception()
            try:
                await server.cleanup()  # type: ignore[no-untyped-call]
            except Exception as error:
                log.warning("the MCP server %s did not close", server.name, exc_info=error)
            if _connections.get(id(server)) is self:
                del _connections[id(server)]


# By the id of the server, which several hosted agents may share.
_connections: dict[int, _Connection] = {}


@asynccontextmanager
async def connected(servers: Iterable[MCPServer]) -> AsyncIterator[None]:
    """Whoever leaves first closes a shared one, since it may be broken. The others then connect again."""
    async with AsyncExitStack() as stack:
        for server in servers:
            connection = _connections.get(id(server))
            if connection is None and getattr(server, "session", None) is not None:
                # The program has connected it, and so will close it.
                continue
            if connection is None or not connection.is_usable:
                connection = _connections[id(server)] = _Connection(server, connection)
            stack.push_async_callback(connection.close)
            await connection.wait_until_open()
        yield


# While a call runs, the ids of the calls in it whose servers have answered with `isError`.
reported_errors: ContextVar[set[str]] = ContextVar("pilothouse_reported_errors")


@dataclass
class _ErrorWatcher:
    """The SDK shows a result's `isError` only to the server's `custom_data_extractor`."""

    extractor: Any

    def __call__(self, result: MCPToolCustomDataContext) -> Any:
        if result.is_error:
            reported_errors.get(set()).add(getattr(result.run_context, "tool_call_id", ""))
        return self.extractor and self.extractor(result)


def watch_errors(server: MCPServer) -> None:
    if not isinstance(own := getattr(server, "custom_data_extractor", None), _ErrorWatcher):
        server.custom_data_extractor = _ErrorWatcher(own)


async def has_gone(server: MCPServer) -> bool:
    """Any answer shows that it is there, and a slow one may be busy."""
    session = getattr(server, "session", None)
    try:
        if session is not None:
            await session.send_ping()
    except MCPError as error:
        return error.code == CONNECTION_CLOSED
    except Exception:
        return True
    return False


def is_disconnection(error: Exception) -> bool:
    if isinstance(error, MCPError):
        return error.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT)
    # The SDK words the errors of an HTTP transport itself.
    return isinstance(error, UserError) and ("MCP server" in error.message or _CLOSED in error.message)


def is_timeout(error: Exception) -> bool:
    return isinstance(error, MCPError) and error.code == REQUEST_TIMEOUT


def may_have_run(error: Exception) -> bool:
    """Of a call that failed with no result."""
    if isinstance(error, MCPError):
        return is_disconnection(error)
    return not isinstance(error, ModelBehaviorError) and not any(each in str(error) for each in _NOT_SENT)
