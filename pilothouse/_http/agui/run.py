"""The AG-UI endpoint. A run stores what its request brings, then streams the turn until it ends or waits."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Container, Sequence
from contextlib import aclosing, suppress

from ag_ui import core as ag
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from pilothouse._common.limits import MIB
from pilothouse._http.agui.commands import StoredMessages, answers, interrupt_for, is_question, seq_in_id
from pilothouse._http.agui.thread import Thread
from pilothouse._http.agui.view import View
from pilothouse._http.decoding import parse_object
from pilothouse._http.grpc_client import GrpcClient, bearer_key
from pilothouse._http.streams import Batches, EventStream, Item
from pilothouse._log.events import FINAL, HELD, enum_word, usage_in, wait_in
from pilothouse._log.transcript import PartialTranscript
from pilothouse._server.http_bodies import (
    read_body,
)
from pilothouse._server.request_checks import check_documents, check_fields
from pilothouse.config import HttpConfig
from pilothouse.errors import Refused, invalid, unavailable
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import Event

# A request holds the whole conversation.
MAX_BODY_BYTES = 16 * MIB
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)

Stream = AsyncGenerator[ag.BaseEvent, None]

_RETRY_ADVICE = "send the same request again to go on from here"
_RESUME_ADVICE = "send the same request again, which resumes the turn, or send a new message"
# These are HTTP statuses, as on every other route, and not events of the run.
_HTTP_REFUSALS = (
    errors_pb2.REFUSAL_REASON_BAD_KEY,
    errors_pb2.REFUSAL_REASON_FORBIDDEN,
    errors_pb2.REFUSAL_REASON_RATE_LIMITED,
)
_RESTORED = "the conversation is paused until the application has looked at it"


async def run_agent(client: GrpcClient, config: HttpConfig, json_depth: int, request: Request) -> Response:
    key = bearer_key(request)
    async with client.reporting_bad_key_first(key) as check_key:
        given = await asyncio.to_thread(
            _parse, await read_body(request, MAX_BODY_BYTES, check_key=check_key), json_depth
        )
    run = Run(Thread(client, key), given)
    await run.begin(request.query_params.get("agent", ""))
    return EventStream(_items(run), config)


def _parse(body: bytes, json_depth: int) -> ag.RunAgentInput:
    # JavaScript cuts strings inside a character, and such a message would be resent, and refused, for ever.
    body = _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
    try:
        return ag.RunAgentInput.model_validate(parse_object(body, json_depth))
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid(
            f"the body is not an AG-UI RunAgentInput ({'.'.join(map(str, first['loc']))}: {first['msg']})",
            "correct that field",
        ) from None


async def _items(run: "Run") -> Batches:
    async with aclosing(run.events()) as events:
        async for event in events:
            yield [Item(event.model_dump(mode="json", by_alias=True))]


class Run:
    def __init__(self, thread: Thread, request: ag.RunAgentInput) -> None:
        self._thread = thread
        self._request = request
        self._message = next((m for m in reversed(request.messages) if isinstance(m, ag.UserMessage)), None)
        self._only_reads = not (
            self._message or request.resume or any(m.role == "tool" for m in request.messages)
        )
        self._turn_id = ""
        self._turns_read: set[str] = set()
        self._began_after = 0
        self._refused: Refused | None = None
        self._opening: tuple[View, api.GetSnapshotResponse] | None = None

    async def begin(self, agent: str) -> None:
        """Stores the request before anything is sent, so that a disconnect cannot cut it in half."""
        try:
            if await self._thread.open(self._request.thread_id, agent, create=self._message is not None):
                await self._store_request(await self._thread.status())
        except Refused as refused:
            if refused.reason in _HTTP_REFUSALS:
                raise
            self._refused = refused

    async def events(self) -> Stream:
        request = self._request
        yield ag.RunStartedEvent(
            thread_id=request.thread_id,
            run_id=request.run_id,
            parent_run_id=request.parent_run_id,
            protocol_version=ag.PROTOCOL_VERSION,
        )
        if not (self._opening and self._turn_id):
            yield _error(self._refused) if self._refused else self._finished(ag.RunFinishedSuccessOutcome())
            return
        view, snapshot = self._opening
        counts_usage = not (self._only_reads or self._thread.for_end_user)
        try:
            async with aclosing(self._follow(view, snapshot)) as events:
                async for event in events:
                    if isinstance(event, ag.RunFinishedEvent | ag.RunErrorEvent) and counts_usage:
                        # The outcome matters more than its count.
                        with suppress(Refused):
                            logged = self._thread.events(self._began_after)
                            event.usage = await _usage_of(logged, view.turns) or None
                    yield event
        except Refused as refused:
            for event in view.client.close():
                yield event
            yield _error(refused)

    async def _store_request(self, before: api.GetSnapshotResponse) -> None:
        request, message = self._request, self._message
        stored = await StoredMessages.look_up(self._thread, request.messages)
        entry = stored.find(message) if message else None
        self._began_after = before.watermark
        if message and not entry:
            commands = stored.commands(request, message, from_user=self._thread.for_end_user)
            try:
                await self._send_answers(before)
            except Refused as refused:
                # The client resends an answer that cannot be taken, and that must not bar its new message.
                if refused.retryable or refused.reason == errors_pb2.REFUSAL_REASON_RATE_LIMITED:
                    raise
            # The notes of a message that is refused must not be left for the next one.
            await asyncio.to_thread(check_fields, commands[-1])
            if commands[1:] and request.tools:
                await check_documents(commands[-1], (await self._thread.caller()).tenant)
            for command in commands:
                await self._thread.send(command)
            entry = (await StoredMessages.look_up(self._thread, [message])).find(message)
        else:
            await self._send_answers(before)
        if self._only_reads:
            snapshot = await self._thread.snapshot()
            self._turn_id = [snapshot.session.turn_id, *snapshot.session.queued_turn_ids][-1]
            turns = {each.turn_id for each in snapshot.entries}
            self._opening = self._view(snapshot, turns, 0, range(2**32)), snapshot
            return
        self._turn_id = entry.turn_id if entry else (await self._thread.status()).session.turn_id
        turns, since = {self._turn_id}, 0 if entry else before.watermark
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
            await self._thread.send(api.ResumeRequest(turn_id=self._turn_id))
        if missed := await self._missed_turns(stored, before):
            turns |= missed
            self._turns_read |= missed
            since = min(since, self._last_seen())
        snapshot, covered = await self._thread.snapshot_of(self._turns_read)
        self._opening = self._view(snapshot, turns, since, covered), snapshot

    def _view(
        self, snapshot: api.GetSnapshotResponse, turns: set[str], since: int, covered: Container[int]
    ) -> View:
        hides_unchecked = self._thread.for_end_user
        return View(self._request.messages, snapshot, turns, since, covered, hides_unchecked=hides_unchecked)

    async def _missed_turns(self, stored: StoredMessages, before: api.GetSnapshotResponse) -> set[str]:
        """Those that went on after the client's last run had ended, as they do when a supervisor answers."""
        followed = stored.latest_of(reversed(self._request.messages))
        for_end_user, last_seen = self._thread.for_end_user, self._last_seen()
        if not (followed and last_seen) or (followed.turn_id == before.session.turn_id and not for_end_user):
            return set()
        return {
            event.turn_id
            async for event in self._thread.events(last_seen)
            if event.turn_id and (for_end_user or event.inbox_spliced.accepted.HasField("approval"))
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
        return (before.session.turn_id, before.session.turn_status) == (self._turn_id, ev.TURN_STATUS_FAILED)

    async def _send_answers(self, snapshot: api.GetSnapshotResponse) -> bool:
        """Reads every answer before it sends any. False if there was none."""
        commands = list(answers(self._request, snapshot, from_user=self._thread.for_end_user))
        for command in commands:
            await self._thread.send(command)
        return bool(commands)

    async def _follow(self, view: View, snapshot: api.GetSnapshotResponse) -> Stream:
        tried: Sequence[api.PendingAction] = ()
        while True:
            session, entries = snapshot.session, snapshot.entries
            for event in view.show(entries):
                yield event
            if ending := self._final_event(entries):
                yield ending
                return
            # A child that was answered directly has yet to tell its parent.
            lags = session.turn_status == ev.TURN_STATUS_SUSPENDED and not snapshot.actions
            if session.turn_status not in HELD or lags:
                if session.HasField("wait"):
                    yield _wait_event(session.wait)
                done = set(view.release(entries))
                transcript = PartialTranscript((e for e in entries if e.seq not in done), snapshot.watermark)
                async with aclosing(self._until_stopped(view, transcript)) as events:
                    async for event in events:
                        yield event
                if ending := self._final_event(transcript.entries):
                    yield ending
                    return
            elif session.turn_id != self._turn_id and not (self._only_reads or self._of_others(snapshot)):
                reason = f"superseded by {self._turn_id}"
                await self._thread.send(api.CancelRequest(turn_id=session.turn_id, reason=reason))
            # A client may have sent a result before its call came up.
            elif snapshot.actions != tried and await self._send_answers(snapshot):
                tried = snapshot.actions
            else:
                for event in await self._hold_events(view, snapshot):
                    yield event
                return
            snapshot = await self._snapshot()

    async def _until_stopped(self, view: View, transcript: PartialTranscript) -> Stream:
        """Until the run's turn ends, or any turn is held."""
        async with aclosing(self._thread.watch(transcript.watermark)) as batches:
            async for batch in batches:
                for logged in batch:
                    transcript.apply(logged)
                for event in view.show(transcript.entries):
                    yield event
                for wait in filter(None, map(wait_in, batch)):
                    yield _wait_event(wait)
                if any(
                    e.HasField("turn_hold") or (e.HasField("turn_end") and e.turn_id == self._turn_id)
                    for e in batch
                ):
                    return
                transcript.forget(view.release(transcript.entries))
        raise unavailable("the session service ended the stream")

    def _final_event(self, entries: Sequence[api.Entry]) -> ag.BaseEvent | None:
        end = next((e.end for e in entries if e.turn_id == self._turn_id and e.HasField("end")), None)
        if end is None:
            return None
        if end.status == ev.TURN_STATUS_REJECTED:
            message = f"the message was rejected{end.reason and ': '}{end.reason}; send another"
            return ag.RunErrorEvent(code="TURN_STATUS_REJECTED", message=message)
        if end.status == ev.TURN_STATUS_CANCELLED:
            return self._finished(ag.RunFinishedCancelledOutcome())
        finished = self._finished(ag.RunFinishedSuccessOutcome())
        if end.answer_cut:
            finished.metadata = {"answerCut": enum_word(ev.CutReason, end.answer_cut)}
        return finished

    def _of_others(self, snapshot: api.GetSnapshotResponse) -> list[api.PendingAction]:
        """The actions that are not this caller's to answer."""
        return [each for each in snapshot.actions if self._thread.for_end_user and not each.for_user]

    async def _hold_events(self, view: View, snapshot: api.GetSnapshotResponse) -> list[ag.BaseEvent]:
        if others := self._of_others(snapshot):
            own = [each.call_id for each in snapshot.actions if each.for_user and not is_question(each)]
            outcome: ag.RunFinishedOutcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=own or None)
            if questions := [each for each in snapshot.actions if each.for_user and is_question(each)]:
                asks = [interrupt_for(each, snapshot.session) for each in questions]
                outcome = ag.RunFinishedInterruptOutcome(interrupts=asks)
            return [*view.show(snapshot.entries, own), _waiting_event(others), self._finished(outcome)]
        external = (each for each in snapshot.actions if each.kind == api.ACTION_KIND_EXTERNAL)
        calls = [each.call_id for each in external if not is_question(each)]
        of_children = [
            each for each in snapshot.actions if each.session_id not in ("", self._thread.session_id)
        ]
        agents = {each.session_id: await self._thread.agent_of(each.session_id) for each in of_children}
        if asks := [
            interrupt_for(each, snapshot.session, agents.get(each.session_id, ""))
            for each in snapshot.actions
            if each.call_id not in calls
        ]:
            return [self._finished(ag.RunFinishedInterruptOutcome(interrupts=asks))]
        if calls:
            waiting = self._finished(ag.RunFinishedSuccessOutcome(pending_tool_call_ids=calls))
            return [*view.show(snapshot.entries, calls), *view.show_calls_of_children(of_children), waiting]
        hold = next(entry.hold for entry in reversed(snapshot.entries) if entry.HasField("hold"))
        if hold.status == ev.TURN_STATUS_FAILED:
            way_out = "send a message" if self._only_reads else _RESUME_ADVICE
            message = f"{hold.failure.message.rstrip('.') or 'The turn failed'}. To go on, {way_out}."
            return [ag.RunErrorEvent(code=ev.FailureKind.Name(hold.failure.kind), message=message)]
        if hold.source == ev.STOP_SOURCE_RESTORE:
            return [ag.RunErrorEvent(code=ev.StopSource.Name(hold.source), message=hold.reason or _RESTORED)]
        return [self._finished(ag.RunFinishedCancelledOutcome())]

    def _finished(self, outcome: ag.RunFinishedOutcome) -> ag.RunFinishedEvent:
        request = self._request
        return ag.RunFinishedEvent(thread_id=request.thread_id, run_id=request.run_id, outcome=outcome)


