"""Lets a runner that is shutting down cut a run's waits short."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from pilothouse.v1.events_pb2 import RUN_OUTCOME_DRAINED
from pilothouse_runner.endings import stopped


class Drain:
    def __init__(self, grace: float) -> None:
        self.grace = grace
        self.began = False
        self._runs: set[Waits] = set()

    def begin(self) -> None:
        if not self.began:
            self.began = True
            for waits in self._runs:
                waits.start_countdown()

    def check(self) -> None:
        if self.began:
            raise stopped(RUN_OUTCOME_DRAINED)

    @asynccontextmanager
    async def watching(self) -> AsyncIterator["Waits"]:
        """Goes around a run, and stops it as drained when one of its waits is cut."""
        try:
            async with asyncio.timeout(None) as timer:
                self._runs.add(waits := Waits(self, timer))
                try:
                    yield waits
                finally:
                    self._runs.remove(waits)
        except TimeoutError:
            if timer.expired():
                self.check()
            raise


class Waits:
    """Those of one run. They share its timer, since each step has several."""

    def __init__(self, drain: Drain, timer: asyncio.Timeout) -> None:
        self._drain = drain
        self._timer = timer
        # None outside a block that may be cut.
        self._allowance: float | None = None

    def cutting(self, *, after_grace: bool) -> Self:
        """For `with`. The block is cut when the drain begins, or when the grace ends."""
        self._drain.check()
        self._allowance = self._drain.grace if after_grace else 0
        return self

    def start_countdown(self) -> None:
        if self._allowance is not None:
            self._timer.reschedule(asyncio.get_running_loop().time() + self._allowance)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._allowance = None
        if self._drain.began and not self._timer.expired():
            self._timer.reschedule(None)
