"""The tools of all backends, those of them that each agent sees, and the check of a call's arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pilothouse._common.schemas.checking import Schema, schema_of
from pilothouse._common.schemas.engine import PROBLEM_BYTES
from pilothouse._common.strict_json import nests_deeper, read_json
from pilothouse._common.text import clip
from pilothouse._log.events import SEARCH_TOOL
from pilothouse.config import Config
from pilothouse.config._agents import descendants
from pilothouse.config._hosted import UNLISTED_TOOLS
from pilothouse.errors import ConfigError, one_line
from pilothouse.tools import Tool
from pilothouse.tools._tool import InvalidArguments
from pilothouse_tools.backends import BACKENDS
from pilothouse_tools.backends.base import Backend, Setup, foreign_schema
from pilothouse_tools.config_checks import (
    check_aliases,
    check_guard,
    check_handlers,
    check_names,
    handlers_of,
    prefix_of,
    unlisted_tool,
)
from pilothouse_tools.policy import matches

_MAX_DEPTH = 64


class Registered(NamedTuple):
    tool: Tool
    backend: Backend

    @property
    def runs(self) -> bool:
        """Whether this service runs its calls. If not, a child session or the application answers them."""
        return self.backend.runs(self.tool)

    @property
    def has_effects(self) -> bool:
        """Whether a crash during a call would leave its outcome unknown."""
        return self.runs and not (self.tool.read_only or self.tool.idempotent)


class Registry:
    def __init__(
        self,
        config: Config,
        program_tools: Sequence[Tool] = (),
        protected: Sequence[Path] = (),
        private: Mapping[str, Callable[[], Sequence[Tool]]] | None = None,
        workspace: Path = Path(),
        on_change: Callable[[], None] = lambda: None,
        report: Callable[[str], None] = lambda _: None,
        service_key: str = "",
    ) -> None:
        """Raises ConfigError. `protected` names the files and folders that tools must not touch.

        An agent in `private` sees just those tools, which are made at its first use and which no other sees.
        """
        self._private = private = private or {}
        self._config = config = config.model_copy(
            update={"agents": {name: agent for name, agent in config.agents.items() if name not in private}}
        )
        self._on_change = on_change
        # By agent. It is filled on demand, and cleared when a backend's tools change.
        self._visible: dict[str, dict[str, Registered]] = {}
        protected = [path.resolve() for path in protected]
        setup = Setup(
            config,
            workspace,
            protected,
            program_tools,
            self._names,
            self._tools_changed,
            report,
            service_key,
        )
        backends = {name: kind(setup) for name, kind in BACKENDS.items()}
        self.backends = list(backends.values())
        self._application = backends["python"]
        self._varying = [backend for backend in self.backends if backend.varies_by_tenant]
        self._prefixes = {prefix: backend for backend in self.backends for prefix in backend.prefixes}
        self._shared = self._gather_shared()
        own = {agent: self._own_tools(agent) for agent in config.agents}
        picked = {agent: self._pick_and_check(agent, own) for agent in config.agents}
        self._schemas = {
            each.tool: _checked_schema(each.tool)
            for tools in (self._shared, *own.values())
            for each in tools.values()
            if not each.backend.validates_arguments
        }
        self._picked = {
            agent: {name: each for name, each in tools.items() if each.backend.offers(agent, each.tool)}
            for agent, tools in picked.items()
        }

    def visible(self, agent: str) -> Mapping[str, Registered]:
        """In the order of the backends, shared tools first. Raises KeyError for an unknown agent."""
        if agent not in self._visible:
            if agent not in self._picked:
                tools = self._private[agent]()
                self._schemas |= {tool: _checked_schema(tool) for tool in tools}
                self._picked[agent] = {tool.name: self.application_tool(tool) for tool in tools}
            self._visible[agent] = self._picked[agent] | self._own_tools(agent)
        return self._visible[agent]

    def has_unlisted_tools(self, agent: str) -> bool:
        return any(backend.has_unlisted_tools(agent) for backend in self.backends_of(agent))

    def _names(self, agent: str) -> list[str]:
        return [*self.visible(agent), *[UNLISTED_TOOLS] * self.has_unlisted_tools(agent)]

    def find(self, agent: str, name: str) -> Registered | None:
        """A visible tool, by its name or an alias, or a placeholder for one that cannot be listed now."""
        visible = self.visible(agent)
        if found := visible.get(name) or next((e for e in visible.values() if name in e.tool.aliases), None):
            return found
        for backend in self.backends_of(agent):
            if tool := backend.placeholder(agent, name):
                return Registered(tool, backend)
        return None

    async def declared(self, agent: str, tenant: str) -> tuple[Mapping[str, Registered], list[str]]:
        """The visible tools as they are for this tenant, and those of them that are still only names."""
        visible, undeclared = dict(self.visible(agent)), []
        for backend, tools in self.varying(agent):
            known = await backend.declared(tools, tenant)
            visible |= {name: Registered(tool, backend) for name, tool in known.items()}
            undeclared += [tool.name for tool in tools if tool.name not in known]
        return visible, undeclared

    def varying(self, agent: str) -> Iterator[tuple[Backend, list[Tool]]]:
        """The agent's tools that vary by tenant, with their backend."""
        for backend in self._varying:
            if tools := [each.tool for each in self.visible(agent).values() if each.backend is backend]:
                yield backend, tools

    def application_tool(self, tool: Tool) -> Registered:
        """For a tool that no backend lists, such as one that a client sends with a request."""
        return Registered(tool, self._application)

    def backends_of(self, agent: str) -> Sequence[Backend]:
        return () if agent in self._private else self.backends

    async def wait_until_listed(self, agent: str) -> None:
        for backend in self.backends_of(agent):
            await backend.wait_until_listed(agent)

    async def parse_arguments(self, tool: Tool, raw: bytes, tenant: str) -> dict[str, Any]:
        return await parse_arguments(tool, self._schemas.get(tool) or foreign_schema(tool), raw, tenant)

    def _tools_changed(self) -> None:
        self._visible.clear()
        self._on_change()

    def _gather_shared(self) -> dict[str, Registered]:
        tools: dict[str, Registered] = {}
        sources: dict[str, str] = {}
        for backend in self.backends:
            for tool, source in backend.shared_tools():
                name = tool.name
                # One module may import another's tool. That is the same tool, not a second one.
                if tools.setdefault(name, Registered(tool, backend)).tool is not tool:
                    raise ConfigError(
                        f"two tools are called {name}, one {sources[name]} and one {source}; rename one"
                    )
                for each in tool.names:
                    if (prefix := prefix_of(each)) in self._prefixes and prefix not in backend.prefixes:
                        table = self._prefixes[prefix].prefix_table
                        raise ConfigError(f"the tool {each} has the prefix of [{table}.{prefix}]; rename one")
                sources.setdefault(name, source)
        return tools

    def _own_tools(self, agent: str) -> dict[str, Registered]:
        return {
            tool.name: Registered(tool, backend)
            for backend in self.backends_of(agent)
            for tool in backend.agent_tools(agent)
        }

    def _pick_and_check(self, name: str, own: Mapping[str, dict[str, Registered]]) -> dict[str, Registered]:
        """The shared tools that the agent names. `own` has each agent's other tools."""
        agent, known = self._config.agents[name], self._shared | own[name]
        if agent.tool_selection.mode == "enforce" and SEARCH_TOOL in self._shared:
            raise ConfigError(f"agents.{name}.tool_selection needs the name {SEARCH_TOOL}; rename that tool")
        below = [tool for each in descendants(self._config.agents, name) for tool in own.get(each, ())]
        tables = [backend.prefix_table for backend in self.backends if backend.prefix_table]
        aliases = check_aliases([each.tool for each in known.values()])
        family = (name, *descendants(self._config.agents, name))
        has_unlisted = any(map(self.has_unlisted_tools, family))
        check_names(name, agent, known, below, self._prefixes, tables, aliases, has_unlisted=has_unlisted)
        patterns = agent.tools_and_handlers
        picked = {tool_name: each for tool_name, each in self._shared.items() if matches(each.tool, patterns)}
        # A pattern does not reach past an agent's own tool to another of the same name.
        for tool_name in agent.code.tool_names:
            picked.pop(tool_name, None)
        if taken := picked.keys() & own[name].keys():
            raise ConfigError(f"agents.{name} needs the name {min(taken)} for itself; rename that tool")
        names = [alias for each in (picked | own[name]).values() for alias in each.tool.names]
        if not has_unlisted:
            check_guard(name, agent, names, self._prefixes)
        later = {
            each: unlisted_tool(each) for each in handlers_of(agent) if prefix_of(each) in self._prefixes
        }
        check_handlers(name, agent, {each.tool.name: each.tool for each in known.values()} | later)
        return picked


