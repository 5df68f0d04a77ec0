"""Whether a tool could change something with no approval. A decision agent then asks its user first."""

from collections.abc import Mapping

from pilothouse.config import Action, AgentConfig, Config
from pilothouse.config._agents import CALL_PREFIX, descendants
from pilothouse.tools import Tool
from pilothouse.v1 import tools_pb2 as pb
from pilothouse_tools.policy import Ruling, matches, permission_for
from pilothouse_tools.registry import Registry


async def oversight(
    config: Config, registry: Registry, agent: str, tool: Tool, tenant: str, action: object = None
) -> pb.Oversight.ValueType:
    """A tool that calls an agent counts as the least overseen of the tools that this could reach.

    It holds for any arguments, or for those that name this `action` of a decision agent.
    """
    own = _own_oversight(config.agents[agent], tool)
    if not tool.starts_child:
        return own
    callee = _callee(config, agent, tool)
    below = [callee, *descendants(config.agents, callee)] if callee else descendants(config.agents, agent)
    if isinstance(action, str) and (named := called_actions(config, agent, tool).get(action)):
        if not named.handler:
            return pb.OVERSIGHT_READ_ONLY
        visible, undeclared = await registry.declared(callee, tenant)
        if (handler := visible.get(named.handler)) and not (handler.tool.starts_child or undeclared):
            return max(own, _own_oversight(config.agents[callee], handler.tool))
    least = pb.OVERSIGHT_READ_ONLY
    for name in below:
        visible, undeclared = await registry.declared(name, tenant)
        if undeclared or registry.has_unlisted_tools(name):
            return own
        tools = [each.tool for each in visible.values() if not each.tool.starts_child]
        least = min([least, *(_own_oversight(config.agents[name], each) for each in tools)])
    return max(own, least)


def called_actions(config: Config, agent: str, tool: Tool) -> Mapping[str, Action]:
    """Those of the decision agent that the tool calls, if it calls one."""
    callee = _callee(config, agent, tool)
    return config.agents[callee].kind.actions if callee else {}


def _callee(config: Config, agent: str, tool: Tool) -> str:
    return next((name for name in config.agents[agent].calls if tool.name == CALL_PREFIX + name), "")


def _own_oversight(agent: AgentConfig, tool: Tool) -> pb.Oversight.ValueType:
    if tool.read_only:
        return pb.OVERSIGHT_READ_ONLY
    rule = permission_for(agent, tool)
    is_guarded = agent.guard.mode == "enforce" and matches(tool, agent.guard.tools)
    may_be_lifted = not rule.explicit and (is_guarded or "ask_if" in tool.hooks)
    return pb.OVERSIGHT_UNSPECIFIED if rule.ruling is Ruling.ALLOW or may_be_lifted else pb.OVERSIGHT_APPROVED
