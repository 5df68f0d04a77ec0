"""A help desk's web backend. It keeps its data in the current folder, and survives being killed.

    HELP_DESK_KEY=secret python examples/help_desk/app.py 8000

    curl localhost:8000/tickets -d '{"order": "17"}'
    curl -N localhost:8000/tickets/TICKET
    curl localhost:8000/tickets/TICKET -d '{"text": "The kettle leaks. Please refund it."}'
    curl localhost:8000/waiting --oauth2-bearer secret
    curl localhost:8000/tickets/TICKET/refunds/REFUND --oauth2-bearer secret -d '{"approved": true}'

Customers do not sign in. A real shop would check that the order and the ticket are theirs.
"""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import customers
import shop
import supervisors
import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from pilothouse import AsyncClient, Refused
from pilothouse.types import RefusalReason

CONFIG = Path(__file__).with_name("pilothouse.toml")
STATUSES: dict[int, int] = {
    RefusalReason.INVALID: 400,
    RefusalReason.UNKNOWN_SESSION: 404,
    RefusalReason.UNKNOWN_TURN: 404,
    RefusalReason.UNKNOWN_REQUEST: 404,
    RefusalReason.KEY_CONFLICT: 409,
    RefusalReason.WRONG_STATUS: 409,
    RefusalReason.ACTIONS_PENDING: 409,
    RefusalReason.TOO_LARGE: 413,
    RefusalReason.INBOX_FULL: 429,
}


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, AsyncClient]]:
    shop.set_up()
    async with AsyncClient.embedded(CONFIG, tools=[shop.look_at_order, shop.refund]) as client:
        yield {"client": client}


def refuse(request: Request, error: Exception) -> Response:
    status = STATUSES.get(error.reason, 503) if isinstance(error, Refused) else 400
    return PlainTextResponse(str(error), status)


app = Starlette(
    routes=[*customers.ROUTES, *supervisors.ROUTES],
    lifespan=lifespan,
    exception_handlers={Refused: refuse, ValidationError: refuse},
)

if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.environ.get("HELP_DESK_KEY"):
        sys.exit(__doc__)
    # The customers' streams never end by themselves.
    uvicorn.run(app, port=int(sys.argv[1]), timeout_graceful_shutdown=1)
