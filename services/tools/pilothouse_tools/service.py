"""ToolsService. tools.proto says what each request promises."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path

import grpc

from pilothouse.access.principal import DEFAULT_TENANT, checked_tenant
from pilothouse.config import Config
from pilothouse.errors import Refused, invalid, unavailable
from pilothouse.gates.judging import Judge
from pilothouse.ids import is_session_id, mint
from pilothouse.redaction import keep_secret, keep_secrets_of, redact_record
from pilothouse.rpc.frames import Outgoing, serve_stream
from pilothouse.rpc.server import Caller, Context
from pilothouse.rpc.session_links import HEARTBEATS_PER_LEASE, session_links
from pilothouse.tasks import Tasks
from pilothouse.tools import Tool
from pilothouse.tools.threads import on_daemon_thread
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import tools_pb2 as pb
from pilothouse.v1.erasure_pb2 import EraseFilesRequest, EraseFilesResponse
from pilothouse.v1.erasure_pb2_grpc import (
    ToolsErasureServiceServicer,
    add_ToolsErasureServiceServicer_to_server,
)
from pilothouse.v1.inventory_pb2 import ReadInventoryRequest, ReadInventoryResponse
from pilothouse.v1.inventory_pb2_grpc import (
    ToolsInventoryServiceServicer,
    add_ToolsInventoryServiceServicer_to_server,
)
from pilothouse.v1.tools_pb2_grpc import ToolsServiceServicer, add_ToolsServiceServicer_to_server
from pilothouse_tools.attempts import Attempts, Requester
from pilothouse_tools.context import WorkspaceReader
from pilothouse_tools.executor import Executor
from pilothouse_tools.folders import Folders
from pilothouse_tools.guarding import Guard
from pilothouse_tools.inventory import inventory_of
from pilothouse_tools.mcp.servers import McpServers
from pilothouse_tools.observing import ToolsObserver
from pilothouse_tools.registry import Registry
from pilothouse_tools.tenants import Tenants

log = logging.getLogger(__name__)
log.addFilter(redact_record)
_DISPOSE_SECONDS = 4


class ToolsService(ToolsServiceServicer, ToolsErasureServiceServicer, ToolsInventoryServiceServicer):
    def __init__(
        self,
        config: Config,
        service_key: str,
        workspace: Path,
        protected: Sequence[Path],
        extra_tools: Sequence[Tool] = (),
        private_tools: Mapping[str, Callable[[], Sequence[Tool]]] | None = None,
    ) -> None:
        """`protected` names what the built-in tools must not touch, and starts with the data folder."""
        keep_secrets_of(config)
        keep_secret(service_key)
        self._config = config
        self._folders = Folders(config, workspace, protected[0])
        protected = [*protected, *self._folders.hidden]
        if config.tls.key:
            protected.append(config.folder / config.tls.key.expanduser())
        self.mcp = McpServers(config, workspace, self._announce_change)
        self._registry = Registry(config, extra_tools, protected, private_tools, self.mcp)
        self.observer = ToolsObserver(config, self._registry.visible, self.mcp.count_down)
        self._attempts = Attempts()
        worker_id = mint("tools")
        self._session = session_links(config, service_key, worker_id, self._attempts.on_notice)
        self._judge = Judge(config, service_key, self._session)
        guard = Guard(config, self._judge, self._session)
        self._tenants = Tenants(config, self._session)
        self._executor = Executor(
            config,
            self._registry,
            self._folders,
            self._tenants,
            worker_id,
            self._session,
            self._attempts,
            guard,
        )
        self._workspaces = WorkspaceReader(config, self._folders, self._tenants, protected)
        self._streams: set[Outgoing[pb.ToolsReply]] = set()
        self._calls = Tasks()
        self._background = Tasks()
        self._grace_ends: float | None = None
        self._draining = False

    def register(self, server: grpc.aio.Server) -> Mapping[str, Caller]:
        add_ToolsServiceServicer_to_server(self, server)
        add_ToolsErasureServiceServicer_to_server(self, server)
        add_ToolsInventoryServiceServicer_to_server(self, server)
        return {
            "pilothouse.v1.ToolsInventoryService": Caller.SERVICE,
            "pilothouse.v1.ToolsService": Caller.SERVICE,
            "pilothouse.v1.ToolsErasureService": Caller.SERVICE,
        }

    async def start(self) -> None:
        self._session.start()
        self.mcp.start()
        self._background.spawn(self._heartbeat_forever())

    @property
    def ready(self) -> bool:
        return self._session.connected and not self._draining

    def offers(self, agent: str, tool: str) -> bool:
        return agent in self._config.agents and self._registry.find(agent, tool) is not None

    async def listed_descriptions(self, agent: str) -> dict[str, str]:
        """For a service that is not started. Its MCP servers run just long enough to give their lists."""
        try:
            await self.mcp.listed(agent)
            return {name: tool.description for name, tool in self._registry.visible(agent).items()}
        finally:
            await self.mcp.close()

    def start_grace(self) -> float:
        """Starts the grace period without refusing calls yet, for when a runner drains first."""
        self._grace_ends = self._grace_ends or asyncio.get_running_loop().time() + self._config.runtime.grace
        return self._grace_ends

    async def stop(self) -> None:
        self._draining = True
        self.mcp.stop_waiting()
        await self._calls.wait(max(0, self.start_grace() - asyncio.get_running_loop().time()))
        for attempt in self._attempts:
            attempt.dispose()
        await self._calls.wait(_DISPOSE_SECONDS)
        await self._calls.cancel()
        await self._background.cancel()
        await self.mcp.close()
        await self._judge.close()
        await self._session.close()
        for outgoing in self._streams:
            outgoing.close()

    async def Exchange(
        self, frames: AsyncIterator[pb.ExchangeRequest], _: Context
    ) -> AsyncIterator[pb.ExchangeResponse]:
        if self._draining:
            raise unavailable("the tools service is stopping")
        outgoing: Outgoing[pb.ToolsReply] = Outgoing()

        def receive(frame: pb.ExchangeRequest) -> None:
            for request in frame.items:
                self._calls.spawn(self._handle(request, outgoing))

        self._streams.add(outgoing)
        try:
            async with aclosing(serve_stream(frames, receive, outgoing)) as replies:
                async for items in replies:
                    yield pb.ExchangeResponse(items=items)
        finally:
            self._streams.remove(outgoing)
            for attempt in self._attempts:
                attempt.wake()

    async def EraseFiles(self, request: EraseFilesRequest, _: Context) -> EraseFilesResponse:
        tenant, session_id = request.tenant or DEFAULT_TENANT, request.session_id
        try:
            checked_tenant(tenant)
        except ValueError as error:
            raise invalid("the tenant is malformed", str(error)) from None
        if not is_session_id(session_id):
            raise invalid("the session id is malformed", "give that of a deleted session")
        self._tenants.forget(session_id)
        await on_daemon_thread(lambda: self._folders.erase(tenant, session_id), "erase-files")
        return EraseFilesResponse()

    async def ReadInventory(self, request: ReadInventoryRequest, _: Context) -> ReadInventoryResponse:
        self._require_agent(request.agent)
        await self.mcp.listed(request.agent)
        return ReadInventoryResponse(
            inventory=inventory_of(self._config, request.agent, self._registry, self.mcp)
        )

    def _announce_change(self) -> None:
        for outgoing in self._streams:
            outgoing.put(pb.ToolsReply(tools_changed=True))

    async def _wait_for_servers(self, request: pb.ToolsRequest) -> None:
        name = request.execute.call.name
        tool = self._registry.find(request.agent, name)
        # A child's mask is made of the tools that are known when it starts.
        if request.HasField("list_tools") or (tool and tool.starts_child):
            await self.mcp.listed(request.agent)
        elif not request.execute.hidden:
            await self.mcp.reach(request.agent, name)
        # A drain ends the wait, and another replica gets the request.
        self._admit(request)

    async def _handle(self, request: pb.ToolsRequest, outgoing: Outgoing[pb.ToolsReply]) -> None:
        def send(reply: pb.ToolsReply) -> None:
            reply.id = request.id
            outgoing.put(reply)

        with self.observer.handling(request, send) as answer:
            await self._serve(request, Requester(answer, lambda: outgoing in self._streams))

    async def _serve(self, request: pb.ToolsRequest, requester: Requester) -> None:
        try:
            self._admit(request)
            if self._config.mcp:
                await self._wait_for_servers(request)
            if request.HasField("execute"):
                await self._executor.execute(request.agent, request.execute, requester)
            elif request.HasField("read_workspace"):
                workspace = await self._workspaces.read(request.agent, request.read_workspace)
                requester.answer(pb.ToolsReply(workspace=workspace))
            else:
                visible = self._registry.visible(request.agent).values()
                requester.answer(pb.ToolsReply(tools=[_describe(tool) for tool in visible]))
        except Refused as refused:
            requester.answer(pb.ToolsReply(refusal=refused.to_proto()))
        except Exception:
            log.exception("a call failed")
            failed = Refused(errors_pb2.REFUSAL_REASON_INTERNAL, "the tools service failed", "see its log")
            requester.answer(pb.ToolsReply(refusal=failed.to_proto()))

    def _admit(self, request: pb.ToolsRequest) -> None:
        if self._draining:
            raise unavailable("the tools service is stopping")
        if not request.WhichOneof("request"):
            raise invalid("the request is unknown", "run one version of all the services")
        self._require_agent(request.agent)

    def _require_agent(self, agent: str) -> None:
        if agent not in self._config.agents:
            raise Refused(
                errors_pb2.REFUSAL_REASON_UNKNOWN_AGENT,
                f"the tools service's config has no agent {agent!r}",
                "give every service the same config",
            )

    async def _heartbeat_forever(self) -> None:
        lease = self._config.runtime.lease
        while True:
            await asyncio.sleep(lease / HEARTBEATS_PER_LEASE)
            for attempt in self._attempts:
                self._background.spawn(attempt.heartbeat(lease))


def _describe(tool: Tool) -> pb.VisibleTool:
    return pb.VisibleTool(schema=tool.schema(), parallel_safe=tool.parallel_safe)
