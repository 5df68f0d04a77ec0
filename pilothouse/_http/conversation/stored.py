"""Finds what is new in a conversation that a client resends, and makes the commands that store it."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from pilothouse._common.dates import TIME_ZONE_KEY
from pilothouse._common.limits import KIB, MAX_INPUT_BYTES, MAX_INPUTS_SOUGHT, MAX_NAME_LENGTH
from pilothouse._common.text import clip, compact_json
from pilothouse._http.conversation.messages import ChatRequest, Message
from pilothouse._http.conversation.thread import Thread
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

EARLIER_NOTE = "[Earlier in this conversation, as the application reports it:]\n\n{}"
# A user token can add no note, so this goes before its own words.
USERS_HISTORY = "[Earlier in this conversation, as I have it:]\n\n{}"
EDIT_NOTE = "[The user edited an earlier message. The next one replaces this: {}]"
# The request for another answer. The user's own words, sent twice, would ask for their effects twice.
AGAIN_NOTE = (
    "[The user asks for another answer to this message. Do not repeat what tools have done for it:]\n\n"
)
INSTRUCTIONS_NOTE = "[Instructions from the application:]\n\n{}"
# Any more are joined into one note. Otherwise they could fill the inbox, and the message would never fit.
_MAX_INSTRUCTION_NOTES = 32
# Instructions are sent again once this many other notes have followed them.
_NOTES_RECALLED = 100


class StoredMessages:
    """User messages that a session has. An edit keeps its id, so each is known by its id and content."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._inputs: dict[tuple[str, ...], api.QueuedInput] = {}
        self._latest: dict[str, api.QueuedInput] = {}
        self._instructions: list[str] = []

    @classmethod
    def among(cls, snapshot: api.GetSnapshotResponse) -> Self:
        stored = cls(snapshot.session.session_id)
        for entry in snapshot.entries:
            if entry.HasField("input"):
                stored._add(
                    api.QueuedInput(input_seq=entry.seq, turn_id=entry.turn_id, input=entry.input.input)
                )
        return stored

    @classmethod
    async def look_up(cls, thread: Thread, messages: Sequence[Message]) -> Self:
        """Reads enough to tell whether the last user message is new, and if so what must go before it."""
        stored = cls(thread.session_id)
        sent = [each for each in reversed(messages) if each.role == "user"]
        instructs = any(each.role == "system" for each in messages)
        # As a rule the session has the one before the last, and then the earlier ones do not matter.
        start, end = 0, 2
        while batch := [_stored_id(each) for each in sent[start:end]]:
            request = api.FindInputsRequest(
                message_ids=batch,
                input_seqs=[seq for name in batch if (seq := seq_in_id(thread.session_id, name))],
                latest_injected=_NOTES_RECALLED if instructs and not start else 0,
            )
            for found in await thread.find(request):
                stored._add(found)
            if stored.find(sent[0]) or stored.latest_of(sent[max(start, 1) : end]):
                break
            start, end = end, end + MAX_INPUTS_SOUGHT
        return stored

    def _add(self, found: api.QueuedInput) -> None:
        sent = found.input
        if sent.kind == ev.INPUT_KIND_INJECT:
            if sent.text.startswith(INSTRUCTIONS_NOTE.format("")):
                self._instructions.append(sent.text)
            return
        text = shown_text(sent)
        for name in filter(None, [sent.message_id, logged_id(self._session_id, found.input_seq)]):
            self._inputs[name, text, *(image.data for image in sent.images)] = found
            # A client that reads the thread is sent only the text.
            self._inputs.setdefault((name, text), found)
            self._latest[name] = found

    def find(self, message: Message) -> api.QueuedInput | None:
        text, images = message.as_request()
        return self._inputs.get((_stored_id(message), text, *(image.data for image in images)))

    def latest_of(self, messages: Iterable[Message]) -> api.QueuedInput | None:
        """The latest version of the first of these messages whose id the session has."""
        names = (_stored_id(each) for each in messages if each.role == "user")
        return next((self._latest[name] for name in names if name in self._latest), None)

    def commands(
        self, request: ChatRequest, message: Message, *, from_user: bool, replaces: int = 0
    ) -> list[api.InjectRequest | api.SubmitRequest]:
        """The commands that store a new message. Their keys make two racing requests store it once.

        An end user's page cannot speak for the application, so its notes and context are left out, but for
        its time zone.
        """
        message.check_parts()
        text, images = message.as_request()
        version = f"{message.id}\n{replaces}" if replaces else message.id
        notes = (
            [] if from_user else [clip(n, MAX_INPUT_BYTES) for n in self._notes(request.messages, message)]
        )
        facts = {k: v for k, v in (request.context or {}).items() if k == TIME_ZONE_KEY or not from_user}
        return [
            *(
                api.InjectRequest(text=note, idempotency_key=_key("note", version, text, note))
                for note in notes
            ),
            api.SubmitRequest(
                text=text,
                images=images,
                message_id=_stored_id(message),
                context=compact_json(facts).encode() if facts else b"",
                client_tools=request.tools,
                answer_schema=request.answer_schema,
                model_settings=request.model_settings if request.model_settings.ListFields() else None,
                supersede=not from_user,
                idempotency_key=_key("message", version, text, *(image.data for image in images)),
            ),
        ]

    def _notes(self, messages: Sequence[Message], message: Message) -> Iterator[str]:
        yield from self._new_instructions(messages)
        if lines := [line for each in self._unseen_before(messages, message) for line in quoted_lines(each)]:
            yield EARLIER_NOTE.format("\n".join(lines))
        replaced = self._latest.get(_stored_id(message))
        if replaced and replaced != self.find(message) and not message.text.startswith(AGAIN_NOTE):
            yield EDIT_NOTE.format(json.dumps(clip(shown_text(replaced.input), KIB), ensure_ascii=False))

    def _new_instructions(self, messages: Sequence[Message]) -> list[str]:
        given = (each.text for each in messages if each.role == "system")
        texts = list(dict.fromkeys(text for text in given if text.strip()))
        if len(texts) > _MAX_INSTRUCTION_NOTES:
            texts = ["\n\n".join(texts)]
        notes = [clip(INSTRUCTIONS_NOTE.format(text), MAX_INPUT_BYTES) for text in texts]
        if unseen := [note for note in notes if note not in self._instructions]:
            return unseen
        # An application that goes back to earlier instructions must not leave the model with the later ones.
        return notes if notes and self._instructions[-1] not in notes else []

    def _unseen_before(self, messages: Sequence[Message], message: Message) -> list[Message]:
        earlier = messages[: messages.index(message)]
        for index, each in reversed(list(enumerate(earlier))):
            if each.role == "user" and _stored_id(each) in self._latest:
                # The answers to it are the session's own, whatever ids the client gave them.
                return [later for later in earlier[index + 1 :] if later.role == "user"]
        return list(earlier)


