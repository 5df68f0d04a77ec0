"""A run stores what its request brings, then follows the turn until it ends or waits."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Container, Sequence
from contextlib import aclosing, suppress

from pilothouse._http.conversation.changes import (
    Ask,
    Change,
    Completed,
    Ending,
    Failed,
    ModelWait,
    Stopped,
    Waiting,
)
from pilothouse._http.conversation.messages import ChatRequest, is_question
from pilothouse._http.conversation.stored import StoredMessages, seq_in_id
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.conversation.view import View
from pilothouse._log.events import FINAL, HELD, add_usage, usage_in, wait_in
from pilothouse._log.transcript import PartialTranscript
from pilothouse._server.request_checks import check_documents, check_fields
from pilothouse.errors import Refused, unavailable
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import Event

Stream = AsyncGenerator[Change, None]

_RESUME_ADVICE = "send the same request again, which resumes the turn, or send a new message"
_RESTORED = "the conversation is paused until the application has looked at it"


class Run:
    """Open the thread, call `store` or `join`, and then read `changes`."""

    def __init__(
        self, thread: Thread, request: ChatRequest, *, hides_unchecked: bool = False, catches_up: bool = False
    ) -> None:
        """Both options always hold for an end user.

        With `hides_unchecked`, a call is not sent until it has been dispatched. With `catches_up`, every
        turn that has gone on since the client's last answer is sent, whoever asked for it.
        """
        self._catches_up = catches_up
        self.turn_id = ""
        self._hides_unchecked = hides_unchecked
        self._thread = thread
        self._request = request
        self._only_reads = request.only_reads
        self._supersedes = not request.only_reads
        self._turns_read: set[str] = set()
        self._began_after = 0
        self._opening: tuple[View, api.GetSnapshotResponse] | None = None

    async def store(self, *, turn_id: str = "", since: int = 0, replaces: int = 0) -> None:
        """Call it before anything is sent, so that a disconnect cannot cut the request in half.

        With `turn_id` it stores only answers, and follows that turn from after the seq `since`. With
        `replaces`, the seq of the message's latest version, it stores a new version even if an earlier one
        was the same.
        """
        request, message = self._request, None if turn_id else self._request.message
        before = await self._thread.status()
        stored = await StoredMessages.look_up(self._thread, request.messages)
        entry = stored.find(message) if message else None
        self._began_after = before.watermark
        if turn_id:
            entry = api.QueuedInput(turn_id=turn_id)
        if message and not (entry and entry.input_seq > replaces):
            from_user = self._thread.for_end_user
            commands = stored.commands(request, message, from_user=from_user, replaces=replaces)
            try:
                await self._send_answers(before)
            except Refused as refused:
                # The client resends an answer that cannot be taken, and that must not bar its new message.
                if refused.retryable or refused.reason == errors_pb2.REFUSAL_REASON_RATE_LIMITED:
                    raise
            # The notes of a message that is refused must not be left for the next one.
            await asyncio.to_thread(check_fields, commands[-1])
            if commands[1:] and (request.tools or request.answer_schema):
                await check_documents(commands[-1], (await self._thread.caller()).tenant)
            for command in commands:
                await self._thread.send(command)
            entry = (await StoredMessages.look_up(self._thread, [message])).find(message)
        else:
            await self._send_answers(before)
        if self._only_reads:
            snapshot = await self._thread.snapshot()
            self.turn_id = [snapshot.session.turn_id, *snapshot.session.queued_turn_ids][-1]
            turns = {each.turn_id for each in snapshot.entries}
            self._opening = self._view(snapshot, turns, 0, range(2**32)), snapshot
            return
        self.turn_id = entry.turn_id if entry else (await self._thread.status()).session.turn_id
        turns, since = {self.turn_id}, since if entry else before.watermark
        self._turns_read = set(turns)
        if entry and entry.input_seq > before.watermark:
            since = before.watermark
            has_answers = any(each.role in ("assistant", "reasoning", "tool") for each in request.messages)
            # The turn before it may have more to say: the rest of a cut answer, or how its calls ended.
            if has_answers or before.session.turn_status not in FINAL:
                turns.add(before.session.turn_id)
            # The client may have retracted text of the last turn that it followed.
            if has_answers and (followed := stored.latest_of(reversed(request.messages))):
                self._turns_read.add(followed.turn_id)
            self._turns_read |= turns
        elif self._had_failed(before) and not (await self._thread.status()).actions:
            await self._thread.send(api.ResumeRequest(turn_id=self.turn_id))
        if missed := await self._missed_turns(stored, before):
            turns |= missed
            self._turns_read |= missed
            since = min(since, self._last_seen())
        snapshot, covered = await self._thread.snapshot_of(self._turns_read)
        self._opening = self._view(snapshot, turns, since, covered), snapshot

    async def join(
        self, turn_id: str, since: int = 0, *, also: Collection[str] = (), counted_after: int = 0
    ) -> None:
        """In place of `store`: follows a turn from after the seq `since`, and cancels none before it.

        It `also` shows these turns. Usage is counted after `since`, or after a later seq.
        """
        turns = {turn_id, *also}
        self.turn_id, self._turns_read, self._began_after = turn_id, set(turns), max(since, counted_after)
        self._only_reads = self._supersedes = False
        snapshot, covered = await self._thread.snapshot_of(self._turns_read)
        self._opening = self._view(snapshot, turns, since, covered), snapshot

    async def so_far(self, turn_id: str, snapshot: api.GetSnapshotResponse) -> list[Change]:
        """A turn as the snapshot has it. The last change is an Ending only if the turn is over or held."""
        self.turn_id, session = turn_id, snapshot.session
        view = self._view(snapshot, {turn_id}, 0, ())
        changes = list(view.show(snapshot.entries))
        if ending := self._ending(snapshot.entries):
            return [*changes, ending]
        if session.turn_id == turn_id and _is_held(snapshot):
            return [*changes, *await self._held(view, snapshot)]
        return changes

    async def changes(self) -> Stream:
        """The last is an Ending, unless it raises Refused."""
        if not (self._opening and self.turn_id):
            yield Completed()
            return
        view, snapshot = self._opening
        counts_usage = not (self._only_reads or self._thread.for_end_user)
        try:
            async with aclosing(self._follow(view, snapshot)) as changes:
                async for change in changes:
                    if isinstance(change, Ending) and counts_usage:
                        # The outcome matters more than its count.
                        with suppress(Refused):
                            change.usage = await usage_of(self._thread.events(self._began_after), view.turns)
                    yield change
        except Refused:
            for change in view.client.close():
                yield change
            raise

    def _view(
        self, snapshot: api.GetSnapshotResponse, turns: set[str], since: int, covered: Container[int]
    ) -> View:
        hides_unchecked = self._hides_unchecked or self._thread.for_end_user
        return View(self._request.messages, snapshot, turns, since, covered, hides_unchecked=hides_unchecked)

    async def _missed_turns(self, stored: StoredMessages, before: api.GetSnapshotResponse) -> set[str]:
        """Those that went on after the client's last run had ended, as they do when a supervisor answers."""
        followed = stored.latest_of(reversed(self._request.messages))
        wants_all, last_seen = self._catches_up or self._thread.for_end_user, self._last_seen()
        if not (followed and last_seen) or (followed.turn_id == before.session.turn_id and not wants_all):
            return set()
        return {
            event.turn_id
            async for event in self._thread.events(last_seen)
            if event.turn_id and (wants_all or _is_unasked(event.inbox_spliced.accepted))
        }

    def _last_seen(self) -> int:
        """The seq of the latest answer that the client has. It is 0 if the client renames them."""
        return max(
            (seq_in_id(self._thread.session_id, each.id) for each in self._request.messages), default=0
        )

    async def _snapshot(self) -> api.GetSnapshotResponse:
        if self._only_reads:
            return await self._thread.snapshot()
        return (await self._thread.snapshot_of(self._turns_read))[0]

    def _had_failed(self, before: api.GetSnapshotResponse) -> bool:
        return (before.session.turn_id, before.session.turn_status) == (self.turn_id, ev.TURN_STATUS_FAILED)

    async def _send_answers(self, snapshot: api.GetSnapshotResponse) -> bool:
        """Reads every answer before it sends any. False if there was none."""
        commands = list(self._request.answers(snapshot, from_user=self._thread.for_end_user))
        for command in commands:
            await self._thread.send(command)
        return bool(commands)

    async def _follow(self, view: View, snapshot: api.GetSnapshotResponse) -> Stream:
        tried: Sequence[api.PendingAction] = ()
        while True:
            session, entries = snapshot.session, snapshot.entries
            for change in view.show(entries):
                yield change
            if ending := self._ending(entries):
                yield ending
                return
            if not _is_held(snapshot):
                if session.HasField("wait"):
                    yield ModelWait(session.wait)
                done = set(view.release(entries))
                transcript = PartialTranscript((e for e in entries if e.seq not in done), snapshot.watermark)
                async with aclosing(self._until_stopped(view, transcript)) as changes:
                    async for change in changes:
                        yield change
                if ending := self._ending(transcript.entries):
                    yield ending
                    return
            elif session.turn_id != self.turn_id and self._supersedes and not self._of_others(snapshot):
                reason = f"superseded by {self.turn_id}"
                await self._thread.send(api.CancelRequest(turn_id=session.turn_id, reason=reason))
            # A client may have sent a result before its call came up.
            elif snapshot.actions != tried and await self._send_answers(snapshot):
                tried = snapshot.actions
            else:
                for change in await self._held(view, snapshot):
                    yield change
                return
            snapshot = await self._snapshot()

    async def _until_stopped(self, view: View, transcript: PartialTranscript) -> Stream:
        """Until the run's turn ends, or any turn is held."""
        async with aclosing(self._thread.watch(transcript.watermark)) as batches:
            async for batch in batches:
                for logged in batch:
                    transcript.apply(logged)
                for change in view.show(transcript.entries):
                    yield change
                for wait in filter(None, map(wait_in, batch)):
                    yield ModelWait(wait)
                if any(
                    e.HasField("turn_hold") or (e.HasField("turn_end") and e.turn_id == self.turn_id)
                    for e in batch
                ):
                    return
                transcript.forget(view.release(transcript.entries))
        raise unavailable("the session service ended the stream")

    def _ending(self, entries: Sequence[api.Entry]) -> Ending | None:
        entry = next((e for e in entries if e.turn_id == self.turn_id and e.HasField("end")), None)
        if entry is None:
            return None
        end, seq = entry.end, entry.seq
        if end.status == ev.TURN_STATUS_REJECTED:
            message = f"the message was rejected{end.reason and ': '}{end.reason}; send another"
            return Failed("TURN_STATUS_REJECTED", message, end=end, seq=seq)
        if end.status == ev.TURN_STATUS_CANCELLED:
            return Stopped(end=end, seq=seq)
        return Completed(end.answer_cut, end=end, seq=seq)

    def _of_others(self, snapshot: api.GetSnapshotResponse) -> list[api.PendingAction]:
        """The actions that are not this caller's to answer."""
        return [each for each in snapshot.actions if self._thread.for_end_user and not each.for_user]

    async def _held(self, view: View, snapshot: api.GetSnapshotResponse) -> list[Change]:
        others, seq = self._of_others(snapshot), snapshot.watermark
        own = [each for each in snapshot.actions if each not in others]
        calls = [each for each in own if each.kind == api.ACTION_KIND_EXTERNAL and not is_question(each)]
        asks = [await self._ask(each, snapshot.session) for each in own if each not in calls]
        if asks and not others:
            return [Waiting(asks, own=own, seq=seq)]
        if calls or others:
            of_children = [each for each in calls if self._is_of_a_child(each)]
            return [
                *view.show(snapshot.entries, [each.call_id for each in calls]),
                *view.show_calls_of_children(of_children),
                Waiting(asks, [] if asks else calls, others, own, seq=seq),
            ]
        held_turn_id = snapshot.session.turn_id
        if not any(entry.turn_id == held_turn_id for entry in snapshot.entries):
            snapshot, _ = await self._thread.snapshot_of({held_turn_id})
        hold = next(entry.hold for entry in reversed(snapshot.entries) if entry.HasField("hold"))
        if hold.status == ev.TURN_STATUS_FAILED:
            way_out = "send a message" if self._only_reads else _RESUME_ADVICE
            message = f"{hold.failure.message.rstrip('.') or 'The turn failed'}. To go on, {way_out}."
            return [Failed(ev.FailureKind.Name(hold.failure.kind), message, seq=seq)]
        if hold.source == ev.STOP_SOURCE_RESTORE:
            return [Failed(ev.StopSource.Name(hold.source), hold.reason or _RESTORED, seq=seq)]
        return [Stopped(seq=seq)]

    async def _ask(self, action: api.PendingAction, session: api.Session) -> Ask:
        parent_calls = (
            c.call_id for c in session.children for each in c.actions if each.request_id == action.request_id
        )
        names_agent = self._is_of_a_child(action) and not self._thread.for_end_user
        agent = await self._thread.agent_of(action.session_id) if names_agent else ""
        return Ask(action, next(parent_calls, action.call_id), agent)

    def _is_of_a_child(self, action: api.PendingAction) -> bool:
        return action.session_id not in ("", self._thread.session_id)


