"""Anthropic's Messages protocol, streamed: first the request, then the answer.

An answer's thinking is stored with its place among the text and calls, and put back for each later request.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import assert_never
from urllib.parse import quote, urlsplit

from pydantic import JsonValue

from pilothouse._common.finish_reasons import cut_by, is_a_failure
from pilothouse._common.http_client import anthropic_headers
from pilothouse._common.limits import MAX_CALLS_PER_STEP, MAX_NAME_LENGTH
from pilothouse._common.sendable import is_json_object, with_attachments
from pilothouse._common.text import storable
from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.provider import Completion
from pilothouse.v1.events_pb2 import (
    RESULT_STATUS_OK,
    AssistantChunk,
    AssistantMessage,
    Attachment,
    Reasoning,
    ToolCall,
    ToolResult,
    ToolSchema,
    Usage,
)
from pilothouse_runner.providers import answer_format, failures
from pilothouse_runner.providers.answer_format import system_prompt
from pilothouse_runner.providers.connection import Endpoint, header_value
from pilothouse_runner.providers.encoding import (
    MessageEncoder,
    PastCalls,
    is_from_same_model,
    result_text,
    to_json,
)
from pilothouse_runner.providers.failures import classify, oversized
from pilothouse_runner.providers.http import HttpProvider
from pilothouse_runner.providers.settings import declared_window, for_anthropic, sendable
from pilothouse_runner.providers.streaming import SizeMeter, TextBuffer
from pilothouse_runner.providers.tool_schemas import wire_tool
from pilothouse_runner.providers.wire import Json, as_count, as_object, as_objects, as_text, dump, parse

DEFAULT_MAX_TOKENS = 16384
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_RESERVED_SETTINGS = ("system", "messages", "betas")
# Anthropic's limits on one schema.
_MAX_OPTIONAL, _MAX_UNIONS = 24, 16

# The protocol refuses blank text.
_NOTHING = "[empty]"
# Roles alternate, so this many messages hold the user's last two, which get cache marks.
_TAIL_LENGTH = 4

# Each type of delta, with its block's type and the key that holds its piece.
_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("thinking", "signature"),
    "input_json_delta": ("tool_use", "partial_json"),
}
# A block that holds nothing still takes room.
_MAX_BLOCKS = 4096

_THINKING_TYPES = ("thinking", "redacted_thinking")
# The order of the blocks, without what the log holds elsewhere, and the fingerprint.
_LAYOUT = "content_blocks"


class AnthropicProvider(HttpProvider):
    def defaults(self) -> Mapping[str, JsonValue]:
        """The protocol demands `max_tokens`, and counts thinking toward it."""
        window = declared_window(self)
        answer = min(DEFAULT_MAX_TOKENS, max(1, window // 4)) if window else DEFAULT_MAX_TOKENS
        thinking = as_count(as_object(self.config.settings.get("thinking")).get("budget_tokens"))
        return {"max_tokens": answer + thinking, **super().defaults()}

    def _endpoint(self) -> Endpoint:
        # Anthropic's own clients take a base without the version, and OpenAI's one with it.
        versioned = urlsplit(self.config.base_url).path.rstrip("/").endswith("/v1")
        return Endpoint(self.config, "/messages" if versioned else "/v1/messages", key_header="x-api-key")

    @staticmethod
    def encode(request: ModelRequest) -> tuple[bytes, dict[str, str]]:
        body, betas = encode_body(request)
        headers = anthropic_headers()
        if workspace := headers.get("anthropic-workspace-id"):
            header_value(workspace, "ANTHROPIC_WORKSPACE_ID")
        if betas:
            headers["anthropic-beta"] = ",".join(betas)
        return body, headers

    def _has_plain_names(self, request: ModelRequest) -> bool:
        return True

    def _assembler(self, request: ModelRequest) -> AnthropicAssembler:
        return AnthropicAssembler(request)


def encode_body(request: ModelRequest) -> tuple[bytes, list[str]]:
    """With the betas that it needs."""
    conversation = _Messages.of(request)
    body: Json = {
        "model": request.provider_model,
        "max_tokens": DEFAULT_MAX_TOKENS,
        "stream": True,
        **sendable(for_anthropic(request.settings), request, _RESERVED_SETTINGS),
    }
    if schema := _enforceable(request):
        wanted = {"type": "json_schema", "schema": schema}
        body["output_config"] = {**as_object(body.get("output_config")), "format": wanted}
    _bind_thinking(body, conversation.has_stale_thinking)
    mark = body.pop("cache_control", {"type": "ephemeral"})
    cache_mark = {"type": "ephemeral", **as_object(mark)} if mark else None
    return conversation.body(body, cache_mark), _betas(request, body)


def _betas(request: ModelRequest, body: Json) -> list[str]:
    asked = request.settings.get("betas") or []
    names = [quote(str(name), safe=",") for name in (asked if isinstance(asked, list) else [asked])]
    if "block_binding" in as_object(body.get("thinking")) and _BINDING_BETA not in names:
        names.append(_BINDING_BETA)
    return names


def _bind_thinking(body: Json, stale: bool) -> None:
    thinking = dict(as_object(body.get("thinking")))
    if stale:
        # A model that thinks unasked does so adaptively.
        thinking = {
            "type": "adaptive",
            "block_binding": {"prefix_mismatch_behavior": "drop_block"},
        } | thinking
    if not thinking.get("block_binding"):
        thinking.pop("block_binding", None)
    body.pop("thinking", None)
    if thinking:
        body["thinking"] = thinking


def _enforceable(request: ModelRequest) -> Json | None:
    # A decision agent asks for its parameters in OpenAI's form, as `response_format`.
    asked = as_object(as_object(request.settings.get("response_format")).get("json_schema"))
    schema: Json | None = answer_format.native_schema(request) or as_object(asked.get("schema"))
    if not schema or (schema := answer_format.subset(schema)) is None:
        return None
    parts = list(answer_format.parts_of(schema))
    optional = sum(len(part["properties"]) - len(part["required"]) for part in parts if "properties" in part)
    unions = sum("anyOf" in part or isinstance(part["type"], list) for part in parts)
    return schema if optional <= _MAX_OPTIONAL and unions <= _MAX_UNIONS else None


class _Messages(MessageEncoder):
    """Claude binds each thinking block to the system prompt, the tools and the messages before it.

    A reply is stored with a fingerprint of all that. When that no longer matches, its thinking is stale.
    """

    def __init__(self, frame: ModelRequest) -> None:
        super().__init__(frame)
        system = system_prompt(frame)
        self.has_stale_thinking = False
        self._system: list[Json] = [_text(system)] if system.strip() else []
        self._tools = [_tool(tool) for tool in frame.tools]
        self._latest: list[Json] = []
        self._calls = PastCalls(frame, plain_names=True)
        self._final_hash = hashlib.sha256(to_json([self._system, self._tools]))

    def body(self, fields: Json, cache_mark: Json | None) -> bytes:
        """The head is marked for an agent's other sessions, and the end for the next step.

        The previous end is marked too, since the server looks back only 20 blocks for it.
        """
        head = {name: part for name, part in (("system", self._system), ("tools", self._tools)) if part}
        latest = [dict(message) for message in self._latest]
        if cache_mark:
            for name in list(head)[:1]:
                head[name] = _marked(head[name], cache_mark)
            for message in [each for each in latest if each["role"] == "user"][-2:]:
                message["content"] = _marked(message["content"], cache_mark)
        return self._body(fields | head, latest)

    def fingerprint(self, reply: Sequence[Json]) -> str:
        """A hash of the conversation so far, followed by these blocks."""
        whole = self._final_hash.copy()
        for message in self._latest:
            whole.update(to_json(message))
        whole.update(json.dumps(reply, sort_keys=True).encode())
        return whole.hexdigest()[:32]

    def _add(self, message: Message) -> None:
        match message:
            case UserText(text, images):
                self._add_blocks("user", self._content(text, images))
            case AssistantReply():
                self._add_blocks("assistant", self._reply(message))
            case ToolReply(result):
                self._add_blocks("user", [self._result(result)])
            case _:
                assert_never(message)

    def _add_blocks(self, role: str, blocks: list[Json]) -> None:
        if self._latest and self._latest[-1]["role"] == role:
            self._latest[-1]["content"] += blocks
        elif blocks:
            self._latest.append({"role": role, "content": blocks})
        if len(self._latest) > _TAIL_LENGTH:
            encoded = to_json(self._latest.pop(0))
            self._append_final(encoded)
            self._final_hash.update(encoded)

    def _reply(self, reply: AssistantReply) -> list[Json]:
        same_model = is_from_same_model(reply, self._frame)
        calls = [self._call(call, same_model) for call in reply.calls]
        plain = [_text(reply.text), *calls] if reply.text.strip() else calls
        kept = _restore_thinking(reply, calls) if plain and same_model else None
        if kept is None:
            return plain
        if kept.fingerprint and kept.fingerprint != self.fingerprint(kept.blocks):
            if not _server_drops_stale_thinking(self._frame):
                return plain
            self.has_stale_thinking = True
        return kept.blocks

    def _call(self, call: ToolCall, same_model: bool) -> Json:
        wire_id, name, written = self._calls.add(call, same_model=same_model)
        # A number past the largest float would be sent as Infinity, which is not JSON.
        arguments = json.loads(written, parse_float=_finite_or_text)
        return {"type": "tool_use", "id": wire_id, "name": name, "input": arguments}

    def _result(self, result: ToolResult) -> Json:
        content = self._content(result_text(result), result.attachments)
        block = {"type": "tool_result", "tool_use_id": self._calls.id_of(result), "content": content}
        return block if result.status == RESULT_STATUS_OK else {**block, "is_error": True}

    def _content(self, text: str, attachments: Sequence[Attachment]) -> list[Json]:
        text, images = with_attachments(text, attachments, self._frame.text_only)
        blocks: list[Json] = [
            {
                "type": "image",
                "source": {"type": "base64", "media_type": image.media_type, "data": image.data},
            }
            for image in images
        ]
        return [*blocks, _text(text)] if text.strip() else blocks or [_text(_NOTHING)]


def _server_drops_stale_thinking(request: ModelRequest) -> bool:
    """Only two kinds of thinking take the setting. An empty one serves a server that refuses it."""
    setting = as_object(request.settings.get("thinking"))
    return setting.get("type", "adaptive") in ("adaptive", "enabled") and bool(
        setting.get("block_binding", True)
    )


def _marked(blocks: Sequence[Json], mark: Json) -> list[Json]:
    return [*blocks[:-1], {**blocks[-1], "cache_control": mark}]


def _finite_or_text(written: str) -> float | str:
    return written if abs(float(written)) == float("inf") else float(written)


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool(tool: ToolSchema) -> Json:
    wire = wire_tool(tool, plain_names=True)
    return {"name": wire.name, "description": wire.description, "input_schema": wire.parameters}


class AnthropicAssembler:
    """Folds the events of one attempt into a Completion."""

    def __init__(self, request: ModelRequest) -> None:
        self._request = request
        self._meter = SizeMeter()
        self._blocks = _Blocks(self._meter)
        self._usage = Usage()
        self._uncached_tokens = 0
        self._stop_reason = ""
        self._explanation = ""
        self.finished = False

    @property
    def size(self) -> int:
        return self._meter.size

    @property
    def usage(self) -> Usage | None:
        return self._usage if self._usage.ByteSize() else None

    def add(self, chunk: Json) -> AssistantChunk | None:
        shown: list[AssistantChunk] = []
        if chunk.get("error"):
            raise classify(chunk)
        match chunk.get("type"):
            case "message_start":
                self._count(as_object(chunk.get("message")))
            case "content_block_start":
                shown = self._blocks.start(chunk.get("index"), as_object(chunk.get("content_block")))
            case "content_block_delta":
                shown = self._blocks.extend(chunk.get("index"), as_object(chunk.get("delta")))
            case "message_delta":
                self._count(chunk)
                self._stop(as_object(chunk.get("delta")))
            case "message":
                for index, block in enumerate(as_objects(chunk.get("content"))):
                    shown += self._blocks.start(index, block)
                self._count(chunk)
                self._stop(chunk)
                self.finished = True
        text, reasoning = "".join(each.text for each in shown), "".join(each.reasoning for each in shown)
        return AssistantChunk(text=text, reasoning=reasoning) if text or reasoning else None

    def flush(self) -> AssistantChunk | None:
        held_back = self._blocks.flush()
        return held_back if held_back.ByteSize() else None

    def completion(self) -> Completion:
        blocks = self._blocks.finish()
        calls = [block.call() for block in blocks if block.type == "tool_use"]
        self._check_ending(has_calls=bool(calls))
        wholes = [block.whole() for block in blocks]
        text = "".join(whole["text"] for whole in wholes if whole["type"] == "text")
        cut = cut_by(self._stop_reason)
        if cut and calls and blocks[-1].type == "tool_use":
            calls[-1].cut_off = not is_json_object(calls[-1].arguments)
        fingerprint = (
            _Messages.of(self._request).fingerprint(_without_trailing_thinking(wholes))
            if _is_signed(wholes)
            else ""
        )
        message = AssistantMessage(
            text=text,
            reasoning=_store_thinking(wholes, fingerprint),
            usage=self.usage,
            finish_reason=self._stop_reason,
            cut=cut,
        )
        return Completion(message, calls)

    def _check_ending(self, has_calls: bool) -> None:
        if not self.finished or (self._stop_reason == "pause_turn" and not has_calls):
            raise failures.truncated()
        match self._stop_reason:
            case "refusal":
                raise failures.refused(self._explanation)
            case "model_context_window_exceeded":
                raise failures.context_filled()
            case reason if is_a_failure(reason):
                raise failures.gave_up(self._stop_reason)

    def _stop(self, ending: Json) -> None:
        if reason := as_text(ending.get("stop_reason")):
            self._stop_reason, self.finished = storable(reason)[:MAX_NAME_LENGTH], True
            details = as_object(ending.get("stop_details"))
            self._explanation = as_text(details.get("explanation")) or as_text(details.get("category"))

    def _count(self, holder: Json) -> None:
        """Counts are totals so far, and one that is left out stands."""
        given, usage = as_object(holder.get("usage")), self._usage
        thought = as_object(given.get("output_tokens_details")).get("thinking_tokens")
        self._uncached_tokens = as_count(given.get("input_tokens")) or self._uncached_tokens
        usage.cached_tokens = as_count(given.get("cache_read_input_tokens")) or usage.cached_tokens
        usage.cache_write_tokens = (
            as_count(given.get("cache_creation_input_tokens")) or usage.cache_write_tokens
        )
        usage.output_tokens = as_count(given.get("output_tokens")) or usage.output_tokens
        usage.reasoning_tokens = as_count(thought) or usage.reasoning_tokens
        # Here, unlike on the wire, the input includes what was read from the cache or written to it.
        usage.input_tokens = self._uncached_tokens + usage.cached_tokens + usage.cache_write_tokens


@dataclass(slots=True)
class _Block:
    type: str
    index: object
    # All but what streams.
    fields: Json
    pieces: TextBuffer

    def call(self) -> ToolCall:
        # The input in a block's start is empty unless the server does not stream it.
        given = self.fields.get("input")
        arguments = self.pieces.text().encode() or (dump(given) if given else b"")
        name, call_id = (storable(as_text(self.fields.get(key))) for key in ("name", "id"))
        return ToolCall(name=name[:MAX_NAME_LENGTH], arguments=arguments, provider_id=call_id)

    def whole(self) -> Json:
        match self.type:
            case "text":
                return {"type": "text", "text": self.pieces.text()}
            case "thinking":
                return {"signature": "", **self.fields, "thinking": self.pieces.text()}
            case "tool_use":
                return {**self.fields, "input": parse(self.call().arguments or "{}")}
        return self.fields


class _Blocks:
    """Assembles content blocks from their starts and deltas."""

    def __init__(self, meter: SizeMeter) -> None:
        self._meter = meter
        self._blocks: list[_Block] = []
        self._calls = 0

    def start(self, index: object, given: Json) -> list[AssistantChunk]:
        kind = as_text(given.get("type"))
        self._calls += kind == "tool_use"
        if self._calls > MAX_CALLS_PER_STEP:
            raise oversized(f"{MAX_CALLS_PER_STEP} tool calls")
        if len(self._blocks) == _MAX_BLOCKS:
            raise oversized(f"{_MAX_BLOCKS} content blocks")
        held_back = self.flush()
        fields = {key: value for key, value in given.items() if key != kind and value is not None}
        if kind != "text":
            self._meter.count(dump(fields))
        self._blocks.append(block := _Block(kind, index, fields, TextBuffer(self._meter)))
        return [held_back, _shown(block, block.pieces.add(as_text(given.get(kind))))]

    def extend(self, index: object, delta: Json) -> list[AssistantChunk]:
        kind, key = _DELTAS.get(as_text(delta.get("type")), ("", ""))
        if not (kind and (piece := as_text(delta.get(key)))):
            return []
        at_index = (block for block in reversed(self._blocks) if index is None or block.index == index)
        block = next(at_index, self._blocks[-1] if self._blocks else None)
        if block is None or block.type != kind:
            # Input for a block of another type is a server tool's. Text may lack its start.
            return [] if kind == "tool_use" else self.start(index, {"type": kind, key: piece})
        if key != "signature":
            return [_shown(block, block.pieces.add(piece))]
        self._meter.count(dump(piece))
        block.fields["signature"] = piece
        return []

    def flush(self) -> AssistantChunk:
        return _shown(last, last.pieces.flush()) if (last := self.last) else AssistantChunk()

    @property
    def last(self) -> _Block | None:
        return self._blocks[-1] if self._blocks else None

    def finish(self) -> list[_Block]:
        """Without empty text, unknown types, and a call that came twice under one id."""
        kept: list[_Block] = []
        calls: list[ToolCall] = []
        for block in self._blocks:
            if block.type == "tool_use":
                if not (call := block.call()).provider_id or call not in calls:
                    calls.append(call)
                    kept.append(block)
            elif block.type in ("thinking", "redacted_thinking") or (block.type == "text" and block.pieces):
                kept.append(block)
        return kept


def _shown(block: _Block, added: str) -> AssistantChunk:
    return AssistantChunk(
        text=added if block.type == "text" else "", reasoning=added if block.type == "thinking" else ""
    )


@dataclass(frozen=True, slots=True)
class _RestoredReply:
    blocks: list[Json]
    # Empty when nothing in the reply is signed.
    fingerprint: str


def _is_signed(blocks: Sequence[Json]) -> bool:
    return any(block.get("signature") or block["type"] == "redacted_thinking" for block in blocks)


def _store_thinking(blocks: Sequence[Json], fingerprint: str) -> list[Reasoning]:
    parts = [
        Reasoning(
            field=block["type"],
            text=block.get("thinking", ""),
            data=dump(_without(block, "type", "thinking")),
        )
        for block in blocks
        if block["type"] in _THINKING_TYPES
    ]
    layout = {"blocks": [_outline(block) for block in blocks], "seal": fingerprint}
    return [*parts, Reasoning(field=_LAYOUT, data=dump(layout))] if parts else []


def _restore_thinking(reply: AssistantReply, calls: Sequence[Json]) -> _RestoredReply | None:
    """None for a reply with no thinking, or one that a hook has changed so that the layout no longer fits."""
    stored = next((part.data for part in reply.reasoning if part.field == _LAYOUT), b"")
    layout = as_object(json.loads(stored or "{}"))
    thoughts = [_thought(part) for part in reply.reasoning if part.field in _THINKING_TYPES]
    outlines = as_objects(layout.get("blocks"))
    kinds = [outline.get("type") for outline in outlines]
    length = sum(as_count(outline.get("length")) for outline in outlines)
    counts = (length, kinds.count("tool_use"), len(kinds) - kinds.count("tool_use") - kinds.count("text"))
    if not thoughts or counts != (len(reply.text), len(calls), len(thoughts)):
        return None
    blocks, start, next_call, next_thought = [], 0, iter(calls), iter(thoughts)
    for outline in outlines:
        if outline.get("type") == "text":
            end = start + as_count(outline.get("length"))
            blocks.append({"type": "text", "text": reply.text[start:end]})
            start = end
        elif outline.get("type") == "tool_use":
            blocks.append(outline | next(next_call))
        else:
            blocks.append(next(next_thought))
    return _RestoredReply(_without_trailing_thinking(blocks), as_text(layout.get("seal")))


def _without_trailing_thinking(blocks: Sequence[Json]) -> list[Json]:
    """The protocol refuses a message that ends in thinking, as one that ran out of tokens may."""
    kept = list(blocks)
    while kept and kept[-1]["type"] in _THINKING_TYPES:
        kept.pop()
    return kept


def _outline(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "length": len(block["text"])}
    return _without(block, "id", "name", "input") if block["type"] == "tool_use" else {"type": block["type"]}


def _thought(part: Reasoning) -> Json:
    text = {"thinking": part.text} if part.field == "thinking" else {}
    return {"type": part.field, **text, **as_object(json.loads(part.data or "{}"))}


def _without(block: Json, *names: str) -> Json:
    return {name: value for name, value in block.items() if name not in names}
