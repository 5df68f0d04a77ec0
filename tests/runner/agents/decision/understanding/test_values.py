"""Dates, units, answers and corrections, at a hotel desk. The judge is scripted, to test the rules alone."""

import json

import pytest

from pilothouse.config._actions import Action, Parameter
from pilothouse.v1.events_pb2 import ActionChoice
from pilothouse_runner.agents.decision.understanding.parameters import (
    answer_in,
    changes_in,
    find_in,
    gather,
    spell,
)
from pilothouse_runner.agents.decision.understanding.state import DialogueState

WEDNESDAY = "2027-05-12"
DATE, NUMBER = Parameter(type="date"), Parameter(type="integer")
CODE = Parameter(pattern=r"H-\d{4}")
BOOK = {"arrive": DATE, "nights": NUMBER, "adults": NUMBER}
STAY = {"arrive": DATE, "leave": DATE}
INVALID = "invalid"


class Model:
    def __init__(self, values):
        self.values = values

    async def extract(self, messages, parameters):
        return self.values

    async def value(self, text, name, parameter):
        return {}


def action(parameters):
    return Action(description="Book", parameters=parameters)


def plain(findings):
    return {
        name: INVALID if each.invalid else each.values[0] if len(each.values) == 1 else list(each.values)
        for name, each in findings.items()
    }


def outcome(parameters, findings, state):
    """Each value, or else its candidates. What is simply to be asked for is left out."""
    got = gather(action(parameters), findings, state, state.message)
    open_ = {name: INVALID if name in got.invalid else each for name, each in got.missing.items()}
    return got.values | {name: each for name, each in open_.items() if each}


async def read(parameters, text, today=WEDNESDAY, model=None, **state):
    state = DialogueState(text, today=today, **state)
    return outcome(parameters, await find_in(action(parameters), text, state, Model(model)), state)


def answer(parameters, asked, text, candidates=(), **held):
    question = ActionChoice(asked_for=asked, candidates=candidates, parameters=json.dumps(held).encode())
    return plain(answer_in(action(parameters), question, text, DialogueState(text, today=WEDNESDAY)))


@pytest.mark.parametrize(
    ("text", "day"),
    [
        ("arriving June 10", "2027-06-10"),
        ("from 8 June?", "2027-06-08"),
        ("the 3rd of July", "2027-07-03"),
        ("Sept. 3rd, 2028", "2028-09-03"),
        ("june first", "2027-06-01"),
        ("the twenty-first of June", "2027-06-21"),
        ("10jun", "2027-06-10"),
        ("10-Jun-2028", "2028-06-10"),
        ("June\u00a010", "2027-06-10"),
        ("Thu, June 10", "2027-06-10"),
        ("June 10 next year", "2028-06-10"),
        ("January 5", "2028-01-05"),
        ("29 February", "2028-02-29"),
        ("May I come on May 20?", "2027-05-20"),
        ("move H-4821 to 2027-06-10.", "2027-06-10"),
        ("a room for 2 June 10", "2027-06-10"),
        ("10 June 2 adults", "2027-06-10"),
        ("25/06", "2027-06-25"),
        ("6/25/28", "2028-06-25"),
        ("25.06.2027", "2027-06-25"),
        ("07/07", "2027-07-07"),
        ("Friday 12/03", "2027-12-03"),
        ("Jun 10th '28", "2028-06-10"),
        ("the night of June 10", "2027-06-10"),
        ("June 10 looks good", "2027-06-10"),
        ("tomorrow May 13", "2027-05-13"),
        ("tonight", WEDNESDAY),
        ("tomorrow at 5pm", "2027-05-13"),
        ("the day after tomorrow", "2027-05-14"),
        ("in 3 days", "2027-05-15"),
        ("in two weeks", "2027-05-26"),
        ("a week from today", "2027-05-19"),
        ("for a week from Friday", "2027-05-14"),
        ("for 3 days from tomorrow", "2027-05-13"),
        ("on Friday", "2027-05-14"),
        ("on sat", "2027-05-15"),
        ("next Monday", "2027-05-17"),
        ("Friday next week", "2027-05-21"),
        ("on the 20th please", "2027-05-20"),
        ("the 3rd", "2027-06-03"),
        ("Thursday the 20th", "2027-05-20"),
        ("June 11, not June 10", "2027-06-11"),
        ("June 10, sorry, I meant June 11", "2027-06-11"),
        ("12/03", ["2027-12-03", "2028-03-12"]),
        ("next Friday", ["2027-05-14", "2027-05-21"]),
        ("Wednesday", [WEDNESDAY, "2027-05-19"]),
        ("June 10 or 11", ["2027-06-10", "2027-06-11"]),
        ("from June 10 to June 12", ["2027-06-10", "2027-06-12"]),
        ("31 June", INVALID),
        ("31/06", INVALID),
        ("June 45", INVALID),
        ("2027-13-01", INVALID),
        ("Monday 10 June", INVALID),
        ("yesterday", INVALID),
        ("10 June 2020", INVALID),
    ],
)
async def test_a_date_is_read_or_asked_about(text, day):
    assert await read({"day": DATE}, text) == {"day": day}


