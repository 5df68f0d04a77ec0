"""Calls the gRPC services with the key of the HTTP caller."""

import asyncio
import functools
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from starlette.requests import Request

from pilothouse._common.channels import bearer, from_rpc_error, open_channel, tls_fault
from pilothouse._common.identity import check_length, wrong_key
from pilothouse._common.tasks import Tasks
from pilothouse._common.uploads import keeping_the_servers_status, upload
from pilothouse._http.errors import bad_key
from pilothouse._http.routes import ACCESS, SESSION, SESSION_SERVICES
from pilothouse._server.telemetry.ids import as_metadata
from pilothouse.errors import Refused, unavailable
from pilothouse.v1.access_pb2 import WhoAmIRequest


def bearer_key(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    key = key.strip()
    fits_metadata = key and key.isascii() and key.isprintable()
    if scheme.lower() != "bearer" or not fits_metadata:
        raise bad_key()
    # gRPC would refuse it too, but not say that the key was at fault.
    check_length(key)
    return key


class GrpcClient:
    """Calls the session service and any of the judge's replicas. Its methods raise Refused."""

    def __init__(self, session: str, judges: Sequence[str], channel: grpc.aio.Channel | None = None) -> None:
        """`channel` is one to the session service that is open already."""
        self._session = session
        self._judges = judges
        self._channels = {
            address: channel if channel and address == session else open_channel(address, round_robin=True)
            for address in {session, *judges}
        }
        self._calls: set[grpc.aio.Call] = set()
        self._detached = Tasks()
        self._closed = False

    async def check_key(self, key: str) -> None:
        await self.call(ACCESS.methods_by_name["WhoAmI"], WhoAmIRequest(), key)

    @asynccontextmanager
    async def reporting_bad_key_first(self, key: str) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """If the block refuses a request whose key is wrong too, the key is reported, as over gRPC.

        Yields a function that checks the key at once.
        """
        try:
            yield functools.partial(self.check_key, key)
        except Refused:
            await self.check_key(key)
            raise

    async def call(self, rpc: MethodDescriptor, request: Message, key: str) -> Any:
        (response,) = [each async for each in self.stream(rpc, [request], key)]
        return response

    async def stream(
        self, rpc: MethodDescriptor, requests: Sequence[Message], key: str
    ) -> AsyncGenerator[Any, None]:
        """If one judge cannot be reached, the next is tried, since all of its RPCs are safe to repeat."""
        is_session = rpc.containing_service in SESSION_SERVICES
        untried = [self._session] if is_session else random.sample(self._judges, len(self._judges))
        has_answered = False
        while True:
            address = untried.pop()
            try:
                async with aclosing(self._responses(address, rpc, requests, key)) as responses:
                    async for response in responses:
                        has_answered = True
                        yield response
                return
            except grpc.aio.AioRpcError as error:
                refused = _refusal(error, address, "session" if is_session else "judge")
                if has_answered or not (untried and refused.retryable):
                    raise refused from None

    async def import_session(self, pieces: AsyncIterator[Message], key: str) -> Any:
        try:
            with self._calling(self._session, SESSION.methods_by_name["ImportSession"], None, key) as call:
                return await upload(call, pieces)
        except grpc.aio.AioRpcError as error:
            raise _refusal(error, self._session, "session") from None

    def detach(self, responses: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """The same responses, from a call that runs to its end whether or not they are read."""
        arrived: asyncio.Queue[Message | Refused | None] = asyncio.Queue()

        async def collect() -> None:
            try:
                async for response in responses:
                    arrived.put_nowait(response)
            except Refused as refused:
                arrived.put_nowait(refused)
            finally:
                arrived.put_nowait(None)

        async def replay() -> AsyncGenerator[Any, None]:
            while (item := await arrived.get()) is not None:
                if isinstance(item, Refused):
                    raise item
                yield item

        self._detached.spawn(collect())
        return replay()

    def end_calls(self) -> None:
        """Their callers are told that the server is stopping."""
        for call in list(self._calls):
            call.cancel()

    async def close(self) -> None:
        self._closed = True
        self.end_calls()
        for channel in self._channels.values():
            await channel.close()

    async def _responses(
        self, address: str, rpc: MethodDescriptor, requests: Sequence[Message], key: str
    ) -> AsyncGenerator[Any, None]:
        with (
            self._calling(address, rpc, requests, key) as call,
            keeping_the_servers_status(call) if rpc.client_streaming else nullcontext(),
        ):
            if rpc.server_streaming:
                while (response := await call.read()) is not grpc.aio.EOF:
                    yield response
            else:
                yield await call

    @contextmanager
    def _calling(
        self, address: str, rpc: MethodDescriptor, requests: Sequence[Message] | None, key: str
    ) -> Iterator[Any]:
        if self._closed:
            raise _stopping()
        try:
            call = _start_call(self._channels[address], rpc, requests, key)
        except grpc.aio.UsageError:
            # The client that lent the channel has closed it.
            raise _stopping() from None
        self._calls.add(call)
        try:
            yield call
        except asyncio.CancelledError:
            # gRPC raises this also for a call that `close` cancelled, in a task that nobody did.
            task = asyncio.current_task()
            if task and not task.cancelling():
                raise _stopping() from None
            raise
        finally:
            self._calls.remove(call)
            call.cancel()


def _start_call(
    channel: grpc.aio.Channel, rpc: MethodDescriptor, requests: Iterable[Message] | None, key: str
) -> Any:
    """With no requests, they are written to the call."""
    path = f"/{rpc.containing_service.full_name}/{rpc.name}"
    codecs = (GetMessageClass(rpc.input_type).SerializeToString, GetMessageClass(rpc.output_type).FromString)
    metadata = (*bearer(key), *as_metadata())
    if requests is None:
        return channel.stream_unary(path, *codecs)(metadata=metadata)
    if rpc.client_streaming:
        return channel.stream_stream(path, *codecs)(iter(requests), metadata=metadata)
    (request,) = requests
    if rpc.server_streaming:
        return channel.unary_stream(path, *codecs)(request, metadata=metadata)
    return channel.unary_unary(path, *codecs)(request, metadata=metadata)


def _refusal(error: grpc.aio.AioRpcError, address: str, service: str) -> Refused:
    """Rewords the advice for an HTTP caller."""
    refused = from_rpc_error(error, address)
    if refused.args == wrong_key().args:
        return bad_key()
    if refused.retryable and not error.trailing_metadata() and not tls_fault(error):
        return unavailable(
            f"the {service} service does not answer at {address}",
            f"try again; if it lasts, check `pilothouse serve {service}` and [cluster] {service}",
        )
    return refused


def _stopping() -> Refused:
    return unavailable("the server is stopping")
