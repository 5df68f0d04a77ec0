"""Turns whatever a tool returned or raised into the result that the log stores and the model reads."""

import base64
import json
from collections.abc import Sequence

from pilothouse._common.decoding import NotText, decode
from pilothouse._common.limits import MAX_ATTACHMENT_BYTES, MAX_ATTACHMENTS, MAX_NAME_LENGTH, MAX_REASON_BYTES
from pilothouse._common.redaction import loggable, redact
from pilothouse._common.text import clip, storable
from pilothouse.errors import one_line
from pilothouse.tools._json import NotSerializable, to_json_data
from pilothouse.tools._tool import Attachment, InvalidArguments, ToolError, ToolOutput
from pilothouse.v1 import events_pb2 as ev


class InternalText(str):
    """A built-in tool's result that is for the model, and hidden from a user token."""


def result_of(value: object, limit: int) -> ev.ToolResult:
    """`limit` is for the text, and again for the structured part.

    Raises NotSerializable.
    """
    if not isinstance(value, ToolOutput):
        is_json = not isinstance(value, str | bytes | bytearray | memoryview)
        plain = ev.ToolResult(
            status=ev.RESULT_STATUS_OK, is_json=is_json, internal=isinstance(value, InternalText)
        )
        return _with_text(plain, _text(value), limit)
    attachments, notes = _attachments(value.attachments)
    text, structured, redacted = _text(value.text or ""), b"", False
    if value.structured is not None:
        try:
            data = to_json_data(value.structured)
        except NotSerializable as error:
            if not text:
                raise
            notes.append(f"[The structured part was not kept: {error}.]")
        else:
            text = text or _text(data)
            structured, redacted = _structured(data, limit)
    text = "\n".join(filter(None, [f"Error: {text}" if value.is_error else text, *notes]))
    result = ev.ToolResult(
        status=ev.RESULT_STATUS_ERROR if value.is_error else ev.RESULT_STATUS_OK,
        attachments=attachments,
        structured=structured,
        redacted=redacted,
    )
    return _with_text(result, text, limit)


def _with_text(result: ev.ToolResult, text: str, limit: int) -> ev.ToolResult:
    """Redacts before it cuts, as a cut could leave half a secret."""
    kept = redact(text)
    result.text = clip(kept, limit)
    result.redacted |= kept != text
    return result


def result_of_error(error: BaseException, limit: int) -> ev.ToolResult:
    """For what the tool, or `result_of`, raised. Only a ToolError of the tool's own is expected."""
    if isinstance(error, NotSerializable):
        cause = f"the tool ran, and any effect stands, but what it returned cannot be shown: {error}."
    else:
        cause = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
    return ev.ToolResult(
        status=ev.RESULT_STATUS_ERROR,
        text=loggable(f"Error: {cause}", limit),
        unexpected=isinstance(error, InvalidArguments) or not isinstance(error, ToolError),
    )


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return decode(bytes(value))
        except NotText as error:
            raise NotSerializable(f"{error}; decode the bytes with their encoding, or attach them") from None
    try:
        # Most results are plain already, and this is several times faster than converting them.
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        data = to_json_data(value)
    try:
        return json.dumps(data, ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise NotSerializable(f"cannot be written as JSON: {one_line(error)}") from None


def _structured(data: object, limit: int) -> tuple[bytes, bool]:
    """Whole and valid, or empty: JSON that is cut is of no use. With whether it held a secret."""
    redacted = False
    try:
        text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        kept = redact(text)
        encoded, redacted = storable(kept).encode(), kept != text
        if len(encoded) > limit:
            return b"", redacted
        # A secret may have been a number.
        json.loads(encoded)
    except (ValueError, RecursionError):
        return b"", redacted
    return encoded, redacted


def checked_attachments(result: ev.ToolResult) -> list[str]:
    """Holds those of a finished result to the limits, in place. Returns notes on any that are not kept."""
    given = [Attachment(a.media_type, base64.b64decode(a.data), a.uri, a.name) for a in result.attachments]
    kept, notes = _attachments(given)
    del result.attachments[:]
    result.attachments.extend(kept)
    return notes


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
