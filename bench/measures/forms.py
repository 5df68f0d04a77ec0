"""The reference turn in each way of setting up a peer, to find its best."""

from bench.arena import DBOS, LANGGRAPH, Arena
from bench.measures.rounds import Figures, alternate, lines_of

TRIED = {
    LANGGRAPH: [
        {"threaded": threaded, "savers": savers, "delta": delta}
        for threaded in (True, False)
        for savers, delta in ((1, False), (4, False), (1, True), (4, True), (16, True))
    ],
    DBOS: [
        {"threaded": threaded, "pool": pool, "pre_ping": pre_ping}
        for threaded in (True, False)
        for pool, pre_ping in ((20, True), (2, False), (4, False), (8, False), (20, False))
    ],
}


async def measure(arena: Arena) -> dict[str, Figures]:
    results = {}
    for name in arena.settings.peers:
        for form in TRIED[name]:
            title = f"{name} ({', '.join(f'{key}={value}' for key, value in form.items())})"
            async with arena.fresh(name, 2, form) as contender:
                results |= await alternate(
                    arena, lines_of({title: contender}, "instant"), arena.settings.seconds
                )
    return results
