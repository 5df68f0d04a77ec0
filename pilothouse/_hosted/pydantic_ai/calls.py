"""Validates or runs one tool call, with the framework's hooks, events and wording."""

import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    Tool,
    ToolApproved,
    ToolDenied,
)
from pydantic_ai.capabilities import ValidatedToolArgs, WrapToolExecuteHandler
from pydantic_ai.exceptions import ApprovalRequired, ToolFailedError, ToolRetryError
from pydantic_ai.messages import ModelRequestPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.tool_manager import ValidatedToolCall
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import ApprovalRequiredToolset
from pydantic_core import to_json

from pilothouse._hosted.base import CallLost, CallReview, Session, TurnFailed
from pilothouse._hosted.pydantic_ai import inspection, text_output
from pilothouse._hosted.pydantic_ai.messages import add_data, data_of, result_of, text_result
from pilothouse._hosted.pydantic_ai.run import (
    SKIPPED_OUTPUT,
    SKIPPED_TOOL,
    Innermost,
    Run,
    Runs,
    answer_text,
)
from pilothouse.errors import one_line
from pilothouse.model import AssistantReply
from pilothouse.v1 import events_pb2 as ev

# The notes in a result's data: why the call needs an approval, and the turn's answer if the call gave it.
NEEDS_APPROVAL, ANSWER = "needs_approval", "answer"
# In the session's state: the turn and the step in which a call gave the answer.
_ANSWERED = "answered"
# MCP's codes, and the names of its transports' errors.
_CLOSED = {-32000, "ClosedResourceError", "BrokenResourceError", "EndOfStream", "TransportError"}
_TIMED_OUT = {-32001, 408, "TimeoutError", "TimeoutException"}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _causes(inner)
        error = error.__cause__


def lost_connection(error: BaseException) -> CallLost | None:
    """The framework words a broken MCP connection as a retry, which would carry the call out twice."""
    causes = list(_causes(error))
    frames = (frame for each in causes for frame, _ in traceback.walk_tb(each.__traceback__))
    if any(frame.f_globals.get("__name__") == "pydantic_ai.mcp" for frame in frames):
        for each in causes:
            code = getattr(getattr(each, "error", None), "code", None)
            signs = {code if isinstance(code, int) else 0, *(kind.__name__ for kind in type(each).__mro__)}
            if signs & (_CLOSED | _TIMED_OUT):
                # After a timeout, other sessions' calls may still be using the connection.
                cause = f"its MCP server did not answer: {one_line(each)}"
                return CallLost(cause, reconnect=not signs & _TIMED_OUT)
    return None


class _Watcher(Innermost):
    """Notes what the agent's own hooks and handlers may hide or leave open."""

    lost: CallLost | None = None
    deferred: DeferredToolRequests | None = None

    async def on_tool_execute_error(self, ctx: RunContext[Any], *, error: Exception, **_: Any) -> Any:
        self.lost = self.lost or lost_connection(error)
        raise error

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        try:
            return await handler(args)
        except Exception as error:
            self.lost = self.lost or lost_connection(error)
            raise

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        self.deferred = requests
        # Left open, they would end the run. These results are never used.
        return DeferredToolResults(
            approvals={call.tool_call_id: ToolDenied() for call in requests.approvals},
            calls={call.tool_call_id: None for call in requests.calls},
        )


def _restore(run: Run, call: ev.ToolCall) -> ToolCallPart:
    _, call_id = run.history.calls.get(call.call_id, (call.name, call.provider_id))
    response = run.history.last_response
    made = next((part for part in response.tool_calls if part.tool_call_id == call_id), None)
    part = replace(made or ToolCallPart(call.name, None, call_id), args=call.arguments.decode())
    run.restore(run.system_prompts())
    return part


def refusal_of(validated: ValidatedToolCall[Any]) -> ev.ToolResult | None:
    match validated.validation_error:
        case ToolRetryError(tool_retry=ToolReturnPart() as part) | ToolFailedError(tool_failed=part):
            return result_of(part)
    return None


def _reason(metadata: object) -> str | bool:
    return to_json(metadata, fallback=repr).decode() if metadata else True


def _wants_approval(validated: ValidatedToolCall[Any]) -> str | bool:
    """As far as it shows without running the call."""
    if isinstance(validated.deferral, ApprovalRequired):
        return _reason(validated.deferral.metadata)
    tool: Any = validated.tool
    if tool.tool_def.kind == "unapproved":
        return True
    while (source := getattr(tool, "source_tool", None)) is not None:
        toolset, tool = tool.source_toolset, source
        if isinstance(toolset, ApprovalRequiredToolset):
            return toolset.approval_required_func(
                validated.ctx, tool.tool_def, validated.validated_args or {}
            )
    return False


def _repeats(session: Session) -> dict[str, str | bool]:
    """By `call_id`, why each call that was made again needs an approval."""
    reply = session.messages[-1]
    assert isinstance(reply, AssistantReply)
    return dict(zip((call.call_id for call in reply.calls), data_of(reply).get("reasons", ()), strict=False))


def _skipped(run: Run, part: ToolCallPart, kind: str) -> ev.ToolResult | None:
    """Set if an earlier call of the step gave the answer, and the end strategy leaves this one out."""
    strategy, session = run.agent.end_strategy, run.session
    if session.state.get(_ANSWERED) != [session.turn_id, session.step]:
        return None
    if kind == "output" and strategy != "exhaustive":
        text = SKIPPED_OUTPUT
    elif kind == "unapproved" or strategy == "early":
        text = SKIPPED_TOOL
    else:
        return None
    return result_of(ToolReturnPart(part.tool_name, text, part.tool_call_id, outcome="skipped"))


