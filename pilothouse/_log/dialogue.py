"""Where a decision agent's conversation stands. It holds across the session's turns and runs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic import JsonValue

from pilothouse._log.events import payload
from pilothouse.v1 import events_pb2 as ev

KEPT_MESSAGES = 10


@dataclass(frozen=True, slots=True)
class TakenAction:
    """An action whose outcome the user has not been told."""

    choice: ev.ActionChoice
    message: str
    # As things stood before the choice.
    before: "Dialogue | None" = None
    result: ev.ToolResult | None = None
    denial_reason: str = ""
    # The arguments that its call ran with, if an approver changed them.
    edited: Mapping[str, JsonValue] | None = None


@dataclass(frozen=True, slots=True)
class Dialogue:
    version: str = ""
    context: Mapping[str, JsonValue] = field(default_factory=dict)
    # The latest messages that have been decided on.
    earlier: tuple[str, ...] = ()
    # Requests that a choice left for later, and messages that no choice has read.
    later: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    # The last choice, if it asked for a parameter or for a yes.
    question: ev.ActionChoice | None = None
    # Of the reply that put it to the user.
    asked_seq: int = 0
    asked_ms: int = 0
    # An unread message was sent before that reply, or not by a client.
    crossed: bool = False
    remembered: Mapping[str, JsonValue] = field(default_factory=dict)
    # By action: the parameters of its last call that succeeded.
    done: Mapping[str, Mapping[str, JsonValue]] = field(default_factory=dict)
    taken: TakenAction | None = None
    # The turn's typed reply, once it is given.
    reply: str = ""
    # When the latest message was accepted, which is what its "tomorrow" counts from.
    said_ms: int = 0

    @property
    def waiting(self) -> tuple[str, ...]:
        """What is still to be decided. A new message may take back what is not done yet, so it joins that."""
        return ("\n".join(self.later + self.unread),) if self.unread else self.later

    def answers_within(self, seconds: float) -> bool:
        """Whether the unread messages came after the question was shown, and at most this long after."""
        return bool(self.unread) and not self.crossed and self.said_ms - self.asked_ms <= seconds * 1000

    def after_input(self, said: ev.Input, accepted_seq: int, said_ms: int) -> "Dialogue":
        context = self.context
        if said.context:
            merged = {**context, **json.loads(said.context)}
            context = {key: value for key, value in merged.items() if value is not None}
        # A timer or a schedule is a request of its own, and no answer to what the user was asked.
        is_timed = said.HasField("trigger")
        crossed = is_timed or bool(said.plugin) or not 0 < self.asked_seq < accepted_seq
        return replace(
            self,
            question=None if is_timed else self.question,
            context=context,
            unread=(*self.unread, said.text or said.request.decode()),
            said_ms=said_ms,
            crossed=crossed or (self.crossed and bool(self.unread)),
        )

    def after_wait(self, wait_ms: int) -> "Dialogue":
        """As if the unread messages had come this long after the question, or before it if negative."""
        return replace(self, asked_ms=self.said_ms - wait_ms, crossed=self.crossed or wait_ms < 0)

    def after_decision(self, decision: ev.JudgeDecision) -> "Dialogue":
        choice = ev.ActionChoice()
        choice.CopyFrom(decision.choice)
        if choice.outcome == ev.ACTION_OUTCOME_FALLBACK and not choice.action:
            # No typed reply could be given. The turn fails, and a resume finds all as it was.
            return replace(self, version=choice.version or self.version)
        before = replace(self, version=choice.version or self.version, taken=None)
        if choice.after_failure and choice.proposal:
            choice.later[:] = self.later
            return replace(before, question=choice, asked_seq=0, crossed=True, later=())
        if choice.after_failure:
            message = self.taken.message if self.taken else "".join(self.earlier[-1:])
            taken = TakenAction(choice, message) if decision.call_id else None
            # A question that could not be worded was never asked.
            return replace(before, question=None, taken=taken)
        asks = choice.outcome == ev.ACTION_OUTCOME_ASK or bool(choice.proposal)
        values = json.loads(choice.parameters or b"{}") if choice.outcome == ev.ACTION_OUTCOME_ACT else {}
        return replace(
            before,
            earlier=(self.earlier + self.unread)[-KEPT_MESSAGES:],
            # A question keeps them until it is answered.
            later=() if asks else tuple(choice.later),
            unread=(),
            question=choice if asks else None,
            asked_seq=0,
            remembered={**self.remembered, **values},
            taken=TakenAction(choice, "".join(self.waiting[:1]), before) if decision.call_id else None,
        )

    def after_approval(self, decided: ev.ApprovalDecided) -> "Dialogue":
        if self.taken is None:
            return self
        taken = replace(self.taken, denial_reason=decided.reason)
        if not isinstance(edited := payload(decided.arguments), dict):
            return replace(self, taken=taken)
        # A later "it" means what the user was told of.
        chosen = json.loads(taken.choice.parameters or b"{}")
        remembered = {name: value for name, value in self.remembered.items() if name not in chosen}
        remembered |= {name: edited[name] for name in chosen if edited.get(name) is not None}
        return replace(self, taken=replace(taken, edited=edited), remembered=remembered)

    def after_result(self, result: ev.ToolResult) -> "Dialogue":
        """A choice whose call never started is made again, with whatever has been said since."""
        if self.taken is None:
            return self
        if result.status == ev.RESULT_STATUS_NOT_STARTED and self.taken.before:
            return self.taken.before
        done, choice = self.done, self.taken.choice
        if result.status == ev.RESULT_STATUS_OK:
            done = {**done, choice.action: self.taken.edited or json.loads(choice.parameters or b"{}")}
        return replace(self, taken=replace(self.taken, result=result), done=done)

    def after_reply(self, message: ev.AssistantMessage, seq: int, time_ms: int) -> "Dialogue":
        if message.text and not message.is_part:
            return replace(self, unread=(), taken=None, reply=message.text)
        now = replace(self, asked_seq=seq, asked_ms=time_ms) if self.question and not self.asked_seq else self
        result = self.taken.result if self.taken else None
        return replace(now, taken=None) if result and result.status != ev.RESULT_STATUS_NOT_STARTED else now

    def after_turn(self, *, cancelled: bool) -> "Dialogue":
        question = None if cancelled else self.question
        return replace(self, later=(), unread=(), taken=None, reply="", question=question)
