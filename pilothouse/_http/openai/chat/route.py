"""`/v1/chat/completions`, as one object or as a stream of chunks."""

import functools
import secrets
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pilothouse._common.clock import now_ms
from pilothouse._http.conversation.messages import read_request
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.grpc_client import GrpcClient
from pilothouse._http.openai.chat.background import background_answer
from pilothouse._http.openai.chat.placing import OpenRequests, place
from pilothouse._http.openai.chat.reply import Delta, Outcome, Reply
from pilothouse._http.openai.chat.request import Body, parse
from pilothouse._http.openai.errors import error_body
from pilothouse._http.openai.models import find_agent
from pilothouse._http.openai.request import usage_body
from pilothouse._http.routes import Handlers
from pilothouse._http.streams import DONE, Batches, EventStream, Item, while_connected
from pilothouse.config import Config

Deltas = AsyncGenerator[Delta, None]


def routes(client: GrpcClient, config: Config) -> Handlers:
    return {"/v1/chat/completions": {"POST": functools.partial(_complete, client, config, OpenRequests())}}


async def _complete(client: GrpcClient, config: Config, others: OpenRequests, request: Request) -> Response:
    with ExitStack() as stack:
        response = await _respond(client, config, others, stack, request)
        return _Closing(response, stack.pop_all())


class _Closing(Response):
    """Closes a stack once a response has been sent, or its client has left."""

    def __init__(self, response: Response, stack: ExitStack) -> None:
        super().__init__()
        self._response = response
        self._stack = stack

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._stack:
            await self._response(scope, receive, send)


async def _respond(
    client: GrpcClient, config: Config, others: OpenRequests, stack: ExitStack, request: Request
) -> Response:
    key, completion = await read_request(client, config, request, functools.partial(parse, request.headers))
    thread, body = Thread(client, key), completion.body
    agent = await find_agent(thread, body.model)
    headers = {}
    if title := background_answer(completion.chat.messages, request.headers.get("x-task", "")):
        outcome = Outcome(content={"title": title}, usage=usage_body({}, "prompt", "completion"))
        deltas = _only({"content": title})
    else:
        placed = await place(thread, completion, agent, others, stack)
        is_json = bool(completion.chat.answer_schema or agent.answer_schema)
        reply = Reply(thread, completion, placed, is_json=is_json)
        outcome, deltas = reply.outcome, reply.deltas()
        headers = {"x-pilothouse-session": thread.session_id, "x-pilothouse-turn": placed.run.turn_id}
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": now_ms() // 1000, "model": body.model}
    if body.stream:
        chunks = _chunks(head, body, deltas, outcome)
        return EventStream(
            chunks, config.http, headers=headers, on_error=lambda e: [Item(error_body(e)), DONE]
        )
    await while_connected(request.receive, _drain(deltas))
    choice = {
        "index": 0,
        "message": outcome.message(),
        "logprobs": None,
        "finish_reason": outcome.finish_reason,
    }
    usage = {"usage": outcome.usage} if outcome.usage else {}
    return JSONResponse({**head, "object": "chat.completion", "choices": [choice], **usage}, headers=headers)


async def _only(delta: Delta) -> Deltas:
    yield delta


async def _drain(deltas: Deltas) -> None:
    async with aclosing(deltas):
        async for _ in deltas:
            pass


async def _chunks(head: dict[str, Any], body: Body, deltas: Deltas, outcome: Outcome) -> Batches:
    counts = body.stream_options.include_usage
    head = {**head, "object": "chat.completion.chunk", **({"usage": None} if counts else {})}

    def chunk(delta: Delta, finish_reason: str | None = None) -> Item:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return Item({**head, "choices": [choice]})

    # It goes with the first words, so that a turn which fails before any gives an HTTP status.
    opening = [chunk({"role": "assistant", "content": ""})]
    async with aclosing(deltas):
        async for delta in deltas:
            yield [*opening, chunk(delta)]
            opening = []
    usage = [Item({**head, "choices": [], "usage": outcome.usage})] if counts and outcome.usage else []
    yield [*opening, chunk({}, outcome.finish_reason), *usage, DONE]
