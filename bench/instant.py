"""The reference turn's model and tools. They answer at once, and each message has 1 KB."""

from collections.abc import AsyncGenerator

from bench.workload import CALLS, MESSAGE
from pilothouse import Completion, Provider, tool
from pilothouse.model import ModelRequest, ToolReply
from pilothouse.provider import StreamItem
from pilothouse.v1.events_pb2 import AssistantChunk, AssistantMessage, ToolCall


class InstantModel(Provider):
    """Calls the agent's tool twice, then answers with what it last returned."""

    async def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        results = [m.result for m in request.messages[-2 * CALLS :] if isinstance(m, ToolReply)]
        if len(results) < CALLS or not isinstance(request.messages[-1], ToolReply):
            call = ToolCall(name=request.tools[0].name, arguments=f'{{"text": "{MESSAGE}"}}'.encode())
            yield Completion(AssistantMessage(), [call])
        else:
            yield AssistantChunk(text=results[-1].text)
            yield Completion(AssistantMessage(text=results[-1].text))


@tool(read_only=True)
async def read(text: str) -> str:
    """Returns the text, reversed."""
    return text[::-1]


@tool
async def write(text: str) -> str:
    """The same, declared as having side effects."""
    return text[::-1]
