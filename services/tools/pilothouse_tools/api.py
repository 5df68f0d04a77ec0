"""The tools service's RPCs. tools.proto, inventory.proto and erasure.proto say what each promises."""

import functools
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing

from pilothouse._common.channels import Outgoing, serve_stream
from pilothouse._common.identity import DEFAULT_TENANT, checked_tenant
from pilothouse._common.ids import is_session_id
from pilothouse._common.redaction import redact_record
from pilothouse._common.tasks import Tasks, on_daemon_thread
from pilothouse._server.grpc_server import Context
from pilothouse.config import AgentConfig, Config
from pilothouse.errors import Refused, invalid, unavailable
from pilothouse.v1 import errors_pb2, inventory_pb2
from pilothouse.v1 import tools_pb2 as pb
from pilothouse.v1.erasure_pb2 import EraseFilesRequest, EraseFilesResponse
from pilothouse.v1.erasure_pb2_grpc import ToolsErasureServiceServicer
from pilothouse.v1.events_pb2 import GATE_MODE_ENFORCE, GATE_MODE_SHADOW
from pilothouse.v1.inventory_pb2_grpc import ToolsInventoryServiceServicer
from pilothouse.v1.tools_pb2_grpc import ToolsServiceServicer
from pilothouse_tools.approvals import ApprovalChecker
from pilothouse_tools.attempts import Attempts, Requester
from pilothouse_tools.executor import Executor
from pilothouse_tools.oversight import called_actions, oversight
from pilothouse_tools.policy import Ruling, matches, permission_for
from pilothouse_tools.registry import Registered, Registry
from pilothouse_tools.telemetry import ToolsObserver
from pilothouse_tools.tenants import Folders, Tenants, WorkspaceReader

log = logging.getLogger(__name__)
log.addFilter(redact_record)

_POLICIES = {
    Ruling.ALLOW: inventory_pb2.TOOL_POLICY_ALLOW,
    Ruling.ASK: inventory_pb2.TOOL_POLICY_ASK,
    Ruling.DENY: inventory_pb2.TOOL_POLICY_DENY,
}


class ToolsApi(ToolsServiceServicer):
    """The runners' streams, on which they list tools, make calls and read workspaces; and CheckCall."""

    def __init__(
        self,
        config: Config,
        registry: Registry,
        executor: Executor,
        approvals: ApprovalChecker,
        workspaces: WorkspaceReader,
        attempts: Attempts,
        observer: ToolsObserver,
    ) -> None:
        self._config = config
        self._registry = registry
        self._executor = executor
        self._approvals = approvals
        self._workspaces = workspaces
        self._attempts = attempts
        self._observer = observer
        self._streams: set[Outgoing[pb.ToolsReply]] = set()
        self.calls = Tasks()
        self.draining = False

    async def Exchange(
        self, frames: AsyncIterator[pb.ExchangeRequest], _: Context
    ) -> AsyncIterator[pb.ExchangeResponse]:
        self._refuse_if_draining()
        outgoing: Outgoing[pb.ToolsReply] = Outgoing()

        def receive(frame: pb.ExchangeRequest) -> None:
            for request in frame.items:
                self.calls.spawn(self._handle(request, outgoing))

        self._streams.add(outgoing)
        try:
            async with aclosing(serve_stream(frames, receive, outgoing)) as replies:
                async for items in replies:
                    yield pb.ExchangeResponse(items=items)
        finally:
            self._streams.remove(outgoing)
            for attempt in self._attempts:
                attempt.wake()

    async def CheckCall(self, request: pb.CheckCallRequest, _: Context) -> pb.CheckCallResponse:
        agent = request.owner.agent
        self._refuse_if_draining()
        if agent not in self._config.agents:
            gone = Refused(
                errors_pb2.REFUSAL_REASON_CANNOT_RUN,
                f"the agent {agent} has left the config",
                "put it back and approve again, or cancel the turn",
            )
            return pb.CheckCallResponse(refusal=gone.to_proto())
        await self._wait_for_backends(pb.ToolsRequest(agent=agent, execute=pb.Execute(call=request.call)))
        self._refuse_if_draining()
        obstacle = await self._approvals.obstacle(request)
        return pb.CheckCallResponse(refusal=obstacle.to_proto() if obstacle else None)

    def announce_change(self) -> None:
        for outgoing in self._streams:
            outgoing.put(pb.ToolsReply(tools_changed=True))

    def close_streams(self) -> None:
        for outgoing in self._streams:
            outgoing.close()

    async def _handle(self, request: pb.ToolsRequest, outgoing: Outgoing[pb.ToolsReply]) -> None:
        def send(reply: pb.ToolsReply) -> None:
            reply.id = request.id
            outgoing.put(reply)

        with self._observer.handling(request, send) as answer:
            await self._serve(request, Requester(answer, lambda: outgoing in self._streams))

    async def _serve(self, request: pb.ToolsRequest, requester: Requester) -> None:
        try:
            self._admit(request)
            await self._wait_for_backends(request)
            # A drain ends that wait, and another replica gets the request.
            self._refuse_if_draining()
            if request.HasField("execute"):
                await self._executor.execute(request.agent, request.execute, requester)
            elif request.HasField("read_workspace"):
                workspace = await self._workspaces.read(request.agent, request.read_workspace)
                requester.answer(pb.ToolsReply(workspace=workspace))
            else:
                requester.answer(await self._list(request.agent, request.list_tools.tenant or DEFAULT_TENANT))
        except Refused as refused:
            requester.answer(pb.ToolsReply(refusal=refused.to_proto()))
        except Exception:
            log.exception("a call failed")
            failed = Refused(errors_pb2.REFUSAL_REASON_INTERNAL, "the tools service failed", "see its log")
            requester.answer(pb.ToolsReply(refusal=failed.to_proto()))

    async def _list(self, agent: str, tenant: str) -> pb.ToolsReply:
        visible, undeclared = await self._registry.declared(agent, tenant)
        tools = {name: _visible_tool(each) for name, each in visible.items() if name not in undeclared}
        if self._config.agents[agent].decision:
            for name, listed in tools.items():
                tool = visible[name].tool
                of_call = functools.partial(oversight, self._config, self._registry, agent, tool, tenant)
                listed.oversight = await of_call()
                for action in called_actions(self._config, agent, tool):
                    listed.oversight_by_action[action] = await of_call(action)
        return pb.ToolsReply(tools=tools.values(), undeclared=undeclared)

    async def _wait_for_backends(self, request: pb.ToolsRequest) -> None:
        agent, name = request.agent, request.execute.call.name
        found = self._registry.visible(agent).get(name)
        # A child session is limited to the tools that are known when it starts.
        if request.HasField("list_tools") or (found and found.tool.starts_child):
            await self._registry.wait_until_listed(agent)
        elif name and not request.execute.hidden:
            for backend in self._registry.backends_of(agent):
                await backend.prepare_call(agent, name)

    def _admit(self, request: pb.ToolsRequest) -> None:
        self._refuse_if_draining()
        if not request.WhichOneof("request"):
            raise invalid("the request is unknown", "run one version of all the services")
        _require_agent(self._config, request.agent)

    def _refuse_if_draining(self) -> None:
        if self.draining:
            raise unavailable("the tools service is stopping")


