"""A conversation is a session, and its items are the transcript.

It is made before its agent is known, and so for the default one. If its first response names another agent or
a user, it moves to a new session, whose name is the conversation's id.
"""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from pilothouse._common.ids import SESSION_PREFIX, is_session_id
from pilothouse._common.text import compact_json
from pilothouse._http.conversation.messages import Message
from pilothouse._http.conversation.stored import EARLIER_NOTE, INSTRUCTIONS_NOTE, quoted_lines
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.openai.errors import bad_value, unsupported
from pilothouse._http.openai.request import validate
from pilothouse._http.openai.responses.items import Json
from pilothouse._http.openai.responses.listing import note_items
from pilothouse._http.openai.responses.reader import NotFound, session_of
from pilothouse._http.openai.responses.request import Metadata, digest, read_items
from pilothouse._log.events import payload
from pilothouse._server.request_checks import check_fields
from pilothouse.v1 import session_pb2 as api

_PREFIX = "conv_"


class NewConversation(BaseModel):
    items: list[object] = Field([], max_length=20)
    metadata: Metadata = {}


class NewItems(BaseModel):
    items: list[object] = Field(max_length=20)


def parse_new(body: Json) -> NewConversation:
    return validate(NewConversation, body, {}, ())


def parse_items(body: Json) -> NewItems:
    return validate(NewItems, body, {}, ())


async def create(thread: Thread, given: NewConversation, key: str) -> Json:
    notes = await _notes(thread, given.items, key)
    if given.metadata and (await thread.caller()).user:
        raise unsupported("metadata", "tools trust a session's metadata, so a user token cannot set it")
    metadata = compact_json(given.metadata).encode() if given.metadata else b""
    request = api.CreateSessionRequest(
        metadata=metadata, idempotency_key=key and f"conversation:{digest(key)}"
    )
    session_id = (await thread.call(request)).session_id
    await _inject(thread.beside(session_id), notes)
    return await describe(thread, _PREFIX + session_id.removeprefix(SESSION_PREFIX))


async def sessions_of(thread: Thread, name: str, param: str | None = None) -> list[api.Session]:
    """The one that it is in now comes first."""
    session_id = SESSION_PREFIX + name.removeprefix(_PREFIX)
    names = (name, session_id) if name.startswith(_PREFIX) and is_session_id(session_id) else ()
    if not (found := [session for each in names if (session := await session_of(thread, each))]):
        await thread.caller()
        raise NotFound("conversation", name, param)
    return found


async def describe(thread: Thread, name: str) -> Json:
    sessions = await sessions_of(thread, name)
    return {
        "id": name,
        "object": "conversation",
        "created_at": sessions[-1].create_time.seconds,
        "metadata": payload(sessions[0].metadata or b"{}"),
    }


async def session_for(thread: Thread, name: str, agent: str, user: str) -> api.Session:
    sessions = await sessions_of(thread, name, "conversation")
    current, first = sessions[0], sessions[-1]
    user = first.user or user
    if current.turn_id or ((first.agent, first.user) == (agent, user) and current is first):
        return current
    if current is first:
        await thread.call(
            api.CreateSessionRequest(agent=agent, name=name, user=user, metadata=first.metadata)
        )
    moved = thread.beside((await sessions_of(thread, name))[0].session_id)
    if first.session_id != moved.session_id:
        # Repeated until it has a turn, in case the request that moved it was cut short.
        for entry in (await thread.beside(first.session_id).snapshot()).entries:
            if entry.input.input.text:
                await moved.send(
                    api.InjectRequest(text=entry.input.input.text, idempotency_key=f"moved:{entry.seq}")
                )
    return (await moved.status()).session


async def add_items(thread: Thread, name: str, given: NewItems, key: str) -> list[Json]:
    session = (await sessions_of(thread, name))[0]
    notes = await _notes(thread, given.items, key)
    seqs = await _inject(thread.beside(session.session_id), notes)
    return [
        item
        for seq, note in zip(seqs, notes, strict=True)
        for item in note_items(session.session_id, seq, note.text)
    ]


async def _notes(thread: Thread, given: Sequence[object], key: str) -> list[api.InjectRequest]:
    """The model reads added items as the application's report, and not as its own words."""
    if given and (await thread.caller()).user:
        raise unsupported("items", "a user token cannot speak for the application", "send them as input")
    messages, approvals = read_items(given, "items")
    if approvals or not all(map(_is_plain, messages)):
        raise bad_value(
            "items", "only messages with text can be added", "send the rest as a response's input"
        )
    notes = []
    for index, each in enumerate(messages):
        is_system = each.role == "system"
        text = INSTRUCTIONS_NOTE.format(each.text) if is_system else EARLIER_NOTE.format(*quoted_lines(each))
        notes.append(api.InjectRequest(text=text, idempotency_key=key and f"item:{digest(key)}:{index}"))
        check_fields(notes[-1])
    return notes


def _is_plain(message: Message) -> bool:
    is_text = all(isinstance(part, str) for part in message.parts)
    return message.role in ("user", "assistant", "system") and is_text and bool(message.text)


async def _inject(thread: Thread, notes: Sequence[api.InjectRequest]) -> list[int]:
    seqs = []
    for note in notes:
        note.session_id = thread.session_id
        seqs.append((await thread.call(note)).input_seq)
    return seqs
