"""The commands about the notes that agents keep on users."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from pilothouse._cli.commands.inspect import Limit, newest
from pilothouse._cli.commands.users import User
from pilothouse._cli.connection import connect, is_empty
from pilothouse._cli.options import AsJson, OnlyUser, Target
from pilothouse._cli.render.listings import local_time
from pilothouse._cli.render.output import Output, brief
from pilothouse._log.events import readable
from pilothouse.v1.notes_pb2 import ListNotesResponse, Note

NoteId = Annotated[str, Argument(metavar="NOTE", help="Its id, as `notes list` shows it.")]
Text = Annotated[str, Argument(metavar="TEXT", help="One fact about the user.")]


async def list_notes(
    target: Target, user: OnlyUser = None, limit: Limit = 50, as_json: AsJson = False
) -> None:
    """List notes, the most recently written first."""
    found: list[Note] = []
    if not is_empty(target):
        async with connect(target) as deployment:
            found = await newest(Output(), deployment.client.list_notes(user), limit)
    _write_notes(
        found, "There are no such notes. An agent with `memory = true` writes them.", as_json=as_json
    )


async def search(
    target: Target,
    user: User,
    query: Annotated[str, Argument(metavar="QUERY", help="A question, or a few words.")],
    limit: Limit = 5,
    as_json: AsJson = False,
) -> None:
    """Search a user's notes as an agent does, by words and by meaning. It lists at most 200."""
    found = ListNotesResponse()
    if not is_empty(target):
        async with connect(target) as deployment:
            found = await deployment.client._search_notes(user, query, limit or 200)
    if found.words_only:
        Output().notice("The judge's encoder did not answer in time, so only words were matched.")
    _write_notes(found.notes, "No note matches.", as_json=as_json)


async def add(
    target: Target,
    user: User,
    text: Text,
    shared: Annotated[
        bool, Option("--shared", help="Let the user's token read, correct and delete it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Add a note about a user, and print its id."""
    async with connect(target) as deployment:
        note = await deployment.client.add_note(user, text, shared=shared)
    if as_json:
        Output().json(readable(note))
    else:
        Output().line(note.note_id)


async def correct(target: Target, note_id: NoteId, text: Text, as_json: AsJson = False) -> None:
    """Replace a note's text. The earlier text stays in its versions."""
    async with connect(target) as deployment:
        note = await deployment.client.correct_note(note_id, text)
    if as_json:
        Output().json(readable(note))
    else:
        Output().notice(f"{note.note_id} is now at version {note.version}.")


async def delete(target: Target, note_id: NoteId) -> None:
    """Erase the text of a note and of all its versions, without asking."""
    async with connect(target) as deployment:
        await deployment.client.delete_note(note_id)
    Output().notice(f"Deleted {note_id}. The sessions that wrote or read it still have it in their logs.")


async def versions(target: Target, note_id: NoteId, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List a note's versions, newest first, with the session or the person that wrote each."""
    out = Output()
    async with connect(target) as deployment:
        found = await newest(out, deployment.client.note_versions(note_id), limit)
    if as_json:
        out.json({"versions": [readable(each) for each in found]})
        return
    rows: list[tuple[str | int, ...]] = [
        (
            each.version,
            _written(each),
            each.session_id or brief(each.changed_by),
            "(deleted)" if each.deleted else each.text or "(erased)",
        )
        for each in found
    ]
    out.table(("VERSION", "WRITTEN", "BY", "TEXT"), rows, unwrapped=3, fold=True)


def _write_notes(notes: Sequence[Note], if_none: str, *, as_json: bool) -> None:
    if as_json:
        Output().json({"notes": [readable(each) for each in notes]})
    elif notes:
        rows = [(each.note_id, _written(each), brief(each.user), each.text) for each in notes]
        Output().table(("NOTE", "WRITTEN", "USER", "TEXT"), rows, unwrapped=2, fold=True)
    else:
        Output().notice(if_none)


def _written(note: Note) -> str:
    return f"{local_time(note.update_time):%Y-%m-%d %H:%M}"
