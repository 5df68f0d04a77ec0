"""Turns feedback into labels, trains as they accumulate, and lists and samples decisions to label.

An approval is no label. The guard asks whether a command only reads, and people approve many that do not.
"""

import heapq
import json
from collections.abc import Sequence
from dataclasses import dataclass

from google.protobuf.timestamp_pb2 import Timestamp

from pilothouse._common.limits import PAGE_BYTES
from pilothouse._server.database import Database
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import feedback_pb2 as pb
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_REQUEST
from pilothouse.v1.judge_pb2 import DecideRequest
from pilothouse_judge.feedback import finding
from pilothouse_judge.feedback.finding import SAFE, UNSAFE
from pilothouse_judge.questions import Example, Noul, Question, digest, outcome_names, question_key, to_json
from pilothouse_judge.registry import HeadRegistry
from pilothouse_judge.store import decisions
from pilothouse_judge.store.decisions import Case
from pilothouse_judge.tenancy import coming_from, current_tenant
from pilothouse_judge.validation import read_request
from pilothouse_judge.versions import store as versions

_LEARN_EVERY = 20
# Training takes longer as labels grow, and twenty more matter less.
_GROWTH = 1.1
_NAMED_OUTCOMES = 12

_DEFAULT_SAMPLE = 20
_MAX_SAMPLE = 200


@dataclass(frozen=True)
class _Options:
    """The labels that a decision can take, or why it can take none."""

    labels: Sequence[str] = ()
    question: Question | None = None
    why_none: str = ""

    def question_json(self) -> bytes:
        return json.dumps(to_json(self.question)).encode() if self.question else b""


class _OptionFinder:
    """For one request. It reads each question, and each version's actions, once."""

    def __init__(self, database: Database, registry: HeadRegistry) -> None:
        self._database = database
        self._registry = registry
        self._questions: dict[str, Question | None] = {}
        self._actions: dict[tuple[str, str], list[str]] = {}

    async def of(self, decision: ev.JudgeDecision) -> _Options:
        if decision.gate == ev.GATE_ACTION:
            return await self._of_action(decision)
        if decision.failed or not decision.probabilities:
            return _Options(why_none="the judge gave no answer")
        if decision.gate == ev.GATE_PARAMETER:
            return _Options(sorted(decision.probabilities))
        if not (key := decision.question_key):
            return _Options(why_none="the judge was not asked")
        if key not in self._questions:
            self._questions[key] = await self._registry.question(key)
        if (question := self._questions[key]) is None:
            return _Options(why_none="its question was not kept")
        return _Options(
            [SAFE, UNSAFE] if decision.gate == ev.GATE_GUARD else outcome_names(question), question
        )

    async def _of_action(self, decision: ev.JudgeDecision) -> _Options:
        if not versions.has_pick(decision.choice):
            return _Options(why_none="the judge picked no action in it")
        version = decision.agent, decision.choice.version
        if version not in self._actions:
            self._actions[version] = await self._database.read(
                versions.action_names, current_tenant(), *version
            )
        return _Options(self._actions[version])


