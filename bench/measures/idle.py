"""Two deployments side by side, one with many idle sessions: latency, memory, and what each does at rest."""

import asyncio
import random
import statistics
from collections.abc import Mapping
from typing import Any

from bench import postgres
from bench.arena import Arena
from bench.deployment import Deployment
from bench.measures.clones import check_clone, clone, real_sessions
from bench.measures.conversation import Conversation
from bench.usage import cpu_seconds, resident_megabytes

_TIMED_TURNS = 100
_WOKEN = 10
# PostgreSQL may report an idle connection's reads this late.
_REPORT_SECONDS = 10


async def measure(arena: Arena) -> dict[str, Any]:
    async with (
        arena.deployment() as empty,
        arena.deployment() as full,
        empty.client() as empty_client,
        full.client() as full_client,
    ):
        sides = {"empty": empty, "full": full}
        await real_sessions(empty, empty_client)
        originals = await real_sessions(full, full_client)
        reported = asyncio.create_task(asyncio.sleep(_REPORT_SECONDS))
        clones = await clone(full.database_url, originals, arena.settings.idle_sessions)
        for deployment in sides.values():
            postgres.query(deployment.database_url, "VACUUM ANALYZE")
        postgres.query(arena.server_url, "CHECKPOINT")
        await reported
        results = await _at_rest(sides, 2 * arena.settings.seconds)
        timed = [
            [await Conversation(client).take_turn() for client in (empty_client, full_client)]
            for _ in range(_TIMED_TURNS)
        ]
        for (side, deployment), times in zip(sides.items(), zip(*timed, strict=True), strict=True):
            memory = resident_megabytes(deployment.process_ids)
            results[side] |= {
                "p50_ms": statistics.median(times),
                "runner_megabytes": memory["runner"],
                "session_megabytes": memory["session"],
            }
        for session_id in random.sample(list(clones), _WOKEN):
            await check_clone(full_client, session_id, clones[session_id])
    return results


async def _at_rest(sides: Mapping[str, Deployment], seconds: float) -> dict[str, dict[str, float]]:
    def counters(deployment: Deployment) -> tuple[int, float]:
        return postgres.rows_read(deployment.database_url), sum(cpu_seconds(deployment.process_ids).values())

    before = {side: counters(deployment) for side, deployment in sides.items()}
    await asyncio.sleep(seconds)
    results = {}
    for side, deployment in sides.items():
        rows, cpu = (now - then for now, then in zip(counters(deployment), before[side], strict=True))
        results[side] = {"rows_read_per_second": rows / seconds, "cpu_ms_per_second": cpu * 1000 / seconds}
    for side, deployment in sides.items():
        [(results[side]["sessions"],)] = postgres.query(
            deployment.database_url, "SELECT count(*) FROM sessions"
        )
    return results
