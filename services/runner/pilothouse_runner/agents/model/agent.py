"""Plans a model request, then sends it until it is answered: retries, compacts, falls back or waits."""

import functools
import itertools
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pilothouse._common.clock import pause
from pilothouse._common.ids import mint
from pilothouse._common.text import storable
from pilothouse._gates import router
from pilothouse._log.approvals import WITHDRAW_TOOL
from pilothouse._log.conversation import READ_TOOL, input_message
from pilothouse._log.events import SEARCH_TOOL, omissions
from pilothouse._log.settings import given
from pilothouse.model import ModelRequest
from pilothouse.plugin import RequestPlan, StepContext
from pilothouse.provider import Completion, ModelFailure, Provider
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.tools_pb2 import VisibleTool
from pilothouse_runner.agents.base import (
    Agent,
    AgentFactory,
    Resources,
    RunContext,
    header_if_changed,
    repeat_header,
)
from pilothouse_runner.agents.model import sizing
from pilothouse_runner.agents.model.compaction import Compactor
from pilothouse_runner.agents.model.gates import Gates
from pilothouse_runner.plugins.agent_code import AgentFunctions, AnswerValidator, Instructions
from pilothouse_runner.plugins.builtin import FINISH_TOOL, BuiltinPlugin, answer_schema, builtin_plugins
from pilothouse_runner.plugins.follow_ups import FollowUpTools
from pilothouse_runner.plugins.memory import OpeningNotes
from pilothouse_runner.plugins.parked_calls import ParkedCalls
from pilothouse_runner.providers.adaptations import SERVER_WIDE, AdaptableFailure, adaptations_in, adapted
from pilothouse_runner.providers.attempt import Attempt, Outcome, refresh_server_limits
from pilothouse_runner.providers.retries import allows_fallback, fallback_chain, provider_of, retry_event
from pilothouse_runner.providers.settings import (
    Settings,
    lowered,
    not_overridden,
    token_limit,
    translate_settings,
    unforced,
    with_asked,
)
from pilothouse_runner.stopping import RunStopped, failed
from pilothouse_runner.tools_client import Tools
from pilothouse_runner.user_code import blaming

log = logging.getLogger(__name__)


MAX_OVERFLOWS = 4
# A server names one fault at a time, and an MCP server may have dozens of tools that it refuses.
MAX_ADAPTATIONS = 64
# The runtime tells the model to call these, so they are the last to be left out.
_RUNTIME_TOOLS = (READ_TOOL, SEARCH_TOOL, FINISH_TOOL, WITHDRAW_TOOL)
# Between an MCP server's name and its tool's.
_MCP_SEPARATOR = "__"


