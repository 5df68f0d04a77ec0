"""The three kinds of question, and the System One formulas that turn probabilities into an answer."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, assert_never, cast

from pilothouse.v1 import judge_pb2 as pb

# Text or parsed JSON. None stands for content that was left out.
Content: TypeAlias = "str | float | bool | list[Content] | dict[str, Content] | None"


# Whose label it is: a person's, a remote engine's or the reader's.
PEOPLE, UPSTREAM, READER = "people", "upstream", "reader"


class _Keyed:
    @cached_property
    def _key(self) -> str:
        return digest(json.dumps(to_json(cast("Question", self)), sort_keys=True))


@dataclass(frozen=True)
class Noul(_Keyed):
    """Its outcomes are no, then yes."""

    instructions: Content
    if_true: Content
    if_false: Content


@dataclass(frozen=True)
class Choice(_Keyed):
    """Its outcomes are the options, in order."""

    instructions: Content
    # Descriptions by name.
    options: Mapping[str, Content]


@dataclass(frozen=True)
class Score(_Keyed):
    """Its outcomes are the levels, lowest first."""

    instructions: Content
    levels: Sequence[Content]


Question: TypeAlias = Noul | Choice | Score


@dataclass(frozen=True)
class Example:
    state: Content
    # One of the question's `outcome_names`. A name holds when options are listed in another order.
    label: str
    teacher: str = PEOPLE


def outcome_names(question: Question) -> list[str]:
    """In the order of the probabilities."""
    match question:
        case Noul():
            return ["false", "true"]
        case Choice():
            return list(question.options)
        case Score():
            return [str(level) for level in range(len(question.levels))]
        case _:
            assert_never(question)


def to_json(question: Question) -> dict[str, Content]:
    """In the System One format."""
    criteria: Content
    match question:
        case Noul():
            sides = {"true": question.if_true, "false": question.if_false}
            kind, criteria = "noul", {side: text for side, text in sides.items() if text is not None} or None
        case Choice():
            kind, criteria = "choice", dict(question.options)
        case Score():
            kind, criteria = "score", list(question.levels)
        case _:
            assert_never(question)
    parts = {"type": kind, "instructions": question.instructions, "criteria": criteria}
    return {name: part for name, part in parts.items() if part is not None}


def question_key(question: Question) -> str:
    """The same for the same content, whatever the question is called and however its options are ordered."""
    return question._key


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def to_answer(question: Question, probabilities: Sequence[float]) -> pb.Answer:
    match question:
        case Noul():
            _, yes = probabilities
            return pb.Answer(noul=pb.NoulAnswer(noul=yes))
        case Choice():
            names = list(question.options)
            return pb.Answer(
                choice=pb.ChoiceAnswer(
                    choice=names[likeliest(probabilities)],
                    probabilities=dict(zip(names, probabilities, strict=True)),
                    confidence=choice_confidence(probabilities),
                )
            )
        case Score():
            return pb.Answer(
                score=pb.ScoreAnswer(
                    score=expected_level(probabilities),
                    probabilities=probabilities,
                    confidence=score_confidence(probabilities),
                )
            )
        case _:
            assert_never(question)


def likeliest(probabilities: Sequence[float]) -> int:
    """A tie goes to the first."""
    return probabilities.index(max(probabilities))


def expected_level(probabilities: Sequence[float]) -> float:
    return sum(level * p for level, p in enumerate(probabilities))


def choice_confidence(probabilities: Sequence[float]) -> float:
    if len(probabilities) == 1:
        return 1.0
    uniform = 1 / len(probabilities)
    # Rounding can leave the largest of equal shares just under 1/n.
    return max(0.0, (max(probabilities) - uniform) / (1 - uniform))


def score_confidence(probabilities: Sequence[float]) -> float:
    count = len(probabilities)
    if count == 1:
        return 1.0
    mode = likeliest(probabilities)
    spread = sum(p * abs(level - mode) for level, p in enumerate(probabilities))
    uniform_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(0.0, 1 - spread / uniform_spread)
