"""The notes about users, and their versions. `notes` has the latest version of each that is not deleted."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from pilothouse._common.identity import forbidden
from pilothouse._common.ids import mint
from pilothouse._common.limits import MAX_NOTES
from pilothouse._server.database import transaction
from pilothouse.errors import Refused, unavailable
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE, REFUSAL_REASON_UNKNOWN_NOTE
from pilothouse.v1.notes_pb2 import Note
from pilothouse_session.core.refusals import key_conflict, unknown_session
from pilothouse_session.core.search_terms import STEM_LETTERS, phrase_of
from pilothouse_session.store import deletion
from pilothouse_session.store.json_rows import given, is_postgres, run, words
from pilothouse_session.store.tables import note_versions, notes, sessions

_COLUMNS = ("tenant", "id", "user_id", "version", "written_ms", "session_id", "changed_by", "shared", "text")
_NEWEST_FIRST = (notes.c.written_ms.desc(), notes.c.id.desc())
_DERIVED = ("digest", "terms", "checksums", "encoder", "vector")
_UPSERT = (
    f"INSERT INTO notes ({', '.join(_COLUMNS + _DERIVED)}, fts_row)"
    f" VALUES ({', '.join(f':{name}' for name in _COLUMNS + _DERIVED)}, :fts_row)"
    " ON CONFLICT (tenant, id) DO UPDATE SET "
    + ", ".join(f"{name} = excluded.{name}" for name in _COLUMNS[3:] + _DERIVED)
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


class Head(NamedTuple):
    """What never changes about a note."""

    user: str
    shared: bool


def unknown_note(note_id: str) -> Refused:
    return Refused(
        REFUSAL_REASON_UNKNOWN_NOTE, f"there is no note {note_id[:40]!r}", "search the notes for its id"
    )


# Changes.


def add(connection: sa.Connection, writer: Writer, text: str, *, shared: bool = True) -> Note:
    with _writing(connection, writer):
        if repeated := _repeated(connection, writer, text):
            if repeated.shared != shared:
                raise key_conflict()
            return repeated
        same = sa.select(notes.c.id, notes.c.version).filter_by(digest=_digest(writer, text), shared=shared)
        if found := connection.execute(same.filter_by(**_owner(writer)).limit(1)).first():
            return _write(connection, writer, found.id, found.version + 1, text, shared=shared)
        if count(connection, writer.tenant, writer.user) >= MAX_NOTES:
            raise Refused(
                REFUSAL_REASON_TOO_LARGE,
                f"the user has {MAX_NOTES} notes, which is the limit",
                "delete one that is out of date",
            )
        return _write(connection, writer, mint("note"), 1, text, shared=shared)


def correct(connection: sa.Connection, writer: Writer, note_id: str, text: str) -> Note:
    with _writing(connection, writer):
        if repeated := _repeated(connection, writer, text):
            if repeated.note_id != note_id:
                raise key_conflict()
            return repeated
        query = sa.select(notes.c.version, notes.c.shared).filter_by(id=note_id, **_owner(writer))
        if not (found := connection.execute(query).first()):
            raise unknown_note(note_id)
        return _write(connection, writer, note_id, found.version + 1, text, shared=found.shared)


def delete(connection: sa.Connection, writer: Writer, note_id: str) -> None:
    """The versions stay without their text, so that a repeated write does not bring the note back."""
    with _writing(connection, writer):
        head = head_of(connection, writer.tenant, note_id)
        if head is None or head.user != writer.user:
            raise unknown_note(note_id)
        if writer.session_id and not head.shared:
            # Or a user could have the agent do what their token may not.
            raise forbidden(
                "the application wrote this note, and only it can delete it",
                "if it is out of date, remember what is true now",
            )
        own = {"tenant": writer.tenant, "id": note_id}
        if version := connection.scalar(notes.delete().filter_by(**own).returning(notes.c.version)):
            connection.execute(note_versions.update().filter_by(**own).values(text=b""))
            row = _row(writer, note_id, version + 1, writer.now_ms, "", shared=head.shared)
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


def _write(
    connection: sa.Connection, writer: Writer, note_id: str, version: int, text: str, *, shared: bool
) -> Note:
    # So that a user's notes keep their order within a millisecond, and whatever the replicas' clocks say.
    # A search also relies on it, to read only what was written since the last one.
    last_ms = connection.scalar(sa.select(sa.func.max(notes.c.written_ms)).filter_by(**_owner(writer)))
    row = _row(writer, note_id, version, max(writer.now_ms, (last_ms or 0) + 1), text, shared=shared)
    connection.execute(note_versions.insert().values(**row, key=writer.key or None, deleted=False))
    terms = phrase_of(text)
    checksums = " ".join(_checksums(writer.tenant, writer.user, terms.split()))
    derived = dict(zip(_DERIVED, (_digest(writer, text), terms, checksums, "", ""), strict=True))
    run(connection, _UPSERT, **row, **derived, fts_row=next_fts_row(connection))
    return _note(row)


def _owner(writer: Writer) -> dict[str, str]:
    return {"tenant": writer.tenant, "user_id": writer.user}


def _digest(writer: Writer, text: str) -> str:
    """Case and other punctuation count, as they may in a code or an amount."""
    plain = " ".join(text.split()).removesuffix(".")
    return hashlib.sha256(f"{writer.tenant}/{writer.user}\n{plain}".encode()).hexdigest()[:32]


def _row(
    writer: Writer, note_id: str, version: int, written_ms: int, text: str, *, shared: bool
) -> dict[str, Any]:
    values = (
        note_id,
        writer.user,
        version,
        written_ms,
        writer.session_id,
        writer.name,
        shared,
        text.encode(),
    )
    return dict(zip(_COLUMNS, (writer.tenant, *values), strict=True))


def _note(row: dict[str, Any]) -> Note:
    note = Note(note_id=row["id"], user=row["user_id"], text=row["text"].decode(), version=row["version"])
    note.session_id, note.changed_by, note.deleted = (
        row["session_id"],
        row["changed_by"],
        row.get("deleted", False),
    )
    note.shared = row["shared"]
    note.update_time.FromMilliseconds(row["written_ms"])
    return note


# Reads.


def head_of(connection: sa.Connection, tenant: str, note_id: str) -> Head | None:
    """Also of a deleted note."""
    query = sa.select(*note_versions.c["user_id", "shared"]).filter_by(tenant=tenant, id=note_id, version=1)
    row = connection.execute(query).first()
    return Head(*row) if row else None


def count(connection: sa.Connection, tenant: str, user: str, *, only_shared: bool = False) -> int:
    query = sa.select(sa.func.count()).select_from(notes).filter_by(tenant=tenant, user_id=user)
    return connection.scalar(query.where(notes.c.shared) if only_shared else query) or 0


def newest(
    connection: sa.Connection,
    tenant: str,
    user: str,
    limit: int,
    *,
    before: tuple[int, str] | None = None,
    not_by_session: str = "",
    only_shared: bool = False,
) -> list[Note]:
    """Of every user, if none is named."""
    query = sa.select(*notes.c[_COLUMNS]).filter_by(tenant=tenant)
    if user:
        query = query.filter_by(user_id=user)
    if before:
        query = query.where(sa.tuple_(notes.c.written_ms, notes.c.id) < before)
    if only_shared:
        query = query.where(notes.c.shared)
    if not_by_session:
        query = query.where(notes.c.session_id != not_by_session)
    return [_note(row._asdict()) for row in connection.execute(query.order_by(*_NEWEST_FIRST).limit(limit))]


def by_ids(connection: sa.Connection, tenant: str, ids: Sequence[str]) -> list[Note]:
    """In that order, less any that has been deleted."""
    query = sa.select(*notes.c[_COLUMNS]).where(notes.c.tenant == tenant, notes.c.id.in_(ids))
    found = {row.id: _note(row._asdict()) for row in connection.execute(query)}
    return [found[each] for each in ids if each in found]


def versions(connection: sa.Connection, tenant: str, note_id: str, before: int, limit: int) -> list[Note]:
    query = sa.select(note_versions).filter_by(tenant=tenant, id=note_id)
    if before:
        query = query.where(note_versions.c.version < before)
    rows = connection.execute(query.order_by(note_versions.c.version.desc()).limit(limit))
    return [_note(row._asdict()) for row in rows]


def written_since(connection: sa.Connection, tenant: str, user: str, since_ms: int) -> list[list[str]]:
    """In no order: each note's time, id, length of terms, 1 if it is shared, encoder and vector."""
    query = (
        "SELECT written_ms || ',' || id || ',' || length(terms) || ',' || CAST(shared AS integer) || ','"
        " || encoder || ',' || vector AS word FROM notes"
        " WHERE tenant = :tenant AND user_id = :user AND written_ms >= CAST(:since AS int8)"
    )
    return [word.split(",") for word in words(connection, query, tenant=tenant, user=user, since=since_ms)]