class ModelAgent(Agent):
    def __init__(self, run: RunContext, functions: AgentFunctions) -> None:
        resources = run.resources
        parts = (run.config, run.journal, resources.tools)
        self._plugins = builtin_plugins(*parts)
        if functions.instructions:
            self._plugins.insert(0, Instructions(*parts, functions.instructions))
        if OpeningNotes.is_needed(run.config, run.history, run.assignment.user):
            self._plugins.append(OpeningNotes(*parts, resources.session))
        self._validator: AnswerValidator | None = None
        if checks := self._answer_checks(run, functions):
            self._plugins.append(checks)
        if ParkedCalls.is_needed(run.config, run.history):
            self._plugins.append(ParkedCalls(*parts))
        if FollowUpTools.is_needed(run.config, run.history):
            self._plugins.append(FollowUpTools(*parts))
        super().__init__(run, self._plugins)
        self._providers = resources.providers
        self._history = run.history
        self._default_model = run.config.model or next(iter(resources.providers), "")
        self._gates = Gates(run)
        self._compactor = Compactor(run)
        if run.config.tool_selection.mode == "enforce":
            self.reserved_tools = (SEARCH_TOOL,)

    @classmethod
    def prepare(cls, resources: Resources, name: str) -> AgentFactory:
        cls.check(resources, name)
        return functools.partial(cls, functions=AgentFunctions(name, resources.config.agents[name]))

    @staticmethod
    def check(resources: Resources, name: str) -> None:
        if resources.config.agents[name].router.mode != "off":
            # A mistake in its candidates stops the start, and not each turn.
            router.question(resources.config, name)

    def _answer_checks(self, run: RunContext, functions: AgentFunctions) -> BuiltinPlugin | None:
        if AnswerValidator.is_needed(run.config, run.journal):
            self._validator = AnswerValidator(run.config, run.journal, run.resources.tools, functions)
        return self._validator

    async def plan(self, context: StepContext, inputs: Sequence[ev.Input]) -> ev.RequestHeader | None:
        """Selects the tools, routes to a model, and lets the request hooks change either."""
        run, history = self.run, self._history
        shown = await self._tools_to_show(context, inputs)
        model = await self._gates.route(context, inputs, len(shown), self._default_model)
        plan = self._first_plan(model, tuple(shown))
        if not history.has_called and (forced := _forced_tools(shown, [*history.asked, *inputs])):
            plan = replace(plan, tools=forced, settings={**plan.settings, "tool_choice": "required"})
        asked = self._asked_settings(inputs)
        if asked.ListFields():
            defaults = provider_of(self._providers, model).config.settings
            plan = replace(plan, settings=dict(with_asked(plan.settings, defaults, given(asked))))
        if self.hooks.has("request"):
            with_inputs = run.step_context(
                context.step, lambda: [*run.journal.messages(), *map(input_message, inputs)]
            )
            plan = await self.hooks.request(with_inputs, plan)
        kept = set(plan.tools)
        tools = [tool.schema for name, tool in shown.items() if name in kept]
        # A fallback that has taken over keeps the rest of the turn.
        model = history.fallbacks.by_planned.get(plan.model, plan.model)
        if model not in self._providers or not _takes_tools(self._providers[model], len(tools)):
            model = plan.model
        await refresh_server_limits(provider_of(self._providers, model))
        header = self._header(model, plan.model, plan.settings, asked.max_tokens)
        header.answer_schema = self._answer_schema(inputs)
        return header_if_changed(history, header, storable(plan.system), self._sendable_tools(header, tools))

    def _first_plan(self, model: str, tools: Sequence[str]) -> RequestPlan:
        config = self.run.config
        return RequestPlan(model, config.instructions, tools, dict(self._unforced(config.settings)))

    def _asked_settings(self, inputs: Sequence[ev.Input] = ()) -> ev.ModelSettings:
        asking = (item for item in (*self._history.asked, *inputs) if item.HasField("model_settings"))
        return next(asking, ev.Input()).model_settings

    def _answer_schema(self, inputs: Sequence[ev.Input]) -> bytes:
        return answer_schema(self.run.config, [*self._history.asked, *inputs])

    async def _own_tools(self) -> Tools:
        return await self.run.own_tools()

    def _next_request(self) -> ModelRequest:
        return self._history.request()

    async def _tools_to_show(self, context: StepContext, inputs: Sequence[ev.Input]) -> Tools:
        """Tool selection never hides a client's tools, or those of the built-in plugins."""
        own = await self._own_tools()
        shown = {**await self._gates.select_tools(context, inputs, own), **self.run.client_tools(own, inputs)}
        for plugin in self._plugins:
            for schema in plugin.tools():
                if schema.name not in own:
                    shown.setdefault(schema.name, VisibleTool(schema=schema))
        return shown

    async def step(self, context: StepContext) -> Completion:
        """Asks the planned model, and then each of its fallbacks."""
        journal, retries = self.run.journal, self.run.retries
        while True:
            fallback = self._next_fallback()
            outcome, attempts = await self._ask_model(context, has_fallback=fallback is not None)
            if isinstance(outcome, Completion):
                retries.reset()
                # A provider's own ids are not trusted to be unique.
                for call in outcome.calls:
                    call.call_id = mint("call")
                return await self._validator.review(context, outcome) if self._validator else outcome
            if not allows_fallback(outcome):
                raise self._failed(outcome)
            retry = retry_event(outcome, attempts, fallback=fallback or "")
            retry.not_sent = not attempts
            if fallback is None:
                if (wait := retries.wait_for_recovery()) is None:
                    raise self._failed(outcome)
                if attempts:
                    retry.delay_ms = wait.end.wait.delay_ms
                    journal.add(llm_retry=retry)
                raise wait
            header = self._revised_header(fallback)
            journal.add(llm_retry=retry)
            journal.add(request_header=header)
            await journal.commit()

    async def _ask_model(self, context: StepContext, *, has_fallback: bool) -> tuple[Outcome, int]:
        """With the number of the last attempt, or 0 if none was sent, since other turns found it failing."""
        journal, retries, history = self.run.journal, self.run.retries, self._history
        model = history.header.model
        provider = provider_of(self._providers, model)
        overflows = adaptations = 0
        await self._compactor.before_request(provider)
        for number in itertools.count(retries.failed_attempts(model) + 1):
            request = self._next_request()
            permit = await retries.acquire(model, has_fallback=has_fallback)
            if isinstance(permit, ModelFailure):
                return permit, 0
            through_hooks = functools.partial(self.hooks.llm_stream, context, request)
            attempt = Attempt(provider, request, journal, permit, sizing.estimate(history))
            # Nobody may read an answer before its validators have.
            outcome = await attempt.make(through_hooks, logs_chunks=not self.run.config.code.checks_answers)
            if isinstance(outcome, Completion):
                break
            if outcome.kind == ev.FAILURE_KIND_CONTEXT_OVERFLOW and overflows < MAX_OVERFLOWS:
                overflows += 1
                await self._compactor.after_overflow(provider, outcome, number)
                # This step's results must already suit the window that the overflow showed.
                if (header := self._revised_header(model)) != repeat_header(history):
                    journal.add(request_header=header)
                    await journal.commit()
            elif isinstance(outcome, AdaptableFailure):
                adaptations += 1
                header = self._revised_header(model, outcome.adaptations)
                if header == repeat_header(history) or adaptations > MAX_ADAPTATIONS:
                    break
                journal.add(llm_retry=retry_event(outcome, number))
                journal.add(request_header=header)
                await journal.commit()
            elif (delay := retries.after_failure(permit, outcome, has_fallback=has_fallback)) is not None:
                journal.add(llm_retry=retry_event(outcome, number, delay))
                await journal.commit()
                await pause(delay)
            else:
                break
        return outcome, number

    def _next_fallback(self) -> str | None:
        """The next model for the open step. Past the chain's end come any that failed in earlier steps."""
        history, providers = self._history, self._providers
        assert history.step is not None
        current, tools = history.header.model, len(history.header.tools)
        tried = {current, *history.step.failed_models}
        names = (
            *fallback_chain(providers, current),
            *fallback_chain(providers, history.fallbacks.planned(current)),
        )
        return next(
            (name for name in names if name not in tried and _takes_tools(providers[name], tools)), None
        )

    def _failed(self, failure: ModelFailure) -> RunStopped:
        history, message = self._history, failure.message
        if self.run.retries.retry_after_is_too_long(history.header.model, failure):
            message += f"; the provider asks for a wait of {failure.retry_after:.0f} s"
        if failure.kind == ev.FAILURE_KIND_CONTEXT_OVERFLOW:
            message += f"; {MAX_OVERFLOWS} compactions were not enough, so resume to compact further"
        if history.step and (others := history.step.failed_models):
            message = f"after {', '.join(others)}, the model {history.header.model} failed too: {message}"
        return failed(failure.kind, message, failure.usage)

    async def answer_call(self, context: StepContext, call: ev.ToolCall) -> ev.ToolResult | None:
        if call.name in self.reserved_tools:
            return await self._gates.search_tools(context, call, await self._own_tools())
        for plugin in self._plugins:
            if result := await plugin.answer_call(context, call):
                return result
        return None

    async def compact(self, input_seq: int, focus: str) -> None:
        await self._compactor.on_request(input_seq, focus, self._default_model)

    def _header(
        self,
        model: str,
        planned_model: str,
        settings: Settings,
        limit: int,
        adaptations: Collection[str] = (),
    ) -> ev.RequestHeader:
        """Without the system prompt and the tools. `settings` were written for `planned_model`.

        `limit` is the request's own on tokens, or 0.
        """
        provider, last = provider_of(self._providers, model), self._history.header
        source = provider_of(self._providers, planned_model).config.protocol
        settings = translate_settings(settings, source, provider.config.protocol)
        # Earlier adaptations stay, since the history that needed them is still there.
        if last.defaults and (last.model, last.provider_model) == (model, provider.config.model):
            adaptations = {*adaptations, *adaptations_in(json.loads(last.defaults)) - SERVER_WIDE}
        with blaming(provider, "defaults"):
            defaults = adapted(self._unforced(provider.defaults()), adaptations)
            # Where the limit came from decides whether a fallback inherits it or has its own.
            if limit and token_limit(settings):
                settings = lowered(settings, limit)
            elif limit:
                defaults = dict(lowered(defaults, limit))
            logged_defaults = _json(not_overridden(defaults, settings))
        window = sizing.effective_window(self._history.windows, model, provider)
        return ev.RequestHeader(
            model=model,
            provider_model=provider.config.model,
            settings=_json(settings),
            defaults=logged_defaults,
            text_only=not provider.config.images,
            excerpt_bytes=sizing.excerpt_bytes(self.run.config.compaction, window),
        )

    def _revised_header(self, model: str, adaptations: Collection[str] = ()) -> ev.RequestHeader:
        """The open step's request, to suit this model and what is now known of it."""
        last = self._history.header
        settings, limit = json.loads(last.settings or "{}"), self._asked_settings().max_tokens
        header = self._header(model, last.model, settings, limit, adaptations)
        header.system_seq, header.answer_schema = last.system_seq, last.answer_schema
        header.omitted_tools.extend(last.omitted_tools)
        if len(tools := self._sendable_tools(header, list(last.tools))) < len(last.tools):
            header.tools.extend(tools)
        else:
            header.tools_seq = last.tools_seq
        return header

    def _unforced(self, settings: Settings) -> Settings:
        """A `tool_choice` that forces a call holds only until the turn has made one."""
        return unforced(settings) if self._history.has_called else settings

    def _sendable_tools(self, header: ev.RequestHeader, tools: list[ev.ToolSchema]) -> list[ev.ToolSchema]:
        """Those that the header's model takes. The others are noted in the header."""
        if not (omitted := _omitted_tools(self._providers[header.model], tools)):
            return tools
        header.omitted_tools.extend(omitted)
        _warn_once(header.model, omissions(omitted))
        names = {tool.name for tool in omitted}
        return [tool for tool in tools if tool.name not in names]


