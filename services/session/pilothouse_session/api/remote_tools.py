"""RemoteToolService for the application's tool workers, and ToolRelayService for the tools service.

This service only relays between the two, and remote_tools.proto says what a worker may rely on. A call
belongs to the tools replica that offered it. If that replica is gone or has given the call up, the worker's
heartbeats and its result go straight to the session, as that replica's own would have.
"""

import asyncio
import base64
import binascii
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import cast

from cachetools import LRUCache

from pilothouse._common.channels import Outgoing, serve_stream
from pilothouse._common.clock import now_ms, steady_ms
from pilothouse._common.identity import current_principal
from pilothouse._common.ids import mint
from pilothouse._common.limits import MAX_NAME_LENGTH, MAX_REASON_BYTES, TOOL_NAME
from pilothouse._common.redaction import loggable, withheld
from pilothouse._common.schemas.checking import schema_of
from pilothouse._common.tasks import Tasks
from pilothouse._log.events import payload
from pilothouse._server.database import Database
from pilothouse._server.grpc_server import Context
from pilothouse._server.links import HEARTBEATS_PER_LEASE, WORKER_HEADER
from pilothouse._server.remote_tools import NOT_STARTED_TEXT, Ticket, version_of
from pilothouse.config import Config
from pilothouse.errors import Refused, invalid, unavailable
from pilothouse.tools import Attachment, ToolOutput
from pilothouse.tools._client_tools import check_client_tools
from pilothouse.tools._results import result_of
from pilothouse.tools._tool import HOOKS
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import remote_tools_pb2 as pb
from pilothouse.v1 import tool_relay_pb2 as relay
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_SESSION
from pilothouse.v1.remote_tools_pb2_grpc import RemoteToolServiceServicer
from pilothouse.v1.tool_relay_pb2_grpc import ToolRelayServiceServicer
from pilothouse_session.core import queries
from pilothouse_session.core.change import timestamp
from pilothouse_session.jobs.tool_workers import ToolWorkers, Worker
from pilothouse_session.store import tool_workers as store
from pilothouse_session.store.batcher import as_refusal, stopping
from pilothouse_session.store.committer import Committer, Outcome

_DEFAULT_MAX_CALLS = 32
_MAX_ALIASES = 32
_WORKERS_STATUSES = (
    ev.RESULT_STATUS_OK,
    ev.RESULT_STATUS_ERROR,
    ev.RESULT_STATUS_ABORTED,
    ev.RESULT_STATUS_NOT_STARTED,
)


@dataclass(eq=False)
class _ToolsReplica:
    outgoing: Outgoing[relay.RelayReply] = field(default_factory=Outgoing)
    # By the report's number. None is for a stream that has ended.
    answers: dict[int, asyncio.Future[relay.ReportAnswer | None]] = field(default_factory=dict)

    def settle(self, number: int, answer: relay.ReportAnswer | None) -> None:
        if (waiting := self.answers.get(number)) and not waiting.done():
            waiting.set_result(answer)


