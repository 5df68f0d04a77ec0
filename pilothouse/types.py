"""The messages that a client gets, and their enums by short names. The protos describe each field.

An enum field of a message is a plain int, which equals its member here: `turn.status == TurnStatus.FAILED`.
`TurnStatus(turn.status).name` is its name. The rarer messages and enums are in `pilothouse.v1`.
"""

# Generated from the protos by `make stubs`. To change it, edit them or scripts/generate-types.

# Each `ValueType` is `int` at run time. Extending it lets a type checker compare a member with a field.
# mypy: disable-error-code="misc"

from enum import Enum

from pilothouse._log.events import FINAL, HELD
from pilothouse.v1 import errors_pb2, events_pb2, feedback_pb2, schedules_pb2, session_pb2, webhooks_pb2
from pilothouse.v1.events_pb2 import (
    AssistantChunk,
    AssistantMessage,
    Event,
    Failure,
    Input,
    ModelWait,
    ToolCall,
    ToolResult,
    ToolSchema,
    Usage,
)
from pilothouse.v1.schedules_pb2 import Firing, Schedule
from pilothouse.v1.session_pb2 import Entry, Goal, HeldTurn, PendingAction, Session, Turn, Waiting

__all__ = [
    "ActionKind",
    "AnswerState",
    "ApprovalOutcome",
    "AssistantChunk",
    "AssistantMessage",
    "CutReason",
    "DeliveryStatus",
    "Entry",
    "Event",
    "Failure",
    "FailureKind",
    "Firing",
    "FiringOutcome",
    "Gate",
    "Goal",
    "GoalStatus",
    "HeldTurn",
    "HoldKind",
    "Input",
    "InputKind",
    "InputState",
    "LabelFilter",
    "ModelWait",
    "PendingAction",
    "RefusalReason",
    "ResultStatus",
    "Schedule",
    "Session",
    "StopSource",
    "ToolCall",
    "ToolResult",
    "ToolSchema",
    "Turn",
    "TurnStatus",
    "Usage",
    "Waiting",
]


class ActionKind(session_pb2.ActionKind.ValueType, Enum):
    UNSPECIFIED = session_pb2.ACTION_KIND_UNSPECIFIED
    APPROVAL = session_pb2.ACTION_KIND_APPROVAL
    """Answer with Respond.approved."""
    EXTERNAL = session_pb2.ACTION_KIND_EXTERNAL
    """Answer with Respond.result."""
    RECONCILE = session_pb2.ACTION_KIND_RECONCILE
    """Answer with Reconcile."""


class AnswerState(session_pb2.AnswerState.ValueType, Enum):
    UNSPECIFIED = session_pb2.ANSWER_STATE_UNSPECIFIED
    STREAMING = session_pb2.ANSWER_STATE_STREAMING
    COMPLETE = session_pb2.ANSWER_STATE_COMPLETE
    PARTIAL = session_pb2.ANSWER_STATE_PARTIAL
    """Stopped in mid-answer."""


class ApprovalOutcome(events_pb2.ApprovalOutcome.ValueType, Enum):
    UNSPECIFIED = events_pb2.APPROVAL_OUTCOME_UNSPECIFIED
    ALLOWED = events_pb2.APPROVAL_OUTCOME_ALLOWED
    DENIED = events_pb2.APPROVAL_OUTCOME_DENIED
    CANCELLED = events_pb2.APPROVAL_OUTCOME_CANCELLED
    EXPIRED = events_pb2.APPROVAL_OUTCOME_EXPIRED
    WITHDRAWN = events_pb2.APPROVAL_OUTCOME_WITHDRAWN
    """The model took its parked call back."""


class CutReason(events_pb2.CutReason.ValueType, Enum):
    """Why the provider ended an answer before the model had finished it."""

    UNSPECIFIED = events_pb2.CUT_REASON_UNSPECIFIED
    LENGTH = events_pb2.CUT_REASON_LENGTH
    """It reached the limit on output tokens, or the end of the context window."""
    CONTENT_FILTER = events_pb2.CUT_REASON_CONTENT_FILTER


