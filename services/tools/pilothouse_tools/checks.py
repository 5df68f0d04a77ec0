"""Whether a call may run, and whether it needs an approval first.

In order: the agent sees the tool, the arguments fit, policy allows it, the tool's own hooks do, and the guard
does. The same checks come before a dispatch, before an approval is accepted, and before a deploy.
"""

import asyncio
import functools
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pilothouse._common.ids import mint
from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._server.links import SessionLinks
from pilothouse.config import Config
from pilothouse.config._actions import ACTION_FIELD
from pilothouse.config._hosted import UNLISTED_TOOLS
from pilothouse.errors import Refused
from pilothouse.tools import Tool, ToolContext, ToolError
from pilothouse.tools._client_tools import client_tool
from pilothouse.tools._hooks import Review, values_of
from pilothouse.tools._tool import InvalidArguments
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_CANNOT_RUN
from pilothouse.v1.tools_pb2 import OVERSIGHT_UNSPECIFIED, Execute
from pilothouse_tools.config_checks import unlisted_tool
from pilothouse_tools.limits import CallThreads
from pilothouse_tools.oversight import oversight
from pilothouse_tools.policy import (
    Guard,
    Permission,
    Ruling,
    ancestor_permission,
    permission_for,
    strictest,
    unasked,
)
from pilothouse_tools.registry import Registered, Registry
from pilothouse_tools.tenants import Folders


class CallRefused(Exception):
    """The call cannot run as the tools and the config stand."""

    # Set if the tool's own framework gave the result.
    result: ev.ToolResult | None = None

    def __init__(self, status: ev.ResultStatus.ValueType, cause: str, fix: str, text: str = "") -> None:
        self.status = status
        # These two are for a person.
        self.cause = cause
        self.fix = fix
        # The result that the model reads.
        self.text = text or f"Not run: {cause}."

    def for_approver(self, *, edited: bool = False) -> Refused:
        other = "approve it with other arguments"
        if self.status == ev.RESULT_STATUS_INVALID_ARGUMENTS and not edited:
            ways = f"{self.fix}, or {other}"
        elif isinstance(self, RefusedByTool) or self.status == ev.RESULT_STATUS_INVALID_ARGUMENTS:
            ways = other
        else:
            ways = f"{self.fix}, and approve again"
        cause = loggable(self.cause, MAX_REASON_BYTES)
        return Refused(REFUSAL_REASON_CANNOT_RUN, cause, f"{ways}, or deny it")


class RefusedByTool(CallRefused):
    """Its `check` said no, which is an answer about this call and no fault."""


class FaultHere(CallRefused):
    """The tool's code hangs or fails, which it may not on another replica or later."""

    def __init__(self, status: ev.ResultStatus.ValueType, cause: str) -> None:
        super().__init__(status, cause, "fix the tool, or what it depends on")


@dataclass(slots=True)
class Call:
    request: Execute
    owner: wk.Owner
    threads: CallThreads | None = None
    # Its tool was found among those that the request brought.
    of_client: bool = False
    # Set once its tool is found.
    registered: Registered | None = None
    attempt_id: str = field(default_factory=lambda: mint("att"))
    # Closed when the call is over.
    cleanup: ExitStack = field(default_factory=ExitStack)

    def watching_threads(self) -> AbstractContextManager[object]:
        """Goes around the start of the tool's own code."""
        return self.threads.watching() if self.threads else nullcontext()


@dataclass(slots=True)
class Admitted:
    """A call that fits its tool and that no rule denies."""

    registered: Registered
    arguments: dict[str, Any]
    # The agent's own policy, then those of its ancestors.
    rules: list[tuple[str, Permission]]
    child: ev.ChildStart | None


@dataclass(slots=True)
class Checked:
    registered: Registered
    arguments: dict[str, Any]
    context: ToolContext
    timeout: float
    permission: Permission
    # The guard's, which must be logged before it takes effect.
    decision: ev.JudgeDecision | None
    child: ev.ChildStart | None
    summary: str = ""


