"""NoteService, for people, and MemoryService, for agents. notes.proto says what each RPC promises."""

import itertools
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import current_principal
from pilothouse._common.limits import MAX_NOTE_BYTES, MAX_OPENING_TOKENS, check_size, page_size
from pilothouse._common.redaction import redact
from pilothouse._log.conversation import BYTES_PER_TOKEN
from pilothouse._log.notes import opening_text
from pilothouse._server.auth.rules import not_for_end_users
from pilothouse._server.database import Database
from pilothouse._server.grpc_server import Context
from pilothouse._server.request_checks import check_fields
from pilothouse.errors import invalid
from pilothouse.v1 import notes_pb2 as pb
from pilothouse.v1.notes_pb2_grpc import MemoryServiceServicer, NoteServiceServicer
from pilothouse_session.api.validation import validate
from pilothouse_session.core.refusals import bad_page_token
from pilothouse_session.jobs.note_search import NoteSearch
from pilothouse_session.store import notes
from pilothouse_session.store.notes import Writer, unknown_note
from pilothouse_session.store.reader import Reader

_NOTE_ID = "note_[0-9a-f]{20}"
# No note's line in the opening text is shorter.
_LEAST_LINE_BYTES = 64
_MOST_MATCHES = 200
# The longest waits for the judge. A person's command may have started it a moment ago.
AGENT_WAIT_SECONDS, PERSON_WAIT_SECONDS = 1.0, 3.0


class NoteApi(NoteServiceServicer):
    def __init__(self, database: Database, search: NoteSearch) -> None:
        self._database = database
        self._search = search
        self.end_users = _OwnNotesGuard()

    async def ListNotes(self, request: pb.ListNotesRequest, _: Context) -> pb.ListNotesResponse:
        check_fields(request)
        tenant, user, size = current_principal().tenant, request.user, page_size(request.page_size)
        only_shared = bool(current_principal().user)
        response = pb.ListNotesResponse(
            total=await self._database.read(notes.count, tenant, user, only_shared=only_shared) if user else 0
        )
        if request.query:
            if not user:
                raise invalid("a search covers one user's notes", "name the user")
            if request.page_token:
                raise bad_page_token()
            found, response.words_only = await self._search.search(
                tenant, user, _query(request.query), size, PERSON_WAIT_SECONDS, only_shared=only_shared
            )
        else:
            before = _position(request.page_token)
            found = await self._database.read(
                notes.newest, tenant, user, size + 1, before=before, only_shared=only_shared
            )
        response.notes.extend(found[:size])
        if len(found) > size:
            last = found[size - 1]
            response.next_page_token = f"{last.update_time.ToMilliseconds()}.{last.note_id}"
        return response

    async def AddNote(self, request: pb.AddNoteRequest, _: Context) -> pb.AddNoteResponse:
        text = _text(request.text)
        check_fields(request)
        if not request.user:
            raise invalid("the user is blank", "name the user that the note is about")
        writer = _person(request.user, request.idempotency_key)
        note = await self._database.write(notes.add, writer, text, shared=request.shared)
        self._search.wake()
        return pb.AddNoteResponse(note=note)

    async def CorrectNote(self, request: pb.CorrectNoteRequest, _: Context) -> pb.CorrectNoteResponse:
        text = _text(request.text)
        check_fields(request)
        writer = _person(await self._user_of(request.note_id), request.idempotency_key)
        note = await self._database.write(notes.correct, writer, request.note_id, text)
        self._search.wake()
        return pb.CorrectNoteResponse(note=note)

    async def DeleteNote(self, request: pb.DeleteNoteRequest, _: Context) -> pb.DeleteNoteResponse:
        await self._database.free(
            notes.delete, _person(await self._user_of(request.note_id)), request.note_id
        )
        return pb.DeleteNoteResponse()

    async def ListNoteVersions(
        self, request: pb.ListNoteVersionsRequest, _: Context
    ) -> pb.ListNoteVersionsResponse:
        await self._user_of(request.note_id)
        if not re.fullmatch("[0-9]{0,9}", request.page_token):
            raise bad_page_token()
        tenant, size, before = (
            current_principal().tenant,
            page_size(request.page_size),
            int(request.page_token or 0),
        )
        found = await self._database.read(notes.versions, tenant, request.note_id, before, size + 1)
        return pb.ListNoteVersionsResponse(
            versions=found[:size], next_page_token=str(found[size - 1].version) if len(found) > size else ""
        )

    async def _user_of(self, note_id: str) -> str:
        """To an end user, a note is unknown unless it is theirs and shared."""
        caller = current_principal()
        head = await self._database.read(notes.head_of, caller.tenant, _note_id(note_id))
        if head is None or (caller.user and not (head.user == caller.user and head.shared)):
            raise unknown_note(note_id)
        return head.user


