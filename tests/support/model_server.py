"""A scripted model that speaks the three protocols over real HTTP, in the current event loop."""

import asyncio
import json
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self

from tests.support import model_anthropic, model_responses
from tests.support.model_anthropic_rules import assert_valid_messages_request
from tests.support.model_replies import (
    DONE,
    Drop,
    Gate,
    Json,
    Repeat,
    Reply,
    Thought,
    call,
    chunk,
    drop,
    event,
    http_error,
    keep_alive,
    raw,
    say,
)
from tests.support.model_rules import assert_valid_request
from tests.support.model_window import anthropic_overflow, count_tokens, openai_overflow

__all__ = [
    "DONE",
    "Gate",
    "ModelServer",
    "Repeat",
    "Reply",
    "Thought",
    "assert_valid_request",
    "call",
    "chunk",
    "count_tokens",
    "drop",
    "event",
    "http_error",
    "keep_alive",
    "raw",
    "say",
]


class ModelServer:
    """Use as `async with ModelServer() as model`. Its replies are built in model_replies."""

    def __init__(self) -> None:
        self.url = ""
        self.names = ["scripted"]
        # Answers once the script has run out.
        self.fallback: Callable[[Json], Reply] | None = None
        # In tokens, as `count_tokens` has them. A longer request is refused and uses up no reply.
        # With a window, `say` reports the request's true size as its usage, and any use of the cache.
        self.window: int | None = None
        self.overflows = 0
        # A server's own strictness: the refusal of a request, or None. A refusal uses up no reply.
        self.refuse: Callable[[Json], Reply | None] = lambda body: None
        # The replies to other paths, by method and path.
        self.routes: dict[tuple[str, str], Callable[[], Reply]] = {}
        self.requests: list[Json] = []
        # These two go with `requests`. Header names are in lower case.
        self.headers: list[dict[str, str]] = []
        self.targets: list[str] = []
        self.invalid: list[str] = []
        self.unscripted = 0
        self.connections = 0
        self._cache = model_anthropic.PromptCache()
        self._replies: deque[Reply] = deque()
        self._handlers: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}

    def script(self, *replies: Reply) -> None:
        self._replies.extend(replies)

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=2048)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for writer in self._handlers:
            writer.transport.abort()
        await asyncio.gather(*self._handlers.values())

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        self._handlers[writer] = asyncio.create_task(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Reading goes on while a reply is sent: that is how a client's leaving is noticed.
        sending: asyncio.Task[None] | None = None
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    reply = self._route(*await _read_request(reader))
                    sending = asyncio.create_task(_send(reply, writer))
        finally:
            writer.close()
            if sending:
                sending.cancel()
                await asyncio.wait([sending])
        # Not reached when a fallback raises, so that leaving the server raises that error.
        del self._handlers[writer]

    def _route(self, method: str, target: str, headers: dict[str, str], content: bytes) -> Reply:
        path = target.partition("?")[0]
        if route := self.routes.get((method, path)):
            return route()
        # Azure has prefixes of its own.
        match method, re.sub(r"^/openai(/v1|/deployments/[^/]+)?", "/v1", path):
            case "GET", "/v1/models":
                models = [{"id": name, "object": "model"} for name in self.names]
                return http_error(200, {"object": "list", "data": models})
            case "POST", "/v1/chat/completions" | "/v1/messages" | "/v1/responses":
                self.headers.append(headers)
                self.targets.append(target)
                return self._answer(json.loads(content), headers, path.rpartition("/")[2])
        return http_error(404, "404 page not found")

    def _answer(self, body: Json, headers: dict[str, str], endpoint: str) -> Reply:
        anthropic = endpoint == "messages"
        self.requests.append(body)
        if refusal := self.refuse(body):
            return refusal
        try:
            if anthropic:
                assert_valid_messages_request(body, headers)
            elif endpoint == "responses":
                model_responses.assert_valid_responses_request(body)
            else:
                assert_valid_request(body)
        except AssertionError as violation:
            self.invalid.append(f"request {len(self.requests) - 1}: {violation}")
            return model_anthropic.error(400, "invalid_request_error", str(violation))
        tokens = count_tokens(body) if self.window else 0
        if self.window and tokens > self.window:
            self.overflows += 1
            return (anthropic_overflow if anthropic else openai_overflow)(tokens, self.window)
        reply = self._next_reply(body)
        if (said := reply.said) is None:
            return reply
        measured = self.window and not said.usage
        if anthropic:
            cache = self._cache.usage(body) if measured else {}
            return replace(reply, parts=model_anthropic.stream(said, body, cache).parts)
        usage = {"prompt_tokens": tokens, "completion_tokens": 5, "total_tokens": tokens + 5}
        if endpoint == "responses":
            return replace(reply, parts=model_responses.stream(said, usage if measured else None).parts)
        if measured:
            return replace(reply, parts=say(*said.parts, finish_reason=said.finish_reason, usage=usage).parts)
        return reply

    def _next_reply(self, body: Json) -> Reply:
        if self._replies:
            return self._replies.popleft()
        if self.fallback:
            return self.fallback(body)
        self.unscripted += 1
        return http_error(400, {"error": {"message": "script ran out"}})


async def _read_request(reader: asyncio.StreamReader) -> tuple[str, str, dict[str, str], bytes]:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
    method, target, _ = first.split()
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return method, target, headers, await reader.readexactly(int(headers.get("content-length", 0)))


async def _send(reply: Reply, writer: asyncio.StreamWriter) -> None:
    if reply.before_headers:
        await reply.before_headers.pause()
    headers = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items())
    # Parts with no pause between them share a write, which keeps the server cheap under load.
    unsent = f"HTTP/1.1 {reply.status} Scripted\r\n{headers}transfer-encoding: chunked\r\n\r\n".encode()
    for part in reply.parts:
        if isinstance(part, bytes):
            unsent += _framed(part)
            continue
        writer.write(unsent)
        unsent = b""
        if isinstance(part, Drop):
            writer.close()
            return
        await (_pause_repeating(part, writer) if isinstance(part, Repeat) else part.pause())
    writer.write(unsent + b"0\r\n\r\n")


async def _pause_repeating(gate: Repeat, writer: asyncio.StreamWriter) -> None:
    async def repeat() -> None:
        with suppress(ConnectionError):
            while True:
                writer.write(_framed(gate.data))
                await writer.drain()
                await asyncio.sleep(gate.interval)

    repeating = asyncio.create_task(repeat())
    try:
        await gate.pause()
    finally:
        repeating.cancel()


def _framed(data: bytes) -> bytes:
    # An empty frame would end the body.
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""
