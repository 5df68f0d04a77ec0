"""How parameters are found, checked and asked for. The judge is scripted, to test the rules alone."""

import json

import pytest

from pilothouse.config._actions import Action, ActionSpace, Parameter
from pilothouse.v1 import events_pb2 as pb
from pilothouse_runner.agents.decision.understanding.choice import choose
from pilothouse_runner.agents.decision.understanding.state import DialogueState

ONE, TWO = "1111111111", "2222222222"
TICKET = Parameter(pattern=r"\d{10}")


class Sure:
    """Takes every text for the one action."""

    effects = foreign = frozenset()

    def __init__(self, values=None, extracted=None):
        self.values, self.extracted = values or {}, extracted or {}

    async def actions(self, texts):
        return [{"book": 0.99, "none": 0.01} for _ in texts]

    async def value(self, text, name, parameter):
        return self.values

    async def extract(self, messages, parameters):
        return self.extracted


async def book(parameters, message, classifier=None, **state):
    actions = {
        "book": Action(description="Book a seat", parameters=parameters),
        "person": Action(description="Talk to a person"),
    }
    space = ActionSpace(actions=actions, fallback="person")
    return await choose(space, DialogueState(message, **state), classifier or Sure())


def taken(choice):
    assert choice.outcome == pb.ACTION_OUTCOME_ACT
    return json.loads(choice.parameters)


def asked(choice):
    assert choice.outcome == pb.ACTION_OUTCOME_ASK
    return choice.asked_for, list(choice.candidates), list(choice.invalid)


@pytest.mark.parametrize(
    "message",
    [
        f"book {ONE}",
        f"book #{ONE}.",
        f"book ({ONE}), please",
        f'book "{ONE}"',
        f"ticket:{ONE}",
        f"book ticket no {ONE}",
        f"book\u00a0{ONE}\r\n",
        f"book {ONE}, yes {ONE}",
        f"book {ONE} for 2 days from 2031-05-06 at $12.50",
        f"not {TWO}, {ONE}",
        f"book {ONE}, not {TWO}",
        f"book {ONE} instead of ticket {TWO}",
        f"book {TWO}, sorry, I meant {ONE}",
    ],
)
async def test_a_pattern_is_found_as_a_whole_token(message):
    assert taken(await book({"ticket": TICKET}, message)) == {"ticket": ONE}


@pytest.mark.parametrize(
    "token",
    [
        "12345abc",
        "12345678901",
        "123456789",
        f"{ONE}x",
        f"A{ONE}",
        f"{ONE}-2",
        f"{ONE}.5",
        f"{ONE}\u200b1",
        "".join(chr(0x660 + digit) for digit in range(10)),
        "\uff11" * 10,
    ],
)
async def test_a_near_miss_is_invalid_and_no_older_value_takes_its_place(token):
    choice = await book({"ticket": TICKET}, f"book {token}", remembered={"ticket": TWO}, earlier=[TWO])
    assert asked(choice) == ("ticket", [], ["ticket"])


async def test_a_telephone_number_does_not_stand_in_for_a_mistyped_value():
    choice = await book({"ticket": TICKET}, f"book ticket 123, call me on {ONE}")
    assert asked(choice) == ("ticket", [], ["ticket"])


async def test_a_value_that_is_ruled_out_is_not_recalled():
    choice = await book({"ticket": TICKET}, f"book it, but not {ONE}", remembered={"ticket": ONE})
    assert choice.outcome != pb.ACTION_OUTCOME_ACT


@pytest.mark.parametrize("answer", [TWO, "the second one", "the one ending in 222", f"not {ONE}, {TWO}"])
async def test_two_values_are_asked_about(answer):
    question = await book({"ticket": TICKET}, f"book {ONE} or {TWO}")
    assert asked(question) == ("ticket", [ONE, TWO], [])
    assert taken(await book({"ticket": TICKET}, answer, question=question)) == {"ticket": TWO}


@pytest.mark.parametrize(
    "state",
    [
        {"earlier": [f"I have {TWO}", f"and I have {ONE}", "hello"]},
        {"remembered": {"ticket": ONE}},
        {"earlier": [f"I have {ONE}"], "context": {"ticket": TWO}},
        {"context": {"ticket": ONE}},
    ],
)
async def test_the_latest_earlier_value_serves_unless_another_is_meant(state):
    assert taken(await book({"ticket": TICKET}, "book it", **state)) == {"ticket": ONE}
    assert asked(await book({"ticket": TICKET}, "book my other ticket", **state))[0] == "ticket"
    forgetful = Parameter(pattern=r"\d{10}", remember=False)
    assert asked(await book({"ticket": forgetful}, "book it", **state))[0] == "ticket"


