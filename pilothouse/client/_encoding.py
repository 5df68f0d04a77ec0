"""Turns what a program gives into the fields of a request, and a typed answer back into an object."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse._common.answers import adapter_for, is_type
from pilothouse._common.images import check_images, image_type
from pilothouse._common.limits import KIB, MAX_ATTACHMENT_BYTES, MAX_NAME_LENGTH
from pilothouse._common.text import storable
from pilothouse._log.events import enum_word
from pilothouse.errors import Refused, invalid, one_line
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE, REFUSAL_REASON_WRONG_STATUS
from pilothouse.v1.events_pb2 import Attachment
from pilothouse.v1.session_pb2 import Turn

if TYPE_CHECKING:
    from pydantic import BaseModel

    from pilothouse.tools import Tool

Model = TypeVar("Model")

Priority = Literal["normal", "batch"]
# Its bytes, or the path of its file.
Image = bytes | str | os.PathLike[str] | Attachment


@overload
def parse_answer(turn: Turn) -> Any: ...
@overload
def parse_answer(turn: Turn, model: type[Model]) -> Model: ...
@overload
def parse_answer(turn: Turn, model: object) -> Any: ...
def parse_answer(turn: Turn, model: object = None) -> Any:
    """The answer of a turn that had a schema: plain JSON values, or else a `model`, which may be any type."""
    if turn.status != ev.TURN_STATUS_COMPLETED:
        cause = f" ({why})" if (why := turn.failure.message or turn.reason) else ""
        message = f"turn {turn.turn_id} is {enum_word(ev.TurnStatus, turn.status)}{cause}, and has no answer"
        raise Refused(REFUSAL_REASON_WRONG_STATUS, message, "parse only a turn that has completed")
    if model is str:
        return turn.answer
    try:
        document = json.loads(turn.answer)
    except ValueError:
        raise invalid(
            f"the answer of turn {turn.turn_id} is not JSON", "submit with an answer_schema"
        ) from None
    return document if model is None else adapter_for(model).validate_json(turn.answer)


def request_fields(
    text: str,
    request: "Mapping[str, object] | BaseModel | None",
    images: Sequence[Image],
    answer_schema: Mapping[str, object] | type | None,
    context: Mapping[str, object] | None,
    client_tools: "Sequence[Tool]",
    priority: Priority,
) -> dict[str, Any]:
    """Those that Run and Submit share."""
    if any(tool.body for tool in client_tools):
        raise invalid("a client tool has a body, which nothing would run", "make it with external_tool")
    if any(tool.hooks or tool.aliases for tool in client_tools):
        raise invalid(
            "a client tool has check, ask_if, summary or aliases, which a request cannot carry",
            "leave them out, or give the tool to the server",
        )
    # By their methods, so that a program with no such models never imports pydantic.
    if not isinstance(request, type) and (dump := getattr(request, "model_dump", None)):
        request = dump(mode="json", by_alias=True)
    if describe := getattr(answer_schema, "model_json_schema", None):
        answer_schema = describe()
    elif is_type(answer_schema):
        answer_schema = None if answer_schema is str else adapter_for(answer_schema).json_schema()
    facts = json_object(context, "context", 'a dict such as {"customer": "c-17"}')
    return {
        "text": storable(text),
        "request": json_object(request, "request", "a dict, or an instance of a pydantic model"),
        "images": attachments(images),
        "answer_schema": json_object(
            answer_schema, "answer schema", "a JSON Schema as a dict, or a pydantic model"
        ),
        "context": facts if context else b"",
        "client_tools": [tool.schema() for tool in client_tools],
        "priority": "" if priority == "normal" else priority,
    }


def owner_fields(user: str | None, metadata: Mapping[str, object] | None) -> dict[str, Any]:
    """Those that say whose a session is."""
    facts = json_object(metadata, "metadata", 'a dict such as {"plan": "gold"}')
    return {"user": "" if user is None else checked_user(user), "metadata": facts if metadata else b""}


def checked_user(user: object) -> str:
    """An empty one is refused: as a filter, it would match the sessions of all users."""
    if not (isinstance(user, str) and user and user.isprintable()):
        raise invalid(f"the user is {user!r}", 'give printable text, such as user="customer-42"')
    return user


def checked_approver(name: object) -> str:
    if not isinstance(name, str):
        raise invalid(f"on_behalf_of is {name!r}", "give the person's name or id as text")
    return storable(name)


def timestamp(moment: datetime | None, name: str) -> Timestamp | None:
    if moment is None:
        return None
    if not isinstance(moment, datetime):
        raise invalid(f"{name} is {moment!r}", "give a datetime")
    stamp = Timestamp()
    # Python reads a time with no zone as local, and protobuf would read it as UTC.
    stamp.FromDatetime(moment.astimezone(UTC))
    return stamp


def timer_fields(after: timedelta | float | None, at: datetime | None) -> dict[str, Any]:
    if isinstance(after, timedelta):
        after = after.total_seconds()
    if isinstance(after, bool) or not isinstance(after, int | float | None):
        raise invalid(f"after is {after!r:.80}", "give a timedelta, or a number of seconds")
    if isinstance(at, datetime) and at.utcoffset() is None:
        raise invalid("at has no time zone", "give an aware datetime, such as datetime(..., tzinfo=UTC)")
    try:
        return {"after": None if after is None else float(after), "at": timestamp(at, "at")}
    except OverflowError:
        raise invalid("the timer's time is out of range", "give one within the next ten years") from None


def turn_status(status: int | str | None) -> ev.TurnStatus.ValueType:
    if not isinstance(status, str):
        return ev.TurnStatus.ValueType(status or 0)
    known = {enum_word(ev.TurnStatus, each): each for each in ev.TurnStatus.values() if each}
    if status not in known:
        raise invalid(f"the status is {status!r}", f"use one of {', '.join(known)}")
    return known[status]


def result_text(result: object) -> str:
    return storable(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False))


def json_object(document: Any, name: str, wanted: str) -> bytes:
    if document is None:
        return b""
    try:
        text = json.dumps(
            {**document}, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_jsonable
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"the {name} is not a JSON object ({one_line(error)})", f"give {wanted}") from None
    return storable(text).encode()


def _jsonable(value: object) -> object:
    """Such as the Decimal or the date that a tool's hooks are given."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)


