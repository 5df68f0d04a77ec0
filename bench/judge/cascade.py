"""How much of BANKING77 the cascade comes to answer locally, with the labels standing in for upstream."""

import asyncio
import json
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from bench.judge.sets import Case, read_cases
from pilothouse._server.database import Database
from pilothouse.config._judge import JudgeConfig
from pilothouse_judge.engines.base import Judgement, Source
from pilothouse_judge.engines.cascade import Cascade
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.progress import ignore_progress
from pilothouse_judge.questions import PEOPLE, Content, Question, likeliest, outcome_names
from pilothouse_judge.registry import HeadRegistry, Trigger
from pilothouse_judge.training.trainer import Trainer

QUESTIONS = 5000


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
        self.registry = registry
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
    async with fresh_run(JudgeConfig()) as run:
        first = await run.ask(read_cases(folder, "train")[:QUESTIONS], learn=True)
        after = await run.ask(read_cases(folder, "dev"), learn=False)
    return {
        "first_local_share": first[0],
        "first_agreement": first[1],
        "after_local_share": after[0],
        "after_agreement": after[1],
        "training_runs": run.registry.training_runs,
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(Path(sys.argv[1]))), indent=2))