class RemoteToolsApi(RemoteToolServiceServicer, ToolRelayServiceServicer):
    def __init__(
        self, config: Config, database: Database, committer: Committer, free_runners: Callable[[], int]
    ) -> None:
        self._config = config
        self._database = database
        self._committer = committer
        self.workers = ToolWorkers(database, committer, config.tools.remote, free_runners)
        self._lease_ms = int(config.runtime.lease * 1000)
        self._replicas: dict[str, _ToolsReplica] = {}
        # By ticket: when its claim first failed to reach the tools replica.
        self._missed_ms: LRUCache[str, int] = LRUCache(10_000)
        self._report_numbers = (number % 2**31 + 1 for number in itertools.count())
        self._loops = Tasks()
        self._jobs = Tasks()
        self._closed = False

    async def start(self) -> None:
        self._loops.spawn(self.workers.wake_forever())
        if self._config.tools.remote:
            if not self._database.is_postgres:
                # No other process has this store.
                with contextlib.suppress(Refused):
                    await self._database.write(store.mark_all_gone)
            self._loops.spawn(self._mark_seen_forever())

    async def close(self) -> None:
        self._closed = True
        await self._loops.cancel()
        for worker in self.workers.connected:
            self._disconnect(worker)
        for replica in self._replicas.values():
            replica.outgoing.close()
        await self._jobs.wait(1)
        await self._jobs.cancel()

    async def connected_workers(self, tenant: str) -> list[pb.ToolWorker]:
        """Those of every replica."""
        return [
            pb.ToolWorker(
                name=worker.request.name,
                tools=[tool.schema.name for tool in worker.request.tools],
                max_calls=worker.request.max_calls,
                connect_time=timestamp(worker.connected_ms),
            )
            for worker in await self._database.read(store.read_workers, tenant, self._lease_ms)
            if worker.is_connected
        ]

    # A worker's stream.

    async def ServeTools(
        self, request: pb.ServeToolsRequest, _: Context
    ) -> AsyncIterator[pb.ServeToolsResponse]:
        tenant = current_principal().tenant
        await _check_declarations(request, self._config, tenant)
        if self._closed:
            raise stopping()
        request.max_calls = request.max_calls or _DEFAULT_MAX_CALLS
        request.name = loggable(request.name or current_principal().name, MAX_NAME_LENGTH)
        worker = Worker(store.StoredWorker(tenant, mint("wrk"), now_ms(), request))
        try:
            await self._database.write(store.add_worker, worker.stored, self._lease_ms)
            if self._closed:
                raise stopping()
            self._announce(tenant)
            self.workers.add(worker)
            yield pb.ServeToolsResponse()
            async for calls in worker.outgoing.frames():
                for call in calls:
                    yield pb.ServeToolsResponse(call=call)
            raise worker.ending
        finally:
            self._disconnect(worker)

    def _disconnect(self, worker: Worker) -> None:
        async def record() -> None:
            await self._mark_seen([worker], connected=False)
            self._announce(worker.stored.tenant)

        self.workers.remove(worker)
        if worker.stored.is_connected:
            worker.stored = worker.stored._replace(is_connected=False)
            self._jobs.spawn(record())

    def _announce(self, tenant: str) -> None:
        for replica in self._replicas.values():
            replica.outgoing.put(relay.RelayReply(changed_tenant=tenant))

    async def _mark_seen_forever(self) -> None:
        while True:
            await asyncio.sleep(self._config.runtime.lease / HEARTBEATS_PER_LEASE)
            if workers := self.workers.connected:
                await self._mark_seen(workers, connected=True)

    async def _mark_seen(self, workers: list[Worker], *, connected: bool) -> None:
        with contextlib.suppress(Refused):
            await self._database.write(store.mark_seen, [worker.stored for worker in workers], connected)

    # A worker's requests about one call.

    async def RenewToolCall(self, request: pb.RenewToolCallRequest, _: Context) -> pb.RenewToolCallResponse:
        ticket = Ticket.parse(request.ticket)
        answer = await self._relay(ticket, relay.WorkerReport(renew=request))
        if answer and answer.is_held:
            return answer.renew
        # Past its timeout the lease is left to lapse, so that the turn does not wait for ever.
        stop = now_ms() > ticket.deadline_ms or await self._renew_lease(ticket) is None
        await asyncio.sleep(self._config.runtime.lease / HEARTBEATS_PER_LEASE)
        return pb.RenewToolCallResponse(stop=stop)

    async def ClaimToolCall(self, request: pb.ClaimToolCallRequest, _: Context) -> pb.ClaimToolCallResponse:
        ticket = Ticket.parse(request.ticket)
        for text in ("refusal", "invalid", "failure", "reason", "summary"):
            setattr(request, text, loggable(getattr(request, text), MAX_REASON_BYTES))
        if (answer := await self._relay(ticket, relay.WorkerReport(claim=request))) is None:
            # It may be connecting again. If it is dead, retries would keep the call and the worker's slot.
            missed_ms = self._missed_ms.setdefault(request.ticket, steady_ms())
            if steady_ms() - missed_ms > self._lease_ms / 2:
                return pb.ClaimToolCallResponse(granted=False)
            raise unavailable("this server cannot reach the tools replica that offered the call", "try again")
        if answer.needs_confirming:
            outcome = await self._renew_lease(ticket)
            running = queries.running_calls(outcome.commit.state) if outcome else []
            answer.claim.granted = any(call.dispatch.attempt_id == ticket.attempt_id for call in running)
        return answer.claim

    async def FinishToolCall(
        self, request: pb.FinishToolCallRequest, _: Context
    ) -> pb.FinishToolCallResponse:
        ticket = Ticket.parse(request.ticket)
        result = _loggable_result(request.result, self._config.tools.max_result_bytes)
        report = relay.WorkerReport(finish=pb.FinishToolCallRequest(ticket=request.ticket, result=result))
        answer = await self._relay(ticket, report)
        if not (answer and answer.is_held):
            if ticket.has_result_hooks and result.status != ev.RESULT_STATUS_NOT_STARTED:
                result = withheld(result, "its run was over before a plugin could check it")
            # What a call did before it was cut short is for a person to say.
            known = None if request.result.status == ev.RESULT_STATUS_ABORTED else result
            finish = wk.FinishBody(
                attempt_id=ticket.attempt_id, result=known, cause=ev.LOSS_CAUSE_DISCONNECTED
            )
            await self._submit(ticket, finish)
        return pb.FinishToolCallResponse()

    async def _relay(self, ticket: Ticket, report: relay.WorkerReport) -> relay.ReportAnswer | None:
        """None if the tools replica that made the offer is not attached."""
        if (replica := self._replicas.get(ticket.replica_id)) is None:
            return None
        report.number, report.tenant = next(self._report_numbers), current_principal().tenant
        answer = replica.answers[report.number] = asyncio.Future[relay.ReportAnswer | None]()
        replica.outgoing.put(relay.RelayReply(report=report))
        try:
            return await answer
        finally:
            del replica.answers[report.number]

    async def _renew_lease(self, ticket: Ticket) -> Outcome | None:
        """None if the call is to stop."""
        outcome = await self._submit(ticket, wk.RenewBody(attempt_id=ticket.attempt_id))
        if outcome and cast(wk.WorkerReply, outcome.reply).body_order.kind < wk.BODY_ORDER_KIND_ABORT:
            return outcome
        return None

    async def _submit(self, ticket: Ticket, command: wk.RenewBody | wk.FinishBody) -> Outcome | None:
        """None if the session has been deleted, or is another tenant's."""
        try:
            return await asyncio.shield(
                self._committer.submit(ticket.session_id, command, current_principal())
            )
        except Refused as refused:
            if refused.reason != REFUSAL_REASON_UNKNOWN_SESSION:
                raise
            return None

    # A tools replica's stream.

    async def Relay(
        self, frames: AsyncIterator[relay.RelayRequest], context: Context
    ) -> AsyncIterator[relay.RelayResponse]:
        replica_id = str(dict(context.invocation_metadata() or ()).get(WORKER_HEADER, ""))
        if self._closed:
            raise stopping()
        replica = self._replicas[replica_id] = _ToolsReplica()

        def receive(frame: relay.RelayRequest) -> None:
            # A replica has two streams if this one has two addresses, and the other may have ended.
            self._replicas.setdefault(replica_id, replica)
            for question in frame.items:
                self._receive(replica, question)

        try:
            async with aclosing(serve_stream(frames, receive, replica.outgoing)) as replies:
                async for items in replies:
                    yield relay.RelayResponse(items=items)
        finally:
            if self._replicas.get(replica_id) is replica:
                del self._replicas[replica_id]
            for number in replica.answers:
                replica.settle(number, None)
            self.workers.end_offers_of(replica.outgoing)

    def _receive(self, replica: _ToolsReplica, question: relay.RelayQuestion) -> None:
        match question.WhichOneof("request"):
            case "offer":
                self.workers.offer(question, replica.outgoing)
            case "end_offer":
                self.workers.end_offer(question.end_offer)
            case "answer":
                replica.settle(question.answer.number, question.answer)
            case _:
                self._jobs.spawn(self._read_declarations(replica, question))

    async def _read_declarations(self, replica: _ToolsReplica, question: relay.RelayQuestion) -> None:
        reply, tenant = relay.RelayReply(id=question.id), question.read_declarations.tenant
        try:
            workers = await self._database.read(store.read_workers, tenant, self._lease_ms)
        except Exception as error:
            reply.refusal.CopyFrom(as_refusal(error).to_proto())
        else:
            distinct = {version_of(tool): tool for _, tool in store.declarations(workers)}
            reply.declarations.extend(distinct.values())
            connected = (tool for worker in workers if worker.is_connected for tool in worker.request.tools)
            reply.connected_versions.extend(set(map(version_of, connected)))
        replica.outgoing.put(reply)


