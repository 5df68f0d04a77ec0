"""Takes one step: runs the agent's own hooks and edges, from where the log stands to its tools or its end.

They are copied into a graph that has no tools node, so no tool can run here. The model node is made again by
`create_agent`, with a stand-in in the place of the model that its middleware chooses.
"""

import copy
import functools
import itertools
import json
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from langchain.agents import create_agent
from langchain.agents import middleware as built_in
from langchain.agents.middleware import HumanInTheLoopMiddleware, PIIDetectionError
from langchain.agents.middleware.model_call_limit import ModelCallLimitExceededError
from langchain.agents.middleware.tool_call_limit import ToolCallLimitExceededError
from langchain.agents.structured_output import StructuredOutputError
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelRefusalError
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, messages_from_dict
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command
from pydantic_core import to_jsonable_python

from pilothouse._common.ids import mint
from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.tasks import on_daemon_thread
from pilothouse._common.text import byte_length, compact_json, storable
from pilothouse._hosted.base import Ask, Reply, Request, Session, TurnFailed
from pilothouse._hosted.langchain.history import ASK_AGAIN, History, edits, history_of
from pilothouse._hosted.langchain.messages import (
    Json,
    ai_message,
    arguments_of,
    calls_of,
    packed,
    shape_of,
    tool_result,
    unpacked,
)
from pilothouse._hosted.langchain.model import ModelCall, StandIn, Tool, UsageCounter, schema_of
from pilothouse._hosted.langchain.parts import (
    USE_APPROVALS,
    Graph,
    Parts,
    is_custom,
    name_of,
    overrides,
    request_refusals,
)
from pilothouse._hosted.langchain.state import NotStorable, State
from pilothouse._hosted.langchain.summaries import note_requests, repeated_requests
from pilothouse._hosted.langchain.wrappers import Handler, as_middleware, only
from pilothouse.errors import one_line
from pilothouse.model import AssistantReply, ModelRequest, ToolReply, UserText
from pilothouse.provider import Completion, StreamItem
from pilothouse.v1 import events_pb2 as ev

log = logging.getLogger(__name__)

_RESUME = "pilothouse.resume"
# Where a step leaves off, if not at the end: at its calls, or at the next pass of the loop.
_TOOLS, _LOOP = "tools", "loop"
_NO_RECURSION_LIMIT = 9999
_SUPERSTEPS = "langchain.supersteps"
# A call with any other status never reached its tool, so it is no answer for `return_direct`.
_RAN = (ev.RESULT_STATUS_OK, ev.RESULT_STATUS_ERROR, ev.RESULT_STATUS_INVALID_ARGUMENTS)
_MALFORMED = "Tool call {} with id {} could not be executed - arguments were malformed or truncated."
_NOT_RUN = "Tool call {} with id {} was not executed."
_FAILURES: dict[type[Exception], tuple[ev.FailureKind.ValueType, str]] = {
    StructuredOutputError: (ev.FAILURE_KIND_INVALID_ANSWER, "resume to ask again"),
    ModelRefusalError: (ev.FAILURE_KIND_REFUSAL, "resume to ask again, or change the request"),
    ModelCallLimitExceededError: (
        ev.FAILURE_KIND_STEP_LIMIT,
        "raise the limit and resume, or cancel the turn",
    ),
    ToolCallLimitExceededError: (
        ev.FAILURE_KIND_STEP_LIMIT,
        "raise the limit and resume, or cancel the turn",
    ),
    PIIDetectionError: (
        ev.FAILURE_KIND_PLUGIN,
        "resume to ask again, or if it is in the history, cancel the turn and compact the session",
    ),
    NotStorable: (ev.FAILURE_KIND_CONFIG, "then resume"),
}


@dataclass
class _Step:
    session: Session
    ask: Ask
    history: History
    # What the last step's calls returned for the state, and which has not been applied yet.
    updates: list[tuple[str, Any]]
    # It ends once they are applied.
    is_trial: bool = False
    completion: Completion | None = None
    has_passed_model: bool = False
    stop: str = END
    supersteps: int = 0


_current: ContextVar[_Step] = ContextVar("step")


