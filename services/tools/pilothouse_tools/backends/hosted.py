"""The tools of an agent of another framework, which that framework validates and runs.

Their code may read the conversation and the agent's state. Both come from the log, and not from the runner.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakValueDictionary

from pilothouse._common.ids import mint
from pilothouse._common.limits import MAX_REASON_BYTES, TOOL_NAME
from pilothouse._common.redaction import loggable, redact_record
from pilothouse._common.tasks import Tasks
from pilothouse._common.text import compact_json
from pilothouse._hosted.base import CallLost, CallReview, HostedTool, TurnFailed
from pilothouse._hosted.host import FAILED, Host, OpenSession, StateNotKept
from pilothouse._log.events import detached, seq_before
from pilothouse._log.history import History
from pilothouse._server.histories import HistoryCache
from pilothouse._server.links import SessionLinks, session_links
from pilothouse.config import SessionContext
from pilothouse.errors import ConfigError, Refused, one_line
from pilothouse.model import AssistantReply
from pilothouse.tools import Tool, ToolContext
from pilothouse.tools._hooks import Review
from pilothouse.tools._results import checked_attachments
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import inventory_pb2 as pb
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_INVALID
from pilothouse_tools.backends.base import Backend, OutcomeUnknown, Setup
from pilothouse_tools.config_checks import is_pattern

log = logging.getLogger(__name__)
log.addFilter(redact_record)


@dataclass(eq=False, kw_only=True)
class _Tool(Tool):
    host: Host
    may_ask: bool


class HostedBackend(Backend):
    origin = pb.TOOL_ORIGIN_HOSTED
    validates_arguments = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._agents = {name: agent for name, agent in setup.config.agents.items() if agent.code.hosted}
        self._hosts = {name: Host(setup.config, name) for name in self._agents}
        self._tools = {name: self._listed_tools(name) for name in self._hosts}
        self._histories = HistoryCache()
        self._reading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._links: SessionLinks | None = None
        self._background = Tasks()

    def agent_tools(self, agent: str) -> Iterable[Tool]:
        return self._tools.get(agent, ())

    def has_unlisted_tools(self, agent: str) -> bool:
        return agent in self._hosts and self._hosts[agent].agent.has_unlisted_tools

    def placeholder(self, agent: str, name: str) -> Tool | None:
        """The session service lets it start only if the step's request showed it."""
        if not (self.has_unlisted_tools(agent) and TOOL_NAME.fullmatch(name)):
            return None
        # It may be a plain function, on a thread.
        return self._tool(agent, HostedTool(ev.ToolSchema(name=name), stoppable=False, may_ask=True))

    def _listed_tools(self, agent: str) -> list[Tool]:
        hosted, config = self._hosts[agent].agent, self._agents[agent]
        names = [tool.schema.name for tool in hosted.tools]
        for key in ("read_only", "idempotent"):
            for entry in getattr(config, key):
                if not (entry in names or is_pattern(entry) or hosted.has_unlisted_tools):
                    raise ConfigError(
                        f"agents.{agent}.{key} names {entry!r}, which is not one of its framework's tools; "
                        f"use any of: {', '.join(names) or 'none'}"
                    )
        tools = [self._tool(agent, tool) for tool in hosted.tools]
        for tool, own in zip(tools, hosted.tools, strict=True):
            if own.retried_by and not (tool.read_only or tool.idempotent):
                raise ConfigError(
                    f"agents.{agent}: {own.retried_by} would run {tool.name} again after a failure, and so "
                    "might repeat its effect; list it under read_only or idempotent, or do not retry it"
                )
        return tools

    def _tool(self, agent: str, tool: HostedTool) -> Tool:
        config, name = self._agents[agent], tool.schema.name
        read_only = any(fnmatchcase(name, pattern) for pattern in config.read_only)
        return _Tool(
            host=self._hosts[agent],
            may_ask=tool.may_ask,
            name=name,
            description=tool.schema.description,
            parameters={**json.loads(tool.schema.parameters or "{}"), "type": "object"},
            read_only=read_only,
            parallel_safe=read_only and not tool.sequential,
            idempotent=tool.idempotent or any(fnmatchcase(name, pattern) for pattern in config.idempotent),
            # The framework's own timeout comes first, so that the model reads its words.
            timeout=tool.timeout and tool.timeout + 1,
            stoppable=tool.stoppable,
            # `review` asks the framework in its place.
            ask_if=_never,
        )

    async def review(
        self, tool: Tool, arguments: dict[str, Any], context: ToolContext, hooks: Collection[str]
    ) -> Review:
        assert isinstance(tool, _Tool)
        history, approved = await self._caught_up(context.session_id), "ask_if" not in hooks

        async def ask_the_framework() -> CallReview:
            async with self._open(tool, arguments, context, history) as (opened, call):
                try:
                    review = await tool.host.agent.review_call(opened.session, call, approved=approved)
                except TurnFailed as error:
                    review = CallReview(refusal=_failing_the_turn(opened, error))
                if review.refusal is not None:
                    review.refusal.state_change = await opened.state_change()
                return review

        try:
            try:
                review = await ask_the_framework()
            except CallLost:
                # A server may have gone while the call waited.
                review = await ask_the_framework()
        except Exception as error:
            log.warning("the validation of the tool %s failed", tool.name, exc_info=error)
            cause = f"{type(error).__name__}: {one_line(error)}"
            return Review(failure=f"the validation of {tool.name} failed with {cause}")
        reason = review.ask if isinstance(review.ask, str) else ""
        return Review(result=review.refusal, ask=bool(review.ask), reason=reason)

    async def run(self, tool: Tool, arguments: dict[str, Any], context: ToolContext) -> object:
        assert isinstance(tool, _Tool)
        # Its review has just read the log.
        history = self._histories.peek(context.session_id) or await self._caught_up(context.session_id)
        try:
            async with self._open(tool, arguments, context, history) as (opened, call):
                try:
                    result = await tool.host.agent.run_call(opened.session, call, approved=context.approved)
                except TurnFailed as error:
                    result = _failing_the_turn(opened, error)
                try:
                    result.state_change = await opened.state_change()
                except StateNotKept as error:
                    result = _fault(f"the tool ran, and any effect stands, but {error}.")
        except CallLost as error:
            raise OutcomeUnknown(one_line(error)) from error
        if spent := opened.spent():
            result.usage.CopyFrom(spent)
        return result

    def result_of(self, value: object, limit: int) -> ev.ToolResult:
        assert isinstance(value, ev.ToolResult)
        notes = checked_attachments(value)
        value.text = loggable("\n".join([value.text, *notes]), limit)
        value.status = value.status or ev.RESULT_STATUS_OK
        for name in ("structured", "framework_data"):
            if len(getattr(value, name)) > limit:
                setattr(value, name, b"")
        return value

    @asynccontextmanager
    async def _open(
        self, tool: _Tool, arguments: dict[str, Any], context: ToolContext, history: History
    ) -> AsyncIterator[tuple[OpenSession, ev.ToolCall]]:
        call, reply = _call_in(history, context.call_id, tool.name, arguments)
        given = SessionContext(
            context.session_id, context.agent, context.tenant, context.user, context.metadata, context.call_id
        )
        async with tool.host.session(
            given, history, [reply], repeatable=tool.read_only or tool.idempotent
        ) as opened:
            # It has the id that the framework's messages know it by.
            shown = opened.session.messages[-1]
            assert isinstance(shown, AssistantReply)
            ids = (each.provider_id for each in shown.calls if each.call_id == call.call_id)
            call.provider_id = next(ids, call.provider_id or call.call_id)
            yield opened, call

    async def _caught_up(self, session_id: str) -> History:
        async with self._reading.setdefault(session_id, asyncio.Lock()):
            history = self._histories.take(session_id)
            try:
                await self._read_on(session_id, history)
            except Refused as refused:
                # It may end in events that a restore has lost.
                if refused.reason != REFUSAL_REASON_INVALID:
                    raise
                await self._read_on(session_id, history := History())
            self._histories.put_back(session_id, history)
            return history

    async def _read_on(self, session_id: str, history: History) -> None:
        if self._links is None:
            setup = self.setup
            self._links = session_links(setup.config, setup.service_key, mint("tools"), lambda *_: None)
            self._links.start()
            self._background.spawn(self._histories.expire_forever())
        while True:
            tail = wk.WorkerRequest(session_id=session_id, read_tail=wk.ReadTail(after_seq=history.seq))
            reply = await self._links.call(tail)
            for event in ev.EventBatch.FromString(reply.batch).events:
                if seq_before(event) == history.seq:
                    history.apply(event)
            if history.seq >= reply.last_seq:
                return

    async def close(self) -> None:
        await self._background.cancel()
        for host in self._hosts.values():
            await host.close()
        if links := self._links:
            self._links = None
            await links.close()

    def describe_tool(self, tool: Tool, summary: pb.ToolSummary) -> None:
        summary.origin = self.origin
        if isinstance(tool, _Tool) and not tool.may_ask:
            summary.hooks[:] = [hook for hook in summary.hooks if hook != "ask_if"]
        if not summary.policy_is_explicit:
            summary.policy = pb.TOOL_POLICY_ALLOW


