"""Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

Cell = str | float | None


def number(value: float) -> str:
    """To about three digits."""
    decimals = 0 if value >= 100 or value == 0 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    lines = [_line(headings), "|" + "---|" * len(headings), *map(_line, rows)]
    return "\n".join(lines)


def by_line(corner: str, lines: Mapping[str, Mapping[str, float]], columns: Mapping[str, str]) -> str:
    """A row for each line, and a column for each of these figures."""
    rows = ([title, *map(figures.get, columns)] for title, figures in lines.items())
    return table([corner, *columns.values()], rows)


def _line(cells: Sequence[Cell]) -> str:
    texts = (cell if isinstance(cell, str) else "" if cell is None else number(cell) for cell in cells)
    return f"| {' | '.join(texts)} |"
