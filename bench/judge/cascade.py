"""How much of a repeated question a head comes to answer.

Its teacher is the reader, or for BANKING77 the labels, which stand in for a remote engine.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean, median

from bench.judge.sets import Case, read_cases
from pilothouse._server.database import Database
from pilothouse.config._judge import JudgeConfig
from pilothouse_judge.engines.base import Judgement, Source
from pilothouse_judge.engines.cascade import Cascade, ReaderCascade
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.progress import ignore_progress
from pilothouse_judge.questions import (
    PEOPLE,
    Choice,
    Content,
    Example,
    Noul,
    Question,
    likeliest,
    outcome_names,
)
from pilothouse_judge.registry import HeadRegistry, Trigger
from pilothouse_judge.training.trainer import Trainer

QUESTIONS = 5000
# Asked before the reader's head is measured, and while it is.
REPEATS, MEASURED = 400, 150
_TOPICS = {
    "travel": ("book_flight", "book_hotel", "lost_luggage", "flight_status", "international_visa"),
    "cooking": ("recipe", "cook_time", "ingredient_substitution", "ingredients_list", "meal_suggestion"),
    "banking": ("balance", "transfer", "freeze_account", "interest_rate", "transactions"),
    "cars": ("oil_change_how", "tire_pressure", "jump_start", "gas_type", "schedule_maintenance"),
}
# Each has a set, a question, and the question's label for those of the set's labels that have one.
REPEATED: dict[str, tuple[str, Question, dict[str, str]]] = {
    "topic": (
        "clinc150",
        Choice("What is the request about?", dict.fromkeys(_TOPICS)),
        {intent: topic for topic, intents in _TOPICS.items() for intent in intents},
    ),
    "praise": (
        "review_sentiment",
        Noul("Does the reviewer like the product?", None, None),
        {"0": "false", "1": "false", "3": "true", "4": "true"},
    ),
}


class LabelledUpstream:
    """Is certain of the label of the row being asked."""

    def __init__(self) -> None:
        self.label = ""

    async def judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        probabilities = {
            name: [float(outcome == self.label) for outcome in outcome_names(question)]
            for name, question in questions.items()
        }
        return Judgement(probabilities, "labels", 0, dict.fromkeys(questions, Source("labels")))

    async def close(self) -> None:
        """It holds nothing."""


class PacedRegistry(HeadRegistry):
    """Finishes each training run before the next question, so that the machine's speed changes no figure."""

    due: tuple[Question, str] | None = None
    training_runs = 0

    def learn_soon(self, question: Question, teacher: str = PEOPLE) -> None:
        self.due = question, teacher

    async def catch_up(self) -> None:
        await self.answers.flush(60)
        if self.due:
            (question, teacher), self.due = self.due, None
            self.training_runs += 1
            await self.learn(question, ignore_progress, Trigger.ANSWERS, teacher)


class Run:
    def __init__(self, config: JudgeConfig, local: LocalEngine, registry: PacedRegistry) -> None:
        self.local, self.registry = local, registry
        self._upstream = LabelledUpstream()
        self._cascade = Cascade(config.cascade, local, self._upstream, registry)

    async def ask(self, cases: Sequence[Case], *, learn: bool) -> tuple[float, float]:
        """The share answered locally, and the share of those that agree with the label."""
        local = agreed = 0
        for case in cases:
            self._upstream.label = case.example.label
            judgement = await self._cascade.judge(case.example.state, {"intent": case.question})
            if judgement.sources["intent"].engine == "local":
                local += 1
                agreed += likeliest(judgement.probabilities["intent"]) == case.outcome
            if learn:
                await self.registry.catch_up()
        return local / len(cases), agreed / max(1, local)


@asynccontextmanager
async def fresh_run(config: JudgeConfig) -> AsyncIterator[Run]:
    with tempfile.TemporaryDirectory() as folder:
        database = Database(Path(folder) / "judge.db")
        registry = PacedRegistry(database)
        local = LocalEngine(config, Path.cwd(), registry)
        try:
            await registry.start(Trainer(local))
            yield Run(config, local, registry)
        finally:
            await registry.stop()
            await local.close()
            await database.close()


async def measure(data: Path) -> dict[str, float]:
    """Starts untaught and asks 5,000 training rows. Then asks the dev rows, from which nothing is learned."""
    folder = data / "banking77"
    async with fresh_run(JudgeConfig(reader=False)) as run:
        first = await run.ask(read_cases(folder, "train")[:QUESTIONS], learn=True)
        after = await run.ask(read_cases(folder, "dev"), learn=False)
    return {
        "first_local_share": first[0],
        "first_agreement": first[1],
        "after_local_share": after[0],
        "after_agreement": after[1],
        "training_runs": run.registry.training_runs,
    }


async def measure_repeated(data: Path) -> dict[str, float]:
    """The reader has one core. Every state is new, and the reader is also asked about each measured one."""
    figures = {}
    async with fresh_run(JudgeConfig(reader_threads=1)) as run:
        for name, (folder, question, label_of) in REPEATED.items():
            examples = [
                Example(case.example.state, label_of[case.example.label])
                for split in ("train", "dev")
                for case in read_cases(data / folder, split)
                if case.example.label in label_of
            ]
            measured = await _repeat(run, question, examples[: REPEATS + MEASURED])
            figures |= {f"{name} {figure}": value for figure, value in measured.items()}
    return figures


async def _repeat(run: Run, question: Question, examples: Sequence[Example]) -> dict[str, float]:
    cascade, names = ReaderCascade(run.local, run.registry, learns=True), outcome_names(question)
    by_head, right, read_right = list[bool](), list[bool](), list[bool]()
    seconds, read_seconds, first = list[float](), list[float](), 0
    for number, example in enumerate(examples, 1):
        started = time.perf_counter()
        judgement = await cascade.judge(example.state, {"q": question})
        answered = time.perf_counter()
        is_by_head = judgement.sources["q"].engine == "local"
        first = first or number * is_by_head
        if number > REPEATS:
            read = await run.local.read(example.state, {"q": question}) if is_by_head else judgement
            seconds.append(answered - started)
            read_seconds.append(time.perf_counter() - (answered if is_by_head else started))
            pick, read_pick = (names[likeliest(each.probabilities["q"])] for each in (judgement, read))
            by_head += [pick == read_pick] * is_by_head
            right.append(pick == example.label)
            read_right.append(read_pick == example.label)
        await run.registry.catch_up()
    return {
        "first answer by a head": first,
        "share by the head": len(by_head) / len(right),
        "agreement": fmean(by_head or [0]),
        "accuracy": fmean(right),
        "accuracy of the reader alone": fmean(read_right),
        "p50 ms": 1000 * median(seconds),
        "p50 ms of the reader alone": 1000 * median(read_seconds),
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(Path(sys.argv[1]))), indent=2))
