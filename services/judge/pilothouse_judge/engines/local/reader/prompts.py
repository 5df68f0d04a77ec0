"""Words a question for the reader, and calibrates its answer.

The wordings and constants were chosen with the default model, on bench/judge/everyday/development.jsonl and
the train rows of the public sets.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np

from pilothouse_judge.engines.local.features import Array, option_text, softmax, to_text
from pilothouse_judge.engines.local.untaught import CATCH_ALL_NAMES
from pilothouse_judge.questions import Choice, Noul, Question, Score

# Of a choice with more options, the reader sees the encoder's best so many, and any catch-all.
SHORT_LIST = 5
MOST_LISTED = 8

_QUANTITY = re.compile(
    r"\d+(?:[.,:/-]\d+)*|\b(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|hundred|\w+sday"
    r"|monday|friday|saturday|sunday)\b",
    re.IGNORECASE,
)
_COMPARISON = re.compile(
    r"\b(?:than|over|under|above|below|within|between|before|after|least|most|enough|exceed\w*|overlap\w*|still"
    r"|total|sum|add|equal\w*|match\w*|limit|budget|deadline|expired?|overdue|correct\w*|\d+)\b",
    re.IGNORECASE,
)
_YES_OR_NO = (("no", "No"), ("yes", "Yes"))


@dataclass(frozen=True)
class Calibration:
    """The weights of the two models' log probabilities."""

    reader: float
    encoder: float = 0
    # Added to the logit of the last answer.
    bias: float = 0


NOUL = Calibration(1.2, bias=-0.25)
DESCRIBED_NOUL = Calibration(1.0, 0.4, bias=-0.9)
BY_CRITERIA = Calibration(0.5, 0.4)
SCORE = Calibration(0.5, 0.35)
# By whether the options are described, and whether they are a short list.
CHOICE = {
    (False, False): Calibration(0.6, 0.1),
    (True, False): Calibration(0.5, 0.8),
    (False, True): Calibration(0.25, 0.65),
    (True, True): Calibration(0.45, 0.5),
}
# Comparing quantities, it is little better than chance and as sure as ever.
ARITHMETIC = Calibration(0.2)


@dataclass(frozen=True)
class Prompt:
    text: str
    # Listed after the text.
    options: Sequence[str]
    # The ways to write each answer.
    answers: Sequence[Sequence[str]]
    # Each answer's place among the question's outcomes.
    outcomes: Sequence[int]
    calibration: Calibration

    def probabilities(self, read: Array, encoded: Array) -> Array:
        """`read` has log probabilities by answer. Outcomes left off the list keep the encoder's."""
        places, weights = list(self.outcomes), self.calibration
        logits = weights.reader * read + weights.encoder * np.log(np.maximum(encoded[places], 1e-12))
        logits[-1] += weights.bias
        result = encoded.copy()
        result[places] = softmax(logits) * encoded[places].sum()
        return np.asarray(result / result.sum())


def subject_of(question: Question) -> str:
    """What a passage of a long state should be about."""
    if isinstance(question, Noul):
        return f"{to_text(question.instructions)} {to_text(question.if_true)}".strip()
    listed = question.options if isinstance(question, Choice) else map(to_text, question.levels)
    return to_text(question.instructions) or ", ".join(sorted(listed))


def make_prompt(state: str, question: Question, encoded: Array) -> Prompt:
    """`encoded` has the encoder's probabilities."""
    prompt = _worded(state, question, encoded)
    return replace(prompt, calibration=ARITHMETIC) if compares(state, subject_of(question)) else prompt


def lower_first(sentence: str) -> str:
    """For use inside another sentence. An acronym keeps its capitals."""
    first, _, _ = sentence.partition(" ")
    return sentence[0].lower() + sentence[1:] if first.istitle() else sentence


def compares(state: str, asked: str) -> bool:
    return bool(_COMPARISON.search(asked)) and len(_QUANTITY.findall(f"{state} {asked}")) > 1


def _worded(state: str, question: Question, encoded: Array) -> Prompt:
    asked = to_text(question.instructions)

    def text(ask: str) -> str:
        return f'"{state}" Based on that message, {lower_first(ask)}'

    def listing() -> str:
        return f"{text(asked or 'Which option fits best?')} OPTIONS:"

    match question:
        case Noul():
            no, yes = to_text(question.if_false), to_text(question.if_true)
            if asked and (no or yes):
                options = [f"no: {no}" if no else "no", f"yes: {yes}" if yes else "yes"]
                return Prompt(listing(), options, _YES_OR_NO, (0, 1), DESCRIBED_NOUL)
            if no and yes:
                sides, order = zip(*sorted([(no, 0), (yes, 1)]), strict=True)
                return Prompt(listing(), sides, [[side] for side in sides], order, BY_CRITERIA)
            if asked.endswith("?"):
                # It does as well without the lead-in, and each token costs time.
                return Prompt(f'"{state}" {asked}', (), _YES_OR_NO, (0, 1), NOUL)
            claim = f"{(asked or yes or no).rstrip('.')}. Yes or no?"
            return Prompt(text(claim), (), _YES_OR_NO, (1, 0) if no else (0, 1), NOUL)
        case Choice():
            names = list(question.options)
            # In an order of their own, so that the caller's cannot change the answer.
            places = sorted(_short_list(names, encoded), key=names.__getitem__)
            options = [option_text(names[at], question.options[names[at]]) for at in places]
            answers = [[option_text(names[at], None)] for at in places]
            calibration = CHOICE[any(question.options.values()), len(places) < len(names)]
            return Prompt(listing(), options, answers, places, calibration)
        case Score():
            levels = [to_text(level) for level in question.levels]
            answers = [[level] for level in levels]
            return Prompt(listing(), levels, answers, range(len(levels)), SCORE)
        case _:
            assert_never(question)


def _short_list(names: Sequence[str], encoded: Array) -> set[int]:
    if len(names) <= MOST_LISTED:
        return set(range(len(names)))
    best = sorted(range(len(names)), key=lambda at: (-encoded[at], names[at]))[:SHORT_LIST]
    return {*best, *(at for at, name in enumerate(names) if name.lower() in CATCH_ALL_NAMES)}
