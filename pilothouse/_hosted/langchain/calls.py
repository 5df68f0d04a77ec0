"""Reviews and runs one tool call, in a graph that gives the tool its state, context and store."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolCall, ToolMessage, convert_to_messages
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
from pilothouse._hosted.langchain.model import UsageCounter
from pilothouse._hosted.langchain.parts import USE_APPROVALS, Graph, Middleware, Parts
from pilothouse._hosted.langchain.state import NotStorable, State
from pilothouse._hosted.langchain.steps import compiled, config_of
from pilothouse._hosted.langchain.wrappers import Handler, as_middleware, only
from pilothouse.model import AssistantReply
from pilothouse.v1 import events_pb2 as ev


@dataclass
class _Call:
    session: Session
    given: ToolCall
    node: Any
    approved: bool
    output: Any = None
    # Updates that were sent straight to the state's channels, as those of a deep agent's files are.
    sent: list[Any] = field(default_factory=list)
    # Gives again what the tool's first run gave, or raises it.
    first_run: asyncio.Future[Any] | None = None
    first_call: ToolCall | None = None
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
        middleware = [*map(_as_hosted, parts.tool_wrappers), own]
        # LangChain's chain of wrappers costs two trips to a thread for each.
        self._run_node: Any = ToolNode(tools, awrap_tool_call=self._run_once)
        if parts.tool_wrappers:
            agent = create_agent(parts.model, tools, middleware=middleware)
            self._run_node = agent.builder.nodes["tools"].runnable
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
        asks_for_all = "tools" in self._parts.graph.interrupt_before_nodes
        if not any(call.name in each.interrupt_on for each in self._approvers) and self._is_valid(call):
            return CallReview(ask=not approved and asks_for_all)
        made = await self._invoke(self._review_graph, self._review_node, session, call, approved)
        (message,) = made.output["messages"]
        if message.status == "error":
            refusal = tool_result(message)
            refusal.status = ev.RESULT_STATUS_INVALID_ARGUMENTS
            return CallReview(refusal=refusal)
        if approved and not made.allows_edit and made.given["args"] != _written_arguments(session, call):
            text = 'its allowed_decisions lack "edit", so its arguments must stay as the model gave them'
            return CallReview(refusal=ev.ToolResult(status=ev.RESULT_STATUS_FORBIDDEN, text=text))
        return CallReview(ask=not approved and (made.ask or asks_for_all))

    def _is_valid(self, call: ev.ToolCall) -> bool:
        """It spares most calls a run of the graph, which words the error and injects arguments."""
        if (tool := self._tool_to_check(call.name)) is None:
            return True
        try:
            cast(Any, tool.args_schema).model_validate(arguments_of(call))
        except Exception:
            return False
        return True

    def _tool_to_check(self, name: str) -> BaseTool | None:
        """None if there is middleware, which may mend the arguments or want to see the error."""
        tool = self._parts.own_tools.get(name)
        return tool if tool and isinstance(tool.args_schema, type) and not self._wrappers else None

    async def run(self, session: Session, call: ev.ToolCall, *, approved: bool) -> ev.ToolResult:
        counter = UsageCounter(session.spent)
        made = await self._invoke(self._run_graph, self._run_node, session, call, approved, counter)
        result, updates = _split([*made.sent, *_as_list(made.output)], call)
        if approved and made.given["args"] != _written_arguments(session, call):
            result.text = "\n".join([*self._edit_notices(call.name), result.text])
        ids = [each.provider_id for each in _reply(session).calls]
        position = ids.index(call.provider_id) if call.provider_id in ids else 0
        try:
            self._state.add_updates(session, call.call_id, position, updates)
        except NotStorable as error:
            message = f"{call.name} ran, and any effect stands, but {error}"
            raise TurnFailed(ev.FAILURE_KIND_CONFIG, message) from None
        return result

    def _edit_notices(self, tool: str) -> list[str]:
        """Only the user's own. LangChain's would be untrue, as the model is shown the call that ran."""
        default = inspect.signature(HumanInTheLoopMiddleware).parameters["edit_notice"].default
        notices = (each.edit_notice for each in self._approvers if tool in each.interrupt_on)
        return [each for each in notices if each and each != default]

    async def _invoke(
        self,
        graph: Graph,
        node: Any,
        session: Session,
        call: ev.ToolCall,
        approved: bool,
        *callbacks: BaseCallbackHandler,
    ) -> _Call:
        given = ToolCall(name=call.name, args=arguments_of(call) or {}, id=call.provider_id, type="tool_call")
        made = _Call(session, given, node, approved)
        messages = list(history_of(session.messages, session.cache).messages.values())
        values = self._state.restored(session, messages)
        token = _current.set(made)
        try:
            config = config_of(session, *callbacks)
            async for update in graph.astream(values, config, context=session.deps, stream_mode="updates"):
                made.sent += _as_list(update["tools"] or [])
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
        made = _current.get()
        passed = ToolMessage("", tool_call_id=made.given["id"])
        if tool := self._tool_to_check(made.given["name"]):
            checker = StructuredTool(
                name=tool.name,
                args_schema=cast(Any, tool.args_schema),
                coroutine=_nothing,
                handle_validation_error=tool.handle_validation_error,
            )
            passed = await handler(request.override(tool=checker))
        for approver in self._approvers if passed.status != "error" else ():
            if config := approver.interrupt_on.get(made.given["name"]):
                made.allows_edit &= "edit" in config["allowed_decisions"]
                made.ask = made.ask or await _reason_to_ask(approver, request)
        return passed

    async def _run_once(self, request: ToolCallRequest, handler: Handler) -> Any:
        """Middleware that tries a tool with effects again gets the first outcome again."""
        made = _current.get()
        if made.first_run is None or made.session.repeatable:
            made.first_call = copy.deepcopy(request.tool_call)
            made.first_run = asyncio.ensure_future(_run_tool(made, request, handler))
        elif request.tool_call != made.first_call:
            raise TurnFailed(
                ev.FAILURE_KIND_CONFIG,
                f"{made.given['name']} ran, and any effect stands, but a wrap_tool_call then made another "
                "call; make one call, or list the tool under read_only or idempotent",
            )
        return await made.first_run


def _as_hosted(middleware: Middleware) -> Middleware:
    """An approval comes before any middleware has run, and so before one could change the call."""
    if not isinstance(approver := middleware, HumanInTheLoopMiddleware):
        return only(middleware, "wrap_tool_call")

    async def check(request: ToolCallRequest, handler: Handler) -> Any:
        made, name = _current.get(), request.tool_call["name"]
        if approver.interrupt_mode == "per_call" and name in approver.interrupt_on:
            is_covered = made.approved and name == made.given["name"]
            if not is_covered and await _reason_to_ask(approver, request):
                raise TurnFailed(
                    ev.FAILURE_KIND_CONFIG,
                    f"{name} did not run, as it came to need approval only after a wrap_tool_call; "
                    f"put {approver.name} first, with a rule for the call that the model makes",
                )
        return await handler(request)

    return as_middleware(approver.name, "wrap_tool_call", check)


async def _run_tool(made: _Call, request: ToolCallRequest, handler: Handler) -> Any:
    tool = request.tool
    if tool and runs_on_a_thread(tool):
        # LangChain would use the event loop's pool, where a few slow tools hold up every other session.
        async def run() -> Any:
            asyncio.get_running_loop().set_default_executor(_SameThread())
            return await handler(request)

        return await on_daemon_thread(lambda: asyncio.run(run()), tool.name)
    if isinstance(tool, StructuredTool) and (remote := tool.coroutine) and _is_mcp(remote):

        async def noting_loss(**arguments: Any) -> Any:
            made.lost = ""
            try:
                return await remote(**arguments)
            except ToolException as error:
                if _may_have_run(error.__cause__):
                    made.lost = str(error)
                raise

        request = request.override(tool=tool.model_copy(update={"coroutine": noting_loss}))
    return await handler(request)


def _is_mcp(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("langchain.mcp")


def _may_have_run(cause: BaseException | None) -> bool:
    """Of an MCP call that failed. It has no cause if the server's tool reported the error."""
    # Only an agent with MCP tools has this installed.
    from mcp.shared.exceptions import MCPError
    from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

    if isinstance(cause, RuntimeError):
        cause = cause.__cause__ or cause
    if isinstance(cause, MCPError):
        return cause.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT)
    return cause is not None and getattr(getattr(cause, "response", None), "status_code", 0) not in (401, 403)


