"""What a `serve judge` process adds to the bare encoder, and the memory that it takes to learn and answer."""

import asyncio
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from bench.judge.served import ServedJudge, served_judge
from bench.judge.sets import Case, read_cases
from pilothouse._common.system_one import to_request
from pilothouse.config._judge import JudgeConfig
from pilothouse_judge.engines.local.encoder import Encoder, split
from pilothouse_judge.engines.local.files import find_encoder

ROWS = 500


async def measure(data: Path) -> dict[str, float]:
    """On banking77's question, untaught and then taught on all of its train rows.

    The reader is off, since reading.py measures it.
    """
    folder = data / "banking77"
    question = json.loads((folder / "question.json").read_bytes())
    train = read_cases(folder, "train")
    states = [str(case.example.state) for case in read_cases(folder, "dev")[:ROWS]]
    encoder = Encoder(find_encoder(JudgeConfig().encoder, folder))
    async with served_judge("[judge]\nreader = false\n") as judge:
        await judge.decide(to_request("Hello", {"q": question}))
        untaught, bare_untaught = await _latencies(judge, encoder, question, states)
        teaching = asyncio.create_task(_teach(judge, question, train))
        meanwhile, _ = await _latencies(judge, encoder, question, states)
        teaching_seconds = await teaching
        taught, bare = await _latencies(judge, encoder, question, states)
        resident = psutil.Process(judge.process_id).memory_info().rss
        peak = _peak_bytes(judge.process_id)
    return {
        "p50 over the bare encoder's, untaught": untaught / bare_untaught,
        "p50 over the bare encoder's, taught": taught / bare,
        "untaught p50 ms": untaught,
        "taught p50 ms": taught,
        "bare p50 ms": bare,
        "p50 ms while teaching": meanwhile,
        "teaching seconds": teaching_seconds,
        "resident MB": resident / 1e6,
        "peak MB": peak / 1e6,
    }


async def _latencies(
    judge: ServedJudge, encoder: Encoder, question: dict[str, Any], states: Sequence[str]
) -> tuple[float, float]:
    """Medians in milliseconds, over gRPC and bare. They alternate, so that both meet the same load."""
    served, bare = [], []
    for state in states:
        request = to_request(state, {"q": question})
        start = time.perf_counter()
        await judge.decide(request)
        middle = time.perf_counter()
        for window in split(encoder.tokenize(state)):
            encoder.embed(window)
        served.append(middle - start)
        bare.append(time.perf_counter() - middle)
    return 1000 * statistics.median(served), 1000 * statistics.median(bare)


async def _teach(judge: ServedJudge, question: dict[str, Any], cases: Sequence[Case]) -> float:
    start = time.perf_counter()
    await judge.teach(question, [case.example for case in cases])
    return time.perf_counter() - start


def _peak_bytes(process_id: int) -> int:
    """Linux only. A child's `ru_maxrss` would include the peak of the process that started it."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process_id}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
