"""The delay from a provider's chunk to a viewer, while many sessions stream and each has a viewer."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import NamedTuple

import numpy as np

from bench.arena import Arena
from bench.ticking import CHUNKS_PER_SECOND
from bench.workload import WrongResult
from pilothouse import AsyncClient


class Seen(NamedTuple):
    due: float
    at: float


async def measure(arena: Arena) -> dict[str, dict[str, float]]:
    most, seconds = arena.settings.streams, arena.settings.seconds
    async with arena.deployment() as deployment, deployment.client() as client:
        return {
            str(streams): await _streams(client, streams, round(duration * CHUNKS_PER_SECOND))
            for streams, duration in ((max(1, most // 10), seconds), (most, 3 * seconds))
        }


async def _streams(client: AsyncClient, streams: int, chunks: int) -> dict[str, float]:
    sessions = await asyncio.gather(*(client.create_session("ticking") for _ in range(streams)))
    views = await asyncio.gather(*(_view(client, session, chunks) for session in sessions))
    p50, p99 = np.percentile(delays_while_all_stream(views), [50, 99]) * 1000
    return {
        "p50_ms": p50,
        "p99_ms": p99,
        "joining_ms": 1000 * max(view[0].at - view[0].due for view in views),
    }


async def _view(client: AsyncClient, session_id: str, chunks: int) -> list[Seen]:
    submitting = asyncio.create_task(client.submit(session_id, str(chunks)))
    seen: list[Seen] = []
    async with aclosing(client.watch(session_id)) as events:
        async for event in events:
            now = time.monotonic()
            seen += (Seen(float(due), now) for due in event.assistant_chunk.text.split())
            if event.WhichOneof("body") in ("turn_end", "turn_hold"):
                break
    await submitting
    check_every_chunk_came(seen, chunks)
    return seen


def check_every_chunk_came(seen: Sequence[Seen], chunks: int) -> None:
    dues = [each.due for each in seen]
    if len(dues) != chunks or dues != sorted(set(dues)):
        raise WrongResult(f"a viewer got {len(dues)} chunks of {chunks}, or got them out of order")


def delays_while_all_stream(views: Sequence[Sequence[Seen]]) -> list[float]:
    """From when the last viewer has joined, until the first session has ended."""
    start, end = max(view[0].at for view in views), min(view[-1].due for view in views)
    if start > end:
        raise WrongResult("the sessions never streamed all at once; raise --seconds")
    return [each.at - each.due for view in views for each in view if start <= each.due <= end]
