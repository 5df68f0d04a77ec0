"""Stores a reply's thinking with its place among the text and calls, and puts the reply together again."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from pilothouse.model import AssistantReply
from pilothouse.v1.events_pb2 import Reasoning
from pilothouse_runner.providers.transport.wire import Json, as_count, as_object, as_objects, as_text, dump

KINDS = ("thinking", "redacted_thinking")
# The order of the blocks, without what the log holds elsewhere, and the seal.
_LAYOUT = "content_blocks"


@dataclass(frozen=True, slots=True)
class Restored:
    blocks: list[Json]
    # Empty when nothing in the reply is signed.
    seal: str


def is_signed(blocks: Sequence[Json]) -> bool:
    return any(block.get("signature") or block["type"] == "redacted_thinking" for block in blocks)


def store(blocks: Sequence[Json], seal: str) -> list[Reasoning]:
    parts = [
        Reasoning(
            field=block["type"],
            text=block.get("thinking", ""),
            data=dump(_without(block, "type", "thinking")),
        )
        for block in blocks
        if block["type"] in KINDS
    ]
    layout = {"blocks": [_outline(block) for block in blocks], "seal": seal}
    return [*parts, Reasoning(field=_LAYOUT, data=dump(layout))] if parts else []


def restore(reply: AssistantReply, calls: Sequence[Json]) -> Restored | None:
    """None for a reply with no thinking, or one that a hook has changed so that the layout no longer fits."""
    stored = next((part.data for part in reply.reasoning if part.field == _LAYOUT), b"")
    layout = as_object(json.loads(stored or "{}"))
    thoughts = [_thought(part) for part in reply.reasoning if part.field in KINDS]
    outlines = as_objects(layout.get("blocks"))
    kinds = [outline.get("type") for outline in outlines]
    length = sum(as_count(outline.get("length")) for outline in outlines)
    counts = (length, kinds.count("tool_use"), len(kinds) - kinds.count("tool_use") - kinds.count("text"))
    if not thoughts or counts != (len(reply.text), len(calls), len(thoughts)):
        return None
    blocks, start, next_call, next_thought = [], 0, iter(calls), iter(thoughts)
    for outline in outlines:
        if outline.get("type") == "text":
            end = start + as_count(outline.get("length"))
            blocks.append({"type": "text", "text": reply.text[start:end]})
            start = end
        elif outline.get("type") == "tool_use":
            blocks.append(outline | next(next_call))
        else:
            blocks.append(next(next_thought))
    return Restored(sendable(blocks), as_text(layout.get("seal")))


def sendable(blocks: Sequence[Json]) -> list[Json]:
    """The protocol refuses a message that ends in thinking, as one that ran out of tokens may."""
    kept = list(blocks)
    while kept and kept[-1]["type"] in KINDS:
        kept.pop()
    return kept


def _outline(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "length": len(block["text"])}
    return _without(block, "id", "name", "input") if block["type"] == "tool_use" else {"type": block["type"]}


def _thought(part: Reasoning) -> Json:
    text = {"thinking": part.text} if part.field == "thinking" else {}
    return {"type": part.field, **text, **as_object(json.loads(part.data or "{}"))}


def _without(block: Json, *names: str) -> Json:
    return {name: value for name, value in block.items() if name not in names}
