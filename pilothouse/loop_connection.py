"""A PostgreSQL connection that the event loop drives itself, for the few statements of the hot path."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import psycopg
from psycopg.types.numeric import Int8BinaryDumper


class LoopConnection:
    def __init__(self, connection: psycopg.AsyncConnection) -> None:
        self._connection = connection
        # A cursor that repeats its statement keeps what it has worked out about the values' types.
        self._cursors: dict[str, psycopg.AsyncCursor] = {}

    @classmethod
    async def open(cls, options: Mapping[str, Any], settings: Sequence[str]) -> Self:
        connection = await psycopg.AsyncConnection.connect(**options, autocommit=True)
        # Otherwise each mix of small and large numbers is prepared as a statement of its own.
        connection.adapters.register_dumper(int, Int8BinaryDumper)
        await connection.execute("; ".join(settings))
        return cls(connection)

    async def execute(self, statement: str, values: Sequence[object]) -> list[tuple[Any, ...]]:
        if (cursor := self._cursors.get(statement)) is None:
            cursor = self._cursors[statement] = self._connection.cursor()
        await cursor.execute(statement, values, prepare=True)
        return await cursor.fetchall()

    async def close(self) -> None:
        await self._connection.close()
