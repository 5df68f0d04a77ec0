"""WorkerService, the one stream that each runner and tools process keeps open. See worker.proto.

Their writes go up the stream to the committer. After each commit, the pool sends down what it means for
them: a run to start, a lease that was revoked, or a tool to abort.
"""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import cast

from pilothouse._common.channels import Outgoing, serve_stream
from pilothouse._common.clock import steady_ms
from pilothouse._common.identity import current_principal, forbidden
from pilothouse._common.tasks import Tasks
from pilothouse._server.grpc_server import Context
from pilothouse._server.links import WORKER_HEADER
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.events_pb2 import GATE_GUARD, EventBatch
from pilothouse.v1.pacing_pb2 import ModelStanding
from pilothouse.v1.worker_pb2_grpc import WorkerServiceServicer
from pilothouse_session.core import queries, recovery
from pilothouse_session.jobs.fair_share import FairShare
from pilothouse_session.jobs.pacer import Pacer
from pilothouse_session.store.batcher import as_refusal, stopping
from pilothouse_session.store.committer import Commit, Committer, Outcome, PlannedRuns
from pilothouse_session.store.reader import Reader
from pilothouse_session.telemetry import log_crashes
from pilothouse_session.v1.state_pb2 import State

# A runner knows of these, since it asked for them.
_OWN_ENDINGS = (ev.RUN_OUTCOME_COMPLETED, ev.RUN_OUTCOME_WAITING, ev.RUN_OUTCOME_DRAINED)

# The service whose key each request needs.
_SENDERS = {
    **dict.fromkeys(("append", "renew_run", "acquire_model", "model_report"), "runner"),
    **dict.fromkeys(
        ("dispatch", "renew_body", "finish_body", "read_guard_context", "read_client_tool"), "tools"
    ),
}


class WorkerApi(WorkerServiceServicer):
    def __init__(self, workers: WorkerPool, committer: Committer, reader: Reader, pacer: Pacer) -> None:
        self._pacer = pacer
        self._workers = workers
        self._committer = committer
        self._reader = reader
        self._reads = Tasks()
        self._closed = False

    async def Attach(
        self, frames: AsyncIterator[wk.AttachRequest], context: Context
    ) -> AsyncIterator[wk.AttachResponse]:
        worker_id = str(dict(context.invocation_metadata() or ()).get(WORKER_HEADER, ""))
        if not worker_id:
            raise invalid("the worker has no name", f"send one as {WORKER_HEADER}")
        if self._closed:
            raise stopping()
        worker = Worker(worker_id)
        self._workers.attach(worker)
        try:
            receive = functools.partial(self._receive, worker, current_principal().services)
            async with aclosing(serve_stream(frames, receive, worker.outgoing)) as outgoing:
                async for items in outgoing:
                    yield wk.AttachResponse(items=items)
        finally:
            self._workers.detach(worker)

    def _receive(self, worker: Worker, services: frozenset[str], frame: wk.AttachRequest) -> None:
        if "runner" not in services:
            frame.free_slots = 0
        self._workers.note_frame(worker, frame)
        for request in frame.items:
            match kind := request.WhichOneof("request"):
                case None:
                    _refuse(
                        worker,
                        request,
                        invalid("the request is unknown", "run one version of all the services"),
                    )
                case _ if (sender := _sender(request, kind)) and sender not in services:
                    way_out = f"give the {sender} service its own key, and no other service that key"
                    _refuse(worker, request, forbidden(f"only the {sender} service may send {kind}", way_out))
                case "read_tail" | "read_guard_context" | "read_client_tool" | "read_owner":
                    self._reads.spawn(self._read(worker, request))
                case "acquire_model" | "model_report":
                    paced = self._pacer.submit(request.session_id, getattr(request, kind))
                    paced.add_done_callback(functools.partial(_answer_pacing, worker, request))
                case _:
                    outcome = self._committer.submit(request.session_id, getattr(request, kind))
                    outcome.add_done_callback(functools.partial(_answer, worker, request))

    async def _read(self, worker: Worker, request: wk.WorkerRequest) -> None:
        reply, session_id = wk.WorkerReply(id=request.id), request.session_id
        try:
            if request.HasField("read_tail"):
                events, reply.last_seq = await self._reader.events(
                    None, session_id, request.read_tail.after_seq
                )
                reply.batch = EventBatch(events=events).SerializeToString()
            elif request.HasField("read_owner"):
                reply.owner.CopyFrom(await self._reader.owner(session_id))
            elif request.HasField("read_client_tool"):
                if tool := await self._reader.client_tool(session_id, request.read_client_tool.name):
                    reply.client_tool.CopyFrom(tool)
            else:
                call_id = request.read_guard_context.call_id
                reply.guard_context.CopyFrom(await self._reader.guard_context(session_id, call_id))
        except Exception as error:
            _refuse(worker, request, as_refusal(error))
        else:
            worker.outgoing.put(reply)

    async def close(self) -> None:
        self._closed = True
        await self._reads.cancel()
        self._workers.close()


