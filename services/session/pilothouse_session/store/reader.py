"""Reads a session's state and events, and waits for them to change.

A method that takes an id also takes the caller's tenant, or None from a worker, which serves them all.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from pilothouse._common.channels import pages
from pilothouse._common.limits import KIB, MAX_ANSWER_BYTES
from pilothouse._common.text import clip
from pilothouse._log.events import HELD
from pilothouse._server.database import Database
from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.worker_pb2 import GuardContext, Owner
from pilothouse_session.core import queries, restores, views
from pilothouse_session.core.refusals import TurnNotLive, unknown_session
from pilothouse_session.store import reads
from pilothouse_session.store.batcher import stopping
from pilothouse_session.store.committer import Commit, Committer
from pilothouse_session.store.pending import logged_events, read_pending
from pilothouse_session.v1.state_pb2 import State

# A watcher that falls further behind reads from the store, so it costs a run nothing.
_KEPT_COMMITS = 32

_GUARD_MESSAGE_BYTES = 2 * KIB
_NO_SLOT = contextlib.nullcontext()


class Reader:
    def __init__(self, database: Database, subscriptions: Subscriptions, committer: Committer) -> None:
        self._database = database
        self._subscriptions = subscriptions
        self._committer = committer

    async def state(self, tenant: str | None, session_id: str) -> State:
        state = await self._database.read(reads.find, tenant, "id", session_id)
        if state is None:
            raise unknown_session(session_id)
        return state

    async def owner(self, session_id: str) -> Owner:
        state = self._committer.cached(session_id) or await self.state(None, session_id)
        return Owner(
            tenant=queries.tenant(state),
            agent=state.agent,
            parent=queries.bounds(state),
            user=state.user,
            metadata=state.metadata,
        )

    async def events(self, tenant: str | None, session_id: str, after: int) -> tuple[list[ev.Event], int]:
        """One page, and the end of the log."""
        state = await self.state(tenant, session_id)
        restores.check_cursor(state, after, self._committer.generation)
        last_seq = state.seq
        events = await reads.events_after(self._database, session_id, after) if after < last_seq else []
        return events, max(last_seq, events[-1].seq if events else 0)

    async def watch(
        self, tenant: str, session_id: str, after: int
    ) -> AsyncGenerator[Sequence[ev.Event], None]:
        with self._subscriptions.subscribe(session_id) as subscription:
            subscription.seq = after
            behind = True
            while True:
                while behind:
                    events, last_seq = await self.events(tenant, session_id, subscription.seq)
                    if subscription.seq > last_seq:
                        raise invalid(f"the log ends at {last_seq}, before {after}", "watch from a seq in it")
                    if events:
                        subscription.seq = events[-1].seq
                        yield events
                    behind = subscription.seq < last_seq
                commits = await subscription.changes()
                events = []
                for commit in commits:
                    if commit.events and commit.before.seq == subscription.seq:
                        events += commit.events
                        subscription.seq = commit.state.seq
                behind = not commits or subscription.seq < commits[-1].state.seq
                for page in pages(events):
                    yield page

    async def turn(self, state: State, turn_id: str, recent: Sequence[ev.Event] = ()) -> api.Turn:
        """`recent` saves a read when it has the turn's answer."""
        found = views.live_turn(state, turn_id)
        if found is None and turn_id and turn_id == state.ended_turn.turn_id:
            found = state.ended_turn
        if found is None and turn_id.isprintable():
            found = await self._database.read(reads.ended_turn, state.session_id, turn_id)
        if found is None:
            raise TurnNotLive(turn_id)
        turn = api.Turn(session_id=state.session_id)
        turn.MergeFrom(found)
        if turn.status == ev.TURN_STATUS_COMPLETED and turn.answer_seq:
            seqs = list(turn.answer_part_seqs) or [turn.answer_seq]
            parts = [event for event in recent if event.seq in seqs]
            if len(parts) != len(seqs):
                parts = await self.events_at(state, seqs)
            turn.answer = clip("\n\n".join(part.assistant_message.text for part in parts), MAX_ANSWER_BYTES)
        return turn

    async def await_turn(
        self, tenant: str, request: api.AwaitRequest, slot: AbstractContextManager[None] = _NO_SLOT
    ) -> api.Turn:
        def stopped(state: State) -> bool:
            turn = views.live_turn(state, request.turn_id)
            return turn is None or (
                not request.until_final and (turn.status in HELD or bool(turn.held_turn_id))
            )

        state, recent = await self.until(
            tenant, request.session_id, stopped, request.timeout_ms / 1000 or None, slot
        )
        return await self.turn(state, request.turn_id, recent)

    async def until(
        self,
        tenant: str,
        session_id: str,
        reached: Callable[[State], bool],
        seconds: float | None,
        slot: AbstractContextManager[None] = _NO_SLOT,
    ) -> tuple[State, Sequence[ev.Event]]:
        """The first state that satisfies `reached` and its commit's events, or the state at the timeout.

        `slot` is taken only if there is something to wait for.
        """
        with self._subscriptions.subscribe(session_id, reached) as subscription:
            # A cached state may be stale, so it is trusted only to say "not yet".
            state = self._committer.cached(session_id)
            if state is None or queries.tenant(state) != tenant or reached(state):
                state = await self.state(tenant, session_id)
                if reached(state):
                    return state, ()
            subscription.seq = state.seq
            with slot, contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    return await self._next_state(tenant, session_id, subscription, reached)
        return await self.state(tenant, session_id), ()

    async def _next_state(
        self, tenant: str, session_id: str, subscription: Subscription, reached: Callable[[State], bool]
    ) -> tuple[State, Sequence[ev.Event]]:
        while True:
            commits = await subscription.changes()
            seen = [(commit.state, commit.events) for commit in commits] or [
                (await self.state(tenant, session_id), ())
            ]
            for state, events in seen:
                if state.seq > subscription.seq:
                    subscription.seq = state.seq
                    if reached(state):
                        return state, events

    async def pending(self, state: State) -> list[api.PendingAction]:
        return await read_pending(self._database, state)

    async def guard_context(self, session_id: str, call_id: str) -> GuardContext:
        state = await self.state(None, session_id)
        accepted = await self.events_at(state, list(state.user_seqs))
        parked = queries.find_parked(state, call_id)
        call = parked.call if parked else queries.find_call(state, call_id)
        return GuardContext(
            user_messages=[
                clip(event.inbox_spliced.accepted.text, _GUARD_MESSAGE_BYTES) for event in accepted
            ],
            verdict=call.guard_verdict if call else "",
            dispatched=bool(call and call.HasField("dispatch")),
        )

    async def client_tool(self, session_id: str, name: str) -> ev.ToolSchema | None:
        state = await self.state(None, session_id)
        if not state.turn.input_seq:
            return None
        [event] = await self.events_at(state, [state.turn.input_seq])
        return next((tool for tool in event.inbox_spliced.accepted.client_tools if tool.name == name), None)

    async def events_at(self, state: State, seqs: list[int]) -> list[ev.Event]:
        return await logged_events(self._database, state, seqs)


class Subscriptions:
    """Wakes whoever watches a session. It only hints: a watcher fills any gap from the store."""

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