def _is_held(snapshot: api.GetSnapshotResponse) -> bool:
    status = snapshot.session.turn_status
    # A child that was answered directly has yet to tell its parent.
    lags = status == ev.TURN_STATUS_SUSPENDED and not snapshot.actions
    return status in HELD and not lags


def _is_unasked(sent: ev.Input) -> bool:
    """No client asked for its turn, so none has followed it."""
    return sent.HasField("approval") or sent.HasField("trigger")


async def usage_of(events: AsyncIterable[Event], turns: Collection[str]) -> dict[str, ev.Usage]:
    """One entry a model. It has no name if the events begin after the one that names it."""
    counts: defaultdict[str, ev.Usage] = defaultdict(ev.Usage)
    model = side_model = ""
    async for event in events:
        if event.turn_id not in turns:
            continue
        match event.WhichOneof("body"):
            case "request_header":
                model = event.request_header.provider_model
            case "llm_request":
                side_model = event.llm_request.provider_model
            case "compaction_start":
                side_model = event.compaction_start.provider_model
        if usage := usage_in(event):
            add_usage(counts[side_model or model], usage)
        if event.WhichOneof("body") in ("compaction_end", "llm_answer", "run_end"):
            side_model = ""
    return {name: used for name, used in counts.items() if used.ListFields()}
