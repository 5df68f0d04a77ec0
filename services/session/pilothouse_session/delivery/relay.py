"""Publishes committed events from the outbox to JetStream, at least once. One replica relays at a time.

The same NATS connection carries the hints by which replicas tell each other of their commits.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import logging
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import StreamConfig
from nats.js.errors import NoStreamResponseError, NotFoundError

from pilothouse._common.channels import pages
from pilothouse._common.clock import now_ms, wait_for_event
from pilothouse._common.ids import mint
from pilothouse._common.limits import MIB
from pilothouse._common.retry import backoff
from pilothouse._common.tasks import Tasks
from pilothouse._server.database import Database
from pilothouse._server.nats_client import (
    NATS_ERRORS,
    STREAM,
    SUBJECT_PREFIX,
    SUBJECTS,
    NatsClient,
    NatsSettings,
)
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse.v1.events_pb2 import EventBatch
from pilothouse_session.delivery.hints import Hints
from pilothouse_session.store import deletion, outbox
from pilothouse_session.store.committer import Commit
from pilothouse_session.store.outbox import RelayLease, Unrelayed

log = logging.getLogger(__name__)

HINTS_SUBJECT = "pilothouse.hints"

_KEEP_SECONDS = 7 * 86400
_LEASE_MS = 5000
_FIRST_RETRY_SECONDS = 1
_LONGEST_RETRY_SECONDS = 30
# It waits for a pause in the commits, but only so many times. A session's commits then share a message.
_PAUSE_SECONDS = 0.05
_MOST_WAITS = 10
_MOST_RECENT_BYTES = 8 * MIB

T = TypeVar("T")

ACK_SECONDS = 2
# The limits count headers, and passing the server's closes the connection. The tenant fits here too.
_HEADER_BYTES = 512


@dataclass(frozen=True, slots=True)
class _Connected:
    client: Client
    jetstream: JetStreamContext


class Relay:
    def __init__(self, database: Database, bus: Bus, on_purge_due: Callable[[], None]) -> None:
        self._on_purge_due = on_purge_due
        self._database = database
        self._bus = bus
        self._owner = mint("relay")
        self._wake = asyncio.Event()
        self._leading = False
        self._lease = RelayLease(database, self._owner, _LEASE_MS)
        self._connected: _Connected | None = None
        self._publisher = Publisher(bus.client)
        # Its limits as they were last read.
        self._stream: StreamConfig | None = None
        self._refused = _RefusedSessions()
        # The tenants of sessions that may have been deleted while their messages were on the way.
        self._in_doubt: dict[str, str] = {}
        # This replica's commits since the outbox was last read.
        self._recent: dict[tuple[str, int], bytes] = {}
        self._recent_bytes = 0

    def on_commit(self, commit: Commit) -> None:
        if self._leading and self._recent_bytes < _MOST_RECENT_BYTES:
            self._recent[commit.state.session_id, commit.state.seq] = commit.batch
            self._recent_bytes += len(commit.batch)
        self._wake.set()

    def _forget_recent(self) -> None:
        self._recent, self._recent_bytes = {}, 0

    def wake(self) -> None:
        self._wake.set()

    async def relay_forever(self) -> None:
        while True:
            self._wake.clear()
            if not (relayed := await self._relay_some()):
                self._forget_recent()
                await wait_for_event(self._wake, 1)
            if not outbox.is_full_page(relayed):
                await self._linger()

    async def _linger(self) -> None:
        for _ in range(_MOST_WAITS):
            self._wake.clear()
            await asyncio.sleep(_PAUSE_SECONDS)
            if not self._wake.is_set():
                return

    async def finish(self) -> None:
        """Relays what it can in a moment, and lets another replica take over at once."""
        last = Tasks()
        last.spawn(self._relay_the_rest())
        await last.wait(ACK_SECONDS)
        await last.cancel()
        if self._leading:
            with contextlib.suppress(Refused):
                await self._database.write(outbox.release_lease, self._owner)

    async def _relay_the_rest(self) -> None:
        while await self._relay_some():
            pass

    async def _relay_some(self) -> Sequence[Unrelayed]:
        """Returns what was offered to the stream."""
        try:
            if not self._bus.client.is_connected:
                return ()
            await self._clear_doubts()
            if not await self._lead():
                return ()
            await self._jetstream()
            rows = await outbox.unrelayed(self._database, self._recent, self._refused.not_due())
            self._forget_recent()
            if rows:
                self._in_doubt = {row.session_id: row.tenant for row in rows}
                taken = await self._publish(rows)
                is_marked = await self._database.write(outbox.mark_relayed, taken) if taken else False
                if is_marked and len(taken) == len(rows):
                    self._in_doubt = {}
            return rows
        except Refused:
            return ()
        except NATS_ERRORS as error:
            self._connected = None
            await self._bus.report(error)
            return ()

    async def _clear_doubts(self) -> None:
        if self._in_doubt:
            # The server then has whatever an earlier attempt left in a buffer.
            await in_time((await self._jetstream()).stream_info(STREAM))
            await self._database.write(deletion.purge_again_if_deleted, self._in_doubt, now_ms())
            self._in_doubt = {}
            self._on_purge_due()

    async def purge(self, session_id: str) -> bool:
        """Whether the stream is now without the session's messages. Any replica may do this."""
        if not self._bus.client.is_connected:
            return False
        try:
            jetstream = await self._jetstream()
            return await in_time(jetstream.purge_stream(STREAM, subject=SUBJECT_PREFIX + session_id))
        except NATS_ERRORS as error:
            self._connected = None
            await self._bus.report(error)
            return False

    async def _lead(self) -> bool:
        self._leading = await self._lease.hold()
        return self._leading

    async def _jetstream(self) -> JetStreamContext:
        client = self._bus.client
        if self._connected is None or self._connected.client is not client:
            jetstream = client.jetstream(timeout=ACK_SECONDS)
            try:
                # A stream that exists keeps the settings that its operator gave it.
                await jetstream.stream_info(STREAM)
            except NotFoundError:
                await jetstream.add_stream(name=STREAM, subjects=[SUBJECTS], max_age=_KEEP_SECONDS)
            self._connected = _Connected(client, jetstream)
        return self._connected.jetstream

    async def _publish(self, rows: Sequence[Unrelayed]) -> Sequence[Unrelayed]:
        """Returns the rows that the stream took whole."""
        if self._publisher.client is not self._bus.client:
            self._publisher = Publisher(self._bus.client)
        limit = self._publisher.size_limit(self._stream) if self._stream else 0
        if any(len(row.events) > limit for row in rows):
            # No event is left out for a limit that has since been raised.
            limit = await self._read_size_limit()
        outcome = await self._publisher.publish(rows, limit)
        # Under a limit that was just lowered, the next pass cuts them smaller.
        if not (outcome.refused and await self._read_size_limit() < limit):
            self._refused.update(outcome)
        return [row for row in rows if row.last_seq <= outcome.taken.get(row.session_id, 0)]

    async def _read_size_limit(self) -> int:
        self._stream = (await in_time((await self._jetstream()).stream_info(STREAM))).config
        return self._publisher.size_limit(self._stream)


