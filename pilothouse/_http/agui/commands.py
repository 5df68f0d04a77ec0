"""Turns an AG-UI request into commands for the session: its new message, and its answers to interrupts.

A client resends the whole conversation with each request, so most of the work is to find what is new.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, TypeVar

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from pilothouse._common.dates import TIME_ZONE_KEY
from pilothouse._common.limits import KIB, MAX_INPUT_BYTES, MAX_INPUTS_SOUGHT, MAX_NAME_LENGTH
from pilothouse._common.text import clip, compact_json
from pilothouse._http.agui.thread import Command, Thread
from pilothouse._log.awaits import WAIT_FOR_INPUT
from pilothouse._log.events import enum_word, payload
from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import Attachment, ToolSchema

EARLIER_NOTE = "[Earlier in this conversation, as the application reports it:]\n\n{}"
EDIT_NOTE = "[The user edited an earlier message. The next one replaces this: {}]"
INSTRUCTIONS_NOTE = "[Instructions from the application:]\n\n{}"
# Any more are joined into one note. Otherwise they could fill the inbox, and the message would never fit.
_MAX_INSTRUCTION_NOTES = 32
# Instructions are sent again once this many other notes have followed them.
_NOTES_RECALLED = 100

_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,(.*)", re.DOTALL)
_CANCELLED = "the user cancelled the request"

Content = str | Sequence[ag.ContentPart]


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
    async def look_up(cls, thread: Thread, messages: Sequence[ag.Message]) -> Self:
        """Reads enough to tell whether the last user message is new, and if so what must go before it."""
        stored = cls(thread.session_id)
        sent = [each for each in reversed(messages) if isinstance(each, ag.UserMessage)]
        instructs = any(isinstance(each, ag.SystemMessage | ag.DeveloperMessage) for each in messages)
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

    def find(self, message: ag.UserMessage) -> api.QueuedInput | None:
        text, images = request_in(message)
        return self._inputs.get((_stored_id(message), text, *(image.data for image in images)))

    def latest_of(self, messages: Iterable[ag.Message]) -> api.QueuedInput | None:
        """The latest version of the first of these messages whose id the session has."""
        names = (_stored_id(each) for each in messages if isinstance(each, ag.UserMessage))
        return next((self._latest[name] for name in names if name in self._latest), None)

    def commands(
        self, request: ag.RunAgentInput, message: ag.UserMessage, *, from_user: bool
    ) -> list[api.InjectRequest | api.SubmitRequest]:
        """The commands that store a new message. Their keys make two racing requests store it once.

        An end user's page cannot speak for the application, so its notes and context are left out, but for
        its time zone.
        """
        check_parts(message)
        text, images = request_in(message)
        notes = (
            [] if from_user else [clip(n, MAX_INPUT_BYTES) for n in self._notes(request.messages, message)]
        )
        return [
            *(
                api.InjectRequest(text=note, idempotency_key=_key("note", message.id, text, note))
                for note in notes
            ),
            api.SubmitRequest(
                text=text,
                images=images,
                message_id=_stored_id(message),
                context=context_of(request, only=TIME_ZONE_KEY if from_user else ""),
                client_tools=tools_of(request),
                supersede=not from_user,
                idempotency_key=_key("message", message.id, text, *(image.data for image in images)),
            ),
        ]

    def _notes(self, messages: Sequence[ag.Message], message: ag.UserMessage) -> Iterator[str]:
        yield from self._new_instructions(messages)
        if lines := [line for each in self._unseen_before(messages, message) for line in _lines(each)]:
            yield EARLIER_NOTE.format("\n".join(lines))
        if replaced := self._latest.get(_stored_id(message)):
            yield EDIT_NOTE.format(json.dumps(clip(shown_text(replaced.input), KIB), ensure_ascii=False))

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
            if isinstance(each, ag.UserMessage) and _stored_id(each) in self._latest:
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


def _stored_id(message: ag.UserMessage) -> str:
    """The id to store. AG-UI allows any text as an id, so one that does not fit is hashed."""
    fits = 0 < len(message.id) <= MAX_NAME_LENGTH and message.id.isprintable()
    return message.id if fits else _key("id", message.id)


def _key(*parts: str) -> str:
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


def request_in(message: ag.UserMessage) -> tuple[str, list[Attachment]]:
    """Its text, and the images that it carries itself."""
    images = [image for part in _parts(message) if (image := _image(part))]
    if not images:
        return text_of(message.content), []
    text = text_of([part for part in _parts(message) if not _image(part)])
    # A request must have some text.
    return text if text.strip() else "[image]", images


def text_of(content: Content) -> str:
    """A part that is not text is only named."""
    if isinstance(content, str):
        return content
    return "\n\n".join(
        part.text if isinstance(part, ag.TextPart) else f"[{part.type} left out]" for part in content
    )


def only_text(message: ag.ToolMessage) -> str:
    _refuse_others(message, _parts(message), "a result is only text")
    return text_of(message.content)


def check_parts(message: ag.UserMessage) -> None:
    others = [part for part in _parts(message) if not _image(part)]
    _refuse_others(message, others, "agents take only text and inline images, and fetch no URL")


def _parts(message: ag.UserMessage | ag.ToolMessage) -> Sequence[ag.ContentPart]:
    return () if isinstance(message.content, str) else message.content


def _image(part: ag.ContentPart) -> Attachment | None:
    if not isinstance(part, ag.ImagePart):
        return None
    if isinstance(part.source, ag.DataSource):
        return Attachment(media_type=part.source.mime_type, data=part.source.value)
    found = _DATA_URL.fullmatch(part.source.value) if isinstance(part.source, ag.UrlSource) else None
    return Attachment(media_type=found[1], data=found[2]) if found else None


def _refuse_others(message: ag.Message, parts: Sequence[ag.ContentPart], rule: str) -> None:
    for part in parts:
        if not isinstance(part, ag.TextPart):
            raise invalid(
                f"message {message.id} has a part of type {part.type}, but {rule}",
                "send the message without it",
            )


def context_of(request: ag.RunAgentInput, *, only: str = "") -> bytes:
    """Each description is a key. Values that share one become a list."""
    grouped: dict[str, list[str]] = {}
    for item in request.context or ():
        if only in ("", item.description):
            grouped.setdefault(item.description, []).append(item.value)
    facts = {key: values if values[1:] else values[0] for key, values in grouped.items()}
    return compact_json(facts).encode() if facts else b""


def tools_of(request: ag.RunAgentInput) -> list[ToolSchema]:
    return [
        ToolSchema(name=tool.name, description=tool.description, parameters=_parameters(tool.parameters))
        for tool in request.tools or ()
    ]


def _parameters(schema: object) -> bytes:
    """AG-UI lets a tool leave out its schema, or the schema's type."""
    schema = schema or {"properties": {}}
    return compact_json({"type": "object", **schema} if isinstance(schema, dict) else schema).encode()


