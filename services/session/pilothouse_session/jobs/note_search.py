"""Searches a user's notes, and gets their vectors from the judge.

No write waits for the judge: a note is stored without a vector, and given one in the background.
"""

import asyncio
import contextlib
import hashlib
import importlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

from pilothouse._common.clock import wait_for_event
from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.retry import backoff
from pilothouse._server.database import Database
from pilothouse._server.replicas import Replicas
from pilothouse.errors import Refused, unavailable
from pilothouse.v1.notes_pb2 import EmbedRequest, Note
from pilothouse.v1.notes_pb2_grpc import EncoderServiceStub
from pilothouse_session.store import notes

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
_RANKING = "pilothouse_session.core.note_ranking"


class Found(NamedTuple):
    notes: list[Note]
    words_only: bool


class _Vectors(NamedTuple):
    # Stands for the encoder in the store.
    tag: str
    packed: list[str]


class NoteSearch:
    def __init__(self, database: Database, judge: Replicas) -> None:
        self._database = database
        self._judge = judge
        self._written = asyncio.Event()
        self._is_judge_away = False
        self._has_numpy = False

    def wake(self) -> None:
        self._written.set()

    async def close(self) -> None:
        await self._judge.close()

    async def search(self, tenant: str, user: str, query: str, limit: int, seconds: float) -> Found:
        """Waits that long for the judge, at most, and then goes by words alone."""
        await self._import_ranking()
        from pilothouse_session.core import note_ranking

        deadline = asyncio.get_running_loop().time() + seconds
        asking = asyncio.create_task(self._embed(tenant, [query], deadline))
        try:
            stored = await self._database.read(
                notes.candidates, tenant, user, note_ranking.sought_phrases(query)
            )
            if stored is None:
                return Found([], words_only=False)
            asked = await asking
        finally:
            asking.cancel()
        vectors = await self._comparable(tenant, user, stored, asked.tag, deadline) if asked else []

        def rank() -> list[str]:
            by_words = note_ranking.word_scores(stored.matches, stored.lengths)
            by_vector = note_ranking.cosines(asked.packed[0], vectors) if asked else None
            return [stored.ids[position] for position in note_ranking.best(by_words, by_vector, limit)]

        found = await self._database.read(notes.by_ids, tenant, await asyncio.to_thread(rank))
        return Found(found, words_only=asked is None)

    async def _comparable(
        self, tenant: str, user: str, stored: notes.Candidates, tag: str, deadline: float
    ) -> Sequence[str]:
        """Each note's vector from this encoder, or nothing. Another encoder's are made again."""
        if (tags := set(stored.encoders)) == {tag}:
            return stored.vectors
        if tags - {"", tag}:
            # A search still works on a full disk.
            with contextlib.suppress(Refused):
                await self._database.write(notes.drop_other_vectors, tenant, user, tag)
        rows = zip(stored.ids, stored.encoders, stored.vectors, strict=True)
        vectors = {note_id: vector if own == tag else "" for note_id, own, vector in rows}
        lacking = [note_id for note_id, vector in vectors.items() if not vector]
        newest = await self._database.read(notes.by_ids, tenant, lacking[:_EMBEDDED_BY_A_SEARCH])
        late = await self._embed(tenant, [note.text for note in newest], deadline)
        if late and late.tag == tag:
            vectors.update(zip((note.note_id for note in newest), late.packed, strict=True))
        self.wake()
        return list(vectors.values())

    async def embed_forever(self) -> None:
        failures, wait = 0, _FIRST_WAIT_SECONDS
        while True:
            await wait_for_event(self._written, wait)
            if self._written.is_set():
                # Or a few writes during a short outage would put the next try far off.
                failures = 0
            self._written.clear()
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
