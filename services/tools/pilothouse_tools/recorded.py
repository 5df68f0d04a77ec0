"""For a replay: answers every call from a record, and runs no code of any tool.

The executor runs a call on the backend that the checker found for it. This checker gives each call a backend
of its own, whatever kind the tool is, so the real ones only list their tools. Policy and the guard stay.
"""

import json
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from pilothouse._common.text import compact_json
from pilothouse._hosted.host import FAILED
from pilothouse._log.events import detached
from pilothouse._server.links import SessionLinks
from pilothouse.config import Config
from pilothouse.tools import Tool, ToolContext
from pilothouse.tools._hooks import Review
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.tools_pb2 import Execute
from pilothouse_tools.backends.base import Backend
from pilothouse_tools.backends.skills import SkillsBackend
from pilothouse_tools.checks import Call, Checked, Checker, RefusedByTool
from pilothouse_tools.policy import Guard
from pilothouse_tools.registry import Registered, Registry
from pilothouse_tools.tenants import Folders


@dataclass(frozen=True)
class RecordedAnswer:
    # Called when the tool would have run.
    result: Callable[[], Awaitable[ev.ToolResult]]
    # Set if the call got its result before anybody could be asked, as from the tool's `check`.
    early_result: ev.ToolResult | None = None
    # What the tool's `ask_if` said.
    ask: bool | None = None
    # The real `ask_if` is to say instead.
    runs_ask_if: bool = False
    # False if a subagent's work is not in the record, and only its answer is.
    starts_child: bool = True


class Record(Protocol):
    def answer(
        self, root_id: str, agent: str, call: ev.ToolCall, tool: Tool, *, is_hosted: bool
    ) -> RecordedAnswer:
        """`agent` is empty for the root's own call. `is_hosted` says that a framework reviews the call."""


class RecordedChecker(Checker):
    def __init__(
        self,
        config: Config,
        registry: Registry,
        folders: Folders,
        guard: Guard,
        session: SessionLinks,
        record: Record,
    ) -> None:
        super().__init__(config, registry, folders, guard, session)
        self._record = record

    async def _find(self, call: Call) -> Registered:
        tool, backend = found = await super()._find(call)
        if type(backend) is SkillsBackend:
            # A skill is part of the instructions under test, and this only reads it.
            return found
        parent = call.owner.parent
        answer = self._record.answer(
            parent.root_session_id or call.request.session_id,
            call.owner.agent if parent.session_id else "",
            call.request.call,
            tool,
            is_hosted=backend.validates_arguments,
        )
        return Registered(tool, _RecordedBackend(backend, answer, call.request))

    async def _run_hooks(self, call: Call, checked: Checked) -> Review | None:
        tool, backend = checked.registered
        if call.request.approved or not isinstance(backend, _RecordedBackend):
            return Review()
        if (result := backend.answer.early_result) is not None:
            refused = RefusedByTool(result.status, f"{tool.name} refused the call", "", result.text)
            refused.text, refused.result = result.text, detached(result)
            raise refused
        if "ask_if" in tool.hooks and backend.answer.runs_ask_if:
            return await super()._run_hooks(call, checked)
        return Review(ask=backend.answer.ask if "ask_if" in tool.hooks else None)


class _RecordedBackend(Backend):
    """It takes from the real backend only what is passed on here. Any other method is the base class's."""

    # Or a workflow's timeout, which ends at once in a replay, would withdraw a read that had started.
    starts_reads_early = False

    def __init__(self, real: Backend, answer: RecordedAnswer, request: Execute) -> None:
        super().__init__(real.setup)
        self.answer = answer
        self._request = request
        self.validates_arguments = real.validates_arguments
        self._not_for_users = real.not_for_users
        self._is_workspace_shell = real.is_workspace_shell
        self._child_session = real.child_session if answer.starts_child else None
        self._review = real.review if answer.runs_ask_if else None

    def not_for_users(self, tool: Tool) -> str:
        return self._not_for_users(tool)

    def is_workspace_shell(self, tool: Tool) -> bool:
        return self._is_workspace_shell(tool)

    def child_session(
        self, agent: str, parent: ev.ParentLinked, call: ev.ToolCall, arguments: dict[str, Any]
    ) -> ev.ChildStart | None:
        return self._child_session(agent, parent, call, arguments) if self._child_session else None

    async def review(
        self, tool: Tool, arguments: dict[str, Any], context: ToolContext, hooks: Collection[str]
    ) -> Review:
        if self._review and "ask_if" in hooks:
            return await self._review(tool, arguments, context, ["ask_if"])
        return Review()

    async def run(self, tool: Tool, arguments: dict[str, Any], context: ToolContext) -> object:
        return await self.answer.result()

    def result_of(self, value: object, limit: int) -> ev.ToolResult:
        assert isinstance(value, ev.ToolResult)
        result = detached(value)
        if (change := json.loads(result.state_change or "{}")).get(FAILED):
            # With this note a hosted agent's call fails its turn. It holds only for the step that it names.
            change[FAILED] |= {"turn": self._request.turn_id, "step": self._request.step}
            result.state_change = compact_json(change).encode()
        return result
