"""The plug-in point for model providers."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from pilothouse.config import ModelConfig
from pilothouse.model import ModelRequest
from pilothouse.v1.events_pb2 import AssistantChunk, AssistantMessage, FailureKind, ToolCall, Usage

__all__ = ["Completion", "ModelFailure", "Provider", "StreamItem"]


@dataclass(frozen=True, slots=True)
class Completion:
    """The whole answer. The runner mints each call's `call_id`."""

    message: AssistantMessage
    calls: Sequence[ToolCall] = ()


@dataclass(frozen=True, slots=True)
class ModelFailure:
    kind: FailureKind.ValueType
    # One line that names the cause and, where there is one, the fix. It is logged: no secrets.
    message: str
    # The wait that the provider asked for, in seconds.
    retry_after: float | None = None
    # What the provider counted for the attempt. Budgets count it too.
    usage: Usage | None = None


StreamItem = AssistantChunk | Completion | ModelFailure


class Provider:
    """Speaks to one configured model. Name a subclass as `protocol = "module:Class"`."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    def defaults(self) -> Mapping[str, JsonValue]:
        """Settings for a request that lacks them. They are logged, and hidden from the request hook."""
        return self.config.settings

    def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        """Makes one attempt: yields any chunks, then one Completion or ModelFailure.

        What is sent must depend on `request` alone. The runner retries, and cancels on an interrupt.
        """
        raise NotImplementedError

    async def close(self) -> None:
        """Called once, at shutdown."""