def _checked_schema(tool: Tool) -> Schema:
    """Of a tool in the config or the program. Raises ConfigError unless it is valid. It may block."""
    try:
        schema = schema_of(tool.parameters)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"tool {tool.name}: its parameters are not JSON: {one_line(error)}; use plain values"
        ) from None
    if fault := schema.fault_blocking():
        raise ConfigError(f"tool {tool.name}: its schema cannot be used, as {fault.cause}; {fault.way_out}")
    return schema


async def parse_arguments(tool: Tool, schema: Schema, raw: bytes, tenant: str) -> dict[str, Any]:
    """Raises InvalidArguments, worded for the model, unless `raw` is a JSON object that fits."""
    document = raw if raw.strip() else b"{}"
    try:
        arguments = _decode(document)
    except ValueError as error:
        raise _refusal(tool, clip(str(error), PROBLEM_BYTES)) from None
    if problem := await schema.misfit(document, tenant, arguments):
        raise _refusal(tool, problem)
    return arguments


def _decode(document: bytes) -> dict[str, Any]:
    arguments = read_json(document)
    if not isinstance(arguments, dict):
        raise ValueError("it is not a JSON object")
    if document.count(b"{") + document.count(b"[") > _MAX_DEPTH and nests_deeper(arguments, _MAX_DEPTH):
        raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
    return arguments


def _refusal(tool: Tool, problem: str) -> InvalidArguments:
    required = set(tool.parameters.get("required", []))
    keys = [key if key in required else f"{key} (optional)" for key in tool.parameters.get("properties", {})]
    usage = f"Call it again with one JSON object{' with the keys: ' + ', '.join(keys) if keys else ''}."
    return InvalidArguments(f"Invalid arguments for {tool.name}: {problem}. {usage}", problem)
