"""Shares calls among the tool workers that are connected to this replica, and wakes the turns that wait.

A turn that finds no free worker gives up its runner, and queues in the store. Any replica that has a free
worker wakes it and gives it one of its own runners, so the turn moves to a process that can reach the worker.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from pilothouse._common.channels import Outgoing
from pilothouse._common.clock import steady_ms, wait_for_event
from pilothouse._server.database import Database
from pilothouse._server.remote_tools import version_of
from pilothouse.errors import Refused, unavailable
from pilothouse.v1 import tool_relay_pb2 as relay
from pilothouse.v1.remote_tools_pb2 import OfferedCall
from pilothouse_session.core.lifecycle import Wake
from pilothouse_session.core.queries import CALL_QUEUE, FIRST_MODEL_QUEUE
from pilothouse_session.jobs.pacer import queue_heads
from pilothouse_session.store.committer import Commit, Committer
from pilothouse_session.store.tool_workers import StoredWorker

# Between looks at the queue, which other replicas add to unannounced. A burst of changes shares one.
_LEAST_SECONDS, _MOST_SECONDS = 0.01, 0.2
# With no worker here, it looks only for turns whose tool has left `[tools] remote`.
_IDLE_SECONDS = 30
# How long a call keeps its runner while it waits for a busy worker, and how many calls may, for each slot.
_WAIT_SECONDS = 1
_WAITING_PER_SLOT = 2
# How long a slot is kept for a turn that was woken for it.
_RESERVED_MS = 1000
# A worker that says it is busy is finishing calls from before it reconnected.
_REST_MS = 500


@dataclass(eq=False)
class Worker:
    stored: StoredWorker
    outgoing: Outgoing[OfferedCall] = field(default_factory=Outgoing)
    # Why its stream ends.
    ending: Refused = field(default_factory=lambda: unavailable("the server is stopping", "connect again"))
    tickets: set[str] = field(default_factory=set)
    last_offer: int = 0
    rests_until_ms: int = 0

    def __post_init__(self) -> None:
        self.versions = {tool.schema.name: version_of(tool) for tool in self.stored.request.tools}
        self.names = {
            *self.versions,
            *(alias for tool in self.stored.request.tools for alias in tool.aliases),
        }

    @property
    def room(self) -> int:
        return 0 if steady_ms() < self.rests_until_ms else self.stored.request.max_calls - len(self.tickets)


@dataclass(eq=False)
class _Offer:
    request: relay.OfferCall
    # The stream of the tools replica that made it, and the id of its question.
    origin: Outgoing[relay.RelayReply]
    question_id: int
    worker: Worker | None = None
    timer: asyncio.TimerHandle | None = None


@dataclass
class _Reservation:
    until_ms: int
    used: bool = False


class ToolWorkers:
    def __init__(
        self,
        database: Database,
        committer: Committer,
        remote_tools: Collection[str],
        free_runners: Callable[[], int],
    ) -> None:
        self._remote_tools = remote_tools
        self._database = database
        self._committer = committer
        self._free_runners = free_runners
        self._by_tenant: dict[str, list[Worker]] = {}
        # By ticket.
        self._offers: dict[str, _Offer] = {}
        # By tenant: the offers that wait here for a slot, in order.
        self._waiting: defaultdict[str, list[_Offer]] = defaultdict(list)
        # By tenant and tool: whether turns queue in the store, and by session those woken from there.
        self._backlogs: set[tuple[str, str]] = set()
        self._reserved: dict[tuple[str, str], dict[str, _Reservation]] = {}
        self._lacks_runners = False
        self._offer_numbers = itertools.count(1)
        self._changed = asyncio.Event()

    @property
    def connected(self) -> list[Worker]:
        return [worker for workers in self._by_tenant.values() for worker in workers]

    def add(self, worker: Worker) -> None:
        self._by_tenant.setdefault(worker.stored.tenant, []).append(worker)
        self._serve_waiting(worker.stored.tenant)
        self._changed.set()

    def remove(self, worker: Worker) -> None:
        """It gets no more offers. It may still finish those that it has."""
        workers = self._by_tenant.get(tenant := worker.stored.tenant, [])
        if worker in workers:
            workers.remove(worker)
            if not workers:
                del self._by_tenant[tenant]
            worker.outgoing.close()
            for ticket in worker.tickets:
                self._offers[ticket].origin.put(relay.RelayReply(orphaned_ticket=ticket))
            self._serve_waiting(tenant)

    # Offers.

    def offer(self, question: relay.RelayQuestion, origin: Outgoing[relay.RelayReply]) -> None:
        offer, call = _Offer(question.offer, origin, question.id), question.offer.call
        self._offers[call.ticket] = offer
        workers = self._workers_for(offer)
        was_woken = call.session_id in self._reserved.get((call.tenant, call.tool), ())
        if not workers:
            self._turn_down(offer, relay.OFFER_OUTCOME_NO_WORKER)
        elif (call.tenant, call.tool) in self._backlogs and not was_woken:
            self._turn_down(offer, relay.OFFER_OUTCOME_BUSY)
        elif not self._send(offer, workers):
            waiting = self._waiting[call.tenant]
            most = _WAITING_PER_SLOT * sum(worker.stored.request.max_calls for worker in workers)
            if offer.request.waits and (was_woken or len(waiting) < most):
                waiting.insert(0 if was_woken else len(waiting), offer)
                offer.timer = asyncio.get_running_loop().call_later(
                    _WAIT_SECONDS, self._turn_down, offer, relay.OFFER_OUTCOME_BUSY
                )
            else:
                self._turn_down(offer, relay.OFFER_OUTCOME_BUSY)

    def end_offer(self, end: relay.EndOffer) -> None:
        if (offer := self._offers.pop(end.ticket, None)) is None:
            return
        self._stop_waiting(offer)
        if worker := offer.worker:
            worker.tickets.remove(end.ticket)
            if end.declined:
                worker.rests_until_ms = steady_ms() + _REST_MS
            if end.lapsed:
                # A process that is paused, or whose event loop is blocked, keeps its stream open.
                worker.ending = unavailable("the worker fell silent during a call", "connect again")
                self.remove(worker)
            self._serve_waiting(worker.stored.tenant)
            if self._backlogs:
                self._changed.set()

    def end_offers_of(self, origin: Outgoing[relay.RelayReply]) -> None:
        """Nothing will say when these end. A worker that is still at them declines what it cannot take."""
        ended = [(ticket, offer) for ticket, offer in self._offers.items() if offer.origin is origin]
        for _, offer in ended:
            self._stop_waiting(offer)
        for ticket, _ in ended:
            self.end_offer(relay.EndOffer(ticket=ticket))

    def _workers_for(self, offer: _Offer) -> list[Worker]:
        call, versions = offer.request.call, offer.request.versions
        return [
            each for each in self._by_tenant.get(call.tenant, ()) if each.versions.get(call.tool) in versions
        ]

    def _send(self, offer: _Offer, workers: list[Worker]) -> bool:
        """To the worker with the fewest calls. Equals take turns."""
        if not (free := [worker for worker in workers if worker.room > 0]):
            return False
        worker = offer.worker = min(free, key=lambda each: (len(each.tickets), each.last_offer))
        call = offer.request.call
        self._stop_waiting(offer)
        if reservation := self._reserved.get((call.tenant, call.tool), {}).get(call.session_id):
            reservation.used = True
        worker.tickets.add(call.ticket)
        worker.last_offer = next(self._offer_numbers)
        worker.outgoing.put(call)
        offer.origin.put(relay.RelayReply(id=offer.question_id, offer_outcome=relay.OFFER_OUTCOME_SENT))
        return True

    def _turn_down(self, offer: _Offer, outcome: relay.OfferOutcome.ValueType) -> None:
        self._stop_waiting(offer)
        del self._offers[offer.request.call.ticket]
        offer.origin.put(relay.RelayReply(id=offer.question_id, offer_outcome=outcome))

    def _stop_waiting(self, offer: _Offer) -> None:
        if offer.timer:
            offer.timer.cancel()
            offer.timer = None
            self._waiting[offer.request.call.tenant].remove(offer)

    def _serve_waiting(self, tenant: str) -> None:
        for offer in list(self._waiting.get(tenant, ())):
            if not (workers := self._workers_for(offer)):
                self._turn_down(offer, relay.OFFER_OUTCOME_NO_WORKER)
            else:
                self._send(offer, workers)

    # The turns that queue in the store.

    def on_commit(self, commit: Commit) -> None:
        # The worker may have come between the turn's refusal and this commit.
        if commit.state.parked and self._by_tenant:
            self._changed.set()

    async def wake_forever(self) -> None:
        while True:
            self._changed.clear()
            with contextlib.suppress(Refused):
                if session_ids := await self._pick_turns():
                    # One that fails is still in the queue at the next look.
                    wakes = [self._committer.submit(session_id, Wake()) for session_id in session_ids]
                    await asyncio.gather(*wakes, return_exceptions=True)
                    self._changed.set()
            await asyncio.sleep(_LEAST_SECONDS)
            # Nothing announces that a runner has room again.
            while self._lacks_runners and self._by_tenant and not self._free_runners():
                await asyncio.sleep(_LEAST_SECONDS)
            await wait_for_event(self._changed, _MOST_SECONDS if self._by_tenant else _IDLE_SECONDS)

    async def _pick_turns(self) -> list[str]:
        """Those that have waited longest, as many as there is room for."""
        queued = await self._database.read(queue_heads, CALL_QUEUE, FIRST_MODEL_QUEUE)
        now, free_runners = steady_ms(), self._free_runners()
        self._reserved = {
            key: kept
            for key, reserved in self._reserved.items()
            if (kept := {session_id: each for session_id, each in reserved.items() if each.until_ms > now})
        }
        self._backlogs.clear()
        self._lacks_runners = False
        picked: list[str] = []
        for turn in sorted(queued, key=lambda turn: turn.rank):
            [queue] = turn.models
            key = tenant, tool = turn.tenant, queue[1:]
            reserved = self._reserved.setdefault(key, {})
            unused = [session_id for session_id, each in reserved.items() if not each.used]
            if turn.session_id in unused:
                # It was woken in vain, as for a worker of another version.
                continue
            workers = [worker for worker in self._by_tenant.get(tenant, ()) if tool in worker.names]
            if tool not in self._remote_tools:
                reserved[turn.session_id] = _Reservation(now + _IDLE_SECONDS * 1000)
            elif not workers:
                continue
            elif len(picked) >= free_runners:
                self._lacks_runners = True
                self._changed.set()
                continue
            elif queue.startswith(CALL_QUEUE):
                if len(unused) >= sum(worker.room for worker in workers):
                    self._backlogs.add(key)
                    continue
                reserved[turn.session_id] = _Reservation(now + _RESERVED_MS)
            picked.append(turn.session_id)
        return picked
