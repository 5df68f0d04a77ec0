"""The tools by which one agent gives work to another, and the child session that a call asks for."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from pilothouse._common.limits import MAX_INPUT_BYTES, MAX_SCHEMA_BYTES
from pilothouse._common.schemas.checking import schema_of
from pilothouse._common.text import compact_json
from pilothouse.config import Config
from pilothouse.config._agents import CALL_PREFIX, DELEGATE, descendants
from pilothouse.tools import Tool, ToolContext, ToolError
from pilothouse.tools._tool import InvalidArguments
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import inventory_pb2 as pb
from pilothouse_tools.backends.base import Backend, Setup


class DelegationBackend(Backend):
    origin = pb.TOOL_ORIGIN_AGENT

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._agents = setup.config.agents
        self._tools = {agent: _tools_of(setup.config, agent) for agent in self._agents}

    def agent_tools(self, agent: str) -> list[Tool]:
        return self._tools[agent]

    def runs(self, tool: Tool) -> bool:
        return False

    def child_session(
        self, agent: str, parent: ev.ParentLinked, call: ev.ToolCall, arguments: dict[str, Any]
    ) -> ev.ChildStart:
        """`parent` is the calling session's link to its own parent."""
        self._check_depth([*parent.lineage, agent])
        is_task = call.name == DELEGATE
        callee = arguments["agent"] if is_task else call.name.removeprefix(CALL_PREFIX)
        tools = self._available(callee) & self._available(agent)
        if parent.lineage:
            tools &= set(parent.tools)
        request = ev.Input(kind=ev.INPUT_KIND_REQUEST)
        if "request" in arguments and is_task:
            request.request = compact_json(arguments["request"]).encode()
        elif is_task:
            request.text = arguments["task"]
            if not request.text.strip():
                raise InvalidArguments("the task is blank. Say what the agent should do")
            if "tools" in arguments:
                tools = _narrowed(tools, arguments["tools"], callee)
        else:
            request.request = compact_json(arguments).encode()
        if request.ByteSize() > MAX_INPUT_BYTES:
            raise InvalidArguments(f"the request is over the limit of {MAX_INPUT_BYTES} bytes. Send less")
        asked = arguments.get("answer_schema") if is_task else None
        if (schema := self._agents[callee].answer_schema if asked is None else asked) is not None:
            request.answer_schema = compact_json(schema).encode()
        return ev.ChildStart(call_id=call.call_id, agent=callee, input=request, tools=sorted(tools))

    async def describe(self, agent: str, inventory: pb.ListAgentToolsResponse) -> None:
        inventory.lent_tools.extend(sorted(self._lent(agent).difference(self.setup.visible(agent))))

    def _check_depth(self, lineage: list[str]) -> None:
        for generations, name in enumerate(reversed(lineage), 1):
            if generations > (limit := self._agents[name].max_depth):
                raise ToolError(
                    f"agents may be nested only {limit} deep under {name} (its max_depth). Do this yourself"
                )

    def _available(self, agent: str) -> set[str]:
        """The tools that it sees, and those of its descendants that it lends."""
        return self._lent(agent).union(self.setup.visible(agent))

    def _lent(self, agent: str) -> set[str]:
        lends = self._agents[agent].lends
        return {
            name
            for descendant in (descendants(self._agents, agent) if lends else ())
            for name in self.setup.visible(descendant)
            if any(fnmatchcase(name, pattern) for pattern in lends)
        }


def _narrowed(tools: set[str], wanted: Collection[str], callee: str) -> set[str]:
    if beyond := [name for name in wanted if name not in tools]:
        possible = ", ".join(sorted(tools)) or "none"
        raise InvalidArguments(f"you cannot give {callee} the tool {beyond[0]!r}. It can have: {possible}")
    return set(wanted)


def _tools_of(config: Config, agent: str) -> list[Tool]:
    caller = config.agents[agent]
    make = _ask_tool if caller.code.workflow else _delegate_tool
    tools = [make(config, list(dict.fromkeys(caller.subagents)))] if caller.subagents else []
    return tools + [_call_tool(config, callee) for callee in dict.fromkeys(caller.calls)]


def _delegate_tool(config: Config, agents: list[str]) -> Tool:
    listed = "".join(f"\n- {name}: {config.agents[name].description}".removesuffix(": ") for name in agents)
    return Tool(
        name=DELEGATE,
        description="Gives a task to another agent, and returns its answer. It shares your workspace but "
        f"sees nothing of this conversation. Several calls in one step run at once. The agents:{listed}",
        parameters={
            "type": "object",
            "properties": {
                "agent": {"type": "string", "enum": agents},
                "task": {
                    "type": "string",
                    "description": "All that it needs to know, and what it should report.",
                },
                "tools": {
                    "type": "array",
                    "items": {"type": "string"},
                    "description": "Limits it to these tools. Leave this out to give it its usual ones.",
                },
            },
            "required": ["agent", "task"],
            "additionalProperties": False,
        },
        parallel_safe=True,
        starts_child=True,
    )


def _ask_tool(config: Config, agents: list[str]) -> Tool:
    """What `flow.ask` calls. Unlike a model, a workflow may send JSON, and say what form the answer has."""

    async def check(context: ToolContext, arguments: dict[str, Any]) -> str | None:
        callee = arguments["agent"]
        if "answer_schema" in arguments:
            if len(source := compact_json(arguments["answer_schema"]).encode()) > MAX_SCHEMA_BYTES:
                return f"the schema of output_type is over the limit of {MAX_SCHEMA_BYTES} bytes"
            if fault := await schema_of(source).fault(context.tenant):
                return f"the schema of output_type cannot be used, as {fault.cause}"
        if "request" in arguments and (schema := config.agents[callee].request_schema) is not None:
            request = compact_json(arguments["request"]).encode()
            if problem := await schema_of(schema).misfit(request, context.tenant):
                return f"the request does not fit the request schema of {callee}: {problem}"
        return None

    return Tool(
        name=DELEGATE,
        description="Gives a task or a typed request to another agent, and returns its answer.",
        parameters={
            "type": "object",
            "properties": {
                "agent": {"type": "string", "enum": agents},
                "task": {"type": "string"},
                "request": {"type": "object"},
                "answer_schema": {"type": "object"},
            },
            "required": ["agent"],
            "oneOf": [{"required": ["task"]}, {"required": ["request"]}],
            "additionalProperties": False,
        },
        parallel_safe=True,
        starts_child=True,
        check=check,
    )


def _call_tool(config: Config, agent: str) -> Tool:
    callee = config.agents[agent]
    purpose = callee.description or f"Sends a request to the agent {agent}."
    schema = compact_json(callee.answer_schema)
    return Tool(
        name=CALL_PREFIX + agent,
        description=f"{purpose}\nIts reply is JSON that fits this schema: {schema}",
        parameters=dict(callee.request_schema or {}),
        parallel_safe=True,
        starts_child=True,
    )
