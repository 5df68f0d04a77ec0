"""Translates an AG-UI request: its messages, and its answers to the interrupts of the run before it."""

import functools
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from pilothouse._http.conversation.changes import Ask
from pilothouse._http.conversation.messages import (
    ChatRequest,
    MadeCall,
    Message,
    OtherPart,
    Part,
    client_tool,
    image_at,
    is_question,
)
from pilothouse._http.conversation.thread import Command
from pilothouse._log.events import enum_word, payload
from pilothouse.errors import invalid
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import Attachment

_CANCELLED = "the user cancelled the request"


def parse(body: dict[str, Any]) -> tuple[ag.RunAgentInput, ChatRequest]:
    try:
        given = ag.RunAgentInput.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid(
            f"the body is not an AG-UI RunAgentInput ({'.'.join(map(str, first['loc']))}: {first['msg']})",
            "correct that field",
        ) from None
    entries = {entry.interrupt_id: entry for entry in given.resume or ()}
    return given, ChatRequest(
        [_message(each) for each in given.messages],
        tools=[client_tool(tool.name, tool.description, tool.parameters) for tool in given.tools or ()],
        context=_context(given),
        decide=functools.partial(_decide, entries) if entries else None,
    )


def _message(message: ag.Message) -> Message:
    if isinstance(message, ag.ActivityMessage):
        return Message(message.id, "other")
    content = message.content or ""
    parts = [content] if isinstance(content, str) else [_part(each) for each in content]
    if isinstance(message, ag.ToolMessage):
        return Message(message.id, "tool", parts, call_id=message.tool_call_id, error=message.error or "")
    made = message.tool_calls if isinstance(message, ag.AssistantMessage) else None
    calls = [MadeCall(each.id, each.function.name, each.function.arguments) for each in made or ()]
    return Message(message.id, "system" if message.role == "developer" else message.role, parts, calls)


def _part(part: ag.ContentPart) -> Part:
    if isinstance(part, ag.TextPart):
        return part.text
    if isinstance(part, ag.ImagePart) and isinstance(part.source, ag.DataSource):
        return Attachment(media_type=part.source.mime_type, data=part.source.value)
    if isinstance(part, ag.ImagePart) and isinstance(part.source, ag.UrlSource):
        return image_at(part.source.value)
    return OtherPart(part.type)


def _context(request: ag.RunAgentInput) -> dict[str, Any]:
    """Each description is a key. Values that share one become a list."""
    grouped: dict[str, list[str]] = {}
    for item in request.context or ():
        grouped.setdefault(item.description, []).append(item.value)
    return {key: values if values[1:] else values[0] for key, values in grouped.items()}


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


def interrupt_for(ask: Ask) -> ag.Interrupt:
    action, child_agent = ask.action, ask.child_agent
    is_approval = action.kind == api.ACTION_KIND_APPROVAL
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
        tool_call_id=ask.call_id,
        response_schema=schema,
        expires_at=action.expire_time.ToJsonString() if action.HasField("expire_time") else None,
        metadata={
            "kind": enum_word(api.ActionKind, action.kind),
            "tool": action.tool,
            "arguments": payload(action.arguments),
            **({"agent": child_agent, "sessionId": action.session_id} if child_agent else {}),
        },
    )


def _decide(entries: Mapping[str, ag.ResumeEntry], action: api.PendingAction) -> Command | None:
    if not (entry := entries.get(action.request_id)):
        return None
    if entry.status == "resolved":
        return _resolution(action, entry)
    gave_up = all(each.status == "cancelled" for each in entries.values())
    if action.kind == api.ACTION_KIND_APPROVAL and not gave_up:
        return api.RespondRequest(request_id=action.request_id, approved=False, reason=_CANCELLED)
    return api.CancelRequest(reason=_CANCELLED)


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
