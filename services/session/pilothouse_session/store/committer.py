"""Group commit: decides every waiting command, and stores the outcomes in one transaction.

Commands are decided on a cached state, and the write checks that state's version. An outcome that
writes nothing has no such check, so it stands only when it was decided on a state just read.
"""

from __future__ import annotations

import asyncio
import functools
import hashlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from google.protobuf.message import Message
from prometheus_client import Histogram

from pilothouse._common.channels import pages
from pilothouse._common.clock import now_ms
from pilothouse._common.identity import Principal
from pilothouse._common.ids import is_session_id, mint
from pilothouse._common.limits import KIB, PAGE_BYTES
from pilothouse._server.database import Database
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse.v1 import session_pb2
from pilothouse.v1.events_pb2 import Budget, Event, EventBatch
from pilothouse.v1.worker_pb2 import Append, RenewBody, RenewRun, WorkerReply
from pilothouse_session.core import queries
from pilothouse_session.core.change import NO_LIMITS, AgentLimits, Decision, DecisionContext
from pilothouse_session.core.children import Forwarded
from pilothouse_session.core.decide import Command, decide
from pilothouse_session.core.refusals import key_conflict, too_many_commands, unknown_session
from pilothouse_session.core.restores import Restored
from pilothouse_session.core.search_fold import INDEXED_KINDS
from pilothouse_session.store import reads, timers, writes
from pilothouse_session.store.batcher import Batcher, Job, as_refusal
from pilothouse_session.store.identity import Fence
from pilothouse_session.store.reads import Receipt, Stored
from pilothouse_session.store.tables import Row, commit_row
from pilothouse_session.store.writes import Write, write_of
from pilothouse_session.v1.state_pb2 import State

_UNSENT_BYTES = 16 * KIB
_CACHED_SESSIONS = 10_000
_UNSTORED = -1

# The date of a receipt that came with its session's creation key, and so must last as long as that does.
NEVER_OLD_MS = 2**62


@dataclass(slots=True)
class Commit:
    """What one session stored in one transaction."""

    before: State
    state: State
    # Empty when they are too large to pass around. Readers then find a gap, and go to the store.
    events: Sequence[Event]
    # The same as a serialized EventBatch.
    batch: bytes = b""
    # Likewise, others' events from just before, such as a dispatch. An append's reply with them saves a read.
    unsent: bytes = b""


@dataclass(slots=True)
class Outcome:
    reply: Message
    commit: Commit


@dataclass(slots=True)
class QueuedCommand:
    session_id: str
    command: Command
    # None for a worker or a sweep, which serve every tenant.
    caller: Principal | None
    needs_fresh_state: bool = False
    # The state on which it was first decided, if another replica then wrote first.
    lost_on: State | None = None
    # The session to create first, and its idempotency key.
    new: tuple[State, str] | None = None


_Job = Job[QueuedCommand, Outcome]


