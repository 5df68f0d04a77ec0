"""The parameters of either API that change how the agent's model answers one request."""

from collections.abc import Mapping
from typing import Any

from pilothouse._http.openai.errors import bad_value, unsupported
from pilothouse._log.settings import NEUTRAL, faults, given
from pilothouse.v1.access_pb2 import WhoAmIResponse
from pilothouse.v1.events_pb2 import ModelSettings
from pilothouse.v1.session_pb2 import AgentSummary

# The parameters whose fields in ModelSettings have another name.
_FIELDS = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "reasoning.effort": "reasoning_effort",
}


def model_settings(params: Mapping[str, Any], agent: AgentSummary, caller: WhoAmIResponse) -> ModelSettings:
    """Refuses by name any that the agent cannot honour, or that the caller may not set."""
    fields: dict[str, Any] = {}
    for param, value in params.items():
        field = _FIELDS.get(param, param)
        if value is None or value == []:
            continue
        if fault := next(faults({field: value}), None):
            raise bad_value(param, "it is out of bounds", fault[1])
        if field in agent.request_options:
            fields[field] = min(value, fields[field]) if field in fields else value
        elif value != NEUTRAL.get(field):
            raise unsupported(param, _why_not(agent, caller))
    return ModelSettings(**fields)


def changed_param(params: Mapping[str, Any], settings: ModelSettings) -> str:
    """The first, if any, that asks for something else than these."""
    had = {**NEUTRAL, **given(settings)}
    changed = (
        name for name, value in params.items() if value not in (None, had.get(_FIELDS.get(name, name)))
    )
    return next(changed, "")


def check_schema(param: str, schema: bytes, agent: AgentSummary) -> None:
    if schema and "answer_schema" not in agent.request_options:
        why = f"a user token cannot change the form of the answers of {agent.name}"
        raise unsupported(param, why, "leave it out, or use an API key")


def _why_not(agent: AgentSummary, caller: WhoAmIResponse) -> str:
    if "max_tokens" not in agent.request_options:
        return f"{agent.name} is a hosted agent, a decision agent or a workflow, and has its own settings"
    if caller.user:
        return "of the model's settings, a user token may only lower the token limit"
    return f"the protocol of the model of {agent.name} has no such setting"
