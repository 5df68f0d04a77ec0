"""The gates' decisions, and the approvals and tool calls that followed them.

Events are stored so that neither their order nor a repeat changes the outcome.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from pilothouse._common.limits import MAX_NAME_LENGTH
from pilothouse._server.database import transaction
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.feedback_pb2 import (
    LABEL_FILTER_UNLABELLED,
    ListDecisionsRequest,
    ReliabilityRequest,
    ReportRequest,
    SampleRequest,
)
from pilothouse_judge.store.tables import approvals, calls, decisions, erased_among, settled, upsert

DAY_MS = 86_400_000
KEEP_MS = 90 * DAY_MS
# How long a call or an approval waits for a decision that may never come. Calls are many, approvals few.
CALL_WAIT_MS = DAY_MS // 24
APPROVAL_WAIT_MS = 7 * DAY_MS
_WITHOUT_CALLS = frozenset({"judge_decision", "approval_decided"})
_WITH_CALLS = _WITHOUT_CALLS | {"tool_call"}
_SEQ_LIMIT = 2**32

# A report, a diagram or a sample covers this many of the newest decisions.
MAX_CASES = 20_000
_ROWS_AT_ONCE = 500
_LABELLED = decisions.c.feedback.is_not(None)
_OF_A_GUARDED_CALL = (
    (approvals.c.tenant == decisions.c.tenant)
    & (approvals.c.call_id == decisions.c.call_id)
    & (decisions.c.gate == ev.GATE_GUARD)
)


def relevant_events(events: Iterable[ev.Event], *, with_calls: bool) -> list[ev.Event]:
    """Calls only serve the report on tool selection, and nearly every turn has some."""
    bodies = _WITH_CALLS if with_calls else _WITHOUT_CALLS
    return [event for event in events if event.WhichOneof("body") in bodies]


def add_events(connection: sa.Connection, tenant: str, events: Sequence[ev.Event], now_ms: int) -> None:
    with transaction(connection):
        gone = erased_among(connection, tenant, {event.session_id for event in events})
        # Replicas lock rows in one order, so they cannot deadlock.
        ordered = sorted(
            (event for event in events if event.session_id not in gone),
            key=lambda event: (event.session_id, event.seq),
        )
        decided = [_decision_row(event) for event in ordered if event.HasField("judge_decision")]
        answered = [_approval_row(event, now_ms) for event in ordered if event.HasField("approval_decided")]
        called = [_call_row(event, now_ms) for event in ordered if event.HasField("tool_call")]
        for row in (*decided, *answered, *called):
            row["tenant"] = tenant
        if decided:
            new = upsert(connection, decisions)
            keep_the_first = new.on_conflict_do_update(
                index_elements=list(decisions.primary_key),
                set_={name: new.excluded[name] for name in ("time_ms", "precedence", "body")},
                where=new.excluded.precedence < decisions.c.precedence,
            )
            connection.execute(keep_the_first, decided)
        if answered:
            new = upsert(connection, approvals)
            keep_the_last = new.on_conflict_do_update(
                index_elements=list(approvals.primary_key),
                set_={name: new.excluded[name] for name in ("seq", "outcome")},
                where=new.excluded.seq > approvals.c.seq,
            )
            connection.execute(keep_the_last, answered)
        if called:
            connection.execute(upsert(connection, calls).on_conflict_do_nothing(), called)


def _decision_row(event: ev.Event) -> dict[str, object]:
    decision = event.judge_decision
    return {
        "id": decision.decision_id,
        "session_id": event.session_id,
        "turn_id": event.turn_id,
        "call_id": decision.call_id,
        "gate": decision.gate,
        "agent": decision.agent,
        "time_ms": event.time.ToMilliseconds(),
        "precedence": decision.failed * _SEQ_LIMIT + event.seq,
        "body": decision.SerializeToString(),
    }


def _approval_row(event: ev.Event, now_ms: int) -> dict[str, object]:
    decided = event.approval_decided
    return {
        "call_id": decided.call_id,
        "session_id": event.session_id,
        "turn_id": event.turn_id,
        "seq": event.seq,
        # An approval of other arguments says nothing about those that the guard judged.
        "outcome": ev.APPROVAL_OUTCOME_CANCELLED if decided.arguments else decided.outcome,
        "expire_ms": now_ms + APPROVAL_WAIT_MS,
    }


def _call_row(event: ev.Event, now_ms: int) -> dict[str, object]:
    return {
        "session_id": event.session_id,
        "turn_id": event.turn_id,
        "seq": event.seq,
        "step": event.step,
        # A model wrote it, and PostgreSQL's text cannot hold NUL.
        "tool": event.tool_call.name[:MAX_NAME_LENGTH].replace("\0", "\ufffd"),
        "expire_ms": now_ms + CALL_WAIT_MS,
    }


def note_feedback(connection: sa.Connection, tenant: str, decision_id: str, label: str) -> None:
    connection.execute(decisions.update().filter_by(tenant=tenant, id=decision_id).values(feedback=label))


def prune(connection: sa.Connection, now_ms: int) -> None:
    """Drops old decisions and settled choices, and the calls and approvals of turns with no decision."""
    connection.execute(decisions.delete().where(decisions.c.time_ms < now_ms - KEEP_MS))
    connection.execute(settled.delete().where(settled.c.time_ms < now_ms - KEEP_MS))
    for table, gate in ((calls, ev.GATE_TOOL_SELECTION), (approvals, ev.GATE_GUARD)):
        due = table.c.expire_ms <= now_ms
        gated = sa.exists().where(
            decisions.c.tenant == table.c.tenant,
            decisions.c.turn_id == table.c.turn_id,
            decisions.c.gate == gate,
        )
        connection.execute(table.update().where(due, gated).values(expire_ms=now_ms + KEEP_MS))
        connection.execute(table.delete().where(due, ~gated))


CaseFilter = ListDecisionsRequest | ReportRequest | ReliabilityRequest | SampleRequest
# A decision's time and id.
Position = tuple[int, str]


@dataclass(frozen=True, slots=True)
class Case:
    """A decision, joined to what followed it."""

    decision: ev.JudgeDecision
    session_id: str
    turn_id: str
    time_ms: int
    approval: ev.ApprovalOutcome.ValueType
    feedback: str
    # For tool selection: the tools that the model called in the decision's step.
    called: Sequence[str]


def find(connection: sa.Connection, tenant: str, decision_id: str) -> Case | None:
    row = connection.execute(_of_tenant(tenant).where(decisions.c.id == decision_id)).first()
    return None if row is None else _case(row, ev.JudgeDecision.FromString(row.body), ())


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


def by_label(
    connection: sa.Connection, tenant: str, request: CaseFilter, labelled: bool, limit: int
) -> list[Case]:
    """Those that have a label, or those that have none. Newest first, and without the calls that followed."""
    query = _newest(tenant, request, limit).where(_LABELLED if labelled else ~_LABELLED)
    if not request.gate:
        query = query.where(decisions.c.gate != ev.GATE_ACTION)
    return [_case(row, ev.JudgeDecision.FromString(row.body), ()) for row in connection.execute(query)]


def matching(
    connection: sa.Connection, tenant: str, request: ListDecisionsRequest, after: Position | None
) -> Iterator[Case]:
    """Newest first, by those of the request's filters that have a column."""
    query = _filtered(tenant, request)
    if request.decision_id:
        query = query.where(decisions.c.id == request.decision_id)
    if request.label:
        query = query.where(~_LABELLED if request.label == LABEL_FILTER_UNLABELLED else _LABELLED)
    for row in newest_rows(connection, query, after):
        yield _case(row, ev.JudgeDecision.FromString(row.body), ())


