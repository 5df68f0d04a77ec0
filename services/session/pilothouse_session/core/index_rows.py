"""Folds a log into the rows of its index. It is pure, so every replica makes the same rows.

Checkpoints divide the log into segments. A row has a key, a number and a value:

    key           number                     value
    checkpoint    its seq                    (the row's data is the Checkpoint)
    request       a turn's first event       the turn's place in the session, from 1
    turn/ID       the first of a range of    the last of them
                  events about the turn
    step/ID       a step of the turn         its step/start: the turn's first in a segment, unless the
                                             turn was submitted in it and after its latest `header`
    fate          an input                   the event that took it from the inbox, if it was
                                             discarded, an edit, or from an earlier segment
    late/HASH     a tool/late of that call
    answer/HASH   an approval/decided of that
                  call, from outside its step
    message/HASH  an input with that id
    note          an input that a client injected
    header        a request/header that      the header that holds its tools
                  changed the tools, or whether a model is asked
    copied        a session/copied
"""

import bisect
import hashlib
from collections.abc import Iterator, Mapping

from pilothouse._common.limits import KIB
from pilothouse._log.conversation import Conversation, Output, input_message
from pilothouse._log.events import detached
from pilothouse._log.history import CLOCK, History
from pilothouse._log.notes import OPENING_NOTES
from pilothouse.v1 import events_pb2 as ev
from pilothouse_session.v1.index_pb2 import Checkpoint, InboxItem, KeptInput, LongResult

# A segment ends at the first point between steps after either.
SEGMENT_EVENTS = 256
SEGMENT_BYTES = 256 * KIB

CHECKPOINT, REQUEST, FATE, NOTE, HEADER, COPIED = "checkpoint", "request", "fate", "note", "header", "copied"
_OF_THE_SESSION = frozenset(("goal_set", "goal_end", "budget_set", "session_copied", "timer_set"))
_OF_A_REPLY = frozenset(("assistant_message", "tool_call", "tool_result"))
# With None, so that an event from a later version is refused.
_SHAPE_THE_HISTORY = frozenset(
    ("inbox_spliced", "user_message", "turn_start", "step_start", "request_header", "compaction_end", None)
)
_NO_EVENT = ev.Event()


def turn_key(turn_id: str) -> str:
    return f"turn/{turn_id}"


def step_key(turn_id: str) -> str:
    return f"step/{turn_id}"


def late_key(call_id: str) -> str:
    return f"late/{_digest(call_id)}"


def answer_key(call_id: str) -> str:
    return f"answer/{_digest(call_id)}"


def message_key(message_id: str) -> str:
    return f"message/{_digest(message_id)}"


