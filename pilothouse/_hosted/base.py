"""The interface between Pilothouse and an agent of another framework.

The framework is stepped, and never replayed. Each step rebuilds its history from the log, lets it make one
model request, and takes its reply. Its tool calls are made later, one at a time, and perhaps in another
process. So an instance keeps nothing of a session: all that it needs is in the `Session` that it is given.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from pydantic import JsonValue

from pilothouse.model import Message, ModelRequest
from pilothouse.provider import Completion, Provider, StreamItem
from pilothouse.v1 import events_pb2 as ev


@dataclass(frozen=True)
class Session:
    """What the log says of a session, as one step or call begins."""

    session_id: str
    turn_id: str
    user: str
    # What the agent's `deps` function made for this step or call, or None.
    deps: Any
    # As the model sees them. For a call, they end with the reply that made it. Each call has a valid name,
    # an object as its arguments and a `provider_id` of its own, and each user's image is a valid one.
    messages: Sequence[Message]
    # The position in `messages` of the turn's request. What comes before belongs to earlier turns.
    turn_start: int
    # The turn's step, counted from 1.
    step: int
    # What the turn's requests have used so far.
    usage: ev.Usage
    # The framework's own small state, such as the agent that was handed off to. Changes to it are logged with
    # the step's reply or the call's result. It lasts for the session, also through a compaction.
    state: dict[str, JsonValue]
    # It lasts while the messages only grow, so their translation may be kept here between steps. For a call,
    # the last message is not yet one of those.
    cache: dict[str, Any]
    # For a call: its tool is marked read-only or idempotent, so the framework may run it more than once.
    repeatable: bool = False
    # Add to it what tools, hooks and guardrails use by asking models themselves, even if they then fail.
    spent: ev.Usage = field(default_factory=ev.Usage)


@dataclass(frozen=True)
class Request:
    """What the framework is about to send, besides its messages."""

    # A key of `HostedAgent.models`, or else the name of a model that it chose as it ran.
    model: str
    system: str
    tools: Sequence[ev.ToolSchema]
    # In the framework's own words, and without secrets such as headers.
    settings: Mapping[str, JsonValue]
    # A JSON Schema, if the provider is asked to hold the answer to one.
    answer_schema: bytes = b""
    # Among `tools`, those that steer the framework itself, such as handoffs. No gate hides them.
    control_tools: Sequence[str] = ()
    # Among those, the ones whose arguments are an answer, which may yet be refused.
    output_tools: Sequence[str] = ()
    # Set if it has filtered or rewritten the messages. Any other model that is asked gets these.
    messages: Callable[[], Sequence[Message]] | None = None
    # Keys of `models` to ask in turn if this one fails. `send` then gets one as its `provider_model`.
    fallbacks: Sequence[str] = ()


# They would replace what the log says was sent, or have the provider keep the history or call tools.
_RESERVED_FIELDS = (
    *("input", "messages", "instructions", "tools", "prompt", "mcp_servers"),
    *("previous_response_id", "conversation", "background"),
)

Send = Callable[[ModelRequest], AsyncGenerator[StreamItem, None]]
Ask = Callable[[Request, Send], Awaitable[Completion]]


@dataclass(frozen=True)
class Reply:
    """A step's outcome. With no calls and no correction, the message's text is the turn's answer.

    The text, the reasoning and the calls are what later requests are rebuilt from, since a plugin may change
    them. `framework_data` and `provider_data` hold only what those cannot say, such as ids and signatures.
    """

    message: ev.AssistantMessage
    calls: Sequence[ev.ToolCall] = ()
    # By position in `calls`, for those that the framework has answered without running a tool.
    results: Mapping[int, ev.ToolResult] = field(default_factory=dict)
    # Set if it does not accept the answer: the user message with which it asks again.
    correction: str = ""
    # It is no answer yet, and another step follows with no message in between.
    goes_on: bool = False
    # For calls that no model made and whose arguments are an answer, in a step that asked no model.
    output_tools: Sequence[ev.ToolSchema] = ()


@dataclass(frozen=True)
class HostedTool:
    schema: ev.ToolSchema
    # False if it runs on a thread, where cancelling it only stops the wait.
    stoppable: bool = True
    # In seconds, if the framework has one for it.
    timeout: float | None = None
    # It may run again after a crash, as its author says or since, like a handoff, it only changes state.
    idempotent: bool = False
    # The framework may want an approval for some of its calls. It is only shown; `review_call` decides.
    may_ask: bool = False
    # It never runs beside another call, even if it is marked read-only.
    sequential: bool = False
    # What in the framework runs it again after a failure, if anything. It must then be marked as repeatable.
    retried_by: str = ""


@dataclass(frozen=True)
class CallReview:
    # True or a reason, if the framework wants an approval for the call.
    ask: bool | str = False
    # Set if the framework would not run it, as for invalid arguments: the result that its model would read.
    refusal: ev.ToolResult | None = None


class TurnFailed(Exception):
    """The framework ends its run with an error of its own, as when its retries are used up."""

    def __init__(self, kind: ev.FailureKind.ValueType, message: str) -> None:
        """`message` names the cause and the way out."""
        super().__init__(message)
        self.kind = kind


class CallLost(Exception):
    """A connection broke, and is opened again for its next use. A call on it may have been carried out."""

    def __init__(self, message: str, *, reconnect: bool = True) -> None:
        """Without `reconnect` it stays open for other calls, as when only this one has timed out."""
        super().__init__(message)
        self.reconnect = reconnect


def reserved_fields_in(setting: str, extra: object) -> Iterator[str]:
    """The refusals for a setting whose fields go into the request's body as they are."""
    for name in _RESERVED_FIELDS:
        if isinstance(extra, Mapping) and extra.get(name):
            yield f"`{setting}` sets {name!r}, but each request is built from the log; remove it"


