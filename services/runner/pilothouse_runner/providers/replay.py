"""Makes past calls acceptable to any provider, whichever model made them."""

import json
import re

from pilothouse.model import AssistantReply, ModelRequest
from pilothouse.v1.events_pb2 import ToolCall, ToolResult
from pilothouse_runner.providers.transport.wire import is_json_object

# Anthropic limits the characters, and OpenAI the length.
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


def is_own(reply: AssistantReply, request: ModelRequest) -> bool:
    return reply.made_by == (request.model, request.provider_model)


class WireIds:
    """A call keeps the provider's id, unless that one is empty, taken or too odd for another model."""

    def __init__(self) -> None:
        self._by_call: dict[str, str] = {}
        self._taken = {""}

    def assign(self, call: ToolCall, *, same_model: bool) -> str:
        fits = same_model or _PORTABLE_ID.fullmatch(call.provider_id)
        wire_id = call.provider_id if fits and call.provider_id not in self._taken else call.call_id
        self._by_call[call.call_id] = wire_id
        self._taken.add(wire_id)
        return wire_id

    def of(self, result: ToolResult) -> str:
        return self._by_call[result.call_id]


def wire_name(call: ToolCall) -> str:
    """A name that the model made up must not get every later request refused."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"


def wire_arguments(call: ToolCall) -> str:
    """Servers parse past arguments, so invalid ones go inside an object, where the model still sees them."""
    if not call.arguments.strip():
        return "{}"
    text = call.arguments.decode(errors="replace")
    if is_json_object(call.arguments):
        return text
    return json.dumps({"invalid_arguments": text}, ensure_ascii=False)


def result_text(result: ToolResult) -> str:
    return result.text or result.structured.decode(errors="replace")