def needs_no_review(plain_tools: Mapping[str, Tool[Any]], session: Session, call: ev.ToolCall) -> bool:
    """It spares most calls a run of the framework, which words errors and runs the agent's hooks."""
    has_answer = session.state.get(_ANSWERED) == [session.turn_id, session.step]
    if call.name not in plain_tools or has_answer or _repeats(session):
        return False
    try:
        plain_tools[call.name].function_schema.validator.validate_json(call.arguments or b"{}")
    except Exception:
        return False
    return True


async def review(runs: Runs, session: Session, call: ev.ToolCall, *, approved: bool) -> CallReview:
    if text_output.is_its_call(session):
        invalid = ev.ToolResult(status=ev.RESULT_STATUS_INVALID_ARGUMENTS, text="`text` must be a string.")
        return CallReview(refusal=invalid if text_output.text_in_call(call) is None else None)
    async with runs.open(session, Innermost()) as run:
        part = _restore(run, call)
        state, deps = run.framework.ctx.state, run.framework.ctx.deps
        context = replace(
            run.context,
            run_step=state.run_step,
            retry=state.output_retries_used,
            max_retries=deps.tool_manager.default_max_retries,
        )
        tools = deps.tool_manager = await deps.tool_manager.for_run_step(context)
        definition = tools.get_tool_def(part.tool_name)
        kind = definition.kind if definition else ""
        if skipped := _skipped(run, part, kind):
            return CallReview(refusal=skipped)
        if kind == "output":
            return CallReview()
        validated = await tools.validate_tool_call(part, approved=approved)
        if refusal := refusal_of(validated):
            return CallReview(refusal=refusal)
        if approved:
            return CallReview()
        if reason := _repeats(session).get(call.call_id):
            return CallReview(ask=reason)
        # The agent's own handler decides first, as the call runs.
        has_handler = "handle_deferred_tool_calls" in inspection.users_hooks(deps.root_capability)
        return CallReview(ask=not has_handler and _wants_approval(validated))


async def run_once(
    runs: Runs, session: Session, call: ev.ToolCall, *, approved: bool, is_typed: bool
) -> ev.ToolResult:
    if text_output.is_its_call(session):
        return await _run_on_text(runs, session, call, is_typed=is_typed)
    watcher = _Watcher()
    async with runs.open(session, watcher) as run:
        part, framework = _restore(run, call), run.framework
        try:
            returned, *more = await run.handle(
                [part], {part.tool_call_id: ToolApproved()} if approved else None
            )
        finally:
            if watcher.lost:
                raise watcher.lost
        # No later step could wait for it.
        for work in run.context.in_flight.live():
            if work.on_end == "drain":
                await work.wait()
        assert isinstance(returned, ToolReturnPart)
        more += _take_enqueued_prompts(run)
        run.keep_enqueued(call.call_id)
        definition = framework.ctx.deps.tool_manager.get_tool_def(part.tool_name)
    # Only now have the `after_run` hooks had their say.
    if watcher.deferred:
        result = _deferred(watcher.deferred, call, may_ask=not (approved or _repeats(session)))
    elif framework.result is None or session.state.get(_ANSWERED) == [session.turn_id, session.step]:
        result = result_of(returned, more)
    else:
        answer = answer_text(framework.result.output, is_typed=is_typed)
        result = result_of(returned, more, answer if definition and definition.kind == "output" else None)
        add_data(result, **{ANSWER: answer})
        session.state[_ANSWERED] = [session.turn_id, session.step]
    return result


async def _run_on_text(runs: Runs, session: Session, call: ev.ToolCall, *, is_typed: bool) -> ev.ToolResult:
    async with runs.open(session, Innermost()) as run:
        feedback = await text_output.process(run, call)
        run.keep_enqueued(call.call_id)
    if run.framework.result is None:
        return text_result(None, feedback)
    result = text_result(answer := answer_text(run.framework.result.output, is_typed=is_typed), [])
    add_data(result, **{ANSWER: answer})
    return result


def _take_enqueued_prompts(run: Run) -> list[ModelRequestPart]:
    """The framework puts what a tool enqueues for the next request right after that tool's result."""
    taken: list[ModelRequestPart] = []
    for pending in list(run.framework.pending_messages):
        parts = [part for message in pending.messages for part in message.parts]
        prompts = [part for part in parts if isinstance(part, UserPromptPart)]
        if (pending.priority, pending.placement, parts) == ("asap", "append", prompts):
            run.framework.pending_messages.remove(pending)
            taken += prompts
    return taken


def _deferred(requests: DeferredToolRequests, call: ev.ToolCall, *, may_ask: bool) -> ev.ToolResult:
    if requests.calls:
        cause = f"the tool {call.name} raised CallDeferred, which cannot be hosted"
        raise TurnFailed(ev.FAILURE_KIND_CONFIG, f"{cause}; {inspection.EXTERNAL_TOOLS}")
    if not may_ask:
        cause = f"the tool {call.name} raised ApprovalRequired again"
        raise TurnFailed(ev.FAILURE_KIND_CONFIG, f"{cause}; have it check ctx.tool_call_approved")
    result = ev.ToolResult(status=ev.RESULT_STATUS_NOT_STARTED, text="Not run yet: it needs an approval.")
    add_data(result, **{NEEDS_APPROVAL: _reason(next(iter(requests.metadata.values()), None))})
    return result
