"""Reads an export as it is uploaded, and checks every line before anything is stored."""

import asyncio
import hashlib
import io
import json
import re
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Self

from google.protobuf.message import Message

from pilothouse._common.ids import is_session_id
from pilothouse._common.limits import MAX_CALLS_PER_STEP, MAX_FOLLOW_UPS, MAX_TIMERS, MIB
from pilothouse._log.approvals import MAX_PARKED_CALLS
from pilothouse._log.events import FINAL, HELD, detached, event_type, seq_before
from pilothouse._log.history import History
from pilothouse._log.transcript import Transcript
from pilothouse.errors import Refused, invalid, unavailable
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE
from pilothouse.v1.session_pb2 import ImportSessionRequest
from pilothouse_session.core.queries import find_parked
from pilothouse_session.core.restores import LAST_GAP_END
from pilothouse_session.transfer.copy_builder import CopyBuilder, FinishedCopy
from pilothouse_session.transfer.export_format import BadLine, Header, read_event, read_header
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import State

_SILENT_SECONDS = 60

MAX_EVENTS = 2_000_000
# An input with the most text and images takes under 4 MiB, and JSON's escapes can multiply its text by six.
MAX_EVENT_BYTES = 4 * MIB
MAX_LINE_LENGTH = 16 * MIB
# A file may hold millions of blank lines, so they are passed over together.
_LINE_AND_BLANKS = re.compile(r"([^\n]*)\n((?:[\s\ufeff]*\n)?)")

_ID = re.compile(r"[A-Za-z0-9_-]{0,64}")
# The application's, the user's and the agent's.
_MAX_ALL_TIMERS = 2 * MAX_TIMERS + MAX_FOLLOW_UPS
# Three kinds of input, each at the most that [limits] waiting_inputs allows, and the timers that have fired.
_MAX_INBOX = 3 * 4096 + _MAX_ALL_TIMERS
_MAX_RESTORES = 4096
# Payloads that later requests are built from. A call's arguments may be anything.
_OBJECTS = frozenset({"context", "request", "settings", "defaults"})
_DOCUMENTS = _OBJECTS | {"answer_schema", "parameters", "provider_data", "data"}


class Upload:
    """An export as it arrives at ImportSession."""

    def __init__(self, first: ImportSessionRequest, rest: AsyncIterator[ImportSessionRequest]) -> None:
        self.first = first
        self._rest = rest
        self._digest = hashlib.sha256()

    @classmethod
    async def begin(cls, pieces: AsyncIterator[ImportSessionRequest]) -> Self:
        return cls(await _next_piece(pieces) or ImportSessionRequest(), pieces)

    async def texts(self, max_bytes: int) -> AsyncIterator[str]:
        size = 0
        piece: ImportSessionRequest | None = self.first
        while piece is not None:
            text = piece.text
            size += len(data := text.encode())
            if size > max_bytes:
                raise too_large(f"the export is over {max_bytes // MIB} MiB")
            self._digest.update(data)
            yield text
            piece = await _next_piece(self._rest)

    def whole(self) -> ImportSessionRequest:
        """Once all has arrived: the request that stands for the whole file in its receipt."""
        request = ImportSessionRequest()
        request.CopyFrom(self.first)
        request.text = self._digest.hexdigest()
        return request


async def _next_piece(pieces: AsyncIterator[ImportSessionRequest]) -> ImportSessionRequest | None:
    try:
        async with asyncio.timeout(_SILENT_SECONDS):
            return await anext(pieces, None)
    except TimeoutError:
        raise unavailable(f"no more of the export came for {_SILENT_SECONDS} s", "send it again") from None


def too_large(fault: str, way_out: str = "a session of this size cannot be imported") -> Refused:
    return Refused(REFUSAL_REASON_TOO_LARGE, fault, way_out)


def read_export(pieces: Iterable[str]) -> tuple[Header, list[ev.Event]]:
    """For a reader that stores nothing. It is checked as an import is."""
    events: list[ev.Event] = []
    reader = ExportReader(lambda header: CopyBuilder(State(session_id=header.session_id)), events.append)
    for piece in pieces:
        reader.feed(piece)
    return reader.end()[0], events


