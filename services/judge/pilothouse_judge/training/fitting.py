"""The numerical work of training: fitting a head's members, and calibrating their blend.

Calibration takes out-of-fold scores only: each comes from an ensemble that was trained without its row.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_expit

from pilothouse_judge.engines.local.features import Array, Vocabulary, sigmoid, softmax, unit_rows
from pilothouse_judge.engines.local.head import (
    CENTROID,
    Calibration,
    Ensemble,
    level_probabilities,
    member_scores,
    out_of_scope_features,
)

# Of the squared weights, against the loss summed over rows.
EMBEDDING_PENALTY = 0.05
NGRAM_PENALTY = 0.01
SCALE_PENALTY = 1.0
# The bias is the weight of a constant feature. A small one keeps the problem well conditioned.
_CONSTANT = 0.2

LBFGS_STEPS = 40
LBFGS_MEMORY = 4
# L-BFGS stops at a step that gains less than this share of the loss.
LBFGS_TOLERANCE = 1e-3
_HALVINGS = 20

# The prior of the blend, which a handful of rows cannot move far: its mean and its standard deviation.
PRIOR_BLEND = np.array([0.6, 0.4, 2.0, 0.3])
BLEND_SPREAD = np.array([0.5, 0.5, 3.0, 0.2])
# Few people collect out-of-scope examples, so their share of the rows understates that of the traffic.
LEAST_OUT_OF_SCOPE_SHARE = 0.15
# With fewer examples of the catch-all, out-of-scope rows are simulated.
ENOUGH_OUT_OF_SCOPE = 5
_NOTHING = np.zeros(0)


@dataclass(frozen=True)
class Table:
    """A row for each example."""

    embeddings: Array
    grams: csr_array
    # The untaught logits.
    priors: Array
    labels: Array
    # How many rows each counts for.
    weights: Array

    def take(self, rows: Array) -> "Table":
        return Table(
            self.embeddings[rows], self.grams[rows], self.priors[rows], self.labels[rows], self.weights[rows]
        )

    def scores(self, ensemble: Ensemble) -> Array:
        return member_scores(ensemble, self.embeddings, self.grams @ ensemble.ngram_weights[:-1], self.priors)


def gram_matrix(documents: Sequence[Array], vocabulary: Vocabulary) -> csr_array:
    starts = np.zeros(len(documents) + 1, dtype=np.int32)
    places, weights = [], []
    for row, document in enumerate(documents):
        found, weight = vocabulary.find(document)
        places.append(found.astype(np.int32))
        weights.append(weight)
        starts[row + 1] = starts[row] + len(found)
    shape = (len(documents), len(vocabulary.hashes))
    return csr_array((np.concatenate(weights), np.concatenate(places), starts), shape=shape)


def fit_ensemble(table: Table, ordinal: bool, tick: Callable[[], None]) -> Ensemble:
    """`tick` is called often, and may raise to end the work."""
    outcomes = table.priors.shape[1]
    centroids = np.zeros((outcomes, table.embeddings.shape[1]), dtype=np.float32)
    np.add.at(centroids, table.labels, table.weights[:, None] * table.embeddings)

    def fit(features: Array | csr_array, penalty: float) -> Array:
        if ordinal:
            return _fit_linear(
                features,
                1,
                _squared_error(table.labels - (outcomes - 1) / 2, table.weights),
                SCALE_PENALTY,
                tick,
            )
        return _fit_linear(features, outcomes, _cross_entropy(table.labels, table.weights), penalty, tick)

    return Ensemble(
        fit(table.embeddings, EMBEDDING_PENALTY), fit(table.grams, NGRAM_PENALTY), unit_rows(centroids)
    )


# From the scores to the loss and its gradient.
_Loss = Callable[[Array], tuple[float, Array]]


def _cross_entropy(labels: Array, weights: Array) -> _Loss:
    truth = (np.arange(len(labels)), labels)

    def loss(scores: Array) -> tuple[float, Array]:
        errors = softmax(scores)
        value = float(-(weights * np.log(np.maximum(errors[truth], 1e-30))).sum())
        errors[truth] -= 1
        errors *= weights[:, None]
        return value, errors

    return loss


def _squared_error(levels: Array, weights: Array) -> _Loss:
    targets = levels.astype(np.float32)[:, None]

    def loss(scores: Array) -> tuple[float, Array]:
        errors = scores - targets
        weighted = weights[:, None] * errors
        return float(np.vdot(weighted, errors)) / 2, weighted

    return loss


def _fit_linear(
    features: Array | csr_array, columns: int, loss: _Loss, penalty: float, tick: Callable[[], None]
) -> Array:
    def objective(weights: Array) -> tuple[float, Array]:
        tick()
        value, errors = loss(features @ weights[:-1] + _CONSTANT * weights[-1])
        gradient = penalty * weights
        gradient[:-1] += features.T @ errors
        gradient[-1] += _CONSTANT * errors.sum(axis=0)
        return value + penalty * float(np.vdot(weights, weights)) / 2, gradient

    weights = _lbfgs(objective, np.zeros((features.shape[1] + 1, columns), dtype=np.float32), LBFGS_STEPS)
    weights[-1] *= _CONSTANT
    return weights


def _lbfgs(objective: Callable[[Array], tuple[float, Array]], point: Array, steps: int) -> Array:
    """L-BFGS in single precision. SciPy's works in double, and would need 400 MB for the largest head.

    `objective` is convex, and returns its value and gradient.
    """
    loss, gradient = objective(point)
    history = deque[tuple[Array, Array, float]](maxlen=LBFGS_MEMORY)
    for _ in range(steps):
        move = _lbfgs_direction(gradient, history)
        for _ in range(_HALVINGS):
            new_loss, new_gradient = objective(point + move)
            if new_loss < loss + 1e-4 * np.vdot(gradient, move):
                break
            move /= 2
        else:
            break
        point = point + move
        if len(history) == LBFGS_MEMORY and loss - new_loss < LBFGS_TOLERANCE * loss:
            break
        change = new_gradient - gradient
        if (curvature := float(np.vdot(move, change))) > 0:
            history.append((move, change, curvature))
        loss, gradient = new_loss, new_gradient
    return point


def _lbfgs_direction(gradient: Array, history: deque[tuple[Array, Array, float]]) -> Array:
    direction = -gradient
    if not history:
        return direction / max(float(np.linalg.norm(gradient)), 1e-12)
    shares = []
    for move, change, curvature in reversed(history):
        shares.append(float(np.vdot(move, direction)) / curvature)
        direction -= shares[-1] * change
    _, change, curvature = history[-1]
    direction *= curvature / float(np.vdot(change, change))
    for (move, change, curvature), share in zip(history, reversed(shares), strict=True):
        direction += (share - float(np.vdot(change, direction)) / curvature) * move
    return direction


def calibrate_choice(scores: Array, labels: Array, catch_all: Array) -> Calibration:
    blend = _fit_blend(scores, labels)
    return Calibration(
        blend, _NOTHING, _fit_gate(scores, labels, blend, catch_all) if catch_all.any() else _NOTHING
    )


def calibrate_scale(scores: Array, labels: Array, levels: int) -> Calibration:
    members = scores.shape[-1]
    prior = np.concatenate([[1.0, 1.0, 0.0, 1.0], [1 - levels / 2], np.ones(levels - 2)])

    def loss(point: Array) -> float:
        probabilities = level_probabilities(scores, point[:members], np.cumsum(point[members:]))
        of_truth = probabilities[np.arange(len(labels)), labels]
        return float(-np.log(of_truth + 1e-12).sum() + ((point - prior) ** 2).sum() / 2)

    # After the first cut come the widths of the levels.
    bounds = [(0, None)] * members + [(None, None)] + [(0.05, None)] * (levels - 2)
    point = minimize(loss, prior, method="L-BFGS-B", bounds=bounds).x
    return Calibration(point[:members], np.cumsum(point[members:]), _NOTHING)


def _fit_blend(scores: Array, labels: Array) -> Array:
    truth = (np.arange(len(labels)), labels)
    flat = scores.reshape(-1, scores.shape[-1])

    def objective(deviation: Array) -> tuple[float, Array]:
        blend = (PRIOR_BLEND + BLEND_SPREAD * deviation).astype(np.float32)
        errors = softmax((flat @ blend).reshape(scores.shape[:2]))
        loss = -np.log(errors[truth].astype(np.float64) + 1e-30).sum()
        errors[truth] -= 1
        return float(loss + deviation @ deviation / 2), BLEND_SPREAD * (errors.ravel() @ flat) + deviation

    bounds = [(least, None) for least in -PRIOR_BLEND / BLEND_SPREAD]
    start = np.zeros(len(PRIOR_BLEND))
    found = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-5})
    return np.asarray(PRIOR_BLEND + BLEND_SPREAD * found.x, dtype=np.float32)


def _fit_gate(scores: Array, labels: Array, blend: Array, catch_all: Array) -> Array:
    features = out_of_scope_features(scores, scores @ blend, catch_all).astype(np.float64)
    is_out = catch_all[labels]
    in_scope, out_of_scope = features[~is_out], features[is_out]
    used = features.shape[1]
    if len(out_of_scope) < ENOUGH_OUT_OF_SCOPE:
        # Each example would be out of scope without its own option. Only the centroids can simulate that.
        others = np.where(catch_all, 0, scores[~is_out, :, CENTROID])
        others[np.arange(len(others)), labels[~is_out]] = 0
        simulated = in_scope.copy()
        simulated[:, 1] = 10 * others.max(axis=1)
        out_of_scope, used = np.concatenate([out_of_scope, simulated]), 2
    share = max(LEAST_OUT_OF_SCOPE_SHARE, float(is_out.mean()))
    # Logistic regression, with the in-scope rows negated so that every row should score high.
    rows = np.concatenate([-in_scope, out_of_scope])[:, :used]
    sizes = [len(in_scope), len(out_of_scope)]
    weights = np.repeat(len(labels) * np.array([1 - share, share]) / np.maximum(sizes, 1), sizes)
    prior, precision = np.array([3.0, -1.5, 0, 0])[:used], np.array([0.1, 1, 1, 1])[:used]

    def objective(gate: Array) -> tuple[float, Array]:
        pull = precision * (gate - prior)
        loss = -weights @ log_expit(rows @ gate) + pull @ (gate - prior) / 2
        return float(loss), pull - (weights * sigmoid(-rows @ gate)) @ rows

    return np.pad(minimize(objective, prior, jac=True, method="L-BFGS-B").x, (0, features.shape[1] - used))