def _forced_tools(shown: Tools, inputs: Sequence[ev.Input]) -> tuple[str, ...]:
    """Not one that is hidden by a tool of the agent's with its name: a client cannot force those."""
    forced = [tool for item in inputs for tool in item.client_tools if tool.forced]
    return tuple(tool.name for tool in forced if tool.name in shown and shown[tool.name].schema == tool)


def _takes_tools(provider: Provider, tools: int) -> bool:
    return provider.config.max_tools is None or tools <= provider.config.max_tools


def _omitted_tools(provider: Provider, tools: Sequence[ev.ToolSchema]) -> list[ev.OmittedTool]:
    """The tools that the server has refused, and the last of too many, starting with MCP servers'."""
    limits = provider.server_limits()
    reasons = {
        tool.name: f"the server refused it: {refusal}"
        for tool in (tools if limits.refused_tools else ())
        if (refusal := limits.refused_tools.get(tool.SerializeToString()))
    }
    most = min(
        (n for n in (provider.config.max_tools, limits.max_tools) if n is not None), default=len(tools)
    )
    if len(tools) - len(reasons) > most:
        names = [tool.name for tool in tools if tool.name not in reasons]
        names.sort(key=lambda name: (name not in _RUNTIME_TOOLS, _MCP_SEPARATOR in name))
        reason = f"the model takes at most {most} tools; narrow the agent's tools, or use tool_selection"
        reasons |= dict.fromkeys(names[most:], reason)
    return [ev.OmittedTool(name=name, reason=reason) for name, reason in reasons.items()]


@functools.lru_cache(256)
def _warn_once(model: str, omitted: str) -> None:
    log.warning("the model %s is not shown these tools: %s", model, omitted)


def _json(settings: Mapping[str, object]) -> bytes:
    return json.dumps(dict(settings), separators=(",", ":"), allow_nan=False).encode() if settings else b""
