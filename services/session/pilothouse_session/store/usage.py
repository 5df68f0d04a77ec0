"""What model requests used, added up by the time, user, agent and model. It outlives their sessions.

Each request counts once at every level. A query takes the middle of its range from the coarsest level that
fits, and only the ends from finer ones, so it is exact to the millisecond and reads few rows.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from pilothouse._server.database import transaction
from pilothouse_session.core import queries
from pilothouse_session.core.search_fold import SearchFold
from pilothouse_session.store.json_rows import given, run
from pilothouse_session.store.tables import USAGE_SUMS, usage_totals

DAY_MS = 86_400_000
END_OF_TIME = 2**50


class Level(NamedTuple):
    number: int
    span_ms: int
    has_users: bool


_REQUEST = Level(0, 1, has_users=True)
_MINUTE = Level(1, 60_000, has_users=False)
_DAY = Level(2, DAY_MS, has_users=False)
_USER_DAY = Level(3, DAY_MS, has_users=True)
_USER_EVER = Level(4, END_OF_TIME, has_users=True)
_LEVELS = (_REQUEST, _MINUTE, _DAY, _USER_DAY, _USER_EVER)

_KEY = {column.name: column.type.python_type for column in usage_totals.primary_key}
_GROUPS = {"user": "user_id", "agent": "agent", "model": "model", "day": f"start_ms / {DAY_MS}"}
GROUPS = tuple(_GROUPS)

# A row's primary key, and its USAGE_SUMS.
_Rows = dict[tuple[str | int, ...], Sequence[float]]


def add(connection: sa.Connection, folds: Iterable[SearchFold]) -> None:
    rows: _Rows = {}
    for fold in folds:
        tenant, state = queries.tenant(fold.state), fold.state
        for time_ms, model, used in fold.uses:
            amounts = [1.0, *(float(getattr(used, name)) for name in USAGE_SUMS[1:])]
            amounts = [amount if math.isfinite(amount) else 0 for amount in amounts]
            for level in _LEVELS:
                user, start_ms = state.user if level.has_users else "", time_ms - time_ms % level.span_ms
                key = (tenant, level.number, user, start_ms, state.agent, model.replace("\0", ""))
                rows[key] = list(map(operator.add, rows[key], amounts)) if key in rows else amounts
    _add_rows(connection, rows)


def _add_rows(connection: sa.Connection, rows: _Rows) -> None:
    if rows:
        source = given(connection, **_KEY, **dict.fromkeys(USAGE_SUMS, float))
        sums = ", ".join(f"{name} = usage_totals.{name} + excluded.{name}" for name in USAGE_SUMS)
        statement = (
            f"INSERT INTO usage_totals SELECT * FROM {source} WHERE true"
            f" ON CONFLICT ({', '.join(_KEY)}) DO UPDATE SET {sums}"
        )
        # In one order, so that two replicas cannot deadlock.
        run(connection, statement, [(*key, *rows[key]) for key in sorted(rows)])


def remove_name(connection: sa.Connection, tenant: str, user: str, limit: int) -> int:
    """Gives some of a user's rows to no user, and says how many."""
    columns, key = usage_totals.c, usage_totals.primary_key.columns
    levels = [level.number for level in _LEVELS if level.has_users]
    theirs = sa.select(*key).where(
        columns.tenant == tenant, columns.level.in_(levels), columns.user_id == user
    )
    with transaction(connection):
        removal = usage_totals.delete().where(sa.tuple_(*key).in_(theirs.limit(limit)))
        rows = connection.execute(removal.returning(*columns)).all()
        nameless: _Rows = {
            (tenant, row.level, "", row.start_ms, row.agent, row.model): row[len(_KEY) :] for row in rows
        }
        _add_rows(connection, nameless)
    return len(rows)


@dataclass(frozen=True, slots=True)
class Query:
    tenant: str
    group_by: str
    since_ms: int
    until_ms: int
    user: str
    agent: str


class Group(NamedTuple):
    # For a day, its number.
    key: str | int
    # Groups are in the order of this and then the key: minus their tokens, or 0 for a day.
    rank: float
    sums: Sequence[float]


def total(connection: sa.Connection, query: Query) -> Sequence[float]:
    source, values = _source(query, [_USER_EVER, _USER_DAY] if query.user else [_DAY, _MINUTE], USAGE_SUMS)
    sums = ", ".join(f"coalesce(sum({name}), 0)" for name in USAGE_SUMS)
    return tuple(run(connection, f"SELECT {sums} FROM {source}", **values).one())


def groups(connection: sa.Connection, query: Query, after: Group | None, limit: int) -> list[Group]:
    if query.user or query.group_by == "user":
        levels = [_USER_DAY] if query.group_by == "day" else [_USER_EVER, _USER_DAY]
    else:
        levels = [_DAY, _MINUTE]
    source, values = _source(query, levels, USAGE_SUMS)
    rank = "0" if query.group_by == "day" else "-sum(input_tokens + output_tokens)"
    sums = ", ".join(f"sum({name})" for name in USAGE_SUMS)
    having = f"HAVING ({rank}, name) > (:rank, :name)" if after else ""
    statement = (
        f"SELECT name, {rank}, {sums} FROM {source} GROUP BY name {having} ORDER BY 2, 1 LIMIT {limit}"
    )
    rows = run(connection, statement, rank=after and after.rank, name=after and after.key, **values)
    return [Group(key, rank, sums) for key, rank, *sums in rows]


def _source(
    query: Query, levels: Sequence[Level], columns: Sequence[str]
) -> tuple[str, dict[str, str | int]]:
    """For a FROM clause: the rows that cover the query's range, each with its group as `name`."""
    values: dict[str, str | int] = {"tenant": query.tenant, "user": query.user, "agent": query.agent}
    parts = []
    for n, (level, since_ms, until_ms) in enumerate(_cover(levels, query.since_ms, query.until_ms)):
        values |= {f"since_{n}": since_ms, f"until_{n}": until_ms}
        parts.append(
            f"SELECT {_GROUPS[query.group_by]} AS name, {', '.join(columns)} FROM usage_totals"
            f" WHERE tenant = :tenant AND level = {level.number}"
            + f" AND start_ms >= :since_{n} AND start_ms < :until_{n}" * (level is not _USER_EVER)
            + " AND user_id = :user" * bool(query.user or not level.has_users)
            + " AND agent = :agent" * bool(query.agent)
        )
    return f"({' UNION ALL '.join(parts)}) AS covering", values


def _cover(levels: Sequence[Level], since_ms: int, until_ms: int) -> Iterator[tuple[Level, int, int]]:
    """`levels` has the coarsest first. Single requests make up the rest."""
    if not levels:
        yield _REQUEST, since_ms, until_ms
        return
    level, *finer = levels
    first, last = since_ms + -since_ms % level.span_ms, until_ms - until_ms % level.span_ms
    if first >= last:
        yield from _cover(finer, since_ms, until_ms)
        return
    yield level, first, last
    for start, end in ((since_ms, first), (last, until_ms)):
        if start < end:
            yield from _cover(finer, start, end)
