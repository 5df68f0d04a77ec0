"""Turns the blocks of a server's result into a tool's output."""

import base64
import json
from typing import assert_never

import mcp_types as types

from pilothouse.tools import Attachment, ToolOutput

_ANY_TYPE = "application/octet-stream"


def output_of(result: types.CallToolResult) -> ToolOutput:
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    attachments = [part for part in parts if isinstance(part, Attachment)]
    structured = result.structured_content
    if structured is not None and not _is_told(structured, texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(texts) or ("" if attachments else "(no output)")
    return ToolOutput(text, attachments, structured, result.is_error)


def _part(block: types.ContentBlock) -> str | Attachment:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _decoded(block.mime_type, block.data)
        case types.ResourceLink():
            return Attachment(block.mime_type or _ANY_TYPE, uri=str(block.uri), name=block.name)
        case types.EmbeddedResource():
            resource = block.resource
            if isinstance(resource, types.TextResourceContents):
                return f"[{resource.uri}]\n{resource.text}"
            return _decoded(resource.mime_type or _ANY_TYPE, resource.blob, str(resource.uri))
        case _:
            assert_never(block)


def _decoded(media_type: str, data: str, uri: str = "") -> str | Attachment:
    try:
        return Attachment(media_type, base64.b64decode("".join(data.split()), validate=True), uri)
    except ValueError:
        return f"[A part of type {media_type} was not kept: it is not valid base64.]"


def _is_told(structured: object, texts: list[str]) -> bool:
    """Servers should repeat it as text. The SDK's wrap a plain value or a list as `result`, a block each."""
    told = [_parsed(text) for text in texts]
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        wrapped = structured["result"]
        if wrapped in (*texts, *told, texts, told):
            return True
    return structured in told


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