class _RefusedSessions:
    """The sessions whose next message the stream refused. Each waits longer after each refusal."""

    def __init__(self) -> None:
        # When each is due, and how often it has been refused.
        self._waits: dict[str, tuple[float, int]] = {}
        self._warn_at = 0.0

    def update(self, outcome: PublishResult) -> None:
        now = time.monotonic()
        for session_id in outcome.taken:
            self._waits.pop(session_id, None)
        for session_id, reason in outcome.refused.items():
            _, refusals = self._waits.get(session_id, (0, 0))
            seconds = backoff(refusals, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
            self._waits[session_id] = (now + seconds, refusals + 1)
            if now >= self._warn_at:
                self._warn_at = now + _LONGEST_RETRY_SECONDS
                log.warning(
                    "the stream %s refused the events of %s, which wait in the outbox: %s; "
                    "raise that limit of the stream, or make room in it",
                    *(STREAM, session_id, reason),
                )

    def not_due(self) -> list[str]:
        now = time.monotonic()
        # One that is long overdue was deleted, or relayed by another replica.
        self._waits = {
            key: wait for key, wait in self._waits.items() if now < wait[0] + _LONGEST_RETRY_SECONDS
        }
        return [session_id for session_id, (due, _) in self._waits.items() if now < due]


# Turning commits into messages, and finding out which of them the stream took.


@dataclass(slots=True)
class PublishResult:
    """By session: the last seq that the stream took, and why it refused the next message."""

    taken: dict[str, int] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)


