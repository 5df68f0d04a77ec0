"""The harness's clients: one for commands, a viewer for each session, and a JetStream consumer.

They use the bare stubs, and repeat each request at the other replica until one answers.
"""

import asyncio
import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
import nats.errors
from grpc import StatusCode
from nats.aio.client import Client
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

from chaos.records import Command, Records, Visit
from pilothouse.v1.access_pb2 import CreateUserTokenRequest
from pilothouse.v1.events_pb2 import EventBatch
from pilothouse.v1.schedules_pb2_grpc import ScheduleServiceStub
from pilothouse.v1.session_pb2 import CreateSessionRequest, WatchRequest, WatchResponse
from pilothouse.v1.session_pb2_grpc import SessionServiceStub

# gRPC itself cancels the calls that a stopping server has not answered.
_RETRYABLE = (
    StatusCode.UNAVAILABLE,
    StatusCode.CANCELLED,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.RESOURCE_EXHAUSTED,
)
# What a command may be told when it loses a race with its turn.
_REFUSALS = {
    "CancelTimer": (StatusCode.NOT_FOUND,),
    **dict.fromkeys(
        ["Steer", "Interrupt", "Resume", "Cancel", "RunSchedule"], (StatusCode.FAILED_PRECONDITION,)
    ),
    **dict.fromkeys(["Respond", "Reconcile"], (StatusCode.FAILED_PRECONDITION, StatusCode.NOT_FOUND)),
}
_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_REPEATED_SHARE = 0.1

# After this share of replies a viewer leaves of its own accord.
_LEAVING_SHARE = 0.03


class Api:
    """One tenant's, or with `user` one of its end users'."""

    def __init__(
        self,
        addresses: Sequence[str],
        tenant: str,
        key: str,
        records: Records,
        draw: random.Random,
        user: str = "",
    ) -> None:
        self.tenant = tenant
        self._user = user
        self._creations = itertools.count()
        self._channels = [grpc.aio.insecure_channel(address, _OPTIONS) for address in addresses]
        self._stubs = [SessionServiceStub(channel) for channel in self._channels]
        self._schedule_stubs = [ScheduleServiceStub(channel) for channel in self._channels]
        self._metadata = (("authorization", f"Bearer {key}"),)
        self._records = records
        self._draw = draw

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def read(self, request: Any) -> Any:
        return await self._send(Command(_method(request), request))

    async def user_token(self, user: str) -> str:
        return str((await self.read(CreateUserTokenRequest(user=user, expires_in=86_400))).token)

    async def command(self, request: Any) -> Any:
        """The receipt, or None after a refusal. A reason repeats the key, to name it in the log."""
        # Both tenants create sessions under the same keys, which must not meet.
        creates = isinstance(request, CreateSessionRequest)
        request.idempotency_key = f"key{next(self._creations) if creates else len(self._records.commands)}"
        if "reason" in request.DESCRIPTOR.fields_by_name:
            request.reason = request.idempotency_key
        command = Command(_method(request), request, tenant=self.tenant)
        self._records.commands.append(command)
        if (receipt := await self._send(command)) is not None:
            command.receipts.append(receipt)
            if self._draw.random() < _REPEATED_SHARE:
                command.receipts.append(await self._send(command))
        return receipt

    async def visit(self, request: Any) -> None:
        """One try at a request about a session that is not the caller's. A fault may leave it unanswered."""
        method, code = _method(request), StatusCode.OK
        if "reason" in request.DESCRIPTOR.fields_by_name:
            request.reason = "stranger"
        call = getattr(self._draw.choice(self._stubs), method)(request, metadata=self._metadata, timeout=2)
        try:
            await (call.read() if isinstance(call, grpc.aio.UnaryStreamCall) else call)
        except grpc.aio.AioRpcError as error:
            code = error.code()
        finally:
            call.cancel()
        if code not in _RETRYABLE:
            self._records.visits.append(Visit(self.tenant, method, request.session_id, code.name, self._user))

    def watch(
        self, session_id: str, after_seq: int
    ) -> "grpc.aio.UnaryStreamCall[WatchRequest, WatchResponse]":
        request = WatchRequest(session_id=session_id, after_seq=after_seq)
        return self._draw.choice(self._stubs).Watch(request, metadata=self._metadata)

    def note(self, method: str, error: grpc.aio.AioRpcError) -> None:
        if error.code() not in _RETRYABLE:
            self._records.incidents.append(f"{method} gave {error.code().name}: {error.details()}")

    async def _send(self, command: Command) -> Any:
        stubs: Sequence[object] = self._schedule_stubs if command.method.endswith("Schedule") else self._stubs
        for attempt, stub in enumerate(itertools.cycle(self._draw.sample(stubs, len(stubs)))):
            # Short at first, so that a paused replica wakes to commands that its twin has answered.
            seconds = min(2 + attempt, 15)
            try:
                method = getattr(stub, command.method)
                return await method(command.request, metadata=self._metadata, timeout=seconds)
            except grpc.aio.AioRpcError as error:
                if error.code() in _REFUSALS.get(command.method, ()):
                    return None
                has_schema = command.method == "Submit" and command.request.answer_schema
                if has_schema and error.code() is StatusCode.INVALID_ARGUMENT:
                    return None
                self.note(command.method, error)
            except asyncio.CancelledError:
                command.unanswered += 1
                raise
            command.unanswered += 1
            await asyncio.sleep(min(0.05 * attempt, 0.5))
        return None


