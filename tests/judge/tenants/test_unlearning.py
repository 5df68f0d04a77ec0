"""After a user is deleted, no head that learned from them is left."""

import asyncio

from pilothouse._common.system_one import to_question
from pilothouse_judge.engines.local.head import unpack
from pilothouse_judge.questions import Example
from pilothouse_judge.tenancy import acting_for, coming_from
from pilothouse_judge.validation import read_question
from pilothouse_judge.versions import catalog
from tests.judge.tenants.harness import all_rows, tenants
from tests.judge.tickets import DESK, FEW
from tests.judge.versions.harness import AGENT, SLANG, decided, space

QUESTION = read_question(to_question(DESK))


async def label(tenant, session_id, text, desk):
    with acting_for(tenant.name), coming_from(session_id):
        await tenant.service.registry.add_labels(QUESTION, [Example(text, desk)], "feedback")


async def stored_heads(tenant):
    """How many rows each head that the database still has was taught from."""
    rows = (await tenant.service._database.read(all_rows))["judge_heads"]
    return {
        row["version"]: int(unpack(row["data"]).counts.sum())
        for row in rows
        if row["tenant"] == tenant.name and row["data"]
    }


async def test_the_serving_head_is_taught_again_from_what_is_left_of_its_own_labels(location):
    async with tenants(location) as (acme, globex):
        await globex.client.teach(DESK, FEW)
        await acme.client.teach(DESK, FEW)
        await label(acme, "ses_earlier", "My zeppelin", "north")
        await acme.client.learn(DESK, force=True)
        await label(acme, "ses_later", "My gondola", "north")
        await label(acme, "ses_spared", "My canoe", "south")
        await acme.client.learn(DESK, force=True)
        await label(acme, "ses_unreviewed", "My kayak", "south")

        await acme.erase("ses_earlier")
        assert await stored_heads(acme) == {1: 4, 2: 5, 3: 7}
        await globex.erase("", retrain=True)
        assert await stored_heads(acme) == {1: 4, 2: 5, 3: 7}

        await asyncio.gather(*(acme.erase("ses_later", retrain=True) for _ in range(3)))
        assert await stored_heads(acme) == {1: 4, 4: 5}
        assert await stored_heads(globex) == {1: 4}
        assert (await acme.client.decide("My canoe", {"q": DESK}))["q"]["choice"] == "south"

        # The replacement never saw this label, although its version is the later.
        await acme.erase("ses_unreviewed", retrain=True)
        (found,) = await acme.client.heads(DESK)
        assert ([head.version for head in found.heads], found.serving) == (["v1", "v4"], "v4")
        assert (await acme.client.rollback(DESK)).serving == "v1"


async def test_a_head_that_cannot_be_taught_again_goes_and_its_version_is_not_used_again(location):
    async with tenants(location) as (acme, _):
        await label(acme, "ses_spared", "My canoe", "south")
        await label(acme, "ses_doomed", "My zeppelin", "north")
        await acme.client.learn(DESK, force=True)
        await acme.erase("ses_doomed", retrain=True)
        assert (await stored_heads(acme), (await acme.client.heads(DESK))[0].serving) == ({}, "untaught")
        assert (await acme.client.teach(DESK, FEW)).version == "v2"


async def test_a_head_that_was_in_training_during_the_erasure_goes_at_its_repeat(location, monkeypatch):
    async with tenants(location) as (acme, _):
        await acme.client.teach(DESK, FEW)
        await label(acme, "ses_doomed", "My zeppelin", "north")
        train = acme.service._trainer.train

        async def erasing(*arguments):
            monkeypatch.undo()
            await acme.erase("ses_doomed", retrain=True)
            return await train(*arguments)

        monkeypatch.setattr(acme.service._trainer, "train", erasing)
        assert (await acme.client.learn(DESK, force=True)).trained_rows == 5
        await acme.erase("ses_doomed", retrain=True)
        assert await stored_heads(acme) == {1: 4, 3: 4}


async def test_a_decision_agents_version_forgets_a_mark_on_every_replica(location, monkeypatch):
    async def mark(text, action):
        event = decided("hours", text)
        acme.observe([event])
        await acme.client.feedback(event.judge_decision.decision_id, action)
        return event.session_id

    async def slang(replica, version):
        return (await replica.choose(version, SLANG))[0].probabilities["menu"]

    async with (
        tenants(location) as (acme, _),
        tenants(location) as (other, _),
        tenants(location) as (idle, _),
    ):
        await acme.declare(space())
        doomed, spared = await mark(SLANG, "menu"), await mark("Boss, please", "person")
        await acme.client.learn_agent(AGENT, share=1)
        await idle.assign("ses_a", "v2")
        learned = await slang(other, "v2")

        await acme.erase(doomed, retrain=True)
        version = (await acme.versions()).versions[-1]
        assert (version.version, version.share, version.marks) == ("v2", 1, 1)
        forgotten = await slang(acme, "v2")
        assert forgotten < learned / 2
        assert await slang(idle, "v2") == forgotten
        monkeypatch.setattr(catalog, "_REREAD_SECONDS", 0)
        assert await slang(other, "v2") == forgotten

        await acme.erase(spared, retrain=True)
        assert await slang(acme, "v2") == await slang(acme, "v1")
        rows = await acme.service._database.read(all_rows)
        assert {row["tenant"] for row in rows["judge_lesson_heads"] + rows["judge_lessons"]} == {""}
