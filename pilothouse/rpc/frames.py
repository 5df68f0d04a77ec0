"""Packs whatever is waiting into one gRPC message, which costs a small part of sending each alone."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from typing import Generic, TypeVar

from google.protobuf.message import Message

from pilothouse.limits import PAGE_BYTES

Item = TypeVar("Item", bound=Message)
Frame = TypeVar("Frame")


def pages(items: Iterable[Item], limit: int = PAGE_BYTES) -> Iterator[list[Item]]:
    """Splits items into lists of at most `limit` bytes. A larger item has a list to itself."""
    page: list[Item] = []
    size = 0
    for item in items:
        # With the tag and length that go before it.
        item_size = item.ByteSize() + 5
        if page and size + item_size > limit:
            yield page
            page, size = [], 0
        page.append(item)
        size += item_size
    if page:
        yield page


class Outgoing(Generic[Item]):
    """The sending half of a stream. There is no timer: items gather while the last frame is written."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._wake = asyncio.Event()
        self.is_closed = False

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._wake.set()

    def nudge(self) -> None:
        """Sends a frame even if it has no items."""
        self._wake.set()

    def close(self) -> None:
        self.is_closed = True
        self._wake.set()

    async def frames(self) -> AsyncIterator[list[Item]]:
        """Starts with an empty frame, which tells the peer that the stream is open."""
        yield []
        while self._items or not self.is_closed:
            await self._wake.wait()
            self._wake.clear()
            items, self._items = self._items, []
            # To measure an item is to serialize it.
            for page in pages(items) if len(items) > 1 else [items]:
                yield page


async def serve_stream(
    incoming: AsyncIterator[Frame], receive: Callable[[Frame], None], outgoing: Outgoing[Item]
) -> AsyncGenerator[list[Item], None]:
    """A server's side of a stream: receives in the background, and yields what is to be sent."""

    async def read() -> None:
        try:
            async for frame in incoming:
                receive(frame)
        finally:
            outgoing.close()

    reader = asyncio.create_task(read())
    try:
        async for items in outgoing.frames():
            yield items
        if reader.done():
            reader.result()
    finally:
        reader.cancel()
