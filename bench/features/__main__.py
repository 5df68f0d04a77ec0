"""Times hosted agents, workflows, the test harness and replays, each on a small and a large input.

docs/performance.md has the results.
"""

import argparse
import contextlib
import tempfile

import uvloop

from bench.features import harness, hosted, replays, timers, workflows

PARTS = {"hosted": hosted, "workflows": workflows, "harness": harness, "replays": replays, "timers": timers}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-features", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(uvloop.run(PARTS[name].measure()), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
