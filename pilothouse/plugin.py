"""Hooks into the step loop."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import JsonValue

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse.model import Message, MessageCopies, ModelRequest
from pilothouse.provider import StreamItem
from pilothouse.v1.events_pb2 import Input, ToolCall, ToolResult

__all__ = ["Interrupt", "Plugin", "Reject", "RequestPlan", "StepContext"]


@dataclass(frozen=True)
class StepContext:
    session_id: str
    agent: str
    turn_id: str
    run_id: str
    # Counted from 1 within the turn.
    step: int
    _messages: Callable[[], Sequence[Message]] = field(repr=False)
    tenant: str = DEFAULT_TENANT
    # As the application gave them when it created the session. Each hook gets its own copy.
    user: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def messages(self) -> Sequence[Message]:
        """A copy of the conversation's finished steps and, from `request` on, this step's input.

        As for the model, a summary may stand for its start, and an excerpt for a long result.
        """
        return MessageCopies(self._messages())


@dataclass(frozen=True)
class RequestPlan:
    """What the next request will be. Change it with `dataclasses.replace`."""

    # A name under [models].
    model: str
    system: str
    # Names. A hook can hide the agent's tools, but not add to them.
    tools: Sequence[str]
    settings: Mapping[str, JsonValue]


@dataclass(frozen=True)
class Reject:
    reason: str


class Interrupt(Exception):
    """Raise it from any hook to interrupt the turn. Its message is logged as the reason."""


class Plugin:
    """Override the hooks that you need. One instance serves all of an agent's sessions at once.

    A hook may run again for the same step, after a crash or when input arrives as it runs, so keep
    what matters in the log. An exception fails the turn, which can then be resumed, and so does
    taking longer than `hook_timeout`. Arguments are copies: only what a hook returns has any effect.
    """

    # A result that `execute` or `post_execute` has not passed is withheld from the log. Clear this if
    # those hooks hide nothing, and such a result is logged as it is.
    redacts_results: bool = True

    async def pre_step(self, context: StepContext, inputs: Sequence[Input]) -> str | Reject | None:
        """Sees the inputs that the step will apply. Text is added after them, and logged.

        Reject discards them. That ends the turn as rejected before its first step, and interrupts it later.
        """
        return None

    async def request(self, context: StepContext, plan: RequestPlan) -> RequestPlan:
        """Changes the model, system prompt, tools or settings of this step. The outcome is logged."""
        return plan

    def llm_stream(
        self,
        context: StepContext,
        request: ModelRequest,
        proceed: Callable[[], AsyncGenerator[StreamItem, None]],
    ) -> AsyncGenerator[StreamItem, None]:
        """Wraps one attempt. It may watch, change or replace the answer, but not the request."""
        return proceed()

    async def pre_execute(self, context: StepContext, call: ToolCall) -> Reject | None:
        """Reject refuses the call, and the model reads why. It runs again after an approval."""
        return None

    async def execute(
        self, context: StepContext, call: ToolCall, proceed: Callable[[], Awaitable[ToolResult | None]]
    ) -> ToolResult | None:
        """Wraps the tools service's checks and the body, or answers in their place.

        `proceed` gives None when the call waits, as for an approval. Return that None, and no other.
        Called again, it gives the same outcome.
        """
        return await proceed()

    async def post_execute(self, context: StepContext, call: ToolCall, result: ToolResult) -> ToolResult:
        """Changes a result before it is logged.

        It does not get the results that a client, a person or a child session supplies.
        """
        return result

    async def turn_stopping(self, context: StepContext) -> str | None:
        """The turn is about to complete. Text is logged as a steer, which adds a step."""
        return None
