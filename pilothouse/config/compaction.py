"""[agents.NAME.compaction]"""

from typing import TYPE_CHECKING

from pydantic import Field

from pilothouse.config.section import Section
from pilothouse.limits import KIB, MAX_RESULT_BYTES

if TYPE_CHECKING:
    from pilothouse.config.schema import Config


class CompactionConfig(Section):
    # Without this, only a client's request compacts.
    enabled: bool = True
    # The summariser. Empty means the model of the step.
    model: str = ""
    # The share of the window that a request may fill.
    threshold: float = Field(default=0.8, ge=0.1, le=1)
    # Added to the summariser's own.
    instructions: str = Field(default="", max_length=4 * KIB)
    # The model gets an excerpt of a longer result, and a shorter one in a small window.
    excerpt_bytes: int = Field(default=32 * KIB, ge=KIB, le=MAX_RESULT_BYTES)


def check_compaction(config: "Config") -> None:
    """Raises ValueError for what only the whole config shows."""
    for name, agent in config.agents.items():
        if (model := agent.compaction.model) and model not in config.models:
            raise ValueError(
                f"agents.{name}.compaction.model names {model!r}, which is not defined; "
                f"add [models.{model}], or remove the key to use the agent's own model"
            )
