"""Gives committed events to the judge in the same process, at least once, as the relay does in a cluster.

A commit stays in the outbox until the judge has stored its events, so a kill loses none. Where
processes share a store, each clears its own commits, and any of them takes on those that are left behind.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pilothouse._server.database import Database
from pilothouse.errors import Refused
from pilothouse.v1.events_pb2 import EventBatch
from pilothouse_session.core import queries
from pilothouse_session.store import outbox
from pilothouse_session.store.committer import Commit
from pilothouse_session.store.outbox import Unrelayed

# The commits of this long leave the outbox together.
_LINGER_SECONDS = 1
# A commit that waits this long is taken to have no process.
_ABANDONED_SECONDS = 5


class Subscriber(Protocol):
    def observe(self, batch: EventBatch) -> None:
        """It must not block. Events may come again, and out of order."""

    async def flush(self) -> None:
        """Returns once all that it has observed is stored. Raises Refused."""


class LocalRelay:
    def __init__(self, database: Database, subscriber: Subscriber) -> None:
        self._database = database
        self._subscriber = subscriber
        # What the subscriber has been given since the outbox was cleared: by session and last seq, the first.
        self._given: dict[tuple[str, int], int] = {}
        # The outbox may hold events that it has not been given.
        self._is_behind = True
        self._wake = asyncio.Event()

    def on_commit(self, commit: Commit) -> None:
        if commit.events:
            self._subscriber.observe(EventBatch(events=commit.events, tenant=queries.tenant(commit.state)))
            session_id, before = commit.state.session_id, commit.before.seq
            self._given[session_id, commit.state.seq] = self._given.pop((session_id, before), before + 1)
        else:
            self._is_behind = True
        self._wake.set()

    async def settle_forever(self) -> None:
        while True:
            await self._wake.wait()
            await asyncio.sleep(_LINGER_SECONDS)
            await self.settle()

    async def adopt_forever(self) -> None:
        """Looks for the commits of a process that was killed, or of a command's, which has no judge."""
        waiting: set[tuple[str, int]] = set()
        while True:
            with contextlib.suppress(Refused):
                earlier, waiting = waiting, await self._database.read(outbox.oldest)
                if earlier & waiting:
                    self._is_behind = True
                    self._wake.set()
            await asyncio.sleep(_ABANDONED_SECONDS)

    async def settle(self) -> None:
        """After a failure or a cancellation, the next call goes by the outbox."""
        self._wake.clear()
        given, self._given = self._given, {}
        was_behind, self._is_behind = self._is_behind, False
        try:
            if was_behind:
                while rows := await outbox.unrelayed(self._database, {}):
                    await _store(self._subscriber, rows)
                    await self._database.write(outbox.clear, [row[:3] for row in rows])
                    if not outbox.is_full_page(rows):
                        break
            elif given:
                await self._subscriber.flush()
                done = [(session_id, first, last) for (session_id, last), first in given.items()]
                await self._database.write(outbox.clear, done)
        except BaseException as error:
            self._is_behind = True
            self._wake.set()
            if not isinstance(error, Refused):
                raise


async def replay_outbox(file: Path, subscriber: Subscriber) -> None:
    """Gives a judge that runs alone what a killed runtime left in the outbox. It changes no session."""
    database = Database(file)
    try:
        with contextlib.suppress(Refused):
            await _store(subscriber, await outbox.unrelayed(database, {}))
    finally:
        await database.close()


async def _store(subscriber: Subscriber, rows: Sequence[Unrelayed]) -> None:
    for row in rows:
        batch = EventBatch.FromString(row.events)
        batch.tenant = row.tenant
        subscriber.observe(batch)
    await subscriber.flush()
