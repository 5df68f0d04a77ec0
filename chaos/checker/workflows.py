"""What workflows were given and when, against their logs."""

import json
from collections import defaultdict
from collections.abc import Iterator

from chaos.checker.queries import logged, place
from chaos.records import DECIDE, SLEEP, Records
from pilothouse.v1 import events_pb2 as ev


def workflows_get_the_logged_results(records: Records) -> Iterator[str]:
    """The workflow answers with what each call gave it, in the order in which it made them."""
    results = {event.tool_result.call_id: event.tool_result for event in logged(records, "tool_result")}
    calls = defaultdict(list)
    for event in logged(records, "tool_call"):
        if event.tool_call.await_number and event.tool_call.name not in (SLEEP, DECIDE):
            calls[event.turn_id].append(event.tool_call)
    for event in logged(records, "assistant_message"):
        if event.turn_id in calls and (answer := event.assistant_message.text):
            made = sorted(calls[event.turn_id], key=lambda call: call.await_number)
            ended = (results.get(call.call_id, ev.ToolResult()) for call in made)
            expected = [each.text if each.status == ev.RESULT_STATUS_OK else None for each in ended]
            if json.loads(answer)["results"] != expected:
                yield f"{place(event)} does not answer with the results {expected}"


def timers_never_end_early(records: Records) -> Iterator[str]:
    """The workflow sets each timer once it has the request, or the last result before it."""
    for log in records.logs.values():
        latest_ms, due_ms = 0, dict[str, int]()
        for event in log:
            ms, result = event.time.ToMilliseconds(), event.tool_result
            if event.tool_call.name == SLEEP:
                seconds = json.loads(event.tool_call.arguments)["seconds"]
                due_ms[event.tool_call.call_id] = latest_ms + round(1000 * seconds)
            elif result.status == ev.RESULT_STATUS_OK and ms < due_ms.get(result.call_id, 0):
                yield f"{place(event)} ends a timer {due_ms[result.call_id] - ms} ms early"
            if event.WhichOneof("body") in ("turn_start", "tool_result"):
                latest_ms = ms
