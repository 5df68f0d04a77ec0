"""Wakes whoever watches a session. It only hints: a watcher fills any gap from the store."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pilothouse_session.batcher import stopping
from pilothouse_session.plans import Commit
from pilothouse_session.v1.state_pb2 import State

# A watcher that falls further behind reads from the store, so it costs a run nothing.
_KEPT_COMMITS = 32


class Subscription:
    def __init__(self, wanted: Callable[[State], bool] | None) -> None:
        self._wanted = wanted
        self._commits: deque[Commit] = deque(maxlen=_KEPT_COMMITS)
        self._wake = asyncio.Event()
        self._closed = False
        self._hinted = False
        # The latest seq that this watcher has dealt with.
        self.seq = 0

    async def changes(self) -> list[Commit]:
        """Waits for a change. Returns this replica's commits since the last call, or none: see the store."""
        if not self._closed:
            await self._wake.wait()
        if self._closed and not self._commits:
            raise stopping()
        commits = list(self._commits)
        self._commits.clear()
        # A hint that came with commits is for the next call.
        if not (commits and self._hinted):
            self._hinted = False
            self._wake.clear()
        return commits


class Hub:
    def __init__(self) -> None:
        self._watched: dict[str, set[Subscription]] = {}
        self._closed = False

    @contextmanager
    def subscribe(
        self, session_id: str, wanted: Callable[[State], bool] | None = None
    ) -> Iterator[Subscription]:
        """With `wanted`, it is not woken for this replica's commits that leave another kind of state."""
        if self._closed:
            raise stopping()
        subscription = Subscription(wanted)
        watchers = self._watched.setdefault(session_id, set())
        watchers.add(subscription)
        try:
            yield subscription
        finally:
            watchers.remove(subscription)
            if not watchers:
                del self._watched[session_id]

    @property
    def watched(self) -> list[str]:
        return list(self._watched)

    def publish(self, commit: Commit) -> None:
        for subscription in self._watched.get(commit.state.session_id, ()):
            if subscription._wanted is None or subscription._wanted(commit.state):
                subscription._commits.append(commit)
                subscription._wake.set()
            elif not subscription._wake.is_set() and subscription.seq == commit.before.seq:
                subscription.seq = commit.state.seq

    def hint(self, session_id: str, seq: int | None) -> None:
        """The log has reached `seq` elsewhere. None means that the session is gone."""
        for subscription in self._watched.get(session_id, ()):
            if seq is None or seq > subscription.seq:
                subscription._hinted = True
                subscription._wake.set()

    def close(self) -> None:
        self._closed = True
        for watchers in self._watched.values():
            for subscription in watchers:
                subscription._closed = True
                subscription._wake.set()
