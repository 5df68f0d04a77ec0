"""What people approved, edited or left parked, against what tools really did."""

import json
from collections import Counter
from collections.abc import Iterator

from chaos.checker.queries import logged, place, sent
from chaos.records import Records
from pilothouse.v1 import events_pb2 as ev


def effects_have_the_approved_arguments(records: Records) -> Iterator[str]:
    """Those that the approver sent, or else the model's. Each set of arguments has its own label."""
    arguments = {event.tool_call.call_id: event.tool_call.arguments for event in logged(records, "tool_call")}
    edits = {command.request.reason: command.request.arguments for command in sent(records, "Respond")}
    for event in logged(records, "approval_decided"):
        if edited := edits.get(event.approval_decided.reason):
            arguments[event.approval_decided.call_id] = edited
    arguments |= {later: arguments.get(parked, b"") for parked, later in later_calls(records).items()}
    for effect in records.effects:
        if (given := arguments.get(effect.call_id)) and json.loads(given)["label"] != effect.label:
            yield f"{effect.tool} {effect.label} ran in place of {given.decode()}"


def parked_calls_run_later_if_approved(records: Records) -> Iterator[str]:
    """Never under their own id, and under their later one exactly if the last answer was yes."""
    later = later_calls(records)
    answers = {
        e.approval_decided.call_id: e.approval_decided.outcome for e in logged(records, "approval_decided")
    }
    for event in logged(records, "tool_dispatch"):
        if event.tool_dispatch.call_id in later:
            yield f"{place(event)} dispatches a call that is parked"
    made = Counter((e.tool_call.parked_call_id, e.tool_call.call_id) for e in logged(records, "tool_call"))
    for parked, later_id in later.items():
        if made[parked, later_id] != (answers.get(parked) == ev.APPROVAL_OUTCOME_ALLOWED):
            answer = ev.ApprovalOutcome.Name(answers.get(parked, ev.APPROVAL_OUTCOME_UNSPECIFIED))
            yield f"{parked} ended with {answer}, and was carried out {made[parked, later_id]} times"


def later_calls(records: Records) -> dict[str, str]:
    """By each parked call's id, that of the call that would carry it out."""
    asked = (event.approval_asked for event in logged(records, "approval_asked"))
    return {each.call_id: each.later_call_id for each in asked if each.background}
