"""Calls a run's plugins in order, and holds each of the user's to the contract of its hooks."""

from __future__ import annotations

import functools
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from copy import deepcopy
from dataclasses import replace
from types import NoneType
from typing import Any

from pilothouse._common.limits import MAX_INPUT_BYTES, MAX_RESULT_BYTES
from pilothouse._common.redaction import MARKER, loggable, redact
from pilothouse.config import Config
from pilothouse.config._imports import import_class
from pilothouse.errors import ConfigError, one_line
from pilothouse.model import MessageCopies, ModelRequest
from pilothouse.plugin import Interrupt, Plugin, Reject, RequestPlan, StepContext
from pilothouse.provider import StreamItem
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.plugins.builtin import BuiltinPlugin
from pilothouse_runner.providers.attempt import Stream, checked_stream
from pilothouse_runner.stopping import RunStopped
from pilothouse_runner.user_code import ContractViolation, Threads, TimeLimit, blaming, own_copy, source_line

_HOOKS = ("pre_step", "request", "llm_stream", "pre_execute", "execute", "post_execute", "turn_stopping")

Execution = Callable[[], Awaitable[ev.ToolResult | None]]


class Hooks:
    """For a hook that wraps, the first plugin is outermost."""

    def __init__(self, plugins: Iterable[BuiltinPlugin | UserPlugin]) -> None:
        self._with: dict[str, list[BuiltinPlugin | UserPlugin]] = {hook: [] for hook in _HOOKS}
        for plugin in plugins:
            for hook in _overridden_by(_class_of(plugin)):
                if not (isinstance(plugin, UserPlugin) and hook in plugin.skipped):
                    self._with[hook].append(plugin)
        # Whether a result may be logged only once the hooks have passed it.
        self.check_results = any(
            isinstance(plugin, UserPlugin) and plugin.plugin.redacts_results
            for plugin in (*self._with["execute"], *self._with["post_execute"])
        )

    def has(self, hook: str) -> bool:
        return bool(self._with[hook])

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> list[ev.Input] | Reject:
        added = []
        for plugin in self._with["pre_step"]:
            outcome = await plugin.pre_step(context, inputs)
            if isinstance(outcome, Reject):
                return outcome
            added += _inputs(plugin, outcome)
        return added

    async def request(self, context: StepContext, plan: RequestPlan) -> RequestPlan:
        for plugin in self._with["request"]:
            plan = await plugin.request(context, plan)
        return plan

    def llm_stream(
        self, context: StepContext, request: ModelRequest, stream: Stream
    ) -> AsyncGenerator[StreamItem, None]:
        for plugin in reversed(self._with["llm_stream"]):
            stream = functools.partial(plugin.llm_stream, context, request, stream)
        return stream()

    async def pre_execute(self, context: StepContext, call: ev.ToolCall) -> Reject | None:
        for plugin in self._with["pre_execute"]:
            if rejection := await plugin.pre_execute(context, call):
                return rejection
        return None

    async def execute(
        self, context: StepContext, call: ev.ToolCall, execution: Execution
    ) -> ev.ToolResult | None:
        for plugin in reversed(self._with["execute"]):
            execution = functools.partial(plugin.execute, context, call, execution)
        return await execution()

    async def post_execute(
        self, context: StepContext, call: ev.ToolCall, result: ev.ToolResult
    ) -> ev.ToolResult:
        for plugin in self._with["post_execute"]:
            result = await plugin.post_execute(context, call, result)
        return result

    async def turn_stopping(self, context: StepContext) -> list[ev.Input]:
        steers = []
        for plugin in self._with["turn_stopping"]:
            steers += _inputs(plugin, await plugin.turn_stopping(context))
        return steers


def _class_of(plugin: Plugin) -> type:
    return type(plugin.plugin if isinstance(plugin, UserPlugin) else plugin)


