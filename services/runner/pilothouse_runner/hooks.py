"""Calls an agent's plugins in the order of the config. For a hook that wraps, the first is outermost.

Hooks get copies: a change in place would reach the model or a tool without reaching the log.
"""

import functools
import inspect
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, aclosing
from copy import copy, deepcopy
from dataclasses import replace
from types import NoneType
from typing import Any

from pilothouse.config import Config
from pilothouse.config.imports import import_class
from pilothouse.errors import ConfigError, one_line
from pilothouse.limits import MAX_INPUT_BYTES, MAX_RESULT_BYTES
from pilothouse.model import MessageCopies, ModelRequest
from pilothouse.plugin import Plugin, Reject, RequestPlan, StepContext
from pilothouse.provider import StreamItem
from pilothouse.redaction import loggable, redact
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.aides.aide import Aide
from pilothouse_runner.endings import BrokenContract, blaming
from pilothouse_runner.providers.contract import Stream, checked_stream

Execution = Callable[[], Awaitable[ev.ToolResult | None]]
_HOOKS = ("pre_step", "request", "llm_stream", "pre_execute", "execute", "post_execute", "turn_stopping")


def make_plugins(config: Config, agent: str) -> list[Plugin]:
    key = f"agents.{agent}.plugins"
    plugins = []
    for entry in config.agents[agent].plugins:
        plugin_class = import_class(entry.target, Plugin, config.folder, key)
        try:
            plugins.append(plugin_class(**entry.options))
        except Exception as error:
            raise ConfigError(
                f"{key}: cannot create {entry.target}: {redact(one_line(error))}; check its options"
            ) from error
    return plugins


class Hooks:
    def __init__(self, plugins: Sequence[Plugin]) -> None:
        for plugin in plugins:
            if not isinstance(plugin, Plugin):
                raise ConfigError(f"{plugin!r} is not a plugin; pass an instance of a subclass of Plugin")
        self._with = {hook: [p for p in plugins if hook in _overridden(p)] for hook in _HOOKS}

    def after(self, aides: Sequence[Aide]) -> "Hooks":
        hooks = copy(self)
        for aide in reversed(aides):
            for hook in _overridden(aide):
                hooks._with = {**hooks._with, hook: [aide, *hooks._with[hook]]}
        return hooks

    @property
    def watch_turn_stopping(self) -> bool:
        return bool(self._with["turn_stopping"])

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> list[ev.Input] | Reject:
        added = []
        for plugin in self._with["pre_step"]:
            outcome = await _call(plugin, "pre_step", (str, Reject, NoneType), context, inputs)
            if isinstance(outcome, Reject):
                return outcome
            added += _inputs(plugin, outcome)
        return added

    async def request(self, context: StepContext, plan: RequestPlan) -> RequestPlan:
        for plugin in self._with["request"]:
            plan = await _call(plugin, "request", (RequestPlan,), context, plan)
            with blaming(plugin, "request"):
                plan = _checked_plan(plan)
        return plan

    def llm_stream(
        self, context: StepContext, request: ModelRequest, stream: Stream
    ) -> AsyncGenerator[StreamItem, None]:
        for plugin in reversed(self._with["llm_stream"]):
            stream = functools.partial(_wrapped_stream, plugin, context, request, stream)
        return stream()

    async def pre_execute(self, context: StepContext, call: ev.ToolCall) -> Reject | None:
        for plugin in self._with["pre_execute"]:
            outcome = await _call(plugin, "pre_execute", (Reject, NoneType), context, call)
            if isinstance(outcome, Reject):
                return outcome
        return None

    async def execute(
        self, context: StepContext, call: ev.ToolCall, execution: Execution
    ) -> ev.ToolResult | None:
        for plugin in reversed(self._with["execute"]):
            execution = functools.partial(_wrapped_execution, plugin, context, call, execution)
        return await execution()

    async def post_execute(
        self, context: StepContext, call: ev.ToolCall, result: ev.ToolResult
    ) -> ev.ToolResult:
        for plugin in self._with["post_execute"]:
            given = await _call(plugin, "post_execute", (ev.ToolResult,), context, call, result)
            result = _result_of(call, given, result)
        return result

    async def turn_stopping(self, context: StepContext) -> list[ev.Input]:
        steers = []
        for plugin in self._with["turn_stopping"]:
            steers += _inputs(plugin, await _call(plugin, "turn_stopping", (str, NoneType), context))
        return steers


