"""Finds what a message asks for and what it declines, by classifying its clauses."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from pilothouse.config._actions import NO_ACTION, ActionSpace
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.decision.understanding import english
from pilothouse_runner.agents.decision.understanding.english import MAX_DECLINES, Clause, split_clauses
from pilothouse_runner.agents.decision.understanding.state import Classifier

# A message with more clauses than this is one request. With the declines, they fit one call.
MAX_CLAUSES = 12
# The least probability of what is declined, in an order and otherwise.
FORBIDDEN, DISCLAIMED = 0.3, 0.6
# If the action is this much likelier with the negation than without, the negation is how it is asked for.
NEGATION_HELPS = 0.15
# The least probability of a clause that is a request of its own, with and without a word such as "also".
ANNOUNCED, PLAIN = 0.6, 0.85
# Below the first, a message gives way to a clause of it that has the second.
BLURRED, CLEAR = 0.8, 0.95
# The least probability of what is left beside a decline, if it is only a statement.
STATED = 0.9


@dataclass(frozen=True)
class Intent:
    """The likeliest action for a text."""

    text: str
    # Empty if the judge gave nothing.
    action: str
    confidence: float
    runner_up: str = ""
    # Why it is not to be taken, however likely it is.
    doubt: ev.FallbackReason.ValueType | None = None


@dataclass(frozen=True)
class ParsedMessage:
    # In order. The first may be unsure or fit no action. Empty if the message only declines.
    requests: list[Intent]
    declined: list[Intent] = field(default_factory=list)


def is_sure(space: ActionSpace, intent: Intent) -> bool:
    if intent.doubt or (action := space.actions.get(intent.action)) is None:
        return False
    return intent.confidence >= (space.threshold if action.threshold is None else action.threshold)


def mentions_action(space: ActionSpace, action: str, text: str) -> bool:
    """Whether the text has a word that this action's name or description has, and no other's."""
    own: set[str] = set()
    others: set[str] = set()
    for name, each in space.actions.items():
        (own if name == action else others).update(english.stems(f"{name} {each.description}"))
    parameters = english.stems(" ".join(name for each in space.actions.values() for name in each.parameters))
    return bool(english.stems(text) & (own - others | english.stems(action) - parameters))


class IntentParser:
    def __init__(self, space: ActionSpace, message: str, classifier: Classifier) -> None:
        self._space = space
        self._message = english.REMINDS.sub("", message)
        self._classifier = classifier
        self._intents: dict[str, Intent] = {}

    async def read(self) -> ParsedMessage:
        clauses = split_clauses(self._message)
        negative = [clause for clause in clauses if clause.declines]
        objects = {each for clause in negative for each in clause.declines}
        if max(len(objects), len({clause.words for clause in negative})) > MAX_DECLINES:
            [whole] = await self._classify([self._message])
            return ParsedMessage([replace(whole, confidence=0)])
        whole, *_ = await self._classify(
            [
                self._message,
                *(text for clause in negative for text in (clause.words, *clause.declines)),
                *(clause.words for clause in clauses if 1 < len(clauses) <= MAX_CLAUSES),
            ]
        )
        if self._message in self._classifier.foreign:
            return ParsedMessage([replace(whole, doubt=ev.FALLBACK_REASON_UNTAUGHT_LANGUAGE)])
        kept, declined = self._without_declines(clauses)
        if declined:
            return ParsedMessage(await self._requests_beside(declined, kept), declined)
        parts = self._parts(clauses)
        if self._says_no(whole):
            declined = [self._declined_in(whole)]
            asking = [clause for clause in clauses if len(clauses) > 1 and self._is_request(clause, PLAIN)]
            return ParsedMessage(await self._requests_beside(declined, asking), declined)
        if len(parts) > 1:
            intents = [intent for intent in await self._requests(parts) if is_sure(self._space, intent)]
            if len(intents) > 1 and _differ(intents):
                return ParsedMessage(intents)
        return ParsedMessage([self._clearest(whole, clauses)])

    async def _classify(self, texts: Iterable[str]) -> list[Intent]:
        wanted = list(texts)
        if new := [text for text in dict.fromkeys(wanted) if text not in self._intents]:
            answers = await self._classifier.actions(new)
            for at, text in enumerate(new):
                answer = answers[at] if at < len(answers) else {}
                best, second, *_ = [*sorted(answer, key=lambda name: (-answer[name], name)), "", ""]
                self._intents[text] = Intent(text, best, answer.get(best, 0), second)
        return [self._intents[text] for text in wanted]

    async def _requests(self, parts: Sequence[Sequence[Clause]]) -> list[Intent]:
        intents = await self._classify(self._text(part) for part in parts)
        return [self._clearest(intent, part) for intent, part in zip(intents, parts, strict=True)]

    def _clearest(self, whole: Intent, clauses: Sequence[Clause]) -> Intent:
        """The story around a request can blur it. Then the clause that makes the request decides."""
        # Beside a sure request, "order 12" is no request to look that up.
        full = [each for each in clauses if len(each.words.split()) > 2 or not is_sure(self._space, whole)]
        asking = [self._intents[clause.words] for clause in full if self._is_request(clause, CLEAR)]
        if not asking or whole.confidence >= BLURRED:
            return whole
        return replace(max(asking, key=lambda intent: intent.confidence), text=whole.text)

    def _without_declines(self, clauses: Sequence[Clause]) -> tuple[list[Clause], list[Intent]]:
        kept: list[Clause] = []
        declined: list[Intent] = []
        for clause in clauses:
            if clause.retracts:
                # "Changed my mind" may as well be the reason for a request.
                if len(clauses) == 1 or not english.SECOND_THOUGHTS.search(clause.words):
                    kept = []
                    declined.append(Intent(self._message, NO_ACTION, 0))
            elif found := [
                self._intents[text] for text in clause.declines if self._is_declined(clause, text)
            ]:
                declined += found
            elif heard := self._indirect_decline(clause):
                declined.append(heard)
                if heard.action == NO_ACTION:
                    # As in "I was going to return it, but it has grown on me".
                    kept = [each for each in kept if each.asks]
            elif clause.forbids:
                declined.append(Intent(clause.words, NO_ACTION, 0))
            else:
                kept.append(clause)
        return kept, declined

    def _indirect_decline(self, clause: Clause) -> Intent | None:
        intent = self._intents.get(clause.words)
        is_question = self._message.startswith("?", clause.end)
        if not intent or not self._says_no(intent) or clause.is_courtesy or is_question:
            return None
        # A fragment is easily taken for one, so it needs some support.
        declined, whole = self._declined_in(intent), self._intents[self._message]
        return (
            declined
            if declined.action != NO_ACTION or intent.confidence >= PLAIN or self._says_no(whole)
            else None
        )

    def _says_no(self, intent: Intent) -> bool:
        return intent.action == self._space.decline and is_sure(self._space, intent)

    def _declined_in(self, intent: Intent) -> Intent:
        """What a text that the judge takes for a decline is about."""
        named = intent.runner_up in self._space.actions and mentions_action(
            self._space, intent.runner_up, intent.text
        )
        return Intent(intent.text, intent.runner_up if named else NO_ACTION, intent.confidence)

    def _is_declined(self, clause: Clause, text: str) -> bool:
        intent, negated = self._intents[text], self._intents[clause.words]
        if intent.action not in self._space.actions or intent.action == self._space.decline:
            return False
        if clause.forbids:
            return intent.confidence >= FORBIDDEN
        named = mentions_action(self._space, intent.action, text)
        if english.POINTS.match(text) and not named:
            return False
        helps = negated.confidence - intent.confidence > NEGATION_HELPS
        if helps and negated.action not in (NO_ACTION, self._space.decline):
            return False
        return intent.confidence >= (DISCLAIMED if named else STATED)

    async def _requests_beside(self, declined: Sequence[Intent], kept: Sequence[Clause]) -> list[Intent]:
        if all(clause.is_courtesy for clause in kept):
            return []
        parts = self._parts(kept)
        return [
            intent
            for intent, part in zip(await self._requests(parts), parts, strict=True)
            if is_sure(self._space, intent)
            and intent.action != self._space.decline
            and (intent.confidence >= STATED or any(clause.asks for clause in part))
            and not any(self._vetoes(each, intent, part) for each in declined)
        ]

    def _vetoes(self, declined: Intent, intent: Intent, part: Sequence[Clause]) -> bool:
        if declined.action != intent.action:
            return False
        asked = " ".join(clause.words for clause in part if clause.asks)
        # As in "don't send it there, send it to 5 High Street".
        numbers = set(re.findall(r"\d+", asked))
        if numbers and numbers.isdisjoint(re.findall(r"\d+", declined.text)) and self._leads(intent, part):
            # But "refund order 12. Don't refund it" takes the request back.
            follows = self._message.rfind(declined.text) > part[0].start
            return follows and not english.ELSEWHERE.search(declined.text)
        # In "I don't want a voucher, I want a refund", the judge may take a voucher for a refund.
        return mentions_action(self._space, intent.action, declined.text) or not mentions_action(
            self._space, intent.action, asked
        )

    def _leads(self, intent: Intent, part: Sequence[Clause]) -> bool:
        """One of the clauses asks for the action by itself."""
        own = [self._intents[clause.words] for clause in part if self._is_request(clause, PLAIN)]
        return any(each.action == intent.action for each in own)

    def _parts(self, clauses: Sequence[Clause]) -> list[list[Clause]]:
        """The clauses of each request. One that is no request belongs to the request before it."""
        parts: list[list[Clause]] = [[]]
        head: Clause | None = None
        several = bool(english.ADDS.search(self._message))
        for clause in clauses:
            intent = self._intents.get(clause.words)
            # Before the first request, a statement is its story unless more requests are announced.
            added = english.ADDS.search(f"{clause.joint} {clause.words}") or english.AND.search(clause.joint)
            stated = bool(added) if head else several
            least = ANNOUNCED if several else PLAIN
            if intent and not clause.limits and self._is_request(clause, least, stated=stated):
                if head and _differ([self._intents[head.words], intent]):
                    parts.append([])
                head = clause
            parts[-1].append(clause)
        return parts

    def _is_request(self, clause: Clause, least: float, *, stated: bool = False) -> bool:
        """With `stated`, a statement will do if the judge has little doubt."""
        intent = self._intents.get(clause.words)
        if not intent or not is_sure(self._space, intent) or clause.is_courtesy or self._says_no(intent):
            return False
        return intent.confidence >= least if clause.asks else stated and intent.confidence >= STATED

    def _text(self, clauses: Sequence[Clause]) -> str:
        """As it was written, less the clauses that were taken out."""
        text = self._message[clauses[0].start : clauses[0].end]
        for before, clause in pairwise(clauses):
            between = self._message[before.end : clause.start]
            text += (between if len(between) <= len(clause.joint) else ". ") + self._message[
                clause.start : clause.end
            ]
        return text.strip()


def _differ(intents: Sequence[Intent]) -> bool:
    return all(a.action != b.action or _about_other_things(a.text, b.text) for a, b in pairwise(intents))


def _about_other_things(one: str, other: str) -> bool:
    """Each has a reference, such as an order's number, and they share none."""
    first, second = (set(re.findall(r"\d{4,}", text)) for text in (one, other))
    return bool(first and second and not first & second)
