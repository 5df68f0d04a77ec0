"""An agent's final output: from the model's text or from a tool's result, and then through its guardrails."""

import asyncio
import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast, get_type_hints

from agents import (
    AgentHookContext,
    AgentOutputSchema,
    AgentOutputSchemaBase,
    FunctionTool,
    FunctionToolResult,
    ModelBehaviorError,
    RunContextWrapper,
    ToolCallOutputItem,
    ToolsToFinalOutputResult,
)
from pydantic import JsonValue, TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from pilothouse._common.text import storable
from pilothouse._hosted.base import TurnFailed
from pilothouse._hosted.openai_agents.graph import AnyAgent, resolved
from pilothouse._hosted.openai_agents.items import add_data, data_of, result_output
from pilothouse.errors import one_line
from pilothouse.v1 import events_pb2 as ev

# The SDK asks for any type but an object inside one.
_ENVELOPE = re.compile(r'(\s*\{\s*"response"\s*:\s*)(.*\S)(\s*\}\s*)', re.DOTALL)


class Output:
    """An agent's `output_type`."""

    def __init__(self, agent: AnyAgent) -> None:
        given = agent.output_type
        schema = given if isinstance(given, AgentOutputSchemaBase | None) else AgentOutputSchema(given)
        self.schema = None if schema is None or schema.is_plain_text() else schema
        # What the provider is asked for, and what the turn's answer fits.
        self.asked_for = json.dumps(self.schema.json_schema()).encode() if self.schema else b""
        self.answer_schema: dict[str, JsonValue] | None = self.schema.json_schema() if self.schema else None
        self._has_envelope = False
        if isinstance(schema, AgentOutputSchema) and self.answer_schema:
            bare = TypeAdapter(schema.output_type).json_schema()
            fields = (list(each.get("properties", ())) for each in (schema.json_schema(), bare))
            if next(fields) == ["response"] != next(fields):
                self._has_envelope, self.answer_schema = True, bare

    def parse(self, message: ev.AssistantMessage) -> Any:
        """Leaves only the value as the message's text."""
        if self.schema is None:
            return message.text
        try:
            output = self.schema.validate_json(message.text)
        except ModelBehaviorError as error:
            cause = f"the answer is not a valid {self.schema.name()} ({one_line(error)})"
            raise TurnFailed(ev.FAILURE_KIND_INVALID_ANSWER, f"{cause}; resume to ask again") from None
        if self._has_envelope:
            parts = _ENVELOPE.fullmatch(message.text)
            if parts and len(json.loads(message.text)) == 1:
                before, message.text, after = parts.groups()
            else:
                before, message.text, after = '{"response":', to_json(output).decode(), "}"
            add_data(message, envelope=[before, after])
        return output

    def of_tool(self, output: Any) -> tuple[Any, ev.AssistantMessage]:
        """The SDK does not validate it, and adds no message for it."""
        if self.schema is None:
            output = text = str(output)
        else:
            text = to_json(output, fallback=str).decode()
        message = ev.AssistantMessage(text=storable(text))
        add_data(message, from_tool=True)
        return output, message


async def finish(agent: AnyAgent, output: Any, context: RunContextWrapper[Any]) -> None:
    if agent.hooks:
        await agent.hooks.on_end(hook_context(context), agent, output)
    results = await asyncio.gather(*(each.run(context, agent, output) for each in agent.output_guardrails))
    for result in results:
        if result.output.tripwire_triggered:
            # Its `output_info` may quote the answer.
            cause = f"the output guardrail {result.guardrail.get_name()} refused the answer"
            raise TurnFailed(
                ev.FAILURE_KIND_INVALID_ANSWER, f"{cause}; resume to ask again, or cancel the turn"
            )


def hook_context(context: RunContextWrapper[Any]) -> AgentHookContext[Any]:
    return AgentHookContext(context=context.context, usage=context.usage, turn_input=context.turn_input)


def stops_at_tools(agent: AnyAgent) -> bool:
    return agent.tool_use_behavior != "run_llm_again"


def keep_output(result: ev.ToolResult, output: Any, agent: AnyAgent) -> None:
    """Logs what `tool_use_behavior` will need of a tool's return value."""
    if not stops_at_tools(agent):
        return
    as_text = not callable(agent.tool_use_behavior) and agent.output_type in (None, str)
    add_data(result, output=str(output) if as_text else to_jsonable_python(output, fallback=str))
    # It may become the answer, which no user may read before the guardrails have.
    result.internal = bool(agent.output_guardrails)


async def output_of_tools(
    agent: AnyAgent, ran: Sequence[tuple[FunctionTool, ev.ToolResult]], context: RunContextWrapper[Any]
) -> ToolsToFinalOutputResult:
    behavior = agent.tool_use_behavior
    results = [_tool_result(agent, tool, result) for tool, result in ran]
    if results and callable(behavior):
        return cast(ToolsToFinalOutputResult, await resolved(behavior(context, results)))
    if isinstance(behavior, dict):
        names = behavior.get("stop_at_tool_names", [])
        results = [each for each in results if each.tool.name in names or each.tool.qualified_name in names]
    return ToolsToFinalOutputResult(bool(results), results[0].output if results else None)


def _tool_result(agent: AnyAgent, tool: FunctionTool, result: ev.ToolResult) -> FunctionToolResult:
    data = data_of(result)
    output = data.get("output", result.text)
    if not isinstance(output, str) or callable(agent.tool_use_behavior):
        # An error's text, for one, is not of the declared type.
        with suppress(Exception):
            declared = get_type_hints(inspect.unwrap(cast(Any, tool)))["return"]
            output = TypeAdapter(declared).validate_json(json.dumps(output))
    item = {"call_id": result.call_id, "output": result_output(result), "type": "function_call_output"}
    run_item = ToolCallOutputItem(agent, cast(Any, item), output, custom_data=data.get("custom_data"))
    return FunctionToolResult(tool, output, run_item)
