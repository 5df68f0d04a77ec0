"""What each group of the client's methods stands on."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from pilothouse.client.connection import Connection
from pilothouse.v1.session_pb2_grpc import SessionServiceStub


class Methods:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._call = connection.call
        self._sessions = SessionServiceStub(connection.channel)

    async def _each(
        self, method: Callable[..., Awaitable[Any]], request: Any, field: str
    ) -> AsyncGenerator[Any, None]:
        """The items in that field of each page, which is fetched only when it is reached."""
        while True:
            page = await self._call(method, request)
            for item in getattr(page, field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def key_or_new(idempotency_key: str) -> str:
    return idempotency_key or secrets.token_urlsafe(15)