class Checker:
    def __init__(
        self, config: Config, registry: Registry, folders: Folders, guard: Guard, session: SessionLinks
    ) -> None:
        self._config = config
        self._registry = registry
        self._folders = folders
        self._guard = guard
        self._session = session

    async def check(self, call: Call, *, edited: bool = False) -> Checked:
        """Raises CallRefused, except for the guard's denial, which has to be logged first."""
        request, owner = call.request, call.owner
        call.registered = await self._find(call)
        admitted = await self.admit(owner, request.call, call.registered)
        registered, rules = admitted.registered, admitted.rules
        tool = registered.tool
        if call.threads and call.threads.refusal:
            raise FaultHere(ev.RESULT_STATUS_ERROR, call.threads.refusal)
        checked = Checked(
            registered,
            admitted.arguments,
            self._context(call, registered),
            tool.timeout or self._config.tools.timeout,
            rules[0][1],
            None,
            admitted.child,
        )
        await registered.backend.reserve(tool, checked.arguments, checked.context)
        review = await self._run_hooks(call, checked)
        if review and review.ask is False:
            rules = [(agent, unasked(rule, tool)) for agent, rule in rules]
        workspace = checked.context.workspace if registered.backend.is_workspace_shell(tool) else None
        checked.permission, checked.decision = await self._guard.review(
            request, owner.parent, tool, checked.arguments, rules, workspace, afresh=edited
        )
        if request.approved:
            # So that the session service confirms the approval.
            _ask(checked, "it needed an approval before")
            return checked
        if review and review.ask:
            _ask(checked, loggable(review.reason, MAX_REASON_BYTES) or f"{tool.name} asks for this call")
        if request.call.unconfirmed and checked.permission.ruling is Ruling.ALLOW:
            action = checked.arguments.get(ACTION_FIELD)
            overseen = await oversight(self._config, self._registry, owner.agent, tool, owner.tenant, action)
            if overseen == OVERSIGHT_UNSPECIFIED:
                _ask(checked, "no user has confirmed this call, and its action does not have confirm = false")
        if checked.permission.ruling is Ruling.ASK:
            if review is None:
                # Nobody is asked about arguments that the function would not take.
                await _review(call, checked, ())
            checked.summary = await _summary(call, checked)
        return checked

    async def _run_hooks(self, call: Call, checked: Checked) -> Review | None:
        """None if there was nothing to do."""
        request, tool = call.request, checked.registered.tool
        # Once a person has approved the call, whether to ask is settled.
        wanted = ("check",) if request.approved else ("check", "ask_if")
        hooks = [hook for hook in tool.hooks if hook in wanted]
        if not (hooks or request.approved):
            return None
        try:
            return await _review(call, checked, hooks)
        except RefusedByTool:
            # After a crash, the check may be seeing the call's own effect. The repeat gets the true result.
            if tool.idempotent and request.epoch and await self._was_dispatched(request):
                return await _review(call, checked, [hook for hook in hooks if hook != "check"])
            raise

    async def _was_dispatched(self, request: Execute) -> bool:
        read = wk.ReadGuardContext(call_id=request.call.call_id)
        reply = await self._session.call(
            wk.WorkerRequest(session_id=request.session_id, read_guard_context=read)
        )
        return reply.guard_context.dispatched

    async def admit(
        self, owner: wk.Owner, call: ev.ToolCall, registered: Registered, *, strictly: bool = False
    ) -> Admitted:
        """The checks that need no other service, and run no hook. Raises CallRefused.

        `strictly` holds the arguments to the schema, even if the backend would validate them later.
        """
        tool, backend = registered
        if owner.user and (unfit := backend.not_for_users(tool)):
            cause, _, fix = unfit.rpartition("; ")
            raise CallRefused(ev.RESULT_STATUS_FORBIDDEN, cause, fix, f"Not run: {unfit}.")
        if call.cut_off:
            cause = "the answer was cut off inside this call. Make it again, shorter"
            raise CallRefused(ev.RESULT_STATUS_INVALID_ARGUMENTS, cause, "let the model call again")
        try:
            by_schema = unlisted_tool(tool.name) if backend.validates_arguments and not strictly else tool
            arguments = await self._registry.parse_arguments(by_schema, call.arguments, owner.tenant)
        except InvalidArguments as error:
            raise misfit(tool, error.problem, f"Not run: {error}") from None
        rules = self._rules(owner, tool)
        permission = strictest(rule for _, rule in rules)
        if permission.ruling is Ruling.DENY:
            cause = f"policy forbids {tool.name}, as {permission.reason}"
            raise CallRefused(ev.RESULT_STATUS_FORBIDDEN, cause, "take it off that list")
        try:
            child = backend.child_session(owner.agent, owner.parent, call, arguments)
        except InvalidArguments as error:
            raise misfit(tool, error.problem, f"Not run: {error}.") from None
        except ToolError as error:
            raise CallRefused(ev.RESULT_STATUS_FORBIDDEN, str(error), "change the config") from None
        return Admitted(registered, arguments, rules, child)

    async def rehearse(self, owner: wk.Owner, call: ev.ToolCall) -> bool:
        """For a service that is not started. Raises CallRefused if the call could not run once it is.

        False if only another process knows what arguments the tool takes.
        """
        if (registered := self._registry.find(owner.agent, call.name)) is None:
            raise not_visible(owner.agent, call.name)
        tool, backend = registered
        arguments = (await self.admit(owner, call, registered, strictly=True)).arguments
        if isinstance(values := values_of(tool, arguments), Review):
            _raise_if_stopped(tool, values)
        return not (backend.is_remote or backend.varies_by_tenant or self._is_unlisted(owner, registered))

    def _is_unlisted(self, owner: wk.Owner, found: Registered | None) -> bool:
        if found is None or not found.backend.has_unlisted_tools(owner.agent):
            return False
        return found.tool.name not in self._registry.visible(owner.agent)

    async def _find(self, call: Call) -> Registered:
        """The agent's own tool comes first. A client's is read from the log, not taken from the runner."""
        request, owner, name = call.request, call.owner, call.request.call.name
        found = self._registry.find(owner.agent, name)
        is_unlisted = self._is_unlisted(owner, found)
        lent_as = UNLISTED_TOOLS if is_unlisted else name
        if request.hidden or (owner.parent.lineage and lent_as not in owner.parent.tools):
            raise not_visible(owner.agent, name)
        if found and not (found.backend.varies_by_tenant or is_unlisted):
            return found
        for backend, tools in self._registry.varying(owner.agent):
            if tool := await backend.open_call(tools, request, call.attempt_id, call.cleanup):
                return Registered(tool, backend)
        if self._config.agents[owner.agent].takes_client_tools:
            read = wk.ReadClientTool(name=name)
            reply = await self._session.call(
                wk.WorkerRequest(session_id=request.session_id, read_client_tool=read)
            )
            if reply.HasField("client_tool"):
                call.of_client = True
                return self._registry.application_tool(client_tool(reply.client_tool))
        if found and is_unlisted:
            return found
        raise not_visible(owner.agent, name)

    def _rules(self, owner: wk.Owner, tool: Tool) -> list[tuple[str, Permission]]:
        agents = self._config.agents
        rules = [(owner.agent, permission_for(agents[owner.agent], tool))]
        for name in owner.parent.lineage:
            if name not in agents:
                cause = f"this session works for the agent {name}, which has left the config"
                raise CallRefused(ev.RESULT_STATUS_FORBIDDEN, cause, "put that agent back")
            sees_it = self._registry.find(name, tool.name) is not None
            rules.append((name, ancestor_permission(name, agents[name], tool, sees_it=sees_it)))
        return rules

    def _context(self, call: Call, registered: Registered) -> ToolContext:
        owner, session_id = call.owner, call.request.session_id
        user = "" if registered.backend.reads_project else owner.user
        return ToolContext(
            call.request.call.call_id,
            session_id,
            owner.agent,
            self._folders.workspace(owner.tenant, owner.parent.root_session_id or session_id, user),
            owner.tenant,
            _temp_folder=functools.partial(self._folders.temporary, owner.tenant, session_id),
            user=owner.user,
            metadata=json.loads(owner.metadata) if owner.metadata else {},
        )


