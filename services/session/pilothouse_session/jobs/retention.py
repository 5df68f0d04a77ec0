"""Deletes sessions and users when a client asks, and sessions that [retention] says are old.

What they left in other services is erased afterwards. Each erasure may be repeated, so replicas need not
agree on who does it.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import grpc

from pilothouse._common.channels import bearer, from_rpc_error, open_channel
from pilothouse._common.clock import ClockCheck, now_ms, wait_for_event
from pilothouse._common.identity import TENANT_HEADER
from pilothouse._common.retry import backoff
from pilothouse._common.tasks import Tasks
from pilothouse._server.database import Database
from pilothouse.config import ClusterConfig
from pilothouse.config._deployment import RetentionConfig
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.erasure_pb2 import EraseFilesRequest, EraseLabelsRequest
from pilothouse.v1.erasure_pb2_grpc import JudgeErasureServiceStub, ToolsErasureServiceStub
from pilothouse_session.core import children, queries, views
from pilothouse_session.core.queries import Activity
from pilothouse_session.core.refusals import key_conflict, unknown_session
from pilothouse_session.delivery.children import ChildRelay
from pilothouse_session.store import deletion, reads, usage
from pilothouse_session.store.committer import Committer
from pilothouse_session.store.deletion import SESSION_PARTS, Erasure, Part, Target
from pilothouse_session.store.reader import Subscriptions
from pilothouse_session.v1.state_pb2 import State

if TYPE_CHECKING:
    from pilothouse_session.delivery.relay import Relay

log = logging.getLogger(__name__)

_DAY_MS = 86_400_000
_EXPIRY_SECONDS = 60
_EXPIRED_AT_ONCE = 500
_DESCENDANTS_NAMED = 10
# One transaction deletes so many of a user's sessions, or fewer if they have more events than this.
_DELETED_AT_ONCE, _EVENTS_AT_ONCE = 50, 5000
_USAGE_ROWS_AT_ONCE = 1000
# A user's deletion is left to the call that began it for this long.
_TAKE_OVER_MS = 30_000

_ALREADY_OVER = (errors_pb2.REFUSAL_REASON_UNKNOWN_TURN, errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION)

# Says for each erasure whether it is done.
Erase = Callable[[Sequence[Erasure]], Awaitable[list[bool]]]
_Ask = Callable[[grpc.aio.Channel, Erasure, tuple[tuple[str, str], ...]], Awaitable[object]]

REPEAT_AFTER_MS = 5 * 60_000
_ERASED_AT_ONCE = 16
_CALL_SECONDS = 30
_FIRST_RETRY_SECONDS = 0.25
_POLL_SECONDS = 10
_FINISH_SECONDS = 2


class Deleter:
    def __init__(
        self,
        database: Database,
        retention: RetentionConfig,
        committer: Committer,
        subscriptions: Subscriptions,
        eraser: Eraser,
        child_relay: ChildRelay,
    ) -> None:
        self._database = database
        self._retention = retention
        self._committer = committer
        self._subscriptions = subscriptions
        self._eraser = eraser
        self._child_relay = child_relay
        self._user_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        eraser.add(Part.USER, self._finish_users)

    async def delete(self, tenant: str, request: api.DeleteSessionRequest) -> None:
        session_id, key = request.session_id, request.idempotency_key
        while True:
            found, receipts = await self._database.read(reads.load, [session_id], [key])
            stored = found.get(session_id)
            if stored is None or queries.tenant(stored.state) != tenant:
                if await self._database.read(deletion.was_deleted_with, tenant, session_id, key):
                    return
                raise unknown_session(session_id)
            if receipts:
                raise key_conflict()
            await self._refuse_while_at_work(stored.state)
            if await self._remove([Target(session_id, tenant, stored.version)], key):
                return

    async def delete_user(self, tenant: str, user: str) -> int:
        """Returns how many sessions it deleted. If it is cut short, the eraser of some replica goes on."""
        await self._database.free(deletion.begin_user, tenant, user, now_ms() + _TAKE_OVER_MS)
        return await self._finish_user(tenant, user)

    async def _finish_users(self, due: Sequence[Erasure]) -> list[bool]:
        for erasure in due:
            await self._finish_user(erasure.tenant, erasure.user)
        return [True] * len(due)

    async def _finish_user(self, tenant: str, user: str) -> int:
        database, count = self._database, 0
        async with self._user_locks.setdefault(deletion.user_key(tenant, user), asyncio.Lock()):
            while found := await database.read(deletion.sessions_to_delete, tenant, user, _DELETED_AT_ONCE):
                were_at_work = await asyncio.gather(*(self._stop_work(stored.state) for stored in found))
                targets, events = [], 0
                for stored, has_changed in zip(found, were_at_work, strict=True):
                    if events < _EVENTS_AT_ONCE and not has_changed:
                        targets.append(Target(stored.state.session_id, tenant, stored.version))
                        events += queries.event_count(stored.state)
                removed = await self._remove(targets) if targets else []
                count += sum(target.session_id in removed for target in targets)
            while await database.free(usage.remove_name, tenant, user, _USAGE_ROWS_AT_ONCE):
                pass
            await database.free(deletion.end_user, tenant, user, now_ms())
        self._eraser.wake()
        return count

    async def _stop_work(self, state: State) -> bool:
        """Cancels its turns, so that their tools stop and their usage is logged. False if it had none."""
        if self._database.is_full:
            return False
        # The queue first, or the next turn would start.
        turn_ids = [*(item.turn_id for item in reversed(queries.queue(state))), state.turn.turn_id]
        cancels = [
            self._committer.submit(
                state.session_id, api.CancelRequest(turn_id=turn_id, reason="the user was deleted")
            )
            for turn_id in filter(None, turn_ids)
        ]
        for outcome in await asyncio.gather(*cancels, return_exceptions=True):
            if isinstance(outcome, Refused) and outcome.reason not in _ALREADY_OVER:
                raise outcome
        if state.agenda.orders and not cancels:
            await self._child_relay.pass_down(state)
        return bool(cancels)

    async def preview(self, state: State) -> api.PreviewDeletionResponse:
        """What the store knows of it. The caller adds the session and its pending actions."""
        count, oldest = await self._database.read(
            reads.oldest_descendants, state.session_id, _DESCENDANTS_NAMED
        )
        preview = api.PreviewDeletionResponse(
            descendants=count,
            first_descendants=[views.session(each) for each in oldest],
            pending_deliveries=await self._database.read(reads.pending_deliveries, state.session_id),
        )
        try:
            await self._refuse_while_at_work(state)
        except Refused as refused:
            if refused.reason != errors_pb2.REFUSAL_REASON_WRONG_STATUS:
                raise
            preview.obstacle = f"{refused.message}; {refused.way_out}"
        return preview

    async def _refuse_while_at_work(self, state: State) -> None:
        def refusal(what: str, way_out: str) -> Refused:
            reason = errors_pb2.REFUSAL_REASON_WRONG_STATUS
            return Refused(reason, what, f"{way_out}, then delete the session")

        # On a full disk a turn can neither go on nor be cancelled, and it may be what filled it.
        stuck = self._database.is_full
        if state.turn.status == ev.TURN_STATUS_RUNNING and not stuck:
            raise refusal(f"turn {state.turn.turn_id} is running", "cancel it or wait for it")
        if state.agenda.orders and not stuck:
            # A cancel that has just returned may still be on its way down.
            await self._child_relay.pass_down(state)
            for child in await self._database.read(reads.busy_descendants, state.session_id):
                if child.turn.status == ev.TURN_STATUS_RUNNING:
                    raise refusal(f"its child {child.session_id} is running", "cancel the turn")
        if parent_id := state.parent.session_id:
            await self._child_relay.pass_up(state)
            parent = await self._database.read(reads.find, None, "id", parent_id)
            if parent and any(child.report.session_id == state.session_id for child in parent.children):
                raise refusal(f"its parent {parent_id} waits for it", "cancel its turn")
            if parent and children.find_order(parent, state.session_id):
                # Delivered later, that order would create the child again.
                await self._child_relay.pass_down(parent)

    async def discard(self, orphan: State) -> None:
        found, _ = await self._database.read(reads.load, [orphan.session_id])
        for stored in found.values():
            await self._remove([Target(orphan.session_id, queries.tenant(orphan), stored.version)])

    async def delete_idle(self, tenant: str, session_ids: Sequence[str]) -> None:
        """In one transaction. Any that is at work stays."""
        found, _ = await self._database.read(reads.load, session_ids)
        targets = []
        for session_id, stored in found.items():
            with contextlib.suppress(Refused):
                await self._refuse_while_at_work(stored.state)
                targets.append(Target(session_id, tenant, stored.version))
        if targets:
            await self._remove(targets)

    async def expire_forever(self) -> None:
        while True:
            with contextlib.suppress(Refused):
                await self._database.keep_reserve()
                await self.expire(now_ms())
            await asyncio.sleep(_EXPIRY_SECONDS)

    async def expire(self, now: int) -> None:
        """A session that gets a command meanwhile has another version, and stays."""
        retention = self._retention
        for activity, days in ((Activity.IDLE, retention.days), (Activity.HELD, retention.held_days)):
            if days is None:
                continue
            before_ms = now - int(days * _DAY_MS)
            while old := await self._database.read(deletion.expired, activity, before_ms, _EXPIRED_AT_ONCE):
                # One at a time, so that commits get their turns on the writer's thread.
                for target in old:
                    await self._remove([target])
        before_ms = now - int(retention.receipt_days * _DAY_MS)
        while await self._database.write(deletion.forget_keys, before_ms, _EXPIRED_AT_ONCE):
            pass

    async def _remove(self, targets: Sequence[Target], key: str = "") -> list[str]:
        parts = [part for part in self._eraser.parts if part in SESSION_PARTS]
        removed = await self._database.free(deletion.delete, targets, key, parts, now_ms())
        for session_id in removed:
            self._committer.forget(session_id)
            self._subscriptions.hint(session_id, None)
            self._eraser.wake()
        return removed


class Eraser:
    """Each part has its own loop, so one service's outage holds up nothing else."""

    def __init__(self, database: Database, erase: Mapping[Part, Erase]) -> None:
        self._database = database
        self._erase: dict[Part, Erase] = {}
        self._wake: dict[Part, asyncio.Event] = {}
        self._behind: set[Part] = set()
        self._clock_checks: dict[Part, ClockCheck] = {}
        for part, function in erase.items():
            self.add(part, function)

    def add(self, part: Part, erase: Erase) -> None:
        self._erase[part], self._wake[part], self._clock_checks[part] = erase, asyncio.Event(), ClockCheck()

    @property
    def parts(self) -> list[Part]:
        return list(self._erase)

    def wake(self) -> None:
        self._behind.update(self._erase)
        for event in self._wake.values():
            event.set()

    async def erase_forever(self, part: Part) -> None:
        failures = 0
        while True:
            self._wake[part].clear()
            if await self._erase_all(part):
                failures, wait = 0, float(_POLL_SECONDS)
            else:
                failures, wait = failures + 1, backoff(failures, _FIRST_RETRY_SECONDS, _POLL_SECONDS)
            await wait_for_event(self._wake[part], wait)

    async def finish(self) -> None:
        """A last try, for a process that only lives to delete. What is left waits for the next start."""

        async def erase(part: Part) -> None:
            await self._erase_all(part)

        last = Tasks()
        for part in self._behind:
            last.spawn(erase(part))
        await last.wait(_FINISH_SECONDS)
        await last.cancel()

    async def _erase_all(self, part: Part) -> bool:
        """Whether nothing is due any more."""
        with contextlib.suppress(Refused):
            if self._clock_checks[part].is_due():
                now = now_ms()
                await self._database.write(deletion.bring_forward, part, now, now + REPEAT_AFTER_MS)
            while due := await self._database.read(deletion.due_erasures, part, now_ms(), _ERASED_AT_ONCE):
                self._behind.add(part)
                done = await self._try(part, due)
                tried, now = list(zip(due, done, strict=True)), now_ms()
                await self._database.write(deletion.settle, tried, now, now + REPEAT_AFTER_MS)
                if not any(done):
                    return False
            if not self._wake[part].is_set():
                self._behind.discard(part)
            return True
        return False

    async def _try(self, part: Part, due: Sequence[Erasure]) -> list[bool]:
        done = dict.fromkeys(due, False)
        ready = []
        for erasure in due:
            if part is Part.WORKSPACE and not await self._database.read(
                deletion.may_erase_workspace, erasure
            ):
                done[erasure] = True
            # Heads are taught again once, when all the labels are gone.
            elif not (part is Part.HEADS and await self._database.read(deletion.owes_labels, erasure.tenant)):
                ready.append(erasure)
        done.update(zip(ready, await self._erase[part](ready), strict=True))
        return list(done.values())


