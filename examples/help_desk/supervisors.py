"""The supervisor's routes. They need HELP_DESK_KEY as a bearer token."""

import asyncio
import json
import os
import secrets

import shop
from pydantic import BaseModel, StrictBool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from pilothouse import AsyncClient
from pilothouse.types import Waiting


class Verdict(BaseModel):
    approved: StrictBool
    # The agent reads the reason for a denial.
    reason: str = ""


async def list_waiting(request: Request) -> Response:
    client = _admit(request)
    return JSONResponse([await _describe(client, waiting) async for waiting in client.list_waiting()])


async def decide(request: Request) -> Response:
    """The same verdict may be given twice. A different one is refused."""
    client = _admit(request)
    verdict = Verdict.model_validate_json(await request.body())
    ticket, refund = request.path_params["ticket"], request.path_params["refund"]
    await client.respond(
        ticket, refund, approved=verdict.approved, reason=verdict.reason, idempotency_key=refund
    )
    return Response(status_code=204)


async def retry(request: Request) -> Response:
    """For a ticket that failed, as when the model was down."""
    client = _admit(request)
    session = await client.get_session(request.path_params["ticket"])
    await client.resume(session.session_id, session.turn_id)
    return Response(status_code=204)


def _admit(request: Request) -> AsyncClient:
    given, wanted = request.headers.get("Authorization", ""), f"Bearer {os.environ['HELP_DESK_KEY']}"
    if not secrets.compare_digest(given.encode(), wanted.encode()):
        raise HTTPException(401, "give the supervisor's key")
    client: AsyncClient = request.state.client
    return client


async def _describe(client: AsyncClient, waiting: Waiting) -> dict[str, object]:
    ticket = waiting.session.session_id
    return {
        "ticket": ticket,
        "order": await asyncio.to_thread(shop.order_of, ticket),
        "refunds": {action.request_id: json.loads(action.arguments) for action in waiting.actions},
        "failure": waiting.turn.failure.message,
        # The customer may have had second thoughts while the refund waited.
        "unread": [queued.input.text for queued in await client.inputs(ticket)],
    }


ROUTES = [
    Route("/waiting", list_waiting),
    Route("/tickets/{ticket}/refunds/{refund}", decide, methods=["POST"]),
    Route("/tickets/{ticket}/retry", retry, methods=["POST"]),
]
