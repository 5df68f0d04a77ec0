"""Timers under a clock that the test moves."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from pilothouse import Agent, Refused, event_type, workflow
from pilothouse.config import Config
from pilothouse.testing import failure, hold
from pilothouse.types import RefusalReason, TurnStatus
from tests.runner.agents.decision.test_confirmation import ASKS, BOOK, Hotel
from tests.support.scripted import AuditedHarness

NOW = datetime(2030, 1, 1, 9, tzinfo=UTC)
HOUR = 3600
AGENT = Agent("desk")


async def waiting(harness, **filters):
    return [timer.text async for timer in harness.client.list_timers(**filters)]


def asked(harness):
    """What each request to the model ended with, without a timer's note."""
    return [request.messages[-1].text.rpartition("\n\n")[2] for request in harness.requests]


async def test_a_timer_waits_outside_the_queue_and_reaches_the_model_as_a_timer():
    async with AuditedHarness(AGENT, replies=["Hello.", "It has arrived."], now=NOW) as h:
        later = await h.run("Check the parcel", after=timedelta(hours=2), context={"order": 7})
        assert later.status == TurnStatus.QUEUED
        assert (await h.run("Hi")).answer == "Hello."
        session = await h.client.get_session(h.session_id)
        assert (session.timers, session.next_timer_time, session.title) == (1, later.due_time, "Hi")
        assert not session.queued_turn_ids
        assert await h.client.turn_events(h.session_id, later.turn_id) == []

        assert (await h.advance(2 * HOUR - 1)).answer == "Hello."
        turn = await h.advance(1)

        assert (turn.turn_id, turn.answer) == (later.turn_id, "It has arrived.")
        assert turn.trigger.due_time == later.due_time
        assert h.requests[-1].messages[-1].text == (
            '[Context from the application: {"order":7}]\n\n'
            "[A timer that was set at 2030-01-01T09:00:00Z was due at 2030-01-01T11:00:00Z. Its text "
            "follows. The user did not send it just now, and it does not answer or approve anything for "
            "them.]\n\nCheck the parcel"
        )
        entries = await h.client.transcript(h.session_id)
        kinds = [entry.WhichOneof("item") for entry in entries]
        assert kinds == ["timer_set", "input", "answer", "end", "input", "answer", "end"]
        assert [entries[n].input.input.HasField("trigger") for n in (1, 4)] == [False, True]
        assert await waiting(h) == []


async def test_timers_that_fall_due_behind_a_failed_turn_queue_in_order_past_a_full_inbox():
    config = Config(limits={"waiting_inputs": 1, "timers": 3})
    async with AuditedHarness(AGENT, config=config, replies=[failure("auth"), *"abcd"]) as h:
        assert (await h.run("first")).status == TurnStatus.FAILED
        for text, hours in (("late", 3), ("dropped", 2), ("soon", 1)):
            await h.run(text, after=hours * HOUR)
        _, dropped, _ = [timer async for timer in h.client.list_timers()]
        await h.advance(2 * HOUR)
        await h.run("typed")
        await h.advance(HOUR)

        assert await waiting(h) == []
        with pytest.raises(Refused, match="3 timers are already waiting"):
            await h.run("fourth", after=1)
        await h.client.cancel_timer(h.session_id, dropped.timer_id)
        await h.resume()

        assert asked(h) == ["first", "first", "soon", "typed", "late"]


async def test_a_timer_is_cancelled_by_its_id_or_its_turn_until_that_starts():
    async with AuditedHarness(AGENT, replies=[hold("Done.")]) as h:
        client, session = h.client, await h.new_session()
        one, two, three = [await client.submit(session, text, after=60) for text in "123"]
        for _ in range(2):
            await client.cancel_timer(session, one.timer_id, reason="No need.", idempotency_key="k")
        await client.cancel(session, two.turn_id)

        assert not (await h.advance(1)).turn_id
        turn = await client.wait(session, one.turn_id)
        assert (turn.status, turn.reason) == (TurnStatus.CANCELLED, "No need.")
        assert [event async for event in client.follow(session, one.turn_id)] == []
        await h.advance(60)
        for timer_id in (one.timer_id, three.timer_id, "", "nonsense"):
            with pytest.raises(Refused) as refused:
                await client.cancel_timer(session, timer_id)
            assert refused.value.reason == RefusalReason.UNKNOWN_INPUT
        await h.release()

        assert asked(h) == ["3"]
        ends = [entry.timer_end for entry in await client.transcript(session) if entry.HasField("timer_end")]
        assert [(end.timer_id, bool(end.cancelled_by)) for end in ends] == [
            (one.timer_id, True),
            (two.timer_id, True),
        ]


