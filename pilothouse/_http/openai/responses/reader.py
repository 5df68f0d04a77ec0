"""Reads a response out of its session's log, with the caller's own key."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Self

from pilothouse._http.conversation.thread import Thread
from pilothouse._http.openai.errors import ApiError
from pilothouse._http.openai.responses.calls import OpenCalls
from pilothouse._http.openai.responses.ids import ResponseId, place_of
from pilothouse._http.openai.responses.items import Json
from pilothouse._http.openai.responses.output import Output
from pilothouse._log.events import seq_before
from pilothouse.errors import Refused, unavailable
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

_FIRST_WINDOW = 64
# Events folded before other work on the loop gets its turn.
_SLICE = 200


class NotFound(ApiError):
    def __init__(self, kind: str, name: str, param: str | None = None) -> None:
        message = f"there is no {kind} {name[:80]!r}"
        way_out = "check the id; it may also have been deleted, or made with store=false"
        super().__init__(404, message, way_out, code=f"{kind}_not_found", param=param)


async def session_of(thread: Thread, id_or_name: str) -> api.Session | None:
    try:
        found: api.GetSessionResponse = await thread.call(api.GetSessionRequest(session_id=id_or_name))
    except Refused as refused:
        if refused.reason != errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION:
            raise
        return None
    return found.session


def is_from_client(event: ev.Event) -> bool:
    """Whether it accepts a request that a client sent, and not a timer or the session itself."""
    sent = event.inbox_spliced.accepted
    by_session = sent.plugin or sent.goal_round or sent.compacts or sent.HasField("trigger")
    return sent.kind == ev.INPUT_KIND_REQUEST and not by_session


async def look_back(thread: Thread, seq: int, until: Callable[[ev.Event], bool]) -> list[ev.Event]:
    """The events up to `seq`, from the latest one that is wanted, or else from the first."""
    found: list[ev.Event] = []
    window = _FIRST_WINDOW
    while seq:
        try:
            events = await _between(thread, max(0, seq - window), seq)
        except Refused as refused:
            # The window began among the seqs that a restore has left out.
            if refused.reason != errors_pb2.REFUSAL_REASON_INVALID:
                raise
            events = await _between(thread, 0, seq)
        for event in reversed(events):
            found.append(event)
            if until(event):
                return found[::-1]
        seq, window = seq_before(events[0]) if events else 0, window * 4
    return found[::-1]


async def _between(thread: Thread, after: int, last: int) -> list[ev.Event]:
    found = []
    async with aclosing(thread.events(after)) as events:
        async for event in events:
            if event.seq <= last:
                found.append(event)
            if event.seq >= last:
                break
    return found


class Reader:
    def __init__(self, thread: Thread, session: api.Session, output: Output) -> None:
        self.thread = thread
        self.session = session
        self.output = output
        self._seq = output.ref.after

    @classmethod
    async def open(cls, thread: Thread, ref: ResponseId) -> Self | None:
        """It has read nothing of the response itself yet."""
        session = await session_of(thread, ref.session_id)
        if not session or not ref.input_seq or max(ref.input_seq, ref.after) > session.last_seq:
            return None
        thread = thread.beside(ref.session_id)
        requests = await _between(thread, ref.input_seq - 1, ref.input_seq)
        if not requests or requests[0].inbox_spliced.accepted.kind != ev.INPUT_KIND_REQUEST:
            return None
        for_end_user = bool((await thread.caller()).user)
        reader = cls(thread, session, Output(ref, requests[0], session.agent, for_end_user=for_end_user))
        earlier = await look_back(
            thread, ref.after, lambda e: e.HasField("step_start") or e.HasField("turn_start")
        )
        await reader._fold(earlier)
        return reader

    @classmethod
    async def stored(
        cls, thread: Thread, name: str, param: str | None = None, *, or_hidden: bool = False
    ) -> Self:
        """One that was made with `store=false` is hidden, but it is in the log like any other."""
        ref = ResponseId.parse(name)
        reader = await cls.open(thread, ref) if ref and (ref.store or or_hidden) else None
        if not reader:
            await thread.caller()
            raise NotFound("response", name, param)
        # A response that goes on with a turn begins where that was held, and only once the log has gone on.
        if reader.output.ref.continues and not (
            reader.output.open.hold and reader.session.last_seq > reader.output.ref.after
        ):
            raise NotFound("response", name, param)
        return reader

    @classmethod
    async def around(cls, thread: Thread, session_id: str, seq: int, *, approves: bool) -> Self | None:
        """The rest of the response that this event is in, as far as the log goes."""
        session = await session_of(thread, session_id)
        if not session or not 0 < seq <= session.last_seq:
            return None
        thread = thread.beside(session_id)
        turn_ids = {event.turn_id for event in await _between(thread, seq - 1, seq)}

        def begins_it(event: ev.Event) -> bool:
            return event.turn_id in turn_ids and event.inbox_spliced.accepted.kind == ev.INPUT_KIND_REQUEST

        if not (events := await look_back(thread, seq, begins_it)):
            return None
        # A later request may wait behind that turn.
        request = next((each for each in reversed(events) if is_from_client(each)), events[0])
        reader = await cls.open(thread, ResponseId(session_id, request.seq, seq - 1, approves=approves))
        return await reader.caught_up() if reader else None

    @classmethod
    async def of_item(cls, thread: Thread, item: str, *, approves: bool) -> Self | None:
        """The rest of the response that gave an item."""
        place = place_of(item)
        first = reader = await cls.around(thread, *place, approves=approves) if place else None
        # A call has the seq at which it was made, and may be given only after an approval.
        while reader and not any(item in (each["id"], each.get("call_id")) for each in reader.output.items):
            if not reader.output.open.hold or not reader.output.end_seq:
                return first
            reader = await cls.open(thread, replace(reader.output.ref, after=reader.output.end_seq))
            reader = await reader.caught_up() if reader else None
        return reader

    async def caught_up(self) -> Self:
        """Reads what the log has of it now."""
        while not self.output.end_seq:
            request = api.ReadEventsRequest(session_id=self.thread.session_id, after_seq=self._seq)
            page = await self.thread.call(request)
            await self._fold(page.events)
            if not page.events or self._seq >= page.last_seq:
                break
        return self

    async def follow(self) -> AsyncGenerator[list[Json], None]:
        """The stream events that it has not read yet, until the response ends."""
        if self.output.end_seq:
            return
        async with aclosing(self.thread.watch(self._seq)) as batches:
            async for batch in batches:
                if sent := await self._fold(batch):
                    yield sent
                if self.output.end_seq:
                    return
        raise unavailable("the session service ended the stream")

    async def finish(self) -> None:
        async for _ in self.follow():
            pass

    async def is_latest(self) -> bool:
        """Whether no client has sent the session a request since."""
        async with aclosing(self.thread.events(self.output.ref.input_seq)) as events:
            async for event in events:
                if is_from_client(event):
                    return False
        return True

    async def still_holds(self) -> bool:
        """Whether it ended at a hold that has lasted until now."""
        held = self.output.open.held_turn_id
        async with aclosing(self.thread.events(self.output.end_seq)) as events:
            async for event in events:
                if not held or (
                    event.turn_id == held and event.WhichOneof("body") in ("turn_resume", "turn_end")
                ):
                    return False
        return bool(held)

    async def _fold(self, events: Sequence[ev.Event]) -> list[Json]:
        sent: list[Json] = []
        for count, event in enumerate(events, 1):
            for action in event.child_report.actions:
                if action.request_id not in self.output.open.of_children:
                    await self._look_up(action)
            sent += self.output.apply(event)
            self._seq = max(self._seq, event.seq)
            if self.output.end_seq:
                break
            if count % _SLICE == 0:
                await asyncio.sleep(0)
        return sent

    async def _look_up(self, action: ev.ChildAction) -> None:
        """In the child's log, which says what was asked also once it has been answered."""
        calls = OpenCalls()
        if not await session_of(self.thread, action.session_id):
            return
        async with aclosing(self.thread.beside(action.session_id).events(0)) as events:
            async for event in events:
                calls.apply(event)
                if found := [each for each in calls.actions if each.request_id == action.request_id]:
                    self.output.open.of_children[action.request_id] = found[0]
                    return
