"""Tells whether a message asks for an action, or only mentions it.

An agent's head knows what a message is about. Two more opinions say whether it is a request: the reader's,
which notices a request for something else, and that of a shipped head for its mood, which notices a
question, a condition or a report. Each is weak where the other is strong.
"""

import asyncio
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from pilothouse._common.system_one import NO_TIME_TO_READ
from pilothouse.config._actions import Action
from pilothouse.errors import Refused
from pilothouse_judge.cache import AsyncCache
from pilothouse_judge.engines.base import SHIPPED, ActiveHead, Judgement, run_all
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.questions import Choice, Noul, question_key
from pilothouse_judge.shipped import shipped_head
from pilothouse_judge.versions.declaration import TrainingSet, normalised_text, text_digest

MOOD = Choice(
    "What does the writer do?",
    {
        "request": "Asks for something to be done now",
        "question": "Asks for information",
        "condition": "Says what may be wanted later, or on a condition",
        "report": "Tells what has happened, or what is not wanted",
    },
)
_REQUEST = {"request": 1.0, "question": 0.0, "condition": 0.0, "report": 0.0}

# Fitted to the development rows of `make eval-actions`: the weight of the reader's log odds, a constant,
# the weight of the mood, and the odds against a request in each other mood.
_SLOPE, _BIAS = 1.1, 0.8
_MOOD_POWER = 0.6
_AGAINST = {"question": 60.0, "condition": 250.0, "report": 45.0}
# Without the reader, another mood counts against a request from this probability on.
_PLAIN_MOOD = 0.95
# Mood counts for less beyond so many examples, since the head then knows more of the odd ways to ask.
_FEW_EXAMPLES = 12
_LEAST = 1e-4

# The reader is quickest on a short text, so of a longer one it gets the sentences that are about the action.
_SHORT_TEXT, _LONGEST_TEXT = 160, 400
_MOST_SENTENCES = 64
_MOST_CHOICES = 6
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_CLAUSE_END = re.compile(r"[,;:.!?]\s+|\n+|\s(?:and|but|so|because)\s", re.I)
# A shorter clause has no mood of its own.
_LEAST_WORDS = 3

# An action's own examples, as many as are compared by mood and as are read.
_EXAMPLES, _READ_EXAMPLES = 48, 3
# They are looked at only if other moods have this much, or the text is less clearly a request than this.
_LEAST_MOOD, _CLEAR = 0.01, 0.9
# What the reader should give them. An action that gets less has the difference added.
_USUAL_LOG_ODDS = 2
_EXAMPLE_SECONDS = 60
_KEPT_ACTIONS = 512

# Puts a question about a text to the reader, within so many seconds.
Reader = Callable[[str, Noul, float], Awaitable[Judgement]]
QUESTION = "asked"


@dataclass(frozen=True)
class Reading:
    # The probability that the text asks for the action. None if there is no telling.
    asked: float | None
    # Why the reader did not do its whole part. Empty if it did, or if the text was taught.
    unread: str = ""


