"""Measures Pilothouse beside LangGraph and DBOS. docs/performance.md has the method."""

import argparse
import json
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import uvloop

from bench.arena import OURS, Arena, Settings, open_arena
from bench.measures import (
    cold_start,
    forms,
    idle,
    judge,
    long_session,
    machine,
    pauses,
    reference_turn,
    relay,
    storage,
    streaming,
)
from bench.report import saved
from bench.report.tables import tables
from bench.report.targets import ratios

Part = Callable[[Arena], Awaitable[object]]
COMPARED: dict[str, Part] = {
    "turns": reference_turn.in_process,
    "http": reference_turn.behind_http,
    "pauses": pauses.measure,
    "storage": storage.measure,
    "cold": cold_start.measure,
}
OURS_ALONE: dict[str, Part] = {
    "embedded": reference_turn.embedded,
    "long": long_session.measure,
    "streaming": streaming.measure,
    "judge": judge.measure,
    "relay": relay.measure,
    # Last, since the server is still writing it out afterwards.
    "idle": idle.measure,
}
PARTS: dict[str, Part] = {**COMPARED, **OURS_ALONE, "forms": forms.measure}
SYSTEMS = {name.lower(): name for name in Settings().systems}
NUMBERS = ("callers", "rounds", "seconds", "turns_seconds", "stored_turns", "idle_sessions", "streams")


def parse(arguments: Sequence[str]) -> tuple[Settings, list[str], Path]:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="the systems to run")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all but forms")
    parser.add_argument("--results", type=Path, default=saved.FOLDER, help="the folder to save figures in")
    for name in NUMBERS:
        default = getattr(Settings(), name)
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=type(default), default=default, help=f"{default:g}"
        )
    options = parser.parse_args(arguments)
    numbers = {name: getattr(options, name) for name in NUMBERS}
    if min(numbers.values()) <= 0 or options.callers % 2:
        parser.error("numbers must be positive, and --callers even, since two processes share them")
    systems = tuple(name for key, name in SYSTEMS.items() if key in options.only)
    parts = options.parts or [*COMPARED, *(OURS_ALONE if OURS in systems else ())]
    return Settings(systems, **numbers), parts, options.results


async def measure(settings: Settings, parts: Sequence[str], folder: Path) -> saved.Results:
    with open_arena(settings) as arena:
        results = {"machine": await machine.describe(arena)}
        saved.save(folder, "machine", results["machine"])
        for part in parts:
            started = time.perf_counter()
            results[part] = await PARTS[part](arena)
            saved.save(folder, part, results[part])
            print(f"{part} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return results


def main() -> None:
    results = uvloop.run(measure(*parse(sys.argv[1:])))
    for name, text in tables(results).items():
        print(f"## {name}\n\n{text}\n")
    print(json.dumps(ratios(results)))


if __name__ == "__main__":
    main()
