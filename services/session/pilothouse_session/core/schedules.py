"""The rules of a schedule: which due time fires, and which are skipped.

A firing is first claimed in the schedule's record, with all that it will send, and then submitted with a key.
So any replica can finish it, and repeating that changes nothing.
"""

import itertools
from typing import NamedTuple, TypeAlias

from pilothouse._common.cron import Cron, cron_of
from pilothouse._log.events import enum_word
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import schedules_pb2 as pb
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_WRONG_STATUS
from pilothouse_session.core.change import timestamp
from pilothouse_session.v1.schedules_pb2 import Claim, RunReceipt, StoredSchedule

_KEPT_FIRINGS = 20
_KEPT_RECEIPTS = 100
_MOST_MADE_UP = 100
_NEXT_TIMES = 5
# A due time that is later than this counts as missed.
_LATE_MS = 60_000
# A claim is left to the replica that made it for this long.
_TAKE_OVER_MS = 2000
# A record that is further ahead than this was written by a wrong clock.
_MOST_SKEW_MS = 3_600_000

_UNDER_WAY = (ev.TURN_STATUS_QUEUED, ev.TURN_STATUS_RUNNING, ev.TURN_STATUS_SUSPENDED)
_MISSED = "Pilothouse was down or behind at its due time"
_RESTORED = "the store was restored, and it may have happened since the backup; run it now if it has not"

Status: TypeAlias = ev.TurnStatus.ValueType


class Earlier(NamedTuple):
    """What has become of a schedule's turns."""

    # Of the last one submitted.
    status: Status
    # The one that has failed and holds that one's session. If they may overlap, it need not be the last.
    failed_turn_id: str


def cron_in(schedule: pb.Schedule) -> Cron:
    return cron_of(schedule.cron, schedule.time_zone)


def definition(schedule: pb.Schedule) -> pb.Schedule:
    """Without what happens to it."""
    bare = pb.Schedule()
    bare.CopyFrom(schedule)
    bare.paused, bare.pause_reason = False, ""
    del bare.firings[:]
    return bare


def next_due_ms(record: StoredSchedule) -> int | None:
    return None if record.schedule.paused else cron_in(record.schedule).next_after(record.settled_ms)


def sweep_ms(record: StoredSchedule) -> int | None:
    """When a sweep must look at it."""
    if record.HasField("claim"):
        return record.claim.firing.time.ToMilliseconds() + _TAKE_OVER_MS
    return next_due_ms(record)


def view(record: StoredSchedule, now_ms: int) -> pb.Schedule:
    shown, cron = pb.Schedule(), cron_in(record.schedule)
    shown.CopyFrom(record.schedule)
    shown.description = cron.description
    if not shown.paused:
        upcoming = cron.times_after(max(record.settled_ms, now_ms))
        shown.next_times.extend(map(timestamp, itertools.islice(upcoming, _NEXT_TIMES)))
    return shown


# Changes by a client, the config or a restore.


def redefine(record: StoredSchedule, new: pb.Schedule, since_ms: int) -> None:
    """New times count from `since_ms`. A claimed firing stays as it was decided."""
    old = record.schedule
    if (old.cron, old.time_zone) != (new.cron, new.time_zone):
        start_from(record, since_ms)
    merged = definition(new)
    merged.MergeFrom(pb.Schedule(paused=old.paused, pause_reason=old.pause_reason, firings=old.firings))
    old.CopyFrom(merged)


def start_from(record: StoredSchedule, since_ms: int) -> None:
    record.settled_ms = max(record.settled_ms, since_ms)


def pause(record: StoredSchedule, reason: str) -> None:
    if not record.schedule.paused:
        record.schedule.paused, record.schedule.pause_reason = True, reason


def resume(record: StoredSchedule, now_ms: int) -> None:
    if record.schedule.paused:
        record.schedule.paused, record.schedule.pause_reason = False, ""
        if record.settled_ms > now_ms + _MOST_SKEW_MS:
            record.settled_ms = now_ms
        start_from(record, now_ms)


def skip_restored(record: StoredSchedule, restored_ms: int) -> None:
    """The store no longer knows what became of the due times between its backup and its restore."""
    if record.HasField("claim"):
        firing = record.claim.firing
        firing.outcome, firing.reason = pb.FIRING_OUTCOME_RESTORED, _RESTORED
        _note(record, firing)
        record.ClearField("claim")
    if not record.schedule.paused:
        _skip(record, restored_ms, pb.FIRING_OUTCOME_RESTORED, _RESTORED, restored_ms)


# Firing.


