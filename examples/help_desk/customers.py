"""The customer's routes. A ticket is a session, and its id is the session's."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator

import shop
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from pilothouse import AsyncClient, Transcript
from pilothouse.types import Entry, InputState, TurnStatus


class NewTicket(BaseModel):
    order: str


class Message(BaseModel):
    text: str


async def open_ticket(request: Request) -> Response:
    client: AsyncClient = request.state.client
    order = NewTicket.model_validate_json(await request.body()).order
    if not await asyncio.to_thread(shop.has_order, order):
        raise HTTPException(404, "there is no such order")
    key = request.headers.get("Idempotency-Key", "")
    ticket = await client.create_session(idempotency_key=key and f"{order}/{key}")
    await asyncio.to_thread(shop.file_ticket, ticket, order)
    return JSONResponse({"ticket": ticket}, 201)


async def write(request: Request) -> Response:
    """While the agent is at work, the message corrects it. Otherwise it is the next request."""
    client: AsyncClient = request.state.client
    sent = await client.send(
        request.path_params["ticket"],
        Message.model_validate_json(await request.body()).text,
        idempotency_key=request.headers.get("Idempotency-Key", ""),
    )
    return JSONResponse({"corrects": sent.steered}, 202)


async def read(request: Request) -> Response:
    """Streams the whole conversation at each change, so a browser that reconnects has nothing to mend."""
    client: AsyncClient = request.state.client
    ticket = request.path_params["ticket"]
    snapshot = await client.snapshot(ticket)
    transcript = Transcript(snapshot.entries, snapshot.watermark)

    async def changes() -> AsyncIterator[str]:
        yield (shown := _server_sent(transcript))
        async for event in client.watch(ticket, snapshot.watermark):
            transcript.apply(event)
            if (latest := _server_sent(transcript)) != shown:
                yield (shown := latest)

    return StreamingResponse(changes(), media_type="text/event-stream")


def _server_sent(transcript: Transcript) -> str:
    lines = [{"from": author, "text": text} for author, text in _for_the_customer(transcript.entries)]
    return f"data: {json.dumps(lines)}\n\n"


def _for_the_customer(entries: Iterable[Entry]) -> Iterator[tuple[str, str]]:
    """Tool calls, reasoning and the causes of failures are left out."""
    for entry in entries:
        if entry.input.state in (InputState.ACCEPTED, InputState.APPLIED):
            yield "customer", entry.input.input.text
        elif entry.answer.text:
            yield "agent", entry.answer.text
        elif TurnStatus(entry.hold.status).is_held:
            yield "desk", "A supervisor will look at this."


ROUTES = [
    Route("/tickets", open_ticket, methods=["POST"]),
    Route("/tickets/{ticket}", write, methods=["POST"]),
    Route("/tickets/{ticket}", read),
]