@functools.cache
def _overridden_by(plugin_class: type) -> tuple[str, ...]:
    return tuple(hook for hook in _HOOKS if getattr(plugin_class, hook) is not getattr(Plugin, hook))


def _inputs(plugin: BuiltinPlugin | UserPlugin, text: str | None) -> list[ev.Input]:
    if text is None or not text.strip():
        return []
    return [ev.Input(text=loggable(text, MAX_INPUT_BYTES), plugin=plugin.name)]


def make_plugins(
    config: Config, agent: str, extra: Sequence[Plugin], replay: Sequence[Plugin] = ()
) -> list[UserPlugin]:
    """The agent's own instances, those that the config names, and then the program's.

    A replay's own plugins come first. The others then lose `execute`, which may do a tool's work, and
    `post_execute`, which a recorded result has been through already.
    """
    key = f"agents.{agent}.plugins"
    plugins = list(config.agents[agent].code.plugins)
    for entry in config.agents[agent].plugins:
        plugin_class = import_class(entry.target, Plugin, config.folder, key)
        try:
            plugins.append(plugin_class(**entry.options))
        except Exception as error:
            raise ConfigError(
                f"{key}: cannot create {entry.target}: {redact(one_line(error))}; check its options"
            ) from error
    timeout, skipped = config.agents[agent].hook_timeout, ("execute", "post_execute") if replay else ()
    return [
        *(UserPlugin(plugin, timeout) for plugin in replay),
        *(UserPlugin(plugin, timeout, skipped) for plugin in (*plugins, *extra)),
    ]


