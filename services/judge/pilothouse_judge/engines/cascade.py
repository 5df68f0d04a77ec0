"""Answers fast when that is sure, and otherwise asks a slower teacher and learns from its answer.

Being sure is not enough, since an untaught answer or a new head can be sure and wrong. Sure answers are
checked against the teacher until enough of them agree, and a sample of them ever after. Those checks are
also the only labels of easy states, without which heads would be trained and calibrated on hard ones alone.
Trust is kept in memory, so every replica earns its own.
"""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from statistics import fmean
from typing import Protocol

from pilothouse.config._judge import CascadeConfig
from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_INVALID, REFUSAL_REASON_TOO_LARGE
from pilothouse_judge.engines.base import UNTAUGHT, Engine, Judgement, Source, reader_deadline, reading_within
from pilothouse_judge.questions import (
    PEOPLE,
    READER,
    UPSTREAM,
    Content,
    Example,
    Question,
    likeliest,
    outcome_names,
    question_key,
)
from pilothouse_judge.tenancy import current_tenant, is_evaluating

log = logging.getLogger(__name__)

MIN_CHECKS = 20
KEPT_CHECKS = 60
# The engine of an answer that is a person's label of that very state, and the probability that it gets.
LABEL = "label"
LABEL_PROBABILITY = 0.99

# The reader's answers to a question are kept once it has given this many.
REPEATS = 20
# The reader is cheap, so more is asked of its heads than of a remote engine's.
_OF_READER = CascadeConfig(threshold=0.97, min_agreement=0.97)
# A sure answer leaves at most this share of the doubt that its outcome's frequency alone would. Otherwise
# a head would agree well enough by never giving a rare outcome, which is often the one that matters.
_DOUBT_LEFT = 0.2
# After a disagreement this many sure answers in a row are checked, so a change of traffic soon shows.
_RECHECKS = 4
# A new version takes over the checks of the one before once this many of its own agree. A head that is
# seldom sure would otherwise be retrained before it had enough.
CHECKS_OF_A_VERSION = 5
# While a remote engine is away, the reader gets this long to answer in its place.
_FALLBACK_SECONDS = 10

_TRACKED_QUESTIONS = 4096


class Memory(Protocol):
    """The current tenant's heads and labels. Questions are named by their keys."""

    def serving(self, key: str) -> tuple[str, str | None]:
        """The name of the version that serves, and who taught it if it is a stored one."""

    def is_guard(self, key: str) -> bool:
        """Whether it is one of the guard's questions."""

    def keep_answer(self, question: Question, example: Example) -> None:
        """Stores it in the background. As answers gather it trains a head, and promotes a good one."""

    async def peoples_labels(self, keys: Collection[str], state: Content) -> dict[str, str]:
        """What people said of this very state."""