async def test_parameters_are_asked_for_in_turn_and_kept():
    parameters = {"ticket": TICKET, "name": Parameter(), "seats": Parameter(type="integer", maximum=9)}
    choice = await book(parameters, "book")
    for name, answer in [("ticket", ONE), ("name", "It's Ada Byron, thanks"), ("seats", "40")]:
        assert choice.asked_for == name
        choice = await book(parameters, answer, question=choice)
    assert asked(choice) == ("seats", [], ["seats"])
    choice = await book(parameters, "three", question=choice)
    assert taken(choice) == {"ticket": ONE, "name": "Ada Byron", "seats": 3}


async def test_asking_too_often_falls_back():
    choice = await book({"ticket": TICKET}, "book")
    for _ in range(3):
        assert choice.asked_for == "ticket"
        choice = await book({"ticket": TICKET}, "12345abc", question=choice)
    assert (choice.action, choice.fallback_reason) == ("person", pb.FALLBACK_REASON_INVALID_PARAMETERS)


@pytest.mark.parametrize(
    ("parameter", "message", "value"),
    [
        (Parameter(find=[r"\bto ([A-Z]\w+)"]), "book a seat to Zürich today", "Zürich"),
        (Parameter(pattern=r"^[A-Z]{2}-\d+$"), "book LX-318.", "LX-318"),
        (Parameter(choices=["large", "extra large"]), "book an Extra Large one", "extra large"),
        (Parameter(choices=["aisle", "window"]), "book a window, not an aisle", "window"),
        (Parameter(choices=["aisle", "window"]), "book, no aisle, a window", "window"),
        (Parameter(choices=["S", "M"], default="S"), "I'm booking", "S"),
        (Parameter(type="number"), "book for $1,250.50", 1250.5),
        (Parameter(type="integer"), "book two of the blue one", 2),
        (Parameter(type="boolean"), "book with value", True),
        (Parameter(source="message", max_length=7), " book it now", "book it"),
    ],
)
async def test_each_shape_of_value(parameter, message, value):
    assert taken(await book({"value": parameter}, message)) == {"value": value}


async def test_the_judge_picks_a_choice_that_is_only_implied():
    seat = {"seat": Parameter(choices=["aisle", "window"])}
    assert taken(await book(seat, "book a view", Sure({"window": 0.9, "none": 0.1}))) == {"seat": "window"}
    assert asked(await book(seat, "book a seat", Sure({"window": 0.4, "aisle": 0.3})))[0] == "seat"


async def test_the_user_cannot_supply_what_comes_from_the_context():
    account = {"account": Parameter(source="context", key="user", pattern=r"\d{10}")}
    assert taken(await book(account, f"book for account {TWO}", context={"user": ONE})) == {"account": ONE}
    choice = await book(account, f"book for account {TWO}", remembered={"account": TWO})
    assert (choice.fallback_reason, choice.invalid) == (pb.FALLBACK_REASON_INVALID_PARAMETERS, ["account"])


@pytest.mark.parametrize(
    ("message", "value"),
    [(f"book {ONE}", TWO), (f"book {ONE}9", ONE), (f"book {ONE}", [ONE]), ("book 12345abc", "12345abc")],
)
async def test_a_models_value_must_be_valid_and_in_the_users_words(message, value):
    ticket = {"ticket": Parameter(source="model", pattern=r"\d{10}")}
    assert taken(await book(ticket, f"book {ONE}", Sure(extracted={"ticket": ONE}))) == {"ticket": ONE}
    assert asked(await book(ticket, message, Sure(extracted={"ticket": value}))) == ("ticket", [], ["ticket"])


@pytest.mark.parametrize("parameter", [Parameter(pattern=r"(a|aa)+b"), Parameter(find=[r"((?:a|aa)+)\1b"])])
async def test_a_pattern_that_backtracks_without_end_times_out(parameter):
    with pytest.raises(TimeoutError):
        await book({"code": parameter}, "book " + "a" * 3000 + "c b")


@pytest.mark.parametrize("filler", ["so it goes. ", "x", " ", "1 ", "a1-", ",", "no ", "oh ", "\n"])
async def test_a_long_message_is_read_at_both_ends(filler):
    message = f"book this\n{filler * (200_000 // len(filler))}\nand it is ticket {ONE}"
    assert taken(await book({"ticket": TICKET}, message)) == {"ticket": ONE}


async def test_no_older_value_serves_when_part_of_the_message_was_not_read():
    padding = "so it goes. " * 1000
    choice = await book({"ticket": TICKET}, f"book {padding} {ONE} {padding}", remembered={"ticket": TWO})
    assert asked(choice)[0] == "ticket"


@pytest.mark.parametrize(("answer", "value"), [("Yes, please", True), ("no", False), ("No thanks", False)])
async def test_no_answers_a_yes_or_no_question_and_calls_nothing_off(answer, value):
    meal = {"meal": Parameter(type="boolean")}
    assert taken(await book(meal, answer, question=await book(meal, "book"))) == {"meal": value}
    assert taken(await book(meal, "book it with no meal")) == {"meal": False}
