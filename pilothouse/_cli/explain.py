"""Explains one turn from the log: how far each part got, where it stopped, and what to do next."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import assert_never

from pilothouse._cli.render.describe import LOST_RUNS, decider, edit
from pilothouse._log.awaits import DECIDE, SLEEP, WAIT_FOR_INPUT, question_in
from pilothouse._log.events import (
    FINAL,
    HELD,
    awaited,
    cut_cause,
    enum_word,
    omissions,
    unknown_event,
    wait_in,
)
from pilothouse._log.timers import trigger_name, utc
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_TURN


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    # The event that shows it; 0 when the answer is that there is none.
    seq: int = 0


@dataclass(frozen=True)
class CallExplanation:
    call_id: str
    tool: str
    findings: list[Finding]


@dataclass(frozen=True)
class StepExplanation:
    step: int
    findings: list[Finding]
    calls: list[CallExplanation]


@dataclass(frozen=True)
class Explanation:
    turn_id: str
    status: str
    findings: list[Finding]
    steps: list[StepExplanation]
    stopped: str
    way_out: str


def explain(events: Iterable[ev.Event], turn_id: str) -> Explanation:
    """`events` is a whole log, or what GetTurnEvents gives of it."""
    facts = _Facts(turn_id)
    for event in events:
        facts.apply(event)
    if not (turn_id and facts.inputs):
        raise Refused(REFUSAL_REASON_UNKNOWN_TURN, f"the log has no turn {turn_id!r}", "check the turn's id")
    steps = [
        StepExplanation(number, list(_explain_step(step)), [_explain_call(call) for call in step.calls])
        for number, step in enumerate(facts.steps, 1)
    ]
    status = enum_word(ev.TurnStatus, facts.status)
    return Explanation(turn_id, status, list(_explain_turn(facts)), steps, *_stop_and_way_out(facts))


# Gathering the turn's events


@dataclass
class Call:
    made: ev.Event
    shown: bool
    # The latest event of each kind that is about this call.
    events: dict[str, ev.Event] = field(default_factory=dict)
    # The turn/hold that names it as the cause of a crash loop.
    blamed: ev.Event | None = None

    @property
    def latest(self) -> ev.Event:
        return max((self.made, *self.events.values()), key=lambda event: event.seq)


@dataclass
class Step:
    events: list[ev.Event] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    asks_a_model: bool = True


class _Facts:
    def __init__(self, turn_id: str) -> None:
        self.turn_id = turn_id
        self.status: ev.TurnStatus.ValueType = ev.TURN_STATUS_UNSPECIFIED
        # By seq: the event that accepted each input, and the one that applied, replaced or discarded it.
        self.inputs: dict[int, ev.Event] = {}
        self.outcomes: dict[int, ev.Event] = {}
        self.unreleased: set[int] = set()
        self.steps: list[Step] = []
        self.calls: dict[str, Call] = {}
        self.shown_tools: set[str] = set()
        self.asks_a_model = True
        self.is_workflow = False
        self.in_a_run = False
        self.wait: ev.ModelWait | None = None
        self.compactions: list[ev.Event] = []
        self.parent = ev.Event()
        # The first session/copied after the turn was accepted.
        self.copied = ev.Event()
        # One that came in the turn, or after it and before any other.
        self.goal_end = ev.Event()
        self._latest_turn_id = ""
        # The latest turn/hold or turn/end.
        self.stop = ev.Event()
        # The session's turn that is running or held, which may be another.
        self.active_turn_id = ""
        self.active_status: ev.TurnStatus.ValueType = ev.TURN_STATUS_UNSPECIFIED

    def apply(self, event: ev.Event) -> None:
        unknown_event(event)
        self._apply_to_session(event)
        if event.turn_id == self.turn_id:
            self._apply_to_turn(event)

    def _apply_to_session(self, event: ev.Event) -> None:
        match event.WhichOneof("body"):
            case "inbox_spliced":
                splice = event.inbox_spliced
                if splice.accepted.manual:
                    self.unreleased.add(event.seq)
                self.unreleased -= {*splice.released_seqs, *splice.discarded_seqs}
                self.outcomes |= dict.fromkeys(splice.discarded_seqs, event)
                if splice.replaced_seq:
                    self.unreleased.discard(splice.replaced_seq)
                    self.outcomes[splice.replaced_seq] = event
            case "parent_linked":
                self.parent = event
            case "session_copied" if self.inputs and not self.copied.seq:
                self.copied = event
            case "goal_set" if self.status in FINAL:
                self._latest_turn_id = ""
            case "goal_end" if self._latest_turn_id == self.turn_id:
                self.goal_end = event
            case "request_header":
                self.asks_a_model = bool(event.request_header.model)
                self.is_workflow = event.request_header.is_workflow
                if not event.request_header.tools_seq:
                    self.shown_tools = {tool.name for tool in event.request_header.tools}
            case "turn_start" | "turn_resume":
                self.active_turn_id, self.active_status = event.turn_id, ev.TURN_STATUS_RUNNING
                self._latest_turn_id = event.turn_id
            case "turn_hold":
                self.active_status = event.turn_hold.status
            case "turn_end" if event.turn_id == self.active_turn_id:
                self.active_turn_id, self.active_status = "", ev.TURN_STATUS_UNSPECIFIED

    def _apply_to_turn(self, event: ev.Event) -> None:
        kind = event.WhichOneof("body")
        match kind:
            case "inbox_spliced":
                if event.inbox_spliced.HasField("accepted"):
                    self.inputs[event.seq] = event
                    self.status = self.status or ev.TURN_STATUS_QUEUED
            case "user_message":
                self.outcomes[event.user_message.input_seq] = event
            case "turn_start" | "turn_resume":
                self.status = ev.TURN_STATUS_RUNNING
            case "turn_hold" | "turn_end":
                self.status, self.stop, self.wait = getattr(event, kind).status, event, None
                failure = event.turn_hold.failure
                if failure.kind == ev.FAILURE_KIND_CRASH_LOOP and failure.call_id in self.calls:
                    self.calls[failure.call_id].blamed = event
            case "run_start" | "run_end":
                self.in_a_run, self.wait = kind == "run_start", wait_in(event)
            case "compaction_start" | "compaction_end":
                self.compactions.append(event)
                if event.compaction_end.input_seq:
                    self.outcomes[event.compaction_end.input_seq] = event
            case "step_start":
                self.steps.append(Step())
            case "tool_call":
                call = Call(event, event.tool_call.name in self.shown_tools)
                self.calls[event.tool_call.call_id] = call
                self.steps[-1].calls.append(call)
            case (
                "approval_asked"
                | "approval_decided"
                | "tool_dispatch"
                | "tool_lost"
                | "tool_reconciled"
                | "tool_result"
                | "tool_late"
                | "child_start"
                | "child_report"
                | "child_end"
            ):
                self.calls[getattr(event, kind).call_id].events[kind] = event
            case (
                "request_header"
                | "assistant_chunk"
                | "assistant_message"
                | "llm_retry"
                | "llm_request"
                | "llm_answer"
                | "judge_decision"
                | "judge_progress"
                | "step_end"
            ):
                pass  # `_explain_step` reads these from the step.
            case (
                "parent_linked"
                | "child_late"
                | "goal_set"
                | "goal_end"
                | "timer_set"
                | "timer_end"
                | "budget_set"
                | "session_copied"
                | "session_restored"
                | None
            ):
                pass
            case _:
                assert_never(kind)
        if self.steps:
            self.steps[-1].events.append(event)
            self.steps[-1].asks_a_model = self.asks_a_model


# Findings about the turn

_CAUSES = {
    ev.COMPACTION_CAUSE_WINDOW: "it neared the window",
    ev.COMPACTION_CAUSE_OVERFLOW: "the provider refused it as too long",
    ev.COMPACTION_CAUSE_REQUESTED: "a client asked",
}


def _explain_turn(facts: _Facts) -> Iterator[Finding]:
    yield from _origins(facts)
    for seq, accepted in facts.inputs.items():
        kind = enum_word(ev.InputKind, accepted.inbox_spliced.accepted.kind)
        outcome = facts.outcomes.get(seq)
        yield Finding(
            f"Is the {kind} in the inbox?", _input_outcome(outcome), outcome.seq if outcome else seq
        )
    question = "Was it refused before its step?"
    if facts.status == ev.TURN_STATUS_REJECTED:
        yield Finding(
            question, _because("yes: a hook rejected it", facts.stop.turn_end.reason), facts.stop.seq
        )
    else:
        yield Finding(question, "no" if facts.steps or facts.compactions else "no, but no step has started")
    yield from _compactions(facts.compactions)
    if facts.goal_end.seq:
        end = facts.goal_end.goal_end
        how = enum_word(ev.GoalStatus, end.status).replace("_", " ")
        yield Finding("Did the goal end?", _because(f"yes: {how}", end.reason), facts.goal_end.seq)


def _origins(facts: _Facts) -> Iterator[Finding]:
    first = facts.inputs[min(facts.inputs)]
    if number := first.inbox_spliced.accepted.goal_round:
        yield Finding("Who asked for it?", f"the session itself, as round {number} of its goal", first.seq)
    elif request_id := first.inbox_spliced.accepted.approval.request_id:
        yield Finding("Who asked for it?", f"the session itself, for the answer to {request_id}", first.seq)
    elif (trigger := first.inbox_spliced.accepted.trigger).HasField("due_time"):
        who = f"the {trigger_name(trigger)} that was due at {utc(trigger.due_time)}"
        yield Finding("Who asked for it?", who, first.seq)
    elif facts.parent.seq and first.seq == facts.parent.seq + 1:
        link = facts.parent.parent_linked
        yield Finding(
            "Who asked for it?", f"its parent {link.session_id}, in {link.call_id}", facts.parent.seq
        )
    if facts.copied.seq:
        copied = facts.copied.session_copied
        how = "imported" if copied.imported else "forked"
        yield Finding(
            "Did it begin here?", f"no: it was {how} from {copied.source_session_id}", facts.copied.seq
        )


def _input_outcome(outcome: ev.Event | None) -> str:
    if outcome is None:
        return "yes: it is stored, and no model has seen it"
    if outcome.HasField("user_message"):
        return f"no: it was applied at step {outcome.step}"
    if outcome.HasField("compaction_end"):
        return "no: it asked for a compaction, which is over"
    if outcome.inbox_spliced.replaced_seq:
        return "no: an edit took its place"
    return _because("no: it was discarded", outcome.inbox_spliced.reason)


def _compactions(events: list[ev.Event]) -> Iterator[Finding]:
    question, cause = "Was the history compacted?", ""
    for event in events:
        end = event.compaction_end
        if event.HasField("compaction_start"):
            cause = _CAUSES.get(event.compaction_start.cause, "")
            if event is events[-1]:
                yield Finding(question, _because("not yet: no summary has come", cause), event.seq)
        elif end.HasField("failure"):
            yield Finding(question, f"no: {_failure(end.failure)}", event.seq)
        elif end.summary:
            answer = f"yes: from about {end.tokens_before} tokens to {end.tokens_after}"
            yield Finding(question, _because(answer, cause), event.seq)
        else:
            yield Finding(question, "no: there was nothing to compact", event.seq)


# Findings about a step


def _explain_step(step: Step) -> Iterator[Finding]:
    question = "Did the model finish?" if step.asks_a_model else "Did the step answer?"
    finish = Finding(question, "not yet")
    unanswered = has_waited = False
    for event in step.events:
        match event.WhichOneof("body"):
            case "llm_retry" if event.llm_retry.fallback:
                answer = f"yes: {event.llm_retry.fallback}, after {_failure(event.llm_retry.failure)}"
                yield Finding("Did a fallback model take over?", answer, event.seq)
            case "run_end" if event.run_end.HasField("wait") and not has_waited:
                has_waited = True
                awaits = "a tool worker" if event.run_end.wait.tools else "a model"
                yield Finding(f"Did it wait for {awaits}?", f"yes: {awaited(event.run_end.wait)}", event.seq)
            # An hour's wait has hundreds of them.
            case "llm_retry" if not has_waited:
                answer = f"yes: {_failure(event.llm_retry.failure)}"
                yield Finding("Was the request retried?", answer, event.seq)
            case "run_end" if event.run_end.outcome in LOST_RUNS:
                answer = f"yes: {enum_word(ev.RunOutcome, event.run_end.outcome)}"
                yield Finding("Was a run cut short?", answer, event.seq)
            case "judge_progress" if not finish.seq:
                finish = Finding(question, "not yet: the judge is learning the examples")
            case "judge_decision" if event.judge_decision.gate == ev.GATE_ACTION:
                yield Finding("What was chosen?", _choice(event.judge_decision), event.seq)
                if unread := event.judge_decision.choice.unread:
                    yield Finding("Was the message read?", f"no: {unread}", event.seq)
            case "llm_request":
                asked = event.llm_request
                yield Finding("Was a model asked?", f"yes: {asked.model}, for the {asked.purpose}", event.seq)
            case "llm_answer" if event.llm_answer.HasField("failure"):
                yield Finding(
                    "Did that model answer?", f"no: {_failure(event.llm_answer.failure)}", event.seq
                )
            case "tool_call" if event.tool_call.parked_call_id:
                finish = Finding(question, "none was asked: the step runs an approved call", event.seq)
            case "assistant_message" if not step.asks_a_model:
                answer = _because(f"yes: calls {len(step.calls)}", event.assistant_message.finish_reason)
                finish = Finding(question, answer, event.seq)
            case "assistant_message" if rejection := event.assistant_message.rejection:
                finish = Finding(question, f"yes, but the answer was rejected: {rejection}", event.seq)
            case "assistant_message" if cut := event.assistant_message.cut:
                answer = f"no: it was cut short {cut_cause(cut)}, calls {len(step.calls)}"
                finish = Finding(question, answer, event.seq)
            case "request_header" if tools := event.request_header.omitted_tools:
                yield Finding("Were tools left out?", f"yes: {omissions(tools)}", event.seq)
            case "assistant_message":
                reason = event.assistant_message.finish_reason or "none"
                finish = Finding(question, f"yes: finish reason {reason}, calls {len(step.calls)}", event.seq)
            case "step_end" if not finish.seq:
                kept = "; its partial text is kept" if event.step_end.partial else ""
                finish = Finding(question, f"no: the turn stopped first{kept}", event.seq)
                unanswered = True
            case "turn_resume" if unanswered:
                break
            case "turn_hold" if event.turn_hold.HasField("failure") and unanswered:
                finish = Finding(question, f"no: {_failure(event.turn_hold.failure)}", event.seq)
    yield finish


def _choice(decision: ev.JudgeDecision) -> str:
    choice = decision.choice
    sure = f"with confidence {choice.confidence:.2f} in {choice.version}"
    match choice.outcome:
        case ev.ACTION_OUTCOME_FALLBACK:
            cause = enum_word(ev.FallbackReason, choice.fallback_reason).replace("_", " ")
            picked = f"the judge picked {choice.picked}, {sure}" if choice.picked else ""
            detail = picked if decision.reason == cause else decision.reason
            taken = f"the fallback {choice.action}" if choice.action else "no action"
            return _because(f"{taken}: {cause}", detail) + ("; it asks for a yes" if choice.proposal else "")
        case ev.ACTION_OUTCOME_CONFIRM:
            return f"{choice.action}, {sure}; it asks for a yes"
        case ev.ACTION_OUTCOME_ACT if choice.confirmed:
            return f"{choice.action}, which the user confirmed"
        case ev.ACTION_OUTCOME_DECLINED:
            return f"nothing: the user declined {choice.action}".strip()
        case ev.ACTION_OUTCOME_ASK:
            return f"{choice.action}, {sure}; it asks for {choice.asked_for}"
    return f"{choice.action}, {sure}"


# Findings about a call

_RETURNED = (ev.RESULT_STATUS_OK, ev.RESULT_STATUS_ERROR)


def _explain_call(call: Call) -> CallExplanation:
    result = call.events.get("tool_result", ev.Event())
    status, text = result.tool_result.status, result.tool_result.text
    passed = call.events.get("approval_asked") or call.events.get("tool_dispatch")
    unreached = "not reached" if status else "not yet"

    def check(question: str, refusal: ev.ResultStatus.ValueType, *, known_to_pass: bool = False) -> Finding:
        if status == refusal:
            return Finding(question, f"no: {text}", result.seq)
        if passed or known_to_pass:
            return Finding(question, "yes", (passed or call.made).seq)
        # A hook refuses before these checks and policy after them, with the same status.
        return Finding(question, "not recorded" if status == ev.RESULT_STATUS_FORBIDDEN else unreached)

    made = call.made.tool_call
    if made.name in (SLEEP, WAIT_FOR_INPUT, DECIDE):
        # No tool runs, so there are no checks to pass.
        findings = [*_wait(call), Finding("Was its result stored?", *_result(call))]
        return CallExplanation(made.call_id, made.name, findings)
    findings = [
        check("Was the tool visible?", ev.RESULT_STATUS_NOT_VISIBLE, known_to_pass=call.shown),
        check("Were the arguments valid?", ev.RESULT_STATUS_INVALID_ARGUMENTS),
        check("Did policy and hooks allow it?", ev.RESULT_STATUS_FORBIDDEN),
        Finding("Was it approved?", *_approval(call, unreached)),
        Finding("Did it start?", *_start(call, "no" if status else "not yet")),
        *_crashes(call),
        *_child(call),
        Finding("Was its result stored?", *_result(call)),
    ]
    return CallExplanation(made.call_id, made.name, findings)


def _wait(call: Call) -> Iterator[Finding]:
    made, dispatch = call.made.tool_call, call.events.get("tool_dispatch", ev.Event())
    if question := question_in(made.name, made.arguments):
        yield Finding("What does it ask?", question, call.made.seq)
    if (wait := dispatch.tool_dispatch.wait).HasField("expire_time"):
        yield Finding("When does its time end?", wait.expire_time.ToJsonString(), dispatch.seq)


def _approval(call: Call, unreached: str) -> tuple[str, int]:
    asked, decided = call.events.get("approval_asked"), call.events.get("approval_decided")
    if asked is None and (parked := call.made.tool_call.parked_call_id):
        return f"yes, while it was parked as {parked}", call.made.seq
    if asked is None:
        return "no approval was needed" if "tool_dispatch" in call.events else unreached, 0
    if decided is None or decided.seq < asked.seq:
        return _because(
            f"not yet: {asked.approval_asked.request_id} waits", asked.approval_asked.reason
        ), asked.seq
    decision = decided.approval_decided
    who = decider(decision)
    if decision.outcome == ev.APPROVAL_OUTCOME_ALLOWED:
        answer = (f"yes, by {who}" if who else "yes") + edit(decision)
    else:
        answer = _by(f"no: {enum_word(ev.ApprovalOutcome, decision.outcome)}", who)
    return _because(answer, decision.reason), decided.seq


def _by(fact: str, name: str) -> str:
    return f"{fact} by {name}" if name else fact


def _start(call: Call, otherwise: str) -> tuple[str, int]:
    if (dispatch := call.events.get("tool_dispatch")) is None:
        return otherwise, 0
    answer = "yes, in the application" if dispatch.tool_dispatch.request_id else "yes"
    if "tool_lost" in call.events:
        answer += "; a run of its body was lost"
    if reconciled := call.events.get("tool_reconciled"):
        answer += _because(
            _by(", and reconciled", decider(reconciled.tool_reconciled)), reconciled.tool_reconciled.reason
        )
    return answer, dispatch.seq


def _crashes(call: Call) -> list[Finding]:
    question = "Did it crash its process?"
    if call.blamed:
        return [Finding(question, f"yes: {call.blamed.turn_hold.failure.message}", call.blamed.seq)]
    dispatch, lost = (call.events.get(kind, ev.Event()) for kind in ("tool_dispatch", "tool_lost"))
    is_lost = lost.seq > dispatch.seq and lost.tool_lost.crashed
    if not (crashes := dispatch.tool_dispatch.crashes + is_lost):
        return []
    returned = not is_lost and call.events.get("tool_result", ev.Event()).tool_result.status in _RETURNED
    during = f"it was under way in {crashes} {'crash' if crashes == 1 else 'crashes'}"
    answer = f"not the last time: {during}, and then returned" if returned else f"perhaps: {during}"
    return [Finding(question, answer, lost.seq if is_lost else dispatch.seq)]


def _child(call: Call) -> list[Finding]:
    if (start := call.events.get("child_start")) is None:
        return []
    child, question = start.child_start, "Did the child finish?"
    if end := call.events.get("child_end"):
        ended = end.child_end
        failure = _failure(ended.failure) if ended.HasField("failure") else ""
        spent = ended.spent
        how = f"{enum_word(ev.TurnStatus, ended.status)}, steps {spent.steps}, tokens {spent.tokens}"
        finish = Finding(question, f"no: {failure}" if failure else f"yes: {how}", end.seq)
    elif report := call.events.get("child_report"):
        finish = Finding(
            question, f"not yet: {enum_word(ev.TurnStatus, report.child_report.status)}", report.seq
        )
    else:
        finish = Finding(question, "not yet")
    return [Finding("Did a child take it?", f"yes: {child.agent}, as {child.session_id}", start.seq), finish]


def _result(call: Call) -> tuple[str, int]:
    if result := call.events.get("tool_result"):
        late = "; the body reported later, which no model sees" if "tool_late" in call.events else ""
        status = enum_word(ev.ResultStatus, result.tool_result.status).replace("_", " ")
        is_withdrawn = result.tool_result.source == ev.STOP_SOURCE_WORKFLOW
        return _because(f"yes: {status}{late}", "the workflow stopped waiting" * is_withdrawn), result.seq
    if pending := _pending(call):
        return f"not yet: it waits for {pending[0]}", call.latest.seq
    return "not yet", 0


def _pending(call: Call) -> tuple[str, str] | None:
    """What the call waits for, and what to do about it."""
    event = call.latest
    if request_id := event.approval_asked.request_id:
        return "an approval", f"approve or deny {request_id}"
    if request_id := event.tool_dispatch.request_id:
        is_question = event.tool_dispatch.wait.for_input
        return "an answer" if is_question else "its external result", f"respond to {request_id}"
    if request_id := event.tool_lost.request_id:
        return "a reconciliation, since its outcome is unknown", f"reconcile {request_id}"
    report = event.child_report
    if actions := report.actions:
        tools = ", ".join(action.tool for action in actions)
        return (
            f"an answer about its child's {tools}",
            f"answer {', '.join(each.request_id for each in actions)}",
        )
    if report.status in HELD:
        status = enum_word(ev.TurnStatus, report.status)
        return f"its child, which is {status}", f"continue or cancel the turn of {report.session_id}"
    return None


# Where the turn stopped


def _stop_and_way_out(facts: _Facts) -> tuple[str, str]:
    where = f"at step {len(facts.steps)}" if facts.steps else "before its first step"
    if facts.compactions and not facts.steps:
        where = "in a compaction"
    pending = [(call.made.tool_call.name, *wait) for call in facts.calls.values() if (wait := _pending(call))]
    answers = [answer for _, _, answer in pending]
    hold, end = facts.stop.turn_hold, facts.stop.turn_end
    if facts.status == ev.TURN_STATUS_QUEUED:
        return _why_queued(facts)
    if facts.status == ev.TURN_STATUS_RUNNING:
        if facts.in_a_run:
            steer = "" if facts.is_workflow else "steer, "
            return f"it has not stopped, and is {where}", f"wait for it, or {steer}interrupt or cancel it"
        if facts.wait:
            return (
                f"{where} it waits {awaited(facts.wait)}",
                "it goes on by itself; or interrupt or cancel it",
            )
        if children := _open_children(facts):
            return (
                f"it waits {where} for {children}",
                f"{', and '.join(answers) or 'wait for that'}; or cancel it",
            )
        if end_time := _next_timer(facts):
            return f"it sleeps {where} until {end_time}", "it goes on by itself; or interrupt or cancel it"
        return f"it is between runs {where}", "it goes on when a runner takes it; or cancel it"
    if end.answer_cut:
        how = f"it completed {where}, but its answer was cut short {cut_cause(end.answer_cut)}"
        return how, "ask for the rest in a new turn"
    if facts.status == ev.TURN_STATUS_COMPLETED:
        return f"it completed {where}", "none is needed"
    if facts.status in FINAL:
        ending = f"it was {enum_word(ev.TurnStatus, end.status)} by {_source(end.source)} {where}"
        return _because(ending, end.reason), "submit a new turn"
    if facts.status == ev.TURN_STATUS_SUSPENDED:
        waits = "; ".join(f"{tool} waits for {what}" for tool, what, _ in pending)
        return f"it is suspended {where}: {waits}", f"{', and '.join(answers)}; or cancel it"
    if hold.failure.HasField("budget"):
        reached = hold.failure.budget
        scope, measure = (
            enum_word(ev.BudgetScope, reached.scope),
            enum_word(ev.BudgetMeasure, reached.measure),
        )
        answers.append(f"raise the {scope}'s limit on {measure}")
    if hold.failure.kind == ev.FAILURE_KIND_CRASH_LOOP:
        culprit = facts.calls.get(hold.failure.call_id)
        answers.append(
            f"fix the tool {culprit.made.tool_call.name}" if culprit else "fix what crashes the runner"
        )
    if hold.failure.kind == ev.FAILURE_KIND_WORKFLOW_CHANGED:
        answers = ["put the workflow's code back"]
    elif hold.failure.kind == ev.FAILURE_KIND_WORKFLOW:
        answers = [] if hold.failure.call_id else ["fix the workflow"]
    moves = [*answers, "resume it"]
    if hold.source == ev.STOP_SOURCE_RESTORE:
        moves = ["check what its tools have done", "resume it", *answers]
    way_out = f"{', then '.join(moves)}; or cancel it"
    if facts.status == ev.TURN_STATUS_FAILED:
        return f"it failed {where}: {_failure(hold.failure)}", way_out
    return _because(f"it was interrupted by {_source(hold.source)} {where}", hold.reason), way_out


def _next_timer(facts: _Facts) -> str:
    waits = (call.latest.tool_dispatch.wait for call in facts.calls.values())
    ends = [wait.expire_time for wait in waits if wait.HasField("expire_time")]
    return min(ends, key=lambda end: end.ToMilliseconds()).ToJsonString() if ends else ""


def _open_children(facts: _Facts) -> str:
    open_calls = (call.events for call in facts.calls.values() if "tool_result" not in call.events)
    starts = (events["child_start"].child_start for events in open_calls if "child_start" in events)
    return ", ".join(f"{start.agent} ({start.session_id})" for start in starts)


def _why_queued(facts: _Facts) -> tuple[str, str]:
    if facts.active_status in HELD:
        status = enum_word(ev.TurnStatus, facts.active_status)
        return (
            f"it is queued behind {facts.active_turn_id}, which is {status}",
            "continue or cancel that turn",
        )
    if any(seq <= min(facts.inputs) for seq in facts.unreleased):
        return "it is queued, and dispatch is manual", "start the session's queue; or cancel it"
    if facts.active_turn_id:
        return f"it is queued behind {facts.active_turn_id}, which is running", "wait for that turn"
    return "it is queued, and no runner has taken it", "it starts when a runner takes it; or cancel it"


def _source(source: ev.StopSource.ValueType) -> str:
    return "the runtime" if source == ev.STOP_SOURCE_DISPOSE else f"a {enum_word(ev.StopSource, source)}"


def _failure(failure: ev.Failure) -> str:
    return f"{enum_word(ev.FailureKind, failure.kind).replace('_', ' ')} ({failure.message})"


def _because(fact: str, reason: str) -> str:
    return f"{fact} ({reason})" if reason else fact
