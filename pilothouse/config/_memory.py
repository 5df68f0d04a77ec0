"""[agents.NAME.memory]."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from pilothouse._common.limits import MAX_OPENING_TOKENS
from pilothouse.config._section import Section

MEMORY_TOOLS = ("remember", "recall", "forget")


class MemoryConfig(Section):
    """Lets the agent keep notes about each user. `memory = true` turns it on with these defaults."""

    # Gives it the tools `remember`, `recall` and `forget`. Any other key here turns it on too.
    enabled: bool = False
    # The most that the notes may take which a session starts with. With 0, it starts with none.
    opening_tokens: int = Field(default=1000, ge=0, le=MAX_OPENING_TOKENS)
    # The most notes that one `recall` gives.
    recall_limit: int = Field(default=5, ge=1, le=50)


def _switched_on(given: object) -> object:
    if isinstance(given, bool):
        return {"enabled": given}
    return {"enabled": True, **given} if isinstance(given, dict) else given


MemoryEntry = Annotated[MemoryConfig, BeforeValidator(_switched_on)]
