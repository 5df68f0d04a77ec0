"""Paged reads of a log through its index: the transcript, one turn's events, and inputs by their ids.

All pages of a read are as of one seq, its watermark, and each folds only the segments that it shows.
"""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from pilothouse._common.limits import MAX_INPUTS_SOUGHT, PAGE_BYTES
from pilothouse._log.transcript import PartialTranscript, waiting_entry
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.core import restores
from pilothouse_session.core.index_rows import (
    CHECKPOINT,
    COPIED,
    FATE,
    HEADER,
    NOTE,
    REQUEST,
    answer_key,
    late_key,
    message_key,
    step_key,
    turn_key,
)
from pilothouse_session.jobs.indexer import IndexedLog, Indexer
from pilothouse_session.store.log_index import Row, Search
from pilothouse_session.store.reader import Reader
from pilothouse_session.v1.state_pb2 import State

_CHECKPOINTS_AT_ONCE = 16

# The entry that a page would start with: the seq at which its segment starts, or going backwards ends,
# and how many of that segment's entries earlier pages had.
Place = tuple[int, int]

_RANGES_AT_ONCE = 64

_TOKEN = re.compile(r"[0-9]{1,10}(\.[0-9]{1,10}){1,3}")


# GetTranscript and GetSnapshot: from the start of the log, or backwards from its end.


class _TranscriptCursor(NamedTuple):
    watermark: int
    seq: int
    given: int
    # Set when the pages go backwards.
    latest: int = 0


async def transcript_page(
    indexer: Indexer, state: State, token: str = "", latest: int = 0
) -> api.GetTranscriptResponse:
    first = make_token(state.seq, state.seq + 1 if latest else 0, 0, latest)
    cursor = _TranscriptCursor(*parse_token(token or first, state, 4))
    log = await indexer.open(state.session_id, cursor.watermark)
    reply = api.GetTranscriptResponse(watermark=cursor.watermark)
    entries: list[api.Entry] = []
    size = 0
    async with aclosing(_backwards(log, cursor) if cursor.latest else _forwards(log, cursor)) as source:
        async for (seq, given), entry in source:
            # With the tag and length that go before it.
            size += entry.ByteSize() + 5
            if entries and (size > PAGE_BYTES or len(entries) == cursor.latest):
                reply.next_page_token = make_token(cursor.watermark, seq, given, cursor.latest)
                break
            entries.append(entry)
    reply.entries.extend(reversed(entries) if cursor.latest else entries)
    return reply


async def _forwards(
    log: IndexedLog, cursor: _TranscriptCursor
) -> AsyncGenerator[tuple[Place, api.Entry], None]:
    start = (await log.checkpoint_before(min(cursor.seq, log.watermark) + 1)).seq if cursor.seq else 0
    given = cursor.given
    while start < log.watermark:
        [rows] = await log.search(Search(CHECKPOINT, start + 1, log.watermark, _CHECKPOINTS_AT_ONCE))
        for end in [row.number for row in rows] or [log.watermark]:
            for index, entry in enumerate((await _segment(log, start, end, ahead=True))[given:], given):
                yield (start, index), entry
            start, given = end, 0


async def _backwards(
    log: IndexedLog, cursor: _TranscriptCursor
) -> AsyncGenerator[tuple[Place, api.Entry], None]:
    """The waiting inputs come first, as a segment past the end: a later event may move any of them."""
    end, given = cursor.seq, cursor.given
    if end > log.watermark:
        seqs = sorted((item.seq for item in log.end.inbox), reverse=True)
        for index, seq in enumerate(seqs[given:], given):
            yield (end, index), waiting_entry((await log.events_at([seq]))[seq])
        end, given = log.watermark, 0
    while end:
        start = (await log.checkpoint_before(end)).seq
        entries = [each for each in reversed(await _segment(log, start, end)) if not _waits(each)]
        for index, entry in enumerate(entries[given:], given):
            yield (end, index), entry
        end, given = start, 0


def _waits(entry: api.Entry) -> bool:
    return entry.input.state == api.INPUT_STATE_ACCEPTED


