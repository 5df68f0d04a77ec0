"""Puts each row to a decision agent in a session of its own, and scores what the log says it chose."""

import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pilothouse import AsyncClient, Config
from pilothouse.config._actions import ActionSpace
from pilothouse.v1 import events_pb2 as pb

# Of the built-in agent.
MUTATING = {"modify_address", "initiate_refund"}
_ANSWERS = {"order": "1234567890", "address": "5 High Street, Leeds"}
_MOST_TURNS = 8


@dataclass(frozen=True)
class Row:
    text: str
    kind: str
    actions: Sequence[str]
    declined: str = ""


@dataclass(frozen=True)
class Outcome:
    row: Row
    choices: Sequence[pb.ActionChoice]
    # Of the first turn.
    seconds: float

    @property
    def chosen(self) -> set[str]:
        """Taken, asked about or proposed. A fallback is not chosen."""
        kinds = pb.ACTION_OUTCOME_ACT, pb.ACTION_OUTCOME_ASK, pb.ACTION_OUTCOME_CONFIRM
        return {choice.action for choice in self.choices if choice.outcome in kinds}

    @property
    def fallbacks(self) -> set[str]:
        return {choice.action for choice in self.choices if choice.outcome == pb.ACTION_OUTCOME_FALLBACK}

    @property
    def is_right(self) -> bool:
        """It chose a labelled action, if any, and no other, and did not fall back on a declined one."""
        wanted = set(self.row.actions)
        return (
            self.chosen <= wanted
            and bool(self.chosen) == bool(wanted)
            and self.row.declined not in self.fallbacks
        )

    @property
    def is_complete(self) -> bool:
        """It also chose every labelled action, and took a decline for one."""
        unheard = self.row.declined and self.fallbacks
        return self.is_right and self.chosen == set(self.row.actions) and not unheard

    @property
    def mutates_wrongly(self) -> bool:
        return bool(self.chosen & MUTATING - set(self.row.actions))


@dataclass(frozen=True)
class Run:
    outcomes: Sequence[Outcome]
    # The very first turn, which teaches the agent.
    teaching_seconds: float

    def describe_time(self) -> str:
        cuts = statistics.quantiles([outcome.seconds * 1000 for outcome in self.outcomes], n=20)
        return f"teaching {self.teaching_seconds:.0f} s; a turn {cuts[9]:.0f} ms, p95 {cuts[18]:.0f} ms"


def read_rows(path: Path) -> list[Row]:
    return [Row(**json.loads(line)) for line in path.read_bytes().splitlines()]


def overlap(space: ActionSpace, rows: Sequence[Row]) -> int:
    """How many rows are also examples, whatever their case, spacing and punctuation."""
    examples = [*space.off_topic, *(text for action in space.actions.values() for text in action.examples)]
    known = set(map(_letters, examples))
    return sum(_letters(row.text) in known for row in rows)


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


async def run(config: Config, agent: str, rows: Sequence[Row]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncClient.embedded(config, data_dir=folder, workspace=folder) as client:
            await client.load_judge()
            first = await _converse(client, agent, Row("Hello", "", []), {})
            return Run([await _converse(client, agent, row, _ANSWERS) for row in rows], first.seconds)


async def _converse(client: AsyncClient, agent: str, row: Row, answers: Mapping[str, str]) -> Outcome:
    """Answers each question and gives each yes and approval, so that a second request gets its turn."""
    session = await client.create_session(agent)
    text, seconds = row.text, []
    for _ in range(_MOST_TURNS):
        started = time.perf_counter()
        turn = await client.run(text, session_id=session)
        seconds.append(time.perf_counter() - started)
        while turn.status != pb.TURN_STATUS_COMPLETED:
            if not (pending := await client.pending(session)):
                raise RuntimeError(f"a turn went wrong:\n{turn}")
            await client.respond(session, pending[0].request_id, approved=True)
            turn = await client.wait(session, turn.turn_id)
        choices = choices_in(await client.events(session))
        if not (text := "yes" if choices[-1].proposal else answers.get(choices[-1].asked_for, "")):
            break
    return Outcome(row, choices, seconds[0])


def choices_in(events: Sequence[pb.Event]) -> list[pb.ActionChoice]:
    decisions = [event.judge_decision for event in events]
    if failed := [decision.reason for decision in decisions if decision.failed]:
        raise RuntimeError(f"a choice failed, so the figures would be wrong: {failed[0]}")
    return [decision.choice for decision in decisions if decision.HasField("choice")]


def describe_reading(choices: Iterable[pb.ActionChoice]) -> str:
    """A reader that is off, or too slow for the agent's budget, changes the figures."""
    reasons = Counter(choice.unread for choice in choices if choice.unread)
    return (
        "; ".join(f"{count} not read, as {reason}" for reason, count in reasons.most_common()) or "all read"
    )