class ReadingEngine(Engine, Protocol):
    async def read(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        """Answers as if no question had a head."""


@dataclass(frozen=True)
class _Check:
    # The outcome that the fast answer gave, and the teacher's probability of it.
    outcome: str
    probability: float
    agreed: bool


class _Trust:
    """How well the sure answers to one question agree with the teacher."""

    def __init__(self, config: CascadeConfig, rechecks: int = 0) -> None:
        self._config = config
        self._rechecks = rechecks
        self._checks: deque[_Check] = deque(maxlen=KEPT_CHECKS)
        self._until_check = config.check_every - 1
        self._owed = 0
        self._version = ""
        self._owed_by_version = 0

    @property
    def is_earned(self) -> bool:
        return len(self._checks) >= MIN_CHECKS and not self._owed_by_version and self._agrees

    @property
    def _agrees(self) -> bool:
        return not self._checks or fmean(each.agreed for each in self._checks) >= self._config.min_agreement

    def note_version(self, version: str) -> None:
        """A new one is not held back by the faults of the one before, and has to confirm its merits."""
        if version != self._version:
            self._version, self._owed_by_version = version, CHECKS_OF_A_VERSION
            if not self._agrees:
                self._checks.clear()

    def skip_check(self) -> bool:
        """Whether the next sure answer may stand. If not, it is to be checked."""
        if is_evaluating():
            return self.is_earned
        skips = self.is_earned and not self._owed and self._until_check > 0
        self._until_check = self._until_check - 1 if skips else self._config.check_every - 1
        return skips

    def note_check(self, question: Question, fast: Sequence[float], slow: Sequence[float]) -> None:
        if not is_evaluating():
            pick = likeliest(fast)
            agreed = pick == likeliest(slow)
            if self._owed_by_version and not agreed:
                self._checks.clear()
            self._owed_by_version = max(0, self._owed_by_version - 1) if agreed else 0
            self._checks.append(_Check(outcome_names(question)[pick], slow[pick], agreed))
            self._owed = max(0, self._owed - 1) if agreed else self._rechecks

    def tempered(self, question: Question, fast: Sequence[float]) -> Sequence[float]:
        """No surer than the teacher was of such answers. A head learns its picks, and not its doubts."""
        pick, even = likeliest(fast), 1 / len(fast)
        outcome = outcome_names(question)[pick]
        alike = [each for each in self._checks if each.outcome == outcome] or self._checks
        # Just over even, so that it stays the pick.
        most = max(fmean(each.probability for each in alike), even + 0.01)
        if fast[pick] <= most:
            return fast
        kept = (most - even) / (fast[pick] - even)
        return [kept * probability + (1 - kept) * even for probability in fast]


class Cascade:
    """The teacher is a remote engine."""

    def __init__(
        self,
        config: CascadeConfig,
        local: Engine,
        upstream: Engine,
        memory: Memory | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Without `memory` it learns nothing."""
        self._config = config
        self._local = local
        self._upstream = upstream
        self._memory = memory
        self._clock = clock
        self._trust_in = lru_cache(_TRACKED_QUESTIONS)(lambda _tenant, _key: _Trust(config))
        # By tenant, since one's request may be the cause, and the refusal may quote it.
        self._outages: dict[str, tuple[Refused, float]] = {}

    async def judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        if self._memory is None:
            return await self._judge(state, questions)
        return await _unless_labelled(self._memory, state, questions, questions, self._judge)

    async def _judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        # The reader would only hold up the better teacher.
        with reading_within(0):
            local = await self._local.judge(state, questions)
        unread = {name for name, source in local.sources.items() if source.unread}
        local = replace(
            local, sources={name: replace(each, unread="") for name, each in local.sources.items()}
        )
        tenant = current_tenant()
        sure, escalated = dict[str, _Trust](), dict[str, Question]()
        for name, question in questions.items():
            key, source = question_key(question), local.sources[name]
            if max(local.probabilities[name]) >= self._config.threshold:
                if self._memory and self._memory.serving(key) == (source.head_version, PEOPLE):
                    continue
                sure[name] = self._trust_in(tenant, key)
            if not (name in sure and sure[name].skip_check()):
                escalated[name] = question
        if not escalated:
            return local
        try:
            upstream = await self._ask_upstream(state, escalated)
        except Refused:
            doubtful = {name for name in escalated if not (name in sure and sure[name].is_earned)}
            if self._config.on_failure == "refuse" and doubtful:
                raise
            if not doubtful & unread:
                return local
            deadline = reader_deadline.get()
            left = math.inf if deadline is None else deadline - asyncio.get_running_loop().time()
            with reading_within(min(left, _FALLBACK_SECONDS)):
                read = await self._local.judge(state, {name: questions[name] for name in doubtful & unread})
            return overlaid(local, read)
        for name, question in escalated.items():
            answer = upstream.probabilities[name]
            if name in sure:
                sure[name].note_check(question, local.probabilities[name], answer)
            if self._memory and max(answer) >= self._config.label_threshold:
                _keep(self._memory, state, question, answer, UPSTREAM)
        return overlaid(local, upstream)

    async def close(self) -> None:
        await self._local.close()
        await self._upstream.close()

    async def _ask_upstream(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        tenant = current_tenant()
        if outage := self._outages.get(tenant):
            cause, ends_at = outage
            if self._clock() < ends_at:
                raise Refused(cause.reason, cause.message, cause.way_out)
            # This call finds out whether it is back, and the others do not wait with it.
            self._outages[tenant] = cause, self._clock() + self._config.pause
        try:
            judgement = await self._upstream.judge(state, questions)
        except Refused as refused:
            log.warning("the cascade's upstream failed: %s", refused)
            is_about_this_request = refused.reason in (REFUSAL_REASON_INVALID, REFUSAL_REASON_TOO_LARGE)
            if is_about_this_request:
                self._outages.pop(tenant, None)
            else:
                self._outages[tenant] = refused, self._clock() + self._config.pause
            raise
        self._outages.pop(tenant, None)
        return judgement


class ReaderCascade:
    """The teacher is the reader. Its heads have to earn trust, and any other head answers alone."""

    def __init__(self, local: ReadingEngine, memory: Memory, *, learns: bool) -> None:
        """Unless it `learns`, it keeps no answer, and uses no head that the reader once taught."""
        self._local = local
        self._memory = memory
        self._learns = learns
        self._trust_in = lru_cache(_TRACKED_QUESTIONS)(lambda _tenant, _key: _Trust(_OF_READER, _RECHECKS))
        self._outcomes_of = lru_cache(_TRACKED_QUESTIONS)(lambda _tenant, _key: Counter[str]())

    async def judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        # Decided before any answer, so that a promotion meanwhile cannot let one of its heads through.
        of_reader = {
            name: each for name, each in questions.items() if self._is_for_reader(question_key(each))
        }
        if not of_reader:
            return await self._local.judge(state, questions)
        return await _unless_labelled(
            self._memory, state, questions, of_reader, partial(self._judge, of_reader)
        )

    def _is_for_reader(self, key: str) -> bool:
        return self._memory.serving(key)[1] in (None, READER) and not self._memory.is_guard(key)

    async def _judge(
        self, of_reader: Collection[str], state: Content, questions: Mapping[str, Question]
    ) -> Judgement:
        judgement = await self._local.judge(state, questions)
        watched = {name: question for name, question in questions.items() if name in of_reader}
        by_head = {
            name: each for name, each in watched.items() if judgement.sources[name].head_version != UNTAUGHT
        }
        if by_head:
            judgement = await self._check(state, by_head, judgement)
        if self._learns and not is_evaluating():
            for name, question in watched.items():
                self._learn(state, question, judgement.probabilities[name], judgement.sources[name])
        return judgement

    async def _check(self, state: Content, questions: Mapping[str, Question], fast: Judgement) -> Judgement:
        """Replaces each of the heads' answers that may not stand."""
        answers, sources = dict(fast.probabilities), dict(fast.sources)
        sure = {
            name: self._trust_in(current_tenant(), question_key(question))
            for name, question in questions.items()
            if self._learns and self._is_sure(question, answers[name])
        }
        for name, trust in sure.items():
            trust.note_version(sources[name].head_version)
        escalated = {
            name: each for name, each in questions.items() if not (name in sure and sure[name].skip_check())
        }
        slow = await self._local.read(state, escalated) if escalated else fast
        for name, question in questions.items():
            # Not if the encoder had to guess in its place.
            was_read = name in escalated and slow.sources[name].engine == READER
            if was_read and name in sure:
                sure[name].note_check(question, answers[name], slow.probabilities[name])
            if name in escalated and (was_read or not (name in sure and sure[name].is_earned)):
                answers[name], sources[name] = slow.probabilities[name], slow.sources[name]
            else:
                answers[name] = sure[name].tempered(question, answers[name])
        return Judgement(answers, slow.model, max(fast.input_tokens, slow.input_tokens), sources)

    def _learn(self, state: Content, question: Question, answer: Sequence[float], source: Source) -> None:
        if source.engine == READER or source.head_version != UNTAUGHT:
            outcomes = self._outcomes_of(current_tenant(), question_key(question))
            outcomes[outcome_names(question)[likeliest(answer)]] += 1
            if source.engine == READER and outcomes.total() > REPEATS:
                _keep(self._memory, state, question, answer, READER)

    def _is_sure(self, question: Question, answer: Sequence[float]) -> bool:
        outcomes = self._outcomes_of(current_tenant(), question_key(question))
        others = outcomes.total() - outcomes[outcome_names(question)[likeliest(answer)]]
        doubt_by_frequency = (others + 1) / (outcomes.total() + 2)
        return max(answer) >= max(_OF_READER.threshold, 1 - _DOUBT_LEFT * doubt_by_frequency)

    async def close(self) -> None:
        await self._local.close()


async def _unless_labelled(
    memory: Memory,
    state: Content,
    questions: Mapping[str, Question],
    among: Mapping[str, Question],
    judge: Callable[[Content, Mapping[str, Question]], Awaitable[Judgement]],
) -> Judgement:
    """Of the questions `among` these, one for which a person labelled this very state gets that label."""
    keys = {name: key for name, each in among.items() if not memory.is_guard(key := question_key(each))}
    labels = await memory.peoples_labels(set(keys.values()), state) if keys and not is_evaluating() else {}
    given = {name: _as_answer(questions[name], labels[key]) for name, key in keys.items() if key in labels}
    if not given:
        return await judge(state, questions)
    labelled = Judgement(given, LABEL, 0, dict.fromkeys(given, Source(LABEL)))
    rest = {name: question for name, question in questions.items() if name not in given}
    return overlaid(await judge(state, rest), labelled) if rest else labelled


def _as_answer(question: Question, label: str) -> list[float]:
    names = outcome_names(question)
    rest = (1 - LABEL_PROBABILITY) / len(names)
    return [rest + LABEL_PROBABILITY * (name == label) for name in names]


def _keep(memory: Memory, state: Content, question: Question, answer: Sequence[float], teacher: str) -> None:
    is_a_tie = sum(math.isclose(probability, max(answer)) for probability in answer) > 1
    if len(answer) > 1 and not is_a_tie and not is_evaluating():
        memory.keep_answer(question, Example(state, outcome_names(question)[likeliest(answer)], teacher))


def overlaid(under: Judgement, over: Judgement) -> Judgement:
    is_whole = under.probabilities.keys() <= over.probabilities.keys()
    return Judgement(
        probabilities={**under.probabilities, **over.probabilities},
        model=over.model if is_whole else f"{under.model}+{over.model}",
        input_tokens=under.input_tokens + over.input_tokens,
        sources={**under.sources, **over.sources},
    )
