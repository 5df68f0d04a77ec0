"""Answers a short question from the first half of the default model, by logistic regression.

It needs neither the second half nor the words that ask for an answer, so it takes half the time. On a noul it
is also more accurate than the model's own yes or no. `scripts/train-reader` fits it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pilothouse_judge.engines.local.features import Array, option_text, softmax, to_text, unit_rows
from pilothouse_judge.engines.local.reader.process import ReaderProcess
from pilothouse_judge.engines.local.reader.prompts import (
    MOST_LISTED,
    compares,
    lower_first,
    subject_of,
)
from pilothouse_judge.engines.local.reader.tokens import Tokens
from pilothouse_judge.questions import Choice, Noul, Question

PROBE_FILE = Path(__file__).with_name("probe.npz")
# Another CPU's rounding stays above it, and a model with other weights does not.
_SAME_MODEL_COSINE = 0.98

# The longest that it was fitted to.
_STATE_CHARACTERS = 160
_QUESTION_CHARACTERS = 160
_OPTION_CHARACTERS = 80

# Below this, the whole model is asked about the options too.
_SURE = 0.7


@dataclass(frozen=True)
class ProbePrompt:
    text: str
    # The parts whose mean vectors are read: a noul's state and question, or else each option.
    spans: list[tuple[int, int]]
    is_noul: bool
    # Each answer's place among the question's outcomes.
    outcomes: Sequence[int]
    # With less, the whole model is asked too.
    least_probability: float


@dataclass(frozen=True)
class Probe:
    weights: Array
    bias: Array
    option_weights: Array
    # The features of FINGERPRINT.
    fingerprint: Array

    def answer(self, prompt: ProbePrompt, pooled: Array) -> Array:
        """The probabilities by outcome."""
        if prompt.is_noul:
            logits = np.array([0, pooled.ravel() @ self.weights + self.bias])
        else:
            logits = pooled @ self.option_weights
        return np.asarray(softmax(logits)[np.argsort(prompt.outcomes)])


def probe_prompt(state: str, question: Question) -> ProbePrompt | None:
    """None unless they are like those that the probe was fitted to."""
    asked = to_text(question.instructions)
    is_one_question = asked.endswith("?") and asked.count("?") == 1
    if len(state) > _STATE_CHARACTERS or len(asked) > _QUESTION_CHARACTERS:
        return None
    if compares(state, subject_of(question)):
        return None
    if isinstance(question, Noul):
        no, yes = (lower_first(to_text(side)).rstrip(".") for side in (question.if_false, question.if_true))
        if not (no or yes):
            return _noul(state, asked, 0) if is_one_question else None
        # With no instructions, the question is which of the two holds.
        if not (asked and yes) or max(len(no), len(yes)) > _OPTION_CHARACTERS:
            return None
        # Only the whole model reads the criterion for no.
        return _noul(state, f"{asked} Is it true that {yes}?", math.inf if no else 0)
    if not is_one_question:
        return None
    if isinstance(question, Choice):
        names = list(question.options)
        # In an order of their own, so that the caller's cannot change the answer.
        places = sorted(range(len(names)), key=names.__getitem__)
        options = [option_text(names[at], question.options[names[at]]) for at in places]
    else:
        options = [to_text(level) for level in question.levels]
        places = list(range(len(options)))
    if len(options) > MOST_LISTED or max(map(len, options)) > _OPTION_CHARACTERS:
        return None
    text, spans = f'"{state}" {asked} ', []
    for place, option in enumerate(options):
        text += "" if place == 0 else " or " if place == len(options) - 1 else ", "
        spans.append((len(text), len(text := text + option.rstrip("."))))
    return ProbePrompt(f"{text}?", spans, False, places, _SURE)


def _noul(state: str, asked: str, least_probability: float) -> ProbePrompt:
    text, middle = f'"{state}" {asked}', len(state) + 2
    return ProbePrompt(text, [(0, middle), (middle, len(text))], True, (0, 1), least_probability)


FINGERPRINT = _noul("The parcel came late, and the box was torn.", "Is the customer complaining?", 0)


async def features_of(process: ReaderProcess, tokens: Tokens, prompt: ProbePrompt) -> Array:
    return np.array(await process.run(tokens.for_pooling(prompt.text, prompt.spans)))


async def probe_for(process: ReaderProcess, tokens: Tokens) -> Probe | None:
    """None unless this is the model that it was fitted to, under whatever name."""
    with np.load(PROBE_FILE) as stored:
        probe = Probe(**stored)
    seen = (await features_of(process, tokens, FINGERPRINT)).ravel()
    if seen.shape != probe.fingerprint.shape:
        return None
    return probe if unit_rows(seen) @ unit_rows(probe.fingerprint) >= _SAME_MODEL_COSINE else None
