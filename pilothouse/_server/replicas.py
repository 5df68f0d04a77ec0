"""Unary calls from one service to any replica of another."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import grpc

from pilothouse._common.channels import bearer, from_rpc_error, open_channel
from pilothouse._common.identity import TENANT_HEADER
from pilothouse._server.telemetry.ids import as_metadata
from pilothouse.errors import Refused

T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]
# Gets a replica's channel, and the metadata with the key and the tenant.
Send = Callable[[grpc.aio.Channel, Metadata], Awaitable[T]]

_RETRY_SECONDS = 0.2
_ATTEMPT_SECONDS = 10


class Replicas:
    def __init__(self, addresses: Sequence[str], service_key: str) -> None:
        self._addresses = addresses
        self._metadata = bearer(service_key)
        self._channels: dict[str, grpc.aio.Channel] = {}

    async def call(self, tenant: str, send: Send[T]) -> T:
        """Tries each replica once. Raises Refused."""
        refusals = []
        for address in random.sample(self._addresses, len(self._addresses)):
            if address not in self._channels:
                self._channels[address] = open_channel(address, round_robin=True)
            try:
                return await send(
                    self._channels[address], (*self._metadata, (TENANT_HEADER, tenant), *as_metadata())
                )
            except grpc.aio.AioRpcError as error:
                refusals.append(from_rpc_error(error, address))
        raise refusals[-1]

    async def call_until_answered(self, tenant: str, send: Send[T]) -> T:
        """For a request that is safe to repeat. It waits out an outage, and leaves a replica that stalls."""
        while True:
            try:
                async with asyncio.timeout(_ATTEMPT_SECONDS):
                    return await self.call(tenant, send)
            except TimeoutError:
                continue
            except Refused as refused:
                if not refused.retryable:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()
