"""What must hold of each log, and between the logs of parents and their children."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from chaos.checker.queries import calls_to, logged, place, sessions_of
from chaos.records import TYPED, WORKFLOW, Records
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.session_pb2 import PHASE_IDLE

# The failures that the faults explain. Other rules say which turns may meet the last two.
_EXPECTED_FAILURES = (
    ev.FAILURE_KIND_SERVER,
    ev.FAILURE_KIND_RATE_LIMIT,
    ev.FAILURE_KIND_TRUNCATED,
    ev.FAILURE_KIND_TRANSPORT,
    ev.FAILURE_KIND_TIMEOUT,
    ev.FAILURE_KIND_CRASH_LOOP,
    ev.FAILURE_KIND_INVALID_ANSWER,
)

DELEGATE = "delegate"


def logs_have_no_gap(records: Records) -> Iterator[str]:
    for session_id, log in records.logs.items():
        last_seq = records.sessions[session_id].last_seq
        if [(e.session_id, e.seq) for e in log] != [(session_id, seq) for seq in range(1, last_seq + 1)]:
            yield f"{session_id} does not count from 1 to {last_seq}"


def turns_keep_their_order(records: Records) -> Iterator[str]:
    """One at a time, first in, first out, and each ends once."""
    for log in records.logs.values():
        queue: list[str] = []
        current = None
        for event in log:
            if event.inbox_spliced.accepted.kind == ev.INPUT_KIND_REQUEST:
                queue.append(event.turn_id)
            elif event.HasField("turn_start"):
                if current or queue[:1] != [event.turn_id]:
                    yield f"{place(event)} starts a turn out of order"
                current = event.turn_id
            elif event.HasField("turn_end"):
                if event.turn_id not in queue:
                    yield f"{place(event)} ends a turn that is not open"
                queue = [turn_id for turn_id in queue if turn_id != event.turn_id]
                current = None if current == event.turn_id else current


def runs_do_not_overlap(records: Records) -> Iterator[str]:
    for log in records.logs.values():
        run_id, epoch = "", 0
        for event in log:
            if event.HasField("run_start"):
                if run_id or event.run_start.epoch <= epoch:
                    yield f"{place(event)} starts a run beside another, or with an old epoch"
                run_id, epoch = event.run_id, event.run_start.epoch
            elif event.HasField("run_end"):
                run_id = ""


def only_the_lease_holder_writes(records: Records) -> Iterator[str]:
    """A plugin signs each piece of an answer with its run's id, and notes each call that a run makes."""
    # An answer that must be JSON has no room for a signature, and a workflow's comes from no model.
    unsigned = sessions_of(records, TYPED) | sessions_of(records, WORKFLOW)
    for session_id, log in records.logs.items():
        holder = ""
        for event in log:
            if event.HasField("run_start") or event.HasField("run_end"):
                holder = event.run_id if event.HasField("run_start") else ""
            text = event.assistant_chunk.text + event.assistant_message.text
            if text and session_id not in unsigned and set(re.findall(r"\[(\w+)\]", text)) != {holder}:
                yield f"{place(event)} has text from a run that did not hold the lease"
            asked_ms = records.offers.get((holder, event.tool_dispatch.call_id), math.inf)
            runs_a_tool = event.HasField("tool_dispatch") and not event.tool_dispatch.HasField("wait")
            if runs_a_tool and event.time.ToMilliseconds() < asked_ms:
                yield f"{place(event)} dispatches a call for a run that did not hold the lease"


def calls_have_one_result(records: Records) -> Iterator[str]:
    calls = Counter((e.session_id, e.tool_call.call_id) for e in logged(records, "tool_call"))
    results = Counter((e.session_id, e.tool_result.call_id) for e in logged(records, "tool_result"))
    for call in calls | results:
        if (calls[call], results[call]) != (1, 1):
            yield f"{' '.join(call)} was made {calls[call]} times and has {results[call]} results"


def no_session_is_stuck(records: Records) -> Iterator[str]:
    ended = {event.turn_id for event in logged(records, "turn_end")}
    for event in logged(records, "inbox_spliced"):
        if event.inbox_spliced.accepted.kind == ev.INPUT_KIND_REQUEST and event.turn_id not in ended:
            yield f"{place(event)} opens a turn that never ended"
    for session_id, session in records.sessions.items():
        if session.phase != PHASE_IDLE or session.pending_actions or session.queued_turn_ids:
            yield f"{session_id} is not at rest"


def nothing_else_went_wrong(records: Records) -> Iterator[str]:
    yield from dict.fromkeys(records.incidents)
    for event in logged(records, "turn_hold"):
        failure = event.turn_hold.failure
        if event.turn_hold.status == ev.TURN_STATUS_FAILED and failure.kind not in _EXPECTED_FAILURES:
            yield f"{place(event)} fails the turn: {failure.message}"


# Parents and children.


def calls_have_one_child(records: Records) -> Iterator[str]:
    """The model gives each task once, so a second child under a new call id is caught too."""
    delegating = calls_to(records, DELEGATE)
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
