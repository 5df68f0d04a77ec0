"""Timers as end users, HTTP, the CLI, replays and hosted agents meet them."""

import asyncio
import json

import pytest

from pilothouse import Config, ModelConfig, hosted
from pilothouse._cli.explain import explain
from pilothouse.testing import AsyncHarness
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from tests.hosted import shops
from tests.replay.desk import verdicts
from tests.server.auth.deployment import refusal
from tests.support import audit
from tests.support.model_server import call, say

DAY = 86_400


async def test_a_user_reads_and_cancels_only_the_timers_that_they_set(deployment):
    await deployment.start()
    app = deployment.client()
    ada, bob = [deployment.client(await app.user_token(user)) for user in ("ada", "bob")]
    session = await ada.create_session()
    await app.wait(session, (await app.submit(session, "Offer a secret discount.", after=0)).turn_id)
    theirs = await app.submit(session, "Another secret.", after=DAY)
    own = await ada.submit(session, "Remind me of the kettle.", after=2 * DAY)

    assert [timer.text async for timer in ada.list_timers()] == ["", "Remind me of the kettle."]
    assert [timer async for timer in bob.list_timers()] == []
    seen = [await ada.snapshot(session), await ada.events(session), await ada.inputs(session)]
    assert "secret" not in str(seen) and "kettle" in str(seen)

    async def found(client, text):
        return [each.session_id async for each in client.list_sessions(text=text)]

    while not await found(ada, "kettle"):
        await asyncio.sleep(0.02)
    assert (await found(app, "discount"), await found(ada, "discount")) == ([session], [])
    await refusal(ada.cancel_timer(session, theirs.timer_id), "FORBIDDEN", "the application or the agent")
    await refusal(ada.cancel(session, theirs.turn_id), "FORBIDDEN")
    await refusal(bob.cancel_timer(session, own.timer_id), "UNKNOWN_SESSION")
    marked = api.SubmitRequest(session_id=session, text="Hi.", trigger=ev.Trigger(schedule="daily"))
    await refusal(ada._call(ada._sessions.Submit, marked), "FORBIDDEN")
    await refusal(app._call(app._sessions.Submit, marked), "INVALID", "due_time")
    await ada.cancel_timer(session, own.timer_id)
    assert [timer.timer_id async for timer in app.list_timers()] == [theirs.timer_id]

    # The guard goes by what the user has said.
    [(stored,)] = audit.query(deployment.folder / "data" / "pilothouse.db", "SELECT state FROM sessions")
    assert not audit.State.FromString(stored).user_seqs


async def test_a_user_cannot_use_up_the_applications_timers(deployment):
    await deployment.start(limits={"timers": 1})
    app = deployment.client()
    ada = deployment.client(await app.user_token("ada"))
    session = await ada.create_session()

    for client in (ada, app):
        await client.submit(session, "Remind her to pay.", after=DAY)
        await refusal(client.submit(session, "And again.", after=DAY), "INBOX_FULL")

    assert sorted([timer.from_user async for timer in app.list_timers()]) == [False, True]


async def test_over_http(deployment):
    await deployment.start()
    http, session = deployment.http(deployment.listening.api_key), await deployment.client().create_session()
    path = f"/api/v1/agent-sessions/{session}"

    first = (await http.post(f"{path}/turns", json={"text": "One.", "after": DAY})).json()
    again = (await http.post(f"{path}/turns", json={"text": "Two.", "at": first["dueTime"]})).json()
    assert (await http.post(f"{path}/turns", json={"text": "Three.", "at": "soon"})).status_code == 400
    assert (await http.post(f"{path}/timers/{first['timerId']}/cancel")).status_code == 200

    [left] = (await http.get("/api/v1/timers", params={"sessionId": session})).json()["timers"]
    assert (left["timerId"], left["dueTime"], left["text"]) == (again["timerId"], first["dueTime"], "Two.")


async def test_from_the_command_line(cli, model):
    assert "No timer is waiting" in (await cli("timers", "list")).err
    timer_id = (await cli("submit", "s", "Check the parcel.", "--after", "1d12h")).out.strip()
    for option in ("--after", "--at"):
        assert (await cli("submit", "s", "Never.", option, "soon")).code == 2

    listed = await cli("timers", "list", "s")
    assert timer_id in listed.out and "application" in listed.out
    assert (await cli("timers", "cancel", "s", timer_id, "--reason", "It came.")).code == 0
    assert json.loads((await cli("timers", "list", "--json")).out) == {"timers": []}
    shown = (await cli("transcript", "s")).out
    assert "A timer is set for" in shown and "was cancelled: It came." in shown


async def test_a_deploy_that_drops_the_agent_of_a_timer_is_caught(cli):
    await cli("submit", "s", "Check the parcel.", "--after", "1d")
    assert (await cli("check")).code == 0
    config = cli.folder / "pilothouse.toml"
    config.write_text(config.read_text().replace("agents.assistant", "agents.renamed"))

    checked = await cli("check")

    assert checked.code == 1 and "assistant" in checked.out


async def test_a_replay_takes_a_follow_up_from_the_record(desk):
    limits = {"follow_ups": {"min_delay": 0, "max_waiting": 1}}
    client = await desk.start(desk.config(limits))
    soon, later = (say(call("set_follow_up", {"note": "Check.", "in_minutes": n})) for n in (0, 60))
    replies = [soon, say("Will do."), later, say("Not yet.")]
    session = (await desk.run("Hi.", *replies)).session_id
    first, *_ = (each.timer_set for each in await client.events(session) if each.HasField("timer_set"))
    assert (await client.wait(session, first.turn_id)).answer == "Not yet."

    report = await desk.replay(*replies)

    assert (verdicts(report), len(report.sessions[0].turns)) == (["same"], 2)
    for requests in (desk.recorded, desk.model.requests):
        assert requests[2]["messages"][-1]["content"].startswith("[A follow-up that you set yourself")
        assert requests[3]["messages"][-1]["content"].startswith("Follow-up 2 is set")
    assert "the follow-up that was due" in str(explain(await client.events(session), first.turn_id))


@pytest.mark.parametrize("framework", shops.FRAMEWORKS)
async def test_a_hosted_agent_follows_up(model, framework):
    agent = hosted(
        shops.FRAMEWORKS[framework](shops.Shop(), model.url), deps=shops.make_deps, follow_ups=True
    )
    config = Config(models={shops.MODEL: ModelConfig(model=shops.MODEL, protocol="hosted")})
    model.script(
        say(call("set_follow_up", {"note": "Check.", "in_minutes": 60})), say("Will do."), say("Here.")
    )

    async with AsyncHarness([agent], config=config, own_models=True) as h:
        assert (await h.run("Hi.", user="ann")).answer == "Will do."
        assert (await h.advance(3600)).answer == "Here."

    assert "A follow-up that you set yourself" in str(model.requests[-1]["messages"][-1])
