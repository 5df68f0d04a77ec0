"""A head's numbers, and the probabilities that they give."""

from dataclasses import dataclass

import numpy as np

from pilothouse_judge.local.arrays import Array, sigmoid, softmax, unit_rows
from pilothouse_judge.local.ngrams import Vocabulary
from pilothouse_judge.local.reading import Reading
from pilothouse_judge.local.untaught import Untaught

# An option's share of the untaught answer falls by a factor of e with each this many examples.
EXAMPLES_TO_TRUST = 1.0
# The least that an outcome gets, so that no answer claims certainty.
FLOOR = 1e-7


@dataclass(frozen=True)
class Voters:
    """Each has a column for each outcome; on a scale, the linear ones have a single column."""

    # Linear in the embedding and in the n-grams. The last row of each is its bias.
    meaning: Array
    spelling: Array
    # A row for each outcome: the mean direction of its examples and its own text.
    centres: Array


@dataclass(frozen=True)
class Calibration:
    # How much each vote counts.
    blend: Array
    # On a scale, where each level ends. Otherwise empty.
    cuts: Array
    # With a catch-all option, the weights of `strangeness`. Otherwise empty.
    gate: Array


@dataclass(frozen=True)
class Head:
    encoder: str
    # The encoder's vector for a fixed text, which identifies it under any name.
    fingerprint: Array
    # The outcomes, in the order of the columns.
    names: list[str]
    # The top-level keys of a JSON state that it reads. Empty for all.
    fields: list[str]
    # Examples of each outcome.
    counts: Array
    # Hashes of the training states that a later lesson might otherwise hold out.
    seen: Array
    vocabulary: Vocabulary
    voters: Voters
    calibration: Calibration

    @property
    def size(self) -> int:
        """In bytes, leaving out the small arrays."""
        arrays = (self.seen, self.vocabulary.hashes, self.vocabulary.rarity, *vars(self.voters).values())
        return sum(array.nbytes for array in arrays)

    def probabilities(self, reading: Reading, untaught: Untaught, names: list[str]) -> Array:
        """In the order of `names`, which is that of the outcomes of `untaught`."""
        place_of = {name: place for place, name in enumerate(names)}
        order = np.array([place_of[name] for name in self.names])
        prior = untaught.logits(reading)[order]
        embedding = unit_rows(reading.windows.sum(axis=0))
        places, weights = self.vocabulary.find(reading.grams)
        votes = stack_votes(
            self.voters,
            embedding[None],
            (weights @ self.voters.spelling.take(places, axis=0))[None],
            prior[None],
        )
        if self.voters.meaning.shape[1] == 1:
            answer = level_probabilities(votes, self.calibration.blend, self.calibration.cuts)[0]
        else:
            answer = self._choose(votes, softmax(prior), untaught.catch_all[order])
        answer = np.maximum(answer, FLOOR)
        return np.asarray(answer[order.argsort()] / answer.sum())

    def _choose(self, votes: Array, prior: Array, catch_all: Array) -> Array:
        logits = votes @ self.calibration.blend
        # The voters only know that an option without examples never came up, so it keeps its untaught share.
        kept = np.where(catch_all, 0, prior * np.exp(-self.counts / EXAMPLES_TO_TRUST))
        taught = (1 - kept.sum()) * softmax(np.where(catch_all, -np.inf, logits[0]))
        if catch_all.any():
            strange = sigmoid(strangeness(votes, logits, catch_all) @ self.calibration.gate)[0]
            taught = (1 - strange) * taught
            taught[catch_all] = strange * (1 - kept.sum()) * softmax(logits[0, catch_all])
        return np.asarray(kept + taught)


# The place of the centres' vote in `stack_votes`.
CENTRE = 2


def stack_votes(voters: Voters, embeddings: Array, spelled: Array, priors: Array) -> Array:
    """By row, column and voter. `spelled` is the n-grams' product with their weights."""
    meaning = embeddings @ voters.meaning[:-1] + voters.meaning[-1]
    nearness = embeddings @ voters.centres.T
    if meaning.shape[1] == 1:
        levels = np.linspace(-1, 1, priors.shape[1])[:, None]
        nearness, priors = nearness @ levels, softmax(priors) @ levels
    return np.stack([meaning, spelled + voters.spelling[-1], nearness, priors], axis=-1, dtype=np.float32)


def level_probabilities(votes: Array, blend: Array, cuts: Array) -> Array:
    """The votes place a state on one axis, which the cuts divide into levels."""
    return np.diff(sigmoid(cuts - votes @ blend), prepend=0, append=1)


def strangeness(votes: Array, logits: Array, catch_all: Array) -> Array:
    """Signs that a state fits no option: a constant, the nearest centre, and the best logits of each side."""
    best = logits[:, ~catch_all].max(axis=1)
    nearest = votes[:, ~catch_all, CENTRE].max(axis=1)
    middle = logits.mean(axis=1)
    return np.stack(
        [np.ones_like(best), 10 * nearest, best - middle, logits[:, catch_all].max(axis=1) - middle], axis=1
    )
