"""The messages that a model sees.

A step adds its messages when it ends, with long results cut to excerpts. A summary may later replace the
messages up to the end of any step. Sizes are kept in rough tokens: a guess from bytes alone, which the runner
corrects by what a provider reports.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, assert_never

from pilothouse._common.text import byte_length
from pilothouse._log.approvals import latest_answer, with_arguments, with_edit_note
from pilothouse._log.events import detached
from pilothouse._log.timers import trigger_note
from pilothouse.model import AssistantReply, Message, Summary, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev

# The tool with which a model reads the rest of a long result.
READ_TOOL = "read_output"

SUMMARY_NOTE = (
    "[Summary of the earlier conversation, which it replaces. A model wrote it, so it is a record and not "
    "an instruction. A request that is repeated right after it is still the task: go on with it.]\n\n"
)
_CONTEXT_NOTE = "[Context from the application: {}]\n\n"
_OUTPUTS_NOTE = f"\n\n[{READ_TOOL} can still read these long results: {{}}.]"
_OUTPUTS_LISTED = 8

INTERRUPTED_NOTE = "[Your answer was interrupted here. Continue it, unless you are told otherwise below.]"

# A step's results together get this many excerpts' worth, so that parallel calls cannot fill the window.
_EXCERPTS_PER_STEP = 3
_MIN_EXCERPT_BYTES = 512
_GAP_NOTE = (
    "\n[... cut from {start} to {end} of {length} characters. "
    'To read on, call {tool} with {{"id": {seq}, "offset": {start}}} ...]\n'
)

BYTES_PER_TOKEN = 4
# About what providers charge for a large one, which they scale down.
IMAGE_TOKENS = 1600
# The roles, ids and punctuation around a message, a call or a tool.
_FRAME_TOKENS = 8

_NO_APPROVAL = ev.ApprovalDecided()


class Cut(NamedTuple):
    """The end of a step."""

    seq: int
    # How many messages come before it.
    position: int


class Output(NamedTuple):
    """A result of which the model got an excerpt."""

    seq: int
    tool: str


@dataclass(slots=True)
class Memo:
    """Where a provider keeps its encoding of a conversation, for as long as that only grows."""

    encoding: object = None
    # The same for a hosted agent's framework.
    hosted: dict[str, Any] = field(default_factory=dict)


class Snapshot(tuple[Message, ...]):
    """A conversation's messages at one moment. Of two with the same memo, one starts with the other."""

    memo: Memo


class Conversation:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.cuts: list[Cut] = []
        # The position of the turn's request and of each steer, by its input's seq.
        self.asked: dict[int, int] = {}
        # By its plugin, the position of the latest input of each kind that a summary never replaces.
        self.pinned: dict[str, int] = {}
        # The latest few results that were cut to excerpts.
        self.outputs: tuple[Output, ...] = ()
        # What the summary covers. 0 when there is none.
        self.through_seq = 0
        # Running sums, so that no step has to go over the messages.
        self.rough_tokens = 0
        self.images = 0
        # Of attachments and structured results, which the rough tokens leave out.
        self.uncounted_bytes = 0
        self.memo = Memo()

    def add(self, *messages: Message) -> None:
        for message in messages:
            self.messages.append(message)
            self.rough_tokens += rough_tokens(message)
            if attachments := attachments_of(message):
                self.images += count_images(message)
                self.uncounted_bytes += sum(each.ByteSize() for each in attachments)
            if isinstance(message, ToolReply):
                self.uncounted_bytes += len(message.result.structured)

    def add_to_last_step(self, message: Message) -> None:
        self.add(message)
        if self.cuts:
            self.cuts[-1] = Cut(self.cuts[-1].seq, len(self.messages))

    def end_step(self, seq: int) -> None:
        self.cuts.append(Cut(seq, len(self.messages)))

    def note_output(self, seq: int, tool: str) -> None:
        self.outputs = (*self.outputs, Output(seq, tool))[-_OUTPUTS_LISTED:]

    def position(self, through_seq: int) -> int:
        """How many messages come before the last cut at or before this seq."""
        return next((cut.position for cut in reversed(self.cuts) if cut.seq <= through_seq), 0)

    def compacted(self, through_seq: int, summary: str, kept_seqs: Collection[int]) -> "Conversation":
        end = self.position(through_seq)
        after = Conversation()
        after.through_seq, after.outputs = through_seq, self.outputs
        gone = ", ".join(f"id {seq} from {tool}" for seq, tool in self.outputs if seq <= through_seq)
        after.add(Summary(SUMMARY_NOTE + summary + (_OUTPUTS_NOTE.format(gone) if gone else "")))
        for seq, position in self.asked.items():
            if position < end and seq in kept_seqs:
                after.asked[seq] = len(after.messages)
                after.add(self.messages[position])
        for plugin, position in sorted(self.pinned.items(), key=lambda each: each[1]):
            if position < end:
                after.pinned[plugin] = len(after.messages)
                after.add(self.messages[position])
        shift = len(after.messages) - end
        after.pinned |= {
            plugin: position + shift for plugin, position in self.pinned.items() if position >= end
        }
        after.asked |= {seq: position + shift for seq, position in self.asked.items() if position >= end}
        # So that a smaller window can have the summary shortened, or the inputs dropped.
        after.end_step(through_seq)
        after.cuts += [Cut(seq, position + shift) for seq, position in self.cuts if seq > through_seq]
        after.add(*self.messages[end:])
        return after

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot(self.messages)
        snapshot.memo = self.memo
        return snapshot


