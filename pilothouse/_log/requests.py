"""Every request that a model was sent, rebuilt from the log: a step's, a summary's or a standalone one.

The runner builds its requests with the same functions, so the two cannot differ.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, assert_never

from pilothouse._common.text import byte_length
from pilothouse._log.conversation import Conversation, count_images, fair_share
from pilothouse._log.events import enum_word, readable
from pilothouse._log.history import History
from pilothouse.model import AssistantReply, Message, ModelRequest, Summary, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev

_BEFORE_REQUESTS = frozenset(
    ("step_start", "request_header", "llm_retry", "llm_request", "compaction_start", "compaction_end")
)
_ANSWERS = frozenset(("assistant_chunk", "assistant_message", "llm_retry", "llm_answer", "compaction_end"))

_CLOSING = "\nThe record ends here. Write its summary now."

# The least of a message or of a call's arguments that is worth a line.
_LEAST_BYTES = 64
# Arguments have the first claim on the room, up to this. Longer ones are content, like any other text.
_ARGUMENT_BYTES = 512
_TALLY_SHARE = 0.4
_CUT = " [... cut ...] "


@dataclass(frozen=True, slots=True)
class LoggedRequest:
    turn_id: str
    step: int
    request: ModelRequest
    # False when the log ends, or the run stopped, before the model said anything: it may not have been sent.
    answered: bool
    # The last event before it was sent.
    seq: int
    summarises: bool
    # It is no part of the conversation.
    standalone: bool


def model_requests(events: Iterable[ev.Event], before: History | None = None) -> Iterator[LoggedRequest]:
    """Rebuilds the request of every attempt that the log allows for, in order.

    `before` is the fold of any earlier events. It is advanced, and stands at each attempt as that is yielded.
    """
    folded = before or History()
    # The event after which a request may have been sent.
    due: ev.Event | None = None

    def attempt(answered: bool) -> Iterator[LoggedRequest]:
        if due is None:
            return
        if summarises := due.HasField("compaction_start"):
            request = summary_request(due.compaction_start, folded.conversation)
        elif due.HasField("llm_request"):
            request = standalone_request(due.llm_request)
        elif folded.step and folded.header.model:
            request = folded.request()
        else:
            return
        standalone = due.HasField("llm_request")
        yield LoggedRequest(folded.turn_id, folded.steps, request, answered, due.seq, summarises, standalone)

    for event in events:
        kind = event.WhichOneof("body")
        if kind == "compaction_end" and not (due and due.HasField("compaction_start")):
            due = None
        if event.llm_retry.not_sent or event.run_end.HasField("wait") or event.tool_call.parked_call_id:
            due = None
        answered = kind in _ANSWERS
        if answered or kind in ("step_end", "run_end"):
            # The time may have run out before it was sent.
            yield from attempt(answered and event.llm_answer.failure.kind != ev.FAILURE_KIND_TIMEOUT)
            due = None
        folded.apply(event)
        due = event if kind in _BEFORE_REQUESTS else due
    yield from attempt(answered=False)


def request_document(logged: LoggedRequest) -> dict[str, Any]:
    request = logged.request
    return {
        "turnId": logged.turn_id,
        "step": logged.step,
        "answered": logged.answered,
        **({"summarises": True} if logged.summarises else {}),
        "model": request.model,
        "providerModel": request.provider_model,
        "system": request.system,
        "settings": dict(request.settings),
        "tools": [readable(tool) for tool in request.tools],
        **({"answerSchema": request.answer_schema} if request.answer_schema else {}),
        **({"textOnly": True} if request.text_only else {}),
        "messages": [message_document(message) for message in request.messages],
    }


def message_document(message: Message) -> dict[str, Any]:
    match message:
        case UserText():
            images = {"images": [readable(image) for image in message.images]} if message.images else {}
            return {"role": "user", "text": message.text, **images}
        case AssistantReply():
            parts = {"calls": message.calls, "reasoning": message.reasoning}
            present = {name: [readable(item) for item in items] for name, items in parts.items() if items}
            return {"role": "assistant", "text": message.text, **present}
        case ToolReply():
            return {"role": "tool", **readable(message.result)}
        case _:
            assert_never(message)


def standalone_request(logged: ev.LlmRequest) -> ModelRequest:
    """A request outside the conversation, such as a decision agent's request to phrase a reply."""
    settings = json.loads(logged.settings or "{}")
    return ModelRequest(
        logged.model, logged.provider_model, logged.system, (), settings, (UserText(logged.text),)
    )


def summary_request(start: ev.CompactionStart, conversation: Conversation) -> ModelRequest:
    """The summariser's request, from a compaction/start and the conversation as it then stood.

    It is one message of JSON lines. So any model takes it, with or without tools or images, and no
    result can pass for a line of the user's.
    """
    parts = []
    for seq, text in passages(conversation, start.excerpt_bytes):
        if seq > start.through_seq:
            break
        parts.append(text)
    settings = json.loads(start.settings or "{}")
    asked = UserText("".join(parts) + _CLOSING)
    return ModelRequest(start.model, start.provider_model, start.system, (), settings, (asked,))


