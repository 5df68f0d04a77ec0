"""The graph that `create_agent` returns, as a hosted agent."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, cast

from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelRouterMiddleware,
    PIIMiddleware,
    TodoListMiddleware,
    ToolCallRequest,
    ToolRetryMiddleware,
    ToolSearchMiddleware,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool
from pydantic import JsonValue, TypeAdapter

from pilothouse._hosted.base import Ask, CallReview, HostedAgent, HostedTool, Reply, Session
from pilothouse._hosted.langchain.calls import Caller, runs_on_a_thread
from pilothouse._hosted.langchain.model import OwnModel, schema_of
from pilothouse._hosted.langchain.parts import Middleware, Parts, is_custom, is_function, name_of, parts_of
from pilothouse._hosted.langchain.state import State
from pilothouse._hosted.langchain.steps import Stepper
from pilothouse._hosted.langchain.summaries import Redactor
from pilothouse._hosted.langchain.wrappers import may_change_the_answer
from pilothouse.model import Message, UserText
from pilothouse.v1 import events_pb2 as ev


class LangChainAgent(HostedAgent):
    framework = "LangChain"

    def __init__(self, graph: object) -> None:
        parts = parts_of(graph)
        state = State(parts)
        self._stepper, self._caller = Stepper(parts, state), Caller(parts, state)
        self._input_filters = [
            each for each in parts.middleware if isinstance(each, PIIMiddleware) and each.apply_to_input
        ]
        self._redactor = Redactor(parts.middleware)
        self.name = parts.name or ""
        self.models = {name: OwnModel(name, model) for name, model in _models(parts).items()}
        self.tools = [_hosted_tool(tool, parts) for tool in parts.own_tools.values()]
        self.has_unlisted_tools = _has_unlisted_tools(parts)
        self.answer_schema = _answer_schema(parts.response_format)
        self.checks_answers = _checks_answers(parts)
        self.needs_deps = _required_context(parts.graph.builder.context_schema)

    async def check_input(self, session: Session) -> str:
        """A blocked message must not enter the history, where it would fail every later turn."""
        message = session.messages[-1]
        for each in self._input_filters:
            if each.strategy == "block" and isinstance(message, UserText) and each.detector(message.text):
                return f"{each.name} found {each.pii_type} in the message; leave that out"
        return ""

    def for_summary(self, messages: Sequence[Message], state: Mapping[str, JsonValue]) -> Sequence[Message]:
        return self._redactor.for_summary(messages, state)

    async def step(self, session: Session, ask: Ask) -> Reply:
        return await self._stepper.step(session, ask)

    async def review_call(self, session: Session, call: ev.ToolCall, *, approved: bool) -> CallReview:
        return await self._caller.review(session, call, approved=approved)

    async def run_call(self, session: Session, call: ev.ToolCall, *, approved: bool) -> ev.ToolResult:
        return await self._caller.run(session, call, approved=approved)


def _models(parts: Parts) -> dict[str, BaseChatModel]:
    models = {name_of(parts.model): parts.model, **parts.fallbacks}
    for each in parts.model_wrappers:
        for model in each.models.values() if isinstance(each, ModelRouterMiddleware) else ():
            models.setdefault(name_of(model), model)
    return models


def _hosted_tool(tool: BaseTool, parts: Parts) -> HostedTool:
    owners = [each for each in parts.middleware if any(tool is own for own in getattr(each, "tools", ()))]
    approvers = (each for each in parts.middleware if isinstance(each, HumanInTheLoopMiddleware))
    return HostedTool(
        schema_of(tool),
        stoppable=not runs_on_a_thread(tool),
        idempotent=any(isinstance(each, TodoListMiddleware | ToolSearchMiddleware) for each in owners),
        may_ask=bool(parts.graph.interrupt_before_nodes)
        or any(tool.name in each.interrupt_on for each in approvers),
        retried_by=next((each.name for each in parts.tool_wrappers if _retries(each, tool)), ""),
    )


def _retries(middleware: Middleware, tool: BaseTool) -> bool:
    """Its list of tools is private, so it is tried with a handler that fails and runs nothing."""
    if not isinstance(middleware, ToolRetryMiddleware) or not middleware.max_retries:
        return False

    def fail(request: ToolCallRequest) -> NoReturn:
        raise ConnectionError

    trial = copy.copy(middleware)
    trial.max_retries, trial.retry_on, trial.on_failure = 0, (ConnectionError,), "continue"
    call = ToolCall(name=tool.name, args={}, id="trial")
    try:
        ToolRetryMiddleware.wrap_tool_call(trial, ToolCallRequest(call, tool, {}, cast(Any, None)), fail)
    except ConnectionError:
        return False
    return True


def _has_unlisted_tools(parts: Parts) -> bool:
    """A `wrap_tool_call` may run a tool that a `wrap_model_call` adds, or that only a dict describes."""
    has_described = any(isinstance(tool, dict) and is_function(tool) for tool in parts.tools)
    return any(map(is_custom, parts.tool_wrappers)) and (has_described or bool(parts.model_wrappers))


def _checks_answers(parts: Parts) -> bool:
    after = (each for node, each in parts.hooks.items() if node.endswith((".after_model", ".after_agent")))
    return (
        parts.response_format is not None
        or any(each.apply_to_output if isinstance(each, PIIMiddleware) else is_custom(each) for each in after)
        or any(is_custom(each) and may_change_the_answer(each) for each in parts.model_wrappers)
    )


def _answer_schema(response_format: Any) -> Mapping[str, JsonValue] | None:
    if response_format is None:
        return None
    schema = response_format.schema
    return schema if isinstance(schema, dict) else TypeAdapter(schema).json_schema()


def _required_context(schema: Any) -> str:
    """Its name, unless every field has a default."""
    if schema is None:
        return ""
    try:
        if not getattr(schema, "__required_keys__", None):
            schema()
            return ""
    except (TypeError, ValueError):
        pass
    return str(getattr(schema, "__name__", schema))
