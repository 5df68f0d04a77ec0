"""A hotel desk with dates and numbers, through the whole runtime."""

from datetime import UTC, datetime, timedelta

import pytest
from pydantic import ValidationError

from pilothouse import Action, ActionSpace, AgentConfig, Config, Parameter, Refused
from pilothouse.testing import AsyncHarness
from tests.support.hotel import hotel

# In Tokyo it is already Thursday.
WEDNESDAY_NIGHT = datetime(2027, 5, 12, 23, 30, tzinfo=UTC)


def desk(action="book", **keys):
    """The judge is scripted to take every message for the one action."""
    return AsyncHarness(hotel(**keys), judge={"action": action}, now=WEDNESDAY_NIGHT)


async def says(h, text, **options):
    return (await h.run(text, **options)).answer


async def test_two_adults_are_not_two_nights_and_a_correction_books_once():
    proposal = "Book a room (room: double; the day you arrive: Thursday 10 June 2027; nights: {})?"
    async with desk() as h:
        assert await says(h, "A double room for 2 adults arriving June 10") == "How many nights?"
        assert await says(h, "2 adults") == "How many nights?"
        assert await says(h, "one night") == proposal.format(1)
        assert await says(h, "oh wait, make it 3 nights") == proposal.format(3)
        h.assert_not_called("book")
        assert await says(h, "yes") == "Booked from Thursday 2027-06-10."
        h.assert_called_once("book", room="double", arrive="2027-06-10", nights=3)


async def test_a_question_is_no_date_and_an_ambiguous_one_is_asked_about():
    async with desk("move") as h:
        assert await says(h, "I need to move booking H-4821") == "Please tell me the new day."
        assert await says(h, "what are my options?") == "Please tell me the new day."
        assert "Friday 3 December 2027 or Sunday 12 March 2028?" in await says(h, "12/03")
        assert "Sunday 12 March 2028" in await says(h, "March")
        await h.run("yes")
        h.assert_called_once("move", code="H-4821", day="2028-03-12")


@pytest.mark.parametrize(
    ("keys", "context", "day"),
    [
        ({}, None, "Thursday 13 May"),
        ({"time_zone": "Asia/Tokyo"}, None, "Friday 14 May"),
        ({"time_zone": "Asia/Tokyo"}, {"time_zone": "America/Lima"}, "Thursday 13 May"),
        ({}, {"time_zone": "Asia/Tokyo"}, "Friday 14 May"),
    ],
)
async def test_tomorrow_is_in_the_sessions_zone(keys, context, day):
    async with desk(**keys) as h:
        await h.run("A single for a night", context=context)
        assert day in await says(h, "tomorrow")


async def test_a_yes_after_midnight_books_the_day_that_was_proposed():
    async with desk() as h:
        await h.advance(timedelta(minutes=25))
        await h.run("A single for a night tomorrow")
        await h.advance(timedelta(minutes=10))
        await h.run("yes")
        h.assert_called_once("book", arrive="2027-05-13")


async def test_an_unknown_zone_is_refused():
    with pytest.raises(ValidationError, match="IANA time zone"):
        hotel(time_zone="Mars/Olympus")
    async with desk() as h:
        for zone in ("Mars/Olympus", "../etc/passwd", "Europe", "", 2):
            with pytest.raises(Refused, match=r"time_zone, .* is not a time zone.*Europe/Berlin"):
                await h.run("A single", context={"time_zone": zone})
        assert await says(h, "A single") == "Please tell me the day you arrive."


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"units": ["night"]}, "has units"),
        ({"type": "integer", "units": [" "]}, "blank"),
        ({"tense": "past"}, "has a tense"),
        ({"type": "date", "default": "tomorrow"}, "is not a date"),
        ({"type": "date", "source": "message"}, "is a date"),
    ],
)
def test_a_mistake_in_a_parameter_is_named(keys, problem):
    action = Action(description="Book", reply="Done.", parameters={"value": Parameter(**keys)})
    space = ActionSpace(
        fallback="help", actions={"book": action, "help": Action(description="Help", reply="No.")}
    )
    with pytest.raises(ValueError, match=problem):
        Config(agents={"desk": AgentConfig(decision=space)})
