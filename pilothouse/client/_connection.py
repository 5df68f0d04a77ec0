"""A channel that repeats a call while its server is away, and packs many calls onto one stream."""

import asyncio
import functools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message

from pilothouse._common.channels import Outgoing, bearer, dial, from_rpc_error
from pilothouse._common.identity import check_length
from pilothouse._common.limits import KIB, MAX_PACKED_CALLS
from pilothouse._common.tasks import Tasks
from pilothouse._common.tls import Tls
from pilothouse.errors import ConfigError, Refused
from pilothouse.v1 import judge_pb2 as judge
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.calls_pb2 import PackedCall, PackedReply
from pilothouse.v1.judge_pb2_grpc import JudgeServiceStub
from pilothouse.v1.session_pb2_grpc import SessionServiceStub

T = TypeVar("T")
# A key or token, or a function that gives the present one.
ApiKey = str | Callable[[], str]
Metadata = tuple[tuple[str, str], ...]

# A server that has never answered is more likely misnamed than restarting.
_FIRST_CONTACT_SECONDS = 3
_PAUSE_SECONDS = 0.2
# With fewer open at once there is little to pack, and a stream costs more than a unary call.
_UNPACKED_CALLS = 4
# A larger request gains nothing, holds up the others, and would fail them all if it were too large.
_MOST_PACKED_BYTES = 64 * KIB


def new_idempotency_key() -> str:
    return secrets.token_urlsafe(15)


class Connection:
    def __init__(
        self, address: str, api_key: ApiKey, retry_for: float, tls: Tls | None, pack_calls: bool
    ) -> None:
        if address.startswith(("http://", "https://")):
            raise ConfigError(
                f"{address} is a URL, and the client speaks gRPC; give host:port, such as 127.0.0.1:7400"
            )
        self.api_key = api_key if callable(api_key) else functools.partial(str, _checked(api_key))
        self.address = address
        self.channel = dial(address, tls)
        self.has_answered = False
        # Awaited before a call is repeated.
        self.pause: Callable[[], Awaitable[object]] = lambda: asyncio.sleep(_PAUSE_SECONDS)
        self._retry_for = retry_for
        self._packer = _Packer(self.channel, address) if pack_calls else None
        self._calls_open = 0

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        return bearer(_checked(self.api_key()))

    async def call(self, method: Callable[..., Awaitable[T]], request: Message) -> T:
        """Repeats the request while the server is away. A change that has no idempotency key gets one."""
        change: Any = request
        if getattr(change, "idempotency_key", None) == "":
            change.idempotency_key = new_idempotency_key()
        give_up_at = None
        while True:
            try:
                reply = await self.call_once(method, request)
            except Refused as refused:
                give_up_at = give_up_at or time.monotonic() + self._patience()
                await self.pause_or_raise(refused, last_try=time.monotonic() >= give_up_at)
            else:
                self.has_answered = True
                return reply

    async def call_once(self, method: Callable[..., Awaitable[T]], request: Message) -> T:
        """Raises Refused."""
        self._calls_open += 1
        try:
            if self._calls_open > _UNPACKED_CALLS and self._packer and self._packer.takes(request):
                reply = await self._packer.call(request, self.metadata)
                if reply is not None:
                    return cast(T, reply)
            return await method(request, metadata=self.metadata)
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error, self.address) from None
        finally:
            self._calls_open -= 1

    async def pause_or_raise(self, refused: Refused, *, last_try: bool = False) -> None:
        """Returns when it is worth trying again."""
        if last_try or not refused.retryable:
            raise refused from None
        await self.pause()

    async def close(self) -> None:
        await self.channel.close()
        if self._packer:
            await self._packer.close()

    def _patience(self) -> float:
        return self._retry_for if self.has_answered else min(self._retry_for, _FIRST_CONTACT_SECONDS)


def _checked(key: str) -> str:
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("the API key is not printable ASCII; copy it again, with no line break")
    check_length(key)
    return key


