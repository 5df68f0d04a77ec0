"""Hosts the graph that LangChain's `create_agent` returns."""

from pilothouse._hosted.langchain.agent import LangChainAgent

__all__ = ["LangChainAgent"]
