"""The local engine once its encoder is in memory: embeds the state, and answers each question."""

import asyncio
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from pilothouse.errors import unavailable
from pilothouse_judge.cache import AsyncCache
from pilothouse_judge.engines.base import UNTAUGHT, ActiveHead, HeadSource, Judgement, Source
from pilothouse_judge.engines.local.encoder import Batcher, Encoder, Vector, Window, split
from pilothouse_judge.engines.local.features import Array, Features, ngrams, state_text, unit_rows
from pilothouse_judge.engines.local.head import Head, UnusableHead, unpack
from pilothouse_judge.engines.local.nli import Entailment, hypotheses_of
from pilothouse_judge.engines.local.untaught import Untaught, outcomes_of
from pilothouse_judge.questions import Content, Question, digest, outcome_names, question_key
from pilothouse_judge.tenancy import FairSemaphore

log = logging.getLogger(__name__)

ENGINE = "local"
# One event loop cannot keep more of them busy.
ENCODER_THREADS = min(os.cpu_count() or 1, 8)
CACHED_OPTIONS = 8192
CACHED_QUESTIONS = 128
# Learning from feedback trains on much the same examples again and again.
CACHED_EXAMPLE_WINDOWS = 8192
# Characters. Tokenizing a longer text would hold up the event loop.
LONG_TEXT = 4096
# Between fingerprints. Quantisation and another CPU's rounding stay above it.
SAME_ENCODER_COSINE = 0.97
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


