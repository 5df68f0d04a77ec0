"""Checks an agent's config against the tools that there are, so that a misspelt name is not ignored.

A name such as `git__log` has a prefix, which a backend may reserve. That backend checks such names itself,
once it knows its tools.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pilothouse._common.limits import TOOL_NAME
from pilothouse.config import AgentConfig
from pilothouse.config._actions import Action
from pilothouse.config._agents import CALL_PREFIX, DELEGATE
from pilothouse.config._tools import SEPARATOR
from pilothouse.errors import ConfigError
from pilothouse.tools import Tool

_WILDCARD = re.compile(r"[*?\[]")


def check_aliases(tools: Collection[Tool]) -> list[str]:
    """Returns them all. A call under a name that two tools claim could go to the wrong one."""
    owners = {tool.name: tool.name for tool in tools}
    for tool in tools:
        for alias in tool.aliases:
            if (other := owners.setdefault(alias, tool.name)) != tool.name:
                clash = "is a tool's name" if other == alias else f"{other} has too"
                raise ConfigError(f"the tool {tool.name} has the alias {alias}, which {clash}; remove it")
    return [alias for tool in tools for alias in tool.aliases]


def check_names(
    name: str,
    agent: AgentConfig,
    own: Collection[str],
    of_descendants: Collection[str],
    prefixes: Collection[str],
    prefix_tables: Collection[str],
    aliases: Collection[str] = (),
    *,
    has_unlisted: bool = False,
) -> None:
    """A misspelt `deny` would otherwise deny nothing, silently.

    `prefix_tables` names the config's tables in which a new prefix can be declared. With `has_unlisted`,
    a rule may name a tool that is known only at run time, so only a near miss is refused.
    """
    for key, entries in tool_lists(agent).items():
        known = [*own, *(() if key in ("tools", "tool_selection.always") else of_descendants)]
        if key not in ("lends", "tool_selection.always"):
            known += aliases
        for entry in entries:
            if has_unlisted and key != "tools" and not difflib.get_close_matches(entry, known, cutoff=0.9):
                continue
            if entry not in known and (fix := _suggestion(entry, known, prefixes, prefix_tables)):
                raise ConfigError(f"agents.{name}.{key} names {entry!r}, which is not a tool; {fix}")


def _suggestion(
    entry: str, known: Collection[str], prefixes: Collection[str], tables: Collection[str]
) -> str:
    """Empty if the entry may be right."""
    prefix = prefix_of(entry)
    if prefix in prefixes or is_pattern(prefix) or any(fnmatchcase(tool, entry) for tool in known):
        return ""
    if close := difflib.get_close_matches(prefix.lower(), prefixes, n=1):
        return f"did you mean {close[0]}{entry.removeprefix(prefix)}?"
    if is_pattern(entry):
        return ""
    if close := difflib.get_close_matches(entry.lower(), known, n=1):
        return f"did you mean {close[0]}?"
    if prefix:
        sections = " or ".join(f"[{table}.{prefix}]" for table in tables)
        return f"add {sections}, or register it under [tools]"
    prefixed = [f"{each}__NAME" for each in prefixes]
    return f"register it under [tools], or use one of: {', '.join([*known, *prefixed])}"


def check_guard(name: str, agent: AgentConfig, visible: Collection[str], prefixes: Collection[str]) -> None:
    judged = agent.guard.tools
    if agent.guard.mode == "enforce" and not (
        agent.callees
        or any(fnmatchcase(tool, pattern) for tool in visible for pattern in judged)
        or any(may_match(judged, each) and may_match(agent.tools_and_handlers, each) for each in prefixes)
    ):
        raise ConfigError(
            f"agents.{name}.guard would judge none of the agent's tools; name some in its tools"
        )


def check_handlers(agent_name: str, agent: AgentConfig, tools: Mapping[str, Tool]) -> None:
    """Checks that each of the agent's actions fits the tool that handles it."""
    for name, action in agent.kind.actions.items():
        key = f"agents.{agent_name}.decision.actions.{name}"
        if action.handler in tools:
            _check_arguments(key, action, tools[action.handler].parameters)
        elif action.handler.startswith(CALL_PREFIX) or action.handler == DELEGATE:
            listed = "subagents" if action.handler == DELEGATE else "calls"
            raise ConfigError(
                f"{key}.handler names {action.handler!r}, which is not a tool; "
                f"register it, or name the agent that it stands for in agents.{agent_name}.{listed}"
            )
        elif action.handler:
            close = difflib.get_close_matches(action.handler.lower(), tools, n=1)
            fix = (
                f"did you mean {close[0]}?" if close else 'register it, as with [tools] python = ["desk.py"]'
            )
            raise ConfigError(f"{key}.handler names {action.handler!r}, which is not a tool; {fix}")


def _check_arguments(key: str, action: Action, schema: Mapping[str, Any]) -> None:
    given, taken = [*action.parameters, *action.arguments], schema.get("properties", {})
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        for name in given:
            if name not in taken:
                raise ConfigError(
                    f"{key} gives {name}, which {action.handler} does not take; "
                    f"it takes: {', '.join(taken) or 'nothing'}"
                )
    for name in schema.get("required", ()):
        if name not in given:
            raise ConfigError(f"{key} lacks {name}, which {action.handler} needs; add it to its parameters")
        parameter = action.parameters.get(name)
        if parameter and not parameter.required and parameter.default is None:
            raise ConfigError(
                f"{key}.parameters.{name} is optional, but {action.handler} needs it; give it a default"
            )


def tool_lists(agent: AgentConfig) -> dict[str, list[str]]:
    """The lists that hold tool names or patterns, by their keys in the config."""
    return {
        "tools": agent.tools,
        "allow": agent.allow,
        "ask": agent.ask,
        "deny": agent.deny,
        "lends": agent.lends,
        "guard.tools": agent.guard.tools,
        "guard.shell_tools": agent.guard.shell_tools,
        "tool_selection.always": agent.tool_selection.always,
    }


def handlers_of(agent: AgentConfig) -> list[str]:
    return [name for name in agent.handlers if TOOL_NAME.fullmatch(name)]


def unlisted_tool(name: str) -> Tool:
    """Stands for a tool whose schema is not known, and so takes any arguments."""
    return Tool(name=name, description="", parameters={"type": "object"})


def prefix_of(name: str) -> str:
    """Of a name or a pattern. Empty if it has none."""
    prefix, separator, _ = name.partition(SEPARATOR)
    return prefix if separator else ""


def is_pattern(entry: str) -> bool:
    return bool(_WILDCARD.search(entry))


def may_match(entries: Iterable[str], prefix: str) -> bool:
    """Whether an entry may match a name with this prefix, judged by what precedes its first wildcard."""
    return any(
        prefix_of(entry) == prefix
        or (is_pattern(entry) and (prefix + SEPARATOR).startswith(_WILDCARD.split(entry)[0]))
        for entry in entries
    )
