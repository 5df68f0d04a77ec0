"""Runs training off the event loop, a few runs at a time. `pipeline.py` does the work."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_OVERLOADED
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.progress import Progress, ignore_progress
from pilothouse_judge.questions import READER, Example, Question, Score, likeliest, outcome_names
from pilothouse_judge.tenancy import FairSemaphore

if TYPE_CHECKING:
    from pilothouse_judge.engines.local.loaded import LoadedEngine
    from pilothouse_judge.engines.local.untaught import Untaught
    from pilothouse_judge.training.pipeline import TrainedHead


# Few, to bound the memory. A tenant gets one of them, so its long run holds up no other tenant's.
RUNS_AT_ONCE = 2


class _Cancelled(Exception):
    """Ends a run that nobody waits for."""


class Trainer:
    def __init__(self, engine: LocalEngine) -> None:
        self.engine = engine
        # Threads of their own keep training out of the queue of live requests.
        self._threads = ThreadPoolExecutor(RUNS_AT_ONCE, "judge-trainer")
        self._slots = FairSemaphore(RUNS_AT_ONCE, per_tenant=1)

    async def train(
        self,
        question: Question,
        examples: Sequence[Example],
        current: bytes | None = None,
        progress: Progress = ignore_progress,
        *,
        fields: Sequence[str] | None = None,
        measured: bool = True,
    ) -> "TrainedHead":
        """Raises Refused if nothing can be learned from the examples.

        `current` is the head to compare with. `fields` are the top-level keys of a JSON state that the new
        head reads, by default those of `current`. Unless it is `measured`, no example is held out.
        """
        cancelled = threading.Event()

        def report(stage: str, done: int, total: int) -> None:
            if cancelled.is_set():
                raise _Cancelled
            progress(stage, done, total)

        def work(loaded: "LoadedEngine", untaught: "Untaught") -> "TrainedHead":
            from pilothouse_judge.training.pipeline import Task, train_head

            task = Task(loaded, outcome_names(question), isinstance(question, Score), untaught)
            return train_head(task, examples, current, fields, report, measured)

        async def on_a_thread(loaded: "LoadedEngine") -> "TrainedHead":
            untaught = await loaded.untaught(question)
            try:
                async with self._slots.slot():
                    return await asyncio.get_running_loop().run_in_executor(
                        self._threads, work, loaded, untaught
                    )
            finally:
                cancelled.set()

        return await self.engine.run(on_a_thread)

    async def compared_with_reader(
        self, question: Question, trained: "TrainedHead", progress: Progress
    ) -> "TrainedHead":
        """With the reader's quality as the current one. It is unchanged if the reader cannot answer."""
        from pilothouse_judge.evaluation import quality

        answers, names = [], outcome_names(question)
        try:
            for example in trained.held_out:
                answers.append((await self.engine.read(example.state, {"q": question})).probabilities["q"])
                progress("asking the reader", len(answers), len(trained.held_out))
        except Refused as refused:
            if refused.reason == REFUSAL_REASON_OVERLOADED:
                raise
            return trained
        truth = [names.index(example.label) for example in trained.held_out]
        rows = zip(trained.picks, answers, truth, strict=True)
        return replace(
            trained,
            current_quality=quality(answers, truth, ordinal=isinstance(question, Score)),
            compared_with=READER,
            right_where_reader_is=[
                pick == names[true] for pick, read, true in rows if likeliest(read) == true
            ],
        )

    def close(self) -> None:
        """Call it after closing the engine, which cancels the runs."""
        self._threads.shutdown(wait=False)