class DeliveryStatus(webhooks_pb2.DeliveryStatus.ValueType, Enum):
    UNSPECIFIED = webhooks_pb2.DELIVERY_STATUS_UNSPECIFIED
    PENDING = webhooks_pb2.DELIVERY_STATUS_PENDING
    DELIVERED = webhooks_pb2.DELIVERY_STATUS_DELIVERED
    FAILED = webhooks_pb2.DELIVERY_STATUS_FAILED
    """Its retries ran out."""


class FailureKind(events_pb2.FailureKind.ValueType, Enum):
    """Why a model request or a turn failed."""

    UNSPECIFIED = events_pb2.FAILURE_KIND_UNSPECIFIED
    AUTH = events_pb2.FAILURE_KIND_AUTH
    QUOTA = events_pb2.FAILURE_KIND_QUOTA
    RATE_LIMIT = events_pb2.FAILURE_KIND_RATE_LIMIT
    CONTEXT_OVERFLOW = events_pb2.FAILURE_KIND_CONTEXT_OVERFLOW
    INVALID_REQUEST = events_pb2.FAILURE_KIND_INVALID_REQUEST
    SERVER = events_pb2.FAILURE_KIND_SERVER
    TRANSPORT = events_pb2.FAILURE_KIND_TRANSPORT
    TIMEOUT = events_pb2.FAILURE_KIND_TIMEOUT
    TRUNCATED = events_pb2.FAILURE_KIND_TRUNCATED
    """The stream ended before the model said that it had finished."""
    EMPTY = events_pb2.FAILURE_KIND_EMPTY
    """The model's answer was empty."""
    OVERSIZED = events_pb2.FAILURE_KIND_OVERSIZED
    """The answer passed the limit on its size or on its number of calls."""
    STEP_LIMIT = events_pb2.FAILURE_KIND_STEP_LIMIT
    CRASH_LOOP = events_pb2.FAILURE_KIND_CRASH_LOOP
    """It kept crashing its process, also when it was retried apart from other work."""
    PLUGIN = events_pb2.FAILURE_KIND_PLUGIN
    CONFIG = events_pb2.FAILURE_KIND_CONFIG
    """The agent or model is missing from the runner's config."""
    INTERNAL = events_pb2.FAILURE_KIND_INTERNAL
    BUDGET = events_pb2.FAILURE_KIND_BUDGET
    """A budget is used up. The failure's `budget` says which."""
    REPETITION = events_pb2.FAILURE_KIND_REPETITION
    """The model repeated one call after a reminder."""
    INVALID_ANSWER = events_pb2.FAILURE_KIND_INVALID_ANSWER
    """The final answer still did not fit its schema after the model was told why."""
    REFUSAL = events_pb2.FAILURE_KIND_REFUSAL
    """The model declined to answer."""
    NO_ACTION = events_pb2.FAILURE_KIND_NO_ACTION
    """A decision agent had to give a typed reply, but would have had to ask or to fall back. It did
    nothing."""
    ACTION_FAILED = events_pb2.FAILURE_KIND_ACTION_FAILED
    """A decision agent had to give a typed reply, but its action's call was refused or failed."""
    WORKFLOW = events_pb2.FAILURE_KIND_WORKFLOW
    """A workflow's function raised an exception, or awaited something that cannot be logged."""
    WORKFLOW_CHANGED = events_pb2.FAILURE_KIND_WORKFLOW_CHANGED
    """A workflow's function ran again, and did not ask for what the log has."""


class FiringOutcome(schedules_pb2.FiringOutcome.ValueType, Enum):
    UNSPECIFIED = schedules_pb2.FIRING_OUTCOME_UNSPECIFIED
    SUBMITTED = schedules_pb2.FIRING_OUTCOME_SUBMITTED
    """The text was submitted."""
    OVERLAPPED = schedules_pb2.FIRING_OUTCOME_OVERLAPPED
    """Skipped, since the schedule's last turn was still under way."""
    MISSED = schedules_pb2.FIRING_OUTCOME_MISSED
    """Skipped, since it fell in an outage."""
    RESTORED = schedules_pb2.FIRING_OUTCOME_RESTORED
    """Skipped, since it may have happened between a backup and its restore."""
    FAILED = schedules_pb2.FIRING_OUTCOME_FAILED
    """The session or the submit was refused."""


