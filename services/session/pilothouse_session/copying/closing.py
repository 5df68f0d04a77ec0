"""Ends a copied log so that nothing in it is owed, approved or about to start."""

from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.core import lifecycle, queries
from pilothouse_session.core.draft import Draft
from pilothouse_session.v1.state_pb2 import State

_SOURCE = ev.STOP_SOURCE_DISPOSE
_UNKNOWN = "Outcome unknown: the session was copied during this call. It may have taken effect."
_NOT_STARTED = "Not run: the session was copied before this call started."


def close(draft: Draft, *, imported: bool) -> None:
    """An import keeps the waiting inputs that start nothing by themselves. A fork keeps none."""
    state = draft.state
    reason = f"the session was {'imported' if imported else 'forked'}"
    if state.goal.status == ev.GOAL_STATUS_ACTIVE:
        draft.emit_outside("", goal_end=ev.GoalEnd(status=ev.GOAL_STATUS_CLEARED, reason=reason))
    for turn_id, seq in [(item.turn_id, item.seq) for item in queries.queue(state)]:
        draft.emit_outside(turn_id, inbox_spliced=ev.InboxSpliced(discarded_seqs=[seq], reason=reason))
        end = ev.TurnEnd(status=ev.TURN_STATUS_CANCELLED, source=_SOURCE, reason=reason)
        draft.emit_outside(turn_id, turn_end=end)
    if not imported:
        lifecycle.discard(draft, [item.seq for item in state.inbox], reason)
    for call in list(state.calls):
        if call.HasField("dispatch"):
            result = ev.ToolResult(status=ev.RESULT_STATUS_UNKNOWN, text=_UNKNOWN, source=_SOURCE)
        else:
            result = ev.ToolResult(status=ev.RESULT_STATUS_NOT_STARTED, text=_NOT_STARTED, source=_SOURCE)
        lifecycle.close_call(draft, call, result)
    # A turn that had stopped already keeps its own account of why.
    if state.step_stage or state.turn.status in (ev.TURN_STATUS_RUNNING, ev.TURN_STATUS_SUSPENDED):
        lifecycle.interrupt(draft, _SOURCE, reason)


def mark(state: State, source_id: str, *, imported: bool) -> ev.SessionCopied:
    copied = ev.SessionCopied(source_session_id=source_id, imported=imported)
    if state.HasField("parent") or state.copied.HasField("bounds"):
        was = state.parent if state.HasField("parent") else state.copied.bounds
        bounds = ev.ParentLinked(root_session_id=state.session_id, lineage=was.lineage, tools=was.tools)
        copied.bounds.CopyFrom(bounds)
    return copied
