"""The methods of `AsyncClient` that call the judge."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse._common import system_one
from pilothouse._common.channels import from_rpc_error, pages
from pilothouse._common.text import storable
from pilothouse._common.uploads import keeping_the_servers_status
from pilothouse.client._connection import Connection
from pilothouse.errors import unavailable
from pilothouse.types import Gate, LabelFilter
from pilothouse.v1 import agents_pb2, events_pb2, feedback_pb2
from pilothouse.v1 import judge_pb2 as pb
from pilothouse.v1.agents_pb2_grpc import AgentServiceStub
from pilothouse.v1.feedback_pb2_grpc import FeedbackServiceStub
from pilothouse.v1.judge_pb2_grpc import JudgeServiceStub

if TYPE_CHECKING:
    from pilothouse.config import ActionSpace

# A question in the System One format, or its key.
QuestionOrKey = Mapping[str, Any] | str
# Of a mapping, only `state` and `label` are sent, and for an evaluation `question`.
Rows = Iterable[Mapping[str, Any] | pb.Row]
OnProgress = Callable[[pb.Progress], None]


class JudgeClient:
    """A call that takes `on_progress` is long, and is not repeated if the server goes away midway."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._call = connection.call
        self._judge = JudgeServiceStub(connection.channel)
        self._feedback = FeedbackServiceStub(connection.channel)
        self._agents = AgentServiceStub(connection.channel)

    # The judge

    async def decide(self, state: Any, questions: Mapping[str, Any], *, user: str = "") -> dict[str, Any]:
        """Asks the judge. Questions and answers are in the System One format.

        If the judge keeps the state, it erases it when `user` is deleted, or with no `user` when anyone is.
        """
        request = system_one.to_request(state, questions)
        request.user = user
        return system_one.to_answers(request, await self.decide_raw(request))

    async def decide_raw(self, request: pb.DecideRequest) -> pb.DecideResponse:
        """The same with the proto messages, which also say which engine and head answered."""
        return await self._call(self._judge.Decide, request)

    async def load_judge(
        self, question: Mapping[str, Any] | None = None, *, on_progress: OnProgress | None = None
    ) -> None:
        """Downloads and loads the judge's models, or only those that the question needs."""
        request = pb.LoadJudgeRequest(question=None if question is None else system_one.to_question(question))
        await self._follow(self._judge.LoadJudge, request, on_progress)

    async def teach(
        self,
        question: Mapping[str, Any],
        rows: Rows,
        *,
        force: bool = False,
        replace: bool = False,
        on_progress: OnProgress | None = None,
    ) -> pb.Lesson:
        """Adds the rows to the question's labels, or with `replace` drops earlier rows, and trains a head.

        Each row has a `state` and a `label`.
        """
        asked = system_one.to_question(question)
        sent = await asyncio.to_thread(_to_rows, rows, asked)
        await self.heads(question)
        first = pb.TeachRequest(question=asked, row_count=len(sent), force=force, replace=replace)
        requests = [first, *(pb.TeachRequest(rows=page) for page in pages(sent))]
        last: pb.TeachResponse = await self._follow(self._judge.Teach, iter(requests), on_progress)
        return last.lesson

    async def learn(
        self, question: QuestionOrKey, *, force: bool = False, on_progress: OnProgress | None = None
    ) -> pb.Lesson:
        """Trains a head on the labels that the question has."""
        await self.heads(question)
        request = pb.LearnRequest(question=_reference(question), force=force)
        last: pb.LearnResponse = await self._follow(self._judge.Learn, request, on_progress)
        return last.lesson

    async def evaluate(
        self, question: Mapping[str, Any] | None, rows: Rows, *, on_progress: OnProgress | None = None
    ) -> pb.Evaluation:
        """Measures the judge's answers against the labels. With no question, each row has its own."""
        asked = None if question is None else system_one.to_question(question)
        sent = await asyncio.to_thread(_to_rows, rows, asked)
        await self.heads(question)
        first = pb.EvaluateRequest(question=asked, row_count=len(sent))
        requests = [first, *(pb.EvaluateRequest(rows=page) for page in pages(sent))]
        last: pb.EvaluateResponse = await self._follow(self._judge.Evaluate, iter(requests), on_progress)
        return last.evaluation

    async def heads(self, question: QuestionOrKey | None = None) -> list[pb.QuestionHeads]:
        """The trained heads of that question, or of each that the judge has stored."""
        request = pb.ListHeadsRequest(question=None if question is None else _reference(question))
        return list((await self._call(self._judge.ListHeads, request)).questions)

    async def promote(self, question: QuestionOrKey, version: str) -> pb.QuestionHeads:
        """Makes that version of a question's head the one that answers."""
        request = pb.PromoteRequest(question=_reference(question), version=version)
        return (await self._call(self._judge.Promote, request)).question

    async def rollback(self, question: QuestionOrKey) -> pb.QuestionHeads:
        """Undoes the last promotion."""
        (now,) = await self.heads(question)
        request = pb.RollbackRequest(question=_reference(question), from_version=now.serving)
        return (await self._call(self._judge.Rollback, request)).question

    async def feedback(
        self, about: str | Mapping[str, Any], label: str | int | bool, *, state: Any = None
    ) -> feedback_pb2.FeedbackResponse:
        """Gives the right answer: to a gate's decision, by its id, or to a question about a `state`."""
        if isinstance(about, str):
            request = feedback_pb2.FeedbackRequest(decision_id=about, label=storable(str(label)))
        else:
            question = system_one.to_question(about)
            asked = feedback_pb2.Asked(question=question, state=system_one.to_content(state, "the state"))
            request = feedback_pb2.FeedbackRequest(asked=asked, label=system_one.to_label(label, question))
        return await self._call(self._feedback.Feedback, request)

    def list_decisions(
        self,
        *,
        gate: events_pb2.Gate.ValueType = Gate.UNSPECIFIED,
        agent: str = "",
        since: datetime | None = None,
        version: str = "",
        verdict: str = "",
        label: feedback_pb2.LabelFilter.ValueType = LabelFilter.UNSPECIFIED,
        text: str = "",
        page_size: int = 0,
    ) -> AsyncGenerator[feedback_pb2.UnlabelledDecision, None]:
        """Iterates over the decisions of the gates and decision agents, newest first, with their labels."""
        request = feedback_pb2.ListDecisionsRequest(
            gate=gate,
            agent=storable(agent),
            since=_timestamp(since),
            version=storable(version),
            verdict=storable(verdict),
            label=label,
            text=storable(text),
            page_size=page_size,
        )
        return self._each(self._feedback.ListDecisions, request, "decisions")

    async def report(
        self,
        *,
        gate: events_pb2.Gate.ValueType = Gate.UNSPECIFIED,
        agent: str = "",
        since: datetime | None = None,
        top_k: int = 0,
    ) -> feedback_pb2.ReportResponse:
        """What the gates decided, what followed, and what other thresholds would have changed."""
        request = feedback_pb2.ReportRequest(gate=gate, agent=agent, since=_timestamp(since), top_k=top_k)
        return await self._call(self._feedback.Report, request)

    async def reliability(
        self,
        *,
        question_key: str = "",
        gate: events_pb2.Gate.ValueType = Gate.UNSPECIFIED,
        agent: str = "",
        since: datetime | None = None,
        version: str = "",
    ) -> feedback_pb2.ReliabilityResponse:
        """Probability against accuracy, on a question's held-out rows or on a gate's labelled decisions."""
        request = feedback_pb2.ReliabilityRequest(
            question_key=question_key, gate=gate, agent=agent, since=_timestamp(since), version=version
        )
        return await self._call(self._feedback.Reliability, request)

    async def sample(
        self,
        *,
        gate: events_pb2.Gate.ValueType = Gate.UNSPECIFIED,
        agent: str = "",
        since: datetime | None = None,
        size: int = 20,
        seed: int = 0,
        version: str = "",
    ) -> feedback_pb2.SampleResponse:
        """Some of the gates' decisions that have no label, for `feedback`."""
        request = feedback_pb2.SampleRequest(
            gate=gate, agent=agent, since=_timestamp(since), size=size, seed=seed, version=version
        )
        return await self._call(self._feedback.Sample, request)

    # Decision agents' versions

    async def teach_agent(
        self, agent: str, space: "ActionSpace", *, on_progress: OnProgress | None = None
    ) -> agents_pb2.AgentVersions:
        """Declares an agent's action space now, so that its first turn need not wait."""
        request = agents_pb2.TeachAgentRequest(agent=agent, space=space.model_dump_json().encode())
        await self.heads()
        last: agents_pb2.TeachAgentResponse = await self._follow(
            self._agents.TeachAgent, request, on_progress
        )
        return last.versions

    async def agent_versions(self, agent: str) -> agents_pb2.AgentVersions:
        """Its versions, and the share of new sessions that each gets."""
        return (
            await self._call(self._agents.ListVersions, agents_pb2.ListVersionsRequest(agent=agent))
        ).versions

    async def set_share(self, agent: str, version: str, share: float) -> agents_pb2.AgentVersions:
        """Gives the version this share of new sessions, from 0 to 1."""
        request = agents_pb2.SetShareRequest(agent=agent, version=version, share=share)
        return (await self._call(self._agents.SetShare, request)).versions

    async def rollback_agent(self, agent: str) -> agents_pb2.AgentVersions:
        """Takes the version that came in last out of service, for new sessions."""
        now = await self.agent_versions(agent)
        request = agents_pb2.RollbackAgentRequest(agent=agent, from_revision=now.revision)
        return (await self._call(self._agents.RollbackAgent, request)).versions

    async def learn_agent(
        self,
        agent: str,
        *,
        share: float | None = None,
        from_version: str = "",
        on_progress: OnProgress | None = None,
    ) -> agents_pb2.AgentVersions:
        """Makes a version that has learned from the decisions marked with `feedback`."""
        await self.agent_versions(agent)
        request = agents_pb2.LearnAgentRequest(agent=agent, from_version=from_version, share=share)
        last: agents_pb2.LearnAgentResponse = await self._follow(
            self._agents.LearnAgent, request, on_progress
        )
        return last.versions

    async def report_agent(
        self, agent: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> agents_pb2.ReportAgentResponse:
        """How each version did in that period. A time without a zone is local."""
        request = agents_pb2.ReportAgentRequest(agent=agent, period=_period(since, until))
        return await self._call(self._agents.ReportAgent, request)

    async def sample_decisions(
        self,
        agent: str,
        *,
        size: int = 20,
        since: datetime | None = None,
        until: datetime | None = None,
        seed: int = 0,
        version: str = "",
    ) -> agents_pb2.SampleDecisionsResponse:
        """Some decisions that have no mark, for `feedback`."""
        request = agents_pb2.SampleDecisionsRequest(
            agent=agent, period=_period(since, until), size=size, seed=seed, version=version
        )
        return await self._call(self._agents.SampleDecisions, request)

    async def compare_versions(
        self,
        agent: str,
        first: str,
        second: str,
        *,
        since: datetime | None = None,
        on_progress: OnProgress | None = None,
    ) -> agents_pb2.Comparison:
        """Where two versions would have decided the logged requests differently."""
        await self.agent_versions(agent)
        request = agents_pb2.CompareVersionsRequest(
            agent=agent, first=first, second=second, period=_period(since, None)
        )
        last: agents_pb2.CompareVersionsResponse = await self._follow(
            self._agents.CompareVersions, request, on_progress
        )
        return last.comparison

    async def _each(
        self, method: Callable[..., Awaitable[Any]], request: Any, field: str
    ) -> AsyncGenerator[Any, None]:
        """The items in that field of each page, which is fetched only when it is reached."""
        while True:
            page = await self._call(method, request)
            for item in getattr(page, field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _follow(
        self, method: Callable[..., Any], request: object, on_progress: OnProgress | None
    ) -> Any:
        """The message that ends a stream of progress. Callers make a short call first, which is repeated."""
        stream = method(request, metadata=self._connection.metadata)
        try:
            with keeping_the_servers_status(stream):
                async for update in stream:
                    if not update.HasField("progress"):
                        return update
                    if on_progress:
                        on_progress(update.progress)
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error, self._connection.address) from None
        finally:
            stream.cancel()
        raise unavailable("the judge ended the call with no result", "try again")


def _period(since: datetime | None, until: datetime | None) -> agents_pb2.Period:
    return agents_pb2.Period(since=_timestamp(since), until=_timestamp(until))


def _timestamp(moment: datetime | None) -> Timestamp | None:
    """A time without a zone is local."""
    if moment is None:
        return None
    stamp = Timestamp()
    stamp.FromDatetime(moment.astimezone(UTC))
    return stamp


def _reference(question: QuestionOrKey) -> pb.QuestionRef:
    if isinstance(question, str):
        return pb.QuestionRef(key=question)
    return pb.QuestionRef(question=system_one.to_question(question))


def _to_rows(rows: Rows, question: pb.Question | None) -> list[pb.Row]:
    return [
        row if isinstance(row, pb.Row) else system_one.to_row(row, question, f"row {number}")
        for number, row in enumerate(rows, 1)
    ]
