"""Memory with hosted agents, crashes replays and backups."""

import pytest

from pilothouse import Agent, ConfigError, hosted
from pilothouse._launcher import backups
from pilothouse._server.database import Database
from pilothouse.testing import AsyncHarness, call, every_crash
from pilothouse_session.store import notes
from tests.hosted import shops
from tests.memory.harness import openings, texts
from tests.replay.conftest import desk  # noqa: F401
from tests.support import model_server as wire
from tests.support.servers import new_database


@pytest.mark.slow
@pytest.mark.parametrize("framework", shops.FRAMEWORKS)
async def test_a_hosted_agent_has_the_tools_and_the_opening_notes(framework, model):
    agent = hosted(shops.FRAMEWORKS[framework](shops.Shop(), model.url), deps=shops.make_deps, memory=True)
    remember, recall = wire.call("remember", {"text": "Has a dog."}), wire.call("recall", {"query": "dog"})
    model.script(wire.say(remember), wire.say("Noted."), wire.say(recall), wire.say("Bye."))

    async with AsyncHarness([agent], own_models=True) as harness:
        await harness.client.add_note("ann", "Likes tea.")
        assert (await harness.run("I have a dog.", user="ann")).answer == "Noted."
        await harness.run("Bye.")
        assert await texts(harness.client, "ann") == ["Has a dog.", "Likes tea."]
        results = [event.tool_result for event in await harness.client.events(harness.session_id)]
        assert [each.internal for each in results if "Has a dog." in each.text] == [True]

    for request in model.requests:
        assert [each["role"] for each in request["messages"] if "Likes tea." in str(each)] == ["user"]


async def test_a_crash_at_any_commit_leaves_one_version_and_one_opening():
    script = [call("remember", text="Has a dog."), "Noted."]
    for crash in every_crash():
        async with AsyncHarness(Agent("desk", memory=True), script, crash=crash) as harness:
            client = harness.client
            await client.add_note("ann", "Likes tea.")
            assert (await harness.run("I have a dog.", user="ann")).answer == "Noted."
            assert [(n.text, n.version) async for n in client.list_notes()] == [
                ("Has a dog.", 1),
                ("Likes tea.", 1),
            ]
            assert len(await openings(client, harness.session_id)) == 1


async def test_a_replay_sees_the_notes_as_they_were_and_writes_none(desk):  # noqa: F811
    client = await desk.start(desk.config({"memory": True}))
    old = await client.add_note("ann", "Likes tea.", shared=True)
    calls = {"recall": {"query": "tea"}, "remember": {"text": "Has a dog."}, "forget": {"id": old.note_id}}
    replies = [*(wire.say(wire.call(*each)) for each in calls.items()), wire.say("Done.")]
    await desk.run("Go.", *replies, user="ann")
    await client.correct_note((await anext(client.list_notes())).note_id, "Has a cat.")

    await desk.assert_replays_exactly(*replies)

    assert "Likes tea." in str(desk.model.requests[0])
    assert await texts(client) == ["Has a cat."]


async def test_an_agents_own_tool_is_not_silently_replaced():
    def recall(product: str) -> str:
        """Recalls a faulty product."""

    with pytest.raises(ConfigError, match="needs the name recall for itself"):
        async with AsyncHarness(Agent("desk", memory=True, tools=[recall])):
            pass


@pytest.mark.parametrize("store", ["postgres"])
async def test_a_backup_has_the_notes(rig, postgres, tmp_path):
    rig.configure()
    await rig.run("session")
    note = await rig.client.add_note("ann", "Likes\t東京\\n.")
    (folder := tmp_path / "backup").mkdir()

    await backups.dump_tables(rig.database_url, folder)
    await backups.load_tables(restored := new_database(postgres), folder)

    database = Database(restored)
    try:
        assert await database.read(notes.newest, "default", "ann", 5) == [note]
        assert await database.read(notes.matching, "default", "ann", [" like"]) == {note.note_id: "1"}
        assert await database.read(notes.versions, "default", note.note_id, 0, 5) == [note]
    finally:
        await database.close()
