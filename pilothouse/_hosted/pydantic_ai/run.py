"""Opens a run of the framework at the point that the log has reached, for one step or one call."""

import copy
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic_ai import AgentRun, CallToolsNode, ModelRequestNode, RunContext, UserPromptNode, exceptions
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapperCapability
from pydantic_ai.messages import (
    CapabilityLoadDeltaPart,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.models import Model
from pydantic_ai.usage import RunUsage, UsageLimits
from pydantic_core import PydanticSerializationError, to_json

from pilothouse._hosted.base import Session, TurnFailed
from pilothouse._hosted.host import usage_beyond
from pilothouse._hosted.pydantic_ai import inspection
from pilothouse._hosted.pydantic_ai.inspection import AnyAgent, Capability
from pilothouse._hosted.pydantic_ai.messages import History, dump_parts, load_parts, usage_of
from pilothouse._log.events import add_usage
from pilothouse.errors import one_line
from pilothouse.model import UserText
from pilothouse.v1 import events_pb2 as ev

# The keys of the session's state. The first holds the id of the last turn that has begun.
TURN = "turn"
# What the system prompt functions gave. The framework calls most of them once for a whole conversation.
SYSTEM_PROMPTS = "system_prompts"
# The tools of the turn's first request, and all that the session has had. It tells the model of changes.
FIRST_TOOLS, OFFERED_TOOLS = "first_tools", "offered_tools"
# Before a name, for messages that were enqueued and that no request has had yet.
ENQUEUED = "enqueued."
# The same for capabilities that code has loaded or unloaded.
LOADS = "loads."

# What the framework tells its model in these cases. It does not export them.
SKIPPED_TOOL = "Tool not executed - a final result was already processed."
SKIPPED_OUTPUT = "Output tool not used - a final result was already processed."
RETRY_WINS = "Output not used as the final result - addressing tool retries from this round first."

_FAILURES: Sequence[tuple[type[Exception], ev.FailureKind.ValueType, str]] = (
    (exceptions.OutputRetriesExceeded, ev.FAILURE_KIND_INVALID_ANSWER, "resume to try again"),
    (exceptions.ToolRetriesExceeded, ev.FAILURE_KIND_REPETITION, "resume to let the model try again"),
    (exceptions.ContentFilterError, ev.FAILURE_KIND_REFUSAL, "cancel the turn and ask in other words"),
    (exceptions.OutputTokenLimitExceeded, ev.FAILURE_KIND_OVERSIZED, "raise max_tokens, then resume"),
    (exceptions.ModelFeatureUnsupportedError, ev.FAILURE_KIND_CONFIG, "change the agent, then resume"),
    (exceptions.RunCancelled, ev.FAILURE_KIND_PLUGIN, "resume to go on, or cancel the turn"),
)

# Most of a history. Other kinds may have slots.
_PLAIN_KINDS = {ModelRequest, ModelResponse, UserPromptPart, TextPart, ToolCallPart, ToolReturnPart}

# The id of the run whose `before_run` hooks were called in an earlier step.
_begun: ContextVar[str | None] = ContextVar("pilothouse_begun", default=None)


@dataclass
class _OncePerTurn(WrapperCapability[Any]):
    async def before_run(self, ctx: RunContext[Any]) -> None:
        if ctx.run_id != _begun.get():
            await super().before_run(ctx)


def _once_per_turn(capability: Capability) -> Capability:
    return _OncePerTurn(capability) if "before_run" in inspection.users_hooks(capability) else capability


class Innermost(AbstractCapability[Any]):
    """Comes between the agent's own capabilities and the framework."""

    context: RunContext[Any]

    def __init__(self) -> None:
        super().__init__()
        # What the agent's own model has used in this run.
        self.usage = RunUsage()

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: RunContext[Any]) -> Capability:
        # In case a `wrap_run` hook answers by itself.
        self.context = ctx
        return self

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self.context = ctx


