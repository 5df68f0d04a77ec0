"""Hosts an agent of Pydantic AI."""

from pilothouse._hosted.pydantic_ai.agent import PydanticAIAgent

__all__ = ["PydanticAIAgent"]
