"""Finds in a log the text to search, and what each model request used.

Left out of the search are system prompts, reasoning, context, injected text, plugins' inputs and results.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pilothouse._log.events import usage_in
from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.core import queries
from pilothouse_session.v1.state_pb2 import State

_WITH_TEXT = frozenset(
    {"inbox_spliced", "assistant_message", "tool_call", "approval_decided", "goal_set", "timer_set"}
)
_WITH_USAGE = frozenset(
    {"assistant_message", "llm_retry", "llm_answer", "compaction_end", "run_end", "turn_hold"}
)
# A commit with none of these need not be queued. A partial answer is indexed by the end of its run.
INDEXED_KINDS = _WITH_TEXT | _WITH_USAGE


class Text(NamedTuple):
    # Of its entry in the transcript, and of the event that completed it. 0 for the session's name.
    seq: int
    last_seq: int
    text: str
    # The session's user may not read it, and so may not search it.
    internal: bool


class ModelUse(NamedTuple):
    time_ms: int
    model: str
    usage: ev.Usage


@dataclass
class _Carried:
    """What a later event may need of the earlier ones."""

    # The steps' model, and that of a summary or a helper's request which is under way.
    model: str = ""
    other_model: str = ""
    # The answer that is streaming.
    answer_seq: int = 0
    chunks: list[str] = field(default_factory=list)
    # In a fork or an import: the copied history is over.
    past_copy: bool = False


class SearchFold:
    def __init__(self, state: State, seq: int = 0, saved: str | None = None) -> None:
        """It goes on after `seq`, from what `save` returned there."""
        self.state = state
        self.seq = seq
        self.texts = [Text(0, 0, state.name, internal=True)] if saved is None and state.name else []
        # Inputs that were removed or edited.
        self.removed_seqs: list[int] = []
        self.uses: list[ModelUse] = []
        self._carried = _Carried(**json.loads(saved)) if saved else _Carried()

    def save(self) -> str:
        return json.dumps({name: value for name, value in vars(self._carried).items() if value})

    def apply(self, event: ev.Event) -> None:
        carried, self.seq = self._carried, event.seq
        kind = event.WhichOneof("body")
        if kind == "assistant_chunk":
            carried.answer_seq = carried.answer_seq or event.seq
            if event.assistant_chunk.text:
                carried.chunks.append(event.assistant_chunk.text)
        elif kind == "request_header":
            carried.model, carried.other_model = event.request_header.model, ""
        elif kind in ("llm_request", "compaction_start"):
            carried.other_model = getattr(event, kind).model
        elif kind == "tool_result":
            self._count(event)
        elif kind == "session_copied":
            carried.past_copy = event.session_copied == self.state.copied
        elif kind in INDEXED_KINDS or (kind == "step_end" and carried.answer_seq):
            if kind in _WITH_USAGE:
                self._count(event)
            self._read(event, kind)

    def _count(self, event: ev.Event) -> None:
        carried, usage = self._carried, usage_in(event)
        if usage and usage.ByteSize() and (carried.past_copy or not self.state.HasField("copied")):
            self.uses.append(
                ModelUse(event.time.ToMilliseconds(), carried.other_model or carried.model, usage)
            )

    def _read(self, event: ev.Event, kind: str) -> None:
        carried, seq, text = self._carried, event.seq, text_in(event)
        if kind == "inbox_spliced":
            spliced = event.inbox_spliced
            self.removed_seqs += filter(None, (*spliced.discarded_seqs, spliced.replaced_seq))
        elif kind in ("assistant_message", "step_end", "llm_retry", "run_end"):
            if event.step_end.partial:
                text = "".join(carried.chunks)
            seq, carried.answer_seq, carried.chunks = carried.answer_seq or seq, 0, []
        if kind in ("llm_answer", "compaction_end", "run_end"):
            carried.other_model = ""
        if text:
            is_message = kind in ("inbox_spliced", "assistant_message", "step_end")
            if (said := event.inbox_spliced.accepted).HasField("trigger") or kind == "timer_set":
                is_message = said.from_user or event.timer_set.input.from_user
            is_subagents = queries.bounds(self.state) is not None
            self.texts.append(Text(seq, event.seq, text, not is_message or is_subagents))


def text_in(event: ev.Event) -> str:
    """What a search finds in this one event."""
    match event.WhichOneof("body"):
        case "inbox_spliced":
            said = event.inbox_spliced.accepted
            if said.kind == ev.INPUT_KIND_INJECT or said.plugin or said.goal_round or said.compacts:
                return ""
            return said.text or _values_in(said.request)
        case "timer_set":
            return event.timer_set.input.text or _values_in(event.timer_set.input.request)
        case "assistant_message":
            answer = "" if event.assistant_message.rejection else event.assistant_message.text
            # A typed answer is JSON, whose escapes would hide words.
            return _values_in(answer.encode()) if answer.lstrip().startswith(("{", "[", '"')) else answer
        case "tool_call":
            return _values_in(event.tool_call.arguments)
        case "approval_decided":
            return _values_in(event.approval_decided.arguments)
        case "goal_set":
            return event.goal_set.objective
    return ""


def _values_in(document: bytes) -> str:
    """Without JSON's keys and escapes, and with numbers as they were written."""
    text = document.decode(errors="replace")
    try:
        return " ".join(_strings(json.loads(text, parse_int=str, parse_float=str))) if text else ""
    except (ValueError, RecursionError):
        return text


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
