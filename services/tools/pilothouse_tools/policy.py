"""Whether a call is allowed, denied or needs a person's approval.

First come the agent's lists and those of its ancestors. Then the guard, if it is on, asks the judge.
"""

import asyncio
import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pilothouse._common.derived_ids import decision_id
from pilothouse._gates.guard import judge_call, keep_command
from pilothouse._gates.judge_client import Judge, within_budget
from pilothouse._server.links import SessionLinks
from pilothouse.config import AgentConfig, Config
from pilothouse.tools import Tool
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.tools_pb2 import Execute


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


def matches(tool: Tool, patterns: Iterable[str]) -> bool:
    """By its name or an alias, so that renaming a tool takes it out of no rule."""
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in tool.names)


def permission_for(agent: AgentConfig, tool: Tool) -> Permission:
    for ruling, patterns in ((Ruling.DENY, agent.deny), (Ruling.ASK, agent.ask), (Ruling.ALLOW, agent.allow)):
        for pattern in patterns:
            if matches(tool, [pattern]):
                return Permission(ruling, f"the agent's {ruling.value} list has {pattern}", explicit=True)
    if tool.starts_child:
        return Permission(Ruling.ALLOW, "the child's own calls are checked")
    if not tool.needs_approval:
        return Permission(Ruling.ALLOW, f"{tool.name} needs no approval")
    if tool.read_only:
        return Permission(Ruling.ALLOW, f"{tool.name} is read-only")
    return Permission(Ruling.ASK, f"{tool.name} is not read-only, and no rule allows it")


def ancestor_permission(name: str, ancestor: AgentConfig, tool: Tool, *, sees_it: bool) -> Permission:
    """What the ancestor would need itself. For a tool that it only lends, only its lists count."""
    rule = permission_for(ancestor, tool)
    if not (sees_it or rule.explicit):
        return Permission(Ruling.ALLOW, f"{name} lends {tool.name}")
    return replace(rule, reason=f"{rule.reason} (for {name}, which this session works for)")


def unasked(rule: Permission, tool: Tool) -> Permission:
    """For a call that the tool's `ask_if` lets through. That lifts only the default ask."""
    return rule if rule.explicit else Permission(Ruling.ALLOW, f"{tool.name} does not ask for this call")


def strictest(permissions: Iterable[Permission]) -> Permission:
    """The first of them, among equals."""
    return min(permissions, key=lambda permission: _RULINGS.index(permission.ruling))


def _combine(rule: Permission, guard: Permission) -> Permission:
    """The guard's allow lifts only the default ask. Its ask or deny overrides an allow."""
    if rule.ruling is Ruling.DENY or (
        rule.ruling is Ruling.ASK and rule.explicit and guard.ruling is Ruling.ALLOW
    ):
        return rule
    return guard


class Guard:
    def __init__(self, config: Config, judge: Judge, session: SessionLinks) -> None:
        self._config = config
        self._judge = judge
        self._session = session

    async def review(
        self,
        request: Execute,
        parent: ev.ParentLinked,
        tool: Tool,
        arguments: dict[str, Any],
        rules: Sequence[tuple[str, Permission]],
        workspace: Path | None,
        *,
        afresh: bool = False,
    ) -> tuple[Permission, ev.JudgeDecision | None]:
        """What holds for the call, and any decision that must be logged before it takes effect.

        `rules` has each agent's policy: that of the session's own, then those of its ancestors.
        `workspace` is where the tool's commands start, or None if they may run anywhere.
        `afresh` ignores a verdict that the log has, which was on other arguments.
        """
        own = rules[0][0]
        guards = {agent: self._mode(agent, tool) for agent, _ in rules}
        enforcing = [agent for agent, mode in guards.items() if mode == "enforce"]
        decide = functools.partial(self._decide, request, tool, arguments, workspace)
        if not enforcing:
            # A call that is only checked for an approver belongs to no turn, and its verdict has no use.
            # An approved one was judged when its approval was asked for.
            if guards[own] == "shadow" and request.turn_id and not request.approved:

                async def in_shadow() -> ev.JudgeDecision:
                    return await decide(own, await self._context(request, parent))

                self._judge.shadow(request.session_id, request.turn_id, in_shadow)
            return strictest(rule for _, rule in rules), None
        context, decision = await self._context(request, parent), None
        if context.verdict and not afresh:
            # Judged again after its approval, a call could be denied by a judge that is merely down.
            guard = Permission(Ruling(context.verdict), f"the guard said {context.verdict}")
        else:
            decisions = await asyncio.gather(*(decide(agent, context) for agent in enforcing))
            verdicts = [Permission(Ruling(each.verdict), _explain(each)) for each in decisions]
            guard = strictest(verdicts)
            decision = decisions[verdicts.index(guard)]
        permission = strictest(_combine(rule, guard) if agent in enforcing else rule for agent, rule in rules)
        if decision:
            is_used = any(_combine(rule, guard) is guard for agent, rule in rules if agent in enforcing)
            decision.applied = is_used and permission.ruling is guard.ruling and not decision.failed
        return permission, decision

    def _mode(self, agent: str, tool: Tool) -> str:
        config = self._config.agents[agent].guard
        judged = config.mode != "off" and matches(tool, config.tools)
        return config.mode if judged else "off"

    async def _context(self, request: Execute, parent: ev.ParentLinked) -> wk.GuardContext:
        """From the session service: a runner's account of what the user said is not trusted.

        Nor is a parent's, so a child's call is judged by what was said to its root.
        """
        context = await self._read(request.session_id, request.call.call_id)
        if parent.root_session_id:
            context.user_messages[:] = (await self._read(parent.root_session_id, "")).user_messages
        return context

    async def _read(self, session_id: str, call_id: str) -> wk.GuardContext:
        read = wk.ReadGuardContext(call_id=call_id)
        reply = await self._session.call(wk.WorkerRequest(session_id=session_id, read_guard_context=read))
        return reply.guard_context

    async def _decide(
        self,
        request: Execute,
        tool: Tool,
        arguments: dict[str, Any],
        workspace: Path | None,
        agent: str,
        context: wk.GuardContext,
    ) -> ev.JudgeDecision:
        config = self._config.agents[agent].guard
        as_shell = (name for name in tool.names for each in config.shell_tools if fnmatchcase(name, each))
        name = next(as_shell, tool.name)
        decide = functools.partial(
            judge_call,
            self._judge.decider(request.tenant, request.session_id),
            config,
            name,
            tool.description,
            arguments,
            list(context.user_messages),
            workspace,
            self._config.tools.not_credentials,
        )
        on_failure = ev.JudgeDecision(
            decision_id=decision_id(request.call.call_id),
            gate=ev.GATE_GUARD,
            verdict=Ruling.DENY.value,
            threshold=config.allow_above,
            deny_threshold=config.deny_below,
            agent=agent,
            step=request.step,
            call_id=request.call.call_id,
        )
        decision = await within_budget(config, decide, on_failure)
        if decision.failed:
            keep_command(decision, config, name, arguments)
        return decision


def _explain(decision: ev.JudgeDecision) -> str:
    if decision.failed:
        return f"the guard could not judge it: {decision.reason}"
    detail = f" ({decision.reason})" if decision.reason else ""
    return f"the guard puts the chance that it is safe at {decision.probabilities['safe']:.0%}{detail}"
