"""A run's view of the log and its writes to it.

What is added is committed as soon as the run waits for anything. So events with no effect between
them share a commit, and nothing stays uncommitted behind a slow hook or tool.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from pilothouse._common.limits import PAGE_BYTES
from pilothouse._log.events import add_usage, seq_before
from pilothouse._log.history import History
from pilothouse._server.links import SessionLinks
from pilothouse.errors import Refused
from pilothouse.model import Message
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_INVALID, REFUSAL_REASON_STALE_RUN

_CHUNK_SECONDS = 0.05
# How long a model request may go on with nothing to log before the session hears what it has used.
_SILENT_ATTEMPT_SECONDS = 0.2


class Journal:
    def __init__(
        self,
        session: SessionLinks,
        address: str,
        session_id: str,
        assignment: wk.Assignment,
        history: History,
        on_refused: Callable[[Refused], None],
    ) -> None:
        self.history = history
        self._session = session
        self._address = address
        self._session_id = session_id
        self._epoch = assignment.epoch
        self._run_id = assignment.run_id
        self._on_refused = on_refused
        self._appends = 0
        self._in_flight: wk.WorkerRequest | None = None
        # Events are built where they are sent from, which saves a copy of each.
        self._next = wk.WorkerRequest(session_id=session_id)
        self._unsent = self._next.append.events
        self._chunks: list[ev.AssistantChunk] = []
        self._attempt_usage: Callable[[], ev.Usage | None] | None = None
        self._usage_is_unreported = False
        # Spent outside any logged request, and in no event yet. It is reported as an attempt's usage is,
        # so that it counts however the run ends.
        self.other_usage = ev.Usage()
        self._attempt_timer: asyncio.Handle | None = None
        self._commit_lock = asyncio.Lock()
        self._timer: asyncio.Handle | None = None
        self._flushes_at_once = False
        self._flushes: set[asyncio.Task[None]] = set()

    def add(self, **body: Any) -> None:
        """Takes one event, as in `add(tool_call=call)`. `history` shows it once it is committed."""
        self._join_chunks()
        self._unsent.add(**body)
        self._flush_now()

    def add_chunk(self, chunk: ev.AssistantChunk, *, first: bool = False) -> None:
        """An answer's first chunk is committed at once, and later ones are joined for a moment."""
        self._chunks.append(chunk)
        if first:
            self._flush_now()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_CHUNK_SECONDS, self._start_flush)

    def track_attempt(self, usage: Callable[[], ev.Usage | None]) -> None:
        """Each append reports a model request's usage so far, since a crash would leave no time to."""
        self._attempt_usage, self._usage_is_unreported = usage, True
        if self._timer is None and self._attempt_timer is None:
            loop = asyncio.get_running_loop()
            self._attempt_timer = loop.call_later(_SILENT_ATTEMPT_SECONDS, self._flush_now)

    def end_attempt(self) -> None:
        self._attempt_usage, self._usage_is_unreported = None, False
        self._cancel_attempt_timer()

    def messages(self) -> list[Message]:
        """The conversation, with what is still on its way to the log."""
        return self.history.messages_after(self._uncommitted())

    def results(self) -> list[ev.ToolResult]:
        """The open step's results, with any that are still on their way to the log."""
        if (step := self.history.step) is None:
            return []
        added = (event.tool_result for event in self._uncommitted() if event.HasField("tool_result"))
        return list(({result.call_id: result for result in added} | step.results).values())

    def _uncommitted(self) -> list[ev.Event]:
        return [*(self._in_flight.append.events if self._in_flight else ()), *self._unsent]

    async def read(self, seq: int) -> ev.Event | None:
        """An earlier event, from the log itself."""
        return _events_in(await self._tail(seq - 1))[0] if 0 < seq <= self.history.seq else None

    async def refresh(self) -> None:
        """Brings `history` up to what others have logged."""
        await self.catch_up(await self._tail(self.history.seq))

    async def _tail(self, after_seq: int) -> wk.WorkerReply:
        tail = wk.WorkerRequest(session_id=self._session_id, read_tail=wk.ReadTail(after_seq=after_seq))
        return await self._session.call(tail, self._address)

    async def commit(
        self,
        *,
        steers: Sequence[ev.Input] = (),
        begin_step: wk.BeginStep | None = None,
        end_run: wk.EndRun | None = None,
    ) -> None:
        """Returns once everything added is stored and `history` has caught up with the log."""
        self._cancel_timer()
        async with self._commit_lock:
            if self._in_flight:
                # Its sender was cancelled, and may or may not have got it stored.
                await self._send(self._in_flight)
            self._join_chunks()
            while (count := _fit_in_one_append(self._unsent)) < len(self._unsent):
                await self._send(self._next_append(count))
            if self._unsent or steers or begin_step or end_run or self._usage_is_unreported:
                request = self._next_append(len(self._unsent))
                if steers:
                    request.append.steers.extend(steers)
                if begin_step:
                    request.append.begin_step.CopyFrom(begin_step)
                elif end_run:
                    request.append.end_run.CopyFrom(end_run)
                await self._send(request)

    def _next_append(self, count: int) -> wk.WorkerRequest:
        request, events = self._next, self._unsent
        self._next = wk.WorkerRequest(session_id=self._session_id)
        self._unsent = self._next.append.events
        if count < len(events):
            self._unsent.extend(events[count:])
            del events[count:]
        self._appends += 1
        request.append.epoch, request.append.number = self._epoch, self._appends
        if self._attempt_usage and (usage := self._attempt_usage()):
            request.append.attempt_usage.CopyFrom(usage)
        add_usage(request.append.attempt_usage, self.other_usage)
        self._usage_is_unreported = False
        return request

    async def _send(self, request: wk.WorkerRequest) -> None:
        self._in_flight = request
        try:
            await self.catch_up(await self._session.call(request, self._address))
        except Refused:
            self._in_flight = None
            raise
        self._in_flight = None

    async def begin(self, assignment: wk.WorkerReply) -> None:
        """Catches up with the log. A cached history may end in events that a restore has lost."""
        if self.history.seq < assignment.last_seq:
            try:
                await self.catch_up(assignment)
                return
            except Refused as refused:
                if refused.reason != REFUSAL_REASON_INVALID:
                    raise
        self.history = History()
        await self.catch_up(assignment)

    async def catch_up(self, reply: wk.WorkerReply) -> None:
        """Folds the events in a reply, and reads any that it left out. Refused if they end this run."""
        history, last_seq = self.history, reply.last_seq
        while True:
            for event in _events_in(reply):
                if seq_before(event) == history.seq:
                    history.apply(event)
            if history.seq >= last_seq:
                break
            reply = await self._tail(history.seq)
        if history.run_id != self._run_id:
            raise Refused(REFUSAL_REASON_STALE_RUN, "this run has ended", "stop working on it")

    async def renew(self) -> None:
        request = wk.WorkerRequest(session_id=self._session_id, renew_run=wk.RenewRun(epoch=self._epoch))
        await self._session.call(request, self._address)

    def close(self) -> None:
        self._cancel_timer()
        for flush in self._flushes:
            flush.cancel()

    def _join_chunks(self) -> None:
        if chunks := self._chunks:
            text, reasoning = "".join(c.text for c in chunks), "".join(c.reasoning for c in chunks)
            self._unsent.add(assistant_chunk=ev.AssistantChunk(text=text, reasoning=reasoning))
            self._chunks = []

    def _flush_now(self) -> None:
        if not self._flushes_at_once:
            self._cancel_timer()
            self._timer, self._flushes_at_once = asyncio.get_running_loop().call_soon(self._start_flush), True

    def _cancel_attempt_timer(self) -> None:
        if self._attempt_timer:
            self._attempt_timer.cancel()
            self._attempt_timer = None

    def _cancel_timer(self) -> None:
        self._cancel_attempt_timer()
        if self._timer:
            self._timer.cancel()
            self._timer, self._flushes_at_once = None, False

    def _start_flush(self) -> None:
        self._timer, self._flushes_at_once = None, False
        # While the session service is away, flushes must not pile up.
        if len(self._flushes) < 2:
            flush = asyncio.create_task(self._flush())
            self._flushes.add(flush)
            flush.add_done_callback(self._flushes.discard)
        else:
            self._timer = asyncio.get_running_loop().call_later(_CHUNK_SECONDS, self._start_flush)

    async def _flush(self) -> None:
        try:
            await self.commit()
        except Refused as refused:
            self._on_refused(refused)


def _events_in(reply: wk.WorkerReply) -> Sequence[ev.Event]:
    return ev.EventBatch.FromString(reply.batch).events


def _fit_in_one_append(events: Sequence[ev.Event]) -> int:
    """How many of them fit, as many pile up while the session service is away. Calls stay with an answer."""
    size = 0
    for count in range(1, len(events)):
        size += events[count - 1].ByteSize()
        if size > PAGE_BYTES and not events[count].HasField("tool_call"):
            return count
    return len(events)