def _visible_tool(registered: Registered) -> pb.VisibleTool:
    tool, backend = registered
    return pb.VisibleTool(
        schema=tool.schema(),
        parallel_safe=tool.parallel_safe,
        not_for_users=bool(backend.not_for_users(tool)),
    )


class InventoryApi(ToolsInventoryServiceServicer):
    """Describes an agent's tools, for people."""

    def __init__(self, config: Config, registry: Registry) -> None:
        self._config = config
        self._registry = registry

    async def ReadInventory(
        self, request: inventory_pb2.ReadInventoryRequest, _: Context
    ) -> inventory_pb2.ReadInventoryResponse:
        agent = request.agent
        _require_agent(self._config, agent)
        await self._registry.wait_until_listed(agent)
        settings = self._config.agents[agent]
        inventory = inventory_pb2.ListAgentToolsResponse(lends=settings.lends)
        for backend in self._registry.backends_of(agent):
            await backend.describe(agent, inventory)
        visible, _names = await self._registry.declared(agent, request.tenant or DEFAULT_TENANT)
        _describe_tools(settings, visible.values(), inventory)
        return inventory_pb2.ReadInventoryResponse(inventory=inventory)


def _describe_tools(
    settings: AgentConfig, tools: Iterable[Registered], inventory: inventory_pb2.ListAgentToolsResponse
) -> None:
    if (guard := settings.guard).mode != "off":
        inventory.guard.CopyFrom(
            inventory_pb2.GuardSummary(
                mode=GATE_MODE_ENFORCE if guard.mode == "enforce" else GATE_MODE_SHADOW,
                tools=guard.tools,
                allow_above=guard.allow_above,
                deny_below=guard.deny_below,
            )
        )
    for tool, backend in tools:
        rule = permission_for(settings, tool)
        summary = inventory.tools.add(
            schema=tool.schema(),
            read_only=tool.read_only,
            policy=_POLICIES[rule.ruling],
            policy_is_explicit=rule.explicit,
            guarded=matches(tool, inventory.guard.tools),
            aliases=tool.aliases,
            not_for_users=backend.not_for_users(tool),
        )
        summary.hooks.extend(tool.hooks)
        backend.describe_tool(tool, summary)
        if summary.origin == inventory_pb2.TOOL_ORIGIN_BUILT_IN:
            del summary.hooks[:]


class ErasureApi(ToolsErasureServiceServicer):
    """Removes a deleted session's or user's files."""

    def __init__(self, folders: Folders, tenants: Tenants) -> None:
        self._folders = folders
        self._tenants = tenants

    async def EraseFiles(self, request: EraseFilesRequest, _: Context) -> EraseFilesResponse:
        tenant, session_id = request.tenant or DEFAULT_TENANT, request.session_id
        try:
            checked_tenant(tenant)
        except ValueError as error:
            raise invalid("the tenant is malformed", str(error)) from None
        if request.user and not session_id:
            await on_daemon_thread(lambda: self._folders.erase_user(tenant, request.user), "erase-files")
            return EraseFilesResponse()
        if not is_session_id(session_id):
            raise invalid("the session id is malformed", "give that of a deleted session")
        self._tenants.forget(session_id)
        await on_daemon_thread(lambda: self._folders.erase(tenant, session_id), "erase-files")
        return EraseFilesResponse()


def _require_agent(config: Config, agent: str) -> None:
    if agent not in config.agents:
        raise Refused(
            errors_pb2.REFUSAL_REASON_UNKNOWN_AGENT,
            f"the tools service's config has no agent {agent!r}",
            "give every service the same config",
        )
