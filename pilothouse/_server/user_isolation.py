"""The tools that could reach every user's files, and so do not serve a session that has a user.

An agent that names one cannot have such a session. One that only matches it by a pattern is not offered it
there. Each cause is followed by "; " and the way out.
"""

from pilothouse.config import Config
from pilothouse.config._agents import descendants
from pilothouse.config._tools import SEPARATOR
from pilothouse.errors import invalid


def unsandboxed_bash(config: Config) -> str:
    if config.sandbox.enabled:
        return ""
    return "bash is not sandboxed, so it could reach every user's files; set [sandbox] enabled = true"


def unshared_server(config: Config, name: str) -> str:
    server = config.mcp.get(name)
    if server is None or not server.command or server.shared:
        return ""
    return (
        f"the MCP server {name} runs outside the sandbox, so it could reach every user's files; "
        f"set [mcp.{name}] shared = true to accept that"
    )


def check_serves_users(config: Config, agent: str) -> None:
    """Raises Refused if the agent, or one that works for it, names such a tool."""
    for name in (agent, *descendants(config.agents, agent)):
        for tool in config.agents[name].tools_and_handlers:
            server, separator, _ = tool.partition(SEPARATOR)
            unfit = (
                unshared_server(config, server) if separator else tool == "bash" and unsandboxed_bash(config)
            )
            if unfit:
                cause, _, fix = unfit.rpartition("; ")
                raise invalid(
                    f"the agent {agent} cannot serve a user: {cause}",
                    f"{fix}, or take {tool} out of agents.{name}.tools",
                )
