"""The lines of the reference turn: the model in process, the model behind HTTP, and the embedded mode."""

from bench.arena import EMBEDDED, OURS, Arena
from bench.measures.rounds import Figures, Line, alternate, lines_of

WITH_EFFECTS = "Pilothouse, side effects"


async def in_process(arena: Arena) -> dict[str, Figures]:
    async with arena.everyone() as contenders:
        lines = lines_of(contenders, "instant")
        if ours := lines.get(OURS):
            lines = {OURS: ours, WITH_EFFECTS: Line(ours.contender, "effects")} | lines
        return await alternate(arena, lines)


async def behind_http(arena: Arena) -> dict[str, Figures]:
    async with arena.everyone() as contenders:
        return await alternate(arena, lines_of(contenders, "http"))


async def embedded(arena: Arena) -> dict[str, Figures]:
    async with arena.fresh(EMBEDDED) as contender:
        return await alternate(arena, {EMBEDDED: Line(contender, "instant")})
