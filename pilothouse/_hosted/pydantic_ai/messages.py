"""Translates between the log's messages and Pydantic AI's.

A reply's `framework_data` is a JSON object. Its keys are all optional:

- `response`: the ModelResponse, without the text, reasoning and calls that the log has in its own fields.
  A step that asked no model has none.
- `text`: a checksum of the logged text, which shows whether a plugin has changed it since.
- `request`: the parts that the framework sent after the last response, if they are not just the log's.
  A number stands for the log's part at that position, and `logged` says how many of those there were.
- `closing`: the results of calls that the log does not list, such as the output tool's.
- `feedback`: the parts that the correction after it stands for.
- `read`: by `call_id`, what the model read of the results before it, if the agent's code changed them.
- `outputs`: the positions of the calls that run an output function.
- `repeats`: the first id of each call that this step makes again, in order to ask for an approval.
- `output_due`, `text_output`: the steps before and around a call that `text_output.py` makes.

A result's has `parts` (or `feedback`, for such a call), `text`, and any notes that `calls.py` leaves for the
next step.
"""

import base64
import copy
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    RetryFeedbackPart,
    TextContent,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.usage import RequestUsage, RunUsage
from pydantic_core import from_json, to_json

from pilothouse._common.finish_reasons import cut_by
from pilothouse._common.sendable import is_json_object, wire_name
from pilothouse._hosted.host import redacted_json
from pilothouse.model import AssistantReply, Message, ToolReply, UserText
from pilothouse.provider import Completion
from pilothouse.v1 import events_pb2 as ev

Data = dict[str, Any]

# In the data of a step that calls an output function with the model's text, or gives what it returned.
TEXT_OUTPUT = "text_output"
# The `field` of reasoning that came through the framework.
_REASONING = "pydantic_ai"
_STATUSES = {
    "success": ev.RESULT_STATUS_OK,
    "denied": ev.RESULT_STATUS_DENIED,
    "skipped": ev.RESULT_STATUS_NOT_STARTED,
}
_RETRY_STATUSES = {
    "validation_error": ev.RESULT_STATUS_INVALID_ARGUMENTS,
    "unknown_tool": ev.RESULT_STATUS_NOT_VISIBLE,
    "unavailable_tool": ev.RESULT_STATUS_NOT_VISIBLE,
}
_OUTCOMES: Mapping[int, Any] = {
    ev.RESULT_STATUS_OK: "success",
    ev.RESULT_STATUS_DENIED: "denied",
    ev.RESULT_STATUS_PARKED: "skipped",
    ev.RESULT_STATUS_NOT_STARTED: "skipped",
    ev.RESULT_STATUS_ABORTED: "interrupted",
    # As "failed", the model would read it as an error, and might make the call again.
    ev.RESULT_STATUS_UNKNOWN: "interrupted",
}


def data_of(logged: AssistantReply | ev.AssistantMessage | ev.ToolResult) -> Data:
    """Empty for what another model or another framework wrote."""
    data = from_json(logged.framework_data) if logged.framework_data.startswith(b'{"pydantic_ai":') else {}
    return cast(Data, data.get("pydantic_ai", {}))


def add_data(logged: ev.AssistantMessage | ev.ToolResult, /, **more: object) -> None:
    data: Data = {"pydantic_ai": data_of(logged) | more}
    # It may hold more of what a tool returned than the result's text does.
    logged.framework_data = to_json(redacted_json(data) if isinstance(logged, ev.ToolResult) else data)


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _dump(message: ModelMessage) -> Data:
    (dumped,) = ModelMessagesTypeAdapter.dump_python([message], mode="json", by_alias=True, fallback=repr)
    parts = [{k: v for k, v in part.items() if v is not None or k == "content"} for part in dumped["parts"]]
    return {key: value for key, value in dumped.items() if value is not None} | {"parts": parts}


def _load(dumped: Data) -> Any:
    return ModelMessagesTypeAdapter.validate_json(to_json([dumped]))[0]


def dump_parts(parts: Sequence[ModelRequestPart]) -> list[Any]:
    return cast(list[Any], _dump(ModelRequest(parts))["parts"])


def load_parts(dumped: Any) -> list[ModelRequestPart]:
    return list(_load({"kind": "request", "parts": dumped}).parts) if dumped else []


def usage_of(usage: RequestUsage | RunUsage) -> ev.Usage:
    return ev.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.output_reasoning_tokens or usage.details.get("reasoning_tokens", 0),
    )


# Responses


def text_of(response: ModelResponse) -> str:
    return "".join(part.content for part in response.parts if isinstance(part, TextPart))


