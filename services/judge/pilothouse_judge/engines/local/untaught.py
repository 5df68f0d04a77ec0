"""Answers a question that has no head, by how similar the state is to the text of each outcome."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

import numpy as np

from pilothouse_judge.engines.local.features import (
    Array,
    Features,
    Vocabulary,
    ngrams,
    option_text,
    softmax,
    to_text,
    unit_rows,
)
from pilothouse_judge.questions import Choice, Noul, Question, Score

CATCH_ALL_NAMES = ("none", "out_of_scope")
# Chosen on training rows, with the default encoder. The scales are inverse temperatures.
CHOICE_SCALE = 18.0
SCORE_SCALE = 8.0
NOUL_SCALE = 12.0
# Similarity to one text says what a state is about, and next to nothing about whether the answer is yes.
ONE_SIDED_NOUL_SCALE = 1.0
# The similarity given to the side of a noul that has no text.
UNDESCRIBED_SIMILARITY = 0.2
# A catch-all wins when no option is nearer than this. Among more options, one is nearer by chance.
CATCH_ALL_SIMILARITY = 0.12
CATCH_ALL_RISE = 0.033
OVERLAP_WEIGHT = 0.15
# What many options have in common tells none apart, so this much of their mean is taken from each.
CENTRING = 0.5
MANY_OPTIONS = 10
# Many described options are ranked better by their names, descriptions and clauses embedded apart.
# A description's weight is 1, and its clauses share theirs.
NAME_WEIGHT = 0.8
CLAUSES_WEIGHT = 1.5
MOST_CLAUSES = 8
# Longer texts have smaller overlaps, so the weight grows with their words, up to this many times.
WORDS_OF_A_NAME = 4
MOST_OVERLAP_GROWTH = 4
# With one scale for all states, a near option gets too much and a far one too little. So this scale is
# divided by the root of the best option's lead over the mean. It rises with the log of the options' number.
APART_SCALE = 8.0
APART_SCALE_RISE = 0.6
LEAST_LEAD = 0.2
# A sum of parts is nearer to any state than one text is.
APART_CATCH_ALL_SIMILARITY = 0.15
MOST_NGRAMS = 2**16

_CLAUSE_END = re.compile(r"[.!?;,:]\s+")


@dataclass(frozen=True)
class Outcomes:
    # A text for each outcome; empty for the undescribed side of a noul.
    texts: tuple[str, ...]
    scale: float
    is_choice: bool = False
    # The places of the options that catch what fits nothing else.
    catch_alls: tuple[int, ...] = ()
    # Each option's name and description, if those are embedded in place of its text.
    apart: tuple[tuple[str, str], ...] = ()

    def parts(self) -> list[tuple[tuple[str, float], ...]]:
        """For each outcome, the texts whose vectors add up to its own, with their weights."""
        apart = [_parts(name, description or name) for name, description in self.apart]
        return apart or [((text, 1.0),) for text in self.texts]


def _parts(name: str, description: str) -> tuple[tuple[str, float], ...]:
    clauses = [clause for clause in _CLAUSE_END.split(description) if clause][:MOST_CLAUSES]
    return (
        (name, NAME_WEIGHT),
        (description, 1.0),
        *((each, CLAUSES_WEIGHT / len(clauses)) for each in clauses),
    )


def outcomes_of(question: Question, *, for_head: bool) -> Outcomes:
    """Stored heads were fitted to the logits that these give, so what they get cannot change."""
    match question:
        case Noul():
            no, yes = to_text(question.if_false), to_text(question.if_true)
            if no and yes:
                return Outcomes((no, yes), NOUL_SCALE)
            return Outcomes((no, yes or to_text(question.instructions)), ONE_SIDED_NOUL_SCALE)
        case Choice():
            texts = tuple(option_text(*option) for option in question.options.items())
            catch_alls = [at for at, name in enumerate(question.options) if name.lower() in CATCH_ALL_NAMES]
            apart = tuple((option_text(name, None), to_text(text)) for name, text in question.options.items())
            if for_head or len(texts) <= MANY_OPTIONS or not any(text for _, text in apart):
                apart = ()
            scale = APART_SCALE + APART_SCALE_RISE * np.log(len(texts)) if apart else CHOICE_SCALE
            return Outcomes(
                texts, scale, True, tuple(catch_alls) if len(catch_alls) < len(texts) else (), apart
            )
        case Score():
            return Outcomes(tuple(to_text(level) for level in question.levels), SCORE_SCALE)
        case _:
            assert_never(question)


class Untaught:
    """What can be worked out from a question before a state arrives."""

    def __init__(self, outcomes: Outcomes, vectors: Array) -> None:
        self.outcomes = outcomes
        self._vectors = vectors
        self._described = np.array([bool(text) for text in outcomes.texts])
        self._overlap = _Overlap(outcomes.texts)
        words = np.mean([len(text.split()) for text in outcomes.texts])
        growth = np.clip(words / WORDS_OF_A_NAME, 1, MOST_OVERLAP_GROWTH) if outcomes.apart else 1
        self._overlap_weight = OVERLAP_WEIGHT * growth
        many = len(vectors) > MANY_OPTIONS
        self._distinct = unit_rows(vectors - CENTRING * vectors.mean(axis=0)) if many else vectors
        self.catch_all = np.isin(np.arange(len(vectors)), outcomes.catch_alls)

    def logits(self, features: Features) -> Array:
        similarity = _similarity(features, self._distinct)
        if self.outcomes.is_choice:
            similarity += self._overlap_weight * self._overlap.cosines(features.grams)
        if self.outcomes.catch_alls:
            others = ~self.catch_all
            least = APART_CATCH_ALL_SIMILARITY if self.outcomes.apart else CATCH_ALL_SIMILARITY
            enough = least + CATCH_ALL_RISE * np.log(others.sum())
            shortfall = enough - _similarity(features, self._vectors)[others].max()
            np.maximum(similarity, similarity[others].max() + shortfall, out=similarity, where=self.catch_all)
        if self.outcomes.apart:
            similarity /= np.sqrt(max(similarity.max() - similarity.mean(), LEAST_LEAD))
        return self.outcomes.scale * np.where(self._described, similarity, UNDESCRIBED_SIMILARITY)

    def probabilities(self, features: Features) -> Array:
        return softmax(self.logits(features))


class _Overlap:
    """TF-IDF cosines, in which an n-gram counts for less the more options have it."""

    def __init__(self, texts: Sequence[str]) -> None:
        documents = [ngrams(text) for text in texts]
        self._count = len(texts)
        self._vocabulary = Vocabulary.of(documents, MOST_NGRAMS)
        places, weights = zip(*map(self._vocabulary.find, documents), strict=True)
        owners = np.repeat(np.arange(len(texts), dtype=np.int16), [len(each) for each in places])
        self._places, self._weights, self._owners = np.concatenate(places), np.concatenate(weights), owners

    def cosines(self, grams: Array) -> Array:
        places, weights = self._vocabulary.find(grams)
        state = np.zeros(len(self._vocabulary.hashes), dtype=np.float32)
        state[places] = weights
        return np.bincount(self._owners, state.take(self._places) * self._weights, self._count)


def _similarity(features: Features, vectors: Array) -> Array:
    """Each outcome takes its best window: a mean would drown the one passage that matters."""
    return np.asarray((features.windows @ vectors.T).max(axis=0), dtype=np.float64)
