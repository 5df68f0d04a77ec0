"""Reads the body of a request for a response."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from pilothouse._http.conversation.messages import MadeCall, Message, Role
from pilothouse._http.openai.errors import bad_value, unsupported
from pilothouse._http.openai.request import DEFAULTS, HINTS, answer_schema, parts_of, tools_of, validate
from pilothouse._http.openai.responses.ids import place_of
from pilothouse._log.settings import NEUTRAL
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev

Metadata = Annotated[
    dict[Annotated[str, StringConstraints(max_length=64)], Annotated[str, StringConstraints(max_length=512)]],
    Field(max_length=16),
]

_DEFAULTS = {
    **DEFAULTS,
    "truncation": ["auto", "disabled"],
}
_ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
# Of an earlier response. The session has all that they say.
_ECHOED = ("reasoning", "mcp_call", "mcp_approval_request", "mcp_list_tools")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Text(_Strict):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _Reasoning(_Strict):
    model_config = ConfigDict(extra="forbid")

    effort: str | None = None
    summary: Literal["auto"] | None = None


class _Body(_Strict):
    model: str = Field(min_length=1)
    input: Any = None
    instructions: str = ""
    previous_response_id: str = ""
    conversation: Any = None
    background: bool = False
    store: bool = True
    stream: bool = False
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    text: _Text = _Text()
    include: list[str] = []
    metadata: Metadata = {}
    user: str = ""
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    reasoning: _Reasoning = _Reasoning()


class Approval(_Strict):
    approval_request_id: str
    approve: bool
    reason: str | None = None


class Kept(BaseModel):
    """What the log keeps of a request besides its message, as the input's `client_data`."""

    instructions: str | None = None
    metadata: dict[str, str] = {}
    previous_response_id: str | None = None
    conversation: str | None = None
    # All of `text.format` but the schema.
    format: dict[str, Any] = {}
    # The rest is not shown. This is the `after` of its first response.
    after: int = 0
    # Digests of the body, and of the user's messages in it.
    body: str = ""
    history: str = ""
    # Tells equal requests apart.
    nonce: str = ""

    @classmethod
    def of(cls, request: ev.Input) -> Self:
        try:
            return cls.model_validate_json(request.client_data or b"{}")
        except ValidationError:
            # Another kind of client wrote it.
            return cls()


@dataclass(frozen=True)
class Params:
    model: str
    # Every item but the answers to approvals. One that is no message has the role `other`.
    messages: Sequence[Message]
    approvals: Sequence[Approval]
    instructions: str
    previous_response_id: str
    conversation: str
    background: bool
    store: bool
    stream: bool
    # None if the request says nothing of them.
    tools: Sequence[ev.ToolSchema] | None
    answer_schema: bytes
    # By parameter, as given.
    settings: dict[str, Any]
    format: dict[str, Any]
    metadata: dict[str, str]
    user: str
    # The index in `messages` of the last item that one of our responses gave, or -1.
    last_own: int
    # Digests of the body, of the user's messages, and of those before `last_own`.
    digest: str
    history: str
    history_before: str


def _is_own(message: Message) -> bool:
    return message.role in ("assistant", "other") and place_of(message.id) is not None


def parse(given: dict[str, Any]) -> Params:
    body = validate(_Body, given, _DEFAULTS, (*HINTS, "stream_options"))
    conversation = body.conversation.get("id") if isinstance(body.conversation, dict) else body.conversation
    if body.conversation is not None and not (conversation and isinstance(conversation, str)):
        raise bad_value("conversation", "it is neither an id nor an object with an `id`")
    if conversation and body.previous_response_id:
        raise bad_value("previous_response_id", "`conversation` is set too", "send one of them")
    if (body.background or conversation) and not body.store:
        raise bad_value(
            "store", "a response in the background or in a conversation is stored", "leave it out"
        )
    if body.text.verbosity not in (None, "medium"):
        raise unsupported("text.verbosity", "an agent runs with the settings in its config")
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", "no log probabilities are kept")
    # Some clients take the agent's approval requests only from an MCP server that they have declared.
    tools = [
        tool for tool in body.tools if (tool.get("type"), tool.get("server_label")) != ("mcp", body.model)
    ]
    offered = tools_of(tools, body.tool_choice)
    messages, approvals = read_items(body.input, "input")
    last_own = max((index for index, each in enumerate(messages) if _is_own(each)), default=-1)
    form = body.text.format or {}
    return Params(
        model=body.model,
        messages=messages,
        approvals=approvals,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        conversation=conversation or "",
        background=body.background,
        store=body.store,
        stream=body.stream,
        tools=offered if tools or body.tool_choice == "none" else None,
        answer_schema=answer_schema(body.text.format, "text.format"),
        settings=body.model_dump(include={"max_output_tokens", *NEUTRAL})
        | {"reasoning.effort": body.reasoning.effort},
        format={name: form[name] for name in ("type", "name", "description", "strict") if name in form},
        metadata=body.metadata,
        user=body.user,
        last_own=last_own,
        history=_history_of(messages),
        history_before=_history_of(messages[: last_own + 1]),
        digest=digest({name: value for name, value in given.items() if name != "stream"}),
    )


def read_items(given: object, param: str) -> tuple[list[Message], list[Approval]]:
    if given is None or isinstance(given, str):
        return [Message(param, "user", [given])] if given else [], []
    if not isinstance(given, list):
        raise bad_value(param, "it is neither text nor a list of items")
    read = [_item(item, f"{param}[{index}]") for index, item in enumerate(given)]
    return [each for each in read if isinstance(each, Message)], [e for e in read if isinstance(e, Approval)]


def _item(item: object, param: str) -> Message | Approval:
    """An item of ours keeps its id. Any other is named by its place, for the sake of errors."""
    if not isinstance(item, dict):
        raise bad_value(param, "an item is an object")

    def text(name: str) -> str:
        if not isinstance(value := item.get(name), str):
            raise bad_value(f"{param}.{name}", "it is not text")
        return value

    name = item["id"] if isinstance(item.get("id"), str) and place_of(item["id"]) else param
    match item.get("type") or ("message" if "role" in item else "item_reference"):
        case "message":
            if not (role := _ROLES.get(text("role"))):
                raise bad_value(f"{param}.role", f"it is none of {', '.join(_ROLES)}")
            return Message(name, role, parts_of(item.get("content"), f"{param}.content"))
        case "function_call":
            call = MadeCall(text("call_id"), text("name"), text("arguments"))
            return Message(call.id if place_of(call.id) else param, "assistant", calls=[call])
        case "function_call_output":
            parts = parts_of(item.get("output"), f"{param}.output")
            return Message(param, "tool", parts, call_id=text("call_id"))
        case "mcp_approval_response":
            try:
                return Approval.model_validate(item)
            except ValidationError as error:
                first = error.errors()[0]
                raise bad_value(f"{param}.{first['loc'][0]}", first["msg"]) from None
        case "item_reference" if name == param:
            raise bad_value(f"{param}.id", "it is not the id of an item from this server")
        case kind if kind == "item_reference" or kind in _ECHOED:
            return Message(name, "other")
    raise unsupported(f"{param}.type", "only messages, function calls and approvals are taken")


def check_parts(messages: Iterable[Message]) -> None:
    for message in messages:
        try:
            message.check_parts()
        except Refused as refused:
            raise bad_value(message.id, refused.message, refused.way_out) from None


def _history_of(messages: Iterable[Message]) -> str:
    said = (each.as_request() for each in messages if each.role == "user")
    return digest([[text, *(image.data for image in images)] for text, images in said])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