class Committer:
    def __init__(
        self,
        database: Database,
        config: Config,
        *,
        outbox: bool,
        choose_runner: Callable[[State, PlannedRuns], str | None],
        on_commit: Callable[[Commit], None],
        observer: CommitObserver,
        webhooks: DeliverySource,
        detector: FenceSource,
    ) -> None:
        self._database = database
        self._lease_ms = int(config.runtime.lease * 1000)
        self._manual = config.dispatch == "manual"
        self._limits = config.limits
        self._agent_limits = {
            name: AgentLimits(
                Budget(**agent.budget.model_dump(exclude_defaults=True)),
                agent.max_children,
                agent.kind.takes_steers,
            )
            for name, agent in config.agents.items()
        }
        self._outbox = outbox
        self._choose_runner = choose_runner
        self._on_commit = on_commit
        self._observer = observer
        self._webhooks = webhooks
        self._detector = detector
        # Not cachetools, whose lookups are Python code: they would be over 1% of a turn's function calls.
        self._cache: OrderedDict[str, Stored] = OrderedDict()
        self._batcher = Batcher(self._commit)

    def submit(
        self, session_id: str, command: Command, caller: Principal | None = None
    ) -> asyncio.Future[Outcome]:
        """To a caller, the session of another tenant does not exist."""
        return self._enqueue(QueuedCommand(session_id, command, caller))

    def create(
        self, state: State, key: str, command: Command, caller: Principal | None
    ) -> asyncio.Future[Outcome]:
        """Stores a new session with its first command. If its name or key is taken, it stays unknown."""
        return self._enqueue(QueuedCommand(state.session_id, command, caller, new=(state, key)))

    def _enqueue(self, queued: QueuedCommand) -> asyncio.Future[Outcome]:
        if queued.caller:
            lane = queued.caller.tenant
            if self._batcher.waiting(lane) >= self._limits.pending_commands:
                raise too_many_commands(self._limits.pending_commands)
        else:
            # A session that is not cached has a lane of no tenant, until its first command has read it.
            state = queued.new[0] if queued.new else self.cached(queued.session_id)
            lane = queries.tenant(state) if state else ""
        size = queued.command.ByteSize() if isinstance(queued.command, Message) else 0
        return self._observer.follow(
            queued.command, self._batcher.submit(queued, lane, size, _repeat_key(queued))
        )

    async def _commit(self, batch: list[_Job]) -> list[_Job]:
        """Loads, decides and stores one batch. Returns the jobs that must be decided again."""
        by_session: defaultdict[str, list[_Job]] = defaultdict(list)
        fence = await self._detector.fence()
        for job in batch:
            by_session[job.work.session_id].append(job)
            if job.work.new:
                job.work.new[0].generation = fence.generation
        known = {
            session_id: self._cache[session_id]
            for session_id, jobs in by_session.items()
            if self.cached(session_id) and not any(job.work.needs_fresh_state for job in jobs)
        }
        known |= {job.work.session_id: Stored(job.work.new[0], _UNSTORED) for job in batch if job.work.new}
        fresh = by_session.keys() - known.keys()
        stored_receipts: dict[tuple[str, str], Receipt] = {}
        if fresh:
            keys = {_idempotency_key(job.work.command) for s in fresh for job in by_session[s]} - {""}
            # Text that the database refuses, such as NUL, would fail everyone's commands.
            session_ids = [session_id for session_id in fresh if is_session_id(session_id)]
            loaded, stored_receipts = await self._database.read(reads.load, session_ids, keys)
            # Before these states replace the cached ones, which may be the only sign of a restore.
            if self._has_gone_back(loaded) and await self._detector.check(in_full=True) != fence:
                return batch
            known |= loaded

        again: list[_Job] = []
        plans: list[Plan] = []
        planned = PlannedRuns()
        for session_id, waiting in by_session.items():
            if session_id not in known:
                self.forget(session_id)
            if not (jobs := _admit(waiting, known.get(session_id))):
                continue
            plan = self._plan(known[session_id], jobs, stored_receipts, planned, fence.generation)
            writes_something, refused = plan.writes_something, plan.has_refusal
            if jobs[0].work.new and refused and len(jobs) == 1:
                plan.answer()
            elif session_id not in fresh and (refused or not writes_something):
                again += jobs
            elif writes_something:
                plans.append(plan)
            else:
                self._remember(session_id, plan.stored)
                plan.answer()

        if plans:
            lost = await self._store(plans, fence)
            if len(lost) == sum(len(plan.jobs) for plan in plans) and await self._detector.check() != fence:
                # They lost to the fence, so a session that was to be created still is.
                return again + lost
            again += lost
        for job in again:
            job.work.needs_fresh_state = True
            job.work.new = None
        return again

    def _has_gone_back(self, loaded: dict[str, Stored]) -> bool:
        return any(
            (cached := self.cached(session_id)) and stored.state.seq < cached.seq
            for session_id, stored in loaded.items()
        )

    def _plan(
        self,
        stored: Stored,
        jobs: list[_Job],
        known: dict[tuple[str, str], Receipt],
        planned: PlannedRuns,
        generation: int,
    ) -> Plan:
        """Decides one session's commands in order, each on the state that the last one left."""
        plan = Plan(stored, stored.state, jobs)
        if plan.state.generation < generation:
            try:
                context = DecisionContext(
                    now_ms(), self._lease_ms, mint, limits=self.agent_limits(plan.state.agent)
                )
                held = decide(plan.state, Restored(generation), context)
            except Exception as error:
                plan.answers = [as_refusal(error)] * len(jobs)
                return plan
            plan.state, plan.decisions, plan.events = held.state, [held], list(held.batch.events)
        for job in jobs:
            command = job.work.command
            key = _idempotency_key(command)
            request = _request_of(command) if key else None
            receipt = plan.new_receipts.get(key) or known.get((job.work.session_id, key))
            try:
                if receipt and request:
                    plan.answers.append(replay_receipt(receipt, request))
                    continue
                if job.work.lost_on and (reply := _reply_if_renewed(job.work.lost_on, plan.state, command)):
                    plan.answers.append(reply)
                    continue
                caller = job.work.caller.name if job.work.caller else ""
                context = DecisionContext(
                    now_ms(),
                    self._lease_ms,
                    mint,
                    functools.partial(self._choose_runner, plan.state, planned),
                    self._manual,
                    caller,
                    self._limits.waiting_inputs,
                    self.agent_limits(plan.state.agent),
                    from_user=bool(job.work.caller and job.work.caller.user),
                    max_timers=self._limits.timers,
                )
                decision = decide(plan.state, command, context)
            except Exception as error:
                plan.answers.append(as_refusal(error))
                continue
            if decision.state.epoch != plan.state.epoch:
                planned.add(decision.state.worker_id, queries.tenant(decision.state))
            if request:
                plan.new_receipts[key] = make_receipt(request, decision.reply)
            plan.state = decision.state
            plan.decisions.append(decision)
            plan.events += decision.batch.events
            plan.answers.append(decision.reply)
        return plan

    async def _store(self, plans: list[Plan], fence: Fence) -> list[_Job]:
        """Returns the jobs of the sessions that lost."""
        prepared = [plan.prepare() for plan in plans]
        for plan, (write, _) in zip(plans, prepared, strict=True):
            write.deliveries = self._webhooks.deliveries(plan.stored.state, plan.state, plan.events)
            write.has_open_calls = bool(plan.state.calls)
        with self._observer.commit_seconds.time():
            winners = await writes.commit(
                self._database, [write for write, _ in prepared], self._outbox, fence
            )
        lost: list[_Job] = []
        for plan, (write, commit) in zip(plans, prepared, strict=True):
            if write.session_id in winners:
                self._remember(
                    write.session_id, Stored(plan.state, write.version + 1, plan.unsent_after(commit))
                )
                self._on_commit(commit)
                if write.deliveries:
                    self._webhooks.wake()
                self._observer.committed(commit.before, plan.events)
                plan.answer(commit)
            else:
                lost += plan.jobs
                for job in plan.jobs:
                    # A cached state may be older than the request.
                    if job.work.needs_fresh_state and job.work.lost_on is None:
                        job.work.lost_on = plan.stored.state
        return lost

    def _remember(self, session_id: str, stored: Stored) -> None:
        self._cache[session_id] = stored
        self._cache.move_to_end(session_id)
        if len(self._cache) > _CACHED_SESSIONS:
            self._cache.popitem(last=False)

    def cached(self, session_id: str) -> State | None:
        """A state that was once current. Another replica may have moved on."""
        stored = self._cache.get(session_id)
        return stored.state if stored and stored.state.generation == self.generation else None

    @property
    def generation(self) -> int:
        """The store's, which a restore raises."""
        return self._detector.generation

    async def cached_seqs(self) -> dict[str, int]:
        return {session_id: state.seq for session_id in self._cache if (state := self.cached(session_id))}

    def agent_limits(self, agent: str) -> AgentLimits:
        """A session may outlive its agent's place in the config."""
        return self._agent_limits.get(agent, NO_LIMITS)

    def forget(self, session_id: str) -> None:
        self._cache.pop(session_id, None)

    async def close(self) -> None:
        await self._batcher.close()