@dataclass
class Run:
    agent: AnyAgent
    session: Session
    history: History
    framework: AgentRun[Any, Any]
    context: RunContext[Any]
    # The agent's own hooks may change messages in place, so it gets copies of the history's.
    earlier_turns: list[ModelMessage]
    this_turn: list[ModelMessage]

    def system_prompts(self) -> list[ModelRequestPart]:
        start = self.framework.next_node
        assert isinstance(start, UserPromptNode)
        return [
            *map(SystemPromptPart, start.system_prompts),
            *load_parts(self.session.state.get(SYSTEM_PROMPTS)),
        ]

    def restore(
        self, prompts: list[ModelRequestPart], parts: Sequence[ModelRequestPart] = ()
    ) -> ModelRequest:
        """Puts the run where the log is. Returns the next request, of which `parts` are known."""
        state, deps, kept = self.framework.ctx.state, self.framework.ctx.deps, self.session.state
        for message in self.this_turn:
            message.run_id = state.run_id
        *messages, request = with_prompts(
            [*self.earlier_turns, *self.this_turn, ModelRequest(parts)], prompts
        )
        state.message_history[:] = messages
        deps.new_message_index = len(self.earlier_turns)
        steps = _steps([*self.this_turn, request])
        state.run_step = state.usage.requests = len(steps)
        state.usage.tool_calls = sum(_outcome(part) == "success" for step in steps for part in step)
        outputs = set(self.context.output_tools)
        state.output_retries_used = sum(
            bool(_attempt(part)) and getattr(part, "tool_name", None) in {None, *outputs}
            for step in steps
            for part in step
        )
        # The framework takes the counts over from the context of the step before.
        deps.tool_manager.ctx = replace(self.context, retries=_tool_retries(steps), run_step=-1)
        deps.offered_tool_names.update(cast(list[str], kept.get(OFFERED_TOOLS, [])))
        if kept.get(TURN) == self.session.turn_id and FIRST_TOOLS in kept:
            deps.established_tool_names = set(cast(list[str], kept[FIRST_TOOLS]))
        assert isinstance(request, ModelRequest)
        return request

    async def handle(self, parts: Sequence[ModelResponsePart], results: Any = None) -> list[ModelRequestPart]:
        """Lets the framework handle only these parts of its last response. Returns what answers them."""
        history = self.framework.ctx.state.message_history
        assert isinstance(history[-1], ModelResponse)
        history[-1] = response = replace(history[-1], parts=parts)
        after = await self.framework.next(CallToolsNode(response, tool_call_results=results))
        if isinstance(after, ModelRequestNode):
            return list(after.request.parts)
        return last_parts(self.framework.all_messages())

    def keep_enqueued(self, name: str) -> None:
        """For the next step. Raises TurnFailed."""
        kept: list[Any] = []
        for pending in self.framework.pending_messages:
            requests = [message for message in pending.messages if isinstance(message, ModelRequest)]
            if len(requests) < len(pending.messages):
                cause = "the agent enqueued a ModelResponse, which cannot be hosted"
                raise TurnFailed(ev.FAILURE_KIND_CONFIG, f"{cause}; enqueue only what the model is to read")
            parts = dump_parts([part for request in requests for part in request.parts])
            kept.append({"parts": parts, "priority": pending.priority, "placement": pending.placement})
        if kept:
            self.session.state[ENQUEUED + name] = kept
        # Nothing public lists these.
        records = cast(Any, self.framework.pending_messages).pop_capability_loads()
        if loads := [each for each in records if isinstance(each, CapabilityLoadDeltaPart)]:
            self.session.state[LOADS + name] = dump_parts(loads)


def last_parts(messages: Sequence[ModelMessage]) -> list[ModelRequestPart]:
    """Those after the last response."""
    parts: list[ModelRequestPart] = []
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            break
        parts[:0] = message.parts
    return parts


def with_prompts(messages: list[ModelMessage], prompts: list[ModelRequestPart]) -> list[ModelMessage]:
    first, *rest = messages
    if isinstance(first, ModelRequest):
        return [replace(first, parts=[*prompts, *first.parts]), *rest]
    return [ModelRequest(prompts), *messages] if prompts else messages


def _steps(turn: Sequence[ModelMessage]) -> list[list[ModelRequestPart]]:
    """For each response, what it was answered with."""
    steps: list[list[ModelRequestPart]] = []
    for message in turn:
        if isinstance(message, ModelResponse):
            steps.append([])
        elif steps:
            steps[-1] += message.parts
    return steps


def _outcome(part: ModelRequestPart) -> str:
    return part.outcome if isinstance(part, ToolReturnPart) else ""


def _attempt(part: ModelRequestPart) -> int:
    """Which retry the part asks for, if it counts as one."""
    return getattr(getattr(part, "retry", None), "attempt", None) or 0


def _tool_retries(steps: Sequence[Sequence[ModelRequestPart]]) -> dict[str, int]:
    retries: dict[str, int] = {}
    for step in steps:
        results = [part for part in step if isinstance(part, ToolReturnPart)]
        retries |= {part.tool_name: 0 for part in results if part.outcome == "success"}
        retries |= {part.tool_name: _attempt(part) for part in results if _attempt(part)}
    return {name: count for name, count in retries.items() if count}


