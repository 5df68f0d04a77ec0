"""What timers and schedules fired and when, against what was asked for."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from chaos.checker.queries import logged, place, sent, timers_set, triggered
from chaos.records import Records
from pilothouse.v1.events_pb2 import Event, Trigger


def timers_are_set_once(records: Records) -> Iterator[str]:
    asked = Counter(
        (c.request.session_id, c.receipts[0].timer_id, c.request.text) for c in timers_set(records)
    )
    found = Counter(
        (e.session_id, e.timer_set.input.trigger.timer_id, e.timer_set.input.text)
        for e in logged(records, "timer_set")
    )
    for timer in (asked - found) + (found - asked):
        yield f"{timer} was acknowledged {asked[timer]} times and logged {found[timer]} times"


def timers_fire_once_unless_cancelled(records: Records) -> Iterator[str]:
    """As the turn that the receipt named."""
    fired = Counter((_trigger(e).timer_id, e.turn_id) for e in triggered(records) if _trigger(e).timer_id)
    set_ = {(c.receipts[0].timer_id, c.receipts[0].turn_id) for c in timers_set(records)}
    cancelled, started = _cancelled(records), {event.turn_id for event in logged(records, "turn_start")}
    for timer in set_ | fired.keys():
        timer_id, turn_id = timer
        if fired[timer] > (timer in set_):
            yield f"{timer_id} fired {fired[timer]} times as {turn_id}"
        elif timer_id not in cancelled and not (fired[timer] and turn_id in started):
            yield f"{timer_id} was lost"


def cancelled_timers_never_run(records: Records) -> Iterator[str]:
    """One that has just fired can be cancelled while its turn is still queued."""
    cancelled, started = _cancelled(records), {event.turn_id for event in logged(records, "turn_start")}
    ended = {e.timer_end.timer_id for e in logged(records, "timer_end") if not e.timer_end.fired}
    for event in triggered(records):
        if (timer_id := _trigger(event).timer_id) in ended or (
            timer_id in cancelled and event.turn_id in started
        ):
            yield f"{place(event)} fires {timer_id}, which was cancelled"


def nothing_fires_early(records: Records) -> Iterator[str]:
    set_ms = {(e.session_id, e.seq): e.time.ToMilliseconds() for e in logged(records, "timer_set")}
    asked_ms = {}
    for command in timers_set(records):
        request, receipt = command.request, command.receipts[0]
        after_ms = set_ms.get((request.session_id, receipt.input_seq), 0) + round(1000 * request.after)
        asked_ms[receipt.timer_id] = request.at.ToMilliseconds() if request.HasField("at") else after_ms
    for event in triggered(records):
        due_ms = max(_trigger(event).due_time.ToMilliseconds(), asked_ms.get(_trigger(event).timer_id, 0))
        if (early_ms := due_ms - event.time.ToMilliseconds()) > 0:
            yield f"{place(event)} fires {early_ms} ms early"


def schedules_fire_once_for_each_due_time(records: Records) -> Iterator[str]:
    """And once for each call to run one. With the default policies, a due time may be skipped."""
    for name, firings in _firings(records).items():
        if (schedule := records.schedules.get(name)) is None:
            yield f"{place(firings[0])} fires {name}, which nobody created"
            continue
        turns = Counter(event.turn_id for event in firings)
        for turn_id in schedule.runs:
            if turns[turn_id] != 1:
                yield f"{name} was run as {turn_id}, which was logged {turns[turn_id]} times"
        due = Counter(
            _trigger(e).due_time.ToMilliseconds() for e in firings if e.turn_id not in schedule.runs
        )
        for due_ms, count in due.items():
            if count > (due_ms % schedule.period_ms == 0):
                yield f"{name} fired {count} times for {due_ms}"
        for due_ms in range(schedule.first_ms, schedule.until_ms, schedule.period_ms):
            if schedule.fires_all and not due[due_ms]:
                yield f"{name} lost its firing at {due_ms}"


def schedules_do_not_overlap_by_default(records: Records) -> Iterator[str]:
    ends_ms = {event.turn_id: event.time.ToMilliseconds() for event in logged(records, "turn_end")}
    firings = _firings(records)
    for name in (name for name, schedule in records.schedules.items() if not schedule.fires_all):
        for earlier, later in itertools.pairwise(
            sorted(firings[name], key=lambda e: e.time.ToMilliseconds())
        ):
            if later.time.ToMilliseconds() < ends_ms.get(earlier.turn_id, 0):
                yield f"{place(later)} fires {name} while {earlier.turn_id} is under way"


def _trigger(event: Event) -> Trigger:
    return event.inbox_spliced.accepted.trigger


def _cancelled(records: Records) -> set[str]:
    return {command.request.timer_id for command in sent(records, "CancelTimer") if command.receipts}


def _firings(records: Records) -> dict[str, list[Event]]:
    """By schedule, even for one that has none."""
    firings = defaultdict(list, {name: list[Event]() for name in records.schedules})
    for event in triggered(records):
        if name := _trigger(event).schedule:
            firings[name].append(event)
    return firings
