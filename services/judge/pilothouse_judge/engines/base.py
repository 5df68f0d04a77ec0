"""The interface of an engine, and what it returns."""

import asyncio
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from pilothouse.errors import Refused, unavailable
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge.questions import Content, Question, question_key
from pilothouse_judge.tenancy import SHARED

UNTAUGHT = "untaught"
SHIPPED = "shipped"

T = TypeVar("T")

# By the event loop's clock.
reader_deadline: ContextVar[float | None] = ContextVar("reader_deadline", default=None)


@dataclass(frozen=True)
class Source:
    """What answered a question. See Answer in judge.proto."""

    engine: str
    head_version: str = ""
    unread: str = ""


@dataclass(frozen=True)
class Judgement:
    # By question name: one probability for each outcome, summing to 1.
    probabilities: Mapping[str, Sequence[float]]
    model: str
    input_tokens: int
    # By question name.
    sources: Mapping[str, Source] = field(default_factory=dict)

    def note_source(self, answer: pb.Answer, name: str, question: Question) -> None:
        """Writes into the answer which question it is for, and which engine and head gave it."""
        answer.question_key = question_key(question)
        if source := self.sources.get(name):
            answer.engine, answer.head_version = source.engine, source.head_version
            answer.unread = source.unread


class Engine(Protocol):
    async def judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        """Answers every question, or raises Refused. Calls overlap, and any may be cancelled."""

    async def close(self) -> None:
        """Ends its background work. Calls that wait, and later ones, are refused as unavailable."""


@dataclass(frozen=True)
class ActiveHead:
    """The bytes of a head that serves."""

    # `shipped`, or such as `v3`. With the owner and the question's key it identifies these bytes.
    version: str
    data: bytes
    owner: str = SHARED


class HeadSource(Protocol):
    async def active_head(self, key: str) -> ActiveHead | None:
        """The head that serves the current tenant's question with this key. As a rule it is in memory."""


@contextmanager
def reading_within(seconds: float | None) -> Iterator[None]:
    """Limits the wait for the reader. See `reader_seconds` in judge.proto."""
    token = reader_deadline.set(None if seconds is None else asyncio.get_running_loop().time() + seconds)
    try:
        yield
    finally:
        reader_deadline.reset(token)


def stopping() -> Refused:
    return unavailable("the judge is stopping", "try again")


async def run_all(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the calls at once. The first refusal cancels the others, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except* Refused as refusals:
        raise refusals.exceptions[0] from None
    return [task.result() for task in tasks]
