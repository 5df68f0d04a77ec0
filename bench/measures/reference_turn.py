"""The lines of the reference turn: the model in process, the model behind HTTP, and the embedded mode."""

from contextlib import AsyncExitStack

from bench.arena import (
    BUSY_LANGGRAPH_FORM,
    DEFAULT_CHANNEL,
    DEFAULT_CHANNEL_FORM,
    EMBEDDED,
    LANGGRAPH,
    OURS,
    Arena,
)
from bench.measures.rounds import Figures, Line, alternate, lines_of
from bench.workload import WrongResult

WITH_EFFECTS = "Pilothouse, side effects"


async def in_process(arena: Arena) -> dict[str, Figures]:
    async with arena.everyone() as contenders, AsyncExitStack() as stack:
        lines = lines_of(contenders, "instant") | await _busy_langgraph(arena, stack, "instant")
        if LANGGRAPH in lines:
            default = await stack.enter_async_context(arena.fresh(LANGGRAPH, form=DEFAULT_CHANNEL_FORM))
            lines[DEFAULT_CHANNEL] = Line(default, "instant")
        if ours := lines.get(OURS):
            lines = {OURS: ours, WITH_EFFECTS: Line(ours.contender, "effects")} | lines
        results = await alternate(arena, lines, arena.settings.turns_seconds)
    for title, commits in ((OURS, 7), (WITH_EFFECTS, 9)):
        if title in results and (made := results[title]["transactions_alone"]) < commits:
            raise WrongResult(f"{title} made {made:.1f} transactions a turn, where its steps need {commits}")
    return results


async def behind_http(arena: Arena) -> dict[str, Figures]:
    async with arena.everyone() as contenders, AsyncExitStack() as stack:
        lines = lines_of(contenders, "http") | await _busy_langgraph(arena, stack, "http")
        return await alternate(arena, lines, arena.settings.seconds)


async def _busy_langgraph(arena: Arena, stack: AsyncExitStack, kind: str) -> dict[str, Line]:
    if LANGGRAPH not in arena.settings.systems:
        return {}
    busy = await stack.enter_async_context(arena.fresh(LANGGRAPH, 2, BUSY_LANGGRAPH_FORM))
    return {f"{LANGGRAPH}, two processes": Line(busy, kind)}


async def embedded(arena: Arena) -> dict[str, Figures]:
    async with arena.fresh(EMBEDDED) as contender:
        return await alternate(arena, {EMBEDDED: Line(contender, "instant")}, arena.settings.seconds)
