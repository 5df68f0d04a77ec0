"""Asks an engine about labelled rows, and measures how good its probabilities are.

`probabilities` has a row for each case and a column for each outcome. `outcomes` has each case's true column.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pilothouse.errors import Refused
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge.engines.base import Engine
from pilothouse_judge.progress import Progress
from pilothouse_judge.questions import READER, Example, Question, Score, outcome_names
from pilothouse_judge.tenancy import evaluating
from pilothouse_judge.validation import at_most, in_row, read_example, read_question

MAX_ROWS_TIMES_OUTCOMES = 20_000_000

BINS = 10
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
# Keeps the log loss of a confident mistake finite.
_LEAST_PROBABILITY = 1e-12


Probabilities: TypeAlias = Sequence[Sequence[float]] | NDArray[Any]
Outcomes: TypeAlias = Sequence[int] | NDArray[Any]


@dataclass(frozen=True)
class _Case:
    question: Question
    example: Example


async def evaluate(
    engine: Engine, request: pb.EvaluateRequest, json_depth: int, progress: Progress
) -> pb.Evaluation:
    cases = await asyncio.to_thread(_read_cases, request, json_depth)
    # By name, so that rows with different questions can be measured together.
    names = dict.fromkeys(name for case in cases for name in outcome_names(case.question))
    columns = {name: column for column, name in enumerate(names)}
    size = len(cases) * len(columns)
    at_most(MAX_ROWS_TIMES_OUTCOMES, size, "rows times outcomes", "the request", "send fewer rows at once")
    table = np.zeros((len(cases), len(columns)))
    answered_by, unread = set[str](), Counter[str]()
    # One at a time, which leaves the engine's queue to live requests.
    for index, case in enumerate(cases):
        progress("asking", index, len(cases))
        with evaluating():
            judgement = await engine.judge(case.example.state, {"question": case.question})
        places = [columns[name] for name in outcome_names(case.question)]
        table[index, places] = judgement.probabilities["question"]
        for source in judgement.sources.values():
            answered_by.add(READER if source.engine == READER else source.head_version or source.engine)
            if source.unread:
                unread[source.unread] += 1
    progress("asking", len(cases), len(cases))
    truth = [columns[case.example.label] for case in cases]
    ordinal = all(isinstance(case.question, Score) for case in cases)
    evaluation = await asyncio.to_thread(_measure, table, truth, ordinal, sorted(answered_by))
    evaluation.unread.update(unread)
    return evaluation


def _read_cases(request: pb.EvaluateRequest, json_depth: int) -> list[_Case]:
    shared = read_question(request.question, json_depth) if request.HasField("question") else None
    cases = []
    for index, row in enumerate(request.rows):
        try:
            question = shared or read_question(row.question, json_depth)
        except Refused as refused:
            raise in_row(row, index, refused) from None
        cases.append(_Case(question, read_example(row, index, question, json_depth)))
    return cases


def _measure(
    table: Probabilities, truth: Sequence[int], ordinal: bool, answered_by: Sequence[str]
) -> pb.Evaluation:
    return pb.Evaluation(
        quality=quality(table, truth, ordinal=ordinal),
        reliability=reliability(table, truth),
        coverage=coverage(table, truth),
        answered_by=answered_by,
    )


def quality(probabilities: Probabilities, outcomes: Outcomes, *, ordinal: bool) -> pb.Quality:
    """Of at least one row. The Brier score is summed over outcomes, so it runs from 0 to 2."""
    table, truth = np.asarray(probabilities, dtype=np.float64), np.asarray(outcomes)
    chosen = table.argmax(axis=1)
    of_truth = table[np.arange(len(truth)), truth]
    return pb.Quality(
        rows=len(truth),
        accuracy=float(np.mean(chosen == truth)),
        macro_f1=_macro_f1(chosen, truth),
        ece=calibration_error(reliability(table, truth)),
        brier=float(np.mean((table**2).sum(axis=1) - 2 * of_truth + 1)),
        log_loss=float(-np.log(np.maximum(of_truth, _LEAST_PROBABILITY)).mean()),
        spearman=spearman(table @ np.arange(table.shape[1]), truth) if ordinal else None,
    )


def reliability(probabilities: Probabilities, outcomes: Outcomes) -> list[pb.ReliabilityBin]:
    """Bins of equal width, without the empty ones. Rows may differ in their number of outcomes."""
    return binned(*_likeliest(probabilities, outcomes))


def binned(picked: ArrayLike, was_right: ArrayLike) -> list[pb.ReliabilityBin]:
    """From each row's probability of its pick, and whether the pick was right."""
    top, right = np.asarray(picked), np.asarray(was_right)
    places = np.minimum((top * BINS).astype(int), BINS - 1)
    members = {place: places == place for place in np.unique(places).tolist()}
    return [
        pb.ReliabilityBin(
            low=at / BINS,
            high=(at + 1) / BINS,
            rows=int(rows.sum()),
            probability=float(top[rows].mean()),
            accuracy=float(right[rows].mean()),
        )
        for at, rows in members.items()
    ]


def calibration_error(bins: Sequence[pb.ReliabilityBin]) -> float:
    gaps = sum(each.rows * abs(each.accuracy - each.probability) for each in bins)
    return gaps / sum(each.rows for each in bins)


def coverage(
    probabilities: Probabilities, outcomes: Outcomes, thresholds: Sequence[float] = THRESHOLDS
) -> list[pb.Coverage]:
    """For each threshold, the share of rows whose pick reaches it, and their error rate (0 if none)."""
    top, right = _likeliest(probabilities, outcomes)
    answered = {threshold: right[top >= threshold] for threshold in thresholds}
    return [
        pb.Coverage(
            threshold=threshold,
            coverage=len(rows) / len(top),
            error=float(np.mean(~rows)) if len(rows) else 0.0,
        )
        for threshold, rows in answered.items()
    ]


def spearman(first: Sequence[float] | NDArray[Any], second: Sequence[float] | NDArray[Any]) -> float:
    """0 if either is constant. It is written out here so that evaluating does not import SciPy."""
    ranks = [_centred_ranks(np.asarray(values)) for values in (first, second)]
    spread = np.linalg.norm(ranks[0]) * np.linalg.norm(ranks[1])
    return float(ranks[0] @ ranks[1] / spread) if spread else 0.0


def _centred_ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[np.float64] = (np.cumsum(ties) - (ties + len(values)) / 2)[places]
    return ranks


def _likeliest(probabilities: Probabilities, outcomes: Outcomes) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    top = np.array([np.max(row) for row in probabilities])
    return top, np.array([np.argmax(row) for row in probabilities]) == np.asarray(outcomes)


def _macro_f1(chosen: NDArray[Any], truth: NDArray[Any]) -> float:
    """Over the outcomes that were true or chosen at least once."""
    scores = [
        2 * np.sum((chosen == each) & (truth == each)) / (np.sum(chosen == each) + np.sum(truth == each))
        for each in np.union1d(chosen, truth)
    ]
    return float(np.mean(scores))