class UserPlugin(Plugin):
    """Wraps a user's plugin: limits each hook's time, and checks what it returns.

    A hook gets copies, since a change in place would reach the model or a tool but not the log.
    """

    def __init__(self, plugin: Plugin, timeout: float, skipped: Collection[str] = ()) -> None:
        if not isinstance(plugin, Plugin):
            raise ConfigError(f"{plugin!r} is not a plugin; pass an instance of a subclass of Plugin")
        self.plugin = plugin
        self.skipped = skipped
        self.name = type(plugin).__name__
        self._timeout = timeout
        self._threads = Threads("its plugin")

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | Reject | None:
        outcome: str | Reject | None = await self._call("pre_step", (str, Reject, NoneType), context, inputs)
        return outcome

    async def request(self, context: StepContext, plan: RequestPlan) -> RequestPlan:
        plan = await self._call("request", (RequestPlan,), context, plan)
        with blaming(self.plugin, "request"):
            return _checked_plan(plan)

    async def llm_stream(
        self, context: StepContext, request: ModelRequest, proceed: Stream
    ) -> AsyncGenerator[StreamItem, None]:
        limit = self._limit("llm_stream")
        async with AsyncExitStack() as opened:

            def proceed_and_close() -> AsyncGenerator[StreamItem, None]:
                # A hook that leaves early would otherwise leave the model's connection open.
                items = limit.excluding_stream(proceed())
                opened.push_async_callback(_close, items)
                return items

            given = replace(deepcopy(replace(request, messages=())), messages=MessageCopies(request.messages))
            hook = functools.partial(self.plugin.llm_stream, own_copy(context), given, proceed_and_close)
            async with aclosing(limit.stream(checked_stream(self.plugin, "llm_stream", hook))) as items:
                async for item in items:
                    yield item

    async def pre_execute(self, context: StepContext, call: ev.ToolCall) -> Reject | None:
        outcome: Reject | None = await self._call("pre_execute", (Reject, NoneType), context, call)
        return outcome

    async def execute(
        self, context: StepContext, call: ev.ToolCall, proceed: Execution
    ) -> ev.ToolResult | None:
        outcomes: list[ev.ToolResult | None] = []
        limit = self._limit("execute")

        async def proceed_once() -> ev.ToolResult | None:
            if not outcomes:
                outcomes.append(await limit.excluding(proceed))
            return deepcopy(outcomes[0])

        given = await self._call(
            "execute",
            (ev.ToolResult, NoneType),
            context,
            call,
            proceed_once,
            saw_result=lambda: any(outcomes),
            limit=limit,
        )
        waits = outcomes == [None]
        with blaming(self.plugin, "execute"):
            # With nothing to wait for, the turn would go from run to run without end.
            if given is None and not waits:
                raise ContractViolation("returned None for a call that does not wait")
            if given is not None and waits:
                raise ContractViolation("returned a result for a call that waits, not the None from proceed")
        return None if waits else _result_of(call, given, outcomes[0] if outcomes else None)

    async def post_execute(
        self, context: StepContext, call: ev.ToolCall, result: ev.ToolResult
    ) -> ev.ToolResult:
        given = await self._call(
            "post_execute", (ev.ToolResult,), context, call, result, saw_result=lambda: True
        )
        return _result_of(call, given, result)

    async def turn_stopping(self, context: StepContext) -> str | None:
        steer: str | None = await self._call("turn_stopping", (str, NoneType), context)
        return steer

    def _limit(self, hook: str) -> TimeLimit:
        return TimeLimit(self.plugin, hook, self._timeout, "hook_timeout")

    async def _call(
        self,
        hook: str,
        returns: tuple[type, ...],
        context: StepContext,
        *arguments: object,
        saw_result: Callable[[], bool] = bool,
        limit: TimeLimit | None = None,
    ) -> Any:
        copies = (own_copy(context), *deepcopy(arguments))
        checked = functools.partial(self._checked, hook, returns, copies, saw_result)
        return await (limit or self._limit(hook)).call(checked)

    async def _checked(
        self,
        hook: str,
        returns: tuple[type, ...],
        arguments: Sequence[object],
        saw_result: Callable[[], bool],
    ) -> Any:
        with blaming(self.plugin, hook):
            try:
                outcome = await self._threads.call(getattr(self.plugin, hook), *arguments)
            except (Interrupt, RunStopped, ContractViolation):
                raise
            except Exception as error:
                if not (self.plugin.redacts_results and saw_result()):
                    raise
                # Its message may quote the result, as a KeyError's or a failed validation's does.
                raise ContractViolation(f"raised {type(error).__name__} at {source_line(error)}") from None
            if not isinstance(outcome, returns):
                expected = " or ".join(kind.__name__ for kind in returns)
                raise ContractViolation(f"returned {type(outcome).__name__}, not {expected}")
            if isinstance(outcome, Reject) and not isinstance(outcome.reason, str):
                raise ContractViolation("returned a Reject whose reason is not text")
            return outcome


async def _close(items: AsyncGenerator[StreamItem, None]) -> None:
    # A task that the hook left behind may still be reading it.
    with suppress(RuntimeError):
        await items.aclose()


def _checked_plan(plan: RequestPlan) -> RequestPlan:
    if not (isinstance(plan.model, str) and isinstance(plan.system, str)):
        raise ContractViolation("returned a plan whose model or system is not text")
    tools: object = plan.tools
    if isinstance(tools, str) or not (
        isinstance(tools, Collection) and all(isinstance(t, str) for t in tools)
    ):
        raise ContractViolation("returned a plan whose tools are not a list of names")
    try:
        settings = json.loads(json.dumps({**plan.settings}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ContractViolation(f"returned settings that are not JSON: {one_line(error)}") from None
    return RequestPlan(plan.model, plan.system, tuple(tools), settings)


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
        is_json=given.is_json or bool(replaced and replaced.is_json),
        redacted=given.redacted or bool(replaced and replaced.redacted and MARKER in given.text),
        internal=bool(replaced and replaced.internal),
        # It may hold what the hook took out.
        framework_data=replaced.framework_data if replaced and replaced.text == given.text else b"",
        state_change=replaced.state_change if replaced else b"",
        usage=replaced.usage if replaced and replaced.HasField("usage") else None,
    )
