"""All that was seen from outside in a run. The checker gets nothing else."""

import hashlib
import json
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from pilothouse.v1.events_pb2 import Event, EventBatch
from pilothouse.v1.session_pb2 import Session

TENANTS = ("north", "south")
# The agents whose turns meet the crashing tool, the provider's outage and the bad schemas.
FRAGILE, PATIENT, TYPED = "fragile", "patient", "typed"
# The agent whose approvals wait in the background.
PARKING = "parking"
# The agent of another framework, whose model has the same name, and the workflow.
HOSTED, WORKFLOW = "hosted", "workflow"
# The agent whose turns come from timers and schedules.
TIMED = "timed"
# The calls of a workflow that run no tool, and how each answer to its question begins.
SLEEP, DECIDE, WAIT_FOR_INPUT = "flow.sleep", "flow.decide", "flow.wait_for_input"
YES = "Yes to "
CRASHING_TOOL = "scan"
# Those that workers run.
REMOTE_TOOLS = ("ship", "refund", "upsert")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def digest(request: dict[str, Any]) -> str:
    said = _content(request) if request["model"] == HOSTED else request
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def _content(request: dict[str, Any]) -> list[object]:
    """What a request says, without the form that a framework's client gives it."""
    tools = [(tool["function"]["name"], tool["function"]["description"]) for tool in request.get("tools", ())]
    messages = []
    for each in request["messages"]:
        called = (call["function"] for call in each.get("tool_calls", ()))
        calls = [(function["name"], json.loads(function["arguments"])) for function in called]
        messages.append((each["role"], each.get("content") or "", calls))
    return [tools, messages]


@dataclass
class Command:
    """One mutation, with every attempt under its idempotency key."""

    method: str
    request: Any
    # One, or more if it was sent again after it had been answered.
    receipts: list[Any] = field(default_factory=list)
    # Attempts that got no answer. Any of them may have been carried out, even after a later one was refused.
    unanswered: int = 0
    # Whose key sent it.
    tenant: str = ""


@dataclass(frozen=True)
class Effect:
    tool: str
    # What the model meant to have done. It asks for each label once.
    label: str
    call_id: str
    # What this run of the body returned.
    proof: str
    # As the tool was told.
    tenant: str = ""
    user: str = ""


@dataclass(frozen=True)
class FencedWrite:
    session_id: str
    epoch: int
    write: str


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str
    # From the start of the load.
    second: float
    turns_in_flight: int


@dataclass(frozen=True)
class Visit:
    """A request with one tenant's key about the other's session, or a user's token about another user's."""

    tenant: str
    method: str
    session_id: str
    # The name of the status that it got.
    code: str
    user: str = ""


@dataclass
class Outage:
    """Times are Unix milliseconds."""

    start_ms: int
    end_ms: int
    # The time and status of each request that arrived meanwhile.
    refused: list[tuple[int, str]] = field(default_factory=list)


@dataclass
class Schedule:
    """Times are Unix milliseconds."""

    tenant: str
    period_ms: int
    # It skips no due time, neither for an overlap nor after an outage.
    fires_all: bool
    first_ms: int
    # It was paused later than this.
    until_ms: int = 0
    # The turns that calls to run it were told of.
    runs: list[str] = field(default_factory=list)


@dataclass
class Records:
    commands: list[Command] = field(default_factory=list)
    # By session, as read once all was over.
    sessions: dict[str, Session] = field(default_factory=dict)
    logs: dict[str, list[Event]] = field(default_factory=dict)
    # What each session's viewer got, in order, over all its connections.
    viewed: dict[str, list[Event]] = field(default_factory=dict)
    viewer_reconnects: int = 0
    # JetStream's messages, each with its subject.
    streamed: list[tuple[str, EventBatch]] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    # By a run's id and a call's: when that run first took it to the tools service, in Unix milliseconds.
    offers: dict[tuple[str, str], int] = field(default_factory=dict)
    fenced: set[FencedWrite] = field(default_factory=set)
    faults: list[Fault] = field(default_factory=list)
    # By the signal's name and the trap's point: the calls in which a worker signalled itself.
    trapped: defaultdict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))
    # By digest: the requests that the model got, those that the logs rebuild, and those they show answered.
    requests: Counter[str] = field(default_factory=Counter)
    rebuilt: Counter[str] = field(default_factory=Counter)
    answered: Counter[str] = field(default_factory=Counter)
    # What a strict provider would have said against a request.
    invalid_requests: list[str] = field(default_factory=list)
    # By session: the tenants that found it in a listing.
    listed_for: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    visits: list[Visit] = field(default_factory=list)
    # By call: how often its tool ended its process.
    crashes: Counter[str] = field(default_factory=Counter)
    # By name.
    schedules: dict[str, Schedule] = field(default_factory=dict)
    outages: list[Outage] = field(default_factory=list)
    # By process: the seconds that its slowest health check took while bad schemas were checked.
    slowest_health: dict[str, float] = field(default_factory=dict)
    # How often another client of the pooler looked at its connection, and what it found left there.
    pooler_checks: int = 0
    pooler_leaks: set[str] = field(default_factory=set)
    # Errors that the API does not allow for, and processes that ended badly.
    incidents: list[str] = field(default_factory=list)