def call_of(part: ToolCallPart) -> ev.ToolCall:
    arguments = part.args if isinstance(part.args, str) else part.args_as_json_str()
    encoded = arguments.encode(errors="replace")
    return ev.ToolCall(name=part.tool_name, arguments=encoded, provider_id=part.tool_call_id)


def has_object_arguments(call: ev.ToolCall) -> bool:
    return not call.arguments.strip() or is_json_object(call.arguments)


def completion_of(
    response: ModelResponse, listed: Sequence[ToolCallPart] | None = None, answer: str | None = None
) -> Completion:
    """`listed` are the calls that the log gets, and `answer` its text, if not the response's own."""
    listed = response.tool_calls if listed is None else listed
    positions = {id(part): position for position, part in enumerate(listed)}
    calls = [call_of(part) for part in listed]
    text = text_of(response) if answer is None else answer
    message = ev.AssistantMessage(
        text=text,
        usage=usage_of(response.usage) if response.usage.has_values() else None,
        finish_reason=response.finish_reason or "",
        cut=cut_by(response.finish_reason or ""),
    )
    dumped = _dump(replace(response, run_id=None, conversation_id=None))
    dumped["usage"] = {key: value for key, value in dumped["usage"].items() if value}
    for part, kept in zip(response.parts, dumped["parts"], strict=True):
        if isinstance(part, TextPart) and part.content == text:
            del kept["content"]
        elif isinstance(part, ThinkingPart):
            # A signature holds for the exact text, and the log's copy has any secrets taken out.
            data = kept if part.signature else {k: v for k, v in kept.items() if k != "content"}
            message.reasoning.add(field=_REASONING, text=part.content, data=to_json(data))
            kept.clear()
            kept["reasoning"] = len(message.reasoning) - 1
        elif (position := positions.get(id(part))) is not None:
            call, kept["call"] = calls[position], position
            call.cut_off = message.cut == ev.CUT_REASON_LENGTH and not has_object_arguments(call)
            del kept["tool_call_id"]
            if has_object_arguments(call):
                kept.pop("args", None)
            if wire_name(call) == call.name:
                del kept["tool_name"]
    add_data(message, response=dumped, text=_checksum(text))
    return Completion(message, calls)


def _call_part(call: ev.ToolCall) -> ToolCallPart:
    return ToolCallPart(call.name, call.arguments.decode(errors="replace"), call.provider_id)


def _thinking(reasoning: ev.Reasoning) -> Data:
    return {"content": reasoning.text, **from_json(reasoning.data)}


def response_of(reply: AssistantReply, data: Data) -> ModelResponse:
    """The calls that the log lists come back in the order in which the model made them."""
    dumped = data.get("response")
    if dumped is None:
        parts: list[ModelResponsePart] = [TextPart(reply.text)] if reply.text else []
        return ModelResponse([*parts, *map(_call_part, reply.calls)], model_name=reply.made_by[1] or None)
    is_intact = _is_intact(reply, data)
    calls = dict(enumerate(reply.calls))
    rebuilt: list[Data] = []
    for kept in dumped["parts"]:
        if "reasoning" in kept:
            rebuilt += map(_thinking, reply.reasoning[kept["reasoning"] :][:1])
        elif not is_intact:
            continue
        elif "call" in kept:
            call = calls.pop(kept["call"])
            arguments = call.arguments.decode(errors="replace")
            rebuilt.append(
                {"tool_name": call.name, "args": arguments, "tool_call_id": call.provider_id} | kept
            )
        else:
            rebuilt.append({"content": reply.text} | kept if kept["part_kind"] == "text" else kept)
    response: ModelResponse = _load(dumped | {"parts": rebuilt})
    if not is_intact:
        response.parts = [*response.parts, *response_of(reply, {}).parts]
    return response


def _is_intact(reply: AssistantReply, data: Data) -> bool:
    listed = sum("call" in kept for kept in data["response"]["parts"])
    return listed == len(reply.calls) and data["text"] == _checksum(reply.text)


# Results


def _files_in(dumped: Any) -> Iterator[Data]:
    if isinstance(dumped, dict) and dumped.get("kind") == "binary" and "media_type" in dumped:
        yield dumped
    elif isinstance(dumped, dict | list):
        for each in dumped.values() if isinstance(dumped, dict) else dumped:
            yield from _files_in(each)


def _prompt_text(part: UserPromptPart) -> str:
    items = [part.content] if isinstance(part.content, str) else part.content
    texts = (item.content if isinstance(item, TextContent) else item for item in items)
    return "\n\n".join(text for text in texts if isinstance(text, str))


