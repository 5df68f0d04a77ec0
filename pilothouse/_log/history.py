"""Folds the log into what a model sees. The runner builds every request this way."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import assert_never

from pydantic import JsonValue

from pilothouse._common.dates import time_in_note, wait_in_note
from pilothouse._log.approvals import TAKEN_BACK, ParkedCall, canonical_arguments
from pilothouse._log.awaits import Awaits
from pilothouse._log.conversation import (
    IMAGE_TOKENS,
    Conversation,
    OpenStep,
    input_message,
    rough_header_tokens,
)
from pilothouse._log.dialogue import Dialogue
from pilothouse._log.events import ALL_TOOLS, check_order, detached, unknown_event
from pilothouse._log.notes import OPENING_NOTES
from pilothouse._log.timers import FollowUps
from pilothouse.model import Message, ModelRequest, UserText
from pilothouse.v1 import events_pb2 as ev

CANCELLED_NOTE = "[The request above was cancelled. Do no more for it.]"
# The runner's own plugin that tells the time.
CLOCK = "Clock"

_REQUEST_GATES = (ev.GATE_ROUTER, ev.GATE_TOOL_SELECTION, ev.GATE_TOOL_SEARCH)

# A cycle of more calls than this goes unnoticed.
_MAX_CYCLE = 32
# The turn was stopped, so the model learnt nothing from these.
_NO_ANSWER = (ev.RESULT_STATUS_NOT_STARTED, ev.RESULT_STATUS_ABORTED, ev.RESULT_STATUS_UNKNOWN)


class History:
    def __init__(self) -> None:
        self.seq = 0
        self.turn_id = ""
        self.run_id = ""
        self.conversation = Conversation()
        # By seq, with the turn that each is bound to and when it was accepted.
        self.inbox: dict[int, tuple[str, ev.Input, int]] = {}
        self.step: OpenStep | None = None
        self.steps = 0
        # Since the turn started or was last resumed.
        self.steps_toward_limit = 0
        # With its system prompt and tools in full, and the seqs at which those are stored.
        self.header = ev.RequestHeader()
        self.header_in_run = False
        # The turn's applied request and steers.
        self.asked: list[ev.Input] = []
        # Why the answer of the turn's latest step was not accepted, if it was not.
        self.rejection = ""
        # The turn has made a call.
        self.has_called = False
        # The active goal, and a child's link.
        self.goal: ev.GoalSet | None = None
        self.parent: ev.ParentLinked | None = None
        # By call id. A history that starts from a checkpoint lacks earlier ones, so no message depends on it.
        self.parked: dict[str, ParkedCall] = {}
        # Likewise.
        self.follow_ups = FollowUps()
        self.gate_choices = GateChoices()
        self.dialogue = Dialogue()
        self.repeats = Repeats()
        self.time_told_ms = 0
        self.measured = TokenCount()
        self.windows = LearnedWindows()
        self.fallbacks = Fallbacks()
        self.rough_header_tokens = 0
        self.is_batch = False
        # Set once the turn's header has shown that it is a workflow's.
        self.awaits: Awaits | None = None
        # What the turn's last run ended by waiting for, and when.
        self.wait: ev.ModelWait | None = None
        self.waited_ms = 0
        # For a hosted agent: the sum of its changes of state, and the turn's input and output tokens.
        self.hosted_state: dict[str, JsonValue] = {}
        self.turn_tokens = (0, 0)

    @property
    def messages(self) -> list[Message]:
        """Of finished steps, and the input of the open one. Only a compaction does more than append."""
        return self.conversation.messages

    @property
    def settings(self) -> dict[str, JsonValue]:
        defaults, own = self.header.defaults, self.header.settings
        return (json.loads(defaults) if defaults else {}) | (json.loads(own) if own else {})

    @property
    def rough_tokens(self) -> int:
        """Of the open step's request."""
        images = 0 if self.header.text_only else self.conversation.images
        return self.rough_header_tokens + self.conversation.rough_tokens + images * IMAGE_TOKENS

    def apply(self, event: ev.Event) -> None:
        check_order(event, self.seq)
        self.seq, step = event.seq, self.step
        match kind := event.WhichOneof("body"):
            case (
                "assistant_chunk"
                | "assistant_message"
                | "llm_retry"
                | "tool_call"
                | "tool_result"
                | "step_end"
            ):
                if self.step:
                    self._apply_in_step(self.step, kind, event)
            case "inbox_spliced":
                self._splice(event)
            case "turn_start":
                self._start_turn(event.turn_id)
            case "run_start":
                self.run_id = event.run_id
                self.header_in_run = False
            case "user_message":
                self._apply_input(event)
            case "step_start":
                self.step, self.rejection = OpenStep(), ""
                self.steps += 1
                self.steps_toward_limit += 1
            case "request_header":
                self._set_header(event.request_header, event.seq)
                if event.request_header.is_workflow and self.awaits is None:
                    self.awaits = Awaits(event.time.ToMilliseconds())
            case "run_end":
                self._end_run(event)
            case "turn_end":
                if event.turn_id == self.turn_id:
                    self._end_turn(event.turn_end)
                else:
                    self.follow_ups = self.follow_ups.without(event.turn_id)
            case "turn_resume":
                if event.turn_resume.renews_step_limit:
                    self.steps_toward_limit = 0
                    self.wait, self.waited_ms = None, 0
                    self.repeats, self.fallbacks = Repeats(), Fallbacks()
            case "judge_decision":
                if event.judge_decision.gate == ev.GATE_ACTION:
                    self.dialogue = self.dialogue.after_decision(event.judge_decision)
                else:
                    self.gate_choices = self.gate_choices.after(event.judge_decision)
            case "approval_asked":
                if event.approval_asked.background:
                    self._park(event.approval_asked)
            case "approval_decided":
                self._decide_approval(event)
            case "compaction_start":
                self.windows = self.windows.after(self.header, event.compaction_start)
            case "compaction_end":
                self._compact(event.compaction_end)
            case "goal_set":
                self.goal = detached(event.goal_set)
            case "goal_end":
                self.goal = None
            case "timer_set":
                self.follow_ups = self.follow_ups.after_set(event.timer_set)
            case "timer_end":
                if not event.timer_end.fired:
                    self.follow_ups = self.follow_ups.without(event.timer_end.turn_id)
            case "parent_linked":
                self.parent = detached(event.parent_linked)
            case "session_copied":
                copied = event.session_copied
                self.parent = detached(copied.bounds) if copied.HasField("bounds") else None
                self.parked.clear()
            case "tool_dispatch" | "tool_lost" | "tool_reconciled" | "tool_late":
                pass  # A model sees only a call and its result.
            case "child_start" | "child_report" | "child_end" | "child_late":
                pass
            case "turn_hold":
                if self.awaits:
                    self.awaits.after_failure(event.turn_hold.failure)
            case "judge_progress" | "llm_request" | "llm_answer" | "budget_set" | "session_restored":
                pass
            case None:
                unknown_event(event)
            case _:
                assert_never(kind)
        if self.awaits and step:
            self.awaits.apply(event, step)

    def _start_turn(self, turn_id: str) -> None:
        self.turn_id = turn_id
        self.steps = self.steps_toward_limit = 0
        self.asked, self.gate_choices, self.fallbacks = [], GateChoices(), Fallbacks()
        self.has_called, self.rejection, self.turn_tokens = False, "", (0, 0)
        request = next((item for turn, item, _ in self.inbox.values() if turn == turn_id), ev.Input())
        self.is_batch = bool(request.priority)
        self.follow_ups = self.follow_ups.after_start(turn_id, request)
        self.wait, self.waited_ms = None, 0
        self.conversation.asked.clear()

    def _end_turn(self, end: ev.TurnEnd) -> None:
        cancelled = end.status == ev.TURN_STATUS_CANCELLED and self.steps > 0
        self.dialogue, self.awaits = self.dialogue.after_turn(cancelled=cancelled), None
        if cancelled:
            self.conversation.add_to_last_step(UserText(CANCELLED_NOTE))

    def _end_run(self, event: ev.Event) -> None:
        self.run_id, self.wait, self.waited_ms = "", None, 0
        if event.run_end.HasField("wait"):
            self.wait, self.waited_ms = detached(event.run_end.wait), event.time.ToMilliseconds()
        if step := self.step:
            step.chunks.clear()
            step.failed_models = tuple(m for m in step.failed_models if m not in event.run_end.wait.models)

    def _apply_input(self, event: ev.Event) -> None:
        seq = event.user_message.input_seq
        turn_id, applied, accepted_ms = self.inbox.pop(seq)
        if turn_id:
            self.asked.append(applied)
            self.dialogue = self.dialogue.after_input(applied, seq, accepted_ms)
            self.conversation.asked[seq] = len(self.messages)
        if applied.plugin in (CLOCK, OPENING_NOTES):
            self.conversation.pinned[applied.plugin] = len(self.messages)
        if applied.plugin == CLOCK:
            self.time_told_ms = event.time.ToMilliseconds()
            # A replay tells a decision agent when the recorded message was sent.
            if told_ms := time_in_note(applied.text):
                self.dialogue = replace(self.dialogue, said_ms=told_ms)
            if (wait_ms := wait_in_note(applied.text)) is not None:
                self.dialogue = self.dialogue.after_wait(wait_ms)
        self.conversation.add(input_message(applied))
        self.repeats = self.repeats.after_input(applied)
        if self.parked:
            self.parked.pop(applied.approval.call_id, None)

    def _park(self, asked: ev.ApprovalAsked) -> None:
        for call in self.step.open_calls if self.step else ():
            if call.call_id == asked.call_id:
                self.parked[call.call_id] = ParkedCall(call, asked.request_id, self.seq)

    def _decide_approval(self, event: ev.Event) -> None:
        decided = event.approval_decided
        if decided.call_id not in self.parked:
            self.dialogue = self.dialogue.after_approval(decided)
            if self.step:
                self.step.apply("approval_decided", event, self.seq)
        elif decided.outcome in TAKEN_BACK:
            del self.parked[decided.call_id]
        else:
            self.parked[decided.call_id] = self.parked[decided.call_id].after(decided)

    def parked_call_in(self, inputs: Iterable[ev.Input]) -> ParkedCall | None:
        """The one whose answer the request among these inputs brings."""
        requests = (item for item in inputs if item.kind == ev.INPUT_KIND_REQUEST)
        return next((self.parked.get(item.approval.call_id) for item in requests), None)

    def _compact(self, end: ev.CompactionEnd) -> None:
        if end.input_seq:
            del self.inbox[end.input_seq]
        if end.summary:
            # An imported log may say anything.
            through_seq = min(end.through_seq, self.seq)
            self.conversation = self.conversation.compacted(through_seq, end.summary, end.kept_seqs)

    def _splice(self, event: ev.Event) -> None:
        splice = event.inbox_spliced
        if splice.HasField("accepted"):
            accepted = (event.seq, (event.turn_id, detached(splice.accepted), event.time.ToMilliseconds()))
            if splice.replaced_seq:
                self.inbox = dict(
                    accepted if old[0] == splice.replaced_seq else old for old in self.inbox.items()
                )
            else:
                self.inbox.update([accepted])
        for seq in splice.discarded_seqs:
            del self.inbox[seq]

    def _apply_in_step(self, step: OpenStep, kind: str, event: ev.Event) -> None:
        step.apply(kind, event, self.seq)
        match kind:
            case "llm_retry" if fallback := event.llm_retry.fallback:
                step.failed_models += (self.header.model,)
                self.fallbacks = self.fallbacks.after(self.header.model, fallback)
            case "assistant_message" if answer := step.answer:
                self.dialogue = self.dialogue.after_reply(answer, event.seq, event.time.ToMilliseconds())
                self.rejection = answer.rejection
                usage, (read, written) = answer.usage, self.turn_tokens
                self.turn_tokens = (read + usage.input_tokens, written + usage.output_tokens)
                self._change_state(answer.state_change)
                if (tokens := answer.usage.input_tokens) and not answer.usage.estimated:
                    self.measured = TokenCount(self.header.model, tokens, self.rough_tokens)
            case "tool_call":
                self.has_called = True
                self.steps_toward_limit += event.tool_call.joins_step
            case "tool_result":
                self.dialogue = self.dialogue.after_result(step.results[event.tool_result.call_id])
                self._change_state(event.tool_result.state_change)
            case "step_end":
                self.step = None
                step.add_to(self.conversation, self.header, partial=event.step_end.partial)
                self.conversation.end_step(self.seq)
                if step.answer is not None and not self.awaits:
                    self.repeats = self.repeats.after_step(step.calls, step.results)

    def _change_state(self, change: bytes) -> None:
        if change:
            # An imported log may say anything.
            with suppress(ValueError, TypeError, RecursionError):
                merged = self.hosted_state | json.loads(change)
                self.hosted_state = {key: value for key, value in merged.items() if value is not None}

    def _set_header(self, stored: ev.RequestHeader, seq: int) -> None:
        header = detached(stored)
        if stored.system_seq:
            header.system = self.header.system
        if stored.tools_seq:
            header.tools.extend(self.header.tools)
        header.system_seq = stored.system_seq or seq
        header.tools_seq = stored.tools_seq or seq
        self.header, self.rough_header_tokens = header, rough_header_tokens(header)
        self.header_in_run = True

    def next_step_inputs(self) -> dict[int, ev.Input]:
        return {seq: item for seq, (turn_id, item, _) in self.inbox.items() if turn_id in ("", self.turn_id)}

    def request(self) -> ModelRequest:
        """The request of the open step."""
        header = self.header
        return ModelRequest(
            model=header.model,
            provider_model=header.provider_model,
            system=header.system,
            tools=tuple(header.tools),
            settings=self.settings,
            messages=self.conversation.snapshot(),
            answer_schema=header.answer_schema.decode(),
            text_only=header.text_only,
        )

    def messages_after(self, uncommitted: Iterable[ev.Event]) -> list[Message]:
        """The messages as they will stand once these events of the open step are committed."""
        added = Conversation()
        if self.step:
            step = self.step.copy()
            # With the seq that each gets, unless another writer comes first.
            for seq, event in enumerate(uncommitted, self.seq + 1):
                if event.HasField("step_end"):
                    step.add_to(added, self.header, partial=event.step_end.partial)
                    break
                step.apply(event.WhichOneof("body"), event, seq)
        return self.messages + added.messages


