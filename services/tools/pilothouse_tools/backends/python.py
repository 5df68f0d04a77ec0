"""The application's own tools: its `@tool` functions, and external tools, whose result it supplies."""

from collections.abc import Iterable, Iterator

from pilothouse.config._imports import import_module
from pilothouse.errors import ConfigError
from pilothouse.tools import Tool, external_tool
from pilothouse.v1 import inventory_pb2 as pb
from pilothouse_tools.backends.base import Backend


class PythonBackend(Backend):
    def shared_tools(self) -> Iterator[tuple[Tool, str]]:
        config = self.setup.config
        for name in config.tools.python:
            module = import_module(name, config.folder, "tools.python")
            found = [value for value in vars(module).values() if isinstance(value, Tool)]
            if not found:
                raise ConfigError(
                    f"tools.python: {name} has no tools; put @tool on a function at its top level"
                )
            for tool in found:
                yield tool, f"in {name}"
        for name, entry in config.tools.external.items():
            tool = external_tool(
                name,
                entry.description,
                entry.parameters,
                read_only=entry.read_only,
                parallel_safe=entry.parallel_safe,
                summary=entry.summary,
                aliases=entry.aliases,
            )
            yield tool, "in [tools.external]"
        for name, agent in config.agents.items():
            for action in agent.kind.actions.values():
                if action.tool:
                    yield action.tool, f"among the handlers of {name}"
        for tool in self.setup.program_tools:
            if not isinstance(tool, Tool):
                raise ConfigError(
                    f"{getattr(tool, '__name__', tool)!r} is not a tool; decorate it with @tool"
                )
            yield tool, "among the program's tools"

    def agent_tools(self, agent: str) -> Iterable[Tool]:
        return self.setup.config.agents[agent].code.tools

    def runs(self, tool: Tool) -> bool:
        return tool.body is not None

    def describe_tool(self, tool: Tool, summary: pb.ToolSummary) -> None:
        summary.origin = pb.TOOL_ORIGIN_PYTHON if self.runs(tool) else pb.TOOL_ORIGIN_EXTERNAL
