"""Whether an agent may call a tool, before any person is asked."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pilothouse.config import AgentConfig
from pilothouse.tools import Tool


class Ruling(enum.Enum):
    """The strictest first."""

    DENY = "deny"
    ASK = "ask"
    ALLOW = "allow"


_RULINGS = tuple(Ruling)


@dataclass(frozen=True)
class Permission:
    ruling: Ruling
    reason: str
    # One of the agent's lists says so, and not just the default.
    explicit: bool = False


def rule_on(agent: AgentConfig, tool: Tool) -> Permission:
    for ruling, patterns in ((Ruling.DENY, agent.deny), (Ruling.ASK, agent.ask), (Ruling.ALLOW, agent.allow)):
        for pattern in patterns:
            if fnmatchcase(tool.name, pattern):
                return Permission(ruling, f"the agent's {ruling.value} list has {pattern}", explicit=True)
    if tool.starts_child:
        return Permission(Ruling.ALLOW, "the child's own calls are checked")
    if tool.read_only:
        return Permission(Ruling.ALLOW, f"{tool.name} is read-only")
    return Permission(Ruling.ASK, f"{tool.name} is not read-only, and no rule allows it")


def ancestors_rule_on(name: str, ancestor: AgentConfig, tool: Tool, *, sees_it: bool) -> Permission:
    """What it would need itself. Of a tool that it only lends, it has no opinion beyond its lists."""
    rule = rule_on(ancestor, tool)
    if not (sees_it or rule.explicit):
        return Permission(Ruling.ALLOW, f"{name} lends {tool.name}")
    return replace(rule, reason=f"{rule.reason} (for {name}, which this session works for)")


def strictest(permissions: Iterable[Permission]) -> Permission:
    """The first of them, among equals."""
    return min(permissions, key=lambda permission: _RULINGS.index(permission.ruling))


def combine(rule: Permission, guard: Permission) -> Permission:
    """The guard's allow lifts only the default ask. Its ask or deny overrides an allow."""
    if rule.ruling is Ruling.DENY or (
        rule.ruling is Ruling.ASK and rule.explicit and guard.ruling is Ruling.ALLOW
    ):
        return rule
    return guard
