"""The routes that the SDK's `DefaultChatTransport` calls, and two that a page calls itself."""

import asyncio
import functools
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from pilothouse._http.conversation import changes as ch
from pilothouse._http.conversation.messages import read_request
from pilothouse._http.conversation.run import Run
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.grpc_client import GrpcClient, bearer_key
from pilothouse._http.routes import API, Handlers
from pilothouse._http.streams import DONE, Batches, EventStream, Item
from pilothouse._http.vercel.answer import Answer, Chunk, last_chunks
from pilothouse._http.vercel.chat import Chat
from pilothouse._http.vercel.request import parse
from pilothouse.config import Config
from pilothouse.errors import Refused, invalid
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_SESSION

PATH = f"{API}/ai-sdk"
_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}


def routes(client: GrpcClient, config: Config) -> Handlers:
    return {
        PATH: {"POST": functools.partial(_send, client, config)},
        f"{PATH}/{{chatId}}/stream": {"GET": functools.partial(_resume, client, config)},
        f"{PATH}/{{chatId}}/messages": {"GET": functools.partial(_load, client)},
        f"{PATH}/{{chatId}}/stop": {"POST": functools.partial(_stop, client)},
    }


async def _send(client: GrpcClient, config: Config, request: Request) -> Response:
    key, (given, translated) = await read_request(client, config, request, parse)
    thread, agent = Thread(client, key), request.query_params.get("agent", "")
    if not await thread.open(given.id, agent, create=given.messages[-1].role == "user"):
        raise Refused(REFUSAL_REASON_UNKNOWN_SESSION, f"there is no chat {given.id!r}", "send a new message")
    chat, may_reset = Chat(thread), _may_reset(request)
    run = await chat.store(given, translated)
    answer = Answer(
        await chat.turn(run.turn_id),
        may_approve=await chat.may_approve(),
        may_reset=may_reset,
        held=given.messages,
        continued=given.continued,
    )
    return _stream(_answer(run, answer), config)


async def _answer(run: Run, answer: Answer) -> Batches:
    yield [Item(answer.start())]
    async with aclosing(run.changes()) as changes:
        async for change in changes:
            yield _items(answer.chunks(change))
            if isinstance(change, ch.Ending):
                yield [*_items(last_chunks(change)), DONE]


async def _resume(client: GrpcClient, config: Config, request: Request) -> Response:
    chat = await _existing(client, request)
    cursor, may_reset = _cursor(request), _may_reset(request)
    if chat and (turn_ids := await chat.turns_after(cursor)):
        return _stream(_replay(chat, turn_ids, may_reset), config)
    return Response(status_code=204)


async def _replay(chat: Chat, turn_ids: Sequence[str], may_reset: bool) -> Batches:
    """Each turn from its start. On a resume, the client replaces or adds a message at each `start`."""
    ending: ch.Ending = ch.Completed()
    for turn_id in turn_ids:
        turn = await chat.turn(turn_id)
        answer = Answer(turn, may_approve=await chat.may_approve(), may_reset=may_reset)
        start = [answer.start()]
        async with aclosing((await chat.join(turn)).changes()) as changes:
            async for change in changes:
                if isinstance(change, ch.Ending):
                    ending = change
                # A turn with nothing to show, such as a compaction, makes no message.
                if not (start and isinstance(change, ch.Completed)):
                    yield _items([*start, *answer.chunks(change)])
                    start = []
        if ending.end is None:
            break
    yield [*_items(last_chunks(ending)), DONE]


async def _load(client: GrpcClient, request: Request) -> Response:
    chat = await _existing(client, request)
    return await asyncio.to_thread(JSONResponse, await chat.messages() if chat else [])


async def _stop(client: GrpcClient, request: Request) -> Response:
    if chat := await _existing(client, request):
        await chat.stop(request.query_params.get("messageId", ""))
    return Response(status_code=204)


async def _existing(client: GrpcClient, request: Request) -> Chat | None:
    """A page makes up a chat's id, and may ask about it before the first message."""
    thread, chat_id = Thread(client, bearer_key(request)), unquote(request.path_params["chatId"])
    found = await thread.open(chat_id, request.query_params.get("agent", ""), create=False)
    return Chat(thread) if found else None


def _cursor(request: Request) -> int | None:
    if not (given := request.headers.get("last-event-id")):
        return None
    if not (given.isascii() and given.isdigit() and len(given) <= 10 and int(given) < 2**32):
        raise invalid("Last-Event-ID is not a cursor", "send `metadata.cursor` of the chat's last answer")
    return int(given)


def _may_reset(request: Request) -> bool:
    """A request does not tell the SDK's version, and version 6 fails on the chunk `reset-step`."""
    given = request.query_params.get("resetStep", "false")
    if given not in ("true", "false"):
        raise invalid("resetStep is neither true nor false", "correct it, or leave it out")
    return given == "true"


def _stream(batches: Batches, config: Config) -> Response:
    # With a cursor it opens at once, so the page shows that an answer is on its way.
    return EventStream(batches, config.http, cursor=0, headers=_HEADERS, on_error=_error_items)


def _error_items(refused: Refused) -> list[Item]:
    text = f"{refused.message}; resume the stream to go on" if refused.retryable else str(refused)
    return [Item({"type": "error", "errorText": text}), DONE]


def _items(chunks: Iterable[Chunk]) -> list[Item]:
    return [Item(chunk) for chunk in chunks]