class Gate(events_pb2.Gate.ValueType, Enum):
    """A place where the runtime asks the judge."""

    UNSPECIFIED = events_pb2.GATE_UNSPECIFIED
    ROUTER = events_pb2.GATE_ROUTER
    """Which model should answer."""
    TOOL_SELECTION = events_pb2.GATE_TOOL_SELECTION
    """Which tools the model should be shown."""
    TOOL_SEARCH = events_pb2.GATE_TOOL_SEARCH
    """The model asked for a hidden tool."""
    GUARD = events_pb2.GATE_GUARD
    """Whether a tool call is safe."""
    ACTION = events_pb2.GATE_ACTION
    """A decision agent chose what to do."""
    PARAMETER = events_pb2.GATE_PARAMETER
    """A decision agent chose among a parameter's values."""


class GoalStatus(events_pb2.GoalStatus.ValueType, Enum):
    UNSPECIFIED = events_pb2.GOAL_STATUS_UNSPECIFIED
    ACTIVE = events_pb2.GOAL_STATUS_ACTIVE
    MET = events_pb2.GOAL_STATUS_MET
    BLOCKED = events_pb2.GOAL_STATUS_BLOCKED
    """The model said that it cannot go on without a person."""
    OUT_OF_ROUNDS = events_pb2.GOAL_STATUS_OUT_OF_ROUNDS
    CLEARED = events_pb2.GOAL_STATUS_CLEARED
    """A client cleared it, or cancelled one of its rounds."""


class HoldKind(session_pb2.HoldKind.ValueType, Enum):
    """Why a turn is held. Each held turn is of exactly one kind."""

    UNSPECIFIED = session_pb2.HOLD_KIND_UNSPECIFIED
    """In a filter, the same as FAILED."""
    FAILED = session_pb2.HOLD_KIND_FAILED
    INTERRUPTED = session_pb2.HOLD_KIND_INTERRUPTED
    """On purpose, by a user or a hook."""
    SUSPENDED = session_pb2.HOLD_KIND_SUSPENDED
    """It waits for an approval, a result or a reconciliation, so it can be cancelled and not resumed."""
    RESTORED = session_pb2.HOLD_KIND_RESTORED
    """Interrupted with STOP_SOURCE_RESTORE. It may have done more than its log says."""


class InputKind(events_pb2.InputKind.ValueType, Enum):
    UNSPECIFIED = events_pb2.INPUT_KIND_UNSPECIFIED
    REQUEST = events_pb2.INPUT_KIND_REQUEST
    """Opens a turn."""
    STEER = events_pb2.INPUT_KIND_STEER
    """Corrects a running turn, which takes at least one more step to read it."""
    INJECT = events_pb2.INPUT_KIND_INJECT
    """Reference material for the next step of any turn."""


class InputState(session_pb2.InputState.ValueType, Enum):
    UNSPECIFIED = session_pb2.INPUT_STATE_UNSPECIFIED
    ACCEPTED = session_pb2.INPUT_STATE_ACCEPTED
    APPLIED = session_pb2.INPUT_STATE_APPLIED
    DISCARDED = session_pb2.INPUT_STATE_DISCARDED
    REPLACED = session_pb2.INPUT_STATE_REPLACED
    """An edit took its place."""


class LabelFilter(feedback_pb2.LabelFilter.ValueType, Enum):
    UNSPECIFIED = feedback_pb2.LABEL_FILTER_UNSPECIFIED
    UNLABELLED = feedback_pb2.LABEL_FILTER_UNLABELLED
    """It has no label."""
    LABELLED = feedback_pb2.LABEL_FILTER_LABELLED
    CORRECTED = feedback_pb2.LABEL_FILTER_CORRECTED
    """Its label is not the judge's pick."""


