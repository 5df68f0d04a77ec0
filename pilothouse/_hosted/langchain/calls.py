"""Reviews and runs one tool call, in a graph that gives the tool its state, context and store."""

import asyncio
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler
from langchain_core.messages import ToolCall, ToolMessage, convert_to_messages
from langchain_core.messages.ai import add_usage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langgraph.errors import GraphInterrupt
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.runtime import get_runtime
from langgraph.types import Command

from pilothouse._common.tasks import on_daemon_thread
from pilothouse._hosted.base import CallLost, CallReview, Session, TurnFailed
from pilothouse._hosted.langchain.history import history_of
from pilothouse._hosted.langchain.messages import arguments_of, as_json, tool_result
from pilothouse._hosted.langchain.model import usage_of
from pilothouse._hosted.langchain.parts import USE_APPROVALS, Graph, Parts
from pilothouse._hosted.langchain.state import NotStorable, State
from pilothouse._hosted.langchain.steps import compiled, config_of, messages_for
from pilothouse._hosted.langchain.wrappers import Handler, as_middleware, only
from pilothouse.model import AssistantReply
from pilothouse.v1 import events_pb2 as ev

# What langchain.mcp says of a call that may have reached its server.
_MCP_LOST = ("It may still be running on the server", "The server may be unavailable")


@dataclass
class _Call:
    session: Session
    given: ToolCall
    node: Any
    output: Any = None
    # Gives again what the tool's first run gave, or raises it.
    first_run: asyncio.Future[Any] | None = None
    lost: str = ""
    # Set if a HumanInTheLoopMiddleware wants an approval.
    ask: str = ""
    allows_edit: bool = True


_current: ContextVar[_Call] = ContextVar("call")