class RequestReader:
    """Serves one training set. Without `local`, no text's mood is known."""

    def __init__(
        self,
        taught: TrainingSet,
        reader: Reader,
        local: LocalEngine | None,
        relevance: Callable[[str], Awaitable[Mapping[str, float]]],
    ) -> None:
        self._examples = defaultdict[str, list[str]](list)
        for text, label in taught.examples:
            self._examples[label].append(text[:_LONGEST_TEXT])
        self._labels = {_shape(text): label for text, label in taught.examples}
        self._marks = dict(taught.marks)
        self._reader = reader
        self._local = local
        self._relevance = relevance
        self._mood_head = AsyncCache[Callable[[str], Awaitable[Judgement]] | None](1)
        self._weights = AsyncCache[Mapping[str, float]](_KEPT_ACTIONS)
        self._shortfalls = AsyncCache[float](_KEPT_ACTIONS)

    async def read(self, text: str, name: str, action: Action, seconds: float) -> Reading:
        # What a person has taught or marked is not overruled.
        if self._marks.get(text_digest(text), self._labels.get(_shape(text))) == name:
            return Reading(1)
        text, question = await self._shortened(text, name), _question(action)
        mood = await self._mood(text)
        clauses = [each for each in _CLAUSE_END.split(text) if len(each.split()) >= _LEAST_WORDS]
        moods = [mood, *[await self._mood(each) for each in clauses[:_MOST_SENTENCES] if each != text]]
        weights: Mapping[str, float] = _AGAINST
        if mood["request"] < 1 - _LEAST_MOOD:
            weights = await self._weights.get(name, lambda: self._weights_for(name))
        whole, *parts = (sum(each[key] * weights[key] for key in weights) for each in moods)
        # A request may follow its story in one sentence, but a clause may also have lost its "if".
        against = ((1 + whole) * (1 + min([whole, *parts]))) ** _MOOD_POWER - 1
        against *= math.sqrt(_FEW_EXAMPLES / max(_FEW_EXAMPLES, len(self._examples[name])))
        odds = None
        try:
            async with asyncio.timeout(seconds):
                odds = await self._log_odds(text, question, seconds)
                if _asked(odds, against) < _CLEAR:
                    key = name, question_key(question)
                    odds += await self._shortfalls.get(key, lambda: self._shortfall(name, question))
                return Reading(_asked(odds, against))
        except Refused as refused:
            unread = refused.message
        except TimeoutError:
            unread = NO_TIME_TO_READ
        if odds is not None:
            # Only the action's examples are unread.
            return Reading(_asked(odds, against), unread)
        doubt = sum(mood[each] for each in weights if weights[each] > 1 / (1 - _PLAIN_MOOD))
        return Reading(max(0, 1 - doubt) if doubt >= _PLAIN_MOOD else None, unread)

    async def _weights_for(self, name: str) -> Mapping[str, float]:
        """A mood counts for less if the examples have it: a fault is logged on a mere report of it."""
        moods = await run_all(self._mood(text) for text in self._some_examples(name, _EXAMPLES))
        weights = dict(_AGAINST)
        for each in weights:
            # The highest may be the head's own mistake.
            if share := sum(sorted(mood[each] for mood in moods)[:-1]) / max(1, len(moods) - 1):
                weights[each] = min(weights[each], (1 - share) / share)
        return weights

    async def _shortfall(self, name: str, question: Noul) -> float:
        """How much the reader underrates the action's own examples, as when the description is vague."""
        texts = self._some_examples(name, _READ_EXAMPLES)
        odds = [await self._log_odds(text, question, _EXAMPLE_SECONDS) for text in texts]
        return max(0, _USUAL_LOG_ODDS - statistics.median(odds)) if odds else 0

    def _some_examples(self, name: str, count: int) -> list[str]:
        texts = self._examples[name]
        count = min(count, len(texts))
        return [texts[(2 * at + 1) * len(texts) // (2 * count)] for at in range(count)]

    async def _log_odds(self, text: str, question: Noul, seconds: float) -> float:
        no, yes = (await self._reader(text, question, seconds)).probabilities[QUESTION]
        return math.log(max(yes, _LEAST) / max(no, _LEAST))

    async def _mood(self, text: str) -> Mapping[str, float]:
        """Of the text or of one sentence, whichever is most like a request. The rest may be its story."""
        if (judge := await self._mood_head.get(None, self._open_mood_head)) is None:
            return _REQUEST
        parts = dict.fromkeys([text, *_sentences(text)])
        answers = [(await judge(part)).probabilities[QUESTION] for part in parts]
        return dict(zip(MOOD.options, max(answers, key=lambda answer: answer[0]), strict=True))

    async def _open_mood_head(self) -> Callable[[str], Awaitable[Judgement]] | None:
        local, key = self._local, question_key(MOOD)
        if local is None or (data := await asyncio.to_thread(shipped_head, key)) is None:
            return None
        try:
            pinned = await local.pin([MOOD], {key: ActiveHead(SHIPPED, data)})
        except Refused:
            # It was trained on the default encoder.
            return None
        return lambda text: local.judge(text, {QUESTION: MOOD}, pinned)

    async def _shortened(self, text: str, name: str) -> str:
        # A remote engine reads it all.
        if len(text) <= _SHORT_TEXT or self._local is None:
            return text
        sentences = [each[:_LONGEST_TEXT] for each in _sentences(text)]
        if len(sentences) > _MOST_SENTENCES:
            del sentences[_MOST_SENTENCES // 2 : -_MOST_SENTENCES // 2]
        shares = [(await self._relevance(each))[name] for each in sentences]
        kept: list[int] = []
        room = _SHORT_TEXT
        for at in sorted(range(len(sentences)), key=lambda at: -shares[at]):
            if (room := room - len(sentences[at]) - 1) >= 0 or not kept:
                kept.append(at)
        return " ".join(sentences[at] for at in sorted(kept))


def _question(action: Action) -> Noul:
    what = action.description.strip().rstrip(".")[:_LONGEST_TEXT]
    # The choices tell the reader that an estate is a car.
    choices = [choice for each in action.parameters.values() for choice in each.choices]
    listed = f" ({', '.join(choices[:_MOST_CHOICES])})" if choices else ""
    return Noul(f"Is the customer asking us to {what[:1].lower()}{what[1:]}{listed}?", None, None)


def _asked(log_odds: float, against: float) -> float:
    odds = math.exp(_SLOPE * log_odds + _BIAS)
    return odds / (odds + 1 + against)


def _shape(text: str) -> str:
    """An example stands for the same words with other numbers."""
    return re.sub(r"\d+", "0", normalised_text(text)).rstrip(".!")


def _sentences(text: str) -> list[str]:
    return list(dict.fromkeys(filter(str.strip, _SENTENCE_END.split(text))))
