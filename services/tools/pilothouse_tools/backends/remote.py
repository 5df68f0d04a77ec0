"""Tools that workers run in the application's own process. See remote_tools.proto and tool_relay.proto.

A call is offered to a worker first. The worker runs the tool's hooks and claims the call, and the claim is
granted only when the executor has won the dispatch. So no call is dispatched to a worker that is not there.
"""

import asyncio
import contextlib
import copy
import json
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache, TTLCache

from pilothouse._common.clock import now_ms
from pilothouse._common.ids import mint
from pilothouse._common.schemas.checking import schema_of
from pilothouse._common.tasks import Tasks
from pilothouse._server.links import HEARTBEATS_PER_LEASE, LinkDown, Links, Peer
from pilothouse._server.remote_tools import NOT_STARTED_TEXT, Ticket, version_of
from pilothouse.errors import unavailable
from pilothouse.tools import Tool, ToolContext
from pilothouse.tools._hooks import Review
from pilothouse.tools._tool import HOOKS
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import inventory_pb2
from pilothouse.v1 import remote_tools_pb2 as pb
from pilothouse.v1 import tool_relay_pb2 as relay
from pilothouse.v1.tool_relay_pb2_grpc import ToolRelayServiceStub
from pilothouse.v1.tools_pb2 import Execute
from pilothouse_tools.backends.base import Backend, NoWorker, OutcomeUnknown, Setup
from pilothouse_tools.config_checks import unlisted_tool

# A worker may declare its tools at a process that this replica hears nothing from.
_DECLARED_SECONDS = 1
# Silence is counted in looks, so that a pause of this process is not taken for the worker's.
_LOOKS_PER_LEASE = 8
# After this many losses a repeatable call fails, since it may be what kills its workers.
_MOST_LOSSES = 3


@dataclass(eq=False, kw_only=True)
class _DeclaredTool(Tool):
    declaration: pb.RemoteTool
    version: str
    # Set on the copy that serves one call.
    offer: "_Offer | None" = None

    @property
    def hooks(self) -> tuple[str, ...]:
        """A worker's claim counts whatever hooks it has declared."""
        return HOOKS if self.offer else tuple(hook for hook in HOOKS if hook in self.declaration.hooks)


def _tool_of(declared: pb.RemoteTool) -> _DeclaredTool:
    return _DeclaredTool(
        name=declared.schema.name,
        description=declared.schema.description,
        parameters=json.loads(declared.schema.parameters),
        read_only=declared.read_only,
        idempotent=declared.idempotent,
        parallel_safe=declared.parallel_safe,
        timeout=declared.timeout or None,
        aliases=tuple(declared.aliases),
        declaration=declared,
        version=version_of(declared),
    )


class _Offer:
    """One call on its way to one worker. It is offered, claimed, granted and finished, in that order."""

    def __init__(self, request: Execute, attempt_id: str, versions: Sequence[str]) -> None:
        self.request = request
        self.attempt_id = attempt_id
        self.versions = versions
        self.ticket = ""
        # The session replica that has the worker's slot.
        self.address = ""
        loop = asyncio.get_running_loop()
        # Each of these is None if the offer ended first.
        self.contact: asyncio.Future[bool | None] = loop.create_future()
        self.claim: asyncio.Future[pb.ClaimToolCallRequest | None] = loop.create_future()
        self.granted: asyncio.Future[bool | None] = loop.create_future()
        self.stop: asyncio.Future[bool | None] = loop.create_future()
        self.result: asyncio.Future[ev.ToolResult | None] = loop.create_future()
        self.silent_looks = 0
        self.was_told_to_stop = False


def _settle(future: asyncio.Future[Any], value: object) -> None:
    if not future.done():
        future.set_result(value)


def _offer_of(tool: Tool) -> _Offer:
    assert isinstance(tool, _DeclaredTool) and tool.offer
    return tool.offer


