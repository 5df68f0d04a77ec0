"""Tells the operator's webhooks when a turn ends or needs a person."""

from collections.abc import Sequence

import grpc

from pilothouse.config import Config
from pilothouse.database import Database
from pilothouse.v1.events_pb2 import Event
from pilothouse_session.store.writes import Row
from pilothouse_session.v1.state_pb2 import State


class Webhooks:
    def __init__(self, database: Database, config: Config) -> None:
        self._database = database

    def deliveries(self, before: State, state: State, events: Sequence[Event]) -> list[Row]:
        """The rows that commit with these events."""
        return []

    def wake(self) -> None:
        """Deliveries were committed."""

    def register(self, server: grpc.aio.Server) -> None:
        pass

    async def deliver_forever(self) -> None:
        pass

    async def finish(self) -> None:
        """At shutdown."""
