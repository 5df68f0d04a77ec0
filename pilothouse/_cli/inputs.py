"""Reads what a user gives a command: a request's options, files, and stdin without blocking the loop."""

import asyncio
import contextlib
import enum
import functools
import os
import termios
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol, TextIO, TypeVar

from typer import Option

from pilothouse._cli.options import Encoding
from pilothouse._cli.render.output import Output
from pilothouse._common.decoding import UTF8, NotText, UnknownEncoding, decode, plain_line_ends, text_stream
from pilothouse._common.limits import KIB, MAX_INPUT_BYTES
from pilothouse._common.strict_json import read_json
from pilothouse._common.tasks import on_daemon_thread
from pilothouse.errors import ConfigError, Refused, invalid

T = TypeVar("T")
_GIVE_ENCODING = "save it as UTF-8, or pass --encoding, such as cp1252"
_PANEL = "With the request"


@dataclass(frozen=True)
class RequestOptions:
    """The options that go with a request."""

    context: Annotated[
        str | None,
        Option(
            metavar="JSON|FILE",
            help='Facts for the agent, as a JSON object such as {"customer": "c_17"}.',
            rich_help_panel=_PANEL,
        ),
    ] = None
    images: Annotated[
        list[str] | None,
        Option(
            "--image",
            metavar="FILE",
            help="Attach a PNG, JPEG, GIF or WebP. Repeat the option for more.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    answer_schema: Annotated[
        str | None,
        Option(metavar="JSON|FILE", help="A JSON Schema that the answer must fit.", rich_help_panel=_PANEL),
    ] = None
    request: Annotated[
        str | None,
        Option(
            metavar="JSON|FILE",
            help="Send a JSON request instead of text; - reads stdin.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    batch: Annotated[
        bool,
        Option(
            "--batch",
            help="Run at low priority: other turns go first for a runner or a busy model.",
            rich_help_panel=_PANEL,
        ),
    ] = False
    encoding: Encoding = UTF8

    async def read(self) -> dict[str, Any]:
        """The arguments of `submit`, checked as far as they can be before there is a session."""
        from pilothouse.client._encoding import attachments

        given: dict[str, Any] = {"images": attachments(self.images or [])}
        if self.batch:
            given["priority"] = "batch"
        if self.context is not None:
            given["context"] = json_object("--context", self.context, self.encoding)
        if self.answer_schema is not None:
            given["answer_schema"] = _schema(self.answer_schema, self.encoding)
        if self.request is not None:
            request = await text_or_stdin(self.request, self.encoding)
            given["request"] = json_object("--request", request, self.encoding, inline=self.request == "-")
        return given

    async def with_text(self, text: str | None) -> dict[str, Any]:
        if self.request is None:
            if text is None:
                raise invalid("there is no request", "give some text, - to read it from stdin, or --request")
            return await self.read() | {"text": await message_from(text, self.encoding)}
        if text is not None:
            raise invalid("--request stands in for the text", "give only one of them")
        return await self.read()


@dataclass(frozen=True)
class OwnerOptions:
    """The options that say whose a new session is."""

    user: Annotated[
        str | None, Option("--user", metavar="USER", help="The user whose session it is, if it is new.")
    ] = None
    metadata: Annotated[
        str | None, Option(metavar="JSON|FILE", help="A new session's metadata, as a JSON object.")
    ] = None

    def read(self) -> dict[str, Any]:
        """The arguments of `create_session`."""
        metadata = None if self.metadata is None else json_object("--metadata", self.metadata)
        return {"user": self.user, "metadata": metadata}


def json_object(option: str, argument: str, encoding: str = UTF8, *, inline: bool = False) -> dict[str, Any]:
    """The argument is the JSON itself, or names a file that holds it."""
    inline = inline or argument.lstrip()[:1] in ("{", "[", "")
    source = option if inline else f"{option} {argument}"
    try:
        document = read_json(argument.encode() if inline else _contents(source, argument, encoding))
    except UnicodeError:
        raise invalid(f"{source} is not UTF-8", "give it as that") from None
    except ValueError as error:
        way_out = "give plain JSON, with no comment, code fence or trailing comma"
        quoting = ", and check the shell's quoting" if inline else ""
        raise invalid(f"cannot use {source}: {error}", way_out + quoting) from None
    if not isinstance(document, dict):
        raise invalid(f"{source} is not a JSON object", "write one, in braces")
    return document


def _contents(source: str, path: str, encoding: str) -> bytes:
    with reading(source[:200], "name a file, or write a JSON object in single quotes"):
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
        if len(data) > MAX_INPUT_BYTES:
            raise invalid(f"{source} is over {MAX_INPUT_BYTES // KIB} KiB", "give a smaller one")
        text = decode(data, encoding)
    if not text.strip():
        raise invalid(f"{source} is empty", "write a JSON object in it")
    return text.encode()


def _schema(argument: str, encoding: str) -> dict[str, Any]:
    from pilothouse._common.schemas.checking import schema_of

    schema = json_object("--answer-schema", argument, encoding)
    if fault := schema_of(schema, "linear").fault_blocking():
        raise invalid(f"cannot use --answer-schema: {fault.cause}", "correct the schema")
    return schema


async def text_or_stdin(argument: str, encoding: str) -> str:
    return (await _read(lambda: _stdin(encoding).read())).rstrip("\n") if argument == "-" else argument


async def message_from(argument: str, encoding: str) -> str:
    text = await text_or_stdin(argument, encoding)
    if not text.strip():
        raise invalid("the text is blank", "give some text, or - to read it from stdin")
    return text


def file_text(path: Path, encoding: str = UTF8, way_out: str = _GIVE_ENCODING) -> str:
    """With plain line ends."""
    with reading(str(path), "check the path", way_out):
        return plain_line_ends(decode(path.read_bytes(), encoding))


@contextlib.contextmanager
def reading(source: str, if_unreadable: str, if_not_text: str = _GIVE_ENCODING) -> Iterator[None]:
    """Turns a failure to read or to decode into a refusal, which suggests the matching fix."""
    try:
        yield
    except OSError as error:
        raise invalid(f"cannot read {source}: {error.strerror}", if_unreadable) from None
    except NotText as error:
        raise invalid(f"{source} {error}", if_not_text) from None
    except UnknownEncoding as error:
        raise invalid(str(error), "use one such as utf-16 or cp1252") from None


class Purpose(enum.Enum):
    MESSAGE = enum.auto()
    STEER = enum.auto()
    ANSWER = enum.auto()


class CtrlC(Exception):
    """Ctrl-C as a key press, on a terminal in raw mode."""


class Keyboard(Protocol):
    # A person types as things happen. A pipe's lines were written beforehand.
    is_live: bool

    async def read(self, prompt: str, purpose: Purpose) -> str:
        """A line. It raises EOFError or CtrlC, and loses nothing when it is cancelled."""

    def typed_ahead(self) -> list[str]:
        """Removes and returns the lines typed before a question was asked, since they do not answer it."""


class LineReader:
    """A keyboard that reads stdin a line at a time, from a pipe or a terminal."""

    def __init__(self, out: Output, encoding: str = UTF8) -> None:
        self.is_live = os.isatty(0)
        self._out = out
        self._encoding = encoding
        self._reading: asyncio.Future[str] | None = None

    async def read(self, prompt: str, purpose: Purpose) -> str:
        if self.is_live and purpose is not Purpose.STEER:
            self._out.prompt(prompt)
        self._reading = self._reading or asyncio.create_task(_read(lambda: _stdin(self._encoding).readline()))
        try:
            line = await asyncio.shield(self._reading)
        except Refused as refused:
            # After a refusal a chat reads on, and would fail in the same way for ever.
            raise ConfigError(str(refused)) from None
        self._reading = None
        if not line:
            raise EOFError
        return line.removesuffix("\n")

    def typed_ahead(self) -> list[str]:
        if not self.is_live:
            return []
        termios.tcflush(0, termios.TCIFLUSH)
        if self._reading and self._reading.done():
            line, self._reading = self._reading.result().strip(), None
            return [line] if line else []
        return []


async def race(wanted: Awaitable[T], interruption: Awaitable[None]) -> T | None:
    """The result of `wanted`, or None if `interruption` finishes first. `wanted` wins a tie."""
    first, second = asyncio.ensure_future(wanted), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        return first.result() if first.done() else second.result()
    finally:
        first.cancel()
        second.cancel()
        await asyncio.gather(first, second, return_exceptions=True)


@functools.cache
def _stdin(encoding: str) -> TextIO:
    """Not sys.stdin: Python aborts at exit if a thread is still waiting on that."""
    return text_stream(functools.partial(os.read, 0), encoding, newline=None)


async def _read(read: Callable[[], str]) -> str:
    with reading("stdin", "check what is piped in"):
        return await on_daemon_thread(read, "stdin-reader")
