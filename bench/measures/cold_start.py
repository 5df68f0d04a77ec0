"""From starting a system on an empty store to the first output of its first turn."""

import asyncio
import statistics
import sys
import time

from bench.arena import OURS, Arena
from bench.callers.loops import Load
from bench.deployment import clean_environment, configured_folder
from bench.workload import WrongResult, check_answer, opening

COMMAND = "`pilothouse run`"


async def measure(arena: Arena) -> dict[str, dict[str, float]]:
    names = [*([COMMAND] if OURS in arena.settings.systems else []), *arena.settings.systems]
    starts: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(arena.settings.rounds):
        for name in names:
            starts[name].append(await (_command(arena) if name == COMMAND else _system(arena, name)))
    return {name: {"seconds": statistics.median(seconds)} for name, seconds in starts.items()}


async def _system(arena: Arena, name: str) -> float:
    started = time.perf_counter()
    async with arena.fresh(name) as contender:
        ready = time.perf_counter() - started
        [first_turn] = await contender.run(Load("instant", 1, turns=1))
        await contender.check()
    return ready + first_turn


async def _command(arena: Arena) -> float:
    with configured_folder(arena.model_url) as folder:
        request, started = opening(), time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "pilothouse", "run", request),
            cwd=folder,
            env=clean_environment(),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        first = await process.stdout.read(1)
        elapsed = time.perf_counter() - started
        rest, errors = await process.communicate()
    if process.returncode:
        raise WrongResult(f"`pilothouse run` ended with {process.returncode}: {errors.decode()}")
    check_answer(request, (first + rest).decode().strip())
    return elapsed
