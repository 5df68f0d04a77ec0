"""The local engine, once its encoder is in memory."""

import asyncio
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pilothouse.errors import unavailable
from pilothouse_judge.engine import UNTAUGHT, Judgement, Source
from pilothouse_judge.local.arrays import Array, unit_rows
from pilothouse_judge.local.batcher import Batcher
from pilothouse_judge.local.cache import TextCache
from pilothouse_judge.local.encoder import Encoder, Vector, split
from pilothouse_judge.local.heads.head import Head
from pilothouse_judge.local.heads.packing import UnusableHead, unpack
from pilothouse_judge.local.heads.shelf import Shelf
from pilothouse_judge.local.ngrams import ngrams
from pilothouse_judge.local.nli import Entailment, hypotheses_of
from pilothouse_judge.local.reading import Reading, state_text
from pilothouse_judge.local.untaught import Untaught, outcomes_of
from pilothouse_judge.memory import ActiveHead, Heads, Lesson, Progress
from pilothouse_judge.questions import Content, Example, Question, Score, outcome_names, question_key
from pilothouse_judge.turns import Turns

ENGINE = "local"
# One event loop cannot keep more of them busy.
ENCODER_THREADS = min(os.cpu_count() or 1, 8)
CACHED_OPTIONS = 8192
CACHED_QUESTIONS = 128
# Learning from use teaches much the same examples again and again.
CACHED_EXAMPLE_WINDOWS = 8192
# Few, to bound the memory. A tenant has one of them, so its long lesson holds up no other tenant's.
LESSONS_AT_ONCE = 2
# Characters. Taking a longer text apart would hold up the event loop.
LONG_TEXT = 4096
# Every stored head has its vector, so it can never change.
_FINGERPRINT_TEXT = "Which of these 3 options fits the request best? List the files, then refund my order."

# Open heads and their versions, by question key.
Pinned = Mapping[str, tuple[Head, str]]


@dataclass(frozen=True)
class _Embedded:
    vector: Vector
    tokens: int


@dataclass(frozen=True)
class _Prepared:
    untaught: Untaught
    tokens_by_text: Mapping[str, int]


class _Abandoned(Exception):
    """Ends a lesson that nobody waits for."""


