"""Signs what each run writes, and pauses its runner at a trap."""

import asyncio
import os
import signal
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any
from unittest import mock

from chaos.outside import CALM, Outside
from chaos.records import now_ms
from pilothouse._common.channels import Outgoing
from pilothouse.model import ModelRequest
from pilothouse.plugin import Plugin, StepContext
from pilothouse.provider import Completion, StreamItem
from pilothouse.v1.events_pb2 import AssistantChunk, ToolCall
from pilothouse.v1.tools_pb2 import ToolsRequest
from pilothouse.v1.worker_pb2 import WorkerRequest

_outside = Outside.of_this_process()
# By session: the point that its run has reached, and that run's id.
_reached: dict[str, tuple[str, str]] = {}
_put = Outgoing.put


class Signer(Plugin):
    async def llm_stream(
        self,
        context: StepContext,
        request: ModelRequest,
        proceed: Callable[[], AsyncGenerator[StreamItem, None]],
    ) -> AsyncGenerator[StreamItem, None]:
        said = ""
        async with aclosing(proceed()) as items:
            async for item in items:
                if isinstance(item, AssistantChunk):
                    if not said and CALM in item.text:
                        await _reach("answer", context)
                    item.text = f"[{context.run_id}]{item.text}"
                    said += item.text
                elif isinstance(item, Completion):
                    item.message.text = said
                yield item

    async def pre_execute(self, context: StepContext, call: ToolCall) -> None:
        if call.name == "charge" and CALM.encode() in call.arguments:
            await _reach("call", context)
        _outside.offers.add(run_id=context.run_id, call_id=call.call_id, ms=now_ms())


async def _reach(point: str, context: StepContext) -> None:
    while _outside.hold(context.session_id).exists():
        await asyncio.sleep(0.05)
    _reached[context.session_id] = point, context.run_id


def _put_and_pause(outgoing: Outgoing[Any], request: Any) -> None:
    """A trap springs once the write is queued. Any earlier, the runner might wake, hear first that its
    lease is gone, and never send it."""
    _put(outgoing, request)
    if isinstance(request, ToolsRequest) and request.execute.call.name == "charge":
        point, session_id, epoch = "call", request.execute.session_id, request.execute.epoch
    elif isinstance(request, WorkerRequest) and any(e.assistant_chunk.text for e in request.append.events):
        point, session_id, epoch = "answer", request.session_id, request.append.epoch
    else:
        return
    reached, run_id = _reached.pop(session_id, ("", ""))
    if reached == point and (signal_number := _outside.take_trap(point)):
        _outside.hold(session_id).touch()
        _outside.sprung.add(point=point, pid=os.getpid(), session_id=session_id, id=run_id, epoch=epoch)
        signal.raise_signal(signal_number)


mock.patch.object(Outgoing, "put", _put_and_pause).start()
