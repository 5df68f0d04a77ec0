"""Carries an agent's settings from one protocol to the other."""

from collections.abc import Mapping

from pydantic import JsonValue

from pilothouse_runner.providers.transport.wire import Json, as_object, as_text

Settings = Mapping[str, JsonValue]

_PORTABLE = (
    *("max_tokens", "max_completion_tokens", "stop", "stop_sequences"),
    *("tool_choice", "parallel_tool_calls"),
)
_OPENAI_ONLY = (
    *("frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs", "n", "seed"),
    *("stream_options", "store", "user", "reasoning_effort", "verbosity", "response_format"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
)


def portable(settings: Settings) -> dict[str, JsonValue]:
    """Those that mean the same to a model of the other protocol, which may refuse the rest."""
    return {name: value for name, value in settings.items() if name in _PORTABLE}


def for_anthropic(settings: Settings) -> Json:
    worded: Json = {name: value for name, value in settings.items() if name not in _OPENAI_ONLY}
    if "max_completion_tokens" in worded:
        worded["max_tokens"] = worded.pop("max_completion_tokens")
    if stop := worded.pop("stop", None):
        worded["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    choice = worded.get("tool_choice")
    if isinstance(choice, str):
        worded["tool_choice"] = {"type": "any" if choice == "required" else choice}
    elif function := as_object(as_object(choice).get("function")):
        worded["tool_choice"] = {"type": "tool", "name": function.get("name")}
    if worded.pop("parallel_tool_calls", None) is False and worded.get("tool_choice") != {"type": "none"}:
        chosen = as_object(worded.get("tool_choice"))
        worded["tool_choice"] = {"type": "auto", **chosen, "disable_parallel_tool_use": True}
    return worded


def for_openai(settings: Settings) -> Json:
    worded: Json = dict(settings)
    if "stop_sequences" in worded:
        worded["stop"] = worded.pop("stop_sequences")
    choice = as_object(worded.get("tool_choice"))
    match kind := as_text(choice.get("type")):
        case "auto" | "none" | "any":
            worded["tool_choice"] = "required" if kind == "any" else kind
        case "tool":
            worded["tool_choice"] = {"type": "function", "function": {"name": choice.get("name")}}
    if choice.get("disable_parallel_tool_use"):
        worded["parallel_tool_calls"] = False
    return worded
