"""The kind of agent that another framework's agent is."""

from pilothouse_runner.agents.hosted.agent import FrameworkAgent

__all__ = ["FrameworkAgent"]
