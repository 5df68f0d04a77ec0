"""The text that can be searched, in each store's full-text index, and the queue of logs to read for it.

A commit adds a row to the queue. One transaction later stores what was found in the log up to there, moves
the session's cursor and takes the row off. So nothing is lost in a crash, or counted by two replicas.
"""

import logging
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from pilothouse._common.limits import KIB
from pilothouse._server.database import transaction
from pilothouse.v1.events_pb2 import EventBatch
from pilothouse_session.core import search_terms
from pilothouse_session.core.search_fold import SearchFold
from pilothouse_session.store import usage
from pilothouse_session.store.json_rows import given, is_postgres, run, words
from pilothouse_session.store.tables import events_in, search_cursors, search_queue, search_texts, sessions
from pilothouse_session.v1.state_pb2 import State

log = logging.getLogger(__name__)

# What one read takes, and so how long its transaction keeps SQLite's other writes waiting.
_COMMITS = 128
_BYTES = 256 * KIB
_DELETED_AT_ONCE = 500

_IDS: sa.BindParameter[list[str]] = sa.bindparam("ids", expanding=True)
_QUEUED = (
    sa.select(search_queue.c.session_id, sa.func.max(search_queue.c.seq))
    .group_by(search_queue.c.session_id)
    .order_by(search_queue.c.session_id.desc())
    .limit(sa.bindparam("limit"))
)
_QUEUED_OF_TENANT = _QUEUED.where(search_queue.c.tenant == sa.bindparam("tenant"))
_QUEUED_AMONG = _QUEUED.where(search_queue.c.session_id.in_(_IDS))


def _of_cursor(column: str, session_id: sa.ColumnElement[str]) -> sa.ScalarSelect[object]:
    return (
        sa.select(search_cursors.c[column]).where(search_cursors.c.session_id == session_id).scalar_subquery()
    )


_CURSORS = sa.select(sessions.c.state, *(_of_cursor(name, sessions.c.id) for name in ("seq", "fold"))).where(
    sessions.c.id.in_(_IDS)
)
# In one order, so that two replicas cannot deadlock.
_LOCK = (
    sa.select(search_queue.c.session_id)
    .where(search_queue.c.session_id.in_(_IDS))
    .order_by(*search_queue.primary_key)
    .with_for_update()
)
_DEQUEUE = search_queue.delete().where(
    search_queue.c.session_id.in_(_IDS), search_queue.c.seq <= _of_cursor("seq", search_queue.c.session_id)
)


class TextRow(NamedTuple):
    session_id: str
    seq: int
    piece: int
    last_seq: int
    internal: int
    terms: str


class Recent(NamedTuple):
    """Events that this replica has just committed, and so need not read: all from `after` to `seq`."""

    after: int
    seq: int
    batch: bytes


@dataclass(slots=True)
class Progress:
    """One session's part of a pass."""

    fold: SearchFold
    # The stored cursor, or -1 if there is none.
    after: int
    # The columns `last_seq` and `events` of the commits that follow it.
    commits: list[tuple[int, bytes]] = field(default_factory=list)
    recent: Recent | None = None
    rows: list[TextRow] = field(default_factory=list)

    @property
    def session_id(self) -> str:
        return self.fold.state.session_id

    def read_commits(self) -> None:
        for event in EventBatch.FromString(self.recent.batch).events if self.recent else ():
            self.fold.apply(event)
        for last_seq, stored in self.commits:
            try:
                for event in events_in([stored]):
                    self.fold.apply(event)
            except Exception:
                # One damaged row must not stop every search, or the deletion of its session.
                log.exception("could not index the log of %s up to %d", self.session_id, last_seq)
            self.fold.seq = last_seq
        self.commits = []


def queued(connection: sa.Connection, tenant: str | None, limit: int) -> dict[str, int]:
    """The newest sessions that have something to index, each with the seq to reach."""
    query = _QUEUED if tenant is None else _QUEUED_OF_TENANT
    return {row[0]: row[1] for row in connection.execute(query, {"tenant": tenant, "limit": limit})}


def queued_among(connection: sa.Connection, ids: Sequence[str]) -> dict[str, int]:
    return {row[0]: row[1] for row in connection.execute(_QUEUED_AMONG, {"ids": ids, "limit": len(ids)})}


