"""What the default reader answers, over gRPC. `make eval` has the figures."""

import itertools

import pytest
import pytest_asyncio

from pilothouse.config import Config, JudgeConfig
from pilothouse.config._judge import DEFAULT_READER
from pilothouse_judge.engines.local.reader import foreign
from tests.judge.harness import READER, serving

pytestmark = [pytest.mark.models(reader=READER), pytest.mark.asyncio(loop_scope="module")]

TRIP = "I fly from New York to New Delhi on Monday."
ANGRY = {"type": "noul", "instructions": "Is the customer angry?"}
CITIES = [
    "Oslo",
    "Rome",
    "Lima",
    "Cairo",
    "Tokyo",
    "Paris",
    "Berlin",
    "Madrid",
    "Lisbon",
    "Vienna",
    "Dublin",
    "Prague",
    "Athens",
    "Seoul",
]
FILLER = "The team went over the plan for the quarter. Nobody had anything to add about the budget. "


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def judge():
    async with serving(Config(judge=JudgeConfig(reader=READER))) as judge:
        yield judge


def city(direction, names):
    instructions = f"Which city does the traveller {direction}?"
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(names)}


async def test_the_reader_is_on_by_default_and_the_config_wins_over_the_environment(monkeypatch):
    assert (JudgeConfig().reader_name, JudgeConfig(reader="mine").reader_name) == ("", "mine")
    monkeypatch.setenv("PILOTHOUSE_READER", "./theirs")
    assert (JudgeConfig().reader_name, JudgeConfig(reader=False).reader_name) == ("./theirs", "")
    monkeypatch.delenv("PILOTHOUSE_READER")
    assert JudgeConfig().reader_name == DEFAULT_READER


@pytest.mark.parametrize("others", [["Paris"], CITIES], ids=["few", "short-listed"])
async def test_the_instructions_decide_between_options_of_several_tokens(judge, others):
    names = ["New Delhi", *others, "New York"]
    leaves, goes = [await judge.ask(TRIP, city(direction, names)) for direction in ("leave from", "go to")]
    assert (leaves["choice"], goes["choice"]) == ("New York", "New Delhi")
    assert sum(goes["probabilities"].values()) == pytest.approx(1)


async def test_the_order_of_the_options_changes_nothing(judge):
    orders = itertools.permutations(["Paris", "New York", "New Delhi"])
    first, *rest = [(await judge.ask(TRIP, city("go to", names)))["probabilities"] for names in orders]
    assert rest == [pytest.approx(first, abs=1e-4)] * 5


async def test_a_noul_needs_only_instructions(judge):
    assert (await judge.ask("I was charged twice, this is outrageous!", ANGRY))["noul"] > 0.7
    assert (await judge.ask("Thanks, the parcel came early and I love it.", ANGRY))["noul"] < 0.3


async def test_criteria_say_what_counts(judge):
    def about(yes, no):
        return {"type": "noul", "criteria": {"true": yes, "false": no}}

    cat, dog = "The pet is a cat", "The pet is a dog"
    assert (await judge.ask("My puppy barks all night.", about(dog, cat)))["noul"] > 0.5
    assert (await judge.ask("My puppy barks all night.", about(cat, dog)))["noul"] < 0.5


async def test_a_score(judge):
    question = {"type": "score", "instructions": "How was the meal?", "criteria": ["bad", "okay", "great"]}
    assert (await judge.ask("Cold, late and inedible.", question))["score"] < 0.5
    assert (await judge.ask("The best dinner I have had in years.", question))["score"] > 1.5


async def test_a_json_state(judge):
    question = {"type": "noul", "instructions": "Did the upload succeed?"}
    assert (await judge.ask({"task": "upload", "result": {"status": "done"}}, question))["noul"] > 0.5
    assert (await judge.ask({"task": "upload", "result": {"error": "disk full"}}, question))["noul"] < 0.5


async def test_the_passage_that_matters_is_found_in_a_long_state(judge):
    state = f"{FILLER * 200}{TRIP} {FILLER * 200}"
    assert (await judge.ask(state, city("leave from", ["New Delhi", "New York"])))["choice"] == "New York"


async def test_it_stays_unsure_of_a_sum(judge):
    question = {"type": "noul", "instructions": "Is the total over 500 euros?"}
    for count in (7, 17):
        assert (
            0.25
            < (await judge.ask(f"{count} chairs at 43 euros and a desk at 120.", question))["noul"]
            < 0.75
        )


@pytest.mark.parametrize(
    ("state", "instructions", "reason"),
    [
        ("我被扣了两次钱", "Is the customer angry?", "script of the state"),
        ("😡😡😡", "Is the customer angry?", "script of the state"),
        ("I am furious.", "客户生气了吗", "script of the question"),
        ("I am furious.", "Is the customer angry? " * 100, "over 2,000 characters"),
    ],
    ids=["state", "emoji", "question", "length"],
)
async def test_what_it_cannot_read_is_said_in_the_answer(judge, state, instructions, reason):
    answer = await judge.ask(state, {"type": "noul", "instructions": instructions})
    assert reason in answer["unread"]
    assert 0.3 < answer["noul"] < 0.7


@pytest.mark.parametrize("names", [["😀", "😡"], ["茶", "coffee"], ["new_york", "new york"]])
async def test_options_that_it_cannot_spell_or_tell_apart_go_unread(judge, names):
    assert "tell them apart" in (await judge.ask(TRIP, city("go to", names)))["unread"]


async def test_an_evaluation_tells_the_reader_from_the_encoder(judge):
    rows = [{"state": state, "label": "true"} for state in ("I am furious.", "我很生气", "气死我了")]
    evaluation = await judge.client.evaluate(ANGRY, rows)
    assert evaluation.answered_by == ["reader", "untaught"]
    assert evaluation.unread == {"the reader does not know the script of the state": 2}


@pytest.mark.parametrize(
    ("state", "is_tempered"),
    [
        ("Estoy muy enfadado, me han cobrado dos veces.", True),
        ("I am very angry, you charged me twice.", False),
        ("kubectl rollout undo nginx --namespace prod", False),
    ],
)
async def test_it_is_less_sure_of_another_language(judge, monkeypatch, state, is_tempered):
    given = (await judge.ask(state, ANGRY))["noul"]
    monkeypatch.setattr(foreign, "_POWER", 1)
    plain = (await judge.ask(state, ANGRY))["noul"]
    assert (0 < (given - 0.5) / (plain - 0.5) < 0.999) == is_tempered


async def test_the_english_encoder_is_not_sure_of_chinese(judge):
    criteria = {"billing": "Charges and refunds", "shipping": "Parcels and delivery"}
    answer = await judge.ask("我的包裹在哪里", {"type": "choice", "criteria": criteria})
    assert max(answer["probabilities"].values()) < 0.7


async def test_the_english_encoder_is_not_left_with_spanish(judge):
    criteria = {"billing": "Charges and refunds", "shipping": "Parcels and delivery"}
    answer = await judge.ask("Me han cobrado dos veces este mes.", {"type": "choice", "criteria": criteria})
    assert "unread" not in answer