def quoted_lines(message: Message) -> Iterator[str]:
    """Quoted, so that no message can pass for several."""
    if message.role in ("user", "assistant", "tool") and message.text:
        yield f"{message.role}: {json.dumps(message.text, ensure_ascii=False)}"
    for call in message.calls:
        yield f"assistant called: {compact_json({'name': call.name, 'arguments': call.arguments})}"


def _stored_id(message: Message) -> str:
    """The id to store. A client may use any text as an id, so one that does not fit is hashed."""
    fits = 0 < len(message.id) <= MAX_NAME_LENGTH and message.id.isprintable()
    return message.id if fits else _key("id", message.id)


def _key(*parts: str) -> str:
    # Stored keys and ids have this prefix, whichever protocol brought them.
    return "ag-ui:" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def logged_id(session_id: str, seq: int) -> str:
    """The id of a message that came from the log, not from the client. It is the same in every run."""
    return f"{session_id}.{seq}"


def seq_in_id(session_id: str, message_id: str) -> int:
    """The seq in such an id, or 0 for any other id."""
    found = re.fullmatch(rf"{re.escape(session_id)}\.([0-9]{{1,10}})", message_id)
    return int(found[1]) if found and int(found[1]) < 2**32 else 0


def shown_text(sent: ev.Input) -> str:
    return sent.request.decode(errors="replace") or sent.text
