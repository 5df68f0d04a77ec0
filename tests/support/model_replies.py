"""The replies that a ModelServer can be scripted with."""

import asyncio
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}

_call_numbers = itertools.count(1)


class Gate:
    """Pauses a reply until `open()`. Once open, it stays open."""

    def __init__(self) -> None:
        self.reached = asyncio.Event()
        # The client left while the reply was paused here.
        self.abandoned = asyncio.Event()
        self._opened = asyncio.Event()

    def open(self) -> None:
        self._opened.set()

    async def pause(self) -> None:
        self.reached.set()
        try:
            await self._opened.wait()
        except asyncio.CancelledError:
            self.abandoned.set()
            raise


class Repeat(Gate):
    """A gate that sends `data` every `interval` seconds, until it opens or the client leaves."""

    def __init__(self, data: bytes, interval: float = 0) -> None:
        super().__init__()
        self.data = data
        self.interval = interval


class Drop:
    """Closes the connection in the middle of the body."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    id: str


@dataclass(frozen=True)
class Thought:
    """Signed thinking in the Messages protocol, and `reasoning_content` in OpenAI's."""

    text: str
    redacted: bool = False


WirePart = bytes | Gate | Drop


@dataclass(frozen=True)
class Said:
    parts: Sequence[str | Call | Thought | Json | WirePart]
    finish_reason: str | None
    usage: Json | None


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    parts: Sequence[WirePart]
    # Pauses before the status line; set it with `dataclasses.replace`.
    before_headers: Gate | None = None
    # What `say` was given, so that the server can word it for a request's protocol and size.
    said: "Said | None" = None


def keep_alive(interval: float = 0.01) -> Repeat:
    return Repeat(b": keep-alive\n\n", interval)


def drop() -> Drop:
    return Drop()


def call(name: str, arguments: Json | str, id: str | None = None) -> Call:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return Call(name, text, f"call_{next(_call_numbers)}" if id is None else id)


def chunk(delta: Json, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"object": "chat.completion.chunk", "choices": [choice]}


def event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def say(
    *parts: str | Call | Thought | Json | WirePart,
    finish_reason: str | None = None,
    usage: Json | None = None,
) -> Reply:
    """A well-formed stream, in either protocol. A string is a chunk of text, and a dict is a raw `delta`."""
    sent: list[Json | WirePart] = []
    calls = 0
    for part in parts:
        if isinstance(part, str):
            sent.append(chunk({"content": part}))
        elif isinstance(part, Thought):
            sent.append(chunk({"reasoning_content": part.text}))
        elif isinstance(part, Call):
            function = {"name": part.name, "arguments": part.arguments}
            entry = {"index": calls, "id": part.id, "type": "function", "function": function}
            sent.append(chunk({"tool_calls": [entry]}))
            calls += 1
        else:
            sent.append(chunk(part) if isinstance(part, dict) else part)
    finish = chunk({}, finish_reason or ("tool_calls" if calls else "stop"))
    reply = raw(*sent, finish, {**chunk({}), "choices": [], "usage": usage or USAGE}, DONE)
    return replace(reply, said=Said(parts, finish_reason, usage))


def raw(*parts: Json | WirePart) -> Reply:
    """A stream with nothing added. A dict is a whole chunk, and bytes go as they are."""
    sent = [event(part) if isinstance(part, dict) else part for part in parts]
    return Reply(200, {"content-type": "text/event-stream"}, sent)


def http_error(status: int, body: Any, headers: Mapping[str, str] | None = None) -> Reply:
    """One whole body, with any status. Text and bytes go as they are, anything else as JSON."""
    if isinstance(body, str | bytes):
        content_type, data = "text/plain", body.encode() if isinstance(body, str) else body
    else:
        content_type, data = "application/json", json.dumps(body).encode()
    given = {name.lower(): value for name, value in (headers or {}).items()}
    return Reply(status, {"content-type": content_type, **given}, [data])
