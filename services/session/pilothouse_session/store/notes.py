"""The notes about users, and their versions. `notes` has the latest version of each that is not deleted."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from pilothouse._common.ids import mint
from pilothouse._common.limits import MAX_NOTES
from pilothouse._server.database import transaction
from pilothouse.errors import Refused, unavailable
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE, REFUSAL_REASON_UNKNOWN_NOTE
from pilothouse.v1.notes_pb2 import Note
from pilothouse_session.core.refusals import key_conflict, unknown_session
from pilothouse_session.core.search_terms import phrase_of
from pilothouse_session.store import deletion
from pilothouse_session.store.json_rows import given, is_postgres, run, words
from pilothouse_session.store.tables import note_versions, notes, sessions

_SHARED = ("tenant", "id", "user_id", "version", "written_ms", "session_id", "changed_by", "text")
_NEWEST_FIRST = (notes.c.written_ms.desc(), notes.c.id.desc())
_UPSERT = (
    f"INSERT INTO notes ({', '.join(_SHARED)}, digest, terms, encoder, vector)"
    f" VALUES ({', '.join(f':{name}' for name in _SHARED)}, :digest, :terms, '', '')"
    " ON CONFLICT (tenant, id) DO UPDATE SET "
    + ", ".join(
        f"{name} = excluded.{name}" for name in (*_SHARED[3:], "digest", "terms", "encoder", "vector")
    )
)


@dataclass(frozen=True, slots=True)
class Writer:
    """Who changes a user's notes: a session's agent, or else a person."""

    tenant: str
    user: str
    now_ms: int
    session_id: str = ""
    name: str = ""
    # A repeat with the same key changes nothing.
    key: str = ""


class Unembedded(NamedTuple):
    tenant: str
    id: str
    version: int
    text: bytes


class Candidates(NamedTuple):
    """All of a user's notes, the newest first."""

    ids: Sequence[str]
    lengths: Sequence[int]
    # A 1 or a 0 for each phrase that is sought.
    matches: Sequence[str]
    encoders: Sequence[str]
    vectors: Sequence[str]


def unknown_note(note_id: str) -> Refused:
    return Refused(
        REFUSAL_REASON_UNKNOWN_NOTE, f"there is no note {note_id[:40]!r}", "search the notes for its id"
    )


# Changes.


def add(connection: sa.Connection, writer: Writer, text: str) -> Note:
    with _writing(connection, writer):
        if repeated := _repeated(connection, writer, text):
            return repeated
        same = sa.select(notes.c.id, notes.c.version).filter_by(digest=_digest(writer, text))
        if found := connection.execute(same.filter_by(**_owner(writer)).limit(1)).first():
            return _write(connection, writer, found.id, found.version + 1, text)
        if count(connection, writer.tenant, writer.user) >= MAX_NOTES:
            raise Refused(
                REFUSAL_REASON_TOO_LARGE,
                f"the user has {MAX_NOTES} notes, which is the limit",
                "delete one that is out of date",
            )
        return _write(connection, writer, mint("note"), 1, text)


def correct(connection: sa.Connection, writer: Writer, note_id: str, text: str) -> Note:
    with _writing(connection, writer):
        if repeated := _repeated(connection, writer, text):
            if repeated.note_id != note_id:
                raise key_conflict()
            return repeated
        version = connection.scalar(sa.select(notes.c.version).filter_by(id=note_id, **_owner(writer)))
        if version is None:
            raise unknown_note(note_id)
        return _write(connection, writer, note_id, version + 1, text)


def delete(connection: sa.Connection, writer: Writer, note_id: str) -> None:
    """The versions stay without their text, so that a repeated write does not bring the note back."""
    with _writing(connection, writer):
        if user_of(connection, writer.tenant, note_id) != writer.user:
            raise unknown_note(note_id)
        own = {"tenant": writer.tenant, "id": note_id}
        if version := connection.scalar(notes.delete().filter_by(**own).returning(notes.c.version)):
            connection.execute(note_versions.update().filter_by(**own).values(text=b""))
            row = _row(writer, note_id, version + 1, writer.now_ms, "")
            connection.execute(note_versions.insert().values(**row, deleted=True))


@contextmanager
def _writing(connection: sa.Connection, writer: Writer) -> Iterator[None]:
    """Nothing is written behind a user's deletion, as by the tool of a turn that it has cancelled."""
    with transaction(connection):
        deletion.lock_user(connection, writer.tenant, writer.user)
        if writer.session_id and not connection.scalar(
            sa.select(sessions.c.id).filter_by(id=writer.session_id)
        ):
            raise unknown_session(writer.session_id)
        if deletion.is_deleting_user(connection, writer.tenant, writer.user):
            raise unavailable("this user is being deleted", "try again when that is done")
        yield


def _repeated(connection: sa.Connection, writer: Writer, text: str) -> Note | None:
    query = sa.select(note_versions).filter_by(key=writer.key, **_owner(writer))
    if not (writer.key and (row := connection.execute(query).first())):
        return None
    if row.text not in (b"", text.encode()):
        raise key_conflict()
    return _note(row._asdict())


def _write(connection: sa.Connection, writer: Writer, note_id: str, version: int, text: str) -> Note:
    # So that a user's notes keep their order within a millisecond, and whatever the replicas' clocks say.
    last_ms = connection.scalar(sa.select(sa.func.max(notes.c.written_ms)).filter_by(**_owner(writer)))
    row = _row(writer, note_id, version, max(writer.now_ms, (last_ms or 0) + 1), text)
    connection.execute(note_versions.insert().values(**row, key=writer.key or None, deleted=False))
    run(connection, _UPSERT, **row, digest=_digest(writer, text), terms=phrase_of(text))
    return _note(row)


