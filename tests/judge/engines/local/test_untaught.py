import numpy as np
import pytest

from pilothouse.config._judge import JudgeConfig
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.engines.local.untaught import CHOICE_SCALE, MOST_CLAUSES, outcomes_of
from pilothouse_judge.questions import Choice

TOPICS = ["flights", "hotels", "food", "stocks", "chess", "weather", "music", "taxes", "golf", "poetry"]
TOOLS = {topic: f"Answers questions about {topic}." for topic in TOPICS}
TOOLS["office"] = "Books meeting rooms, orders stationery, resets passwords, and reports broken printers."


@pytest.fixture
async def ask(encoder_files, tmp_path):
    engine = LocalEngine(JudgeConfig(reader=False), tmp_path)

    async def ask(state, options):
        judgement = await engine.judge(state, {"q": Choice("Which tool?", options)})
        return dict(zip(options, judgement.probabilities["q"], strict=True))

    yield ask
    await engine.close()


async def test_one_clause_of_a_description_finds_its_option_among_many(ask):
    assert (await ask("The printer is jammed again", TOOLS))["office"] > 0.5


async def test_a_catch_all_among_many_described_options_takes_only_what_fits_none(ask):
    options = TOOLS | {"none": None}
    for state, right in [("My knee hurts", "none"), ("Will it rain tomorrow?", "weather")]:
        answer = await ask(state, options)
        assert max(answer, key=answer.get) == right


@pytest.mark.parametrize("description", [". . ", None, "a, " * 500])
async def test_a_description_of_any_shape_leaves_a_proper_answer(ask, description):
    answer = list((await ask("?", TOOLS | {"odd": description})).values())
    assert np.isfinite(answer).all() and sum(answer) == pytest.approx(1)


def test_a_long_description_costs_a_bounded_number_of_vectors():
    question = Choice("Which tool?", TOOLS | {"odd": ", ".join(map(str, range(500)))})
    assert len(outcomes_of(question, for_head=False).parts()[-1]) == 2 + MOST_CLAUSES


def test_a_head_still_gets_the_logits_that_it_was_fitted_to():
    outcomes = outcomes_of(Choice("Which tool?", TOOLS), for_head=True)
    assert outcomes.scale == CHOICE_SCALE
    assert outcomes.parts() == [((f"{name}: {text}", 1.0),) for name, text in TOOLS.items()]
