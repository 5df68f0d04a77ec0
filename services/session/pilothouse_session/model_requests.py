"""Rebuilds the request of one step from the log, a page of messages at a time."""

import asyncio
import json
import re

from pilothouse.errors import Refused, invalid
from pilothouse.limits import PAGE_BYTES
from pilothouse.log.rebuilt_requests import model_requests, request_document
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_REQUEST
from pilothouse_session.core import queries
from pilothouse_session.reader import Reader
from pilothouse_session.v1.state_pb2 import State


async def page(
    reader: Reader, state: State, request: api.GetModelRequestRequest
) -> api.GetModelRequestResponse:
    if not re.fullmatch("[0-9]{0,9}", request.page_token):
        raise invalid("the page token is not valid", "start again without it")
    turn = await reader.turn(state, request.turn_id)
    events = await _log_through_step(reader, state, request) if 0 < request.step <= turn.steps else []
    return await asyncio.to_thread(_rebuild, events, request)


async def _log_through_step(
    reader: Reader, state: State, request: api.GetModelRequestRequest
) -> list[ev.Event]:
    events: list[ev.Event] = []
    while len(events) < state.seq:
        more, _ = await reader.events(queries.tenant(state), state.session_id, len(events))
        for event in more:
            events.append(event)
            if event.HasField("step_end") and (event.turn_id, event.step) == (request.turn_id, request.step):
                return events
    return events


def _rebuild(events: list[ev.Event], request: api.GetModelRequestRequest) -> api.GetModelRequestResponse:
    attempts = [a for a in model_requests(events) if (a.turn_id, a.step) == (request.turn_id, request.step)]
    if request.before_seq:
        attempts = [attempt for attempt in attempts if attempt.seq < request.before_seq]
    attempts = [attempt for attempt in attempts if not attempt.summarises] or attempts
    if not attempts:
        raise Refused(
            REFUSAL_REASON_UNKNOWN_REQUEST,
            f"turn {request.turn_id} asked no model in step {request.step}",
            "steps count from 1, and a decision agent's seldom ask one; see the turn's events",
        )
    document = request_document(attempts[-1])
    messages = document["messages"]
    start = end = int(request.page_token or 0)
    used = 0
    while end < len(messages) and used < PAGE_BYTES:
        used += len(_encoded(messages[end]))
        end += 1
    return api.GetModelRequestResponse(
        request=_encoded(document | {"messages": messages[start:end]}),
        next_page_token=str(end) if end < len(messages) else "",
    )


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()
