"""A channel that rides out a server's restart."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from pilothouse.errors import ConfigError
from pilothouse.rpc.channels import bearer, dial
from pilothouse.rpc.refusals import from_rpc_error
from pilothouse.rpc.tls import Tls

T = TypeVar("T")
# A key or token, or a function that gives the present one.
ApiKey = str | Callable[[], str]

# A server that has never answered is more likely misnamed than restarting.
_FIRST_CONTACT_SECONDS = 3
_PAUSE_SECONDS = 0.2


class Connection:
    def __init__(self, address: str, api_key: ApiKey, retry_for: float, tls: Tls | None) -> None:
        if address.startswith(("http://", "https://")):
            raise ConfigError(
                f"{address} is a URL, and the client speaks gRPC; give host:port, such as 127.0.0.1:7400"
            )
        self._key = api_key if callable(api_key) else functools.partial(str, _checked(api_key))
        self.address = address
        self.channel = dial(address, tls)
        self.has_answered = False
        self._retry_for = retry_for

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        return bearer(_checked(self._key()))

    async def call(self, method: Callable[..., Awaitable[T]], request: object) -> T:
        """Repeats the request while the server is away. A mutation must have its key by now."""
        give_up_at = None
        while True:
            try:
                reply = await method(request, metadata=self.metadata)
            except grpc.aio.AioRpcError as error:
                give_up_at = give_up_at or time.monotonic() + self._patience()
                await self.pause_or_raise(error, last_try=time.monotonic() >= give_up_at)
            else:
                self.has_answered = True
                return reply

    async def pause_or_raise(self, error: grpc.aio.AioRpcError, *, last_try: bool = False) -> None:
        """Returns when it is worth trying again, or raises Refused."""
        refused = from_rpc_error(error, self.address)
        if last_try or not refused.retryable:
            raise refused from None
        await asyncio.sleep(_PAUSE_SECONDS)

    def _patience(self) -> float:
        return self._retry_for if self.has_answered else min(self._retry_for, _FIRST_CONTACT_SECONDS)


def _checked(key: str) -> str:
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("the API key is not printable ASCII; copy it again, with no line break")
    return key
