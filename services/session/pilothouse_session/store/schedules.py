"""The table of schedules. A write names the version that it was decided on, and loses if that has changed."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from pilothouse._server.database import transaction
from pilothouse.v1.events_pb2 import TURN_STATUS_FAILED
from pilothouse.v1.schedules_pb2 import Firing
from pilothouse_session.core import schedules as rules
from pilothouse_session.core import views
from pilothouse_session.store import reads
from pilothouse_session.store.tables import schedules, tombstones
from pilothouse_session.v1.schedules_pb2 import StoredSchedule
from pilothouse_session.v1.state_pb2 import State

# A tenant and a name.
Key = tuple[str, str]

_column = schedules.c
_ROWS = sa.select(_column.version, _column.due_ms, _column.restored_ms, _column.record)
_KEY = sa.tuple_(_column.tenant, _column.name)


@dataclass(frozen=True, slots=True)
class Row:
    version: str
    due_ms: int | None
    restored_ms: int | None
    stored: bytes

    def record(self) -> StoredSchedule:
        """A copy of its own, which has taken in any restore."""
        record = StoredSchedule.FromString(self.stored)
        if self.restored_ms is not None:
            rules.skip_restored(record, self.restored_ms)
        return record


def load(connection: sa.Connection, key: Key) -> Row | None:
    found = connection.execute(_ROWS.filter_by(tenant=key[0], name=key[1])).first()
    return Row(*found) if found else None


def page(
    connection: sa.Connection, tenant: str, user: str, after: str, limit: int, declared: Collection[str]
) -> dict[str, Row]:
    """By name: the next of those that the API made, and any with a name in `declared`."""
    rows = _ROWS.add_columns(_column.name).filter_by(tenant=tenant)
    made = rows.filter_by(from_config=False).where(_column.name > after).order_by(_column.name).limit(limit)
    queries = [made.filter_by(user_id=user) if user else made, rows.where(_column.name.in_(declared))]
    return {row.name: Row(*row[:-1]) for query in queries for row in connection.execute(query)}


def due(
    connection: sa.Connection, before_ms: int, declared: Collection[Key], limit: int
) -> list[tuple[Key, int]]:
    """With their times, the earliest first. Those from other replicas' configs are left to them."""
    ours = ~_column.from_config | _KEY.in_(declared) if declared else ~_column.from_config
    query = sa.select(_column.tenant, _column.name, _column.due_ms).where(_column.due_ms <= before_ms, ours)
    rows = connection.execute(query.order_by(_column.due_ms).limit(limit))
    return [((tenant, name), due_ms) for tenant, name, due_ms in rows]


def count(connection: sa.Connection, tenant: str) -> int:
    query = sa.select(sa.func.count()).select_from(schedules).filter_by(tenant=tenant)
    return connection.scalar(query) or 0


def save(connection: sa.Connection, key: Key, before: Row | None, record: StoredSchedule) -> bool:
    values = {
        "version": secrets.token_hex(8),
        "due_ms": rules.sweep_ms(record),
        "restored_ms": None,
        "user_id": record.schedule.user,
        "from_config": record.schedule.from_config,
        "record": record.SerializeToString(),
    }
    if before:
        same = schedules.update().filter_by(tenant=key[0], name=key[1], version=before.version)
        return bool(connection.execute(same.values(values)).rowcount)
    insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
    new = insert(schedules).values(tenant=key[0], name=key[1], **values).on_conflict_do_nothing()
    return connection.execute(new.returning(_column.name)).first() is not None


def delete(connection: sa.Connection, key: Key, idempotency_key: str, now_ms: int) -> bool:
    """False if the API has made no such schedule, and this key has not deleted one either."""
    tenant, name = key
    # A schedule's name is used again, so each deletion has a tombstone of its own.
    receipt = f"schedule/{tenant}/{name}/{idempotency_key}"
    was_done = sa.select(tombstones.c.key).filter_by(session_id=receipt)
    with transaction(connection):
        if connection.execute(was_done).first():
            return True
        made = schedules.delete().filter_by(tenant=tenant, name=name, from_config=False)
        if not connection.execute(made).rowcount:
            return connection.execute(was_done).first() is not None
        if idempotency_key:
            connection.execute(tombstones.insert().values((receipt, tenant, idempotency_key, now_ms)))
    return True


def forget_user(connection: sa.Connection, tenant: str, user: str) -> None:
    """One from the config would come back, so it is paused instead."""
    connection.execute(schedules.delete().filter_by(tenant=tenant, user_id=user, from_config=False))
    for name in connection.scalars(sa.select(_column.name).filter_by(tenant=tenant, user_id=user)).all():
        while row := load(connection, (tenant, name)):
            rules.pause(record := row.record(), "its user was deleted")
            record.ClearField("claim")
            if save(connection, (tenant, name), row, record):
                break


def retire_others(connection: sa.Connection, declared: Collection[Key]) -> None:
    """Those that have left the config keep their pause and their firings, in case they come back."""
    gone = schedules.update().where(_column.from_config, _column.due_ms.is_not(None), _KEY.not_in(declared))
    connection.execute(gone.values(due_ms=None))


def mark_restored(connection: sa.Connection, now_ms: int) -> None:
    connection.execute(schedules.update().values(version=secrets.token_hex(8), restored_ms=now_ms))


def any_exist(connection: sa.Connection) -> bool:
    return connection.scalar(sa.select(_column.name).limit(1)) is not None


def agents_needed(connection: sa.Connection) -> list[tuple[Key, str]]:
    """Of all tenants' schedules that the API made and that are not paused. The store need not be migrated."""
    if not sa.inspect(connection).has_table(schedules.name):
        return []
    query = sa.select(_column.tenant, _column.name, _column.record).filter_by(from_config=False)
    rows = connection.execute(query.where(_column.due_ms.is_not(None)).order_by(_column.tenant, _column.name))
    return [
        ((tenant, name), StoredSchedule.FromString(record).schedule.agent) for tenant, name, record in rows
    ]


def earlier_turns(connection: sa.Connection, record: StoredSchedule) -> rules.Earlier:
    last = record.last_submitted
    if not (last.turn_id and (stored := reads.load(connection, [last.session_id])[0].get(last.session_id))):
        return rules.Earlier(rules.Status(0), "")
    turn = stored.state.turn
    has_failed = (turn.status, turn.trigger.schedule) == (TURN_STATUS_FAILED, record.schedule.name)
    return rules.Earlier(_status(connection, stored.state, last.turn_id), turn.turn_id if has_failed else "")


def turn_statuses(connection: sa.Connection, firings: Sequence[Firing]) -> list[rules.Status]:
    """Of each one's turn, if it has one and its session is still there."""
    found, _ = reads.load(connection, {firing.session_id for firing in firings if firing.turn_id})
    return [
        _status(connection, stored.state, firing.turn_id)
        if (stored := found.get(firing.session_id))
        else rules.Status(0)
        for firing in firings
    ]


def _status(connection: sa.Connection, state: State, turn_id: str) -> rules.Status:
    turn = views.live_turn(state, turn_id) or reads.ended_turn(connection, state.session_id, turn_id)
    return turn.status if turn else rules.Status(0)