def config_of(session: Session, *callbacks: BaseCallbackHandler) -> RunnableConfig:
    return {
        "configurable": {"thread_id": session.session_id},
        "recursion_limit": _NO_RECURSION_LIMIT - 1,
        "callbacks": list(callbacks),
    }


def compiled(builder: StateGraph[Any, Any, Any, Any], like: Graph) -> Graph:
    """With no checkpointer, since the log is the only record."""
    graph = builder.compile(False, store=like.store, cache=like.cache, debug=like.debug, name=like.name)
    return graph.with_config(like.config)


class Stepper:
    def __init__(self, parts: Parts, state: State) -> None:
        self._parts, self._state = parts, state
        source = parts.graph.builder
        self._first = next(end for start, end in source.edges if start == START)
        self._loop = next((name for name in parts.hooks if name.endswith(".before_model")), "model")
        self._after_tools = next((each.path for each in source.branches.get("tools", {}).values()), None)
        self._limit = (parts.graph.config or {}).get("recursion_limit", _NO_RECURSION_LIMIT)
        self._schemas = {id(tool): schema_of(tool) for tool in parts.own_tools.values()}
        self._has_custom_code = any(map(is_custom, (*parts.hooks.values(), *parts.model_wrappers)))
        self._model_node = self._build_model_node()
        self._graph = self._build()

    def _build_model_node(self) -> Any:
        parts = self._parts
        wrappers = [only(each, "wrap_model_call") for each in parts.model_wrappers]
        if wrappers:
            wrappers.append(as_middleware("Pilothouse", "wrap_model_call", self._stand_in))
        if parts.tool_wrappers:
            # Only then may middleware add tools to a request.
            wrappers.append(as_middleware("PilothouseTools", "wrap_tool_call", lambda call, run: run(call)))
        agent = create_agent(
            # A wrapper costs two trips to a thread, so none is added where the model cannot change.
            parts.model if parts.model_wrappers else StandIn.of(parts.model, self._answer_unwrapped),
            parts.tools,
            system_prompt=parts.system_message,
            response_format=parts.response_format,
            middleware=wrappers,
            name=parts.name,
        )
        return agent.builder.nodes["model"].runnable

    def _build(self) -> Graph:
        source = self._parts.graph.builder
        builder = StateGraph(source.state_schema, source.context_schema)
        builder.add_node(_RESUME, self._resume)
        builder.add_edge(START, _RESUME)
        for name, spec in source.nodes.items():
            if name != "tools":
                builder.add_node(name, self._node(name, spec.runnable), trace_policy=spec.trace_policy)
                paths = [each.path for each in source.branches.get(name, {}).values()]
                following = next((end for start, end in source.edges if start == name), END)
                builder.add_conditional_edges(name, self._edge(paths[0] if paths else None, following))
        return compiled(builder, self._parts.graph)

    async def step(self, session: Session, ask: Ask) -> Reply:
        history = history_of(session.messages, session.cache)
        step = _Step(session, ask, history, self._state.take_updates(session))
        if step.updates and not self._state.has_begun(session) and not await self._can_apply(step):
            log.warning("session %s drops a cancelled turn's update of the state", session.session_id)
            step.updates.clear()
        try:
            final = await self._run(step, UsageCounter(session.spent))
            reply = self._reply(step, final)
            if step.stop != _TOOLS or final.get("structured_response") is None:
                final.pop("structured_response", None)
            _forget_clean_messages(final, history)
            if self._has_custom_code:
                note_requests(
                    session, history, final["messages"], is_first=not self._state.has_begun(session)
                )
            self._state.store(session, final)
        except tuple(_FAILURES) as error:
            kind, fix = next(found for cause, found in _FAILURES.items() if isinstance(error, cause))
            raise TurnFailed(kind, f"{one_line(error).rstrip('.')}; {fix}") from error
        if self._limit != _NO_RECURSION_LIMIT:
            session.state[_SUPERSTEPS] = step.supersteps + (step.stop == _TOOLS)
        return reply

    async def _run(self, step: _Step, *callbacks: BaseCallbackHandler) -> Json:
        session, messages = step.session, list(step.history.messages.values())
        if self._has_custom_code:
            repeated = repeated_requests(session, step.history, is_first=not self._state.has_begun(session))
            # It may change them in place, and that must show as an edit.
            messages = [
                each.model_copy(update={"content": repeated[each.id]} if each.id in repeated else None)
                for each in messages
            ]
        values = self._state.restored(session, messages)
        token = _current.set(step)
        try:
            return await self._graph.ainvoke(values, config_of(session, *callbacks), context=session.deps)
        finally:
            _current.reset(token)

    async def _can_apply(self, step: _Step) -> bool:
        """An update that failed its own turn must not fail every later one."""
        try:
            final = await self._run(replace(step, updates=copy.deepcopy(step.updates), is_trial=True))
            return self._state.has_room_for(step.session, final)
        except Exception:
            return False

    async def _resume(self, state: Any) -> Command[Any]:
        """Applies the calls' updates one by one, and then goes to where the last step left off."""
        step = _current.get()
        session, data = step.session, step.history.data
        if step.updates:
            key, value = step.updates.pop(0)
            value = _added_messages(value, state["messages"]) if key == "messages" else value
            return Command(update={key: value}, goto=_RESUME)
        if step.is_trial:
            return Command(goto=END)
        if not self._state.has_begun(session):
            return Command(goto=self._first)
        step.supersteps = count if isinstance(count := session.state.get(_SUPERSTEPS), int) else 0
        tail = [
            *itertools.takewhile(lambda each: not isinstance(each, AssistantReply), session.messages[::-1])
        ]
        results = [each.result for each in tail if isinstance(each, ToolReply)]
        corrections = data.get("stop") == _LOOP and not results
        # A steer is a new input, which the guardrails in before_agent must see too.
        if len(tail) > len(results) + corrections:
            return Command(goto=self._first)
        have_run = results and all(each.status in _RAN and not each.unexpected for each in results)
        if data.get("stop") == _TOOLS and have_run and self._after_tools:
            return Command(goto=self._after_tools.invoke(state))
        return Command(goto=self._loop)

    def _node(self, name: str, runnable: Any) -> Callable[..., Any]:
        owner = self._parts.hooks.get(name)

        async def node(state: Any, config: RunnableConfig) -> Any:
            step = _current.get()
            step.supersteps += 1
            if step.supersteps > self._limit:
                raise TurnFailed(
                    ev.FAILURE_KIND_STEP_LIMIT,
                    f"the graph reached its recursion_limit of {self._limit}; raise it and resume, or cancel",
                )
            hook = name.rpartition(".")[2]
            try:
                if owner is None:
                    step.has_passed_model = True
                    return await self._model_node.ainvoke(state, config)
                if isinstance(owner, HumanInTheLoopMiddleware) and hook == "after_model":
                    # It is asked about each call, when that is reviewed.
                    return None
                if overrides(owner, f"a{hook}"):
                    return await runnable.ainvoke(state, config)
                return await on_daemon_thread(lambda: runnable.invoke(state, config), "middleware")
            except GraphInterrupt:
                message = f"{name} called interrupt(), which cannot be resumed here; {USE_APPROVALS}"
                raise TurnFailed(ev.FAILURE_KIND_CONFIG, message) from None

        return node

    def _edge(self, path: Runnable[Any, Any] | None, following: str) -> Callable[..., Any]:
        async def edge(state: Any) -> str:
            step = _current.get()
            target = path.invoke(state) if path else following
            if not isinstance(target, str):
                step.stop = _TOOLS
            elif step.has_passed_model and (target == self._loop or _has_only_invalid_calls(state, target)):
                step.stop = _LOOP
            else:
                return target
            return END

        return edge

    async def _stand_in(self, request: Any, handler: Handler) -> Any:
        answer = functools.partial(self._answer, _current.get(), request)
        return await handler(request.override(model=StandIn.of(request.model, answer)))

    async def _answer_unwrapped(
        self, tools: Sequence[Tool], options: Json, messages: list[BaseMessage], config: RunnableConfig
    ) -> AIMessage:
        return await self._answer(_current.get(), self._parts, tools, options, messages, config)

    async def _answer(
        self,
        step: _Step,
        request: "Parts | built_in.ModelRequest[Any]",
        tools: Sequence[Tool],
        options: Json,
        messages: list[BaseMessage],
        config: RunnableConfig,
    ) -> AIMessage:
        if refusal := next(request_refusals(request.model, tools), None):
            raise TurnFailed(ev.FAILURE_KIND_CONFIG, refusal)
        system = request.system_message
        call = ModelCall(request.model, system, messages[1:] if system else messages, tools, options, config)
        fallbacks = self._parts.fallbacks
        offered = {id(tool) for tool in request.tools}
        outputs = [tool.name for tool in tools if isinstance(tool, BaseTool) and id(tool) not in offered]
        planned = Request(
            model=name_of(request.model),
            system=str(call.system.text) if call.system else "",
            tools=[self._schema_of(tool) for tool in call.functions()],
            settings=call.settings(),
            answer_schema=call.answer_schema(),
            control_tools=outputs,
            output_tools=outputs,
            messages=functools.partial(step.history.as_log, call.messages),
            fallbacks=list(fallbacks),
        )

        async def send(logged: ModelRequest) -> AsyncGenerator[StreamItem, None]:
            attempt = call.as_logged(logged)
            if logged.provider_model != planned.model and logged.provider_model in fallbacks:
                attempt = await attempt.with_model(fallbacks[logged.provider_model])
            async with aclosing(attempt.stream()) as items:
                async for item in items:
                    yield item

        step.completion = await step.ask(planned, send)
        return _taken(step.completion, step.history)

    def _schema_of(self, tool: Tool) -> ev.ToolSchema:
        # Only the provider has a predefined tool's schema, so the log gets that of the tool which runs it.
        if isinstance(tool, dict) and tool.keys() >= {"type", "name"} and tool["type"] != "function":
            tool = self._parts.own_tools.get(tool["name"]) or {"name": tool["name"]}
        return self._schemas.get(id(tool)) or schema_of(tool)

    def _reply(self, step: _Step, final: Json) -> Reply:
        before, after = list(step.history.messages.values()), list(final["messages"])
        new = [each for each in after if each.id not in step.history.messages]
        said = next((each for each in reversed(new) if isinstance(each, AIMessage)), None)
        data: Json = {"key": mint("step"), "stop": step.stop, "inputs": step.history.inputs}
        if step.stop == END:
            after = _with_results(after, new)
            text = self._answer_text(final, after, new)
            if not (said and said is after[-1] and _says(said, text)):
                said = None
        message, correction = ev.AssistantMessage(), ""
        if step.completion:
            message.reasoning.extend(step.completion.message.reasoning)
        calls = _logged_calls(said, step.completion) if said else []
        answers = {each.tool_call_id: each for each in new if isinstance(each, ToolMessage)} if calls else {}
        results = {}
        for position, call in enumerate(calls):
            if answer := answers.get(call.provider_id):
                results[position] = tool_result(answer)
                after.remove(answer)
            elif step.stop != _TOOLS or arguments_of(call) is None:
                results[position] = _not_run(call)
        if step.stop != END and not calls:
            correction = after.pop().text if new and _is_plain_request(new[-1], after[-1]) else ASK_AGAIN
        if said:
            message.text, data["shape"] = storable(said.text), shape_of(said, bool(message.reasoning))
            before.append(said)
        elif step.stop == END:
            message.text = storable(text)
        elif step.completion:
            message.text = step.completion.message.text
        message.framework_data = packed(data | edits(before, after))
        return Reply(message, calls, results, str(correction))

    def _answer_text(self, final: Json, messages: list[BaseMessage], new: list[BaseMessage]) -> str:
        last = messages[-1] if messages else None
        text = (
            str(last.text) if isinstance(last, ToolMessage) or (new and isinstance(last, AIMessage)) else ""
        )
        if (structured := final.get("structured_response")) is not None:
            value = to_jsonable_python(structured)
            with suppress(ValueError):
                if json.loads(text) == value:
                    return text
            return compact_json(value)
        if self._parts.response_format is not None:
            raise TurnFailed(
                ev.FAILURE_KIND_INVALID_ANSWER,
                f"the graph ended with no structured response, after {text[:200]!r}; "
                "resume to ask again, or cancel the turn",
            )
        return text


