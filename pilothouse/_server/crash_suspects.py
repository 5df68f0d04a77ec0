"""Finds which run or tool call crashes a process, by retrying those that were under way in separate groups.

Each process orders its own suspects, the likeliest first. One group runs at a time, while other work waits
briefly. A group that runs for longer than it did before the crash is cleared, and the next one starts. A
group that crashes again is split. The session service counts the crashes, in its core/recovery.py.
"""

import asyncio
import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from pilothouse._common.clock import pause
from pilothouse._common.limits import ISOLATED_FROM_LEVEL
from pilothouse._common.tasks import Tasks
from pilothouse._server.links import SessionLinks
from pilothouse.errors import Refused
from pilothouse.v1 import crashes_pb2 as cr
from pilothouse.v1 import worker_pb2 as wk

log = logging.getLogger(__name__)

# More groups find a culprit in fewer crashes, and keep the last group waiting for longer.
_GROUPS = 6
# The suspects of one crash come in several commits, and the more there are, the longer each of those takes.
_GAP_SECONDS, _GAP_SECONDS_EACH, _LONGEST_GAP_SECONDS = 0.25, 0.01, 2
# A suspect is watched for twice as long as it is known to have lived, and for this long besides.
# A tool shows no sign of life before its first heartbeat.
_RUN_SECONDS, _CALL_SECONDS = 1, 3
# The groups of the lowest level share this long, if they need it. It grows fourfold with each level.
_ROUND_SECONDS = 20
# How long other work waits for one group. For a call with effects, a delay is better than an unknown outcome.
_HOLD_SECONDS, _HOLD_EFFECTS_SECONDS = 5, 60
# A group waits this long for the effects under way, with new ones held back, and longer for a slow one.
_QUIET_SECONDS, _SLOW_EFFECT_SECONDS = 10, 50
# Long enough for a call that was refused to come again.
_PAUSE_SECONDS = 0.3


class Retry:
    """A suspect's place in the queue, and then its time apart."""

    def __init__(
        self,
        session: SessionLinks,
        session_id: str,
        subject: cr.Isolate,
        name: str,
        rank: tuple[int, bool],
        seconds: float,
        is_only_work: Callable[[], bool],
    ) -> None:
        self.session_id = session_id
        self.rank = rank
        self.seconds = seconds
        self.is_only_work = is_only_work
        self._session = session
        self._subject = subject
        self._name = name
        loop = asyncio.get_running_loop()
        # Gives its stage, and how long it has before the next group starts.
        self.admitted: asyncio.Future[tuple[cr.IsolationStage.ValueType, float]] = loop.create_future()
        # The next group may start.
        self.passed: asyncio.Future[None] = loop.create_future()
        # It has ended, or has outlived its crashes.
        self.cleared: asyncio.Future[None] = loop.create_future()
        self._watch: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        """Returns when it may start, which the session service knows by then. Raises Refused."""
        stage, seconds = await asyncio.shield(self.admitted)
        if self.cleared.done():
            return
        await self._report(stage)
        if stage != cr.ISOLATION_STAGE_GROUP:
            log.warning(
                "retrying %s of session %s apart, as it may cause crashes", self._name, self.session_id
            )
        if not self.cleared.done():
            self._watch = asyncio.create_task(self._outlive(seconds))

    async def finish(self) -> None:
        """The tool's code has returned, so a crash from here on is not its doing."""
        try:
            if self._watch and not self.cleared.done():
                self._watch.cancel()
                await self._report(cr.ISOLATION_STAGE_DONE)
        finally:
            self.leave()

    def leave(self) -> None:
        if self._watch:
            self._watch.cancel()
        self._clear()

    async def _outlive(self, seconds_apart: float) -> None:
        with contextlib.suppress(Refused):
            if seconds_apart < self.seconds:
                await asyncio.sleep(seconds_apart)
                await self._report(cr.ISOLATION_STAGE_JOINED)
                _settle(self.passed)
                await asyncio.sleep(self.seconds - seconds_apart)
            else:
                await asyncio.sleep(self.seconds)
            await self._report(cr.ISOLATION_STAGE_OUTLIVED)
        self._clear()

    def _clear(self) -> None:
        if not self.admitted.done():
            self.admitted.set_result((cr.ISOLATION_STAGE_UNSPECIFIED, 0))
        _settle(self.passed)
        _settle(self.cleared)

    async def _report(self, stage: cr.IsolationStage.ValueType) -> None:
        request = wk.WorkerRequest(session_id=self.session_id, isolate=self._subject)
        request.isolate.stage = stage
        await self._session.call(request)


