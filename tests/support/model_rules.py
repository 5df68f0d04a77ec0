"""What a strict provider demands of a chat request. It shares no code with the product."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn


def assert_valid_request(body: dict[str, Any]) -> None:
    assert body.get("model"), "no model is named"
    assert body.get("tools") != [], "tools is an empty list"
    for tool in body.get("tools", ()):
        assert_valid_function(tool["function"])
    if (wanted := body.get("response_format", {}).get("json_schema")) is not None:
        assert wanted.get("name") and wanted["schema"].get("type") == "object", (
            "the schema is not of an object"
        )
        if wanted.get("strict"):
            assert_closed_schema(wanted["schema"], {"oneOf", "allOf", "not", "if"}, all_required=True)
    messages = body.get("messages")
    assert messages, "there are no messages"
    seen: set[str] = set()
    owed: list[str] = []
    for position, message in enumerate(messages):
        where, role = f"message {position}", message.get("role")
        assert role in ("system", "user", "assistant", "tool"), f"{where} has the role {role!r}"
        if role == "tool":
            assert owed, f"{where} answers no call"
            due = owed.pop(0)
            assert message.get("tool_call_id") == due, f"{where} should answer {due}"
        else:
            assert not owed, f"{where} comes before the results of {owed}"
        if role == "assistant":
            calls = message.get("tool_calls")
            assert calls != [], f"{where} has an empty list of calls"
            assert message.get("content") or calls, f"{where} has neither content nor calls"
            for call in calls or ():
                assert_valid_call(call, where)
                assert call["id"] not in seen, f"{where} repeats the id {call['id']}"
                seen.add(call["id"])
                owed.append(call["id"])
        elif role == "user" and isinstance(message.get("content"), list):
            for part in message["content"]:
                url = part.get("image_url", {}).get("url", "")
                assert part.get("text") or url.startswith("data:image/"), f"{where} has an unknown part"
        else:
            assert isinstance(message.get("content"), str), f"{where} has no content"
    assert not owed, f"no results for {owed}"
    assert messages[-1]["role"] in ("user", "tool"), "the last message is not from the user or a tool"


def assert_valid_function(function: dict[str, Any]) -> None:
    schema, where = function["parameters"], f"the schema of {function['name']}"
    assert schema.get("type") == "object" and "properties" in schema, f"{where} is missing properties"
    assert not {"anyOf", "oneOf", "allOf", "enum", "not"} & set(schema), f"{where} combines at its top level"
    for part in schemas_in(schema):
        assert isinstance(part, dict), f"{where} has a part that is not an object"
        assert "array" not in part.get("type", "") or "items" in part, f"{where} is missing items"


def schemas_in(schema: Any) -> Iterator[Any]:
    yield schema
    inner = [schema["items"]] if "items" in schema else []
    for word in ("properties", "$defs", "definitions"):
        inner += schema.get(word, {}).values()
    for part in (*inner, *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from schemas_in(part)


def assert_closed_schema(schema: dict[str, Any], refused: set[str], all_required: bool = False) -> None:
    assert not refused & set(schema), f"the schema has {refused & set(schema)}"
    assert {"type", "anyOf", "$ref", "enum", "const"} & set(schema), "a part of the schema has no type"
    properties = schema.get("properties", {})
    if "object" in schema.get("type", ""):
        assert schema.get("additionalProperties") is False, "an object in the schema is open"
        assert not all_required or set(schema.get("required", ())) == set(properties), (
            "a property is optional"
        )
    items = [schema["items"]] if "items" in schema else []
    for part in (*properties.values(), *schema.get("anyOf", ()), *schema.get("$defs", {}).values(), *items):
        assert_closed_schema(part, refused, all_required)


def assert_valid_call(call: dict[str, Any], where: str) -> None:
    assert call.get("id"), f"{where} has a call with no id"
    assert len(call["id"]) <= 40, f"{where} has an id that is too long"
    assert call.get("type") == "function", f"{where} has a call that is not a function"
    function = call.get("function", {})
    assert function.get("name"), f"{where} has a call with no name"
    arguments = function.get("arguments")
    assert isinstance(arguments, str), f"{where} has arguments that are not text"
    try:
        parsed = json.loads(arguments, parse_constant=_refuse_constant)
    except ValueError:
        parsed = None
    assert isinstance(parsed, dict), f"{where} has arguments that are not a JSON object: {arguments[:80]!r}"


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
