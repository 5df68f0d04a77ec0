"""Rebuilds the request of one step from the log, a page of messages at a time.

A page folds only the steps that it shows. One that starts with a summary folds all the steps after that.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import NamedTuple

from pilothouse._common.limits import PAGE_BYTES
from pilothouse._log.conversation import BYTES_PER_TOKEN, Cut, attachments_of, rough_tokens
from pilothouse._log.history import History
from pilothouse._log.requests import LoggedRequest, message_document, model_requests, request_document
from pilothouse.errors import Refused
from pilothouse.model import Message, Summary
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_REQUEST
from pilothouse_session.api.history import bad_token, make_token, parse_token
from pilothouse_session.core.index_rows import events_named, history_at, step_key
from pilothouse_session.jobs.indexer import IndexedLog, Indexer
from pilothouse_session.store.reader import Reader
from pilothouse_session.v1.index_pb2 import Checkpoint
from pilothouse_session.v1.state_pb2 import State

_START = Cut(0, 0)


class _Cursor(NamedTuple):
    watermark: int
    # The messages to pass over: after this cut, or with none, from the request's first.
    skip: int
    cut_seq: int | None = None


@dataclass(frozen=True, slots=True)
class _Attempt:
    logged: LoggedRequest
    # The last event that its messages reflect, and the furthest that a summary had reached by then.
    seq: int
    summarised_seq: int
    # The cuts after which its messages are just what the log's steps left.
    cuts: Sequence[Cut]


async def page(
    reader: Reader, indexer: Indexer, state: State, request: api.GetModelRequestRequest
) -> api.GetModelRequestResponse:
    cursor = _Cursor(*parse_token(request.page_token or make_token(state.seq, 0), state, 2, 3))
    turn = await reader.turn(state, request.turn_id)
    if not 0 < request.step <= turn.steps:
        raise _no_request(request)
    log = await indexer.open(state.session_id, cursor.watermark)
    step = await log.last_before(step_key(turn.turn_id), request.step + 1)
    near = await log.checkpoint_before(min(step.value if step else turn.input_seq, log.watermark))
    # This much gives all but the earlier messages.
    attempt = await _attempt(log, near, request)
    cut_seq, is_whole = cursor.cut_seq, True
    if cut_seq is None and near.seq and not attempt.summarised_seq and attempt.cuts[:1] == [_START]:
        cut_seq = _START.seq
    if cut_seq is not None:
        if cut_seq > attempt.seq:
            raise bad_token()
        messages, cuts, is_whole = await _following(log, cut_seq, cursor.skip, attempt.seq)
    else:
        if not attempt.logged.standalone and near.seq and attempt.summarised_seq <= near.seq:
            attempt = await _attempt(log, await log.checkpoint_before(attempt.summarised_seq), request)
        messages, cuts = attempt.logged.request.messages, attempt.cuts
    return await asyncio.to_thread(_page, attempt.logged, messages, cuts, cursor, is_whole)


def _no_request(request: api.GetModelRequestRequest) -> Refused:
    return Refused(
        REFUSAL_REASON_UNKNOWN_REQUEST,
        f"turn {request.turn_id} asked no model in step {request.step}",
        "steps count from 1, and a decision agent's seldom ask one; see the turn's events",
    )


async def _replay(
    log: IndexedLog, history: History, through: int
) -> AsyncGenerator[Sequence[ev.Event], None]:
    """The events to apply to a history from a checkpoint. It fills in the waiting inputs that they apply."""
    start = history.seq
    async for events in log.batches(start, through):
        applied = (event.user_message.input_seq for event in events)
        for seq, accepted in (await log.events_at([seq for seq in applied if 0 < seq <= start])).items():
            history.inbox[seq] = (
                accepted.turn_id,
                accepted.inbox_spliced.accepted,
                accepted.time.ToMilliseconds(),
            )
        yield events


async def _attempt(log: IndexedLog, start: Checkpoint, request: api.GetModelRequestRequest) -> _Attempt:
    history = history_at(start, await log.events_at(events_named(start)))
    summarised_seq = start.summarised_seq
    step: list[ev.Event] = []
    async with aclosing(_replay(log, history, log.watermark)) as batches:
        async for events in batches:
            for event in events:
                if step or (
                    event.HasField("step_start")
                    and (history.turn_id, history.steps + 1) == (request.turn_id, request.step)
                ):
                    step.append(event)
                    if event.HasField("step_end"):
                        return await asyncio.to_thread(_choose, history, step, summarised_seq, request)
                else:
                    history.apply(event)
                    summarised_seq = max(summarised_seq, history.conversation.through_seq)
    return await asyncio.to_thread(_choose, history, step, summarised_seq, request)


def _choose(
    history: History, step: Sequence[ev.Event], summarised_seq: int, request: api.GetModelRequestRequest
) -> _Attempt:
    """The step's last attempt, and a summariser's only if there is no other."""
    chosen: _Attempt | None = None
    for logged in model_requests(step, history):
        conversation = history.conversation
        summarised_seq = max(summarised_seq, conversation.through_seq)
        too_late = 0 < request.before_seq <= logged.seq
        if too_late or (logged.summarises and chosen and not chosen.logged.summarises):
            continue
        cuts = []
        if not (logged.summarises or logged.standalone):
            cuts = [cut for cut in conversation.cuts if cut.seq >= summarised_seq]
            if not isinstance(next(iter(conversation.messages), None), Summary):
                cuts.insert(0, _START)
        chosen = _Attempt(logged, history.seq, summarised_seq, cuts)
    if chosen is None:
        raise _no_request(request)
    return chosen


async def _following(
    log: IndexedLog, cut_seq: int, skip: int, through: int
) -> tuple[Sequence[Message], Sequence[Cut], bool]:
    """The messages after a cut, the cuts among them, and whether that is all and not just a page's worth."""
    history = history_at(await log.checkpoint_before(cut_seq + 1), {})
    conversation, measured, size = history.conversation, skip, 0
    async with aclosing(_replay(log, history, through)) as batches:
        async for events in batches:
            for event in events:
                if event.compaction_end.summary:
                    # It replaced only what comes before the cut.
                    settled = ev.CompactionEnd(input_seq=event.compaction_end.input_seq)
                    event = ev.Event(seq=event.seq, compaction_end=settled)
                history.apply(event)
            # Until another step has ended, a cancel may yet move the cut.
            if conversation.cuts and conversation.cuts[-1].seq > cut_seq:
                fresh = conversation.messages[conversation.position(cut_seq) + measured : -1]
                measured += len(fresh)
                size += sum(map(_rough_size, fresh))
                if size >= PAGE_BYTES:
                    break
    start = conversation.position(cut_seq)
    cuts = [Cut(seq, position - start) for seq, position in conversation.cuts if seq > cut_seq]
    return conversation.messages[start:], [Cut(cut_seq, 0), *cuts], size < PAGE_BYTES


def _rough_size(message: Message) -> int:
    return rough_tokens(message) * BYTES_PER_TOKEN + sum(each.ByteSize() for each in attachments_of(message))


def _page(
    logged: LoggedRequest, messages: Sequence[Message], cuts: Sequence[Cut], cursor: _Cursor, is_whole: bool
) -> api.GetModelRequestResponse:
    documents: list[object] = []
    end, used = cursor.skip, 0
    # Unless they are all there, one is kept back, so that a later page follows.
    while end < len(messages) - (not is_whole) and used < PAGE_BYTES:
        documents.append(message_document(messages[end]))
        used += len(_encoded(documents[-1]))
        end += 1
    token = ""
    if end < len(messages):
        cut = next((cut for cut in reversed(cuts) if cut.position <= end), None)
        token = make_token(cursor.watermark, *((end - cut.position, cut.seq) if cut else (end,)))
    document = request_document(replace(logged, request=replace(logged.request, messages=())))
    return api.GetModelRequestResponse(
        request=_encoded(document | {"messages": documents}), next_page_token=token
    )


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()
