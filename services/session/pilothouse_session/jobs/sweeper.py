"""Polls the store for what no message announces: deadlines, schedules, lapsed leases and queued turns."""

import asyncio
import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import sqlalchemy as sa

from pilothouse._common.clock import SKEW_MS, now_ms, steady_end_ms, steady_ms, wait_for_event
from pilothouse._server.database import Database
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse_session.core import queries
from pilothouse_session.core.queries import Activity
from pilothouse_session.core.recovery import Repair
from pilothouse_session.delivery.children import ChildRelay
from pilothouse_session.jobs.fair_share import FairShare
from pilothouse_session.jobs.schedules import Schedules
from pilothouse_session.store import reads, timers
from pilothouse_session.store.committer import Commit, Committer, Outcome
from pilothouse_session.store.reader import Subscriptions
from pilothouse_session.store.tables import sessions

_SESSIONS_PER_SWEEP = 2000
_FOREVER_MS = 2**62

_DUE_AT_ONCE = 2000
_SHORT_TIMER_SECONDS = 10
# Deadlines are whole milliseconds.
_TICK_SECONDS = 0.001
# Deadlines that are closer together share a sweep.
_LEAST_PAUSE_SECONDS = 0.05

# As often as holders renew.
_LOOKS_PER_LEASE = 4

_LATER = sa.select(sessions.c.id).where(
    sessions.c.activity.in_([int(activity) for activity in Activity]),
    sessions.c.active_ms > sa.bindparam("ms"),
)


class Runners(Protocol):
    """Those that are attached to this replica."""

    only_session: str | None

    @property
    def free_slots(self) -> int: ...


