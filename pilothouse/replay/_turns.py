"""Folds a log into turns: what each was given, the calls that it made, and how it ended.

The recorded session and its replay are both read this way, so that they can be compared.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pilothouse._log.approvals import latest_answer
from pilothouse._log.awaits import SLEEP
from pilothouse._log.events import enum_word, usage_in
from pilothouse._log.notes import OPENING_NOTES
from pilothouse.v1 import events_pb2 as ev

# By session id.
Logs = Mapping[str, Sequence[ev.Event]]

# These say nothing about what the agent would have done.
_OUTAGES = frozenset(
    {
        *(ev.FAILURE_KIND_AUTH, ev.FAILURE_KIND_QUOTA, ev.FAILURE_KIND_RATE_LIMIT, ev.FAILURE_KIND_SERVER),
        *(ev.FAILURE_KIND_TRANSPORT, ev.FAILURE_KIND_TIMEOUT, ev.FAILURE_KIND_TRUNCATED),
        *(ev.FAILURE_KIND_INVALID_REQUEST, ev.FAILURE_KIND_CRASH_LOOP, ev.FAILURE_KIND_CONFIG),
        ev.FAILURE_KIND_INTERNAL,
    }
)
_NO_CHOICE = (ev.FALLBACK_REASON_TIMEOUT, ev.FALLBACK_REASON_FAILED)


@dataclass(eq=False)
class Call:
    call: ev.ToolCall
    session_id: str
    # Empty for the root session's own.
    agent: str
    # Among the answered steps of its session's turn.
    step: int
    asked: ev.ApprovalAsked | None = None
    approval: ev.ApprovalDecided | None = None
    dispatch: ev.ToolDispatch | None = None
    result: ev.ToolResult | None = None
    # Of its first dispatch, or request for an approval.
    start_seq: int = 0
    # Of the result.
    end_seq: int = 0
    end_ms: int = 0
    # A workflow awaited it together with another call; and neither of the two was a timer.
    overlaps: bool = False
    has_rival: bool = False
    is_denied_by_guard: bool = False
    child_id: str = ""
    # Set if the child is replayed too. Its calls then follow this one in the turn's.
    child: "Turn | None" = None
    # For a parked call, the one that carried it out.
    later: "Call | None" = None

    @property
    def is_parked(self) -> bool:
        return self.asked is not None and self.asked.background

    @property
    def is_withdrawn(self) -> bool:
        return self.result is not None and self.result.source == ev.STOP_SOURCE_WORKFLOW

    @property
    def may_have_effects(self) -> bool:
        return self.dispatch is not None and not self.dispatch.read_only and not self.child_id


@dataclass(frozen=True)
class Addition:
    """A client's steer or injected text."""

    input: ev.Input
    # How many steps were answered before it was read. -1 if it came before the turn's request.
    after_steps: int


@dataclass(eq=False)
class Turn:
    turn_id: str
    session_id: str = ""
    request: ev.Input = field(default_factory=ev.Input)
    request_seq: int = 0
    said_ms: int = 0
    start_ms: int = 0
    # Those in force as it ran. The goal has the seq at which it was set.
    goal: tuple[int, ev.GoalSet] | None = None
    budget: ev.Budget | None = None
    additions: list[Addition] = field(default_factory=list)
    opening_notes: str = ""
    # By the number of steps answered: how long after the session's last reply the user sent what the next
    # step read. Negative if some of it was sent before that reply.
    waits_ms: dict[int, int] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    # Its own that were answered. `spent` has those of its subagents too.
    steps: int = 0
    spent: ev.Spending = field(default_factory=ev.Spending)
    has_ended_step: bool = False
    status: ev.TurnStatus.ValueType = ev.TURN_STATUS_RUNNING
    answer: str = ""
    is_typed: bool = False
    reason: str = ""
    # The hold that it is in, or was cancelled in; and those that it was resumed from.
    hold: ev.TurnHold | None = None
    resumed: list[ev.TurnHold] = field(default_factory=list)
    # A failure of a model or of the judge that changed its course, or that of a subagent.
    outage: str = ""
    # By question, whether a taught head answered its gate.
    taught: dict[str, bool] = field(default_factory=dict)

    @property
    def stopped_itself(self) -> bool:
        hold = self.hold
        return hold is not None and (
            hold.status == ev.TURN_STATUS_FAILED or hold.source == ev.STOP_SOURCE_HOOK
        )

    @property
    def outcome(self) -> ev.TurnStatus.ValueType:
        """A turn that failed, and was then cancelled to make way, counts as failed."""
        return self.hold.status if self.hold and self.stopped_itself else self.status

    @property
    def is_unfinished(self) -> bool:
        """Somebody stopped it, or it still waits or runs. Nobody knows how it would have ended."""
        return not self.stopped_itself and self.status not in (
            ev.TURN_STATUS_COMPLETED,
            ev.TURN_STATUS_REJECTED,
        )


