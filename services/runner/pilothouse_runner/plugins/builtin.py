"""The plugins that come with the runner. They serve model agents, and run before the user's."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pilothouse._common.clock import now_ms
from pilothouse._common.dates import time_note
from pilothouse._common.limits import KIB, MAX_REASON_BYTES
from pilothouse._common.redaction import loggable, redact
from pilothouse._common.strict_json import read_json
from pilothouse._log.conversation import READ_TOOL, result_limit
from pilothouse._log.events import SKILL_TOOL
from pilothouse._log.history import is_new_request
from pilothouse.config import AgentConfig
from pilothouse.plugin import Plugin, RequestPlan, StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.tools_pb2 import ReadWorkspace, ToolsRequest, WorkspaceContext
from pilothouse_runner.journal import Journal
from pilothouse_runner.stopping import failed
from pilothouse_runner.tools_client import ToolsClient

FINISH_TOOL = "finish_goal"

_GOAL_STATUSES = {"met": ev.GOAL_STATUS_MET, "blocked": ev.GOAL_STATUS_BLOCKED}
_FINISH_DESCRIPTION = (
    "Ends the session's goal. Until then you are asked to go on after each answer. Say met only when you "
    "have checked that all of it is done, and blocked when you cannot go on without a person."
)
_FINISH_USAGE = 'Not run: give a JSON object with a "status" of "met" or "blocked", and a "reason" in words.'

_READ_PARAMETERS = {
    "type": "object",
    "properties": {
        "id": {"type": "integer", "description": "As given where the result was cut."},
        "offset": {"type": "integer", "minimum": 0, "description": "The character to start at."},
        "search": {"type": "string", "description": "Shows only where this text occurs, in any case."},
    },
    "required": ["id"],
}
_READ_SCHEMA = ev.ToolSchema(
    name=READ_TOOL,
    description="Reads or searches the whole of an earlier result that was cut.",
    parameters=json.dumps(_READ_PARAMETERS, separators=(",", ":")).encode(),
)
_READ_USAGE = (
    'Not run: give a JSON object such as {"id": 12, "offset": 4000} or {"id": 12, "search": "error"}.'
)
# For the line that says how to go on.
_NOTE_BYTES = 128
_AROUND_A_MATCH = 100


def builtin_plugins(agent: AgentConfig, journal: Journal, tools: ToolsClient) -> list["BuiltinPlugin"]:
    """Those that this run needs, in the order in which their hooks are called."""
    needed: dict[type[BuiltinPlugin], object] = {
        RepeatDetector: agent.repeats.enabled,
        WorkspaceInstructions: agent.context.instructions or agent.context.skills,
        CurrentTime: agent.context.time,
        GoalTool: True,
        ReadOutputTool: True,
    }
    return [plugin(agent, journal, tools) for plugin, is_needed in needed.items() if is_needed]


class BuiltinPlugin(Plugin):
    """Unlike a user's plugin, it serves one run, may use its journal, and may offer tools."""

    # Stored with each input that it adds, and read back from old logs, so it must never change.
    name = ""

    def __init__(self, agent: AgentConfig, journal: Journal, tools: ToolsClient) -> None:
        self.agent = agent
        self.journal = journal
        self.history = journal.history
        self.tools_client = tools

    def tools(self) -> Sequence[ev.ToolSchema]:
        """Those that the next step shows, unless the agent has a tool of the same name."""
        return ()

    async def answer_call(self, context: StepContext, call: ev.ToolCall) -> ev.ToolResult | None:
        """The result of a call to one of its tools, which an earlier step may have shown. Else None."""
        return None


class RepeatDetector(BuiltinPlugin):
    """Reminds, then stops, a model that repeats a call."""

    name = "RepeatWatch"

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | None:
        config, history = self.agent.repeats, self.history
        if history.step:
            # The last step's results are not in the log yet. Only a likely repeat is worth a commit.
            calls = [call for call in history.step.calls if self._watches(call.name)]
            if not history.repeats.could_reach(config.remind_after, calls):
                return None
            await self.journal.commit()
        if any(map(is_new_request, history.next_step_inputs().values())):
            return None
        counts = {tool: count for tool, count in history.repeats.latest.items() if self._watches(tool)}
        for tool, count in counts.items():
            if count >= config.stop_after:
                raise failed(
                    ev.FAILURE_KIND_REPETITION,
                    f"the model made the same call to {tool} {count} times, with the same result; "
                    "resume the turn, cancel it, or add the tool to repeats.ignore",
                )
        if tools := [tool for tool, count in counts.items() if count == config.remind_after]:
            return (
                f"[You have made the same call to {', '.join(tools)} {config.remind_after} times, with the "
                "same result each time. Use that result, try another way, or say what stops you. "
                f"You will be stopped at {config.stop_after}.]"
            )
        return None

    def _watches(self, tool: str) -> bool:
        return not any(fnmatchcase(tool, pattern) for pattern in self.agent.repeats.ignore)