async def _segment(log: IndexedLog, start: int, end: int, *, ahead: bool = False) -> list[api.Entry]:
    """The entries that stand in this part of the log, as they are at the watermark."""
    part = PartialTranscript()
    async for events in log.batches(start, end, ahead=ahead):
        applied = {event.user_message.input_seq for event in events if event.HasField("user_message")}
        part.earlier |= await log.events_at([seq for seq in applied if seq <= start])
        for event in events:
            part.apply(event)
    if end < log.watermark:
        await _amend(log, part, end)
    return part.entries


async def _amend(log: IndexedLog, part: PartialTranscript, end: int) -> None:
    """Applies the events after `end` that change the part: its inputs' fates, late results and answers."""
    entries = part.entries
    waiting = [entry.seq for entry in entries if _waits(entry)]
    # An edit is a new input, with a fate of its own.
    while waiting:
        seq = waiting.pop()
        if fate := await _fate(log, seq):
            part.settle(seq, fate)
            if fate.inbox_spliced.replaced_seq == seq:
                waiting.append(fate.seq)
    calls = [entry for entry in entries if entry.call.result.status == ev.RESULT_STATUS_UNKNOWN]
    for entry in calls:
        if row := await log.first_after(late_key(entry.call.call.call_id), entry.seq):
            entry.call.late.CopyFrom((await log.events_at([row.number]))[row.number].tool_late)
    parked = [entry.call for entry in entries if entry.call.result.status == ev.RESULT_STATUS_PARKED]
    # At most an approval, and then a withdrawal or a cancel.
    searches = [Search(answer_key(each.call.call_id), end + 1, log.watermark, 2) for each in parked]
    if seqs := sorted(row.number for rows in (await log.search(*searches) if parked else ()) for row in rows):
        answers = await log.events_at(seqs)
        for seq in seqs:
            part.apply_answer(answers[seq].approval_decided)


async def _fate(log: IndexedLog, input_seq: int) -> ev.Event | None:
    [rows] = await log.search(Search(FATE, input_seq, input_seq, 1))
    if not rows or rows[0].value > log.watermark:
        return None
    return (await log.events_at([rows[0].value]))[rows[0].value]


# GetTurnEvents: the events about one turn, wherever in the log they are.


async def turn_events_page(
    reader: Reader, indexer: Indexer, state: State, request: api.GetTurnEventsRequest
) -> api.GetTurnEventsResponse:
    watermark, after = parse_token(request.page_token or make_token(state.seq, 0), state, 2)
    turn = await reader.turn(state, request.turn_id)
    log = await indexer.open(state.session_id, watermark)
    reply = api.GetTurnEventsResponse(watermark=watermark)
    if not turn.input_seq:
        return reply  # Its timer has not fired.
    accepted = await _locate_turn(log, turn.turn_id, reply)
    context = await _context_seqs(log, turn.turn_id, accepted)
    size = 0
    async with aclosing(_turn_events(log, turn.turn_id, context, after)) as events:
        async for event in events:
            size += event.ByteSize() + 5
            if reply.events and size > PAGE_BYTES:
                reply.next_page_token = make_token(watermark, reply.events[-1].seq)
                break
            reply.events.append(event)
    return reply


async def _locate_turn(log: IndexedLog, turn_id: str, reply: api.GetTurnEventsResponse) -> int:
    """Says where the turn is among the others, and returns the seq of its request."""
    # An edit moves a turn's input_seq, and reference material may come before its request.
    seq = 0
    while row := await log.first_after(turn_key(turn_id), seq):
        seq = row.number
        before, since = await log.search(
            Search(REQUEST, 0, seq - 1, 1, backwards=True), Search(REQUEST, seq, log.watermark, 2)
        )
        if since and since[0].number == seq:
            own, *after = since
            others = await log.events_at([each.number for each in (*before, *after)])
            reply.number = own.value
            reply.previous_turn_id = others[before[0].number].turn_id if before else ""
            reply.next_turn_id = others[after[0].number].turn_id if after else ""
            return seq
    raise bad_token()


