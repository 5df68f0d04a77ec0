"""Closed loops: each caller starts its next turn, in a fresh session, when its last has been answered."""

import asyncio
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench.callers.system import System
from bench.workload import check_answer, opening


@dataclass(frozen=True)
class Load:
    # "instant", "http" or "paused", after the model; or "effects", for the tool with side effects.
    kind: str
    callers: int
    # No turn starts after either limit.
    seconds: float = math.inf
    turns: float = math.inf
    # The callers' first turns are spread over this many seconds.
    ramp: float = 0


@dataclass(frozen=True)
class Timed:
    session: str
    request: str
    seconds: float


async def closed_loop(system: System, load: Load) -> list[Timed]:
    turns: list[Timed] = []
    ends_at, begun = time.perf_counter() + load.seconds, itertools.count()

    def may_start() -> bool:
        return time.perf_counter() < ends_at and next(begun) < load.turns

    def record(request: str, started: float, session: str, answer: str) -> None:
        turns.append(Timed(session, request, time.perf_counter() - started))
        check_answer(request, answer)

    def in_thread(delay: float) -> None:
        time.sleep(delay)
        while may_start():
            request, started = opening(), time.perf_counter()
            record(request, started, *system.turn(load.kind, request))

    async def in_task(delay: float) -> None:
        await asyncio.sleep(delay)
        while may_start():
            request, started = opening(), time.perf_counter()
            record(request, started, *await system.turn_async(load.kind, request))

    delays = [load.ramp * index / load.callers for index in range(load.callers)]
    if system.threaded:
        with ThreadPoolExecutor(load.callers) as threads:
            await asyncio.gather(*(asyncio.wrap_future(threads.submit(in_thread, each)) for each in delays))
    else:
        await asyncio.gather(*map(in_task, delays))
    return turns