def history(events: Iterable[ev.Event]) -> History:
    folded = History()
    for event in events:
        folded.apply(event)
    return folded


@dataclass(frozen=True, slots=True)
class GateChoices:
    """The model and the tools that enforcing gates have chosen for the turn."""

    # Empty until the router has decided.
    model: str = ""
    tools: frozenset[str] = frozenset()
    all_tools: bool = False

    def after(self, decision: ev.JudgeDecision) -> "GateChoices":
        if decision.mode != ev.GATE_MODE_ENFORCE or decision.gate not in _REQUEST_GATES:
            return self
        if decision.gate == ev.GATE_ROUTER:
            return replace(self, model=decision.verdict)
        all_tools = self.all_tools or decision.verdict == ALL_TOOLS
        return replace(self, tools=self.tools.union(decision.selected), all_tools=all_tools)


@dataclass(frozen=True, slots=True)
class TokenCount:
    """The latest request that a provider counted."""

    model: str = ""
    tokens: int = 0
    # Our own guess at the same request.
    rough_tokens: int = 0


@dataclass(frozen=True, slots=True)
class LearnedWindows:
    """Context windows learned from overflows, by the model's two names and its window in the config."""

    learned: Mapping[tuple[str, str, int], int] = field(default_factory=dict)

    def after(self, header: ev.RequestHeader, start: ev.CompactionStart) -> "LearnedWindows":
        if start.cause != ev.COMPACTION_CAUSE_OVERFLOW:
            return self
        key = (header.model, header.provider_model, start.configured_window)
        return replace(self, learned={**self.learned, key: start.window})


