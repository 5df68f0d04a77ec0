"""Words a history as content blocks, and tells whether its thinking still stands where it was made."""

import hashlib
import json
from collections.abc import Sequence
from typing import assert_never

from pilothouse.model import AssistantReply, ModelRequest, ToolReply, UserText
from pilothouse.v1.events_pb2 import RESULT_STATUS_OK, Attachment, ToolCall, ToolResult, ToolSchema
from pilothouse_runner.providers import replay
from pilothouse_runner.providers.answer_format import system_prompt
from pilothouse_runner.providers.anthropic import thinking
from pilothouse_runner.providers.attachments import with_attachments
from pilothouse_runner.providers.transport.wire import Json, as_object

# The protocol refuses blank text.
_NOTHING = "[empty]"
_COMBINERS = ("anyOf", "oneOf", "allOf")


class Conversation:
    """Claude binds each thinking block to the system prompt, the tools and the messages before it.

    A reply is stored with a seal of all that. When the seal no longer matches, its thinking is stale.
    """

    def __init__(self, request: ModelRequest) -> None:
        system = system_prompt(request)
        self.system: list[Json] = [_text(system)] if system.strip() else []
        self.tools = [_tool(tool) for tool in request.tools]
        self.messages: list[Json] = []
        self.has_stale_thinking = False
        self._request = request
        self._ids = replay.wire_ids(request)
        self._prefix = hashlib.sha256(json.dumps([self.system, self.tools]).encode())
        self._hashed = 0
        for message in request.messages:
            match message:
                case UserText(text, images):
                    self._add("user", self._content(text, images))
                case AssistantReply():
                    self._add("assistant", self._reply(message))
                case ToolReply(result):
                    self._add("user", [self._result(result)])
                case _:
                    assert_never(message)

    def seal(self, reply: Sequence[Json]) -> str:
        """Of the conversation so far, followed by these blocks."""
        for message in self.messages[self._hashed :]:
            self._prefix.update(json.dumps(message).encode())
        self._hashed = len(self.messages)
        whole = self._prefix.copy()
        whole.update(json.dumps(reply, sort_keys=True).encode())
        return whole.hexdigest()[:32]

    def _add(self, role: str, blocks: list[Json]) -> None:
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": role, "content": blocks})

    def _reply(self, reply: AssistantReply) -> list[Json]:
        calls = [self._call(call) for call in reply.calls]
        plain = [_text(reply.text), *calls] if reply.text.strip() else calls
        kept = thinking.restore(reply, calls) if plain and replay.is_own(reply, self._request) else None
        if kept is None:
            return plain
        if kept.seal and kept.seal != self.seal(kept.blocks):
            if not _server_drops_stale_thinking(self._request):
                return plain
            self.has_stale_thinking = True
        return kept.blocks

    def _call(self, call: ToolCall) -> Json:
        # A number past the largest float would be sent as Infinity, which is not JSON.
        arguments = json.loads(replay.wire_arguments(call), parse_float=_finite_or_text)
        name = replay.wire_name(call)
        return {"type": "tool_use", "id": self._ids[call.call_id], "name": name, "input": arguments}

    def _result(self, result: ToolResult) -> Json:
        content = self._content(replay.result_text(result), result.attachments)
        block = {"type": "tool_result", "tool_use_id": self._ids[result.call_id], "content": content}
        return block if result.status == RESULT_STATUS_OK else {**block, "is_error": True}

    def _content(self, text: str, attachments: Sequence[Attachment]) -> list[Json]:
        text, images = with_attachments(text, attachments, self._request.text_only)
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


def _finite_or_text(written: str) -> float | str:
    return written if abs(float(written)) == float("inf") else float(written)


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool(tool: ToolSchema) -> Json:
    schema = {"properties": {}, **json.loads(tool.parameters or "{}"), "type": "object"}
    description = tool.description
    # The protocol refuses these at the top of a schema. The tools service still enforces them.
    if moved := {word: schema.pop(word) for word in _COMBINERS if word in schema}:
        description += f"\n\nThe input must also fit: {json.dumps(moved)}"
    return {"name": tool.name, "description": description, "input_schema": schema}
