"""How fast the one relay drains a backlog, which is the most that it can keep up with."""

import asyncio
import time

from bench.arena import Arena
from bench.measures.clones import clone, real_sessions
from bench.postgres import query
from bench.stream import stream_state, until_relayed
from bench.usage import cpu_seconds
from bench.workload import WrongResult

_TURNS = 4000


async def measure(arena: Arena) -> dict[str, float]:
    async with arena.deployment() as deployment, deployment.client() as client:
        url = deployment.database_url
        clones = await clone(url, await real_sessions(deployment, client), _TURNS)
        published = (await stream_state(deployment.nats_url)).messages
        owed = "SELECT session_id, last_seq FROM commits WHERE session_id = ANY(%s)"
        query(url, f"INSERT INTO outbox {owed}", list(clones))
        cpu = cpu_seconds(deployment.process_ids)["session"]
        # Nothing told the relay, so the clock waits for its next look.
        while (await stream_state(deployment.nats_url)).messages == published:
            await asyncio.sleep(0.01)
        started = time.perf_counter()
        await until_relayed(url)
        elapsed, cpu = time.perf_counter() - started, cpu_seconds(deployment.process_ids)["session"] - cpu
        if (sent := (await stream_state(deployment.nats_url)).messages - published) < _TURNS:
            raise WrongResult(f"the relay sent {sent} messages for {_TURNS} sessions")
    return {"turns_per_second": _TURNS / elapsed, "cpu_ms": cpu * 1000 / _TURNS}
