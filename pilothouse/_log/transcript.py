"""Folds the log into the conversation that a person sees."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import assert_never

from pilothouse._log.approvals import latest_answer
from pilothouse._log.events import check_order, unknown_event
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api


class Transcript:
    """Start it empty, or from a snapshot's entries and watermark, and apply the events that follow."""

    def __init__(self, entries: Iterable[api.Entry] = (), watermark: int = 0) -> None:
        self.watermark = watermark
        self._entries = {entry.seq: copy.deepcopy(entry) for entry in entries}
        self._calls = {e.call.call.call_id: e.call for e in self._entries.values() if e.HasField("call")}
        streaming = (e for e in self._entries.values() if e.answer.state == api.ANSWER_STATE_STREAMING)
        self._streaming = next(streaming, None)
        # Joined on demand: growing a protobuf string copies it each time.
        self._chunks: list[ev.AssistantChunk] = []

    @property
    def entries(self) -> list[api.Entry]:
        self._join_chunks()
        return list(self._entries.values())

    def apply(self, event: ev.Event) -> None:
        check_order(event, self.watermark)
        self.watermark = event.seq
        match kind := event.WhichOneof("body"):
            case "inbox_spliced":
                if event.inbox_spliced.HasField("accepted"):
                    self._entries[event.seq] = waiting_entry(event)
                if event.inbox_spliced.replaced_seq:
                    self._replace(event.inbox_spliced.replaced_seq, event.seq)
                for seq in event.inbox_spliced.discarded_seqs:
                    self._input(seq).state = api.INPUT_STATE_DISCARDED
            case "user_message":
                self._apply_input(event.user_message.input_seq, event.turn_id)
            case "assistant_chunk":
                self._answer(event)
                self._chunks.append(event.assistant_chunk)
            case "assistant_message" if event.assistant_message.rejection:
                self._stop_streaming(keep=False)
            case "assistant_message":
                answer = self._answer(event)
                self._join_chunks()
                answer.text = event.assistant_message.text
                answer.reasoning = answer.reasoning or "".join(
                    r.text for r in event.assistant_message.reasoning
                )
                answer.state, answer.cut = api.ANSWER_STATE_COMPLETE, event.assistant_message.cut
                self._streaming = None
            case "llm_retry" | "run_end" | "step_end":
                self._stop_streaming(keep=event.step_end.partial)
                if event.llm_retry.fallback:
                    self._open(event).fallback.CopyFrom(event.llm_retry)
            case "tool_call":
                call = self._calls[event.tool_call.call_id] = self._open(event).call
                call.call.CopyFrom(event.tool_call)
            case "approval_decided":
                self.apply_answer(event.approval_decided)
            case "tool_dispatch":
                call = self._calls[event.tool_dispatch.call_id]
                call.dispatched = True
                call.start_time.CopyFrom(event.time)
                if event.tool_dispatch.HasField("wait"):
                    call.wait.CopyFrom(event.tool_dispatch.wait)
            case "tool_reconciled":
                self._calls[event.tool_reconciled.call_id].reconciliations.append(event.tool_reconciled)
            case "tool_late":
                self._calls[event.tool_late.call_id].late.CopyFrom(event.tool_late)
            case "tool_result":
                self._calls[event.tool_result.call_id].result.CopyFrom(event.tool_result)
            case "turn_hold":
                self._open(event).hold.CopyFrom(event.turn_hold)
            case "turn_end":
                self._open(event).end.CopyFrom(event.turn_end)
            case "child_start":
                self._calls[event.child_start.call_id].child_session_id = event.child_start.session_id
            case "compaction_end":
                if event.compaction_end.input_seq:
                    self._input(event.compaction_end.input_seq).state = api.INPUT_STATE_APPLIED
                if event.compaction_end.summary:
                    self._open(event).compaction.CopyFrom(event.compaction_end)
            case "goal_set":
                self._open(event).goal_set.CopyFrom(event.goal_set)
            case "goal_end":
                self._open(event).goal_end.CopyFrom(event.goal_end)
            case "timer_set":
                self._open(event).timer_set.CopyFrom(event.timer_set)
            case "timer_end":
                if not event.timer_end.fired:
                    self._open(event).timer_end.CopyFrom(event.timer_end)
            case "budget_set":
                self._open(event).budget.CopyFrom(event.budget_set)
            case "session_copied":
                self._open(event).copied.CopyFrom(event.session_copied)
            case "turn_start" | "turn_resume" | "run_start" | "step_start" | "session_restored":
                pass  # These make no entry, and change none.
            case "request_header" | "llm_request" | "llm_answer" | "compaction_start":
                pass
            case "tool_lost" | "approval_asked" | "judge_decision" | "judge_progress":
                pass
            case "parent_linked" | "child_report" | "child_end" | "child_late":
                pass
            case None:
                unknown_event(event)
            case _:
                assert_never(kind)

    def apply_answer(self, decided: ev.ApprovalDecided) -> None:
        """A parked call may be answered long after, when a snapshot of the latest entries lacks it."""
        if call := self._calls.get(decided.call_id):
            call.approval.CopyFrom(latest_answer(call.approval, decided))

    def _open(self, event: ev.Event) -> api.Entry:
        entry = self._entries[event.seq] = api.Entry(seq=event.seq, turn_id=event.turn_id, time=event.time)
        return entry

    def _input(self, seq: int) -> api.InputEntry:
        return self._entries[seq].input

    def _apply_input(self, seq: int, turn_id: str) -> None:
        entry = self._entries[seq] = self._entries.pop(seq)
        entry.input.state, entry.turn_id = api.INPUT_STATE_APPLIED, turn_id

    def _replace(self, old_seq: int, new_seq: int) -> None:
        """The edit comes right after what it replaces, and so before the inputs that waited behind that."""
        self._entries[old_seq].input.state = api.INPUT_STATE_REPLACED
        later = list(itertools.takewhile(lambda seq: seq != old_seq, reversed(self._entries)))
        for seq in reversed(later):
            if seq != new_seq:
                self._entries[seq] = self._entries.pop(seq)

    def _answer(self, event: ev.Event) -> api.AnswerEntry:
        if self._streaming is None:
            self._streaming = self._open(event)
            self._streaming.answer.state = api.ANSWER_STATE_STREAMING
        return self._streaming.answer

    def _join_chunks(self) -> None:
        if self._streaming is not None and self._chunks:
            self._streaming.answer.text += "".join(chunk.text for chunk in self._chunks)
            self._streaming.answer.reasoning += "".join(chunk.reasoning for chunk in self._chunks)
        self._chunks.clear()

    def _stop_streaming(self, *, keep: bool) -> None:
        self._join_chunks()
        if self._streaming is not None:
            self._streaming.answer.state = api.ANSWER_STATE_PARTIAL
            if not keep:
                del self._entries[self._streaming.seq]
        self._streaming = None


