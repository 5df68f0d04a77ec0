"""Decisions, joined to what followed them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.feedback_pb2 import ReliabilityRequest, ReportRequest, SampleRequest
from pilothouse_judge.usage.tables import approvals, calls, decisions

Narrowing = ReportRequest | ReliabilityRequest | SampleRequest
_OF_A_GUARDED_CALL = (
    (approvals.c.tenant == decisions.c.tenant)
    & (approvals.c.call_id == decisions.c.call_id)
    & (decisions.c.gate == ev.GATE_GUARD)
)


@dataclass(frozen=True, slots=True)
class Case:
    decision: ev.JudgeDecision
    session_id: str
    turn_id: str
    time_ms: int
    approval: ev.ApprovalOutcome.ValueType
    feedback: str
    # For tool selection: the tools that the model called in the decision's step.
    called: Sequence[str]


def decision(connection: sa.Connection, tenant: str, decision_id: str) -> tuple[ev.JudgeDecision, str] | None:
    """With the id of its session."""
    query = sa.select(decisions.c.body, decisions.c.session_id).filter_by(tenant=tenant, id=decision_id)
    row = connection.execute(query).first()
    return None if row is None else (ev.JudgeDecision.FromString(row.body), row.session_id)


def unsettled_approvals(connection: sa.Connection, tenant: str, call_ids: Collection[str]) -> list[Case]:
    """Oldest first."""
    rows = connection.execute(
        sa.select(decisions, approvals.c.outcome)
        .join_from(approvals, decisions, _OF_A_GUARDED_CALL)
        .where(approvals.c.tenant == tenant, approvals.c.call_id.in_(call_ids), ~approvals.c.settled)
        .order_by(decisions.c.time_ms, approvals.c.seq)
    )
    return [_case(row, ev.JudgeDecision.FromString(row.body), ()) for row in rows]


def _newest(tenant: str, request: Narrowing, limit: int) -> sa.Select[Any]:
    newest = (
        sa.select(decisions, approvals.c.outcome)
        .outerjoin_from(decisions, approvals, _OF_A_GUARDED_CALL)
        .where(decisions.c.tenant == tenant, decisions.c.time_ms >= request.since.ToMilliseconds())
        .order_by(decisions.c.time_ms.desc(), decisions.c.precedence.desc(), decisions.c.id)
        .limit(limit)
    )
    if request.gate:
        newest = newest.where(decisions.c.gate == request.gate)
    if request.agent:
        newest = newest.where(decisions.c.agent == request.agent)
    return newest


def by_label(
    connection: sa.Connection, tenant: str, request: Narrowing, labelled: bool, limit: int
) -> list[Case]:
    """Those that have a label, or those that have none. Newest first, and without the calls that followed."""
    answered = sa.func.coalesce(approvals.c.outcome, 0).in_(
        [ev.APPROVAL_OUTCOME_ALLOWED, ev.APPROVAL_OUTCOME_DENIED]
    )
    has_label = decisions.c.feedback.is_not(None) | answered
    query = _newest(tenant, request, limit).where(has_label if labelled else ~has_label)
    if not request.gate:
        query = query.where(decisions.c.gate != ev.GATE_ACTION)
    return [_case(row, ev.JudgeDecision.FromString(row.body), ()) for row in connection.execute(query)]


def _case(row: sa.Row[Any], body: ev.JudgeDecision, called: Sequence[str]) -> Case:
    approval = row.outcome or ev.APPROVAL_OUTCOME_UNSPECIFIED
    return Case(body, row.session_id, row.turn_id, row.time_ms, approval, row.feedback or "", called)


def newest_cases(connection: sa.Connection, tenant: str, request: ReportRequest, limit: int) -> list[Case]:
    newest = _newest(tenant, request, limit)
    chosen = newest.subquery()
    selecting_turns = sa.select(chosen.c.turn_id).where(chosen.c.gate == ev.GATE_TOOL_SELECTION)
    # By session too, since a fork goes on with its source's turn.
    called: defaultdict[tuple[str, str, int], list[str]] = defaultdict(list)
    for call in connection.execute(
        sa.select(calls).where(calls.c.tenant == tenant, calls.c.turn_id.in_(selecting_turns))
    ):
        called[call.session_id, call.turn_id, call.step].append(call.tool)
    cases = []
    for row in connection.execute(newest):
        body = ev.JudgeDecision.FromString(row.body)
        # A step that ran again has two decisions. Its calls count once, for the later.
        selects = body.gate == ev.GATE_TOOL_SELECTION
        tools = called.pop((row.session_id, row.turn_id, body.step), []) if selects else []
        cases.append(_case(row, body, tools))
    return cases
