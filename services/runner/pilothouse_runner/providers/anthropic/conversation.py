"""Words a history as content blocks, and tells whether its thinking still stands where it was made."""

import hashlib
import json
from collections.abc import Sequence
from typing import assert_never

from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.v1.events_pb2 import RESULT_STATUS_OK, Attachment, ToolCall, ToolResult, ToolSchema
from pilothouse_runner.providers import replay
from pilothouse_runner.providers.answer_format import system_prompt
from pilothouse_runner.providers.anthropic import thinking
from pilothouse_runner.providers.attachments import with_attachments
from pilothouse_runner.providers.encoding import Encoding, encode
from pilothouse_runner.providers.tool_schemas import wire_tool
from pilothouse_runner.providers.transport.wire import Json, as_object

# The protocol refuses blank text.
_NOTHING = "[empty]"
# Roles alternate, so this many messages hold the user's last two, which get cache marks.
_UNSETTLED = 4


class Conversation(Encoding):
    """Claude binds each thinking block to the system prompt, the tools and the messages before it.

    A reply is stored with a seal of all that. When the seal no longer matches, its thinking is stale.
    """

    def __init__(self, frame: ModelRequest) -> None:
        super().__init__(frame)
        system = system_prompt(frame)
        self.has_stale_thinking = False
        self._system: list[Json] = [_text(system)] if system.strip() else []
        self._tools = [_tool(tool) for tool in frame.tools]
        self._latest: list[Json] = []
        self._calls = replay.PastCalls(frame, plain_names=True)
        self._settled_hash = hashlib.sha256(encode([self._system, self._tools]))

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

    def seal(self, reply: Sequence[Json]) -> str:
        """Of the conversation so far, followed by these blocks."""
        whole = self._settled_hash.copy()
        for message in self._latest:
            whole.update(encode(message))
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
        if len(self._latest) > _UNSETTLED:
            encoded = encode(self._latest.pop(0))
            self._settle(encoded)
            self._settled_hash.update(encoded)

    def _reply(self, reply: AssistantReply) -> list[Json]:
        same_model = replay.is_own(reply, self._frame)
        calls = [self._call(call, same_model) for call in reply.calls]
        plain = [_text(reply.text), *calls] if reply.text.strip() else calls
        kept = thinking.restore(reply, calls) if plain and same_model else None
        if kept is None:
            return plain
        if kept.seal and kept.seal != self.seal(kept.blocks):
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
        content = self._content(replay.result_text(result), result.attachments)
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
