"""Answers as one version does, whatever the judge has been taught or set to since."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pilothouse.config._actions import NO_ACTION, Action
from pilothouse.config._judge import JudgeConfig
from pilothouse.errors import Refused
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge.engines.base import ActiveHead, Engine, Judgement
from pilothouse_judge.engines.factory import make_engine, make_remote
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.identifier import ENGLISH
from pilothouse_judge.questions import Choice, Content, Noul, Question, to_answer
from pilothouse_judge.training.trainer import Trainer
from pilothouse_judge.versions.declaration import FIRST, ActionQuestions, TrainingSet, has_heads
from pilothouse_judge.versions.languages import Languages
from pilothouse_judge.versions.reading import QUESTION, Reading, RequestReader

if TYPE_CHECKING:
    from pilothouse_judge.engines.local.loaded import Pinned


_MESSAGE = "message"
# A remote engine takes time for each group that it is asked about.
_LEAST_GROUP_FOR_REMOTE = 0.02


@dataclass(frozen=True)
class Chooser:
    questions: ActionQuestions
    engine: Engine
    is_local: bool
    head_bytes: int
    # There is one reader, whatever a version's encoder.
    reader: LocalEngine
    requests: RequestReader
    # None if no head was taught, since a remote engine reads any language.
    languages: Languages | None

    async def choose(self, text: str, surroundings: Mapping[str, Content]) -> pb.Answer:
        least = 0 if self.is_local else _LEAST_GROUP_FOR_REMOTE
        by_action, judgement = await self.questions.ask(self.engine, self._state(text, surroundings), least)
        answer = to_answer(Choice(None, dict.fromkeys(by_action)), list(by_action.values()))
        judgement.note_source(answer, FIRST, self.questions.first)
        return answer

    async def answer(
        self, question: Question, seconds: float, text: str, surroundings: Mapping[str, Content]
    ) -> pb.Answer:
        """`seconds` is the longest wait for the reader."""
        judgement = None
        if seconds and self.is_local:
            with suppress(Refused):
                judgement = await self.reader.read(text, {FIRST: question}, seconds)
        judgement = judgement or await self.engine.judge(self._state(text, surroundings), {FIRST: question})
        answer = to_answer(question, judgement.probabilities[FIRST])
        judgement.note_source(answer, FIRST, question)
        return answer

    async def read_request(self, text: str, name: str, action: Action, seconds: float) -> Reading:
        if self.languages and self.languages.likeliest(text) != ENGLISH:
            return Reading(None, "only English is read")
        return await self.requests.read(text, name, action, seconds)

    def _state(self, text: str, surroundings: Mapping[str, Content]) -> Content:
        return {**surroundings, _MESSAGE: text} if surroundings and not self.is_local else text


class VersionEngines:
    """The engines of all versions. Those with one encoder share it, with the judge's own too."""

    def __init__(self, config: JudgeConfig, folder: Path, trainer: Trainer) -> None:
        self._limits = {"max_waiting": config.max_waiting, "max_waiting_bytes": config.max_waiting_bytes}
        self._folder = folder
        self._shared = trainer
        self._trainers = {(config.encoder, config.nli): trainer}
        self._remotes: dict[str, Engine] = {}

    def trainer(self, settings: JudgeConfig) -> Trainer:
        key = settings.encoder, settings.nli
        if key not in self._trainers:
            self._trainers[key] = Trainer(LocalEngine(settings, self._folder))
        return self._trainers[key]

    async def chooser(
        self,
        settings: JudgeConfig,
        questions: ActionQuestions,
        heads: Mapping[str, ActiveHead],
        taught: TrainingSet,
    ) -> Chooser:
        """Loads all that it needs, so that it can answer at once."""
        local = self.trainer(settings).engine
        pinned: Pinned = {}
        languages = None
        if has_heads(settings):
            pinned, languages = await asyncio.gather(
                local.pin(questions.by_name.values(), heads), asyncio.to_thread(_languages, taught)
            )
        remote = None if settings.engine == "local" else self._remote(settings)
        limited = settings.model_copy(update=self._limits)
        # A version's heads never change, so its cascade keeps no labels.
        engine = make_engine(limited, _PinnedEngine(local, pinned), None, remote)

        async def read(text: str, question: Noul, seconds: float) -> Judgement:
            if remote and not has_heads(settings):
                return await remote.judge(text, {QUESTION: question})
            return await self._shared.engine.read(text, {QUESTION: question}, seconds=seconds)

        async def relevance(text: str) -> Mapping[str, float]:
            return (await questions.ask(_PinnedEngine(local, pinned), text, 0))[0]

        requests = RequestReader(taught, read, local if has_heads(settings) else None, relevance)
        size = sum(head.size for head, _ in pinned.values())
        return Chooser(questions, engine, remote is None, size, self._shared.engine, requests, languages)

    def _remote(self, settings: JudgeConfig) -> Engine:
        """Kept apart from the choosers, so that one which is dropped has nothing to close."""
        key = settings.model_dump_json()
        if key not in self._remotes:
            self._remotes[key] = make_remote(settings)
        return self._remotes[key]

    async def close(self) -> None:
        for remote in list(self._remotes.values()):
            await remote.close()
        for trainer in list(self._trainers.values()):
            if trainer is not self._shared:
                await trainer.engine.close()
                trainer.close()


def _languages(taught: TrainingSet) -> Languages | None:
    examples = [text for text, label in taught.examples if label != NO_ACTION]
    return Languages(examples) if examples else None


@dataclass(frozen=True)
class _PinnedEngine:
    """The local engine with a version's heads. They were taught on messages, so they read nothing else."""

    local: LocalEngine
    pinned: "Pinned"

    async def judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        text = state[_MESSAGE] if isinstance(state, dict) else state
        return await self.local.judge(text, questions, self.pinned)

    async def close(self) -> None:
        """The encoder is not its own."""
