"""Turns whatever a body returned into the result that the log stores and the model reads."""

import base64
import json
from collections.abc import Sequence

from pydantic_core import to_jsonable_python

from pilothouse.errors import one_line
from pilothouse.limits import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS, MAX_NAME_LENGTH, MAX_REASON_BYTES
from pilothouse.redaction import loggable, redact
from pilothouse.text import storable
from pilothouse.tools import Attachment, ToolOutput
from pilothouse.v1 import events_pb2 as ev


def result_of(value: object, limit: int) -> ev.ToolResult:
    """Of a body that returned. `limit` is for the text, and again for the structured part."""
    if not isinstance(value, ToolOutput):
        return ev.ToolResult(status=ev.RESULT_STATUS_OK, text=result_text(value, limit))
    attachments, notes = _attachments(value.attachments)
    text, structured = value.text, b""
    if value.structured is not None:
        text = text or result_text(value.structured, limit)
        structured = _structured(value.structured, limit)
    text = "\n".join(filter(None, [f"Error: {text}" if value.is_error else text, *notes]))
    return ev.ToolResult(
        status=ev.RESULT_STATUS_ERROR if value.is_error else ev.RESULT_STATUS_OK,
        text=loggable(text, limit),
        attachments=attachments,
        structured=structured,
    )


def result_text(value: object, limit: int) -> str:
    """At most `limit` bytes of storable, redacted text. It never raises, as the body has already run."""
    if isinstance(value, str):
        return loggable(value, limit)
    if isinstance(value, bytes | bytearray | memoryview):
        return loggable(bytes(value).decode(errors="replace"), limit)
    try:
        text = json.dumps(_jsonable(value), ensure_ascii=False)
    except Exception as error:
        text = f"The tool ran, but its {type(value).__name__} result cannot be shown: {one_line(error)}"
    return loggable(text, limit)


def _jsonable(value: object) -> object:
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def _structured(value: object, limit: int) -> bytes:
    """Whole and valid, or empty: JSON that is cut is of no use."""
    try:
        text = json.dumps(_jsonable(value), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        data = storable(redact(text)).encode()
        if len(data) > limit:
            return b""
        # A secret may have been a number.
        json.loads(data)
    except (ValueError, TypeError, RecursionError):
        return b""
    return data


def _attachments(given: Sequence[Attachment]) -> tuple[list[ev.Attachment], list[str]]:
    """Those that are kept, and notes for the model on what is not."""
    kept, notes, room = [], [], MAX_ATTACHMENT_BYTES
    for number, each in enumerate(given[:MAX_ATTACHMENTS], 1):
        data = each.data
        if len(data) > room:
            notes.append(
                f"[Attachment {number} was not kept: its {len(data)} bytes pass the limit of "
                f"{MAX_ATTACHMENT_BYTES} for one result.]"
            )
            data = b""
        elif redact(text := data.decode(errors="replace")) != text:
            notes.append(f"[Attachment {number} was not kept: it holds a secret.]")
            data = b""
        room -= len(data)
        kept.append(
            ev.Attachment(
                media_type=loggable(each.media_type, MAX_NAME_LENGTH),
                data=base64.b64encode(data).decode(),
                uri=loggable(each.uri, MAX_REASON_BYTES),
                name=loggable(each.name, MAX_NAME_LENGTH),
            )
        )
    if beyond := given[MAX_ATTACHMENTS:]:
        notes.append(f"[{len(beyond)} more attachments were not kept: the limit is {MAX_ATTACHMENTS}.]")
        notes += [each.uri for each in beyond if each.uri]
    return kept, notes
