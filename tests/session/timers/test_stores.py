"""Timers on real stores and the real clock."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from pilothouse import Refused, event_type
from pilothouse._common.clock import now_ms
from pilothouse.types import TurnStatus
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.jobs import sweeper
from pilothouse_session.store import identity, reads
from pilothouse_session.store import timers as stored_timers
from tests.session.transfer.restores.restorer import HELD
from tests.support import audit
from tests.support.model_server import say
from tests.support.servers import free_port

DAY = 86_400


async def texts(client, *args, **filters):
    return [timer.text async for timer in client.list_timers(*args, **filters)]


async def test_each_fires_once_in_order_after_an_outage_however_many_replicas_look(rig, monkeypatch):
    # So that each sweep leaves some for the next.
    monkeypatch.setattr(stored_timers, "_FIRED_AT_ONCE", 5)
    rig.configure()
    with monkeypatch.context() as patch:
        patch.setattr(sweeper.Sweeper, "_fire_timers", lambda *_: asyncio.sleep(0))
        first = await rig.run("session")
        sessions = [await rig.client.create_session() for _ in range(4)]
        receipts = {s: [await rig.client.submit(s, text, after=0) for text in "abc"] for s in sessions}
        await rig.client.submit(sessions[0], "much later", after=DAY)
        await first.stop()
    rig.model.fallback = lambda _: say("Done.")

    await asyncio.gather(
        rig.run("session"), *([rig.run("session", port=free_port())] if rig.database_url else ())
    )
    await rig.run("tools")
    await rig.run("runner")

    for session, (*_, last) in receipts.items():
        assert (await rig.client.wait(session, last.turn_id)).answer == "Done."
        started = [
            event.turn_id for event in await rig.client.events(session) if event.HasField("turn_start")
        ]
        assert started == [receipt.turn_id for receipt in receipts[session]]
    assert await texts(rig.client) == ["much later"]
    audit.assert_timers_are_indexed(rig.database)


async def test_a_turn_is_followed_from_before_its_timer_and_a_webhook_names_the_timer(rig, receiver):
    session = await rig.start(webhooks={"ops": receiver.config()})
    rig.model.script(say("Done."))

    receipt = await rig.client.submit(session, "Go.", after=0.3, idempotency_key="k")
    events = [event async for event in rig.client.follow(session, receipt.turn_id)]

    assert [event_type(event) for event in (*events[:2], events[-1])] == [
        "inbox/spliced",
        "timer/end",
        "turn/end",
    ]
    assert events[0].time.ToMilliseconds() >= receipt.due_time.ToMilliseconds()
    assert await rig.client.submit(session, "Go.", after=0.3, idempotency_key="k") == receipt
    told = (await receiver.next()).verified()["data"]
    assert (told["turnId"], told["trigger"]["timerId"]) == (receipt.turn_id, receipt.timer_id)


async def test_listing_goes_by_due_time_across_sessions_and_pages(rig):
    rig.configure()
    await rig.run("session")
    client, at = rig.client, datetime.now(UTC) + timedelta(days=1)
    ada, bob = [await client.create_session(user=user) for user in ("ada", "bob")]
    long = "x" * 400_000
    for session, text, hours in (
        (bob, "4", 4),
        (ada, long, 2),
        (ada, long, 2),
        (bob, long, 2),
        (ada, "1", 1),
    ):
        await client.submit(session, text, at=at + timedelta(hours=hours))

    assert await texts(client) == ["1", long, long, long, "4"]
    assert await texts(client, user="bob") == await texts(client, bob) == [long, "4"]
    assert await texts(client, ada, user="bob") == []
    for size, count in ((2, 2), (200, 3)):
        page = await client._call(client._sessions.ListTimers, api.ListTimersRequest(page_size=size))
        assert (len(page.timers), bool(page.next_page_token)) == (count, True)
    assert (page.timers[0].agent, page.timers[0].user, page.timers[0].session_id) == ("assistant", "ada", ada)
    with pytest.raises(Refused, match="page token"):
        await client._call(client._sessions.ListTimers, api.ListTimersRequest(page_token="1.\0.1"))

    await client.delete_session(ada)
    assert await texts(client) == [long, "4"]
    await client.delete_user("bob")
    assert await texts(client) == []


async def test_retention_spares_a_session_with_a_timer_and_no_search_for_leases_loads_it(rig):
    rig.configure(retention={"days": 1})
    service, client = (await rig.run("session")).service, rig.client
    timed, busy, _ = [await client.create_session() for _ in range(3)]
    receipt = await client.submit(timed, "Later.", after=30 * DAY)
    await client.submit(busy, "Later.", after=30 * DAY)
    await client.submit(busy, "Now.")

    async def left():
        await service._deleter.expire(now_ms() + 2 * DAY * 1000)
        return {each.session_id async for each in client.list_sessions()}

    assert await service._database.read(reads.due_for_work, 2**62, None) == [busy]
    assert await left() == {timed, busy}
    await client.cancel_timer(timed, receipt.timer_id)
    assert await left() == {busy}


async def test_after_a_restore_only_a_timer_that_may_have_fired_is_held(restorer, drill, monkeypatch):
    # Or a timer that is just too late to have fired would count as due.
    monkeypatch.setattr(identity, "SKEW_MS", 0)
    clock = {"ahead_ms": 0}
    for module in (sweeper, identity, "pilothouse_session.store.committer"):
        target = f"{getattr(module, '__name__', module)}.now_ms"
        monkeypatch.setattr(target, lambda: now_ms() + clock["ahead_ms"])
    await drill.start()
    client = drill.client
    sessions = [await client.create_session() for _ in range(2)]
    fired, later = [
        (session, (await client.submit(session, "Pay.", after=days * DAY)).turn_id)
        for session, days in zip(sessions, (1, 3), strict=True)
    ]
    await restorer.back_up()
    clock["ahead_ms"] = 2 * DAY * 1000
    assert (await client.wait(*fired)).status == TurnStatus.COMPLETED

    await restorer.restore()

    assert await restorer.standing(fired) == HELD
    clock["ahead_ms"] = 4 * DAY * 1000
    assert (await client.wait(*later)).status == TurnStatus.COMPLETED
    assert len(drill.model.requests) == 2
    await client.resume(*fired)
    assert (await client.wait(*fired)).status == TurnStatus.COMPLETED
