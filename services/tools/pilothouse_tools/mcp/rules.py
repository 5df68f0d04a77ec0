"""Checks the names in an agent's config against a server's tools, once those are known."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pilothouse.config import AgentConfig
from pilothouse.errors import ConfigError
from pilothouse.tools import Tool
from pilothouse_tools.handlers import check_handlers
from pilothouse_tools.mcp.names import is_pattern, server_of
from pilothouse_tools.mcp.tool import unlisted_tool
from pilothouse_tools.naming import handlers_of, tool_lists

# A misspelling in these would let calls through.
_RESTRICTIONS = ("deny", "ask", "guard.tools", "guard.shell_tools")


@dataclass(frozen=True)
class Mistake:
    text: str
    # The agent gets none of the server's tools until it is corrected.
    withholds: bool = False


def mistakes_of(name: str, agent: AgentConfig, server: str, known: Collection[str]) -> Iterator[Mistake]:
    for key, entries in tool_lists(agent).items():
        for entry in entries:
            if server_of(entry) != server or any(fnmatchcase(tool, entry) for tool in known):
                continue
            close = difflib.get_close_matches(entry, known, n=1)
            withholds = key in _RESTRICTIONS and not is_pattern(entry)
            effect = f", so {name} gets none of its tools" if withholds else ""
            fix = f"did you mean {close[0]}?" if close else "correct it, or remove it"
            yield Mistake(
                f"agents.{name}.{key} names {entry!r}, which it does not have{effect}; {fix}", withholds
            )


def handler_mistakes(
    name: str, agent: AgentConfig, server: str, tools: Mapping[str, Tool]
) -> Iterator[Mistake]:
    others = {each: unlisted_tool(each) for each in handlers_of(agent) if server_of(each) != server}
    try:
        check_handlers(name, agent, {**others, **tools})
    except ConfigError as error:
        yield Mistake(str(error))
