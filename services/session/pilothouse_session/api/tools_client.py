"""The session service's questions to the tools service."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from pilothouse._common.channels import bearer, from_rpc_error, open_channel
from pilothouse.config import Config
from pilothouse.errors import unavailable

Reply = TypeVar("Reply")

# Beyond the time that the tools service may wait for an MCP server.
_CALL_SECONDS = 10


class ToolsClient:
    def __init__(self, config: Config, service_key: str) -> None:
        self._addresses = config.cluster.tools
        self._key = service_key
        self._timeout = _CALL_SECONDS + max((server.start_wait for server in config.mcp.values()), default=0)

    async def ask(
        self,
        method: Callable[[grpc.aio.Channel], "grpc.aio.UnaryUnaryMultiCallable[Any, Reply]"],
        request: object,
        failure: str,
    ) -> Reply:
        """Tries each address. If none answers, raises UNAVAILABLE, which starts with `failure`."""
        problem = ""
        for address in random.sample(self._addresses, len(self._addresses)):
            try:
                # A channel that was kept would go on failing for a while after the service came back.
                async with open_channel(address) as channel:
                    return await method(channel)(request, metadata=bearer(self._key), timeout=self._timeout)
            except grpc.aio.AioRpcError as error:
                # Not passed on as it is: a refusal of this service's key is not about the caller's.
                problem = from_rpc_error(error, address).message
        raise unavailable(f"{failure}: {problem}", "check that it runs, and try again")
