"""The targets, and whether the figures meet them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from bench.arena import DBOS, DEFAULT_CHANNEL, LANGGRAPH, OURS
from bench.report.markdown import table
from bench.report.saved import Results

_RELATIONS = {"≥": operator.ge, "≤": operator.le}


@dataclass(frozen=True)
class Target:
    title: str
    # Raises KeyError if a part or a system was left out of the run.
    figure: Callable[[Results], float]
    relation: str
    must: float | None
    aim: float | None = None

    def measured(self, results: Results) -> float | None:
        try:
            return self.figure(results)
        except KeyError:
            return None

    def verdict(self, value: float, bound: float | None) -> str:
        if bound is None:
            return ""
        return (
            f"{self.relation} {bound:g}: {'met' if _RELATIONS[self.relation](value, bound) else '**missed**'}"
        )


def _vs_best_peer(*ways: str) -> Callable[[Results], float]:
    def ratio(results: Results) -> float:
        speeds = {title: figures["turns_per_second"] for title, figures in results["turns"].items()}
        return speeds[OURS] / max(speeds[name + way] for name in (LANGGRAPH, DBOS) for way in ways)

    return ratio


def _ours_over(part: str, other: str, figure: str) -> Callable[[Results], float]:
    return lambda results: results[part][OURS][figure] / results[part][other][figure]


def _idle(figure: str, compare: Callable[[float, float], float]) -> Callable[[Results], float]:
    return lambda results: compare(results["idle"]["full"][figure], results["idle"]["empty"][figure])


THROUGHPUT = Target("Turns a second ÷ the best peer's", _vs_best_peer("", ", two processes"), "≥", 2, 5)
LATENCY = Target("p50 of a turn ÷ LangGraph's", _ours_over("turns", LANGGRAPH, "p50_ms"), "≤", 1.25)
LONG_SESSION = Target(
    "Turn 200 ÷ turn 1",
    lambda results: results["long"]["turn_200_ms"] / results["long"]["turn_1_ms"],
    "≤",
    1.5,
    1.1,
)
TARGETS = [
    THROUGHPUT,
    Target("Turns a second ÷ the best peer's in one process", _vs_best_peer(""), "≥", None),
    LATENCY,
    Target(
        "p50 of a turn ÷ LangGraph's with its default channel",
        _ours_over("turns", DEFAULT_CHANNEL, "p50_ms"),
        "≤",
        1.25,
    ),
    Target("p50 of a turn ÷ DBOS's", _ours_over("turns", DBOS, "p50_ms"), "≤", None, 1),
    LONG_SESSION,
    Target("Bytes a turn ÷ LangGraph's", _ours_over("storage", LANGGRAPH, "bytes"), "≤", 0.5),
    Target(
        "Bytes a turn ÷ LangGraph's with its default channel",
        _ours_over("storage", DEFAULT_CHANNEL, "bytes"),
        "≤",
        0.5,
    ),
    Target(
        "Bytes a turn ÷ LangGraph's, both before compacting",
        _ours_over("storage", LANGGRAPH, "bytes_as_written"),
        "≤",
        None,
    ),
    Target("Bytes a turn ÷ DBOS's", _ours_over("storage", DBOS, "bytes"), "≤", None, 1),
    Target("Idle sessions: p50 ÷ that without them", _idle("p50_ms", operator.truediv), "≤", 1.2),
    # The target is none, and the bound leaves room for noise.
    Target("Idle sessions: rows read a second, added", _idle("rows_read_per_second", operator.sub), "≤", 5),
    Target(
        "Judge's throughput ÷ the bare encoder's",
        lambda results: results["judge"]["judge_vs_bare"],
        "≥",
        0.7,
        0.9,
    ),
    Target(
        "Judge's throughput ÷ that of the encoder as published",
        lambda results: results["judge"]["judge_vs_published"],
        "≥",
        0.7,
        0.9,
    ),
]


def targets(results: Results) -> str:
    rows = [
        [each.title, f"{value:.3f}", each.verdict(value, each.must), each.verdict(value, each.aim)]
        for each in TARGETS
        if (value := each.measured(results)) is not None
    ]
    return table(["Pilothouse", "Measured", "Must reach", "Aim"], rows) if rows else ""


def ratios(results: Results) -> dict[str, float | None]:
    """None for one that the run left out."""
    named = {
        "throughput_vs_best_peer": THROUGHPUT,
        "latency_vs_langgraph": LATENCY,
        "turn_200_vs_turn_1": LONG_SESSION,
    }
    values = {name: target.measured(results) for name, target in named.items()}
    return {name: None if value is None else round(value, 3) for name, value in values.items()}