@dataclass(slots=True)
class Plan:
    """What one session's commands in a batch come to."""

    stored: Stored
    state: State
    jobs: list[Job[QueuedCommand, Outcome]]
    answers: list[Message | Refused] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    new_receipts: dict[str, Receipt] = field(default_factory=dict)

    @property
    def has_refusal(self) -> bool:
        return any(isinstance(answer, Refused) for answer in self.answers)

    @property
    def writes_something(self) -> bool:
        return (
            bool(self.events or self.new_receipts or self.jobs[0].work.new) or self.state != self.stored.state
        )

    def prepare(self) -> tuple[Write, Commit]:
        """With what to pass around once it is stored."""
        state, new = self.state, self.jobs[0].work.new
        session_id = state.session_id
        write = write_of(state, self.stored.version)
        write.turns = [
            (session_id, turn.turn_id, turn.SerializeToString())
            for decision in self.decisions
            for turn in decision.ended_turns
        ]
        for key, receipt in self.new_receipts.items():
            write.receipts.append(
                (session_id, key, receipt.digest, receipt.reply, NEVER_OLD_MS if new else now_ms())
            )
        if state.timers or self.stored.state.timers:
            write.timers, write.ended_timers = timers.changes(self.stored.state, state, self.events)
        if new:
            write.create(state, new[1])
        if (new and state.name) or any(event.WhichOneof("body") in INDEXED_KINDS for event in self.events):
            write.queue_for_search(state)
        serialized = b"".join([decision.batch.SerializeToString() for decision in self.decisions])
        if len(serialized) > PAGE_BYTES:
            for page in pages(self.events):
                batch = EventBatch(events=page).SerializeToString()
                write.commits.append(commit_row(session_id, page[0].seq, page[-1].seq, batch))
            return write, Commit(self.stored.state, state, (), unsent=self.stored.unsent)
        if self.events:
            write.commits.append(commit_row(session_id, self.stored.state.seq + 1, state.seq, serialized))
        return write, Commit(self.stored.state, state, self.events, serialized, self.stored.unsent)

    def unsent_after(self, commit: Commit) -> bytes:
        if any(isinstance(job.work.command, Append) for job in self.jobs):
            return b""
        run_id = self.state.turn.run_id
        if not run_id or run_id != self.stored.state.turn.run_id:
            return b""
        unsent = commit.unsent + commit.batch
        return unsent if len(unsent) <= _UNSENT_BYTES else b""

    def answer(self, commit: Commit | None = None) -> None:
        commit = commit or Commit(self.state, self.state, ())
        for job, answer in zip(self.jobs, self.answers, strict=True):
            job.finish(answer if isinstance(answer, Refused) else Outcome(answer, commit))


