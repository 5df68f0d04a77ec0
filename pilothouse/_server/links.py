"""A worker's long-lived streams to every replica of another service."""

import asyncio
import contextlib
import itertools
import logging
import random
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc

from pilothouse._common.channels import (
    LOCAL_PREFIX,
    Outgoing,
    bearer,
    from_rpc_error,
    open_channel,
    tls_fault,
)
from pilothouse._common.tasks import Tasks
from pilothouse._server.grpc_server import join_address
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse.v1.tool_relay_pb2 import RelayQuestion, RelayReply
from pilothouse.v1.tools_pb2 import ToolsReply, ToolsRequest
from pilothouse.v1.worker_pb2 import AttachRequest, WorkerReply, WorkerRequest
from pilothouse.v1.worker_pb2_grpc import WorkerServiceStub

log = logging.getLogger(__name__)
Request = TypeVar("Request", bound=WorkerRequest | ToolsRequest | RelayQuestion)
Reply = TypeVar("Reply", bound=WorkerReply | ToolsReply | RelayReply)

WORKER_HEADER = "pilothouse-worker"
_RESOLVE_EVERY_SECONDS = 5
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Peer(Generic[Request, Reply]):
    """How to talk to one kind of service."""

    name: str
    targets: Sequence[str]
    key: str
    worker_id: str
    # Given a channel, the stub's streaming method.
    method: Callable[[grpc.aio.Channel], Any]
    pack: Callable[[list[Request]], Any]
    # Gets what the peer sends unasked, and the address that it came from.
    on_notice: Callable[[Reply, str], None] = lambda notice, address: None
    # For a peer that answers at once: after this many seconds of silence, another replica is asked.
    patience: float | None = None


class LinkDown(Exception):
    """The stream broke or stalled. The request may or may not have been carried out."""


class _Link(Generic[Request, Reply]):
    def __init__(self) -> None:
        self.outgoing: Outgoing[Request] = Outgoing()
        self.waiting: dict[int, asyncio.Future[Reply]] = {}
        # Checks in a row that found requests waiting, with nothing received in between.
        self.silent_checks = 0

    @property
    def stalled(self) -> bool:
        return self.silent_checks > 1

    async def ask(self, request_id: int, request: Request) -> Reply:
        request.id = request_id
        answer = self.waiting[request_id] = asyncio.get_running_loop().create_future()
        self.outgoing.put(request)
        try:
            reply: Reply = await answer
        finally:
            del self.waiting[request_id]
        return reply

    def give_up(self) -> None:
        for answer in self.waiting.values():
            if not answer.done():
                answer.set_exception(LinkDown())


