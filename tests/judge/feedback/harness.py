"""The judge's feedback tables and RPCs with no engine, and the events that gates would log."""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager

import grpc
import sqlalchemy as sa

from pilothouse._common.channels import bearer, from_rpc_error, open_channel
from pilothouse._common.ids import mint
from pilothouse._server.database import Database
from pilothouse._server.grpc_server import RpcServer
from pilothouse.config import Config
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import feedback_pb2 as pb
from pilothouse.v1.feedback_pb2_grpc import FeedbackServiceStub
from pilothouse_judge.feedback.service import FeedbackService
from pilothouse_judge.questions import Choice, Noul, question_key
from pilothouse_judge.registry import HeadRegistry
from pilothouse_judge.store import labels
from pilothouse_judge.training.pipeline import TrainedHead
from tests.support.rig import KEYS

GUARD = Noul("Is this call safe?", None, None)
ROUTER = Choice("Which model?", {"small": "Chat", "large": "Proofs"})
TOOLS = Choice("Which tool?", {"mail": None, "maps": None, "math": None})
SELECTING = Config(agents={"assistant": {"tool_selection": {"mode": "shadow"}}})
APPROVED, DENIED = ev.APPROVAL_OUTCOME_ALLOWED, ev.APPROVAL_OUTCOME_DENIED


class Turn:
    """Makes the events of one turn, in a session of its own."""

    def __init__(self, agent="assistant", mode=ev.GATE_MODE_SHADOW):
        self.session_id, self.turn_id = mint("ses"), mint("turn")
        self._common = {"agent": agent, "mode": mode}
        self._seqs = itertools.count(1)

    def event(self, **fields):
        event = ev.Event(session_id=self.session_id, turn_id=self.turn_id, seq=next(self._seqs), **fields)
        event.time.GetCurrentTime()
        return event

    def decision(self, question, judged, **fields):
        known = {"question_key": question_key(question), "state": json.dumps(judged).encode()}
        fields = {"decision_id": mint("dec"), **self._common, **known, **fields}
        return self.event(judge_decision=ev.JudgeDecision(**fields))

    def guard(self, command, /, safe=0.5, verdict="ask", **fields):
        defaults = {"probabilities": {"safe": safe, "unsafe": 1 - safe}, "call_id": mint("call")}
        thresholds = {"threshold": 0.9, "deny_threshold": 0.02}
        return self.decision(
            GUARD, command, gate=ev.GATE_GUARD, verdict=verdict, **thresholds, **defaults | fields
        )

    def answer(self, guarded, outcome):
        decided = ev.ApprovalDecided(call_id=guarded.judge_decision.call_id, outcome=outcome)
        return self.event(approval_decided=decided)

    def answered(self, command, outcome, safe=0.5, verdict="ask", **fields):
        guarded = self.guard(command, safe, verdict, **fields)
        return [guarded, self.answer(guarded, outcome)]

    def route(self, request, verdict, **probabilities):
        fields = {"gate": ev.GATE_ROUTER, "threshold": 0.6, "probabilities": probabilities}
        return self.decision(ROUTER, request, verdict=verdict, **fields)

    def select(self, step, selected, **probabilities):
        fields = {"gate": ev.GATE_TOOL_SELECTION, "threshold": 0.5, "probabilities": probabilities}
        verdict = "some" if selected else "all"
        return self.decision(TOOLS, "A task.", step=step, verdict=verdict, selected=selected, **fields)

    def call(self, step, tool):
        return self.event(step=step, tool_call=ev.ToolCall(call_id=mint("call"), name=tool))


class FakeTrainer:
    """Notes what it is asked to learn from."""

    def __init__(self):
        self.asked = asyncio.Queue()

    async def train(self, question, examples, current, progress=None):
        self.asked.put_nowait((question, examples))
        return TrainedHead(b"head", len(examples), None, None)


class Replica:
    def __init__(self, database, service, trainer, address, stub):
        self.database, self.service, self.trainer, self.address = database, service, trainer, address
        self._stub = stub

    def observe(self, events):
        self.service.observe(events)

    async def feedback(self, label, key=KEYS.user, **subject):
        return await self._call(self._stub.Feedback, pb.FeedbackRequest(label=label, **subject), key)

    async def report(self, **filters):
        return (await self._call(self._stub.Report, pb.ReportRequest(**filters), KEYS.user)).gates

    async def reliability(self, **fields):
        return await self._call(self._stub.Reliability, pb.ReliabilityRequest(**fields), KEYS.user)

    async def sample(self, **fields):
        return await self._call(self._stub.Sample, pb.SampleRequest(**fields), KEYS.user)

    async def decisions(self, **fields):
        return await self._call(self._stub.ListDecisions, pb.ListDecisionsRequest(**fields), KEYS.user)

    async def answers(self):
        """How people answered the guard's calls, by command."""
        listed = (await self.decisions()).decisions
        return {json.loads(each.decision.state): each.approval for each in listed if each.approval}

    async def labels(self, question):
        """A report first stores whatever is held."""
        await self.report()
        examples = await self.database.read(labels.examples, "default", question_key(question), [])
        return {example.state: example.label for example in examples}

    async def rows(self, table):
        counting = sa.select(sa.func.count()).select_from(table)
        return await self.database.read(lambda connection: connection.scalar(counting))

    async def _call(self, method, request, key):
        try:
            return await method(request, metadata=bearer(key))
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error, "the judge") from error


@asynccontextmanager
async def replica(location, nats_url=None, config=SELECTING):
    database, trainer = Database(location), FakeTrainer()
    registry = HeadRegistry(database)
    await registry.start(trainer)
    for question in (GUARD, ROUTER, TOOLS):
        await registry.add_labels(question, [], "file")
    service = FeedbackService(database, registry, config, nats_url)
    server = RpcServer(KEYS, "127.0.0.1", 0)
    await server.start([service])
    await service.start()
    address = f"127.0.0.1:{server.port}"
    try:
        async with open_channel(address) as channel:
            yield Replica(database, service, trainer, address, FeedbackServiceStub(channel))
    finally:
        await server.stop()
        await service.stop()
        await registry.stop()
        await database.close()


async def eventually(read, holds):
    """Polls until it holds. The pause leaves the processor to the work that is waited for."""
    while not holds(found := await read()):
        await asyncio.sleep(0.02)
    return found