def load(
    connection: sa.Connection, targets: Mapping[str, int], recent: Mapping[str, Recent]
) -> list[Progress]:
    """The cursors of those sessions that exist, and the first few commits from there to their targets."""
    found = _cursors(connection, targets)
    for each in found:
        known = recent.get(each.session_id)
        if known and known.after == each.fold.seq and known.seq >= targets[each.session_id]:
            each.recent = known
    if unknown := [each for each in found if not each.recent]:
        _read_logs(connection, unknown, targets)
    return found


def _cursors(connection: sa.Connection, ids: Iterable[str]) -> list[Progress]:
    return [
        Progress(SearchFold(State.FromString(state), seq or 0, saved), -1 if seq is None else seq)
        for state, seq, saved in connection.execute(_CURSORS, {"ids": list(ids)})
    ]


def _read_logs(connection: sa.Connection, found: Sequence[Progress], targets: Mapping[str, int]) -> None:
    following = (
        "FROM commits WHERE session_id = given.id AND last_seq > given.seen AND last_seq <= given.target"
        f" ORDER BY last_seq LIMIT {_COMMITS}"
    )
    joined = (
        f"LATERAL (SELECT session_id, last_seq, size {following}) AS c"
        if is_postgres(connection)
        else f"commits AS c ON c.rowid IN (SELECT rowid {following})"
    )
    query = (
        "SELECT session_id, last_seq, (SELECT events FROM commits WHERE session_id = s.session_id"
        " AND last_seq = s.last_seq) FROM (SELECT c.session_id, c.last_seq,"
        " sum(c.size) OVER (ORDER BY c.session_id, c.last_seq) - c.size AS earlier"
        f" FROM {given(connection, id=str, seen=int, target=int)} CROSS JOIN {joined}) AS s"
        f" WHERE earlier < {_BYTES} ORDER BY session_id, last_seq"
    )
    by_id = {each.session_id: each for each in found}
    ranges = [(session_id, each.fold.seq, targets[session_id]) for session_id, each in by_id.items()]
    for session_id, last_seq, events in run(connection, query, ranges):
        by_id[session_id].commits.append((last_seq, events))


def store(connection: sa.Connection, passes: Sequence[Progress]) -> Sequence[Progress]:
    """Returns those stored, which leaves out any that another replica has indexed or deleted meanwhile."""
    with transaction(connection):
        present = set(connection.scalars(_LOCK, {"ids": [each.session_id for each in passes]}))
        won = _move_cursors(connection, [each for each in passes if each.session_id in present])
        passes = [each for each in passes if each.session_id in won]
        connection.execute(_DEQUEUE, {"ids": list(present)})
        add_texts(connection, [row for each in passes for row in each.rows])
        for each in passes:
            if removed := each.fold.removed_seqs:
                of_session = search_texts.c.session_id == each.session_id
                _delete_texts(connection, of_session & search_texts.c.seq.in_(removed))
        usage.add(connection, (each.fold for each in passes))
    return passes


def _move_cursors(connection: sa.Connection, passes: Sequence[Progress]) -> set[str]:
    source = given(connection, id=str, seen=int, seq=int, fold=str)
    statement = (
        f"INSERT INTO search_cursors SELECT id, seq, fold FROM {source}"
        " WHERE seen = coalesce((SELECT seq FROM search_cursors WHERE session_id = given.id), -1)"
        " ON CONFLICT (session_id) DO UPDATE SET seq = excluded.seq, fold = excluded.fold"
        " RETURNING session_id"
    )
    rows = [(each.session_id, each.after, each.fold.seq, each.fold.save()) for each in passes]
    return set(run(connection, statement, rows).scalars())


def forget(connection: sa.Connection, ids: Sequence[str]) -> None:
    """For the transaction that deletes these sessions, before it does. Their usage is counted first."""
    if behind := list(set(connection.scalars(_LOCK, {"ids": ids}))):
        found = _cursors(connection, behind)
        targets = queued_among(connection, behind)
        while left := [each for each in found if each.fold.seq < targets[each.session_id]]:
            _read_logs(connection, left, targets)
            if not any(each.commits for each in left):
                break
            for each in left:
                each.read_commits()
                each.fold.texts.clear()
        usage.add(connection, (each.fold for each in found))
    _delete_texts(connection, search_texts.c.session_id.in_(ids))
    for table in (search_queue, search_cursors):
        connection.execute(table.delete().where(table.c.session_id.in_(ids)))


# The full-text index. On PostgreSQL it follows the table by itself.


