"""gRPC for clients and services alike: channels, refusals as statuses, and packing messages into frames."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import grpc
from google.protobuf.any_pb2 import Any
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status

from pilothouse._common.limits import PAGE_BYTES
from pilothouse._common.tls import Tls
from pilothouse.errors import Refused, one_line, unavailable
from pilothouse.v1 import errors_pb2 as pb

Item = TypeVar("Item", bound=Message)
Frame = TypeVar("Frame")

MAX_MESSAGE_BYTES = 16 * 1024 * 1024

COMMON_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


# Starts the address of a server that has no port, and that only its own process can call.
LOCAL_PREFIX = "in-process/"
# By address, what opens a channel to each of those.
local_channels: dict[str, Callable[[], grpc.aio.Channel]] = {}

# By the address of each server in this process: how to call it, and how it calls other processes.
_hosted: dict[str, tuple[Tls | None, Tls | None]] = {}


@contextmanager
def hosting(address: str, to_itself: Tls | None, to_peers: Tls | None) -> Iterator[None]:
    """While it lasts, `open_channel` uses this server's TLS, so that no service has to pass it on."""
    _hosted[address] = (to_itself, to_peers)
    try:
        yield
    finally:
        _hosted.pop(address, None)


def open_channel(address: str, *, round_robin: bool = False, named: str = "") -> grpc.aio.Channel:
    """From one service to another. `named` is the host that `address` was resolved from."""
    if address in _hosted:
        tls = _hosted[address][0]
    else:
        tls = next((to_peers for _, to_peers in reversed(_hosted.values())), None)
    return dial(address, tls, round_robin=round_robin, named=named)


def dial(address: str, tls: Tls | None, *, round_robin: bool = False, named: str = "") -> grpc.aio.Channel:
    if address.startswith(LOCAL_PREFIX):
        if address not in local_channels:
            raise unavailable(f"no server in this process has the address {address}", "start it first")
        return local_channels[address]()
    options = [
        *COMMON_OPTIONS,
        ("grpc.lb_policy_name", "round_robin" if round_robin else "pick_first"),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        # A proxy that is set for model providers must not get traffic between services.
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if tls is None:
        return grpc.aio.insecure_channel(address, options)
    if name := (tls.server_name or named).strip("[]"):
        options.append(("grpc.default_authority", f"[{name}]" if ":" in name else name))
    return grpc.aio.secure_channel(address, tls.credentials, options)


def bearer(key: str) -> tuple[tuple[str, str]]:
    return (("authorization", f"Bearer {key}"),)


_DETAILS_KEY = "grpc-status-details-bin"
_KEPT_BYTES = 250
_TLS_FAULTS = {
    "hostname verification": "its certificate is for another name",
    "certificate_verify_failed": "its certificate is out of date, or from an authority that is not trusted",
    "wrong_version_number": "it does not speak TLS",
}

STATUS_CODES = {
    pb.REFUSAL_REASON_BAD_KEY: grpc.StatusCode.UNAUTHENTICATED,
    pb.REFUSAL_REASON_INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    pb.REFUSAL_REASON_TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    pb.REFUSAL_REASON_UNKNOWN_AGENT: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_SESSION: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_TURN: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_REQUEST: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_INPUT: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_DELIVERY: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_NOTE: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_UNKNOWN_SCHEDULE: grpc.StatusCode.NOT_FOUND,
    pb.REFUSAL_REASON_CANNOT_RUN: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_OVER_BUDGET: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_KEY_CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
    pb.REFUSAL_REASON_NAME_TAKEN: grpc.StatusCode.ALREADY_EXISTS,
    pb.REFUSAL_REASON_WRONG_STATUS: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_STALE_RUN: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_ACTIONS_PENDING: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_WRONG_ANSWER: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_BODY_RUNNING: grpc.StatusCode.FAILED_PRECONDITION,
    pb.REFUSAL_REASON_INBOX_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.REFUSAL_REASON_OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.REFUSAL_REASON_RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.REFUSAL_REASON_FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    pb.REFUSAL_REASON_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    pb.REFUSAL_REASON_INTERNAL: grpc.StatusCode.INTERNAL,
}


def to_status(refused: Refused) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes]]]:
    """The arguments of `context.abort`."""
    refused = Refused(refused.reason, _shortened(refused.message), _shortened(refused.way_out))
    code = STATUS_CODES[refused.reason]
    detail = Any()
    detail.Pack(refused.to_proto())
    status = Status(code=code.value[0], message=str(refused), details=[detail])
    return code, str(refused), ((_DETAILS_KEY, status.SerializeToString()),)


