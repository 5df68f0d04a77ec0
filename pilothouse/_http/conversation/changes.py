"""What a client must be told as a turn goes on, in no protocol's words. A front door translates each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pilothouse._log.events import enum_word
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

# A user's text is one that the client did not send, such as a steer from the console.
Writer = Literal["assistant", "reasoning", "user"]


@dataclass(frozen=True)
class TextStart:
    """One text is open at a time. It ends before any call, result or ending, and may start again."""

    id: str
    role: Writer


@dataclass(frozen=True)
class TextDelta:
    id: str
    role: Writer
    delta: str


@dataclass(frozen=True)
class TextEnd:
    id: str
    role: Writer


@dataclass(frozen=True)
class Rewritten:
    """The whole of a text, which does not begin with what the client has of it."""

    id: str
    role: Writer
    text: str


@dataclass(frozen=True)
class Retracted:
    """These texts were of an attempt that failed or was rejected. Some may be empty or were never sent."""

    ids: Sequence[str]


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    # JSON as the model wrote it, or as an approver changed it.
    arguments: str
    # The id of the assistant's text in the same step.
    message_id: str
    # The request brought the tool. `Waiting.calls` has all the calls that the client must answer.
    is_client_tool: bool = False


@dataclass(frozen=True)
class Result:
    call_id: str
    text: str
    # A ResultStatus as a word, such as `ok` or `denied`.
    status: str


@dataclass(frozen=True)
class Sleep:
    """A workflow's call waits until this time, in RFC 3339."""

    call_id: str
    wake_time: str


@dataclass(frozen=True)
class Triggered:
    """A timer or a schedule started the turn that follows."""

    id: str
    trigger: ev.Trigger

    @property
    def facts(self) -> dict[str, str]:
        facts = {"timerId": self.trigger.timer_id, "schedule": self.trigger.schedule}
        if self.trigger.HasField("due_time"):
            facts["dueTime"] = self.trigger.due_time.ToJsonString()
        return {name: value for name, value in facts.items() if value}


@dataclass(frozen=True)
class ModelWait:
    wait: ev.ModelWait

    @property
    def facts(self) -> dict[str, str]:
        """An end user reads them, so they have the kind of failure and not the provider's words."""
        wait, has_failed = self.wait, self.wait.HasField("failure")
        facts = {"reason": enum_word(ev.FailureKind, wait.failure.kind) if has_failed else "queue"}
        if wait.tools:
            facts["reason"] = "worker"
        for name, time in (("retryTime", wait.retry_time), ("deadline", wait.deadline)):
            if time.seconds and has_failed:
                facts[name] = time.ToJsonString()
        return facts


@dataclass(kw_only=True)
class _Ending:
    # What this run used, by the provider's name of the model. An end user is not told.
    usage: Mapping[str, ev.Usage] = field(default_factory=dict)
    # The turn's `turn/end`. It has none while it is held, or queued behind one that is.
    end: ev.TurnEnd | None = None
    # The client has been told of the turn up to this seq.
    seq: int = 0


@dataclass
class Completed(_Ending):
    cut: ev.CutReason.ValueType = ev.CUT_REASON_UNSPECIFIED


@dataclass
class Stopped(_Ending):
    """The turn was cancelled or interrupted."""


@dataclass
class Failed(_Ending):
    # The name of a FailureKind, or TURN_STATUS_REJECTED, or STOP_SOURCE_RESTORE.
    code: str
    message: str


@dataclass(frozen=True)
class Ask:
    """An approval, a workflow's question or a reconciliation, which this caller may answer."""

    action: api.PendingAction
    # The call that the client knows. For a child's action, it is the one that started the child.
    call_id: str
    child_agent: str = ""


@dataclass
class Waiting(_Ending):
    asks: Sequence[Ask] = ()
    # For the client to run. Each was sent as a Call in this run. There are none while there are asks.
    calls: Sequence[api.PendingAction] = ()
    # What an end user must wait for someone else to answer.
    others: Sequence[api.PendingAction] = ()
    # All that is not `others`, for a client that can run calls while it has asks.
    own: Sequence[api.PendingAction] = ()


Ending = Completed | Stopped | Failed | Waiting
Change = (
    TextStart
    | TextDelta
    | TextEnd
    | Rewritten
    | Retracted
    | Call
    | Result
    | Sleep
    | Triggered
    | ModelWait
    | Ending
)
