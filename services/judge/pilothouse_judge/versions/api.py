"""The handlers of ChoiceService, which the runner calls, and of AgentService, which operators call.

actions.proto and agents.proto say what each promises.
"""

import functools
from collections.abc import Awaitable, Callable

from pilothouse._server.database import Database
from pilothouse._server.grpc_server import Context
from pilothouse.config._judge import JudgeConfig
from pilothouse.errors import invalid
from pilothouse.v1 import actions_pb2, actions_pb2_grpc, agents_pb2_grpc, judge_pb2
from pilothouse.v1 import agents_pb2 as pb
from pilothouse_judge.engines.base import run_all
from pilothouse_judge.progress import Progress, streams_progress
from pilothouse_judge.questions import Content
from pilothouse_judge.store.heads import version_name
from pilothouse_judge.telemetry import JudgeObserver
from pilothouse_judge.tenancy import current_tenant
from pilothouse_judge.validation import MAX_ROWS, at_most, is_name, read_question, read_session_id, read_state
from pilothouse_judge.versions import monitoring, store
from pilothouse_judge.versions.catalog import VersionCatalog, head_name
from pilothouse_judge.versions.declaration import has_heads
from pilothouse_judge.versions.traffic import TrafficSplit

MAX_TEXTS = 32

MAX_SAMPLE = 200


class ChoiceApi(actions_pb2_grpc.ChoiceServiceServicer):
    def __init__(self, catalog: VersionCatalog, observer: JudgeObserver) -> None:
        self._catalog = catalog
        self._observer = observer

    @streams_progress(actions_pb2.DeclareResponse)
    async def Declare(self, request: actions_pb2.DeclareRequest, progress: Progress) -> None:
        await self._catalog.declare(request.agent, request.space, progress, from_config=True)

    async def Assign(
        self, request: actions_pb2.AssignRequest, context: Context
    ) -> actions_pb2.AssignResponse:
        name = request.version
        if not name:
            traffic = await self._catalog.traffic(request.agent)
            name = version_name(traffic.assign(request.agent, request.session_id))
        version = await self._catalog.version(request.agent, name)
        return actions_pb2.AssignResponse(version=version.name, space=version.stored.space)

    async def Choose(
        self, request: actions_pb2.ChooseRequest, context: Context
    ) -> actions_pb2.ChooseResponse:
        at_most(MAX_TEXTS, len(request.texts), "texts", "the request", "send fewer at once")
        for text in request.texts:
            read_state(judge_pb2.Content(text=text))
        question = read_question(request.question) if request.HasField("question") else None
        chooser = await self._catalog.chooser(await self._catalog.version(request.agent, request.version))
        # A long conversation must not fail an engine that would not read it.
        surroundings = {} if chooser.is_local else _read_surroundings(request.surroundings)
        ask = (
            functools.partial(chooser.answer, question, request.wait_ms / 1000)
            if question
            else chooser.choose
        )
        with self._observer.judging("choose") as answers:
            answers.extend(await run_all(ask(text, surroundings) for text in request.texts))
        response = actions_pb2.ChooseResponse(answers=answers)
        if chooser.languages and request.texts and not question:
            response.untaught_language = chooser.languages.untaught(request.texts[0])
        return response

    async def ReadRequest(
        self, request: actions_pb2.ReadRequestRequest, context: Context
    ) -> actions_pb2.ReadRequestResponse:
        read_state(judge_pb2.Content(text=request.text))
        version = await self._catalog.version(request.agent, request.version)
        if (action := version.space.actions.get(request.action)) is None:
            raise invalid(
                f"{version.name} of {request.agent} has no action {request.action[:80]!r}",
                "name one that it has",
            )
        chooser = await self._catalog.chooser(version)
        reading = await chooser.read_request(request.text, request.action, action, request.wait_ms / 1000)
        return actions_pb2.ReadRequestResponse(asked=reading.asked, unread=reading.unread)

    async def Settle(
        self, request: actions_pb2.SettleRequest, context: Context
    ) -> actions_pb2.SettleResponse:
        version = await self._catalog.version(request.agent, request.choice.version)
        if not is_name(request.choice.state_hash):
            raise invalid("the choice has no state hash", "give its SHA-256, in hex")
        session_id = read_session_id(request.session_id)
        return actions_pb2.SettleResponse(
            choice=await self._catalog.settle(version, session_id, request.choice)
        )


def _read_surroundings(data: bytes) -> dict[str, Content]:
    surroundings = read_state(judge_pb2.Content(json=data)) if data else {}
    if not isinstance(surroundings, dict):
        raise invalid("the surroundings are not a JSON object", "send one, or leave them out")
    return surroundings