def _sender(request: wk.WorkerRequest, kind: str) -> str | None:
    if kind == "record_shadow":
        return "tools" if request.record_shadow.decision.gate == GATE_GUARD else "runner"
    if kind == "isolate":
        return "tools" if request.isolate.call_id else "runner"
    return _SENDERS.get(kind)


def _answer(worker: Worker, request: wk.WorkerRequest, finished: asyncio.Future[Outcome]) -> None:
    try:
        outcome = finished.result()
    except Refused as refused:
        _refuse(worker, request, refused)
        return
    reply = cast(wk.WorkerReply, outcome.reply)
    if reply.id:
        # A repeat shares the outcome of the request that was still waiting.
        reply = copy.deepcopy(reply)
    reply.id = request.id
    if request.HasField("append"):
        reply.batch = outcome.commit.unsent + outcome.commit.batch
        reply.last_seq = outcome.commit.state.seq
    elif reply.verdict == wk.VERDICT_RUN:
        # The turn may have stopped in this very commit, or while an earlier reply was lost.
        order = queries.body_order(outcome.commit.state, request.dispatch.dispatch.attempt_id)
        if order.kind != wk.BODY_ORDER_KIND_CONTINUE:
            worker.outgoing.put(wk.WorkerReply(session_id=request.session_id, body_order=order))
    worker.outgoing.put(reply)


def _answer_pacing(
    worker: Worker, request: wk.WorkerRequest, finished: asyncio.Future[ModelStanding]
) -> None:
    try:
        worker.outgoing.put(wk.WorkerReply(id=request.id, model_standing=finished.result()))
    except Refused as refused:
        _refuse(worker, request, refused)


def _refuse(worker: Worker, request: wk.WorkerRequest, refused: Refused) -> None:
    worker.outgoing.put(wk.WorkerReply(id=request.id, refusal=refused.to_proto()))


@dataclass(eq=False, slots=True)
class Worker:
    worker_id: str
    outgoing: Outgoing[wk.WorkerReply] = field(default_factory=Outgoing)
    advertised_slots: int = 0
    heard_ms: int = 0
    # Assignments that its advertised slots may not count yet: when each session's was sent.
    unconfirmed: dict[str, int] = field(default_factory=dict)