class Sweeper:
    def __init__(
        self,
        database: Database,
        config: Config,
        committer: Committer,
        workers: Runners,
        fair_share: FairShare,
        subscriptions: Subscriptions,
        child_relay: ChildRelay,
        schedules: Schedules,
        *,
        fires_timers: bool = True,
    ) -> None:
        self._fires_timers = fires_timers
        self._database = database
        self._committer = committer
        self._workers = workers
        self._fair_share = fair_share
        self._subscriptions = subscriptions
        self._child_relay = child_relay
        self._schedules = schedules
        self._leases = LeaseWatch(database, int(config.runtime.lease * 1000))
        self._interval = min(1.0, config.runtime.lease / 8)
        self._room = asyncio.Event()
        self._sweep_early = asyncio.Event()
        # The sessions with a workflow's timer that ends soon.
        self._soon: dict[str, asyncio.TimerHandle] = {}

    async def reclaim(self) -> None:
        """For a process that has the data to itself: every lease in it belongs to one that died."""
        sessions = await self._database.read(reads.due_for_work, _FOREVER_MS, None)
        await self._repair(sessions, Repair(lapsed_before_ms=_FOREVER_MS))

    def runner_has_room(self) -> None:
        self._room.set()

    def on_commit(self, commit: Commit) -> None:
        """Only makes a short timer punctual. The sweep ends every timer, whichever replica stored it."""
        state = commit.state
        if state.timers and (first := state.timers[0]).seq > commit.before.seq:
            self._sweep_by(first.due_ms)
        if state.calls and (end_ms := queries.next_timer_ms(state)):
            if earlier := self._soon.pop(state.session_id, None):
                earlier.cancel()
            if (seconds := (end_ms - now_ms()) / 1000) < _SHORT_TIMER_SECONDS:
                self._soon[state.session_id] = asyncio.get_running_loop().call_later(
                    seconds + _TICK_SECONDS, self._end_timer, state.session_id
                )

    def _sweep_by(self, due_ms: int) -> None:
        """The next sweep would learn of a later one in time."""
        if due_ms - now_ms() < self._interval * 1000:
            self._sweep_early.set()

    def _end_timer(self, session_id: str) -> None:
        del self._soon[session_id]
        with contextlib.suppress(Refused):
            outcome = self._committer.submit(session_id, Repair())
            # What fails here is still in the index at the next sweep.
            outcome.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def sweep_forever(self) -> None:
        polled_ms = -_FOREVER_MS
        while True:
            self._sweep_early.clear()
            pause, started_ms = self._interval, now_ms()
            with contextlib.suppress(Refused):
                # A sweep that comes early is only for a deadline.
                if polls := steady_ms() - polled_ms >= self._interval * 500:
                    polled_ms = steady_ms()
                if polls and self._fair_share.enforced:
                    await self._fair_share.recount(lambda: self._database.read(reads.leased))
                schedule_ms = await self._schedules.sweep()
                has_fired = await self.sweep_deadlines()
                if polls:
                    await self._sweep_watched()
                # More may be due than one sweep takes.
                pause = 0 if has_fired else await self._seconds_to_next_deadline(started_ms, schedule_ms)
            await asyncio.sleep(least := min(_LEAST_PAUSE_SECONDS, self._interval))
            await wait_for_event(self._sweep_early, pause - least)

    async def _seconds_to_next_deadline(self, after_ms: int, schedule_ms: int) -> float:
        """At most an interval, since another replica may store an earlier one meanwhile."""
        due_ms = await self._database.read(reads.next_due_ms, after_ms) or _FOREVER_MS
        return min(self._interval, (min(due_ms, schedule_ms) - now_ms()) / 1000 + _TICK_SECONDS)

    async def dispatch_forever(self) -> None:
        while True:
            await wait_for_event(self._room, self._interval)
            self._room.clear()
            if self._workers.free_slots:
                with contextlib.suppress(Refused):
                    outcomes = await self._repair(await self._next_to_start(), Repair())
                    if any(outcome.commit.state.epoch > outcome.commit.before.epoch for outcome in outcomes):
                        # More runs may have ended meanwhile, and only the first of them said so.
                        self._room.set()

    async def _next_to_start(self) -> list[str]:
        if only := self._workers.only_session:
            root_id, members = await self._database.read(reads.ready_in_family, only)
            if self._workers.only_session == only:
                self._workers.only_session = root_id
            return members
        free = self._workers.free_slots
        ready = await self._database.read(reads.ready, max(1, min(free, _SESSIONS_PER_SWEEP)))
        return self._fair_share.pick(ready, free)[:_SESSIONS_PER_SWEEP]

    async def sweep_deadlines(self) -> bool:
        """Whether any timer fired."""
        sessions = await self._database.read(reads.due, now_ms(), _SESSIONS_PER_SWEEP)
        lapsed = await self._leases.lapsed()
        command = Repair(lapsed_ms=lapsed.ends_ms, excused_ms=lapsed.excused_ms)
        repaired = await self._repair(list(dict.fromkeys([*lapsed.session_ids, *sessions])), command)
        overdue = [
            state.session_id
            for outcome in repaired
            if (state := outcome.commit.state).timers and state.timers[0].due_ms <= now_ms()
        ]
        return bool(overdue) and self._fires_timers and await self._fire_timers(overdue)

    async def _fire_timers(self, session_ids: list[str]) -> bool:
        due = await self._database.read(timers.due, session_ids, now_ms())
        submitted = [self._committer.submit(session_id, fire) for session_id, fire in due.items()]
        # What fails here is still in the index at the next sweep.
        outcomes = await asyncio.gather(*submitted, return_exceptions=True)
        return any(
            isinstance(each, Outcome) and each.commit.state.seq > each.commit.before.seq for each in outcomes
        )

    async def _sweep_watched(self) -> None:
        if watched := self._subscriptions.watched:
            last_seqs = await self._database.read(reads.last_seqs, watched)
            for session_id in watched:
                self._subscriptions.hint(session_id, last_seqs.get(session_id))

    async def _repair(self, session_ids: list[str], command: Repair) -> list[Outcome]:
        # What fails here is still in the index at the next sweep.
        submitted = [self._committer.submit(session_id, command) for session_id in session_ids]
        outcomes = await asyncio.gather(*submitted, return_exceptions=True)
        repaired = [outcome for outcome in outcomes if isinstance(outcome, Outcome)]
        for outcome in repaired:
            self._child_relay.deliver_soon(outcome.commit.state)
        return repaired


