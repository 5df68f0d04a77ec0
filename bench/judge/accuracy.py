"""Measures the local engine on a set's dev rows, untaught or after training on its train rows."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.judge.sets import Case, read_cases
from pilothouse.config._judge import JudgeConfig
from pilothouse_judge.engines.base import ActiveHead
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.evaluation import calibration_error, quality, reliability
from pilothouse_judge.questions import outcome_names
from pilothouse_judge.training.trainer import Trainer

NLI_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
SHARES = [tenths / 10 for tenths in range(1, 10)]


@dataclass
class OneHead:
    head: ActiveHead | None = None

    async def active_head(self, key: str) -> ActiveHead | None:
        return self.head


@dataclass(frozen=True)
class Answers:
    cases: list[Case]
    probabilities: list[list[float]]
    teaching_seconds: float
    head_bytes: int

    @property
    def outcomes(self) -> list[int]:
        return [case.outcome for case in self.cases]


async def answer(folder: Path, config: JudgeConfig, *, taught: bool, each: int | None = None) -> Answers:
    """With `each`, it is trained on only that many of each outcome's first rows."""
    heads = OneHead()
    engine = LocalEngine(config, Path.cwd(), heads)
    try:
        await engine.warm()
        start = time.perf_counter()
        if taught:
            train = read_cases(folder, "train")
            places = defaultdict[int, Iterator[int]](itertools.count)
            examples = [case.example for case in train if not each or next(places[case.outcome]) < each]
            trained = await Trainer(engine).train(train[0].question, examples, measured=not each)
            heads.head = ActiveHead("v1", trained.data)
        seconds = time.perf_counter() - start
        cases = read_cases(folder, "dev")
        judgements = [await engine.judge(case.example.state, {"q": case.question}) for case in cases]
    finally:
        await engine.close()
    probabilities = [list(judgement.probabilities["q"]) for judgement in judgements]
    return Answers(cases, probabilities, seconds, len(heads.head.data) if heads.head else 0)


async def measure_choices(data: Path, name: str, *, taught: bool) -> dict[str, Any]:
    answers = await answer(data / name, JudgeConfig(), taught=taught)
    pairs = zip(answers.probabilities, answers.outcomes, strict=True)
    ranks = np.array(
        [np.argsort(np.negative(row), kind="stable").tolist().index(truth) for row, truth in pairs]
    )
    bins = reliability(answers.probabilities, answers.outcomes)
    return {
        "accuracy": float(np.mean(ranks == 0)),
        "recall@10": float(np.mean(ranks < 10)),
        "ECE": calibration_error(bins),
        "bins": [
            {field.name: getattr(each, field.name) for field in each.DESCRIPTOR.fields} for each in bins
        ],
    } | ({"teaching seconds": answers.teaching_seconds, "head bytes": answers.head_bytes} if taught else {})


async def measure_few_examples(data: Path) -> dict[str, Any]:
    """The accuracy on banking77, by the examples of each intent."""
    figures = {}
    for each in (1, 3, 5, 10):
        answers = await answer(data / "banking77", JudgeConfig(), taught=True, each=each)
        figures[f"from {each}"] = float(np.mean(np.argmax(answers.probabilities, axis=1) == answers.outcomes))
    return figures


async def measure_scale(data: Path, *, taught: bool, nli: bool = False) -> dict[str, Any]:
    config = JudgeConfig(nli=NLI_MODEL if nli else None)
    answers = await answer(data / "review_sentiment", config, taught=taught)
    measured = quality(answers.probabilities, answers.outcomes, ordinal=True)
    return {"Spearman": measured.spearman, "ECE": measured.ece}


async def measure_router(data: Path) -> dict[str, Any]:
    """The share of right answers when the rows likeliest to need the powerful model are sent to it."""
    answers = await answer(data / "routing", JudgeConfig(), taught=True)
    column = outcome_names(answers.cases[0].question).index("powerful")
    order = np.argsort(-np.array(answers.probabilities)[:, column], kind="stable")
    fast, powerful = (
        np.array([case.row["correct"][model] for case in answers.cases])[order]
        for model in ("fast", "powerful")
    )
    sent = [round(share * len(order)) for share in SHARES]
    routed = [float(powerful[:count].sum() + fast[count:].sum()) / len(order) for count in sent]
    at_random = [float(share * powerful.mean() + (1 - share) * fast.mean()) for share in SHARES]
    return {
        "least lead over random": float(np.subtract(routed, at_random).min()),
        "shares": [0.0, *SHARES, 1.0],
        "routed": [float(fast.mean()), *routed, float(powerful.mean())],
        "random": [float(fast.mean()), *at_random, float(powerful.mean())],
    }