@dataclass(eq=False)
class _Queue:
    """The suspected runs, or the suspected calls, and what they keep from starting."""

    of_runs: bool
    waiting: list[Retry] = field(default_factory=list)
    started: list[Retry] = field(default_factory=list)
    is_served: bool = False
    holds_all: bool = False
    holds_effects: bool = False
    # The sessions of the runs that are being retried, whose calls are part of the retry.
    exempt: Collection[str] = ()

    def lets_start(self, session_id: str, has_effects: bool) -> bool:
        if session_id in self.exempt and (not has_effects or len(self.exempt) == 1):
            return True
        return not (self.holds_effects if has_effects else self.holds_all)


class Suspects:
    """A runner and a tools service that share a process share its crashes, and so one of these."""

    def __init__(self) -> None:
        self._runs, self._calls = _Queue(of_runs=True), _Queue(of_runs=False)
        # Each call with effects that is under way, and when it times out.
        self._effects: dict[asyncio.Future[None], float] = {}
        self._held: set[asyncio.Future[None]] = set()
        self._tasks = Tasks()

    @staticmethod
    def of_process() -> "Suspects":
        loop = asyncio.get_running_loop()
        return own_suspects.get() or _BY_LOOP.get(loop) or _BY_LOOP.setdefault(loop, Suspects())

    def queue_run(
        self, session: SessionLinks, session_id: str, run: wk.Assignment, is_only_run: Callable[[], bool]
    ) -> Retry | None:
        """None for a run that may start with the others."""
        if run.suspicion.level < ISOLATED_FROM_LEVEL:
            return None
        calls = run.suspected_calls.values()
        # Tools crash more often than plugins do, and few turns are in a call at any time.
        rank = (max(each.level for each in (run.suspicion, *calls)), bool(calls))
        seconds = _seconds_to_watch(run.suspicion, _CALL_SECONDS if calls else _RUN_SECONDS)
        subject, name = cr.Isolate(epoch=run.epoch), f"turn {run.turn_id}"
        return self._queue(self._runs, Retry(session, session_id, subject, name, rank, seconds, is_only_run))

    def queue_call(
        self,
        session: SessionLinks,
        session_id: str,
        subject: cr.Isolate,
        tool: str,
        suspicion: cr.Suspicion,
        is_only_call: Callable[[], bool],
    ) -> Retry | None:
        if suspicion.level < ISOLATED_FROM_LEVEL:
            return None
        name, seconds = (
            f"the tool {tool} in call {subject.call_id}",
            _seconds_to_watch(suspicion, _CALL_SECONDS),
        )
        retry = Retry(session, session_id, subject, name, (suspicion.level, True), seconds, is_only_call)
        return self._queue(self._calls, retry)

    @property
    def holds_work(self) -> bool:
        return self._runs.is_served or self._calls.is_served

    async def admit(self, session_id: str, *, has_effects: bool = False) -> None:
        """Returns when work that is no suspect may start."""
        while not all(queue.lets_start(session_id, has_effects) for queue in (self._runs, self._calls)):
            self._held.add(changed := asyncio.get_running_loop().create_future())
            try:
                await changed
            finally:
                self._held.discard(changed)

    @contextlib.contextmanager
    def protecting(self, timeout: float) -> Iterator[None]:
        """Around a call whose outcome a crash would leave unknown. Suspects wait for it."""
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[None] = loop.create_future()
        self._effects[ended] = loop.time() + timeout
        try:
            yield
        finally:
            self._effects.pop(ended, None)
            _settle(ended)

    async def until_no_effects(self) -> None:
        """Waits for the calls with effects that are under way, each until it has ended or timed out."""
        while live := self._live_effects():
            soonest = min(self._effects[ended] for ended in live)
            await _unfinished(live, soonest - asyncio.get_running_loop().time())

    def _queue(self, queue: _Queue, retry: Retry) -> Retry:
        queue.waiting.append(retry)
        if not queue.is_served:
            queue.is_served = queue.holds_all = queue.holds_effects = True
            self._tasks.spawn(self._serve(queue))
        return retry

    async def _serve(self, queue: _Queue) -> None:
        clock = asyncio.get_running_loop().time
        # The most suspects that have waited with each rank, which sets the size of its groups.
        counts: dict[tuple[int, bool], int] = {}
        try:
            await _gather(queue)
            held_since = clock()
            while _drop_cleared(queue.waiting):
                if clock() - held_since > _HOLD_SECONDS:
                    self._hold(queue, everything=False, effects=False)
                    await asyncio.sleep(_PAUSE_SECONDS)
                    held_since = clock()
                await self._wait_for_effects(queue)
                if _drop_cleared(queue.waiting):
                    rank = max(retry.rank for retry in queue.waiting)
                    peers = [retry for retry in queue.waiting if retry.rank == rank]
                    count = counts[rank] = max(counts.get(rank, 0), len(peers))
                    seconds = (
                        _ROUND_SECONDS * 4 ** min(rank[0] - ISOLATED_FROM_LEVEL, 8) / min(count, _GROUPS)
                    )
                    await self._retry(queue, peers[: math.ceil(count / _GROUPS)], seconds)
        finally:
            queue.is_served = False
            self._hold(queue, everything=False, effects=False)

    async def _wait_for_effects(self, queue: _Queue) -> None:
        """New ones are not held back for the whole of a slow one."""
        if self._live_effects():
            self._hold(queue, everything=False, effects=True)
            if slow := await _unfinished(self._live_effects(), _QUIET_SECONDS):
                self._hold(queue, everything=False, effects=False)
                slowest = await _unfinished(slow, _SLOW_EFFECT_SECONDS)
                self._hold(queue, everything=False, effects=True)
                for given_up in slowest | await _unfinished(self._live_effects() - slowest, _QUIET_SECONDS):
                    self._effects.pop(given_up, None)

    def _live_effects(self) -> set[asyncio.Future[None]]:
        """The outcome of one that has timed out is unknown already."""
        now = asyncio.get_running_loop().time()
        return {ended for ended, deadline in self._effects.items() if deadline > now}

    async def _retry(self, queue: _Queue, group: list[Retry], seconds: float) -> None:
        stage = self._stage_of(queue, group)
        queue.waiting = [retry for retry in queue.waiting if retry not in group]
        queue.started += group
        queue.exempt = {retry.session_id for retry in group} if queue.of_runs else ()
        self._hold(queue, everything=True, effects=True)
        for retry in group:
            retry.admitted.set_result((stage, seconds))
        running = await _unfinished({retry.passed for retry in group}, _HOLD_SECONDS)
        if running:
            self._hold(queue, everything=False, effects=True)
        if running := await _unfinished(running, _HOLD_EFFECTS_SECONDS - _HOLD_SECONDS):
            self._hold(queue, everything=False, effects=False)
            await _unfinished(running, None)
        queue.exempt = ()
        _drop_cleared(queue.started)

    def _stage_of(self, queue: _Queue, group: list[Retry]) -> cr.IsolationStage.ValueType:
        first = group[0]
        other = self._calls if queue.of_runs else self._runs
        # A call's own run is no rival of it.
        rivals = (retry for retry in _drop_cleared(other.started) if retry.session_id != first.session_id)
        if len(group) > 1 or _drop_cleared(queue.started) or any(rivals):
            return cr.ISOLATION_STAGE_GROUP
        # It stays alone only while new work is held back.
        is_alone = first.is_only_work() and first.seconds <= _HOLD_SECONDS
        return cr.ISOLATION_STAGE_ALONE if is_alone else cr.ISOLATION_STAGE_APART

    def _hold(self, queue: _Queue, *, everything: bool, effects: bool) -> None:
        queue.holds_all, queue.holds_effects = everything, effects
        for changed in self._held:
            _settle(changed)


_BY_LOOP: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Suspects] = weakref.WeakKeyDictionary()
# For a runtime that crashes by itself, while its loop goes on.
own_suspects = ContextVar[Suspects | None]("suspects", default=None)


async def _gather(queue: _Queue) -> None:
    """Until no more arrive. The likeliest may come last, and should start before all the others."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_HOLD_SECONDS):
            count = 0
            while count < len(queue.waiting):
                count = len(queue.waiting)
                await pause(min(_GAP_SECONDS + _GAP_SECONDS_EACH * count, _LONGEST_GAP_SECONDS))


def _seconds_to_watch(suspicion: cr.Suspicion, least: float) -> float:
    return least + 2 * suspicion.lived_ms / 1000


def _drop_cleared(retries: list[Retry]) -> list[Retry]:
    retries[:] = [retry for retry in retries if not retry.cleared.done()]
    return retries


async def _unfinished(futures: set[asyncio.Future[None]], seconds: float | None) -> set[asyncio.Future[None]]:
    return (await asyncio.wait(futures, timeout=seconds))[1] if futures else futures


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