def runs_on_a_thread(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is None
    return type(tool)._arun is BaseTool._arun


class Caller:
    def __init__(self, parts: Parts, state: State) -> None:
        self._parts, self._state = parts, state
        self._approvers = [each for each in parts.tool_wrappers if isinstance(each, HumanInTheLoopMiddleware)]
        self._wrappers = [each for each in parts.tool_wrappers if each not in self._approvers]
        tools = list(parts.own_tools.values())
        own = as_middleware("Pilothouse", "wrap_tool_call", self._run_once)
        middleware = [*(only(each, "wrap_tool_call") for each in self._wrappers), own]
        self._run_node = (
            create_agent(parts.model, tools, middleware=middleware).builder.nodes["tools"].runnable
        )
        self._review_node = ToolNode(tools, awrap_tool_call=self._review)
        source = parts.graph.builder
        builder = StateGraph(source.state_schema, source.context_schema)
        builder.add_node("tools", self._tools)
        builder.add_edge(START, "tools")
        self._run_graph = compiled(builder, parts.graph)
        # The user's callbacks would take a review for a run of the tool.
        self._review_graph = self._run_graph.copy(
            {"config": {**(parts.graph.config or {}), "callbacks": None}}
        )

    async def review(self, session: Session, call: ev.ToolCall, *, approved: bool) -> CallReview:
        made = await self._invoke(self._review_graph, self._review_node, session, call)
        (message,) = made.output["messages"]
        if message.status == "error":
            refusal = tool_result(message)
            refusal.status = ev.RESULT_STATUS_INVALID_ARGUMENTS
            return CallReview(refusal=refusal)
        if approved and not made.allows_edit and made.given["args"] != _written_arguments(session, call):
            text = 'its allowed_decisions lack "edit", so its arguments must stay as the model gave them'
            return CallReview(refusal=ev.ToolResult(status=ev.RESULT_STATUS_FORBIDDEN, text=text))
        asks_for_all = "tools" in self._parts.graph.interrupt_before_nodes
        return CallReview(ask=not approved and (made.ask or asks_for_all))

    async def run(self, session: Session, call: ev.ToolCall) -> ev.ToolResult:
        counter = UsageMetadataCallbackHandler()
        made = await self._invoke(self._run_graph, self._run_node, session, call, counter)
        result, updates = _split(made.output, call)
        usage = None
        for each in counter.usage_metadata.values():
            usage = add_usage(usage, each)
        if counted := usage_of(usage):
            result.usage.CopyFrom(counted)
        ids = [each.provider_id for each in _reply(session).calls]
        position = ids.index(call.provider_id) if call.provider_id in ids else 0
        try:
            self._state.add_updates(session, call.call_id, position, updates)
        except NotStorable as error:
            message = f"{call.name} ran, and any effect stands, but {error}"
            raise TurnFailed(ev.FAILURE_KIND_CONFIG, message) from None
        return result

    async def _invoke(
        self, graph: Graph, node: Any, session: Session, call: ev.ToolCall, *callbacks: BaseCallbackHandler
    ) -> _Call:
        given = ToolCall(name=call.name, args=arguments_of(call) or {}, id=call.provider_id, type="tool_call")
        made = _Call(session, given, node)
        messages = messages_for(self._parts, history_of(session.messages, session.cache))
        values = {**self._state.restored(session), "messages": messages}
        token = _current.set(made)
        try:
            await graph.ainvoke(
                values, {**config_of(session), "callbacks": list(callbacks)}, context=session.deps
            )
        finally:
            _current.reset(token)
            # Whatever the tool or its middleware made of that, nobody knows whether the call was carried out.
            if made.lost:
                raise CallLost(made.lost)
        return made

    async def _tools(self, state: Any, config: RunnableConfig) -> None:
        made = _current.get()
        try:
            made.output = await made.node.ainvoke([made.given], config)
        except GraphInterrupt:
            raise TurnFailed(
                ev.FAILURE_KIND_CONFIG,
                f"{made.given['name']} called interrupt(), and resuming would run it twice; {USE_APPROVALS}",
            ) from None

    async def _review(self, request: ToolCallRequest, handler: Handler) -> Any:
        """The tool's place is taken by one that has its schema and does nothing."""
        tool, made = request.tool, _current.get()
        passed = ToolMessage("", tool_call_id=made.given["id"])
        # Middleware may mend the arguments, or want to see the error.
        if tool and isinstance(tool.args_schema, type) and not self._wrappers:
            checker = StructuredTool(
                name=tool.name,
                args_schema=tool.args_schema,
                coroutine=_nothing,
                handle_validation_error=tool.handle_validation_error,
            )
            passed = await handler(request.override(tool=checker))
        for approver in self._approvers if passed.status != "error" else ():
            if config := approver.interrupt_on.get(made.given["name"]):
                made.allows_edit &= "edit" in config["allowed_decisions"]
                made.ask = made.ask or await on_daemon_thread(
                    functools.partial(_reason_to_ask, approver, request), "middleware"
                )
        return passed

    async def _run_once(self, request: ToolCallRequest, handler: Handler) -> Any:
        """Middleware that tries a tool with effects again gets the first outcome again."""
        made = _current.get()
        if made.first_run is None or made.session.repeatable:
            made.first_run = asyncio.ensure_future(_run_tool(made, request, handler))
        return await made.first_run


async def _run_tool(made: _Call, request: ToolCallRequest, handler: Handler) -> Any:
    tool = request.tool
    if tool and runs_on_a_thread(tool):
        # LangChain would use the event loop's pool, where a few slow tools hold up every other session.
        async def run() -> Any:
            asyncio.get_running_loop().set_default_executor(_SameThread())
            return await handler(request)

        return await on_daemon_thread(lambda: asyncio.run(run()), tool.name)
    if (
        tool
        and callable(describe := tool.handle_tool_error)
        and describe.__module__.startswith("langchain.mcp")
    ):

        def note_loss(error: ToolException) -> Any:
            is_lost = error.__cause__ is not None and any(words in str(error) for words in _MCP_LOST)
            made.lost = str(error) if is_lost else ""
            return describe(error)

        made.lost = ""
        request = request.override(tool=tool.model_copy(update={"handle_tool_error": note_loss}))
    return await handler(request)


class _SameThread(ThreadPoolExecutor):
    """Starts no threads, which Python would wait for at exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


async def _nothing(*arguments: Any, **keywords: Any) -> str:
    return ""


def _reason_to_ask(approver: HumanInTheLoopMiddleware[Any, Any, Any], request: ToolCallRequest) -> str:
    call = request.tool_call
    config = approver.interrupt_on[call["name"]]
    if (when := config.get("when")) and not when(request):
        return ""
    description = config.get("description")
    if callable(description):
        description = description(call, request.state, get_runtime())
    return description or approver.description_prefix or "Tool execution requires approval"


def _reply(session: Session) -> AssistantReply:
    reply = session.messages[-1]
    assert isinstance(reply, AssistantReply)
    return reply


def _written_arguments(session: Session, call: ev.ToolCall) -> object:
    """A parked call is carried out under another id, and is its reply's only one."""
    calls = _reply(session).calls
    return arguments_of(next((each for each in calls if each.call_id == call.call_id), calls[0]))


def _split(output: Any, call: ev.ToolCall) -> tuple[ev.ToolResult, list[tuple[str, Any]]]:
    """The call's result, and all else that it returned for the state."""
    result, updates = ev.ToolResult(status=ev.RESULT_STATUS_OK), []
    for key, value in _updates(output, call.name):
        if key == "messages":
            stored: list[Any] = []
            for message in convert_to_messages(value if isinstance(value, list) else [value]):
                if isinstance(message, ToolMessage) and message.tool_call_id == call.provider_id:
                    result = tool_result(message)
                    stored.append(call.provider_id)
                else:
                    stored.append(as_json(message))
            value = stored
        if key != "messages" or value != [call.provider_id]:
            updates.append((key, value))
    return result, updates


def _updates(output: Any, tool: str) -> Iterator[tuple[str, Any]]:
    for each in output if isinstance(output, list) else [output]:
        if isinstance(each, Command) and (each.graph or each.goto not in ((), [], END, "model")):
            raise TurnFailed(
                ev.FAILURE_KIND_CONFIG,
                f"{tool} ran, and any effect stands, but its Command's goto or graph cannot be followed; "
                "return only an update, and route with middleware or a workflow",
            )
        update: Any = (each.update or {}) if isinstance(each, Command) else each
        yield from update if isinstance(update, list | tuple) else getattr(update, "__dict__", update).items()
