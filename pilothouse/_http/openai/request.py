"""What Chat Completions and Responses share: parameters, content parts, tools, formats and usage."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pilothouse._common.text import compact_json
from pilothouse._http.conversation.messages import OtherPart, Part, client_tool, image_at
from pilothouse._http.openai.errors import ApiError, bad_value, unsupported
from pilothouse.v1.events_pb2 import ToolSchema, Usage

Body = TypeVar("Body", bound=BaseModel)

# These are taken only at values that ask for nothing.
DEFAULTS: Mapping[str, Sequence[object]] = {
    "top_logprobs": [0],
    "parallel_tool_calls": [True],
    "service_tier": ["auto", "default"],
}
# Hints that change no answer.
HINTS = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "safety_identifier")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def validate(
    shape: type[Body],
    body: Mapping[str, Any],
    defaults: Mapping[str, Sequence[object]] = DEFAULTS,
    ignored: Collection[str] = HINTS,
) -> Body:
    """Refuses by name any parameter that is not a field of `shape`, null, ignored or at a default."""
    given = {name: value for name, value in body.items() if value is not None and name not in ignored}
    for name, value in given.items():
        if name not in shape.model_fields and value not in (allowed := defaults.get(name, ())):
            way_out = "leave it out" + (f", or send {compact_json(allowed[0])}" if allowed else "")
            raise unsupported(name, "a request cannot change it for an agent", way_out)
    try:
        return shape.model_validate({name: given[name] for name in given if name in shape.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"]).removeprefix(".")
        if first["type"] == "missing":
            message = f"the parameter `{param}` is missing"
            raise ApiError(400, message, "send it", code="missing_required_parameter", param=param) from None
        raise bad_value(param, first["msg"]) from None


def parts_of(content: object, param: str) -> list[Part]:
    """A message's content, in the words of either API."""
    if content is None or isinstance(content, str):
        return [content] if content else []
    if not isinstance(content, list):
        raise bad_value(param, "it is neither text nor a list of parts")
    return [_part(part, f"{param}[{index}]") for index, part in enumerate(content)]


def _part(part: object, param: str) -> Part:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise bad_value(param, "a part is an object with a `type`")
    if field := _TEXT_PARTS.get(kind):
        if not isinstance(text := part.get(field), str):
            raise bad_value(f"{param}.{field}", "it is not text")
        return text
    if kind in ("image_url", "input_image"):
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
        return image_at(url if isinstance(url, str) else "")
    return OtherPart(kind)


def tools_of(tools: Sequence[Mapping[str, Any]], choice: object = "auto") -> list[ToolSchema]:
    """Function tools, with their fields in `function` or beside `type`."""
    found = []
    for index, tool in enumerate(tools):
        if tool.get("type") != "function":
            why = "only function tools can be sent"
            raise unsupported(f"tools[{index}].type", why, "give the agent other tools in its config")
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise bad_value(f"tools[{index}]", "the function has no name")
        if not isinstance(description := function.get("description") or "", str):
            raise bad_value(f"tools[{index}]", "the description is not text")
        found.append(client_tool(name, description, function.get("parameters")))
    match choice:
        case "auto" | "none":
            return found if choice == "auto" else []
        case "required":
            forced = found
        case {"type": "function", "function": {"name": chosen}} | {"type": "function", "name": chosen}:
            forced = [each for each in found if each.name == chosen]
        case _:
            way_out = 'send "auto", "none", "required" or a function'
            raise unsupported("tool_choice", "this kind of choice is not known", way_out)
    if not forced:
        raise bad_value("tool_choice", "it asks for a call to a function that is not in `tools`")
    for each in forced:
        each.forced = True
    return found


def answer_schema(form: Mapping[str, Any] | None, param: str) -> bytes:
    """Of `response_format` or `text.format`. Empty for plain text."""
    match form:
        case None | {"type": "text"}:
            return b""
        case {"type": "json_object"}:
            return b'{"type":"object"}'
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return compact_json(schema).encode()
    raise bad_value(param, "it is not `text`, `json_object`, or `json_schema` with a schema")


def usage_body(usage: Mapping[str, Usage], read: str = "input", written: str = "output") -> dict[str, Any]:
    """Chat Completions calls them `prompt` and `completion`."""

    def total(field: str) -> int:
        return sum(getattr(each, field) for each in usage.values())

    return {
        f"{read}_tokens": total("input_tokens"),
        f"{written}_tokens": total("output_tokens"),
        "total_tokens": total("input_tokens") + total("output_tokens"),
        f"{read}_tokens_details": {
            "cached_tokens": total("cached_tokens"),
            "cache_write_tokens": total("cache_write_tokens"),
        },
        f"{written}_tokens_details": {"reasoning_tokens": total("reasoning_tokens")},
    }
