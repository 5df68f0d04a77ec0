"""InventoryService, which the tools service answers."""

from pilothouse._common.limits import MAX_NAME_LENGTH
from pilothouse._server.grpc_server import Context
from pilothouse.config import Config
from pilothouse.v1 import inventory_pb2 as pb
from pilothouse.v1 import inventory_pb2_grpc as rpc
from pilothouse_session.api.tools_client import ToolsClient
from pilothouse_session.core.refusals import unknown_agent


class InventoryApi(rpc.InventoryServiceServicer):
    def __init__(self, config: Config, service_key: str) -> None:
        self._config = config
        self._tools = ToolsClient(config, service_key)

    async def ListAgentTools(
        self, request: pb.ListAgentToolsRequest, _: Context
    ) -> pb.ListAgentToolsResponse:
        agents, agent = self._config.agents, request.agent or self._config.default_agent
        if agent not in agents:
            raise unknown_agent(agent[:MAX_NAME_LENGTH], agents)
        reply = await self._tools.ask(
            lambda channel: rpc.ToolsInventoryServiceStub(channel).ReadInventory,
            pb.ReadInventoryRequest(agent=agent),
            "the tools service gave no list",
        )
        return reply.inventory
