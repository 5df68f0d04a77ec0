"""What a run is asked to do: its settings, and each turn's script, drawn from the seed."""

import asyncio
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from chaos.outside import CALM

Intervention = Literal["steer", "interrupt", "cancel"]

_STEPS = [["charge"], ["refund"], ["refund", "charge"], ["notify", "lookup"], ["upsert"], ["lookup"]]
_STEPS += [["ship"], ["refund", "ship"]]
_DELEGATIONS = [["delegate"], ["delegate", "delegate"], ["delegate", "lookup", "delegate", "charge"]]
_LONG_TURN_STEPS = 8
_INTERVENTIONS: list[Intervention | None] = ["steer", None, "interrupt", None, "steer", None, "cancel", None]


@dataclass(frozen=True)
class Settings:
    seed: int
    turns: int
    faults: int
    # The kinds of fault to draw from.
    kinds: list[str]
    users: int
    lease: float
    # In seconds: how long a turn may be silent, or a start or a reader take, before it is stuck.
    patience: float
    fencing: bool
    # In seconds: how long the provider's outage lasts.
    outage: float
    # The services reach PostgreSQL through PgBouncer.
    pooler: bool


@dataclass(frozen=True)
class Script:
    label: str
    # The tools that the model calls, step by step, before it answers.
    steps: list[list[str]]
    # How long each answer and each body takes.
    seconds: float
    intervention: Intervention | None = None
    # How long after the turn's start the user intervenes. With None, the model waits for it in mid-answer.
    intervenes_after: float | None = None
    approves: bool = True
    # The approver changes the arguments.
    edits: bool = False
    # It is for the agent whose approvals wait in the background, in a session of its own.
    parks: bool = False
    injects: bool = False
    intervened: asyncio.Event = field(default_factory=asyncio.Event, compare=False)
    # By the label of the call that gives each its task.
    children: dict[str, "Script"] = field(default_factory=dict)
    # The user intervenes once a child has started, and not at the turn's start.
    intervenes_in_children: bool = False
    # Without this it never gives its last answer, and only a cancel ends it.
    finishes: bool = True
    # For a typed turn: the schema that is submitted, and the model's whole answer.
    answer_schema: bytes = b""
    answer: str = ""

    def call_label(self, step: int, index: int) -> str:
        return f"{self.label}.{step}.{index}"

    def arguments(self, step: int, index: int) -> dict[str, object]:
        label = self.call_label(step, index)
        if child := self.children.get(label):
            return {"agent": "helper", "task": f"For {label} do <{child.label}>"}
        return {"label": label, "seconds": self.seconds}

    def as_context(self) -> bytes:
        """For the workflow, which has no model to follow the script."""
        steps = [
            [(tool, self.arguments(step, index)) for index, tool in enumerate(tools)]
            for step, tools in enumerate(self.steps)
        ]
        return json.dumps({"steps": steps, "seconds": self.seconds}).encode()

    def family(self) -> Iterator["Script"]:
        yield self
        for child in self.children.values():
            yield from child.family()


def calm_script(name: str, seconds: float) -> Script:
    """With the default agent, it passes every point where a trap can be set."""
    return Script(f"{CALM}{name}", [["charge"], ["ship"]], seconds)


def write_scripts(seed: int, count: int, prefix: str = "") -> list[Script]:
    draw = random.Random(f"{prefix}scripts {seed}")
    scripts = []
    for number in range(count):
        intervention = _INTERVENTIONS[number % len(_INTERVENTIONS)]
        seconds = draw.choice([0.02, 0.1, 0.2, 0.4])
        # Every fourth turn can spring a trap.
        if number % 4 == 1:
            scripts.append(calm_script(f"{prefix}{number}", seconds))
            continue
        if number % 16 == 7:
            steps, answer = [["refund"]], number // 16 % 3
            scripts.append(
                Script(
                    f"{prefix}parks{number}",
                    steps,
                    seconds,
                    approves=answer < 2,
                    edits=answer == 1,
                    parks=True,
                )
            )
            continue
        # Five and seven share no factor with the number of interventions, so each meets every one.
        delegates, is_long = number % 5 == 0, number % 7 == 0
        steps = draw.choices(_STEPS, k=_LONG_TURN_STEPS if is_long else draw.choice([0, 1, 1, 2]))
        intervenes_after = draw.choice([None, draw.uniform(0, 3 * seconds)])
        if delegates:
            steps.insert(draw.randint(0, min(1, len(steps))), draw.choice(_DELEGATIONS))
            intervenes_after = draw.uniform(0, 3 * seconds)
        script = Script(
            f"{prefix}turn{number}",
            steps,
            seconds / 4 if is_long else seconds,
            intervention,
            intervenes_after,
            approves=draw.random() < 0.65,
            edits=draw.random() < 0.4,
            injects=draw.random() < 0.1,
            intervenes_in_children=delegates,
        )
        scripts.append(_with_children(script, draw, may_nest=True))
    return scripts


def _with_children(script: Script, draw: random.Random, *, may_nest: bool) -> Script:
    finishes = script.finishes and script.intervention != "cancel"
    for step, tools in enumerate(script.steps):
        for label in (
            script.call_label(step, index) for index, tool in enumerate(tools) if tool == "delegate"
        ):
            steps = draw.choices(_STEPS, k=draw.choice([1, 1, 2]))
            if may_nest and not script.children and draw.random() < 0.4:
                # Its model's window is set too high, so it overflows.
                steps += [["lookup", "lookup"]] * _LONG_TURN_STEPS
            if may_nest and draw.random() < 0.3:
                steps[0] = ["delegate"]
            child = Script(label.replace(".", "_"), steps, script.seconds / len(steps), finishes=finishes)
            script.children[label] = _with_children(child, draw, may_nest=False)
    return script
