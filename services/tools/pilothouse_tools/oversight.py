"""Whether a tool could change something with no approval. A decision agent then asks its user first."""

from pilothouse.config import AgentConfig, Config
from pilothouse.config._agents import CALL_PREFIX, descendants
from pilothouse.tools import Tool
from pilothouse.v1 import tools_pb2 as pb
from pilothouse_tools.policy import Ruling, matches, permission_for
from pilothouse_tools.registry import Registry


async def oversight(
    config: Config, registry: Registry, agent: str, tool: Tool, tenant: str
) -> pb.Oversight.ValueType:
    """Holds for any arguments. A tool that calls an agent counts as the least overseen of that one's."""
    own = _own_oversight(config.agents[agent], tool)
    if not tool.starts_child:
        return own
    called = [name for name in config.agents[agent].calls if tool.name == CALL_PREFIX + name]
    below = [*called, *descendants(config.agents, called[0] if called else agent)]
    least = pb.OVERSIGHT_READ_ONLY
    for name in below:
        visible, undeclared = await registry.declared(name, tenant)
        if undeclared or registry.has_unlisted_tools(name):
            return own
        tools = [each.tool for each in visible.values() if not each.tool.starts_child]
        least = min([least, *(_own_oversight(config.agents[name], each) for each in tools)])
    return max(own, least)


def _own_oversight(agent: AgentConfig, tool: Tool) -> pb.Oversight.ValueType:
    if tool.read_only:
        return pb.OVERSIGHT_READ_ONLY
    rule = permission_for(agent, tool)
    is_guarded = agent.guard.mode == "enforce" and matches(tool, agent.guard.tools)
    may_be_lifted = not rule.explicit and (is_guarded or "ask_if" in tool.hooks)
    return pb.OVERSIGHT_UNSPECIFIED if rule.ruling is Ruling.ALLOW or may_be_lifted else pb.OVERSIGHT_APPROVED