class RefusalReason(errors_pb2.RefusalReason.ValueType, Enum):
    """Each reason has one status code, named in its comment."""

    UNSPECIFIED = errors_pb2.REFUSAL_REASON_UNSPECIFIED
    BAD_KEY = errors_pb2.REFUSAL_REASON_BAD_KEY
    """UNAUTHENTICATED: the bearer key is missing or wrong."""
    INVALID = errors_pb2.REFUSAL_REASON_INVALID
    """INVALID_ARGUMENT"""
    TOO_LARGE = errors_pb2.REFUSAL_REASON_TOO_LARGE
    """INVALID_ARGUMENT: past a stated size."""
    UNKNOWN_AGENT = errors_pb2.REFUSAL_REASON_UNKNOWN_AGENT
    """NOT_FOUND"""
    UNKNOWN_SESSION = errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION
    """NOT_FOUND"""
    UNKNOWN_TURN = errors_pb2.REFUSAL_REASON_UNKNOWN_TURN
    """NOT_FOUND"""
    UNKNOWN_REQUEST = errors_pb2.REFUSAL_REASON_UNKNOWN_REQUEST
    """NOT_FOUND: the request id is unknown, or already settled."""
    KEY_CONFLICT = errors_pb2.REFUSAL_REASON_KEY_CONFLICT
    """ALREADY_EXISTS: the idempotency key was used with another body."""
    NAME_TAKEN = errors_pb2.REFUSAL_REASON_NAME_TAKEN
    """ALREADY_EXISTS: a session has the name. CreateSession gives this only if that session is another
    agent's or another user's."""
    WRONG_STATUS = errors_pb2.REFUSAL_REASON_WRONG_STATUS
    """FAILED_PRECONDITION: the turn's status does not allow the command."""
    STALE_RUN = errors_pb2.REFUSAL_REASON_STALE_RUN
    """FAILED_PRECONDITION: that run is over."""
    ACTIONS_PENDING = errors_pb2.REFUSAL_REASON_ACTIONS_PENDING
    """FAILED_PRECONDITION: the turn has pending actions to answer first."""
    WRONG_ANSWER = errors_pb2.REFUSAL_REASON_WRONG_ANSWER
    """FAILED_PRECONDITION: the answer is not of the kind that the request needs."""
    BODY_RUNNING = errors_pb2.REFUSAL_REASON_BODY_RUNNING
    """FAILED_PRECONDITION: the call's tool is still running."""
    INBOX_FULL = errors_pb2.REFUSAL_REASON_INBOX_FULL
    """RESOURCE_EXHAUSTED: too many inputs are waiting."""
    UNAVAILABLE = errors_pb2.REFUSAL_REASON_UNAVAILABLE
    """UNAVAILABLE: the service cannot reach something that it needs. A change may or may not have been
    stored; repeat it with the same idempotency key."""
    INTERNAL = errors_pb2.REFUSAL_REASON_INTERNAL
    """INTERNAL"""
    OVERLOADED = errors_pb2.REFUSAL_REASON_OVERLOADED
    """RESOURCE_EXHAUSTED: the service is at capacity. Nothing was started; wait, and repeat it."""
    FORBIDDEN = errors_pb2.REFUSAL_REASON_FORBIDDEN
    """PERMISSION_DENIED: the caller is known, and its role does not allow this."""
    RATE_LIMITED = errors_pb2.REFUSAL_REASON_RATE_LIMITED
    """RESOURCE_EXHAUSTED: the tenant is past its request rate or its number of watchers. Wait, and repeat
    it."""
    UNKNOWN_INPUT = errors_pb2.REFUSAL_REASON_UNKNOWN_INPUT
    """NOT_FOUND: no input with that seq is waiting. It may have been applied, edited or removed."""
    OVER_BUDGET = errors_pb2.REFUSAL_REASON_OVER_BUDGET
    """FAILED_PRECONDITION: a budget is used up."""
    UNKNOWN_DELIVERY = errors_pb2.REFUSAL_REASON_UNKNOWN_DELIVERY
    """NOT_FOUND"""
    CANNOT_RUN = errors_pb2.REFUSAL_REASON_CANNOT_RUN
    """FAILED_PRECONDITION: the call could not run if it were approved. Its tool is gone, or refuses the
    arguments. The request stays pending."""
    UNKNOWN_NOTE = errors_pb2.REFUSAL_REASON_UNKNOWN_NOTE
    """NOT_FOUND: there is no such note, or it is another user's."""
    UNKNOWN_SCHEDULE = errors_pb2.REFUSAL_REASON_UNKNOWN_SCHEDULE
    """NOT_FOUND"""