class WorkerPool:
    """The runners and tools processes that are attached to this replica."""

    def __init__(self, lease: float, fair_share: FairShare, on_room: Callable[[], None]) -> None:
        self._fair_share = fair_share
        self._attached: dict[str, Worker] = {}
        self._on_room = on_room
        # When set, only that session and its descendants get a runner.
        self.only_session: str | None = None
        # Two heartbeats. A runner that is paused or cut off keeps its stream for much longer than that.
        self._silence_ms = int(lease * 1000 / 2)

    def choose_runner(self, state: State, planned: PlannedRuns) -> str | None:
        """The session's last runner, which has its history cached, or else the one with the most room."""
        if self.only_session not in (None, state.session_id, state.parent.root_session_id):
            return None
        now, previous = steady_ms(), state.worker_id
        room = {
            name: self._room(worker, now) - planned.by_runner[name] for name, worker in self._attached.items()
        }
        if not self._has_share(state, sum(max(0, slots) for slots in room.values()), planned):
            return None
        best = previous if room.get(previous, 0) > 0 else max(room, key=room.__getitem__, default="")
        return best if room.get(best, 0) > 0 else None

    def _has_share(self, state: State, free: int, planned: PlannedRuns) -> bool:
        if not self._fair_share.enforced or self.only_session:
            return free > 0
        return self._fair_share.may_start(queries.tenant(state), free, planned.by_tenant)

    def on_commit(self, commit: Commit) -> None:
        """If a notice is lost, the worker learns the same from its next heartbeat, or its lease lapses."""
        before, state = commit.before, commit.state
        log_crashes(commit)
        if self._fair_share.enforced:
            self._count_runs(before, state)
        if before.turn.run_id and before.turn.run_id != state.turn.run_id:
            endings = (event.run_end.outcome for event in commit.events if event.HasField("run_end"))
            if next(endings, None) not in _OWN_ENDINGS:
                self._send(
                    before.worker_id, wk.WorkerReply(session_id=state.session_id, revoked_epoch=before.epoch)
                )
        if before.HasField("suspect") and before.suspect.stage and not state.HasField("suspect"):
            self._send(
                before.worker_id, wk.WorkerReply(session_id=state.session_id, cleared_epoch=before.epoch)
            )
        for call in before.calls:
            if attempt_id := call.dispatch.attempt_id:
                order = queries.body_order(state, attempt_id)
                if order != queries.body_order(before, attempt_id):
                    self._send(
                        call.dispatch.worker_id, wk.WorkerReply(session_id=state.session_id, body_order=order)
                    )
        if (
            state.turn.run_id
            and state.epoch != before.epoch
            and (runner := self._attached.get(state.worker_id))
        ):
            runner.unconfirmed[state.session_id] = steady_ms()
            assignment = wk.Assignment(
                tenant=queries.tenant(state),
                agent=state.agent,
                turn_id=state.turn.turn_id,
                run_id=state.turn.run_id,
                epoch=state.epoch,
                suspicion=state.suspect.suspicion if state.HasField("suspect") else None,
                suspected_calls=recovery.suspected_calls(state),
                user=state.user,
                metadata=state.metadata,
            )
            runner.outgoing.put(
                wk.WorkerReply(
                    session_id=state.session_id,
                    assignment=assignment,
                    batch=commit.batch,
                    last_seq=state.seq,
                )
            )
        elif queries.wants_runner(state) and self._has_share(state, self.free_slots, PlannedRuns()):
            # The room came while this commit was on its way, too early for the search that it started.
            self._on_room()

    def _count_runs(self, before: State, state: State) -> None:
        tenant = queries.tenant(state)
        if queries.wants_runner(state):
            self._fair_share.waiting.add(tenant)
        if before.turn.run_id != state.turn.run_id:
            self._fair_share.note(state.session_id, tenant, leased=bool(state.turn.run_id))
            if self._fair_share.waiting and not state.turn.run_id:
                self._on_room()

    def _send(self, worker_id: str, notice: wk.WorkerReply) -> None:
        if worker := self._attached.get(worker_id):
            worker.outgoing.put(notice)

    def attach(self, worker: Worker) -> None:
        self._attached[worker.worker_id] = worker

    def note_frame(self, worker: Worker, frame: wk.AttachRequest) -> None:
        # A worker has two streams if this replica has two addresses, and the other one may have ended.
        self._attached.setdefault(worker.worker_id, worker)
        now = steady_ms()
        had_room = self._room(worker, now)
        worker.advertised_slots, worker.heard_ms = frame.free_slots, now
        if worker.unconfirmed:
            for request in frame.items:
                worker.unconfirmed.pop(request.session_id, None)
            worker.unconfirmed = {
                session_id: sent_ms
                for session_id, sent_ms in worker.unconfirmed.items()
                if now - sent_ms < self._silence_ms
            }
        if self._room(worker, now) > had_room and (not had_room or self._fair_share.waiting):
            self._on_room()

    def _room(self, worker: Worker, now: int) -> int:
        if now - worker.heard_ms > self._silence_ms:
            return 0
        return max(0, worker.advertised_slots - len(worker.unconfirmed))

    def detach(self, worker: Worker) -> None:
        if self._attached.get(worker.worker_id) is worker:
            del self._attached[worker.worker_id]

    @property
    def free_slots(self) -> int:
        now = steady_ms()
        return sum(self._room(worker, now) for worker in self._attached.values())

    def close(self) -> None:
        for worker in self._attached.values():
            worker.outgoing.close()