@dataclass(slots=True)
class PlannedRuns:
    """Runs that the batch being decided will start."""

    by_runner: Counter[str] = field(default_factory=Counter)
    by_tenant: Counter[str] = field(default_factory=Counter)

    def add(self, runner: str, tenant: str) -> None:
        self.by_runner[runner] += 1
        self.by_tenant[tenant] += 1


class CommitObserver(Protocol):
    """Metrics and traces."""

    @property
    def commit_seconds(self) -> Histogram: ...

    def follow(self, command: Command, outcome: asyncio.Future[Outcome]) -> asyncio.Future[Outcome]: ...

    def committed(self, before: State, events: Sequence[Event]) -> None: ...


class DeliverySource(Protocol):
    """The webhooks, whose deliveries commit with the events that they report."""

    def deliveries(self, before: State, state: State, events: Sequence[Event]) -> list[Row]: ...

    def wake(self) -> None: ...


class FenceSource(Protocol):
    """Restore detection. A commit is lost if the store is no longer the one that its fence describes."""

    @property
    def generation(self) -> int: ...

    async def fence(self) -> Fence: ...

    async def check(self, *, in_full: bool = False) -> Fence: ...


def _repeat_key(queued: QueuedCommand) -> Hashable:
    """Workers repeat what a slow replica has not answered, which must not make it slower still."""
    match command := queued.command:
        case Append():
            return queued.session_id, command.epoch, command.number
        case RenewRun():
            return queued.session_id, command.epoch
        case RenewBody():
            return queued.session_id, command.attempt_id
    return None


def _admit(jobs: list[_Job], stored: Stored | None) -> list[_Job]:
    """Refuses the jobs for which the session does not exist, before any receipt can answer them."""
    admitted = []
    for job in jobs:
        caller = job.work.caller
        if stored and (caller is None or caller.tenant == queries.tenant(stored.state)):
            admitted.append(job)
        else:
            job.finish(unknown_session(job.work.session_id))
    return admitted


def _reply_if_renewed(before: State, state: State, command: Command) -> WorkerReply | None:
    """Answers a heartbeat without a write, if another replica has renewed its lease since `before`.

    Written again, it could lose to each later heartbeat, and so would every command in its session's commit.
    """
    match command:
        case RenewRun(epoch=epoch):
            if queries.holds_lease(state, epoch) and state.lease_until_ms != before.lease_until_ms:
                return WorkerReply()
        case RenewBody(attempt_id=attempt_id):
            ends = _lease_ends(state, attempt_id)
            # An end of 0 means that the lease was taken away. A call that has closed needs none.
            if ends != _lease_ends(before, attempt_id) and 0 not in ends:
                return WorkerReply(body_order=queries.body_order(state, attempt_id))
    return None


def _lease_ends(state: State, attempt_id: str) -> list[int]:
    return [call.lease_until_ms for call in state.calls if call.dispatch.attempt_id == attempt_id]


# Idempotency: the first reply to a request with a key is stored with the events that it caused.


def _request_of(command: object) -> Message | None:
    request = command.request if isinstance(command, Forwarded) else command
    return request if isinstance(request, Message) else None


def _idempotency_key(command: object) -> str:
    request = _request_of(command)
    # Most commands have no such field, and `getattr` is slow to find that out.
    if request is None or "idempotency_key" not in request.DESCRIPTOR.fields_by_name:
        return ""
    return getattr(request, "idempotency_key", "")


def make_receipt(request: Message, reply: Message) -> Receipt:
    return Receipt(_digest(request), reply.SerializeToString())


def replay_receipt(receipt: Receipt, request: Message) -> Message:
    if receipt.digest != _digest(request):
        raise key_conflict()
    reply_type: type[Message] = getattr(session_pb2, type(request).__name__.replace("Request", "Response"))
    return reply_type.FromString(receipt.reply)


def _digest(request: Message) -> bytes:
    return hashlib.sha256(
        request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
    ).digest()[:16]
