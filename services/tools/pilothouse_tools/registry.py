"""The registered tools, and those of them that each agent sees."""

import difflib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pilothouse.config import AgentConfig, Config
from pilothouse.config.imports import import_module
from pilothouse.errors import ConfigError
from pilothouse.log.gated import SEARCH_TOOL
from pilothouse.tools import Tool, external_tool
from pilothouse_tools.arguments import ArgumentParser
from pilothouse_tools.builtins import builtin_tools
from pilothouse_tools.delegation import delegation_tools
from pilothouse_tools.handlers import check_handlers

log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self,
        config: Config,
        extra: Sequence[Tool] = (),
        protected: Sequence[Path] = (),
        private: Mapping[str, Callable[[], Sequence[Tool]]] | None = None,
    ) -> None:
        """`protected` names the files and folders that the built-in file tools must not touch.

        An agent in `private` sees just those tools, which are made at its first use and which no other sees.
        """
        self._private = private = private or {}
        config = config.model_copy(
            update={"agents": {name: agent for name, agent in config.agents.items() if name not in private}}
        )
        self._tools = _by_name(_gather(config, extra, protected))
        self._parsers = {tool: ArgumentParser(tool) for tool in self._tools.values()}
        for name, agent in config.agents.items():
            self._check_names(name, agent)
            check_handlers(name, agent, self._tools)
        self._visible = {
            name: self._matching(agent.tools_and_handlers) for name, agent in config.agents.items()
        }
        for name in config.agents:
            for tool in delegation_tools(config, name):
                self._parsers[tool] = ArgumentParser(tool)
                self._visible[name][tool.name] = tool
        if config.access.multi_tenant and not config.sandbox.enabled:
            self._withhold_bash(config)

    def visible(self, agent_name: str) -> Mapping[str, Tool]:
        """In the order of registration. Raises KeyError for an agent that the config lacks."""
        if agent_name not in self._visible:
            tools = self._private[agent_name]()
            self._parsers |= {tool: ArgumentParser(tool) for tool in tools}
            self._visible[agent_name] = {tool.name: tool for tool in tools}
        return self._visible[agent_name]

    def parse_arguments(self, tool: Tool, raw: bytes) -> dict[str, Any]:
        """Raises ToolError, worded for the model, unless `raw` is a JSON object that fits the schema."""
        return self._parsers[tool].parse(raw)

    def _withhold_bash(self, config: Config) -> None:
        """Outside the sandbox, one tenant's command could reach every other's files."""
        fix = "set [sandbox] enabled = true"
        for name, agent in config.agents.items():
            if "bash" in agent.tools_and_handlers:
                raise ConfigError(
                    f"agents.{name} names bash, which multi_tenant needs sandboxed; {fix}, or remove it"
                )
            if self._visible[name].pop("bash", None):
                log.warning("agents.%s is not offered bash, as multi_tenant is on; %s to offer it", name, fix)

    def _matching(self, patterns: Sequence[str]) -> dict[str, Tool]:
        return {
            name: tool
            for name, tool in self._tools.items()
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        }

    def _check_names(self, agent_name: str, agent: AgentConfig) -> None:
        """A misspelt `deny` would otherwise deny nothing, silently."""
        lists = {"tools": agent.tools, "allow": agent.allow, "ask": agent.ask, "deny": agent.deny}
        lists |= {
            "guard.tools": agent.guard.tools,
            "guard.shell_tools": agent.guard.shell_tools,
            "tool_selection.always": agent.tool_selection.always,
        }
        if agent.tool_selection.mode == "enforce" and SEARCH_TOOL in self._tools:
            raise ConfigError(
                f"agents.{agent_name}.tool_selection needs the name {SEARCH_TOOL}; rename that tool"
            )
        for key, entries in lists.items():
            for entry in entries:
                if entry in self._tools or any(wildcard in entry for wildcard in "*?["):
                    continue
                close = difflib.get_close_matches(entry.lower(), self._tools, n=1)
                fix = (
                    f"did you mean {close[0]}?"
                    if close
                    else f"register it under [tools], or use one of: {', '.join(self._tools)}"
                )
                raise ConfigError(f"agents.{agent_name}.{key} names {entry!r}, which is not a tool; {fix}")
        if agent.guard.mode == "enforce" and self._matching(agent.tools_and_handlers).keys().isdisjoint(
            self._matching(agent.guard.tools)
        ):
            raise ConfigError(
                f"agents.{agent_name}.guard would judge none of the agent's tools; name some in its tools"
            )


def _gather(config: Config, extra: Sequence[Tool], protected: Sequence[Path]) -> Iterator[tuple[Tool, str]]:
    """Each tool, with where it came from."""
    for tool in builtin_tools(config, protected):
        yield tool, "among the built-ins"
    for name in config.tools.python:
        module = import_module(name, config.folder, "tools.python")
        found = [value for value in vars(module).values() if isinstance(value, Tool)]
        if not found:
            raise ConfigError(f"tools.python: {name} has no tools; put @tool on a function at its top level")
        for tool in found:
            yield tool, f"in {name}"
    for name, entry in config.tools.external.items():
        tool = external_tool(name, entry.description, entry.parameters, entry.read_only, entry.parallel_safe)
        yield tool, "in [tools.external]"
    for name, agent in config.agents.items():
        for action in agent.decision.actions.values() if agent.decision else ():
            if action.tool:
                yield action.tool, f"among the handlers of {name}"
    for tool in extra:
        if not isinstance(tool, Tool):
            raise ConfigError(f"{getattr(tool, '__name__', tool)!r} is not a tool; decorate it with @tool")
        yield tool, "among the program's tools"


def _by_name(gathered: Iterator[tuple[Tool, str]]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    origins: dict[str, str] = {}
    for tool, origin in gathered:
        # One module may import another's tool. That is the same tool, not a second one.
        if tools.setdefault(tool.name, tool) is not tool:
            raise ConfigError(
                f"two tools are called {tool.name}, one {origins[tool.name]} and one {origin}; rename one"
            )
        origins.setdefault(tool.name, origin)
    return tools