class _Seen(NamedTuple):
    # By the steady clock.
    end_ms: int
    # Its holder could not renew it, since this replica or its store was away.
    excused: bool


@dataclass(slots=True)
class Lapsed:
    """Leases go by their stored ends, so one that was renewed since it was seen is not among them."""

    session_ids: list[str] = field(default_factory=list)
    ends_ms: set[int] = field(default_factory=set)
    excused_ms: set[int] = field(default_factory=set)


class LeaseWatch:
    """Tells which leases of runs and of tools have run out, whatever the clocks say.

    A lease is stored as a time of its writer's wall clock, and each renewal changes that time. It has run out
    when this replica has seen it stay the same for as long as it had left, by a clock that nobody can set.
    """

    def __init__(self, database: Database, lease_ms: int) -> None:
        self._database = database
        self._lease_ms = lease_ms
        self._seen: dict[str, dict[int, _Seen]] = {}
        self._asked_ms = self._looked_ms = self._searched_ms = -_FOREVER_MS
        self._failures = database.failures

    async def lapsed(self) -> Lapsed:
        """Call it at every sweep. After a gap, holders get one lease time to renew."""
        lapsed = Lapsed()
        if self._was_away() or steady_ms() - self._looked_ms >= self._lease_ms / _LOOKS_PER_LEASE:
            lapsed.session_ids = await self._look()
        self._asked_ms = now = steady_ms()
        for session_id, leases in self._seen.items():
            if ended := [until_ms for until_ms, seen in leases.items() if seen.end_ms < now]:
                lapsed.session_ids.append(session_id)
                lapsed.ends_ms.update(ended)
                lapsed.excused_ms.update(until_ms for until_ms in ended if leases[until_ms].excused)
        return lapsed

    def _was_away(self) -> bool:
        return steady_ms() - self._asked_ms > self._lease_ms / 2 or self._database.failures != self._failures

    async def _look(self) -> list[str]:
        """Returns the sessions whose undelivered messages would be overdue only by another clock."""
        horizon_ms = now_ms() + self._lease_ms
        # Among the far deadlines are those of all approvals, so they are searched only with a reason.
        search = self._searched_ms < 0 or (
            steady_ms() - self._searched_ms >= self._lease_ms / 2
            and await self._database.read(_has_later_event, now_ms() + SKEW_MS)
        )
        found, undelivered = await self._database.read(
            _leases, list(self._seen), None if search else horizon_ms
        )
        was_away, self._failures = self._was_away(), self._database.failures
        self._looked_ms = steady_ms()
        if search:
            self._searched_ms = self._looked_ms

        def seen(session_id: str, until_ms: int) -> _Seen:
            if was_away:
                return _Seen(self._looked_ms + self._lease_ms, excused=True)
            earlier = self._seen.get(session_id, {}).get(until_ms)
            return earlier or _Seen(steady_end_ms(until_ms, self._lease_ms), excused=False)

        self._seen = {each: {ms: seen(each, ms) for ms in ends} for each, ends in found.items()}
        return undelivered


def _has_later_event(connection: sa.Connection, after_ms: int) -> bool:
    return connection.execute(_LATER.limit(1), {"ms": after_ms}).first() is not None


def _leases(
    connection: sa.Connection, watched: Collection[str], horizon_ms: int | None
) -> tuple[dict[str, list[int]], list[str]]:
    due = reads.due_for_work(connection, horizon_ms or _FOREVER_MS, horizon_ms and _DUE_AT_ONCE)
    found, undelivered, later_ms = {}, [], now_ms() + SKEW_MS
    for group in reads.in_groups({*watched, *due, *reads.leased(connection)}):
        for session_id, stored in reads.load(connection, group)[0].items():
            state = stored.state
            ends = [call.lease_until_ms for call in queries.leased_calls(state)]
            if state.turn.run_id:
                ends.append(state.lease_until_ms)
            if ends:
                found[session_id] = ends
            if state.updated_ms > later_ms and queries.has_undelivered_messages(state):
                undelivered.append(session_id)
    return found, undelivered