def read_turns(events: Iterable[ev.Event], children: Logs, agent: str = "") -> list[Turn]:
    """Those that started, in order. `children` has the logs of the descendants that are at hand."""
    fold = _Fold(children, agent)
    for event in events:
        fold.apply(event)
    for turn in fold.turns.values():
        turn.calls = [
            each for call in turn.calls for each in _with_child(turn, call, fold.children.get(call))
        ]
        if turn.hold and turn.hold.failure.kind in _OUTAGES:
            turn.outage = turn.reason
    return list(fold.turns.values())


def _with_child(turn: Turn, call: Call, child: Turn | None) -> Iterator[Call]:
    yield call
    # Of a child that was stopped from outside, only the parent's result can be replayed.
    if child is None or (child.is_unfinished and call.result is not None):
        return
    call.child = child
    add_spending(turn.spent, child.spent)
    turn.outage = turn.outage or child.outage
    turn.taught |= child.taught
    yield from child.calls


def add_spending(total: ev.Spending, more: ev.Spending) -> None:
    total.steps += more.steps
    total.tokens += more.tokens
    total.cost += more.cost


def child_ids(events: Sequence[ev.Event]) -> list[str]:
    """A copy's earlier events name the children of another session."""
    found: list[str] = []
    for event in events:
        if event.HasField("child_start"):
            found.append(event.child_start.session_id)
        elif event.HasField("session_copied"):
            found.clear()
    return found


