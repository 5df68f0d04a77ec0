"""Carries an agent's settings from one protocol to another."""

from collections.abc import Collection, Mapping

from pydantic import JsonValue

from pilothouse.model import ModelRequest
from pilothouse_runner.providers import adaptations, answer_format
from pilothouse_runner.providers.transport.wire import Json, as_object, as_text

Settings = Mapping[str, JsonValue]

# Of several, the first counts.
_TOKEN_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_PORTABLE = (*_TOKEN_LIMITS, "stop", "stop_sequences", "tool_choice", "parallel_tool_calls")
_CHAT_ONLY = (
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "logprobs",
    "n",
    "seed",
    "stream_options",
)
_RESPONSES_ONLY = ("reasoning", "text", "include", "truncation", "max_tool_calls", "context_management")
_OPENAI_ONLY = (
    *_CHAT_ONLY,
    *("top_logprobs", "store", "user", "reasoning_effort", "verbosity", "response_format"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
)
_NEVER_SENT = ("model", "tools", "stream", answer_format.SETTING, adaptations.SETTING)
# Servers refuse these in a request that has no tools.
_TOOL_SETTINGS = ("tool_choice", "parallel_tool_calls")


def token_limit(settings: Mapping[str, object]) -> int | None:
    """On the answer, in any protocol's words."""
    limits = (settings.get(name) for name in _TOKEN_LIMITS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def not_overridden(defaults: Settings, settings: Settings) -> dict[str, JsonValue]:
    """A token limit overrides that of the defaults under any of its names."""
    overridden = {*settings, *(_TOKEN_LIMITS if token_limit(settings) else ())}
    return {name: value for name, value in defaults.items() if name not in overridden}


def portable(settings: Settings) -> dict[str, JsonValue]:
    """Those that mean the same to a model of another maker's protocol, which may refuse the rest."""
    return {name: value for name, value in settings.items() if name in _PORTABLE}


def carried(settings: Settings, source: str, target: str) -> Settings:
    """Those that were written for a model of the protocol `source`, for one of `target`."""
    if source == target or (source, target) == ("openai", "openai-responses"):
        return settings
    if (source, target) == ("openai-responses", "openai"):
        return {name: value for name, value in settings.items() if name not in _RESPONSES_ONLY}
    return portable(settings)


def unforced(settings: Settings) -> Settings:
    """With a `tool_choice` that lets the model answer. One that forces a call would never let a turn end."""
    choice = settings.get("tool_choice")
    given = as_object(choice)
    if given.get("type") == "allowed_tools":
        nested = as_object(given.get("allowed_tools"))
        choice = given | ({"allowed_tools": nested | {"mode": "auto"}} if nested else {"mode": "auto"})
    elif given.get("type") in ("any", "tool"):
        choice = {name: value for name, value in given.items() if name != "name"} | {"type": "auto"}
    elif choice in ("required", "any") or given.get("type") == "function":
        choice = "auto"
    else:
        return settings
    return {**settings, "tool_choice": choice}


def sendable(worded: Json, request: ModelRequest, reserved: Collection[str]) -> Json:
    """Without those that the request itself decides."""
    ignored = {*_NEVER_SENT, *reserved, *(() if request.tools else _TOOL_SETTINGS)}
    return {name: value for name, value in worded.items() if name not in ignored}


def for_anthropic(settings: Settings) -> Json:
    worded: Json = {name: value for name, value in settings.items() if name not in _OPENAI_ONLY}
    for name in reversed(_TOKEN_LIMITS[:2]):
        if name in worded:
            worded["max_tokens"] = worded.pop(name)
    if stop := worded.pop("stop", None):
        worded["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    choice = worded.get("tool_choice")
    if isinstance(choice, str):
        worded["tool_choice"] = {"type": "any" if choice == "required" else choice}
    elif name := _chosen_function(choice):
        worded["tool_choice"] = {"type": "tool", "name": name}
    if worded.pop("parallel_tool_calls", None) is False and worded.get("tool_choice") != {"type": "none"}:
        chosen = as_object(worded.get("tool_choice"))
        worded["tool_choice"] = {"type": "auto", **chosen, "disable_parallel_tool_use": True}
    return worded


def for_openai(settings: Settings) -> Json:
    worded: Json = dict(settings)
    if "max_output_tokens" in worded:
        worded["max_tokens"] = worded.pop("max_output_tokens")
    if "stop_sequences" in worded:
        worded["stop"] = worded.pop("stop_sequences")
    choice = as_object(worded.get("tool_choice"))
    match kind := as_text(choice.get("type")):
        case "auto" | "none" | "any":
            worded["tool_choice"] = "required" if kind == "any" else kind
        case "tool" | "function" if "name" in choice:
            worded["tool_choice"] = {"type": "function", "function": {"name": choice.get("name")}}
    if choice.get("disable_parallel_tool_use"):
        worded["parallel_tool_calls"] = False
    return worded


def for_responses(settings: Settings) -> Json:
    """Also from chat's words. The protocol has nothing like `stop`, or like those that only chat has."""
    dropped = (*_CHAT_ONLY, *_TOKEN_LIMITS, "stop")
    worded = {name: value for name, value in for_openai(settings).items() if name not in dropped}
    if limit := token_limit(settings):
        worded["max_output_tokens"] = limit
    if name := _chosen_function(worded.get("tool_choice")):
        worded["tool_choice"] = {"type": "function", "name": name}
    if wanted := as_object(worded.pop("response_format", None)):
        _nest(worded, "text", "format", {"type": wanted.get("type"), **as_object(wanted.get("json_schema"))})
    _nest(worded, "text", "verbosity", worded.pop("verbosity", None))
    _nest(worded, "reasoning", "effort", worded.pop("reasoning_effort", None))
    return worded


def _nest(worded: Json, table: str, name: str, value: object) -> None:
    if value:
        worded[table] = {**as_object(worded.get(table)), name: value}


def _chosen_function(choice: object) -> str:
    given = as_object(choice)
    return (
        as_text(as_object(given.get("function", given)).get("name"))
        if given.get("type") == "function"
        else ""
    )
