"""The Python client against a server: restarts, lost replies, and where `follow` ends."""

import asyncio
from datetime import date
from decimal import Decimal

import pytest

from pilothouse import AsyncClient, ConfigError, Refused, event_type
from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.store.reader import Subscriptions
from tests.judge.harness import REFUND, TEAM
from tests.support.model_server import say
from tests.support.proxy import Proxy
from tests.support.public_api import (
    pay,
    restart_session_service,
    running,
    start_session_service,
    suspended,
)
from tests.support.rig import KEYS


async def collect(events):
    return [event async for event in events]


async def test_follow_watch_and_wait_ride_out_restarts(rig):
    session = await rig.start()
    receipt, gate = await running(rig, session)
    so_far = await rig.client.events(session)
    follow, watch = rig.client.follow(session, receipt.turn_id), rig.client.watch(session)
    followed, watched = [await anext(follow)], [await anext(watch) for _ in so_far]
    following = asyncio.create_task(collect(follow))
    watching = asyncio.ensure_future(anext(watch))
    waiting = asyncio.create_task(rig.client.wait(session, receipt.turn_id))

    for _ in range(2):
        await restart_session_service(rig)
        await rig.client.get_session(session)
    gate.open()

    assert (await waiting).answer == "So far, so good."
    log = await rig.client.events(session)
    watched.append(await watching)
    watched += [await anext(watch) for _ in log[len(watched) :]]
    assert followed + await following == watched == log
    await watch.aclose()


async def test_a_mutation_whose_reply_is_lost_takes_effect_once(rig, monkeypatch):
    session = await start_session_service(rig)
    proxy = await Proxy("127.0.0.1", rig.ports["session"]).open()
    publish = Subscriptions.publish
    # The commit is the last moment before the reply is sent.
    monkeypatch.setattr(Subscriptions, "publish", lambda hub, commit: (proxy.stall(), publish(hub, commit)))
    async with AsyncClient(proxy.address, KEYS.user) as client:
        await client.get_session(session)
        submitting = asyncio.create_task(client.submit(session, "Go."))
        accepted = await rig.until(session, "inbox/spliced")
        assert not submitting.done()

        await proxy.cut()
        await proxy.open()

        assert (await submitting).turn_id == accepted.turn_id
    assert await rig.client.events(session) == [accepted]
    await proxy.cut()


@pytest.mark.parametrize("store", ["sqlite"])
async def test_a_server_that_stays_away_is_reported_by_every_kind_of_call(rig):
    session = await start_session_service(rig)
    async with AsyncClient(rig.client.address, KEYS.user, retry_for=0.3) as client:
        turn_id = (await client.submit(session, "Go.")).turn_id
        await rig.session.stop()

        calls = [client.inject(session, "x"), client.wait(session, turn_id), anext(client.watch(session))]
        refusals = await asyncio.gather(*calls, return_exceptions=True)

    for refusal in refusals:
        assert refusal.reason == errors.REFUSAL_REASON_UNAVAILABLE and client.address in str(refusal)


async def test_follow_ends_at_the_present_hold_and_not_at_a_past_one(rig):
    session = await rig.start(pay)
    turn_id = await suspended(rig, session)
    behind = await rig.client.submit(session, "Next.")

    held = await collect(rig.client.follow(session, turn_id))
    assert event_type(held[-1]) == "turn/hold"
    assert await collect(rig.client.follow(session, turn_id, held[-1].seq)) == []
    assert [event.seq for event in await collect(rig.client.follow(session, behind.turn_id))] == [
        behind.input_seq
    ]

    rig.model.script(say("Paid."), say("Done."))
    await rig.client.respond(session, (await rig.client.pending(session))[0].request_id, approved=True)
    for followed_id in (turn_id, behind.turn_id):
        followed = await collect(rig.client.follow(session, followed_id))
        assert followed == [
            event for event in await rig.client.events(session) if event.turn_id == followed_id
        ]
        assert followed[-1].turn_end.status == ev.TURN_STATUS_COMPLETED
        assert await collect(rig.client.follow(session, followed_id, followed[-1].seq)) == []


async def test_follow_of_a_queued_turn_ends_when_the_turn_ahead_is_held(rig):
    session = await rig.start()
    ahead, _ = await running(rig, session)
    follow = rig.client.follow(session, (await rig.client.submit(session, "Next.")).turn_id)
    await anext(follow)

    await rig.client.interrupt(session, ahead.turn_id)

    assert await collect(follow) == []


@pytest.mark.parametrize("store", ["sqlite"])
async def test_decide_asks_the_judge_and_other_mistakes_are_named(rig):
    session = await start_session_service(rig)
    judge = await rig.run("judge")
    async with AsyncClient(judge.address, KEYS.user) as client:
        assert (await client.decide(REFUND, {"team": TEAM}))["team"]["choice"] == "billing"
        with pytest.raises(Refused, match="is another service"):
            await client.get_session(session)
    async with AsyncClient(rig.client.address, "wrong") as client:
        with pytest.raises(Refused, match="PILOTHOUSE_API_KEY"):
            await anext(client.watch(session))
    with pytest.raises(ConfigError, match="give host:port"):
        AsyncClient(f"http://{rig.client.address}", KEYS.user)
    with pytest.raises(Refused, match="its id, not its name"):
        await rig.client.submit("a-name", "Go.")
    with pytest.raises(ConfigError, match="line break"):
        AsyncClient(rig.client.address, KEYS.user + "\n")
    with pytest.raises(Refused, match="not both"):
        await rig.client.respond(session, "req_1", approved=True, result="x")
    with pytest.raises(Refused, match="not both"):
        await rig.client.reconcile(session, "req_1", reason="?", run_again=True, result="x")
    with pytest.raises(Refused, match="give True or False"):
        await rig.client.respond(session, "req_1", approved="false")
    with pytest.raises(Refused, match="on_behalf_of is 7"):
        await rig.client.respond(session, "req_1", approved=True, on_behalf_of=7)
    with pytest.raises(Refused, match="on_behalf_of is None"):
        await rig.client.reconcile(session, "req_1", reason="?", result="x", on_behalf_of=None)
    with pytest.raises(Refused, match="not both"):
        await rig.client.run("Go.", session_id=session, agent="assistant")


async def test_values_that_pydantic_can_write_are_sent_as_json(rig):
    await rig.start()
    session = await rig.client.create_session(
        metadata={"credit": Decimal("1.10"), "since": date(2027, 1, 31)}
    )
    assert (await rig.client.get_session(session)).metadata == b'{"credit":"1.10","since":"2027-01-31"}'
    with pytest.raises(Refused, match="metadata is not a JSON object"):
        await rig.client.create_session(metadata={"credit": object()})
