"""Runs tools in this process for a server. It is the worker that remote_tools.proto describes."""

import asyncio
import json
import logging
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from pilothouse._common.channels import from_rpc_error
from pilothouse._common.limits import MAX_REASON_BYTES, MAX_RESULT_BYTES
from pilothouse._common.redaction import loggable, redact_record
from pilothouse._common.tasks import Tasks
from pilothouse.client._connection import Connection
from pilothouse.errors import ConfigError, Refused, one_line, unavailable
from pilothouse.tools import Tool, ToolContext, ToolError
from pilothouse.tools._hooks import review
from pilothouse.tools._results import result_of, result_of_error
from pilothouse.tools._tool import HOOKS
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import remote_tools_pb2 as pb
from pilothouse.v1.remote_tools_pb2_grpc import RemoteToolServiceStub

if TYPE_CHECKING:
    from pilothouse.v1.remote_tools_pb2_grpc import RemoteToolServiceAsyncStub

log = logging.getLogger("pilothouse.worker")
log.addFilter(redact_record)

T = TypeVar("T")

_PAUSE_SECONDS = 0.2
# Before connecting again to a server that has said no, as to a key that was revoked.
_REFUSED_SECONDS = 5
# Most calls end before they need a heartbeat.
_FIRST_HEARTBEAT_SECONDS = 0.05
# The server may offer a slot again just before this process has freed it.
_SLOT_SECONDS = 0.5
# For calls that are cut short at exit, to clean up and say so.
_UNWIND_SECONDS = 2
_PASSING = (
    errors_pb2.REFUSAL_REASON_UNAVAILABLE,
    errors_pb2.REFUSAL_REASON_OVERLOADED,
    errors_pb2.REFUSAL_REASON_RATE_LIMITED,
)

_Stream: TypeAlias = "grpc.aio.UnaryStreamCall[pb.ServeToolsRequest, pb.ServeToolsResponse]"


class ToolWorker:
    """An async context manager. The calls' tasks inherit the context variables of the code that enters it."""

    def __init__(
        self, connection: Connection, tools: Sequence[Tool], max_calls: int, name: str, grace: float
    ) -> None:
        _check(tools, max_calls, grace)
        self._connection = connection
        self._stub = RemoteToolServiceStub(connection.channel)
        self._tools = {tool.name: tool for tool in tools}
        self._request = pb.ServeToolsRequest(
            tools=map(_declaration, tools),
            max_calls=max_calls,
            name=name or f"{socket.gethostname()}:{os.getpid()}",
        )
        self._grace = grace
        self._slots = asyncio.Semaphore(max_calls)
        self._receiver = Tasks()
        self._tasks = Tasks()
        self._calls: set[_Call] = set()

    async def __aenter__(self) -> None:
        stream = await self._connection.call(self._open, self._request)
        self._receiver.spawn(self._receive_forever(stream)).add_done_callback(lambda _: stream.cancel())

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._receiver.cancel()
            await self._tasks.wait(self._grace)
            for call in self._calls:
                call.stop()
            await self._tasks.wait(_UNWIND_SECONDS)
        finally:
            await self._tasks.cancel()

    async def _open(self, request: pb.ServeToolsRequest, metadata: Any) -> _Stream:
        """Returns once the server has accepted the worker."""
        stream = self._stub.ServeTools(request, metadata=metadata)
        try:
            await stream.read()
        except BaseException:
            stream.cancel()
            raise
        return stream

    async def _receive_forever(self, stream: _Stream) -> None:
        while True:
            try:
                while isinstance(response := await stream.read(), pb.ServeToolsResponse):
                    self._tasks.spawn(self._serve(response.call))
            except grpc.aio.AioRpcError as error:
                cause = from_rpc_error(error, self._connection.address).message
                log.warning("the tool worker is connecting again: %s", cause)
            finally:
                stream.cancel()
            stream = await self._reconnect()

    async def _serve(self, offered: pb.OfferedCall) -> None:
        self._calls.add(call := _Call(self._connection, self._stub, self._tools[offered.tool], offered))
        try:
            await call.serve(self._slots)
        finally:
            self._calls.remove(call)

    async def _reconnect(self) -> _Stream:
        reported = ""
        while True:
            try:
                return await self._connection.call_once(self._open, self._request)
            except grpc.aio.UsageError:
                # The client is closed.
                raise asyncio.CancelledError from None
            except Exception as error:
                # Also whatever a function that gives the key may raise.
                is_passing = isinstance(error, Refused) and error.reason in _PASSING
                if not is_passing and one_line(error) != reported:
                    log.error(
                        "the tool worker cannot connect, and keeps trying: %s", reported := one_line(error)
                    )
                await asyncio.sleep(_PAUSE_SECONDS if is_passing else _REFUSED_SECONDS)


