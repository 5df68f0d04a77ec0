"""Translates one message between the log's form and LangChain's.

The log has the text, the calls and the images. `framework_data` adds how LangChain had laid them out, with
the blocks that the log has no field for, such as signed reasoning.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    InvalidToolCall,
    ToolCall,
    ToolMessage,
    message_to_dict,
)
from pydantic_core import to_json, to_jsonable_python

from pilothouse._common.sendable import with_attachments
from pilothouse._common.strict_json import read_json
from pilothouse._common.text import storable
from pilothouse._hosted.host import redacted_json
from pilothouse._hosted.langchain.state import NotStorable, decoded, encoded
from pilothouse.model import AssistantReply, Message, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev

Json = dict[str, Any]
Content = str | list[str | Json]

_CALL_BLOCKS = ("tool_use", "function_call", "tool_call", "tool_call_chunk", "invalid_tool_call")
_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")
# Copies of what the log has, and a response's headers.
_NOT_KEPT = ("tool_calls", "parsed", "headers", "logprobs")
_MEDIA_BLOCKS = ("image", "file", "audio", "video")


def packed(data: Json) -> bytes:
    """Marked, since the agent may once have been another framework's."""
    return storable(json.dumps({"langchain": redacted_json(jsonable(data))}, ensure_ascii=False)).encode()


def unpacked(framework_data: bytes) -> Json:
    return json.loads(framework_data)["langchain"] if framework_data.startswith(b'{"langchain"') else {}


def jsonable(value: Any) -> Any:
    return to_jsonable_python(value, fallback=repr, inf_nan_mode="strings", bytes_mode="base64")


def as_json(message: BaseMessage) -> Json:
    """For `messages_from_dict`."""
    whole: Json = jsonable(message_to_dict(message))
    return whole


def human_message(message: UserText, id_: str) -> HumanMessage:
    return HumanMessage(_plain_content(message.text, message.images), id=id_)


def ai_message(text: str, calls: Sequence[ev.ToolCall], has_reasoning: bool, shape: Json) -> AIMessage:
    """`shape` is from `shape_of`, or empty for another model's reply."""
    valid: list[ToolCall] = []
    invalid: list[InvalidToolCall] = []
    for call in calls:
        if (arguments := arguments_of(call)) is not None:
            valid.append(ToolCall(name=call.name, args=arguments, id=call.provider_id, type="tool_call"))
        else:
            name, given = call.name, call.arguments.decode(errors="replace")
            invalid.append(
                InvalidToolCall(
                    name=name, args=given, id=call.provider_id, error=None, type="invalid_tool_call"
                )
            )
    content: Content = text
    if (layout := shape.get("layout")) is not None:
        # A plugin may have changed the reply, and then the blocks that repeat it are out of date.
        stale: tuple[str, ...] = () if shape["calls"] == _digest(valid) and not invalid else _CALL_BLOCKS
        stale += _REASONING_BLOCKS if shape["has_reasoning"] and not has_reasoning else ()
        layout = [block for block in layout if not (isinstance(block, dict) and block.get("type") in stale)]
        content = _filled(layout, text, shape["text"], ())
    return AIMessage(content, tool_calls=valid, invalid_tool_calls=invalid, **shape.get("fields", {}))


