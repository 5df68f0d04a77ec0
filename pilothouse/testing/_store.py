"""A SQLite file for one test. Its statements run on the event loop, so that none outlives a kill."""

import asyncio
import functools
import sqlite3
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from pilothouse._server.database import Database, migrate_to
from pilothouse.v1.events_pb2 import Event
from pilothouse_session.core import queries
from pilothouse_session.store import MIGRATIONS
from pilothouse_session.store.tables import events_in, schedules, sessions
from pilothouse_session.store.writes import Write
from pilothouse_session.v1.state_pb2 import State

P = ParamSpec("P")
T = TypeVar("T")

# Gets a commit's events, and whether it has been made yet. It does not return if it kills the runtime.
CommitHook = Callable[[Sequence[Event], bool], Awaitable[None]]

_ACTIVE = sa.select(sessions.c.state).where(
    (sessions.c.activity >= int(queries.Activity.BUSY)) | sessions.c.due_ms.is_not(None)
)
_DUE = sa.union_all(sa.select(sessions.c.due_ms), sa.select(schedules.c.due_ms)).subquery()
_NEXT_DUE = sa.select(sa.func.min(_DUE.c.due_ms)).where(_DUE.c.due_ms > sa.bindparam("after"))
_AGENT = sa.select(sessions.c.agent).where(sessions.c.id == sa.bindparam("id"))

_dialects: dict[str, sa.Dialect] = {}
_compiled = sa.util.LRUCache[Any, Any](500)


@functools.cache
def _empty_store() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        engine = sa.create_engine(f"sqlite:///{folder}/db", poolclass=sa.NullPool)
        with engine.begin() as connection:
            migrate_to(connection, MIGRATIONS, "head")
        return Path(folder, "db").read_bytes()


def _without_syncs(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA synchronous = OFF")


class ScratchDatabase(Database):
    def __init__(self, file: Path, hook: CommitHook) -> None:
        file.write_bytes(_empty_store())
        super().__init__(file)
        sa.event.listen(self._engine, "connect", _without_syncs)
        # SQLAlchemy keeps compiled statements by dialect, and compiling them would be a fifth of each test.
        self._engine.dialect = _dialects.setdefault(self._engine.name, self._engine.dialect)
        self._engine.update_execution_options(compiled_cache=_compiled)
        self._hook = hook

    async def _in_thread(self, threads: object, call: Callable[[], T]) -> T:
        # Others get their turn first, as they would while a thread worked.
        await asyncio.sleep(0)
        return call()

    async def write(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        events: list[Event] = []
        first: object = args[0] if args else None
        if isinstance(first, Sequence):
            writes = (each for each in first if isinstance(each, Write))
            events += events_in(row[-1] for write in writes for row in write.commits)
        if events:
            await self._hook(events, False)
        result: Any = await super().write(work, *args, **kw)
        if stored := [event for event in events if event.session_id in result]:
            await self._hook(stored, True)
        return result  # type: ignore[no-any-return]

    def working_sessions(self) -> list[State]:
        """Those that will go on with nothing more from the test."""
        with self._engine.connect() as connection:
            return [
                state
                for state in map(State.FromString, connection.scalars(_ACTIVE))
                if state.turn.run_id
                or queries.wants_runner(state)
                or queries.leased_calls(state)
                or queries.has_undelivered_messages(state)
            ]

    def next_due_ms(self, after_ms: int) -> int | None:
        with self._engine.connect() as connection:
            due_ms: int | None = connection.scalar(_NEXT_DUE, {"after": after_ms})
        return due_ms

    def agent_of(self, session_id: str) -> str:
        with self._engine.connect() as connection:
            return connection.scalar(_AGENT, {"id": session_id}) or ""

    async def close(self) -> None:
        """It serves each runtime of the test in turn, and the harness disposes of it."""

    def dispose(self) -> None:
        self._engine.dispose()
