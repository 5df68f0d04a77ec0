"""A SQLite store that is only in memory, so that a killed process leaves nothing of it."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from pilothouse._server.database import Database

P = ParamSpec("P")
T = TypeVar("T")


class MemoryDatabase(Database):
    """It has one connection, so its statements run on the event loop."""

    def __init__(self, name: Path) -> None:
        """`name` becomes an empty file, by which the session service tells one store from another."""
        name.touch()
        super().__init__(name)
        self._engine = sa.create_engine(
            "sqlite://",
            poolclass=sa.StaticPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            connect_args={"check_same_thread": False},
        )

    async def _in_thread(self, threads: object, call: Callable[[], T]) -> T:
        await asyncio.sleep(0)
        return call()

    async def write(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        return await self.read(work, *args, **kw)

    async def free(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        return await self.read(work, *args, **kw)

    async def migrate(self, scripts: Path) -> bool:
        await self.read(self._migrate, scripts)
        return True
