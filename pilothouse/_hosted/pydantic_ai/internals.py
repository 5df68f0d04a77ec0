"""Checks, at the start, all that the adapter uses of Pydantic AI without a promise that it will stay."""

import dataclasses
from pkgutil import resolve_name
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import Hooks, ModelFallback
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel

from pilothouse._hosted.base import check_release
from pilothouse._hosted.pydantic_ai.inspection import users_hooks

# Of `AgentRun.ctx`. To set one that has been renamed would do nothing, and raise nothing.
_FIELDS = {
    "GraphAgentState": "message_history run_step usage run_id output_retries_used",
    "GraphAgentDeps": """new_message_index tool_manager offered_tool_names established_tool_names
        display_banner root_capability output_schema""",
}


def check_internals() -> None:
    """Raises ValueError."""
    probes = {
        "Agent._max_tool_concurrency": lambda: Agent(max_tool_concurrency=1)._max_tool_concurrency,
        "Agent._output_validators": _lists_validators,
        "the rules of a fallback": _has_fallback_rules,
        "the repr of Hooks": lambda: users_hooks(Hooks(before_run=lambda ctx: None)) == {"before_run"},
        "the fields of AgentRun.ctx": _has_fields,
        "the processing of a text output": _has_text_processors,
        "the queue of a run": lambda: resolve_name(
            "pydantic_ai._enqueue:PendingMessageQueue.pop_capability_loads"
        ),
    }
    check_release("pydantic-ai-slim", "2.85", probes)


def _lists_validators() -> bool:
    agent = Agent()
    agent.output_validator(_same)
    return len(agent._output_validators) == 1


def _same(output: str) -> str:
    return output


def _has_fallback_rules() -> bool:
    rules = (FallbackModel(TestModel())._predicates, ModelFallback(TestModel())._predicates)
    return all(each.exception_handlers and not each.response_handlers for each in rules)


def _has_text_processors() -> bool:
    schema: Any = Agent(output_type=[_same, int])._output_schema
    union = schema.text_processor
    return callable(union.hook_validate) and all(
        [each.get_output_context(schema).function_name for each in members.values()] == ["_same", None]
        for members in (union.processors, schema.toolset.processors)
    )


def _has_fields() -> bool:
    return all(
        {each.name for each in dataclasses.fields(resolve_name(f"pydantic_ai._agent_graph:{kind}"))}
        >= set(names.split())
        for kind, names in _FIELDS.items()
    )
