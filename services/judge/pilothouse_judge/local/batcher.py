"""Packs the windows of all waiting requests into batches for the encoder's threads."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from pilothouse_judge.local.encoder import Matrix, Vector, Window
from pilothouse_judge.tenancy import current_tenant

# A batch stops growing here, which bounds how long a new request waits for the one in progress.
BATCH_TOKENS = 240
# Padding costs as much as text, so a batch takes only windows this near in length to its first.
_LENGTH_DIFFERENCES = (0, -1, 1, -2, -3)


@dataclass(eq=False, slots=True)
class _Job:
    window: Window
    vector: asyncio.Future[Vector]


_Lanes = dict[object, deque[_Job]]
_Batch = dict[Window, list[asyncio.Future[Vector]]]


class Batcher:
    """There is no timer: a batch is made of what arrived while the last one ran."""

    def __init__(self, embed: Callable[[Sequence[Window]], Matrix], threads: int = 1) -> None:
        self._embed = embed
        self._width = threads
        # It may also hold jobs that have left with another's batch.
        self._tenants: dict[str, _Lanes] = {}
        # By length, oldest first.
        self._waiting: defaultdict[int, dict[_Job, None]] = defaultdict(dict)
        self._threads = ThreadPoolExecutor(threads, "judge-encoder")
        self._drains: list[asyncio.Task[None]] = []

    async def embed(self, windows: Sequence[Window], lane: object) -> Matrix:
        """A row for each window. Tenants take turns to start a batch, and so do a tenant's lanes."""
        jobs = [_Job(window, asyncio.Future()) for window in windows]
        self._tenants.setdefault(current_tenant(), {}).setdefault(lane, deque()).extend(jobs)
        for job in jobs:
            self._waiting[len(job.window)][job] = None
        self._drains = [drain for drain in self._drains if not drain.done()]
        for _ in range(min(len(windows), self._width - len(self._drains))):
            self._drains.append(asyncio.create_task(self._drain()))
        if len(jobs) == 1:
            return (await jobs[0].vector)[None]
        return np.array(await asyncio.gather(*(job.vector for job in jobs)))

    async def close(self) -> None:
        """Call it once the callers of `embed` are cancelled. It waits for the batches in progress."""
        await asyncio.gather(*self._drains)
        self._threads.shutdown()

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while first := self._next_in_turn():
            batch = self._batch_with(first)
            outcomes = await loop.run_in_executor(self._threads, self._run, list(batch))
            for waiters, outcome in zip(batch.values(), outcomes, strict=True):
                for waiter in waiters:
                    if waiter.cancelled():
                        continue
                    if isinstance(outcome, Exception):
                        waiter.set_exception(outcome)
                    else:
                        waiter.set_result(outcome)

    def _next_in_turn(self) -> _Job | None:
        while self._tenants:
            tenant = next(iter(self._tenants))
            lanes = self._tenants.pop(tenant)
            job = self._next_of(lanes)
            if lanes:
                self._tenants[tenant] = lanes
            if job:
                return job
        return None

    def _next_of(self, lanes: _Lanes) -> _Job | None:
        while lanes:
            lane = next(iter(lanes))
            jobs = lanes.pop(lane)
            while jobs:
                if self._take(job := jobs.popleft()):
                    if jobs:
                        lanes[lane] = jobs
                    return job
        return None

    def _take(self, job: _Job) -> bool:
        """Whether it was still wanted."""
        waiting = self._waiting[len(job.window)]
        if job not in waiting:
            return False
        del waiting[job]
        return not job.vector.cancelled()

    def _batch_with(self, first: _Job) -> _Batch:
        batch: _Batch = {first.window: [first.vector]}
        length = len(first.window)
        most = BATCH_TOKENS // max(length, 1)
        for difference in _LENGTH_DIFFERENCES:
            waiting = self._waiting[length + difference]
            while waiting and len(batch) < most:
                if self._take(job := next(iter(waiting))):
                    batch.setdefault(job.window, []).append(job.vector)
        return batch

    def _run(self, windows: Sequence[Window]) -> list[Vector | Exception]:
        try:
            return list(self._embed(windows))
        except Exception as error:  # It belongs to the request of the window that caused it.
            if len(windows) == 1:
                return [error]
            return [outcome for window in windows for outcome in self._run([window])]
