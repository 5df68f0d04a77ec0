"""A head: the classifier for one question, the probabilities that it gives, and its stored form.

Four members score each outcome: a linear model on the embedding, one on the n-grams, the cosine to the
outcome's centroid, and the untaught answer. Their calibrated blend gives the probabilities.
"""

import io
import json
import zlib
from dataclasses import dataclass
from zipfile import BadZipFile

import numpy as np

from pilothouse.errors import one_line
from pilothouse_judge.engines.local.features import (
    Array,
    Features,
    Vocabulary,
    sigmoid,
    softmax,
    unit_rows,
    with_command_grams,
)
from pilothouse_judge.engines.local.untaught import Untaught

# An option's share of the untaught answer falls by a factor of e with each this many examples.
EXAMPLES_TO_TRUST = 1.0
# The least that an outcome gets, so that no answer claims certainty.
FLOOR = 1e-7

# The place of the centroids' score in `member_scores`.
CENTROID = 2

# The version of the stored form. It also covers what the numbers were fitted to: features.py, the encoder's
# windows and the untaught logits. A change to any of them needs a new format, and this one must still open.
FORMAT = 1


@dataclass(frozen=True)
class Ensemble:
    """The trained members. The weights have a column for each outcome, or a single column for a Score."""

    # The last row of each is its bias.
    embedding_weights: Array
    ngram_weights: Array
    # A row for each outcome: the mean direction of its examples and its own text.
    centroids: Array


@dataclass(frozen=True)
class Calibration:
    # The weight of each member's score.
    blend: Array
    # For a Score, where each level ends. Otherwise empty.
    cuts: Array
    # With a catch-all option, the weights of `out_of_scope_features`. Otherwise empty.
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
    # Hashes of the training states that a later training run might otherwise hold out.
    seen: Array
    vocabulary: Vocabulary
    ensemble: Ensemble
    calibration: Calibration
    # Its examples were command lines, which have further n-grams.
    reads_commands: bool

    @property
    def size(self) -> int:
        """In bytes, leaving out the small arrays."""
        arrays = (self.seen, self.vocabulary.hashes, self.vocabulary.idf, *vars(self.ensemble).values())
        return sum(array.nbytes for array in arrays)

    def probabilities(self, features: Features, untaught: Untaught, names: list[str]) -> Array:
        """In the order of `names`, which is that of the outcomes of `untaught`."""
        place_of = {name: place for place, name in enumerate(names)}
        order = np.array([place_of[name] for name in self.names])
        prior = untaught.logits(features)[order]
        embedding = unit_rows(features.windows.sum(axis=0))
        grams = with_command_grams(features.grams, features.text) if self.reads_commands else features.grams
        places, weights = self.vocabulary.find(grams)
        scores = member_scores(
            self.ensemble,
            embedding[None],
            (weights @ self.ensemble.ngram_weights.take(places, axis=0))[None],
            prior[None],
        )
        if self.ensemble.embedding_weights.shape[1] == 1:
            answer = level_probabilities(scores, self.calibration.blend, self.calibration.cuts)[0]
        else:
            answer = self._choose(scores, softmax(prior), untaught.catch_all[order])
        answer = np.maximum(answer, FLOOR)
        return np.asarray(answer[order.argsort()] / answer.sum())

    def _choose(self, scores: Array, prior: Array, catch_all: Array) -> Array:
        logits = scores @ self.calibration.blend
        # The members only know that an option without examples never came up, so it keeps its prior.
        kept = np.where(catch_all, 0, prior * np.exp(-self.counts / EXAMPLES_TO_TRUST))
        taught = (1 - kept.sum()) * softmax(np.where(catch_all, -np.inf, logits[0]))
        if catch_all.any():
            features = out_of_scope_features(scores, logits, catch_all)
            out_of_scope = sigmoid(features @ self.calibration.gate)[0]
            taught = (1 - out_of_scope) * taught
            taught[catch_all] = out_of_scope * (1 - kept.sum()) * softmax(logits[0, catch_all])
        return np.asarray(kept + taught)


def member_scores(ensemble: Ensemble, embeddings: Array, ngram_scores: Array, priors: Array) -> Array:
    """By row, column and member. `ngram_scores` is the n-grams' product with their weights."""
    linear = embeddings @ ensemble.embedding_weights[:-1] + ensemble.embedding_weights[-1]
    cosines = embeddings @ ensemble.centroids.T
    if linear.shape[1] == 1:
        levels = np.linspace(-1, 1, priors.shape[1])[:, None]
        cosines, priors = cosines @ levels, softmax(priors) @ levels
    members = [linear, ngram_scores + ensemble.ngram_weights[-1], cosines, priors]
    return np.stack(members, axis=-1, dtype=np.float32)


def level_probabilities(scores: Array, blend: Array, cuts: Array) -> Array:
    """The scores place a state on one axis, which the cuts divide into levels."""
    return np.diff(sigmoid(cuts - scores @ blend), prepend=0, append=1)


def out_of_scope_features(scores: Array, logits: Array, catch_all: Array) -> Array:
    """A constant, the nearest centroid, and the best logits of the ordinary and the catch-all options."""
    best = logits[:, ~catch_all].max(axis=1)
    nearest = scores[:, ~catch_all, CENTROID].max(axis=1)
    middle = logits.mean(axis=1)
    return np.stack(
        [np.ones_like(best), 10 * nearest, best - middle, logits[:, catch_all].max(axis=1) - middle], axis=1
    )


class UnusableHead(Exception):
    """Its message completes "the head cannot be used, because"."""


def pack(head: Head) -> bytes:
    """A NumPy archive of plain arrays and one JSON text, with no pickle."""
    about = {
        "format": FORMAT,
        "encoder": head.encoder,
        "names": head.names,
        "fields": head.fields,
        "commands": head.reads_commands,
    }
    buffer = io.BytesIO()
    np.savez_compressed(
        buffer,
        allow_pickle=False,
        about=np.array(json.dumps(about)),
        fingerprint=head.fingerprint,
        counts=head.counts,
        seen=head.seen,
        hashes=head.vocabulary.hashes,
        rarity=head.vocabulary.idf,
        meaning=head.ensemble.embedding_weights.astype(np.float16),
        spelling=head.ensemble.ngram_weights.astype(np.float16),
        centres=head.ensemble.centroids.astype(np.float16),
        blend=head.calibration.blend,
        cuts=head.calibration.cuts,
        gate=head.calibration.gate,
    )
    return buffer.getvalue()


def unpack(data: bytes) -> Head:
    try:
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        about = json.loads(arrays["about"].item())
        if about["format"] != FORMAT:
            raise UnusableHead("another version of Pilothouse taught it")
        return Head(
            encoder=about["encoder"],
            fingerprint=arrays["fingerprint"],
            names=about["names"],
            fields=about["fields"],
            counts=arrays["counts"],
            seen=arrays["seen"],
            vocabulary=Vocabulary(arrays["hashes"], arrays["rarity"]),
            ensemble=Ensemble(
                *(arrays[name].astype(np.float32) for name in ("meaning", "spelling", "centres"))
            ),
            calibration=Calibration(arrays["blend"], arrays["cuts"], arrays["gate"]),
            reads_commands=about.get("commands", False),
        )
    except (ValueError, LookupError, EOFError, BadZipFile, zlib.error) as error:
        raise UnusableHead(f"it is damaged ({one_line(error)})") from None
