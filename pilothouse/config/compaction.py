"""[agents.NAME.compaction]"""

from typing import TYPE_CHECKING

from pilothouse.config.section import Section

if TYPE_CHECKING:
    from pilothouse.config.schema import Config


class CompactionConfig(Section):
    enabled: bool = True


def check_compaction(config: "Config") -> None:
    """Raises ValueError for what only the whole config shows."""
