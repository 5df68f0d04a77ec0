"""Rebuilds the graph's list of messages from the log.

Hooks may drop, replace and add messages. The log never changes, so each reply's `framework_data` holds the
edits of its step, and they are made again here. They name messages by ids that follow from the log.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from langchain_core.messages import BaseMessage, convert_to_messages, messages_from_dict

from pilothouse._hosted.langchain.messages import (
    Json,
    ai_message,
    as_json,
    human_message,
    log_message,
    tool_message,
    unpacked,
)
from pilothouse._hosted.langchain.state import digest
from pilothouse.model import AssistantReply, Message, Summary, ToolReply, UserText

# Asks for another step where the graph goes back to its model with no message. That model never sees it.
ASK_AGAIN = "[That answer was not accepted. Answer again.]"


@dataclass
class History:
    # By id, in order.
    messages: dict[str, BaseMessage] = field(default_factory=dict)
    # By id: the log's own message, and the last that a hook put in its place.
    sources: dict[str, Message] = field(default_factory=dict)
    rewritten: dict[str, BaseMessage] = field(default_factory=dict)
    # The ids of the user's messages since the latest reply.
    inputs: tuple[str, ...] = ()
    # What the latest reply stored.
    data: Json = field(default_factory=dict)
    # A message's id is the latest reply's key and its distance from that reply.
    key: str = "start"
    distance: int = 0
    position: int = 0

    def copy(self) -> "History":
        return replace(
            self, messages={**self.messages}, sources={**self.sources}, rewritten={**self.rewritten}
        )

    def read(self, log: Sequence[Message], end: int) -> None:
        while self.position < end:
            message = log[self.position]
            self.position += 1
            if isinstance(message, AssistantReply):
                self._read_step(message, log)
            elif isinstance(message, UserText) and not (message.text == ASK_AGAIN and self.data):
                if isinstance(message, Summary):
                    self.key = digest(message.text)
                self._add(human_message(message, id_ := self._next_id()), message)
                self.inputs += () if isinstance(message, Summary) else (id_,)

    def _read_step(self, reply: AssistantReply, log: Sequence[Message]) -> None:
        data = self.data = unpacked(reply.framework_data)
        self._name_inputs(data.get("inputs", ()))
        self.key, self.distance = data.get("key") or digest(self._next_id()), 0
        # Without a shape, its text only reports the step, whose own messages are among the edits.
        if (shape := data.get("shape")) is not None or not data:
            message = ai_message(reply.text, reply.calls, bool(reply.reasoning), shape or {})
            if not message.id or message.id in self.messages:
                message.id = self.key
            self._add(message, reply)
        for call in reply.calls:
            if self.position < len(log) and isinstance(answer := log[self.position], ToolReply):
                self._add(tool_message(answer.result, call, self._next_id()), answer)
                self.position += 1
        self._edit(data)

    def _name_inputs(self, ids: Sequence[str]) -> None:
        """As their step knew them. That differs once a summary has replaced the reply before them."""
        pairs = zip(reversed(self.inputs), reversed(ids), strict=False)
        if names := {now: then for now, then in pairs if now != then}:
            renamed = (
                each.model_copy(update={"id": names.get(id_, id_)}) for id_, each in self.messages.items()
            )
            self.messages = {str(each.id): each for each in renamed}
            self.sources = {names.get(id_, id_): each for id_, each in self.sources.items()}
        self.inputs = ()

    def _next_id(self) -> str:
        self.distance += 1
        return f"{self.key}-{self.distance}"

    def _add(self, message: BaseMessage, source: Message) -> None:
        assert message.id
        self.messages[message.id], self.sources[message.id] = message, source

    def _edit(self, data: Json) -> None:
        """An edit of what a summary has replaced is passed over."""
        for id_ in data.get("dropped", ()):
            self.messages.pop(id_, None)
            if id_ not in self.rewritten:
                self.sources.pop(id_, None)
        for message in messages_from_dict(data.get("replaced", ())):
            if message.id in self.messages:
                self.messages[message.id] = message
                if message.id in self.sources:
                    self.rewritten[message.id] = message
        for before, added in data.get("added", ()):
            if before is None or before in self.messages:
                later = []
                while before in self.messages:
                    later.append(self.messages.popitem())
                self.messages |= {str(each.id): each for each in messages_from_dict(added)}
                self.messages |= reversed(later)

    def as_log(self, messages: Sequence[BaseMessage]) -> list[Message]:
        """What middleware has made of these messages, for a model that the framework does not ask."""
        replies = (each for each in self.sources.values() if isinstance(each, AssistantReply))
        call_ids = {call.provider_id: call.call_id for reply in replies for call in reply.calls}
        return [
            self.sources[each.id]
            if each.id in self.sources
            and each.id not in self.rewritten
            and each == self.messages.get(each.id)
            else log_message(each, call_ids)
            for each in convert_to_messages(messages)
        ]


def history_of(log: Sequence[Message], cache: dict[str, object]) -> History:
    kept = cache.get("langchain")
    if not isinstance(kept, History):
        kept = cache["langchain"] = History()
    # The last reply may not have its results yet.
    replies = (at for at in reversed(range(len(log))) if isinstance(log[at], AssistantReply))
    kept.read(log, next(replies, 0))
    history = kept.copy()
    history.read(log, len(log))
    return history


def edits(before: Sequence[BaseMessage], after: Sequence[BaseMessage]) -> Json:
    """What makes the second list of the first. A message that has moved is dropped and added."""
    positions = {message.id: at for at, message in enumerate(before)}
    replaced: list[Json] = []
    added: list[tuple[str | None, list[Json]]] = []
    waiting: list[Json] = []
    last = -1
    for message in after:
        if positions.get(message.id, -1) <= last:
            waiting.append(as_json(message))
            continue
        last = positions.pop(message.id)
        if message is not before[last] and vars(message) != vars(before[last]):
            replaced.append(as_json(message))
        if waiting:
            added.append((message.id, waiting))
            waiting = []
    if waiting:
        added.append((None, waiting))
    found = {"dropped": list(positions), "replaced": replaced, "added": added}
    return {key: value for key, value in found.items() if value}