def claim_due(record: StoredSchedule, earlier: Earlier, now_ms: int) -> None:
    """Claims the due time that is to fire, if one is."""
    schedule, cron = record.schedule, cron_in(record.schedule)
    due = itertools.takewhile(lambda ms: ms <= now_ms, cron.times_after(record.settled_ms))
    most = _MOST_MADE_UP if schedule.missed == "all" else 1
    if not (times := list(itertools.islice(due, most + 1))):
        return
    due_ms = times[0]
    if len(times) > most:
        due_ms = now_ms + 1
        for _ in range(most):
            due_ms = cron.last_between(record.settled_ms, due_ms - 1) or due_ms
    is_too_late = schedule.missed == "skip" and now_ms - due_ms > _LATE_MS
    _skip(record, due_ms if is_too_late else due_ms - 1, pb.FIRING_OUTCOME_MISSED, _MISSED, now_ms)
    if is_too_late:
        return
    if obstacle := _obstacle(record, earlier.status):
        _skip(record, due_ms, pb.FIRING_OUTCOME_OVERLAPPED, obstacle, now_ms)
        return
    record.settled_ms = due_ms
    firing = pb.Firing(due_time=timestamp(due_ms), time=timestamp(now_ms))
    _claim(record, f"schedule/{record.id}/{due_ms}", firing, earlier)


def run_key(record: StoredSchedule, digest: str) -> str:
    return f"schedule/{record.id}/run/{digest}"


def receipt_for(record: StoredSchedule, key: str) -> pb.Firing | None:
    return next((receipt.firing for receipt in record.receipts if receipt.key == key), None)


def claim_run(record: StoredSchedule, key: str, caller: str, earlier: Earlier, now_ms: int) -> None:
    if obstacle := _obstacle(record, earlier.status):
        raise Refused(
            REFUSAL_REASON_WRONG_STATUS,
            f"the schedule {record.schedule.name} does not overlap its turns, and {obstacle}",
            f"wait for that turn, or cancel it in session {record.last_submitted.session_id}",
        )
    firing = pb.Firing(due_time=timestamp(now_ms), time=timestamp(now_ms), run_by=caller)
    _claim(record, key, firing, earlier)


def end_claim(record: StoredSchedule, firing: pb.Firing) -> None:
    key = record.claim.key
    record.ClearField("claim")
    _note(record, firing)
    if firing.outcome == pb.FIRING_OUTCOME_SUBMITTED:
        record.last_submitted.CopyFrom(firing)
        if firing.run_by:
            record.receipts.append(RunReceipt(key=key, firing=firing))
            del record.receipts[:-_KEPT_RECEIPTS]


def _is_under_way(record: StoredSchedule, status: Status) -> bool:
    """A turn that was interrupted holds up only its own session."""
    return status in _UNDER_WAY or (status == ev.TURN_STATUS_INTERRUPTED and bool(record.schedule.session))


def _obstacle(record: StoredSchedule, status: Status) -> str:
    if record.schedule.overlap == "skip" and _is_under_way(record, status):
        return f"turn {record.last_submitted.turn_id} is {enum_word(ev.TurnStatus, status)}"
    return ""


def _claim(record: StoredSchedule, key: str, firing: pb.Firing, earlier: Earlier) -> None:
    schedule, last = record.schedule, record.last_submitted
    record.claim.CopyFrom(Claim(key=key, firing=firing, schedule=definition(schedule)))
    if schedule.overlap == "replace" and _is_under_way(record, earlier.status):
        record.claim.replaces.CopyFrom(last)
    elif earlier.failed_turn_id and schedule.session:
        # Or one failure of the model would hold up every later firing.
        record.claim.replaces.CopyFrom(pb.Firing(session_id=last.session_id, turn_id=earlier.failed_turn_id))


def _skip(
    record: StoredSchedule, until_ms: int, outcome: pb.FiringOutcome.ValueType, reason: str, now_ms: int
) -> None:
    """Settles the due times up to that one. A run of them with one reason is listed once."""
    cron, firings = cron_in(record.schedule), record.schedule.firings
    first_ms = cron.next_after(record.settled_ms)
    if first_ms is None or first_ms > until_ms:
        return
    record.settled_ms = last_ms = cron.last_between(first_ms, until_ms) or first_ms
    if firings and (firings[0].outcome, firings[0].reason) == (pb.FIRING_OUTCOME_OVERLAPPED, reason):
        first_ms = firings.pop(0).due_time.ToMilliseconds()
    skipped = pb.Firing(due_time=timestamp(first_ms), time=timestamp(now_ms), outcome=outcome, reason=reason)
    if last_ms > first_ms:
        skipped.last_due_time.FromMilliseconds(last_ms)
    _note(record, skipped)


def _note(record: StoredSchedule, firing: pb.Firing) -> None:
    record.schedule.firings.insert(0, firing)
    del record.schedule.firings[_KEPT_FIRINGS:]
