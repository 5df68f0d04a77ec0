"""What parents' logs say of their children, against the children's own."""

from collections import Counter
from collections.abc import Iterator

from chaos.checker.reading import logged, place
from chaos.records import Records
from pilothouse.v1 import events_pb2 as ev

DELEGATE = "delegate"


def calls_have_one_child(records: Records) -> Iterator[str]:
    """The model gives each task once, so a second child under a new call id is caught too."""
    delegating = {e.tool_call.call_id for e in logged(records, "tool_call") if e.tool_call.name == DELEGATE}
    dispatched = {event.tool_dispatch.call_id for event in logged(records, "tool_dispatch")} & delegating
    starts = list(logged(records, "child_start"))
    children = Counter(event.child_start.call_id for event in starts)
    for call_id in dispatched | children.keys():
        if children[call_id] != (call_id in dispatched):
            yield f"{call_id} started {children[call_id]} children"
    for task, count in Counter(event.child_start.input.text for event in starts).items():
        if count > 1:
            yield f"{task!r} was given to {count} children"
    started = Counter((e.session_id, e.child_start.call_id, e.child_start.session_id) for e in starts)
    linked = Counter(
        (e.parent_linked.session_id, e.parent_linked.call_id, e.session_id)
        for e in logged(records, "parent_linked")
    )
    for parent, call_id, child in (started - linked) + (linked - started):
        yield f"{parent} and {child} do not agree that {call_id} started it"


def children_are_reported_once(records: Records) -> Iterator[str]:
    """A start, any reports, an end and a result, in that order. A success has the child's own answer."""
    for log in records.logs.values():
        for start in (event.child_start for event in log if event.HasField("child_start")):
            told = [event for event in log if _call_told_of(event) == start.call_id]
            kinds = [event.WhichOneof("body") for event in told]
            if kinds[-2:] != ["child_end", "tool_result"] or set(kinds[:-2]) - {"child_report"}:
                yield f"the parent of {start.session_id} logged {kinds} of it"
                continue
            end, result = told[-2].child_end, told[-1].tool_result
            own = records.logs.get(start.session_id, [])
            answers = [event.assistant_message.text for event in own if event.HasField("assistant_message")]
            completed = end.status == ev.TURN_STATUS_COMPLETED
            if completed != (result.status == ev.RESULT_STATUS_OK) or (
                completed and (_ending(own).status, answers[-1:]) != (end.status, [result.text])
            ):
                yield f"{place(told[-1])} is not what {start.session_id} came to"


def no_orphan_runs(records: Records) -> Iterator[str]:
    """The children of a turn that is to be cancelled never answer, so only that cancel can end them."""
    given_up = {
        event.child_end.session_id
        for event in logged(records, "child_end")
        if event.child_end.status != ev.TURN_STATUS_COMPLETED
    }
    for event in logged(records, "child_start"):
        child = event.child_start.session_id
        own = records.logs.get(child, [])
        ending = _ending(own)
        if not ending.status:
            yield f"{child} was left running"
        elif ending.status == ev.TURN_STATUS_CANCELLED and not (
            ending.source == ev.STOP_SOURCE_PARENT and child in given_up
        ):
            yield f"{child} was cancelled, but not by a parent that had given it up"
        ended_at = next((each.seq for each in own if each.HasField("turn_end")), len(own))
        for late in own[ended_at:]:
            if late.WhichOneof("body") in ("run_start", "step_start", "tool_dispatch", "child_start"):
                yield f"{place(late)} is work after the child's end"


def _call_told_of(event: ev.Event) -> str:
    return event.child_report.call_id or event.child_end.call_id or event.tool_result.call_id


def _ending(log: list[ev.Event]) -> ev.TurnEnd:
    return next((event.turn_end for event in log if event.HasField("turn_end")), ev.TurnEnd())
