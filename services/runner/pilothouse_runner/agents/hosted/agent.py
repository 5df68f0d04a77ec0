"""Takes one step of another framework's agent.

The framework runs until it would ask its model. That request then goes the way of a model agent's: through
the gates and the plugins into the log, and on to retries, fallbacks and compaction.
"""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

from pilothouse._common.ids import mint
from pilothouse._common.limits import KIB, MAX_EVENT_BYTES, MAX_RESULT_BYTES
from pilothouse._common.redaction import loggable
from pilothouse._hosted.base import Ask, CallLost, Reply, Request, Send, TurnFailed
from pilothouse._hosted.host import GOES_ON, Host, OpenSession, StateNotKept, note_of_last_step
from pilothouse._log.events import add_usage
from pilothouse.config import SessionContext
from pilothouse.config._hosted import HOSTED_PROTOCOL, UNLISTED_TOOLS
from pilothouse.model import Message, ModelRequest
from pilothouse.plugin import RequestPlan, StepContext
from pilothouse.provider import Completion, ModelFailure
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.tools_pb2 import VisibleTool
from pilothouse_runner.agents.base import AgentFactory, Answered, Resources, RunContext, repeat_header
from pilothouse_runner.agents.hosted.checks import FrameworkChecks
from pilothouse_runner.agents.model.agent import ModelAgent
from pilothouse_runner.plugins.agent_code import AgentFunctions, add_held_chunks
from pilothouse_runner.plugins.builtin import BuiltinPlugin
from pilothouse_runner.providers.answer_format import with_schema_note
from pilothouse_runner.providers.hosted import HostedModel
from pilothouse_runner.providers.retries import retry_event
from pilothouse_runner.providers.settings import portable
from pilothouse_runner.stopping import failed
from pilothouse_runner.tools_client import Tools
from pilothouse_runner.user_code import ContractViolation, TimeLimit, blaming

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_REQUESTS_PER_STEP = 10

_NO_REQUEST = Request("", "", (), {})
# The other values of `tool_choice` differ between frameworks.
_PLAIN_CHOICES = ("auto", "required", "none")


class _Compacted(Exception):
    """The history is no longer the one that the framework was given."""