class AgentApi(agents_pb2_grpc.AgentServiceServicer):
    def __init__(
        self, catalog: VersionCatalog, database: Database, flush: Callable[[], Awaitable[None]]
    ) -> None:
        """`flush` stores the decisions that this process still holds."""
        self._catalog = catalog
        self._database = database
        self._flush = flush

    @streams_progress(pb.TeachAgentResponse)
    async def TeachAgent(self, request: pb.TeachAgentRequest, progress: Progress) -> pb.TeachAgentResponse:
        version = await self._catalog.declare(request.agent, request.space, progress)
        return pb.TeachAgentResponse(versions=await self._describe(request.agent, version.name))

    async def ListVersions(
        self, request: pb.ListVersionsRequest, context: Context
    ) -> pb.ListVersionsResponse:
        return pb.ListVersionsResponse(versions=await self._describe(request.agent))

    async def SetShare(self, request: pb.SetShareRequest, context: Context) -> pb.SetShareResponse:
        version = await self._catalog.version(request.agent, request.version)
        share = _checked(request.share)
        if not await self._change(request.agent, lambda now: now.after_sharing(version.number, share)):
            raise invalid(
                f"no version of {request.agent} but {version.name} has served, so none can take the rest",
                "give another version its share instead",
            )
        return pb.SetShareResponse(versions=await self._describe(request.agent))

    async def RollbackAgent(
        self, request: pb.RollbackAgentRequest, context: Context
    ) -> pb.RollbackAgentResponse:
        await self._catalog.traffic(request.agent)
        if not await self._change(
            request.agent, lambda now: now.after_rollback() if now.revision == request.from_revision else now
        ):
            raise invalid(
                f"{request.agent} has no rollout to undo", "choose a version with `pilothouse agent share`"
            )
        return pb.RollbackAgentResponse(versions=await self._describe(request.agent))

    @streams_progress(pb.LearnAgentResponse)
    async def LearnAgent(self, request: pb.LearnAgentRequest, progress: Progress) -> pb.LearnAgentResponse:
        traffic = await self._catalog.traffic(request.agent)
        share = _checked(request.share) if request.HasField("share") else traffic.rollout
        base = await self._catalog.version(
            request.agent, request.from_version or version_name(traffic.leader)
        )
        marks = await self._database.read(store.newest_marks, current_tenant(), request.agent, MAX_ROWS)
        version = await self._catalog.learn(base, marks, share, progress)
        return pb.LearnAgentResponse(versions=await self._describe(request.agent, version.name))

    async def ReportAgent(self, request: pb.ReportAgentRequest, context: Context) -> pb.ReportAgentResponse:
        await self._catch_up(request.agent)
        return await self._database.read(monitoring.report, current_tenant(), request.agent, request.period)

    async def SampleDecisions(
        self, request: pb.SampleDecisionsRequest, context: Context
    ) -> pb.SampleDecisionsResponse:
        await self._catch_up(request.agent)
        if not 1 <= request.size <= MAX_SAMPLE:
            raise invalid(f"a sample cannot have {request.size} decisions", f"ask for 1 to {MAX_SAMPLE}")
        return await self._database.read(monitoring.sample, current_tenant(), request)

    @streams_progress(pb.CompareVersionsResponse)
    async def CompareVersions(
        self, request: pb.CompareVersionsRequest, progress: Progress
    ) -> pb.CompareVersionsResponse:
        await self._catch_up(request.agent)
        comparison = await monitoring.compare(self._catalog, self._database, request, progress)
        return pb.CompareVersionsResponse(comparison=comparison)

    async def _catch_up(self, agent: str) -> None:
        await self._catalog.traffic(agent)
        await self._flush()

    async def _change(self, agent: str, change: Callable[[TrafficSplit], TrafficSplit | None]) -> bool:
        return await self._database.write(store.change_traffic, current_tenant(), agent, change)

    async def _describe(self, agent: str, taught: str = "") -> pb.AgentVersions:
        traffic = await self._catalog.traffic(agent)
        versions = [
            _described(summary, traffic)
            for summary in await self._database.read(store.summaries, current_tenant(), agent)
        ]
        return pb.AgentVersions(agent=agent, versions=versions, revision=traffic.revision, taught=taught)


def _checked(share: float) -> float:
    if not 0 <= share <= 1:
        raise invalid(f"{share:g} is not a share", "give one from 0 to 1")
    return share


def _described(summary: store.VersionSummary, traffic: TrafficSplit) -> pb.AgentVersion:
    settings = JudgeConfig.model_validate_json(summary.engine)
    models = [remote.model for remote in (settings.system_one, settings.logprobs) if remote.base_url]
    if has_heads(settings):
        models.insert(0, settings.encoder)
    described = pb.AgentVersion(
        version=version_name(summary.number),
        share=traffic.shares.get(summary.number, 0),
        declared=summary.number == traffic.declared,
        learned_from=version_name(summary.learned_from) if summary.learned_from else "",
        head=head_name(summary.training_key) if has_heads(settings) else "",
        engine=f"{settings.engine} ({', '.join(models)})",
        examples=summary.examples,
        marks=summary.marks,
    )
    described.create_time.FromMilliseconds(summary.created_ms)
    return described