def check_release(package: str, tested: str, probes: Mapping[str, Callable[[], object]]) -> None:
    """Raises ValueError unless each probe of what the framework keeps private, by name, gives true."""
    for name, probe in probes.items():
        try:
            if probe():
                continue
        except (AttributeError, ImportError, LookupError, TypeError):
            pass
        raise unknown_release(package, tested, name)


def unknown_release(package: str, tested: str, changed: str) -> ValueError:
    return ValueError(
        f"{package} {version(package)} cannot be hosted, as it has changed {changed}; "
        f"upgrade Pilothouse, or install {package} {tested}"
    )


class HostedAgent(ABC):
    """Its constructor takes the user's agent, and raises ValueError, by name, for what it cannot keep."""

    # Such as "Pydantic AI".
    framework: str
    # Empty if it has none.
    name: str
    description: str = ""
    # Its own models by their names, the main one first. `stream` asks one directly, as for a summary.
    models: Mapping[str, Provider]
    # Those that are known before it runs. Others, such as an MCP server's, show in each `Request`.
    tools: Sequence[HostedTool] = ()
    # Whether there are such others.
    has_unlisted_tools: bool = False
    # The JSON Schema of its typed output. The answer is then JSON that fits it.
    answer_schema: Mapping[str, JsonValue] | None = None
    # Its validators or guardrails may refuse an answer, so nobody may read one before they have passed it.
    checks_answers: bool = False
    # The name of the type of its dependencies, if it cannot run without them.
    needs_deps: str = ""

    def connect(self) -> AbstractAsyncContextManager[object]:
        """Opens what its steps and calls share, such as MCP connections.

        One task enters it before their first use, and leaves it at shutdown, or after a CallLost.
        """
        return nullcontext()

    def for_summary(self, messages: Sequence[Message], state: Mapping[str, JsonValue]) -> Sequence[Message]:
        """The messages, one for one, without what the agent keeps from its model."""
        return messages

    @property
    def checks_input(self) -> bool:
        """If not, `check_input` is not called, which saves a commit in each turn."""
        return type(self).check_input is not HostedAgent.check_input

    async def check_input(self, session: Session) -> str:
        """Why the request or steer at the end of the messages is refused, if it is. No model then sees it."""
        return ""

    @abstractmethod
    async def step(self, session: Session, ask: Ask) -> Reply:
        """Runs the framework until it has a reply, and runs none of its tools. Raises TurnFailed or CallLost.

        Where the framework would call its model, await `ask`. That logs the request, and gives
        the answer, which the framework should take as its model's. Until then it may call `send` any number
        of times, each for one attempt with the framework's own model and messages, or ask another model.
        `send` must use the `system`, `tools` and `settings` that it is given, since gates and plugins may
        have hidden or added tools and changed the rest. It may let its client's exceptions through, and so
        may the `stream` of its models: their status, body and headers decide whether to wait or retry.

        A second `ask` discards the first answer, and is logged as a retry.
        Each call in an answer has a `provider_id` of its own. Calls of added tools are returned like any
        others. If the step cannot go on, its task is cancelled.
        """

    @abstractmethod
    async def review_call(self, session: Session, call: ev.ToolCall, *, approved: bool) -> CallReview:
        """Validates the arguments, and reads the framework's approval flag. It has no effects.

        It may raise as `run_call` does.
        """

    @abstractmethod
    async def run_call(self, session: Session, call: ev.ToolCall, *, approved: bool) -> ev.ToolResult:
        """Runs the tool once, unless it is `repeatable`. The result's text is what its model would read.

        Raises CallLost, or TurnFailed to fail the turn once the step has ended. Any other exception becomes
        an error result, as that of any tool does.
        """
