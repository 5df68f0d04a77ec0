"""A decision agent's step: it reports the last action's outcome, then decides on the next request."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._log.dialogue import Dialogue, TakenAction
from pilothouse._log.events import detached
from pilothouse.errors import Refused
from pilothouse.plugin import StepContext
from pilothouse.provider import Completion
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.base import RunContext
from pilothouse_runner.agents.decision.chooser import Chooser
from pilothouse_runner.agents.decision.clients import DecisionError, ModelClient
from pilothouse_runner.agents.decision.confirmation import call_for, propose
from pilothouse_runner.agents.decision.replies import (
    NoTypedReply,
    ReplyRenderer,
    fields_of,
    no_action,
    reply_to,
)
from pilothouse_runner.agents.decision.versions import Version, Versions
from pilothouse_runner.plugins.builtin import answer_schema
from pilothouse_runner.stopping import RunStopped, failed

_STOP_WORDS = re.compile(
    r"\W*(?:(?:no|nope|oh|oops|sorry|please|actually)\W+){0,4}"
    r"(?:(?:no|nope|stop|wait|abort|cancel|hold on|hang on|not yet)(?: (?:it|that|please))?\b\W*){1,4}",
    re.I,
)
_LONGEST_STOP = 100
_RETRACTION = "Never mind."


class Step:
    """Collects one step's decisions, texts and calls."""

    def __init__(self, run: RunContext, versions: Versions, context: StepContext) -> None:
        self._run = run
        self._versions = versions
        self._journal = run.journal
        self._context = context
        self._dialogue = _with_stops_as_retractions(run.history.dialogue)
        self._models = ModelClient(run)
        tools = {tool.name for tool in run.history.header.tools}
        asked = run.history.asked
        self._schema = answer_schema(run.config, asked)
        # The request's fields, if the turn owes a typed reply.
        self._request = fields_of(asked[0]) if asked and (self._schema or asked[0].request) else None
        # A subagent's reply ends its task, and the agent that reads it is no user.
        self._can_ask = self._request is None and run.history.parent is None
        self._chooser = Chooser(context, versions, self._models, self._dialogue, tools, self._request)
        self._failure: RunStopped | None = None
        self._decisions: list[ev.JudgeDecision] = []
        self._texts: list[str] = []
        self._calls: list[ev.ToolCall] = []
        self._finish_reason = ""

    async def take(self) -> Completion:
        """Adds the decisions last, with no await after them, so that they share a commit with the answer."""
        context, dialogue = self._context, self._dialogue
        if dialogue.reply:
            # A steer came too late to change it.
            self._texts.append(dialogue.reply)
        elif taken := dialogue.taken:
            version = await self._versions.for_reply(context.session_id, taken.choice.version)
            if taken.result and taken.result.status == ev.RESULT_STATUS_NOT_STARTED:
                await self._call_again(version, taken)
            else:
                await self._say(version, taken)
        has_typed_reply = self._request is not None and self._texts
        if dialogue.waiting and not (self._decisions or self._calls or has_typed_reply):
            await self._decide(dialogue.waiting[0])
        for decision in self._decisions:
            decision.agent, decision.step = context.agent, context.step
            self._journal.add(judge_decision=decision)
        if self._failure:
            raise self._failure
        text = "\n\n".join(self._texts)
        is_part = self._request is None or not text
        return Completion(
            ev.AssistantMessage(text=text, finish_reason=self._finish_reason, is_part=is_part), self._calls
        )

    async def _decide(self, message: str) -> None:
        if self._request is not None and len(self._dialogue.unread) > 1:
            withdrawn = "withdrawn: a steer arrived before the action started; send a new request"
            raise failed(ev.FAILURE_KIND_NO_ACTION, withdrawn)
        version, decisions = await self._read_yes_or_no() or await self._choose()
        await self._mention_dropped(version, decisions[-1].choice)
        await self._carry_out(version, decisions, message)

    async def _read_yes_or_no(self) -> tuple[Version, list[ev.JudgeDecision]] | None:
        question = self._dialogue.question
        if not (self._can_ask and question and question.proposal):
            return None
        version = await self._versions.for_reply(self._context.session_id, question.version)
        decisions = await self._chooser.yes_or_no(version)
        return (version, decisions) if decisions else None

    async def _choose(self) -> tuple[Version, list[ev.JudgeDecision]]:
        started = time.monotonic()
        configured = self._versions.configured
        judge = self._versions.timed_judge(configured.space)
        try:
            version = await self._versions.for_choosing(
                self._context.session_id,
                self._dialogue.version,
                judge,
                lambda progress: self._journal.add(judge_progress=progress),
            )
        except (Refused, DecisionError) as error:
            version = configured
            decisions = await self._chooser.give_up(version, error, started)
        else:
            decisions = await self._chooser.choose(version, await self._run.own_tools())
        decisions[-1].choice.retries += judge.retries
        return version, decisions

    async def _mention_dropped(self, version: Version, choice: ev.ActionChoice) -> None:
        """A proposal, and the requests behind a question, wait only while the user stays with it."""
        question = self._dialogue.question
        if self._request is not None or question is None:
            return
        dropped = [each for each in question.later if each not in choice.later]
        action = version.space.actions.get(question.action)
        if action and question.proposal and not question.fallback_reason and choice.action != question.action:
            dropped.insert(0, action.description)
        if dropped:
            self._texts.append(await self._renderer(version, choice).dropped(dropped))

    def _renderer(self, version: Version, choice: ev.ActionChoice) -> ReplyRenderer:
        return ReplyRenderer(version.space, choice, self._dialogue.context, self._context.tenant)

    async def _carry_out(self, version: Version, decisions: Sequence[ev.JudgeDecision], message: str) -> None:
        self._decisions += decisions
        decision = decisions[-1]
        if self._can_ask:
            tools = await self._run.own_tools()
            propose(version.space, decision.choice, tools, self._dialogue, message)
        if call := call_for(version.space, decision.choice, self._request):
            decision.call_id = call.call_id
            self._calls.append(call)
        elif self._request is not None and not decision.choice.action:
            self._failure = no_action(version.space, decision, self._request)
        else:
            await self._say(version, TakenAction(decision.choice, message))

    async def _call_again(self, version: Version, taken: TakenAction) -> None:
        """The turn was stopped before the fallback for a failed action had started."""
        if call := call_for(version.space, taken.choice, self._request):
            self._calls.append(call)
        else:
            await self._say(version, taken)

    async def _say(self, version: Version, taken: TakenAction) -> None:
        choice = taken.choice
        renderer = self._renderer(version, _as_run(version, taken))
        if self._request is not None:
            await self._reply(version, taken, renderer)
            return
        try:
            match choice.outcome:
                case _ if choice.proposal:
                    self._texts.append(await renderer.proposal(self._dialogue.done.get(choice.action)))
                case ev.ACTION_OUTCOME_ASK:
                    self._texts.append(await renderer.question())
                case ev.ACTION_OUTCOME_DECLINED:
                    self._texts.append(await renderer.declined())
                case _:
                    self._texts.append(await renderer.outcome(taken, self._models))
        except DecisionError as error:
            if choice.outcome == ev.ACTION_OUTCOME_FALLBACK or choice.action == version.space.fallback:
                self._finish_reason = loggable(f"the last reply was given, as {error}", MAX_REASON_BYTES)
                self._texts.append(await renderer.last_reply())
            else:
                decisions = await self._chooser.after_failure(version, taken, error)
                await self._carry_out(version, decisions, taken.message)

    async def _reply(self, version: Version, taken: TakenAction, renderer: ReplyRenderer) -> None:
        try:
            self._texts.append(await reply_to(taken, renderer, self._schema))
        except NoTypedReply as error:
            # A choice with no call is left out of the log, so that a resume makes it again.
            self._decisions = await self._chooser.after_failure(version, taken, error)
            self._failure = failed(error.kind, str(error))


def _as_run(version: Version, taken: TakenAction) -> ev.ActionChoice:
    """The choice with the parameters that its handler really got, which an approver may have changed."""
    action = version.space.actions.get(taken.choice.action)
    if taken.edited is None or action is None:
        return taken.choice
    choice = detached(taken.choice)
    values = {name: value for name, value in taken.edited.items() if name in action.parameters}
    choice.parameters = json.dumps(values, ensure_ascii=False).encode()
    return choice


def _with_stops_as_retractions(dialogue: Dialogue) -> Dialogue:
    """Inside a message, "stop" or "wait" is only a word. As a steer after a request, it takes that back."""
    unread = tuple(
        _RETRACTION
        if (at or dialogue.later) and len(text) <= _LONGEST_STOP and _STOP_WORDS.fullmatch(text)
        else text
        for at, text in enumerate(dialogue.unread)
    )
    return replace(dialogue, unread=unread)
