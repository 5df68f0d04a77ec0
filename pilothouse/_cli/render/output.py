"""Writes to the terminal: results to stdout, and notices about them to stderr.

Text from users, models and tools is escaped, so that it cannot act on the terminal.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, TextIO

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from pilothouse._common.redaction import redact

if TYPE_CHECKING:
    from rich.console import RenderableType

# Control characters but for tab and newline, those that reorder or break a line, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ERASE_LINE = "\r\x1b[2K"
_BAR_WIDTH = 24


class Output:
    def __init__(self) -> None:
        # A person can be told to disregard streamed text, but a program cannot, so only a terminal gets it.
        self.is_terminal = sys.stdout.isatty()
        self._in_line = False
        self._has_status = False

    def stream(self, text: str) -> None:
        """A piece of an answer."""
        if text:
            self._write(sys.stdout, escape_controls(text))
            self._in_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._in_line:
            self.stream("\n")

    def line(self, text: str = "", style: str = "") -> None:
        self._print(sys.stdout, text, style)

    def table(
        self,
        headings: Sequence[str],
        rows: Iterable[Sequence[str | int]],
        *,
        unwrapped: int = 0,
        fold: bool = False,
    ) -> None:
        """The first `unwrapped` columns stay on one line, and `fold` breaks long words in the others.

        A column of integers is aligned to the right.
        """
        from rich.table import Table

        table = Table(*map(escape_controls, headings), box=None, pad_edge=False)
        for row in rows:
            table.add_row(*(escape_controls(str(cell)) for cell in row))
            for column, cell in zip(table.columns, row, strict=False):
                column.justify = "right" if isinstance(cell, int) else "left"
        for place, column in enumerate(table.columns):
            column.no_wrap, column.overflow = place < unwrapped, "fold" if fold else "ellipsis"
        self.end_line()
        self._write(sys.stdout, _render(sys.stdout, table))

    def json(self, value: object, indent: int | None = None) -> None:
        self._write(sys.stdout, json_text(value, indent) + "\n")

    def proto_json(self, message: Message) -> None:
        """For the judge's messages: with the proto's own field names, as System One has, and with zeros."""
        self.json(
            MessageToDict(
                message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
            )
        )

    def notice(self, text: str, style: str = "dim") -> None:
        self._print(sys.stderr, text, style)

    def error(self, text: str) -> None:
        self.notice("pilothouse: " + " ".join(redact(text).splitlines()), "red")

    def prompt(self, text: str) -> None:
        self.end_line()
        self._write(sys.stderr, text)

    def after_ctrl_c(self) -> None:
        """Moves past the ^C that the terminal echoed."""
        if sys.stderr.isatty() and not self._has_status and not (self._in_line and self.is_terminal):
            self._write(sys.stderr, "\n")

    def status(self, text: str) -> None:
        """Shown only on a terminal, and only until the next output."""
        if sys.stderr.isatty() and not self._in_line:
            from rich.console import Console
            from rich.text import Text

            line = Text(brief(text, 400), "dim")
            line.truncate(Console(stderr=True).width - 1, overflow="ellipsis")
            self._write(sys.stderr, _render(sys.stderr, line, soft_wrap=True).rstrip("\n"))
            self._has_status = bool(text)

    def _print(self, file: TextIO, text: str, style: str) -> None:
        self.end_line()
        if file.isatty():
            from rich.text import Text

            self._write(file, _render(file, Text(escape_controls(text), style), soft_wrap=True))
        else:
            self._write(file, escape_controls(text) + "\n")

    def _write(self, file: TextIO, text: str) -> None:
        if self._has_status:
            self._has_status = False
            self._write(sys.stderr, _ERASE_LINE)
        file.write(text)
        file.flush()


def _render(file: TextIO, content: "RenderableType", *, soft_wrap: bool = False) -> str:
    # rich is imported only where it is used, since plain text in a pipe does not need it.
    from rich.console import Console

    console = Console(file=file, width=None if file.isatty() else 1000, markup=False, emoji=False)
    with console.capture() as captured:
        console.print(content, soft_wrap=soft_wrap)
    return captured.get()


class Progress(Protocol):
    stage: str
    done: int
    total: int


class ProgressLine:
    """Shows the judge's progress: a line for each stage, and on a terminal a bar that moves."""

    def __init__(self, out: Output, heading: str = "") -> None:
        self._out = out
        self._heading = heading
        self._stages: set[str] = set()

    def __call__(self, progress: Progress) -> None:
        if self._heading and not self._stages:
            self._out.notice(self._heading)
        if progress.stage not in self._stages:
            self._stages.add(progress.stage)
            self._out.notice(f"{progress.stage[:1].upper()}{progress.stage[1:]}...")
        if progress.total:
            self._out.status(progress_bar(progress.done, progress.total))


def progress_bar(done: int, total: int) -> str:
    return f"[{'#' * (_BAR_WIDTH * done // total):.<{_BAR_WIDTH}}] {done:,} of {total:,}"


def escape_controls(text: str) -> str:
    """Spells out whatever could move the cursor, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: _spelt_out(found[0]), text.replace("\r\n", "\n"))


def escape_invisible(line: str) -> str:
    """Spells out every character that cannot be seen, for text that a person must approve."""
    return "".join(character if character.isprintable() else _spelt_out(character) for character in line)


def brief(text: str, limit: int = 100) -> str:
    line = escape_controls(" ".join(text.split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def json_text(value: object, indent: int | None = None) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _spelt_out(character: str) -> str:
    return character.encode("unicode_escape").decode()