class Links(Generic[Request, Reply]):
    def __init__(self, peer: Peer[Request, Reply]) -> None:
        self._peer: Peer[Request, Reply] = peer
        self._up: dict[str, _Link[Request, Reply]] = {}
        self._any_up = asyncio.Event()
        self._ids = (number % 2**31 + 1 for number in itertools.count())
        self._tasks = Tasks()
        # Grows whenever a stream opens, since the peer may have restarted with another config.
        self.generation = 0

    def start(self) -> None:
        for target in self._peer.targets:
            is_local = target.startswith(LOCAL_PREFIX)
            self._tasks.spawn(self._keep_open(target, "") if is_local else self._follow_name(target))
        if self._peer.patience:
            self._tasks.spawn(self._leave_stalled_links(self._peer.patience))

    async def close(self) -> None:
        await self._tasks.cancel()

    @property
    def connected(self) -> bool:
        return bool(self._up)

    @property
    def addresses(self) -> list[str]:
        """Of the replicas that are connected, and have not stalled."""
        return [address for address, link in self._up.items() if not link.stalled]

    async def ask(self, address: str, request: Request) -> Reply:
        """Asks one replica, once. Raises LinkDown."""
        if (link := self._up.get(address)) is None:
            raise LinkDown
        return await link.ask(next(self._ids), request)

    def tell(self, address: str, request: Request) -> None:
        """Sends one replica a request that gets no reply, unless its stream has ended."""
        if link := self._up.get(address):
            link.outgoing.put(request)

    def nudge(self) -> None:
        for link in self._up.values():
            link.outgoing.nudge()

    async def call(
        self, request: Request, prefer: str = "", on_break: Callable[[], None] | None = None
    ) -> Reply:
        """Repeats the request until some replica answers it. Raises Refused unless the answer is yes."""
        while True:
            while not self._up:
                await self._any_up.wait()
            try:
                reply = await self._choose(prefer).ask(next(self._ids), request)
            except LinkDown:
                if on_break:
                    on_break()
                continue
            if not reply.HasField("refusal"):
                return reply
            refused = Refused.from_proto(reply.refusal)
            if not refused.retryable:
                raise refused
            prefer = ""
            await asyncio.sleep(_RETRY_SECONDS)

    async def ask_all(self, make: Callable[[], Request]) -> None:
        """Returns once each replica has answered a request, with whatever answer, or has gone."""

        async def ask(address: str) -> None:
            with contextlib.suppress(LinkDown):
                await self.ask(address, make())

        await asyncio.gather(*map(ask, self._up))

    def _choose(self, prefer: str) -> _Link[Request, Reply]:
        if (preferred := self._up.get(prefer)) and not preferred.stalled:
            return preferred
        links = list(self._up.values())
        return random.choice([link for link in links if not link.stalled] or links)

    async def _leave_stalled_links(self, patience: float) -> None:
        """Keepalive takes longer than a lease to end the stream of a replica that is paused or cut off."""
        while True:
            await asyncio.sleep(patience)
            links = self._up.values()
            for link in links:
                link.silent_checks += bool(link.waiting)
            if not all(link.stalled for link in links):
                for link in links:
                    if link.stalled:
                        link.give_up()

    async def _follow_name(self, target: str) -> None:
        """Keeps a stream to each address that the name has."""
        host, _, port = target.rpartition(":")
        streams: dict[str, asyncio.Task[None]] = {}
        while True:
            try:
                found = await asyncio.get_running_loop().getaddrinfo(
                    host.strip("[]"), int(port), type=socket.SOCK_STREAM
                )
            except OSError as error:
                log.warning("waiting for the %s service: cannot resolve %s: %s", self._peer.name, host, error)
            else:
                addresses = {join_address(str(info[4][0]), int(port)) for info in found}
                for address in addresses - streams.keys():
                    streams[address] = self._tasks.spawn(self._keep_open(address, host))
                # A replica that is draining leaves the name first, and its stream is still of use.
                for address in streams.keys() - addresses - self._up.keys():
                    streams.pop(address).cancel()
            await asyncio.sleep(_RESOLVE_EVERY_SECONDS if streams else 1)

    async def _keep_open(self, address: str, host: str) -> None:
        reported = ""
        async with open_channel(address, named=host) as channel:
            while True:
                generation = self.generation
                try:
                    await self._stream(channel, address)
                except grpc.aio.AioRpcError as error:
                    refused = from_rpc_error(error, address)
                    problem = (
                        f"nothing answers at {address}"
                        if refused.retryable and not tls_fault(error)
                        else f"{address}: {refused}"
                    )
                    if problem != reported or generation != self.generation:
                        log.warning("waiting for the %s service: %s", self._peer.name, problem)
                    reported = problem
                await asyncio.sleep(_RETRY_SECONDS)

    async def _stream(self, channel: grpc.aio.Channel, address: str) -> None:
        peer = self._peer
        link: _Link[Request, Reply] = _Link()
        call = peer.method(channel)(metadata=(*bearer(peer.key), (WORKER_HEADER, peer.worker_id)))

        async def write() -> None:
            async for items in link.outgoing.frames():
                await call.write(peer.pack(items))

        writer = None
        try:
            async for frame in call:
                if writer is None:
                    writer = asyncio.create_task(write())
                    self._up[address] = link
                    self._any_up.set()
                    self.generation += 1
                link.silent_checks = 0
                for reply in frame.items:
                    if not reply.id:
                        peer.on_notice(reply, address)
                    elif (answer := link.waiting.get(reply.id)) and not answer.done():
                        answer.set_result(reply)
        finally:
            self._up.pop(address, None)
            if not self._up:
                self._any_up.clear()
            link.give_up()
            call.cancel()
            if writer:
                writer.cancel()
                await asyncio.gather(writer, return_exceptions=True)


SessionLinks = Links[WorkerRequest, WorkerReply]

# A holder renews this often within a lease, so that one lost heartbeat costs nothing.
HEARTBEATS_PER_LEASE = 4


def session_links(
    config: Config,
    key: str,
    worker_id: str,
    on_notice: Callable[[WorkerReply, str], None],
    free_slots: Callable[[], int] = lambda: 0,
) -> SessionLinks:
    return Links(
        Peer(
            name="session",
            targets=config.cluster.session,
            key=key,
            worker_id=worker_id,
            method=lambda channel: WorkerServiceStub(channel).Attach,
            pack=lambda items: AttachRequest(items=items, free_slots=free_slots()),
            on_notice=on_notice,
            # Leaves a heartbeat that met a stalled replica time to reach another.
            patience=config.runtime.lease / HEARTBEATS_PER_LEASE / 2,
        )
    )
