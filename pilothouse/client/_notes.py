"""The part of `AsyncClient` for the notes that agents keep about users."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from pilothouse._common.text import storable
from pilothouse.client._encoding import checked_user
from pilothouse.client._judge import JudgeClient
from pilothouse.errors import invalid
from pilothouse.v1 import notes_pb2 as pb
from pilothouse.v1.notes_pb2_grpc import NoteServiceStub

if TYPE_CHECKING:
    from pilothouse.v1.notes_pb2_grpc import NoteServiceAsyncStub


class NotesClient(JudgeClient):
    @property
    def _notes(self) -> "NoteServiceAsyncStub":
        return NoteServiceStub(self._connection.channel)

    def list_notes(self, user: str | None = None, *, page_size: int = 0) -> AsyncGenerator[pb.Note, None]:
        """Iterates over a user's notes, or everybody's, the most recently written first."""
        request = pb.ListNotesRequest(user="" if user is None else checked_user(user), page_size=page_size)
        return self._each(self._notes.ListNotes, request, "notes")

    async def search_notes(self, user: str, query: str, *, limit: int = 5) -> list[pb.Note]:
        """The user's notes that match best, as the tool `recall` finds them. `limit` is at most 200."""
        return list((await self._search_notes(user, query, limit)).notes)

    async def _search_notes(self, user: str, query: str, limit: int) -> pb.ListNotesResponse:
        if not query.strip():
            raise invalid("the query is blank", "say what to look for, or list the notes")
        request = pb.ListNotesRequest(user=checked_user(user), query=storable(query), page_size=limit)
        return await self._call(self._notes.ListNotes, request)

    async def add_note(
        self, user: str, text: str, *, shared: bool = False, idempotency_key: str = ""
    ) -> pb.Note:
        """Adds a note, or a version of one with that text. The user's token reaches it only if `shared`."""
        request = pb.AddNoteRequest(
            user=checked_user(user), text=storable(text), shared=shared, idempotency_key=idempotency_key
        )
        return (await self._call(self._notes.AddNote, request)).note

    async def correct_note(self, note_id: str, text: str, *, idempotency_key: str = "") -> pb.Note:
        """Replaces a note's text. The earlier text stays in its versions."""
        request = pb.CorrectNoteRequest(note_id=note_id, text=storable(text), idempotency_key=idempotency_key)
        return (await self._call(self._notes.CorrectNote, request)).note

    async def delete_note(self, note_id: str) -> None:
        """Erases the text of a note and of all its versions. The logs of sessions keep what they have."""
        await self._call(self._notes.DeleteNote, pb.DeleteNoteRequest(note_id=note_id))

    def note_versions(self, note_id: str, *, page_size: int = 0) -> AsyncGenerator[pb.Note, None]:
        """Iterates over a note's versions, newest first. Each names the session or person that wrote it."""
        request = pb.ListNoteVersionsRequest(note_id=note_id, page_size=page_size)
        return self._each(self._notes.ListNoteVersions, request, "versions")
