"""What Anthropic demands of a Messages request. It shares no code with the product."""

import base64
import json
import re
from collections.abc import Mapping

from tests.support.model_anthropic import sign
from tests.support.model_replies import Json
from tests.support.model_rules import assert_closed_schema, schemas_in

BINDING_BETA = "thinking-binding-controls-2026-08-01"
_FIELDS = {
    *("model", "max_tokens", "messages", "system", "tools", "tool_choice", "stream", "thinking", "metadata"),
    *("output_config", "stop_sequences", "temperature", "top_p", "top_k", "service_tier", "cache_control"),
}
_THINKING = ("thinking", "redacted_thinking")
_MAGIC = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8", "image/gif": b"GIF8", "image/webp": b"RIFF"}
_REFUSED_IN_SCHEMAS = {
    "oneOf",
    "not",
    "minimum",
    "maximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "maxItems",
}


def assert_valid_messages_request(body: Json, headers: Mapping[str, str]) -> None:
    assert headers.get("anthropic-version") in ("2023-06-01", "2026-10-21"), "no known version is named"
    assert not set(body) - _FIELDS, f"extra inputs are not permitted: {set(body) - _FIELDS}"
    assert body.get("model"), "no model is named"
    assert isinstance(body.get("max_tokens"), int) and body["max_tokens"] > 0, "max_tokens is required"
    assert body.get("tools") or "tool_choice" not in body, "tool_choice needs tools"
    assert isinstance(body.get("tool_choice", {}), dict), "tool_choice is not an object"
    assert json.dumps(body).count('"cache_control": {') <= 4, "there are more than 4 cache marks"
    for part in body.get("system", ()):
        _assert_valid_part(part, "the system prompt")
    for tool in body.get("tools", ()):
        schema = tool.get("input_schema", {})
        assert re.fullmatch(r"[\w-]{1,128}", tool["name"], re.ASCII), f"bad tool name {tool['name']!r}"
        assert schema.get("type") == "object", "an input_schema is not an object"
        assert not {"anyOf", "oneOf", "allOf"} & set(schema), "an input_schema combines at its top level"
        for name in (name for part in schemas_in(schema) for name in part.get("properties", ())):
            assert re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII), f"{name!r} does not match the pattern"
    if wanted := body.get("output_config", {}).get("format"):
        assert_closed_schema(wanted["schema"], _REFUSED_IN_SCHEMAS)
    _assert_valid_turns(body.get("messages"))
    _assert_thinking_is_bound(body, headers)


def _assert_valid_turns(messages: list[Json] | None) -> None:
    assert messages, "there are no messages"
    seen: set[str] = set()
    owed: list[str] = []
    for position, message in enumerate(messages):
        where, content = f"message {position}", message["content"]
        assert message["role"] == ("user", "assistant")[position % 2], f"{where} does not alternate"
        assert content, f"{where} is empty"
        kinds = [part["type"] for part in content]
        answered = [part.get("tool_use_id") for part in content[: len(owed)]]
        assert answered == owed, f"{where} does not begin with the results of {owed}"
        assert kinds.count("tool_result") == len(owed), f"{where} has a result that answers no call"
        assert kinds[-1] not in _THINKING, f"{where} ends in thinking"
        owed = [part["id"] for part in content if part["type"] == "tool_use"]
        for call_id in owed:
            assert re.fullmatch(r"[\w-]+", call_id, re.ASCII), f"{where} has the id {call_id!r}"
            assert call_id not in seen, f"{where} repeats the id {call_id}"
            seen.add(call_id)
        for part in content:
            # A signed reply goes back as it came, white space and all.
            if not (part.get("text") and set(kinds) & set(_THINKING)):
                _assert_valid_part(part, where)
    assert messages[-1]["role"] == "user", "the last message is not from the user"


def _assert_valid_part(part: Json, where: str) -> None:
    match part["type"]:
        case "text":
            assert part["text"].strip(), f"{where} has blank text"
        case "image":
            source = part["source"]
            magic = _MAGIC.get(source["media_type"], b"none")
            assert base64.b64decode(source["data"]).startswith(magic), f"{where} has an image of another type"
        case "tool_use":
            assert isinstance(part["input"], dict), f"{where} has input that is not an object"
            assert re.fullmatch(r"[\w-]{1,200}", part["name"], re.ASCII), f"{where} has a bad tool name"
        case "tool_result":
            assert part.get("content") or not part.get("is_error"), f"{where} has an empty error"
            for inner in part.get("content", ()):
                _assert_valid_part(inner, where)
        case kind:
            assert kind in _THINKING, f"{where} has a block of type {kind!r}"
            assert "cache_control" not in part, f"{where} has a cache mark on thinking"


def _assert_thinking_is_bound(body: Json, headers: Mapping[str, str]) -> None:
    setting = body.get("thinking", {})
    assert setting.get("budget_tokens", 0) < body["max_tokens"], "max_tokens must exceed budget_tokens"
    if "block_binding" in setting:
        assert BINDING_BETA in headers.get("anthropic-beta", "").split(","), "block_binding needs its beta"
        assert setting.get("type") in ("adaptive", "enabled"), "this kind of thinking takes no block_binding"
    drops = setting.get("block_binding", {}).get("prefix_mismatch_behavior") == "drop_block"
    for position, message in enumerate(body["messages"]):
        for number, part in enumerate(message["content"]):
            if part["type"] in _THINKING:
                due = sign(
                    body, body["messages"][:position], message["content"][:number], part.get("thinking", "")
                )
                given = part.get("signature") or part.get("data", "")
                where = f"messages.{position}.content.{number}"
                assert given.partition(".")[0] == due.partition(".")[0], f"{where}: invalid signature"
                assert given == due or drops, f"{where}: the block is bound to a different conversation"