class _Fold:
    def __init__(self, logs: Logs, agent: str) -> None:
        self.turns: dict[str, Turn] = {}
        self.children: dict[Call, Turn] = {}
        self._logs = logs
        self._agent = agent
        self._inputs: dict[int, ev.Input] = {}
        self._accepted_ms: dict[int, int] = {}
        self._reply_seq = self._reply_ms = 0
        self._request_seqs: dict[str, int] = {}
        self._calls: dict[str, Call] = {}
        self._open_awaits: dict[Call, None] = {}
        self._goal: tuple[int, ev.GoalSet] | None = None
        self._budget: ev.Budget | None = None
        self._is_step_answered = False

    def apply(self, event: ev.Event) -> None:
        match kind := event.WhichOneof("body"):
            case "assistant_chunk":
                return
            case "inbox_spliced" if event.inbox_spliced.HasField("accepted"):
                accepted = self._inputs[event.seq] = event.inbox_spliced.accepted
                self._accepted_ms[event.seq] = event.time.ToMilliseconds()
                if accepted.kind == ev.INPUT_KIND_REQUEST:
                    self._request_seqs[event.turn_id] = event.seq
            case "goal_set":
                self._goal = event.seq, event.goal_set
            case "goal_end":
                self._goal = None
            case "budget_set":
                self._budget = event.budget_set
            case "turn_start" if seq := self._request_seqs.get(event.turn_id):
                self.turns[event.turn_id] = Turn(
                    event.turn_id,
                    event.session_id,
                    self._inputs[seq],
                    seq,
                    self._accepted_ms[seq],
                    event.time.ToMilliseconds(),
                    self._goal,
                    self._budget,
                )
            case "approval_asked" | "approval_decided" | "tool_dispatch" | "tool_result" | "child_start":
                if call := self._calls.get(getattr(event, kind).call_id):
                    self._apply_to_call(call, event)
        if turn := self.turns.get(event.turn_id):
            self._apply_to_turn(turn, event)

    def _apply_to_turn(self, turn: Turn, event: ev.Event) -> None:
        if (usage := usage_in(event)) is not None:
            add_spending(
                turn.spent, ev.Spending(tokens=usage.input_tokens + usage.output_tokens, cost=usage.cost)
            )
        match event.WhichOneof("body"):
            case "step_start":
                # A limit may have been raised while the turn was held.
                self._is_step_answered, turn.budget = False, self._budget
            case "step_end":
                turn.has_ended_step = True
            case "user_message":
                self._read_input(turn, event.user_message.input_seq)
            case "request_header":
                turn.is_typed = bool(event.request_header.answer_schema)
            case "assistant_message":
                self._count_step(turn)
                self._reply_seq, self._reply_ms = event.seq, event.time.ToMilliseconds()
                message = event.assistant_message
                parts = (turn.answer, message.text) if message.is_part else (message.text,)
                turn.answer = "" if message.rejection else "\n\n".join(filter(None, parts))
            case "tool_call":
                self._count_step(turn)
                call = self._calls[event.tool_call.call_id] = Call(
                    event.tool_call, event.session_id, self._agent, turn.steps
                )
                turn.calls.append(call)
                if event.tool_call.await_number:
                    self._begin_await(call)
                if parked := self._calls.get(event.tool_call.parked_call_id):
                    parked.later = call
            case "judge_decision":
                self._note_decision(turn, event.judge_decision)
            case "turn_hold":
                hold = turn.hold = event.turn_hold
                turn.status = hold.status
                turn.reason = _failure(hold.failure) if hold.HasField("failure") else hold.reason
            case "turn_resume":
                if turn.hold and turn.stopped_itself:
                    turn.resumed.append(turn.hold)
                turn.status, turn.hold, turn.reason = ev.TURN_STATUS_RUNNING, None, ""
            case "turn_end":
                turn.status = event.turn_end.status
                turn.reason = turn.reason if turn.stopped_itself else event.turn_end.reason

    def _begin_await(self, call: Call) -> None:
        # Any earlier one is marked already.
        for other in itertools.islice(reversed(self._open_awaits), 1):
            call.overlaps = other.overlaps = True
        if call.call.name != SLEEP:
            rivals = (each for each in reversed(self._open_awaits) if each.call.name != SLEEP)
            for other in itertools.islice(rivals, 1):
                call.has_rival = other.has_rival = True
        self._open_awaits[call] = None

    def _count_step(self, turn: Turn) -> None:
        if not self._is_step_answered:
            self._is_step_answered = True
            turn.steps += 1
            turn.spent.steps += 1

    def _read_input(self, turn: Turn, seq: int) -> None:
        # A replay reads the log a turn at a time, and so may lack an input that waited.
        if (applied := self._inputs.pop(seq, None)) is None:
            return
        if self._reply_seq and applied.kind != ev.INPUT_KIND_INJECT:
            is_early = seq < self._reply_seq or turn.waits_ms.get(turn.steps, 0) < 0
            turn.waits_ms[turn.steps] = -1 if is_early else max(0, self._accepted_ms[seq] - self._reply_ms)
        if applied.kind == ev.INPUT_KIND_REQUEST:
            # It may have been edited since the turn started.
            turn.request = applied
        elif applied.plugin == OPENING_NOTES:
            turn.opening_notes = applied.text
        elif not applied.plugin:
            came_first = applied.kind == ev.INPUT_KIND_INJECT and seq < turn.request_seq
            turn.additions.append(Addition(applied, -1 if came_first else turn.steps))

    def _note_decision(self, turn: Turn, decision: ev.JudgeDecision) -> None:
        if decision.mode != ev.GATE_MODE_ENFORCE:
            return
        choice = decision.choice
        if decision.failed or (choice.fallback_reason in _NO_CHOICE and not choice.after_failure):
            turn.outage = f"the {enum_word(ev.Gate, decision.gate)} gate gave no answer: {decision.reason}"
        elif decision.gate != ev.GATE_ACTION:
            turn.taught[decision.question_key] = decision.head_version.startswith("v")
        if decision.gate == ev.GATE_GUARD and (call := self._calls.get(decision.call_id)):
            call.is_denied_by_guard = decision.verdict == "deny"

    def _apply_to_call(self, call: Call, event: ev.Event) -> None:
        if not event.HasField("tool_result"):
            call.start_seq = call.start_seq or event.seq
        match event.WhichOneof("body"):
            case "approval_asked":
                call.asked = call.asked or event.approval_asked
            case "approval_decided":
                call.approval = latest_answer(call.approval, event.approval_decided)
            case "tool_dispatch":
                call.dispatch = event.tool_dispatch
            case "tool_result":
                call.result = event.tool_result
                call.end_seq, call.end_ms = event.seq, event.time.ToMilliseconds()
                self._open_awaits.pop(call, None)
            case "child_start":
                start = event.child_start
                call.child_id = start.session_id
                for child in read_turns(self._logs.get(start.session_id, ()), self._logs, start.agent)[:1]:
                    self.children[call] = child


def _failure(failure: ev.Failure) -> str:
    return f"{enum_word(ev.FailureKind, failure.kind).replace('_', ' ')}: {failure.message}"
