"""The hints by which replicas tell each other how far each session's log has come.

A hint only saves waiting for the next poll, so one may be lost. They travel over NATS or PostgreSQL.
"""

import abc
import asyncio
import itertools
import json
from collections.abc import Callable

from pilothouse._common.clock import steady_ms, wait_for_event

_ALONE_AFTER_MS = 10_000
# PostgreSQL takes 8,000 bytes in a notification.
_HINTS_PER_MESSAGE = 100


class Hints(abc.ABC):
    """Each replica says now and then that it is there. One that has heard from no other sends no hints."""

    def __init__(self, on_hint: Callable[[str, int], None], *, linger: float, greet_every: float) -> None:
        self._on_hint = on_hint
        self._linger = linger
        self._greet_every = greet_every
        self._unsent: dict[str, int] = {}
        self._wake = asyncio.Event()
        self._heard_ms = -_ALONE_AFTER_MS

    @abc.abstractmethod
    async def _send(self, message: str) -> None:
        """To every other replica. It drops the message if it cannot."""

    def announce(self, session_id: str, seq: int) -> None:
        if not self._is_alone():
            self._unsent[session_id] = seq
            self._wake.set()

    async def announce_forever(self) -> None:
        while True:
            await wait_for_event(self._wake, self._greet_every)
            await asyncio.sleep(self._linger)
            await self.flush()

    async def flush(self) -> None:
        """With no hints to send, it sends a greeting."""
        self._wake.clear()
        hints, self._unsent = iter(self._unsent.items()), {}
        group = list(itertools.islice(hints, _HINTS_PER_MESSAGE))
        await self._send(json.dumps(group))
        while group := list(itertools.islice(hints, _HINTS_PER_MESSAGE)):
            await self._send(json.dumps(group))

    def _is_alone(self) -> bool:
        return steady_ms() - self._heard_ms > _ALONE_AFTER_MS

    def _hear(self, message: str | bytes) -> None:
        if self._is_alone():
            # The sender may not know of this replica yet.
            self._wake.set()
        self._heard_ms = steady_ms()
        for session_id, seq in json.loads(message):
            self._on_hint(session_id, seq)
