"""Times each read at two sizes, beside the size of what it returns.

A read scales well if its ratio of times is no higher than its ratio of bytes, or is about 1.
docs/performance.md sums up the results.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack

import uvloop

from bench.reads import cases
from bench.reads.cases import Reads
from bench.reads.server import STORES, serving
from bench.report.markdown import Cell, table
from tests.support.servers import postgres_server

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 25
_SECONDS_A_READ = 1

# By read: the milliseconds at each size, and the ratio of the bytes.
Figures = dict[str, tuple[float, float, float]]


async def compare(small: Reads, large: Reads) -> Figures:
    """The two sizes take turns, and each time is a median."""
    figures: Figures = {}
    for name in small:
        times: tuple[list[float], list[float]] = ([], [])
        sizes, ends_at = [0, 0], time.perf_counter() + _SECONDS_A_READ
        while len(times[0]) < (_MOST_ROUNDS if time.perf_counter() < ends_at else _LEAST_ROUNDS):
            for side, reads in enumerate((small, large)):
                started = time.perf_counter()
                sizes[side] = await reads[name]()
                times[side].append(1000 * (time.perf_counter() - started))
        figures[name] = (statistics.median(times[0]), statistics.median(times[1]), sizes[1] / sizes[0])
    return figures


async def measure(postgres: str | None, steps: int, sessions: int) -> dict[str, Figures]:
    """By title. The sizes are the smaller ones, and the larger are ten times as much."""
    parts = {}
    if steps:
        async with serving(postgres) as server:
            for shape, longest in (
                (f"in turns of {cases.SHORT_TURN}", cases.SHORT_TURN),
                ("in one turn", 10 * steps),
            ):
                both = [await cases.of_a_session(server, n, min(n, longest)) for n in (steps, 10 * steps)]
                parts[f"{steps:,} and {10 * steps:,} steps, {shape}"] = await compare(*both)
    if sessions:
        async with serving(postgres) as few, serving(postgres) as many:
            both = [
                await cases.of_many_sessions(few, sessions),
                await cases.of_many_sessions(many, 10 * sessions),
            ]
            parts[f"{sessions:,} and {10 * sessions:,} sessions"] = await compare(*both)
    return parts


def tables(by_store: dict[str, dict[str, Figures]]) -> str:
    made = []
    for title, first in next(iter(by_store.values())).items():
        headings = [title, "Bytes, ratio"]
        rows: dict[str, list[Cell]] = {name: [name, job] for name, (_, _, job) in first.items()}
        for store, parts in by_store.items():
            headings += [f"{store}: time, ratio", "ms, smaller", "ms, larger"]
            for name, (small, large, _) in parts[title].items():
                rows[name] += [large / small, small, large]
        made.append(table(headings, rows.values()))
    return "\n\n".join(made)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-reads", description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES))
    parser.add_argument("--steps", type=int, default=300, help="of the smaller session; 0 leaves these out")
    parser.add_argument("--sessions", type=int, default=1000, help="of the smaller store; 0 leaves these out")
    options = parser.parse_args()
    if not (options.steps == 0 or cases.SHORT_TURN <= options.steps <= 1000) or options.sessions in range(
        1, 10
    ):
        parser.error(f"give {cases.SHORT_TURN} to 1,000 steps and at least 10 sessions, or 0")
    by_store = {}
    for store in options.stores:
        started = time.perf_counter()
        with ExitStack() as stack:
            postgres = stack.enter_context(postgres_server()) if store == "postgres" else None
            by_store[STORES[store]] = uvloop.run(measure(postgres, options.steps, options.sessions))
        print(f"{store} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    print(tables(by_store))


if __name__ == "__main__":
    main()