def _copy(value: Any) -> Any:
    """Several times faster than `copy.copy`, which matters since each run copies the whole history."""
    kind = type(value)
    if kind not in _PLAIN_KINDS:
        return copy.copy(value)
    copied: Any = object.__new__(kind)
    copied.__dict__ = value.__dict__.copy()
    return copied


def _copies(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    copied = [*map(_copy, messages)]
    for message in copied:
        message.parts = [*map(_copy, message.parts)]
    return copied


def answer_text(output: object, *, is_typed: bool) -> str:
    """Raises TurnFailed."""
    try:
        return output if isinstance(output, str) and not is_typed else to_json(output, by_alias=True).decode()
    except PydanticSerializationError as error:
        cause = f"the agent's output is a {type(output).__name__}, which cannot be given as JSON"
        raise TurnFailed(ev.FAILURE_KIND_CONFIG, f"{cause}; return text or a Pydantic model") from error


@contextmanager
def _as_turn_failures() -> Iterator[None]:
    try:
        yield
    except exceptions.AgentRunError as error:
        for kind, failure, way_out in _FAILURES:
            if isinstance(error, kind):
                cause = error.message.partition(". ")[0].rstrip(".")
                last = f" (last: {one_line(error.__cause__)})" if error.__cause__ else ""
                raise TurnFailed(failure, f"{cause}{last}; {way_out}") from error
        raise


def _history(session: Session) -> History:
    # A call's last message is not in the conversation yet.
    kept: History = session.cache.setdefault("pydantic_ai", History())
    if len(kept.positions) >= len(session.messages):
        kept = History()
    return kept.read(session.messages[:-1]).copy().read(session.messages)


class Runs:
    def __init__(self, agent: AnyAgent, stand_in: Model | None) -> None:
        """`stand_in` is for an agent that has no model of its own to run with."""
        self._agent, self._stand_in = agent, stand_in
        root = agent.root_capability
        self._has_functions = "for_run" in inspection.users_hooks(root)
        self._wrapped = None
        if "before_run" in inspection.users_hooks(root):
            self._wrapped = [each.visit_and_replace(_once_per_turn) or each for each in root.capabilities]

    @asynccontextmanager
    async def open(self, session: Session, ours: Innermost) -> AsyncIterator[Run]:
        """Raises TurnFailed. To leave before the run has ended calls no `after_run` or error hook."""
        agent, history = self._agent, _history(session)
        starts = history.positions[session.turn_start : session.turn_start + 1] or [len(history.messages)]
        messages = _copies(history.messages)
        earlier, this_turn = messages[: starts[0]], messages[starts[0] :]
        has_begun = session.state.get(TURN) == session.turn_id
        token = _begun.set(session.turn_id if has_begun else None)
        wrapped = agent.override(capabilities=self._wrapped) if self._wrapped else nullcontext()
        usage = RunUsage(input_tokens=session.usage.input_tokens, output_tokens=session.usage.output_tokens)
        try:
            with wrapped, _as_turn_failures():
                async with agent.iter(
                    _prompt(session),
                    # It reads from them which tools have been found and which capabilities loaded.
                    message_history=messages if has_begun else earlier,
                    model=self._stand_in,
                    deps=session.deps,
                    conversation_id=session.session_id,
                    run_id=session.turn_id,
                    user_id=session.user or None,
                    usage=usage,
                    # The agent's limit on steps and its budgets take their place.
                    usage_limits=UsageLimits(request_limit=None),
                    capabilities=[ours],
                    infer_name=False,
                ) as run:
                    # It would print, and ask the network for a newer version.
                    run.ctx.deps.display_banner = None
                    if self._has_functions:
                        refuse_while_running(inspection.check_capabilities, run.ctx.deps.root_capability)
                    yield Run(agent, session, history, run, ours.context, earlier, this_turn)
        finally:
            _begun.reset(token)
            # The rest is from agents that were given `ctx.usage`.
            add_usage(session.spent, usage_beyond(usage_of(usage), session.usage, usage_of(ours.usage)))


def refuse_while_running(check: Any, found: object) -> None:
    """For what a function gives, which cannot be refused at start."""
    try:
        check(found)
    except ValueError as error:
        raise TurnFailed(ev.FAILURE_KIND_CONFIG, str(error)) from None


def _prompt(session: Session) -> str | Sequence[UserContent]:
    asked = [each for each in session.messages[session.turn_start :][:1] if isinstance(each, UserText)]
    parts = History().read(asked).parts
    return parts[0].content if parts and isinstance(parts[0], UserPromptPart) else ""
