"""Changes the schedules' records, and fires those that the sweep finds due. core/schedules.py has the rules.

The config's schedules have records too, for their pause and their firings. Each replica reads those with its
own config's definition, so a rolling deploy ends with the new one, whichever replica started last.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

from prometheus_client import Counter

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import Principal, Role, acting_as
from pilothouse._common.ids import is_session_id, mint
from pilothouse._common.tasks import Tasks
from pilothouse._log.events import enum_word
from pilothouse._server.database import Database
from pilothouse.config import Config
from pilothouse.config._schedules import declared_schedules
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import schedules_pb2 as pb
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import Trigger
from pilothouse_session.core import schedules as rules
from pilothouse_session.core.decide import Command
from pilothouse_session.core.recovery import Repair
from pilothouse_session.core.refusals import unknown_agent
from pilothouse_session.store import deletion, reads
from pilothouse_session.store import schedules as store
from pilothouse_session.store.committer import Committer, Outcome
from pilothouse_session.store.schedules import Key, Row
from pilothouse_session.v1.schedules_pb2 import Claim, StoredSchedule
from pilothouse_session.v1.state_pb2 import State

log = logging.getLogger(__name__)

_DUE_AT_ONCE = 2000
_FIRING_AT_ONCE = 50
# Further than the next sweep.
_LOOK_AHEAD_MS = 2000
# When to learn the next due times of those that are being fired.
_LOOK_AGAIN_MS = 500
_NEVER_MS = 2**62

_PASSING = (errors_pb2.REFUSAL_REASON_UNAVAILABLE, errors_pb2.REFUSAL_REASON_OVERLOADED)
_ALREADY_OVER = (errors_pb2.REFUSAL_REASON_UNKNOWN_TURN, errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION)


class SessionCatalog(Protocol):
    async def create_with(
        self, request: api.CreateSessionRequest, command: Command
    ) -> tuple[str, Outcome | None]: ...

    async def get(self, id_or_name: str) -> State: ...


def unknown_schedule(name: str) -> Refused:
    return Refused(
        errors_pb2.REFUSAL_REASON_UNKNOWN_SCHEDULE,
        f"there is no schedule {name!r:.80}",
        "list the schedules, or create one",
    )


def check_standing_session(schedule: pb.Schedule, state: State) -> None:
    """Anyone may have taken its name, and must not get what is meant for another."""
    for field in ("user", "agent") if schedule.agent else ("user",):
        if (theirs := getattr(state, field)) != getattr(schedule, field):
            has = f"the {field} {theirs!r}" if theirs else f"no {field}"
            raise Refused(
                errors_pb2.REFUSAL_REASON_NAME_TAKEN,
                f"session {schedule.session!r} has {has}, unlike the schedule",
                "give the schedule another session",
            )


class Schedules:
    def __init__(
        self,
        database: Database,
        config: Config,
        committer: Committer,
        catalog: SessionCatalog,
        check_for_restore: Callable[[], Awaitable[object]],
        count: Callable[[str], Counter],
        *,
        fires: bool,
    ) -> None:
        """Without `fires`, it fires only when a client asks."""
        self._database = database
        self._config = config
        self._committer = committer
        self._catalog = catalog
        self._check_for_restore = check_for_restore
        self._count = count
        self.declared = declared_schedules(config.schedules)
        # When this replica last looked at each of the config's, and when it must look again.
        self._seen_ms = dict.fromkeys(self.declared, now_ms())
        self._look_ms = dict.fromkeys(self.declared, 0)
        self._is_firing, self._has_retired = fires, False
        self._visits: dict[Key, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_FIRING_AT_ONCE)
        self._tasks = Tasks()

    # Records.

    def record_of(self, key: Key, row: Row | None) -> StoredSchedule | None:
        """As this replica sees it. One that the API made is not replaced by its namesake in the config."""
        record = row.record() if row else None
        if record and not record.schedule.from_config:
            return record
        if key not in self.declared:
            return None
        record = record or StoredSchedule(id=mint("sch"))
        if row and row.due_ms is None and not record.schedule.paused:
            # What fell due while it was out of the config was not missed.
            rules.start_from(record, self._seen_ms[key])
        rules.redefine(record, self.declared[key], self._seen_ms[key])
        return record

    async def load(self, key: Key) -> tuple[Row | None, StoredSchedule]:
        row = await self._database.read(store.load, key)
        if (record := self.record_of(key, row)) is None:
            raise unknown_schedule(key[1])
        return row, record

    async def change(
        self, key: Key, edit: Callable[[StoredSchedule], Awaitable[None] | None]
    ) -> StoredSchedule:
        """Edits it again if another write came first."""
        while True:
            row, record = await self.load(key)
            if editing := edit(record):
                await editing
            if row and (row.stored, row.due_ms) == (record.SerializeToString(), rules.sweep_ms(record)):
                return record
            # A restore that this finds changes every version, so nothing is claimed on a backup's record.
            await self._check_for_restore()
            if await self._database.write(store.save, key, row, record):
                known = StoredSchedule.FromString(row.stored).schedule.firings if row else ()
                for firing in record.schedule.firings:
                    if firing not in known:
                        self._report(key, firing)
                return record

    def _report(self, key: Key, firing: pb.Firing) -> None:
        self._count(outcome := enum_word(pb.FiringOutcome, firing.outcome)).inc()
        if outcome not in ("submitted", "overlapped"):
            log.warning("the schedule %s of tenant %s did not fire: %s", key[1], key[0], firing.reason)

    # The sweep.

    async def sweep(self) -> int:
        """Starts to fire what is due. Returns the next due time, or a far one if none is soon."""
        if not self._is_firing:
            return _NEVER_MS
        if not self._has_retired:
            await self._database.write(store.retire_others, list(self.declared))
            self._has_retired = True
        stored = await self._database.read(
            store.due, now_ms() + _LOOK_AHEAD_MS, list(self.declared), _DUE_AT_ONCE
        )
        now, times = now_ms(), [*stored, *self._look_ms.items()]
        for key, due_ms in times:
            if due_ms <= now and key not in self._visits:
                self._visits[key] = self._tasks.spawn(self._visit(key))
        return min((ms if ms > now else now + _LOOK_AGAIN_MS for _, ms in times), default=_NEVER_MS)

    async def sweep_and_wait(self) -> None:
        """A visit that is under way may have read an earlier time, so it ends first."""
        await asyncio.gather(*self._visits.values())
        await self.sweep()
        await asyncio.gather(*self._visits.values())

    async def close(self) -> None:
        self._is_firing = False
        await self._tasks.cancel()

    async def _visit(self, key: Key) -> None:
        try:
            # What fails here is still in the index at the next sweep.
            with contextlib.suppress(Refused):
                async with self._slots:
                    await self._fire_due(key)
        finally:
            del self._visits[key]

    async def _fire_due(self, key: Key) -> None:
        async def claim(record: StoredSchedule) -> None:
            due_ms = rules.next_due_ms(record)
            if record.HasField("claim") or due_ms is None or due_ms > now:
                return
            if not self._leaves_to_others(record.schedule, due_ms):
                rules.claim_due(record, await self._prepare(key[0], record), now)

        while True:
            now = now_ms()
            record = await self.change(key, claim)
            if not record.HasField("claim") or self._leaves_to_others(
                record.claim.schedule, record.claim.firing.due_time.ToMilliseconds()
            ):
                break
            await self._finish(key, record.claim)
        if declared := self.declared.get(key):
            if not (record.schedule.from_config or self._look_ms[key]):
                log.warning(
                    "schedules.%s in the config does not run, since the API has made a schedule of that "
                    "name; delete that one, or rename this one",
                    declared.name,
                )
            self._seen_ms[key] = now
            self._look_ms[key] = rules.cron_in(declared).next_after(now) or _NEVER_MS

    def _leaves_to_others(self, schedule: pb.Schedule, due_ms: int) -> bool:
        """For a while, since in a rolling deploy another replica may have the agent that this one lacks."""
        is_known = not schedule.agent or schedule.agent in self._config.agents
        return not is_known and now_ms() - due_ms < self._config.runtime.lease * 1000

    # Firing.

    async def run_now(self, key: Key, idempotency_key: str, caller: str) -> pb.Firing:
        digest = hashlib.sha256((idempotency_key or mint("run")).encode()).hexdigest()[:32]

        async def claim(record: StoredSchedule) -> None:
            own = rules.run_key(record, digest)
            if not (record.HasField("claim") or rules.receipt_for(record, own)):
                rules.claim_run(record, own, caller, await self._prepare(key[0], record), now_ms())

        while True:
            record = await self.change(key, claim)
            if firing := rules.receipt_for(record, own := rules.run_key(record, digest)):
                return firing
            firing, refused = await self._finish(key, record.claim)
            if record.claim.key == own:
                if refused:
                    raise refused
                return firing

    async def _prepare(self, tenant: str, record: StoredSchedule) -> rules.Earlier:
        """It waits out its user's deletion, which the claim loses to."""
        if record.schedule.user:
            await deletion.admit_user(self._database, tenant, record.schedule.user)
        return await self._database.read(store.earlier_turns, record)

    async def _finish(self, key: Key, claim: Claim) -> tuple[pb.Firing, Refused | None]:
        firing, refusal = pb.Firing(), None
        firing.CopyFrom(claim.firing)
        try:
            with acting_as(caller := Principal(key[0], Role.USER, f"schedule:{key[1]}")):
                firing.session_id, firing.turn_id = await self._submit(claim, caller)
            firing.outcome = pb.FIRING_OUTCOME_SUBMITTED
        except Refused as refused:
            if refused.reason in _PASSING:
                raise
            firing.outcome, firing.reason, refusal = pb.FIRING_OUTCOME_FAILED, str(refused), refused
        is_gone = refusal is not None and refusal.reason == errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION

        def end(record: StoredSchedule) -> None:
            # Unless another replica has.
            if record.claim.key == claim.key:
                rules.end_claim(record, firing)
                if is_gone and is_session_id(record.schedule.session):
                    rules.pause(record, "its session was deleted")

        await self.change(key, end)
        return firing, refusal

    async def _submit(self, claim: Claim, caller: Principal) -> tuple[str, str]:
        """Returns the session and the turn."""
        schedule, agent = claim.schedule, claim.schedule.agent or self._config.default_agent
        if claim.HasField("replaces"):
            cancel = api.CancelRequest(turn_id=claim.replaces.turn_id, reason="replaced by the next firing")
            try:
                await self._committer.submit(claim.replaces.session_id, cancel, caller)
            except Refused as refused:
                if refused.reason not in _ALREADY_OVER:
                    raise
        trigger = Trigger(schedule=schedule.name, due_time=claim.firing.due_time)
        submit = api.SubmitRequest(text=schedule.text, trigger=trigger, idempotency_key=claim.key)
        creation = api.CreateSessionRequest(agent=agent, user=schedule.user, metadata=schedule.metadata)
        outcome = None
        if schedule.session:
            session_id = await self._standing_session(caller.tenant, schedule, creation)
        else:
            creation.idempotency_key = claim.key
            session_id, outcome = await self._catalog.create_with(creation, submit)
        # A repeat finds the first one's receipt.
        outcome = outcome or await self._committer.submit(session_id, submit, caller)
        return session_id, cast(api.SubmitResponse, outcome.reply).turn_id

    async def _standing_session(
        self, tenant: str, schedule: pb.Schedule, creation: api.CreateSessionRequest
    ) -> str:
        name = creation.name = schedule.session
        if not is_session_id(name) and await self._database.read(reads.find, tenant, "name", name) is None:
            await self._catalog.create_with(creation, Repair())
        check_standing_session(schedule, state := await self._catalog.get(name))
        if state.agent not in self._config.agents:
            raise unknown_agent(state.agent, self._config.agents)
        return state.session_id