class _Call:
    def __init__(
        self, connection: Connection, stub: "RemoteToolServiceAsyncStub", tool: Tool, offered: pb.OfferedCall
    ) -> None:
        self._connection = connection
        self._stub = stub
        self._tool = tool
        self._offered = offered
        self._context = ToolContext(
            offered.call_id,
            offered.session_id,
            offered.agent,
            Path().absolute(),
            offered.tenant,
            approved=offered.approved,
            user=offered.user,
            metadata=json.loads(offered.metadata or b"{}"),
        )
        self._is_stopping = False
        # What `stop` cancels: the hooks, or an async tool.
        self._work: asyncio.Task[Any] | None = None

    def stop(self) -> None:
        if self._work and not self._is_stopping:
            self._work.cancel()
        self._is_stopping = True

    async def serve(self, slots: asyncio.Semaphore) -> None:
        heartbeats = asyncio.create_task(self._renew_forever())
        try:
            if not await _acquire(slots):
                busy = pb.ClaimToolCallRequest(ticket=self._offered.ticket, busy=True)
                await self._ask(self._stub.ClaimToolCall, busy)
                return
            try:
                result = await self._claim_and_run()
            finally:
                slots.release()
            if result:
                await self._finish(result)
        except Refused as refused:
            log.warning("the server was not told how call %s ended: %s", self._offered.call_id, refused)
        finally:
            heartbeats.cancel()

    async def _ask(self, method: Callable[..., Awaitable[T]], request: Message) -> T:
        """Raises only Refused, unless the client is closed."""
        try:
            return await self._connection.call_once(method, request)
        except (Refused, grpc.aio.UsageError):
            raise
        except Exception as error:
            # A function that gives the key has failed, which must not cost a call its result.
            raise unavailable(f"there is no key: {one_line(error)}") from error

    async def _claim_and_run(self) -> ev.ToolResult | None:
        """None if the server expects no result."""
        arguments = json.loads(self._offered.arguments)
        self._work = checks = asyncio.create_task(self._review(arguments))
        claim = await _unless_stopped(checks)
        self._work, not_started = None, ev.ToolResult(status=ev.RESULT_STATUS_NOT_STARTED)
        if claim is None:
            return not_started
        # Any claim after the first may follow a grant that came too late, or whose answer was lost.
        claims, sent = 0, 0.0

        async def send(request: pb.ClaimToolCallRequest, metadata: Any) -> pb.ClaimToolCallResponse:
            nonlocal claims, sent
            claims, sent = claims + 1, time.monotonic()
            return await self._stub.ClaimToolCall(request, metadata=metadata)

        while not self._is_stopping:
            try:
                answer = await self._ask(send, claim)
            except Refused as refused:
                if refused.reason not in _PASSING:
                    raise
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            if not answer.granted:
                return not_started if claims > 1 else None
            if (time.monotonic() - sent) * 1000 < answer.start_within_ms and not self._is_stopping:
                running = asyncio.create_task(self._run(arguments))
                # Cancelling the wait for a thread would hide what it goes on to do.
                self._work = running if self._tool.stoppable else None
                output = self._context.partial_output
                return await _unless_stopped(running) or ev.ToolResult(
                    status=ev.RESULT_STATUS_ABORTED, text=loggable("".join(output), MAX_RESULT_BYTES)
                )
        return not_started

    async def _review(self, arguments: dict[str, Any]) -> pb.ClaimToolCallRequest:
        found = await review(
            self._tool, arguments, self._context, ["check"] if self._offered.approved else HOOKS
        )
        return pb.ClaimToolCallRequest(
            ticket=self._offered.ticket,
            invalid=loggable(found.invalid, MAX_REASON_BYTES),
            refusal=loggable(found.refusal, MAX_REASON_BYTES),
            failure=loggable(found.failure, MAX_REASON_BYTES),
            ask=found.ask,
            reason=loggable(found.reason, MAX_REASON_BYTES),
            summary=loggable(found.summary, MAX_REASON_BYTES),
        )

    async def _run(self, arguments: dict[str, Any]) -> ev.ToolResult:
        assert self._tool.body
        try:
            return result_of(await self._tool.body(arguments, self._context), MAX_RESULT_BYTES)
        except Exception as error:
            if not isinstance(error, ToolError):
                log.exception("the tool %s raised", self._tool.name)
            return result_of_error(error, MAX_RESULT_BYTES)

    async def _finish(self, result: ev.ToolResult) -> None:
        """For as long as it takes, since the result is all that can save a person from reconciling."""
        request = pb.FinishToolCallRequest(ticket=self._offered.ticket, result=result)
        while True:
            try:
                await self._ask(self._stub.FinishToolCall, request)
                return
            except Refused as refused:
                if refused.reason not in _PASSING:
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _renew_forever(self) -> None:
        await asyncio.sleep(_FIRST_HEARTBEAT_SECONDS)
        while True:
            request = pb.RenewToolCallRequest(ticket=self._offered.ticket)
            try:
                if (await self._ask(self._stub.RenewToolCall, request)).stop:
                    self.stop()
            except Refused:
                await asyncio.sleep(_PAUSE_SECONDS)


async def _unless_stopped(work: asyncio.Task[T]) -> T | None:
    try:
        await asyncio.wait([work])
    finally:
        work.cancel()
    return None if work.cancelled() else work.result()


async def _acquire(slots: asyncio.Semaphore) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_SLOT_SECONDS if slots.locked() else None):
            return await slots.acquire()
    return False


def _check(tools: Sequence[Tool], max_calls: int, grace: float) -> None:
    if isinstance(tools, Tool) or not tools:
        raise ConfigError("serve_tools needs a list of tools; call it as serve_tools([refund])")
    for tool in tools:
        if not isinstance(tool, Tool):
            raise ConfigError(f"{getattr(tool, '__name__', tool)!r} is not a tool; decorate it with @tool")
        if tool.body is None:
            raise ConfigError(f"the tool {tool.name} has no function to run; make it with @tool")
    if not (isinstance(max_calls, int) and 0 < max_calls < 2**32):
        raise ConfigError(f"max_calls is {max_calls!r}; give a whole number, above 0")
    if not 0 <= grace < math.inf:
        raise ConfigError(f"grace is {grace!r}; give seconds")


def _declaration(tool: Tool) -> pb.RemoteTool:
    return pb.RemoteTool(
        schema=tool.schema(),
        read_only=tool.read_only,
        idempotent=tool.idempotent,
        parallel_safe=tool.parallel_safe,
        timeout=tool.timeout or 0,
        aliases=tool.aliases,
        hooks=tool.hooks,
    )
