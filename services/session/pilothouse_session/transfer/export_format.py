"""The export format. Every later release must read version 1, so names here and in events.proto stay.

An event is in the protos' JSON form, with its `type`. A `bytes` field is a string of exactly its text, since
parsed JSON would lose spacing and could not be invalid. Bytes that are not UTF-8 are `{"base64": ...}`.
"""

import base64
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from pilothouse._common.text import json_line
from pilothouse._log.events import event_type, unknown_event
from pilothouse._server.request_checks import check_fields
from pilothouse.errors import Refused
from pilothouse.v1.events_pb2 import Event
from pilothouse.v1.session_pb2 import CreateSessionRequest
from pilothouse_session.core.change import timestamp
from pilothouse_session.core.queries import event_count
from pilothouse_session.v1.state_pb2 import State

FORMAT = "pilothouse.session"
VERSION = 1
_BODIES = Event.DESCRIPTOR.oneofs_by_name["body"].fields
_TYPES = frozenset(field.name.replace("_", "/", 1) for field in _BODIES)
_ENVELOPE = [field.json_name for field in Event.DESCRIPTOR.fields if not field.containing_oneof]
_UPGRADE = "if a later release wrote it, upgrade Pilothouse"

Document = dict[str, Any]


class BadLine(Exception):
    """What is wrong with a line, and optionally the way out."""

    def __init__(self, fault: str, way_out: str = "export the session again") -> None:
        super().__init__(fault)
        self.way_out = way_out


@dataclass(frozen=True, slots=True)
class Header:
    session_id: str
    agent: str
    events: int
    user: str = ""
    metadata: bytes = b""


def header_line(state: State) -> str:
    header = Header(state.session_id, state.agent, event_count(state), state.user, state.metadata)
    return _header_line(header, name=state.name, createTime=timestamp(state.created_ms).ToJsonString())


def _header_line(header: Header, **for_people: str) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "events": header.events,
        "sessionId": header.session_id,
        "agent": header.agent,
        **for_people,
    }
    if header.user:
        document["user"] = header.user
    if header.metadata:
        document["metadata"] = header.metadata.decode()
    return json_line(document) + "\n"


def export_text(header: Header, events: Iterable[Event]) -> str:
    return _header_line(header) + "".join(map(event_line, events))


def event_line(event: Event) -> str:
    unknown_event(event)
    document = MessageToDict(event)
    _convert_bytes(Event.DESCRIPTOR, document, _from_base64)
    return json_line({"seq": event.seq, "type": event_type(event)} | document) + "\n"


def read_header(line: str) -> Header:
    """Other keys are passed over, so a later release may add some."""
    not_an_export = "give the file that an export wrote, from its first line"
    header = _object(line, not_an_export)
    if header.get("format") != FORMAT:
        raise BadLine("it is not the header of an exported session", not_an_export)
    if header.get("version") != VERSION:
        raise BadLine(f"this release reads format version {VERSION}, not {header.get('version')!r}", _UPGRADE)
    match header:
        case {"sessionId": str(session_id), "agent": str(agent), "events": int(events)} if events >= 0:
            return Header(session_id, agent, events, *_owner(header))
    raise BadLine("the header needs sessionId and agent as strings, and events as a whole number")


def _owner(header: Document) -> tuple[str, bytes]:
    user, metadata = header.get("user", ""), header.get("metadata", "")
    if not (isinstance(user, str) and isinstance(metadata, str)):
        raise BadLine("its user and metadata must be strings", "write the metadata's JSON as a string")
    try:
        owner = CreateSessionRequest(user=user, metadata=metadata.encode())
        check_fields(owner)
    except ValueError:
        raise BadLine("its user or metadata has half a surrogate pair") from None
    except Refused as refused:
        raise BadLine(refused.message, refused.way_out) from None
    return owner.user, owner.metadata


def read_event(line: str) -> Event:
    document = _object(line, "export the session again")
    kind = document.pop("type", None)
    if not isinstance(kind, str):
        raise BadLine("it is not an event: it has no type")
    if kind not in _TYPES:
        if document.get("ignorable") is not True:
            raise BadLine(f"the event type {kind!r} is unknown", _UPGRADE)
        # Its envelope stays, so that the seqs have no gap.
        kind, document = "unknown", {name: document[name] for name in _ENVELOPE if name in document}
    try:
        _convert_bytes(Event.DESCRIPTOR, document, _to_base64)
        event = ParseDict(document, Event())
    except (ParseError, ValueError, TypeError, OverflowError) as error:
        fault = str(error).partition("\n")[0].rstrip(".")
        raise BadLine(
            f"it is not a valid {kind} event: {fault}", f"restore the line, or {_UPGRADE}"
        ) from None
    if event_type(event) != kind:
        raise BadLine(f"its type is {kind}, but its body is not")
    return event


def _object(line: str, way_out: str) -> Document:
    try:
        document = json.loads(line)
    except json.JSONDecodeError as error:
        fault = error.msg.removesuffix(" at").lower()
        raise BadLine(f"it is not one whole JSON object ({fault} at column {error.colno})", way_out) from None
    except (ValueError, RecursionError):
        raise BadLine("its JSON is nested too deep, or has too long a number", way_out) from None
    if not isinstance(document, dict):
        raise BadLine("it is not a JSON object", way_out)
    return document


def _convert_bytes(message: Descriptor, document: Any, convert: Callable[[Any], Any]) -> None:
    """Also sorts maps, so that one log always gives one file."""
    if not isinstance(document, dict):
        raise ValueError(f"{message.name} must be an object")
    for name, value in document.items():
        field = message.fields_by_camelcase_name.get(name) or message.fields_by_name.get(name)
        if field is None or value is None:
            continue
        if field.type == field.TYPE_BYTES:
            document[name] = list(map(convert, value)) if field.is_repeated else convert(value)
        elif (part := field.message_type) and part.file.package != "google.protobuf":
            if part.GetOptions().map_entry:
                document[name] = dict(sorted(dict(value).items()))
            else:
                for item in value if field.is_repeated else [value]:
                    _convert_bytes(part, item, convert)


def _from_base64(encoded: str) -> str | Document:
    try:
        return base64.b64decode(encoded).decode()
    except UnicodeDecodeError:
        return {"base64": encoded}


def _to_base64(written: object) -> str:
    match written:
        case str():
            return base64.b64encode(written.encode()).decode()
        case {"base64": str(encoded), **others} if not others:
            base64.b64decode(encoded, validate=True)
            return encoded
    raise ValueError("a JSON payload must be written as a string")
