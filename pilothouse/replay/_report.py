"""A replay's outcome: whether it passed, and its report in words."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pilothouse._log.events import enum_word, readable
from pilothouse.errors import invalid
from pilothouse.replay._turns import add_spending
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import replays_pb2 as pb

KINDS = {enum_word(pb.ChangeKind, kind): kind for kind in pb.ChangeKind.values() if kind}
# A model rewords its answers from run to run, and may spread the same calls over more steps.
DEFAULT_FAIL_ON = ("divergence", "calls", "approvals", "status", "output", "checks")

_SHOWN_SESSIONS = 20
_SHOWN_LINES = 12
_WIDTH = 100


@dataclass(frozen=True)
class Limits:
    fail_on: frozenset[pb.ChangeKind.ValueType]
    # Both are shares of 1.
    threshold: float
    max_cost_increase: float | None

    @classmethod
    def of(cls, fail_on: Iterable[str], threshold: float, max_cost_increase: float | None) -> "Limits":
        """Raises Refused."""
        words = [fail_on] if isinstance(fail_on, str) else list(fail_on)
        for word in words:
            if word not in KINDS:
                raise invalid(f"{word!r} is not a kind of change", f"use any of: {', '.join(KINDS)}")
        if not 0 <= threshold <= 1:
            raise invalid(f"the threshold is {threshold!r}", "give a share from 0 to 1, such as 0.05")
        if max_cost_increase is not None and not 0 <= max_cost_increase < math.inf:
            raise invalid(f"max_cost_increase is {max_cost_increase!r}", "give a share such as 0.2, for 20%")
        return cls(frozenset(KINDS[word] for word in words), threshold, max_cost_increase)


class Report:
    """What a replay found. As text, it is what the command prints."""

    def __init__(
        self,
        replay: pb.Replay,
        sessions: Sequence[pb.SessionComparison],
        limits: Limits,
        notices: Iterable[str],
        stopped: str = "",
        labels: Mapping[str, str] | None = None,
    ) -> None:
        verdicts = Counter(session.verdict for session in sessions)
        # How many sessions have each verdict, and what they spent.
        self.totals = totals = pb.Replay(
            changed=verdicts[pb.REPLAY_VERDICT_CHANGED],
            errors=verdicts[pb.REPLAY_VERDICT_ERROR],
            similar=verdicts[pb.REPLAY_VERDICT_SIMILAR],
            same=verdicts[pb.REPLAY_VERDICT_SAME],
            skipped=verdicts[pb.REPLAY_VERDICT_SKIPPED],
            old_spent=ev.Spending(),
            new_spent=ev.Spending(),
        )
        totals.MergeFrom(replay)
        for session in sessions:
            add_spending(totals.old_spent, session.old_spent)
            add_spending(totals.new_spent, session.new_spent)
        # In the order in which they were chosen. replays.proto describes their fields.
        self.sessions = list(sessions)
        # What the replay could not test.
        self.notices = list(notices)
        # Why it did not pass.
        self.failures = [*filter(None, [stopped]), *_failures(totals, limits)]
        self._limits = limits
        # By id, a session's name or file.
        self._labels = labels or {}

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return readable(
            pb.ReplayReport(
                replay=self.totals,
                passed=self.passed,
                failures=self.failures,
                notices=self.notices,
                comparisons=self.sessions,
            )
        )

    def __repr__(self) -> str:
        return self.text()

    def text(self, *, everything: bool = False) -> str:
        """With `everything`, it is not cut short, and has the sessions that are only similar."""
        wanted = [
            pb.REPLAY_VERDICT_CHANGED,
            pb.REPLAY_VERDICT_ERROR,
            *[pb.REPLAY_VERDICT_SIMILAR] * everything,
            pb.REPLAY_VERDICT_SKIPPED,
        ]
        shown = sorted((each for each in self.sessions if each.verdict in wanted), key=lambda e: e.verdict)
        parts = [
            "\n".join(_session(each, self._labels.get(each.session_id, ""), everything))
            for each in (shown if everything else shown[:_SHOWN_SESSIONS])
        ]
        if left := len(shown) - len(parts):
            parts.append(f"... and {_count(left, 'more session')}")
        parts.append("\n".join(self._summary()))
        if self.notices:
            parts.append("\n".join(f"Note: {notice}" for notice in self.notices))
        allowed = f"Passed: {_share_changed(self.totals, self._limits)}."
        parts.append("\n".join(f"Failed: {failure}." for failure in self.failures) or allowed)
        return "\n\n".join(parts)

    def _summary(self) -> Iterator[str]:
        totals = self.totals
        counts = {
            "same": totals.same,
            "similar": totals.similar,
            "changed": totals.changed,
            "not compared": totals.errors,
            "skipped": totals.skipped,
        }
        listed = ", ".join(f"{number:,} {word}" for word, number in counts.items() if number)
        yield f"Replayed {_count(len(self.sessions), 'session')}{': ' if listed else ''}{listed}."
        kinds = Counter(kind for session in self.sessions for kind in session.changes)
        if kinds:
            yield "Changes  " + ", ".join(f"{word} in {kinds[k]:,}" for word, k in KINDS.items() if kinds[k])
        for measure in ("steps", "tokens", "cost"):
            old, new = getattr(totals.old_spent, measure), getattr(totals.new_spent, measure)
            if old or new:
                figures = (f"{each:,.4f}" if measure == "cost" else f"{each:,}" for each in (old, new))
                change = f" ({new / old - 1:+.0%})" if old and not math.isclose(old, new) else ""
                yield f"{measure.capitalize():<9}{' -> '.join(figures)}{change}"
        yield from _check_totals(self.sessions)


def _failures(totals: pb.Replay, limits: Limits) -> Iterator[str]:
    if not totals.sessions:
        yield "no session was chosen"
    elif not (totals.changed or totals.similar or totals.same):
        yield "no session could be compared"
    elif (totals.changed + totals.errors) / _attempted(totals) > limits.threshold:
        yield _share_changed(totals, limits)
    if limits.max_cost_increase is not None and _attempted(totals) > totals.errors:
        old, new = totals.old_spent, totals.new_spent
        # A side with no prices has no cost.
        measure = "cost" if old.cost and new.cost else "tokens"
        before, after = getattr(old, measure), getattr(new, measure)
        if after > (most := before * (1 + limits.max_cost_increase)) and not math.isclose(after, most):
            rise = f"by {after / before - 1:.1%}" if before else "from nothing"
            yield f"the {measure} rose {rise}, and the limit is {limits.max_cost_increase * 100:g}%"


def _attempted(totals: pb.Replay) -> int:
    return totals.changed + totals.errors + totals.similar + totals.same


def _share_changed(totals: pb.Replay, limits: Limits) -> str:
    count, attempted = totals.changed + totals.errors, _attempted(totals)
    what = "changed or could not be compared" if totals.errors else "changed"
    share = f"{count / max(1, attempted) * 100:.3g}%"
    threshold = f"the threshold is {limits.threshold * 100:g}%"
    return f"{count:,} of {_count(attempted, 'session')} {what} ({share}), and {threshold}"


def _check_totals(sessions: Iterable[pb.SessionComparison]) -> Iterator[str]:
    by_name: dict[str, list[pb.CheckComparison]] = {}
    for check in (check for session in sessions for turn in session.turns for check in turn.checks):
        by_name.setdefault(check.name, []).append(check)
    for name, checks in by_name.items():
        turns = _count(len(checks), "turn")
        if checks[0].old.HasField("passed"):
            old, new = (sum(getattr(each, side).passed for each in checks) for side in ("old", "new"))
            yield f"Check    {name}: passed by {old:,} -> {new:,} of {turns}"
        else:
            yield f"Check    {name}: another answer in {sum(each.changed for each in checks):,} of {turns}"


def _session(session: pb.SessionComparison, label: str, everything: bool) -> Iterator[str]:
    verdict = enum_word(pb.ReplayVerdict, session.verdict).replace("error", "not compared")
    yield f"{session.session_id}  {verdict}  {_brief(label)}".rstrip()
    lines = [line for turn in session.turns if turn.changes for line in _turn(turn)]
    yield from lines if everything else lines[:_SHOWN_LINES]
    if not everything and len(lines) > _SHOWN_LINES:
        yield f"    ... and {_count(len(lines) - _SHOWN_LINES, 'more line')}"
    if session.error:
        yield f"  {' '.join(session.error.split())}"


def _turn(turn: pb.TurnComparison) -> Iterator[str]:
    yield f"  Turn {turn.number}: {_brief(turn.request)}"
    for call in (each for each in turn.calls if each.changes):
        old, new = (_call(getattr(call, side)) if call.HasField(side) else "" for side in ("old", "new"))
        if old and new and "other arguments" in call.note:
            yield f"    - {old}"
            old = ""
        yield f"    {'~' if old and new else '+' if new else '-'} {new or old}: {call.note}"
    if pb.CHANGE_KIND_STATUS in turn.changes:
        yield f"    - {_ending(turn.old)}"
        yield f"    + {_ending(turn.new)}"
    elif {pb.CHANGE_KIND_ANSWER, pb.CHANGE_KIND_OUTPUT}.intersection(turn.changes):
        start = _first_difference(turn.old.answer, turn.new.answer)
        yield f"    - {_brief(turn.old.answer, start) or _ending(turn.old)}"
        yield f"    + {_brief(turn.new.answer, start)}"
    if pb.CHANGE_KIND_STEPS in turn.changes:
        yield f"    ~ steps: {turn.old.spent.steps} -> {turn.new.spent.steps}"
    for check in (each for each in turn.checks if each.changed):
        yield f"    ~ check {check.name}: {check.old.label} -> {check.new.label}"


def _call(call: pb.ComparedCall) -> str:
    agent = f"{call.agent}: " if call.agent else ""
    return _brief(f"{agent}{call.tool} {call.arguments.decode(errors='replace')}")


def _ending(outcome: pb.TurnOutcome) -> str:
    detail = outcome.reason or outcome.answer
    return enum_word(ev.TurnStatus, outcome.status) + (f" ({_brief(detail)})" if detail else "")


def _first_difference(old: str, new: str) -> int:
    """Where to start showing both, so that what differs is in view."""
    pairs = enumerate(zip(old, new, strict=False))
    place = next((place for place, (one, other) in pairs if one != other), min(len(old), len(new)))
    return 0 if place < _WIDTH * 2 // 3 else place - _WIDTH // 4


def _brief(text: str, start: int = 0) -> str:
    line = "…" * bool(start) + " ".join(text[start : start + 10 * _WIDTH].split())
    return line if len(line) <= _WIDTH else line[: _WIDTH - 1] + "…"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