def attachments(images: Sequence[Image]) -> list[Attachment]:
    """An image's type comes from its first bytes, whatever its file is called."""
    if isinstance(images, bytes | str | os.PathLike | Attachment):
        raise invalid("images is not a list", "write images=[...], even for one")
    attached = [_attachment(image, number) for number, image in enumerate(images, 1)]
    check_images(attached)
    return attached


def _attachment(image: Image, number: int) -> Attachment:
    if isinstance(image, Attachment):
        return image
    if isinstance(image, bytes):
        data, name, label = image, "", f"image {number}"
    else:
        data, name, label = _read(image), storable(Path(image).name[-MAX_NAME_LENGTH:]), f"the image {image}"
    if len(data) > MAX_ATTACHMENT_BYTES:
        message = f"{label} is over the limit of {MAX_ATTACHMENT_BYTES // KIB // KIB} MiB"
        raise Refused(REFUSAL_REASON_TOO_LARGE, message, "scale it down, or save it as JPEG")
    if media_type := image_type(data):
        return Attachment(media_type=media_type, data=base64.b64encode(data).decode(), name=name)
    raise invalid(f"{label} is not a PNG, JPEG, GIF or WebP", "convert it to one of those")


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(MAX_ATTACHMENT_BYTES + 1)
    except OSError as error:
        way_out = "give the path of a file here; a URL is not fetched"
        raise invalid(f"cannot read the image {str(path)[:200]}: {error.strerror}", way_out) from None
