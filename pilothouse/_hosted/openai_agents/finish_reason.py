"""Reads the finish reason of a chat stream, which the SDK drops.

Except at OpenAI's own address, it takes a stream that just stops for a whole answer. No public part of it
gives the chunks, so this wraps the private method that fetches them, on a copy of the model.
"""

import copy
from collections.abc import AsyncIterator
from typing import Any

from agents import Model, ModelProvider, OpenAIChatCompletionsModel

from pilothouse._hosted.openai_agents.graph import resolved


class FinishWatcher(ModelProvider):
    """For one attempt."""

    def __init__(self, provider: ModelProvider) -> None:
        self._provider = provider
        # None unless a chat stream has been opened.
        self.reason: str | None = None

    def get_model(self, model_name: str | None) -> Model:
        return self.watched(self._provider.get_model(model_name))

    def watched(self, model: Model) -> Model:
        # A subclass may keep state, which a copy would lose.
        if type(model) is not OpenAIChatCompletionsModel:
            return model
        own: Any = model._fetch_response

        async def fetch(*args: Any, **kwargs: Any) -> Any:
            response, stream = await own(*args, **kwargs)
            self.reason = ""
            return response, self._chunks(stream)

        twin: Any = copy.copy(model)
        twin._fetch_response = fetch
        watched: Model = twin
        return watched

    async def _chunks(self, stream: Any) -> AsyncIterator[Any]:
        try:
            async for chunk in stream:
                if chunk.choices and chunk.choices[0].finish_reason:
                    self.reason = chunk.choices[0].finish_reason
                yield chunk
        finally:
            # A client that is wrapped, as for tracing, may give any iterator.
            if close := getattr(stream, "aclose", None) or getattr(stream, "close", None):
                await resolved(close())
