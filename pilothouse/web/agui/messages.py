"""Finds what is new in the history that a client resends, and words it as commands."""

import hashlib
import json
from collections.abc import Iterator, Sequence

from ag_ui import core as ag

from pilothouse.limits import KIB, MAX_INPUT_BYTES, MAX_NAME_LENGTH
from pilothouse.text import clip
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.web.agui.reading import check_parts, context_of, request_in, text_of, tools_of

EARLIER_NOTE = "[Earlier in this conversation, as the application reports it:]\n\n{}"
EDIT_NOTE = "[The user edited an earlier message. The next one replaces this: {}]"
INSTRUCTIONS_NOTE = "[Instructions from the application:]\n\n{}"
# More go as one note, since an inbox that they filled would refuse the message for ever.
_MAX_INSTRUCTION_NOTES = 32


def minted_id(session_id: str, seq: int) -> str:
    """The id of a message that the log made. It is the same in every run."""
    return f"{session_id}.{seq}"


def shown_text(said: ev.Input) -> str:
    return said.request.decode(errors="replace") or said.text


class Stored:
    """The user messages that a session has. An edit keeps its id, so each is known by its id and content."""

    def __init__(self, snapshot: api.GetSnapshotResponse) -> None:
        self._entries: dict[tuple[str, ...], api.Entry] = {}
        self._latest_text: dict[str, str] = {}
        self._instructions: list[str] = []
        for entry in snapshot.entries:
            said = entry.input.input
            if said.kind == ev.INPUT_KIND_INJECT:
                stands = entry.input.state != api.INPUT_STATE_DISCARDED
                if stands and said.text.startswith(INSTRUCTIONS_NOTE.format("")):
                    self._instructions.append(said.text)
            elif entry.HasField("input"):
                text = shown_text(said)
                for name in filter(
                    None, [said.message_id, minted_id(snapshot.session.session_id, entry.seq)]
                ):
                    self._entries[name, text, *(image.data for image in said.images)] = entry
                    # A client that reads the thread is sent only the text.
                    self._entries.setdefault((name, text), entry)
                    self._latest_text[name] = text

    def find(self, message: ag.UserMessage) -> api.Entry | None:
        text, images = request_in(message)
        return self._entries.get((_name(message), text, *(image.data for image in images)))

    def commands(
        self, request: ag.RunAgentInput, message: ag.UserMessage
    ) -> list[api.InjectRequest | api.SubmitRequest]:
        """Those that store a new message. Their keys make two requests at once store it once."""
        check_parts(message)
        text, images = request_in(message)
        notes = [clip(note, MAX_INPUT_BYTES) for note in self._notes(request.messages, message)]
        return [
            *(
                api.InjectRequest(text=note, idempotency_key=_key("note", message.id, text, note))
                for note in notes
            ),
            api.SubmitRequest(
                text=text,
                images=images,
                message_id=_name(message),
                context=context_of(request),
                client_tools=tools_of(request),
                supersede=True,
                idempotency_key=_key("message", message.id, text, *(image.data for image in images)),
            ),
        ]

    def _notes(self, messages: Sequence[ag.Message], message: ag.UserMessage) -> Iterator[str]:
        yield from self._new_instructions(messages)
        if lines := [line for each in self._unseen_before(messages, message) for line in _lines(each)]:
            yield EARLIER_NOTE.format("\n".join(lines))
        if replaced := self._latest_text.get(_name(message)):
            yield EDIT_NOTE.format(json.dumps(clip(replaced, KIB), ensure_ascii=False))

    def _new_instructions(self, messages: Sequence[ag.Message]) -> list[str]:
        given = (
            each.content for each in messages if isinstance(each, ag.SystemMessage | ag.DeveloperMessage)
        )
        texts = list(dict.fromkeys(text for text in given if text.strip()))
        if len(texts) > _MAX_INSTRUCTION_NOTES:
            texts = ["\n\n".join(texts)]
        notes = [clip(INSTRUCTIONS_NOTE.format(text), MAX_INPUT_BYTES) for text in texts]
        if unseen := [note for note in notes if note not in self._instructions]:
            return unseen
        # An application that goes back to earlier instructions must not leave the model with the later ones.
        return notes if notes and self._instructions[-1] not in notes else []

    def _unseen_before(self, messages: Sequence[ag.Message], message: ag.UserMessage) -> list[ag.Message]:
        earlier = messages[: messages.index(message)]
        for index, each in reversed(list(enumerate(earlier))):
            if isinstance(each, ag.UserMessage) and _name(each) in self._latest_text:
                # The answers to it are the session's own, whatever ids the client gave them.
                return [later for later in earlier[index + 1 :] if isinstance(later, ag.UserMessage)]
        return list(earlier)


def _lines(message: ag.Message) -> Iterator[str]:
    """Quoted, so that no message can pass for several."""
    if isinstance(message, ag.UserMessage | ag.AssistantMessage | ag.ToolMessage) and message.content:
        yield f"{message.role}: {json.dumps(text_of(message.content), ensure_ascii=False)}"
    if isinstance(message, ag.AssistantMessage):
        for call in message.tool_calls or ():
            yield f"assistant called: {call.function.model_dump_json()}"


def _name(message: ag.UserMessage) -> str:
    """AG-UI takes any text as an id."""
    fits = 0 < len(message.id) <= MAX_NAME_LENGTH and message.id.isprintable()
    return message.id if fits else _key("id", message.id)


def _key(*parts: str) -> str:
    return "ag-ui:" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
