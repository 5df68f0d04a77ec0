"""Describes an agent's tools and MCP servers, for people."""

from pilothouse.config import Config
from pilothouse.rpc.server import Context
from pilothouse.v1 import inventory_pb2 as pb
from pilothouse.v1.inventory_pb2_grpc import ToolsInventoryServiceServicer
from pilothouse_tools.mcp.servers import McpServers
from pilothouse_tools.mcp.tool import McpTool
from pilothouse_tools.policy import Ruling, rule_on
from pilothouse_tools.registry import Registry, require_agent

_POLICIES = {
    Ruling.ALLOW: pb.TOOL_POLICY_ALLOW,
    Ruling.ASK: pb.TOOL_POLICY_ASK,
    Ruling.DENY: pb.TOOL_POLICY_DENY,
}


class InventoryApi(ToolsInventoryServiceServicer):
    def __init__(self, config: Config, registry: Registry, mcp: McpServers) -> None:
        self._config = config
        self._registry = registry
        self._mcp = mcp

    async def ReadInventory(self, request: pb.ReadInventoryRequest, _: Context) -> pb.ReadInventoryResponse:
        require_agent(self._config, request.agent)
        await self._mcp.listed(request.agent)
        return pb.ReadInventoryResponse(
            inventory=_inventory_of(self._config, request.agent, self._registry, self._mcp)
        )


def _inventory_of(
    config: Config, agent: str, registry: Registry, mcp: McpServers
) -> pb.ListAgentToolsResponse:
    inventory = pb.ListAgentToolsResponse()
    for tool in registry.visible(agent).values():
        summary = inventory.tools.add(
            schema=tool.schema(),
            read_only=tool.read_only,
            policy=_POLICIES[rule_on(config.agents[agent], tool).ruling],
        )
        if isinstance(tool, McpTool):
            summary.origin, summary.server = pb.TOOL_ORIGIN_MCP, tool.server
        elif tool.starts_child:
            summary.origin = pb.TOOL_ORIGIN_AGENT
        elif tool.body is None:
            summary.origin = pb.TOOL_ORIGIN_EXTERNAL
        else:
            summary.origin = pb.TOOL_ORIGIN_BUILT_IN if tool in registry.built_in else pb.TOOL_ORIGIN_PYTHON
    for server in mcp.of(agent):
        inventory.servers.add(
            name=server.name,
            connected=server.connected,
            error=server.error,
            tools=len(server.tools or ()),
            trusted=server.config.trusted,
            problems=mcp.problems(agent, server),
        )
    return inventory