@pytest.mark.parametrize(
    "text",
    [
        "may I book a room",
        "2 may be enough",
        "wait a second",
        "a second room for one night",
        "2 adults",
        "in June 2 adults",
        "My booking is H-4821",
        "booking H-10/12",
        "what are my options?",
        "I sat in the sun",
        "we march on",
        "on the 2nd floor",
        "it costs 12.50",
        "call 555-1234",
        "are you open 24/7",
        "next week",
        "the day before June 10",
        "a week on Friday",
        "Friday week",
        "Good Friday",
        "the second Friday in June",
        "Friday in two weeks",
        "in 2 weeks on Friday",
        "in 2 weeks and 3 days",
        "the Friday after June 10",
        "the 10th of next month",
    ],
)
async def test_other_words_give_no_date(text):
    assert await read({"day": DATE}, text) == {}
    assert not answer({"day": DATE}, "day", text).get("day")


@pytest.mark.parametrize(
    ("tense", "text", "day"),
    [
        ("past", "June 10", "2026-06-10"),
        ("past", "on Friday", "2027-05-07"),
        ("past", "3 days ago", "2027-05-09"),
        ("past", "25/06/61", "1961-06-25"),
        ("past", "tomorrow", INVALID),
        ("any", "June 10", ["2026-06-10", "2027-06-10"]),
        ("any", "yesterday", "2027-05-11"),
    ],
)
async def test_the_tense_settles_the_year(tense, text, day):
    assert await read({"day": Parameter(type="date", tense=tense)}, text) == {"day": day}


async def test_a_remembered_date_serves_only_if_no_other_is_meant_and_it_has_not_passed():
    known = {"remembered": {"day": "2027-06-10"}}
    assert await read({"day": DATE}, "book it", **known) == {"day": "2027-06-10"}
    assert await read({"day": DATE}, "book it for next week", **known) == {}
    assert await read({"day": DATE}, "book it", today="2027-07-01", **known) == {}
    # It is not asked for first, and must stay open until it is.
    assert await read({"code": CODE, "day": DATE}, "book 12/03", **known) == {"day": INVALID}


