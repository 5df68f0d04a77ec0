"""Searches a user's notes, and gets their vectors from the judge.

No write waits for the judge: a note is stored without a vector, and given one in the background.
Words are looked up in the store's full-text index. Vectors are kept in memory for the users who searched
lately, and each search first checks them against the store.
"""

import asyncio
import contextlib
import hashlib
import importlib
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import sqlalchemy as sa
from cachetools import TTLCache

from pilothouse._common.clock import wait_for_event
from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.limits import MIB
from pilothouse._common.retry import backoff
from pilothouse._server.database import Database
from pilothouse._server.replicas import Replicas
from pilothouse.errors import Refused, unavailable
from pilothouse.v1.notes_pb2 import EmbedRequest, Note
from pilothouse.v1.notes_pb2_grpc import EncoderServiceStub
from pilothouse_session.store import notes

if TYPE_CHECKING:
    from pilothouse_session.core.note_ranking import Table

log = logging.getLogger(__name__)

# Of the notes that still lack a vector, a search embeds so many itself, the newest first.
_EMBEDDED_BY_A_SEARCH = 8
_EMBEDDED_AT_ONCE = 32
_BATCH_SECONDS = 60
_FIRST_RETRY_SECONDS = 0.25
# For the notes of a replica that stopped before it had embedded them.
_POLL_SECONDS = 60
# So that a command which only starts the service for a moment does not load the encoder.
_FIRST_WAIT_SECONDS = 2.0
_CACHE_BYTES, _CACHE_SECONDS = 64 * MIB, 600
_RANKING = "pilothouse_session.core.note_ranking"


class Found(NamedTuple):
    notes: list[Note]
    words_only: bool


class _Vectors(NamedTuple):
    # Stands for the encoder in the store.
    tag: str
    packed: list[str]


def _caught_up(
    connection: sa.Connection, tenant: str, user: str, known: "Table", empty: "Table", *, needs_vectors: bool
) -> tuple["Table", set[str]]:
    """The user's notes as they are now, and the encoders of those that had to be read.

    While the newest known note exists, every write is dated after it. A delete shows in the count.
    """
    if known.ids:
        lacking = known.without_vector() if needs_vectors else []
        rows = notes.written_since(connection, tenant, user, known.written_ms(lacking[-1] if lacking else 0))
        if any(row[1] == known.ids[0] for row in rows):
            table = known.updated(rows)
            if len(table.ids) == notes.count(connection, tenant, user):
                return table, {row[4] for row in rows}
    rows = notes.written_since(connection, tenant, user, 0)
    return empty.updated(rows), {row[4] for row in rows}


