"""A model request as the log describes it, whatever the provider."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import overload

from pydantic import JsonValue

from pilothouse.v1.events_pb2 import (
    CUT_REASON_UNSPECIFIED,
    Attachment,
    CutReason,
    Reasoning,
    ToolCall,
    ToolResult,
    ToolSchema,
)

__all__ = ["AssistantReply", "Message", "ModelRequest", "Summary", "ToolReply", "UserText"]


@dataclass(frozen=True, slots=True)
class UserText:
    text: str
    images: Sequence[Attachment] = ()


@dataclass(frozen=True, slots=True)
class Summary(UserText):
    """Stands for the start of the conversation. It is sent in the user's role, but a model wrote it."""


@dataclass(frozen=True, slots=True)
class AssistantReply:
    text: str
    calls: Sequence[ToolCall] = ()
    reasoning: Sequence[Reasoning] = ()
    # The config's name for the model that made it, and that model's name at its provider.
    made_by: tuple[str, str] = ("", "")
    # Set when the provider ended it before the model had finished.
    cut: CutReason.ValueType = CUT_REASON_UNSPECIFIED
    # JSON, for the framework of a hosted agent.
    framework_data: bytes = b""


@dataclass(frozen=True, slots=True)
class ToolReply:
    """Follows the AssistantReply that made the call, in the order of its calls."""

    result: ToolResult


Message = UserText | AssistantReply | ToolReply


class MessageCopies(Sequence[Message]):
    """Copies each message as it is read, so that a hook pays only for those that it looks at."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    @overload
    def __getitem__(self, index: int) -> Message: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Message]: ...

    def __getitem__(self, index: int | slice) -> Message | Sequence[Message]:
        return deepcopy(self._messages[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self._messages) == list(other)

    def __repr__(self) -> str:
        return repr(list(self._messages))


@dataclass(frozen=True, slots=True)
class ModelRequest:
    model: str
    provider_model: str
    system: str
    tools: Sequence[ToolSchema]
    # The agent's and the hooks' settings, over the model's defaults.
    settings: Mapping[str, JsonValue]
    messages: Sequence[Message]
    # A JSON Schema, as text, that a final answer must fit. Empty when any will do.
    answer_schema: str = ""
    # The model takes no images, so each is sent as a placeholder.
    text_only: bool = False
