"""Finds a page of sessions by their columns, their metadata and their text.

Walking the sessions in order soon fills a page if many match, and asking an index for every match is quick
if few do. No planner can tell which holds for a word, so this starts to walk, and turns to the index for
whichever condition rejects most of what it meets.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import sqlalchemy as sa

from pilothouse_session.core.queries import Activity
from pilothouse_session.store import reads
from pilothouse_session.store.json_rows import given, is_postgres, run, words
from pilothouse_session.v1.state_pb2 import State

_CHECKED_AT_ONCE = 128
# The walk goes on while one in so many matches.
_WORTH_WALKING = 8
# So many candidates are looked up one by one. For more, it is quicker to pick them out of the walk.
_FEW = 2500
_WALKED_AT_MOST = 32_000
# Added to a time, so that all have one length and sort as text.
_PAD = 10**16


class Place(NamedTuple):
    """In a listing, the greatest comes first. Children are in the order of their ids, with a time of 0."""

    time_ms: int
    session_id: str


@dataclass(frozen=True, slots=True)
class Filters:
    tenant: str
    parent_id: str = ""
    user: str = ""
    agent: str = ""
    status: int = 0
    since_ms: int | None = None
    until_ms: int | None = None
    # A run that is under way is active at this time, though it keeps the place of its start.
    now_ms: int = 0


class Condition(Protocol):
    def among(self, connection: sa.Connection, ids: Collection[str]) -> set[str]:
        """Exactly those that meet it."""

    def candidates(self, connection: sa.Connection) -> set[str]:
        """All sessions that meet it, and perhaps some more."""


@dataclass(frozen=True, slots=True)
class HasMetadata:
    digest: str

    def among(self, connection: sa.Connection, ids: Collection[str]) -> set[str]:
        found = "SELECT session_id FROM session_metadata WHERE session_id = given.id AND digest = :digest"
        query = f"SELECT ({found}) AS word FROM {given(connection, id=str)}"
        return set(words(connection, query, zip(ids), digest=self.digest))

    def candidates(self, connection: sa.Connection) -> set[str]:
        query = "SELECT session_id AS word FROM session_metadata WHERE digest = :digest"
        return set(words(connection, query, digest=self.digest))


def find(
    connection: sa.Connection,
    filters: Filters,
    conditions: Sequence[Condition],
    after: Place | None,
    limit: int,
) -> list[tuple[Place, State | None]]:
    """A state is None if its session was deleted a moment ago."""
    walk = _Walk(connection, filters, after)
    found = _matching(connection, walk, conditions, limit) if conditions else walk.take(limit)
    stored, _ = reads.load(connection, [place.session_id for place in found])
    return [(place, each.state if (each := stored.get(place.session_id)) else None) for place in found]


def _matching(
    connection: sa.Connection, walk: "_Walk", conditions: Sequence[Condition], limit: int
) -> list[Place]:
    found: list[Place] = []
    conditions, unasked = list(conditions), set(conditions)
    size = min(limit, _CHECKED_AT_ONCE)
    while len(found) < limit and (places := walk.take(size)):
        ids: Collection[str] = [place.session_id for place in places]
        kept = {}
        for condition in conditions:
            if ids:
                before, ids = len(ids), condition.among(connection, ids)
                kept[condition] = len(ids) / before
        found += [place for place in places if place.session_id in ids]
        conditions.sort(key=lambda condition: kept.get(condition, 1))
        if len(ids) * _WORTH_WALKING < len(places) and len(found) < limit and not walk.is_nearly_over:
            if strictest := next(
                (each for each in conditions if each in unasked and kept.get(each, 1) < 1), None
            ):
                unasked.remove(strictest)
                walk.keep_only(strictest.candidates(connection))
                continue
            size = _CHECKED_AT_ONCE
    return found[:limit]


class _Walk:
    """The sessions whose columns match, in order. Each is a key: its padded time, and then its id."""

    def __init__(self, connection: sa.Connection, filters: Filters, after: Place | None) -> None:
        self._connection = connection
        self._is_by_id = bool(filters.parent_id)
        self._key = f"'{_PAD}' || id" if self._is_by_id else f"CAST(active_ms + {_PAD} AS text) || id"
        self._where, self._values = _where(connection, filters)
        self._after = after
        self._only: set[str] | None = None
        self._window = 0
        self._ahead: list[str] = []
        self._is_over = False

    @property
    def is_nearly_over(self) -> bool:
        return self._is_over and len(self._ahead) <= _CHECKED_AT_ONCE

    def keep_only(self, ids: set[str]) -> None:
        self._only = ids if self._only is None else self._only & ids
        self._ahead = self._wanted(self._ahead)

    def take(self, count: int) -> list[Place]:
        while len(self._ahead) < count and not self._is_over:
            if self._only is not None and len(self._only) <= _FEW:
                self._look_up(self._only)
            else:
                self._window = (
                    count if self._only is None else min(max(4 * self._window, 1000), _WALKED_AT_MOST)
                )
                self._read_on()
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        return list(map(_place, taken))

    def _read_on(self) -> None:
        order = "id DESC" if self._is_by_id else "active_ms DESC, id DESC"
        query = f"SELECT {self._key} AS word {self._rest()} ORDER BY {order} LIMIT {self._window}"
        keys = words(self._connection, query, **self._values)
        self._ahead += sorted(self._wanted(keys), reverse=True)
        self._is_over = len(keys) < self._window
        if keys:
            self._after = _place(min(keys))

    def _look_up(self, ids: Collection[str]) -> None:
        source = given(self._connection, session_id=str)
        # The fence keeps PostgreSQL from any index but the primary key.
        fence = " OFFSET 0" if is_postgres(self._connection) else ""
        one = f"(SELECT * FROM sessions WHERE id = given.session_id{fence}) AS sessions"
        query = f"SELECT (SELECT {self._key} {self._rest(one)}) AS word FROM {source}"
        self._ahead += sorted(words(self._connection, query, zip(ids), **self._values), reverse=True)
        self._is_over = True

    def _rest(self, table: str = "sessions") -> str:
        if self._after is None:
            return f"FROM {table} WHERE {self._where}"
        self._values |= {"after_ms": self._after.time_ms, "after_id": self._after.session_id}
        later = "id < :after_id" if self._is_by_id else "(active_ms, id) < (:after_ms, :after_id)"
        return f"FROM {table} WHERE {self._where} AND {later}"

    def _wanted(self, keys: list[str]) -> list[str]:
        only = self._only
        return keys if only is None else [key for key in keys if key[_DIGITS:] in only]


_DIGITS = len(str(_PAD))


def _place(key: str) -> Place:
    return Place(int(key[:_DIGITS]) - _PAD, key[_DIGITS:])


def _where(connection: sa.Connection, filters: Filters) -> tuple[str, dict[str, str | int]]:
    equal: dict[str, str | int] = {
        "tenant": filters.tenant,
        "parent": filters.parent_id,
        "user_id": filters.user,
        "agent": filters.agent,
        "status": filters.status,
    }
    values = {column: value for column, value in equal.items() if value}
    terms = [f"{column} = :{column}" for column in values] + ["parent IS NULL"] * (not filters.parent_id)
    leased = f"activity = {Activity.LEASED.value}"
    if (since_ms := filters.since_ms) is not None:
        terms.append("active_ms >= :earliest")
        values["earliest"] = values["since"] = since_ms
        started = run(connection, f"SELECT min(active_ms) FROM sessions WHERE {leased}").scalar()
        if started is not None and started < since_ms <= filters.now_ms:
            terms.append(f"(active_ms >= :since OR {leased})")
            values["earliest"] = started
    if (until_ms := filters.until_ms) is not None:
        terms += ["active_ms < :until"] + [f"NOT {leased}"] * (until_ms < filters.now_ms)
        values["until"] = until_ms
    return " AND ".join(terms), values
