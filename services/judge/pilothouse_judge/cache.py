"""An LRU cache for values that a coroutine computes."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")


class AsyncCache(Generic[T]):
    """Callers that miss together share one computation. A failure is not kept."""

    def __init__(self, capacity: int, size_of: Callable[[T], int] = lambda value: 1) -> None:
        """`capacity` is in the unit of `size_of`. The latest value stays, however large it is."""
        self.has_overflowed = False
        self._values = LRUCache[Hashable, T](capacity, lambda value: min(size_of(value), capacity))
        self._running: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, key: Hashable, compute: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """The work goes on if the caller gives up, so that its next try finds the value."""
        if key in self._values:
            return self._values[key]
        if (task := self._running.get(key)) is None:
            task = self._running[key] = asyncio.create_task(compute())
            task.add_done_callback(functools.partial(self._keep, key))
        await asyncio.wait([task])
        return task.result()

    def drop(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()

    def _keep(self, key: Hashable, task: asyncio.Task[T]) -> None:
        del self._running[key]
        if not task.cancelled() and not task.exception():
            count = len(self._values)
            self._values[key] = task.result()
            self.has_overflowed |= len(self._values) <= count
