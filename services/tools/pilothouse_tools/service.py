"""Puts the tools service together, renews the leases of its running calls, and drains it at shutdown."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from pilothouse._common.ids import mint
from pilothouse._common.redaction import keep_secret, redact
from pilothouse._common.tasks import Tasks
from pilothouse._gates.judge_client import Judge
from pilothouse._server.links import HEARTBEATS_PER_LEASE, session_links
from pilothouse.config import Config
from pilothouse.config._secrets import keep_secrets_of
from pilothouse.errors import Refused
from pilothouse.tools import Tool, ToolContext
from pilothouse.tools._results import result_of
from pilothouse.v1.erasure_pb2_grpc import add_ToolsErasureServiceServicer_to_server
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_CANNOT_RUN
from pilothouse.v1.events_pb2 import ToolCall, ToolResult
from pilothouse.v1.inventory_pb2_grpc import add_ToolsInventoryServiceServicer_to_server
from pilothouse.v1.tools_pb2_grpc import add_ToolsServiceServicer_to_server
from pilothouse.v1.worker_pb2 import Owner
from pilothouse_tools.api import ErasureApi, InventoryApi, ToolsApi
from pilothouse_tools.approvals import ApprovalChecker
from pilothouse_tools.attempts import Attempts
from pilothouse_tools.checks import CallRefused, Checker
from pilothouse_tools.executor import Executor
from pilothouse_tools.limits import Limits
from pilothouse_tools.policy import Guard
from pilothouse_tools.recorded import Record, RecordedChecker
from pilothouse_tools.registry import Registered, Registry
from pilothouse_tools.telemetry import ToolsObserver
from pilothouse_tools.tenants import Folders, Tenants, WorkspaceReader

_SHUT_DOWN_SECONDS = 4

RunTool = Callable[[Tool, dict[str, Any], ToolContext], Coroutine[Any, Any, object]]


@dataclass(frozen=True)
class StandIn:
    """What an interceptor returns in a tool's place. On any backend, it counts as a function's result."""

    value: object


def _result_of(own: Callable[[object, int], ToolResult], value: object, limit: int) -> ToolResult:
    return result_of(value.value, limit) if isinstance(value, StandIn) else own(value, limit)


class ToolsService:
    def __init__(
        self,
        config: Config,
        service_key: str,
        workspace: Path,
        protected: Sequence[Path],
        extra_tools: Sequence[Tool] = (),
        private_tools: Mapping[str, Callable[[], Sequence[Tool]]] | None = None,
        record: Record | None = None,
    ) -> None:
        """`protected` names what the built-in tools must not touch, and starts with the data folder.

        With a `record`, that answers every call, and no tool runs.
        """
        keep_secrets_of(config)
        keep_secret(service_key)
        self._config = config
        folders = Folders(config, workspace, protected[0])
        protected = [*protected, *folders.hidden]
        if config.tls.key:
            protected.append(config.folder / config.tls.key.expanduser())
        self._listeners: list[Callable[[str], None]] = []
        self._registry = Registry(
            config,
            extra_tools,
            protected,
            private_tools,
            workspace,
            self._announce_change,
            self._report,
            service_key,
        )
        limits = Limits(config)
        self.observer = ToolsObserver(config, self._registry, limits)
        self._attempts = Attempts()
        worker_id = mint("tools")
        self._session = session_links(config, service_key, worker_id, self._attempts.on_notice)
        # An approval may have to be checked before the service is started.
        self._connect = functools.cache(self._session.start)
        self._judge = Judge(config, service_key, self._session)
        guard = Guard(config, self._judge, self._session)
        tenants = Tenants(config, self._session)
        parts = (config, self._registry, folders, guard, self._session)
        checker = self._checker = RecordedChecker(*parts, record) if record else Checker(*parts)
        approvals = ApprovalChecker(self._registry, checker, limits, self._connect)
        executor = Executor(
            config, self._registry, checker, tenants, limits, self._attempts, self._session, worker_id
        )
        workspaces = WorkspaceReader(config, folders, tenants, limits, protected)
        self._api = ToolsApi(
            config, self._registry, executor, approvals, workspaces, self._attempts, self.observer
        )
        self._erasure = ErasureApi(folders, tenants)
        self._inventory = InventoryApi(config, self._registry)
        self._background = Tasks()
        self._grace_ends: float | None = None

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_ToolsServiceServicer_to_server(self._api, server)
        add_ToolsErasureServiceServicer_to_server(self._erasure, server)
        add_ToolsInventoryServiceServicer_to_server(self._inventory, server)
        return [
            "pilothouse.v1.ToolsInventoryService",
            "pilothouse.v1.ToolsService",
            "pilothouse.v1.ToolsErasureService",
        ]

    async def start(self) -> None:
        self._connect()
        for backend in self._registry.backends:
            backend.start()
        self._background.spawn(self._heartbeat_forever())

    @property
    def ready(self) -> bool:
        return self._session.connected and not self._api.draining

    def offers(self, agent: str, tool: str) -> bool:
        return agent in self._config.agents and self._registry.find(agent, tool) is not None

    async def runnable_tools(self) -> list[str]:
        """The names of those that this service runs for any agent, once its backends have listed them."""
        for agent in self._config.agents:
            await self._registry.wait_until_listed(agent)
        return [name for name, each in self.tools_by_name().items() if each.runs]

    def tools_by_name(self) -> dict[str, Registered]:
        return {
            name: each
            for agent in self._config.agents
            for name, each in self._registry.visible(agent).items()
        }

    def intercept(
        self, around: Callable[[RunTool, Tool, dict[str, Any], ToolContext], Coroutine[Any, Any, object]]
    ) -> None:
        """For tests. `around` gets each call that has passed every check, and the backend's way to run it."""
        for backend in self._registry.backends:
            backend.run = functools.partial(around, backend.run)  # type: ignore[method-assign]
            backend.result_of = functools.partial(_result_of, backend.result_of)  # type: ignore[method-assign]

    async def rehearse(self, owner: Owner, call: ToolCall) -> bool:
        """As Checker.rehearse, but it raises Refused."""
        try:
            return await self._checker.rehearse(owner, call)
        except CallRefused as refused:
            raise Refused(REFUSAL_REASON_CANNOT_RUN, redact(refused.cause), refused.fix) from None

    async def listed_descriptions(self, agent: str) -> dict[str, str]:
        """For a service that is not started. Its backends run just long enough to list their tools."""
        try:
            await self._registry.wait_until_listed(agent)
            return {name: each.tool.description for name, each in self._registry.visible(agent).items()}
        finally:
            await self.close_backends()

    def on_trouble(self, listener: Callable[[str], None]) -> None:
        """The listener gets a line for each problem of a backend, such as a server that is down."""
        self._listeners.append(listener)

    def start_grace(self) -> float:
        """Starts the grace period without refusing calls yet, for when a runner drains first."""
        self._grace_ends = self._grace_ends or asyncio.get_running_loop().time() + self._config.runtime.grace
        return self._grace_ends

    async def stop(self) -> None:
        self._api.draining = True
        for backend in self._registry.backends:
            backend.stop_waiting()
        await self._api.calls.wait(max(0, self.start_grace() - asyncio.get_running_loop().time()))
        for attempt in self._attempts:
            attempt.shut_down()
        await self._api.calls.wait(_SHUT_DOWN_SECONDS)
        await self._api.calls.cancel()
        await self._background.cancel()
        await self.close_backends()
        self._api.close_streams()

    async def close_backends(self) -> None:
        """And the other connections. `stop` does this too, but a request opens them even without `start`."""
        for backend in self._registry.backends:
            await backend.close()
        await self._judge.close()
        await self._session.close()

    def _announce_change(self) -> None:
        self._api.announce_change()

    def _report(self, trouble: str) -> None:
        for listener in self._listeners:
            listener(trouble)

    async def _heartbeat_forever(self) -> None:
        lease = self._config.runtime.lease
        while True:
            await asyncio.sleep(lease / HEARTBEATS_PER_LEASE)
            for attempt in self._attempts:
                self._background.spawn(attempt.heartbeat(lease))
