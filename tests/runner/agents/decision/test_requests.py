"""A message that only mentions an action, or is in another language, leads to no proposal."""

import pytest

from bench.actions.customers import Message, visit_all
from pilothouse._common.system_one import NO_TIME_TO_READ
from pilothouse.errors import unavailable
from pilothouse.v1 import events_pb2 as ev
from pilothouse_judge.engines.base import Judgement
from pilothouse_judge.engines.local.engine import LocalEngine
from tests.judge.harness import READER
from tests.runner.agents.decision.desk import Desk

ORDER = "1234567890"
FAULTS = {
    "description": "Log a fault",
    "examples": [
        "My boiler has broken",
        "The lift was stuck",
        "A pipe burst last night",
        "The lamp stopped working",
    ],
    "handler": "hand_over",
    "parameters": {"message": {"source": "message"}},
    "reply": "Logged.",
}
QUOTES = FAULTS | {
    "description": "Send a quote",
    "examples": ["How much is a new roof?", "What does a boiler cost?", "How much would tiling be?"],
}


@pytest.fixture
def desk(rig):
    return Desk(rig)


async def chosen(desk, text):
    desk.session = await desk.client.create_session("desk")
    await desk.say(text)
    return (await desk.decisions())[-1].choice


@pytest.mark.models(reader=READER)
async def test_the_reader_tells_requests_from_the_rest(monkeypatch):
    monkeypatch.setenv("PILOTHOUSE_READER", "true")
    story = (
        "The garden behind the old stables was a delight to all of us in the warm days of last spring. " * 5
    )
    others = [
        "What's your cancellation policy? My booking is H-4821",
        "Cancel the airport pickup on H-4821 but keep the room",
        "If my visa is refused I will have to cancel H-7423",
        "We moved H-8834 to 4 April last week.",
        "How much is a double for 2 nights from 8 June?",
    ]
    stay = {"room": "double", "date": "2027-06-10", "nights": 3}
    requests = [
        Message("hotel", "A double room for 2 adults arriving June 10", "", "book", stay, ["nights"]),
        Message(
            "hotel", f"{story}Now please cancel my booking H-4821.", "", "cancel", {"booking": "H-4821"}, []
        ),
    ]
    visits = await visit_all([*(Message("hotel", text, "", None, {}, []) for text in others), *requests])
    assert [visit.choices[0].action for visit in visits] == [*["human"] * 4, "rates", "book", "cancel"]
    assert {visit.choices[0].fallback_reason for visit in visits[:4]} == {ev.FALLBACK_REASON_NO_REQUEST}
    assert [(visit.changes, visit.is_served) for visit in visits] == [(0, False)] * 5 + [(1, True)] * 2
    assert not any(choice.unread for visit in visits for choice in visit.choices)
    assert visits[0].choices[0].requested["cancel"] < 0.5 < visits[-1].choices[0].requested["cancel"]


async def test_without_the_reader_the_log_says_so_and_plain_questions_are_still_caught(desk):
    await desk.start({"refund": {"confirm": None}})
    asked = await chosen(desk, f"Could you refund {ORDER} for me?")
    assert (asked.outcome, asked.action, asked.unread) == (
        ev.ACTION_OUTCOME_CONFIRM,
        "refund",
        "the reader is off",
    )
    for text in [
        f"Is there a fee if I refund {ORDER}?",
        f"I might want a refund of {ORDER} next month",
        f"Thanks for refunding order {ORDER} so quickly",
    ]:
        choice = await chosen(desk, text)
        assert (choice.picked, choice.fallback_reason) == ("refund", ev.FALLBACK_REASON_NO_REQUEST), text
    tracked = await chosen(desk, f"Where has order {ORDER} got to?")
    assert (tracked.action, tracked.unread, dict(tracked.requested)) == ("track", "", {})
    assert "refund" not in dict(desk.done)


async def test_an_action_is_asked_for_as_its_examples_are(desk):
    await desk.start(
        {"fault": FAULTS, "quote": QUOTES, "refund": {"examples": ["Refund it", "Is it refundable?"]}}
    )
    wanted = {
        "My heater has broken": "fault",
        "How much is a new door?": "quote",
        "is it refundable?": "refund",
    }
    assert {text: (await chosen(desk, text)).action for text in wanted} == wanted


@pytest.mark.parametrize("before", [[], ["Refund my order"]])
async def test_an_untaught_language_changes_nothing(desk, before):
    await desk.start({"refund": {"confirm": False}})
    for text in [*before, f"Por favor, no hagan el refund del pedido {ORDER} todavía"]:
        await desk.say(text)
    assert (await desk.decisions())[-1].choice.fallback_reason == ev.FALLBACK_REASON_UNTAUGHT_LANGUAGE
    assert "refund" not in dict(desk.done)


async def test_a_taught_language_is_served_unread(desk):
    spanish = [
        "Quiero que me devuelvan el dinero",
        "Reembolsen mi pedido, por favor",
        "Necesito un reembolso del pedido",
    ]
    await desk.start({"refund": {"examples": ["Refund my order", *spanish]}})
    choice = await chosen(desk, f"Quiero el reembolso del pedido {ORDER}")
    assert (choice.action, choice.unread) == ("refund", "only English is read")


def reader_that(monkeypatch, answer):
    """`answer` gives the probability of a yes for a text, or None if the time runs out."""

    async def read(self, text, questions, seconds=None):
        if (yes := answer(text)) is None:
            raise unavailable(NO_TIME_TO_READ)
        return Judgement(dict.fromkeys(questions, (1 - yes, yes)), "scripted", 0, {})

    monkeypatch.setattr(LocalEngine, "read", read)


async def test_a_message_that_the_reader_had_no_time_for_changes_nothing_without_a_yes(desk, monkeypatch):
    await desk.start({"fault": FAULTS})
    reader_that(monkeypatch, lambda text: None)
    unconfirmed = await chosen(desk, f"Could you refund the postage of {ORDER}?")
    assert (unconfirmed.action, unconfirmed.fallback_reason) == ("person", ev.FALLBACK_REASON_TIMEOUT)
    assert "refund" not in dict(desk.done)
    proposed = await chosen(desk, "My heater has broken")
    assert (proposed.outcome, proposed.unread) == (ev.ACTION_OUTCOME_CONFIRM, NO_TIME_TO_READ)


async def test_a_reading_counts_though_there_is_no_time_for_the_examples(desk, monkeypatch):
    await desk.start({"refund": {"confirm": None}})
    other = f"Could you refund the postage of {ORDER}?"
    reader_that(monkeypatch, {other: 0.02}.get)
    choice = await chosen(desk, other)
    assert (choice.fallback_reason, choice.unread) == (ev.FALLBACK_REASON_NO_REQUEST, NO_TIME_TO_READ)


async def test_a_request_is_heard_after_a_story_about_something_else(desk, monkeypatch):
    await desk.start({"refund": {"confirm": None}})
    reader_that(monkeypatch, lambda text: 0.9)
    story = "I know your opening hours and what time you close on Sunday."
    choice = await chosen(desk, f"{story} Give me the money back")
    assert (choice.action, choice.asked_for) == ("refund", "order")
