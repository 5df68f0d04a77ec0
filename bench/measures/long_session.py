"""The latency of a session's turn 200 against that of a first turn."""

import asyncio
import statistics

from bench.arena import Arena
from bench.measures.conversation import Conversation

SESSIONS = 5
# One sample a session would be noise, so the turns around the 200th are timed too.
TIMED = range(194, 207)


async def measure(arena: Arena) -> dict[str, float]:
    async with arena.deployment() as deployment, deployment.client() as client:
        sessions = [Conversation(client) for _ in range(SESSIONS)]
        for _ in range(1, TIMED.start):
            await asyncio.gather(*(session.take_turn() for session in sessions))
        first, late = [], []
        for _ in TIMED:
            for session in sessions:
                # Made beforehand, so that both turns take the same calls.
                first.append(await Conversation(client, await client.create_session("instant")).take_turn())
                late.append(await session.take_turn())
    return {
        "turn_1_ms": statistics.median(first),
        "turn_200_ms": statistics.median(late),
        "samples": len(late),
    }
