"""Keeps a process in step with the others on its PostgreSQL store, when each has a runner of its own.

A command may be committed by any of them. The one that has the turn's watchers, run or tools hears of it by
LISTEN and NOTIFY. It also polls, for a notification that was lost, and often where it cannot listen.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable

import sqlalchemy as sa

from pilothouse._common.clock import steady_ms
from pilothouse._common.tasks import Tasks
from pilothouse._server.database import Database
from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_SESSION
from pilothouse_session.core import queries
from pilothouse_session.core.recovery import Repair
from pilothouse_session.delivery.hints import Hints
from pilothouse_session.store import reads
from pilothouse_session.store.committer import Commit, Committer
from pilothouse_session.store.reader import Subscriptions
from pilothouse_session.v1.state_pb2 import State

_POLL_SECONDS, _POLL_SECONDS_UNAIDED = 1, 0.1
# Polling takes at most this share of the time, however many sessions are watched.
_POLL_SHARE = 0.1
# In place of a session's id: some turn waits for a runner.
_ANY_SESSION = ""


class Peers:
    def __init__(
        self,
        database: Database,
        committer: Committer,
        subscriptions: Subscriptions,
        *,
        on_hint: Callable[[str, int], None],
        tell_workers: Callable[[Commit], None],
        on_waiting_turn: Callable[[], None],
    ) -> None:
        self._database = database
        self._committer = committer
        self._subscriptions = subscriptions
        self._on_hint = on_hint
        self._tell_workers = tell_workers
        self._on_waiting_turn = on_waiting_turn
        self._notifications = _Notifications(database, self._on_notification)
        # The sessions whose run or tools are in this process, each with the state that those were told of.
        self._held: dict[str, State] = {}
        self._tasks = Tasks()

    def start(self) -> None:
        self._tasks.spawn(self._notifications.listen_forever())
        self._tasks.spawn(self._notifications.announce_forever())
        self._tasks.spawn(self._poll_forever())

    async def finish(self) -> None:
        """Its last commits handed its turns on, which the others should hear at once."""
        await self._tasks.cancel()
        if self._database.reachable:
            # The cancel may have dropped a hint that was being sent.
            self._notifications.announce(_ANY_SESSION, 0)
            await self._notifications.flush()

    def on_commit(self, commit: Commit) -> None:
        before, state = commit.before, commit.state
        self._catch_up(before)
        if state.turn.run_id and state.epoch != before.epoch:
            self._held[state.session_id] = state
        elif held := self._held.get(state.session_id):
            self._keep_if_held(held, state)
        if state.seq > before.seq:
            self._notifications.announce(state.session_id, state.seq)
            if queries.wants_runner(state):
                self._notifications.announce(_ANY_SESSION, 0)

    def on_hint(self, session_id: str, seq: int) -> None:
        if (held := self._held.get(session_id)) and held.seq < seq:
            self._tasks.spawn(self._refresh(session_id))

    def _on_notification(self, session_id: str, seq: int) -> None:
        if session_id == _ANY_SESSION:
            self._on_waiting_turn()
        else:
            self._on_hint(session_id, seq)

    async def _refresh(self, session_id: str) -> None:
        """Through the committer, so that a commit of this process is never taken for another's."""
        try:
            self._catch_up((await self._committer.submit(session_id, Repair())).commit.state)
        except Refused as refused:
            if refused.reason == REFUSAL_REASON_UNKNOWN_SESSION:
                self._stop_work(session_id)

    def _stop_work(self, session_id: str) -> None:
        """It was deleted, perhaps before this process had heard of the cancel that came first."""
        if held := self._held.pop(session_id, None):
            self._tell_workers(Commit(held, State(session_id=session_id, tenant=held.tenant), ()))

    def _catch_up(self, state: State) -> None:
        """Tells the workers here what other processes have committed, such as an interrupt."""
        if (held := self._held.get(state.session_id)) and held.seq < state.seq:
            self._keep_if_held(held, state)
            self._tell_workers(Commit(held, state, ()))

    def _keep_if_held(self, held: State, state: State) -> None:
        if queries.holds_lease(state, held.epoch) or queries.running_calls(state):
            self._held[state.session_id] = state
        else:
            del self._held[state.session_id]

    async def _poll_forever(self) -> None:
        while True:
            began, is_listening = time.monotonic(), self._notifications.is_listening
            # The sweeper polls for the watchers each second.
            if wanted := {*self._held, *(() if is_listening else self._subscriptions.watched)}:
                with contextlib.suppress(Refused):
                    await self._poll(wanted)
            least = _POLL_SECONDS if is_listening else _POLL_SECONDS_UNAIDED
            await asyncio.sleep(max(least, min(_POLL_SECONDS, (time.monotonic() - began) / _POLL_SHARE)))

    async def _poll(self, session_ids: set[str]) -> None:
        seqs = await self._database.read(reads.last_seqs, session_ids)
        for session_id, seq in seqs.items():
            self._on_hint(session_id, seq)
        for session_id in session_ids - seqs.keys():
            self._stop_work(session_id)


class _Notifications(Hints):
    """They are sent apart from the commits, since PostgreSQL lets one transaction at a time notify."""

    def __init__(self, database: Database, on_hint: Callable[[str, int], None]) -> None:
        super().__init__(on_hint, linger=0.005, greet_every=3)
        self._database = database
        # A process hears its own notifications too.
        self._sender = secrets.token_hex(4)
        # A command's process is gone before any greeting could reach it.
        self._heard_ms = steady_ms()
        self.is_listening = False

    async def listen_forever(self) -> None:
        """Returns only behind a pooler, which passes no notification on."""
        while True:
            with contextlib.suppress(Refused):
                channel = await self._database.read(lambda on: on.scalars(sa.select(_CHANNEL)).one())
                await self._database.listen(channel, self._on_listening, self._receive)
                return
            self.is_listening = False
            await asyncio.sleep(_POLL_SECONDS)

    def _on_listening(self) -> None:
        self.is_listening = True
        self._wake.set()

    def _receive(self, payload: str) -> None:
        sender, _, message = payload.partition(" ")
        # Any user of the database may notify.
        with contextlib.suppress(ValueError, TypeError):
            if sender != self._sender:
                self._hear(message)

    async def _send(self, message: str) -> None:
        notify = sa.select(sa.func.pg_notify(_CHANNEL, f"{self._sender} {message}"))
        with contextlib.suppress(Refused):
            await self._database.write(lambda connection: connection.execute(notify).close())


# Channels belong to the whole database, which may hold several stores.
_CHANNEL = sa.literal_column("'pilothouse_' || 'sessions'::regclass::oid", sa.Text)
