"""Draws an evaluation: its reliability diagram, and its error against its coverage.

SVG is written here. PNG and PDF need matplotlib, which is large, so only the `plot` extra installs it.
"""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from pilothouse._cli.render.listings import answerers
from pilothouse._cli.render.output import brief, escape_invisible
from pilothouse.errors import invalid
from pilothouse.v1 import judge_pb2 as pb

_SUFFIXES = (".png", ".svg", ".pdf")
# In the SVG's pixels.
_WIDTH, _HEIGHT, _TOP, _CHART_WIDTH, _CHART_HEIGHT = 900, 470, 104, 340, 300
_BLUE, _GREY = "#1f66b4", "#5f6b7a"


@dataclass(frozen=True)
class _Chart:
    title: str
    x_label: str
    y_label: str
    # Each is x, y and a label. Both axes are percentages from 0, and x ends at 100%.
    points: Sequence[tuple[float, float, str]]
    y_max: float = 1
    has_diagonal: bool = False


def check_destination(path: Path) -> None:
    """Call it before the evaluation, which may take long."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise invalid(f"cannot draw {path}", f"end its name with one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise invalid(f"cannot draw {path}, since {path.parent} is not a folder", "create it")
    if suffix != ".svg" and not importlib.util.find_spec("matplotlib"):
        raise invalid(
            f"cannot draw {path}, since {suffix[1:].upper()} needs matplotlib",
            'end its name with .svg, or run `pip install ".[plot]"` in your checkout of Pilothouse',
        )


def draw(evaluation: pb.Evaluation, path: Path) -> None:
    quality, charts = evaluation.quality, _charts(evaluation)
    title = f"{quality.rows:,} rows: accuracy {quality.accuracy:.1%}, ECE {quality.ece:.3f}"
    if path.suffix.lower() == ".svg":
        subtitle = brief(f"Answered by {answerers(evaluation.answered_by)}") if evaluation.answered_by else ""
        path.write_text("\n".join(_svg(title, subtitle, charts)) + "\n", "utf-8")
    else:
        _draw_with_matplotlib(title, charts, path)


def _charts(evaluation: pb.Evaluation) -> list[_Chart]:
    bins = [(each.probability, each.accuracy, f"{each.rows:,}") for each in evaluation.reliability]
    # Thresholds that come to the same point are shown as the lowest of them.
    thresholds = {
        (each.coverage, each.error): each.threshold for each in reversed(evaluation.coverage) if each.coverage
    }
    worst = max((error for _, error in thresholds), default=0)
    return [
        _Chart("Reliability, with each bin's rows", "Probability of the answer", "Accuracy", bins, 1, True),
        _Chart(
            "Error and coverage, by threshold",
            "Rows answered",
            "Error among them",
            [(*point, f"{threshold:g}") for point, threshold in thresholds.items()],
            next((top for top in (0.05, 0.1, 0.25, 0.5) if worst <= top), 1),
        ),
    ]


def _svg(title: str, subtitle: str, charts: Sequence[_Chart]) -> Iterator[str]:
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" font-family="sans-serif" font-size="12" fill="{_GREY}">'
    )
    yield f"<title>{title}</title>"
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield _text(_WIDTH / 2, 30, title, 'font-size="18" font-weight="bold" fill="black"')
    yield _text(_WIDTH / 2, 51, subtitle)
    for place, chart in enumerate(charts):
        yield f'<g transform="translate({80 + place * (_CHART_WIDTH + 100)} {_TOP})">'
        yield from _svg_chart(chart)
        yield "</g>"
    yield "</svg>"


def _svg_chart(chart: _Chart) -> Iterator[str]:
    width, height = _CHART_WIDTH, _CHART_HEIGHT
    yield _text(width / 2, -24, chart.title, 'font-size="14" fill="black"')
    yield _text(width / 2, height + 44, chart.x_label, 'font-size="13"')
    yield _text(-height / 2, -50, chart.y_label, 'font-size="13" transform="rotate(-90)"')
    for share in (step / 5 for step in range(6)):
        x, y = share * width, (1 - share) * height
        yield f'<path d="M{x:.1f} 0V{height}M0 {y:.1f}H{width}" stroke="#e3e7ec" fill="none"/>'
        yield _text(x, height + 20, f"{share:.0%}")
        yield _text(-10, y + 4, f"{share * chart.y_max:.0%}", anchor="end")
    yield f'<path d="M0 0V{height}H{width}" stroke="{_GREY}" fill="none"/>'
    if chart.has_diagonal:
        dashed = f'stroke="{_GREY}" stroke-dasharray="5 4"'
        yield f'<path d="M0 {height}L{width} 0M12 18h26" {dashed}/>'
        yield _text(44, 22, "Calibrated", anchor="start")
    points = [(x * width, (1 - y / chart.y_max) * height, label) for x, y, label in chart.points]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y, _ in points)
    yield f'<polyline points="{line}" stroke="{_BLUE}" stroke-width="2" fill="none"/>'
    labelled: list[tuple[float, float]] = []
    for x, y, label in points:
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{_BLUE}"><title>{label}</title></circle>'
        # A label that would overlap another is left to the point's tooltip.
        if all(abs(x - other_x) > 30 or abs(y - other_y) > 12 for other_x, other_y in labelled):
            labelled.append((x, y))
            yield _text(x - 5, y - 8, label, f'font-size="11" fill="{_BLUE}"', anchor="end")


def _text(x: float, y: float, text: str, style: str = "", *, anchor: str = "middle") -> str:
    content = escape(escape_invisible(text))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{content}</text>'


def _draw_with_matplotlib(title: str, charts: Sequence[_Chart], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    figure.suptitle(title)
    for place, chart in enumerate(charts, 1):
        axes = figure.add_subplot(1, len(charts), place)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label, xlim=(0, 1), ylim=(0, chart.y_max))
        axes.set_title(chart.title, fontsize=10, pad=14)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.plot([x for x, _, _ in chart.points], [y for _, y, _ in chart.points], "o-", clip_on=False)
        for x, y, label in chart.points:
            axes.annotate(label, (x, y), (-4, 5), textcoords="offset points", fontsize=8, ha="right")
        if chart.has_diagonal:
            axes.plot([0, 1], [0, 1], "--", color="grey", label="Calibrated")
            axes.legend(loc="upper left")
    figure.savefig(path, dpi=150)
