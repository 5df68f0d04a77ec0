"""InventoryService, which the tools service answers."""

import grpc

from pilothouse.config import Config


class Inventory:
    def __init__(self, config: Config, service_key: str) -> None:
        self._config = config

    def register(self, server: grpc.aio.Server) -> None:
        pass

    async def close(self) -> None:
        pass
