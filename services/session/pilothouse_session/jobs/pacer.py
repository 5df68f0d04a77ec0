"""Paces requests to models for all runners, and wakes the turns that wait for one.

The replicas share one row. Each applies a batch of requests to it, under a lock only after a conflict.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass

import sqlalchemy as sa

from pilothouse._common.clock import SKEW_MS, ClockCheck, now_ms, wait_for_event
from pilothouse._server.database import Database, transaction
from pilothouse.errors import Refused
from pilothouse.v1.pacing_pb2 import AcquireModel, ModelReport, ModelStanding
from pilothouse_session.core import pacing
from pilothouse_session.core.lifecycle import Wake
from pilothouse_session.core.pacing import Queued
from pilothouse_session.core.queries import FIRST_MODEL_QUEUE, MODEL_SEPARATOR, Activity
from pilothouse_session.store import reads
from pilothouse_session.store.batcher import Batcher, Job
from pilothouse_session.store.committer import Commit, Committer
from pilothouse_session.store.reads import in_groups
from pilothouse_session.store.tables import model_pacing, sessions
from pilothouse_session.v1.pacing_pb2 import Paces
from pilothouse_session.v1.state_pb2 import State

# Between sweeps. A burst of turns that park shares one.
_LEAST_SECONDS, _BUSY_SECONDS = 0.02, 0.25
# Another replica may have stopped, and left turns waiting.
_IDLE_SECONDS = 3
# A wait that began this far ahead began before the clock was set back.
_FAR_AHEAD_MS = 10_000

# Few turns can go at a time, so a long queue is read in small pieces. Many short ones take larger pieces.
_HEAD, _PAGE = 32, 500
_LOAD = sa.select(model_pacing.c.paces, model_pacing.c.version)
_SAVE = model_pacing.update().where(model_pacing.c.version == sa.bindparam("read_version"))
_GROUP = (sessions.c.model_queue, sessions.c.tenant)
_QUEUED = (
    sa.select(*_GROUP, sessions.c.id, sessions.c.model_rank)
    .where(sessions.c.model_queue.is_not(None))
    .where(sa.tuple_(*_GROUP) > sa.tuple_(sa.bindparam("queue"), sa.bindparam("tenant")))
    .order_by(*_GROUP, sessions.c.model_rank)
    .limit(sa.bindparam("rows"))
)


@dataclass(frozen=True, slots=True)
class _Work:
    session_id: str
    # None for a sweep.
    request: AcquireModel | ModelReport | None


@dataclass(frozen=True, slots=True)
class _Plan:
    # None if nothing has changed.
    paces: bytes | None
    version: int
    answers: list[ModelStanding]
    woken: list[str]
    is_busy: bool


class Pacer:
    def __init__(
        self, database: Database, committer: Committer, lease: float, only_session: Callable[[], str | None]
    ) -> None:
        self._database = database
        self._committer = committer
        self._lease_ms = int(lease * 1000)
        self._only_session = only_session
        self._batcher = Batcher(self._apply)
        self._changed = asyncio.Event()
        self._is_busy = False

    def submit(self, session_id: str, request: AcquireModel | ModelReport) -> asyncio.Future[ModelStanding]:
        return self._batcher.submit(_Work(session_id, request), "", 0)

    def on_commit(self, commit: Commit) -> None:
        # The room may have come between the turn's refusal and this commit.
        if commit.state.parked and commit.state.seq > commit.before.seq:
            self._changed.set()

    async def sweep_forever(self) -> None:
        clock = ClockCheck()
        while True:
            self._changed.clear()
            with contextlib.suppress(Refused):
                if clock.is_due():
                    self._wake(await self._database.read(_parked_after, now_ms() + _FAR_AHEAD_MS))
                await self.sweep()
            await asyncio.sleep(_LEAST_SECONDS)
            await wait_for_event(self._changed, _BUSY_SECONDS if self._is_busy else _IDLE_SECONDS)

    async def sweep(self) -> None:
        await self._batcher.submit(_Work("", None), "", 0)

    async def close(self) -> None:
        await self._batcher.close()

    async def _apply(self, jobs: list[Job[_Work, ModelStanding]]) -> list[Job[_Work, ModelStanding]]:
        works = [job.work for job in jobs]
        plan = await self._database.read(self._plan, works)
        if plan.paces is not None and not await self._database.write(_save_paces, plan.paces, plan.version):
            plan = await self._database.write(self._plan_under_lock, works)
        for job, answer in zip(jobs, plan.answers, strict=True):
            job.finish(answer)
        if (plan.is_busy and not self._is_busy) or len(plan.woken) >= _HEAD // 2:
            self._changed.set()
        self._is_busy = plan.is_busy
        self._wake(plan.woken)
        return []

    def _plan_under_lock(self, connection: sa.Connection, works: list[_Work]) -> _Plan:
        """Otherwise a replica that is always a little slower would lose every time."""
        with transaction(connection):
            _lock_paces(connection)
            plan = self._plan(connection, works)
            if plan.paces is not None:
                _save_paces(connection, plan.paces, plan.version)
        return plan

    def _plan(self, connection: sa.Connection, works: list[_Work]) -> _Plan:
        paces, version = _load_paces(connection)
        before, now = paces.SerializeToString(deterministic=True), now_ms()
        if sweeps := any(work.request is None for work in works):
            holders = {session_id for pace in paces.models.values() for session_id in pace.permits}
            pacing.rewind(paces, now + SKEW_MS)
            pacing.drop_lapsed(paces, _leased_among(connection, holders), now, self._lease_ms)
        for work in works:
            if isinstance(work.request, ModelReport):
                pacing.apply_report(paces, work.session_id, work.request, now)
            elif work.request:
                pacing.request_permit(paces, work.session_id, work.request, now)
        models = {work.request.permit.model for work in works if work.request}
        may_admit = sweeps or any(pacing.has_room(paces.models[model], now) for model in models)
        queued = self._queued(connection) if may_admit else []
        woken = pacing.admit(paces, queued, now)
        answers = [_answer(paces, work, now) for work in works]
        after = paces.SerializeToString(deterministic=True)
        is_busy = bool(queued) or not may_admit or any(pace.permits for pace in paces.models.values())
        return _Plan(None if after == before else after, version, answers, woken, is_busy)

    def _queued(self, connection: sa.Connection) -> list[pacing.Queued]:
        if only := self._only_session():
            return _queued_among(connection, reads.family_members(connection, only))
        return queue_heads(connection, FIRST_MODEL_QUEUE)

    def _wake(self, session_ids: list[str]) -> None:
        for session_id in session_ids:
            # One that fails is woken again when its reservation has lapsed.
            self._committer.submit(session_id, Wake()).add_done_callback(asyncio.Future.exception)


def _answer(paces: Paces, work: _Work, now_ms: int) -> ModelStanding:
    if isinstance(work.request, AcquireModel):
        return pacing.answer(paces, work.session_id, work.request, now_ms)
    if work.request is None:
        return ModelStanding()
    standing = pacing.standing(paces, work.request.permit, now_ms)
    standing.never_reached = pacing.never_reached(paces.models[work.request.permit.model], work.request)
    return standing


# The stored paces, and the turns that queue for models.


def _load_paces(connection: sa.Connection) -> tuple[Paces, int]:
    stored, version = connection.execute(_LOAD).one()
    return Paces.FromString(stored), version


def _lock_paces(connection: sa.Connection) -> None:
    connection.execute(sa.select(model_pacing.c.id).with_for_update())


def _save_paces(connection: sa.Connection, paces: bytes, version: int) -> bool:
    """False if another replica has written since `version` was read."""
    values = {"read_version": version, "paces": paces, "version": version + 1}
    return connection.execute(_SAVE, values).rowcount == 1


def queue_heads(connection: sa.Connection, first: str, end: str = "") -> list[Queued]:
    """The head of each tenant's part of each queue from `first` to before any `end`.

    It jumps over the rest of a long one.
    """
    query = _QUEUED.where(sessions.c.model_queue < end) if end else _QUEUED
    found: dict[str, Queued] = {}
    queue, tenant, size = first, "", _HEAD
    while True:
        rows = connection.execute(query, {"queue": queue, "tenant": tenant, "rows": size}).all()
        found |= {row.id: _queued_turn(row) for row in rows}
        if len(rows) < size:
            return list(found.values())
        queue, tenant = rows[-1][:2]
        size = _HEAD if rows[0][:2] == rows[-1][:2] else _PAGE


def _queued_among(connection: sa.Connection, session_ids: Collection[str]) -> list[Queued]:
    query = sa.select(*_GROUP, sessions.c.id, sessions.c.model_rank).where(
        sessions.c.model_queue >= FIRST_MODEL_QUEUE
    )
    groups = (query.where(sessions.c.id.in_(ids)) for ids in in_groups(session_ids))
    return [_queued_turn(row) for group in groups for row in connection.execute(group)]


def _queued_turn(row: sa.Row[str, str, str, int]) -> Queued:
    queue, tenant, session_id, rank = row
    return Queued(session_id, tenant, queue.split(MODEL_SEPARATOR), rank)


def _parked_after(connection: sa.Connection, time_ms: int) -> list[str]:
    """The turns that began after this time to wait for a retry of their own."""
    query = sa.select(sessions.c.state).filter_by(activity=int(Activity.BUSY), model_queue=None)
    states = map(State.FromString, connection.scalars(query.where(sessions.c.active_ms > time_ms)))
    return [state.session_id for state in states if state.parked]


def _leased_among(connection: sa.Connection, session_ids: Collection[str]) -> set[str]:
    query = sa.select(sessions.c.id, sessions.c.activity)
    rows = (
        row
        for ids in in_groups(session_ids)
        for row in connection.execute(query.where(sessions.c.id.in_(ids)))
    )
    return {row.id for row in rows if row.activity == Activity.LEASED}
