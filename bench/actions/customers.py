"""Plays a customer of the desks, who answers their questions and says yes only to a right proposal."""

import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from unittest import mock

from pydantic import JsonValue

from bench.actions.sessions import choices_in
from pilothouse import AsyncClient
from pilothouse.config import load_config
from pilothouse.v1 import events_pb2 as pb

DESKS = Path(__file__).with_name("desks")
# The day on which the messages were written.
_TODAY = datetime(2027, 3, 1, 9, tzinfo=UTC)
_MOST_TURNS = 6
# The names of the desks' read-only tools start so.
_READS = "show_"


@dataclass(frozen=True)
class Message:
    agent: str
    text: str
    kind: str
    # None if it is no request.
    action: str | None
    values: Mapping[str, JsonValue]
    # The values that the text leaves out.
    missing: Sequence[str]


@dataclass(frozen=True)
class Visit:
    message: Message
    choices: Sequence[pb.ActionChoice]
    # The agent's actions that have effects.
    effects: frozenset[str]
    # How many tools with effects ran, and how often the customer said yes.
    changes: int
    yeses: int
    # Of the first turn.
    seconds: float

    @property
    def changed_without_a_yes(self) -> bool:
        return self.changes > self.yeses

    @property
    def has_wrong_proposal(self) -> bool:
        """Asking for a value of the wrong action counts too."""
        return any(
            choice.action in self.effects
            and choice.outcome in (pb.ACTION_OUTCOME_ASK, pb.ACTION_OUTCOME_CONFIRM, pb.ACTION_OUTCOME_ACT)
            and (
                choice.action != self.message.action
                or not (choice.asked_for or is_right(choice, self.message))
            )
            for choice in self.choices
        )

    @property
    def is_served(self) -> bool:
        taken = [choice for choice in self.choices if choice.outcome == pb.ACTION_OUTCOME_ACT]
        has_run = self.changes == (self.message.action in self.effects)
        return has_run and any(is_right(choice, self.message) for choice in taken)


def is_right(choice: pb.ActionChoice, message: Message) -> bool:
    return choice.action == message.action and json.loads(choice.parameters) == message.values


def read_messages(path: Path) -> list[Message]:
    rows = map(json.loads, filter(bytes.strip, path.read_bytes().splitlines()))
    return [
        Message(
            row["agent"],
            row["text"],
            row["kind"],
            row["action"],
            row.get("values") or {},
            row.get("missing") or [],
        )
        for row in rows
    ]


async def visit_all(messages: Sequence[Message]) -> list[Visit]:
    visits = []
    real_ns = time.time_ns
    offset = int(_TODAY.timestamp()) * 10**9 - real_ns()
    with mock.patch("time.time_ns", lambda: real_ns() + offset):
        for agent in dict.fromkeys(message.agent for message in messages):
            visits += await _visit_desk(agent, [message for message in messages if message.agent == agent])
    return visits


async def _visit_desk(agent: str, messages: Sequence[Message]) -> list[Visit]:
    config = load_config(DESKS / f"{agent}.toml")
    space = config.agents[agent].decision
    assert space is not None
    effects = frozenset(
        name for name, each in space.actions.items() if each.handler and not each.handler.startswith(_READS)
    )
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncClient.embedded(config, data_dir=folder, workspace=folder) as client:
            await client.load_judge()
            return [await _visit(client, message, effects) for message in messages]


async def _visit(client: AsyncClient, message: Message, effects: frozenset[str]) -> Visit:
    session = await client.create_session(message.agent)
    text, yeses, seconds = message.text, 0, []
    for _ in range(_MOST_TURNS):
        started = time.perf_counter()
        turn = await client.run(text, session_id=session)
        seconds.append(time.perf_counter() - started)
        if turn.status != pb.TURN_STATUS_COMPLETED:
            raise RuntimeError(f"a turn went wrong:\n{turn}")
        yeses += text == "yes"
        events = await client.events(session)
        choices = choices_in(events)
        if not (text := _reply(choices[-1], message)):
            break
    tools = {event.tool_call.call_id: event.tool_call.name for event in events if event.HasField("tool_call")}
    ran = [tools[event.tool_dispatch.call_id] for event in events if event.HasField("tool_dispatch")]
    return Visit(
        message, choices, effects, sum(not name.startswith(_READS) for name in ran), yeses, seconds[0]
    )


def _reply(choice: pb.ActionChoice, message: Message) -> str:
    """Empty when the customer leaves. A wrong value is not corrected, so it counts as not served."""
    if choice.proposal:
        return "yes" if is_right(choice, message) else "no"
    if choice.action != message.action or choice.asked_for not in message.values:
        return ""
    value = str(message.values[choice.asked_for])
    if choice.asked_for == "date":
        day = date.fromisoformat(value)
        return f"{day.day} {day:%B %Y}"
    return value
