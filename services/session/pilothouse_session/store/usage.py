"""What model requests used, added up by the time, user, agent and model. It outlives their sessions.

Each request counts once at every level. A query takes the middle of its range from the coarsest level that
fits, and only the ends from finer ones, so it is exact to the millisecond and reads few rows.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import sqlalchemy as sa

from pilothouse._server.database import transaction
from pilothouse_session.core import queries
from pilothouse_session.core.search_fold import SearchFold
from pilothouse_session.store.json_rows import given, is_postgres, run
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
_SUMS = ", ".join(USAGE_SUMS)
_SUMMED = ", ".join(f"coalesce(sum({name}), 0)" for name in USAGE_SUMS)
_TOKENS = "input_tokens + output_tokens"
_MUCH = 0.2

_Values = dict[str, str | int]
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
    parts, values = _parts(query, [_USER_EVER, _USER_DAY] if query.user else [_DAY, _MINUTE])
    return tuple(run(connection, f"SELECT {_SUMMED} FROM {_union(parts, _SUMS)}", **values).one())


def groups(connection: sa.Connection, query: Query, after: Group | None, limit: int) -> list[Group]:
    if query.group_by == "user" and not query.user:
        return _users(connection, query, after, limit)
    levels = [_DAY, _MINUTE]
    if query.user:
        levels = [_USER_DAY] if query.group_by == "day" else [_USER_EVER, _USER_DAY]
    parts, values = _parts(query, levels)
    source = _union(parts, f"{_GROUPS[query.group_by]} AS name, {_SUMS}")
    rank = "0" if query.group_by == "day" else f"-sum({_TOKENS})"
    return _ranked(connection, f"SELECT name, {rank}, {_SUMMED} FROM {source}", rank, after, limit, values)


def _users(connection: sa.Connection, query: Query, after: Group | None, limit: int) -> list[Group]:
    """There may be very many, so they are ranked by one sum, and only a page of them gets the others."""
    parts, values = _parts(query, [_USER_EVER, _USER_DAY])
    names = f"SELECT name FROM {given(connection, name=str)}"
    if is_postgres(connection):
        source, named = _union(parts, f"user_id AS name, {_TOKENS} AS tokens"), f"= ANY (ARRAY({names}))"
    else:
        source, named = _tokens_on_sqlite(connection, query, parts), f"IN ({names})"
    select = f"SELECT name, -sum(tokens) FROM {source}"
    ranked = _ranked(connection, select, "-sum(tokens)", after, limit, values)
    source = _union([(level, f"{rows} AND user_id {named}") for level, rows in parts], f"user_id, {_SUMS}")
    statement = f"SELECT user_id, {_SUMMED} FROM {source} GROUP BY user_id"
    sums = {user: sums for user, *sums in run(connection, statement, (row[:1] for row in ranked), **values)}
    return [group._replace(sums=sums[group.key]) for group in ranked if group.key in sums]


def _tokens_on_sqlite(connection: sa.Connection, query: Query, parts: Iterable[tuple[Level, str]]) -> str:
    """It groups by sorting. So much of a level is quicker to read whole, by user, than to find by time."""
    in_range = total(connection, replace(query, agent=""))[0]
    ever = total(connection, replace(query, agent="", since_ms=0, until_ms=END_OF_TIME))[0]
    selects = []
    for level, rows in parts:
        # A unary plus keeps a column from choosing the index.
        if level is _USER_EVER or (level is _USER_DAY and in_range > ever * _MUCH):
            user, rows = "user_id", rows.replace("start_ms", "+start_ms")
        else:
            user = "+user_id"
        selects.append(f"SELECT {user} AS name, sum({_TOKENS}) AS tokens {rows} GROUP BY 1")
    return f"({' UNION ALL '.join(selects)})"


def _ranked(
    connection: sa.Connection, select: str, rank: str, after: Group | None, limit: int, values: _Values
) -> list[Group]:
    having = f"HAVING ({rank}, name) > (:rank, :name)" if after else ""
    statement = f"{select} GROUP BY name {having} ORDER BY 2, 1 LIMIT {limit}"
    rows = run(connection, statement, rank=after and after.rank, name=after and after.key, **values)
    return [Group(key, rank, sums) for key, rank, *sums in rows]


def _parts(query: Query, levels: Sequence[Level]) -> tuple[list[tuple[Level, str]], _Values]:
    """The FROM and WHERE clauses that together cover the query's range, and their values."""
    values: _Values = {"tenant": query.tenant, "user": query.user, "agent": query.agent}
    parts = []
    for n, (level, since_ms, until_ms) in enumerate(_cover(levels, query.since_ms, query.until_ms)):
        values |= {f"since_{n}": since_ms, f"until_{n}": until_ms}
        rows = f"FROM usage_totals WHERE tenant = :tenant AND level = {level.number}"
        if level is not _USER_EVER:
            rows += f" AND start_ms >= :since_{n} AND start_ms < :until_{n}"
        if query.user or not level.has_users:
            rows += " AND user_id = :user"
        parts.append((level, f"{rows} AND agent = :agent" if query.agent else rows))
    return parts, values


def _union(parts: Iterable[tuple[Level, str]], columns: str) -> str:
    return f"({' UNION ALL '.join(f'SELECT {columns} {rows}' for _, rows in parts)}) AS covering"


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
