"""The summariser's request, from a compaction/start and the conversation as it then stood.

It is one message of JSON lines. So any model takes it, with or without tools or images, and no
result can pass for a line of the user's.
"""

import json
from collections.abc import Iterator, Sequence
from typing import assert_never

from pilothouse.log.conversation import Conversation, Summary
from pilothouse.log.events import enum_word
from pilothouse.log.excerpts import fair_share
from pilothouse.log.weights import count_images
from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.text import byte_length, clip
from pilothouse.v1 import events_pb2 as ev

_CLOSING = "\nThe record ends here. Write its summary now."
_LEAST_LINE_BYTES = 200


def summary_request(start: ev.CompactionStart, conversation: Conversation) -> ModelRequest:
    record = []
    for seq, text in passages(conversation, start.excerpt_bytes):
        if seq > start.through_seq:
            break
        record.append(text)
    settings = json.loads(start.settings or "{}")
    asked = UserText("".join(record) + _CLOSING)
    return ModelRequest(start.model, start.provider_model, start.system, (), settings, (asked,))


def passages(conversation: Conversation, limit: int) -> Iterator[tuple[int, str]]:
    """Any earlier summary and then each step, with the seq that it reaches. Each is cut to `limit` bytes."""
    start = 1 if conversation.through_seq else 0
    if start:
        yield conversation.through_seq, _passage(conversation.messages[:start], limit)
    for seq, end in conversation.cuts:
        yield seq, _passage(conversation.messages[start:end], limit)
        start = end


def _passage(messages: Sequence[Message], limit: int) -> str:
    tools = {c.call_id: c.name for m in messages if isinstance(m, AssistantReply) for c in m.calls}
    lines = [json.dumps(line, ensure_ascii=False) + "\n" for m in messages for line in _lines(m, tools)]
    if not limit:
        return "".join(lines)
    share = max(_LEAST_LINE_BYTES, fair_share([byte_length(line) for line in lines], limit))
    return clip("".join(clip(line, share) for line in lines), limit)


def _lines(message: Message, tools: dict[str, str]) -> Iterator[dict[str, object]]:
    images = {"images": count} if (count := count_images(message)) else {}
    match message:
        case UserText():
            yield {"earlier_summary" if isinstance(message, Summary) else "user": message.text, **images}
        case AssistantReply():
            if message.text:
                yield {"assistant": message.text}
            for call in message.calls:
                yield {"assistant_calls": call.name, "arguments": call.arguments.decode(errors="replace")}
        case ToolReply(result):
            status = enum_word(ev.ResultStatus, result.status)
            yield {"result_of": tools[result.call_id], "status": status, "text": result.text, **images}
        case _:
            assert_never(message)
