"""The judge's throughput against its bare encoder's."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from bench.arena import Arena


async def measure(arena: Arena) -> dict[str, float]:
    # Only now, since it loads the encoder's libraries.
    from bench import judge_speed

    settings = arena.settings
    # It runs an event loop, and times its whole process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        measuring = process.submit(judge_speed.measure, settings.seconds, settings.rounds, settings.callers)
        return await asyncio.wrap_future(measuring)