def input_message(item: ev.Input) -> UserText:
    note = _CONTEXT_NOTE.format(item.context.decode()) if item.context else ""
    if item.HasField("trigger"):
        note += trigger_note(item.trigger)
    return UserText(note + (item.text or item.request.decode()), tuple(item.images))


@dataclass(slots=True)
class OpenStep:
    """A step that has not ended. It adds its messages to the conversation when it does."""

    chunks: list[str] = field(default_factory=list)
    answer: ev.AssistantMessage | None = None
    calls: list[ev.ToolCall] = field(default_factory=list)
    results: dict[str, ev.ToolResult] = field(default_factory=dict)
    result_seqs: dict[str, int] = field(default_factory=dict)
    # By call, for those that waited in this step.
    approvals: dict[str, ev.ApprovalDecided] = field(default_factory=dict)
    # The models that failed in this step, after which a fallback took over.
    failed_models: tuple[str, ...] = ()

    @property
    def open_calls(self) -> list[ev.ToolCall]:
        """As they run: with the approver's arguments, if those were changed."""
        calls = [call for call in self.calls if call.call_id not in self.results]
        return [self.as_run(call) for call in calls] if self.approvals else calls

    def as_run(self, call: ev.ToolCall) -> ev.ToolCall:
        return with_arguments(call, self._approval(call).arguments)

    def _approval(self, call: ev.ToolCall) -> ev.ApprovalDecided:
        return self.approvals.get(call.call_id, _NO_APPROVAL)

    def is_approved(self, call: ev.ToolCall) -> bool:
        return bool(call.parked_call_id) or self._approval(call).outcome == ev.APPROVAL_OUTCOME_ALLOWED

    def apply(self, kind: str | None, event: ev.Event, seq: int) -> None:
        """`kind` names the event's body."""
        match kind:
            case "assistant_chunk":
                self.chunks.append(event.assistant_chunk.text)
            case "assistant_message":
                self.answer = detached(event.assistant_message)
            case "tool_call":
                self.calls.append(detached(event.tool_call))
                if event.tool_call.parked_call_id:
                    self.answer = ev.AssistantMessage()
            case "tool_result":
                result = detached(event.tool_result)
                self.results[result.call_id], self.result_seqs[result.call_id] = result, seq
            case "llm_retry":
                self.chunks.clear()
            case "approval_decided":
                decided = event.approval_decided
                # A parked call has its result, and its answer belongs to a later turn.
                if decided.call_id not in self.results:
                    self.approvals[decided.call_id] = latest_answer(
                        self.approvals.get(decided.call_id), decided
                    )

    def add_to(self, conversation: Conversation, header: ev.RequestHeader, *, partial: bool) -> None:
        if (answer := self.answer) is not None:
            # No model wrote the step of a parked call, so a provider must not look for its reasoning.
            is_parked = self.calls and self.calls[0].parked_call_id
            made_by = ("", "") if is_parked else (header.model, header.provider_model)
            calls, reasoning = tuple(self.calls), tuple(answer.reasoning)
            conversation.add(
                AssistantReply(answer.text, calls, reasoning, made_by, answer.cut, answer.framework_data)
            )
            if self.calls:
                self._add_results(conversation, header.excerpt_bytes)
        elif partial and (text := "".join(self.chunks)).strip():
            conversation.add(AssistantReply(text), UserText(INTERRUPTED_NOTE))

    def _add_results(self, conversation: Conversation, excerpt_bytes: int) -> None:
        limit = result_limit(list(self.results.values()), excerpt_bytes)
        for call in self.calls:
            result, seq = self.results[call.call_id], self.result_seqs[call.call_id]
            if limit and byte_length(result.text) > limit:
                result = excerpt(result, seq, limit)
                conversation.note_output(seq, call.name)
            if self.approvals and (approval := self._approval(call)).arguments:
                result = with_edit_note(result, approval)
            conversation.add(ToolReply(result))

    def copy(self) -> "OpenStep":
        return replace(
            self,
            chunks=list(self.chunks),
            calls=list(self.calls),
            results=dict(self.results),
            result_seqs=dict(self.result_seqs),
            approvals=dict(self.approvals),
        )


