"""Puts past calls and attachments in a form that any model's server accepts.

A part that a server refuses would stay in the history, and fail every later request.
"""

import base64
import functools
import json
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic_core import from_json

from pilothouse._common.limits import MAX_NAME_LENGTH
from pilothouse.v1.events_pb2 import Attachment, ToolCall

# Anthropic limits the characters, and OpenAI the length.
PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")

# Anthropic's limit, in pixels.
_MAX_SIDE = 8000
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# Enough for the segments that come before a photograph's size.
_HEAD_LENGTH = 256 * 1024


def is_json_object(text: str | bytes) -> bool:
    """By the standard of a strict server, which refuses NaN and half a surrogate pair."""
    try:
        return isinstance(from_json(text, allow_inf_nan=False), dict)
    except ValueError:
        return False


def wire_name(call: ToolCall) -> str:
    """A name that the model made up must not get every later request refused."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"


def wire_arguments(call: ToolCall) -> str:
    """Servers parse past arguments, so invalid ones go inside an object, where the model still sees them."""
    if not call.arguments.strip():
        return "{}"
    text = call.arguments.decode(errors="replace")
    if is_json_object(call.arguments):
        return text
    return json.dumps({"invalid_arguments": text}, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Image:
    media_type: str
    # In base64.
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


def with_attachments(
    text: str, attachments: Iterable[Attachment], text_only: bool
) -> tuple[str, list[Image]]:
    """The text with a line for each part that cannot be sent, and the images that can."""
    lines, images = [text] if text else [], []
    for attachment in attachments:
        if isinstance(outcome := _image_or_reason(attachment, text_only), Image):
            images.append(outcome)
        else:
            known = (attachment.name, attachment.media_type, attachment.uri)
            label = ", ".join(" ".join(part[:MAX_NAME_LENGTH].split()) for part in known if part)
            lines.append(f"[Attachment not shown ({label or 'unnamed'}): {outcome}.]")
    return "\n".join(lines), images


def _image_or_reason(attachment: Attachment, text_only: bool) -> Image | str:
    data = attachment.data
    if not data:
        return "it is only a link" if attachment.uri else "it was too large to keep"
    if not attachment.media_type.lower().startswith("image/"):
        return "this model cannot read its type"
    if text_only:
        return "this model takes no images"
    try:
        # Providers refuse an image whose declared type is not its real one.
        media_type, sides = _identify(base64.b64decode(data[:_HEAD_LENGTH], validate=True))
    except (ValueError, struct.error):
        return "it is not a PNG, JPEG, GIF or WebP image"
    if max(sides, default=0) > _MAX_SIDE:
        return f"it is over {_MAX_SIDE} pixels wide or high"
    return Image(media_type, data)


def _identify(head: bytes) -> tuple[str, tuple[int, ...]]:
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png", struct.unpack_from(">II", head, 16)
    if head.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif", struct.unpack_from("<HH", head, 6)
    if head.startswith(b"\xff\xd8\xff"):
        return "image/jpeg", _jpeg_sides(head)
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "image/webp", _webp_sides(head)
    raise ValueError


def _jpeg_sides(head: bytes) -> tuple[int, ...]:
    at = 2
    while at + 9 <= len(head) and head[at] == 0xFF:
        if head[at + 1] in _JPEG_FRAMES:
            return struct.unpack_from(">HH", head, at + 5)
        at += 2 + int.from_bytes(head[at + 2 : at + 4], "big")
    return ()


def _webp_sides(head: bytes) -> tuple[int, ...]:
    number = functools.partial(int.from_bytes, byteorder="little")
    match head[12:16]:
        case b"VP8X":
            return number(head[24:27]) + 1, number(head[27:30]) + 1
        case b"VP8L":
            bits = number(head[21:25])
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    return number(head[26:28]) & 0x3FFF, number(head[28:30]) & 0x3FFF