class _Packer:
    """Sends a busy client's calls on shared streams. calls.proto says what those promise."""

    def __init__(self, channel: grpc.aio.Channel, address: str) -> None:
        self._address = address
        sessions = (SessionServiceStub(channel).SessionCalls, api.SessionCallsRequest)
        judging = (JudgeServiceStub(channel).JudgeCalls, judge.JudgeCallsRequest)
        # The calls that a program makes by the hundred: their stream, their name and their response.
        self._routes: dict[type, tuple[tuple[Any, Callable[..., Message]], str, type[Message]]] = {
            api.RunRequest: (sessions, "Run", api.RunResponse),
            api.CreateSessionRequest: (sessions, "CreateSession", api.CreateSessionResponse),
            api.SubmitRequest: (sessions, "Submit", api.SubmitResponse),
            api.AwaitRequest: (sessions, "Await", api.AwaitResponse),
            judge.DecideRequest: (judging, "Decide", judge.DecideResponse),
        }
        self._streams: dict[object, _Stream] = {}
        self._exchanges = Tasks()

    def takes(self, request: Message) -> bool:
        return type(request) in self._routes and request.ByteSize() <= _MOST_PACKED_BYTES

    async def call(self, request: Message, metadata: Metadata) -> Message | None:
        """Raises Refused. None if the stream failed: the call is then to be made alone, which is safe."""
        rpc, name, response = self._routes[type(request)]
        stream = self._streams.get(rpc)
        if not (stream and stream.takes(metadata)):
            stream = self._streams[rpc] = _Stream(metadata)
            self._exchanges.spawn(stream.exchange(*rpc, self._address)).add_done_callback(stream.end)
        reply = await stream.ask(name, request.SerializeToString())
        if reply.HasField("refusal"):
            raise Refused.from_proto(reply.refusal)
        return response.FromString(reply.response) if reply.HasField("response") else None

    async def close(self) -> None:
        await self._exchanges.cancel()


class _Stream:
    """It ends when nothing waits on it, so an idle client holds none open."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._outgoing = Outgoing[PackedCall]()
        self._waiting: dict[int, asyncio.Future[PackedReply]] = {}
        self._sent = 0
        # For the calls that have none when the stream ends.
        self._last_reply = PackedReply()

    def takes(self, metadata: Metadata) -> bool:
        return not self._outgoing.is_closed and self._sent < MAX_PACKED_CALLS and metadata == self._metadata

    async def ask(self, method: str, request: bytes) -> PackedReply:
        number = self._sent = self._sent + 1
        reply = self._waiting[number] = asyncio.Future[PackedReply]()
        self._outgoing.put(PackedCall(id=number, method=method, request=request))
        try:
            return await reply
        except asyncio.CancelledError:
            self._outgoing.put(PackedCall(id=number, cancel=True))
            raise
        finally:
            del self._waiting[number]
            if not self._waiting:
                # Not at once, since this caller may have another call to make.
                asyncio.get_running_loop().call_soon(self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self._waiting:
            self._outgoing.close()

    async def exchange(self, method: Any, pack: Callable[..., Message], address: str) -> None:
        frames = (pack(calls=calls) async for calls in self._outgoing.frames() if calls)
        try:
            async for frame in method(frames, metadata=self._metadata):
                for reply in frame.replies:
                    if (waiter := self._waiting.get(reply.id)) and not waiter.done():
                        waiter.set_result(reply)
        except grpc.aio.AioRpcError as error:
            # A write that fails can hide the stream's true status, so only an outage is taken at its word.
            if (refused := from_rpc_error(error, address)).retryable:
                self._last_reply = PackedReply(refusal=refused.to_proto())
        except grpc.aio.UsageError:
            pass  # The channel is closed, as each call will find when it is made alone.

    def end(self, exchange: asyncio.Task[None]) -> None:
        """Apart from `exchange`, since a task that is cancelled before it starts runs none of its code."""
        self._outgoing.close()
        for waiter in self._waiting.values():
            if exchange.cancelled():
                waiter.cancel()
            elif not waiter.done():
                waiter.set_result(self._last_reply)
