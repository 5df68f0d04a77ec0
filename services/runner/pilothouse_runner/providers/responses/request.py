"""Turns a ModelRequest into the body of a Responses request. The same request always gives the same body."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.v1.events_pb2 import Attachment, ToolCall
from pilothouse_runner.providers import answer_format, replay
from pilothouse_runner.providers.adaptations import Adaptation, adaptations_in
from pilothouse_runner.providers.attachments import with_attachments
from pilothouse_runner.providers.encoding import Encoding, encode
from pilothouse_runner.providers.responses import items
from pilothouse_runner.providers.settings import for_responses, sendable
from pilothouse_runner.providers.transport.wire import Json, as_object

# The last three would make the server, and not the log, hold the conversation.
_RESERVED_SETTINGS = ("input", "instructions", "previous_response_id", "conversation", "background")
_ENCRYPTED_REASONING = "reasoning.encrypted_content"


def encode_body(request: ModelRequest) -> bytes:
    conversation = Conversation.of(request)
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
            {"type": "function", **replay.function_of(tool, request), "strict": False}
            for tool in request.tools
        ]
    if wanted := answer_format.for_openai(request):
        body["text"] = {**as_object(body.get("text")), "format": {"type": "json_schema", **wanted}}
    return conversation.body(body)


def encode_request(request: ModelRequest) -> Json:
    """The body as a server reads it, encoded afresh: for checking what was sent against the log."""
    body: Json = json.loads(encode_body(replace(request, messages=list(request.messages))))
    return body


class Conversation(Encoding):
    def __init__(self, frame: ModelRequest) -> None:
        super().__init__(frame)
        self._calls = replay.PastCalls(frame)
        self._with_reasoning = Adaptation.NO_PAST_REASONING not in adaptations_in(frame.settings)

    def body(self, fields: Json) -> bytes:
        return self._body(fields, (), key="input")

    def _add(self, message: Message) -> None:
        for item in self._items(message):
            self._settle(encode(item))

    def _items(self, message: Message) -> list[Json]:
        match message:
            case UserText(text, images):
                return [{"type": "message", "role": "user", "content": self._content(text, images)}]
            case AssistantReply():
                return self._reply(message)
            case ToolReply(result):
                output = self._content(replay.result_text(result), result.attachments)
                return [
                    {"type": "function_call_output", "call_id": self._calls.id_of(result), "output": output}
                ]
            case _:
                assert_never(message)

    def _reply(self, reply: AssistantReply) -> list[Json]:
        same_model = replay.is_own(reply, self._frame)
        calls = [self._call(call, same_model) for call in reply.calls]
        if same_model and (restored := items.restore(reply, calls, with_reasoning=self._with_reasoning)):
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
