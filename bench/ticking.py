"""A provider whose every chunk is the time at which it was due, on a clock that all processes share."""

import asyncio
import time
from collections.abc import AsyncGenerator

from pilothouse import Completion, Provider
from pilothouse.model import ModelRequest
from pilothouse.provider import StreamItem
from pilothouse.v1.events_pb2 import AssistantChunk, AssistantMessage

CHUNKS_PER_SECOND = 20


class TickingModel(Provider):
    """The user's message is the number of chunks."""

    async def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        started = time.monotonic()
        chunks = []
        for index in range(int(request.messages[-1].text)):
            # Not the time of the yield: a runner that falls behind must not hide its own lateness.
            due = started + index / CHUNKS_PER_SECOND
            await asyncio.sleep(due - time.monotonic())
            chunks.append(f"{due:.4f} ")
            yield AssistantChunk(text=chunks[-1])
        yield Completion(AssistantMessage(text="".join(chunks)))