class WorkspaceInstructions(BuiltinPlugin):
    """Gives the model the workspace's instructions and skills.

    They go in the system prompt, which is stored only when it changes and is never compacted.
    """

    # Read once a run, so that the steps of a run share one prompt.
    _found: WorkspaceContext | None = None

    async def request(self, context: StepContext, plan: RequestPlan) -> RequestPlan:
        if self._found is None:
            read = ReadWorkspace(session_id=context.session_id, tenant=context.tenant)
            reply = await self.tools_client.links.call(ToolsRequest(agent=context.agent, read_workspace=read))
            self._found = reply.workspace
        # The tools service may not know the models' keys.
        notes = map(redact, _sections(self._found, with_skills=SKILL_TOOL in plan.tools))
        return replace(plan, system="\n\n".join(filter(None, (plan.system, *notes))))


def _sections(found: WorkspaceContext, *, with_skills: bool) -> Iterator[str]:
    yield found.instructions
    if found.skills and with_skills:
        yield (
            f"# Skills\n\nWhen a task fits one of these, first load it with {SKILL_TOOL}, and follow it. "
            "Load it again if its text is no longer in the conversation.\n\n"
            + "\n".join(f"- {skill.name}: {skill.description}" for skill in found.skills)
        )
    if found.problems:
        yield "# Workspace files that could not be loaded\n\n" + "\n".join(f"- {p}" for p in found.problems)


class CurrentTime(BuiltinPlugin):
    """Tells the model the time, in a message: in the system prompt it would spoil the provider's cache."""

    name = "Clock"

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | None:
        config, now = self.agent.context, now_ms()
        asked = any(item.kind == ev.INPUT_KIND_REQUEST and not item.goal_round for item in inputs)
        if not asked and now - self.history.time_told_ms < config.time_interval * 1000:
            return None
        return time_note(now, config.time_zone)


class GoalTool(BuiltinPlugin):
    """Lets the model end the session's goal.

    The objective is in the tool's schema, which is in every request and is never compacted.
    """

    name = "GoalKeeper"
    # The tool stays for the turn's final answer, so that the provider's cache still serves that request.
    _used: ev.ToolSchema | None = None

    def tools(self) -> Sequence[ev.ToolSchema]:
        if goal := self.history.goal:
            return [_finish_tool(goal)]
        return [self._used] if self._used else []

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | None:
        if (goal := self.history.goal) is None:
            return None
        for item in inputs:
            if item.goal_round and item.text == goal.objective:
                return (
                    f"[That is the session's goal, and this is round {item.goal_round} of at most "
                    f"{goal.max_rounds}. Carry on from where the work stands. Call {FINISH_TOOL} once the "
                    "goal is met, or if you cannot go on without a person.]"
                )
        return None

    async def answer_call(self, context: StepContext, call: ev.ToolCall) -> ev.ToolResult | None:
        if call.name != FINISH_TOOL:
            return None
        shown = next(tool for tool in self.history.header.tools if tool.name == FINISH_TOOL)
        if (end := _parse_goal_end(call)) is None:
            return ev.ToolResult(status=ev.RESULT_STATUS_INVALID_ARGUMENTS, text=_FINISH_USAGE)
        goal = self.history.goal
        if goal and shown != _finish_tool(goal):
            text = "Not done: the user has replaced that goal. This tool's schema has the new one."
            return ev.ToolResult(status=ev.RESULT_STATUS_ERROR, text=text)
        if goal:
            self.journal.add(goal_end=end)
        self._used = shown
        return ev.ToolResult(status=ev.RESULT_STATUS_OK, text="That goal has ended. Give your final answer.")


