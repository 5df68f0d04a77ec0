"""OpenAI's Responses protocol, streamed and stateless: first the request, then the answer.

The output items of an answer are stored with it, and put together again for each later request.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from pilothouse._common.finish_reasons import cut_by
from pilothouse._common.limits import MAX_CALLS_PER_STEP, MAX_NAME_LENGTH
from pilothouse._common.sendable import is_json_object, with_attachments
from pilothouse._common.text import storable
from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.provider import Completion
from pilothouse.v1.events_pb2 import (
    CUT_REASON_LENGTH,
    CUT_REASON_UNSPECIFIED,
    AssistantChunk,
    AssistantMessage,
    Attachment,
    Reasoning,
    ToolCall,
    Usage,
)
from pilothouse_runner.providers import answer_format, failures
from pilothouse_runner.providers.adaptations import Adaptation, adaptations_in
from pilothouse_runner.providers.connection import Endpoint
from pilothouse_runner.providers.encoding import (
    MessageEncoder,
    PastCalls,
    function_of,
    is_from_same_model,
    result_text,
    to_json,
)
from pilothouse_runner.providers.failures import classify
from pilothouse_runner.providers.http import HttpProvider
from pilothouse_runner.providers.settings import for_responses, sendable
from pilothouse_runner.providers.streaming import SizeMeter, TextBuffer
from pilothouse_runner.providers.wire import (
    Json,
    as_count,
    as_object,
    as_objects,
    as_text,
    dump,
    openai_usage,
)

# The last three would make the server, and not the log, hold the conversation.
_RESERVED_SETTINGS = ("input", "instructions", "previous_response_id", "conversation", "background")
_ENCRYPTED_REASONING = "reasoning.encrypted_content"

# The type of item that each kind of delta adds to.
_DELTAS = {
    "response.output_text.delta": "message",
    "response.function_call_arguments.delta": "function_call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
}
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_KEPT_FIELDS = {
    "message": ("id", "phase"),
    "function_call": ("id", "call_id", "name", "status"),
    "reasoning": ("id", "summary", "content", "encrypted_content"),
}
# An item that holds nothing still takes room.
_MAX_ITEMS = 4096

# Of the reasoning whose `data` lists the items in order, without what the log holds elsewhere.
_ITEMS_FIELD = "output_items"
_PARAGRAPH = "\n\n"


class ResponsesProvider(HttpProvider):
    def _endpoint(self) -> Endpoint:
        return Endpoint(self.config, "/responses")

    @staticmethod
    def encode(request: ModelRequest) -> tuple[bytes, dict[str, str]]:
        return encode_body(request), {}

    def _assembler(self, request: ModelRequest) -> ResponsesAssembler:
        return ResponsesAssembler()


def encode_body(request: ModelRequest) -> bytes:
    conversation = _InputItems.of(request)
    body: Json = {
        "model": request.provider_model,
        "stream": True,
        "store": False,
        **sendable(for_responses(request.settings), request, _RESERVED_SETTINGS),
    }
    asked = body.pop("include", None)
    if Adaptation.NO_INCLUDE not in adaptations_in(request.settings):
        others = asked if isinstance(asked, list) else []
        body["include"] = [_ENCRYPTED_REASONING, *(name for name in others if name != _ENCRYPTED_REASONING)]
    if system := answer_format.system_prompt(request):
        body["instructions"] = system
    if request.tools:
        # Unless told otherwise, the server makes a schema strict, and so each optional property required.
        body["tools"] = [
            {"type": "function", **function_of(tool, request), "strict": False} for tool in request.tools
        ]
    if wanted := answer_format.openai_format(request):
        body["text"] = {**as_object(body.get("text")), "format": {"type": "json_schema", **wanted}}
    return conversation.body(body)


class _InputItems(MessageEncoder):
    def __init__(self, frame: ModelRequest) -> None:
        super().__init__(frame)
        self._calls = PastCalls(frame)
        self._with_reasoning = Adaptation.NO_PAST_REASONING not in adaptations_in(frame.settings)

    def body(self, fields: Json) -> bytes:
        return self._body(fields, (), key="input")

    def _add(self, message: Message) -> None:
        for item in self._items(message):
            self._append_final(to_json(item))

    def _items(self, message: Message) -> list[Json]:
        match message:
            case UserText(text, images):
                return [{"type": "message", "role": "user", "content": self._content(text, images)}]
            case AssistantReply():
                return self._reply(message)
            case ToolReply(result):
                output = self._content(result_text(result), result.attachments)
                return [
                    {"type": "function_call_output", "call_id": self._calls.id_of(result), "output": output}
                ]
            case _:
                assert_never(message)

    def _reply(self, reply: AssistantReply) -> list[Json]:
        same_model = is_from_same_model(reply, self._frame)
        calls = [self._call(call, same_model) for call in reply.calls]
        if same_model and (restored := _restore_items(reply, calls, with_reasoning=self._with_reasoning)):
            return restored
        said = {"type": "message", "role": "assistant", "content": reply.text}
        return [said, *calls] if reply.text.strip() else calls

    def _call(self, call: ToolCall, same_model: bool) -> Json:
        wire_id, name, arguments = self._calls.add(call, same_model=same_model)
        return {"type": "function_call", "call_id": wire_id, "name": name, "arguments": arguments}

    def _content(self, text: str, attachments: Sequence[Attachment]) -> str | list[Json]:
        text, images = with_attachments(text, attachments, self._frame.text_only)
        if not images:
            return text
        parts: list[Json] = [
            {"type": "input_image", "image_url": each.url, "detail": "auto"} for each in images
        ]
        return [{"type": "input_text", "text": text}, *parts] if text else parts


@dataclass(slots=True)
class _Item:
    type: str
    index: object
    fields: Json
    # Its text, arguments or readable reasoning.
    pieces: TextBuffer
    done: bool = False


class ResponsesAssembler:
    """Folds the events of one attempt into a Completion."""

    def __init__(self) -> None:
        self._meter = SizeMeter()
        self._items: list[_Item] = []
        self._refusal = TextBuffer(self._meter)
        # The item of each type that last showed any text.
        self._last_shown: dict[str, _Item] = {}
        self._finish_reason = ""
        self._incomplete = False
        self.usage: Usage | None = None
        self.finished = False

    @property
    def size(self) -> int:
        return self._meter.size

    def add(self, chunk: Json) -> AssistantChunk | None:
        kind, index = as_text(chunk.get("type")), chunk.get("output_index")
        if kind in _DELTAS:
            item = self._find(_DELTAS[kind], chunk.get("item_id"), index)
            return self._extend(item or self._open(_DELTAS[kind], index), as_text(chunk.get("delta")))
        if kind in _FINAL_EVENTS:
            return self._end(as_object(chunk.get("response")), kind.removeprefix("response."))
        if chunk.get("object") == "response":
            return self._end(chunk, as_text(chunk.get("status")) or "completed")
        if kind == "error" or chunk.get("error") or chunk.get("object") == "error":
            raise classify(chunk)
        match kind:
            case "response.output_item.added" | "response.output_item.done":
                return self._take(as_object(chunk.get("item")), index, done=kind.endswith("done"))
            case "response.reasoning_summary_part.added" if chunk.get("summary_index"):
                item = self._find("reasoning", chunk.get("item_id"), index)
                return self._extend(item, _PARAGRAPH) if item else None
            case "response.refusal.delta":
                self._refusal.add(as_text(chunk.get("delta")))
        return None

    def flush(self) -> AssistantChunk | None:
        text = "".join(item.pieces.flush() for item in self._items if item.type == "message")
        return AssistantChunk(text=text) if text else None

    def completion(self) -> Completion:
        if not self.finished:
            raise failures.truncated()
        if self._refusal:
            raise failures.refused(self._refusal.text())
        kept: list[_Item] = []
        calls: list[ToolCall] = []
        for item in self._items:
            if item.type == "function_call":
                # A call that came twice under one id must not run twice.
                if (call := self._call(item)).provider_id and call in calls:
                    continue
                calls.append(call)
            if item.type != "message" or item.pieces:
                kept.append(item)
        outlines = [_outline(item) for item in kept]
        thought = (item.pieces.text() for item in kept if item.type == "reasoning" and item.pieces)
        message = AssistantMessage(
            text=_answer_text(outlines),
            reasoning=_store_items(outlines, _PARAGRAPH.join(thought)),
            usage=self.usage,
            finish_reason=self._finish_reason,
            cut=cut_by(self._finish_reason)
            or (CUT_REASON_LENGTH if self._incomplete else CUT_REASON_UNSPECIFIED),
        )
        return Completion(message, calls)

    def _call(self, item: _Item) -> ToolCall:
        arguments = item.pieces.text().encode()
        name, call_id = (storable(as_text(item.fields.get(key))) for key in ("name", "call_id"))
        is_whole = is_json_object(arguments) and item.fields.get("status") != "incomplete"
        cut_off = self._incomplete and not is_whole
        return ToolCall(
            name=name[:MAX_NAME_LENGTH], arguments=arguments, provider_id=call_id, cut_off=cut_off
        )

    def _end(self, response: Json, status: str) -> AssistantChunk | None:
        counts = as_object(response.get("usage"))
        self.usage, self.finished = openai_usage(counts, "input_tokens", "output_tokens"), True
        if status == "failed" or response.get("error"):
            raise classify({"error": response.get("error") or "the response failed"})
        status = as_text(response.get("status")) or status
        if status not in ("completed", "incomplete"):
            raise failures.gave_up(status)
        shown = self._catch_up(as_objects(response.get("output")))
        reason = as_text(as_object(response.get("incomplete_details")).get("reason"))
        # Ollama calls an answer complete that it has cut.
        if 0 < as_count(response.get("max_output_tokens")) <= as_count(counts.get("output_tokens")):
            reason = reason or "max_output_tokens"
        self._finish_reason = storable(reason or status)[:MAX_NAME_LENGTH]
        self._incomplete = self._finish_reason != "completed"
        text, reasoning = "".join(each.text for each in shown), "".join(each.reasoning for each in shown)
        return AssistantChunk(text=text, reasoning=reasoning) if text or reasoning else None

    def _catch_up(self, output: list[Json]) -> list[AssistantChunk]:
        """For what was not streamed. Items are paired by order, since a gateway may change their ids."""
        streamed = {kind: iter([item for item in self._items if item.type == kind]) for kind in _KEPT_FIELDS}
        shown = (
            self._update(next(streamed[kind], None) or self._open(kind, index), given, done=True)
            for index, given in enumerate(output)
            if (kind := as_text(given.get("type"))) in _KEPT_FIELDS
        )
        return [chunk for chunk in shown if chunk]

    def _take(self, given: Json, index: object, *, done: bool) -> AssistantChunk | None:
        if (kind := as_text(given.get("type"))) not in _KEPT_FIELDS:
            return None
        item = self._find(kind, given.get("id"), index) if done else None
        return self._update(item or self._open(kind, index), given, done=done)

    def _update(self, item: _Item, given: Json, *, done: bool) -> AssistantChunk | None:
        if item.done:
            return None
        item.done = done
        # Encrypted reasoning is whole only once its item is done.
        for key in _KEPT_FIELDS[item.type] if done or item.type != "reasoning" else ("id",):
            if (value := given.get(key)) and value != item.fields.get(key):
                self._meter.count(dump(value))
                item.fields[key] = value
        if not done:
            return None
        if not self._refusal:
            self._refusal.add("".join(as_text(p.get("refusal")) for p in as_objects(given.get("content"))))
        whole, streamed = storable(_text_of(given)), item.pieces.text()
        return self._extend(item, whole[len(streamed) :]) if whole.startswith(streamed) else None

    def _find(self, kind: str, item_id: object, index: object) -> _Item | None:
        """By id, or else the open one at the index. Gateways change ids, and Ollama repeats indexes."""
        at_index = None
        for item in reversed(self._items):
            if item.type == kind:
                if item_id and item.fields.get("id") == item_id:
                    return item
                if at_index is None and not item.done and index in (None, item.index):
                    at_index = item
        return at_index

    def _open(self, kind: str, index: object) -> _Item:
        if len(self._items) == _MAX_ITEMS:
            raise failures.oversized(f"{_MAX_ITEMS} items")
        if kind == "function_call" and sum(item.type == kind for item in self._items) == MAX_CALLS_PER_STEP:
            raise failures.oversized(f"{MAX_CALLS_PER_STEP} tool calls")
        self._items.append(_Item(kind, index, {}, TextBuffer(self._meter)))
        return self._items[-1]

    def _extend(self, item: _Item, piece: str) -> AssistantChunk | None:
        added = item.pieces.add(piece)
        if not added or item.type == "function_call":
            return None
        if self._last_shown.get(item.type, item) is not item:
            added = _PARAGRAPH + added
        self._last_shown[item.type] = item
        return AssistantChunk(text=added) if item.type == "message" else AssistantChunk(reasoning=added)


def _text_of(given: Json) -> str:
    if given["type"] == "function_call":
        arguments = given.get("arguments")
        return as_text(arguments) if isinstance(arguments, str | None) else dump(arguments).decode()
    summary = _PARAGRAPH.join(as_text(part.get("text")) for part in as_objects(given.get("summary")))
    return summary or "".join(as_text(part.get("text")) for part in as_objects(given.get("content")))


def _outline(item: _Item) -> Json:
    if item.type == "reasoning":
        return {"type": item.type, "summary": [], **item.fields}
    kept: Json = {key: item.fields[key] for key in ("id", "phase") if key in item.fields}
    return {"type": item.type, **kept, **({"text": item.pieces.text()} if item.type == "message" else {})}


def _answer_text(items: Sequence[Json]) -> str:
    """Commentary that leads up to a final answer is no part of it."""
    messages = [item for item in items if item.get("type") == "message" and item.get("text")]
    final = [message for message in messages if message.get("phase") == "final_answer"]
    return _PARAGRAPH.join(as_text(message["text"]) for message in final or messages)


def _store_items(items: Sequence[Json], shown_reasoning: str) -> list[Reasoning]:
    """`items` are reasoning items in full, messages with their `text`, and calls with only their ids."""
    kinds = [item["type"] for item in items]
    if not shown_reasoning and "reasoning" not in kinds and not any(item.get("phase") for item in items):
        return []
    if kinds.count("message") == 1:
        items = [{key: value for key, value in item.items() if key != "text"} for item in items]
    return [Reasoning(field=_ITEMS_FIELD, text=shown_reasoning, data=dump(items))]


def _restore_items(
    reply: AssistantReply, calls: Sequence[Json], *, with_reasoning: bool
) -> list[Json] | None:
    """None for a reply with no stored items, or one that a hook has changed so that they no longer fit."""
    stored = next((part.data for part in reply.reasoning if part.field == _ITEMS_FIELD), b"")
    items = [
        {"text": reply.text, **item} if item.get("type") == "message" else item
        for item in as_objects(json.loads(stored or "[]"))
    ]
    kinds = [item.get("type") for item in items]
    if not items or _answer_text(items) != reply.text or kinds.count("function_call") != len(calls):
        return None
    # The server refuses reasoning that nothing follows, and cannot look up any that it did not hand over.
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    keeps = with_reasoning and all(item.get("encrypted_content") or item.get("content") for item in thoughts)
    # An id ties its item to the reasoning before it, so the two go back together or not at all.
    with_ids = keeps and bool(thoughts)
    restored, next_call = [], iter(calls)
    for item in items:
        named = {"id": item["id"]} if with_ids and item.get("id") else {}
        match item.get("type"):
            case "reasoning" if keeps:
                restored.append(item)
            case "function_call":
                restored.append(next(next_call) | named)
            case "message":
                restored.append(_restored_message(item, named))
    return restored


def _restored_message(item: Json, named: Json) -> Json:
    phase = {"phase": item["phase"]} if item.get("phase") else {}
    message = {"type": "message", "role": "assistant", **phase}
    if not named:
        return {**message, "content": item["text"]}
    content = [{"type": "output_text", "text": item["text"], "annotations": []}]
    return {**message, **named, "status": "completed", "content": content}