def arguments_of(call: ev.ToolCall) -> Json | None:
    try:
        arguments = read_json(call.arguments.strip() or b"{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) and not call.cut_off else None


def shape_of(message: AIMessage, has_reasoning: bool) -> Json:
    """All of it but its text and its calls."""
    fields = {
        "id": message.id,
        "name": message.name,
        "usage_metadata": message.usage_metadata,
        "additional_kwargs": {k: v for k, v in message.additional_kwargs.items() if k not in _NOT_KEPT},
        "response_metadata": {k: v for k, v in message.response_metadata.items() if k not in _NOT_KEPT},
    }
    shape: Json = {"fields": {key: value for key, value in fields.items() if value}}
    if isinstance(message.content, list):
        shape |= {
            "layout": _layout(message.content, None),
            "text": _digest(str(message.text)),
            "calls": None if message.invalid_tool_calls else _digest(message.tool_calls),
            "has_reasoning": has_reasoning,
        }
    return shape


def calls_of(message: AIMessage) -> list[ev.ToolCall]:
    valid = ((call, to_json(call["args"])) for call in message.tool_calls)
    invalid = ((call, storable(call["args"] or "").encode()) for call in message.invalid_tool_calls)
    return [
        ev.ToolCall(name=call["name"] or "", arguments=arguments, provider_id=call["id"] or "")
        for call, arguments in (*valid, *invalid)
    ]


def reasoning_of(message: BaseMessage) -> str:
    if isinstance(message.content, str) and not message.additional_kwargs:
        return ""
    blocks = message.content_blocks
    return "".join(block.get("reasoning", "") for block in blocks if block["type"] == "reasoning")


def tool_result(message: ToolMessage) -> ev.ToolResult:
    status = ev.RESULT_STATUS_ERROR if message.status == "error" else ev.RESULT_STATUS_OK
    result = ev.ToolResult(status=status, text=storable(message.text))
    fields = {
        "additional_kwargs": message.additional_kwargs,
        "response_metadata": message.response_metadata,
    }
    data: Json = {"name": message.name, "fields": {key: value for key, value in fields.items() if value}}
    if isinstance(message.content, list):
        attachments: list[ev.Attachment] = []
        data |= {"layout": _layout(message.content, attachments), "text": _digest(result.text)}
        result.attachments.extend(attachments)
    if (artifact := message.artifact) is not None:
        try:
            data["artifact"] = encoded(artifact)
        except NotStorable:
            data["artifact"] = encoded(jsonable(artifact))
    result.framework_data = packed(data)
    return result


def tool_message(result: ev.ToolResult, call: ev.ToolCall, id_: str) -> ToolMessage:
    data = unpacked(result.framework_data)
    if (layout := data.get("layout")) is not None:
        content = _filled(layout, result.text, data["text"], result.attachments)
    else:
        content = _plain_content(result.text, result.attachments)
    return ToolMessage(
        content,
        id=id_,
        tool_call_id=call.provider_id,
        name=data.get("name", call.name),
        status="success" if result.status in (ev.RESULT_STATUS_OK, ev.RESULT_STATUS_PARKED) else "error",
        artifact=decoded(data["artifact"]) if "artifact" in data else None,
        **data.get("fields", {}),
    )


def log_message(message: BaseMessage, call_ids: dict[str, str]) -> Message:
    """For another model. `call_ids` gives the log's id for a provider's."""
    if isinstance(message, AIMessage):
        calls = calls_of(message)
        for call in calls:
            call.call_id = call_ids.get(call.provider_id, call.provider_id)
        return AssistantReply(str(message.text), calls)
    if isinstance(message, ToolMessage):
        result = tool_result(message)
        result.call_id = call_ids.get(message.tool_call_id, message.tool_call_id)
        return ToolReply(result)
    images: list[ev.Attachment] = []
    _layout(list(map(dict, message.content_blocks)), images)
    return UserText(str(message.text), images)


def _plain_content(text: str, attachments: Sequence[ev.Attachment]) -> Content:
    if not attachments:
        return text
    text, images = with_attachments(text, attachments, text_only=False)
    blocks: list[str | Json] = [{"type": "text", "text": text}] if text else []
    return blocks + [{"type": "image", "base64": each.data, "mime_type": each.media_type} for each in images]


def _layout(content: Iterable[Any], attachments: list[ev.Attachment] | None) -> list[Any]:
    """The blocks, with its length for each text, and with media moved to any `attachments`."""
    layout: list[Any] = []
    for block in content:
        if isinstance(block, str):
            layout.append(len(block))
        elif block.get("type") == "text" and isinstance(block.get("text"), str):
            layout.append({**block, "text": len(block["text"])})
        elif attachments is not None and block.get("base64") and block.get("type") in _MEDIA_BLOCKS:
            layout.append({**block, "base64": len(attachments)})
            attachments.append(ev.Attachment(media_type=block.get("mime_type") or "", data=block["base64"]))
        else:
            layout.append(block)
    return layout


def _filled(layout: list[Any], text: str, digest: int, attachments: Sequence[ev.Attachment]) -> Content:
    """A text that has changed, as by being cut to an excerpt, goes whole in the place of its first part."""
    is_same = digest == _digest(text)

    def blocks() -> Iterator[str | Json]:
        at = 0
        for block in layout:
            length = block if isinstance(block, int) else block.get("text")
            if isinstance(length, int):
                part = text[at : at + length] if is_same else text[at:]
                at += len(part)
                if is_same:
                    yield part if isinstance(block, int) else {**block, "text": part}
                elif part:
                    yield {"type": "text", "text": part}
            elif not isinstance(number := block.get("base64"), int):
                yield block
            elif number < len(attachments) and attachments[number].data:
                yield {**block, "base64": attachments[number].data}
        if text[at:]:
            yield {"type": "text", "text": text[at:]}

    return list(blocks())


def _digest(value: object) -> int:
    if isinstance(value, list):
        value = [(call["id"], call["name"], call["args"]) for call in value]
    return zlib.crc32(ascii(value).encode())
