"""Bytes that a turn adds to each system's database."""

from typing import Any

from bench import postgres
from bench.arena import DEFAULT_CHANNEL, DEFAULT_CHANNEL_FORM, LANGGRAPH, Arena
from bench.callers.loops import Load
from bench.contender import Contender
from bench.stream import stream_state


async def measure(arena: Arena) -> dict[str, Any]:
    lines = {name: (name, {}) for name in arena.settings.systems}
    if LANGGRAPH in lines:
        lines[DEFAULT_CHANNEL] = (LANGGRAPH, DEFAULT_CHANNEL_FORM)
    results = {}
    for title, (name, form) in lines.items():
        async with arena.fresh(name, form=form) as contender:
            results[title] = await _growth(contender, arena.settings.callers, arena.settings.stored_turns)
    return results


async def _growth(contender: Contender, callers: int, turns: int) -> dict[str, Any]:
    url = contender.database_url
    # The first rows bring each table's and index's first pages, which are no cost of a turn.
    first = len(await contender.run(Load("instant", 4, turns=8)))
    postgres.compact(url)
    before = postgres.table_bytes(url)
    turns = len(await contender.run(Load("instant", callers, turns=turns)))
    await contender.check()
    as_written = postgres.table_bytes(url)
    postgres.compact(url)
    tables = {name: (size - before[name]) / turns for name, size in postgres.table_bytes(url).items()}
    figures = {
        "bytes": sum(tables.values()),
        "bytes_as_written": (sum(as_written.values()) - sum(before.values())) / turns,
        "tables": {name: size for name, size in tables.items() if size},
    }
    if contender.deployment:
        figures["jetstream_bytes"] = (await stream_state(contender.deployment.nats_url)).bytes / (
            first + turns
        )
    return figures
