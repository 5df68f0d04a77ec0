"""Time, for the code around the pure core. The wall clock may be set back, and differ between machines."""

import asyncio
import contextlib
import time
from contextvars import ContextVar
from dataclasses import dataclass

_CHECK_EVERY_MS = 60_000
# Clocks that are kept in step differ by less.
SKEW_MS = 1000


@dataclass(slots=True)
class ManualClock:
    """A wall clock that moves only when it is moved."""

    ms: int


# Set only by `pilothouse.testing`, for the runtime under test.
manual_clock = ContextVar[ManualClock | None]("clock", default=None)


def now_ms() -> int:
    return manual.ms if (manual := manual_clock.get()) else time.time_ns() // 1_000_000


async def pause(seconds: float) -> None:
    """A delay that waits for nothing but time, as before a retry. A test's clock jumps over it."""
    if manual := manual_clock.get():
        manual.ms += round(seconds * 1000)
    await asyncio.sleep(0 if manual else seconds)


def pause_time() -> float:
    """In seconds, for the deadline of a series of pauses."""
    return manual.ms / 1000 if (manual := manual_clock.get()) else asyncio.get_running_loop().time()


def steady_ms() -> int:
    """For how long something takes. Nobody can set it, and it means nothing to another process."""
    return time.monotonic_ns() // 1_000_000


def steady_end_ms(until_ms: int, lease_ms: int) -> int:
    """When, by `steady_ms`, a lease runs out that was just seen renewed until a time of the wall clock.

    If that time does not fit a fresh lease, its writer's clock is not ours, and it gets one from now.
    """
    left_ms = until_ms - now_ms()
    return steady_ms() + (left_ms if lease_ms / 2 <= left_ms <= lease_ms else lease_ms)


class ClockCheck:
    """Says when to look for stored times that lie too far ahead."""

    def __init__(self) -> None:
        self._next_ms = 0
        self._offset_ms = now_ms() - steady_ms()

    def is_due(self) -> bool:
        """At first, when the clock was set back, and now and then for another replica's clock."""
        if manual_clock.get():
            return False
        steady, before = steady_ms(), self._offset_ms
        self._offset_ms = now_ms() - steady
        if due := steady >= self._next_ms or self._offset_ms < before - SKEW_MS:
            self._next_ms = steady + _CHECK_EVERY_MS
        return due


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Returns when the event is set or the time is up."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