class _SameThread(ThreadPoolExecutor):
    """Starts no threads, which Python would wait for at exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


async def _nothing(*arguments: Any, **keywords: Any) -> str:
    return ""


async def _reason_to_ask(approver: HumanInTheLoopMiddleware[Any, Any, Any], request: ToolCallRequest) -> str:
    call = request.tool_call
    config = approver.interrupt_on[call["name"]]
    when = config.get("when")
    if when and not await on_daemon_thread(lambda: when(request), "middleware"):
        return ""
    description = config.get("description")
    if callable(describe := description):
        description = await on_daemon_thread(
            lambda: describe(call, request.state, get_runtime()), "middleware"
        )
    assert not callable(description)
    return description or approver.description_prefix or "Tool execution requires approval"


def _reply(session: Session) -> AssistantReply:
    reply = session.messages[-1]
    assert isinstance(reply, AssistantReply)
    return reply


def _written_arguments(session: Session, call: ev.ToolCall) -> object:
    """A parked call is carried out under another id, and is its reply's only one."""
    calls = _reply(session).calls
    return arguments_of(next((each for each in calls if each.call_id == call.call_id), calls[0]))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _split(output: list[Any], call: ev.ToolCall) -> tuple[ev.ToolResult, list[tuple[str, Any]]]:
    """The call's result, and all else that it returned for the state."""
    result, updates = ev.ToolResult(status=ev.RESULT_STATUS_OK), []
    for key, value in _updates(output, call.name):
        if key == "messages":
            stored: list[Any] = []
            for message in convert_to_messages(_as_list(value)):
                if isinstance(message, ToolMessage) and message.tool_call_id == call.provider_id:
                    result = tool_result(message)
                    stored.append(call.provider_id)
                else:
                    stored.append(as_json(message))
            value = stored
        if key != "messages" or value != [call.provider_id]:
            updates.append((key, value))
    return result, updates


def _updates(output: list[Any], tool: str) -> Iterator[tuple[str, Any]]:
    for each in output:
        if isinstance(each, Command) and (each.graph or each.goto not in ((), [], END, "model")):
            raise TurnFailed(
                ev.FAILURE_KIND_CONFIG,
                f"{tool} ran, and any effect stands, but its Command's goto or graph cannot be followed; "
                "return only an update, and route with middleware or a workflow",
            )
        update: Any = (each.update or {}) if isinstance(each, Command) else each
        yield from update if isinstance(update, list | tuple) else getattr(update, "__dict__", update).items()
