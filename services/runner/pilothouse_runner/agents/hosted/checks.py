"""Brings a framework's checks of the input and of the answer into the loop."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from pilothouse._common.answers import MAX_CORRECTIONS
from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._hosted.base import HostedAgent, Reply
from pilothouse._hosted.host import FAILED, note_of_last_step
from pilothouse._log.conversation import input_message
from pilothouse.model import Message
from pilothouse.plugin import Reject, StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.base import RunContext
from pilothouse_runner.plugins.agent_code import SCHEMA_CORRECTION, AnswerValidator, schema_error, unfenced
from pilothouse_runner.plugins.builtin import BuiltinPlugin, answer_schema
from pilothouse_runner.stopping import failed

_SAID = (ev.INPUT_KIND_REQUEST, ev.INPUT_KIND_STEER)
_OUR_CORRECTION = SCHEMA_CORRECTION.partition("{")[0]

CheckInput = Callable[[StepContext, Sequence[Message]], Awaitable[str]]


class FrameworkChecks(BuiltinPlugin):
    """A refused answer is logged with the message that asks for another, which then becomes a steer."""

    name = AnswerValidator.name

    def __init__(self, run: RunContext, hosted: HostedAgent, check_input: CheckInput | None) -> None:
        """`check_input` gets the messages that the log does not have yet."""
        super().__init__(run.config, run.journal, run.resources.tools)
        self._hosted = hosted
        self._check_input = check_input
        # The step that this run last reviewed, and its correction. The log may not have it yet.
        self._reviewed = (0, "")

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | Reject | None:
        await self._stop_if_a_call_failed()
        for item in inputs:
            own = self._hosted.answer_schema
            if own and item.answer_schema and not _may_fit(own, json.loads(item.answer_schema)):
                return Reject(
                    f"the {self._hosted.framework} agent always answers with its own output type, which "
                    "cannot fit the one that was asked for; ask for the agent's type, or remove that type"
                )
        for count, item in enumerate(inputs if self._check_input else (), 1):
            if self._check_input and item.kind in _SAID and not item.plugin:
                await self.journal.commit()
                if reason := await self._check_input(context, [*map(input_message, inputs[:count])]):
                    return Reject(reason)
        # A person's steer came before the correction could.
        return self._correction() if all(item.plugin != self.name for item in inputs) else None

    async def _stop_if_a_call_failed(self) -> None:
        """After a resume, the model reads the call's error instead."""
        if any(FAILED.encode() in result.state_change for result in self.journal.results()):
            await self.journal.commit()
        match note_of_last_step(self.history, FAILED):
            case {"kind": int(kind), "message": str(message)} if self.history.steps_toward_limit:
                raise failed(ev.FailureKind.ValueType(kind), message)

    async def turn_stopping(self, context: StepContext) -> str | None:
        correction = self._correction()
        if correction.startswith(_OUR_CORRECTION):
            made = sum(item.text.startswith(_OUR_CORRECTION) for item in self.history.asked if item.plugin)
            # A resume sets the count of steps back, and with it this one.
            if min(made, self.history.steps_toward_limit) >= MAX_CORRECTIONS:
                raise failed(
                    ev.FAILURE_KIND_INVALID_ANSWER,
                    f"the answer still does not fit its schema after {MAX_CORRECTIONS} corrections; "
                    "resume to try again, or use a simpler schema or another model",
                )
        return correction

    def foreign_schema(self) -> bytes:
        """One that the request or the config asks for, and that the framework does not check."""
        asked = answer_schema(self.agent, self.history.asked)
        return asked if asked and json.loads(asked) != self._hosted.answer_schema else b""

    async def review(self, context: StepContext, reply: Reply) -> None:
        """Marks an answer that is not accepted, before it is logged."""
        message, correction = reply.message, reply.correction
        if not (correction or reply.calls or reply.goes_on) and (schema := self.foreign_schema()):
            message.text = await unfenced(schema, message.text, context.tenant)
            if problem := await schema_error(schema, message.text, message.cut, context.tenant):
                correction = SCHEMA_CORRECTION.format(problem)
        message.rejection = "" if reply.calls else loggable(correction, MAX_REASON_BYTES)
        self._reviewed = (self.history.steps, message.rejection)

    def _correction(self) -> str:
        step, correction = self._reviewed
        return correction if step == self.history.steps else self.history.rejection


def _may_fit(own: Mapping[str, Any], asked: object) -> bool:
    """By their types and the names of their fields. An answer that may fit is still checked."""

    def fits(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
        types = [each.get("type") for each in (given, wanted)]
        if all(isinstance(each, str) for each in types) and len({*types}) > 1:
            return {*types} == {"integer", "number"}
        is_open = "properties" not in given or bool(given.get("additionalProperties"))
        return is_open or wanted.get("properties", {}).keys() <= given["properties"].keys()

    return any(fits(given, wanted) for given in _choices(own) for wanted in _choices(asked))


def _choices(schema: object) -> Iterator[Mapping[str, Any]]:
    """The members of a union, or else the schema itself. What it cannot read counts as anything."""
    root = schema if isinstance(schema, Mapping) else {}
    for each in root.get("anyOf") or root.get("oneOf") or [root]:
        if isinstance(each, Mapping) and "$ref" in each:
            each = root.get("$defs", {}).get(each["$ref"].removeprefix("#/$defs/"))
        yield each if isinstance(each, Mapping) else {}