def text_for_model(parts: Sequence[ModelRequestPart]) -> str:
    texts = []
    for part in parts:
        if isinstance(part, ToolReturnPart):
            texts.append(part.model_response_str(wrap_if_error=False))
        elif isinstance(part, UserPromptPart):
            texts.append(_prompt_text(part))
        elif isinstance(part, RetryFeedbackPart):
            texts.append(part.model_response())
    return "\n\n".join(filter(None, texts))


def result_of(
    returned: ToolReturnPart, more: Sequence[ModelRequestPart] = (), text: str | None = None
) -> ev.ToolResult:
    """`more` is what else the call adds to the next request, such as a `ToolReturn`'s content.

    `text` is for the log, if that is not to show what the model reads.
    """
    status = _STATUSES.get(returned.outcome, ev.RESULT_STATUS_ERROR)
    if returned.retry:
        status = _RETRY_STATUSES.get(returned.retry.cause, status)
    result = ev.ToolResult(status=status, text=text_for_model([returned, *more]) if text is None else text)
    parts = dump_parts([returned, *more])
    first = parts[0]
    del first["tool_name"], first["tool_call_id"]
    if first["content"] == result.text:
        del first["content"]
    elif to_json(first["content"]) == result.text.encode():
        del first["content"]
        first["is_json"] = True
    for file in _files_in([part.get("content") for part in parts]):
        data = base64.b64encode(base64.urlsafe_b64decode(file.pop("data"))).decode()
        result.attachments.add(media_type=file["media_type"], data=data)
    add_data(result, parts=parts, text=_checksum(result.text))
    return result


def text_result(answer: str | None, feedback: Sequence[ModelRequestPart]) -> ev.ToolResult:
    """Of an output function that took the model's text. With no answer, the text was refused."""
    if answer is None:
        result = ev.ToolResult(status=ev.RESULT_STATUS_ERROR, text=text_for_model(feedback))
    else:
        result = ev.ToolResult(status=ev.RESULT_STATUS_OK, text=answer)
    add_data(result, feedback=dump_parts(feedback), text=_checksum(result.text))
    return result


def _text_result_parts(result: ev.ToolResult) -> list[ModelRequestPart]:
    data = data_of(result)
    if result.status == ev.RESULT_STATUS_OK:
        return []
    if "feedback" in data and data["text"] == _checksum(result.text):
        return load_parts(data["feedback"])
    return [UserPromptPart(f"Your answer was passed to its output function. {result.text}")]


def _with_files(text: str, attachments: Sequence[ev.Attachment]) -> str | list[UserContent]:
    files = [
        BinaryContent.narrow_type(BinaryContent(base64.b64decode(each.data), media_type=each.media_type))
        for each in attachments
        if each.data
    ]
    return [*[text] * bool(text), *files] if files else text


def _result_parts(result: ev.ToolResult, name: str, call_id: str) -> list[ModelRequestPart]:
    data = data_of(result)
    if "parts" not in data:
        outcome = _OUTCOMES.get(result.status, "failed")
        return [ToolReturnPart(name, _with_files(result.text, result.attachments), call_id, outcome=outcome)]
    first, *more = data["parts"]
    first |= {"tool_name": name, "tool_call_id": call_id}
    files = list(_files_in([part.get("content") for part in data["parts"]]))
    kept = [each.data for each in result.attachments if each.data]
    if data["text"] == _checksum(result.text) and len(files) == len(kept):
        for file, encoded in zip(files, kept, strict=True):
            file["data"] = encoded
        first.setdefault("content", from_json(result.text) if first.pop("is_json", False) else result.text)
        return load_parts([first, *more])
    # It was cut short or rewritten, and the model may read nothing else of it.
    first |= {"content": "", "tool_kind": None}
    returned, *records = load_parts([first, *(part for part in more if "content" not in part)])
    return [replace(cast(Any, returned), content=_with_files(result.text, result.attachments)), *records]


# Requests


def request_data(sent: Sequence[ModelRequestPart], logged: Sequence[ModelRequestPart]) -> Data:
    """What `History` needs to make the parts that were sent from those that the log gave."""
    if list(sent) == list(logged):
        return {}
    kept = [logged.index(part) if part in logged else dump_parts([part])[0] for part in sent]
    return {"request": kept, "logged": len(logged)}


def _as_sent(logged: list[ModelRequestPart], data: Data) -> list[ModelRequestPart]:
    if "request" not in data or data["logged"] != len(logged):
        return logged
    return [logged[kept] if isinstance(kept, int) else load_parts([kept])[0] for kept in data["request"]]


