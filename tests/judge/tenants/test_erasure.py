"""A deleted session leaves no text in the judge's tables."""

from pilothouse._common.system_one import to_request
from pilothouse_judge.http_api import make_app
from pilothouse_judge.store.tables import labels, marks, settled
from pilothouse_judge.tenancy import acting_for
from tests.judge.feedback.harness import APPROVED, GUARD, Turn
from tests.judge.harness import TEAM
from tests.judge.remotes import KEY, RisingJudge, listening
from tests.judge.tenants.harness import tenants
from tests.judge.versions.harness import AGENT, decided, space


async def live(tenant, word):
    """A session that leaves a label, a mark and a settled choice. Returns its id and its events."""
    with acting_for(tenant.name):
        await tenant.service.registry.add_labels(GUARD, [], "file")
    turn = Turn()
    choice = turn.event(judge_decision=decided(text=f"{word} marked", state_hash=word).judge_decision)
    events = [*turn.answered(f"{word} approved", APPROVED), turn.call(1, f"{word}_tool"), choice]
    tenant.observe(events)
    await tenant.client.feedback(events[0].judge_decision.decision_id, "unsafe")
    await tenant.client.feedback(choice.judge_decision.decision_id, "menu")
    await tenant.settle_for(turn.session_id, word, f"{word} settled")
    return turn.session_id, events


async def test_all_that_came_from_the_session_goes_and_stays_gone(location):
    async with tenants(location) as (acme, globex):
        await acme.declare(space())
        await live(acme, "spared")
        spared = (await acme.stored()).count("spared")
        session_id, events = await live(acme, "doomed")
        await acme.client.learn_agent(AGENT)
        doomed = (await acme.stored()).count("doomed")
        assert doomed == spared > 0

        await globex.erase(session_id)
        assert (await acme.stored()).count("doomed") == doomed

        await acme.erase(session_id)
        await acme.erase(session_id)
        assert "doomed" not in await acme.stored()
        acme.observe(events)
        await acme.settle_for(session_id, "doomed", "doomed again")
        left = await acme.stored()
        assert (left.count("doomed"), left.count("spared")) == (0, spared)


async def test_rows_whose_session_is_not_known_are_found_by_its_decisions(location):
    async with tenants(location) as (acme, _):
        await acme.declare(space())
        session_id, _ = await live(acme, "doomed")
        await live(acme, "spared")
        spared = (await acme.stored()).count("spared")
        for table in (labels, marks, settled):
            forget = table.update().values(session_id=None)
            await acme.service._database.write(lambda connection, it=forget: connection.execute(it).close())
        await acme.erase(session_id)
        left = await acme.stored()
        assert (left.count("doomed"), left.count("spared")) == (0, spared)


async def test_a_cascades_labels_go_with_their_session(tmp_path, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    async with listening(make_app(RisingJudge(), KEY, "rising")) as url:
        server = {"base_url": url, "api_key_env": "UPSTREAM_KEY"}
        async with tenants(tmp_path / "judge.db", engine="cascade", system_one=server) as (acme, globex):
            request = to_request("A doomed refund", {"q": TEAM})
            request.session_id = "ses_a"
            await acme.client.decide_raw(request)
            assert [(await each.client.heads(TEAM))[0].labels for each in (acme, globex)] == [1, 0]
            await acme.erase("ses_a")
            await acme.client.decide_raw(request)
            assert "doomed" not in await acme.stored()
