"""What a choice depends on: the state of the dialogue, and a classifier's answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import JsonValue

from pilothouse.config._actions import Parameter
from pilothouse.v1.events_pb2 import ActionChoice

Probabilities = Mapping[str, float]


@dataclass(frozen=True)
class DialogueState:
    """The names of its fields go into each choice's stored `state_hash`."""

    # What the user has just said, or a request of an earlier message that was left for later.
    message: str
    # The user's earlier messages, oldest first.
    earlier: Sequence[str] = ()
    # The last choice, if it asked for a parameter.
    question: ActionChoice | None = None
    # The latest value of each parameter that an action was taken with.
    remembered: Mapping[str, JsonValue] = field(default_factory=dict)
    context: Mapping[str, JsonValue] = field(default_factory=dict)
    # Actions whose `when` is false, or whose handler is gone.
    unavailable: frozenset[str] = frozenset()
    # Set where a typed reply is owed: the request's fields. The message is its `text`.
    request: Mapping[str, JsonValue] | None = None
    # The day of the message in the session's time zone, as 2027-06-10, if the agent has a date parameter.
    today: str = ""


class Classifier(Protocol):
    """The judge and a model. Whatever it raises ends the choice, and the step falls back."""

    # The available actions whose handlers may change something.
    effects: frozenset[str]
    # Those of the texts that came first in a call of `actions`, and are in a language that was not taught.
    foreign: set[str]

    async def asks_for(self, text: str, action: str) -> float | None:
        """The probability that the text asks for the action, or None if there is no telling."""

    async def actions(self, texts: Sequence[str]) -> Sequence[Probabilities]:
        """For each text, by action and `none`."""

    async def value(self, text: str, name: str, parameter: Parameter) -> Probabilities:
        """By each of the parameter's `choices`, and `none`."""

    async def extract(
        self, messages: Sequence[str], parameters: Mapping[str, Parameter]
    ) -> Mapping[str, JsonValue]:
        """A model's values for those that it found. They are not yet checked."""
