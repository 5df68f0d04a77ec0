"""Calls that only wait: a timer, and a question that a person answers. Also taking back a workflow's call.

A wait holds no runner. Its end is one more of the session's deadlines, which the sweep finds in their index.
"""

from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.core import lifecycle
from pilothouse_session.core.change import StateChange, timestamp
from pilothouse_session.v1 import state_pb2 as st

# The end of the year 9999, which is the last that a timestamp can hold.
_LATEST_MS = 253_402_300_799_000


def start(change: StateChange, call: st.OpenCall, asked: ev.Wait) -> None:
    wait = ev.Wait(for_input=asked.for_input, for_user=asked.for_input and asked.for_user)
    if asked.duration_ms or not asked.for_input:
        wait.duration_ms = asked.duration_ms
        wait.expire_time.CopyFrom(timestamp(min(change.context.now_ms + asked.duration_ms, _LATEST_MS)))
    request_id = change.context.mint("req") if asked.for_input else ""
    change.emit(
        tool_dispatch=ev.ToolDispatch(
            call_id=call.call_id, request_id=request_id, repeatable=True, read_only=True, wait=wait
        )
    )


def expire(change: StateChange) -> None:
    """In the order of their ends, so that an outage changes no race between them."""
    now_ms = change.context.now_ms
    due = [call for call in change.state.calls if is_wait(call) and 0 < call.expires_ms <= now_ms]
    for call in sorted(due, key=lambda each: each.expires_ms):
        result = ev.ToolResult(status=ev.RESULT_STATUS_OK)
        if call.dispatch.wait.for_input:
            seconds = call.dispatch.wait.duration_ms / 1000
            result.status, result.text = ev.RESULT_STATUS_TIMED_OUT, f"No answer came in {seconds:g} seconds."
        lifecycle.close_call(change, call, result)


def is_wait(call: st.OpenCall) -> bool:
    return call.dispatch.HasField("wait")


def withdraw(change: StateChange, call: st.OpenCall) -> None:
    """The workflow has stopped awaiting it. A tool that may have started is left to report what it did."""
    if call.stage == st.CALL_STAGE_CHILD:
        status = ev.RESULT_STATUS_ABORTED
        text = "Aborted: the workflow stopped waiting for the agent. Part of the work may be done."
    elif is_wait(call):
        status, text = ev.RESULT_STATUS_ABORTED, "The workflow stopped waiting for this."
    elif call.stage in (st.CALL_STAGE_READY, st.CALL_STAGE_ASKED) and not call.HasField("dispatch"):
        status, text = ev.RESULT_STATUS_NOT_STARTED, "Not run: the workflow stopped waiting for this call."
    else:
        return
    lifecycle.close_call(
        change, call, ev.ToolResult(status=status, text=text, source=ev.STOP_SOURCE_WORKFLOW)
    )
