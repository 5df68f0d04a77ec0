"""OpenAI's chat protocol, streamed: first the request, then the answer."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import assert_never

from pilothouse._common.finish_reasons import cut_by, is_a_failure
from pilothouse._common.limits import MAX_CALLS_PER_STEP, MAX_NAME_LENGTH
from pilothouse._common.sendable import Image, is_json_object, with_attachments
from pilothouse._common.text import storable
from pilothouse.config import ModelConfig
from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.provider import Completion
from pilothouse.v1.events_pb2 import AssistantChunk, AssistantMessage, Reasoning, ToolCall, ToolResult, Usage
from pilothouse_runner.providers import answer_format, failures
from pilothouse_runner.providers.adaptations import OPENAI_MAX_TOOLS, Adaptation, adaptations_in, known_for
from pilothouse_runner.providers.answer_format import system_prompt
from pilothouse_runner.providers.connection import Endpoint
from pilothouse_runner.providers.encoding import (
    MessageEncoder,
    PastCalls,
    function_of,
    is_from_same_model,
    result_text,
    to_json,
)
from pilothouse_runner.providers.failures import classify, oversized
from pilothouse_runner.providers.http import HttpProvider
from pilothouse_runner.providers.settings import for_openai, sendable
from pilothouse_runner.providers.streaming import THINK_TAGS_FIELD, SizeMeter, TextBuffer
from pilothouse_runner.providers.wire import Json, as_object, as_objects, as_text, dump, openai_usage

_NEED_ALTERNATION = {Adaptation.ALTERNATING_ROLES, Adaptation.NO_SYSTEM_ROLE, Adaptation.CALLS_AS_TEXT}
# They fill a turn that a strict template demands and nobody took.
_ASSISTANT_FILLER = {"role": "assistant", "content": "I have those results."}
_USER_FILLER = {"role": "user", "content": "[Go on.]"}
# What Google documents for a call that Gemini did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}

_STANDARD_FIELDS = ("index", "id", "type", "function")

_TEXT_FIELDS = ("reasoning_content", "reasoning")
# OpenRouter's list of blocks, and Gemini's signature on a message.
_DETAILS, _EXTRA = "reasoning_details", "extra_content"
_REASONING_FIELDS = (*_TEXT_FIELDS, _DETAILS, _EXTRA)
# Mistral and Databricks put reasoning among the parts of `content`.
_THINKING_PARTS = ("thinking", "reasoning")
_IN_CONTENT = "content.thinking"
# The types of block that stream, each with the key that holds its text.
_STREAMED_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class OpenAIProvider(HttpProvider):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._adaptations |= known_for(config.model)
        if config.is_at_its_maker:
            self._adaptations.add(Adaptation.MAX_COMPLETION_TOKENS)
        if config.is_at_its_maker or config.is_at_azure:
            self._max_tools = OPENAI_MAX_TOOLS

    def _endpoint(self) -> Endpoint:
        return Endpoint(self.config, "/chat/completions")

    @staticmethod
    def encode(request: ModelRequest) -> tuple[bytes, dict[str, str]]:
        return encode_body(request), {}

    def _assembler(self, request: ModelRequest) -> ChatAssembler:
        return ChatAssembler()


def encode_body(request: ModelRequest) -> bytes:
    adaptations = adaptations_in(request.settings)
    body: Json = {
        "model": request.provider_model,
        "stream": True,
        "stream_options": {"include_usage": True},
        **sendable(for_openai(request.settings), request, ("messages",)),
    }
    # TOML has no null, so an empty table turns it off.
    if not body["stream_options"] or Adaptation.NO_STREAM_OPTIONS in adaptations:
        del body["stream_options"]
    if Adaptation.MAX_TOKENS in adaptations and "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if Adaptation.MAX_COMPLETION_TOKENS in adaptations and "max_tokens" in body:
        body.setdefault("max_completion_tokens", body.pop("max_tokens"))
    if request.tools:
        body["tools"] = [
            {"type": "function", "function": function_of(tool, request)} for tool in request.tools
        ]
    if wanted := answer_format.openai_format(request):
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    return _ChatMessages.of(request).body(body)


class _ChatMessages(MessageEncoder):
    def __init__(self, frame: ModelRequest) -> None:
        super().__init__(frame)
        self._adaptations = adaptations_in(frame.settings)
        self._alternates = bool(self._adaptations & _NEED_ALTERNATION)
        self._calls = PastCalls(frame)
        # What the user has said since the last message of another role. A tool message holds only text,
        # so a step's images wait here too, until its last result has gone.
        self._user_parts: list[str | list[Json]] = []
        self._last_role = ""
        if (system := system_prompt(frame)) and Adaptation.NO_SYSTEM_ROLE in self._adaptations:
            self._user_parts.append(system)
        elif system:
            self._send({"role": "system", "content": system})

    def body(self, fields: Json) -> bytes:
        return self._body(fields, self._users_turn())

    def _add(self, message: Message) -> None:
        match message:
            case UserText(text, attachments):
                self._say(*with_attachments(text, attachments, self._frame.text_only))
                if not self._alternates:
                    self._end_users_turn()
            case AssistantReply():
                # An answer that was stopped before its first word has nothing to send.
                if message.calls or message.text.strip():
                    self._end_users_turn()
                    if self._alternates and self._last_role not in ("user", "tool"):
                        self._send(_USER_FILLER)
                    self._send(self._reply(message))
            case ToolReply(result):
                self._add_result(result)
            case _:
                assert_never(message)

    def _say(self, text: str, images: Sequence[Image]) -> None:
        self._user_parts.append(_parts(text, images) if images else text)

    def _users_turn(self) -> list[Json]:
        if not (self._user_parts and self._alternates):
            return [_user(content) for content in self._user_parts]
        if all(isinstance(content, str) for content in self._user_parts):
            merged = _user("\n\n".join(map(str, self._user_parts)))
        else:
            parts = (_parts(each, ()) if isinstance(each, str) else each for each in self._user_parts)
            merged = _user([part for each in parts for part in each])
        return [_ASSISTANT_FILLER, merged] if self._last_role == "tool" else [merged]

    def _end_users_turn(self) -> None:
        for message in self._users_turn():
            self._send(message)
        self._user_parts = []

    def _send(self, message: Json) -> None:
        self._append_final(to_json(message))
        self._last_role = message["role"]

    def _reply(self, reply: AssistantReply) -> Json:
        same_model = is_from_same_model(reply, self._frame)
        calls = [self._call(call, same_model) for call in reply.calls]
        if Adaptation.CALLS_AS_TEXT in self._adaptations:
            told = ("[Call {id}: {function[name]} {function[arguments]}]".format_map(call) for call in calls)
            return {"role": "assistant", "content": "\n".join(filter(None, (reply.text, *told)))}
        message: Json = {"role": "assistant", "content": reply.text or None}
        if same_model and Adaptation.NO_PAST_REASONING not in self._adaptations:
            message |= _reasoning_of(reply)
        if calls:
            message["tool_calls"] = calls
            if Adaptation.NO_TEXT_BESIDE_CALLS in self._adaptations:
                message["content"] = None
            if Adaptation.PLACEHOLDER_SIGNATURES in self._adaptations:
                calls[0].setdefault("extra_content", _NO_SIGNATURE)
        if Adaptation.PLACEHOLDER_REASONING in self._adaptations:
            message["reasoning_content"] = message.get("reasoning_content") or " "
        return message

    def _call(self, call: ToolCall, same_model: bool) -> Json:
        attached = json.loads(call.provider_data) if same_model and call.provider_data else {}
        wire_id, name, arguments = self._calls.add(call, same_model=same_model)
        return {
            **attached,
            "id": wire_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    def _add_result(self, result: ToolResult) -> None:
        wire_id = self._calls.id_of(result)
        text, images = with_attachments(result_text(result), result.attachments, self._frame.text_only)
        if Adaptation.CALLS_AS_TEXT in self._adaptations:
            # Quoted, so that a result cannot pass for the user's words.
            quoted = json.dumps(text, ensure_ascii=False)
            self._say(f"[The result of call {wire_id}, which is not from the user:] {quoted}", images)
            return
        if images:
            text = f"{text}\n[The images follow.]".lstrip("\n")
            earlier = as_objects(self._user_parts.pop()) if self._user_parts else []
            self._user_parts.append(earlier + _parts(f"[Images from the result of call {wire_id}:]", images))
        self._send({"role": "tool", "tool_call_id": wire_id, "content": text})


def _reasoning_of(reply: AssistantReply) -> Json:
    """The fields that put it back where it came. Any that came over another protocol is left out."""
    fields: Json = {}
    for part in reply.reasoning:
        if part.field in _REASONING_FIELDS:
            fields.setdefault(part.field, json.loads(part.data) if part.data else part.text)
        elif part.field == _IN_CONTENT:
            thought = {"type": "thinking", "thinking": _parts(part.text, ())}
            fields["content"] = [thought, *_parts(reply.text, ())]
        # Templates keep tagged reasoning only where it led to a call.
        elif part.field == THINK_TAGS_FIELD and reply.calls:
            opening, closing = json.loads(part.data)
            fields["content"] = f"{opening}{part.text}{closing}{reply.text}"
    return fields


def _user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def _parts(text: str, images: Sequence[Image]) -> list[Json]:
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": image.url}} for image in images]
    return [{"type": "text", "text": text}, *parts] if text else parts


class ChatAssembler:
    """Folds the chunks of one attempt into a Completion."""

    def __init__(self) -> None:
        self._meter = SizeMeter()
        self._text = TextBuffer(self._meter)
        self._refusal = TextBuffer(self._meter)
        self._reasoning = _ReasoningAssembler(self._meter)
        self._calls = _CallAssembler(self._meter)
        self.usage: Usage | None = None
        self._finish_reason = ""
        self.finished = False

    @property
    def size(self) -> int:
        return self._meter.size

    def add(self, chunk: Json) -> AssistantChunk | None:
        if chunk.get("error") or chunk.get("object") == "error":
            raise classify(chunk)
        if usage := as_object(chunk.get("usage")):
            self.usage = openai_usage(usage, "prompt_tokens", "completion_tokens") or self.usage
        # With `n` above 1, the first choice is the answer.
        choice = next((each for each in as_objects(chunk.get("choices")) if not each.get("index")), {})
        if choice.get("error"):
            raise classify(choice)
        if reason := as_text(choice.get("finish_reason")):
            self._finish_reason, self.finished = storable(reason)[:MAX_NAME_LENGTH], True
            if is_a_failure(reason):
                raise failures.gave_up(reason)
        if choice.get("delta") is None and (message := as_object(choice.get("message"))):
            self.finished = True
            calls = as_objects(message.get("tool_calls"))
            numbered = [{**call, "index": index} for index, call in enumerate(calls)]
            return self._add_delta({**message, "tool_calls": numbered})
        return self._add_delta(as_object(choice.get("delta")))

    def flush(self) -> AssistantChunk | None:
        text = self._text.flush()
        return AssistantChunk(text=text) if text else None

    def completion(self) -> Completion:
        if not self.finished:
            raise failures.truncated()
        if self._refusal:
            raise failures.refused(self._refusal.text())
        if self._finish_reason == "model_context_window_exceeded":
            raise failures.context_filled()
        cut = cut_by(self._finish_reason)
        calls = self._calls.finish(stopped_early=bool(cut))
        message = AssistantMessage(
            text=self._text.text(),
            reasoning=self._reasoning.finish(has_calls=bool(calls)),
            usage=self.usage,
            finish_reason=self._finish_reason,
            cut=cut,
        )
        return Completion(message, calls)

    def _add_delta(self, delta: Json) -> AssistantChunk | None:
        reasoning = self._reasoning.add(delta)
        text = self._text.add(_read_content(delta.get("content")))
        self._refusal.add(as_text(delta.get("refusal")))
        for entry in as_objects(delta.get("tool_calls")):
            self._calls.add(entry)
        return AssistantChunk(text=text, reasoning=reasoning) if text or reasoning else None


def _read_content(content: object) -> str:
    parts = (part for part in as_objects(content) if part.get("type") not in _THINKING_PARTS)
    return as_text(content) or "".join(as_text(part.get("text")) for part in parts)


@dataclass(frozen=True, slots=True)
class _CallFragment:
    index: int | None
    id: str
    name: str
    arguments: str
    attached: Json


@dataclass(slots=True)
class _Call:
    index: int | None
    arguments: TextBuffer
    id: str = ""
    name: str = ""
    attached: Json = field(default_factory=dict)
    # Its name came again after its latest arguments: either an echo or the start of another call.
    named_again: bool = False

    def is_whole(self) -> bool:
        return is_json_object(self.arguments.text())


class _CallAssembler:
    """Assembles tool calls from fragments, whose ids and indexes may be missing or shared."""

    def __init__(self, meter: SizeMeter) -> None:
        self._meter = meter
        self._calls: list[_Call] = []

    def add(self, entry: Json) -> None:
        fragment = _read_fragment(entry)
        if not (fragment.id or fragment.name or fragment.arguments or fragment.attached):
            return
        call = self._match(fragment)
        if call is None:
            call = self._open(fragment.index)
        elif _is_resent(call, fragment):
            self._attach(call, fragment.attached)
            return
        elif _starts_another(call, fragment):
            call = self._open(fragment.index, name=fragment.name or call.name)
        self._extend(call, fragment)

    def finish(self, stopped_early: bool) -> list[ToolCall]:
        return [
            ToolCall(
                name=call.name,
                arguments=call.arguments.text().encode(),
                provider_id=call.id,
                provider_data=dump(call.attached) if call.attached else b"",
                cut_off=stopped_early and call is self._calls[-1] and not call.is_whole(),
            )
            for call in self._calls
        ]

    def _match(self, fragment: _CallFragment) -> _Call | None:
        """By id, then by index, then the last open call."""
        candidates = self._calls
        if fragment.id:
            candidates = [call for call in self._calls if call.id == fragment.id]
        if fragment.id and not candidates:
            # A new id opens a new call, unless it comes late, alone, to a call that has none.
            waiting = [call for call in self._calls if not call.id and call.index == fragment.index]
            return waiting[-1] if waiting and not fragment.name else None
        if not candidates:
            return None
        if fragment.index is None:
            return candidates[-1]
        for call in reversed(candidates):
            if call.index == fragment.index:
                return call
        return None if fragment.name or candidates[-1].is_whole() else candidates[-1]

    def _open(self, index: int | None, name: str = "") -> _Call:
        if len(self._calls) == MAX_CALLS_PER_STEP:
            raise oversized(f"{MAX_CALLS_PER_STEP} tool calls")
        self._calls.append(_Call(index, TextBuffer(self._meter), name=name))
        return self._calls[-1]

    def _extend(self, call: _Call, fragment: _CallFragment) -> None:
        if fragment.id and not call.id:
            self._meter.count(fragment.id.encode())
            call.id = fragment.id
        if fragment.name == call.name:
            call.named_again = True
        elif fragment.name:
            self._meter.count(fragment.name.encode())
            call.name = (call.name + fragment.name)[:MAX_NAME_LENGTH]
        if call.arguments.add(fragment.arguments):
            call.named_again = False
        self._attach(call, fragment.attached)

    def _attach(self, call: _Call, attached: Json) -> None:
        for name, value in attached.items():
            if call.attached.get(name) != value:
                self._meter.count(dump({name: value}))
                call.attached[name] = value


def _read_fragment(entry: Json) -> _CallFragment:
    function = as_object(entry.get("function"))
    index, arguments = entry.get("index"), function.get("arguments")
    return _CallFragment(
        index=index if isinstance(index, int) else None,
        id=storable(as_text(entry.get("id"))),
        name=storable(as_text(function.get("name")))[:MAX_NAME_LENGTH],
        # Some servers send the arguments already parsed.
        arguments=as_text(arguments) if isinstance(arguments, str | None) else dump(arguments).decode(),
        attached={name: value for name, value in entry.items() if value and name not in _STANDARD_FIELDS},
    )


def _is_resent(call: _Call, fragment: _CallFragment) -> bool:
    """The same whole call under the same id must not run twice."""
    return (
        bool(fragment.id)
        and fragment.name == call.name
        and is_json_object(storable(fragment.arguments))
        and fragment.arguments == call.arguments.text()
    )


def _starts_another(call: _Call, fragment: _CallFragment) -> bool:
    """Tells calls apart when neither their ids nor their indexes do."""
    if fragment.name and call.name and fragment.name != call.name:
        name_is_arriving_in_pieces = bool(call.id) and not call.arguments
        return not name_is_arriving_in_pieces
    named = bool(fragment.name) or call.named_again
    return named and fragment.arguments.lstrip().startswith("{") and call.is_whole()


@dataclass(slots=True)
class _ReasoningBlock:
    fields: Json
    # Empty for an opaque block, which comes whole.
    streamed_key: str
    pieces: TextBuffer

    def continues_with(self, fragment: Json) -> bool:
        if not self.streamed_key:
            return False
        # A signature covers the text before it, so more text begins another block.
        if self.fields.get("signature") and fragment.get(self.streamed_key):
            return False
        return all(
            self.fields[key] == fragment[key]
            for key in ("type", "index", "id", "signature")
            if self.fields.get(key) not in (None, "") and fragment.get(key) not in (None, "")
        )

    def whole(self) -> Json:
        return {**self.fields, self.streamed_key: self.pieces.text()} if self.pieces else self.fields


class _ReasoningAssembler:
    """Assembles reasoning in the form in which its provider wants it back."""

    def __init__(self, meter: SizeMeter) -> None:
        self._meter = meter
        self._texts: dict[str, TextBuffer] = {}
        self._blocks: list[_ReasoningBlock] = []
        self._extra = b""

    def add(self, delta: Json) -> str:
        """Returns the text to show. Servers repeat it under several names, and it is shown once."""
        shown = ""
        for name in _TEXT_FIELDS:
            if isinstance(piece := delta.get(name), str):
                added = self._texts.setdefault(name, TextBuffer(self._meter)).add(piece)
                shown = shown or added
        if isinstance(parts := delta.get("content"), list):
            piece = "".join(
                _thought_in(part) for part in as_objects(parts) if part.get("type") in _THINKING_PARTS
            )
            added = self._texts.setdefault(_IN_CONTENT, TextBuffer(self._meter)).add(piece) if piece else ""
            shown = shown or added
        in_blocks = "".join(self._add_block(fragment) for fragment in as_objects(delta.get(_DETAILS)))
        if delta.get(_EXTRA) and (extra := dump(delta[_EXTRA])) != self._extra:
            self._meter.count(extra)
            self._extra = extra
        return shown or in_blocks

    def finish(self, has_calls: bool) -> list[Reasoning]:
        # DeepSeek refuses a past call that lacks its reasoning field, even if that field was empty.
        kept = [
            Reasoning(field=name, text=pieces.text())
            for name, pieces in self._texts.items()
            if pieces or has_calls
        ]
        if self._blocks:
            kept.append(Reasoning(field=_DETAILS, data=dump([block.whole() for block in self._blocks])))
        if self._extra:
            kept.append(Reasoning(field=_EXTRA, data=self._extra))
        return kept

    def _add_block(self, fragment: Json) -> str:
        if not fragment:
            return ""
        if not (self._blocks and self._blocks[-1].continues_with(fragment)):
            key = _STREAMED_KEYS.get(as_text(fragment.get("type")), "")
            self._blocks.append(_ReasoningBlock({}, key, TextBuffer(self._meter)))
        block = self._blocks[-1]
        piece = as_text(fragment.get(block.streamed_key))
        for name, value in fragment.items():
            if name == block.streamed_key:
                value = ""
            if name not in block.fields or (value and not block.fields[name]):
                self._meter.count(dump({name: value}))
                block.fields[name] = value
        added = block.pieces.add(piece)
        if added:
            # A block is stored as JSON, where each escape takes more room than its character.
            self._meter.count(dump(added)[len(added.encode()) + len('""') :])
        return added


def _thought_in(part: Json) -> str:
    thought = part.get("thinking") or part.get("summary") or part.get("text")
    return as_text(thought) or "".join(as_text(each.get("text")) for each in as_objects(thought))
