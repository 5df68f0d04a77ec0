"""InventoryService, which the tools service answers."""

from collections.abc import Awaitable, Callable

from pilothouse._common.identity import current_principal
from pilothouse._common.limits import MAX_NAME_LENGTH
from pilothouse._server.grpc_server import Context
from pilothouse.config import Config
from pilothouse.v1 import inventory_pb2 as pb
from pilothouse.v1 import inventory_pb2_grpc as rpc
from pilothouse.v1.remote_tools_pb2 import ToolWorker
from pilothouse_session.api.tools_client import ToolsClient
from pilothouse_session.core.refusals import unknown_agent


class InventoryApi(rpc.InventoryServiceServicer):
    def __init__(
        self, config: Config, tools: ToolsClient, workers_of: Callable[[str], Awaitable[list[ToolWorker]]]
    ) -> None:
        """`workers_of` gives a tenant's connected tool workers."""
        self._workers_of = workers_of
        self._config = config
        self._tools = tools

    async def ListAgentTools(
        self, request: pb.ListAgentToolsRequest, _: Context
    ) -> pb.ListAgentToolsResponse:
        agents, agent = self._config.agents, request.agent or self._config.default_agent
        if agent not in agents:
            raise unknown_agent(agent[:MAX_NAME_LENGTH], agents)
        tenant = current_principal().tenant
        reply = await self._tools.ask(
            lambda channel: rpc.ToolsInventoryServiceStub(channel).ReadInventory,
            pb.ReadInventoryRequest(agent=agent, tenant=tenant),
            "the tools service gave no list",
        )
        remote = {tool.schema.name for tool in reply.inventory.tools if tool.origin == pb.TOOL_ORIGIN_REMOTE}
        if remote:
            workers = await self._workers_of(tenant)
            reply.inventory.workers.extend(worker for worker in workers if remote.intersection(worker.tools))
        return reply.inventory
