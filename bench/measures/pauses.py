"""Turns whose model takes as long as a real one, and what each system adds to that."""

import numpy as np

from bench.arena import Arena
from bench.callers.loops import Load
from bench.model_server import FIRST_TOKEN_SECONDS, WRITING_SECONDS
from bench.usage import cpu_seconds
from bench.workload import MODEL_CALLS

MODEL_SECONDS = MODEL_CALLS * (FIRST_TOKEN_SECONDS + WRITING_SECONDS)


async def measure(arena: Arena) -> dict[str, dict[str, float]]:
    callers, results = arena.settings.callers, {}
    load = Load("paused", callers, turns=2 * callers, ramp=MODEL_SECONDS)
    async with arena.everyone() as contenders:
        for name, contender in contenders.items():
            await contender.run(Load("http", callers, turns=callers))
            before = sum(cpu_seconds(contender.process_ids).values())
            seconds = await contender.run(load)
            cpu = sum(cpu_seconds(contender.process_ids).values()) - before
            await contender.check()
            p50, p99 = (np.percentile(seconds, [50, 99]) - MODEL_SECONDS) * 1000
            results[name] = {"added_p50_ms": p50, "added_p99_ms": p99, "cpu_ms": cpu * 1000 / len(seconds)}
    return results