class PartialTranscript(Transcript):
    """Of some of a log's events. What they say of entries that it lacks is passed over."""

    def __init__(self, entries: Iterable[api.Entry] = (), watermark: int = 0) -> None:
        super().__init__(entries, watermark)
        self._calls = defaultdict(api.CallEntry, self._calls)
        # By seq, events that accepted inputs elsewhere. One gets an entry here if it is applied here.
        self.earlier: dict[int, ev.Event] = {}

    def apply(self, event: ev.Event) -> None:
        self.watermark = event.seq - 1
        super().apply(event)

    def settle(self, input_seq: int, later: ev.Event) -> None:
        """Takes an event from beyond the part for what it does to this one input, and for nothing else."""
        if later.HasField("user_message"):
            del self._entries[input_seq]
        elif later.inbox_spliced.replaced_seq == input_seq:
            self._entries[later.seq] = waiting_entry(later)
            self._replace(input_seq, later.seq)
        else:
            discarded = later.HasField("inbox_spliced")
            self._input(input_seq).state = api.INPUT_STATE_DISCARDED if discarded else api.INPUT_STATE_APPLIED

    def forget(self, seqs: Iterable[int]) -> None:
        for seq in seqs:
            self._calls.pop(self._entries.pop(seq).call.call.call_id, None)

    def _input(self, seq: int) -> api.InputEntry:
        return self._entries.get(seq, api.Entry()).input

    def _apply_input(self, seq: int, turn_id: str) -> None:
        if seq in self.earlier:
            self._entries[seq] = waiting_entry(self.earlier.pop(seq))
        if seq in self._entries:
            super()._apply_input(seq, turn_id)

    def _replace(self, old_seq: int, new_seq: int) -> None:
        if old_seq in self._entries:
            super()._replace(old_seq, new_seq)
        else:
            # The edit stands where the old input does.
            edit = self._entries.pop(new_seq)
            self.earlier[new_seq] = ev.Event(
                seq=new_seq, time=edit.time, inbox_spliced=ev.InboxSpliced(accepted=edit.input.input)
            )


def waiting_entry(accepted: ev.Event) -> api.Entry:
    waiting = api.InputEntry(input=accepted.inbox_spliced.accepted, state=api.INPUT_STATE_ACCEPTED)
    return api.Entry(seq=accepted.seq, turn_id=accepted.turn_id, time=accepted.time, input=waiting)


def transcript(events: Iterable[ev.Event]) -> Transcript:
    folded = Transcript()
    for event in events:
        folded.apply(event)
    return folded
