"""Reads the logs for text and usage, shortly after their commits, which never wait for it.

Each replica indexes what it has committed. Whatever a crash or an upgrade left in the queue is done at the
next start, or by the next search. So nothing polls, and an answer has all that was committed before it.
"""

import asyncio
import itertools
import logging
from collections.abc import Iterable

from pilothouse._common.clock import steady_ms
from pilothouse._common.limits import KIB
from pilothouse._server.database import Database
from pilothouse.errors import Refused, unavailable
from pilothouse_session.core import search_terms
from pilothouse_session.store import reads, search_index
from pilothouse_session.store.committer import Commit
from pilothouse_session.store.search_index import Progress, Recent, TextRow

log = logging.getLogger(__name__)

# Commits that come within this time share one transaction.
DELAY_SECONDS = 0.5
# A reader waits this long for a backlog.
PATIENCE_MS = 5000
_RETRY_SECONDS = 5
_SESSIONS_AT_ONCE = 64
_LISTED_AT_ONCE = 2000
# Events are kept in memory for so many sessions, up to this size for each. Others are read again.
_RECENT_SESSIONS, _RECENT_BYTES = 1000, 16 * KIB


class SearchIndexer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._changed: set[str] = set()
        self._recent: dict[str, Recent] = {}
        self._has_backlog = True
        self._wake = asyncio.Event()
        self._wake.set()
        # Readers and the background take turns, so that none repeats another's work.
        self._passing = asyncio.Lock()

    def on_commit(self, commit: Commit) -> None:
        session_id, after = commit.state.session_id, commit.before.seq
        self.note(session_id)
        earlier = self._recent.pop(session_id, None) or Recent(after, after, b"")
        fits = len(self._recent) < _RECENT_SESSIONS and len(earlier.batch) + len(commit.batch) < _RECENT_BYTES
        if fits and commit.batch and earlier.seq == after:
            self._recent[session_id] = Recent(earlier.after, commit.state.seq, earlier.batch + commit.batch)

    def note(self, session_id: str) -> None:
        """The session may have been queued."""
        self._changed.add(session_id)
        self._wake.set()

    async def index_forever(self) -> None:
        while True:
            await self._wake.wait()
            await asyncio.sleep(DELAY_SECONDS)
            self._wake.clear()
            changed, self._changed = self._changed, set()
            self._recent = {each: self._recent[each] for each in changed & self._recent.keys()}
            try:
                for ids in reads.in_groups(changed):
                    await self._index(await self._database.read(search_index.queued_among, ids))
                if self._has_backlog:
                    self._has_backlog = False
                    await self._drain(None)
            except Exception as error:
                if not isinstance(error, Refused):
                    log.exception("could not index the sessions")
                await asyncio.sleep(_RETRY_SECONDS)
                self._note_backlog()

    async def catch_up(self, tenant: str) -> None:
        """Returns once the index has all of the tenant's commits so far, or is refused."""
        try:
            await self._drain(tenant, steady_ms() + PATIENCE_MS)
        except Refused:
            self._note_backlog()
            # On a full disk, reads go on with what there is.
            if not self._database.is_full:
                raise

    def _note_backlog(self) -> None:
        self._has_backlog = True
        self._wake.set()

    async def _drain(self, tenant: str | None, deadline_ms: int | None = None) -> None:
        while True:
            targets = await self._database.read(search_index.queued, tenant, _LISTED_AT_ONCE)
            await self._index(dict(targets), deadline_ms)
            if len(targets) < _LISTED_AT_ONCE:
                return

    async def _index(self, targets: dict[str, int], deadline_ms: int | None = None) -> None:
        """`targets` has the seq to reach in each session."""
        while targets:
            if deadline_ms is not None and steady_ms() > deadline_ms:
                raise unavailable(
                    "sessions are still being indexed, as after an upgrade or a large import",
                    "try again in a while",
                )
            some = dict(itertools.islice(targets.items(), _SESSIONS_AT_ONCE))
            async with self._passing:
                unfinished = await self._pass(some)
            for session_id in some.keys() - unfinished:
                del targets[session_id]

    async def _pass(self, targets: dict[str, int]) -> set[str]:
        """Indexes a bounded part of these logs, and returns the sessions that need another look."""
        recent = {each: self._recent.pop(each) for each in targets.keys() & self._recent.keys()}
        found = await self._database.read(search_index.load, targets, recent)
        behind = {each.session_id for each in found if each.fold.seq < targets[each.session_id]}
        # With a cursor, a session is stored only if it has moved.
        moved = [
            each
            for each in found
            if each.commits or each.recent or (each.after < 0 and each.session_id not in behind)
        ]
        for each in moved:
            each.read_commits()
            for row in _rows(each):
                each.rows.append(row)
                if row.piece:
                    await asyncio.sleep(0)
            await asyncio.sleep(0)
        if not moved:
            return set()
        stored = await self._database.write(search_index.store, moved)
        return behind - {each.session_id for each in stored if each.fold.seq >= targets[each.session_id]}


def _rows(progress: Progress) -> Iterable[TextRow]:
    for seq, last_seq, text, internal in progress.fold.texts:
        for piece in range(search_terms.piece_count(text)):
            if terms := search_terms.phrase_of(search_terms.piece_of(text, piece)):
                yield TextRow(progress.session_id, seq, piece, last_seq, int(internal), terms)
