"""Throughput and latency of the reference turn, for several lines in alternating rounds."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

from bench import postgres
from bench.arena import Arena
from bench.callers.loops import Load
from bench.contender import Contender
from bench.stream import stream_state
from bench.usage import cpu_seconds, resident_megabytes, server_cpu_seconds

Figures = dict[str, float]
CPU, MEMORY = "cpu_ms.", "megabytes."
_PASSES_A_ROUND = 4


@dataclass(frozen=True)
class Line:
    contender: Contender
    kind: str


def lines_of(contenders: Mapping[str, Contender], kind: str) -> dict[str, Line]:
    lines = {}
    for name, contender in contenders.items():
        lines[name] = Line(contender.in_one_process(), kind)
        if len(contender.callers) == 2:
            lines[f"{name}, two processes"] = Line(contender, kind)
    return lines


async def alternate(arena: Arena, lines: Mapping[str, Line], seconds: float) -> dict[str, Figures]:
    """Medians over the rounds."""
    settings = arena.settings
    for line in lines.values():
        await line.contender.run(Load(line.kind, settings.callers, turns=settings.callers))
    rounds: dict[str, list[Figures]] = {title: [] for title in lines}
    for _ in range(settings.rounds):
        for title, line in lines.items():
            rounds[title].append(await _crowded(arena, line, seconds))
            await line.contender.check()
    alone = await _alone(
        arena, {title: line for title, line in lines.items() if len(line.contender.callers) == 1}
    )
    return {title: _summary(results) | alone.get(title, {}) for title, results in rounds.items()}


async def _crowded(arena: Arena, line: Line, seconds: float) -> Figures:
    before, started = await _counters(arena, line), time.perf_counter()
    turns = len(await line.contender.run(Load(line.kind, arena.settings.callers, seconds)))
    elapsed = time.perf_counter() - started
    costs = {name: (count - before[name]) / turns for name, count in (await _counters(arena, line)).items()}
    memory = {MEMORY + part: size for part, size in resident_megabytes(line.contender.process_ids).items()}
    return {"turns_per_second": turns / elapsed, **costs, **memory}


async def _alone(arena: Arena, lines: Mapping[str, Line]) -> dict[str, Figures]:
    """In many short passes, so that a machine whose speed drifts treats the lines alike."""
    seconds: dict[str, list[float]] = {title: [] for title in lines}
    transactions = dict.fromkeys(lines, 0.0)
    for _ in range(arena.settings.rounds * _PASSES_A_ROUND):
        for title, line in lines.items():
            before = postgres.written(arena.server_url)["transactions"]
            seconds[title] += await line.contender.run(Load(line.kind, 1, arena.settings.seconds / 12))
            transactions[title] += postgres.written(arena.server_url)["transactions"] - before
    for line in lines.values():
        await line.contender.check()
    return {
        title: {
            "p50_ms": statistics.median(turns) * 1000,
            "transactions_alone": transactions[title] / len(turns),
        }
        for title, turns in seconds.items()
    }


async def _counters(arena: Arena, line: Line) -> Figures:
    contender = line.contender
    model = {"model": [arena.model_process_id]} if line.kind == "http" else {}
    cpu = cpu_seconds(contender.process_ids | model) | server_cpu_seconds()
    counters = postgres.written(arena.server_url)
    if contender.deployment:
        state = await stream_state(contender.deployment.nats_url)
        counters |= {"nats_messages": state.messages, "nats_bytes": state.bytes}
    else:
        cpu.pop("NATS", None)
    if not contender.database_url:
        cpu.pop("PostgreSQL", None)
    return counters | {CPU + part: seconds * 1000 for part, seconds in cpu.items()}


def _summary(results: list[Figures]) -> Figures:
    speeds = [result["turns_per_second"] for result in results]
    medians = {name: statistics.median(result[name] for result in results) for name in results[0]}
    return medians | {"slowest_round": min(speeds), "fastest_round": max(speeds)}


def by_part(figures: Figures, prefix: str) -> Figures:
    return {name.removeprefix(prefix): value for name, value in figures.items() if name.startswith(prefix)}
