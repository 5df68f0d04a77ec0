"""The full-text index of notes, and the vectors that a replica keeps in memory."""

import dataclasses
import random
import zlib

import pytest
import sqlalchemy as sa

from pilothouse._server.database import Database
from pilothouse_session.core.note_ranking import pack
from pilothouse_session.jobs import note_search
from pilothouse_session.jobs.note_search import NoteSearch
from pilothouse_session.store import notes

ADA = notes.Writer("default", "ada", 1000)
WORDS = ["aisle", "window", "vegan", "lounge", "ferry", "A-4821", "東京"]


@pytest.fixture
async def database(rig):
    rig.configure()
    await rig.run("session")
    yield (database := Database(rig.database))
    await database.close()


def vectors_of(texts):
    seeded = [random.Random(zlib.crc32(text.encode())) for text in texts]
    return note_search._Vectors("tag", [pack([each.random() for _ in range(6)]) for each in seeded])


def replica(database):
    async def embed(tenant, texts, deadline):
        return None if search.is_down else vectors_of(texts)

    search = NoteSearch(database, None)
    search._embed, search.is_down = embed, False
    return search


async def embed_some(database, limit):
    if waiting := await database.read(notes.unembedded, limit):
        await database.write(
            notes.set_vectors, waiting, *vectors_of([each.text.decode() for each in waiting])
        )


async def test_a_replica_that_has_searched_before_finds_what_a_new_one_does(database):
    warm, chance, ids = replica(database), random.Random(1), []
    for step in range(60):
        # Several changes between two searches, by replicas whose clocks disagree.
        for _ in range(chance.randint(0, 3)):
            writer = dataclasses.replace(ADA, now_ms=chance.randrange(10_000))
            text, change = f"{chance.choice(WORDS)} {chance.random()}", chance.random()
            if change < 0.4 or not ids:
                ids.append((await database.write(notes.add, writer, text)).note_id)
            elif change < 0.55:
                await database.write(notes.correct, writer, chance.choice(ids), text)
            elif change < 0.8:
                await database.write(notes.delete, writer, ids.pop(chance.choice([0, -1])))
            else:
                await embed_some(database, 3)
        cold, query = replica(database), chance.choice(WORDS)
        warm.is_down = cold.is_down = chance.random() < 0.2

        found = await warm.search("default", "ada", query, 200, 1)

        assert found == await cold.search("default", "ada", query, 200, 1), step
        stored = await database.read(notes.newest, "default", "ada", 200)
        having = {note.note_id for note in stored if query in note.text}
        assert having <= {note.note_id for note in found.notes}


async def test_a_note_that_takes_the_newest_ones_place_with_an_earlier_date_is_found(database):
    search = replica(database)
    await database.write(notes.add, ADA, "Has a dog.")
    newest = await database.write(notes.add, dataclasses.replace(ADA, now_ms=9000), "Takes the ferry.")
    await embed_some(database, 10)
    await search.search("default", "ada", "ferry", 1, 1)

    await database.write(notes.delete, ADA, newest.note_id)
    note = await database.write(notes.add, ADA, "Avoids the ferry.")

    assert (await search.search("default", "ada", note.text, 1, 1)).notes == [note]


async def test_a_later_search_reads_only_what_was_written_since(database, monkeypatch):
    read, written_since = [], notes.written_since

    def counting(*arguments):
        read.append(len(rows := written_since(*arguments)))
        return rows

    monkeypatch.setattr(notes, "written_since", counting)
    search = replica(database)
    for texts in (WORDS, [], ["Has a dog."]):
        for text in texts:
            await database.write(notes.add, ADA, text)
        await embed_some(database, 10)
        await search.search("default", "ada", "ferry", 5, 1)

    assert read == [len(WORDS), 1, 2]


@pytest.mark.parametrize("store", ["sqlite"])
@pytest.mark.parametrize(("room", "kept"), [(100, 0), (5000, 2)])
async def test_the_vectors_in_memory_are_bounded(database, monkeypatch, room, kept):
    monkeypatch.setattr(note_search, "_CACHE_BYTES", room)
    search = replica(database)
    for user in ("ada", "bob", "cy"):
        note = await database.write(notes.add, dataclasses.replace(ADA, user=user), "Takes the ferry.")
        assert (await search.search("default", user, "ferry", 5, 1)).notes == [note]

    assert len(search._tables) == kept


async def test_the_index_has_only_a_users_present_words_and_none_once_they_are_deleted(rig, database):
    client = rig.client
    seat, meal = [await client.add_note("ada", text) for text in ("Aisle seats.", "Vegan meals.")]
    await client.add_note("bob", "Aisle seats and vegan meals.")
    await client.correct_note(seat.note_id, "Window seats.")
    await client.delete_note(meal.note_id)

    def matching(*phrases):
        return database.read(notes.matching, "default", "ada", phrases)

    assert await matching(" aisl", " vegan") == {}
    assert await matching(" window", " windy", " seat") == {seat.note_id: "101"}

    await client.delete_user("ada")

    assert await matching(" window") == {}
    if not rig.database_url:
        [bobs] = await database.read(lambda on: on.scalars(sa.text("SELECT checksums FROM notes")).all())

        def indexed(connection):
            connection.exec_driver_sql(
                "CREATE VIRTUAL TABLE temp.indexed USING fts5vocab(main, search_fts_notes, row)"
            )
            return set(connection.scalars(sa.text("SELECT term FROM temp.indexed")))

        assert await database.read(indexed) == set(bobs.split())