class FrameworkAgent(ModelAgent):
    def __init__(self, run: RunContext, host: Host, resources: Resources) -> None:
        """`resources` has this agent's own models."""
        run.resources = resources
        run.for_summary = lambda messages: host.agent.for_summary(messages, run.history.hosted_state)
        self._host, self._hosted = host, host.agent
        self._owner = f"agents.{run.assignment.agent}"
        self._own_models = run.config.code.own_models
        self._listed = {tool.schema.name for tool in host.agent.tools}
        self._request = _NO_REQUEST
        # The last step that this run took, and whether another must follow. The log may not have that yet.
        self._stepped = (-1, False)
        self._conversation = run.history.conversation
        check_input = self._check_input if host.agent.checks_input else None
        self._checks = FrameworkChecks(run, host.agent, check_input)
        super().__init__(run, AgentFunctions(run.assignment.agent, run.config))

    @classmethod
    def prepare(cls, resources: Resources, name: str) -> AgentFactory:
        cls.check(resources, name)
        config = resources.config
        host = Host(config, name)
        resources.on_stop.push_async_callback(host.close)
        # Another agent's model may have the same name, and a client for another server.
        own = {
            key: HostedModel(config.models[key], host.agent.models[model].stream)
            for model, key in config.agents[name].code.own_models.items()
        }
        resources = replace(resources, providers={**resources.providers, **own})
        return functools.partial(cls, host=host, resources=resources)

    def _answer_checks(self, run: RunContext, functions: AgentFunctions) -> BuiltinPlugin:
        return self._checks

    async def plan(self, context: StepContext, inputs: Sequence[ev.Input]) -> ev.RequestHeader | None:
        """Only the framework knows the request, once it runs. Most often it is the last one again."""
        history = self._history
        if history.header_in_run:
            return None
        return repeat_header(history) if history.header.system_seq else ev.RequestHeader()

    async def step(self, context: StepContext) -> Completion:
        while True:
            try:
                return await self._step(context)
            except _Compacted:
                continue

    async def _step(self, context: StepContext) -> Completion:
        journal, history = self.run.journal, self._history
        self._conversation = history.conversation
        answers: list[Completion] = []
        limit, one_at_a_time = self._limit("step"), asyncio.Lock()

        async def ask(request: Request, send: Send) -> Completion:
            async with one_at_a_time:
                if answers:
                    self._discard(answers)
                answers.append(answer := await limit.excluding(lambda: self._ask(context, request, send)))
            # If the run stops from here on, the request still counts.
            journal.track_attempt(lambda: answer.message.usage)
            return _with_distinct_ids(deepcopy(answer))

        async def step(ask: Ask, *, may_reconnect: bool = True) -> Reply:
            try:
                async with self._session(context) as opened:
                    reply = await self._hosted.step(opened.session, ask)
                    if reply.goes_on:
                        opened.note(GOES_ON)
                    reply.message.state_change = await opened.state_change()
            except CallLost:
                # A server may have gone while nobody used it.
                if answers or not may_reconnect:
                    raise
                return await step(ask, may_reconnect=False)
            return reply

        reply = await _stopping_with(ask, lambda ask: self._guarded(limit, "step", lambda: step(ask)))
        self._stepped = (history.steps, reply.goes_on)
        await self._checks.review(context, reply)
        if not answers:
            await self._log_no_request(reply)
        completion = self._completion(reply, answers[-1].message if answers else None)
        journal.end_attempt()
        return completion

    @asynccontextmanager
    async def _session(
        self, context: StepContext, more: Sequence[Message] = ()
    ) -> AsyncIterator[OpenSession]:
        async with self._host.session(_session_context(context), self._history, more) as opened:
            try:
                yield opened
            finally:
                add_usage(self.run.journal.other_usage, opened.spent())

    def _discard(self, answers: Sequence[Completion]) -> None:
        """The last of them, since the framework asks again."""
        if len(answers) >= MAX_REQUESTS_PER_STEP:
            message = f"{self._owner} refused {len(answers)} answers in one step; fix that, then resume"
            raise failed(ev.FAILURE_KIND_INVALID_ANSWER, message)
        cause = "the agent's own code asked for another answer"
        failure = ModelFailure(ev.FAILURE_KIND_INVALID_ANSWER, cause, usage=answers[-1].message.usage)
        self.run.journal.add(llm_retry=retry_event(failure, len(answers)))
        self.run.journal.end_attempt()

    async def has_work_left(self) -> bool:
        step, goes_on = self._stepped
        return goes_on if step == self._history.steps else bool(note_of_last_step(self._history, GOES_ON))

    async def _log_no_request(self, reply: Reply) -> None:
        """A hook of the agent's may make calls itself, and only those that a header shows can run."""
        last, header = self._history.header, repeat_header(self._history)
        header.model = header.provider_model = ""
        if unshown := {call.name for call in reply.calls} - {tool.name for tool in last.tools}:
            known = {name: tool.schema for name, tool in (await self.run.own_tools()).items()}
            known |= {tool.name: tool for tool in reply.output_tools}
            header.tools_seq = 0
            header.tools.extend([*last.tools, *(tool for name, tool in known.items() if name in unshown)])
        if unshown or last.model:
            self.run.journal.add(request_header=header)

    def _completion(self, reply: Reply, asked: ev.AssistantMessage | None) -> Answered:
        """`asked` is the model's own answer, if the step made a request."""
        journal, message = self.run.journal, reply.message
        if journal.other_usage.ByteSize():
            journal.add(llm_answer=ev.LlmAnswer(usage=journal.other_usage))
            journal.other_usage.Clear()
        if asked is not None:
            message.usage.CopyFrom(asked.usage)
            message.finish_reason, message.cut = asked.finish_reason, asked.cut
        if message.ByteSize() > MAX_EVENT_BYTES:
            cause = f"the answer passed {MAX_EVENT_BYTES // KIB} KiB with its framework's data"
            raise failed(ev.FAILURE_KIND_OVERSIZED, f"{cause}; set a lower max_tokens")
        was_held = asked is None or self.run.config.code.checks_answers
        if was_held and not message.rejection:
            add_held_chunks(journal, message)
        outputs = {*self._request.output_tools, *(tool.name for tool in reply.output_tools)}
        for call in reply.calls:
            call.call_id, call.internal = mint("call"), call.name in outputs
        for position, result in reply.results.items():
            result.call_id, result.text = (
                reply.calls[position].call_id,
                loggable(result.text, MAX_RESULT_BYTES),
            )
            # It may quote the answer that it refuses.
            result.internal = reply.calls[position].internal
        return Answered(message, reply.calls, list(reply.results.values()))

    async def _ask(self, context: StepContext, request: Request, send: Send) -> Completion:
        run = self.run
        self._request = request
        self._choose_model(request, send)
        if header := await super().plan(context, ()):
            run.journal.add(request_header=header)
        # The gates' decisions too.
        await run.journal.commit()
        return await super().step(context)

    def _choose_model(self, request: Request, send: Send) -> None:
        """The framework's own, unless the config gives the agent another."""
        run, models = self.run, self.run.resources.config.models
        if run.config.model not in self._own_models.values():
            return
        name = self._own_models.get(request.model)
        if name is None and request.model in models and models[request.model].protocol == HOSTED_PROTOCOL:
            name = request.model
        if name:
            config = models[name]
        elif run.config.budget.turn.cost or run.config.budget.session.cost:
            raise failed(
                ev.FAILURE_KIND_CONFIG,
                f"the limit on cost would not count the model {request.model}; give it a price under "
                f'[models."{request.model}"], with protocol = "{HOSTED_PROTOCOL}", then resume',
            )
        else:
            name = run.config.model
            config = models[name].model_copy(update={"model": request.model, "price": None})
        self._default_model = name
        chain = list(dict.fromkeys([name, *(self._own_models[each] for each in request.fallbacks)]))
        self._providers = providers = dict(run.resources.providers)
        # The config's own fallback comes after the framework's.
        for each, following in zip(chain, [*chain[1:], config.fallback], strict=True):
            own = config if each == name else models[each]
            if own.fallback != following:
                own = own.model_copy(update={"fallback": following})
            providers[each] = HostedModel(own, send)

    async def _own_tools(self) -> Tools:
        """The framework's, in its order, and then those that the config adds."""
        added, request = await self.run.own_tools(), self._request
        if request is _NO_REQUEST:
            return added
        parent = self._history.parent
        sees_unlisted = parent is None or UNLISTED_TOOLS in parent.tools
        own = {}
        for tool in request.tools:
            name = tool.name
            if name in added and name not in self._listed:
                raise self._name_clash(name)
            if name not in request.control_tools and (
                name in added if name in self._listed else sees_unlisted
            ):
                own[name] = VisibleTool(schema=tool)
        return own | {name: tool for name, tool in added.items() if name not in self._listed}

    async def _tools_to_show(self, context: StepContext, inputs: Sequence[ev.Input]) -> Tools:
        shown, request = await super()._tools_to_show(context, inputs), self._request
        names = {tool.name for tool in request.tools}
        clients = (tool.name for item in self._history.asked for tool in item.client_tools)
        if taken := next((name for name in clients if name in names and name not in self._listed), None):
            raise self._name_clash(taken)
        _warn_of_unknown_rules(self._owner, self._unknown_rules(names | shown.keys()))
        own = [tool for tool in request.tools if tool.name in shown or tool.name in request.control_tools]
        return {tool.name: VisibleTool(schema=tool) for tool in own} | {
            name: tool for name, tool in shown.items() if name not in names
        }

    def _name_clash(self, name: str) -> Exception:
        message = f"{self._owner} has two tools called {name}, one of them its framework's; rename one"
        return failed(ev.FAILURE_KIND_CONFIG, message)

    def _unknown_rules(self, names: set[str]) -> tuple[str, ...]:
        """Those that the tools service could not check at its start."""
        config = self.run.config
        if not self._hosted.has_unlisted_tools or config.callees:
            return ()
        rules = (*config.ask, *config.deny)
        known = names | self._listed
        return tuple(rule for rule in rules if rule not in known and not set(rule) & set("*?["))

    def _first_plan(self, model: str, tools: Sequence[str]) -> RequestPlan:
        request, plan = self._request, super()._first_plan(model, tools)
        system = "\n\n".join(filter(None, (request.system, plan.system)))
        settings = dict(request.settings)
        if self._providers[model].config.protocol != HOSTED_PROTOCOL:
            settings = portable(settings) | {k: v for k, v in settings.items() if k == "temperature"}
            if settings.get("tool_choice") not in _PLAIN_CHOICES:
                settings.pop("tool_choice", None)
        if self._hosted.answer_schema is None:
            system = with_schema_note(system, self._checks.foreign_schema().decode())
        return replace(plan, system=system, settings=settings | dict(plan.settings))

    def _answer_schema(self, inputs: Sequence[ev.Input]) -> bytes:
        return self._request.answer_schema

    def _next_request(self) -> ModelRequest:
        if self._history.conversation is not self._conversation:
            raise _Compacted
        request, changed = super()._next_request(), self._request.messages
        if changed is None or isinstance(self._providers[request.model], HostedModel):
            return request
        return replace(request, messages=list(changed()))

    async def _check_input(self, context: StepContext, inputs: Sequence[Message]) -> str:
        async def check() -> str:
            async with self._session(context, inputs) as opened:
                return await self._hosted.check_input(opened.session)

        return await self._guarded(self._limit("check_input"), "check_input", check)

    def _limit(self, part: str) -> TimeLimit:
        return TimeLimit(self._owner, part, self.run.config.hook_timeout, "hook_timeout")

    async def _guarded(self, limit: TimeLimit, part: str, work: Callable[[], Awaitable[T]]) -> T:
        """Holds the framework and the user's code in it to the same limits as a plugin."""

        async def checked() -> T:
            with blaming(self._owner, part):
                try:
                    return await work()
                except TurnFailed as error:
                    raise failed(error.kind, str(error)) from None
                except StateNotKept as error:
                    raise ContractViolation(f"failed, as {error}") from None

        return await limit.call(checked)


