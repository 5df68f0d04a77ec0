"""gRPC within one event loop, with no socket. Stubs and servicers use it as they use gRPC's own classes.

Messages are serialized, limited in size and passed through the interceptor, and a handler runs in a task of
the server's, which a caller's cancellation cancels. So neither side can tell it from a connection.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, Self, cast

import grpc
from grpc import StatusCode

from pilothouse._common.channels import LOCAL_PREFIX, MAX_MESSAGE_BYTES, local_channels
from pilothouse._common.ids import mint
from pilothouse._common.limits import MIB

log = logging.getLogger(__name__)

Pairs = Iterable[tuple[str, str | bytes]]

# A writer waits while this much is unread, as under HTTP/2's flow control.
_WINDOW_BYTES = 4 * MIB
# What an empty message takes on the wire.
_HEADER_BYTES = 5

# By address, those that take calls.
_serving: dict[str, "LocalServer"] = {}


def new_address() -> str:
    return LOCAL_PREFIX + mint("server")


class _Status(NamedTuple):
    code: StatusCode
    details: str = ""
    trailers: Pairs = ()


class _Details(NamedTuple):
    method: str
    invocation_metadata: Pairs


class LocalServer:
    """Stands for `grpc.aio.Server`. A later one may take the same address, and gets its channels' calls."""

    def __init__(self, address: str, interceptor: grpc.aio.ServerInterceptor) -> None:
        self._address = address
        self._interceptor = interceptor
        self._handlers: dict[str, Any] = {}
        self._calls: dict[asyncio.Task[None], _Call] = {}
        self._context = contextvars.copy_context()
        self.loop = asyncio.get_running_loop()
        local_channels[address] = functools.partial(local_channel, address)

    def add_generic_rpc_handlers(self, handlers: object) -> None:
        """Generated code gives each handler to the next method too."""

    def add_registered_method_handlers(self, service: str, handlers: Mapping[str, Any]) -> None:
        self._handlers |= {f"/{service}/{name}": handler for name, handler in handlers.items()}

    async def start(self) -> None:
        _serving[self._address] = self

    async def stop(self, grace: float) -> None:
        _serving.pop(self._address, None)
        if self._calls:
            await asyncio.wait(self._calls, timeout=grace)
        self.disconnect()
        if self._calls:
            await asyncio.wait(self._calls)

    def disconnect(self) -> None:
        """Ends every call at once, as the death of a server's process does."""
        _serving.pop(self._address, None)
        local_channels.pop(self._address, None)
        for call in list(self._calls.values()):
            call.end(_Status(StatusCode.UNAVAILABLE, "the server has stopped"))

    def accept(self, call: "_Call") -> asyncio.Task[None]:
        # In the server's context, so that nothing but the metadata tells a handler who is calling.
        task = self.loop.create_task(self._serve(call), context=self._context.copy())
        self._calls[task] = call
        task.add_done_callback(lambda _: self._calls.pop(task).end(_Status(StatusCode.CANCELLED)))
        return task

    async def _serve(self, call: "_Call") -> None:
        async def find(details: _Details) -> Any:
            return self._handlers.get(details.method)

        handler: Any = await self._interceptor.intercept_service(cast(Any, find), cast(Any, call.asked))
        if handler is None:
            call.end(_Status(StatusCode.UNIMPLEMENTED, "Method not found!"))
            return
        try:
            await _Context(call, handler).run()
        except grpc.aio.AbortError:
            pass
        except Exception as error:
            log.exception("%s failed", call.asked.method)
            call.end(_Status(StatusCode.UNKNOWN, f"Unexpected {type(error)}: {error}"))


class _Context:
    """Stands for `grpc.aio.ServicerContext`."""

    def __init__(self, call: "_Call", handler: Any) -> None:
        self._call = call
        self._handler = handler
        self._status = _Status(StatusCode.OK)

    async def run(self) -> None:
        handler = self._handler
        behaviour = (
            handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        )
        given = self._requests() if handler.request_streaming else await self._read()
        result = behaviour(given, self)
        if inspect.isasyncgen(result):
            async with contextlib.aclosing(result):
                async for response in result:
                    await self.write(response)
        elif (response := await result) is not None:
            await self.write(response)
        self._call.end(self._status)

    async def _requests(self) -> AsyncIterator[Any]:
        while (request := await self._read()) is not None:
            yield request

    async def _read(self) -> Any:
        data = await self._call.requests.read()
        return None if data is None else self._handler.request_deserializer(data)

    def invocation_metadata(self) -> Pairs:
        return self._call.asked.invocation_metadata

    async def send_initial_metadata(self, _: object) -> None:
        """No service has any."""

    async def write(self, response: Any) -> None:
        await self._call.responses.write(self._handler.response_serializer(response))

    def set_code(self, code: StatusCode) -> None:
        self._status = self._status._replace(code=code)

    def set_details(self, details: str) -> None:
        self._status = self._status._replace(details=details)

    async def abort(self, code: StatusCode, details: str = "", trailing_metadata: Pairs = ()) -> NoReturn:
        self._call.end(_Status(code, details, trailing_metadata))
        raise grpc.aio.AbortError


