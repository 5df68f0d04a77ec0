"""Translates what `useChat` sends: its messages, with the answers that it keeps in their tool parts."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from pilothouse._common.text import compact_json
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
from pilothouse._http.conversation.stored import logged_id
from pilothouse._http.conversation.thread import Command
from pilothouse.errors import invalid
from pilothouse.v1 import session_pb2 as api

# The key of our own facts in a part's provider metadata, which the client keeps and sends back.
PROVIDER = "pilothouse"
ANSWERED = ("output-available", "output-error", "output-denied")


class _Shape(BaseModel):
    # The SDK adds fields in each release, and a page may add its own.
    model_config = ConfigDict(strict=True, alias_generator=to_camel, validate_by_name=True)


class Approval(_Shape):
    id: str
    approved: bool | None = None
    reason: str | None = None


class Origin(_Shape):
    """Where in the log a part came from."""

    # The id of a text.
    id: str = ""
    # This part says that these texts are void.
    retracts: list[str] = []
    # It is a subagent's call, whose result is not in this session's log.
    of_subagent: bool = False


class _Metadata(_Shape):
    pilothouse: Origin = Origin()


class UiPart(_Shape):
    type: str
    id: str | None = None
    state: str | None = None
    text: str | None = None
    url: str | None = None
    media_type: str | None = None
    data: Any = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    input: Any = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: Approval | None = None
    provider_metadata: _Metadata | None = None
    call_provider_metadata: _Metadata | None = None

    @property
    def origin(self) -> Origin:
        return (self.provider_metadata or self.call_provider_metadata or _Metadata()).pilothouse

    @property
    def tool(self) -> str:
        return self.tool_name or self.type.removeprefix("tool-")

    @property
    def result(self) -> str:
        if self.output is None:
            return ""
        return self.output if isinstance(self.output, str) else compact_json(self.output)

    @property
    def error(self) -> str:
        return (self.error_text or "The tool failed.") if self.state == "output-error" else ""


class UiMessage(_Shape):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: list[UiPart]
    metadata: Any = None

    def fact(self, name: str) -> str:
        """From the metadata that we gave it. A page may have put anything in its place."""
        return str(self.metadata.get(name) or "") if isinstance(self.metadata, dict) else ""


class _Tool(_Shape):
    description: str | None = None
    parameters: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("parameters", "inputSchema")
    )


class UiRequest(_Shape):
    id: str = Field(min_length=1)
    messages: list[UiMessage] = Field(min_length=1)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    # The page adds these to the transport's `body`.
    tools: dict[str, _Tool] | None = None
    system: str | None = None
    context: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_one_message(cls, body: dict[str, Any]) -> dict[str, Any]:
        """A page whose server keeps the history often sends only the last message."""
        return {"messages": [body["message"]], **body} if "message" in body else body

    @field_validator("tools", mode="before")
    @classmethod
    def _take_a_list(cls, tools: Any) -> Any:
        is_list = isinstance(tools, list) and all(
            isinstance(t, dict) and isinstance(t.get("name"), str) for t in tools
        )
        return {tool["name"]: tool for tool in tools} if is_list else tools

    @property
    def regenerates(self) -> bool:
        return self.trigger == "regenerate-message"

    @property
    def continued(self) -> UiMessage | None:
        """The message to which the client adds the stream's parts, unless it starts a new one."""
        # It is an earlier one if the user has answered a call in that one.
        named = next((each for each in self.messages if each.id == self.message_id), self.messages[-1])
        return named if named.role == "assistant" and not self.regenerates else None


def parse(body: dict[str, Any]) -> tuple[UiRequest, ChatRequest]:
    try:
        given = UiRequest.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid(
            f"the body is not a useChat request ({'.'.join(map(str, first['loc']))}: {first['msg']})",
            "correct that field",
        ) from None
    system = [Message("system", "system", [given.system])] if given.system else []
    calls = {part.tool_call_id: part for each in given.messages for part in each.parts if part.tool_call_id}
    return given, ChatRequest(
        [*system, *(message for each in given.messages for message in _messages(each))],
        tools=[
            client_tool(name, t.description or "", t.parameters) for name, t in (given.tools or {}).items()
        ],
        context=given.context,
        decide=functools.partial(_decide, calls),
    )


def _messages(message: UiMessage) -> Iterator[Message]:
    if message.role != "assistant":
        said = [_part(each) for each in message.parts if each.type in ("text", "file")]
        yield Message(message.id, message.role, said)
        return
    yield Message(message.id, "assistant")
    if (seq := message.fact("inputSeq")).isascii() and seq.isdigit() and len(seq) <= 10:
        # It tells how far the client has come, even if the answer has no text.
        yield Message(logged_id(message.fact("sessionId"), int(seq)), "other")
    texts: dict[str, tuple[str, list[str]]] = {}
    for index, part in enumerate(message.parts):
        for name in part.origin.retracts:
            texts.pop(name, None)
        if part.type in ("text", "reasoning") and not part.origin.retracts:
            # A text that was cut goes on in a later part.
            texts.setdefault(part.origin.id or f"{message.id}#{index}", (part.type, []))[1].append(
                part.text or ""
            )
    for name, (kind, pieces) in texts.items():
        yield Message(name, "assistant" if kind == "text" else "reasoning", ["".join(pieces)])
    for part in message.parts:
        if call_id := part.tool_call_id:
            yield Message(
                call_id, "assistant", calls=[MadeCall(call_id, part.tool, compact_json(part.input))]
            )
            if part.state in ANSWERED:
                yield Message(f"{call_id}.result", "tool", [part.result], call_id=call_id, error=part.error)


def _part(part: UiPart) -> Part:
    if part.type == "text":
        return part.text or ""
    return image_at(part.url or "") if (part.media_type or "").startswith("image") else OtherPart("file")


def _decide(calls: Mapping[str, UiPart], action: api.PendingAction) -> Command | None:
    if not (part := calls.get(action.call_id)):
        return None
    if is_question(action) and part.state == "output-available":
        return api.RespondRequest(request_id=action.request_id, result=part.result)
    # A call may be asked about twice, and an answer counts only for the request that the user saw.
    answer = part.approval if part.state == "approval-responded" else None
    if answer and answer.id == action.request_id and answer.approved is not None:
        return api.RespondRequest(request_id=answer.id, approved=answer.approved, reason=answer.reason or "")
    return None