class ExportReader:
    def __init__(
        self, begin: Callable[[Header], CopyBuilder], on_event: Callable[[ev.Event], None] = lambda _: None
    ) -> None:
        """`begin` gives the empty copy, or refuses the header."""
        self._begin = begin
        self._on_event = on_event
        self._begun: tuple[Header, CopyBuilder] | None = None
        self._lines = self._last_filled = self._events = 0
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._unended: list[str] = []
        self._unended_length = 0
        self._validator = EventValidator()
        self._history = History()
        self._transcript = Transcript()

    @property
    def size(self) -> int:
        """Of the events so far, as they would be stored."""
        return self._begun[1].size if self._begun else 0

    def feed(self, text: str) -> None:
        # Not splitlines, which also splits at characters that JSON allows in a string.
        ended, newline, rest = self._newlines.decode(text).rpartition("\n")
        for line in _LINE_AND_BLANKS.finditer(ended + newline):
            self._extend(line[1])
            self._end_line()
            self._lines += line[2].count("\n")
        self._extend(rest)

    def finish(self, now_ms: int) -> FinishedCopy:
        header, copy = self.end()
        return copy.finish(header.session_id, now_ms, imported=True)

    def end(self) -> tuple[Header, CopyBuilder]:
        """Raises Refused unless the export was whole."""
        self._end_line(is_last=True)
        if self._begun is None:
            raise invalid("the export is empty", "give the file that an export wrote")
        header, copy = self._begun
        if self._events < header.events:
            raise invalid(
                f"the export is cut off after line {self._last_filled}: "
                f"it has {self._events} of its {header.events} events",
                "copy the whole file, or export the session again",
            )
        if self._validator.needs_input:
            raise invalid(
                f"line {self._last_filled}: the log ends before this step's input", "export it again"
            )
        if self._validator.is_firing:
            raise invalid(
                f"line {self._last_filled}: the log ends before this timer's end", "export it again"
            )
        return header, copy

    def _extend(self, part: str) -> None:
        self._unended.append(part)
        self._unended_length += len(part)
        if self._unended_length > MAX_LINE_LENGTH:
            raise too_large(
                f"line {self._lines + 1} has over {MAX_LINE_LENGTH:,} characters",
                "put one event on each line",
            )

    def _end_line(self, *, is_last: bool = False) -> None:
        line = "".join(self._unended).removeprefix("\ufeff").strip()
        self._unended, self._unended_length = [], 0
        self._lines += 1
        if line:
            self._last_filled = self._lines
        try:
            if line and self._begun:
                self._take_event(line, *self._begun)
            elif line:
                self._take_header(line)
        except BadLine as bad:
            cut = ", so the file may be cut off" if is_last and not line.endswith("}") else ""
            raise invalid(f"line {self._lines}: {bad}{cut}", bad.way_out) from None

    def _take_header(self, line: str) -> None:
        header = read_header(line)
        if not is_session_id(header.session_id):
            raise BadLine("its sessionId is not a session's id")
        if header.events > MAX_EVENTS:
            raise too_large(
                f"line {self._lines}: {header.events:,} events are over the limit of {MAX_EVENTS:,}"
            )
        self._begun = (header, self._begin(header))

    def _take_event(self, line: str, header: Header, copy: CopyBuilder) -> None:
        if self._events == header.events:
            raise BadLine(
                f"the header counts {header.events} events, and more follow", "import one export at a time"
            )
        event = read_event(line)
        if event.session_id != header.session_id:
            raise BadLine("the event is not of the session that the header names")
        if event.ByteSize() > MAX_EVENT_BYTES:
            raise too_large(f"line {self._lines}: the event is over {MAX_EVENT_BYTES // MIB} MiB")
        self._validator.check(copy.state, event)
        self._events += 1
        try:
            copy.add(event)
            self._history.apply(event)
            self._transcript.apply(event)
        except Exception:
            # A fold fails in its own way on what this service would never write.
            raise _misplaced(event) from None
        self._on_event(event)