class Labeller:
    def __init__(self, database: Database, registry: HeadRegistry) -> None:
        self._database = database
        self._registry = registry
        self._learned_at: dict[tuple[str, str], int] = {}

    async def on_decision(self, decision_id: str, label: str) -> pb.FeedbackResponse:
        tenant = current_tenant()
        case = None if "\0" in decision_id else await self._database.read(decisions.find, tenant, decision_id)
        if case is None:
            raise Refused(
                REFUSAL_REASON_UNKNOWN_REQUEST,
                f"the judge has no decision {decision_id[:80]!r}",
                "take an id from `pilothouse judge report` or `judge decisions`; a new one takes a moment",
            )
        decision = case.decision
        options = await _OptionFinder(self._database, self._registry).of(decision)
        if not options.labels:
            raise invalid(
                f"{decision_id} cannot be labelled, since {options.why_none}",
                "take another from `pilothouse judge decisions`",
            )
        _check_label(label, options.labels)
        if decision.gate == ev.GATE_ACTION:
            # Nothing is learned until it is asked for, since a version never changes.
            count = await self._database.write(versions.add_mark, tenant, case.session_id, decision, label)
            return pb.FeedbackResponse(labels=count)
        # A parameter's values have no head, and a state may be too large to keep. The reports count both.
        response = pb.FeedbackResponse()
        if (question := options.question) and decision.state:
            response = await self._add(question, _example(question, decision, label), case.session_id)
        await self._database.write(decisions.note_feedback, tenant, decision_id, label)
        return response

    async def on_question(self, asked: pb.Asked, label: str, json_depth: int) -> pb.FeedbackResponse:
        request = DecideRequest(state=asked.state, questions={"feedback": asked.question})
        state, questions = read_request(request, json_depth)
        (question,) = questions.values()
        _check_label(label, outcome_names(question))
        return await self._add(question, Example(state, label), session_id="")

    async def _add(self, question: Question, example: Example, session_id: str) -> pb.FeedbackResponse:
        key = question_key(question)
        slot = current_tenant(), key
        with coming_from(session_id):
            count = await self._registry.add_labels(question, [example], "feedback")
        # By the count, so that neither a restart nor a second replica trains again for nothing.
        if count and count % _LEARN_EVERY == 0 and count >= self._learned_at.get(slot, 0) * _GROWTH:
            self._learned_at[slot] = count
            self._registry.learn_soon(question)
        return pb.FeedbackResponse(question_key=key, labels=count)

    async def list_decisions(self, request: pb.ListDecisionsRequest) -> pb.ListDecisionsResponse:
        cases, token = await self._database.read(finding.page, current_tenant(), request)
        finder = _OptionFinder(self._database, self._registry)
        response, used = pb.ListDecisionsResponse(next_page_token=token), 0
        for case in cases:
            response.decisions.append(_shown(case, await finder.of(case.decision)))
            used += response.decisions[-1].ByteSize()
            if used >= PAGE_BYTES and case is not cases[-1]:
                response.next_page_token = finding.token_after(case)
                break
        return response

    async def draw_sample(self, newest_first: Sequence[Case], request: pb.SampleRequest) -> pb.SampleResponse:
        """A random sample, by the request's seed, of the decisions that a person can read and label."""
        finder = _OptionFinder(self._database, self._registry)
        pool = [
            case
            for case in newest_first[: decisions.MAX_CASES]
            if finding.is_of_version(case.decision, request.version)
            and case.decision.state
            and (await finder.of(case.decision)).labels
        ]
        drawn = heapq.nsmallest(
            request.size or _DEFAULT_SAMPLE,
            pool,
            key=lambda case: digest(f"{request.seed} {case.decision.decision_id}"),
        )
        response = pb.SampleResponse(unlabelled=len(pool), truncated=len(newest_first) > decisions.MAX_CASES)
        used = 0
        for case in drawn:
            response.decisions.append(_shown(case, await finder.of(case.decision)))
            used += response.decisions[-1].ByteSize()
            if used >= PAGE_BYTES:
                break
        return response


def _shown(case: Case, options: _Options) -> pb.UnlabelledDecision:
    time = Timestamp()
    time.FromMilliseconds(case.time_ms)
    pick = finding.pick_of(case.decision)
    return pb.UnlabelledDecision(
        time=time,
        session_id=case.session_id,
        turn_id=case.turn_id,
        decision=case.decision,
        question=options.question_json(),
        labels=options.labels,
        pick=pick[0] if pick else "",
        why_no_labels=options.why_none,
        feedback=case.feedback,
        approval=case.approval,
        version=finding.version_of(case.decision),
    )


def _example(question: Question, decision: ev.JudgeDecision, label: str) -> Example:
    if decision.gate == ev.GATE_GUARD and isinstance(question, Noul):
        label = "true" if label == SAFE else "false"
    return Example(json.loads(decision.state), label)


def _check_label(label: str, outcomes: Sequence[str]) -> None:
    if label not in outcomes:
        more = f", or one of {len(outcomes) - _NAMED_OUTCOMES} more" if outcomes[_NAMED_OUTCOMES:] else ""
        raise invalid(
            f"{label[:80]!r} is not an answer to that question",
            f"give one of {', '.join(outcomes[:_NAMED_OUTCOMES])}{more}",
        )


def check_sample(request: pb.SampleRequest) -> None:
    if request.gate == ev.GATE_ACTION:
        raise invalid("a decision agent's choices are sampled by agent", "use AgentService.SampleDecisions")
    if request.size > _MAX_SAMPLE:
        raise invalid(f"a sample cannot have {request.size} decisions", f"ask for at most {_MAX_SAMPLE}")
