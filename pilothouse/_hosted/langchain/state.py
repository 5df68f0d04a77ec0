"""Keeps the graph's state, other than its messages, in the session's state."""

import base64
import copy
import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from langchain_core.messages import BaseMessage
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel, EphemeralValue, UntrackedValue
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import add_messages
from langgraph.types import Overwrite
from pydantic import JsonValue, TypeAdapter

from pilothouse._common.limits import KIB, MAX_STATE_BYTES
from pilothouse._common.redaction import redact
from pilothouse._common.text import byte_length, compact_json
from pilothouse._hosted.base import Session
from pilothouse._hosted.host import redacted_json
from pilothouse._hosted.langchain.parts import Parts

_VALUE = "langchain.state."
# A call's update waits under its id until the next step, so that parallel calls all reach the reducers.
_UPDATE = "langchain.update."
# The turn whose before_agent hooks have run.
_TURN = "langchain.turn"
# Parts of the conversation, which are redacted as the rest of it is.
_CONVERSATION = ("messages", "structured_response")
# A longer list or dict is stored in pieces, so that a change to it logs only the pieces that differ.
_PIECE_BYTES = 8 * KIB
# It revives LangGraph's list of safe classes and no others, since a log may have been imported.
_SERIALIZER = JsonPlusSerializer(allowed_msgpack_modules=None)


class NotStorable(ValueError):
    pass


class State:
    def __init__(self, parts: Parts) -> None:
        builder = parts.graph.builder
        self._types = get_type_hints(builder.state_schema)
        self._types["structured_response"] = getattr(parts.response_format, "schema", Any)
        self._channels = {
            key: channel
            for key, channel in builder.channels.items()
            if key != "messages" and not isinstance(channel, EphemeralValue)
        }
        self._adds_messages = getattr(builder.channels["messages"], "operator", None) is add_messages
        self._adapter = functools.cache(lambda key: TypeAdapter(self._types[key]))

    def has_begun(self, session: Session) -> bool:
        return session.state.get(_TURN) == session.turn_id

    def restored(self, session: Session, messages: list[BaseMessage]) -> dict[str, Any]:
        """As the graph's input. An untracked value lasts for one turn, as it does for one `invoke`."""
        # The usual reducer would only go over them all and change nothing.
        values: dict[str, Any] = {"messages": Overwrite(messages) if self._adds_messages else messages}
        for key, channel in self._channels.items():
            stored: Any = session.state.get(_VALUE + key)
            is_for_one_turn = isinstance(channel, UntrackedValue) or key == "structured_response"
            if stored is not None and (self.has_begun(session) or not is_for_one_turn):
                if "pieces" in stored:
                    value = _joined([self._decoded(key, session.state[name]) for name in stored["pieces"]])
                else:
                    value = self._decoded(key, stored)
                has_default = isinstance(channel, BinaryOperatorAggregate) and channel.is_available()
                values[key] = Overwrite(value) if has_default or isinstance(channel, DeltaChannel) else value
        return values

    def store(self, session: Session, values: Mapping[str, Any]) -> None:
        """Raises NotStorable."""
        session.state[_TURN] = session.turn_id
        entries = dict(self._entries(values))
        for name in [name for name in session.state if name.startswith(_VALUE) and name not in entries]:
            del session.state[name]
        session.state.update(entries)

    def has_room_for(self, session: Session, values: Mapping[str, Any]) -> bool:
        """With some to spare for the rest of a step's change. Raises NotStorable."""
        changed = {name: entry for name, entry in self._entries(values) if session.state.get(name) != entry}
        return byte_length(compact_json(changed)) < MAX_STATE_BYTES - 2 * _PIECE_BYTES

    def _entries(self, values: Mapping[str, Any]) -> Iterator[tuple[str, JsonValue]]:
        for key in (key for key in self._channels if key in values):
            entry = self._encoded(key, value := values[key])
            if type(value) in (list, dict) and len(compact_json(entry)) > _PIECE_BYTES:
                # Its type may not take a part of it.
                with suppress(NotStorable):
                    pieces = [self._encoded(key, piece) for piece in _pieces(value)]
                    names = [f"{_VALUE}{key}.{digest(compact_json(piece))}" for piece in pieces]
                    yield from zip(names, pieces, strict=True)
                    entry = {"pieces": [*names]}
            yield _VALUE + key, entry

    def add_updates(
        self, session: Session, call_id: str, position: int, updates: Iterable[tuple[str, Any]]
    ) -> None:
        """Those of the reply's call at `position`. Any messages are JSON already. Raises NotStorable."""
        kept = (each for each in updates if each[0] in self._channels or each[0] == "messages")
        if encoded := [[key, self._encoded(key, value)] for key, value in kept]:
            stored: Any = {"position": position, "updates": encoded}
            session.state[_UPDATE + call_id] = stored

    def take_updates(self, session: Session) -> list[tuple[str, Any]]:
        """In the order of the calls, whichever ended first."""
        waiting: list[Any] = [session.state.pop(key) for key in [*session.state] if key.startswith(_UPDATE)]
        return [
            (key, self._decoded(key, value))
            for call in sorted(waiting, key=lambda call: call["position"])
            for key, value in call["updates"]
            if key in self._types
        ]

    def _encoded(self, key: str, value: Any) -> JsonValue:
        stored = self._as_json(key, value)
        # A later step would get the redacted value, and take it for the real one.
        if key not in _CONVERSATION and redacted_json(stored) != stored:
            raise NotStorable(
                f"the state's key {key} holds a secret, which the log leaves out; pass it in the context"
            )
        return stored

    def _as_json(self, key: str, value: Any) -> JsonValue:
        if isinstance(value, Overwrite):
            return {"overwrite": self._as_json(key, value.value)}
        if not is_json(value):
            with suppress(Exception):
                typed: JsonValue = {"typed": self._adapter(key).dump_json(value, warnings="error").decode()}
                if self._decoded(key, typed) == value:
                    return typed
        try:
            return encoded(value)
        except NotStorable:
            raise NotStorable(
                f"the state's key {key} holds a {type(value).__name__}, which cannot be stored; annotate it "
                "with a type that Pydantic reads from JSON, or pass the object in the context"
            ) from None

    def _decoded(self, key: str, stored: Any) -> Any:
        if "overwrite" in stored:
            return Overwrite(self._decoded(key, stored["overwrite"]))
        return self._adapter(key).validate_json(stored["typed"]) if "typed" in stored else decoded(stored)


