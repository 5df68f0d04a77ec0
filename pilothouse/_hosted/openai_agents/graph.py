"""The agents that one agent can reach, and what is refused in them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from agents import (
    Agent,
    CodeInterpreterTool,
    FileSearchTool,
    FunctionTool,
    Handoff,
    HostedMCPTool,
    RunContextWrapper,
    Tool,
    ToolSearchTool,
    WebSearchTool,
    handoff,
)
from agents.mcp import MCPServer
from agents.sandbox import SandboxAgent

from pilothouse._common.limits import TOOL_NAME
from pilothouse._hosted.base import reserved_fields_in

AnyAgent: TypeAlias = Agent[Any]
AnyHandoff: TypeAlias = Handoff[Any, Any]

NO_NESTED_APPROVAL = "hand off to the agent instead, or move the approval to as_tool(needs_approval=True)"


class AgentGraph:
    """Raises ValueError for all that cannot be hosted."""

    def __init__(self, root: AnyAgent) -> None:
        self.root = root
        # Those that can take over the conversation, by the key under which the log names them.
        self.agents: dict[str, AnyAgent] = {}
        self._keys: dict[int, str] = {}
        for agent in _reachable(root, _handed_to):
            self._keys[id(agent)] = key = _unused(agent.name, self.agents)
            self.agents[key] = agent
        self._parts = {id(agent): _parts_of(agent) for agent in self.agents.values()}
        # These run whole, inside one call.
        tools = (tool for agent in self.agents.values() for tool in agent.tools)
        nested = {id(agent): agent for tool in tools for agent in _agents_in(tool)}
        everyone = (*self.agents.values(), *nested.values())
        self.mcp_servers = _servers_of(everyone)
        problems = [
            *(f"agent {a.name!r}: {each}" for a in self.agents.values() for each in self._problems(a)),
            *(f"agent {a.name!r}: {each}" for a in nested.values() for each in _problems_as_tool(a)),
            *filter(None, map(_server_problem, self.mcp_servers)),
        ]
        if problems:
            raise ValueError(". ".join(problems))

    def key_of(self, agent: AnyAgent) -> str | None:
        return self._keys.get(id(agent))

    def target_of(self, transfer: AnyHandoff) -> AnyAgent | None:
        """As declared. A hand-written handoff may choose another as it runs."""
        return declared_target(transfer) or self.agents.get(transfer.agent_name)

    def late_problems(self, agent: AnyAgent, tools: Iterable[Tool]) -> Iterator[str]:
        """Those that show only as it runs. `tools` are the ones that it offers now."""
        for part in (part for key, part in _parts_of(agent).items() if key not in self._parts[id(agent)]):
            yield (
                f"{getattr(part, 'tool_name', None) or part.name} was added after the start, so another "
                "process would not have it; list it from the start, and hide it with `is_enabled`"
            )
        yield from filter(None, map(_tool_problem, tools))

    def _problems(self, agent: AnyAgent) -> Iterator[str]:
        if isinstance(agent, SandboxAgent):
            yield "a SandboxAgent's workspace is not in the log; use an Agent with function tools"
        if type(agent.model).__module__.startswith("agents.extensions.experimental"):
            yield f"{type(agent.model).__name__} keeps the conversation on its server; use another model"
        if agent.prompt is not None or overrides(agent, "get_prompt"):
            yield "`prompt` keeps its instructions on OpenAI's server; write them in `instructions`"
        settings = agent.model_settings
        if settings.reasoning and (settings.reasoning.model_dump().get("experimental") or {}).get(
            "persistent"
        ):
            yield "persistent reasoning keeps its state on OpenAI's server; remove it from `reasoning`"
        yield from reserved_fields_in("extra_args", settings.extra_args)
        yield from reserved_fields_in("extra_body", settings.extra_body)
        yield from filter(None, map(_tool_problem, agent.tools))
        for each in agent.handoffs:
            if isinstance(each, Handoff) and self.target_of(each) is None:
                yield (
                    f"the handoff {each.tool_name} leads to {each.agent_name!r}, which cannot be found after "
                    "a restart; add handoff(that_agent, is_enabled=False) for each agent that it may return"
                )


def overrides(agent: AnyAgent, *methods: str) -> bool:
    return any(getattr(type(agent), name) is not getattr(Agent, name) for name in methods)


def _parts_of(agent: AnyAgent) -> dict[int, Any]:
    return {id(each): each for each in (*agent.tools, *agent.handoffs, *agent.mcp_servers)}


def handoffs_of(agent: AnyAgent) -> list[AnyHandoff]:
    return [each if isinstance(each, Handoff) else handoff(each) for each in agent.handoffs]


def handoff_named(agent: AnyAgent, name: str) -> AnyHandoff | None:
    return next((each for each in reversed(handoffs_of(agent)) if each.tool_name == name), None)


async def enabled_handoffs(agent: AnyAgent, context: RunContextWrapper[Any]) -> dict[str, AnyHandoff]:
    """By tool name. As in the SDK, the last of a name wins."""
    enabled = [each for each in handoffs_of(agent) if await is_enabled(each, agent, context)]
    return {each.tool_name: replace(each, is_enabled=True) for each in enabled}


async def is_enabled(
    part: FunctionTool | AnyHandoff, agent: AnyAgent, context: RunContextWrapper[Any]
) -> bool:
    enabled = part.is_enabled
    return bool(await resolved(enabled(context, agent)) if callable(enabled) else enabled)


def servers_in(tool: Tool) -> list[MCPServer]:
    """Those of the agents that run inside it."""
    return _servers_of(_agents_in(tool))


def _servers_of(agents: Iterable[AnyAgent]) -> list[MCPServer]:
    return list({id(each): each for agent in agents for each in agent.mcp_servers}.values())


def logged_name(name: str, namespace: str | None) -> str:
    """The SDK joins the two with a dot, which a tool's name cannot have."""
    return f"{namespace}-{name}" if namespace and namespace != name else name


