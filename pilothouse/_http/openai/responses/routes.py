"""The routes of `/v1/responses` and `/v1/conversations`."""

import re
from collections.abc import Callable, Iterable
from contextlib import aclosing
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from pilothouse._http.conversation.messages import read_request
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.grpc_client import GrpcClient, bearer_key
from pilothouse._http.openai.errors import ApiError, bad_value, error_body
from pilothouse._http.openai.responses import conversations, listing
from pilothouse._http.openai.responses.create import Creation
from pilothouse._http.openai.responses.items import Json
from pilothouse._http.openai.responses.reader import NotFound, Reader, is_from_client
from pilothouse._http.openai.responses.request import parse
from pilothouse._http.routes import Handlers
from pilothouse._http.streams import Batches, EventStream, Item, while_connected
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse.v1 import session_pb2 as api

T = TypeVar("T")

_MAX_PAGE = 100


def routes(client: GrpcClient, config: Config) -> Handlers:
    served = _Api(client, config)
    return {
        "/v1/responses": {"POST": served.create},
        "/v1/responses/compact": {"POST": served.not_served},
        "/v1/responses/input_tokens": {"POST": served.not_served},
        "/v1/responses/{id}": {"GET": served.retrieve, "DELETE": served.delete},
        "/v1/responses/{id}/cancel": {"POST": served.cancel},
        "/v1/responses/{id}/input_items": {"GET": served.input_items},
        "/v1/conversations": {"POST": served.create_conversation},
        "/v1/conversations/{id}": {
            "GET": served.conversation,
            "POST": served.change_conversation,
            "DELETE": served.delete_conversation,
        },
        "/v1/conversations/{id}/items": {"GET": served.items, "POST": served.add_items},
        "/v1/conversations/{id}/items/{item}": {"GET": served.item, "DELETE": served.change_conversation},
    }


