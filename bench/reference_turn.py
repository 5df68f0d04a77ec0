"""Measures the reference turn: a user message, three model calls and two tool calls, in a fresh session."""

import argparse
import asyncio
import functools
import json
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import uvloop

from bench.deployment import Deployment, four_processes
from bench.rivals import PEERS, Rival, rival
from bench.workload import CALLS, MESSAGE
from pilothouse import AsyncClient
from pilothouse.v1.events_pb2 import TURN_STATUS_COMPLETED
from pilothouse.v1.session_pb2 import Turn
from tests.support.audit import query
from tests.support.rig import until_serving


async def in_one_call(client: AsyncClient) -> Turn:
    return await client.run(MESSAGE, agent="read")


async def with_side_effects(client: AsyncClient) -> Turn:
    return await client.run(MESSAGE, agent="write")


async def in_three_calls(client: AsyncClient) -> Turn:
    return await client.run(MESSAGE, session_id=await client.create_session("read"))


Way = Callable[[AsyncClient], Awaitable[Turn]]
# Takes the callers and the seconds, and gives each turn's latency.
Loop = Callable[[int, float], Awaitable[list[float]]]
Rounds = dict[str, list[dict[str, float]]]
THROUGHPUT, LATENCY = "turns/s", "p50 ms, one caller"
WAYS: dict[str, Way] = {
    "read-only tool": in_one_call,
    "side effects": with_side_effects,
    "three calls": in_three_calls,
}


async def closed_loop(client: AsyncClient, way: Way, callers: int, seconds: float) -> list[float]:
    """Returns each turn's latency, from before its session is created."""
    latencies: list[float] = []
    ends_at = time.perf_counter() + seconds

    async def call_repeatedly() -> None:
        while (started := time.perf_counter()) < ends_at:
            turn = await way(client)
            latencies.append(time.perf_counter() - started)
            if (turn.status, turn.steps, turn.answer) != (TURN_STATUS_COMPLETED, CALLS + 1, MESSAGE[::-1]):
                raise RuntimeError(f"a turn went wrong:\n{turn}")

    await asyncio.gather(*(call_repeatedly() for _ in range(callers)))
    return latencies


async def one_round(
    deployment: Deployment, rivals: list[Rival], loop: Loop, options: argparse.Namespace
) -> dict[str, float]:
    peers = {each.name: each.process.pid for each in rivals}
    cpu_before, started = deployment.cpu_seconds(peers), time.perf_counter()
    turns = len(await loop(options.callers, options.seconds))
    # The relay's work is part of a turn's cost, so the clock runs until it has caught up.
    while query(deployment.database_url, "SELECT 1 FROM outbox LIMIT 1"):
        await asyncio.sleep(0.02)
    elapsed = time.perf_counter() - started
    cpu = {
        part: (spent - cpu_before[part]) * 1000 / turns
        for part, spent in deployment.cpu_seconds(peers).items()
    }
    alone = await loop(1, options.seconds / 3)
    return {
        THROUGHPUT: turns / elapsed,
        LATENCY: statistics.median(alone) * 1000,
        "p99 ms, one caller": statistics.quantiles(alone, n=100)[-1] * 1000,
        "CPU ms a turn": sum(cpu.values()),
        **{f"  {part}": spent for part, spent in cpu.items()},
    }


async def measure(deployment: Deployment, rivals: list[Rival], options: argparse.Namespace) -> Rounds:
    async with asyncio.timeout(60):
        for address in deployment.addresses.values():
            await until_serving(address)
    async with AsyncClient(deployment.addresses["session"], deployment.api_key) as client:
        loops: dict[str, Loop] = {
            title: functools.partial(closed_loop, client, way) for title, way in WAYS.items()
        }
        loops |= {each.name: each.closed_loop for each in rivals}
        for loop in loops.values():
            await loop(options.callers, 2)
        rounds: Rounds = {title: [] for title in loops}
        for _ in range(options.rounds):
            for title, loop in loops.items():
                rounds[title].append(await one_round(deployment, rivals, loop, options))
    return rounds


def report(rounds: Rounds, options: argparse.Namespace) -> None:
    medians = {
        title: {figure: statistics.median(result[figure] for result in results) for figure in results[0]}
        for title, results in rounds.items()
    }
    ours = medians["read-only tool"]
    print(f"Medians of {options.rounds} rounds, with {options.callers} callers unless it says one")
    print(" " * 20, *(f"{title:>15}" for title in medians))
    for figure in ours:
        print(f"{figure:20}", *(f"{figures[figure]:15.2f}" for figures in medians.values()))
    ratios = {
        "throughput_vs_best_peer": ours[THROUGHPUT] / max(medians[name][THROUGHPUT] for name in PEERS),
        "latency_vs_langgraph": ours[LATENCY] / medians["langgraph"][LATENCY],
    }
    print(json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    with four_processes() as deployment, ExitStack() as stack:
        rivals = [stack.enter_context(rival(name, deployment.database_url)) for name in PEERS]
        rounds = uvloop.run(measure(deployment, rivals, options))
    report(rounds, options)


if __name__ == "__main__":
    main()
