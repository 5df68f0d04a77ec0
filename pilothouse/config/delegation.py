"""The keys of an agent that say whom it may call, and how it may be called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import Field, JsonValue

from pilothouse.config.section import Section

if TYPE_CHECKING:
    from pilothouse.config.schema import Config

DELEGATE = "delegate"
CALL_PREFIX = "call_"


class Delegation(Section):
    # What it is good for, as an agent that may call it is told.
    description: str = ""
    # The agents that it may give a task in words.
    subagents: list[str] = []
    # The agents that it may send a typed request.
    calls: list[str] = []
    # Tools that its children may use although it is not shown them itself.
    lends: list[str] = []
    # How many generations may descend from one of its sessions.
    max_depth: int = Field(default=3, ge=1, le=10)
    request_schema: dict[str, JsonValue] | None = None
    answer_schema: dict[str, JsonValue] | None = None

    @property
    def callees(self) -> list[str]:
        return [*self.subagents, *self.calls]


def descendants(agents: Mapping[str, Delegation], agent: str) -> list[str]:
    """The agents that it may call, those that they may call, and so on."""
    found = list(dict.fromkeys(agents[agent].callees))
    for name in found:
        found += [callee for callee in dict.fromkeys(agents[name].callees) if callee not in found]
    return found


def check_delegation(config: "Config") -> None:
    """Raises ValueError for what only the whole config shows."""