@pytest.mark.parametrize("when", ["crash_before", "crash_after"])
async def test_a_crash_as_it_fires_gives_one_turn(when):
    async with AuditedHarness(AGENT, replies=["Once."]) as h:
        await h.run("Go", at=h.now + timedelta(days=400), idempotency_key="k")
        getattr(h, when)("timer/end")

        assert (await h.advance(timedelta(days=800))).answer == "Once."
        assert [event_type(event) for event in h.events].count("turn/start") == 1


async def test_a_timer_obeys_the_budget_and_manual_dispatch():
    async with AuditedHarness(AGENT, config=Config(dispatch="manual"), replies=["Now."]) as h:
        await h.run("Go", after=0)
        assert (await h.wait()).status == TurnStatus.QUEUED
        await h.client.set_budget(h.session_id, session={"steps": 0})
        await h.client.start(h.session_id)
        assert (await h.wait()).status == TurnStatus.FAILED
        await h.client.set_budget(h.session_id, session={"steps": 1})
        assert (await h.resume()).answer == "Now."


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"after": -1}, "from 0 to ten years"),
        ({"after": float("nan")}, "from 0 to ten years"),
        ({"after": timedelta(days=4000)}, "from 0 to ten years"),
        ({"after": 10**400}, "out of range"),
        ({"after": "1h"}, "give a timedelta"),
        ({"at": datetime(2031, 1, 1)}, "no time zone"),
        ({"at": datetime(2041, 1, 1, tzinfo=UTC)}, "over ten years"),
        ({"at": "tomorrow"}, "give a datetime"),
        ({"after": 1, "at": NOW}, "both after and at"),
        ({"after": 1, "supersede": True}, "cannot supersede"),
    ],
)
async def test_a_bad_time_is_refused_and_stores_nothing(given, why):
    async with AuditedHarness(AGENT, now=NOW) as h:
        with pytest.raises(Refused, match=why):
            await h.run("Go", **given)
        assert h.events == []


async def test_a_time_that_has_passed_is_due_at_once():
    async with AuditedHarness(AGENT, replies=["Late."], now=NOW) as h:
        assert (await h.run("Go", at=datetime(1960, 1, 1, tzinfo=UTC))).answer == "Late."


async def test_a_fork_and_an_import_keep_the_record_and_fire_nothing(tmp_path):
    async with AuditedHarness(AGENT, replies=["Fired.", "Hello.", "Again."]) as h:
        await h.run("first", after=1)
        await h.advance(1)
        later = await h.run("second", after=HOUR)
        await h.run("Hi")
        await h.client.export_session(h.session_id, tmp_path / "export")
        copies = [
            await h.client.fork_session(h.session_id),
            await h.client.import_session(tmp_path / "export"),
        ]

        assert await waiting(h) == ["second"]
        await h.advance(HOUR)

        assert asked(h) == ["first", "Hi", "second"]
        turns = [await h.client.get_turn(copy, later.turn_id) for copy in copies]
        assert [turn.reason for turn in turns] == ["the session was forked", "the session was imported"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda events: events[0]["timerSet"].update(turnId="turn_other"),
        lambda events: events[0]["timerSet"]["input"]["trigger"].update(timerId="a b"),
        lambda events: events[2]["timerEnd"].pop("fired"),
        lambda events: events[2]["timerEnd"].update(timerId="timer_other"),
    ],
)
async def test_an_export_whose_timers_do_not_add_up_is_refused(tmp_path, spoil):
    async with AuditedHarness(AGENT, replies=["Fired."]) as h:
        await h.run("first", after=0)
        await h.client.export_session(h.session_id, path := tmp_path / "export")
        header, *events = map(json.loads, path.read_text().splitlines())
        spoil(events)
        path.write_text("".join(json.dumps(each) + "\n" for each in (header, *events)))

        with pytest.raises(Refused, match="does not follow from the events before it"):
            await h.client.import_session(path)


async def test_a_timer_is_never_the_users_yes_or_no():
    async with Hotel() as h:
        for text in ("yes", "no"):
            assert await h.says(BOOK) == ASKS
            assert await h.says(text, after=0) == "Ring us."
        h.assert_not_called("book")
        assert await h.says(BOOK, "yes") == "Booked 2."


async def test_a_workflow_is_told_what_woke_it():
    @workflow
    async def report(flow, text):
        return f"{text} {flow.trigger.timer_id if flow.trigger else 'asked'}"

    async with AuditedHarness(report) as h:
        assert (await h.run("Now")).answer == "Now asked"
        receipt = await h.client.submit(h.session_id, "Later", after=HOUR)
        assert (await h.advance(HOUR)).answer == f"Later {receipt.timer_id}"
