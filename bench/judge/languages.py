"""An encoder on the same support messages in English, Spanish and Chinese. The rows are model-labelled."""

import asyncio
import csv
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from pilothouse.config._judge import JudgeConfig
from pilothouse.v1.judge_pb2 import Quality
from pilothouse_judge.engines.base import ActiveHead
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.evaluation import quality
from pilothouse_judge.questions import Choice, Example, outcome_names, question_key
from pilothouse_judge.training.trainer import Trainer

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LANGUAGES = {"en": "English", "es": "Spanish", "zh": "Chinese"}
# Of small talk, on each side of the message in a long state.
FILLER_REPEATS = 2


def rows(split: str, language: str) -> list[Example]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        return [Example(row[language], row["label"]) for row in csv.DictReader(file) if row["split"] == split]


def question(language: str) -> Choice:
    return Choice(None, {**{row.label: row.state for row in rows("option", language)}, "none": None})


def buried(examples: Sequence[Example], language: str) -> list[Example]:
    """Each message in the middle of several windows of small talk."""
    space = "" if language == "zh" else " "
    filler = space.join(str(row.state) for row in rows("filler", language) * FILLER_REPEATS)
    return [Example(space.join([filler, str(each.state), filler]), each.label) for each in examples]


class Run:
    """The encoder answers, and never the reader."""

    def __init__(self, engine: LocalEngine) -> None:
        self._engine = engine
        self.seconds: list[float] = []

    async def teach(self, asked: Choice, examples: Sequence[Example]) -> bytes:
        return (await Trainer(self._engine).train(asked, examples, measured=False)).data

    async def test(self, asked: Choice, examples: Sequence[Example], head: bytes | None = None) -> Quality:
        pinned = await self._engine.pin(
            [asked], {question_key(asked): ActiveHead("v1", head)} if head else {}
        )
        answers = []
        for example in examples:
            started = time.perf_counter()
            answers.append((await self._engine.judge(example.state, {"q": asked}, pinned)).probabilities["q"])
            self.seconds.append(time.perf_counter() - started)
        truth = [outcome_names(asked).index(example.label) for example in examples]
        return quality(answers, truth, ordinal=False)


async def measure(encoder: str) -> dict[str, float]:
    figures, errors = {}, dict[str, list[float]](untaught=[], taught=[])
    engine = LocalEngine(JudgeConfig(encoder=encoder, reader=False), Path.cwd())
    try:
        run, english = Run(engine), question("en")
        in_english = await run.teach(english, rows("train", "en"))
        for code, language in LANGUAGES.items():
            asked, dev = question(code), rows("dev", code)
            head = await run.teach(asked, rows("train", code))
            tests = {
                "untaught": await run.test(asked, dev),
                "taught": await run.test(asked, dev, head),
                "taught in English": await run.test(english, dev, in_english),
                "long and untaught": await run.test(asked, buried(dev, code)),
            }
            figures |= {f"{language}, {name}": each.accuracy for name, each in tests.items()}
            for name, of_languages in errors.items():
                of_languages.append(tests[name].ece)
    finally:
        await engine.close()
    return (
        figures
        | {f"ECE {name}": fmean(each) for name, each in errors.items()}
        | {"p50 ms": 1000 * median(run.seconds)}
    )


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(sys.argv[1])), indent=2))