class EventValidator:
    """What an imported event must satisfy beyond the folds, which trust a log that this service wrote."""

    def __init__(self) -> None:
        self._turn_ids: set[str] = set()
        self._ended_ids: set[str] = set()
        self._timed_ids: set[str] = set()
        # The timer that the last event fired. Its timer/end comes next.
        self._firing: st.WaitingTimer | None = None
        # A turn's first step commits with its request, so no log ends between them.
        self.needs_input = False

    def check(self, state: State, event: ev.Event) -> None:
        """`state` is the one before the event."""
        if seq_before(event) != state.seq:
            raise BadLine(
                f"it has seq {event.seq}, where {state.seq + 1} is due: a line is missing or misplaced"
            )
        if event.time.seconds <= 0:
            raise BadLine("the event has no time")
        if not (_ID.fullmatch(event.turn_id) and _ID.fullmatch(event.run_id)):
            raise BadLine("its turnId or runId is not an id")
        if not self._fits(state, event) or (self.needs_input and not event.HasField("user_message")):
            raise _misplaced(event)
        self._follow_firing(state, event)
        self.needs_input = event.HasField("step_start") and event.step == 1
        _check_payloads(event)

    def _follow_firing(self, state: State, event: ev.Event) -> None:
        fired_id = event.timer_end.timer_id if event.timer_end.fired else None
        if fired_id != (self._firing.timer_id if self._firing else None):
            raise _misplaced(event)
        timers = state.timers if event.inbox_spliced.HasField("accepted") else ()
        self._firing = next((detached(timer) for timer in timers if timer.turn_id == event.turn_id), None)

    @property
    def is_firing(self) -> bool:
        return self._firing is not None

    def _fits(self, state: State, event: ev.Event) -> bool:
        turn, stage = state.turn, state.step_stage
        in_turn = bool(turn.turn_id) and event.turn_id == turn.turn_id
        match event.WhichOneof("body"):
            case "inbox_spliced" if event.inbox_spliced.HasField("accepted"):
                return len(state.inbox) < _MAX_INBOX and self._may_accept(state, event)
            case "turn_start":
                return bool(event.turn_id) and not turn.turn_id
            case "turn_hold":
                return in_turn and not turn.run_id and event.turn_hold.status in HELD
            case "turn_resume":
                return in_turn and turn.status in HELD
            case "turn_end":
                queued = bool(event.turn_id) and event.turn_id == state.ended_turn.turn_id
                closed = not (turn.run_id or stage or state.calls) if in_turn else queued
                settled = all(item.turn_id != event.turn_id for item in state.inbox)
                once = _is_first(event.turn_id, self._ended_ids)
                return closed and settled and once and event.turn_end.status in FINAL
            case "run_start":
                running = turn.status == ev.TURN_STATUS_RUNNING
                next_epoch = event.run_start.epoch == state.epoch + 1
                return in_turn and running and next_epoch and bool(event.run_id) and not turn.run_id
            case "run_end":
                return bool(turn.run_id)
            case "step_start":
                return in_turn and bool(turn.run_id) and not stage and event.step == turn.steps + 1
            case "step_end":
                return in_turn and bool(stage) and not state.calls
            case "user_message" | "assistant_chunk" | "assistant_message" | "llm_retry":
                return stage in (st.STEP_STAGE_ASKING, st.STEP_STAGE_STREAMING)
            case "tool_call":
                is_new = all(call.call_id != event.tool_call.call_id for call in state.calls)
                due = st.STEP_STAGE_ASKING if event.tool_call.parked_call_id else st.STEP_STAGE_ANSWERED
                return stage == due and is_new and len(state.calls) < MAX_CALLS_PER_STEP
            case "approval_asked" if event.approval_asked.background:
                is_new = find_parked(state, event.approval_asked.call_id) is None
                return is_new and len(state.parked_calls) < MAX_PARKED_CALLS
            case "session_restored":
                in_range = state.seq < event.seq <= max(LAST_GAP_END, state.seq + 1)
                return in_range and len(state.gaps) < _MAX_RESTORES
            case "timer_set":
                return len(state.timers) < _MAX_ALL_TIMERS and self._may_set(state, event.timer_set)
            case "timer_end":
                end = event.timer_end
                waits = any(
                    (each.timer_id, each.turn_id) == (end.timer_id, end.turn_id) for each in state.timers
                )
                # A cancelled timer's turn is over, so nothing may use its id again.
                return waits and (end.fired or _is_first(end.turn_id, self._turn_ids))
            case "parent_linked":
                return event.seq == 1
        return True

    def _may_set(self, state: State, timer: ev.TimerSet) -> bool:
        timer_id, turn_id = timer.input.trigger.timer_id, timer.turn_id
        are_ids = all(each and _ID.fullmatch(each) for each in (timer_id, turn_id))
        is_new = turn_id not in self._turn_ids and all(each.timer_id != timer_id for each in state.timers)
        return are_ids and is_new and _is_first(turn_id, self._timed_ids)

    def _may_accept(self, state: State, event: ev.Event) -> bool:
        spliced = event.inbox_spliced
        if spliced.replaced_seq:
            place = (spliced.replaced_seq, event.turn_id, spliced.accepted.kind)
            return any((item.seq, item.turn_id, item.kind) == place for item in state.inbox)
        match spliced.accepted.kind:
            case ev.INPUT_KIND_REQUEST:
                asked = spliced.accepted
                if not (asked.text or asked.request or asked.images or asked.compacts):
                    raise BadLine("the request is empty")
                return bool(event.turn_id) and _is_first(event.turn_id, self._turn_ids)
            case ev.INPUT_KIND_STEER:
                return bool(event.turn_id) and event.turn_id == state.turn.turn_id
        return spliced.accepted.kind == ev.INPUT_KIND_INJECT and not event.turn_id


def _misplaced(event: ev.Event) -> BadLine:
    return BadLine(f"this {event_type(event)} does not follow from the events before it")


def _is_first(turn_id: str, seen: set[str]) -> bool:
    first = turn_id not in seen
    seen.add(turn_id)
    return first


def _check_payloads(message: Message) -> None:
    for field, value in message.ListFields():
        if field.type == field.TYPE_BYTES and field.name in _DOCUMENTS:
            try:
                document = json.loads(value.decode())
            except (ValueError, RecursionError):
                raise BadLine(f"its {field.json_name} is not JSON") from None
            if field.name in _OBJECTS and not isinstance(document, dict):
                raise BadLine(f"its {field.json_name} is not a JSON object")
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for part in value if field.is_repeated else [value]:
                _check_payloads(part)
