"""The reference turn's model and tools as Pilothouse plug-ins. They answer at once."""

import json
from collections.abc import AsyncGenerator

from bench.workload import following, model_reply
from pilothouse import Completion, Provider, tool
from pilothouse.model import ModelRequest, ToolReply
from pilothouse.provider import StreamItem
from pilothouse.v1.events_pb2 import AssistantChunk, AssistantMessage, ToolCall


class InstantModel(Provider):
    async def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        last = request.messages[-1]
        reply = model_reply(
            len(request.messages), last.result.text if isinstance(last, ToolReply) else last.text
        )
        if reply.calls_tool:
            call = ToolCall(name=request.tools[0].name, arguments=json.dumps({"text": reply.text}).encode())
            yield Completion(AssistantMessage(), [call])
        else:
            yield AssistantChunk(text=reply.text)
            yield Completion(AssistantMessage(text=reply.text))


@tool(read_only=True)
async def read(text: str) -> str:
    """Returns the next passage."""
    return following(text)


@tool
async def write(text: str) -> str:
    """The same, declared as having side effects."""
    return following(text)
