"""The NATS connection, and the hints that replicas send each other over it."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from pilothouse.clock import now_ms, wait_for_event
from pilothouse.errors import ConfigError, one_line
from pilothouse_session.store.reads import in_groups

log = logging.getLogger(__name__)

HINTS_SUBJECT = "pilothouse.hints"
_HINT_LINGER_SECONDS = 0.01
# Each replica says that it is there this often. One that has heard from no other sends no hints.
_GREETING_SECONDS = 1
_ALONE_AFTER_MS = 10_000
_CLOSE_SECONDS = 1


class Bus:
    def __init__(self, url: str, on_hint: Callable[[str, int], None]) -> None:
        self._servers = [server.strip() for server in url.split(",")]
        if not all(_is_nats_url(server) for server in self._servers):
            raise ConfigError("nats_url is not valid; write it as nats://HOST:4222")
        self._on_hint = on_hint
        self._unsent: dict[str, int] = {}
        self._wake = asyncio.Event()
        self._heard_ms = 0
        self._last_problem = ""
        self.client = Client()

    async def connect_forever(self) -> None:
        """The client reconnects by itself, but some errors from the server close it for good."""
        while True:
            closed = asyncio.Event()

            async def on_closed(closed: asyncio.Event = closed) -> None:
                closed.set()

            self.client = Client()
            try:
                await self.client.connect(
                    self._servers,
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=1,
                    ping_interval=5,
                    no_echo=True,
                    error_cb=self.report,
                    closed_cb=on_closed,
                )
                await self.client.subscribe(HINTS_SUBJECT, cb=self._receive)
                self._wake.set()
                await closed.wait()
            except (nats.errors.Error, OSError) as error:
                await self.report(error)
            await asyncio.sleep(1)

    async def report(self, error: Exception) -> None:
        if (problem := one_line(error)) != self._last_problem:
            log.warning("NATS failed, so events wait in the outbox: %s", problem)
        self._last_problem = problem

    def announce(self, session_id: str, seq: int) -> None:
        if not self._is_alone():
            self._unsent[session_id] = seq
            self._wake.set()

    def _is_alone(self) -> bool:
        return now_ms() - self._heard_ms > _ALONE_AFTER_MS

    async def announce_forever(self) -> None:
        while True:
            await wait_for_event(self._wake, _GREETING_SECONDS)
            await asyncio.sleep(_HINT_LINGER_SECONDS)
            self._wake.clear()
            hints, self._unsent = self._unsent, {}
            if self.client.is_connected:
                with contextlib.suppress(nats.errors.Error, OSError):
                    for group in list(in_groups(hints.items())) or [[]]:
                        await self.client.publish(HINTS_SUBJECT, json.dumps(group).encode())

    async def _receive(self, message: Msg) -> None:
        if self._is_alone():
            # The sender may not know of this replica yet.
            self._wake.set()
        self._heard_ms = now_ms()
        for session_id, seq in json.loads(message.data):
            self._on_hint(session_id, seq)

    async def close(self) -> None:
        if self.client.is_connected or self.client.is_reconnecting:
            # It waits for what is unsent, which a stalled server never takes. A timeout is an OSError.
            with contextlib.suppress(nats.errors.Error, OSError):
                await asyncio.wait_for(self.client.close(), _CLOSE_SECONDS)


def _is_nats_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("nats", "tls") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
