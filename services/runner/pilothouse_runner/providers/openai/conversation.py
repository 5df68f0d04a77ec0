"""Words a history as chat messages."""

import json
from collections.abc import Sequence
from typing import assert_never

from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.v1.events_pb2 import ToolCall, ToolResult
from pilothouse_runner.providers import replay, think_tags
from pilothouse_runner.providers.adaptations import Adaptation, adaptations_in
from pilothouse_runner.providers.answer_format import system_prompt
from pilothouse_runner.providers.attachments import Image, with_attachments
from pilothouse_runner.providers.encoding import Encoding, encode
from pilothouse_runner.providers.openai.reasoning import FIELDS, IN_CONTENT
from pilothouse_runner.providers.transport.wire import Json, as_objects

_NEED_ALTERNATION = {Adaptation.ALTERNATING_ROLES, Adaptation.NO_SYSTEM_ROLE, Adaptation.CALLS_AS_TEXT}
# They fill a turn that a strict template demands and nobody took.
_ASSISTANT_FILLER = {"role": "assistant", "content": "I have those results."}
_USER_FILLER = {"role": "user", "content": "[Go on.]"}
# What Google documents for a call that Gemini did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Conversation(Encoding):
    def __init__(self, frame: ModelRequest) -> None:
        super().__init__(frame)
        self._adaptations = adaptations_in(frame.settings)
        self._alternates = bool(self._adaptations & _NEED_ALTERNATION)
        self._calls = replay.PastCalls(frame)
        # What the user has said since the last message of another role. A tool message holds only text,
        # so a step's images wait here too, until its last result has gone.
        self._said: list[str | list[Json]] = []
        self._last_role = ""
        if (system := system_prompt(frame)) and Adaptation.NO_SYSTEM_ROLE in self._adaptations:
            self._said.append(system)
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
        self._said.append(_parts(text, images) if images else text)

    def _users_turn(self) -> list[Json]:
        if not (self._said and self._alternates):
            return [_user(content) for content in self._said]
        if all(isinstance(content, str) for content in self._said):
            merged = _user("\n\n".join(map(str, self._said)))
        else:
            parts = (_parts(each, ()) if isinstance(each, str) else each for each in self._said)
            merged = _user([part for each in parts for part in each])
        return [_ASSISTANT_FILLER, merged] if self._last_role == "tool" else [merged]

    def _end_users_turn(self) -> None:
        for message in self._users_turn():
            self._send(message)
        self._said = []

    def _send(self, message: Json) -> None:
        self._settle(encode(message))
        self._last_role = message["role"]

    def _reply(self, reply: AssistantReply) -> Json:
        same_model = replay.is_own(reply, self._frame)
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
        text, images = with_attachments(replay.result_text(result), result.attachments, self._frame.text_only)
        if Adaptation.CALLS_AS_TEXT in self._adaptations:
            # Quoted, so that a result cannot pass for the user's words.
            quoted = json.dumps(text, ensure_ascii=False)
            self._say(f"[The result of call {wire_id}, which is not from the user:] {quoted}", images)
            return
        if images:
            text = f"{text}\n[The images follow.]".lstrip("\n")
            earlier = as_objects(self._said.pop()) if self._said else []
            self._said.append(earlier + _parts(f"[Images from the result of call {wire_id}:]", images))
        self._send({"role": "tool", "tool_call_id": wire_id, "content": text})


def _reasoning_of(reply: AssistantReply) -> Json:
    """The fields that put it back where it came. Any that came over another protocol is left out."""
    fields: Json = {}
    for part in reply.reasoning:
        if part.field in FIELDS:
            fields.setdefault(part.field, json.loads(part.data) if part.data else part.text)
        elif part.field == IN_CONTENT:
            thought = {"type": "thinking", "thinking": _parts(part.text, ())}
            fields["content"] = [thought, *_parts(reply.text, ())]
        # Templates keep tagged reasoning only where it led to a call.
        elif part.field == think_tags.FIELD and reply.calls:
            opening, closing = json.loads(part.data)
            fields["content"] = f"{opening}{part.text}{closing}{reply.text}"
    return fields


def _user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def _parts(text: str, images: Sequence[Image]) -> list[Json]:
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": image.url}} for image in images]
    return [{"type": "text", "text": text}, *parts] if text else parts
