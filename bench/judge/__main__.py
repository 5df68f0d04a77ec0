"""Measures the judge against its targets: `make eval DATA=FOLDER ARGS="[ROW...]"`."""

import argparse
import asyncio
import json
from collections.abc import Mapping
from pathlib import Path

from bench.judge.figure import draw
from bench.judge.table import ROWS, Figures
from pilothouse.errors import Refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of labelled sets, which most rows need")
    parser.add_argument("rows", nargs="*", help=f"all by default; a prefix of any of: {', '.join(ROWS)}")
    parser.add_argument("--figure", type=Path, help="draw the results in this image file")
    parser.add_argument("--results", type=Path, help="a JSON file that gathers the figures of several runs")
    parser.add_argument("--missing", action="store_true", help="skip the rows that --results has")
    arguments = parser.parse_intermixed_args()
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}")
    for prefix in arguments.rows:
        if not any(name.startswith(prefix) for name in ROWS):
            parser.error(f"there is no row {prefix!r}; choose from {', '.join(ROWS)}")
    store = arguments.results
    results = json.loads(store.read_bytes()) if store and store.exists() else {}
    print("| Row | Figure | Target | Measured | |\n|---|---|---|---|---|")
    for name, row in ROWS.items():
        if not name.startswith(tuple(arguments.rows) or ""):
            continue
        if not (arguments.missing and name in results):
            if row.needs_data and not arguments.data:
                print(f"| {name} | | | not measured: set DATA to the folder of labelled sets | |", flush=True)
                continue
            try:
                results[name] = asyncio.run(row.measure(arguments.data))
            except (Refused, FileNotFoundError) as reason:
                print(f"| {name} | | | not measured: {reason} | |", flush=True)
                continue
        _print_row(name, results[name])
        if store:
            store.write_text(json.dumps(results, indent=1))
    _print_other_figures(results)
    if arguments.figure:
        draw(results, arguments.figure)


def _print_row(name: str, figures: Figures) -> None:
    for target in ROWS[name].targets:
        wanted = f"{target.relation} {target.bound:{target.format}}"
        measured = f"{figures[target.figure]:{target.format}}"
        verdict = "met" if target.is_met(figures) else "**missed**"
        print(
            f"| {name} | {target.figure.replace('_', ' ')} | {wanted} | {measured} | {verdict} |", flush=True
        )


def _print_other_figures(results: Mapping[str, Figures]) -> None:
    print()
    for name, figures in results.items():
        shown = {target.figure for target in ROWS[name].targets}
        others = [
            f"{figure} {round(value, 3):,}"
            for figure, value in figures.items()
            if figure not in shown and isinstance(value, int | float)
        ]
        if others:
            print(f"{name}: {', '.join(others)}")


if __name__ == "__main__":
    main()
