"""The index of waiting timers. Its rows commit with the events that set and end them."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from pilothouse._common.limits import PAGE_BYTES
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import queries
from pilothouse_session.core.timers import DueTimer, Fire
from pilothouse_session.store.reads import in_groups
from pilothouse_session.store.tables import Row, sessions, store_identity, timers
from pilothouse_session.v1.state_pb2 import State

# What is left fires at the next sweep.
_FIRED_AT_ONCE, _FIRED_BYTES = 2000, 16 * PAGE_BYTES
_SIZE = sa.func.length(timers.c.timer)
_ORDER = timers.c["due_ms", "session_id", "seq"]

Place = tuple[int, str, int]


def changes(before: State, state: State, events: Sequence[ev.Event]) -> tuple[list[Row], list[Row]]:
    """The rows to insert, and the keys of those to delete."""
    waiting = {timer.seq: timer for timer in state.timers}
    owner = (queries.tenant(state), state.user)
    added = [
        (state.session_id, event.seq, *owner, timer.due_ms, 0, event.timer_set.SerializeToString())
        for event in events
        if (timer := waiting.get(event.seq))
    ]
    return added, [(state.session_id, timer.seq) for timer in before.timers if timer.seq not in waiting]


def due(connection: sa.Connection, session_ids: Collection[str], now_ms: int) -> dict[str, Fire]:
    """Of those sessions, the soonest timers that are due."""
    query = sa.select(*_ORDER, _SIZE).where(timers.c.due_ms <= now_ms).order_by(*_ORDER).limit(_FIRED_AT_ONCE)
    found = sorted(
        tuple(row)
        for ids in in_groups(session_ids)
        for row in connection.execute(query.where(timers.c.session_id.in_(ids)))
    )[:_FIRED_AT_ONCE]
    if not found:
        return {}
    # Before the rows, which a restore marks as it raises the generation.
    generation = connection.scalar(sa.select(store_identity.c.generation)) or 0
    last = found[_fitting([row[-1] for row in found], _FIRED_BYTES) - 1][:-1]
    rows = sa.select(*timers.c["session_id", "restored", "timer"]).where(sa.tuple_(*_ORDER) <= last)
    by_session: dict[str, list[DueTimer]] = {}
    for ids in in_groups({row[1] for row in found}):
        for row in connection.execute(rows.where(timers.c.session_id.in_(ids))):
            request = ev.TimerSet.FromString(row.timer).input
            by_session.setdefault(row.session_id, []).append(
                DueTimer(request.trigger.timer_id, request, bool(row.restored))
            )
    return {session_id: Fire(each, generation) for session_id, each in by_session.items()}


def page(
    connection: sa.Connection, tenant: str, session_id: str, user: str, after: Place, size: int
) -> tuple[list[api.Timer], Place | None]:
    """With the place of the last, if more follow."""
    # A session's own are found by the primary key, so its tenant must have been checked.
    wanted = [timers.c.session_id == session_id if session_id else timers.c.tenant == tenant]
    wanted += [timers.c.user_id == user] if user else []
    wanted.append(sa.tuple_(*_ORDER) > after)
    found = connection.execute(
        sa.select(*_ORDER, _SIZE).where(*wanted).order_by(*_ORDER).limit(size + 1)
    ).all()
    if not found:
        return [], None
    count = _fitting([row[-1] for row in found[:size]], PAGE_BYTES)
    last: Place = found[count - 1][:-1]
    agent = sa.select(sessions.c.agent).where(sessions.c.id == timers.c.session_id).scalar_subquery()
    query = sa.select(*timers.c["session_id", "user_id", "timer"], agent)
    rows = connection.execute(query.where(*wanted, sa.tuple_(*_ORDER) <= last).order_by(*_ORDER))
    return [_described(row) for row in rows], last if count < len(found) else None


def _fitting(sizes: Sequence[int], room: int) -> int:
    """How many of the first fit, but at least one."""
    return max(1, sum(total <= room for total in itertools.accumulate(sizes)))


def _described(row: Sequence[Any]) -> api.Timer:
    session_id, user, stored, agent = row
    timer = ev.TimerSet.FromString(stored)
    request, trigger = timer.input, timer.input.trigger
    return api.Timer(
        timer_id=trigger.timer_id,
        session_id=session_id,
        turn_id=timer.turn_id,
        due_time=trigger.due_time,
        set_time=trigger.set_time,
        text=request.text or request.request.decode(),
        by_agent=trigger.by_agent,
        from_user=request.from_user,
        agent=agent,
        user=user,
    )
