"""Hosts an `Agent` of the OpenAI Agents SDK."""

from pilothouse._hosted.openai_agents.agent import OpenAIAgent

__all__ = ["OpenAIAgent"]
