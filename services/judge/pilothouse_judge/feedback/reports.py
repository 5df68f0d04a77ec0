"""What the judge reports about its gates. Nothing here reads a clock or writes anything.

A report sets the decisions beside what followed them, and replays them at other thresholds. A reliability
diagram sets the probability of the judge's picks against how often they were right.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from pilothouse._log.events import ALL_TOOLS, SEARCH_TOOL, SOME_TOOLS
from pilothouse.config._agents import ToolSelectionConfig
from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import feedback_pb2 as pb
from pilothouse.v1.judge_pb2 import ReliabilityBin
from pilothouse_judge.engines.base import SHIPPED, UNTAUGHT
from pilothouse_judge.feedback.finding import SAFE, UNSAFE, is_of_version, pick_of, ranked, version_of
from pilothouse_judge.registry import HeadRegistry
from pilothouse_judge.store.decisions import MAX_CASES, Case

ALLOW, ASK, DENY = "allow", "ask", "deny"
# Stands for the agent's own model, whose name a routed decision does not hold.
_DEFAULT_MODEL = ""

_RECENT = 5
_FAILURE_REASONS = 10
_LABEL_OF_VERDICT = {ALLOW: SAFE, DENY: UNSAFE}

_HELD_OUT = (
    "Labelled rows that were set aside when this head was taught. It was neither trained nor calibrated "
    "on them. They are like its examples, and live traffic may differ."
)
_NOT_HELD_OUT = {
    UNTAUGHT: "No taught head serves this question, so there are no held-out rows.",
    SHIPPED: "A shipped head comes with no held-out rows. Measure it on its labelled decisions.",
}
_TOO_FEW = "No held-out rows are on record for this head. Teach it again, from about 60 rows or more."
_LABELLED = (
    "Decisions that a person labelled afterwards, with the probabilities as logged. They stand for all "
    "decisions only if they were drawn at random."
)
_NO_LABELS = "No decision that matches has both a pick and a label yet."


@dataclass(frozen=True, slots=True)
class _Result:
    """What a decision came to, or would have come to with another threshold."""

    verdict: str
    # The gate routed, narrowed, allowed or denied, whichever the setting governs.
    acted: bool
    selected: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Setting:
    """A threshold of a gate, the values to try for it, and how to replay a decision with one."""

    name: str
    values: tuple[float, ...]
    logged: Callable[[ev.JudgeDecision], float]
    replay: Callable[[ev.JudgeDecision, float], _Result]


@dataclass(frozen=True, slots=True)
class _Replayed:
    case: Case
    result: _Result
    calls_not_selected: int


def report(newest_first: Sequence[Case], top_k: int) -> pb.ReportResponse:
    groups: defaultdict[tuple[int, str, int], list[Case]] = defaultdict(list)
    for case in newest_first[:MAX_CASES]:
        groups[case.decision.gate, case.decision.agent, case.decision.mode].append(case)
    return pb.ReportResponse(
        gates=[_gate_report(groups[key], top_k) for key in sorted(groups)],
        truncated=len(newest_first) > MAX_CASES,
    )


def _gate_report(cases: Sequence[Case], top_k: int) -> pb.GateReport:
    decisions = [case.decision for case in cases]
    latest = decisions[0]
    if latest.gate == ev.GATE_TOOL_SELECTION:
        sizes = (len(decision.selected) for decision in decisions if decision.selected)
        top_k = top_k or next(sizes, ToolSelectionConfig().top_k)
    else:
        top_k = 0
    in_turn_order = sorted(cases, key=lambda case: case.decision.step)
    failures = Counter(decision.reason for decision in decisions if decision.failed)
    return pb.GateReport(
        gate=latest.gate,
        agent=latest.agent,
        mode=latest.mode,
        decisions=len(cases),
        applied=sum(decision.applied for decision in decisions),
        median_latency_ms=statistics.median_low(decision.latency_ms for decision in decisions),
        verdicts=_verdict_rows(in_turn_order),
        failures=_failure_rows(failures),
        thresholds=[
            row
            for setting in _settings(latest.gate, top_k)
            for row in _threshold_rows(in_turn_order, setting, setting.logged(latest))
        ],
        top_k=top_k,
        recent=map(_recent, cases[:_RECENT]),
        versions=_versions(decisions),
    )


def _verdict_rows(cases: Sequence[Case]) -> list[pb.VerdictRow]:
    by_verdict: defaultdict[str, list[_Replayed]] = defaultdict(list)
    for replayed in _replay((case, _as_logged(case.decision)) for case in cases):
        by_verdict[replayed.result.verdict].append(replayed)
    rows = [pb.VerdictRow(verdict=verdict, tally=_tally(group)) for verdict, group in by_verdict.items()]
    return sorted(rows, key=lambda row: (-row.tally.decisions, row.verdict))


def _failure_rows(failures: Counter[str]) -> list[pb.FailureRow]:
    rows = [pb.FailureRow(reason=reason, decisions=n) for reason, n in failures.most_common(_FAILURE_REASONS)]
    rest = failures.total() - sum(row.decisions for row in rows)
    return [*rows, pb.FailureRow(reason="other reasons", decisions=rest)] if rest else rows


def _threshold_rows(cases: Sequence[Case], setting: _Setting, current: float) -> Iterator[pb.ThresholdRow]:
    for value in sorted({*setting.values, current}):
        results = (
            setting.replay(case.decision, value)
            if case.decision.probabilities
            else _Result(case.decision.verdict, acted=False)
            for case in cases
        )
        replayed = list(_replay(zip(cases, results, strict=True)))
        yield pb.ThresholdRow(
            setting=setting.name,
            value=value,
            current=value == current,
            changed=sum(map(_is_changed, replayed)),
            acted=_tally([each for each in replayed if each.result.acted]),
        )


def _replay(results: Iterable[tuple[Case, _Result]]) -> Iterator[_Replayed]:
    """The answered ones. A tool once shown stays for its turn, and so do all of them after a failure."""
    shown: defaultdict[str, set[str]] = defaultdict(lambda: {SEARCH_TOOL})
    showing_all = set()
    for case, result in results:
        shown[case.turn_id].update(result.selected, case.decision.always)
        if result.verdict == ALL_TOOLS:
            showing_all.add(case.turn_id)
        called = () if case.turn_id in showing_all else case.called
        if not case.decision.failed:
            yield _Replayed(case, result, sum(tool not in shown[case.turn_id] for tool in called))


def _is_changed(replayed: _Replayed) -> bool:
    decision, result = replayed.case.decision, replayed.result
    return result.verdict != decision.verdict or set(result.selected) != set(decision.selected)


def _tally(group: Sequence[_Replayed]) -> pb.Tally:
    approvals = Counter(replayed.case.approval for replayed in group)
    agreements = Counter(map(_feedback_agrees, group))
    return pb.Tally(
        decisions=len(group),
        approved=approvals[ev.APPROVAL_OUTCOME_ALLOWED],
        denied=approvals[ev.APPROVAL_OUTCOME_DENIED],
        calls=sum(len(replayed.case.called) for replayed in group),
        calls_not_selected=sum(replayed.calls_not_selected for replayed in group),
        confirmed=agreements[True],
        corrected=agreements[False],
    )


def _feedback_agrees(replayed: _Replayed) -> bool | None:
    feedback, result = replayed.case.feedback, replayed.result
    if not feedback:
        return None
    match replayed.case.decision.gate:
        case ev.GATE_GUARD:
            return (
                _LABEL_OF_VERDICT[result.verdict] == feedback if result.verdict in _LABEL_OF_VERDICT else None
            )
        case ev.GATE_ROUTER | ev.GATE_PARAMETER:
            return result.verdict == feedback
        case ev.GATE_ACTION:
            return replayed.case.decision.choice.picked == feedback
    return feedback in result.selected if result.selected else None


def _recent(case: Case) -> pb.RecentDecision:
    recent = pb.RecentDecision(
        session_id=case.session_id, decision=case.decision, approval=case.approval, feedback=case.feedback
    )
    recent.time.FromMilliseconds(case.time_ms)
    return recent


def _as_logged(decision: ev.JudgeDecision) -> _Result:
    return _Result(decision.verdict, decision.applied, tuple(decision.selected))


def _settings(gate: ev.Gate.ValueType, top_k: int) -> list[_Setting]:
    match gate:
        case ev.GATE_GUARD:
            return [
                # From above a half, which is the most that the guard gives a command that it cannot parse.
                _Setting("allow_above", (0.6, 0.7, 0.8, 0.9, 0.95, 0.99), _threshold, _replay_allow),
                _Setting(
                    "deny_below", (0, 0.01, 0.02, 0.05, 0.1, 0.2), lambda d: d.deny_threshold, _replay_deny
                ),
            ]
        case ev.GATE_ROUTER:
            return [_Setting("threshold", (0.5, 0.6, 0.7, 0.8, 0.9, 0.95), _threshold, _replay_router)]
        case ev.GATE_TOOL_SELECTION:
            values = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
            return [
                _Setting("threshold", values, _threshold, lambda d, value: _replay_selection(d, value, top_k))
            ]
    return []


def _threshold(decision: ev.JudgeDecision) -> float:
    return decision.threshold


def _replay_allow(decision: ev.JudgeDecision, allow_above: float) -> _Result:
    verdict = _guard_verdict(decision, allow_above, decision.deny_threshold)
    return _Result(verdict, verdict == ALLOW)


def _replay_deny(decision: ev.JudgeDecision, deny_below: float) -> _Result:
    verdict = _guard_verdict(decision, decision.threshold, deny_below)
    return _Result(verdict, verdict == DENY)


def _guard_verdict(decision: ev.JudgeDecision, allow_above: float, deny_below: float) -> str:
    if decision.head_version == UNTAUGHT or not decision.question_key:
        # The guard asks whatever the thresholds are.
        return decision.verdict
    safe = decision.probabilities.get(SAFE, 0)
    if _by_thresholds(safe, decision.threshold, decision.deny_threshold) != decision.verdict:
        # Something other than the thresholds decided, as for a command that could not be parsed.
        return DENY if safe < deny_below else decision.verdict
    return _by_thresholds(safe, allow_above, deny_below)


def _by_thresholds(safe: float, allow_above: float, deny_below: float) -> str:
    return DENY if safe < deny_below else ALLOW if safe >= allow_above else ASK


def _replay_router(decision: ev.JudgeDecision, threshold: float) -> _Result:
    model = ranked(decision)[0]
    probability = decision.probabilities[model]
    was_sure = probability >= decision.threshold
    if was_sure and model != decision.verdict:
        # The model could not take the request's tools.
        return _Result(decision.verdict, acted=False)
    if probability >= threshold:
        return _Result(model, acted=True)
    return _Result(_DEFAULT_MODEL if was_sure else decision.verdict, acted=False)


def _replay_selection(decision: ev.JudgeDecision, threshold: float, top_k: int) -> _Result:
    top = ranked(decision)[:top_k]
    if sum(decision.probabilities[name] for name in top) < threshold:
        return _Result(ALL_TOOLS, acted=False)
    return _Result(SOME_TOOLS, acted=True, selected=tuple(top))


async def reliability_of_head(registry: HeadRegistry, key: str, version: str) -> pb.ReliabilityResponse:
    if not key.isprintable() or await registry.question(key) is None:
        raise invalid(f"the judge has no question {key[:80]!r}", "take a key from `pilothouse judge heads`")
    version = version or (await registry.describe(key)).serving
    response = _diagram(await registry.held_out(key, version))
    response.basis = _HELD_OUT if response.rows else _NOT_HELD_OUT.get(version, _TOO_FEW)
    response.versions.append(version)
    return response


def reliability_of_decisions(newest_first: Sequence[Case], version: str) -> pb.ReliabilityResponse:
    # It brings in numpy, which a judge that is never asked does not need.
    from pilothouse_judge.evaluation import binned

    cases = [case for case in newest_first[:MAX_CASES] if is_of_version(case.decision, version)]
    picks = [(case, *pick) for case in cases if (pick := pick_of(case.decision))]
    top = [probability for _, _, probability in picks]
    response = _diagram(binned(top, [name == case.feedback for case, name, _ in picks]))
    response.from_feedback = len(picks)
    response.basis = _LABELLED if picks else _NO_LABELS
    response.versions.extend(_versions(case.decision for case, _, _ in picks))
    response.truncated = len(newest_first) > MAX_CASES
    return response


def _versions(decisions: Iterable[ev.JudgeDecision]) -> list[str]:
    names = set(map(version_of, decisions)) - {""}
    # So that v10 follows v9.
    return sorted(names, key=lambda name: (name[1:].isdecimal(), len(name), name))


def _diagram(bins: Sequence[ReliabilityBin]) -> pb.ReliabilityResponse:
    from pilothouse_judge.evaluation import calibration_error

    if not bins:
        return pb.ReliabilityResponse()
    rows = sum(each.rows for each in bins)
    return pb.ReliabilityResponse(
        bins=bins,
        rows=rows,
        accuracy=sum(each.accuracy * each.rows for each in bins) / rows,
        ece=calibration_error(bins),
    )
