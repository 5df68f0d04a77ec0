"""Reads a logged decision's pick, version and text, and finds a page of decisions by them."""

import json
import re
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from pilothouse._common.limits import KIB, check_size, page_size
from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import feedback_pb2 as pb
from pilothouse_judge.engines.base import UNTAUGHT
from pilothouse_judge.store import decisions
from pilothouse_judge.store.decisions import Case, Position
from pilothouse_judge.versions.store import has_pick

SAFE, UNSAFE = "safe", "unsafe"
_TOKEN = re.compile(r"([0-9]{1,18})\.([^\0]+)")


def ranked(decision: ev.JudgeDecision) -> list[str]:
    """Ties go to what the gate itself picked."""
    picked = {decision.verdict, *decision.selected}
    odds = decision.probabilities
    return sorted(odds, key=lambda name: (-odds[name], name not in picked, name))


def pick_of(decision: ev.JudgeDecision) -> tuple[str, float] | None:
    """The label that the judge thought likeliest, and its probability."""
    if decision.gate == ev.GATE_ACTION:
        return (decision.choice.picked, decision.choice.confidence) if has_pick(decision.choice) else None
    # Even odds are how the guard marks a call that it cannot judge.
    if not decision.probabilities or (
        decision.gate == ev.GATE_GUARD and decision.probabilities.get(SAFE) == 0.5
    ):
        return None
    name = ranked(decision)[0]
    return name, decision.probabilities[name]


def version_of(decision: ev.JudgeDecision) -> str:
    # With no head, the reader and the encoder are calibrated quite differently.
    head = "" if (decision.head_version, decision.engine) == (UNTAUGHT, "reader") else decision.head_version
    return decision.choice.version or head or decision.engine


def is_of_version(decision: ev.JudgeDecision, version: str) -> bool:
    """No version stands for all."""
    return version in ("", version_of(decision))


def page(connection: sa.Connection, tenant: str, request: pb.ListDecisionsRequest) -> tuple[list[Case], str]:
    """The decisions, and the next page's token. It runs on a database thread."""
    check_size("text", request.text, KIB)
    after, size = _position(request.page_token), page_size(request.page_size)
    if "\0" in request.agent + request.decision_id:
        return [], ""
    words = list(dict.fromkeys(request.text.casefold().split()))
    found: list[Case] = []
    for seen, case in enumerate(decisions.matching(connection, tenant, request, after), 1):
        if _matches(case, request, words):
            if len(found) == size:
                return found, token_after(found[-1])
            found.append(case)
        if seen == decisions.MAX_CASES:
            return found, token_after(case)
    return found, ""


def token_after(case: Case) -> str:
    return f"{case.time_ms}.{case.decision.decision_id}"


def _position(token: str) -> Position | None:
    if not token:
        return None
    if not (parts := _TOKEN.fullmatch(token)):
        raise invalid("the page token is not valid", "start again without it")
    return int(parts[1]), parts[2]


def _matches(case: Case, request: pb.ListDecisionsRequest, words: Sequence[str]) -> bool:
    decision = case.decision
    if not is_of_version(decision, request.version) or request.verdict not in ("", decision.verdict):
        return False
    if request.label == pb.LABEL_FILTER_CORRECTED:
        pick = pick_of(decision)
        if pick is None or pick[0] == case.feedback:
            return False
    if not words:
        return True
    text, ids = (
        _judged_text(decision).casefold(),
        (decision.decision_id.casefold(), case.session_id.casefold()),
    )
    return all(word in text or word in ids for word in words)


def _judged_text(decision: ev.JudgeDecision) -> str:
    # The user's messages are in the state too, but they would match every command of their session.
    if decision.HasField("command"):
        return decision.command.before + decision.command.worst + decision.command.after
    state = json.loads(decision.state or b'""')
    if decision.gate == ev.GATE_GUARD and isinstance(state, dict):
        state.pop("user_messages", None)
    return "\n".join([decision.choice.text, *_values(state)])


def _values(state: object) -> Iterator[str]:
    if isinstance(state, dict | list):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _values(part)
    else:
        yield str(state)