class ResultStatus(events_pb2.ResultStatus.ValueType, Enum):
    UNSPECIFIED = events_pb2.RESULT_STATUS_UNSPECIFIED
    OK = events_pb2.RESULT_STATUS_OK
    ERROR = events_pb2.RESULT_STATUS_ERROR
    """The tool ran and failed."""
    NOT_VISIBLE = events_pb2.RESULT_STATUS_NOT_VISIBLE
    """No such tool, or not one that this request showed."""
    INVALID_ARGUMENTS = events_pb2.RESULT_STATUS_INVALID_ARGUMENTS
    FORBIDDEN = events_pb2.RESULT_STATUS_FORBIDDEN
    """Refused by policy or by a hook."""
    DENIED = events_pb2.RESULT_STATUS_DENIED
    """Its approval was denied or expired."""
    TIMED_OUT = events_pb2.RESULT_STATUS_TIMED_OUT
    NOT_STARTED = events_pb2.RESULT_STATUS_NOT_STARTED
    """The turn stopped before the tool started, or the call yielded to a steer."""
    ABORTED = events_pb2.RESULT_STATUS_ABORTED
    """The tool started and was stopped."""
    UNKNOWN = events_pb2.RESULT_STATUS_UNKNOWN
    """The tool started, and the turn was cancelled before it reported."""
    PARKED = events_pb2.RESULT_STATUS_PARKED
    """It has not run, and waits for an approval while the conversation goes on."""


class StopSource(events_pb2.StopSource.ValueType, Enum):
    """Who stopped something."""

    UNSPECIFIED = events_pb2.STOP_SOURCE_UNSPECIFIED
    USER = events_pb2.STOP_SOURCE_USER
    PARENT = events_pb2.STOP_SOURCE_PARENT
    HOOK = events_pb2.STOP_SOURCE_HOOK
    """A plugin's hook."""
    DISPOSE = events_pb2.STOP_SOURCE_DISPOSE
    """The runtime itself, as it gave up a run."""
    RESTORE = events_pb2.STOP_SOURCE_RESTORE
    """The store was restored or copied, so the log may lack what the turn has done since."""
    WORKFLOW = events_pb2.STOP_SOURCE_WORKFLOW
    """A workflow's function, which stopped awaiting a call."""


class TurnStatus(events_pb2.TurnStatus.ValueType, Enum):
    """A suspended, interrupted or failed turn is "held": it has not ended, and later turns wait behind it."""

    UNSPECIFIED = events_pb2.TURN_STATUS_UNSPECIFIED
    QUEUED = events_pb2.TURN_STATUS_QUEUED
    """It waits for an earlier turn or a free runner."""
    RUNNING = events_pb2.TURN_STATUS_RUNNING
    SUSPENDED = events_pb2.TURN_STATUS_SUSPENDED
    """Held: waits for an approval, an external result or a reconciliation."""
    INTERRUPTED = events_pb2.TURN_STATUS_INTERRUPTED
    """Held: stopped by a user, a parent, a hook or a restore."""
    FAILED = events_pb2.TURN_STATUS_FAILED
    """Held: carries a Failure."""
    COMPLETED = events_pb2.TURN_STATUS_COMPLETED
    CANCELLED = events_pb2.TURN_STATUS_CANCELLED
    REJECTED = events_pb2.TURN_STATUS_REJECTED
    """A plugin's hook refused it before its first step."""

    @property
    def is_held(self) -> bool:
        """The turn has stopped short of its end, and holds the queue."""
        return self.value in HELD

    @property
    def is_final(self) -> bool:
        return self.value in FINAL
