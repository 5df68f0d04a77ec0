"""Translates between the SDK's items and the log's messages.

The log holds the text, the reasoning and the calls. `framework_data` holds an outline of the items without
those, so a request is the SDK's own unless a plugin has changed something, and then it has the change.
"""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from pilothouse._common.limits import MAX_NAME_LENGTH
from pilothouse._common.text import storable
from pilothouse._hosted.host import redacted_json
from pilothouse._hosted.openai_agents.graph import logged_name
from pilothouse.model import AssistantReply, Message, ToolReply, UserText
from pilothouse.provider import Completion
from pilothouse.v1 import events_pb2 as ev

Item: TypeAlias = dict[str, Any]

_REASONING_FIELD = "reasoning_item"
_HANDED_OVER = "[The conversation has been handed over to you. Continue it.]"
_DATA_URL = re.compile(r"data:([^;,]*);base64,")
# Where each kind of part has its payload.
_PAYLOAD_KEYS = ("image_url", "file_data", "file_url")


def data_of(holder: AssistantReply | ev.AssistantMessage | ev.ToolResult) -> Item:
    return json.loads(holder.framework_data) if holder.framework_data else {}


def add_data(holder: ev.AssistantMessage | ev.ToolResult, **data: Any) -> None:
    if isinstance(holder, ev.ToolResult):
        # A tool's output loses its secrets here, as it does in the result's text.
        data = {key: redacted_json(value) for key, value in data.items()}
    holder.framework_data = json.dumps(data_of(holder) | data, separators=(",", ":")).encode()


def completion_of(output: Sequence[Item]) -> Completion:
    """As in the SDK, the last message is the answer."""
    message, calls, outline = ev.AssistantMessage(), [], []
    last = _last_message(output)
    for item in output:
        match item.get("type"):
            case "function_call":
                name = storable(logged_name(item["name"], item.get("namespace")))[:MAX_NAME_LENGTH]
                arguments = storable(item.get("arguments") or "").encode()
                calls.append(ev.ToolCall(name=name, arguments=arguments, provider_id=item["call_id"]))
                outline.append(_without(item, "arguments", "call_id"))
            case "reasoning":
                parts = item.get("summary") or item.get("content") or ()
                text = storable("\n\n".join(part.get("text") or "" for part in parts))
                message.reasoning.add(field=_REASONING_FIELD, text=text, data=json.dumps(item).encode())
                outline.append({"type": "reasoning"})
            case "message" if item is last:
                texts = [part for part in item["content"] if part["type"] == "output_text"]
                message.text = storable("".join(part.get("text") or "" for part in texts))
                content = [_without(part, "text") | {"length": len(part.get("text") or "")} for part in texts]
                outline.append(item | {"content": content})
            case _:
                outline.append(item)
    add_data(message, items=outline)
    return Completion(message, calls)


def refusal_in(output: Sequence[Item]) -> str:
    last = _last_message(output)
    return "".join(part.get("refusal") or "" for part in last["content"]) if last else ""


def reply_items(reply: AssistantReply, calls: Sequence[Item]) -> list[Item]:
    """`calls` are the items for its calls, in the log's order."""
    data = data_of(reply)
    if data.get("from_tool"):
        return []
    before, after = data.get("envelope", ("", ""))
    text = before + reply.text + after
    if len(order := data.get("order", ())) == len(calls):
        calls = [calls[index] for index in order]
    outline: list[Item] = data.get("items", [])
    thoughts = [part.data for part in reply.reasoning if part.field == _REASONING_FIELD]
    kinds, last = [item.get("type") for item in outline], _last_message(outline)
    fits = (kinds.count("function_call"), kinds.count("reasoning")) == (len(calls), len(thoughts))
    if not outline or not fits or (text and not last):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        said = {"type": "message", "role": "assistant", "status": "completed", "content": content}
        return [said, *calls] if text.strip() else list(calls)
    items, next_call, next_thought = [], iter(calls), iter(thoughts)
    for item in outline:
        if item.get("type") == "function_call":
            call = next(next_call)
            in_namespace = item.get("namespace") and call["name"] == logged_name(
                item["name"], item["namespace"]
            )
            items.append(
                item | _without(call, "name") if in_namespace else _without(item, "namespace") | call
            )
        elif item.get("type") == "reasoning":
            items.append(json.loads(next(next_thought)))
        elif item is last:
            plain = {"type": "output_text", "text": text, "annotations": []}
            items.append(item | {"content": _with_text(item["content"], text, "") or [plain]})
        else:
            items.append(item)
    return items


