"""Tools from MCP servers, and which of them each agent sees.

The SDK is slow to import, so the rest of this package is loaded only if an agent uses a server.
"""

import asyncio
import difflib
import functools
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, cast

from pilothouse._common.limits import TOOL_NAME
from pilothouse._common.redaction import keep_credentials, keep_secret, keep_url_secret, redact
from pilothouse._common.tasks import Tasks
from pilothouse._server.telemetry.observer import Observer
from pilothouse._server.user_isolation import unshared_server
from pilothouse.config import AgentConfig, Config
from pilothouse.config._agents import descendants
from pilothouse.errors import ConfigError
from pilothouse.tools import Tool, ToolContext, ToolError
from pilothouse.v1 import inventory_pb2 as pb
from pilothouse_tools.backends.base import Backend, Setup
from pilothouse_tools.config_checks import (
    check_handlers,
    handlers_of,
    is_pattern,
    may_match,
    prefix_of,
    tool_lists,
    unlisted_tool,
)

if TYPE_CHECKING:
    from pilothouse_tools.backends.mcp.server import McpTool, Server

log = logging.getLogger(__name__)
_CLOSE_SECONDS = 10

# A misspelling in these would let calls through.
_RESTRICTIONS = ("deny", "ask", "guard.tools", "guard.shell_tools")


@dataclass(frozen=True)
class _ConfigProblem:
    text: str
    # The agent gets none of the server's tools until it is corrected.
    withholds: bool = False


@dataclass(eq=False, kw_only=True)
class _Placeholder(Tool):
    """Its call is checked like any other, and then fails."""

    failure: ToolError


class McpBackend(Backend):
    is_remote = True
    prefix_table = "mcp"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._config = config = setup.config
        _keep_secrets(config)
        self.prefixes = list(config.mcp)
        self._tasks = Tasks()
        self._started = False
        wanted = {
            name: [server for server in config.mcp if may_match(agent.tools_and_handlers, server)]
            for name, agent in config.agents.items()
        }
        self._servers = {
            name: self._new_server(name) for name in config.mcp if any(name in w for w in wanted.values())
        }
        self._of_agent = {agent: [self._servers[name] for name in names] for agent, names in wanted.items()}
        # Every name that a server has listed, since a rule for a tool that has gone is not misspelt.
        self._known: dict[str, set[str]] = {}
        self._problems: dict[tuple[str, str], list[_ConfigProblem]] = {}

    def agent_tools(self, agent: str) -> list["McpTool"]:
        return [
            tool
            for server in self._of_agent[agent]
            if not any(problem.withholds for problem in self._problems_for(agent, server))
            for name, tool in (server.tools or {}).items()
            if self._is_wanted(agent, name)
        ]

    def not_for_users(self, tool: Tool) -> str:
        return unshared_server(self._config, prefix_of(tool.name))

    async def run(self, tool: Tool, arguments: dict[str, Any], context: ToolContext) -> object:
        if isinstance(tool, _Placeholder):
            raise tool.failure
        listed = cast("McpTool", tool)
        return await self._servers[listed.server].call(listed, arguments, context)

    def start(self) -> None:
        """It does not wait, and may be called again."""
        if not self._started:
            self._started = True
            for name in self._config.mcp:
                if server := self._servers.get(name):
                    self._tasks.spawn(server.run(self._config.folder, self.setup.workspace))
                else:
                    self._report(name, f'is not used: add "{name}__*" to an agent\'s tools')

    async def wait_until_listed(self, agent: str) -> None:
        """For each server, within its `start_wait`."""
        if self._servers:
            self.start()
            family = (agent, *descendants(self._config.agents, agent))
            servers = {server for name in family for server in self._of_agent[name]}
            await asyncio.gather(*(server.wait_until_listed() for server in servers))

    async def prepare_call(self, agent: str, name: str) -> None:
        """Reconnects if need be, since a call may have waited a day for its approval."""
        if server := self._server_for(agent, name):
            await server.connect()

    def placeholder(self, agent: str, name: str) -> Tool | None:
        server = self._server_for(agent, name)
        if server is None or server.tools is not None:
            return None
        return _Placeholder(
            name=name, description="", parameters={"type": "object"}, failure=server.not_sent()
        )

    def stop_waiting(self) -> None:
        for server in self._servers.values():
            server.stop_waiting()

    async def close(self) -> None:
        for server in self._servers.values():
            server.stop()
        await self._tasks.wait(_CLOSE_SECONDS)
        await self._tasks.cancel()

    def add_metrics(self, observer: Observer) -> None:
        observer.gauge(
            "mcp_servers_down",
            "MCP servers that this replica is not connected to.",
            lambda: sum(not server.connected for server in self._servers.values()),
        )

    async def describe(self, agent: str, inventory: pb.ListAgentToolsResponse) -> None:
        statuses = await asyncio.gather(*(self._status(agent, server) for server in self._of_agent[agent]))
        inventory.servers.extend(statuses)

    def describe_tool(self, tool: Tool, summary: pb.ToolSummary) -> None:
        summary.origin, summary.server = pb.TOOL_ORIGIN_MCP, cast("McpTool", tool).server

    async def _status(self, agent: str, server: "Server") -> pb.McpServer:
        error = await server.probe()
        return pb.McpServer(
            name=server.name,
            connected=not error,
            unresponsive=bool(error) and server.connected,
            error=error,
            tools=len(server.tools or ()),
            trusted=server.config.trusted,
            problems=[*server.problems, *(problem.text for problem in self._problems_for(agent, server))],
        )

    def _server_for(self, agent: str, tool: str) -> "Server | None":
        server = self._servers.get(prefix_of(tool))
        return server if server and TOOL_NAME.fullmatch(tool) and self._is_wanted(agent, tool) else None

    def _is_wanted(self, agent: str, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self._config.agents[agent].tools_and_handlers)

    def _new_server(self, name: str) -> "Server":
        from pilothouse_tools.backends.mcp.server import Server

        changed, report = functools.partial(self._on_change, name), functools.partial(self._report, name)
        return Server(name, self._config.mcp[name], changed, report)

    def _on_change(self, server: str) -> None:
        if (tools := self._servers[server].tools) is not None:
            self._known.setdefault(server, set()).update(tools)
            for agent in self._config.agents:
                self._check(agent, server, tools)
        self.setup.tools_changed()

    def _check(self, name: str, server: str, tools: Mapping[str, Tool]) -> None:
        agent = self._config.agents[name]
        problems = [*_unknown_names(name, agent, server, self._known[server])]
        problems += _handler_problems(name, agent, server, tools)
        for problem in problems:
            if problem not in self._problems.get((name, server), ()):
                self._report(server, f"does not fit the config: {problem.text}")
        self._problems[name, server] = problems

    def _problems_for(self, agent: str, server: "Server") -> Iterator[_ConfigProblem]:
        """Its own and its ancestors', since an agent's rules hold for its descendants too."""
        agents = self._config.agents
        for name in agents:
            if name == agent or agent in descendants(agents, name):
                yield from self._problems.get((name, server.name), ())

    def _report(self, server: str, what: str) -> None:
        text = redact(f"the MCP server {server} {what}")
        log.warning("%s", text)
        self.setup.report(text)


