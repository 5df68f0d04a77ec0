"""Reads a model's settings, and translates them from one protocol to another."""

from collections.abc import Collection, Mapping

from pydantic import JsonValue

from pilothouse._log.settings import NEUTRAL
from pilothouse.model import ModelRequest
from pilothouse.provider import Provider
from pilothouse_runner.providers import adaptations, answer_format
from pilothouse_runner.providers.wire import Json, as_object, as_text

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


def declared_window(provider: Provider) -> int:
    """The context window in tokens, by the config or the server. 0 when it is not known."""
    return min(
        filter(None, (provider.config.context_window, provider.server_limits().context_window)), default=0
    )


def token_limit(settings: Mapping[str, object]) -> int | None:
    """On the answer, under any protocol's name for it."""
    limits = (settings.get(name) for name in _TOKEN_LIMITS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def not_overridden(defaults: Settings, settings: Settings) -> dict[str, JsonValue]:
    """A token limit overrides that of the defaults under any of its names."""
    overridden = {*settings, *(_TOKEN_LIMITS if token_limit(settings) else ())}
    return {name: value for name, value in defaults.items() if name not in overridden}


def with_asked(settings: Settings, defaults: Settings, asked: Settings) -> Settings:
    """With what a request asks for, but for its token limit. `lowered` applies that for each model."""
    merged = dict(settings)
    for name, value in asked.items():
        # Some models refuse a setting at any value, so one that changes nothing is not sent.
        if name != "max_tokens" and (value != NEUTRAL.get(name) or name in settings or name in defaults):
            merged[name] = value
    if "stop" in asked:
        # The application may rely on its own to end an answer.
        own = [
            each for name in ("stop", "stop_sequences") for each in _texts({**defaults, **settings}.get(name))
        ]
        name = "stop_sequences" if "stop_sequences" in {**defaults, **settings} else "stop"
        del merged["stop"]
        merged[name] = [*dict.fromkeys([*own, *_texts(asked["stop"])])]
    return merged


def _texts(value: JsonValue) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def lowered(settings: Settings, limit: int) -> Settings:
    """With a token limit of at most this, under the name that they already use."""
    least = min(limit, token_limit(settings) or limit)
    return {**settings, **dict.fromkeys([n for n in _TOKEN_LIMITS if n in settings] or ["max_tokens"], least)}


def portable(settings: Settings) -> dict[str, JsonValue]:
    """Those that mean the same to a model of another maker's protocol, which may refuse the rest."""
    return {name: value for name, value in settings.items() if name in _PORTABLE}


def translate_settings(settings: Settings, source: str, target: str) -> Settings:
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


def sendable(translated: Json, request: ModelRequest, reserved: Collection[str]) -> Json:
    """Without the settings that the request itself decides."""
    ignored = {*_NEVER_SENT, *reserved, *(() if request.tools else _TOOL_SETTINGS)}
    return {name: value for name, value in translated.items() if name not in ignored}


def for_anthropic(settings: Settings) -> Json:
    translated: Json = {name: value for name, value in settings.items() if name not in _OPENAI_ONLY}
    for name in reversed(_TOKEN_LIMITS[:2]):
        if name in translated:
            translated["max_tokens"] = translated.pop(name)
    if stop := translated.pop("stop", None):
        translated["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    choice = translated.get("tool_choice")
    if isinstance(choice, str):
        translated["tool_choice"] = {"type": "any" if choice == "required" else choice}
    elif name := _chosen_function(choice):
        translated["tool_choice"] = {"type": "tool", "name": name}
    if translated.pop("parallel_tool_calls", None) is False and translated.get("tool_choice") != {
        "type": "none"
    }:
        chosen = as_object(translated.get("tool_choice"))
        translated["tool_choice"] = {"type": "auto", **chosen, "disable_parallel_tool_use": True}
    return translated


def for_openai(settings: Settings) -> Json:
    translated: Json = dict(settings)
    if "max_output_tokens" in translated:
        translated["max_tokens"] = translated.pop("max_output_tokens")
    if "stop_sequences" in translated:
        translated["stop"] = translated.pop("stop_sequences")
    choice = as_object(translated.get("tool_choice"))
    match kind := as_text(choice.get("type")):
        case "auto" | "none" | "any":
            translated["tool_choice"] = "required" if kind == "any" else kind
        case "tool" | "function" if "name" in choice:
            translated["tool_choice"] = {"type": "function", "function": {"name": choice.get("name")}}
    if choice.get("disable_parallel_tool_use"):
        translated["parallel_tool_calls"] = False
    return translated


def for_responses(settings: Settings) -> Json:
    """Takes the chat names too. This protocol has no `stop`, nor the others that only chat has."""
    dropped = (*_CHAT_ONLY, *_TOKEN_LIMITS, "stop")
    translated = {name: value for name, value in for_openai(settings).items() if name not in dropped}
    if limit := token_limit(settings):
        translated["max_output_tokens"] = limit
    if name := _chosen_function(translated.get("tool_choice")):
        translated["tool_choice"] = {"type": "function", "name": name}
    if wanted := as_object(translated.pop("response_format", None)):
        _nest(
            translated, "text", "format", {"type": wanted.get("type"), **as_object(wanted.get("json_schema"))}
        )
    _nest(translated, "text", "verbosity", translated.pop("verbosity", None))
    _nest(translated, "reasoning", "effort", translated.pop("reasoning_effort", None))
    return translated


def _nest(translated: Json, table: str, name: str, value: object) -> None:
    if value:
        translated[table] = {**as_object(translated.get(table)), name: value}


def _chosen_function(choice: object) -> str:
    given = as_object(choice)
    return (
        as_text(as_object(given.get("function", given)).get("name"))
        if given.get("type") == "function"
        else ""
    )