def newest_rows(
    connection: sa.Connection, query: sa.Select[Any], after: Position | None = None
) -> Iterator[sa.Row[Any]]:
    """The rows of a query of decisions, read a few hundred at a time."""
    query = query.order_by(decisions.c.time_ms.desc(), decisions.c.id.desc()).limit(_ROWS_AT_ONCE)
    position = sa.tuple_(decisions.c.time_ms, decisions.c.id)
    while rows := connection.execute(query.where(position < after) if after else query).all():
        yield from rows
        after = rows[-1].time_ms, rows[-1].id


def _newest(tenant: str, request: CaseFilter, limit: int) -> sa.Select[Any]:
    order = decisions.c.time_ms.desc(), decisions.c.precedence.desc(), decisions.c.id
    return _filtered(tenant, request).order_by(*order).limit(limit)


def _filtered(tenant: str, request: CaseFilter) -> sa.Select[Any]:
    query = _of_tenant(tenant).where(decisions.c.time_ms >= request.since.ToMilliseconds())
    if request.gate:
        query = query.where(decisions.c.gate == request.gate)
    if request.agent:
        query = query.where(decisions.c.agent == request.agent)
    return query


def _of_tenant(tenant: str) -> sa.Select[Any]:
    joined = sa.select(decisions, approvals.c.outcome).outerjoin_from(
        decisions, approvals, _OF_A_GUARDED_CALL
    )
    return joined.where(decisions.c.tenant == tenant)


def _case(row: sa.Row[Any], body: ev.JudgeDecision, called: Sequence[str]) -> Case:
    approval = row.outcome or ev.APPROVAL_OUTCOME_UNSPECIFIED
    return Case(body, row.session_id, row.turn_id, row.time_ms, approval, row.feedback or "", called)
