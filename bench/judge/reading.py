"""How well the judge answers everyday questions that it was never taught, asked over gRPC.

The questions in `everyday/` are model-written and model-labelled. The probe is fitted to `training.jsonl`,
and prompts and constants are chosen on `development.jsonl`.
`held_out.jsonl` was written without sight of them, and is only for reporting.
"""

import asyncio
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bench.judge.served import ServedJudge, served_judge
from pilothouse._common.system_one import to_answers, to_request
from pilothouse_judge.evaluation import calibration_error, reliability
from pilothouse_judge.questions import Example

FOLDER = Path(__file__).parent / "everyday"
# Those with a state of a sentence or three.
SHORT_KINDS = ("noul", "paired", "choice", "criteria", "score")
TAUGHT = {"type": "noul", "instructions": "Is this about money?"}
TAUGHT_EXAMPLES = [Example("Refund my payment", "true"), Example("The parcel is late", "false")]
TAUGHT_CALLS = 300


@dataclass(frozen=True)
class _Answer:
    kind: str
    # Of the likeliest outcome.
    probability: float
    is_right: bool
    milliseconds: float


async def measure(split: str) -> dict[str, float]:
    async with served_judge("[judge]\nlearn_from_reader = false\n") as judge:
        await judge.decide(to_request("Hello", {"q": {"type": "noul", "instructions": "Is it a greeting?"}}))
        answers = [await _ask(judge, *row) for row in _rows(split)]
        memory = sum(child.memory_info().rss for child in psutil.Process(judge.process_id).children())
        beside = await _taught_beside_the_reader(judge, split)
    by_kind = defaultdict[str, list[_Answer]](list)
    for answer in answers:
        by_kind[answer.kind].append(answer)
    bins = reliability(
        [[each.probability, 0.0] for each in answers], [int(not each.is_right) for each in answers]
    )
    figures = {
        "rows": len(answers),
        "ECE": calibration_error(bins),
        "p50 ms": statistics.median(each.milliseconds for each in answers if each.kind in SHORT_KINDS),
        "reader MB": memory / 1e6,
        **beside,
    }
    for kind, some in by_kind.items():
        figures[kind] = statistics.fmean(each.is_right for each in some)
        figures[f"{kind} probability"] = statistics.fmean(each.probability for each in some)
        figures[f"{kind} p50 ms"] = statistics.median(each.milliseconds for each in some)
    return figures


def _rows(split: str) -> Iterator[tuple[str, dict[str, Any], object, object]]:
    for line in map(json.loads, (FOLDER / f"{split}.jsonl").read_bytes().splitlines()):
        for state, label in line["rows"]:
            yield line["kind"], line["question"], state, label


async def _ask(
    judge: ServedJudge, kind: str, question: dict[str, Any], state: object, label: object
) -> _Answer:
    request, start = to_request(state, {"q": question}), time.perf_counter()
    response = await judge.decide(request)
    milliseconds = 1000 * (time.perf_counter() - start)
    answer = to_answers(request, response)["q"]
    chances = (
        {"True": answer["noul"], "False": 1 - answer["noul"]} if "noul" in answer else answer["probabilities"]
    )
    best = max(chances, key=chances.__getitem__)
    return _Answer(kind, chances[best], str(best) == str(label), milliseconds)


async def _taught_beside_the_reader(judge: ServedJudge, split: str) -> dict[str, float]:
    """A taught question's latency with the reader idle, and then never idle."""
    await judge.teach(TAUGHT, TAUGHT_EXAMPLES)

    async def latencies(when: str) -> dict[str, float]:
        times = [
            (await _ask(judge, "", TAUGHT, f"Refund my {number} euros, please", True)).milliseconds
            for number in range(TAUGHT_CALLS)
        ]
        return {
            f"taught p{share} ms, reader {when}": float(np.percentile(times, share)) for share in (50, 99)
        }

    async def keep_busy() -> None:
        for row in _rows(split):
            await _ask(judge, *row)

    idle = await latencies("idle")
    async with asyncio.TaskGroup() as group:
        askers = [group.create_task(keep_busy()) for _ in range(4)]
        busy = await latencies("busy")
        for asker in askers:
            asker.cancel()
    return idle | busy
