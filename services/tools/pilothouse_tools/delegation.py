"""The tools by which one agent gives work to another."""

from pilothouse.config import Config
from pilothouse.tools import Tool


def delegation_tools(config: Config, agent: str) -> list[Tool]:
    """This agent alone sees them."""
    return []
