"""Server-sent events, with heartbeats, for a viewer that may leave or stop reading at any time.

sse-starlette is not used. It sends status 200 before the first event, so an early refusal could not be an
HTTP status, and it drops a slow viewer with no last message, where this API sends the cursor to resume from.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pilothouse._common.limits import KIB
from pilothouse._common.text import json_line
from pilothouse._http.errors import error_body, internal
from pilothouse.config import HttpConfig
from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_OVERLOADED

log = logging.getLogger(__name__)

T = TypeVar("T")

_HEARTBEAT = b": heartbeat\n\n"
_WRITE_BYTES = 64 * KIB
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store, no-transform"),
    # Tells nginx to pass each message on at once.
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Item:
    data: Any
    id: int | None = None
    event: str = ""


# Sent as it is, where other data is sent as JSON.
DONE = Item(b"[DONE]")


Batches = AsyncGenerator[Iterable[Item], None]


class EventStream(Response):
    """Sends each item as a message. If `batches` raises Refused, the last message is `event: error`.

    With a `cursor` the stream opens at once. Without one it waits for the first batch, or the first
    heartbeat, so that an early refusal is an HTTP status.
    """

    def __init__(
        self,
        batches: Batches,
        config: HttpConfig,
        cursor: int | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        on_error: Callable[[Refused], Iterable[Item]] | None = None,
    ) -> None:
        """`on_error` gives the last messages in another protocol's shape."""
        super().__init__()
        self._head = [
            *_HEADERS,
            *((name.encode(), value.encode()) for name, value in (headers or {}).items()),
        ]
        self._on_error = on_error or self._error_items
        self._batches = batches
        self._config = config
        self._cursor = cursor
        self._is_open = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":
            await self._write(send, b"", is_last=True)
        else:
            await while_connected(receive, self._stream(send))

    async def _stream(self, send: Send) -> None:
        last_message = b""
        try:
            await self._relay(send)
        except Exception as error:
            if not self._is_open:
                raise
            if not isinstance(error, Refused):
                log.exception("a stream failed")
            last_message = b"".join(
                map(_encode, self._on_error(error if isinstance(error, Refused) else internal()))
            )
        await self._write(send, last_message, is_last=True)

    def _error_items(self, refused: Refused) -> list[Item]:
        cursor = {} if self._cursor is None else {"cursor": self._cursor}
        return [Item(error_body(refused) | cursor, event="error")]

    async def _relay(self, send: Send) -> None:
        next_batch = asyncio.ensure_future(anext(self._batches, None))
        try:
            if self._cursor is not None:
                await self._write_in_time(send, _HEARTBEAT)
            while True:
                await asyncio.wait([next_batch], timeout=self._config.heartbeat)
                if not next_batch.done():
                    await self._write_in_time(send, _HEARTBEAT)
                    continue
                if (batch := next_batch.result()) is None:
                    return
                for data, last_id in _coalesce(batch):
                    await self._write_in_time(send, data)
                    self._cursor = last_id or self._cursor
                    # A long backlog must not keep the loop from the runs that share it.
                    await asyncio.sleep(0)
                next_batch = asyncio.ensure_future(anext(self._batches, None))
        finally:
            next_batch.cancel()
            await asyncio.gather(next_batch, return_exceptions=True)
            await self._batches.aclose()

    async def _write_in_time(self, send: Send, data: bytes) -> None:
        """The server waits for room before it takes any of the data, so a timeout tears no message."""
        try:
            async with asyncio.timeout(self._config.stall_timeout):
                await self._write(send, data)
        except TimeoutError:
            raise Refused(
                REFUSAL_REASON_OVERLOADED,
                f"the stream was not read for {self._config.stall_timeout:g} s",
                "ask again" if self._cursor is None else "reconnect with the cursor as Last-Event-ID",
            ) from None

    async def _write(self, send: Send, data: bytes, *, is_last: bool = False) -> None:
        if not self._is_open:
            await send({"type": "http.response.start", "status": 200, "headers": self._head})
            self._is_open = True
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels the work and raises ClientDisconnect if the caller leaves first."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.ensure_future(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.gather(working, leaving, return_exceptions=True)


def _coalesce(items: Iterable[Item]) -> Iterator[tuple[bytes, int | None]]:
    """Joins whole messages into writes of about _WRITE_BYTES. Each comes with the id of its last message."""
    data, last_id = bytearray(), None
    for item in items:
        data += _encode(item)
        last_id = item.id
        if len(data) >= _WRITE_BYTES:
            yield bytes(data), last_id
            data.clear()
    if data:
        yield bytes(data), last_id


def _encode(item: Item) -> bytes:
    head = (f"event: {item.event}\n" if item.event else "") + ("" if item.id is None else f"id: {item.id}\n")
    data = item.data.decode() if isinstance(item.data, bytes) else json_line(item.data)
    return f"{head}data: {data}\n\n".encode()
