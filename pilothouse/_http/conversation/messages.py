"""A chat request in no protocol's words. Each front door translates its own into this."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from starlette.requests import Request

from pilothouse._common.limits import MIB
from pilothouse._common.text import compact_json
from pilothouse._http.conversation.thread import Command
from pilothouse._http.decoding import parse_object
from pilothouse._http.grpc_client import GrpcClient, bearer_key
from pilothouse._log.awaits import WAIT_FOR_INPUT
from pilothouse._server.http_bodies import read_body
from pilothouse.config import Config
from pilothouse.errors import invalid
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import Attachment, Input, ModelSettings, ToolSchema

T = TypeVar("T")

# A request holds the whole conversation.
MAX_BODY_BYTES = 16 * MIB
# The text of a message that has only images.
IMAGE_ONLY = "[image]"
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,(.*)", re.DOTALL)


@dataclass(frozen=True)
class OtherPart:
    """One that an agent cannot take. It is refused in a new message, and only named in an old one."""

    type: str


Part = str | Attachment | OtherPart
Role = Literal["system", "user", "assistant", "reasoning", "tool", "other"]


@dataclass(frozen=True)
class MadeCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    # A user's message is stored once for each id and content.
    id: str
    role: Role
    parts: Sequence[Part] = ()
    # An assistant's.
    calls: Sequence[MadeCall] = ()
    # A tool's: the call that it answers, and how that failed.
    call_id: str = ""
    error: str = ""

    @property
    def text(self) -> str:
        """A part that is not text is only named."""
        return _text_of(self.parts)

    def as_request(self) -> tuple[str, list[Attachment]]:
        """Its text, and the images that it carries itself."""
        images = [part for part in self.parts if isinstance(part, Attachment)]
        text = _text_of([part for part in self.parts if not isinstance(part, Attachment)])
        # A request must have some text.
        return text if text.strip() or not images else IMAGE_ONLY, images

    def check_parts(self) -> None:
        is_result = self.role == "tool"
        for part in self.parts:
            if isinstance(part, OtherPart) or (is_result and not isinstance(part, str)):
                rule = "agents take only text and inline images, and fetch no URL"
                raise invalid(
                    f"message {self.id} has a part of type {_type_of(part)}, "
                    f"but {'a result is only text' if is_result else rule}",
                    "send the message without it",
                )


def _text_of(parts: Sequence[Part]) -> str:
    return "\n\n".join(part if isinstance(part, str) else f"[{_type_of(part)} left out]" for part in parts)


def _type_of(part: Attachment | OtherPart) -> str:
    return part.type if isinstance(part, OtherPart) else "image"


def image_at(url: str) -> Attachment | OtherPart:
    """Only a data URL holds an image. No other is fetched."""
    found = _DATA_URL.fullmatch(url)
    return Attachment(media_type=found[1], data=found[2]) if found else OtherPart("image")


def client_tool(name: str, description: str, schema: object) -> ToolSchema:
    """A tool may leave out its schema, or the schema's type."""
    schema = schema or {"properties": {}}
    parameters = compact_json({"type": "object", **schema} if isinstance(schema, dict) else schema)
    return ToolSchema(name=name, description=description, parameters=parameters.encode())


def is_question(action: api.PendingAction) -> bool:
    """A workflow's. It is for a person, where other external calls are for the page's own tools."""
    return action.tool == WAIT_FOR_INPUT


@dataclass(frozen=True)
class ChatRequest:
    # All that the client sent. The last user message is the request, and tool messages answer calls.
    messages: Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    # Facts for the model. Of an end user's, only the time zone is taken.
    context: dict[str, Any] | None = None
    answer_schema: bytes = b""
    model_settings: ModelSettings = field(default_factory=ModelSettings)
    # The client's answer to an approval, a question or a reconciliation. A CancelRequest needs no turn id.
    decide: Callable[[api.PendingAction], Command | None] | None = None

    @property
    def message(self) -> Message | None:
        return next((each for each in reversed(self.messages) if each.role == "user"), None)

    @property
    def only_reads(self) -> bool:
        return not (self.decide or any(each.role in ("user", "tool") for each in self.messages))

    def asks_as(self, sent: Input) -> bool:
        """It has the tools, the schema and the settings that were sent before."""
        # An end user sees only the names of tools.
        same_tools = [each.name for each in self.tools] == [each.name for each in sent.client_tools]
        return same_tools and (self.answer_schema, self.model_settings) == (
            sent.answer_schema,
            sent.model_settings,
        )

    def asks_more_than(self, sent: Input) -> bool:
        """The turn that `sent` began cannot give what this asks for, since it keeps what it began with."""
        has = {each.name for each in sent.client_tools}
        return (
            any(each.forced or each.name not in has for each in self.tools)
            or self.answer_schema not in (b"", sent.answer_schema)
            or self.model_settings not in (ModelSettings(), sent.model_settings)
        )

    def answers(self, snapshot: api.GetSnapshotResponse, *, from_user: bool) -> Iterator[Command]:
        """The commands for its answers. One to an action that no longer waits is a repeat or is late."""
        results = {each.call_id: each for each in self.messages if each.role == "tool"}
        for action in snapshot.actions:
            if action.kind == api.ACTION_KIND_EXTERNAL and not is_question(action):
                if (message := results.get(action.call_id)) and (action.for_user or not from_user):
                    message.check_parts()
                    text = "\n\n".join(filter(None, [message.text, message.error]))
                    yield api.RespondRequest(
                        request_id=action.request_id, result=text, is_error=bool(message.error)
                    )
            elif self.decide and (command := self.decide(action)):
                if isinstance(command, api.CancelRequest):
                    yield api.CancelRequest(turn_id=snapshot.session.turn_id, reason=command.reason)
                    return
                yield command


async def read_request(
    client: GrpcClient, config: Config, request: Request, parse: Callable[[dict[str, Any]], T]
) -> tuple[str, T]:
    """The caller's key, and what `parse` makes of the JSON body, in a thread."""

    def decode(body: bytes) -> T:
        # JavaScript cuts strings inside a character. Such a message would be resent, and refused, for ever.
        body = _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
        return parse(parse_object(body, config.limits.json_depth))

    key = bearer_key(request)
    async with client.reporting_bad_key_first(key) as check_key:
        body = await read_body(request, MAX_BODY_BYTES, check_key=check_key)
        return key, await asyncio.to_thread(decode, body)
