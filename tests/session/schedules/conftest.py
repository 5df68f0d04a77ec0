"""Schedules are due on the hour, and the tests set the clock to a quarter past."""

import time
from datetime import UTC, datetime

import pytest

from pilothouse._log.events import enum_word
from pilothouse.v1.schedules_pb2 import FiringOutcome
from tests.support.servers import free_port

HOUR_MS = 3_600_000
HOURLY = "0 * * * *"


class Office:
    """Session replicas, and a clock that runs on from where it is put. With no runner, turns stay queued."""

    def __init__(self, rig, monkeypatch):
        self.rig, self.client, self.replicas = rig, rig.client, []
        self._real, self._offset_ns = time.time_ns, 0
        self._zero_ms = (self._real() // 10**6 // HOUR_MS + 1) * HOUR_MS
        monkeypatch.setattr(time, "time_ns", lambda: self._real() + self._offset_ns)
        self.set_clock(0.25)

    def set_clock(self, hour):
        self._offset_ns = int(self._zero_ms + hour * HOUR_MS) * 10**6 - self._real()

    def hour_of(self, stamp):
        return (stamp.ToMilliseconds() - self._zero_ms) / HOUR_MS

    def daily(self, hour):
        """A cron expression."""
        return f"0 {datetime.fromtimestamp(self._zero_ms // 1000 + hour * 3600, UTC).hour} * * *"

    async def start(self, **config):
        """One more replica. The client talks to the first."""
        self.rig.configure(**config)
        self.replicas.append(await self.rig.run("session", port=free_port() if self.replicas else None))
        await self.sweep()

    async def stop(self):
        while self.replicas:
            await self.replicas.pop().stop()

    async def sweep(self):
        for replica in self.replicas:
            await replica.service.sweep()

    async def at(self, *hours):
        for hour in hours:
            self.set_clock(hour)
            await self.sweep()

    async def history(self, name="report", client=None):
        """Oldest first: the outcome and the hour, or the first and last hours."""
        firings = (await (client or self.client).get_schedule(name)).firings
        return [
            (
                enum_word(FiringOutcome, each.outcome),
                *(self.hour_of(stamp) for stamp in (each.due_time, each.last_due_time) if stamp.seconds),
            )
            for each in reversed(firings)
        ]

    async def last(self, name="report"):
        return (await self.client.get_schedule(name)).firings[0]

    async def fired(self):
        """From the logs: the hour and the text of each request."""
        splices = [
            splice.accepted
            async for session in self.client.list_sessions()
            for splice in await self.rig.logged(session.session_id, "inbox/spliced")
        ]
        return sorted((self.hour_of(each.trigger.due_time), each.text) for each in splices if each.text)

    async def hours(self):
        return [hour for hour, _ in await self.fired()]


@pytest.fixture
def office(rig, monkeypatch):
    return Office(rig, monkeypatch)
