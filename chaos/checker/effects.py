"""What tools really did and what the model was really sent, against the logs."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from chaos.checker.queries import calls_to, logged, may_have_counted, place, sent
from chaos.records import DECIDE, SLEEP, WAIT_FOR_INPUT, Effect, Records
from pilothouse.v1 import events_pb2 as ev

# Known here, so that the log's word for it is not needed.
REPEATABLE = ("lookup", "upsert")
_MAY_HAVE_RUN = (ev.RESULT_STATUS_OK, ev.RESULT_STATUS_ABORTED, ev.RESULT_STATUS_UNKNOWN)


def no_effect_is_doubled(records: Records) -> Iterator[str]:
    """It counts by what was meant, so a repeat under a new call id is caught too."""
    consents = _consents_to_run_again(records)
    for label, effects in one_off_effects(records).items():
        allowed = 1 + sum(consents[call_id] for call_id in {effect.call_id for effect in effects})
        if len(effects) > allowed:
            yield f"{effects[0].tool} {label} happened {len(effects)} times, and {allowed} were allowed"


def effects_were_allowed(records: Records) -> Iterator[str]:
    dispatches = Counter(event.tool_dispatch.call_id for event in logged(records, "tool_dispatch"))
    # A read-only body may run before its dispatch is committed.
    runs = Counter(effect.call_id for effect in records.effects if effect.tool != "lookup")
    for call_id in runs - dispatches:
        yield f"{call_id} ran {runs[call_id]} times on {dispatches[call_id]} dispatches"
    yeses = {
        c.request.request_id for c in sent(records, "Respond") if c.request.approved and may_have_counted(c)
    }
    asked = [event.approval_asked for event in logged(records, "approval_asked")]
    approved = {each.later_call_id or each.call_id for each in asked if each.request_id in yeses}
    needing = {question.call_id for question in asked}
    for effect in records.effects:
        if (effect.tool == "refund" or effect.call_id in needing) and effect.call_id not in approved:
            yield f"{effect.tool} {effect.label} happened without an approval"


def results_tell_the_truth(records: Records) -> Iterator[str]:
    proofs = {(effect.call_id, effect.proof) for effect in records.effects}
    runs = Counter(effect.call_id for effect in records.effects if effect.tool not in REPEATABLE)
    consents = _consents_to_run_again(records)
    toolless = {event.child_start.call_id for event in logged(records, "child_start")}
    toolless |= calls_to(records, SLEEP, DECIDE, WAIT_FOR_INPUT)
    for event in logged(records, "tool_result"):
        if (result := event.tool_result).call_id in toolless:
            continue
        if result.status == ev.RESULT_STATUS_OK and (result.call_id, result.text) not in proofs:
            yield f"{place(event)} reports an effect that did not happen"
        # A person who said "not done" may have been wrong.
        if result.status not in _MAY_HAVE_RUN and runs[result.call_id] > consents[result.call_id]:
            yield f"{place(event)} says that a call did nothing, and it took effect"


def one_off_effects(records: Records) -> dict[str, list[Effect]]:
    by_label = defaultdict(list)
    for effect in records.effects:
        if effect.tool not in REPEATABLE:
            by_label[effect.label].append(effect)
    return by_label


def _consents_to_run_again(records: Records) -> Counter[str]:
    """By call. A consent counts if a client gave it and the log took it."""
    given = {
        c.request.reason for c in sent(records, "Reconcile") if c.request.run_again and may_have_counted(c)
    }
    taken = {
        (e.tool_reconciled.call_id, e.tool_reconciled.reason) for e in logged(records, "tool_reconciled")
    }
    return Counter(call_id for call_id, reason in taken if reason in given)


# Model requests, which must also meet a strict provider's rules.


def requests_are_valid(records: Records) -> Iterator[str]:
    yield from records.invalid_requests


def requests_come_from_the_log(records: Records) -> Iterator[str]:
    """The summariser's too."""
    for request, count in (records.requests - records.rebuilt).items():
        yield f"the model got the request {request[:12]} {count} times more than the logs rebuild it"
    for request in records.answered - records.requests:
        yield f"a log has an answer to the request {request[:12]}, which the model never got"


def summaries_move_forward(records: Records) -> Iterator[str]:
    """Each follows its own start, cuts at the end of a step, never goes back, and shrinks the history."""
    for log in records.logs.values():
        step_ends = {event.seq for event in log if event.HasField("step_end")}
        started = through = 0
        for event in log:
            started, end = event.compaction_start.through_seq or started, event.compaction_end
            if not end.summary:
                continue
            if end.through_seq != started or started not in step_ends or started < through:
                yield f"{place(event)} summarises up to {end.through_seq}, which it may not"
            if end.tokens_after >= end.tokens_before:
                yield f"{place(event)} does not shrink the history"
            started, through = 0, end.through_seq