def _ask(checked: Checked, reason: str) -> None:
    if checked.decision and checked.permission.ruling is Ruling.ALLOW:
        checked.decision.applied = False
    checked.permission = strictest([Permission(Ruling.ASK, reason), checked.permission])


async def _review(call: Call, checked: Checked, hooks: Sequence[str]) -> Review:
    """Raises CallRefused unless the hooks let the call go on."""
    tool, backend = checked.registered
    with call.watching_threads():
        task = asyncio.create_task(backend.review(tool, checked.arguments, checked.context, hooks))
    try:
        # Not asyncio.timeout, which would wait for a hook that ignores its cancellation.
        if not (await asyncio.wait([task], timeout=checked.timeout))[0]:
            parts = " and ".join(hooks) or "validation"
            cause = f"the {parts} of {tool.name} took more than {checked.timeout:g} seconds"
            raise FaultHere(ev.RESULT_STATUS_TIMED_OUT, cause)
    finally:
        task.cancel()
    if task.cancelled():
        raise FaultHere(ev.RESULT_STATUS_ERROR, f"a hook of {tool.name} was cancelled")
    _raise_if_stopped(tool, task.result())
    return task.result()


def _raise_if_stopped(tool: Tool, review: Review) -> None:
    if result := review.result:
        refused: CallRefused = RefusedByTool(
            result.status, f"{tool.name} refuses the call: {result.text}", ""
        )
        if result.status == ev.RESULT_STATUS_INVALID_ARGUMENTS:
            refused = misfit(tool, " ".join(result.text.split()))
        refused.text, refused.result = result.text, result
        raise refused
    if review.invalid:
        text = f"Not run: Invalid arguments: {review.invalid}. Correct them and call again."
        raise misfit(tool, review.invalid, text)
    if review.failure:
        raise FaultHere(ev.RESULT_STATUS_ERROR, review.failure)
    if review.refusal:
        cause = f"{tool.name} refuses the call: {review.refusal.rstrip('.')}"
        text = f"Not run: {review.refusal}"
        raise RefusedByTool(ev.RESULT_STATUS_FORBIDDEN, cause, "", text)


async def _summary(call: Call, checked: Checked) -> str:
    if "summary" not in checked.registered.tool.hooks:
        return ""
    try:
        return loggable((await _review(call, checked, ["summary"])).summary, MAX_REASON_BYTES)
    except FaultHere:
        return ""


def misfit(tool: Tool, problem: str, text: str = "") -> CallRefused:
    cause = f"the arguments do not fit {tool.name}: {problem}"
    fix = "make the tool take them, as by giving a new parameter a default"
    return CallRefused(ev.RESULT_STATUS_INVALID_ARGUMENTS, cause, fix, text)


def not_visible(agent: str, name: str) -> CallRefused:
    return CallRefused(
        ev.RESULT_STATUS_NOT_VISIBLE,
        f"the agent {agent} has no tool called {name}",
        f'give the agent that tool, with aliases=["{name}"] if it was renamed',
        f"Not run: there is no tool called {name!r}. Use one of those you were given.",
    )


def denied_by_guard(permission: Permission) -> CallRefused:
    return CallRefused(ev.RESULT_STATUS_FORBIDDEN, permission.reason, "change the agent's guard")