def _overridden(plugin: Plugin) -> tuple[str, ...]:
    plugin_class: type = type(plugin)
    return _overridden_by(plugin_class)


@functools.cache
def _overridden_by(plugin_class: type) -> tuple[str, ...]:
    return tuple(hook for hook in _HOOKS if getattr(plugin_class, hook) is not getattr(Plugin, hook))


async def _call(
    plugin: Plugin, hook: str, returns: tuple[type, ...], context: StepContext, *arguments: object
) -> Any:
    if isinstance(plugin, Aide):
        # The runner's own code needs no copies, and a refusal that it meets is not a plugin's fault.
        return await getattr(plugin, hook)(context, *arguments)
    with blaming(plugin, hook):
        outcome = getattr(plugin, hook)(context, *deepcopy(arguments))
        outcome = await outcome if inspect.isawaitable(outcome) else outcome
        if not isinstance(outcome, returns):
            expected = " or ".join(kind.__name__ for kind in returns)
            raise BrokenContract(f"returned {type(outcome).__name__}, not {expected}")
        if isinstance(outcome, Reject) and not isinstance(outcome.reason, str):
            raise BrokenContract("returned a Reject whose reason is not text")
        return outcome


async def _wrapped_stream(
    plugin: Plugin, context: StepContext, request: ModelRequest, inner: Stream
) -> AsyncGenerator[StreamItem, None]:
    async with AsyncExitStack() as opened:

        def proceed() -> AsyncGenerator[StreamItem, None]:
            # A hook that leaves early would otherwise leave the model's connection open.
            items = inner()
            opened.push_async_callback(items.aclose)
            return items

        given = replace(deepcopy(replace(request, messages=())), messages=MessageCopies(request.messages))
        hook = functools.partial(plugin.llm_stream, context, given, proceed)
        async with aclosing(checked_stream(plugin, "llm_stream", hook)) as items:
            async for item in items:
                yield item


async def _wrapped_execution(
    plugin: Plugin, context: StepContext, call: ev.ToolCall, inner: Execution
) -> ev.ToolResult | None:
    outcomes: list[ev.ToolResult | None] = []

    async def proceed() -> ev.ToolResult | None:
        if not outcomes:
            outcomes.append(await inner())
        return deepcopy(outcomes[0])

    given = await _call(plugin, "execute", (ev.ToolResult, NoneType), context, call, proceed)
    waits = outcomes == [None]
    with blaming(plugin, "execute"):
        # With nothing to wait for, the turn would go from run to run without end.
        if given is None and not waits:
            raise BrokenContract("returned None for a call that does not wait")
        if given is not None and waits:
            raise BrokenContract("returned a result for a call that waits, not the None from proceed")
    return None if waits else _result_of(call, given, outcomes[0] if outcomes else None)


def _checked_plan(plan: RequestPlan) -> RequestPlan:
    if not (isinstance(plan.model, str) and isinstance(plan.system, str)):
        raise BrokenContract("returned a plan whose model or system is not text")
    tools: object = plan.tools
    if isinstance(tools, str) or not (
        isinstance(tools, Collection) and all(isinstance(t, str) for t in tools)
    ):
        raise BrokenContract("returned a plan whose tools are not a list of names")
    try:
        settings = json.loads(json.dumps({**plan.settings}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BrokenContract(f"returned settings that are not JSON: {one_line(error)}") from None
    return RequestPlan(plan.model, plan.system, tuple(tools), settings)


def _inputs(plugin: Plugin, text: str | None) -> list[ev.Input]:
    if text is None or not text.strip():
        return []
    return [ev.Input(text=loggable(text, MAX_INPUT_BYTES), plugin=type(plugin).__name__)]


def _result_of(call: ev.ToolCall, given: ev.ToolResult, replaced: ev.ToolResult | None) -> ev.ToolResult:
    """A hook need give only the text. Rewording a failure does not make it a success."""
    outcome = given if given.status or replaced is None else replaced
    return ev.ToolResult(
        call_id=call.call_id,
        status=outcome.status or ev.RESULT_STATUS_OK,
        text=loggable(given.text, MAX_RESULT_BYTES),
        source=outcome.source,
        unexpected=outcome.unexpected,
        attachments=given.attachments,
        structured=given.structured,
    )