def _failing_the_turn(opened: OpenSession, error: TurnFailed) -> ev.ToolResult:
    """The runner finds the note, once the step's other calls have ended."""
    opened.note(FAILED, kind=error.kind, message=loggable(str(error), MAX_REASON_BYTES))
    return _fault(str(error))


def _fault(cause: str) -> ev.ToolResult:
    return ev.ToolResult(status=ev.RESULT_STATUS_ERROR, text=f"Error: {cause}", unexpected=True)


async def _never(context: ToolContext, arguments: dict[str, Any]) -> bool:
    return False


def _call_in(
    history: History, call_id: str, name: str, arguments: dict[str, Any]
) -> tuple[ev.ToolCall, AssistantReply]:
    """The call with the arguments that it runs with, and the reply that made it."""
    step = history.step
    calls = step.calls if step else []
    logged = next((call for call in calls if call.call_id == call_id), None)
    if step and step.answer is not None and logged and not logged.parked_call_id:
        answer = step.answer
        reply = AssistantReply(
            answer.text, tuple(calls), tuple(answer.reasoning), framework_data=answer.framework_data
        )
    else:
        # A parked call, which an earlier turn made.
        first_id = logged.parked_call_id if logged else call_id
        replies = (each for each in reversed(history.messages) if isinstance(each, AssistantReply))
        earlier = ((call, reply) for reply in replies for call in reply.calls if call.call_id == first_id)
        # A summary may have taken the place of that turn.
        logged = history.parked[first_id].call if first_id in history.parked else logged
        logged = logged or ev.ToolCall(name=name)
        logged, reply = next(earlier, (logged, AssistantReply("", (logged,))))
    call = detached(logged)
    call.call_id = call_id
    # As the model wrote them, unless an approver changed them.
    if json.loads(call.arguments.strip() or b"{}") != arguments:
        call.arguments = compact_json(arguments).encode()
    return call, reply