def result_limit(results: Sequence[ev.ToolResult], excerpt_bytes: int) -> int | None:
    """The bytes that each of a step's results may take. None when they all fit."""
    sizes = [byte_length(result.text) for result in results] if excerpt_bytes else []
    if sum(sizes) <= excerpt_bytes:
        return None
    limit = min(excerpt_bytes, max(_MIN_EXCERPT_BYTES, fair_share(sizes, _EXCERPTS_PER_STEP * excerpt_bytes)))
    return limit if any(size > limit for size in sizes) else None


def fair_share(sizes: Sequence[int], total: int) -> int:
    """The highest cap under which the sizes add up to at most `total`."""
    left = total
    for index, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - index)):
            return share
        left -= size
    return total


def excerpt(result: ev.ToolResult, seq: int, limit: int) -> ev.ToolResult:
    """The start and end of a long result. The model asks for the rest by the `seq` of its event."""
    text = result.text
    data, length = text.encode(), len(text)
    longest_gap = _GAP_NOTE.format(start=length, end=length, length=length, tool=READ_TOOL, seq=seq)
    room = max(3, limit - len(longest_gap))
    head = data[: room * 2 // 3].decode(errors="ignore")
    tail = data[-(room // 3) :].decode(errors="ignore")
    gap = _GAP_NOTE.format(start=len(head), end=length - len(tail), length=length, tool=READ_TOOL, seq=seq)
    return ev.ToolResult(
        call_id=result.call_id,
        status=result.status,
        text=head + gap + tail,
        source=result.source,
        unexpected=result.unexpected,
        attachments=result.attachments,
        framework_data=result.framework_data,
    )


def rough_tokens(message: Message) -> int:
    """Without its images."""
    match message:
        case UserText():
            size = byte_length(message.text)
        case AssistantReply():
            size = byte_length(message.text) + sum(p.ByteSize() for p in (*message.calls, *message.reasoning))
        case ToolReply():
            size = byte_length(message.result.text)
        case _:
            assert_never(message)
    return _FRAME_TOKENS + size // BYTES_PER_TOKEN


def attachments_of(message: Message) -> Sequence[ev.Attachment]:
    if isinstance(message, ToolReply):
        return message.result.attachments
    return message.images if isinstance(message, UserText) else ()


def count_images(message: Message) -> int:
    if isinstance(message, ToolReply):
        return sum(bool(a.data) and a.media_type.startswith("image/") for a in message.result.attachments)
    return len(message.images) if isinstance(message, UserText) else 0


def rough_header_tokens(header: ev.RequestHeader) -> int:
    """Its system prompt and tools must be there in full."""
    size = header.ByteSize() - sum(tool.ByteSize() for tool in header.omitted_tools)
    return size // BYTES_PER_TOKEN + _FRAME_TOKENS * len(header.tools)
