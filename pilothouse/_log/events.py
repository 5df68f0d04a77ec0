"""Helpers for single events: their names, their order in a log, and their JSON form."""

import datetime
import json
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse.errors import PilothouseError
from pilothouse.v1 import events_pb2 as ev

HELD = frozenset({ev.TURN_STATUS_SUSPENDED, ev.TURN_STATUS_INTERRUPTED, ev.TURN_STATUS_FAILED})
FINAL = frozenset({ev.TURN_STATUS_COMPLETED, ev.TURN_STATUS_CANCELLED, ev.TURN_STATUS_REJECTED})
# The verdicts of tool selection.
SOME_TOOLS = "some"
ALL_TOOLS = "all"
# The tool with which a model asks for a tool that selection has hidden.
SEARCH_TOOL = "search_tools"
# The tool with which a model loads a skill.
SKILL_TOOL = "read_skill"
# The result of a child session whose answer is empty.
NO_ANSWER = "(The agent finished with no answer.)"
_END_A_REQUEST = frozenset(
    {"assistant_message", "llm_retry", "llm_answer", "compaction_end", "run_end", "turn_hold", "tool_result"}
)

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


def usage_in(event: ev.Event) -> ev.Usage | None:
    """What the model request that this event ends has used, whether it was answered, failed or stopped."""
    kind = event.WhichOneof("body")
    if kind not in _END_A_REQUEST:
        return None
    body = getattr(event, kind)
    for holder in (body, getattr(body, "failure", None)):
        if holder is not None and hasattr(holder, "usage") and holder.HasField("usage"):
            usage: ev.Usage = holder.usage
            return usage
    return None


def add_usage(total: ev.Usage, more: ev.Usage | None) -> None:
    for field, amount in more.ListFields() if more else ():
        setattr(total, field.name, field.name == "estimated" or getattr(total, field.name) + amount)


def cut_cause(cut: ev.CutReason.ValueType) -> str:
    """Follows "the answer was cut short"."""
    by_filter = cut == ev.CUT_REASON_CONTENT_FILTER
    return "by the provider's content filter" if by_filter else "at the model's token limit"


def cut_note(cut: ev.CutReason.ValueType) -> str:
    """Ends the result of a child session whose answer is incomplete."""
    return f"\n\n[The agent's answer is incomplete: it was cut short {cut_cause(cut)}.]"


def wait_in(event: ev.Event) -> ev.ModelWait | None:
    """The wait for a model or a tool worker that this event begins, in the turn or in a descendant."""
    body = event.child_report if event.HasField("child_report") else event.run_end
    return body.wait if body.HasField("wait") else None


def is_stuck(wait: ev.ModelWait) -> bool:
    """Whether it waits for something that is down, and not just in a queue that moves."""
    return wait.HasField("failure") or (bool(wait.tools) and not wait.busy)


def awaited(wait: ev.ModelWait) -> str:
    """Follows "the turn waits"."""
    if tools := ", ".join(wait.tools):
        if wait.busy:
            return f"in the queue for the tool {tools}, whose workers are all busy"
        return (
            f"for a worker to {'declare' if wait.undeclared else 'run'} {tools}; start one with serve_tools"
        )
    models = f"the model {' or '.join(wait.models)}"
    if not wait.HasField("failure"):
        return f"in the queue for {models}, which is at its max_concurrency"
    retry = f"until {_local(wait.retry_time)}, and " if wait.HasField("retry_time") else ""
    return f"for {models}, {retry}at most until {_local(wait.deadline)} ({wait.failure.message})"


def _local(time: Timestamp) -> str:
    return time.ToDatetime(datetime.UTC).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def omissions(tools: Iterable[ev.OmittedTool]) -> str:
    by_reason: dict[str, list[str]] = {}
    for tool in tools:
        by_reason.setdefault(tool.reason, []).append(tool.name)
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())


def unknown_event(event: ev.Event) -> None:
    """Raises for an event from a later version, unless it is marked as safe to skip."""
    if event.WhichOneof("body") is None and not event.ignorable:
        raise UnreadableLog(
            f"event {event.seq} of session {event.session_id} is from a later version; upgrade Pilothouse"
        )


def detached(part: _Part) -> _Part:
    """A part of a message keeps the whole frame that it came in alive; a copy does not."""
    copy = type(part)()
    copy.CopyFrom(part)
    return copy


def seq_before(event: ev.Event) -> int:
    """The seq of the previous event in the log. A restore leaves a gap between the two."""
    return event.session_restored.last_seq if event.HasField("session_restored") else event.seq - 1


def check_order(event: ev.Event, last_seq: int) -> None:
    if event.seq != last_seq + 1 and seq_before(event) != last_seq:
        raise UnreadableLog(f"event {event.seq} follows event {last_seq}; read the log from {last_seq + 1}")


def readable(message: Message) -> dict[str, Any]:
    """The protos' JSON form, except that events say their type and payloads are not base64.

    A field at its default is left out, but the message's own lists are always there.
    """
    document = MessageToDict(message)
    _rewrite(message, document)
    for field in message.DESCRIPTOR.fields:
        if field.is_repeated:
            is_map = field.message_type and field.message_type.GetOptions().map_entry
            document.setdefault(field.json_name, {} if is_map else [])
    return document


def payload(data: bytes) -> Any:
    """The JSON in a `bytes` field, or its text if that is not JSON."""
    text = data.decode(errors="replace")
    try:
        value = json.loads(text)
        # Python also reads NaN, 1e999 and half a surrogate pair, which no strict writer could pass on.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    return value


def _rewrite(message: Message, document: dict[str, Any]) -> None:
    if isinstance(message, ev.Event):
        document["type"] = event_type(message)
    for field, value in message.ListFields():
        name = field.json_name
        if field.type == field.TYPE_BYTES:
            document[name] = [payload(item) for item in value] if field.is_repeated else payload(value)
        elif field.message_type and field.message_type.file.package != "google.protobuf":
            if field.message_type.GetOptions().map_entry:
                parts = [(item, document[name][str(key)]) for key, item in value.items()]
            elif field.is_repeated:
                parts = list(zip(value, document[name], strict=True))
            else:
                parts = [(value, document[name])]
            for part, written in parts:
                if isinstance(part, Message):
                    _rewrite(part, written)
