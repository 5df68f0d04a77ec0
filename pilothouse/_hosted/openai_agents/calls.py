"""Reviews and runs one call. A function tool goes through an SDK run whose model makes just that call."""

import copy
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast, get_type_hints

from agents import (
    AgentHooks,
    AgentsException,
    FunctionTool,
    FunctionToolResult,
    Model,
    ModelBehaviorError,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunResult,
    Tool,
    ToolErrorFormatter,
    ToolErrorFormatterArgs,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailTripwireTriggered,
    ToolOriginType,
    ToolOutputGuardrail,
    ToolOutputGuardrailTripwireTriggered,
    ToolsToFinalOutputResult,
    ToolTimeoutError,
    Usage,
    function_tool,
)
from agents.tool import (
    default_tool_error_function,
    default_tool_timeout_error_message,
    get_function_tool_origin,
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from pilothouse._common.redaction import redact_record
from pilothouse._common.schemas.checking import schema_of
from pilothouse._common.sendable import is_json_object
from pilothouse._hosted.base import CallLost, TurnFailed
from pilothouse._hosted.host import usage_beyond
from pilothouse._hosted.openai_agents.answers import keep_output
from pilothouse._hosted.openai_agents.graph import (
    NO_NESTED_APPROVAL,
    AgentGraph,
    AnyAgent,
    AnyHandoff,
    function_tools,
    is_enabled,
    namespace_of,
    overrides,
    resolved,
    servers_in,
)
from pilothouse._hosted.openai_agents.items import add_data, result_of
from pilothouse._hosted.openai_agents.model import ResolvedAgent
from pilothouse._hosted.openai_agents.servers import (
    has_gone,
    is_disconnection,
    is_timeout,
    may_have_run,
    reported_errors,
)
from pilothouse._hosted.openai_agents.usage import counting, logged_usage
from pilothouse._log.events import add_usage
from pilothouse.errors import one_line
from pilothouse.v1 import events_pb2 as ev

log = logging.getLogger(__name__)
log.addFilter(redact_record)

Guardrail = TypeVar("Guardrail", ToolInputGuardrail[Any], ToolOutputGuardrail[Any])


async def enabled_tools(agent: AnyAgent, context: RunContextWrapper[Any]) -> list[Tool]:
    try:
        return await agent.get_all_tools(context)
    except Exception as error:
        if agent.mcp_servers and is_disconnection(error):
            raise CallLost(
                f"an MCP server of {agent.name} did not list its tools: {one_line(error)}"
            ) from error
        raise


async def tool_named(agent: AnyAgent, name: str, context: RunContextWrapper[Any]) -> FunctionTool | None:
    tool = function_tools(agent.tools).get(name)
    if tool is None or _mcp_server_of(tool) or overrides(agent, "get_all_tools"):
        return function_tools(await enabled_tools(agent, context)).get(name)
    # So that no server is asked for its list.
    return tool if await is_enabled(tool, agent, context) else None


@dataclass
class ToolRun:
    agent: AnyAgent
    tool: FunctionTool
    call: ev.ToolCall
    context: RunContextWrapper[Any]

    async def check_servers(self) -> None:
        """Raises CallLost before the call starts, since afterwards its outcome would be unknown."""
        servers = servers_in(self.tool)
        if _mcp_server_of(self.tool):
            # The others have just listed their tools.
            servers += [each for each in self.agent.mcp_servers if getattr(each, "cache_tools_list", False)]
        for server in servers:
            if await has_gone(server):
                raise CallLost(f"the MCP server {server.name} has gone away")

    async def needs_approval(self) -> bool:
        """The SDK asks a function only about arguments that validation leaves as they are."""
        if isinstance(self.tool.needs_approval, bool):
            return self.tool.needs_approval
        tool = self._copy()
        # Guardrails come after the approval, and before the hooks and the tool.
        stop = ToolInputGuardrail[Any](lambda _: ToolGuardrailFunctionOutput.reject_content("reviewed"))
        tool.tool_input_guardrails = [stop]
        run, _ = await self._run(tool)
        return bool(run.interruptions)

    async def result(self, spent: ev.Usage) -> ev.ToolResult:
        """Raises TurnFailed for whatever would end the SDK's run."""
        before, seen = logged_usage(self.context.usage), ev.Usage()
        try:
            with counting(seen):
                return await self._result()
        finally:
            # An agent that is used as a tool adds to the context's usage, even if its model makes no spans.
            add_usage(spent, seen)
            add_usage(spent, usage_beyond(logged_usage(self.context.usage), before, seen))

    async def _result(self) -> ev.ToolResult:
        name, tool, errors, reported = self.call.name, self._copy(), list[Exception](), set[str]()
        tool.needs_approval = False
        formatter = _collect_errors(tool, self.call.call_id, errors)
        token = reported_errors.set(reported)
        try:
            run, results = await self._run(tool, formatter)
        except (ToolInputGuardrailTripwireTriggered, ToolOutputGuardrailTripwireTriggered) as tripped:
            when = "before" if isinstance(tripped, ToolInputGuardrailTripwireTriggered) else "after"
            cause = f"the guardrail {tripped.guardrail.get_name()} tripped {when} {name} ran"
            raise turn_failed(cause) from None
        except AgentsException as error:
            self._check_not_lost(errors)
            raise turn_failed(f"the tool {name} failed with {one_line(error)}") from error
        finally:
            reported_errors.reset(token)
        self._check_not_lost(errors)
        for handled in errors:
            # The SDK tells the model nothing of it, and reports it only to its tracing.
            log.warning("the tool %s failed", name, exc_info=handled)
        if run.interruptions:
            asked = run.interruptions[0].tool_name
            message = f"the agent in {name} stopped for an approval of {asked}; {NO_NESTED_APPROVAL}"
            raise TurnFailed(ev.FAILURE_KIND_CONFIG, message)
        item = cast(Any, results[0].run_item)
        result = result_of(item.raw_item["output"], _status(errors))
        if self.call.call_id in reported:
            result.status = ev.RESULT_STATUS_ERROR
        elif tool.timeout_seconds and result.text == _timeout_message(tool):
            result.status = ev.RESULT_STATUS_TIMED_OUT
        if item.custom_data:
            add_data(result, custom_data=item.custom_data)
        keep_output(result, results[0].output, self.agent)
        return result

    async def refusal(self, *, for_approver: bool = False) -> ev.ToolResult | None:
        """For arguments that the tool would not take. Raises TurnFailed if the tool handles no errors."""
        tool, arguments = self.tool, self.call.arguments.decode(errors="replace")
        context = ToolContext(
            self.context.context,
            self.context.usage,
            tool.name,
            self.call.call_id,
            arguments,
            agent=self.agent,
        )
        try:
            await _validate(tool, context, by_schema=for_approver)
        except Exception as error:
            if (on_failure := resolve_function_tool_failure_error_function(tool)) is None:
                raise turn_failed(f"the call of {self.call.name} failed with {one_line(error)}") from error
            return result_of(await resolved(on_failure(context, error)), ev.RESULT_STATUS_INVALID_ARGUMENTS)
        return None

    def _check_not_lost(self, errors: list[Exception]) -> None:
        if not errors:
            return
        error = errors[0]
        if (server := _mcp_server_of(self.tool)) and may_have_run(error):
            cause = f"the MCP server {server} did not answer"
        elif servers_in(self.tool) and is_disconnection(error):
            cause = f"the agent in {self.call.name} lost an MCP server"
        else:
            return
        # A slow call must not cut off those of other sessions.
        raise CallLost(f"{cause}: {one_line(error)}", reconnect=not is_timeout(error))

    def _copy(self) -> FunctionTool:
        tool = copy.copy(self.tool)
        tool.is_enabled, tool.defer_loading = True, False
        tool.tool_input_guardrails = [self._for_agent(each) for each in tool.tool_input_guardrails or ()]
        tool.tool_output_guardrails = [self._for_agent(each) for each in tool.tool_output_guardrails or ()]
        return tool

    def _for_agent(self, guardrail: Guardrail) -> Guardrail:
        """It gets the user's agent, and not the one that stands in for it."""

        async def check(data: Any) -> ToolGuardrailFunctionOutput:
            data.agent = data.context.agent = self.agent
            return await guardrail.run(data)

        return replace(guardrail, guardrail_function=check, name=guardrail.get_name())

    async def _run(
        self, tool: FunctionTool, formatter: ToolErrorFormatter | None = None
    ) -> tuple[RunResult, list[FunctionToolResult]]:
        results: list[FunctionToolResult] = []

        def stop(_: RunContextWrapper[Any], given: list[FunctionToolResult]) -> ToolsToFinalOutputResult:
            results.extend(given)
            return ToolsToFinalOutputResult(is_final_output=True, final_output="")

        call = ResponseFunctionToolCall(
            type="function_call",
            # Unlike the provider's id, this one is unique and the same on every attempt.
            call_id=self.call.call_id,
            name=tool.name,
            namespace=namespace_of(tool),
            arguments=self.call.arguments.decode(errors="replace"),
        )
        # An agent that is used as a tool inherits the run's config, so the model is set here and not there.
        agent = ResolvedAgent(
            self.agent.name,
            model=_CallingModel(call),
            tools=[tool],
            tool_use_behavior=stop,
            hooks=_ToolHooks(self.agent, self.tool, self.context.turn_input),
        )
        config = RunConfig(tracing_disabled=True, tool_error_formatter=formatter)
        run = await Runner.run(agent, [], context=self.context, run_config=config)
        return run, results


async def run_handoff(
    graph: AgentGraph,
    source: AnyAgent,
    transfer: AnyHandoff,
    call: ev.ToolCall,
    context: RunContextWrapper[Any],
) -> tuple[ev.ToolResult, str | None]:
    """With the key of the agent that takes over, if one does."""
    try:
        target = await transfer.on_invoke_handoff(context, call.arguments.decode(errors="replace"))
    except Exception as error:
        if transfer.failure_error_function is None:
            raise turn_failed(f"the handoff {call.name} failed with {one_line(error)}") from error
        return result_of(
            await resolved(transfer.failure_error_function(context, error)), _status([error])
        ), None
    if (key := graph.key_of(target)) is None:
        raise TurnFailed(
            ev.FAILURE_KIND_CONFIG,
            f"the handoff {call.name} returned the agent {target.name!r}, which could not be found after a "
            "restart; make that agent once, and add handoff(that_agent, is_enabled=False)",
        )
    if source.hooks:
        try:
            await source.hooks.on_handoff(context, agent=target, source=source)
        except Exception as error:
            raise turn_failed(
                f"the hook on_handoff of {source.name} failed with {one_line(error)}"
            ) from error
    result = result_of(transfer.get_transfer_message(target), ev.RESULT_STATUS_OK)
    add_data(result, **{"from": graph.key_of(source), "to": key})
    return result, key


def _mcp_server_of(tool: FunctionTool) -> str:
    origin = get_function_tool_origin(tool)
    return str(origin.mcp_server_name) if origin and origin.type == ToolOriginType.MCP else ""


def turn_failed(cause: str) -> TurnFailed:
    return TurnFailed(
        ev.FAILURE_KIND_PLUGIN, f"{cause.rstrip('.')}; resume to tell the model, or cancel the turn"
    )


async def _validate(tool: FunctionTool, context: ToolContext[Any], *, by_schema: bool) -> None:
    """Only a decorated function can be asked. Another tool may take more than its schema says."""
    arguments, invalid = context.tool_arguments.strip() or "{}", f"Invalid JSON input for tool {tool.name}"
    if not is_json_object(arguments):
        raise ModelBehaviorError(invalid)
    function = getattr(tool, "__wrapped__", None)
    if inspect.isroutine(function) and (validator := _validator_of(function, tool.strict_json_schema)):
        await validator.on_invoke_tool(context, arguments)
    elif by_schema:
        # A strict schema requires even the properties that have defaults.
        schema = (
            {**tool.params_json_schema, "required": []}
            if tool.strict_json_schema
            else tool.params_json_schema
        )
        if problem := await schema_of(schema, "ignored").misfit(arguments.encode(), ""):
            raise ModelBehaviorError(f"{invalid}: {problem}")


@functools.lru_cache(maxsize=1024)
def _validator_of(function: Callable[..., Any], strict: bool) -> FunctionTool | None:
    """A tool that takes the same arguments, and does nothing."""

    async def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    try:
        nothing.__annotations__ = get_type_hints(function, include_extras=True)
        cast(Any, nothing).__signature__ = inspect.signature(function)
        return function_tool(nothing, strict_mode=strict, failure_error_function=None)
    except Exception:
        return None


def _collect_errors(tool: FunctionTool, call_id: str, errors: list[Exception]) -> ToolErrorFormatter | None:
    """The SDK turns an error into a result like any other. The log tells the two apart."""
    on_failure, on_timeout = resolve_function_tool_failure_error_function(tool), tool.timeout_error_function

    def failed(context: RunContextWrapper[Any], error: Exception) -> Any:
        errors.append(error)
        return on_failure and on_failure(context, error)

    def timed_out(context: RunContextWrapper[Any], error: Exception) -> Any:
        errors.append(error)
        return on_timeout and on_timeout(context, error)

    def worded(given: ToolErrorFormatterArgs[Any]) -> None:
        if given.call_id == call_id and given.error:
            errors.append(given.error)

    if on_timeout:
        tool.timeout_error_function = timed_out
    # Only the SDK's own wording is exempt from an output schema, so the default handler must stay.
    if tool.output_json_schema is not None and on_failure is default_tool_error_function:
        return worded
    set_function_tool_failure_error_function(tool, failed)
    return None


def _timeout_message(tool: FunctionTool) -> str:
    return default_tool_timeout_error_message(tool_name=tool.name, timeout_seconds=tool.timeout_seconds or 0)


def _status(errors: list[Exception]) -> ev.ResultStatus.ValueType:
    match errors:
        case []:
            return ev.RESULT_STATUS_OK
        case [*_, ToolTimeoutError()]:
            return ev.RESULT_STATUS_TIMED_OUT
        case [ModelBehaviorError(message=message)] if message.startswith("Invalid JSON input for tool"):
            return ev.RESULT_STATUS_INVALID_ARGUMENTS
    return ev.RESULT_STATUS_ERROR


class _CallingModel(Model):
    def __init__(self, call: ResponseFunctionToolCall) -> None:
        self._call = call

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return ModelResponse([self._call], Usage(), None)

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        raise NotImplementedError


class _ToolHooks(AgentHooks[Any]):
    """Passes on the hooks that belong to a call, with the user's agent and tool in place of the copies."""

    def __init__(self, agent: AnyAgent, tool: FunctionTool, turn_input: list[Any]) -> None:
        self._agent, self._tool, self._turn_input = agent, tool, turn_input

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: AnyAgent, response: ModelResponse
    ) -> None:
        """As the run's input, the whole conversation would be copied several times over."""
        context.turn_input = self._turn_input

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: AnyAgent, tool: Tool) -> None:
        if isinstance(context, ToolContext):
            context.agent = self._agent
        if self._agent.hooks:
            await self._agent.hooks.on_tool_start(context, self._agent, self._tool)

    async def on_tool_end(
        self, context: RunContextWrapper[Any], agent: AnyAgent, tool: Tool, result: object
    ) -> None:
        if self._agent.hooks:
            await self._agent.hooks.on_tool_end(context, self._agent, self._tool, result)