@pytest.mark.parametrize(
    "text",
    [
        "from June 10 to June 12",
        "June 10-12",
        "10-12 June",
        "10th to 12th of June",
        "June 10 - June 12",
        "June 10-June 12",
        "between June 10 and June 12",
        "June 10 until the 12th",
        "June 10 to Saturday",
        "arriving June 10, leaving the 12th",
        "we leave on June 12 and arrive on June 10",
        "check-out June 12, check-in June 10",
        "June 12 departure, June 10 arrival",
        "June 10, checking out June 12",
    ],
)
@pytest.mark.parametrize("names", [("arrive", "leave"), ("check_in", "check_out"), ("arrival", "departure")])
async def test_two_dates_go_to_their_parameters(text, names):
    parameters = dict.fromkeys(reversed(names), DATE)
    assert await read(parameters, text) == dict(zip(names, ["2027-06-10", "2027-06-12"], strict=True))


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        ("arrive leave", "leaving June 12", {"leave": "2027-06-12"}),
        ("arrive leave", "a room on June 10", {"arrive": "2027-06-10"}),
        ("arrive leave", "change it to June 12", {}),
        ("arrive leave", "June 10 and June 12", {"arrive": ["2027-06-10", "2027-06-12"]}),
        ("arrive leave", "Dec 30 to Jan 2", {"arrive": "2027-12-30", "leave": "2028-01-02"}),
        ("arrive leave", "June 10 to June 12, 2028", {"arrive": "2028-06-10", "leave": "2028-06-12"}),
        ("arrive leave", "25/06-27/06", {"arrive": "2027-06-25", "leave": "2027-06-27"}),
        ("arrive leave", "June 12 to June 10", {"arrive": "2027-06-12", "leave": INVALID}),
        ("arrive", "arriving June 10 and leaving June 12", {"arrive": "2027-06-10"}),
        ("arrive", "I check out June 12", {}),
        ("new_date", "from June 12 to June 10", {"new_date": "2027-06-10"}),
        ("depart back", "back June 12, leaving June 10", {"depart": "2027-06-10", "back": "2027-06-12"}),
        (
            "dinner massage",
            "massage June 12, dinner June 10",
            {"dinner": "2027-06-10", "massage": "2027-06-12"},
        ),
    ],
)
async def test_a_date_goes_only_where_the_words_send_it(names, text, expected):
    assert await read(dict.fromkeys(names.split(), DATE), text) == expected


@pytest.mark.parametrize(
    ("text", "day"),
    [
        ("March", "2028-03-12"),
        ("the december one", "2027-12-03"),
        ("12 March", "2028-03-12"),
        ("Dec 3rd please", "2027-12-03"),
        ("the 3rd", "2027-12-03"),
        ("the 12th", "2028-03-12"),
        ("the first", "2027-12-03"),
        ("the 2nd", "2028-03-12"),
        ("the 2nd one", "2028-03-12"),
        ("March, not December", "2028-03-12"),
        ("not March", "2027-12-03"),
        ("14 March", "2028-03-14"),
        ("June first", "2027-06-01"),
        ("12/03", ["2027-12-03", "2028-03-12"]),
        ("yes", None),
        ("wait a second", None),
        ("I need to check with my wife first", None),
        ("First, is there a fee?", None),
        ("the same as the last time", None),
        ("first please", "2027-12-03"),
        ("I'd go for the first one", "2027-12-03"),
    ],
)
def test_an_answer_settles_an_ambiguous_date(text, day):
    assert answer(BOOK, "arrive", text, ["2027-12-03", "2028-03-12"]).get("arrive") == day


def test_the_day_of_leaving_is_counted_from_the_arrival():
    for text in ("the 12th", "Saturday", "June 12"):
        assert answer(STAY, "leave", text, arrive="2027-06-10") == {"leave": "2027-06-12"}


async def test_a_models_words_for_a_date_are_read_by_the_same_rules():
    day = {"day": Parameter(type="date", source="model")}
    assert await read(day, "mañana", model={"day": "tomorrow"}) == {"day": "2027-05-13"}
    assert await read(day, "12/03", model={"day": "12/03"}) == {"day": ["2027-12-03", "2028-03-12"]}
    assert await read(day, "pronto", model={"day": "soon"}) == {"day": INVALID}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A double room for 2 adults arriving June 10", {"adults": 2, "arrive": "2027-06-10"}),
        ("a double for 2 nights from 8 June", {"nights": 2, "arrive": "2027-06-08"}),
        ("3 nights 2 adults", {"nights": 3, "adults": 2}),
        ("nights: 3 adults: 2", {"nights": 3, "adults": 2}),
        ("one night", {"nights": 1}),
        ("a room for a night", {"nights": 1}),
        ("a 3-night stay", {"nights": 3}),
        ("twenty-one nights", {"nights": 21}),
        ("two weeks", {"nights": 14}),
        ("at $90 a night", {}),
        ("2 or 3 nights", {"nights": ["2", "3"]}),
        ("3 nights, not 2 nights", {"nights": 3}),
        ("2 adults Friday night", {"adults": 2, "arrive": "2027-05-14"}),
        ("a few nights", {}),
        ("a double for 2", {}),
        ("room 12 at 7", {}),
        ("two hundred and five nights", {"nights": INVALID}),
        ("1.5 nights", {"nights": INVALID}),
    ],
)
async def test_a_number_goes_by_its_unit(text, expected):
    assert await read(BOOK, text) == expected


