"""Writes the saved results into docs/performance.md, and draws its plot."""

import sys

from bench.deployment import ROOT
from bench.report import saved
from bench.report.page import filled, places
from bench.report.plot import draw
from bench.report.tables import tables
from bench.report.targets import TARGETS

PAGE = ROOT / "docs/performance.md"
PLOT = "![Throughput, latency and stored bytes of the three systems](performance.png)"

results = saved.load(saved.FOLDER)
page, made = PAGE.read_text("utf-8"), tables(results) | {"plot": PLOT}
missing = [name for name in places(page) if name not in made]
missing += [target.title for target in TARGETS if target.measured(results) is None]
if missing:
    sys.exit(f"the saved results lack {'; '.join(missing)}. Run `make bench` with every system")
PAGE.write_text(filled(page, made), "utf-8")
draw(results, PAGE.with_suffix(".png"))
