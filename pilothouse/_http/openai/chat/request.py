"""Reads a Chat Completions request: its body, and the headers that say whose it is and if it is a retry."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from pilothouse._common.limits import MAX_NAME_LENGTH
from pilothouse._http.conversation.messages import ChatRequest, MadeCall, Message
from pilothouse._http.openai.errors import bad_value
from pilothouse._http.openai.request import DEFAULTS, HINTS, answer_schema, parts_of, tools_of, validate
from pilothouse._http.openai.retries import Retry
from pilothouse.v1.events_pb2 import ModelSettings

_DEFAULTS = {
    **DEFAULTS,
    "n": [1],
    "logprobs": [False],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}
# `store` is about OpenAI's own evaluation tools, and a `prediction` only saves time.
_IGNORED = {*HINTS, "store", "prediction"} - {"safety_identifier"}
_CONVERSATION_HEADERS = ("x-conversation-id", "x-openwebui-chat-id")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Function(_Strict):
    name: str
    arguments: str = ""


class _ToolCall(_Strict):
    id: str
    function: _Function


class _Message(_Strict):
    """Clients send back the messages that they got, with fields of their own, so others are ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    model: str
    messages: Annotated[list[_Message], Field(min_length=1)]
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    user: Annotated[str, Field(max_length=MAX_NAME_LENGTH)] = ""
    safety_identifier: str = ""
    metadata: dict[str, str] = {}
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[
        list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
    ] = []
    reasoning_effort: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(include={*ModelSettings.DESCRIPTOR.fields_by_name, "max_completion_tokens"})


@dataclass(frozen=True)
class Completion:
    body: Body
    chat: ChatRequest
    # The client's name for the conversation, and for the person. Either may be empty.
    conversation: str
    user: str
    idempotency_key: str
    retry: Retry | None


def parse(headers: Mapping[str, str], given: dict[str, Any]) -> Completion:
    body = validate(Body, given, _DEFAULTS, _IGNORED)
    messages = [_message(each, f"messages[{index}]") for index, each in enumerate(body.messages)]
    if not any(each.role == "user" for each in messages):
        raise bad_value("messages", "none has the role `user`", "add the message that the agent is to answer")
    key = headers.get("idempotency-key", "")
    return Completion(
        body,
        ChatRequest(
            messages,
            tools=tools_of(body.tools, body.tool_choice),
            answer_schema=answer_schema(body.response_format, "response_format"),
        ),
        conversation=next(filter(None, map(headers.get, _CONVERSATION_HEADERS)), ""),
        user=body.user or headers.get("x-openwebui-user-id", ""),
        idempotency_key=key and digest(key),
        retry=Retry.of(headers),
    )


def _message(message: _Message, param: str) -> Message:
    if message.role == "tool" and not message.tool_call_id:
        raise bad_value(f"{param}.tool_call_id", "a tool message must name the call that it answers")
    return Message(
        param,
        "system" if message.role == "developer" else message.role,
        parts_of(message.content or message.refusal, f"{param}.content"),
        [MadeCall(each.id, each.function.name, each.function.arguments) for each in message.tool_calls or ()],
        call_id=message.tool_call_id or "",
    )


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