def _finish_tool(goal: ev.GoalSet) -> ev.ToolSchema:
    # Not in the tool's own description, which some providers keep to 1,024 characters.
    stated = f"How this goal stands:\n\n{goal.objective}"
    properties = {
        "status": {"type": "string", "enum": list(_GOAL_STATUSES), "description": stated},
        "reason": {"type": "string", "description": "What shows that it is met, or what you need."},
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    encoded = json.dumps(parameters, separators=(",", ":"), ensure_ascii=False).encode()
    return ev.ToolSchema(name=FINISH_TOOL, description=_FINISH_DESCRIPTION, parameters=encoded)


def _parse_goal_end(call: ev.ToolCall) -> ev.GoalEnd | None:
    try:
        arguments = read_json(call.arguments)
    except ValueError:
        return None
    match arguments:
        case {"status": str(status), "reason": str(reason)} if (
            status in _GOAL_STATUSES and reason.strip() and not call.cut_off
        ):
            return ev.GoalEnd(status=_GOAL_STATUSES[status], reason=loggable(reason, MAX_REASON_BYTES))
    return None


@dataclass(frozen=True, slots=True)
class _ReadRequest:
    seq: int
    offset: int
    search: str


class ReadOutputTool(BuiltinPlugin):
    """Lets the model read on in a long result.

    Its tool comes with the session's first excerpt and then stays, so a provider's cache is lost only once.
    """

    def tools(self) -> Sequence[ev.ToolSchema]:
        history = self.history
        if history.conversation.outputs:
            return [_READ_SCHEMA]
        # The last step's end may be on its way to the log.
        results = self.journal.results()
        return [_READ_SCHEMA] if results and result_limit(results, history.header.excerpt_bytes) else []

    async def answer_call(self, context: StepContext, call: ev.ToolCall) -> ev.ToolResult | None:
        if call.name != READ_TOOL:
            return None
        if (read := _parse_read_request(call)) is None:
            return _invalid_arguments(_READ_USAGE)
        event = await self.journal.read(read.seq)
        if event is None or not event.HasField("tool_result"):
            latest = ", ".join(str(output.seq) for output in self.history.conversation.outputs)
            return _invalid_arguments(f"No result has the id {read.seq}. The latest that were cut: {latest}.")
        text = event.tool_result.text
        if read.offset >= len(text):
            return _invalid_arguments(f"That offset is past the end: the result has {len(text)} characters.")
        # Any longer, and the page would itself be cut.
        limit = max(KIB, self.history.header.excerpt_bytes) - _NOTE_BYTES
        found = _matches(text, read, limit) if read.search else _page(text, read.offset, limit)
        return ev.ToolResult(status=ev.RESULT_STATUS_OK, text=found)


def _page(text: str, offset: int, limit: int) -> str:
    page = _start_of(text[offset : offset + limit], limit)
    end = offset + len(page)
    onward = f"Read on from offset {end}." if end < len(text) else "That is the end."
    return f"{page}\n[Characters {offset} to {end} of {len(text)}. {onward}]"


def _matches(text: str, read: _ReadRequest, limit: int) -> str:
    """Each with the part of its line that is near it."""
    pattern = re.compile(re.escape(read.search), re.IGNORECASE)
    found, position = "", read.offset
    while match := pattern.search(text, position):
        earliest, latest = max(0, match.start() - _AROUND_A_MATCH), match.end() + _AROUND_A_MATCH
        start = text.rfind("\n", earliest, match.start()) + 1 or earliest
        line_end = text.find("\n", match.end(), latest)
        line = _start_of(f"{start}: {text[start : latest if line_end < 0 else line_end]}\n", limit)
        if len((found + line).encode()) > limit:
            return f"{found}[There are more. Search on from offset {match.start()}.]"
        found += line
        position = match.end() if line_end < 0 else line_end
    return f"{found}[No more matches. Each line starts with its offset.]" if found else "No match."


def _start_of(text: str, limit: int) -> str:
    return text.encode()[:limit].decode(errors="ignore")


def _parse_read_request(call: ev.ToolCall) -> _ReadRequest | None:
    try:
        given = read_json(call.arguments)
    except ValueError:
        return None
    if call.cut_off or not isinstance(given, dict):
        return None
    # Small models quote numbers, and give null for what they leave out.
    seq, offset, search = str(given.get("id")), str(given.get("offset") or 0), given.get("search") or ""
    if isinstance(search, str) and all(re.fullmatch("[0-9]{1,9}", number) for number in (seq, offset)):
        return _ReadRequest(int(seq), int(offset), search)
    return None


def _invalid_arguments(text: str) -> ev.ToolResult:
    return ev.ToolResult(status=ev.RESULT_STATUS_INVALID_ARGUMENTS, text=text)


def answer_schema(agent: AgentConfig, inputs: Iterable[ev.Input]) -> bytes:
    """The schema of the turn's request, which is among these inputs, or else the agent's."""
    asked = next((item.answer_schema for item in inputs if item.answer_schema), b"")
    if asked or agent.answer_schema is None:
        return asked
    return json.dumps(agent.answer_schema, separators=(",", ":")).encode()