class Publisher:
    """Not nats-py's `publish_async`, which drops a refusal, so that it looks like a server that is away."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._inbox = ""
        self._numbers = itertools.count()
        self._awaited: dict[str, asyncio.Future[Msg]] = {}

    def size_limit(self, stream: StreamConfig) -> int:
        """For the events in one message. A stream's limit that is not set is -1."""
        limits = (self.client.max_payload, stream.max_msg_size, stream.max_bytes)
        return min(limit for limit in limits if limit and limit > 0) - _HEADER_BYTES

    async def publish(self, rows: Sequence[Unrelayed], limit: int) -> PublishResult:
        """A session's next message waits until its last is taken, so that a refusal leaves no gap."""
        queues: defaultdict[str, deque[Unrelayed]] = defaultdict(deque)
        for message in messages(rows, limit):
            queues[message.session_id].append(message)
        outcome = PublishResult()
        while queues:
            firsts = [queue.popleft() for queue in queues.values()]
            for message, refusal in zip(firsts, await self._send(firsts), strict=True):
                if refusal:
                    outcome.refused[message.session_id] = refusal
                else:
                    outcome.taken[message.session_id] = message.last_seq
                if refusal or not queues[message.session_id]:
                    del queues[message.session_id]
        return outcome

    async def _send(self, sending: Sequence[Unrelayed]) -> list[str]:
        """Each message gets its own time, so that a backlog on a slow line still gets through."""
        if not self._inbox:
            inbox = self.client.new_inbox()
            await in_time(self.client.subscribe(f"{inbox}.*", cb=self._receive))
            self._inbox = inbox
        acks: dict[str, asyncio.Future[Msg]] = {}
        try:
            for message in sending:
                reply = f"{self._inbox}.{next(self._numbers)}"
                acks[reply] = self._awaited[reply] = asyncio.Future()
                headers = {"Nats-Msg-Id": f"{message.session_id}:{message.first_seq}-{message.last_seq}"}
                subject = SUBJECT_PREFIX + message.session_id
                batch = message.events + EventBatch(tenant=message.tenant).SerializeToString()
                await in_time(self.client.publish(subject, batch, reply, headers))
            return [_refusal(ack.result() if ack.done() else await in_time(ack)) for ack in acks.values()]
        finally:
            for reply in acks:
                self._awaited.pop(reply, None)

    async def _receive(self, reply: Msg) -> None:
        if (ack := self._awaited.pop(reply.subject, None)) and not ack.done():
            ack.set_result(reply)


def _refusal(reply: Msg) -> str:
    """Empty if the stream took the message."""
    try:
        error = json.loads(reply.data).get("error")
    except ValueError:
        # The server's "no responders" has no body.
        raise NoStreamResponseError from None
    return str(error.get("description") or error) if error else ""


async def in_time(work: Awaitable[T]) -> T:
    """A write to a stalled server would wait for ever, and nats-py swallows any cancellation during it."""
    async with asyncio.timeout(ACK_SECONDS):
        result = await work
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
    return result


def messages(rows: Sequence[Unrelayed], limit: int) -> Iterator[Unrelayed]:
    """Joins each session's commits into as few messages as the payload limit allows."""
    run: list[Unrelayed] = []
    size = 0
    for row in (piece for whole in rows for piece in _split(whole, limit)):
        if run and (run[0].session_id != row.session_id or size + len(row.events) > limit):
            yield _joined(run)
            run, size = [], 0
        run.append(row)
        size += len(row.events)
    if run:
        yield _joined(run)


def _joined(run: Sequence[Unrelayed]) -> Unrelayed:
    return run[-1]._replace(first_seq=run[0].first_seq, events=b"".join(row.events for row in run))


def _split(row: Unrelayed, limit: int) -> Iterator[Unrelayed]:
    if len(row.events) <= limit:
        yield row
        return
    for page in pages(EventBatch.FromString(row.events).events, limit):
        batch = EventBatch(events=page)
        if batch.ByteSize() > limit:
            batch = EventBatch(omitted_seqs=[page[0].seq])
        yield row._replace(first_seq=page[0].seq, last_seq=page[-1].seq, events=batch.SerializeToString())


class Bus(Hints):
    """The NATS connection, and the hints that replicas send each other over it."""

    def __init__(self, url: str, on_hint: Callable[[str, int], None], config: Config | None = None) -> None:
        super().__init__(on_hint, linger=0.01, greet_every=1)
        self._settings = NatsSettings(url, config or Config())
        self._last_problem = ""
        self.client = NatsClient(self._settings)

    async def connect_forever(self) -> None:
        """The client reconnects by itself, but some errors from the server close it for good."""
        while True:
            closed = asyncio.Event()

            async def on_closed(closed: asyncio.Event = closed) -> None:
                closed.set()

            self.client = NatsClient(self._settings)
            try:
                await self.client.open(
                    self.report,
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=1,
                    no_echo=True,
                    closed_cb=on_closed,
                )
                await self.client.subscribe(HINTS_SUBJECT, cb=self._receive)
                self._wake.set()
                await closed.wait()
            except NATS_ERRORS as error:
                await self.report(error)
            await asyncio.sleep(1)

    async def report(self, error: Exception) -> None:
        if (problem := self._settings.explain(error)) != self._last_problem:
            log.warning("NATS failed, so events wait in the outbox: %s", problem)
        self._last_problem = problem

    async def _send(self, message: str) -> None:
        if self.client.is_connected:
            with contextlib.suppress(*NATS_ERRORS):
                await self.client.publish(HINTS_SUBJECT, message.encode())

    async def _receive(self, message: Msg) -> None:
        self._hear(message.data)

    async def close(self) -> None:
        await self.client.close_soon()
