"""Keeps the guard's shipped heads in use when the judge has an encoder that they were not trained on.

They run on the default encoder, with which the guard's thresholds were chosen. Commands have no language.
"""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pilothouse._common.system_one import to_question
from pilothouse._gates.guard import SHELL_QUESTION
from pilothouse.config._judge import JudgeConfig
from pilothouse.errors import Refused
from pilothouse_judge import shipped
from pilothouse_judge.engines.base import SHIPPED, Engine, Judgement
from pilothouse_judge.engines.cascade import overlaid
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.questions import Content, Question, outcome_names, question_key
from pilothouse_judge.registry import HeadRegistry
from pilothouse_judge.validation import read_question

if TYPE_CHECKING:
    from pilothouse_judge.engines.local.loaded import LoadedEngine

log = logging.getLogger(__name__)


class WithShippedHeads:
    def __init__(self, engine: Engine, configured: LocalEngine, registry: HeadRegistry, folder: Path) -> None:
        """`engine` answers through `configured`. The default encoder is loaded only if it is needed."""
        self._engine = engine
        self._configured = configured
        self._default = LocalEngine(JudgeConfig(reader=False), folder, registry)
        self._registry = registry
        self._is_needed: bool | None = None
        self._has_warned = False

    async def judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        own = {
            name: each
            for name, each in questions.items()
            if self._registry.serving(question_key(each))[0] == SHIPPED
        }
        if not (own and await self._load_for(next(iter(own.values())))):
            return await self._engine.judge(state, questions)
        judgement = await self._default.judge(state, own)
        rest = {name: question for name, question in questions.items() if name not in own}
        return overlaid(await self._engine.judge(state, rest), judgement) if rest else judgement

    async def warm(self) -> None:
        await self._load_for(read_question(to_question(SHELL_QUESTION)))

    async def _load_for(self, question: Question) -> bool:
        """Whether the default encoder is needed, and loaded."""
        if self._is_needed is None:
            # A folder may hold the default encoder under another name.
            self._is_needed = not await self._configured.run(
                lambda loaded: asyncio.to_thread(_fits, loaded, question)
            )
        if not self._is_needed:
            return False
        try:
            await self._default.warm()
        except Refused as refused:
            if not self._has_warned:
                self._has_warned = True
                log.warning("the guard's shipped heads need the default encoder: %s", refused.message)
            return False
        return True

    async def close(self) -> None:
        await self._engine.close()
        await self._default.close()


def _fits(loaded: "LoadedEngine", question: Question) -> bool:
    from pilothouse_judge.engines.local.head import UnusableHead

    try:
        loaded.open_head(shipped.shipped_head(question_key(question)) or b"", outcome_names(question))
    except UnusableHead:
        return False
    return True
