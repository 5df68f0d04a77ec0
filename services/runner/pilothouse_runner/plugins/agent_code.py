"""Runs what a model agent's declaration brings: its instructions as a function, and its answers' checks."""

import json
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from copy import deepcopy
from dataclasses import replace

from pilothouse._common.answers import CORRECTION, MAX_CORRECTIONS, problem_in
from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._log.events import cut_cause
from pilothouse.config import AgentConfig
from pilothouse.config._code import Callback
from pilothouse.model import AssistantReply, ModelRequest
from pilothouse.plugin import Reject, RequestPlan, StepContext
from pilothouse.provider import Completion, StreamItem
from pilothouse.tools import ToolError
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.journal import Journal
from pilothouse_runner.plugins.builtin import BuiltinPlugin, answer_schema
from pilothouse_runner.providers.answer_format import tools_prevent_native_schema
from pilothouse_runner.stopping import failed
from pilothouse_runner.tools_client import ToolsClient
from pilothouse_runner.user_code import ContractViolation, UserFunction, blaming

# What a validator raises to refuse an answer. Any other exception is a fault in the validator.
_REFUSALS = (ValueError, AssertionError, ToolError)
_MISFIT = "it does not fit its JSON Schema: "
SCHEMA_CORRECTION = "[Your answer does not fit its JSON Schema: {}. Answer again, with only JSON that fits.]"
_FENCED = re.compile(r"\s*```(?:json)?[ \t]*\r?\n(.*)\n[ \t]*```\s*", re.DOTALL | re.IGNORECASE)


class AgentFunctions:
    """Those of one agent, which all its runs share."""

    def __init__(self, name: str, agent: AgentConfig) -> None:
        def guarded(key: str, callback: Callback | None) -> UserFunction | None:
            return UserFunction(f"agents.{name}", key, callback, agent.hook_timeout) if callback else None

        code = agent.code
        self.instructions = guarded("instructions", code.instructions)
        self.parse = guarded(
            "output_type", code.output_type and Callback(code.output_type.validate_json, None)
        )
        self.validate = guarded("validate", code.validate)


class Instructions(BuiltinPlugin):
    """Calls the function once a run, so that the run's steps share one prompt and the provider's cache."""

    def __init__(
        self, agent: AgentConfig, journal: Journal, tools: ToolsClient, function: UserFunction
    ) -> None:
        super().__init__(agent, journal, tools)
        self._function = function
        self._text: str | None = None

    async def request(self, context: StepContext, plan: RequestPlan) -> RequestPlan:
        if self._text is None:
            text = await self._function.call(context)
            with blaming(self._function.owner, self._function.key):
                if not isinstance(text, str):
                    raise ContractViolation(f"returned {type(text).__name__}, not str")
            self._text = text
        return replace(plan, system=self._text)


