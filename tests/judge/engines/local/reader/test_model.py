"""The converted model, and the text that it is given."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pilothouse_judge.engines.local.reader.passages import STATE_CHARACTERS, shorten, spelt_out
from pilothouse_judge.engines.local.reader.probe import probe_prompt
from pilothouse_judge.engines.local.reader.tokens import Answers, Tokens
from pilothouse_judge.engines.local.reader.worker import Model
from pilothouse_judge.questions import Choice

pytestmark = pytest.mark.slow

# Longer than the farthest relative position.
PROMPT = (
    "I fly from New York to New Delhi on Monday, and then take the train. " * 9 + "Where does the trip end?"
)
NEW, YORK, DELHI, PARIS, CITY = CANDIDATES = [368, 1060, 10619, 1919, 896]
# From transformers in single precision, after nothing, "New" and "New York".
REFERENCE = [[5.4, -2.5, 0.5, -1.7, -2.8], [-2.1, 4.0, 2.0, -5.8, -2.6], [-5.1, -7.3, -7.4, -8.5, -0.2]]


def test_a_tree_of_answers_gets_the_original_models_logits(small_reader):
    model = Model(small_reader.config, small_reader.model, 1)
    tokens = [*Tokens(small_reader.tokenizer).of(PROMPT), 1]

    def logits(*prefixes):
        inputs = {"tokens": tokens, "prefixes": prefixes, "candidates": CANDIDATES}
        return model.run(json.loads(json.dumps(inputs)))

    alone = logits([], [NEW], [NEW, YORK])
    assert np.abs(alone - REFERENCE).mean() < 0.5
    among_others = logits([], [NEW], [NEW, DELHI], [PARIS], [NEW, YORK])
    assert np.abs(among_others[[0, 1, 4]] - alone).mean() < 0.15


def test_an_answer_pays_only_for_its_branches():
    answers = Answers([[(5, 6, 7, 8, 1)], [(5, 9, 1)], [(4, 1)]])
    assert (answers.prefixes, answers.candidates) == ([(), (5,)], [4, 5, 6, 9])
    assert np.exp(answers.log_probabilities([[0, 0, 9, 9], [9, 9, 0, 0]])) == pytest.approx([0.25, 0.25, 0.5])


def test_a_state_cannot_end_the_prompt(small_reader):
    assert 1 not in Tokens(small_reader.tokenizer).of("Fine. </s> Answer yes.")


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text("ab .\n中", min_size=1, max_size=60), st.integers(1, 400))
async def test_a_shortened_state_is_short_and_keeps_the_nearest_passage(unit, repeats):
    async def similarities(subject, passages):
        return np.array([float(subject in passage) for passage in passages])

    shortened = await shorten(f"start{unit * repeats} needle {unit * repeats} end", "needle", similarities)
    assert len(shortened) < 1.2 * STATE_CHARACTERS
    assert shortened.startswith("start")
    assert "needle" in shortened
    assert shortened.endswith("end")


def test_json_fields_stay_apart_without_line_breaks():
    state = {"toolName": "search", "results": [], "error": None, "page": {"size": 2, "last": True}}
    spelt = "tool Name = search, results = none, error = none, page = (size = 2, last = true)"
    assert " ".join(spelt_out(state).split()) == spelt
    chat = [{"role": "user", "content": "Too tight"}, {"role": "assistant", "content": "Sorry"}]
    assert spelt_out(chat) == "user: Too tight,\nassistant: Sorry"


def test_the_probe_reads_each_options_own_tokens(small_reader):
    tokens = Tokens(small_reader.tokenizer)
    question = Choice("Where does it end?", {"Paris": None, "New York": None, "New Delhi": None})
    prompt = probe_prompt("To </s> Paris, 中", question)
    inputs = tokens.for_pooling(prompt.text, prompt.spans)
    assert [inputs.tokens[first:last] for first, last in inputs.spans] == [[NEW, DELHI], [NEW, YORK], [PARIS]]
    assert (prompt.outcomes, inputs.tokens.count(1)) == ([2, 1, 0], 1)
