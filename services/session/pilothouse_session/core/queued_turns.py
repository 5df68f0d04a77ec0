"""Turns that have not started."""

from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.core.draft import Draft


def cancel_queued(
    draft: Draft, turn_id: str, input_seq: int, source: ev.StopSource.ValueType, reason: str
) -> None:
    splice = ev.InboxSpliced(discarded_seqs=[input_seq], reason="the turn was cancelled")
    draft.emit_outside(turn_id, inbox_spliced=splice)
    who = draft.moment.caller if source == ev.STOP_SOURCE_USER else ""
    end = ev.TurnEnd(status=ev.TURN_STATUS_CANCELLED, source=source, reason=reason, cancelled_by=who)
    draft.emit_outside(turn_id, turn_end=end)