class _OwnNotesGuard:
    """A request that names a note, and not a user, is checked by `NoteApi._user_of`."""

    async def answer(self, handler: Callable[[Any], Awaitable[Any]], request: Any) -> Any:
        caller = current_principal()
        if isinstance(request, pb.ListNotesRequest | pb.AddNoteRequest):
            if request.user not in ("", caller.user):
                raise not_for_end_users("naming another user")
            request.user = caller.user
        if isinstance(request, pb.AddNoteRequest):
            request.shared = True
        response = await handler(request)
        for field, value in response.ListFields():
            if field.message_type is pb.Note.DESCRIPTOR:
                for note in value if field.is_repeated else (value,):
                    note.changed_by = note.changed_by if note.changed_by == caller.name else ""
        return response

    def stream(self, handler: Callable[[Any], Any], request: Any) -> AsyncGenerator[Any, None]:
        raise not_for_end_users("a stream of notes")


class MemoryApi(MemoryServiceServicer):
    def __init__(self, database: Database, search: NoteSearch, reader: Reader) -> None:
        self._database = database
        self._search = search
        self._reader = reader

    async def Remember(self, request: pb.RememberRequest, _: Context) -> pb.RememberResponse:
        tenant, user = await self._owner(request)
        writer = Writer(
            tenant, user, now_ms(), request.session_id, key=f"{request.session_id}/{request.call_id}"
        )
        note = await self._database.write(notes.add, writer, _text(request.text))
        self._search.wake()
        return pb.RememberResponse(note=note)

    async def Recall(self, request: pb.RecallRequest, _: Context) -> pb.RecallResponse:
        tenant, user = await self._owner(request)
        found = await self._search.search(
            tenant, user, _query(request.query), page_size(request.limit), AGENT_WAIT_SECONDS
        )
        return pb.RecallResponse(notes=found.notes, words_only=found.words_only)

    async def Forget(self, request: pb.ForgetRequest, _: Context) -> pb.ForgetResponse:
        writer = Writer(*await self._owner(request), now_ms(), request.session_id)
        await self._database.free(notes.delete, writer, _note_id(request.note_id))
        return pb.ForgetResponse()

    async def ReadOpeningNotes(
        self, request: pb.ReadOpeningNotesRequest, _: Context
    ) -> pb.ReadOpeningNotesResponse:
        """All, if they fit. Otherwise the best match for the request and the newest, by turns."""
        (tenant, user), session_id = await self._owner(request), request.session_id
        limit = min(request.tokens, MAX_OPENING_TOKENS) * BYTES_PER_TOKEN
        most = limit // _LEAST_LINE_BYTES + 1
        newest = await self._database.read(notes.newest, tenant, user, most, not_by_session=session_id)
        text, is_whole = opening_text(newest, limit, are_all=len(newest) < most)
        if not is_whole and request.query.strip():
            found = await self._search.search(
                tenant, user, _query(request.query), min(most, _MOST_MATCHES), AGENT_WAIT_SECONDS
            )
            matches = [note for note in found.notes if note.session_id != session_id]
            by_turns = itertools.chain.from_iterable(itertools.zip_longest(matches, newest))
            distinct = {note.note_id: note for note in by_turns if note}
            text = opening_text(distinct.values(), limit, are_all=False)[0]
        return pb.ReadOpeningNotesResponse(text=text)

    async def _owner(self, request: Any) -> tuple[str, str]:
        validate(request)
        owner = await self._reader.owner(request.session_id)
        if not owner.user:
            raise invalid(
                "this session has no user, and notes are kept for a user",
                "the application must name one when it creates the session",
            )
        return owner.tenant, owner.user


def _person(user: str, key: str = "") -> Writer:
    caller = current_principal()
    # So that an end user can neither take nor probe the application's keys.
    scope = "user" if caller.user else "key"
    return Writer(caller.tenant, user, now_ms(), name=caller.name, key=key and f"{scope}/{key}")


def _text(given: str) -> str:
    check_size("note", given, MAX_NOTE_BYTES)
    if not given.strip():
        raise invalid("the note is blank", "give it some text")
    # The marker may be longer than the secret.
    check_size("note", text := redact(given.strip()), MAX_NOTE_BYTES)
    return text


def _query(given: str) -> str:
    check_size("query", given, MAX_NOTE_BYTES)
    if not given.strip():
        raise invalid("the query is blank", "say what to look for")
    return given


def _note_id(given: str) -> str:
    if not re.fullmatch(_NOTE_ID, given):
        raise unknown_note(given)
    return given


def _position(token: str) -> tuple[int, str] | None:
    if not token:
        return None
    if not (parts := re.fullmatch(rf"([0-9]{{1,15}})\.({_NOTE_ID})", token)):
        raise bad_page_token()
    return int(parts[1]), parts[2]
