"""Keeps what middleware took out of a message from coming back through a compaction.

The log has each message as it was sent. A summary is made from those, and the turn's requests are repeated
after it, while the replies that hold the edits to them are gone.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import BaseMessage, HumanMessage
from langgraph.runtime import Runtime
from pydantic import JsonValue

from pilothouse._common.limits import MAX_STATE_BYTES
from pilothouse._common.text import byte_length, clip, compact_json
from pilothouse._hosted.base import Session
from pilothouse._hosted.langchain.history import History, history_of
from pilothouse._hosted.langchain.messages import Json, jsonable
from pilothouse._hosted.langchain.parts import Middleware
from pilothouse._hosted.langchain.state import digest
from pilothouse._hosted.messages import SendableMessages
from pilothouse._log.events import detached
from pilothouse.model import AssistantReply, Message, Summary, ToolReply, UserText

# What hooks made of the latest turn's requests: the content of each, by a digest of the user's own text.
_REQUESTS = "langchain.requests"
_REQUESTS_BYTES = MAX_STATE_BYTES // 2


def note_requests(
    session: Session, history: History, final: Sequence[BaseMessage], *, is_first: bool
) -> None:
    """`final` are the messages as the step left them."""
    noted = {} if is_first else _noted(session.state)
    asked = {id(each) for each in session.messages[session.turn_start :] if isinstance(each, UserText)}
    for message in final:
        source = history.sources.get(message.id or "")
        if id(source) in asked and message.content != history.messages[str(message.id)].content:
            assert isinstance(source, UserText)
            noted.pop(key := digest(source.text), None)
            room, content = _REQUESTS_BYTES - byte_length(compact_json(noted)), jsonable(message.content)
            fits = byte_length(compact_json(content)) <= room
            noted[key] = content if fits else clip(str(message.text), max(room // 2, 100))
    session.state.pop(_REQUESTS, None)
    session.state.update({_REQUESTS: noted} if noted else {})


def repeated_requests(session: Session, history: History, *, is_first: bool) -> Json:
    """By id, the content that hooks gave to those requests which a summary is followed by."""
    if not isinstance(session.messages[0], Summary):
        return {}
    noted = _noted(session.state)
    # The hooks have yet to see a new turn's request, though it may have the words of the last.
    new = set(map(id, session.messages[session.turn_start :])) if is_first else set()
    head = itertools.takewhile(lambda item: isinstance(item[1], UserText), history.sources.items())
    return {
        id_: noted[key]
        for id_, source in head
        if isinstance(source, UserText)
        and (key := digest(source.text)) in noted
        and not (id_ in history.rewritten or id(source) in new)
    }


def _noted(state: Mapping[str, Any]) -> Json:
    return dict(state.get(_REQUESTS) or {})


class Redactor:
    def __init__(self, middleware: Sequence[Middleware]) -> None:
        # Each rule covers all messages, since the summary is read as a user's, and one might block that.
        self._rules: list[PIIMiddleware[Any, Any]] = [
            PIIMiddleware(
                each.pii_type,
                strategy="redact" if each.strategy == "block" else each.strategy,
                detector=each.detector,
            )
            for each in middleware
            if isinstance(each, PIIMiddleware) and (each.apply_to_input or each.apply_to_tool_results)
        ]

    def for_summary(self, log: Sequence[Message], state: Mapping[str, JsonValue]) -> list[Message]:
        sendable, noted = SendableMessages().of(log), _noted(state)
        history = history_of(sendable, {})
        rewritten = {id(history.sources[id_]): each for id_, each in history.rewritten.items()}
        shown = []
        for message, source in zip(log, sendable, strict=True):
            latest = rewritten.get(id(source))
            if latest is None and isinstance(source, UserText) and (key := digest(source.text)) in noted:
                latest = HumanMessage(noted[key])
            shown.append(self._redacted(message, None if latest is None else str(latest.text)))
        return shown

    def _redacted(self, message: Message, text: str | None) -> Message:
        """`text` takes the place of its own."""
        if isinstance(message, ToolReply):
            result = detached(message.result)
            result.text = self._cleaned(result.text if text is None else text)
            return ToolReply(result)
        message = replace(message, text=self._cleaned(message.text if text is None else text))
        if isinstance(message, AssistantReply):
            message = replace(message, calls=[detached(call) for call in message.calls])
            for call in message.calls:
                call.arguments = self._cleaned(call.arguments.decode(errors="replace")).encode()
        return message

    def _cleaned(self, text: str) -> str:
        for rule in self._rules:
            if rule.detector(text):
                state: Any = {"messages": [HumanMessage(text)]}
                text = ((rule.before_model(state, Runtime()) or {}).get("messages") or state["messages"])[
                    0
                ].content
        return text
