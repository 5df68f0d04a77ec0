"""[mcp.NAME]"""

from typing import TYPE_CHECKING

from pilothouse.config.section import HttpUrl, Section

if TYPE_CHECKING:
    from pilothouse.config.schema import Config


class McpConfig(Section):
    command: list[str] = []
    url: HttpUrl | None = None
    trusted: bool = False


def check_mcp(config: "Config") -> None:
    """Raises ValueError for what only the whole config shows."""