async def _context_seqs(log: IndexedLog, turn_id: str, accepted: int) -> set[int]:
    """The seqs of events that are not the turn's own, but without which those cannot be understood."""
    end = log.end
    seqs = {1} if end.is_child else set()
    if copied := await log.first_after(COPIED, accepted):
        seqs.add(copied.number)
    # With no row for its first step, the header then in force is the one at its request.
    step = await log.last_before(step_key(turn_id), 2)
    if header := await log.last_before(HEADER, step.value if step and step.value <= end.seq else accepted):
        seqs |= {header.number, header.value}
    is_active = bool(end.status_seqs) and turn_id == end.turn_id
    is_queued = not is_active and any(item.turn_id == turn_id for item in end.inbox)
    if is_active or is_queued:
        seqs.update(item.seq for item in end.inbox if not item.turn_id)
    if is_queued:
        seqs.update(end.status_seqs, (item.seq for item in end.inbox if item.manual and item.seq < accepted))
    return seqs - {0}


async def _turn_events(
    log: IndexedLog, turn_id: str, context: set[int], after: int
) -> AsyncGenerator[ev.Event, None]:
    key = turn_key(turn_id)
    others = [Row(seq, seq) for seq in context]
    # The range in which the last page ended may have more.
    low = row.number if after and (row := await log.last_before(key, after + 1)) else 0
    while low <= log.watermark:
        [ranges] = await log.search(Search(key, low, log.watermark, _RANGES_AT_ONCE))
        high = ranges[-1].number if len(ranges) == _RANGES_AT_ONCE else log.watermark
        for first, last in _merge_ranges([*ranges, *(each for each in others if low <= each.number <= high)]):
            async for events in log.batches(max(after, first - 1), min(last, log.watermark)):
                for event in events:
                    yield event
                after = events[-1].seq
        low = high + 1


def _merge_ranges(ranges: list[Row]) -> list[list[int]]:
    joined: list[list[int]] = []
    for first, last, _ in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1][1] = max(joined[-1][1], last)
        else:
            joined.append([first, last])
    return joined


# FindInputs: inputs by what a client knows of them.


async def find_inputs(
    indexer: Indexer, state: State, request: api.FindInputsRequest
) -> api.FindInputsResponse:
    if max(len(request.message_ids), len(request.input_seqs), request.latest_injected) > MAX_INPUTS_SOUGHT:
        raise invalid("too many inputs are sought", f"ask for at most {MAX_INPUTS_SOUGHT} of each kind")
    watermark, after = parse_token(request.page_token or make_token(state.seq, 0), state, 2)
    log = await indexer.open(state.session_id, watermark)
    searches = [
        Search(message_key(name), 0, watermark, MAX_INPUTS_SOUGHT, backwards=True)
        for name in set(request.message_ids)
    ]
    seqs = {row.number for rows in await log.search(*searches) for row in rows}
    seqs |= {*request.input_seqs, *await _injected(log, request.latest_injected)}
    reply, size = api.FindInputsResponse(), 0
    for seq in sorted(seq for seq in seqs if after < seq <= watermark):
        event = (await log.events_at([seq]))[seq]
        if event.seq == seq and event.inbox_spliced.HasField("accepted"):
            size += event.ByteSize()
            if reply.inputs and size > PAGE_BYTES:
                reply.next_page_token = make_token(watermark, reply.inputs[-1].input_seq)
                break
            reply.inputs.add(input_seq=seq, turn_id=event.turn_id, input=event.inbox_spliced.accepted)
    return reply


async def _injected(log: IndexedLog, count: int) -> list[int]:
    """Of the latest, those that were not discarded."""
    if not count:
        return []
    [notes] = await log.search(Search(NOTE, 0, log.watermark, count, backwards=True))
    fates = await log.search(*(Search(FATE, note.number, note.number, 1) for note in notes))
    events = await log.events_at({row.value for rows in fates for row in rows if row.value <= log.watermark})
    discarded = {seq for event in events.values() for seq in event.inbox_spliced.discarded_seqs}
    return [note.number for note in notes if note.number not in discarded]


# A page token is the watermark, followed by numbers that say where to go on.


def make_token(watermark: int, *numbers: int) -> str:
    return ".".join(map(str, (watermark, *numbers)))


def parse_token(token: str, state: State, *counts: int) -> list[int]:
    """`counts` says how many it may have, the watermark included."""
    numbers = list(map(int, token.split("."))) if _TOKEN.fullmatch(token) else []
    if len(numbers) not in counts or numbers[0] > state.seq:
        raise bad_token()
    restores.check_cursor(state, numbers[0], state.generation)
    return numbers


def bad_token() -> Refused:
    return invalid("the page token is not valid for this read of this session", "start again without it")
