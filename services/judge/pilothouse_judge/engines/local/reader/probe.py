"""Answers a short yes-or-no question from the first half of the default model, by logistic regression.

That is more accurate than the model's own yes or no, and saves its second half.
`scripts/train-reader` fits it.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pilothouse_judge.engines.local.features import Array, sigmoid, unit_rows
from pilothouse_judge.engines.local.reader.process import ReaderProcess
from pilothouse_judge.engines.local.reader.tokens import Tokens

PROBE_FILE = Path(__file__).with_name("probe.npz")
# Another CPU's rounding stays above it, and a model with other weights does not.
_SAME_MODEL_COSINE = 0.98
FINGERPRINT = ("The parcel came late, and the box was torn.", "Is the customer complaining?")


@dataclass(frozen=True)
class Probe:
    weights: Array
    bias: Array
    # The features of FINGERPRINT.
    fingerprint: Array

    def probabilities(self, pooled: list[list[float]]) -> list[float]:
        """Of no and yes."""
        yes = float(sigmoid(np.ravel(pooled) @ self.weights + self.bias))
        return [1 - yes, yes]


async def features_of(process: ReaderProcess, tokens: Tokens, state: str, question: str) -> Array:
    return np.ravel(await process.run(tokens.for_pooling(state, question)))


async def probe_for(process: ReaderProcess, tokens: Tokens) -> Probe | None:
    """None unless this is the model that it was fitted to, under whatever name."""
    with np.load(PROBE_FILE) as stored:
        probe = Probe(**stored)
    seen = await features_of(process, tokens, *FINGERPRINT)
    if seen.shape != probe.fingerprint.shape:
        return None
    return probe if unit_rows(seen) @ unit_rows(probe.fingerprint) >= _SAME_MODEL_COSINE else None
