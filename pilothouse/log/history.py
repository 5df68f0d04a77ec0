"""Folds the log into what a model sees. The runner builds every request this way."""

import copy
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from google.protobuf.message import Message as ProtoMessage

from pilothouse.log.dialogue import Dialogue
from pilothouse.log.events import check_order, unknown_event
from pilothouse.log.gated import Gated
from pilothouse.model import AssistantReply, Message, ModelRequest, ToolReply, UserText
from pilothouse.v1 import events_pb2 as ev

INTERRUPTED_NOTE = "[Your answer was interrupted here. Continue it, unless you are told otherwise below.]"
CANCELLED_NOTE = "[The request above was cancelled. Do no more for it.]"
CONTEXT_NOTE = "[Context from the application: {}]\n\n"

_Part = TypeVar("_Part", bound=ProtoMessage)


@dataclass(slots=True)
class OpenStep:
    chunks: list[str] = field(default_factory=list)
    answer: ev.AssistantMessage | None = None
    calls: list[ev.ToolCall] = field(default_factory=list)
    results: dict[str, ev.ToolResult] = field(default_factory=dict)

    @property
    def open_calls(self) -> list[ev.ToolCall]:
        return [call for call in self.calls if call.call_id not in self.results]


class History:
    def __init__(self) -> None:
        self.seq = 0
        self.turn_id = ""
        self.run_id = ""
        # Of finished steps, and the input of the open one. They are only ever appended to.
        self.messages: list[Message] = []
        # By seq, with the turn that each is bound to.
        self.inbox: dict[int, tuple[str, ev.Input]] = {}
        self.step: OpenStep | None = None
        self.steps = 0
        # Since the turn started or was last resumed.
        self.steps_toward_limit = 0
        # With its system prompt and tools in full, and the seqs at which those are stored.
        self.header = ev.RequestHeader()
        self.header_in_run = False
        # The turn's applied request and steers.
        self.asked: list[ev.Input] = []
        # The active goal, and a child's link.
        self.goal: ev.GoalSet | None = None
        self.parent: ev.ParentLinked | None = None
        self.gated = Gated()
        self.dialogue = Dialogue()

    def apply(self, event: ev.Event) -> None:
        check_order(event, self.seq)
        self.seq = event.seq
        match event.WhichOneof("body"):
            case "inbox_spliced":
                self._splice(event)
            case "compaction_end" if event.compaction_end.input_seq:
                del self.inbox[event.compaction_end.input_seq]
            case "goal_set":
                self.goal = _detached(event.goal_set)
            case "goal_end":
                self.goal = None
            case "parent_linked":
                self.parent = _detached(event.parent_linked)
            case "session_copied":
                self.parent = None
            case "user_message":
                turn_id, applied = self.inbox.pop(event.user_message.input_seq)
                note = CONTEXT_NOTE.format(applied.context.decode()) if applied.context else ""
                self.messages.append(
                    UserText(note + (applied.text or applied.request.decode()), tuple(applied.images))
                )
                if turn_id:
                    self.asked.append(applied)
                    self.dialogue = self.dialogue.hearing(applied)
            case "turn_start":
                self.turn_id = event.turn_id
                self.steps = self.steps_toward_limit = 0
                self.asked, self.gated = [], Gated()
            case "judge_decision" if event.judge_decision.gate == ev.GATE_ACTION:
                self.dialogue = self.dialogue.after_decision(event.judge_decision)
            case "approval_decided":
                self.dialogue = self.dialogue.after_approval(event.approval_decided)
            case "judge_decision":
                self.gated = self.gated.after(event.judge_decision)
            case "turn_resume" if event.turn_resume.renews_step_limit:
                self.steps_toward_limit = 0
            case "turn_end" if event.turn_id == self.turn_id:
                cancelled = event.turn_end.status == ev.TURN_STATUS_CANCELLED and self.steps > 0
                self.dialogue = self.dialogue.after_turn(cancelled=cancelled)
                if cancelled:
                    self.messages.append(UserText(CANCELLED_NOTE))
            case "run_start":
                self.run_id = event.run_id
                self.header_in_run = False
            case "run_end":
                self.run_id = ""
                if self.step:
                    self.step.chunks.clear()
            case "request_header":
                self._set_header(event.request_header, event.seq)
            case "step_start":
                self.step = OpenStep()
                self.steps += 1
                self.steps_toward_limit += 1
            case _ if self.step:
                self._apply_in_step(self.step, event)
            case _:
                unknown_event(event)

    def _splice(self, event: ev.Event) -> None:
        splice = event.inbox_spliced
        if splice.HasField("accepted"):
            accepted = (event.seq, (event.turn_id, splice.accepted))
            if splice.replaced_seq:
                self.inbox = dict(
                    accepted if old[0] == splice.replaced_seq else old for old in self.inbox.items()
                )
            else:
                self.inbox.update([accepted])
        for seq in splice.discarded_seqs:
            del self.inbox[seq]

    def _apply_in_step(self, step: OpenStep, event: ev.Event) -> None:
        match event.WhichOneof("body"):
            case "assistant_chunk":
                step.chunks.append(event.assistant_chunk.text)
            case "llm_retry":
                step.chunks.clear()
            case "assistant_message":
                step.answer = _detached(event.assistant_message)
                self.dialogue = self.dialogue.after_reply()
            case "tool_call":
                step.calls.append(_detached(event.tool_call))
            case "tool_result":
                result = step.results[event.tool_result.call_id] = _detached(event.tool_result)
                self.dialogue = self.dialogue.after_result(result)
            case "step_end":
                self._end_step(step, event.step_end.partial)
            case _:
                unknown_event(event)

    def _end_step(self, step: OpenStep, partial: bool) -> None:
        self.step = None
        if step.answer is not None:
            made_by = (self.header.model, self.header.provider_model)
            answer = step.answer
            self.messages.append(
                AssistantReply(answer.text, tuple(step.calls), tuple(answer.reasoning), made_by)
            )
            self.messages += [ToolReply(step.results[call.call_id]) for call in step.calls]
        elif partial and (text := "".join(step.chunks)).strip():
            self.messages += [AssistantReply(text), UserText(INTERRUPTED_NOTE)]

    def _set_header(self, stored: ev.RequestHeader, seq: int) -> None:
        header = _detached(stored)
        if stored.system_seq:
            header.system = self.header.system
        if stored.tools_seq:
            header.tools.extend(self.header.tools)
        header.system_seq = stored.system_seq or seq
        header.tools_seq = stored.tools_seq or seq
        self.header = header
        self.header_in_run = True

    def next_step_inputs(self) -> dict[int, ev.Input]:
        return {seq: item for seq, (turn_id, item) in self.inbox.items() if turn_id in ("", self.turn_id)}

    def request(self) -> ModelRequest:
        """The request of the open step."""
        header = self.header
        return ModelRequest(
            model=header.model,
            provider_model=header.provider_model,
            system=header.system,
            tools=tuple(header.tools),
            settings=json.loads(header.defaults or "{}") | json.loads(header.settings or "{}"),
            messages=tuple(self.messages),
            answer_schema=header.answer_schema.decode(),
            text_only=header.text_only,
        )

    def messages_after(self, uncommitted: Iterable[ev.Event]) -> list[Message]:
        """The messages as they will stand once these events of the open step are committed."""
        ahead = copy.copy(self)
        ahead.messages = list(self.messages)
        if step := self.step:
            ahead.step = OpenStep(list(step.chunks), step.answer, list(step.calls), dict(step.results))
        for event in uncommitted:
            if ahead.step:
                ahead._apply_in_step(ahead.step, event)
        return ahead.messages


