"""The judge service: puts its parts together, and starts and stops them."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.tasks import Tasks
from pilothouse._server.database import Database
from pilothouse.config._judge import DEFAULT_ENCODER
from pilothouse.config._root import Config
from pilothouse.errors import Refused, unavailable
from pilothouse.v1.actions_pb2_grpc import add_ChoiceServiceServicer_to_server
from pilothouse.v1.agents_pb2_grpc import add_AgentServiceServicer_to_server
from pilothouse.v1.erasure_pb2_grpc import add_JudgeErasureServiceServicer_to_server
from pilothouse.v1.events_pb2 import EventBatch
from pilothouse.v1.judge_pb2_grpc import add_JudgeServiceServicer_to_server
from pilothouse.v1.notes_pb2_grpc import add_EncoderServiceServicer_to_server
from pilothouse_judge.api import JudgeApi
from pilothouse_judge.embedding import EncoderApi
from pilothouse_judge.engines.base import Engine
from pilothouse_judge.engines.cascade import ReaderCascade
from pilothouse_judge.engines.factory import make_engine
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.feedback.erasure import ErasureApi
from pilothouse_judge.feedback.service import FeedbackService
from pilothouse_judge.progress import Progress
from pilothouse_judge.questions import Question
from pilothouse_judge.registry import HeadRegistry
from pilothouse_judge.shipped_heads import WithShippedHeads
from pilothouse_judge.telemetry import JudgeObserver
from pilothouse_judge.training.trainer import Trainer
from pilothouse_judge.versions.api import AgentApi, ChoiceApi
from pilothouse_judge.versions.catalog import VersionCatalog
from pilothouse_judge.versions.declaration import has_heads

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from pilothouse_judge.http_api import Admit


log = logging.getLogger(__name__)

_MODEL_NAME = "pilothouse-judge"


class JudgeService:
    def __init__(
        self,
        config: Config,
        database: str | Path | Database,
        nats_url: str | None = None,
        *,
        serves_gates: bool = True,
        serves_notes: bool = False,
    ) -> None:
        """`database` is a PostgreSQL URL or a SQLite file. Clear `serves_gates` where no turn will run.

        With `serves_notes`, an agent that has memory gets the encoder loaded at the start.
        """
        self._database = database if isinstance(database, Database) else Database(database)
        self.registry = HeadRegistry(self._database, config.judge)
        self._local = LocalEngine(config.judge, config.folder, self.registry)
        self._trainer = Trainer(self._local)
        local: Engine = self._local
        if config.judge.engine == "local" and self._local.has_reader:
            local = ReaderCascade(self._local, self.registry, learns=config.judge.learn_from_reader)
        self._warm_guard = None
        if config.judge.encoder != DEFAULT_ENCODER:
            local = WithShippedHeads(local, self._local, self.registry, config.folder)
            if any(agent.guard.mode != "off" for agent in config.agents.values()):
                self._warm_guard = local.warm
        self._engine = make_engine(config.judge, local, self.registry)
        self.observer = JudgeObserver()
        json_depth = config.limits.json_depth
        self._api = JudgeApi(
            self._engine, self.registry, self._require_open, self.observer, json_depth, self._load
        )
        self._is_remote = not has_heads(config.judge)
        self._feedback = FeedbackService(self._database, self.registry, config, nats_url)
        self._catalog = VersionCatalog(self._database, config, self._trainer, self._require_open)
        self._erasure = ErasureApi(self._database, self._require_open, self._unlearn)
        # A gate's budget leaves no time to load the encoder. Otherwise the first call does that.
        self._must_warm = serves_gates and _has_gates(config) and has_heads(config.judge)
        self._has_notes = serves_notes and any(agent.memory.enabled for agent in config.agents.values())
        self._tasks = Tasks()
        self._started = False
        self._stopping = False

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_JudgeServiceServicer_to_server(self._api, server)
        add_ChoiceServiceServicer_to_server(ChoiceApi(self._catalog, self.observer), server)
        add_AgentServiceServicer_to_server(
            AgentApi(self._catalog, self._database, self._feedback.flush), server
        )
        add_JudgeErasureServiceServicer_to_server(self._erasure, server)
        add_EncoderServiceServicer_to_server(EncoderApi(self._local), server)
        return [
            "pilothouse.v1.JudgeService",
            "pilothouse.v1.AgentService",
            "pilothouse.v1.ChoiceService",
            "pilothouse.v1.JudgeErasureService",
            "pilothouse.v1.EncoderService",
            *self._feedback.register(server),
        ]

    def http_app(self, access: "Admit | str") -> "Starlette":
        from pilothouse_judge.http_api import make_app

        return make_app(self._api.decide, access, _MODEL_NAME)

    def observe(self, batch: EventBatch) -> None:
        """Takes a session's committed events, where there is no JetStream to bring them."""
        self._feedback.observe(batch.events, batch.tenant or DEFAULT_TENANT)

    async def flush(self) -> None:
        """Returns once all that it has observed is stored."""
        await self._feedback.flush()

    async def start(self) -> None:
        if self._must_warm:
            self._tasks.spawn(self._warm())
        elif self._has_notes:
            self._tasks.spawn(self._warm_for_notes())
        await self.registry.start(self._trainer)
        await self._feedback.start()
        self._started = True

    async def _warm(self) -> None:
        try:
            await self._local.warm()
            if self._warm_guard:
                await self._warm_guard()
        except Refused as refused:
            log.warning("the gates will fail until the encoder loads: %s", refused)
        finally:
            self._must_warm = False

    async def _warm_for_notes(self) -> None:
        """Unlike the gates, notes do without it meanwhile, so the judge is ready at once."""
        try:
            await self._local.warm()
        except Refused as refused:
            log.warning("notes are found by their words alone until the encoder loads: %s", refused)

    async def _load(self, question: Question | None, progress: Progress) -> None:
        if not self._is_remote:
            await self._local.load(question, progress)

    async def _unlearn(self) -> None:
        await self.registry.unlearn()
        await self._catalog.unlearn()

    async def stop(self) -> None:
        if self._stopping:
            return
        self._stopping = True
        await self._tasks.cancel()
        await self._erasure.close()
        await self._feedback.stop()
        await self._catalog.close()
        await self.registry.stop()
        await self._engine.close()
        await self._local.close()
        self._trainer.close()
        await self._database.close()

    @property
    def ready(self) -> bool:
        # The database is not among its needs: without it, the heads in memory still answer.
        return self._started and not self._stopping and not self._must_warm

    def _require_open(self) -> None:
        # Before its heads are read, it would answer a taught question untaught.
        if self._stopping or not self._started:
            raise unavailable(f"the judge is {'stopping' if self._stopping else 'starting'}", "try again")


def _has_gates(config: Config) -> bool:
    return any(
        gate.mode != "off"
        for agent in config.agents.values()
        for gate in (agent.router, agent.tool_selection, agent.guard)
    )
