"""Words a history as chat messages."""

import json
from collections.abc import Sequence
from typing import assert_never

from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.v1.events_pb2 import ToolCall, ToolResult
from pilothouse_runner.providers import replay
from pilothouse_runner.providers.answer_format import system_prompt
from pilothouse_runner.providers.attachments import Image, with_attachments
from pilothouse_runner.providers.encoding import Encoding, encode
from pilothouse_runner.providers.openai.reasoning import FIELDS
from pilothouse_runner.providers.transport.wire import Json


class Conversation(Encoding):
    def __init__(self, frame: ModelRequest) -> None:
        super().__init__(frame)
        self._ids = replay.WireIds()
        # A tool message holds only text, so a step's images follow its last result as the user's.
        self._shown: list[Json] = []
        if system := system_prompt(frame):
            self._settle(encode({"role": "system", "content": system}))

    def body(self, fields: Json) -> bytes:
        return self._body(fields, [_user(self._shown)] if self._shown else [])

    def _add(self, message: Message) -> None:
        if self._shown and not isinstance(message, ToolReply):
            self._settle(encode(_user(self._shown)))
            self._shown = []
        match message:
            case UserText(text, attachments):
                text, images = with_attachments(text, attachments, self._frame.text_only)
                self._settle(encode(_user(_parts(text, images) if images else text)))
            case AssistantReply():
                # An answer that was stopped before its first word has nothing to send.
                if message.calls or message.text.strip():
                    self._settle(encode(self._reply(message)))
            case ToolReply(result):
                self._settle(encode(self._result(result)))
            case _:
                assert_never(message)

    def _reply(self, reply: AssistantReply) -> Json:
        same_model = replay.is_own(reply, self._frame)
        message: Json = {"role": "assistant", "content": reply.text or None}
        for part in reply.reasoning if same_model else ():
            # The model may have been reached over another protocol then.
            if part.field in FIELDS:
                message.setdefault(part.field, json.loads(part.data) if part.data else part.text)
        if reply.calls:
            message["tool_calls"] = [self._call(call, same_model) for call in reply.calls]
        return message

    def _call(self, call: ToolCall, same_model: bool) -> Json:
        attached = json.loads(call.provider_data) if same_model and call.provider_data else {}
        function = {"name": replay.wire_name(call), "arguments": replay.wire_arguments(call)}
        wire_id = self._ids.assign(call, same_model=same_model)
        return {**attached, "id": wire_id, "type": "function", "function": function}

    def _result(self, result: ToolResult) -> Json:
        wire_id = self._ids.of(result)
        text, images = with_attachments(replay.result_text(result), result.attachments, self._frame.text_only)
        if images:
            text = f"{text}\n[The images follow.]".lstrip("\n")
            self._shown += _parts(f"[Images from the result of call {wire_id}:]", images)
        return {"role": "tool", "tool_call_id": wire_id, "content": text}


def _user(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def _parts(text: str, images: Sequence[Image]) -> list[Json]:
    urls = [f"data:{image.media_type};base64,{image.data}" for image in images]
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"type": "text", "text": text}, *parts] if text else parts