def _method(request: Any) -> str:
    return type(request).__name__.removesuffix("Request")


class Viewer:
    def __init__(self, api: Api, session_id: str, records: Records, draw: random.Random) -> None:
        self._api = api
        self._session_id = session_id
        self._records = records
        self._draw = draw
        self._seen = records.viewed[session_id] = []
        # By turn.
        self.started: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        # Set too when the turn ends without a child.
        self.delegated: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    @property
    def seq(self) -> int:
        return self._seen[-1].seq if self._seen else 0

    async def follow_forever(self) -> None:
        while True:
            watch = self._api.watch(self._session_id, self.seq)
            try:
                async for reply in watch:
                    self._seen.extend(reply.events)
                    for event in reply.events:
                        if event.HasField("turn_start"):
                            self.started[event.turn_id].set()
                        if event.HasField("child_start") or event.HasField("turn_end"):
                            self.delegated[event.turn_id].set()
                    if self._draw.random() < _LEAVING_SHARE:
                        break
            except grpc.aio.AioRpcError as error:
                self._api.note("Watch", error)
                await asyncio.sleep(0.2)
            finally:
                watch.cancel()
            self._records.viewer_reconnects += 1


class StreamReader:
    """Keeps its own place in the stream, and asks for the rest after every failure."""

    def __init__(self, url: str, records: Records) -> None:
        self._url = url
        self._records = records
        self._position = 0
        # The highest seq of each session.
        self.reached: defaultdict[str, int] = defaultdict(int)

    async def follow_forever(self) -> None:
        async def ignore(_: Exception) -> None:
            """Outages are the point of the run."""

        task = asyncio.current_task()
        assert task
        # Once its connection has closed, the client turns a cancellation into an error of its own.
        while not task.cancelling():
            client = Client()
            try:
                with suppress(nats.errors.Error, OSError):
                    await client.connect(self._url, allow_reconnect=False, error_cb=ignore)
                    await self._follow(client)
            finally:
                if client.is_connected:
                    with suppress(nats.errors.Error, OSError):
                        await client.close()
            await asyncio.sleep(0.3)

    async def _follow(self, client: Client) -> None:
        config = ConsumerConfig(
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=self._position + 1,
            ack_policy=AckPolicy.NONE,
        )
        subscription = await client.jetstream().subscribe(
            "pilothouse.events.*", stream="PILOTHOUSE_EVENTS", config=config, manual_ack=True
        )
        while True:
            message = await subscription.next_msg(timeout=3)
            self._position = message.metadata.sequence.stream
            batch = EventBatch.FromString(message.data)
            self._records.streamed.append((message.subject, batch))
            for event in batch.events:
                self.reached[event.session_id] = max(self.reached[event.session_id], event.seq)