class _Api:
    def __init__(self, client: GrpcClient, config: Config) -> None:
        self._client = client
        self._config = config

    async def create(self, request: Request) -> Response:
        thread, params = await self._read(request, parse)
        reader = await Creation(thread, await thread.caller(), params, request.headers).run()
        if params.stream:
            return self._stream(reader, -1)
        if params.background:
            await reader.caught_up()
        else:
            # The turn goes on if the caller leaves, so that a retry can have its answer.
            await while_connected(request.receive, reader.finish())
        return JSONResponse(reader.output.body())

    async def retrieve(self, request: Request) -> Response:
        reader = await self._stored(request)
        if _choice(request, "stream", "false", "true") == "true":
            return self._stream(reader, _number(request, "starting_after", -1, range(-1, 2**32)))
        return JSONResponse((await reader.caught_up()).output.body())

    async def cancel(self, request: Request) -> Response:
        """One that has ended stays as it is, but if it left its turn waiting, that is cancelled."""
        reader = await (await self._stored(request)).caught_up()
        output, thread = reader.output, reader.thread
        if not output.end_seq or await reader.still_holds():
            await thread.send(api.CancelRequest(turn_id=output.turn_id, reason="the response was cancelled"))
        return JSONResponse((await reader.caught_up()).output.body())

    async def delete(self, request: Request) -> Response:
        reader = await Reader.stored(self._thread(request), request.path_params["id"], or_hidden=True)
        ref = reader.output.ref
        async with aclosing(reader.thread.events(0)) as events:
            async for event in events:
                if is_from_client(event) and (event.seq != ref.input_seq or reader.output.kept.conversation):
                    message = "the response is part of a longer log, which can only be deleted whole"
                    way_out = f"delete the conversation conv_{ref.session_id.partition('_')[2]}"
                    raise ApiError(409, message, way_out, code="not_deletable")
        await reader.thread.call(api.DeleteSessionRequest(session_id=ref.session_id))
        return JSONResponse({"id": request.path_params["id"], "object": "response.deleted", "deleted": True})

    async def input_items(self, request: Request) -> Response:
        reader = await self._stored(request)
        return await _page(request, listing.inputs_of(reader, backwards=_is_backwards(request)))

    async def not_served(self, request: Request) -> Response:
        await self._thread(request).caller()
        way_out = "leave it to the agent, which compacts its own history"
        raise ApiError(404, f"{request.scope['path']} is not served", way_out, code="unsupported_route")

    async def create_conversation(self, request: Request) -> Response:
        thread, given = await self._read(request, conversations.parse_new)
        return JSONResponse(await conversations.create(thread, given, _key(request)))

    async def conversation(self, request: Request) -> Response:
        return JSONResponse(await conversations.describe(self._thread(request), request.path_params["id"]))

    async def change_conversation(self, request: Request) -> Response:
        await conversations.sessions_of(self._thread(request), request.path_params["id"])
        message = "a conversation is a log, so its metadata and items never change"
        raise ApiError(400, message, "create another, or delete all of it", code="unsupported_operation")

    async def delete_conversation(self, request: Request) -> Response:
        thread, name = self._thread(request), request.path_params["id"]
        for session in await conversations.sessions_of(thread, name):
            await thread.call(api.DeleteSessionRequest(session_id=session.session_id))
        return JSONResponse({"id": name, "object": "conversation.deleted", "deleted": True})

    async def items(self, request: Request) -> Response:
        after = request.query_params.get("after", "")
        return await _page(request, await self._items_from(request, after, backwards=_is_backwards(request)))

    async def item(self, request: Request) -> Response:
        name = request.path_params["item"]
        async with aclosing(await self._items_from(request, name, backwards=False)) as found:
            async for item in found:
                if item["id"] == name:
                    return JSONResponse(item)
        raise NotFound("item", name)

    async def add_items(self, request: Request) -> Response:
        thread, given = await self._read(request, conversations.parse_items)
        added = await conversations.add_items(thread, request.path_params["id"], given, _key(request))
        return JSONResponse(listing.list_body(added))

    async def _items_from(self, request: Request, start: str, *, backwards: bool) -> listing.Items:
        thread = self._thread(request)
        session, *_ = await conversations.sessions_of(thread, request.path_params["id"])
        return listing.items_of(thread, session, start, backwards=backwards)

    def _thread(self, request: Request) -> Thread:
        return Thread(self._client, bearer_key(request))

    async def _stored(self, request: Request) -> Reader:
        return await Reader.stored(self._thread(request), request.path_params["id"])

    async def _read(self, request: Request, parse: Callable[[Json], T]) -> tuple[Thread, T]:
        key, parsed = await read_request(self._client, self._config, request, parse)
        return Thread(self._client, key), parsed

    def _stream(self, reader: Reader, starting_after: int) -> Response:
        last = starting_after

        async def batches() -> Batches:
            nonlocal last
            async with aclosing(reader.follow()) as found:
                async for events in found:
                    yield [Item(e, event=e["type"]) for e in events if e["sequence_number"] > starting_after]
                    last = max(last, events[-1]["sequence_number"])

        def on_error(refused: Refused) -> Iterable[Item]:
            """It is not in the log, so it takes no number of its own. The SDKs raise it for its `error`."""
            error = error_body(refused)["error"]
            return [Item({**error, "type": "error", "sequence_number": last, "error": error}, event="error")]

        return EventStream(batches(), self._config.http, on_error=on_error)


def _key(request: Request) -> str:
    return request.headers.get("idempotency-key", "")


async def _page(request: Request, found: listing.Items) -> Response:
    limit = _number(request, "limit", 20, range(1, _MAX_PAGE + 1))
    return JSONResponse(await listing.page(found, request.query_params.get("after", ""), limit))


def _is_backwards(request: Request) -> bool:
    return _choice(request, "order", "desc", "asc") == "desc"


def _choice(request: Request, name: str, default: str, other: str) -> str:
    if (given := request.query_params.get(name, default).lower()) not in (default, other):
        raise bad_value(name, f"it is neither {default} nor {other}")
    return given


def _number(request: Request, name: str, default: int, allowed: range) -> int:
    given = request.query_params.get(name, str(default))
    if not re.fullmatch("-?[0-9]{1,10}", given) or int(given) not in allowed:
        raise bad_value(name, f"it is not a whole number from {allowed[0]} to {allowed[-1]}")
    return int(given)
