"""Assembles reasoning in the form in which its provider wants it back."""

from dataclasses import dataclass

from pilothouse.v1.events_pb2 import Reasoning
from pilothouse_runner.providers.transport.pieces import Meter, Pieces
from pilothouse_runner.providers.transport.wire import Json, as_objects, as_text, dump

_TEXT_FIELDS = ("reasoning_content", "reasoning")
# OpenRouter's list of blocks, and Gemini's signature on a message.
_DETAILS, _EXTRA = "reasoning_details", "extra_content"
FIELDS = (*_TEXT_FIELDS, _DETAILS, _EXTRA)
# Mistral and Databricks put reasoning among the parts of `content`.
THINKING_PARTS = ("thinking", "reasoning")
IN_CONTENT = "content.thinking"
# The types of block that stream, each with the key that holds its text.
_STREAMED_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary"}


@dataclass(slots=True)
class _Block:
    fields: Json
    # Empty for an opaque block, which comes whole.
    streamed_key: str
    pieces: Pieces

    def continues_with(self, fragment: Json) -> bool:
        if not self.streamed_key:
            return False
        # A signature covers the text before it, so more text begins another block.
        if self.fields.get("signature") and fragment.get(self.streamed_key):
            return False
        return all(
            self.fields[key] == fragment[key]
            for key in ("type", "index", "id", "signature")
            if self.fields.get(key) not in (None, "") and fragment.get(key) not in (None, "")
        )

    def whole(self) -> Json:
        return {**self.fields, self.streamed_key: self.pieces.text()} if self.pieces else self.fields


class ReasoningAssembler:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._texts: dict[str, Pieces] = {}
        self._blocks: list[_Block] = []
        self._extra = b""

    def add(self, delta: Json) -> str:
        """Returns the text to show. Servers repeat it under several names, and it is shown once."""
        shown = ""
        for name in _TEXT_FIELDS:
            if isinstance(piece := delta.get(name), str):
                added = self._texts.setdefault(name, Pieces(self._meter)).add(piece)
                shown = shown or added
        if isinstance(parts := delta.get("content"), list):
            piece = "".join(
                _thought_in(part) for part in as_objects(parts) if part.get("type") in THINKING_PARTS
            )
            added = self._texts.setdefault(IN_CONTENT, Pieces(self._meter)).add(piece) if piece else ""
            shown = shown or added
        in_blocks = "".join(self._add_block(fragment) for fragment in as_objects(delta.get(_DETAILS)))
        if delta.get(_EXTRA) and (extra := dump(delta[_EXTRA])) != self._extra:
            self._meter.count(extra)
            self._extra = extra
        return shown or in_blocks

    def finish(self, has_calls: bool) -> list[Reasoning]:
        # DeepSeek refuses a past call that lacks its reasoning field, even if that field was empty.
        kept = [
            Reasoning(field=name, text=pieces.text())
            for name, pieces in self._texts.items()
            if pieces or has_calls
        ]
        if self._blocks:
            kept.append(Reasoning(field=_DETAILS, data=dump([block.whole() for block in self._blocks])))
        if self._extra:
            kept.append(Reasoning(field=_EXTRA, data=self._extra))
        return kept

    def _add_block(self, fragment: Json) -> str:
        if not fragment:
            return ""
        if not (self._blocks and self._blocks[-1].continues_with(fragment)):
            key = _STREAMED_KEYS.get(as_text(fragment.get("type")), "")
            self._blocks.append(_Block({}, key, Pieces(self._meter)))
        block = self._blocks[-1]
        piece = as_text(fragment.get(block.streamed_key))
        for name, value in fragment.items():
            if name == block.streamed_key:
                value = ""
            if name not in block.fields or (value and not block.fields[name]):
                self._meter.count(dump({name: value}))
                block.fields[name] = value
        added = block.pieces.add(piece)
        if added:
            # A block is stored as JSON, where each escape takes more room than its character.
            self._meter.count(dump(added)[len(added.encode()) + len('""') :])
        return added


def _thought_in(part: Json) -> str:
    thought = part.get("thinking") or part.get("summary") or part.get("text")
    return as_text(thought) or "".join(as_text(each.get("text")) for each in as_objects(thought))
