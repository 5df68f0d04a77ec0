"""Lists the items of a conversation, and those that a response began with."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing

from pilothouse._http.conversation.stored import EARLIER_NOTE, INSTRUCTIONS_NOTE, shown_text
from pilothouse._http.conversation.thread import Thread, entries_of
from pilothouse._http.openai.errors import bad_value
from pilothouse._http.openai.responses import items
from pilothouse._http.openai.responses.ids import item_id, place_of
from pilothouse._http.openai.responses.items import Json
from pilothouse._http.openai.responses.reader import Reader
from pilothouse._log.approvals import with_arguments
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

_QUOTED = re.compile(r'^(user|assistant): ("(?:[^"\\\n]|\\.)*")$', re.MULTILINE)

Items = AsyncGenerator[Json, None]


async def page(found: Items, after: str, limit: int) -> Json:
    data: list[Json] = []
    async with aclosing(found):
        async for item in found:
            if after:
                after = "" if item["id"] == after else after
            elif len(data) == limit:
                return list_body(data, has_more=True)
            else:
                data.append(item)
    if after:
        raise bad_value("after", "the list has no such item")
    return list_body(data)


def list_body(data: Sequence[Json], *, has_more: bool = False) -> Json:
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}


async def inputs_of(reader: Reader, *, backwards: bool) -> Items:
    output = (await reader.caught_up()).output
    found = list(output.answers)
    if not output.ref.continues:
        entries, _ = await _turn(reader.thread, output.turn_id)
        stretch = range(output.ref.after + 1, output.ref.input_seq + 1)
        found += _items(reader.session, [each for each in entries if each.seq in stretch])
    for item in reversed(found) if backwards else found:
        yield item


async def items_of(thread: Thread, session: api.Session, start: str, *, backwards: bool) -> Items:
    """From one end, or from the turn that has the item `start`."""
    thread = thread.beside(session.session_id)
    place = place_of(start)
    if start and not (place and place[0] == session.session_id and 0 < place[1] <= session.last_seq):
        return
    turn_id = await _turn_at(thread, place[1] if place else 0) if place or not backwards else ""
    if backwards and not turn_id:
        for item in reversed(await _unread_notes(thread, session)):
            yield item
        turn_id = await _last_turn(thread, session)
    while turn_id:
        entries, about = await _turn(thread, turn_id)
        found = _items(session, [each for each in entries if each.turn_id == turn_id])
        for item in reversed(found) if backwards else found:
            yield item
        turn_id = about.previous_turn_id if backwards else about.next_turn_id
    if not backwards:
        for item in await _unread_notes(thread, session):
            yield item


async def _turn_at(thread: Thread, seq: int) -> str:
    """The turn of this event, or that which read this note; for 0, the first. Empty if there is none yet."""
    async with aclosing(thread.events(max(seq - 1, 0))) as events:
        async for event in events:
            if event.turn_id and seq in (0, event.seq, event.user_message.input_seq):
                return event.turn_id
    return ""


async def _last_turn(thread: Thread, session: api.Session) -> str:
    turn_id = session.turn_id
    while turn_id and (later := (await _turn(thread, turn_id))[1].next_turn_id):
        turn_id = later
    return turn_id


async def _turn(thread: Thread, turn_id: str) -> tuple[list[api.Entry], api.GetTurnEventsResponse]:
    pages = [each async for each in thread.pages(api.GetTurnEventsRequest(turn_id=turn_id))]
    events = {event.seq: event for each in pages for event in each.events}
    return await asyncio.to_thread(entries_of, events), pages[0]


async def _unread_notes(thread: Thread, session: api.Session) -> list[Json]:
    return [
        item
        async for each in thread.pages(api.ListInputsRequest())
        for waiting in each.inputs
        if not waiting.turn_id
        for item in note_items(session.session_id, waiting.input_seq, waiting.input.text)
    ]


def _items(session: api.Session, entries: Sequence[api.Entry]) -> list[Json]:
    client_tools = {tool.name for entry in entries for tool in entry.input.input.client_tools}
    return [item for entry in entries for item in _entry_items(session, entry, client_tools)]


def _entry_items(session: api.Session, entry: api.Entry, client_tools: set[str]) -> Iterator[Json]:
    session_id, seq, sent = session.session_id, entry.seq, entry.input.input
    if sent.kind == ev.INPUT_KIND_INJECT:
        yield from note_items(session_id, seq, sent.text)
    elif entry.HasField("input"):
        if not (
            sent.plugin or sent.goal_round or sent.compacts or entry.input.state == api.INPUT_STATE_REPLACED
        ):
            role = "developer" if sent.HasField("trigger") else "user"
            yield items.said(item_id("msg", session_id, seq), role, shown_text(sent), sent.images)
    elif entry.HasField("answer"):
        answer = entry.answer
        status = "completed" if answer.state == api.ANSWER_STATE_COMPLETE and not answer.cut else "incomplete"
        status = "in_progress" if answer.state == api.ANSWER_STATE_STREAMING else status
        if answer.reasoning:
            yield items.reasoning(item_id("rs", session_id, seq), [items.reasoning_part(answer.reasoning)])
        if answer.text:
            yield items.answer(item_id("msg", session_id, seq), [items.text_part(answer.text)], status)
    elif entry.HasField("call"):
        call, result = with_arguments(entry.call.call, entry.call.approval.arguments), entry.call.result
        if call.name not in client_tools:
            if entry.call.HasField("result") and items.is_shown(call, result):
                yield items.agent_call(item_id("mcp", session_id, seq), session.agent, call, result)
        elif entry.call.dispatched:
            yield items.function_call(session_id, seq, call)
            if entry.call.HasField("result"):
                yield items.function_output(session_id, seq, result)


def note_items(session_id: str, seq: int, note: str) -> list[Json]:
    """The messages that a note was made from. Other notes are not part of the conversation."""
    said: Iterable[tuple[str, str]] = ()
    if note.startswith(start := INSTRUCTIONS_NOTE.format("")):
        said = [("developer", note.removeprefix(start))]
    elif note.startswith(EARLIER_NOTE.format("")):
        said = [(role, _unquoted(quoted)) for role, quoted in _QUOTED.findall(note)]
    return [items.said(item_id("msg", session_id, seq, str(n)), *each) for n, each in enumerate(said)]


def _unquoted(quoted: str) -> str:
    try:
        return str(json.loads(quoted))
    except ValueError:
        # Any client can inject a note that only looks like ours.
        return quoted