def history(events: Iterable[ev.Event]) -> History:
    folded = History()
    for event in events:
        folded.apply(event)
    return folded


@dataclass(frozen=True, slots=True)
class LoggedRequest:
    turn_id: str
    step: int
    request: ModelRequest
    # False when the log ends, or the run stopped, before the model said anything: it may not have been sent.
    answered: bool


def request_apart(logged: ev.LlmRequest) -> ModelRequest:
    """One that is no part of the conversation, such as a decision agent's for a wording."""
    settings = json.loads(logged.settings or "{}")
    return ModelRequest(
        logged.model, logged.provider_model, logged.system, (), settings, (UserText(logged.text),)
    )


def model_requests(events: Iterable[ev.Event]) -> Iterator[LoggedRequest]:
    """Rebuilds the request of every attempt that the log allows for, in order."""
    folded = History()
    due = False
    apart: ev.LlmRequest | None = None

    def attempt(answered: bool) -> Iterator[LoggedRequest]:
        if apart or (due and folded.header.model):
            request = request_apart(apart) if apart else folded.request()
            yield LoggedRequest(folded.turn_id, folded.steps, request, answered)

    for event in events:
        kind = event.WhichOneof("body")
        answered = kind in ("assistant_chunk", "assistant_message", "llm_retry", "llm_answer")
        if answered or kind in ("step_end", "run_end"):
            # The time may have run out before it was sent.
            yield from attempt(answered and event.llm_answer.failure.kind != ev.FAILURE_KIND_TIMEOUT)
            due, apart = False, None
        folded.apply(event)
        due = due or kind in ("step_start", "request_header", "llm_retry")
        apart = event.llm_request if kind == "llm_request" else apart
    yield from attempt(answered=False)


def _detached(part: _Part) -> _Part:
    """A part of a message keeps the whole frame that it came in alive; a copy does not."""
    detached = type(part)()
    detached.CopyFrom(part)
    return detached