class _Pipe:
    """One direction of a call. What was written before it closed can still be read."""

    def __init__(self, end_call: Callable[[_Status], None]) -> None:
        self._end_call = end_call
        self._messages: deque[bytes] = deque()
        self._unread = 0
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self.is_closed = False

    def put(self, data: bytes) -> None:
        if len(data) > MAX_MESSAGE_BYTES:
            problem = f"Received message larger than max ({len(data)} vs. {MAX_MESSAGE_BYTES})"
            self._end_call(_Status(StatusCode.RESOURCE_EXHAUSTED, problem))
        elif not self.is_closed:
            self._messages.append(data)
            self._unread += len(data) + _HEADER_BYTES
            self._readable.set()

    async def write(self, data: bytes) -> None:
        while self._unread >= _WINDOW_BYTES and not self.is_closed:
            self._writable.clear()
            await self._writable.wait()
        self.put(data)
        # Or a writer that is never made to wait would keep the loop to itself.
        await asyncio.sleep(0)

    async def read(self) -> bytes | None:
        while not self._messages:
            if self.is_closed:
                return None
            self._readable.clear()
            await self._readable.wait()
        data = self._messages.popleft()
        self._unread -= len(data) + _HEADER_BYTES
        self._writable.set()
        return data

    def close(self) -> None:
        self.is_closed = True
        self._readable.set()
        self._writable.set()


class _Call:
    """Stands for all four kinds of `grpc.aio.Call`."""

    def __init__(
        self, asked: _Details, serialize: Callable[[Any], bytes], deserialize: Callable[[bytes], Any]
    ) -> None:
        self.asked = asked
        self.requests, self.responses = _Pipe(self.end), _Pipe(self.end)
        self._serialize = serialize
        self._deserialize = deserialize
        self._ended = asyncio.Event()
        self._status = _Status(StatusCode.OK)
        self._is_cancelled = False
        self._on_end: list[Callable[[Any], object]] = []

    def begin(self, address: str, request: Any, streams: bool, timeout: float | None) -> None:
        loop, server = asyncio.get_running_loop(), _serving.get(address)
        if server is None:
            self.end(_Status(StatusCode.UNAVAILABLE, f"nothing serves {address}"))
            return
        if server.loop is not loop:
            raise RuntimeError(f"{address} can be called only on the event loop that serves it")
        handler = server.accept(self)
        self.add_done_callback(lambda _: handler is asyncio.current_task() or handler.cancel())
        if timeout is not None:
            timer = loop.call_later(timeout, self.end, _Status(StatusCode.DEADLINE_EXCEEDED))
            self.add_done_callback(lambda _: timer.cancel())
        if not streams:
            self.requests.put(self._serialize(request))
            self.requests.close()
        elif request is not None:
            sender = loop.create_task(self._send_all(request))
            self.add_done_callback(lambda _: sender.cancel())

    async def _send_all(self, requests: AsyncIterable[Any] | Iterable[Any]) -> None:
        try:
            if isinstance(requests, AsyncIterable):
                async for request in requests:
                    await self.write(request)
            else:
                for request in requests:
                    await self.write(request)
        except Exception:
            self.cancel()
        self.requests.close()

    def end(self, status: _Status) -> None:
        if not self.done():
            self._status = status
            self._ended.set()
            self.requests.close()
            self.responses.close()
            for callback in self._on_end:
                callback(self)
            self._on_end.clear()

    def done(self) -> bool:
        return self._ended.is_set()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        if self.done():
            callback(self)
        else:
            self._on_end.append(callback)

    def cancel(self) -> bool:
        if self.done():
            return False
        self._is_cancelled = True
        self.end(_Status(StatusCode.CANCELLED, "Locally cancelled by application!"))
        return True

    def cancelled(self) -> bool:
        return self._is_cancelled

    async def code(self) -> StatusCode:
        await self._ended.wait()
        return self._status.code

    async def details(self) -> str:
        await self._ended.wait()
        return self._status.details

    async def initial_metadata(self) -> grpc.aio.Metadata:
        return grpc.aio.Metadata()

    async def trailing_metadata(self) -> grpc.aio.Metadata:
        await self._ended.wait()
        return grpc.aio.Metadata(*self._status.trailers)

    async def write(self, request: Any) -> None:
        if self.requests.is_closed:
            raise asyncio.InvalidStateError("the call takes no more requests")
        await self.requests.write(self._serialize(request))

    async def done_writing(self) -> None:
        self.requests.close()

    async def read(self) -> Any:
        try:
            data = await self.responses.read()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._is_cancelled:
            raise asyncio.CancelledError
        if data is not None:
            return self._deserialize(data)
        code, details, trailers = self._status
        if code is not StatusCode.OK:
            raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details)
        return grpc.aio.EOF

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (response := await self.read()) is grpc.aio.EOF:
            raise StopAsyncIteration
        return response

    def __await__(self) -> Generator[Any, None, Any]:
        return self.read().__await__()


class _Channel:
    def __init__(self, address: str) -> None:
        self._address = address
        self._calls: set[_Call] = set()
        self._is_closed = False

    def _method(
        self,
        method: str,
        request_serializer: Callable[[Any], bytes],
        response_deserializer: Callable[[bytes], Any],
        _registered_method: bool = False,
        *,
        streams: bool,
    ) -> Callable[..., _Call]:
        def start(request: Any = None, *, metadata: Pairs = (), timeout: float | None = None) -> _Call:
            if self._is_closed:
                raise grpc.aio.UsageError("Channel is closed.")
            call = _Call(_Details(method, tuple(metadata or ())), request_serializer, response_deserializer)
            call.begin(self._address, request, streams, timeout)
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            return call

        return start

    unary_unary = unary_stream = functools.partialmethod(_method, streams=False)
    stream_unary = stream_stream = functools.partialmethod(_method, streams=True)

    async def close(self) -> None:
        self._is_closed = True
        for call in list(self._calls):
            call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def local_channel(address: str) -> grpc.aio.Channel:
    return cast(grpc.aio.Channel, _Channel(address))
