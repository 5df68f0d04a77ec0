"""NoteService. tests/server/auth/test_walk.py shows that it crosses no tenants and no users."""

import asyncio

import pytest
import sqlalchemy as sa

from pilothouse import AsyncClient
from pilothouse._server.database import Database
from pilothouse.v1 import notes_pb2 as pb
from pilothouse_session.store import notes, tables
from tests.memory.harness import texts
from tests.server.auth.deployment import refusal
from tests.support.rig import KEYS
from tests.support.servers import free_port


@pytest.fixture
async def client(rig):
    rig.configure()
    rig.session = await rig.run("session")
    return rig.client


async def test_a_correction_is_a_version_and_a_delete_erases_the_text_of_all(rig, client):
    note = await client.add_note("ada", " Lives in Zürich.\0 ")
    await client.correct_note(note.note_id, "Lives in 東京都.")

    versions = [each async for each in client.note_versions(note.note_id, page_size=1)]
    assert [(v.version, v.text, v.changed_by) for v in versions] == [
        (2, "Lives in 東京都.", "owner"),
        (1, "Lives in Zürich.\0", "owner"),
    ]
    assert await client.search_notes("ada", "zurich") == []
    assert await client.search_notes("ada", "東京に住む?") == versions[:1]

    for _ in range(2):
        await client.delete_note(note.note_id)

    assert [each.deleted async for each in client.note_versions(note.note_id)] == [True, False, False]
    await refusal(client.correct_note(note.note_id, "Back."), "UNKNOWN_NOTE")
    database = Database(rig.database)
    try:
        stored = await database.read(
            lambda on: (
                on.execute(sa.select(tables.notes)).all(),
                set(on.scalars(sa.select(tables.note_versions.c.text))),
            )
        )
    finally:
        await database.close()
    assert stored == ([], {b""})


async def test_the_same_text_is_one_note_and_the_limit_holds_among_replicas(rig, client, monkeypatch):
    monkeypatch.setattr(notes, "MAX_NOTES", 3)
    other = (
        AsyncClient((await rig.run("session", port=free_port())).address, KEYS.user)
        if rig.database_url
        else client
    )
    both = [client, other] * 3

    same = await asyncio.gather(
        *(c.add_note("ada", "Likes  tea" + "." * (n % 2)) for n, c in enumerate(both))
    )
    more = await asyncio.gather(
        *(c.add_note("ada", f"No. {n}") for n, c in enumerate(both)), return_exceptions=True
    )

    assert (len({note.note_id for note in same}), sorted(n.version for n in same)) == (1, [1, 2, 3, 4, 5, 6])
    assert sum("which is the limit" in str(each) for each in more) == 4
    # A repeat is no new note, and makes it the newest.
    await client.add_note("ada", "Likes tea")
    listed = [note.text async for note in client.list_notes("ada", page_size=2)]
    assert (len(listed), listed[0]) == (3, "Likes tea")
    if other is not client:
        await other.close()


async def test_a_key_makes_a_repeat_safe(client):
    note = await client.add_note("ada", "One.", idempotency_key="a")
    corrected = await client.correct_note(note.note_id, "Two.", idempotency_key="b")
    await client.correct_note(note.note_id, "Three.")

    assert await client.add_note("ada", "One.", idempotency_key="a") == note
    assert await client.correct_note(note.note_id, "Two.", idempotency_key="b") == corrected
    await refusal(client.add_note("ada", "Other.", idempotency_key="a"), "KEY_CONFLICT")
    assert await texts(client) == ["Three."]


async def test_bad_input_is_refused_by_name(client):
    note = await client.add_note("ada", "Likes tea.")

    def listing(**fields):
        return client._call(client._notes.ListNotes, pb.ListNotesRequest(**fields))

    await refusal(client.add_note("ada", " \n"), "INVALID", "the note is blank")
    await refusal(client.add_note("ada", "é" * 1025), "TOO_LARGE", "2 KiB")
    await refusal(client.correct_note(note.note_id, ""), "INVALID", "the note is blank")
    await refusal(client.delete_note("note_\0"), "UNKNOWN_NOTE")
    await refusal(client._call(client._notes.AddNote, pb.AddNoteRequest(text="Hi.")), "INVALID", "user")
    await refusal(listing(query="tea"), "INVALID", "name the user")
    await refusal(listing(user="a\0"), "INVALID", "user")
    await refusal(listing(page_token="1.2"), "INVALID", "page token")
    await refusal(client.search_notes("ada", "tea " * 600), "TOO_LARGE", "query")
    for query in ("?!", "the", "' OR 1=1 -- %_ :user \\ \0", " ".join(map(str, range(400)))):
        assert await client.search_notes("ada", query) == []
    assert (await listing(user="ada")).total == 1


@pytest.mark.parametrize("store", ["sqlite"])
async def test_an_end_user_manages_their_own_notes_and_sees_no_keys_name(rig, client):
    note = await client.add_note("ada", "Likes tea.", shared=True, idempotency_key="k")
    others = await client.add_note("bob", "Likes coffee.", shared=True)
    async with rig.connect(rig.ports["session"], await client.user_token("ada")) as ada:
        await ada.correct_note(note.note_id, "Likes green tea.", idempotency_key="k")

        assert await texts(ada) == ["Likes green tea."]
        assert [each.changed_by async for each in ada.note_versions(note.note_id)] == ["user:ada", ""]
        await refusal(ada.search_notes("bob", "coffee"), "FORBIDDEN")
        await refusal(ada.delete_note(others.note_id), "UNKNOWN_NOTE")
        await ada.delete_note(note.note_id)
    assert await texts(client) == ["Likes coffee."]


async def test_a_note_of_the_applications_is_unknown_to_the_users_token(rig, client):
    own = await client.add_note("ada", "Disputes charges.")
    async with rig.connect(rig.ports["session"], await client.user_token("ada")) as ada:
        listed = await ada._call(ada._notes.ListNotes, pb.ListNotesRequest())
        assert listed == pb.ListNotesResponse()
        await refusal(anext(ada.note_versions(own.note_id)), "UNKNOWN_NOTE")
        await refusal(ada.correct_note(own.note_id, "Pays at once."), "UNKNOWN_NOTE")
        await refusal(ada.delete_note(own.note_id), "UNKNOWN_NOTE")

        # A guess at its text is a note of her own, which stays hers when staff correct it.
        hers = await ada.add_note("ada", own.text)
        assert (hers.version, hers.shared) == (1, True)
        await client.correct_note(hers.note_id, "Once disputed a charge for a late flight.")
        await client.correct_note(own.note_id, "Disputes all charges.")

        assert [each.note_id for each in await ada.search_notes("ada", "charges", limit=1)] == [hers.note_id]
        assert [each.note_id for each in await client.search_notes("ada", "charges", limit=1)] == [
            own.note_id
        ]
        await ada.delete_note(hers.note_id)
    assert await texts(client) == ["Disputes all charges."]