@dataclass(frozen=True, slots=True)
class Fallbacks:
    """The fallbacks that answer for the rest of the turn, by the model that was planned."""

    by_planned: Mapping[str, str] = field(default_factory=dict)

    def planned(self, model: str) -> str:
        """The model that this one is the fallback for, or itself."""
        return next((planned for planned, other in self.by_planned.items() if other == model), model)

    def after(self, failed: str, fallback: str) -> "Fallbacks":
        return replace(self, by_planned={**self.by_planned, self.planned(failed): fallback})


@dataclass(frozen=True, slots=True)
class Repeats:
    """How often the model has made the same call and got the same result."""

    # For each recent call and its result: the steps that had both, since anything new last happened.
    counts: Mapping[tuple[int, int], int] = field(default_factory=dict)
    # The same for the last step's calls, by tool.
    latest: Mapping[str, int] = field(default_factory=dict)

    def after_input(self, applied: ev.Input) -> "Repeats":
        return Repeats() if is_new_request(applied) else self

    def after_step(self, calls: Sequence[ev.ToolCall], results: Mapping[str, ev.ToolResult]) -> "Repeats":
        made = {
            (_call_key(call), _result_key(result)): call.name
            for call in calls
            if (result := results[call.call_id]).status not in _NO_ANSWER
        }
        counts = dict(self.counts) if made.keys() <= self.counts.keys() else dict.fromkeys(self.counts, 0)
        latest: dict[str, int] = {}
        for key, name in made.items():
            counts[key] = counts.pop(key, 0) + 1
            latest[name] = max(counts[key], latest.get(name, 0))
        return Repeats(dict(list(counts.items())[-max(_MAX_CYCLE, len(made)) :]), latest)

    def could_reach(self, count: int, calls: Sequence[ev.ToolCall]) -> bool:
        """Whether a step with these calls might, depending on its results."""
        near = {call for (call, _), steps in self.counts.items() if steps + 1 >= count}
        return bool(near) and any(_call_key(call) in near for call in calls)


def is_new_request(item: ev.Input) -> bool:
    """Somebody asks anew, and may well want the same call again."""
    return item.kind != ev.INPUT_KIND_INJECT and not item.plugin and item.goal_round <= 1


def _call_key(call: ev.ToolCall) -> int:
    return hash((call.name, canonical_arguments(call.arguments)))


def _result_key(result: ev.ToolResult) -> int:
    return hash(
        (result.status, result.text, result.structured, *(a.data or a.uri for a in result.attachments))
    )