def _digest(text: str) -> str:
    """An imported id may be of any length, and hold characters that a database refuses."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def events_named(checkpoint: Checkpoint) -> set[int]:
    """Those that `history_at` takes."""
    headers = (checkpoint.header_seq, checkpoint.system_seq, checkpoint.tools_seq)
    return {*headers, *(kept.seq for kept in checkpoint.kept)} - {0}


def history_at(checkpoint: Checkpoint, events: Mapping[int, ev.Event]) -> History:
    """Its conversation has only what a summary could keep, so it is whole once one has covered the rest.

    Its waiting inputs are blank, as is whatever `events` lacks.
    """
    history = History()
    history.seq, history.turn_id, history.steps = checkpoint.seq, checkpoint.turn_id, checkpoint.steps
    history.inbox = {item.seq: (item.turn_id, ev.Input(plugin=item.plugin), 0) for item in checkpoint.inbox}
    header = history.header = detached(events.get(checkpoint.header_seq, _NO_EVENT).request_header)
    header.system = events.get(checkpoint.system_seq, _NO_EVENT).request_header.system
    header.excerpt_bytes = checkpoint.excerpt_bytes
    if header.tools_seq:
        header.tools.extend(events.get(checkpoint.tools_seq, _NO_EVENT).request_header.tools)
    conversation = history.conversation
    conversation.outputs = tuple(Output(each.seq, each.tool) for each in checkpoint.long_results)
    for kept in checkpoint.kept:
        if plugin := _pinned_by(kept):
            conversation.pinned[plugin] = len(conversation.messages)
        else:
            conversation.asked[kept.seq] = len(conversation.messages)
        conversation.add(input_message(events.get(kept.seq, _NO_EVENT).inbox_spliced.accepted))
        conversation.end_step(kept.cut_seq)
    if checkpoint.cut_seq:
        conversation.end_step(checkpoint.cut_seq)
    return history


def _pinned_by(kept: KeptInput) -> str:
    return CLOCK if kept.tells_time else OPENING_NOTES if kept.has_notes else ""


class SegmentFold:
    """From one checkpoint to the next."""

    def __init__(self, start: Checkpoint) -> None:
        self.start = start
        # By key and number.
        self.rows: dict[tuple[str, int], int] = {}
        self._now = detached(start)
        self._history = history_at(start, {})
        self._inbox = {item.seq: detached(item) for item in start.inbox}
        # The seq of each plugin's latest input.
        self._latest = {_pinned_by(kept): kept.seq for kept in start.kept}
        # The first seq of each turn's latest range.
        self._ranges: dict[str, int] = {}
        self._without_step_row = {start.turn_id, *(item.turn_id for item in start.inbox)}
        # Each stands in the transcript where its original does, which may be in an earlier segment.
        self._edits: set[int] = set()
        self._reply: list[ev.Event] = []
        self._bytes = 0

    @property
    def is_complete(self) -> bool:
        is_full = self._history.seq - self.start.seq >= SEGMENT_EVENTS or self._bytes >= SEGMENT_BYTES
        return is_full and self._history.step is None

    def checkpoint(self) -> Checkpoint:
        """As things stand. A fold can start from it only if no step is open."""
        history, now = self._history, detached(self._now)
        conversation = history.conversation
        now.seq, now.turn_id, now.steps = history.seq, history.turn_id, history.steps
        now.cut_seq = conversation.cuts[-1].seq if conversation.cuts else 0
        for field in ("inbox", "kept", "long_results"):
            now.ClearField(field)
        now.inbox.extend(self._inbox.values())
        now.kept.extend(self._kept(conversation))
        now.long_results.extend(LongResult(seq=seq, tool=tool) for seq, tool in conversation.outputs)
        return now

    def _kept(self, conversation: Conversation) -> Iterator[KeptInput]:
        kept = [(position, seq, "") for seq, position in conversation.asked.items()]
        kept += [(position, self._latest[plugin], plugin) for plugin, position in conversation.pinned.items()]
        cuts = conversation.cuts
        for position, seq, plugin in sorted(kept):
            if (after := bisect.bisect_right(cuts, position, key=lambda cut: cut.position)) < len(cuts):
                yield KeptInput(
                    seq=seq,
                    cut_seq=cuts[after].seq,
                    tells_time=plugin == CLOCK,
                    has_notes=plugin == OPENING_NOTES,
                )

    def apply(self, event: ev.Event) -> None:
        history, now = self._history, self._now
        kind, seq = event.WhichOneof("body"), event.seq
        self._bytes += event.ByteSize()
        self._advance(kind, event)
        turn_id = event.turn_id or (history.turn_id if now.status_seqs else "")
        self._list_under(turn_id, seq)
        if kind in _OF_THE_SESSION:
            self._list_under(history.turn_id, seq)
        match kind:
            case "inbox_spliced":
                self._splice(event, turn_id)
            case "user_message":
                item = self._take(event.user_message.input_seq, seq)
                if item.listed_under != turn_id:
                    self.rows[turn_key(turn_id), item.seq] = item.seq
                self._latest[item.plugin] = item.seq
            case "step_start" if turn_id in self._without_step_row:
                self._without_step_row.remove(turn_id)
                self.rows[step_key(turn_id), history.steps] = seq
            case "request_header":
                self._set_header(event.request_header, seq)
            case "turn_start" | "turn_resume":
                now.status_seqs[:] = [seq]
            case "turn_hold":
                now.status_seqs[1:] = [seq]
            case "turn_end" if turn_id == history.turn_id:
                now.ClearField("status_seqs")
            case "compaction_end":
                end = event.compaction_end
                if end.input_seq:
                    self._take(end.input_seq, seq)
                if end.summary:
                    now.summarised_seq = max(now.summarised_seq, history.conversation.through_seq, 1)
            case "tool_late":
                self.rows[late_key(event.tool_late.call_id), seq] = 0
            case "approval_decided" if not event.step:
                self.rows[answer_key(event.approval_decided.call_id), seq] = 0
            case "parent_linked":
                now.is_child = True
            case "session_copied":
                self.rows[COPIED, seq] = 0

    def _advance(self, kind: str | None, event: ev.Event) -> None:
        """The history gets only what a checkpoint depends on, which is a small part of its work."""
        history, events = self._history, []
        if kind in _OF_A_REPLY:
            self._reply.append(event)
        elif kind == "step_end":
            size = sum(each.tool_result.ByteSize() for each in self._reply)
            # Only a result that is cut to an excerpt leaves a trace.
            events = [*self._reply, event] if 0 < history.header.excerpt_bytes < size else [event]
            self._reply = []
        elif kind in _SHAPE_THE_HISTORY:
            events = [event]
        for each in events:
            history.seq = each.seq - 1
            history.apply(each)
        history.seq = event.seq

    def _list_under(self, turn_id: str, seq: int) -> None:
        if turn_id:
            key, first = turn_key(turn_id), self._ranges.get(turn_id)
            if first is None or self.rows[key, first] < seq - 1:
                first = self._ranges[turn_id] = seq
            self.rows[key, first] = seq

    def _splice(self, event: ev.Event, listed_under: str) -> None:
        splice, seq = event.inbox_spliced, event.seq
        if splice.HasField("accepted"):
            said = splice.accepted
            self._inbox[seq] = InboxItem(
                seq=seq,
                turn_id=event.turn_id,
                plugin=said.plugin,
                manual=said.manual,
                listed_under=listed_under,
            )
            if said.message_id:
                self.rows[message_key(said.message_id), seq] = 0
            if said.kind == ev.INPUT_KIND_INJECT and not said.plugin:
                self.rows[NOTE, seq] = 0
            if splice.replaced_seq:
                self._take(splice.replaced_seq, seq)
                self._edits.add(seq)
            elif said.kind == ev.INPUT_KIND_REQUEST:
                self._now.turns += 1
                self.rows[REQUEST, seq] = self._now.turns
        for discarded in splice.discarded_seqs:
            self._list_under(self._take(discarded, seq).turn_id, seq)
            self.rows[FATE, discarded] = seq
        for released in splice.released_seqs:
            self._inbox[released].manual = False
            self._list_under(self._inbox[released].turn_id, seq)

    def _take(self, input_seq: int, seq: int) -> InboxItem:
        if input_seq <= self.start.seq or input_seq in self._edits:
            self.rows[FATE, input_seq] = seq
        return self._inbox.pop(input_seq)

    def _set_header(self, header: ev.RequestHeader, seq: int) -> None:
        now = self._now
        if not header.system_seq:
            now.system_seq = seq
        if not header.tools_seq:
            now.tools_seq = seq
        if now.tools_seq == seq or now.asks_a_model != bool(header.model):
            self.rows[HEADER, seq] = now.tools_seq
            self._without_step_row.update(item.turn_id for item in self._inbox.values())
        now.header_seq, now.excerpt_bytes, now.asks_a_model = seq, header.excerpt_bytes, bool(header.model)
