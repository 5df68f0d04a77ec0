"""Notices that the store was restored or copied, and holds the turns that might otherwise run twice.

A restored store gets a new generation. That one write is the whole decision: the committer holds any session
of an earlier generation before it decides anything else for it. So nothing runs early, however many replicas
look and whichever of them dies.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import sqlalchemy as sa

from pilothouse._server.database import Database
from pilothouse.errors import PilothouseError, Refused, StartupError
from pilothouse_session.core.recovery import Repair
from pilothouse_session.core.restores import LEAST_GAP
from pilothouse_session.store import identity, reads, schedules
from pilothouse_session.store.committer import Committer
from pilothouse_session.store.identity import Fence, MarkFile, Record
from pilothouse_session.store.reader import Subscriptions

log = logging.getLogger(__name__)

# Gives, by session, a seq that is known to have been committed.
SeqSource = Callable[[], Awaitable[Mapping[str, int]]]

# A generation is the seq at which logs go on. Chance keeps two restores of one backup apart.
_MOST_RANDOM_GAP = 4 * LEAST_GAP
# A seq further on than this is an imported log's, and not that of an earlier restore.
_MOST_SEEN_GAP = 64 * LEAST_GAP

_CHECK_SECONDS = 1


class RestoreDetector:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._mark = MarkFile(database.name) if isinstance(database.name, Path) else None
        self._checking = asyncio.Lock()
        self._fence: Fence | None = None
        # By how a message names each.
        self.seq_sources: dict[str, SeqSource] = {}
        # Some unfinished turns may not show their hold yet.
        self.holding = False

    @property
    def generation(self) -> int:
        return self._fence.generation if self._fence else 0

    async def fence(self) -> Fence:
        return self._fence or await self.check()

    async def check(self, *, in_full: bool = False) -> Fence:
        """One read, unless something has changed."""
        counted, fence = self._mark.count if self._mark else 0, self._fence
        record = await self._database.read(identity.read)
        if fence and not in_full and fence.token == record.token and record.commits >= counted:
            self.holding = record.holding
            return fence
        async with self._checking:
            # Whoever had the lock has just done the same.
            if self._fence and self._fence is not fence and self._fence.token == record.token and not in_full:
                return self._fence
            while not await self._examine():
                pass
        assert self._fence
        return self._fence

    async def move_mark(self) -> None:
        if self._fence and self._mark and self._mark.is_behind:
            await self._database.write(identity.move_mark, self._fence, self._mark)

    async def _examine(self) -> bool:
        """False if the record changed meanwhile. What may be ahead of the store is read before it."""
        seen_seqs = {name: await source() for name, source in self.seq_sources.items()}
        mark, (marked, facts) = self._mark, await self._inspect_files()
        marked = marked if marked is None or not mark else max(marked, mark.count)
        record = await self._database.read(identity.read)
        if not mark:
            facts = await self._database.read(identity.postgres_facts)
        sign = self._sign_in(record, facts, marked) or await self._source_ahead(record, seen_seqs)
        saves = bool(sign) or not facts.keys() <= record.facts.keys()
        generation, commits = record.generation, max(record.commits, marked or 0) + saves
        if sign and (self._fence is not None or await self._database.read(_has_work)):
            generation = _next_generation(max(generation, self.generation), seen_seqs)
        if saves and not await self._database.write(identity.save, record, generation, facts, commits):
            return False
        if mark:
            await asyncio.to_thread(mark.move_to, commits)
        if generation > record.generation:
            log.warning(
                "%s was restored or copied (%s), so every unfinished turn is held: it may have gone on "
                "since. List them with `pilothouse waiting` and check what their tools did. Then resume or "
                "cancel each, or all with `pilothouse resume --all --restored` or "
                "`pilothouse cancel --all --restored`",
                self._database.name,
                sign,
            )
        if saves:
            record = await self._database.read(identity.read)
            if record.facts != facts or record.generation != generation or record.was_loaded:
                return False
        self._fence, self.holding = Fence(generation, record.token, mark), record.holding
        return True

    async def _inspect_files(self) -> tuple[int | None, dict[str, str]]:
        try:
            return await asyncio.to_thread(self._mark.inspect) if self._mark else (0, {})
        except OSError as error:
            raise StartupError(f"cannot use {error.filename}: {error.strerror}; put that right") from None

    def _sign_in(self, record: Record, facts: Mapping[str, str], marked: int | None) -> str:
        if record.facts == identity.DECLARED:
            return "`pilothouse restore` says so"
        if record.generation < self.generation or record.commits < (marked or 0):
            return "it has gone back to an earlier state"
        if not record.facts:
            return ""
        if marked is None:
            return "its mark file is missing"
        known = [name for name in facts if name in record.facts]
        for name in known:
            # A remount can change an inode number, so it counts only where there is no birth time.
            outranked = name.endswith("inode") and name.replace("inode", "birth time") in known
            if facts[name] != record.facts[name] and not outranked:
                return f"its {name} has changed"
        return "its rows were loaded from a dump" if record.was_loaded else ""

    async def _source_ahead(self, record: Record, seen_seqs: Mapping[str, Mapping[str, int]]) -> str:
        """A missing session may be deleted or another store's. One with no gap yet is behind anyway."""
        for name, seqs in seen_seqs.items():
            stored = await self._database.read(reads.last_seqs, seqs) if seqs else {}
            for group in reads.in_groups([each for each, seq in stored.items() if seq < seqs[each]]):
                found, _ = await self._database.read(reads.load, group)
                for session_id, each in found.items():
                    if each.state.generation == record.generation and each.state.seq < seqs[session_id]:
                        return f"{name} has events that the log of {session_id} lacks"
        return ""


