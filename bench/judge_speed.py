"""The judge's throughput over gRPC against that of its bare batched encoder, on the same texts.

The judge is a `serve judge` process, taught the support agent's actions. Its callers run on the same
machine, so their CPU time counts against it, while the bare encoder has every core to itself.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop

from bench.judge.bare import BareEncoder, layouts, unbatched
from bench.judge.served import ServedJudge, served_judge
from bench.usage import cpu_seconds
from pilothouse.config.judge import JudgeConfig
from pilothouse.support.space import SPACE
from pilothouse.system_one import to_question
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge.local.files import EncoderFiles, find_encoder
from pilothouse_judge.questions import Example

MESSAGES = Path(__file__).with_name("actions") / "development.jsonl"
QUESTION = {
    "type": "choice",
    "instructions": "What does the customer want?",
    "criteria": {name: action.description for name, action in SPACE.actions.items()},
}
_ASKED = {"action": to_question(QUESTION)}
TUNING_TEXTS = 512
LEAST_ACCURACY = 0.8
RECHECKED = 20


@dataclass(frozen=True)
class Answered:
    text: str
    label: str
    answer: pb.Answer


def messages() -> Iterator[tuple[str, str]]:
    """Customers' messages and the action that each asks for. A ticket number makes each text new."""
    rows = [json.loads(line) for line in MESSAGES.read_text("utf-8").splitlines()]
    single = [row for row in rows if len(row["actions"]) == 1]
    for number, row in enumerate(itertools.cycle(single)):
        yield f"{row['text']} #{number}", row["actions"][0]


async def ask(judge: ServedJudge, text: str) -> pb.Answer:
    response = await judge.decide(pb.DecideRequest(state=pb.Content(text=text), questions=_ASKED))
    return response.answers["action"]


async def closed_loop(
    judge: ServedJudge, source: Iterator[tuple[str, str]], callers: int, seconds: float
) -> list[Answered]:
    answered: list[Answered] = []
    ends_at = time.perf_counter() + seconds

    async def call_repeatedly() -> None:
        while time.perf_counter() < ends_at:
            text, label = next(source)
            answered.append(Answered(text, label, await ask(judge, text)))

    await asyncio.gather(*(call_repeatedly() for _ in range(callers)))
    return answered


async def check(judge: ServedJudge, answered: Sequence[Answered]) -> float:
    """Returns the accuracy. An answer under load must be the one that its text gets alone."""
    if (heads := {each.answer.head_version for each in answered}) != {"v1"}:
        raise RuntimeError(f"the taught head did not give every answer: {heads}")
    for each in answered[:: len(answered) // RECHECKED + 1]:
        if await ask(judge, each.text) != each.answer:
            raise RuntimeError(f"{each.text!r} got another answer under load")
    accuracy = statistics.mean(each.answer.choice.choice == each.label for each in answered)
    if accuracy < LEAST_ACCURACY:
        raise RuntimeError(f"only {accuracy:.0%} of the answers were right")
    return accuracy


def fastest_bare_encoder(files: EncoderFiles, texts: Sequence[str]) -> BareEncoder:
    encoders = (BareEncoder(files, layout) for layout in layouts())
    return max(encoders, key=lambda encoder: encoder.texts_per_second(texts))


def rate_and_cpu_ms(encoder: BareEncoder, texts: Sequence[str]) -> tuple[float, float]:
    before = time.process_time()
    return encoder.texts_per_second(texts), 1000 * (time.process_time() - before) / len(texts)


async def one_round(
    judge: ServedJudge,
    bare: BareEncoder,
    singly: BareEncoder,
    source: Iterator[tuple[str, str]],
    callers: int,
    seconds: float,
) -> dict[str, float]:
    def clocks() -> tuple[float, float, float]:
        judges = cpu_seconds({"judge": [judge.process_id]})["judge"]
        return time.perf_counter(), judges, time.process_time()

    before = clocks()
    answered = await closed_loop(judge, source, callers, seconds)
    elapsed, judges, callers_own = (now - then for now, then in zip(clocks(), before, strict=True))
    texts = [each.text for each in answered]
    bare_rate, bare_cpu_ms = rate_and_cpu_ms(bare, texts)
    unbatched_rate, unbatched_cpu_ms = rate_and_cpu_ms(singly, texts)
    return {
        "judge_per_second": len(texts) / elapsed,
        "bare_per_second": bare_rate,
        "judge_vs_bare": len(texts) / elapsed / bare_rate,
        "judge_cpu_ms": 1000 * judges / len(texts),
        "callers_cpu_ms": 1000 * callers_own / len(texts),
        "bare_cpu_ms": bare_cpu_ms,
        "unbatched_per_second": unbatched_rate,
        "unbatched_cpu_ms": unbatched_cpu_ms,
        "tokens_per_text": statistics.mean(map(len, bare.tokenize(texts))),
        "accuracy": await check(judge, answered),
    }


async def _measure(seconds: float, rounds: int, callers: int) -> dict[str, float]:
    source = messages()
    files = find_encoder(JudgeConfig().encoder, Path.cwd())
    singly = BareEncoder(files, unbatched())
    bare = fastest_bare_encoder(files, [text for text, _ in itertools.islice(source, TUNING_TEXTS)])
    examples = [Example(text, name) for name, action in SPACE.actions.items() for text in action.examples]
    async with served_judge() as judge:
        await judge.teach(QUESTION, examples)
        await closed_loop(judge, source, callers, seconds / 10)
        results = [await one_round(judge, bare, singly, source, callers, seconds) for _ in range(rounds)]
    return {
        **{figure: statistics.median(result[figure] for result in results) for figure in results[0]},
        "bare_batch_size": bare.layout.batch_size,
        "bare_workers": bare.layout.workers,
        "bare_threads": bare.layout.threads,
    }


def measure(seconds: float, rounds: int, callers: int = 64) -> dict[str, float]:
    """Medians of the rounds. In each the judge answers for `seconds`, then the encoder gets those texts."""
    return uvloop.run(_measure(seconds, rounds, callers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    figures = measure(**vars(parser.parse_args()))
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))