def add_texts(connection: sa.Connection, rows: Sequence[TextRow]) -> None:
    if not rows:
        return
    numbered: Sequence[tuple[TextRow, int | None]] = [(row, None) for row in rows]
    if not is_postgres(connection):
        last = run(connection, "SELECT max(fts_row) FROM search_texts WHERE fts_row IS NOT NULL").scalar()
        numbered = [(row, number) for number, row in enumerate(rows, (last or 0) + 1)]
        source = given(connection, number=int, checksums=str)
        indexed = [(number, _checksums(row.terms.split())) for row, number in numbered]
        run(connection, f"INSERT INTO search_fts (rowid, checksums) SELECT * FROM {source}", indexed)
    columns = {**TextRow.__annotations__, "fts_row": int}
    statement = (
        f"INSERT INTO search_texts ({', '.join(columns)}) SELECT * FROM {given(connection, **columns)}"
    )
    run(connection, statement, [(*row, number) for row, number in numbered])


def _delete_texts(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    if not is_postgres(connection):
        source = given(connection, number=int, checksums=str)
        statement = f"INSERT INTO search_fts (search_fts, rowid, checksums) SELECT 'delete', * FROM {source}"
        stored = connection.execute(sa.select(search_texts.c.fts_row, search_texts.c.terms).where(which))
        for rows in stored.partitions(_DELETED_AT_ONCE):
            run(connection, statement, sorted((number, _checksums(terms.split())) for number, terms in rows))
    connection.execute(search_texts.delete().where(which))


def _checksums(terms: Iterable[str]) -> str:
    """FTS5 gets these in place of the terms, since its pages keep those of a deleted row until they merge.

    It cannot be made to merge at each delete: before SQLite 3.41, a thousand such merges corrupt the index.
    """
    return " ".join([str(zlib.crc32(term.encode()) >> 8) for term in set(terms)])


class Match(NamedTuple):
    seq: int
    piece: int
    last_seq: int


@dataclass(frozen=True, slots=True)
class HasPhrase:
    """A condition of a listing."""

    phrase: str
    include_internal: bool

    def among(self, connection: sa.Connection, ids: Collection[str]) -> set[str]:
        query = f"SELECT ({self._first(connection, 'session_id')}) AS word FROM {given(connection, id=str)}"
        return set(words(connection, query, zip(ids), phrase=self.phrase))

    def candidates(self, connection: sa.Connection) -> set[str]:
        terms = search_terms.lookup_terms(self.phrase)
        if is_postgres(connection):
            sought = " & ".join(f"'{term}'" for term in terms)
            source = "search_texts WHERE array_to_tsvector(string_to_array(btrim(terms), ' '))"
            source += " @@ CAST(:sought AS tsquery)"
        else:
            sought = _checksums(terms)
            source = "search_fts CROSS JOIN search_texts ON fts_row = search_fts.rowid"
            source += " WHERE search_fts MATCH :sought"
        # Neither index knows the order of the terms.
        in_order = f" AND {self._condition(connection)}" if len(terms) > 1 else ""
        query = f"SELECT session_id AS word FROM {source}{in_order}"
        return set(words(connection, query, sought=sought, phrase=self.phrase))

    def first_matches(self, connection: sa.Connection, ids: Collection[str]) -> dict[str, Match]:
        place = self._first(connection, "session_id || '/' || seq || '/' || piece || '/' || last_seq")
        query = f"SELECT ({place}) AS word FROM {given(connection, id=str)}"
        found = (each.split("/") for each in words(connection, query, zip(ids), phrase=self.phrase))
        return {session_id: Match(*map(int, numbers)) for session_id, *numbers in found}

    def _first(self, connection: sa.Connection, column: str) -> str:
        return (
            f"SELECT {column} FROM search_texts WHERE session_id = given.id AND {self._condition(connection)}"
            " ORDER BY seq, piece LIMIT 1"
        )

    def _condition(self, connection: sa.Connection) -> str:
        contains = f"{'strpos' if is_postgres(connection) else 'instr'}(terms, :phrase) > 0"
        return contains if self.include_internal else f"internal = 0 AND {contains}"


def commits_at(connection: sa.Connection, places: Iterable[tuple[str, int]]) -> dict[str, bytes]:
    """By session, the column `events` of the commit that has a seq."""
    query = (
        "SELECT id, (SELECT events FROM commits WHERE session_id = given.id AND last_seq >= given.seq"
        f" ORDER BY last_seq LIMIT 1) FROM {given(connection, id=str, seq=int)}"
    )
    return {session_id: events for session_id, events in run(connection, query, places) if events}
