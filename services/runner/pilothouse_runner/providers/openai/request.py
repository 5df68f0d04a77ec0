"""Turns a ModelRequest into the body of a chat request. The same request always gives the same body."""

import json
from collections.abc import Iterator, Sequence
from typing import assert_never

from pilothouse.model import AssistantReply, ModelRequest, ToolReply, UserText
from pilothouse.v1.events_pb2 import ToolCall, ToolSchema
from pilothouse_runner.providers import answer_format, replay
from pilothouse_runner.providers.attachments import Image, with_attachments
from pilothouse_runner.providers.openai.reasoning import FIELDS
from pilothouse_runner.providers.settings import for_openai
from pilothouse_runner.providers.transport.wire import Json

_RESERVED_SETTINGS = ("model", "messages", "tools", "stream", answer_format.SETTING)
# OpenAI refuses these in a request that has no tools.
_TOOL_SETTINGS = ("tool_choice", "parallel_tool_calls")
# What strict mode enforces beyond the shape, and its limit on one schema.
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems")
_MAX_ENUM_VALUES = 250


def encode_request(request: ModelRequest) -> Json:
    ignored = _RESERVED_SETTINGS if request.tools else _RESERVED_SETTINGS + _TOOL_SETTINGS
    body: Json = {
        "model": request.provider_model,
        "messages": list(_messages(request)),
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


def _messages(request: ModelRequest) -> Iterator[Json]:
    if system := answer_format.system_prompt(request):
        yield {"role": "system", "content": system}
    ids = replay.wire_ids(request)
    # A tool message holds only text, so a step's images follow its last result as the user's.
    shown: list[Json] = []
    for message in request.messages:
        if shown and not isinstance(message, ToolReply):
            yield {"role": "user", "content": shown}
            shown = []
        match message:
            case UserText(text, attachments):
                text, images = with_attachments(text, attachments, request.text_only)
                yield {"role": "user", "content": _parts(text, images) if images else text}
            case AssistantReply():
                # An answer that was stopped before its first word has nothing to send.
                if message.calls or message.text.strip():
                    yield _assistant(message, ids, replay.is_own(message, request))
            case ToolReply(result):
                text, images = with_attachments(
                    replay.result_text(result), result.attachments, request.text_only
                )
                if images:
                    text = f"{text}\n[The images follow.]".lstrip("\n")
                    shown += _parts(f"[Images from the result of call {ids[result.call_id]}:]", images)
                yield {"role": "tool", "tool_call_id": ids[result.call_id], "content": text}
            case _:
                assert_never(message)
    if shown:
        yield {"role": "user", "content": shown}


def _parts(text: str, images: Sequence[Image]) -> list[Json]:
    urls = [f"data:{image.media_type};base64,{image.data}" for image in images]
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"type": "text", "text": text}, *parts] if text else parts


def _assistant(reply: AssistantReply, ids: dict[str, str], same_model: bool) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None}
    for part in reply.reasoning if same_model else ():
        # The model may have been reached over another protocol then.
        if part.field in FIELDS:
            message.setdefault(part.field, json.loads(part.data) if part.data else part.text)
    if reply.calls:
        message["tool_calls"] = [_call(call, ids[call.call_id], same_model) for call in reply.calls]
    return message


def _call(call: ToolCall, wire_id: str, same_model: bool) -> Json:
    attached = json.loads(call.provider_data) if same_model and call.provider_data else {}
    function = {"name": replay.wire_name(call), "arguments": replay.wire_arguments(call)}
    return {**attached, "id": wire_id, "type": "function", "function": function}
