"""Recall with the real encoder, and while the judge is down, stalled or given another encoder."""

import asyncio

import pytest
import sqlalchemy as sa

from pilothouse._server.database import Database
from pilothouse.config._judge import DEFAULT_ENCODER
from pilothouse_judge.embedding import EncoderApi
from pilothouse_session.api import notes as api
from pilothouse_session.store import notes, tables
from tests.memory.harness import MEMORY, quoted, use

pytestmark = pytest.mark.models(encoder=DEFAULT_ENCODER)

DOG, ORDER = "Owns a labrador puppy.", "Order A-4821 came late."
NOTES = [DOG, ORDER, *(f"Order A-48{n} came late." for n in range(10, 20))]


@pytest.fixture
async def database(rig):
    yield (database := Database(rig.database))
    await database.close()


async def encoders_once_embedded(database):
    query = sa.select(tables.notes.c.encoder)
    while "" in (found := await database.read(lambda connection: set(connection.scalars(query)))):
        await asyncio.sleep(0.02)
    return found


async def test_notes_written_while_the_judge_was_down_are_found_by_meaning_once_it_is_up(
    rig, database, monkeypatch
):
    monkeypatch.setattr(api, "AGENT_WAIT_SECONDS", 120)
    monkeypatch.setattr(api, "PERSON_WAIT_SECONDS", 120)
    await rig.start(agent=MEMORY)
    session = await rig.client.create_session(user="ada")
    for text in NOTES:
        await rig.client.add_note("ada", text)
    assert "Only the query's own words" in (await use(rig, session, "recall", query="Any pets?")).text
    assert quoted((await use(rig, session, "recall", query="order a4821")).text)[0] == ORDER

    await rig.run("judge")
    [first] = await encoders_once_embedded(database)

    assert quoted((await use(rig, session, "recall", query="Any pets?")).text)[0] == DOG
    assert quoted((await use(rig, session, "recall", query="order A-4821")).text)[0] == ORDER

    # As another encoder would have left them, with vectors of another length.
    await database.write(lambda on: on.execute(tables.notes.update().values(encoder="old", vector="AQID")))
    assert (await rig.client.search_notes("ada", "labrador"))[0].text == DOG
    assert await encoders_once_embedded(database) == {first}
    assert (await rig.client.search_notes("ada", "Any pets?"))[0].text == DOG


@pytest.mark.parametrize("store", ["sqlite"])
async def test_a_judge_that_never_answers_holds_up_neither_a_write_nor_a_recall(rig, monkeypatch):
    async def stall(self, request, context):
        await asyncio.Event().wait()

    monkeypatch.setattr(EncoderApi, "Embed", stall)
    monkeypatch.setattr(api, "AGENT_WAIT_SECONDS", 0.05)
    await rig.start(agent=MEMORY)
    await rig.run("judge")
    session = await rig.client.create_session(user="ada")

    await use(rig, session, "remember", text=DOG)

    assert quoted((await use(rig, session, "recall", query="puppies")).text) == [DOG]


async def test_a_vector_of_an_earlier_text_is_not_stored(rig, database):
    rig.configure()
    await rig.run("session")
    note = await rig.client.add_note("ada", DOG)
    waiting = await database.read(notes.unembedded, 5)
    await rig.client.correct_note(note.note_id, ORDER)

    await database.write(notes.set_vectors, waiting, "tag", ["AQID"])

    assert [each.text for each in await database.read(notes.unembedded, 5)] == [ORDER.encode()]