# The full-text index.


def matching(connection: sa.Connection, tenant: str, user: str, sought: Sequence[str]) -> dict[str, str]:
    """By the id of each note that may have one of the phrases, a 1 or a 0 for each of them."""
    if not sought:
        return {}
    # A phrase's longest term is likely its rarest. The index narrows the notes down, and `terms` decides.
    checksums = _checksums(tenant, user, (max(phrase.split(), key=len) for phrase in sought))
    if is_postgres(connection):
        position, lookup = "strpos", " ".join(checksums)
        # OFFSET keeps the planner from reading all of the user's notes instead.
        source = (
            "(SELECT tenant, user_id, id, terms FROM notes"
            " WHERE string_to_array(checksums, ' ') && string_to_array(:lookup, ' ') OFFSET 0) AS notes WHERE"
        )
    else:
        position, lookup = "instr", " OR ".join(checksums)
        source = (
            "search_fts_notes CROSS JOIN notes INDEXED BY notes_fts_row ON fts_row = search_fts_notes.rowid"
            " WHERE search_fts_notes MATCH :lookup AND"
        )
    phrases = {f"phrase{number}": phrase for number, phrase in enumerate(sought)}
    has = "".join(f" || CASE WHEN {position}(terms, :{key}) > 0 THEN '1' ELSE '0' END" for key in phrases)
    query = f"SELECT id || ','{has} AS word FROM {source} tenant = :tenant AND user_id = :user"
    found = words(connection, query, (), tenant=tenant, user=user, lookup=lookup, **phrases)
    return dict(word.split(",") for word in found)


def next_fts_row(connection: sa.Connection) -> int | None:
    if is_postgres(connection):
        return None
    return (run(connection, "SELECT max(fts_row) FROM notes WHERE fts_row IS NOT NULL").scalar() or 0) + 1


def _checksums(tenant: str, user: str, terms: Iterable[str]) -> list[str]:
    """The index gets these and no words, as in search_index.py.

    They differ from user to user, so that a search does not go through other users' notes.
    """
    owner = zlib.crc32(deletion.user_key(tenant, user).encode())
    keys = {term[:STEM_LETTERS] if term[:STEM_LETTERS].isalpha() else term for term in terms}
    return sorted({str(zlib.crc32(key.encode(), owner)) for key in keys})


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
