"""Takes runs from the session service, keeps their leases alive, and hands them over at shutdown."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

import grpc

from pilothouse._common.ids import mint
from pilothouse._common.redaction import keep_secret
from pilothouse._common.tasks import Tasks
from pilothouse._gates.judge_client import Judge
from pilothouse._server.grpc_server import Context
from pilothouse._server.histories import HistoryCache
from pilothouse._server.links import HEARTBEATS_PER_LEASE, session_links
from pilothouse._server.replicas import Replicas
from pilothouse.config import Config
from pilothouse.config._secrets import keep_secrets_of
from pilothouse.plugin import Plugin
from pilothouse.provider import Provider
from pilothouse.v1 import runner_pb2 as pb
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.runner_pb2_grpc import RunnerServiceServicer, add_RunnerServiceServicer_to_server
from pilothouse_runner.agents import prepare_agents
from pilothouse_runner.agents.base import Resources
from pilothouse_runner.plugins.hooks import make_plugins
from pilothouse_runner.providers import make_providers
from pilothouse_runner.providers.attempt import close_provider, is_user_defined
from pilothouse_runner.providers.pacing import Pacing
from pilothouse_runner.run import Run
from pilothouse_runner.stopping import Drain
from pilothouse_runner.telemetry import RunnerObserver
from pilothouse_runner.tools_client import ToolsClient
from pilothouse_runner.user_code import watch_for_blocking

# After the grace period, for committing the hand-over.
_HAND_OVER_SECONDS = 3


class RunnerService(RunnerServiceServicer):
    def __init__(
        self,
        config: Config,
        service_key: str,
        plugins: Sequence[Plugin] = (),
        providers: Mapping[str, Provider] | None = None,
        replay: Sequence[Plugin] = (),
    ) -> None:
        """`plugins` serve every agent, after those that the config names. `replay` is as in make_plugins."""
        keep_secrets_of(config)
        keep_secret(service_key)
        self._runtime = config.runtime
        self._worker_id = mint("runner")
        self._drain = Drain(config.runtime.grace)
        self._session = session_links(config, service_key, self._worker_id, self._on_notice, self._advertise)
        self.observer = RunnerObserver(config, lambda: len(self._runs))
        providers = make_providers(config, providers or {})
        self._resources = Resources(
            config=config,
            providers=providers,
            pacing=Pacing(providers, self._session),
            plugins={agent: make_plugins(config, agent, plugins, replay) for agent in config.agents},
            tools=ToolsClient(config, service_key, self._worker_id),
            judge=Judge(config, service_key, self._session),
            session=Replicas(config.cluster.session, service_key),
        )
        self._agents = prepare_agents(self._resources)
        self._histories = HistoryCache()
        self._runs: dict[str, Run] = {}
        self._background = Tasks()
        self._advertised_full = False

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_RunnerServiceServicer_to_server(self, server)
        return ["pilothouse.v1.RunnerService"]

    async def start(self) -> None:
        self._resources.tools.links.start()
        self._session.start()
        self._background.spawn(self._heartbeat_forever())
        self._background.spawn(self._histories.expire_forever())
        plugins = [each.plugin for of_agent in self._resources.plugins.values() for each in of_agent]
        providers = [each for each in self._resources.providers.values() if is_user_defined(each, "stream")]
        functions = {
            f"agents.{name}.{key}": callback.function
            for name, agent in self._resources.config.agents.items()
            for key, callback in (
                ("instructions", agent.code.instructions),
                ("validate", agent.code.validate),
            )
            if callback
        }
        self._background.spawn(watch_for_blocking([*plugins, *providers], functions))

    @property
    def ready(self) -> bool:
        return self._session.connected and self._resources.tools.links.connected and not self._drain.began

    async def stop(self) -> None:
        self._drain.begin()
        deadline = asyncio.get_running_loop().time() + self._runtime.grace + _HAND_OVER_SECONDS
        await self._receive_last_assignments()
        while self._runs and (left := deadline - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait([run.task for run in self._runs.values()], timeout=left)
        for run in self._runs.values():
            run.abandon()
        await self._background.cancel()
        await self._resources.on_stop.aclose()
        await self._resources.judge.close()
        await self._resources.session.close()
        await self._resources.pacing.close()
        await self._session.close()
        await self._resources.tools.links.close()
        for provider in self._resources.providers.values():
            await close_provider(provider)

    async def _receive_last_assignments(self) -> None:
        """An assignment that came after this process had left would wait out its lease, and count as a crash.

        A replica commits in order, so it refuses this empty renewal only after it has sent every assignment.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HAND_OVER_SECONDS):
                await self._session.ask_all(lambda: wk.WorkerRequest(renew_run=wk.RenewRun()))

    async def GetRunner(self, request: pb.GetRunnerRequest, _: Context) -> pb.GetRunnerResponse:
        return pb.GetRunnerResponse(
            worker_id=self._worker_id,
            capacity=self._runtime.max_runs,
            draining=self._drain.began,
            runs=[
                pb.HeldRun(
                    session_id=session_id, turn_id=run.assignment.turn_id, run_id=run.assignment.run_id
                )
                for session_id, run in self._runs.items()
            ],
        )

    def _advertise(self) -> int:
        """The free slots that the session service may fill."""
        free = 0 if self._drain.began else max(0, self._runtime.max_runs - len(self._runs))
        self._advertised_full = self._advertised_full or not free
        return free

    def _on_notice(self, notice: wk.WorkerReply, address: str) -> None:
        """Starts the run that the session service assigns, and drops one that it has revoked."""
        held = self._runs.get(notice.session_id)
        if held and held.assignment.epoch <= max(notice.revoked_epoch, notice.assignment.epoch - 1):
            held.abandon()
            self._forget(held)
            held = None
        if held and held.assignment.epoch == notice.cleared_epoch:
            held.end_isolation()
        if notice.HasField("assignment") and held is None:
            # Replicas do not know what each other has assigned, so two may take the same slot.
            surplus = len(self._runs) >= self._runtime.max_runs
            with self.observer.running(notice.session_id, notice.assignment):
                run = self._runs[notice.session_id] = Run(
                    self._resources,
                    self._agents,
                    self._session,
                    self._histories,
                    self._drain,
                    notice,
                    address,
                    hand_back=surplus,
                    is_only_run=lambda: len(self._runs) == 1,
                )
            run.task.add_done_callback(lambda _: self._forget(run))

    def _forget(self, run: Run) -> None:
        if self._runs.get(run.session_id) is run:
            del self._runs[run.session_id]
        if self._advertised_full:
            self._advertised_full = False
            self._session.nudge()

    async def _heartbeat_forever(self) -> None:
        while True:
            await asyncio.sleep(self._runtime.lease / HEARTBEATS_PER_LEASE)
            # A replica assigns nothing to a runner that it has not heard from.
            self._session.nudge()
            for run in self._runs.values():
                self._background.spawn(run.heartbeat())
