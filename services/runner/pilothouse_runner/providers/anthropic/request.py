"""Turns a ModelRequest into the body of a Messages request. The same request always gives the same body."""

import json
from dataclasses import replace
from urllib.parse import quote

from pilothouse.model import ModelRequest
from pilothouse_runner.providers import answer_format
from pilothouse_runner.providers.anthropic.conversation import Conversation
from pilothouse_runner.providers.settings import for_anthropic, sendable
from pilothouse_runner.providers.transport.wire import Json, as_object

DEFAULT_MAX_TOKENS = 16384
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_RESERVED_SETTINGS = ("system", "messages", "betas")
# Anthropic's limits on one schema.
_MAX_OPTIONAL, _MAX_UNIONS = 24, 16


def encode_body(request: ModelRequest) -> tuple[bytes, list[str]]:
    """With the betas that it needs."""
    conversation = Conversation.of(request)
    body: Json = {
        "model": request.provider_model,
        "max_tokens": DEFAULT_MAX_TOKENS,
        "stream": True,
        **sendable(for_anthropic(request.settings), request, _RESERVED_SETTINGS),
    }
    if schema := _enforceable(request):
        wanted = {"type": "json_schema", "schema": schema}
        body["output_config"] = {**as_object(body.get("output_config")), "format": wanted}
    _bind_thinking(body, conversation.has_stale_thinking)
    mark = body.pop("cache_control", {"type": "ephemeral"})
    cache_mark = {"type": "ephemeral", **as_object(mark)} if mark else None
    return conversation.body(body, cache_mark), _betas(request, body)


def encode_request(request: ModelRequest) -> Json:
    """The body as a server reads it, encoded afresh: for checking what was sent against the log."""
    body: Json = json.loads(encode_body(replace(request, messages=list(request.messages)))[0])
    return body


def _betas(request: ModelRequest, body: Json) -> list[str]:
    asked = request.settings.get("betas") or []
    names = [quote(str(name), safe=",") for name in (asked if isinstance(asked, list) else [asked])]
    if "block_binding" in as_object(body.get("thinking")) and _BINDING_BETA not in names:
        names.append(_BINDING_BETA)
    return names


def _bind_thinking(body: Json, stale: bool) -> None:
    thinking = dict(as_object(body.get("thinking")))
    if stale:
        # A model that thinks unasked does so adaptively.
        thinking = {
            "type": "adaptive",
            "block_binding": {"prefix_mismatch_behavior": "drop_block"},
        } | thinking
    if not thinking.get("block_binding"):
        thinking.pop("block_binding", None)
    body.pop("thinking", None)
    if thinking:
        body["thinking"] = thinking


def _enforceable(request: ModelRequest) -> Json | None:
    # A decision agent asks for its parameters in OpenAI's words.
    asked = as_object(as_object(request.settings.get("response_format")).get("json_schema"))
    schema: Json | None = answer_format.native_schema(request) or as_object(asked.get("schema"))
    if not schema or (schema := answer_format.subset(schema)) is None:
        return None
    parts = list(answer_format.parts_of(schema))
    optional = sum(len(part["properties"]) - len(part["required"]) for part in parts if "properties" in part)
    unions = sum("anyOf" in part or isinstance(part["type"], list) for part in parts)
    return schema if optional <= _MAX_OPTIONAL and unions <= _MAX_UNIONS else None