def _owner(writer: Writer) -> dict[str, str]:
    return {"tenant": writer.tenant, "user_id": writer.user}


def _digest(writer: Writer, text: str) -> str:
    """Case and other punctuation count, as they may in a code or an amount."""
    plain = " ".join(text.split()).removesuffix(".")
    return hashlib.sha256(f"{writer.tenant}/{writer.user}\n{plain}".encode()).hexdigest()[:32]


def _row(writer: Writer, note_id: str, version: int, written_ms: int, text: str) -> dict[str, Any]:
    values = (note_id, writer.user, version, written_ms, writer.session_id, writer.name, text.encode())
    return dict(zip(_SHARED, (writer.tenant, *values), strict=True))


def _note(row: dict[str, Any]) -> Note:
    note = Note(note_id=row["id"], user=row["user_id"], text=row["text"].decode(), version=row["version"])
    note.session_id, note.changed_by, note.deleted = (
        row["session_id"],
        row["changed_by"],
        row.get("deleted", False),
    )
    note.update_time.FromMilliseconds(row["written_ms"])
    return note


# Reads.


def user_of(connection: sa.Connection, tenant: str, note_id: str) -> str | None:
    """Also of a deleted note."""
    query = sa.select(note_versions.c.user_id).filter_by(tenant=tenant, id=note_id, version=1)
    user: str | None = connection.scalar(query)
    return user


def count(connection: sa.Connection, tenant: str, user: str) -> int:
    query = sa.select(sa.func.count()).select_from(notes).filter_by(tenant=tenant, user_id=user)
    return connection.scalar(query) or 0


def newest(
    connection: sa.Connection,
    tenant: str,
    user: str,
    limit: int,
    *,
    before: tuple[int, str] | None = None,
    not_by_session: str = "",
) -> list[Note]:
    """Of every user, if none is named."""
    query = sa.select(*notes.c[_SHARED]).filter_by(tenant=tenant)
    if user:
        query = query.filter_by(user_id=user)
    if before:
        query = query.where(sa.tuple_(notes.c.written_ms, notes.c.id) < before)
    if not_by_session:
        query = query.where(notes.c.session_id != not_by_session)
    return [_note(row._asdict()) for row in connection.execute(query.order_by(*_NEWEST_FIRST).limit(limit))]


def by_ids(connection: sa.Connection, tenant: str, ids: Sequence[str]) -> list[Note]:
    """In that order, less any that has been deleted."""
    query = sa.select(*notes.c[_SHARED]).where(notes.c.tenant == tenant, notes.c.id.in_(ids))
    found = {row.id: _note(row._asdict()) for row in connection.execute(query)}
    return [found[each] for each in ids if each in found]


def versions(connection: sa.Connection, tenant: str, note_id: str, before: int, limit: int) -> list[Note]:
    query = sa.select(note_versions).filter_by(tenant=tenant, id=note_id)
    if before:
        query = query.where(note_versions.c.version < before)
    rows = connection.execute(query.order_by(note_versions.c.version.desc()).limit(limit))
    return [_note(row._asdict()) for row in rows]


def candidates(connection: sa.Connection, tenant: str, user: str, sought: Sequence[str]) -> Candidates | None:
    """A search reads every note of one user for its vector, so an index of the terms would save nothing."""
    position = "strpos" if is_postgres(connection) else "instr"
    phrases = {f"phrase{number}": phrase for number, phrase in enumerate(sought)}
    matches = "".join(f" || CASE WHEN {position}(terms, :{key}) > 0 THEN '1' ELSE '0' END" for key in phrases)
    query = (
        f"SELECT written_ms || ',' || id || ',' || length(terms) || ','{matches} || ',' || encoder || ','"
        " || vector AS word FROM notes WHERE tenant = :tenant AND user_id = :user"
    )
    rows = [word.split(",") for word in words(connection, query, (), tenant=tenant, user=user, **phrases)]
    if not rows:
        return None
    _, ids, lengths, *others = zip(*sorted(rows, key=lambda row: -int(row[0])), strict=True)
    return Candidates(ids, list(map(int, lengths)), *others)


# Vectors. A note whose `encoder` is empty waits for one.


def unembedded(connection: sa.Connection, limit: int) -> list[Unembedded]:
    query = sa.select(*notes.c[Unembedded._fields]).where(sa.text("encoder = ''"))
    return [Unembedded(*row) for row in connection.execute(query.order_by(notes.c.written_ms).limit(limit))]


def set_vectors(
    connection: sa.Connection, embedded: Sequence[Unembedded], encoder: str, vectors: Sequence[str]
) -> None:
    """A note that has changed meanwhile goes on waiting."""
    statement = (
        "UPDATE notes SET encoder = :encoder, vector = given.vector"
        f" FROM {given(connection, tenant=str, id=str, version=int, vector=str)}"
        " WHERE notes.tenant = given.tenant AND notes.id = given.id AND notes.version = given.version"
    )
    rows = [(*note[:3], vector) for note, vector in zip(embedded, vectors, strict=True)]
    run(connection, statement, rows, encoder=encoder)


def drop_other_vectors(connection: sa.Connection, tenant: str, user: str, encoder: str) -> None:
    other = notes.update().filter_by(tenant=tenant, user_id=user).where(notes.c.encoder.not_in(["", encoder]))
    connection.execute(other.values(encoder="", vector=""))