@pytest.mark.parametrize(
    ("name", "keys", "text", "value"),
    [
        ("stay", {"units": ["night", "noche"]}, "2 adultos, 3 noches", 3),
        ("stay", {"description": "the number of nights"}, "2 adults, 3 nights", 3),
        ("guests", {}, "a table for 4 at 7", 4),
        ("guests", {}, "three people for 2 hours", 3),
        ("rooms", {}, "2 double rooms for 3 nights", 2),
        ("weight", {"units": ["kg"]}, "2 boxes of 15kg", 15),
        ("price", {"units": ["$", "dollars"]}, "2 of them at $30", 30),
        ("quantity", {}, "3 coffees", 3),
        ("order", {}, "Where is order 4821?", 4821),
        ("account", {}, "close #77 on June 10", 77),
        ("quantity", {}, "3 coffees on June 10, 2027 for H-4821", 3),
        ("quantity", {}, "3 on the 8th of June or 12/03, booking 4821, #77", 3),
    ],
)
async def test_units_come_from_the_config_the_name_or_the_description(name, keys, text, value):
    assert await read({name: Parameter(type="integer", **keys)}, text) == {name: value}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", {"nights": 3}),
        ("just one", {"nights": 1}),
        ("three please", {"nights": 3}),
        ("3, for 2 adults", {"nights": 3, "adults": 2}),
        ("2 adults", {"adults": 2}),
        ("2 children", {}),
        ("June 10", {"arrive": "2027-06-10"}),
        ("H-4821", {}),
        ("one moment", {}),
    ],
)
def test_an_answer_needs_no_unit_but_may_not_have_another(text, expected):
    assert answer(BOOK, "nights", text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "what are my options?",
        "what are my options",
        "Hmm, what do I need to do?",
        "is that extra?",
        "¿Cuáles hay?",
    ],
)
@pytest.mark.parametrize(
    "parameter",
    [DATE, Parameter(), Parameter(find=[r"\bto (.+)"]), Parameter(type="date", find=[r"\bto (.+)"])],
)
def test_a_question_is_no_answer(text, parameter):
    assert answer({"value": parameter}, "value", text) == {}


def test_a_question_is_an_answer_where_one_is_wanted():
    asking = {"topic": Parameter(accepts_questions=True)}
    assert answer(asking, "topic", "Why was I charged twice?") == {"topic": "Why was I charged twice?"}


@pytest.mark.parametrize(
    ("text", "value"),
    [("12 June", "12 June"), ("Can you move it to 12 June?", "12 June"), ("whenever you like", INVALID)],
)
def test_an_answer_has_the_shape_that_a_find_looks_for(text, value):
    assert answer({"day": Parameter(find=[r"(?i)\bto (\d+ \w+)"])}, "day", text) == {"day": value}


@pytest.mark.parametrize("name", ["Will Smith", "May", "Who Dares Ltd", "Do It Yourself Ltd"])
def test_a_name_is_not_taken_for_a_question(name):
    assert answer({"name": Parameter()}, "name", name) == {"name": name}


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("oh wait, make it 3 nights", {"nights": 3}),
        ("no, the 12th", {"arrive": "2027-06-12"}),
        ("Friday instead, and just one adult", {"arrive": "2027-06-11", "adults": 1}),
        ("make it 12/03", {"arrive": ["2027-12-03", "2028-03-12"]}),
        ("make it 3", {"nights": [], "adults": []}),
        ("one more night", {"nights": []}),
        ("yes, 2 nights from June 10", {}),
        ("yes, that's the one", {}),
        ("no", {}),
    ],
)
def test_a_correction_changes_only_what_it_names(text, changes):
    held = {"arrive": "2027-06-10", "nights": 2, "adults": 2}
    assert plain(changes_in(action(BOOK), held, text, DialogueState(text, today=WEDNESDAY))) == changes


