"""Keeps from a summary's request what the agent's own code has kept from its model.

A history processor or a hook may mask or drop a message, and the log still has the original. So each step
notes what the model read in place of the messages that were new to it.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from pydantic import JsonValue
from pydantic_ai.messages import ModelMessage, ModelRequest, ToolReturnPart

from pilothouse._common.limits import KIB
from pilothouse._common.redaction import loggable
from pilothouse._hosted.messages import SendableMessages
from pilothouse._hosted.pydantic_ai.messages import add_data, data_of, text_for_model
from pilothouse._hosted.pydantic_ai.run import last_parts
from pilothouse.model import AssistantReply, Message, Summary, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev

# What the model read, by `_key`.
Rewrites = dict[str, str]

_SAID = "read."
_WITHHELD = "[withheld]"
_MAX_BYTES = 32 * KIB
_PARAGRAPH = "\n\n"

# Those of the request that is being made. They are not logged yet, and its size may be what needs a summary.
_pending: ContextVar[Rewrites | None] = ContextVar("pilothouse_rewrites", default=None)


def _key(message: UserText | ToolReply) -> str:
    if isinstance(message, ToolReply):
        return message.result.call_id
    return _SAID + hashlib.sha256(message.text.encode()).hexdigest()[:24]


def _first_unread(messages: Sequence[Message]) -> int:
    for at in reversed(range(len(messages))):
        if isinstance(reply := messages[at], AssistantReply) and "response" in data_of(reply):
            return at + 1
    return 0


def rewrites_in(
    logged: Sequence[Message], sent: Sequence[ModelMessage], calls: Mapping[str, tuple[str, str]]
) -> Rewrites:
    """`calls` is as in `History`."""
    parts = [part for message in sent if isinstance(message, ModelRequest) for part in message.parts]
    paragraphs = {"", *text_for_model(parts).split(_PARAGRAPH)}
    results = {part.tool_call_id: part for part in parts if isinstance(part, ToolReturnPart)}
    said = text_for_model([part for part in last_parts(sent) if not isinstance(part, ToolReturnPart)])
    rewrites = {}
    for message in logged[_first_unread(logged) :]:
        match message:
            case Summary():
                continue
            case UserText(text) if not paragraphs.issuperset(text.split(_PARAGRAPH)):
                rewrites[_key(message)], said = said, ""
            case ToolReply(result) if not paragraphs.issuperset(result.text.split(_PARAGRAPH)):
                part = results.get(calls.get(result.call_id, ("", ""))[1])
                rewrites[_key(message)] = text_for_model([part] if part else [])
    return {key: loggable(text, _MAX_BYTES) or _WITHHELD for key, text in rewrites.items()}


@contextmanager
def pending(rewrites: Rewrites) -> Iterator[None]:
    token = _pending.set(rewrites)
    try:
        yield
    finally:
        _pending.reset(token)


def keep(rewrites: Rewrites, reply: ev.AssistantMessage, state: dict[str, JsonValue]) -> None:
    """A user's message may outlast the reply after it in a compaction, so its note goes in the state."""
    state.update({key: text for key, text in rewrites.items() if key.startswith(_SAID)})
    if results := {key: text for key, text in rewrites.items() if not key.startswith(_SAID)}:
        add_data(reply, read=results)


def as_read(
    messages: Sequence[Message], state: Mapping[str, JsonValue], *, may_rewrite: bool
) -> list[Message]:
    """With `may_rewrite`, it also withholds what the agent's code has not seen yet."""
    current = _pending.get()
    known = {**state, **(current or {})}
    for message in messages:
        if isinstance(message, AssistantReply):
            known |= data_of(message).get("read", {})
    unseen = _first_unread(messages) if may_rewrite and current is None else len(messages)
    shown = list(messages)
    for at, message in enumerate(SendableMessages().of(messages)):
        # An earlier summary was made of what the model had read.
        if isinstance(message, AssistantReply | Summary):
            continue
        text = known.get(_key(message), _WITHHELD if at >= unseen else None)
        if not isinstance(text, str):
            continue
        if isinstance(message, UserText):
            shown[at] = replace(message, text=text, images=())
        else:
            result = message.result
            shown[at] = ToolReply(ev.ToolResult(call_id=result.call_id, status=result.status, text=text))
    return shown
