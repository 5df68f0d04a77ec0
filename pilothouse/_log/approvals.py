"""What the folds and the services share about approvals: edited arguments, and parked calls."""

import hashlib
import json
from dataclasses import dataclass, replace

from pilothouse._common.limits import KIB
from pilothouse._common.text import clip
from pilothouse._log.events import detached
from pilothouse.v1 import events_pb2 as ev

# The `plugin` of an input in which the session tells the model what became of a parked call.
APPROVALS_PLUGIN = "Approvals"
# The tool with which a model takes a parked call back.
WITHDRAW_TOOL = "withdraw_call"
# Of one session. With the longest arguments, they still fit one reply.
MAX_PARKED_CALLS = 16
# After these, no later turn follows.
TAKEN_BACK = (ev.APPROVAL_OUTCOME_WITHDRAWN, ev.APPROVAL_OUTCOME_CANCELLED)

_QUOTED_BYTES = 8 * KIB


def canonical_arguments(arguments: bytes) -> bytes:
    """The same for JSON that differs only in spacing, the order of keys, or how a number is written."""
    try:
        return _ENCODER.encode(_DECODER.decode(arguments.decode().strip() or "{}")).encode()
    except (ValueError, RecursionError):
        return arguments


def arguments_key(arguments: bytes) -> str:
    return hashlib.sha256(canonical_arguments(arguments)).hexdigest()[:32]


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() and abs(number) <= 2**53 else number


_DECODER = json.JSONDecoder(parse_float=_number)
_ENCODER = json.JSONEncoder(sort_keys=True)


def with_arguments(call: ev.ToolCall, arguments: bytes) -> ev.ToolCall:
    """The call as it runs. Empty `arguments` leave it as it is."""
    if not arguments:
        return call
    edited = detached(call)
    edited.arguments = arguments
    return edited


def latest_answer(earlier: ev.ApprovalDecided | None, decided: ev.ApprovalDecided) -> ev.ApprovalDecided:
    """A call may be answered more than once. An edit holds until another replaces it."""
    answer = detached(decided)
    if earlier and not answer.arguments:
        answer.arguments = earlier.arguments
    return answer


def quoted_arguments(arguments: bytes, limit: int = _QUOTED_BYTES) -> str:
    return clip(arguments.decode(errors="replace"), limit)


def with_edit_note(result: ev.ToolResult, answer: ev.ApprovalDecided) -> ev.ToolResult:
    """The result as the model reads it. Only the conversation has the note, and the log's result does not."""
    reason = f" Reason: {answer.reason}" if answer.reason else ""
    note = f"[The approver changed this call's arguments to {quoted_arguments(answer.arguments)}.{reason}]"
    noted = detached(result)
    noted.text = f"{note}\n\n{result.text or result.structured.decode(errors='replace')}".rstrip()
    return noted


@dataclass(frozen=True, slots=True)
class ParkedCall:
    """As the runner knows it, until the model is told what became of it."""

    # With the approver's arguments, if they were changed.
    call: ev.ToolCall
    request_id: str
    # Of its approval/asked.
    seq: int
    outcome: ev.ApprovalOutcome.ValueType = ev.APPROVAL_OUTCOME_UNSPECIFIED

    @property
    def may_run(self) -> bool:
        return self.outcome in (ev.APPROVAL_OUTCOME_UNSPECIFIED, ev.APPROVAL_OUTCOME_ALLOWED)

    def after(self, decided: ev.ApprovalDecided) -> "ParkedCall":
        return replace(self, call=with_arguments(self.call, decided.arguments), outcome=decided.outcome)
