"""Draws the comparison with the peers."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.arena import DBOS, LANGGRAPH, OURS
from bench.report.markdown import number
from bench.report.saved import Results

_COLOURS = {OURS: "tab:blue", LANGGRAPH: "tab:gray", DBOS: "tan"}
_PANELS = [
    ("turns", "turns_per_second", "Turns a second (more is better)"),
    ("http", "turns_per_second", "Turns a second, model behind HTTP"),
    ("turns", "p50_ms", "p50 ms of a turn, one caller (less is better)"),
    ("storage", "bytes", "Bytes stored a turn (less is better)"),
]


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    for axes, (part, name, title) in zip(figure.subplots(2, 2).flat, _PANELS, strict=True):
        values = {line: figures[name] for line, figures in results[part].items() if name in figures}
        colours = [_COLOURS[line.partition(",")[0]] for line in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, [number(value) for value in values.values()], padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