def _wait_event(wait: ev.ModelWait) -> ag.CustomEvent:
    """An end user reads it, so it has the kind of failure and not the provider's words."""
    value = {"reason": enum_word(ev.FailureKind, wait.failure.kind) if wait.HasField("failure") else "queue"}
    if wait.tools:
        value["reason"] = "worker"
    for name, time in (("retryTime", wait.retry_time), ("deadline", wait.deadline)):
        if time.seconds and wait.HasField("failure"):
            value[name] = time.ToJsonString()
    return ag.CustomEvent(name="pilothouse.modelWait", value=value)


def _waiting_event(actions: Sequence[api.PendingAction]) -> ag.CustomEvent:
    """Not an interrupt, which a client must answer or cancel before it can send another message."""
    value = [{"kind": enum_word(api.ActionKind, each.kind), "tool": each.tool} for each in actions]
    return ag.CustomEvent(name="pilothouse.waiting", value=value)


def _error(refused: Refused) -> ag.RunErrorEvent:
    message = f"{refused.message}; {_RETRY_ADVICE}" if refused.retryable else str(refused)
    return ag.RunErrorEvent(code=errors_pb2.RefusalReason.Name(refused.reason), message=message)


async def _usage_of(events: AsyncIterable[Event], turns: Collection[str]) -> list[ag.TokenUsage]:
    """One entry a model. It has no name if the events begin after the one that names it."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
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
            counts[side_model or model].update({field.name: count for field, count in usage.ListFields()})
        if event.WhichOneof("body") in ("compaction_end", "llm_answer", "run_end"):
            side_model = ""
    return [
        ag.TokenUsage(
            model=name or None,
            input_tokens=tokens["input_tokens"],
            output_tokens=tokens["output_tokens"],
            total_tokens=tokens["input_tokens"] + tokens["output_tokens"],
            reasoning_tokens=tokens.get("reasoning_tokens"),
            cached_input_tokens=tokens.get("cached_tokens"),
            cache_write_input_tokens=tokens.get("cache_write_tokens"),
        )
        for name, tokens in counts.items()
        if tokens
    ]