def _taken(completion: Completion, history: History) -> AIMessage:
    """As the graph's own model would have given it."""
    message, usage = completion.message, completion.message.usage
    if message.cut and completion.calls and arguments_of(completion.calls[-1]) is None:
        completion.calls[-1].cut_off = True
    shape = unpacked(message.framework_data).get("shape", {})
    answer = ai_message(message.text, completion.calls, bool(message.reasoning), shape)
    if not answer.id or answer.id in history.messages:
        answer.id = mint("reply")
    answer.usage_metadata = answer.usage_metadata or {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
    return answer


def _logged_calls(said: AIMessage, completion: Completion | None) -> list[ev.ToolCall]:
    """As the model wrote them, unless middleware changed them."""
    written = {call.provider_id: call for call in completion.calls} if completion else {}
    calls = []
    for call in calls_of(said):
        first = written.get(call.provider_id)
        if first and first.name == call.name:
            is_same = first.arguments == call.arguments or arguments_of(first) == arguments_of(call)
            call = first if is_same else call
        calls.append(call)
    return calls


def _not_run(call: ev.ToolCall) -> ev.ToolResult:
    if arguments_of(call) is None:
        text = _MALFORMED.format(call.name, call.provider_id)
        return ev.ToolResult(status=ev.RESULT_STATUS_INVALID_ARGUMENTS, text=text)
    return ev.ToolResult(
        status=ev.RESULT_STATUS_NOT_STARTED, text=_NOT_RUN.format(call.name, call.provider_id)
    )


def _with_results(messages: list[BaseMessage], new: list[BaseMessage]) -> list[BaseMessage]:
    """A hook may end the run with calls open, and a provider would then refuse every later request."""
    answered = {each.tool_call_id for each in new if isinstance(each, ToolMessage)}
    whole = list(messages)
    for message in new:
        for call in reversed(calls_of(message) if isinstance(message, AIMessage) else ()):
            if call.provider_id not in answered:
                text, id_ = _not_run(call).text, mint("result")
                result = ToolMessage(text, tool_call_id=call.provider_id, status="error", id=id_)
                whole.insert(whole.index(message) + 1, result)
    return whole


def _forget_clean_messages(final: Json, history: History) -> None:
    """PIIMiddleware notes each message that it has read, so each turn would log a longer list.

    It needs the note only to leave its own redactions alone.
    """
    if notes := final.get("pii_input_fingerprints"):
        sources = ((history.sources.get(each.id), each) for each in final["messages"])
        clean = {
            each.id for source, each in sources if isinstance(source, UserText) and source.text == each.text
        }
        for rule, read in notes.items():
            notes[rule] = {id_: digest for id_, digest in read.items() if id_ not in clean}


def _says(message: AIMessage, text: str) -> bool:
    return message.text == text and not (message.tool_calls or message.invalid_tool_calls)


def _is_plain_request(message: BaseMessage, last: BaseMessage) -> bool:
    """The log can hold it as a correction, with nothing lost."""
    is_plain = message == HumanMessage(str(message.text), id=message.id)
    return message is last and is_plain and 0 < byte_length(message.text) < MAX_REASON_BYTES


def _has_only_invalid_calls(state: Json, target: str) -> bool:
    """LangChain would end the run with no answer, and tell the model only in the next one."""
    last = state["messages"][-1] if state["messages"] else None
    is_ending = (target == END or target.endswith(".after_agent")) and not state.get("jump_to")
    return is_ending and isinstance(last, AIMessage) and bool(last.invalid_tool_calls)


def _added_messages(stored: list[Any], messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """A call's id stands for its result, as the log has it."""
    results = {each.tool_call_id: each for each in messages if isinstance(each, ToolMessage)}
    found = (results.get(each) if isinstance(each, str) else messages_from_dict([each])[0] for each in stored)
    return [each for each in found if each is not None]
