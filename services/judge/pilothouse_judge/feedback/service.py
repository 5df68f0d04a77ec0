"""Stores the events that the judge learns from, and serves FeedbackService."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterable, Sequence

import grpc

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.tasks import Tasks
from pilothouse._server.database import Database
from pilothouse._server.grpc_server import Context
from pilothouse.config._root import Config
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import feedback_pb2 as pb
from pilothouse.v1 import feedback_pb2_grpc
from pilothouse.v1.events_pb2 import Event
from pilothouse_judge.feedback import labelling, reports
from pilothouse_judge.feedback.erasure import sweep_erased
from pilothouse_judge.registry import HeadRegistry
from pilothouse_judge.store import decisions
from pilothouse_judge.tenancy import current_tenant
from pilothouse_judge.versions.monitoring import Alarms

log = logging.getLogger(__name__)

# The events of this long share a transaction.
_LINGER_SECONDS = 1
_BATCH = 2000
_PRUNE_SECONDS = 60


class FeedbackService(feedback_pb2_grpc.FeedbackServiceServicer):
    def __init__(
        self, database: Database, registry: HeadRegistry, config: Config, nats_url: str | None
    ) -> None:
        self._database = database
        self._registry = registry
        self._labeller = labelling.Labeller(database, registry)
        self._alarms = Alarms(database)
        self._json_depth = config.limits.json_depth
        selects_tools = any(agent.tool_selection.mode != "off" for agent in config.agents.values())
        self._relevant = functools.partial(decisions.relevant_events, with_calls=selects_tools)
        self._buffered: dict[str, list[Event]] = {}
        self._has_buffered = asyncio.Event()
        self._flushing = asyncio.Lock()
        self._tasks = Tasks()
        self._consumer = None
        if nats_url:
            # They bring in the NATS client, which an embedded process does not need.
            from pilothouse._server.nats_client import NatsSettings
            from pilothouse_judge.feedback.consumer import Consumer

            self._consumer = Consumer(NatsSettings(nats_url, config), self._relevant, self._store)

    def register(self, server: grpc.aio.Server) -> list[str]:
        feedback_pb2_grpc.add_FeedbackServiceServicer_to_server(self, server)
        return [pb.DESCRIPTOR.services_by_name["FeedbackService"].full_name]

    async def start(self) -> None:
        """Call it once the judge's tables are migrated."""
        self._tasks.spawn(self._flush_forever())
        self._tasks.spawn(self._prune_forever())
        self._tasks.spawn(self._alarms.watch_forever())
        if self._consumer:
            self._tasks.spawn(self._consumer.consume_forever())

    async def stop(self) -> None:
        await self._tasks.cancel()
        try:
            await self.flush()
        except Refused as refused:
            lost = sum(map(len, self._buffered.values()))
            log.warning("the judge will not learn from %d events: %s", lost, refused.message)

    def observe(self, events: Iterable[Event], tenant: str = DEFAULT_TENANT) -> None:
        """Takes committed events, on the event loop. They are stored within a moment."""
        if relevant := self._relevant(events):
            self._buffered.setdefault(tenant, []).extend(relevant)
            self._has_buffered.set()

    async def Feedback(self, request: pb.FeedbackRequest, context: Context) -> pb.FeedbackResponse:
        match request.WhichOneof("subject"):
            case "decision_id":
                await self.flush()
                return await self._labeller.on_decision(request.decision_id, request.label)
            case "asked":
                return await self._labeller.on_question(request.asked, request.label, self._json_depth)
        raise invalid("the feedback is about nothing", "give a decision's id, or a question and a state")

    async def ListDecisions(
        self, request: pb.ListDecisionsRequest, context: Context
    ) -> pb.ListDecisionsResponse:
        await self.flush()
        return await self._labeller.list_decisions(request)

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        if "\0" in request.agent:
            return pb.ReportResponse()
        await self.flush()
        cases = await self._database.read(
            decisions.newest_cases, current_tenant(), request, decisions.MAX_CASES + 1
        )
        return await asyncio.to_thread(reports.report, cases, request.top_k)

    async def Reliability(self, request: pb.ReliabilityRequest, context: Context) -> pb.ReliabilityResponse:
        if bool(request.question_key) == bool(request.gate):
            raise invalid("a diagram is of a head or of a gate", "give either a question's key or a gate")
        if request.question_key:
            return await reports.reliability_of_head(self._registry, request.question_key, request.version)
        cases = await self._by_label(request, labelled=True)
        return await asyncio.to_thread(reports.reliability_of_decisions, cases, request.version)

    async def Sample(self, request: pb.SampleRequest, context: Context) -> pb.SampleResponse:
        labelling.check_sample(request)
        return await self._labeller.draw_sample(await self._by_label(request, labelled=False), request)

    async def _by_label(self, request: decisions.CaseFilter, *, labelled: bool) -> list[decisions.Case]:
        if "\0" in request.agent:
            return []
        await self.flush()
        return await self._database.read(
            decisions.by_label, current_tenant(), request, labelled, decisions.MAX_CASES + 1
        )

    async def _flush_forever(self) -> None:
        while True:
            await self._has_buffered.wait()
            await asyncio.sleep(_LINGER_SECONDS)
            with contextlib.suppress(Refused):
                await self.flush()

    async def flush(self) -> None:
        """Events stay buffered until they are stored, so a failure or a cancellation loses none."""
        async with self._flushing:
            for tenant, due in [(tenant, len(events)) for tenant, events in self._buffered.items()]:
                await self._flush_tenant(tenant, due)
            if not self._buffered:
                self._has_buffered.clear()

    async def _flush_tenant(self, tenant: str, due: int) -> None:
        buffered = self._buffered[tenant]
        while batch := buffered[: min(due, _BATCH)]:
            await self._store(tenant, batch)
            del buffered[: len(batch)]
            due -= len(batch)
        if not buffered:
            del self._buffered[tenant]

    async def _store(self, tenant: str, events: Sequence[Event]) -> None:
        if not events:
            return
        await self._database.write(decisions.add_events, tenant, events, now_ms())
        self._alarms.notice(tenant, events)

    async def _prune_forever(self) -> None:
        while True:
            with contextlib.suppress(Refused):
                await self._database.write(decisions.prune, now_ms())
                await self._database.write(sweep_erased, now_ms())
            await asyncio.sleep(_PRUNE_SECONDS)