def _has_work(connection: sa.Connection) -> bool:
    return identity.has_sessions(connection) or schedules.any_exist(connection)


def _next_generation(latest: int, seen_seqs: Mapping[str, Mapping[str, int]]) -> int:
    """Past the seqs of an earlier restore of the same backup too, or consumers would skip new events."""
    seen = (seq for seqs in seen_seqs.values() for seq in seqs.values() if seq < latest + _MOST_SEEN_GAP)
    return max([latest, *seen]) + LEAST_GAP + random.SystemRandom().randrange(_MOST_RANDOM_GAP)


class RestoreMonitor:
    """Keeps checking the store, and after a restore has every unfinished turn log its hold."""

    def __init__(
        self,
        database: Database,
        detector: RestoreDetector,
        committer: Committer,
        subscriptions: Subscriptions,
    ) -> None:
        self._database = database
        self._detector = detector
        self._committer = committer
        self._subscriptions = subscriptions
        self._generation = 0

    async def start(self) -> None:
        """It waits for a database that has gone away since its migration."""
        while True:
            with contextlib.suppress(Refused):
                return await self._check()
            await asyncio.sleep(_CHECK_SECONDS)

    async def check_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with contextlib.suppress(PilothouseError):
                await self._check()
                await self._detector.move_mark()

    async def finish(self) -> None:
        with contextlib.suppress(Refused):
            await self._detector.move_mark()

    async def _check(self) -> None:
        fence = await self._detector.check()
        if fence.generation != self._generation:
            self._generation = fence.generation
            # Each reads the store again, and so has its cursor checked.
            for session_id in self._subscriptions.watched:
                self._subscriptions.hint(session_id, None)
        if not self._detector.holding:
            return
        for group in reads.in_groups(await self._database.read(identity.unfinished)):
            # Any command will do: the committer puts the hold before it.
            submitted = [self._committer.submit(session_id, Repair()) for session_id in group]
            for outcome in await asyncio.gather(*submitted, return_exceptions=True):
                if isinstance(outcome, Refused) and outcome.retryable:
                    raise outcome
        await self._database.write(identity.end_holding, fence)
        await self._detector.check()
