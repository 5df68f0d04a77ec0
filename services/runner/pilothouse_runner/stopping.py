"""How a run stops before its turn is complete: by an exception, or because the runner shuts down."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._log.awaits import changed_kind
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.worker_pb2 import EndRun


class RunStopped(Exception):
    """Unwinds the loop, and the run then commits this ending with whatever else is uncommitted."""

    def __init__(self, end: EndRun) -> None:
        self.end = end


def stopped(outcome: ev.RunOutcome.ValueType, reason: str = "") -> RunStopped:
    return RunStopped(EndRun(outcome=outcome, reason=loggable(reason, MAX_REASON_BYTES)))


def failed(kind: ev.FailureKind.ValueType, message: str, usage: ev.Usage | None = None) -> RunStopped:
    failure = ev.Failure(kind=kind, message=loggable(message, MAX_REASON_BYTES), usage=usage)
    return RunStopped(EndRun(outcome=ev.RUN_OUTCOME_FAILED, failure=failure))


def kind_changed(agent: str, *, was_workflow: bool) -> RunStopped:
    cause = changed_kind(agent, was_workflow=was_workflow)
    return failed(ev.FAILURE_KIND_WORKFLOW_CHANGED, f"{cause}; put it back and resume, or cancel the turn")


class Drain:
    """A runner's graceful shutdown, in which each run is handed over to another runner."""

    def __init__(self, grace: float) -> None:
        self.grace = grace
        self.began = False
        self._runs: set[RunDrain] = set()

    def begin(self) -> None:
        if not self.began:
            self.began = True
            for run in self._runs:
                run.start_countdown()

    @asynccontextmanager
    async def watching(self) -> AsyncIterator["RunDrain"]:
        """Goes around a run, and stops it as drained when one of its blocks is interrupted."""
        try:
            async with asyncio.timeout(None) as timer:
                self._runs.add(run := RunDrain(self, timer))
                try:
                    yield run
                finally:
                    self._runs.remove(run)
        except TimeoutError:
            if timer.expired():
                run.check()
            raise


class RunDrain:
    """One run's side of the drain. Its blocks share one timer, since each step has several."""

    def __init__(self, drain: Drain, timer: asyncio.Timeout) -> None:
        self._drain = drain
        self._timer = timer
        # How long the current block may go on once the drain begins. None outside such a block.
        self._allowance: float | None = None

    @property
    def began(self) -> bool:
        return self._drain.began

    def check(self) -> None:
        if self._drain.began:
            raise stopped(ev.RUN_OUTCOME_DRAINED)

    def interruptible(self, *, after_grace: bool = False) -> Self:
        """For `with`. The block is cancelled when the drain begins, or else when the grace period ends."""
        self.check()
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