def _shortened(text: str) -> str:
    """Trailers stop at 8 KiB and can take five bytes for each of these, which may quote the caller."""
    data = text.encode(errors="replace")
    if len(data) > 2 * _KEPT_BYTES:
        data = data[:_KEPT_BYTES] + b"..." + data[-_KEPT_BYTES:]
    return data.decode(errors="ignore")


def tls_fault(error: grpc.aio.AioRpcError) -> str:
    """What gRPC's account of a connection that failed says of TLS. Empty if nothing."""
    details = str(error.details()).lower() if error.code() is grpc.StatusCode.UNAVAILABLE else ""
    return next((fault for sign, fault in _TLS_FAULTS.items() if sign in details), "")


def from_rpc_error(error: grpc.aio.AioRpcError, address: str) -> Refused:
    """The server's refusal, or one that describes a failure of the transport."""
    packed = (error.trailing_metadata() or grpc.aio.Metadata()).get(_DETAILS_KEY)
    refusal = pb.Refusal()
    if isinstance(packed, bytes) and any(item.Unpack(refusal) for item in Status.FromString(packed).details):
        return Refused.from_proto(refusal)
    if fault := tls_fault(error):
        return unavailable(f"TLS with {address} failed: {fault}", "check the TLS settings of both sides")
    match error.code():
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED | grpc.StatusCode.DEADLINE_EXCEEDED:
            return unavailable(
                f"no server answers at {address}",
                "check the address, or start `pilothouse up`; for TLS, set the PILOTHOUSE_TLS variables",
            )
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Refused(pb.REFUSAL_REASON_TOO_LARGE, str(error.details()), "send less")
        case grpc.StatusCode.UNIMPLEMENTED:
            return Refused(pb.REFUSAL_REASON_INVALID, f"{address} is another service", "check the address")
    return Refused(
        pb.REFUSAL_REASON_INTERNAL, str(error.details() or one_line(error)), "see the server's log"
    )


def pages(items: Iterable[Item], limit: int = PAGE_BYTES) -> Iterator[list[Item]]:
    """Splits items into lists of at most `limit` bytes. A larger item has a list to itself."""
    page: list[Item] = []
    size = 0
    for item in items:
        # With the tag and length that go before it.
        item_size = item.ByteSize() + 5
        if page and size + item_size > limit:
            yield page
            page, size = [], 0
        page.append(item)
        size += item_size
    if page:
        yield page


class Outgoing(Generic[Item]):
    """The sending half of a stream. There is no timer: items gather while the last frame is written."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._wake = asyncio.Event()
        self.is_closed = False

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._wake.set()

    def nudge(self) -> None:
        """Sends a frame even if it has no items."""
        self._wake.set()

    def close(self) -> None:
        self.is_closed = True
        self._wake.set()

    async def frames(self) -> AsyncIterator[list[Item]]:
        """Starts with an empty frame, which tells the peer that the stream is open."""
        yield []
        while self._items or not self.is_closed:
            await self._wake.wait()
            self._wake.clear()
            items, self._items = self._items, []
            # To measure an item is to serialize it.
            for page in pages(items) if len(items) > 1 else [items]:
                yield page


async def serve_stream(
    incoming: AsyncIterator[Frame], receive: Callable[[Frame], None], outgoing: Outgoing[Item]
) -> AsyncGenerator[list[Item], None]:
    """A server's side of a stream: receives in the background, and yields what is to be sent."""

    async def read() -> None:
        try:
            async for frame in incoming:
                receive(frame)
        finally:
            outgoing.close()

    reader = asyncio.create_task(read())
    try:
        async for items in outgoing.frames():
            yield items
        if reader.done():
            reader.result()
    finally:
        reader.cancel()