def namespace_of(tool: FunctionTool) -> str | None:
    return tool.qualified_name.removesuffix(tool.name).removesuffix(".") or None


def name_of(tool: FunctionTool) -> str:
    return logged_name(tool.name, namespace_of(tool))


def function_tools(tools: Iterable[Tool]) -> dict[str, FunctionTool]:
    return {name_of(tool): tool for tool in tools if isinstance(tool, FunctionTool)}


async def resolved(value: Any) -> Any:
    """The SDK's callbacks may be sync or async."""
    return await value if inspect.isawaitable(value) else value


# The SDK has no public way from a handoff or a tool to its agent, short of running it.
def declared_target(transfer: AnyHandoff) -> AnyAgent | None:
    target = transfer._agent_ref and transfer._agent_ref()
    return target if isinstance(target, Agent) else None


def agent_of(tool: Tool) -> AnyAgent | None:
    return tool._agent_instance if isinstance(tool, FunctionTool) else None


def _agents_in(tool: Tool) -> list[AnyAgent]:
    if (inner := agent_of(tool)) is None:
        return []
    return _reachable(inner, lambda each: [*_handed_to(each), *filter(None, map(agent_of, each.tools))])


def _handed_to(agent: AnyAgent) -> list[AnyAgent]:
    targets = (declared_target(each) if isinstance(each, Handoff) else each for each in agent.handoffs)
    return [each for each in targets if each]


def _reachable(root: AnyAgent, neighbours: Callable[[AnyAgent], list[AnyAgent]]) -> list[AnyAgent]:
    found, seen = [root], {id(root)}
    for agent in found:
        for other in neighbours(agent):
            if id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return found


def _unused(name: str, taken: Mapping[str, object]) -> str:
    key, number = name, 1
    while key in taken:
        number += 1
        key = f"{name}#{number}"
    return key


def _tool_problem(tool: Tool) -> str:
    match tool:
        case FunctionTool() if not TOOL_NAME.fullmatch(name_of(tool)):
            return (
                f"the name of the tool {name_of(tool)!r} is not 1 to 64 letters, digits, _ and -; rename it, "
                'or for an MCP server\'s tool set "include_server_in_tool_names" in `mcp_config`'
            )
        case FunctionTool() | WebSearchTool() | FileSearchTool() | CodeInterpreterTool():
            return ""
        case ToolSearchTool(execution=execution):
            return 'a ToolSearchTool cannot run here; set execution="server"' if execution == "client" else ""
        case HostedMCPTool(tool_config=config):
            allowed = config.get("allowed_tools")
            only_reads = isinstance(allowed, Mapping) and allowed.get("read_only")
            if only_reads and config.get("require_approval") == "never":
                return ""
            return (
                f"the HostedMCPTool {config.get('server_label')!r} acts during a model request, which may be "
                'sent twice; put the server in `mcp_servers`, or set "allowed_tools" to {"read_only": True} '
                'and "require_approval" to "never"'
            )
    return f"a {type(tool).__name__} cannot be logged as a tool call; do its work in a @function_tool"


def _asks(tool: Tool) -> bool:
    if isinstance(tool, HostedMCPTool):
        return tool.tool_config.get("require_approval") != "never" and not tool.on_approval_request
    return bool(getattr(tool, "needs_approval", False)) and not getattr(tool, "on_approval", None)


def _problems_as_tool(agent: AnyAgent) -> Iterator[str]:
    asking = [tool.name for tool in agent.tools if _asks(tool)]
    if agent.mcp_config.get("tool_needs_approval"):
        asking.append("tool_needs_approval")
    if asking:
        yield f"it runs inside a call, which cannot pause for {', '.join(asking)}; {NO_NESTED_APPROVAL}"


def _server_problem(server: MCPServer) -> str:
    if getattr(server, "max_retry_attempts", 0):
        return (
            f"MCP server {server.name!r}: max_retry_attempts would repeat a call that may have run; remove it"
        )
    return ""
