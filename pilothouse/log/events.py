"""What every reader of the log needs."""

from typing import Protocol, TypeVar

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.message import Message

from pilothouse.errors import PilothouseError
from pilothouse.v1 import events_pb2 as ev

HELD = frozenset({ev.TURN_STATUS_SUSPENDED, ev.TURN_STATUS_INTERRUPTED, ev.TURN_STATUS_FAILED})
FINAL = frozenset({ev.TURN_STATUS_COMPLETED, ev.TURN_STATUS_CANCELLED, ev.TURN_STATUS_REJECTED})

_Part = TypeVar("_Part", bound=Message)


class UnreadableLog(PilothouseError):
    """An event is unknown to this version, or out of order."""


class _Enum(Protocol):
    @property
    def DESCRIPTOR(self) -> EnumDescriptor: ...


def event_type(event: ev.Event) -> str:
    """Such as `turn/start`; `unknown` for an event from a later version."""
    return (event.WhichOneof("body") or "unknown").replace("_", "/", 1)


def enum_word(enum: _Enum, value: int) -> str:
    """`enum_word(TurnStatus, TURN_STATUS_QUEUED)` is `queued`."""
    names = {member.number: str(member.name) for member in enum.DESCRIPTOR.values}
    prefix = names[0].removesuffix("UNSPECIFIED")
    return names.get(value, str(value)).removeprefix(prefix).lower()


def unknown_event(event: ev.Event) -> None:
    """For a fold that has no use for an event. It may go on only if this version knows what it skips."""
    if event.WhichOneof("body") is None and not event.ignorable:
        raise UnreadableLog(
            f"event {event.seq} of session {event.session_id} is from a later version; upgrade Pilothouse"
        )


def detached(part: _Part) -> _Part:
    """A part of a message keeps the whole frame that it came in alive; a copy does not."""
    copy = type(part)()
    copy.CopyFrom(part)
    return copy


def check_order(event: ev.Event, last_seq: int) -> None:
    if event.seq != last_seq + 1:
        raise UnreadableLog(f"event {event.seq} follows event {last_seq}; read the log from {last_seq + 1}")