class AnswerValidator(BuiltinPlugin):
    """Holds a final answer to its schema and its validators, and asks the model to correct one that fails."""

    name = "AnswerCheck"

    def __init__(
        self, agent: AgentConfig, journal: Journal, tools: ToolsClient, functions: AgentFunctions
    ) -> None:
        super().__init__(agent, journal, tools)
        self._functions = functions
        self._hides_tools = False
        # The step that this run last reviewed, and its rejection. The log may not have it yet.
        self._reviewed = (0, "")

    @staticmethod
    def is_needed(agent: AgentConfig, journal: Journal) -> bool:
        history = journal.history
        inputs = [*history.asked, *history.next_step_inputs().values()]
        return bool(agent.code.checks_answers or history.rejection or answer_schema(agent, inputs))

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | Reject | None:
        if self._functions.parse and self._functions.validate and self._asks_for_another_schema(inputs):
            return Reject(
                f"the agent {context.agent} validates its own output_type, so a request cannot replace that; "
                "leave answer_schema out"
            )
        # A person's steer came before the correction could.
        if (rejection := self._rejection()) and all(item.plugin != self.name for item in inputs):
            return _correction(rejection)
        return None

    async def request(self, context: StepContext, plan: RequestPlan) -> RequestPlan:
        """Where tools keep the server from enforcing the schema, a model that fails twice goes without."""
        return replace(plan, tools=()) if self._hides_tools else plan

    async def llm_stream(
        self,
        context: StepContext,
        request: ModelRequest,
        proceed: Callable[[], AsyncGenerator[StreamItem, None]],
    ) -> AsyncGenerator[StreamItem, None]:
        async with aclosing(proceed()) as items:
            async for item in items:
                if isinstance(item, Completion) and not item.calls and request.answer_schema:
                    text = await unfenced(request.answer_schema.encode(), item.message.text, context.tenant)
                    if text != item.message.text:
                        item = Completion(deepcopy(item.message))
                        item.message.text = text
                yield item

    async def review(self, context: StepContext, completion: Completion) -> Completion:
        """Marks a final answer that fails before it is logged, so that nobody takes it for the answer."""
        message, journal = deepcopy(completion.message), self.journal
        # If the run stops here, the request still counts.
        journal.track_attempt(lambda: message.usage)
        message.rejection = (
            "" if completion.calls else await self._problem(context, message.text, message.cut)
        )
        journal.end_attempt()
        self._reviewed = (self.history.steps, message.rejection)
        if self.agent.code.checks_answers and not message.rejection:
            add_held_chunks(journal, message)
        return replace(completion, message=message)

    async def turn_stopping(self, context: StepContext) -> str | None:
        history = self.history
        # A turn that only compacts has no step, and no answer.
        if not history.steps:
            return None
        problem = self._rejection()
        if not problem and self._reviewed[0] != history.steps:
            # An earlier run took that step, perhaps with other checks or none.
            last = context.messages[-1]
            reply = last if isinstance(last, AssistantReply) else AssistantReply("")
            problem = await self._problem(context, reply.text, reply.cut)
        if not problem:
            self._hides_tools = False
            return None
        # A resume sets the count of steps back, and with it this one.
        made = sum(item.plugin == self.name for item in history.asked)
        corrections = min(made, history.steps_toward_limit)
        if corrections >= MAX_CORRECTIONS:
            fails, fix = "is still not accepted", "change the instructions, the validator or the model"
            if problem.startswith(_MISFIT):
                fails, fix = "still does not fit its schema", "use a simpler schema or another model"
            raise failed(
                ev.FAILURE_KIND_INVALID_ANSWER,
                f"the answer {fails} after {MAX_CORRECTIONS} corrections: {problem.removeprefix(_MISFIT)}; "
                f"resume to try again, or {fix}",
            )
        # To satisfy a validator, the model may need its tools.
        self._hides_tools = problem.startswith(_MISFIT) and (
            self._hides_tools or (corrections > 0 and tools_prevent_native_schema(history.request()))
        )
        return _correction(problem)

    def _rejection(self) -> str:
        """Of the latest step's answer."""
        step, rejection = self._reviewed
        return rejection if step == self.history.steps else self.history.rejection

    async def _problem(self, context: StepContext, text: str, cut: ev.CutReason.ValueType) -> str:
        """Empty if the answer is accepted."""
        problem = ""
        if schema := self.history.header.answer_schema:
            misfit = await schema_error(schema, text, cut, context.tenant)
            problem = _MISFIT + misfit if misfit else ""
        try:
            problem = problem or await self._run_validators(context, text)
        except _REFUSALS as error:
            problem = problem_in(error)
        return loggable(problem, MAX_REASON_BYTES)

    async def _run_validators(self, context: StepContext, text: str) -> str:
        parse, validate = self._functions.parse, self._functions.validate
        answer: object = text
        if parse and (validate or not self._asks_for_another_schema(self.history.asked)):
            answer = await parse.call(context, text, passing=_REFUSALS)
        if not validate:
            return ""
        verdict = await validate.call(context, answer, passing=_REFUSALS)
        with blaming(validate.owner, validate.key):
            match verdict:
                case False:
                    return "it is not valid"
                case Reject(reason):
                    return problem_in(ValueError(reason))
                case _ if verdict is None or verdict is True or verdict == answer:
                    return ""
                case str():
                    return verdict and problem_in(ValueError(verdict))
            raise ContractViolation(
                f"returned {type(verdict).__name__}, but cannot change the answer: it returns None to "
                "accept one, and raises ValueError to refuse it"
            )

    def _asks_for_another_schema(self, inputs: Sequence[ev.Input]) -> bool:
        asked = (json.loads(item.answer_schema) for item in inputs if item.answer_schema)
        return any(schema != self.agent.answer_schema for schema in asked)


def add_held_chunks(journal: Journal, message: ev.AssistantMessage) -> None:
    """For an accepted answer that was not streamed."""
    reasoning = "".join(part.text for part in message.reasoning)
    if message.text or reasoning:
        journal.add_chunk(ev.AssistantChunk(text=message.text, reasoning=reasoning))


async def unfenced(schema: bytes, text: str, tenant: str) -> str:
    """A code fence around an answer that fits is not worth another step."""
    fenced = _FENCED.fullmatch(text)
    if not fenced or await schema_error(schema, fenced[1], ev.CUT_REASON_UNSPECIFIED, tenant):
        return text
    return fenced[1].strip()


async def schema_error(schema: bytes, text: str, cut: ev.CutReason.ValueType, tenant: str) -> str | None:
    # Imported late, so that other runs never load the validator.
    from pilothouse._common.schemas.checking import schema_of

    # What is left of a number may well fit.
    return (
        f"it was cut short {cut_cause(cut)}" if cut else await schema_of(schema).misfit(text.encode(), tenant)
    )


def _correction(problem: str) -> str:
    if problem.startswith(_MISFIT):
        return SCHEMA_CORRECTION.format(problem.removeprefix(_MISFIT))
    return CORRECTION.format(problem)