def test_a_correction_without_a_name_needs_a_single_parameter_that_fits():
    state, held = DialogueState("", today=WEDNESDAY), {"arrive": "2027-06-10", "leave": "2027-06-12"}
    assert plain(changes_in(action({"nights": NUMBER}), {"nights": 2}, "make it 3", state)) == {"nights": 3}
    assert plain(changes_in(action(STAY), held, "make it June 11", state)) == {"arrive": [], "leave": []}
    assert plain(changes_in(action(STAY), held, "leaving the 13th", state)) == {"leave": "2027-06-13"}


@pytest.mark.parametrize("text", ["2 adults and 2 children", "my wife and 2 kids"])
async def test_part_of_a_party_is_not_its_size(text):
    assert await read({"guests": NUMBER}, text) == {}


@pytest.mark.parametrize(("filler", "last"), [("June 10 ", "June 11"), ("2 nights ", "3 nights")])
async def test_a_text_with_too_many_values_gives_none_and_no_older_one_serves(filler, last):
    remembered = {"arrive": "2027-07-01"} if "June" in last else {"nights": 5}
    parameters = {name: BOOK[name] for name in remembered}
    assert len(await read(parameters, filler * 40)) == 1
    assert await read(parameters, filler * 500 + last, remembered=remembered) == {}


def test_a_date_is_spelt_out():
    assert spell("2027-06-10", DATE) == "Thursday 10 June 2027"


PLAN = Parameter(choices=["basic", "plus", "check-up"])
DATA = Parameter(type="integer", units=["GB"])


@pytest.mark.parametrize(
    ("parameter", "text", "value"),
    [
        (DATE, "I won't make it tomorrow, please rebook", None),
        (DATE, "Our flight on 2 June was cancelled, so we need a new date", None),
        (DATE, "Friday is no good any more. The 18th of May?", "2027-05-18"),
        (DATE, "I can't do Thursday, could it be 9 June?", "2027-06-09"),
        (DATE, "I can't come until Friday", "2027-05-14"),
        (DATE, "I can't make it so move it to Friday", "2027-05-14"),
        (DATE, "Is Friday too soon?", "2027-05-14"),
        (Parameter(type="date", tense="past"), "My flight on 2 May was cancelled", "2027-05-02"),
        (DATA, "I've used all 20 GB already, I need a top-up", None),
        (DATA, "I've only got 1 GB left, please add 5 GB", 5),
        (PLAN, "I'm on basic and I want a bigger plan", None),
        (PLAN, "Get me off the plus plan", None),
        (PLAN, "Plus is too expensive, put me on basic", "basic"),
        (PLAN, "Switch me from basic to plus", "plus"),
        (PLAN, "a checkup, please", "check-up"),
        (PLAN, "a check up, please", "check-up"),
    ],
)
async def test_a_value_that_only_tells_how_things_stand_is_not_the_one_wanted(parameter, text, value):
    assert (await read({"it": parameter}, text)).get("it") == value


async def test_of_two_like_parameters_one_may_be_for_how_things_stand():
    assert await read({"old": PLAN, "new": PLAN}, "from basic to plus") == {"old": ["basic", "plus"]}


@pytest.mark.parametrize(
    ("meant", "texts"),
    [
        (True, ["Yes, two of them", "of course", "I do", "true", "Absolutely!", "ok then"]),
        (False, ["no breakfast", "I don\u2019t", "I do not", "of course not", "not really", "please don't"]),
        (None, ["no idea", "I don't know", "not sure", "nobody said", "yesterday", "cancel it"]),
    ],
)
def test_a_yes_or_no_parameter_goes_by_the_opening_of_the_answer(meant, texts):
    for text in texts:
        assert answer({"meal": Parameter(type="boolean")}, "meal", text).get("meal") is meant, text