class RemoteBackend(Backend):
    origin = inventory_pb2.TOOL_ORIGIN_REMOTE

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._names = dict.fromkeys(setup.config.tools.remote)
        self.varies_by_tenant = bool(self._names)
        self._lease = setup.config.runtime.lease
        self._replica_id = mint("tools")
        self._links: Links[relay.RelayQuestion, relay.RelayReply] = Links(
            Peer(
                name="session",
                targets=setup.config.cluster.session,
                key=setup.service_key,
                worker_id=self._replica_id,
                method=lambda channel: ToolRelayServiceStub(channel).Relay,
                pack=lambda items: relay.RelayRequest(items=items),
                on_notice=self._on_notice,
                # An offer may wait a second for a busy worker.
                patience=max(1.5, self._lease / _LOOKS_PER_LEASE),
            )
        )
        self._declared: TTLCache[str, asyncio.Task[list[_DeclaredTool]]] = TTLCache(10_000, _DECLARED_SECONDS)
        self._offers: dict[str, _Offer] = {}
        self._losses: LRUCache[str, int] = LRUCache(10_000)
        self._tasks = Tasks()
        self._started = False

    def start(self) -> None:
        if self._names and not self._started:
            self._started = True
            self._links.start()
            self._tasks.spawn(self._end_silent_offers())

    async def close(self) -> None:
        for offer in list(self._offers.values()):
            self._end(offer)
        for reading in self._declared.values():
            reading.cancel()
        await self._tasks.cancel()
        await self._links.close()

    # Declarations.

    def shared_tools(self) -> Iterator[tuple[Tool, str]]:
        for name in self._names:
            yield unlisted_tool(name), "in [tools] remote"

    async def declared(self, tools: Collection[Tool], tenant: str) -> dict[str, Tool]:
        names = {tool.name for tool in tools}
        return {tool.name: tool for tool in reversed(await self._declarations(tenant, names))}

    def describe_tool(self, tool: Tool, summary: inventory_pb2.ToolSummary) -> None:
        summary.origin, summary.undeclared = self.origin, not isinstance(tool, _DeclaredTool)

    async def _declarations(self, tenant: str, names: Collection[str]) -> list[_DeclaredTool]:
        """Those of these tools, the newest first. That one is missing is never taken from the cache."""
        self.start()
        if reading := self._declared.get(tenant):
            found = [tool for tool in await asyncio.shield(reading) if tool.name in names]
            if len({tool.name for tool in found}) == len(names):
                return found
        reading = self._declared[tenant] = asyncio.create_task(self._read_declarations(tenant))
        return [tool for tool in await asyncio.shield(reading) if tool.name in names]

    async def _read_declarations(self, tenant: str) -> list[_DeclaredTool]:
        return [_tool_of(declared) for declared in (await self._read(tenant)).declarations]

    async def _read(self, tenant: str) -> relay.RelayReply:
        return await self._links.call(
            relay.RelayQuestion(read_declarations=relay.ReadDeclarations(tenant=tenant))
        )

    # One call, in the order of its steps.

    async def open_call(
        self, tools: Collection[Tool], request: Execute, attempt_id: str, cleanup: contextlib.ExitStack
    ) -> Tool | None:
        """During a deploy, the call goes to any version of its tool that fits it and is as safe to repeat."""
        name, names = request.call.name, [tool.name for tool in tools]
        declared = await self._declarations(request.tenant, names)
        versions = [tool for tool in declared if name in tool.names]
        if not versions:
            # It may be an earlier name of one of these.
            if missing := [each for each in names if all(tool.name != each for tool in declared)]:
                raise NoWorker(ev.ModelWait(tools=missing, undeclared=True))
            return None
        if len(versions) > 1:
            versions = [tool for tool in versions if await _fits(tool, request)] or versions[:1]
        chosen = versions[0]
        alike = [tool.version for tool in versions if _terms(tool) == _terms(chosen)]
        tool = copy.copy(chosen)
        tool.offer = _Offer(request, attempt_id, alike)
        cleanup.callback(self._release, tool.offer)
        return tool

    async def reserve(self, tool: Tool, arguments: dict[str, Any], context: ToolContext) -> None:
        offer, request = _offer_of(tool), _offer_of(tool).request
        # Its hooks and then the tool each have the timeout.
        seconds = 2 * (tool.timeout or self.setup.config.tools.timeout) + self._lease
        deadline_ms = now_ms() + int(min(seconds, 1e9) * 1000)
        offer.ticket = str(
            Ticket(
                self._replica_id, context.session_id, offer.attempt_id, deadline_ms, request.has_result_hooks
            )
        )
        call = pb.OfferedCall(
            ticket=offer.ticket,
            tool=tool.name,
            arguments=request.call.arguments if request.call.arguments.strip() else b"{}",
            call_id=context.call_id,
            session_id=context.session_id,
            agent=context.agent,
            tenant=context.tenant,
            user=context.user,
            metadata=json.dumps(context.metadata).encode() if context.metadata else b"",
            approved=request.approved,
        )
        self._offers[offer.ticket] = offer
        try:
            await self._send(offer, call)
        except NoWorker as absent:
            # A turn can move to the all-in-one process that has the worker, but an approver's request, which
            # has no epoch, cannot. It gets the other checks, and the tool's own comes before the call starts.
            if request.epoch or absent.wait.busy:
                raise
            if set(offer.versions).isdisjoint((await self._read(request.tenant)).connected_versions):
                raise
            _settle(offer.claim, pb.ClaimToolCallRequest())
            return
        if not await asyncio.shield(offer.contact):
            raise unavailable(f"the worker of {tool.name} did not take the call")

    async def _send(self, offer: _Offer, call: pb.OfferedCall) -> None:
        """Asks each session replica for a free worker, and then one of them for a busy one."""

        async def ask(address: str, *, waits: bool) -> relay.OfferOutcome.ValueType:
            offer.address = address
            question = relay.RelayQuestion(
                offer=relay.OfferCall(call=call, versions=offer.versions, waits=waits)
            )
            try:
                return (await self._links.ask(address, question)).offer_outcome
            except LinkDown:
                # It may yet reach a worker, so this ticket cannot go to another.
                raise unavailable("the session service did not answer") from None

        if not (addresses := self._links.addresses):
            raise unavailable("the session service cannot be reached")
        busy = []
        for address in random.sample(addresses, len(addresses)):
            outcome = await ask(address, waits=len(addresses) == 1)
            if outcome == relay.OFFER_OUTCOME_SENT:
                return
            if outcome == relay.OFFER_OUTCOME_BUSY:
                busy.append(address)
        if not (busy and len(addresses) > 1 and await ask(busy[0], waits=True) == relay.OFFER_OUTCOME_SENT):
            raise NoWorker(ev.ModelWait(tools=[call.tool], busy=bool(busy)))

    async def review(
        self, tool: Tool, arguments: dict[str, Any], context: ToolContext, hooks: Collection[str]
    ) -> Review:
        if (claim := await asyncio.shield(_offer_of(tool).claim)) is None:
            raise unavailable(f"the worker of {tool.name} went away while it checked the call")
        return Review(
            invalid=claim.invalid,
            refusal=claim.refusal if "check" in hooks else "",
            failure=claim.failure,
            ask=claim.ask if claim.HasField("ask") and "ask_if" in hooks else None,
            reason=claim.reason,
            summary=claim.summary,
        )

    async def run(self, tool: Tool, arguments: dict[str, Any], context: ToolContext) -> object:
        offer = _offer_of(tool)
        has_ended = offer.granted.done()
        _settle(offer.granted, True)
        is_repeatable = tool.read_only or tool.idempotent
        while not offer.result.done():
            try:
                await asyncio.shield(offer.result)
            except asyncio.CancelledError:
                _settle(offer.stop, True)
                # Only the worker can say whether any other tool has stopped.
                if is_repeatable:
                    raise
        result = offer.result.result()
        if has_ended:
            # It did so during the dispatch, so its worker never got the grant.
            result = ev.ToolResult(status=ev.RESULT_STATUS_NOT_STARTED, text=NOT_STARTED_TEXT)
        if result and result.status == ev.RESULT_STATUS_ABORTED and offer.stop.result():
            context.partial_output.append(result.text)
            raise asyncio.CancelledError
        lost = (ev.RESULT_STATUS_ABORTED, *([ev.RESULT_STATUS_NOT_STARTED] if is_repeatable else []))
        if result and result.status not in lost:
            return result
        losses = self._losses[context.call_id] = self._losses.get(context.call_id, 0) + 1
        raise OutcomeUnknown("the worker stopped or fell silent", runs_again=losses < _MOST_LOSSES)

    def result_of(self, value: object, limit: int) -> ev.ToolResult:
        """The session service has held it to the limits."""
        assert isinstance(value, ev.ToolResult)
        return value

    def _release(self, offer: _Offer) -> None:
        """The executor is done with the call. A tool that is still running keeps its worker's slot."""
        if offer.granted.done():
            _settle(offer.stop, True)
        else:
            self._end(offer)

    def _end(self, offer: _Offer, *, lapsed: bool = False, declined: bool = False) -> None:
        if self._offers.pop(offer.ticket, None):
            end = relay.EndOffer(ticket=offer.ticket, lapsed=lapsed, declined=declined)
            self._links.tell(offer.address, relay.RelayQuestion(end_offer=end))
        for step in (offer.contact, offer.claim, offer.granted, offer.stop, offer.result):
            _settle(step, None)

    async def _end_silent_offers(self) -> None:
        """Before a worker has claimed a call, nothing is lost by giving up on it early."""
        while True:
            await asyncio.sleep(self._lease / _LOOKS_PER_LEASE)
            for offer in list(self._offers.values()):
                if not self._links.addresses:
                    # No heartbeat can arrive.
                    offer.silent_looks = 0
                elif offer.granted.done() or not offer.claim.done():
                    offer.silent_looks += 1
                    if offer.silent_looks > _LOOKS_PER_LEASE / (1 if offer.granted.done() else 2):
                        self._end(offer, lapsed=True)

    # What the workers send.

    def _on_notice(self, notice: relay.RelayReply, address: str) -> None:
        match notice.WhichOneof("notice"):
            case "report":
                self._tasks.spawn(self._answer(notice.report, address))
            case "changed_tenant":
                self._declared.pop(notice.changed_tenant, None)
                self.setup.tools_changed()
            case "orphaned_ticket":
                if (offer := self._offers.get(notice.orphaned_ticket)) and not offer.claim.done():
                    self._end(offer)

    async def _answer(self, report: relay.WorkerReport, address: str) -> None:
        answer = relay.ReportAnswer(number=report.number)
        offer = self._offers.get(report.renew.ticket or report.claim.ticket or report.finish.ticket)
        if offer and offer.request.tenant == report.tenant:
            answer.is_held, offer.silent_looks = True, 0
            if report.HasField("renew"):
                _settle(offer.contact, True)
                changed = offer.result if offer.was_told_to_stop else offer.stop
                await asyncio.wait([changed], timeout=self._lease / HEARTBEATS_PER_LEASE)
                # One that was given up meanwhile may still finish, and the next heartbeat asks the log.
                answer.renew.stop = offer.was_told_to_stop = offer.stop.done() and bool(offer.stop.result())
            elif report.HasField("claim"):
                await self._answer_claim(offer, report.claim, answer)
            else:
                _settle(offer.result, report.finish.result)
                self._end(offer)
        self._links.tell(address, relay.RelayQuestion(answer=answer))

    async def _answer_claim(
        self, offer: _Offer, claim: pb.ClaimToolCallRequest, answer: relay.ReportAnswer
    ) -> None:
        if claim.busy and not offer.claim.done():
            self._end(offer, declined=True)
            return
        is_repeat = offer.granted.done()
        _settle(offer.contact, True)
        _settle(offer.claim, claim)
        answer.claim.granted = bool(await asyncio.shield(offer.granted)) and not (
            is_repeat and offer.stop.done()
        )
        answer.claim.start_within_ms = int(self._lease * 1000 / 2)
        # This process may have been paused, and not know yet that the call was given up.
        answer.needs_confirming = answer.claim.granted and is_repeat


async def _fits(tool: _DeclaredTool, request: Execute) -> bool:
    schema = schema_of(tool.declaration.schema.parameters)
    return not await schema.misfit(request.call.arguments.strip() or b"{}", request.tenant)


def _terms(tool: Tool) -> tuple[object, ...]:
    """What the executor goes by."""
    return tool.names, tool.read_only, tool.idempotent, tool.timeout