class LoadedEngine:
    def __init__(
        self, encoder: Encoder, name: str, heads: Heads | None, nli: Entailment | None, max_head_bytes: int
    ) -> None:
        self._encoder = encoder
        self._name = name
        self._heads = heads
        self._nli = nli
        self._fingerprint = encoder.embed(tuple(encoder.tokenize(_FINGERPRINT_TEXT)))
        self._shelf = Shelf(self._fingerprint, max_head_bytes)
        self._batcher = Batcher(encoder.embed_batch, ENCODER_THREADS)
        self._options = TextCache[_Embedded](CACHED_OPTIONS)
        self._questions = TextCache[_Prepared](CACHED_QUESTIONS)
        # Threads of their own keep lessons out of the callers' queue.
        self._teaching = ThreadPoolExecutor(LESSONS_AT_ONCE, "judge-teacher")
        self._lesson_turns = Turns(LESSONS_AT_ONCE, each=1)
        self._nli_turns = Turns(1)
        self._embed_example = lru_cache(CACHED_EXAMPLE_WINDOWS)(encoder.embed)

    async def judge(
        self, state: Content, questions: Mapping[str, Question], pinned: Pinned | None = None
    ) -> Judgement:
        lane = object()
        readings: dict[str, Reading] = {}
        probabilities, sources = {}, {}
        state_tokens, option_tokens = 0, dict[str, int]()
        for name, question in questions.items():
            key, names = question_key(question), outcome_names(question)
            head, version = (
                await self._head_for(key, names) if pinned is None else pinned.get(key, (None, UNTAUGHT))
            )
            sources[name] = Source(ENGINE, version)
            text = state_text(state, head.fields if head else ())
            if self._nli and not head and (hypotheses := hypotheses_of(question)):
                async with self._nli_turns.take():
                    probabilities[name], read = await self._nli.answer(text, hypotheses)
                state_tokens += read
                continue
            prepared = await self._prepare(question, key, lane)
            option_tokens.update(prepared.tokens_by_text)
            if text not in readings:
                readings[text], read = await self._read(text, lane)
                state_tokens += read
            if head:
                answer = head.probabilities(readings[text], prepared.untaught, names)
            else:
                answer = prepared.untaught.probabilities(readings[text])
            probabilities[name] = answer.tolist()
        return Judgement(probabilities, self._name, state_tokens + sum(option_tokens.values()), sources)

    async def pin(self, questions: Iterable[Question], heads: Mapping[str, ActiveHead]) -> Pinned:
        pinned = {}
        for question in questions:
            key = question_key(question)
            await self._prepare(question, key, object())
            if head := heads.get(key):
                try:
                    opened = await asyncio.to_thread(self._shelf.open, head.data, outcome_names(question))
                except UnusableHead as reason:
                    raise unavailable(
                        f"head {head.version} cannot answer, because {reason}",
                        f"restore the files of {self._name}, or give the new encoder another name",
                    ) from None
                pinned[key] = opened, head.version
        return pinned

    async def teach(
        self,
        question: Question,
        examples: Sequence[Example],
        current: bytes | None,
        progress: Progress,
        fields: Sequence[str] | None,
        measured: bool,
    ) -> Lesson:
        untaught = (await self._prepare(question, question_key(question), object())).untaught
        names = outcome_names(question)
        abandoned = threading.Event()

        def report(stage: str, done: int, total: int) -> None:
            if abandoned.is_set():
                raise _Abandoned
            progress(stage, done, total)

        def work() -> Lesson:
            from pilothouse_judge.local.training.lesson import Classroom, give_lesson

            head, inherited = None, []
            if current:
                # A head that cannot serve is no rival, but still says which fields to read.
                with suppress(UnusableHead):
                    inherited = unpack(current).fields
                    head = self._shelf.open(current, names)
            ordinal = isinstance(question, Score)
            room = Classroom(self._name, self._fingerprint, self._read_example, names, ordinal, untaught)
            return give_lesson(
                room, examples, head, inherited if fields is None else list(fields), report, measured
            )

        try:
            async with self._lesson_turns.take():
                return await asyncio.get_running_loop().run_in_executor(self._teaching, work)
        finally:
            abandoned.set()

    async def close(self) -> None:
        self._questions.cancel()
        self._options.cancel()
        self._shelf.close()
        self._teaching.shutdown(wait=False)
        if self._nli:
            self._nli.close()
        await self._batcher.close()

    async def _head_for(self, key: str, names: Sequence[str]) -> tuple[Head | None, str]:
        if self._heads:
            active = await self._heads.active(key)
            if active and (head := await self._shelf.get(key, active, names)):
                return head, active.version
        return None, UNTAUGHT

    async def _read(self, text: str, lane: object) -> tuple[Reading, int]:
        def take_apart() -> tuple[list[int], Array]:
            return self._encoder.tokenize(text), ngrams(text)

        tokens, grams = await asyncio.to_thread(take_apart) if len(text) > LONG_TEXT else take_apart()
        return Reading(await self._batcher.embed(split(tokens), lane), grams), len(tokens)

    async def _prepare(self, question: Question, key: str, lane: object) -> _Prepared:
        async def prepare(_: str) -> _Prepared:
            outcomes = outcomes_of(question)
            options = await self._options.get(outcomes.texts, lambda text: self._embed_option(text, lane))
            untaught = await asyncio.to_thread(
                Untaught, outcomes, np.array([each.vector for each in options])
            )
            return _Prepared(
                untaught, {text: each.tokens for text, each in zip(outcomes.texts, options, strict=True)}
            )

        # The key leaves out the order of the options.
        (prepared,) = await self._questions.get([f"{key} {outcome_names(question)}"], prepare)
        return prepared

    async def _embed_option(self, text: str, lane: object) -> _Embedded:
        tokens = self._encoder.tokenize(text)
        windows = await self._batcher.embed(split(tokens), lane)
        return _Embedded(unit_rows(windows.sum(axis=0)), len(tokens))

    def _read_example(self, text: str) -> Reading:
        windows = split(self._encoder.tokenize(text))
        return Reading(np.array([self._embed_example(window) for window in windows]), ngrams(text))