async def _stopping_with(ask: Ask, step: Callable[[Ask], Awaitable[Reply]]) -> Reply:
    """What `ask` raises cancels the step and is raised here, so that no handler in the framework sees it."""
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[Exception] = loop.create_future()
    asking: set[asyncio.Task[object] | None] = set()

    async def shielded(request: Request, send: Send) -> Completion:
        asking.add(task := asyncio.current_task())
        try:
            try:
                if not stop.done():
                    return await ask(request, send)
            except Exception as error:
                if not stop.done():
                    stop.set_result(error)
            never: asyncio.Future[Completion] = loop.create_future()
            return await never
        finally:
            asking.discard(task)

    stepping = asyncio.ensure_future(step(shielded))
    try:
        endings: list[asyncio.Future[Any]] = [stepping, stop]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if stop.done():
            raise stop.result()
        return stepping.result()
    finally:
        stop.cancel()
        if stepping.cancel():
            stepping.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            try:
                await asyncio.wait([stepping])
            finally:
                # The framework may have asked from a task of its own, and left that behind.
                for task in filter(None, asking):
                    task.cancel()


def _with_distinct_ids(answer: Completion) -> Completion:
    ids = {""}
    for call in answer.calls:
        if call.provider_id in ids:
            call.provider_id = mint("call")
        ids.add(call.provider_id)
    return answer


def _session_context(context: StepContext) -> SessionContext:
    metadata = deepcopy(context.metadata)
    return SessionContext(context.session_id, context.agent, context.tenant, context.user, metadata)


@functools.lru_cache(256)
def _warn_of_unknown_rules(owner: str, names: tuple[str, ...]) -> None:
    if names:
        log.warning("%s has a rule for %s, and offers no such tool; check the name", owner, ", ".join(names))
