"""Stores a response's output items with its answer, and puts them together again for a later request."""

import json
from collections.abc import Sequence

from pilothouse.model import AssistantReply
from pilothouse.v1.events_pb2 import Reasoning
from pilothouse_runner.providers.transport.wire import Json, as_objects, as_text, dump

# Of the reasoning whose `data` lists the items in order, without what the log holds elsewhere.
_FIELD = "output_items"
PARAGRAPH = "\n\n"


def answer_text(items: Sequence[Json]) -> str:
    """Commentary that leads up to a final answer is no part of it."""
    messages = [item for item in items if item.get("type") == "message" and item.get("text")]
    final = [message for message in messages if message.get("phase") == "final_answer"]
    return PARAGRAPH.join(as_text(message["text"]) for message in final or messages)


def store(items: Sequence[Json], shown_reasoning: str) -> list[Reasoning]:
    """`items` are reasoning items in full, messages with their `text`, and calls with only their ids."""
    kinds = [item["type"] for item in items]
    if not shown_reasoning and "reasoning" not in kinds and not any(item.get("phase") for item in items):
        return []
    if kinds.count("message") == 1:
        items = [{key: value for key, value in item.items() if key != "text"} for item in items]
    return [Reasoning(field=_FIELD, text=shown_reasoning, data=dump(items))]


def restore(reply: AssistantReply, calls: Sequence[Json], *, with_reasoning: bool) -> list[Json] | None:
    """None for a reply with no stored items, or one that a hook has changed so that they no longer fit."""
    stored = next((part.data for part in reply.reasoning if part.field == _FIELD), b"")
    items = [
        {"text": reply.text, **item} if item.get("type") == "message" else item
        for item in as_objects(json.loads(stored or "[]"))
    ]
    kinds = [item.get("type") for item in items]
    if not items or answer_text(items) != reply.text or kinds.count("function_call") != len(calls):
        return None
    # The server refuses reasoning that nothing follows, and cannot look up any that it did not hand over.
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    keeps = with_reasoning and all(item.get("encrypted_content") or item.get("content") for item in thoughts)
    # An id ties its item to the reasoning before it, so the two go back together or not at all.
    with_ids = keeps and bool(thoughts)
    restored, next_call = [], iter(calls)
    for item in items:
        named = {"id": item["id"]} if with_ids and item.get("id") else {}
        match item.get("type"):
            case "reasoning" if keeps:
                restored.append(item)
            case "function_call":
                restored.append(next(next_call) | named)
            case "message":
                restored.append(_message(item, named))
    return restored


def _message(item: Json, named: Json) -> Json:
    phase = {"phase": item["phase"]} if item.get("phase") else {}
    message = {"type": "message", "role": "assistant", **phase}
    if not named:
        return {**message, "content": item["text"]}
    content = [{"type": "output_text", "text": item["text"], "annotations": []}]
    return {**message, **named, "status": "completed", "content": content}