def _pieces(whole: Any) -> Iterator[Any]:
    items, size = [], 0
    for item in whole.items() if isinstance(whole, dict) else whole:
        items.append(item)
        size += len(repr(item))
        if size >= _PIECE_BYTES:
            yield type(whole)(items)
            items, size = [], 0
    if items:
        yield type(whole)(items)


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], dict):
        return {key: value for piece in pieces for key, value in piece.items()}
    return [item for piece in pieces for item in piece]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def encoded(value: Any) -> JsonValue:
    """For a value whose type is not declared. Raises NotStorable unless it comes back equal."""
    if is_json(value):
        return {"json": value}
    with suppress(Exception):
        kind, data = _SERIALIZER.dumps_typed(value)
        stored: JsonValue = {"packed": [kind, base64.b64encode(data).decode()]}
        # In base64, a secret would get past the log's redaction.
        text = data.decode(errors="replace")
        if decoded(stored) == value and redact(text) == text:
            return stored
    raise NotStorable


def decoded(stored: Any) -> Any:
    if "json" in stored:
        # Hooks and reducers may change it in place, and the change must then differ from what is stored.
        return copy.deepcopy(stored["json"])
    kind, data = stored["packed"]
    return _SERIALIZER.loads_typed((kind, base64.b64decode(data)))


def is_json(value: Any) -> bool:
    """Exactly, so that it comes back with the same types."""
    if type(value) is dict:
        return all(type(key) is str and is_json(each) for key, each in value.items())
    if type(value) is list:
        return all(map(is_json, value))
    return math.isfinite(value) if type(value) is float else value is None or type(value) in (str, int, bool)