class _Payload(BaseModel):
    # An ignored key, such as edited arguments, would approve something other than what was meant.
    model_config = ConfigDict(extra="forbid", strict=True, alias_generator=to_camel)


class Approval(_Payload):
    approved: bool
    reason: str | None = None


class Reconciliation(_Payload):
    reason: str = Field(min_length=1)
    result: str | None = None
    is_error: bool = False
    run_again: bool = False

    @model_validator(mode="after")
    def _has_one_outcome(self) -> Self:
        if self.run_again == (self.result is not None):
            raise ValueError("it needs either result or runAgain")
        return self


_Answer = TypeVar("_Answer", Approval, Reconciliation)
_EXAMPLES = {
    Approval: '{"approved": true} or {"approved": false, "reason": "..."}',
    Reconciliation: '{"result": "...", "reason": "..."} or {"runAgain": true, "reason": "..."}',
}


def is_question(action: api.PendingAction) -> bool:
    """A workflow's. It is for a person, where other external calls are for the page's own tools."""
    return action.tool == WAIT_FOR_INPUT


def interrupt_for(action: api.PendingAction, session: api.Session, child_agent: str = "") -> ag.Interrupt:
    """A child's action points at the call that started the child, since the client knows only that call."""
    is_approval = action.kind == api.ACTION_KIND_APPROVAL
    parent_calls = (
        c.call_id for c in session.children for each in c.actions if each.request_id == action.request_id
    )
    call = f"call to {action.tool}" + (f" by the agent {child_agent}" if child_agent else "")
    if is_approval:
        message, schema = f"Allow this {call}?", Approval.model_json_schema()
    elif is_question(action):
        message, schema = action.summary, {"type": "string"}
    else:
        message = f"The {call} stopped reporting, and may have taken effect. What did it do?"
        schema = Reconciliation.model_json_schema()
    return ag.Interrupt(
        id=action.request_id,
        reason="tool_call" if is_approval else "input_required",
        message=message,
        tool_call_id=next(parent_calls, action.call_id),
        response_schema=schema,
        expires_at=action.expire_time.ToJsonString() if action.HasField("expire_time") else None,
        metadata={
            "kind": enum_word(api.ActionKind, action.kind),
            "tool": action.tool,
            "arguments": payload(action.arguments),
            **({"agent": child_agent, "sessionId": action.session_id} if child_agent else {}),
        },
    )


