"""The built-in `support` agent, which needs no model, and the sample shop that it serves."""

from collections.abc import Callable

from pilothouse._common.data_folder import DataFolder
from pilothouse.config import AgentConfig, Config
from pilothouse.tools import Tool

SUPPORT_AGENT = "support"


class _BuiltIn(AgentConfig):
    """A type of its own, so that a user's agent of the same name does not get the shop's tools."""


def with_support(config: Config) -> Config:
    """Adds it as the last agent, unless the config has a `support` already."""
    if SUPPORT_AGENT in config.agents:
        return config
    from pilothouse._launcher.support.actions import ACTION_SPACE

    agent = _BuiltIn(decision=ACTION_SPACE, allow=["modify_address", "transfer_human", "end_conversation"])
    return config.model_copy(update={"agents": config.agents | {SUPPORT_AGENT: agent}})


def support_tools(config: Config, folder: DataFolder) -> dict[str, Callable[[], list[Tool]]]:
    """The shop's tools by the agent that alone sees them, if the config has the built-in one."""
    if not isinstance(config.agents.get(SUPPORT_AGENT), _BuiltIn):
        return {}
    from pilothouse._launcher.support.shop import Shop

    return {SUPPORT_AGENT: Shop(folder).tools}
