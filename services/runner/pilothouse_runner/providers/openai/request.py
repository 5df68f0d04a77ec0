"""Turns a ModelRequest into the body of a chat request. The same request always gives the same body."""

import json
from dataclasses import replace

from pilothouse.model import ModelRequest
from pilothouse.v1.events_pb2 import ToolSchema
from pilothouse_runner.providers import answer_format
from pilothouse_runner.providers.openai.conversation import Conversation
from pilothouse_runner.providers.settings import for_openai
from pilothouse_runner.providers.transport.wire import Json

_RESERVED_SETTINGS = ("model", "messages", "tools", "stream", answer_format.SETTING)
# OpenAI refuses these in a request that has no tools.
_TOOL_SETTINGS = ("tool_choice", "parallel_tool_calls")
# What strict mode enforces beyond the shape, and its limit on one schema.
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems")
_MAX_ENUM_VALUES = 250


def encode_body(request: ModelRequest) -> bytes:
    ignored = _RESERVED_SETTINGS if request.tools else _RESERVED_SETTINGS + _TOOL_SETTINGS
    body: Json = {
        "model": request.provider_model,
        "stream": True,
        "stream_options": {"include_usage": True},
        **{name: value for name, value in for_openai(request.settings).items() if name not in ignored},
    }
    # The way out for a server that refuses the field: TOML has no null.
    if not body["stream_options"]:
        del body["stream_options"]
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
    if (schema := answer_format.native_schema(request)) and (wanted := _json_schema(schema)):
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", **wanted}}
    return Conversation.of(request).body(body)


def encode_request(request: ModelRequest) -> Json:
    """The body as a server reads it, encoded afresh: for checking what was sent against the log."""
    body: Json = json.loads(encode_body(replace(request, messages=list(request.messages))))
    return body


def _json_schema(schema: Json) -> Json | None:
    """The protocol takes only an object, and in strict mode only one with no optional property."""
    closed = answer_format.subset(schema, also=_BOUNDS)
    if closed and closed.get("type") == "object":
        parts = list(answer_format.parts_of(closed))
        all_required = all(
            len(part["properties"]) == len(part["required"]) for part in parts if "properties" in part
        )
        if all_required and sum(len(part.get("enum", ())) for part in parts) <= _MAX_ENUM_VALUES:
            return {"schema": closed, "strict": True}
    return {"schema": schema, "strict": False} if schema.get("type") == "object" else None


def _tool(tool: ToolSchema) -> Json:
    parameters = json.loads(tool.parameters) if tool.parameters else {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
