"""Takes reasoning out of an answer's text, where a server with no reasoning parser leaves it."""

import re

from pilothouse.model import ModelRequest
from pilothouse.v1.events_pb2 import AssistantChunk, AssistantMessage, Reasoning
from pilothouse_runner.providers.transport.wire import dump, parse

# Of reasoning whose `data` holds its two tags.
FIELD = "think_tags"
_CLOSING_BY_OPENING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
}
# These models' chat templates write the opening tag, so that an answer has only the closing one.
_OPENED_BY_THE_TEMPLATE = re.compile(
    r"\br1\b|qwq|thinking|qwen-?3\.[5-9]|glm-?(4\.7|5)|minimax|nemotron", re.I
)


class ThinkTags:
    """Of one attempt. Only tags that open the answer count: any later ones are its text."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._passes = not enabled
        self._opening = ""
        self._closed = False
        self._held = ""

    def split(self, chunk: AssistantChunk) -> AssistantChunk | None:
        """What there is to show. Text that may be the start of a tag is held back."""
        if self._passes or not chunk.text:
            return chunk
        self._held += chunk.text
        if not self._opening:
            self._find_opening()
        thought = self._take_thought() if self._opening and not self._closed else ""
        if self._closed:
            self._held = self._held.lstrip()
            self._passes = bool(self._held)
        text = self._take(len(self._held)) if self._passes else ""
        reasoning = chunk.reasoning + thought
        return AssistantChunk(text=text, reasoning=reasoning) if text or reasoning else None

    def flush(self) -> AssistantChunk | None:
        if not (held := self._take(len(self._held))):
            return None
        return AssistantChunk(reasoning=held) if self._opening else AssistantChunk(text=held)

    def move_to_reasoning(self, message: AssistantMessage, request: ModelRequest) -> None:
        text, opening = message.text, self._opening
        if not opening and self._enabled and not message.reasoning and _lacks_its_opening(text, request):
            opening = "<think>"
        if opening:
            closing = _CLOSING_BY_OPENING[opening]
            thought, _, answer = text.lstrip().removeprefix(opening).partition(closing)
            message.text = answer.lstrip()
            message.reasoning.append(Reasoning(field=FIELD, text=thought, data=dump([opening, closing])))

    def _find_opening(self) -> None:
        start = self._held.lstrip()
        self._opening = next((tag for tag in _CLOSING_BY_OPENING if start.startswith(tag)), "")
        if self._opening:
            self._held = start.removeprefix(self._opening)
        else:
            self._passes = not any(tag.startswith(start) for tag in _CLOSING_BY_OPENING)

    def _take_thought(self) -> str:
        closing = _CLOSING_BY_OPENING[self._opening]
        thought, found, rest = self._held.partition(closing)
        if found:
            self._closed, self._held = True, rest
            return thought
        unsure = next((n for n in range(len(closing) - 1, 0, -1) if thought.endswith(closing[:n])), 0)
        return self._take(len(thought) - unsure)

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken


def _lacks_its_opening(text: str, request: ModelRequest) -> bool:
    """A closing tag alone may be part of the answer, so it takes more to show that it ends reasoning."""
    before, found, after = text.partition("</think>")
    if not found or "<think>" in before or before.count("`") % 2:
        return False
    is_the_json = bool(request.answer_schema) and parse(after) is not None and parse(text) is None
    return is_the_json or bool(_OPENED_BY_THE_TEMPLATE.search(request.provider_model))
