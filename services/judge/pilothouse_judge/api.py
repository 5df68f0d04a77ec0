"""The handlers of JudgeService. judge.proto says what each promises."""

import asyncio
import json
import math
import textwrap
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing

from pilothouse._common.derived_ids import direct_calls_id
from pilothouse._server.grpc_server import Context
from pilothouse._server.packed_calls import serve_calls
from pilothouse.errors import invalid
from pilothouse.v1 import judge_pb2 as pb
from pilothouse.v1 import judge_pb2_grpc
from pilothouse_judge.engines.base import Engine, reading_within
from pilothouse_judge.progress import Progress, streams_progress
from pilothouse_judge.questions import Question, question_key, to_answer, to_json
from pilothouse_judge.registry import HeadRegistry, Trigger
from pilothouse_judge.telemetry import JudgeObserver
from pilothouse_judge.tenancy import coming_from, current_tenant, is_for_a_service
from pilothouse_judge.validation import (
    MAX_JSON_DEPTH,
    gather_rows,
    read_example,
    read_question,
    read_request,
    read_session_id,
)


class JudgeApi(judge_pb2_grpc.JudgeServiceServicer):
    def __init__(
        self,
        engine: Engine,
        registry: HeadRegistry,
        require_open: Callable[[], None],
        observer: JudgeObserver,
        json_depth: int,
        load: Callable[[Question | None, Progress], Awaitable[None]],
    ) -> None:
        self._load = load
        self._engine = engine
        self._registry = registry
        self._require_open = require_open
        self._observer = observer
        self._json_depth = json_depth

    async def decide(self, request: pb.DecideRequest) -> pb.DecideResponse:
        with self._observer.judging("decide") as answers:
            response = await self._decide(request)
            answers.extend(response.answers.values())
        return response

    async def _decide(self, request: pb.DecideRequest) -> pb.DecideResponse:
        # A low limit for users must not make the guard fail on a tool's arguments.
        depth = MAX_JSON_DEPTH if is_for_a_service() else self._json_depth
        state, questions = read_request(request, depth)
        self._require_open()
        seconds = request.reader_seconds if request.HasField("reader_seconds") else None
        if seconds is not None and not 0 <= seconds < math.inf:
            raise invalid(f"reader_seconds is {seconds}", "give 0 or more seconds, or leave it out")
        with coming_from(_origin(request)), reading_within(seconds):
            judgement = await self._engine.judge(state, questions)
        answers = {}
        for name, question in questions.items():
            answer = answers[name] = to_answer(question, judgement.probabilities[name])
            judgement.note_source(answer, name, question)
            if request.remember:
                self._registry.remember(answer.question_key, question)
        return pb.DecideResponse(answers=answers, model=judgement.model, input_tokens=judgement.input_tokens)

    async def Decide(self, request: pb.DecideRequest, context: Context) -> pb.DecideResponse:
        return await self.decide(request)

    async def JudgeCalls(
        self, frames: AsyncIterator[pb.JudgeCallsRequest], context: Context
    ) -> AsyncIterator[pb.JudgeCallsResponse]:
        service = pb.DESCRIPTOR.services_by_name["JudgeService"]
        calls = (frame.calls async for frame in frames)
        async with aclosing(serve_calls(service, self, calls, context)) as packs:
            async for replies in packs:
                yield pb.JudgeCallsResponse(replies=replies)

    @streams_progress(pb.LoadJudgeResponse)
    async def LoadJudge(self, request: pb.LoadJudgeRequest, progress: Progress) -> pb.LoadJudgeResponse:
        question = read_question(request.question, self._json_depth) if request.HasField("question") else None
        self._require_open()
        await self._load(question, progress)
        return pb.LoadJudgeResponse()

    @streams_progress(pb.TeachResponse)
    async def Teach(self, requests: AsyncIterator[pb.TeachRequest], progress: Progress) -> pb.TeachResponse:
        request = await gather_rows(requests)
        question = read_question(request.question, self._json_depth)
        examples = await asyncio.to_thread(
            lambda: [read_example(row, at, question, self._json_depth) for at, row in enumerate(request.rows)]
        )
        self._require_open()
        progress("storing", 0, len(examples))
        await self._registry.add_labels(question, examples, "file", replace=request.replace)
        trigger = Trigger.FORCE if request.force else Trigger.TEACH
        return pb.TeachResponse(lesson=await self._registry.learn(question, progress, trigger))

    @streams_progress(pb.LearnResponse)
    async def Learn(self, request: pb.LearnRequest, progress: Progress) -> pb.LearnResponse:
        question = await self._find(request.question)
        trigger = Trigger.FORCE if request.force else Trigger.LEARN
        return pb.LearnResponse(lesson=await self._registry.learn(question, progress, trigger))

    @streams_progress(pb.EvaluateResponse)
    async def Evaluate(
        self, requests: AsyncIterator[pb.EvaluateRequest], progress: Progress
    ) -> pb.EvaluateResponse:
        # It brings in numpy, which a judge that is never asked does not need.
        from pilothouse_judge.evaluation import evaluate

        request = await gather_rows(requests)
        self._require_open()
        return pb.EvaluateResponse(
            evaluation=await evaluate(self._engine, request, self._json_depth, progress)
        )

    async def ListHeads(self, request: pb.ListHeadsRequest, context: Context) -> pb.ListHeadsResponse:
        self._require_open()
        if request.HasField("question"):
            named = [request.question]
        else:
            named = [pb.QuestionRef(key=key) for key in await self._registry.keys()]
        return pb.ListHeadsResponse(questions=[await self._describe(await self._find(one)) for one in named])

    async def Promote(self, request: pb.PromoteRequest, context: Context) -> pb.PromoteResponse:
        question = await self._find(request.question)
        await self._registry.promote(question, request.version)
        return pb.PromoteResponse(question=await self._describe(question))

    async def Rollback(self, request: pb.RollbackRequest, context: Context) -> pb.RollbackResponse:
        question = await self._find(request.question)
        await self._registry.roll_back(question, request.from_version)
        return pb.RollbackResponse(question=await self._describe(question))

    async def _find(self, named: pb.QuestionRef) -> Question:
        self._require_open()
        if named.HasField("question"):
            return read_question(named.question, self._json_depth)
        if named.key.isalnum() and (question := await self._registry.question(named.key)):
            return question
        raise invalid(
            f"the judge knows no question with the key {named.key[:40]!r}",
            "give the question itself, or a key from `pilothouse judge heads`",
        )

    async def _describe(self, question: Question) -> pb.QuestionHeads:
        described = await self._registry.describe(question_key(question))
        described.summary = _summary(question)
        return described


def _origin(request: pb.DecideRequest) -> str | None:
    if not request.user:
        return read_session_id(request.session_id)
    if request.session_id:
        raise invalid("the request names both a session and a user", "give only the session")
    return direct_calls_id(current_tenant(), request.user)


def _summary(question: Question) -> str:
    parts = to_json(question)
    gist = parts.get("instructions") or parts.get("criteria")
    text = gist if isinstance(gist, str) else json.dumps(gist)
    return textwrap.shorten(f"{parts['type']}: {text}", 80, placeholder=" ...")