def user_item(message: UserText, *, text_only: bool = False) -> Item:
    return {"content": _content(message.text, message.images, text_only), "role": "user"}


def result_of(output: str | Sequence[Item], status: ev.ResultStatus.ValueType) -> ev.ToolResult:
    """For the `output` of a function call's output item."""
    if isinstance(output, str):
        return ev.ToolResult(status=status, text=storable(output))
    texts = [part["text"] for part in output if "text" in part]
    result, outline = ev.ToolResult(status=status, text=storable("\n".join(texts))), []
    for part in output:
        if "text" in part:
            outline.append(_without(part, "text") | {"length": len(part["text"])})
        elif key := next((key for key in _PAYLOAD_KEYS if key in part), None):
            attachment = result.attachments.add(name=part.get("filename", ""))
            if head := _DATA_URL.match(part[key]):
                attachment.media_type, attachment.data = head[1], part[key][head.end() :]
            elif key == "file_data":
                attachment.data = part[key]
            else:
                attachment.uri = part[key]
            outline.append(_without(part, key) | {"attached": key})
        else:
            outline.append(part)
    add_data(result, parts=outline)
    return result


def result_output(result: ev.ToolResult, *, text_only: bool = False) -> str | list[Item]:
    text = result.text or result.structured.decode(errors="replace")
    parts = _with_text(data_of(result).get("parts", []), text, "\n")
    payloads = [_payload(each) for each in result.attachments]
    if not parts or text_only or not all(payloads) or sum("attached" in p for p in parts) != len(payloads):
        return _content(text, result.attachments, text_only)
    payload = iter(payloads)
    return [_without(p, "attached") | {p["attached"]: next(payload)} if "attached" in p else p for p in parts]


def messages_of(items: Sequence[Item]) -> list[Message]:
    """For a model that is not the SDK's, once a filter has changed the items."""
    outputs = {
        item["call_id"]: item["output"] for item in items if item.get("type") == "function_call_output"
    }
    messages: list[Message] = []
    for by_model, group in groupby(items, _is_by_model):
        if not by_model:
            said = (result_of(item["content"], ev.RESULT_STATUS_OK) for item in group if "role" in item)
            messages += [UserText(each.text, tuple(each.attachments)) for each in said]
            continue
        reply = list(group)
        texts = (result_of(item["content"], ev.RESULT_STATUS_OK).text for item in reply if "role" in item)
        calls = completion_of([item for item in reply if item.get("type") == "function_call"]).calls
        calls = [call for call in calls if call.provider_id in outputs]
        if (text := "\n\n".join(texts)) or calls:
            messages.append(AssistantReply(text, calls))
        for call in calls:
            result = result_of(outputs[call.provider_id], ev.RESULT_STATUS_OK)
            result.call_id = call.call_id = call.provider_id
            messages.append(ToolReply(result))
    # Some providers refuse a request that ends in the model's own words.
    if not messages or isinstance(messages[-1], AssistantReply):
        messages.append(UserText(_HANDED_OVER))
    return messages


def _is_by_model(item: Item) -> bool:
    return item.get("role", "assistant") == "assistant" and item.get("type") != "function_call_output"


def _content(text: str, attachments: Iterable[ev.Attachment], text_only: bool) -> str | list[Item]:
    images = []
    for each in attachments:
        if each.data and each.media_type.startswith("image/") and not text_only:
            images.append({"type": "input_image", "image_url": _payload(each), "detail": "auto"})
        else:
            text += f"\n[Attachment not shown ({each.name or each.media_type or each.uri}).]"
    if not images:
        return text
    return [{"type": "input_text", "text": text}, *images] if text else images


def _payload(attachment: ev.Attachment) -> str:
    if attachment.data and attachment.media_type:
        return f"data:{attachment.media_type};base64,{attachment.data}"
    return attachment.data or attachment.uri


def _with_text(parts: Sequence[Item], text: str, separator: str) -> list[Item]:
    """Deals the text out by each part's `length`. Empty if it was changed so that those do not add up."""
    lengths = [part["length"] for part in parts if "length" in part]
    if sum(lengths) + len(separator) * len(lengths[1:]) != len(text):
        return []
    filled, start = [], 0
    for part in parts:
        if "length" in part:
            filled.append(_without(part, "length") | {"text": text[start : start + part["length"]]})
            start += part["length"] + len(separator)
        else:
            filled.append(part)
    return filled


def _last_message(items: Sequence[Item]) -> Item | None:
    return next((item for item in reversed(items) if item.get("type") == "message"), None)


def _without(item: Item, *keys: str) -> Item:
    return {key: value for key, value in item.items() if key not in keys}
