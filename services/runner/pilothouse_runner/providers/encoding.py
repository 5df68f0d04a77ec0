"""What the protocols share in writing a request: its messages, past calls and tools.

Whichever model made the history, any provider must accept it. A part that one refuses would stay in the
history, and fail every later request.
"""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

from pilothouse._common.sendable import PORTABLE_ID, wire_arguments, wire_name
from pilothouse._log.conversation import Memo, Snapshot
from pilothouse.model import AssistantReply, Message, ModelRequest
from pilothouse.v1.events_pb2 import ToolCall, ToolResult, ToolSchema
from pilothouse_runner.providers.adaptations import Adaptation, adaptations_in
from pilothouse_runner.providers.tool_schemas import aliases_of, renamed, wire_tool
from pilothouse_runner.providers.wire import Json

_ENCODER = json.JSONEncoder(separators=(",", ":"))

# Mistral takes no other.
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def to_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


class MessageEncoder(ABC):
    """A conversation in one protocol's JSON.

    It is cached in the conversation's memo, so that a step encodes only the messages that it has added. The
    body is the same with or without the cache.
    """

    def __init__(self, frame: ModelRequest) -> None:
        """`frame` is the request without its messages."""
        self._frame = frame
        self._count = 0
        self._final = bytearray()

    @classmethod
    def of(cls, request: ModelRequest) -> Self:
        messages, frame = request.messages, replace(request, messages=())
        memo = messages.memo if isinstance(messages, Snapshot) else Memo()
        # Taken out meanwhile, so that an error leaves nothing half done there.
        encoding, memo.encoding = memo.encoding, None
        if not (isinstance(encoding, cls) and encoding._frame == frame and encoding._count <= len(messages)):
            encoding = cls(frame)
        for message in messages[encoding._count :]:
            encoding._add(message)
        encoding._count, memo.encoding = len(messages), encoding
        return encoding

    @abstractmethod
    def _add(self, message: Message) -> None: ...

    def _append_final(self, encoded: bytes) -> None:
        """Takes a message of the protocol that no later one can change."""
        self._final += b"," + encoded if self._final else encoded

    def _body(self, fields: Json, tail: Iterable[Json], key: str = "messages") -> bytes:
        """`fields`, and then the messages under `key`."""
        rest = b",".join(map(to_json, tail))
        comma = b"," if self._final and rest else b""
        return b"".join((to_json(fields)[:-1], f',"{key}":['.encode(), self._final, comma, rest, b"]}"))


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
        return wire_id, wire_name(call), renamed(wire_arguments(call), aliases_of(self._tools, call.name))

    def id_of(self, result: ToolResult) -> str:
        return self._by_call[result.call_id]

    def _id_for(self, call: ToolCall, same_model: bool) -> str:
        wire_id = call.provider_id
        if not self._short_ids:
            fits = same_model or PORTABLE_ID.fullmatch(wire_id)
            return wire_id if fits and wire_id not in self._taken else call.call_id
        while wire_id in self._taken or not _SHORT_ID.fullmatch(wire_id):
            wire_id = hashlib.sha256(f"{call.call_id} {wire_id}".encode()).hexdigest()[:9]
        return wire_id


def is_from_same_model(reply: AssistantReply, request: ModelRequest) -> bool:
    return reply.made_by == (request.model, request.provider_model)


def asks_for_plain_names(request: ModelRequest) -> bool:
    return Adaptation.PLAIN_PROPERTY_NAMES in adaptations_in(request.settings)


def function_of(tool: ToolSchema, request: ModelRequest) -> Json:
    """As both of OpenAI's protocols describe one."""
    simple = Adaptation.SIMPLE_SCHEMAS in adaptations_in(request.settings)
    wire = wire_tool(tool, plain_names=asks_for_plain_names(request), simple=simple)
    return {"name": wire.name, "description": wire.description, "parameters": wire.parameters}


def result_text(result: ToolResult) -> str:
    return result.text or result.structured.decode(errors="replace")