class History:
    """The translation of one conversation that only grows, so that each message is read once."""

    def __init__(self) -> None:
        self.messages: list[ModelMessage] = []
        # What follows the last of `messages`: the next request, as far as the log has it.
        self.parts: list[ModelRequestPart] = []
        # For each of the log's messages, how many of `messages` come before it.
        self.positions: list[int] = []
        # The tool's name and the framework's id, by the `call_id` of each call in the last reply.
        self.calls: dict[str, tuple[str, str]] = {}
        self._feedback: tuple[str, list[ModelRequestPart]] | None = None

    def copy(self) -> "History":
        other = copy.copy(self)
        other.messages, other.parts, other.positions = [*self.messages], [*self.parts], [*self.positions]
        return other

    def read(self, messages: Sequence[Message]) -> "History":
        for message in messages[len(self.positions) :]:
            self.positions.append(len(self.messages))
            match message:
                case UserText(text, images):
                    self._add_text(text, images)
                case AssistantReply():
                    self._add_reply(message)
                case ToolReply(result):
                    self._add_result(result)
        return self

    def _add_text(self, text: str, images: Sequence[ev.Attachment]) -> None:
        # A long correction is logged only in part.
        if self._feedback and text and text[:100] == self._feedback[0]:
            self.parts += self._feedback[1]
            self._feedback = None
        else:
            self.parts.append(UserPromptPart(_with_files(text, images)))

    def _add_reply(self, reply: AssistantReply) -> None:
        data = data_of(reply)
        self.calls = {call.call_id: (call.name, call.provider_id) for call in reply.calls}
        feedback = load_parts(data.get("feedback"))
        self._feedback = (text_for_model(feedback)[:100], feedback) if feedback else None
        if TEXT_OUTPUT in data:
            self.calls = {}
            return
        made = [call.tool_call_id for call in self.last_response.tool_calls]
        if data and "response" not in data and made and set(data.get("repeats", ())) <= set(made):
            # The step went on from the last response, and asked no model.
            for call, first_id in zip(reply.calls, data.get("repeats", ()), strict=False):
                self.calls[call.call_id] = (call.name, first_id)
            self.parts = _as_sent(self.parts, data)
            if not reply.calls:
                self._end_request()
            return
        response = response_of(reply, data)
        if response.parts or data:
            self.parts = _as_sent(self.parts, data)
            self._end_request()
            self.messages.append(response)
        if "closing" in data and _is_intact(reply, data):
            self.parts = load_parts(data["closing"])
            if not (reply.calls or feedback):
                self._end_request()

    def _add_result(self, result: ev.ToolResult) -> None:
        if result.call_id not in self.calls:
            self.parts += _text_result_parts(result)
            return
        name, call_id = self.calls[result.call_id]
        returned, *more = _result_parts(result, name, call_id)
        results = [part for part in self.parts if isinstance(part, ToolReturnPart)]
        if earlier := next((part for part in results if part.tool_call_id == call_id), None):
            self.parts[self.parts.index(earlier)] = returned
        else:
            # Results come before any content that the tools add.
            prompts = (at for at, part in enumerate(self.parts) if isinstance(part, UserPromptPart))
            self.parts.insert(next(prompts, len(self.parts)), returned)
        self.parts += more

    def _end_request(self) -> None:
        if self.parts:
            self.messages.append(ModelRequest(self.parts))
            self.parts = []

    @property
    def last_response(self) -> ModelResponse:
        responses = (each for each in reversed(self.messages) if isinstance(each, ModelResponse))
        return next(responses, None) or ModelResponse([])


def logged_form(messages: Sequence[ModelMessage]) -> list[Message]:
    """For a model that the framework does not ask itself."""
    logged: list[Message] = []
    for message in messages:
        if isinstance(message, ModelResponse):
            calls = [call_of(part) for part in message.tool_calls]
            for call in calls:
                call.call_id = call.provider_id
            logged.append(AssistantReply(text_of(message), calls))
            continue
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                result = result_of(part)
                result.call_id, result.framework_data = part.tool_call_id, b""
                logged.append(ToolReply(result))
        for part in message.parts:
            if isinstance(part, UserPromptPart | RetryFeedbackPart):
                files = (item for item in part.content if isinstance(item, BinaryContent))
                images = [ev.Attachment(media_type=each.media_type, data=each.base64) for each in files]
                logged.append(UserText(text_for_model([part]), images))
    return logged
