"""Folded histories of recent sessions, so that a run reads only the tail of a log."""

from collections import OrderedDict
from dataclasses import dataclass, field

from pilothouse.log.history import History
from pilothouse.log.weights import BYTES_PER_TOKEN
from pilothouse.model import ToolReply, UserText
from pilothouse.v1.events_pb2 import Attachment, Input, ToolResult
from pilothouse.v1.worker_pb2 import WorkerReply

_MAX_SESSIONS = 2000
_MAX_BYTES = 256 * 1024 * 1024


@dataclass(slots=True)
class Folded:
    history: History = field(default_factory=History)
    # At most this many bytes: what it held at its last compaction, and the events since.
    size: int = 0

    def take_in(self, reply: WorkerReply) -> None:
        history = self.history
        conversation = history.conversation
        for event in reply.events:
            if event.seq == history.seq + 1:
                history.apply(event)
        self.size = self.size + reply.ByteSize() if history.conversation is conversation else self._held()

    def _held(self) -> int:
        history = self.history
        parts: list[Attachment | Input | ToolResult] = [*history.asked]
        parts += (item for _, item in history.inbox.values())
        for message in history.messages:
            if isinstance(message, ToolReply):
                parts.append(message.result)
            elif isinstance(message, UserText):
                parts += message.images
        text = (history.header_weight + history.conversation.weight) * BYTES_PER_TOKEN
        return text + sum(part.ByteSize() for part in parts)


class Histories:
    def __init__(self) -> None:
        self._kept: OrderedDict[str, Folded] = OrderedDict()
        self._size = 0

    def take(self, session_id: str) -> Folded:
        folded = self._kept.pop(session_id, None) or Folded()
        self._size -= folded.size
        return folded

    def put_back(self, session_id: str, folded: Folded) -> None:
        self._kept[session_id] = folded
        self._size += folded.size
        while len(self._kept) > 1 and (len(self._kept) > _MAX_SESSIONS or self._size > _MAX_BYTES):
            self.take(next(iter(self._kept)))