async def _check_declarations(request: pb.ServeToolsRequest, config: Config, tenant: str) -> None:
    if not request.tools:
        raise invalid("the worker has no tools", "give it at least one")
    check_client_tools([tool.schema for tool in request.tools], "remote")
    for tool in request.tools:
        name = tool.schema.name
        if name not in config.tools.remote:
            raise invalid(
                f"the server's config does not list {name} as a remote tool",
                f'add "{name}" to [tools] remote, and restart the server',
            )
        if not 0 <= tool.timeout < math.inf:
            raise invalid(f"tool {name}: its timeout is {tool.timeout}", "give seconds, or 0 for the default")
        names = {each for each in (name, *tool.aliases) if TOOL_NAME.fullmatch(each)}
        if not len(tool.aliases) < len(names) <= _MAX_ALIASES + 1:
            way_out = f"give at most {_MAX_ALIASES} of its earlier names, each once"
            raise invalid(f"tool {name}: its aliases are not valid", way_out)
        if len(tool.hooks) > len(set(tool.hooks) & set(HOOKS)):
            raise invalid(f"tool {name}: its hooks are not valid", f"give any of {', '.join(HOOKS)}")
        if fault := await schema_of(tool.schema.parameters).fault(tenant):
            raise invalid(f"tool {name}: its schema cannot be used, as {fault.cause}", fault.way_out)


def _loggable_result(given: ev.ToolResult, limit: int) -> ev.ToolResult:
    """A worker's result, held to the same limits as any tool's."""
    status = given.status or ev.RESULT_STATUS_OK
    if status not in _WORKERS_STATUSES:
        raise invalid("a worker cannot give a result that status", "give OK, ERROR, ABORTED or NOT_STARTED")
    try:
        attachments = [
            Attachment(each.media_type, base64.b64decode(each.data, validate=True), each.uri, each.name)
            for each in given.attachments
        ]
    except (binascii.Error, ValueError):
        raise invalid("an attachment's data is not base64", "encode it") from None
    text = NOT_STARTED_TEXT if status == ev.RESULT_STATUS_NOT_STARTED else given.text
    structured = payload(given.structured) if given.structured else None
    result = result_of(ToolOutput(text, attachments, structured), limit)
    result.status, result.unexpected = status, given.unexpected
    result.is_json = given.is_json
    result.redacted |= given.redacted
    return result