class NoteSearch:
    def __init__(self, database: Database, judge: Replicas) -> None:
        self._database = database
        self._judge = judge
        self._written = asyncio.Event()
        self._is_judge_away = False
        self._has_numpy = False
        self._tables: TTLCache[tuple[str, str], Table] = TTLCache(
            _CACHE_BYTES, _CACHE_SECONDS, getsizeof=lambda table: table.size
        )

    def wake(self) -> None:
        self._written.set()

    async def close(self) -> None:
        await self._judge.close()

    async def search(
        self, tenant: str, user: str, query: str, limit: int, seconds: float, *, only_shared: bool = False
    ) -> Found:
        """Waits that long for the judge, at most, and then goes by words alone."""
        await self._import_ranking()
        from pilothouse_session.core.note_ranking import sought_phrases

        deadline = asyncio.get_running_loop().time() + seconds
        asking = asyncio.create_task(self._embed(tenant, [query], deadline))
        try:
            if not await self._database.read(notes.newest, tenant, user, 1, only_shared=only_shared):
                self._tables.pop((tenant, user), None)
                return Found([], words_only=False)
            matches = await self._database.read(notes.matching, tenant, user, sought_phrases(query))
            asked = await asking
        finally:
            asking.cancel()
        table = await self._table(tenant, user, asked)
        late = await self._late_vectors(tenant, table, deadline) if asked else {}
        vector = asked.packed[0] if asked else ""
        ids = await asyncio.to_thread(table.rank, matches, vector, late, limit, only_shared=only_shared)
        return Found(await self._database.read(notes.by_ids, tenant, ids), words_only=asked is None)

    async def _table(self, tenant: str, user: str, asked: _Vectors | None) -> "Table":
        """With the vectors that can be compared with the query's. Another encoder's are made again."""
        from pilothouse_session.core.note_ranking import Table

        empty = Table.empty(asked.tag, asked.packed[0]) if asked else Table.empty("", "")
        known = self._tables.get((tenant, user), empty)
        if asked and known.encoder != asked.tag:
            known = empty
        table, encoders = await self._database.read(
            _caught_up, tenant, user, known, empty, needs_vectors=asked is not None
        )
        if table.size <= self._tables.maxsize:
            self._tables[tenant, user] = table
        if asked and encoders - {"", asked.tag}:
            # A search still works on a full disk.
            with contextlib.suppress(Refused):
                await self._database.write(notes.drop_other_vectors, tenant, user, asked.tag)
        return table

    async def _late_vectors(self, tenant: str, table: "Table", deadline: float) -> dict[str, str]:
        if not (lacking := [table.ids[each] for each in table.without_vector()[:_EMBEDDED_BY_A_SEARCH]]):
            return {}
        newest = await self._database.read(notes.by_ids, tenant, lacking)
        late = await self._embed(tenant, [note.text for note in newest], deadline)
        self.wake()
        if late is None or late.tag != table.encoder:
            return {}
        return dict(zip((note.note_id for note in newest), late.packed, strict=True))

    async def embed_forever(self) -> None:
        failures, wait = 0, _FIRST_WAIT_SECONDS
        while True:
            await wait_for_event(self._written, wait)
            if self._written.is_set():
                # Or a few writes during a short outage would put the next try far off.
                failures = 0
            self._written.clear()
            # So that an idle replica does not keep a deleted user's vectors.
            self._tables.expire()
            if await self._embed_all():
                failures, wait = 0, float(_POLL_SECONDS)
            else:
                failures, wait = failures + 1, backoff(failures, _FIRST_RETRY_SECONDS, _POLL_SECONDS)

    async def _embed_all(self) -> bool:
        """Whether no note waits any more."""
        with contextlib.suppress(Refused):
            while waiting := await self._database.read(notes.unembedded, _EMBEDDED_AT_ONCE):
                await self._import_ranking()
                deadline = asyncio.get_running_loop().time() + _BATCH_SECONDS
                texts = [note.text.decode() for note in waiting]
                if (vectors := await self._embed(DEFAULT_TENANT, texts, deadline)) is None:
                    return False
                await self._database.write(notes.set_vectors, waiting, *vectors)
            return True
        return False

    async def _embed(self, tenant: str, texts: Sequence[str], deadline: float) -> _Vectors | None:
        from pilothouse_session.core.note_ranking import pack

        request = EmbedRequest(texts=texts)
        try:
            async with asyncio.timeout_at(deadline):
                reply = await self._judge.call(
                    tenant,
                    lambda channel, metadata: EncoderServiceStub(channel).Embed(request, metadata=metadata),
                )
        except (Refused, TimeoutError) as error:
            if not self._is_judge_away:
                cause = error if isinstance(error, Refused) else unavailable("it took too long")
                log.info("notes are found by their words alone until the encoder answers: %s", cause.message)
            self._is_judge_away = True
            return None
        self._is_judge_away = False
        packed = [pack(each.values) for each in reply.embeddings]
        name = f"{reply.encoder}/{len(packed[0]) if packed else 0}"
        return _Vectors(hashlib.sha256(name.encode()).hexdigest()[:12], packed)

    async def _import_ranking(self) -> None:
        """It brings in numpy, which is slow to load, and which a deployment with no notes does without."""
        if not self._has_numpy:
            await asyncio.to_thread(importlib.import_module, _RANKING)
            self._has_numpy = True
