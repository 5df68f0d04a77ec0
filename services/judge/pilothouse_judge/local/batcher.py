"""Packs the windows of all waiting requests into batches for the encoder's threads."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pilothouse_judge.local.encoder import Matrix, Vector, Window
from pilothouse_judge.tenancy import current_tenant

# A batch stops growing here, which bounds how long a new request waits for the one in progress.
BATCH_TOKENS = 128

_Lanes = dict[object, deque[tuple[Window, asyncio.Future[Vector]]]]
_Batch = dict[Window, list[asyncio.Future[Vector]]]


class Batcher:
    """There is no timer: a batch is whatever arrived while the last one ran."""

    def __init__(self, embed: Callable[[Window], Vector], threads: int = 1) -> None:
        self._embed = embed
        self._width = threads
        self._tenants: dict[str, _Lanes] = {}
        self._threads = ThreadPoolExecutor(threads, "judge-encoder")
        self._drains: list[asyncio.Task[None]] = []

    async def embed(self, windows: Sequence[Window], lane: object) -> Matrix:
        """A row for each window. Tenants take turns, and so do a tenant's lanes."""
        vectors = [asyncio.Future[Vector]() for _ in windows]
        lanes = self._tenants.setdefault(current_tenant(), {})
        lanes.setdefault(lane, deque()).extend(zip(windows, vectors, strict=True))
        self._drains = [drain for drain in self._drains if not drain.done()]
        for _ in range(min(len(windows), self._width - len(self._drains))):
            self._drains.append(asyncio.create_task(self._drain()))
        return np.array(await asyncio.gather(*vectors))

    async def close(self) -> None:
        """Call it once the callers of `embed` are cancelled. It waits for the batches in progress."""
        await asyncio.gather(*self._drains)
        self._threads.shutdown()

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while batch := self._take_batch():
            outcomes = await loop.run_in_executor(self._threads, self._run, list(batch))
            for waiters, outcome in zip(batch.values(), outcomes, strict=True):
                for waiter in waiters:
                    if waiter.cancelled():
                        continue
                    if isinstance(outcome, Exception):
                        waiter.set_exception(outcome)
                    else:
                        waiter.set_result(outcome)

    def _take_batch(self) -> _Batch:
        batch: _Batch = {}
        tokens = 0
        while self._tenants and tokens < BATCH_TOKENS:
            tenant = next(iter(self._tenants))
            lanes = self._tenants.pop(tenant)
            lane = next(iter(lanes))
            waiting = lanes.pop(lane)
            window, waiter = waiting.popleft()
            if waiting:
                lanes[lane] = waiting
            if lanes:
                self._tenants[tenant] = lanes
            if not waiter.cancelled():
                tokens += 0 if window in batch else len(window)
                batch.setdefault(window, []).append(waiter)
        return batch

    def _run(self, windows: Sequence[Window]) -> list[Vector | Exception]:
        outcomes: list[Vector | Exception] = []
        for window in windows:
            try:
                outcomes.append(self._embed(window))
            except Exception as error:  # It belongs to that window's request alone.
                outcomes.append(error)
        return outcomes