def passages(conversation: Conversation, limit: int) -> Iterator[tuple[int, str]]:
    """Any earlier summary and then each step, with the seq that it reaches. Each is cut to `limit` bytes."""
    start = 1 if conversation.through_seq else 0
    if start:
        yield conversation.through_seq, render_step(conversation.messages[:start], limit)
    for seq, end in conversation.cuts:
        yield seq, render_step(conversation.messages[start:end], limit)
        start = end


@dataclass(frozen=True, slots=True, eq=False)
class _Line:
    # The one part that may be shortened.
    key: str
    text: str
    fixed: Mapping[str, object] = field(default_factory=dict)
    # Of a call or a result.
    call_id: str = ""

    def written(self, text: str) -> str:
        return json.dumps({**self.fixed, self.key: text}, ensure_ascii=False) + "\n"

    @property
    def frame(self) -> int:
        return byte_length(self.written(""))

    @property
    def least(self) -> int:
        """A result needs only its tool and status."""
        return self.frame + _size(self.text[: len(_CUT) if self.key == "text" else _LEAST_BYTES])

    def within(self, limit: int) -> str:
        """With the start and the end of its text."""
        text, room = self.text, max(0, limit - self.frame)
        kept = min(len(text), room)
        while (size := _size(text)) > room and text != _CUT:
            kept = max(0, min(kept - 1, kept * room // size) if text is not self.text else kept - len(_CUT))
            head = kept * 2 // 3
            text = self.text[:head] + _CUT + self.text[len(self.text) - kept + head :]
        return self.written(text)


def render_step(messages: Sequence[Message], limit: int) -> str:
    """A step as JSON lines in at most `limit` bytes (0: no limit). Calls left out are still counted."""
    tools = {c.call_id: c.name for m in messages if isinstance(m, AssistantReply) for c in m.calls}
    lines = [line for message in messages for line in _lines(message, tools)]
    whole = "".join(line.written(line.text) for line in lines)
    if not limit or byte_length(whole) <= limit:
        return whole
    tally = ""
    if sum(line.least for line in lines) > limit:
        lines, tally = _leave_out(lines, limit)
    sizes = _share(lines, limit - byte_length(tally))
    return "".join(map(_Line.within, lines, sizes)) + tally


def _lines(message: Message, tools: Mapping[str, str]) -> Iterator[_Line]:
    images = {"images": count} if (count := count_images(message)) else {}
    match message:
        case UserText():
            yield _Line("earlier_summary" if isinstance(message, Summary) else "user", message.text, images)
        case AssistantReply():
            if message.text:
                yield _Line("assistant", message.text)
            for call in message.calls:
                arguments = call.arguments.decode(errors="replace")
                yield _Line("arguments", arguments, {"assistant_calls": call.name}, call.call_id)
        case ToolReply(result):
            fixed = {"result_of": tools[result.call_id], "status": enum_word(ev.ResultStatus, result.status)}
            yield _Line("text", result.text, {**fixed, **images}, result.call_id)
        case _:
            assert_never(message)


def _share(lines: Sequence[_Line], limit: int) -> list[int]:
    sizes = [line.least for line in lines]
    whole = [line.frame + _size(line.text) for line in lines]
    calls = [line.frame + _ARGUMENT_BYTES if line.key == "arguments" else 0 for line in lines]
    for claims in (list(map(min, calls, whole)), whole):
        wanted = [max(0, claim - size) for claim, size in zip(claims, sizes, strict=True)]
        most = fair_share(wanted, max(0, limit - sum(sizes)))
        sizes = [size + min(more, most) for size, more in zip(sizes, wanted, strict=True)]
    return sizes


def _leave_out(lines: Sequence[_Line], limit: int) -> tuple[list[_Line], str]:
    """Those that fit, and a line that counts the rest. Messages stay first: a count says little of them."""
    tally_bytes = round(limit * _TALLY_SHARE)
    groups: dict[object, list[_Line]] = {}
    for line in sorted(lines, key=lambda line: bool(line.call_id)):
        groups.setdefault(line.call_id or line, []).append(line)
    room, kept, gone = limit - tally_bytes, set[_Line](), Counter[str]()
    for group in groups.values():
        if (size := sum(line.least for line in group)) <= room:
            room -= size
            kept.update(group)
        else:
            last = group[-1].fixed
            gone[f"{last['result_of']} ({last['status']})" if "result_of" in last else "message"] += 1
    counts = ", ".join(f"{count} x {what}" for what, count in gone.most_common())
    tally = _Line("more_calls_or_messages", f"{gone.total()}: {counts}")
    return [line for line in lines if line in kept], tally.within(tally_bytes)


def _size(text: str) -> int:
    return byte_length(json.dumps(text, ensure_ascii=False)) - 2