def erase_functions(cluster: ClusterConfig, key: str, relay: Relay | None) -> dict[Part, Erase]:
    found: dict[Part, Erase] = {
        Part.LABELS: _Peer(Part.LABELS, cluster.judge, key, _erase_labels).erase,
        Part.FILES: _Peer(Part.FILES, cluster.tools, key, _erase_files).erase,
        Part.WORKSPACE: _Peer(Part.WORKSPACE, cluster.tools, key, _erase_files).erase,
        Part.HEADS: _Peer(Part.HEADS, cluster.judge, key, _erase_labels).erase,
    }
    if relay:

        async def purge(due: Sequence[Erasure]) -> list[bool]:
            return [await relay.purge(erasure.session_id) for erasure in due]

        found[Part.STREAM] = purge
    return found


class _Peer:
    """Another service, of which any one replica will do."""

    def __init__(self, part: Part, addresses: Sequence[str], key: str, ask: _Ask) -> None:
        self._part = part
        self._addresses = addresses
        self._key = key
        self._ask = ask
        self._reported: dict[str, grpc.StatusCode] = {}

    async def erase(self, due: Sequence[Erasure]) -> list[bool]:
        done: set[Erasure] = set()
        for address in self._addresses:
            if left := [erasure for erasure in due if erasure not in done]:
                async with open_channel(address, round_robin=True) as channel:
                    results = await asyncio.gather(*(self._try(channel, address, each) for each in left))
                done.update(each for each, erased in zip(left, results, strict=True) if erased)
        return [erasure in done for erasure in due]

    async def _try(self, channel: grpc.aio.Channel, address: str, erasure: Erasure) -> bool:
        try:
            await self._ask(channel, erasure, (*bearer(self._key), (TENANT_HEADER, erasure.tenant)))
        except grpc.aio.AioRpcError as error:
            # An embedded process that only stores commands has no tools service, and that is no fault.
            if error.code() not in (grpc.StatusCode.UNIMPLEMENTED, self._reported.get(address)):
                problem = from_rpc_error(error, address).message
                log.warning("the %s of deleted sessions will be erased later: %s", self._part, problem)
            self._reported[address] = error.code()
            return False
        self._reported.pop(address, None)
        return True


async def _erase_labels(
    channel: grpc.aio.Channel, erasure: Erasure, metadata: tuple[tuple[str, str], ...]
) -> None:
    retrain = erasure.part == Part.HEADS
    request = EraseLabelsRequest(
        tenant=erasure.tenant, session_id="" if retrain else erasure.session_id, retrain=retrain
    )
    await JudgeErasureServiceStub(channel).EraseLabels(request, metadata=metadata, timeout=_CALL_SECONDS)


async def _erase_files(
    channel: grpc.aio.Channel, erasure: Erasure, metadata: tuple[tuple[str, str], ...]
) -> None:
    if erasure.part == Part.WORKSPACE:
        request = EraseFilesRequest(tenant=erasure.tenant, user=erasure.user)
    else:
        request = EraseFilesRequest(tenant=erasure.tenant, session_id=erasure.session_id)
    await ToolsErasureServiceStub(channel).EraseFiles(request, metadata=metadata, timeout=_CALL_SECONDS)
