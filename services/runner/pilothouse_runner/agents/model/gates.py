"""Asks the judge which tools a step shows, and which model a turn gets."""

import functools
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pilothouse._common.derived_ids import decision_id
from pilothouse._common.ids import mint
from pilothouse._common.limits import KIB
from pilothouse._common.text import clip, storable
from pilothouse._gates import router, selection
from pilothouse._gates.judge_client import Decide, MakeDecision, within_budget
from pilothouse._log.events import ALL_TOOLS, SEARCH_TOOL, SKILL_TOOL
from pilothouse.config._agents import GateConfig
from pilothouse.model import AssistantReply
from pilothouse.plugin import StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.tools_pb2 import VisibleTool
from pilothouse_runner.agents.base import RunContext
from pilothouse_runner.tools_client import Tools

_USER_INPUTS = (ev.INPUT_KIND_REQUEST, ev.INPUT_KIND_STEER)
_SEARCH = VisibleTool(
    schema=ev.ToolSchema(
        name=SEARCH_TOOL,
        description="Finds more tools, and makes them available. Use it when none of these fits.",
        parameters=b'{"type":"object","properties":{"query":{"type":"string",'
        b'"description":"What the tool should do, or its name."}},"required":["query"]}',
    )
)


class Gates:
    """The router and tool selection, for one run."""

    def __init__(self, run: RunContext) -> None:
        self._config = run.resources.config
        self._agent = run.config
        self._judge = run.resources.judge
        self._journal = run.journal
        # Like the history's, but with the decisions that are not committed yet.
        self._choices = run.history.gate_choices

    async def select_tools(self, context: StepContext, inputs: Sequence[ev.Input], visible: Tools) -> Tools:
        config, history = self._agent.tool_selection, self._journal.history
        if config.mode == "off" or not visible:
            return visible
        if context.step == 1 or len(self._shown(visible)) < len(visible):
            task = self._task(context.step, inputs)
            judging = functools.partial(
                selection.select, self._decider(context), config, _descriptions(visible), task
            )
            on_failure = ev.JudgeDecision(
                gate=ev.GATE_TOOL_SELECTION, verdict=ALL_TOOLS, threshold=config.threshold
            )
            on_failure.always.extend(filter(self._always_shown, visible))
            await self._ask_judge(config, context, judging, on_failure)
        if config.mode == "shadow":
            return visible
        shown = self._shown(visible)
        offered = context.step > 1 and any(tool.name == SEARCH_TOOL for tool in history.header.tools)
        return {**shown, SEARCH_TOOL: _SEARCH} if offered or len(shown) < len(visible) else shown

    async def route(self, context: StepContext, inputs: Sequence[ev.Input], tools: int, default: str) -> str:
        config = self._agent.router
        if config.mode == "off":
            return default
        if context.step == 1 and not self._choices.model:
            request = self._task(context.step, inputs)
            judging = functools.partial(
                router.route, self._decider(context), self._config, context.agent, request, tools
            )
            on_failure = ev.JudgeDecision(
                decision_id=decision_id(context.turn_id),
                gate=ev.GATE_ROUTER,
                verdict=default,
                threshold=config.threshold,
            )
            await self._ask_judge(config, context, judging, on_failure)
        # More tools may be shown by now than when it was chosen.
        return self._choices.model if router.can_take(self._config, self._choices.model, tools) else default

    async def search_tools(self, context: StepContext, call: ev.ToolCall, visible: Tools) -> ev.ToolResult:
        if not (query := _query(call)):
            text = 'Not run: give a JSON object such as {"query": "send an email"}.'
            return ev.ToolResult(status=ev.RESULT_STATUS_INVALID_ARGUMENTS, text=text)
        config = self._agent.tool_selection
        descriptions, hidden = _descriptions(visible), visible.keys() - self._shown(visible).keys()
        if hidden:
            judging = functools.partial(
                selection.search, self._decider(context), config, descriptions, query, hidden
            )
            on_failure = ev.JudgeDecision(gate=ev.GATE_TOOL_SEARCH, verdict=ALL_TOOLS, call_id=call.call_id)
            await self._ask_judge(config, context, judging, on_failure)
        found = [name for name in self._shown(visible) if name in hidden]
        text = f"You can now call: {', '.join(found)}." if found else "No other tool fits."
        return ev.ToolResult(status=ev.RESULT_STATUS_OK, text=clip(text, self._config.tools.max_result_bytes))

    async def _ask_judge(
        self, config: GateConfig, context: StepContext, judging: MakeDecision, on_failure: ev.JudgeDecision
    ) -> None:
        on_failure.decision_id = on_failure.decision_id or mint("dec")
        on_failure.agent, on_failure.step = context.agent, context.step
        bounded = functools.partial(within_budget, config, judging, on_failure)
        if config.mode == "shadow":
            self._judge.shadow(context.session_id, context.turn_id, bounded)
        else:
            decision = await bounded()
            self._journal.add(judge_decision=decision)
            self._choices = self._choices.after(decision)

    def _decider(self, context: StepContext) -> Decide:
        return self._judge.decider(context.tenant, context.session_id)

    def _shown(self, visible: Tools) -> Tools:
        choices = self._choices
        return {
            name: tool
            for name, tool in visible.items()
            if choices.all_tools or name in choices.tools or self._always_shown(name)
        }

    def _always_shown(self, name: str) -> bool:
        always = (SKILL_TOOL, *self._agent.tool_selection.always)
        return any(fnmatchcase(name, pattern) for pattern in always)

    def _task(self, step: int, inputs: Sequence[ev.Input]) -> str:
        """The turn's request and steers, and the model's latest words in it. Never a tool's output."""
        history = self._journal.history
        texts = [
            item.text or item.request.decode()
            for item in (*history.asked, *inputs)
            if item.kind in _USER_INPUTS
        ]
        if step > 1:
            replies = (m.text for m in reversed(self._journal.messages()) if isinstance(m, AssistantReply))
            texts.append(clip(next(replies, ""), KIB))
        return "\n\n".join(filter(None, texts))


def _descriptions(tools: Tools) -> dict[str, str]:
    return {name: tool.schema.description for name, tool in tools.items()}


def _query(call: ev.ToolCall) -> str:
    try:
        query = json.loads(call.arguments)["query"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    return storable(query.strip()) if isinstance(query, str) and not call.cut_off else ""