class LoadedEngine:
    def __init__(
        self,
        encoder: Encoder,
        name: str,
        heads: HeadSource | None,
        nli: Entailment | None,
        max_head_bytes: int,
    ) -> None:
        self._encoder = encoder
        self.name = name
        self._heads = heads
        self._nli = nli
        self.fingerprint = encoder.embed(tuple(encoder.tokenize(_FINGERPRINT_TEXT)))
        self._open_heads = AsyncCache[Head | None](max_head_bytes, lambda head: head.size if head else 1)
        self._batcher = Batcher(encoder.embed_batch, ENCODER_THREADS)
        self._options = AsyncCache[_Embedded](CACHED_OPTIONS)
        self._questions = AsyncCache[_Prepared](CACHED_QUESTIONS)
        self._nli_slot = FairSemaphore(1)
        self._embed_example = lru_cache(CACHED_EXAMPLE_WINDOWS)(encoder.embed)

    async def judge(
        self, state: Content, questions: Mapping[str, Question], pinned: Pinned | None = None
    ) -> Judgement:
        # The batcher rotates among lanes, so that one long request does not hold up the rest.
        lane = object()
        features: dict[str, Features] = {}
        probabilities, sources = {}, {}
        state_tokens, option_tokens = 0, dict[str, int]()
        for name, question in questions.items():
            key, names = question_key(question), outcome_names(question)
            head, version = (
                await self._head_for(key, names) if pinned is None else pinned.get(key, (None, UNTAUGHT))
            )
            sources[name] = Source(ENGINE, version)
            text = state_text(state, head.fields if head else ())
            if self._nli and not head and self.uses_nli(question):
                async with self._nli_slot.slot():
                    probabilities[name], read = await self._nli.answer(text, hypotheses_of(question))
                state_tokens += read
                continue
            prepared = await self._prepare(question, key, lane, for_head=bool(head or pinned))
            option_tokens.update(prepared.tokens_by_text)
            if text not in features:
                features[text], read = await self._features_of(text, lane)
                state_tokens += read
            if head:
                answer = head.probabilities(features[text], prepared.untaught, names)
            else:
                answer = prepared.untaught.probabilities(features[text])
            probabilities[name] = answer.tolist()
        return Judgement(probabilities, self.name, state_tokens + sum(option_tokens.values()), sources)

    def uses_nli(self, question: Question) -> bool:
        return bool(self._nli and hypotheses_of(question))

    async def has_head(self, question: Question) -> bool:
        head, _ = await self._head_for(question_key(question), outcome_names(question))
        return head is not None

    async def similarities(self, subject: str, passages: Sequence[str]) -> Array:
        def windows() -> list[Window]:
            return [split(self._encoder.tokenize(text))[0] for text in (subject, *passages)]

        vectors = await self._batcher.embed(await asyncio.to_thread(windows), object())
        return np.asarray(vectors[1:] @ vectors[0])

    async def embed(self, texts: Sequence[str]) -> tuple[str, list[Vector]]:
        """The encoder's name, and a vector for the whole of each text."""
        lane = object()
        embedded = await asyncio.gather(*(self._embed_option(text, lane) for text in texts))
        return self.name, [each.vector for each in embedded]

    async def pin(self, questions: Iterable[Question], heads: Mapping[str, ActiveHead]) -> Pinned:
        pinned = {}
        for question in questions:
            key = question_key(question)
            await self.untaught(question)
            if head := heads.get(key):
                try:
                    opened = await asyncio.to_thread(self.open_head, head.data, outcome_names(question))
                except UnusableHead as reason:
                    raise unavailable(
                        f"head {head.version} cannot answer, because {reason}",
                        f"restore the files of {self.name}, or give the new encoder another name",
                    ) from None
                pinned[key] = opened, head.version
        return pinned

    async def untaught(self, question: Question) -> Untaught:
        return (await self._prepare(question, question_key(question), object(), for_head=True)).untaught

    def open_head(self, data: bytes, names: Sequence[str]) -> Head:
        """Raises UnusableHead unless it has these outcomes and was trained on this encoder. It blocks."""
        head = unpack(data)
        if sorted(head.names) != sorted(names):
            raise UnusableHead("it has other outcomes")
        if (
            head.fingerprint.shape != self.fingerprint.shape
            or head.fingerprint @ self.fingerprint < SAME_ENCODER_COSINE
        ):
            raise UnusableHead(f"it was taught on another encoder, {head.encoder}")
        return head

    def example_features(self, text: str) -> Features:
        """For a training thread, which stays out of the batcher's queue. It blocks."""
        windows = split(self._encoder.tokenize(text))
        return Features(np.array([self._embed_example(window) for window in windows]), ngrams(text), text)

    async def close(self) -> None:
        self._questions.cancel()
        self._options.cancel()
        self._open_heads.cancel()
        if self._nli:
            self._nli.close()
        await self._batcher.close()

    async def _head_for(self, key: str, names: Sequence[str]) -> tuple[Head | None, str]:
        active = await self._heads.active_head(key) if self._heads else None
        if active is None:
            return None, UNTAUGHT

        async def load() -> Head | None:
            try:
                return await asyncio.to_thread(self.open_head, active.data, names)
            except UnusableHead as reason:
                message = "head %s of question %s is not used, because %s; teach it again"
                log.warning(message, active.version, key, reason)
                return None

        head = await self._open_heads.get((active.owner, key, active.version), load)
        return head, active.version if head else UNTAUGHT

    async def _features_of(self, text: str, lane: object) -> tuple[Features, int]:
        def tokenize() -> tuple[list[int], Array]:
            return self._encoder.tokenize(text), ngrams(text)

        tokens, grams = await asyncio.to_thread(tokenize) if len(text) > LONG_TEXT else tokenize()
        return Features(await self._batcher.embed(split(tokens), lane), grams, text), len(tokens)

    async def _prepare(self, question: Question, key: str, lane: object, *, for_head: bool) -> _Prepared:
        async def prepare() -> _Prepared:
            outcomes = outcomes_of(question, for_head=for_head)
            parts = outcomes.parts()
            texts = list(dict.fromkeys(text for each in parts for text, _ in each))
            # By digest, since a text may be far larger than its vector.
            embedded = await asyncio.gather(
                *(self._options.get(digest(text), partial(self._embed_option, text, lane)) for text in texts)
            )
            by_text = dict(zip(texts, embedded, strict=True))

            def build() -> Untaught:
                sums = [sum(weight * by_text[text].vector for text, weight in each) for each in parts]
                return Untaught(outcomes, unit_rows(np.array(sums)) if outcomes.apart else np.array(sums))

            return _Prepared(await asyncio.to_thread(build), {t: each.tokens for t, each in by_text.items()})

        # The key leaves out the order of the options.
        return await self._questions.get((key, for_head, *outcome_names(question)), prepare)

    async def _embed_option(self, text: str, lane: object) -> _Embedded:
        tokens = self._encoder.tokenize(text)
        windows = await self._batcher.embed(split(tokens), lane)
        return _Embedded(unit_rows(windows.sum(axis=0)), len(tokens))
