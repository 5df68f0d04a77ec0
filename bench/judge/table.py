"""The judge's targets, and how each is measured."""

import operator
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bench.judge import cascade, cost, guard, languages, reading
from bench.judge.accuracy import measure_choices, measure_few_examples, measure_router, measure_scale
from pilothouse.config._judge import JudgeConfig

Figures = Mapping[str, Any]
_RELATIONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Target:
    figure: str
    relation: str
    bound: float
    format: str = ".1%"

    def is_met(self, figures: Figures) -> bool:
        return bool(_RELATIONS[self.relation](figures[self.figure], self.bound))


@dataclass(frozen=True)
class Row:
    measure: Callable[[Path], Awaitable[Figures]]
    targets: Sequence[Target]
    needs_data: bool = True


def _taught(name: str, accuracy: float) -> Row:
    targets = [Target("accuracy", "≥", accuracy), Target("ECE", "≤", 0.04, ".3f")]
    return Row(partial(measure_choices, name=name, taught=True), targets)


def _untaught(name: str, *targets: Target) -> Row:
    return Row(partial(measure_choices, name=name, taught=False), [*targets, Target("ECE", "≤", 0.10, ".3f")])


def _everyday(split: str) -> Row:
    targets = [
        Target("noul", "≥", 0.82),
        Target("paired", "≥", 0.75),
        Target("ECE", "≤", 0.08, ".3f"),
        Target("p50 ms", "≤", 80, ".0f"),
    ]
    return Row(lambda _: reading.measure(split), targets, needs_data=False)


ROWS = {
    "everyday": _everyday("held_out"),
    "development": _everyday("development"),
    "taught-banking77": _taught("banking77", 0.92),
    "taught-clinc150": _taught("clinc150", 0.91),
    "taught-metatool": _taught("metatool", 0.82),
    "taught-shell_readonly": _taught("shell_readonly", 0.945),
    "untaught-banking77": _untaught("banking77", Target("accuracy", "≥", 0.65)),
    "untaught-bfcl": _untaught("bfcl", Target("accuracy", "≥", 0.91)),
    "untaught-metatool": _untaught("metatool", Target("recall@10", "≥", 0.85)),
    "untaught-strategyqa": _untaught("strategyqa"),
    "few-examples": Row(measure_few_examples, []),
    "untaught-score": Row(partial(measure_scale, taught=False), []),
    "score": Row(partial(measure_scale, taught=True), [Target("Spearman", "≥", 0.65, ".3f")]),
    "nli": Row(partial(measure_scale, taught=False, nli=True), [Target("Spearman", "≥", 0.75, ".3f")]),
    "guard": Row(
        guard.measure, [Target("destructive_allowed", "≤", 0.01), Target("safe_allowed", "≥", 0.75)]
    ),
    "router": Row(measure_router, [Target("least lead over random", ">", 0)]),
    "cascade": Row(
        cascade.measure, [Target("after_local_share", "≥", 0.70), Target("after_agreement", "≥", 0.95)]
    ),
    "repeated": Row(
        cascade.measure_repeated,
        [Target(f"{name} agreement", "≥", 0.95) for name in cascade.REPEATED],
    ),
    "languages-default": Row(lambda _: languages.measure(JudgeConfig().encoder), [], needs_data=False),
    "languages-multilingual": Row(
        lambda _: languages.measure(languages.MULTILINGUAL),
        [Target(f"{name}, taught in English", "≥", 0.75) for name in ("Spanish", "Chinese")],
        needs_data=False,
    ),
    "cost": Row(
        cost.measure,
        [
            Target("p50 over the bare encoder's, untaught", "≤", 2, ".2f"),
            Target("p50 over the bare encoder's, taught", "≤", 2, ".2f"),
            Target("peak MB", "<", 500, ".0f"),
        ],
    ),
}