def answers(
    request: ag.RunAgentInput, snapshot: api.GetSnapshotResponse, *, from_user: bool
) -> Iterator[Command]:
    """The commands for a request's answers. One to an action that no longer waits is a repeat or is late."""
    entries = {entry.interrupt_id: entry for entry in request.resume or ()}
    results = {each.tool_call_id: each for each in request.messages if isinstance(each, ag.ToolMessage)}
    gave_up = all(entry.status == "cancelled" for entry in entries.values())
    for action in snapshot.actions:
        if action.kind == api.ACTION_KIND_EXTERNAL and not is_question(action):
            if (message := results.get(action.call_id)) and (action.for_user or not from_user):
                text = "\n\n".join(filter(None, [only_text(message), message.error]))
                yield api.RespondRequest(
                    request_id=action.request_id, result=text, is_error=bool(message.error)
                )
        elif entry := entries.get(action.request_id):
            if entry.status == "resolved":
                yield _resolution(action, entry)
            elif action.kind == api.ACTION_KIND_APPROVAL and not gave_up:
                yield api.RespondRequest(request_id=action.request_id, approved=False, reason=_CANCELLED)
            else:
                yield api.CancelRequest(turn_id=snapshot.session.turn_id, reason=_CANCELLED)
                return


def _resolution(action: api.PendingAction, entry: ag.ResumeEntry) -> Command:
    if action.kind == api.ACTION_KIND_APPROVAL:
        given = {"approved": entry.payload} if isinstance(entry.payload, bool) else entry.payload
        approval = _validate(Approval, given, action)
        return api.RespondRequest(request_id=action.request_id, **approval.model_dump())
    if is_question(action):
        if not isinstance(entry.payload, str):
            raise invalid(f"the answer to interrupt {action.request_id} is not text", "send a string")
        return api.RespondRequest(request_id=action.request_id, result=entry.payload)
    outcome = _validate(Reconciliation, entry.payload, action)
    return api.ReconcileRequest(request_id=action.request_id, **outcome.model_dump(exclude_defaults=True))


def _validate(shape: type[_Answer], given: object, action: api.PendingAction) -> _Answer:
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        where = "payload" + "".join(f".{part}" for part in first["loc"])
        raise invalid(
            f"the answer to interrupt {action.request_id} does not fit ({where}: {first['msg']})",
            f"send {_EXAMPLES[shape]}",
        ) from None
