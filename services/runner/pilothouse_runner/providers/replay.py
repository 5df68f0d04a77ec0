"""Makes tools and past calls acceptable to any provider, whichever model made them."""

import hashlib
import json
import re

from pilothouse.model import AssistantReply, ModelRequest
from pilothouse.v1.events_pb2 import ToolCall, ToolResult, ToolSchema
from pilothouse_runner.providers.adaptations import Adaptation, adaptations_in
from pilothouse_runner.providers.tool_schemas import aliases_of, renamed, wire_tool
from pilothouse_runner.providers.transport.wire import Json, is_json_object

# Anthropic limits the characters, and OpenAI the length.
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
# Mistral takes no other.
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def is_own(reply: AssistantReply, request: ModelRequest) -> bool:
    return reply.made_by == (request.model, request.provider_model)


def asks_for_plain_names(request: ModelRequest) -> bool:
    return Adaptation.PLAIN_PROPERTY_NAMES in adaptations_in(request.settings)


def function_of(tool: ToolSchema, request: ModelRequest) -> Json:
    """As both of OpenAI's protocols describe one."""
    simple = Adaptation.SIMPLE_SCHEMAS in adaptations_in(request.settings)
    wire = wire_tool(tool, plain_names=asks_for_plain_names(request), simple=simple)
    return {"name": wire.name, "description": wire.description, "parameters": wire.parameters}


class PastCalls:
    """A call keeps the provider's id, unless that one is empty, taken or too odd for this server."""

    def __init__(self, frame: ModelRequest, *, plain_names: bool = False) -> None:
        self._tools = frame.tools if plain_names or asks_for_plain_names(frame) else ()
        self._short_ids = Adaptation.SHORT_CALL_IDS in adaptations_in(frame.settings)
        self._by_call: dict[str, str] = {}
        self._taken = {""}

    def add(self, call: ToolCall, *, same_model: bool) -> tuple[str, str, str]:
        """Its id, name and arguments on the wire."""
        wire_id = self._by_call[call.call_id] = self._id_for(call, same_model)
        self._taken.add(wire_id)
        return wire_id, _wire_name(call), renamed(_wire_arguments(call), aliases_of(self._tools, call.name))

    def id_of(self, result: ToolResult) -> str:
        return self._by_call[result.call_id]

    def _id_for(self, call: ToolCall, same_model: bool) -> str:
        wire_id = call.provider_id
        if not self._short_ids:
            fits = same_model or _PORTABLE_ID.fullmatch(wire_id)
            return wire_id if fits and wire_id not in self._taken else call.call_id
        while wire_id in self._taken or not _SHORT_ID.fullmatch(wire_id):
            wire_id = hashlib.sha256(f"{call.call_id} {wire_id}".encode()).hexdigest()[:9]
        return wire_id


def _wire_name(call: ToolCall) -> str:
    """A name that the model made up must not get every later request refused."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"


def _wire_arguments(call: ToolCall) -> str:
    """Servers parse past arguments, so invalid ones go inside an object, where the model still sees them."""
    if not call.arguments.strip():
        return "{}"
    text = call.arguments.decode(errors="replace")
    if is_json_object(call.arguments):
        return text
    return json.dumps({"invalid_arguments": text}, ensure_ascii=False)


def result_text(result: ToolResult) -> str:
    return result.text or result.structured.decode(errors="replace")