def _unknown_names(
    name: str, agent: AgentConfig, server: str, known: Collection[str]
) -> Iterator[_ConfigProblem]:
    """The names in an agent's config that have the server's prefix, but that it does not know."""
    for key, entries in tool_lists(agent).items():
        for entry in entries:
            if prefix_of(entry) != server or any(fnmatchcase(tool, entry) for tool in known):
                continue
            close = difflib.get_close_matches(entry, known, n=1)
            withholds = key in _RESTRICTIONS and not is_pattern(entry)
            effect = f", so {name} gets none of its tools" if withholds else ""
            fix = f"did you mean {close[0]}?" if close else "correct it, or remove it"
            yield _ConfigProblem(
                f"agents.{name}.{key} names {entry!r}, which it does not have{effect}; {fix}", withholds
            )


def _handler_problems(
    name: str, agent: AgentConfig, server: str, tools: Mapping[str, Tool]
) -> Iterator[_ConfigProblem]:
    others = {each: unlisted_tool(each) for each in handlers_of(agent) if prefix_of(each) != server}
    try:
        check_handlers(name, agent, {**others, **tools})
    except ConfigError as error:
        yield _ConfigProblem(str(error))


def _keep_secrets(config: Config) -> None:
    """Keeps the servers' credentials out of results and logs."""
    for server in config.mcp.values():
        keep_url_secret(server.url)
        # What bash is given too is meant to be seen.
        passed = {
            name: os.environ.get(name, "") for name in server.pass_env if name not in config.tools.pass_env
        }
        values = [os.environ.get(name, "") for name in server.header_variables]
        keep_credentials(values, passed | server.env | server.headers)
        keep_secret(*re.findall(r"(?i)[?&]\w*(?:key|token|secret)=([^&#]+)", server.url or ""))
