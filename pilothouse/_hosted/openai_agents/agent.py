"""The SDK's loop, one step at a time.

The session's state names the agent that has the conversation. Each reply names the agent that made it, since
its calls belong to that agent whatever has been handed off since.
"""

import asyncio
import functools
import inspect
import json
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any, cast, get_args

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    ModelResponse,
    OpenAIChatCompletionsModel,
    RunContextWrapper,
    UserError,
    get_trace_processors,
    handoff,
    trace,
)
from agents.tracing.processors import BatchTraceProcessor

from pilothouse._common.sendable import is_json_object
from pilothouse._hosted.base import (
    Ask,
    CallReview,
    HostedAgent,
    HostedTool,
    Reply,
    Request,
    Session,
    TurnFailed,
    check_release,
)
from pilothouse._hosted.openai_agents.answers import (
    Output,
    finish,
    hook_context,
    output_of_tools,
    stops_at_tools,
)
from pilothouse._hosted.openai_agents.calls import ToolRun, enabled_tools, run_handoff, tool_named
from pilothouse._hosted.openai_agents.graph import (
    AgentGraph,
    AnyAgent,
    AnyHandoff,
    agent_of,
    declared_target,
    enabled_handoffs,
    function_tools,
    handoff_named,
    handoffs_of,
    name_of,
    overrides,
)
from pilothouse._hosted.openai_agents.history import History, Translator, handoff_in, last_step, typed
from pilothouse._hosted.openai_agents.items import add_data, data_of, user_item
from pilothouse._hosted.openai_agents.model import (
    GOES_ON,
    AgentModel,
    NamedModels,
    Prepared,
    attempt,
    model_name,
)
from pilothouse._hosted.openai_agents.servers import connected, watch_errors
from pilothouse._hosted.openai_agents.usage import counting, sdk_usage
from pilothouse.errors import one_line
from pilothouse.model import AssistantReply, Message, ToolReply, UserText
from pilothouse.provider import Completion
from pilothouse.v1 import events_pb2 as ev

log = logging.getLogger(__name__)

# In the session's state: the active agent, and the call that made it so.
_AGENT, _HANDOFF = "agent", "handoff"
# The turn in which its `on_start` ran, and by turn the agents whose `tool_choice` has been reset.
_STARTED, _CALLED = "started_in_turn", "called_in_turn"
_EXTRA_HANDOFF = "Multiple handoffs detected, ignoring this one."


class OpenAIAgent(HostedAgent):
    framework = "OpenAI Agents SDK"

    def __init__(self, agent: object) -> None:
        if not isinstance(agent, Agent):
            raise ValueError(f"a {type(agent).__name__} cannot be hosted; give an agents.Agent")
        _check_internals()
        self._graph = graph = AgentGraph(agent)
        for server in graph.mcp_servers:
            watch_errors(server)
        self._provider = NamedModels()
        agents = list(graph.agents.values())
        try:
            self._outputs = {id(each): Output(each) for each in agents}
        except UserError as error:
            raise ValueError(f"its output_type cannot be used: {one_line(error)}") from error
        self.name, self.description = agent.name, agent.handoff_description or ""
        models: dict[str, AgentModel] = {}
        for each in agents:
            models.setdefault(model_name(each), AgentModel(each, self._provider))
        self.models = models
        self.tools = _listed_tools(agents)
        self.has_unlisted_tools = any(
            each.mcp_servers or overrides(each, "get_all_tools", "get_mcp_tools") for each in agents
        )
        self.needs_deps = next(filter(None, map(_context_type, agents)), "")
        schemas = [output.answer_schema for output in self._outputs.values()]
        self.answer_schema = schemas[0] if all(each == schemas[0] for each in schemas) else None
        self.checks_answers = any(schemas) or any(each.output_guardrails for each in agents)
        _warn_of_trace_processors()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        try:
            async with connected(self._graph.mcp_servers):
                yield
        finally:
            await self._provider.aclose()

    @property
    def checks_input(self) -> bool:
        return any(each.input_guardrails for each in self._graph.agents.values())

    async def check_input(self, session: Session) -> str:
        """The first agent's guardrails also hold after a handoff, which must not be a way around them."""
        agents = {id(each): each for each in (self._graph.root, self._active(session))}.values()
        checks = [(agent, guardrail) for agent in agents for guardrail in agent.input_guardrails]
        message = session.messages[-1]
        if not checks or not isinstance(message, UserText):
            return ""
        given: Any = [user_item(message)] if message.images else message.text
        with _context(session) as context:
            context.turn_input = cast(Any, [user_item(message)])
            results = await asyncio.gather(*(each.run(agent, given, context) for agent, each in checks))
        tripped = (result.guardrail.get_name() for result in results if result.output.tripwire_triggered)
        return next((f"the input guardrail {name} refused it" for name in tripped), "")

    async def step(self, session: Session, ask: Ask) -> Reply:
        with _context(session) as context:
            history = await self._history(session, session.messages, context)
            if step := last_step(session.messages):
                source, _, target = handoff_in(step, self._graph)
                # A handoff whose result a person has stated never ran to its end.
                call_id = cast(ToolReply, step[-1]).result.call_id if target else ""
                if target and session.state.get(_HANDOFF) != call_id:
                    _activate(session, self._graph.key_of(target), call_id)
                if not target and (reply := await self._answer_from_tools(session, source, context)):
                    return reply
            return await self._ask_model(session, history, ask, context)

    async def _history(
        self, session: Session, messages: Sequence[Message], context: RunContextWrapper[Any]
    ) -> History:
        """It also becomes the context's `turn_input`."""
        # Taken out meanwhile, so that an error leaves nothing half done there.
        history: History = session.cache.pop("history", None) or History(self._graph)
        await history.catch_up(messages, context)
        session.cache["history"] = history
        context.turn_input = cast(Any, history.run_input)
        return history

    async def _answer_from_tools(
        self, session: Session, agent: AnyAgent, context: RunContextWrapper[Any]
    ) -> Reply | None:
        # After a steer the model has something to read.
        if not stops_at_tools(agent) or not isinstance(session.messages[-1], ToolReply):
            return None
        reply, *results = cast(list[Any], last_step(session.messages))
        ran = [
            (tool, each.result)
            for call, each in zip(reply.calls, results, strict=True)
            # A call that was denied, parked or stopped has no output.
            if each.result.status == ev.RESULT_STATUS_OK or "output" in data_of(each.result)
            if (
                tool := function_tools(agent.tools).get(call.name)
                or await tool_named(agent, call.name, context)
            )
        ]
        outcome = await output_of_tools(agent, ran, context)
        if not outcome.is_final_output:
            return None
        output, message = self._outputs[id(agent)].of_tool(outcome.final_output)
        await finish(agent, output, context)
        return Reply(message)

    async def _ask_model(
        self, session: Session, history: History, ask: Ask, context: RunContextWrapper[Any]
    ) -> Reply:
        agent = self._active(session)
        if agent.hooks and session.state.get(_STARTED) != session.turn_id:
            session.state[_STARTED] = session.turn_id
            await agent.hooks.on_start(hook_context(context), agent)
        prepared = await self._prepare(session, agent, history, context)
        system = await agent.get_system_prompt(context)
        if agent.hooks:
            await agent.hooks.on_llm_start(context, agent, system, cast(Any, prepared.input))
        tools = [
            each for name, each in function_tools(prepared.tools).items() if name not in prepared.handoffs
        ]
        forced = prepared.settings.tool_choice
        request = Request(
            model=model_name(agent),
            system=system or "",
            tools=[*map(_schema, tools), *map(_schema, prepared.handoffs.values())],
            settings=prepared.logged_settings,
            answer_schema=self._outputs[id(agent)].asked_for,
            # A request that forces a tool is refused unless it offers that tool.
            control_tools=[*prepared.handoffs, *(each.name for each in tools if each.name == forced)],
            messages=history.as_messages if history.is_filtered else None,
        )
        # The log counts this one.
        with counting(ev.Usage()):
            completion = await ask(request, functools.partial(attempt, prepared, self._provider))
        return await self._reply(session, prepared, completion, context)

    async def _prepare(
        self, session: Session, agent: AnyAgent, history: History, context: RunContextWrapper[Any]
    ) -> Prepared:
        settings = agent.model_settings
        if self._graph.key_of(agent) in _have_called(session):
            settings = replace(settings, tool_choice=None)
        tools = await enabled_tools(agent, context)
        if problems := ". ".join(self._graph.late_problems(agent, tools)):
            raise TurnFailed(ev.FAILURE_KIND_CONFIG, f"agent {agent.name!r}: {problems}")
        return Prepared(
            agent,
            history.items,
            settings,
            tools,
            await enabled_handoffs(agent, context),
            self._outputs[id(agent)].schema,
            session.session_id,
        )

    async def _reply(
        self, session: Session, prepared: Prepared, completion: Completion, context: RunContextWrapper[Any]
    ) -> Reply:
        agent, message, calls = prepared.agent, completion.message, completion.calls
        key = self._graph.key_of(agent)
        usage = sdk_usage(message.usage, requests=1)
        context.usage.add(usage)
        if agent.hooks:
            said = AssistantReply(
                message.text, calls, message.reasoning, framework_data=message.framework_data
            )
            own = prepared.responses[-1] if prepared.responses else ModelResponse([], usage, None)
            response = replace(own, output=typed(Translator().items_of(said)), usage=usage)
            await agent.hooks.on_llm_end(context, agent, response)
        add_data(message, agent=key)
        if not calls and message.finish_reason != GOES_ON:
            await finish(agent, self._outputs[id(agent)].parse(message), context)
            return Reply(message)
        if agent.reset_tool_choice and prepared.settings.tool_choice is not None:
            session.state[_CALLED] = {session.turn_id: [*_have_called(session), key]}
        if not calls:
            return Reply(message, goes_on=True)
        return await _with_calls(prepared, completion, context)

    async def review_call(self, session: Session, call: ev.ToolCall, *, approved: bool) -> CallReview:
        with _context(session) as context:
            match await self._find(session, call, context):
                case ev.ToolResult() as refusal:
                    return CallReview(refusal=refusal)
                case ToolRun() as run:
                    await run.check_servers()
                    if invalid := await run.refusal(for_approver=approved or bool(run.tool.needs_approval)):
                        return CallReview(refusal=invalid)
                    return CallReview(ask=not approved and await run.needs_approval())
        return CallReview()

    async def run_call(self, session: Session, call: ev.ToolCall, *, approved: bool) -> ev.ToolResult:
        with _context(session) as context:
            found = await self._find(session, call, context)
            if isinstance(found, ev.ToolResult):
                return found
            if isinstance(found, ToolRun):
                return await found.result(session.spent)
            result, target = await run_handoff(self._graph, *found, call, context)
        if target:
            _activate(session, target, call.call_id)
        return result

    async def _find(
        self, session: Session, call: ev.ToolCall, context: RunContextWrapper[Any]
    ) -> ToolRun | tuple[AnyAgent, AnyHandoff] | ev.ToolResult:
        """The tool, or the handoff with its source, or else the result that refuses the call."""
        await self._history(session, session.messages[:-1], context)
        found: dict[int, ToolRun | tuple[AnyAgent, AnyHandoff]] = {}
        for agent in self._callers(session, call):
            if handoff_named(agent, call.name) and (
                transfer := (await enabled_handoffs(agent, context)).get(call.name)
            ):
                found.setdefault(id(self._graph.target_of(transfer)), (agent, transfer))
            elif tool := await tool_named(agent, call.name, context):
                found.setdefault(id(tool), ToolRun(agent, tool, call, context))
        if len(found) == 1:
            return found.popitem()[1]
        unclear = f"It did not run, since several agents have a tool called '{call.name}'. Call it again."
        text = unclear if found else f"Tool '{call.name}' not found."
        return ev.ToolResult(status=ev.RESULT_STATUS_NOT_VISIBLE, text=text)

    def _callers(self, session: Session, call: ev.ToolCall) -> list[AnyAgent]:
        """The agent that made the call. It may be any of them if a summary has replaced a parked one."""
        ids = {call.call_id, call.parked_call_id}
        for message in reversed(session.messages):
            if not isinstance(message, AssistantReply):
                continue
            own = {each.call_id for each in message.calls}
            if message is session.messages[-1] or own & ids:
                if key := data_of(message).get("agent"):
                    return [self._graph.agents[key]] if key in self._graph.agents else []
                ids |= own
        return list(self._graph.agents.values())

    def _active(self, session: Session) -> AnyAgent:
        """The first agent takes over from one that a deploy has removed."""
        return self._graph.agents.get(str(session.state.get(_AGENT)), self._graph.root)


def _check_internals() -> None:
    agent = Agent[Any]("probe")
    probes = {
        "Handoff._agent_ref": lambda: declared_target(handoff(agent)) is agent,
        "FunctionTool._agent_instance": lambda: agent_of(agent.as_tool("probe", "")) is agent,
        "OpenAIChatCompletionsModel._fetch_response": lambda: OpenAIChatCompletionsModel._fetch_response,
    }
    check_release("openai-agents", "0.30", probes)


def _warn_of_trace_processors() -> None:
    # A program's own trace provider need not list them.
    with suppress(NotImplementedError):
        if own := [type(p).__name__ for p in get_trace_processors() if type(p) is not BatchTraceProcessor]:
            log.warning("the SDK does not trace a hosted agent, so %s gets nothing; use [telemetry]", own[0])


@contextmanager
def _context(session: Session) -> Iterator[RunContextWrapper[Any]]:
    """Tracing is off, also for any run that a tool or a guardrail starts.

    By default the SDK uploads each conversation to OpenAI. The program may have turned that off in a
    `RunConfig`, which is no part of its agent.
    """
    answered = session.step - isinstance(
        session.messages[-1] if session.messages else None, UserText | ToolReply
    )
    with trace("hosted", disabled=True), counting(session.spent):
        yield RunContextWrapper(session.deps, sdk_usage(session.usage, answered))


async def _with_calls(prepared: Prepared, completion: Completion, context: RunContextWrapper[Any]) -> Reply:
    """The SDK runs the tools, then turns down all handoffs but the first, and then takes that one."""
    message, given = completion.message, completion.calls
    handoffs = [index for index, call in enumerate(given) if call.name in prepared.handoffs]
    order = [index for index in range(len(given)) if index not in handoffs] + handoffs[1:] + handoffs[:1]
    if order != sorted(order):
        add_data(message, order=[order.index(index) for index in range(len(given))])
    tools, results = function_tools(prepared.tools), {}
    for position, index in enumerate(order):
        call = given[index]
        if index in handoffs[1:]:
            results[position] = ev.ToolResult(status=ev.RESULT_STATUS_ERROR, text=_EXTRA_HANDOFF)
        elif (
            # The tools service would refuse such arguments in its own words.
            not (call.cut_off or is_json_object(call.arguments.strip() or b"{}"))
            and (tool := tools.get(call.name))
            and (refusal := await ToolRun(prepared.agent, tool, call, context).refusal())
        ):
            results[position] = refusal
    return Reply(message, [given[index] for index in order], results)


def _activate(session: Session, key: str | None, call_id: str) -> None:
    session.state.update({_AGENT: key, _HANDOFF: call_id})
    session.state.pop(_STARTED, None)


def _have_called(session: Session) -> list[Any]:
    return cast(dict[str, list[Any]], session.state.get(_CALLED, {})).get(session.turn_id, [])


def _schema(tool: FunctionTool | AnyHandoff) -> ev.ToolSchema:
    if isinstance(tool, FunctionTool):
        name, description, parameters = name_of(tool), tool.description, tool.params_json_schema
    else:
        name, description, parameters = tool.tool_name, tool.tool_description, tool.input_json_schema
    return ev.ToolSchema(name=name, description=description, parameters=json.dumps(parameters).encode())


def _listed_tools(agents: list[AnyAgent]) -> list[HostedTool]:
    """One entry stands for all the tools of a name, and promises only what holds for each."""
    listed: dict[str, HostedTool] = {}
    for agent in agents:
        tools = [
            HostedTool(
                _schema(each),
                stoppable=not _is_sync(each),
                timeout=each.timeout_seconds,
                may_ask=bool(each.needs_approval),
            )
            for each in function_tools(agent.tools).values()
        ]
        # A bare agent has no `on_handoff`, so that only a hook could run twice.
        tools += [
            HostedTool(_schema(each), idempotent=not (isinstance(given, Handoff) or agent.hooks))
            for given, each in zip(agent.handoffs, handoffs_of(agent), strict=True)
        ]
        for tool in tools:
            first = listed.setdefault(tool.schema.name, tool)
            listed[tool.schema.name] = HostedTool(
                first.schema,
                stoppable=first.stoppable and tool.stoppable,
                timeout=max(first.timeout, tool.timeout) if first.timeout and tool.timeout else None,
                idempotent=first.idempotent and tool.idempotent,
                may_ask=first.may_ask or tool.may_ask,
            )
    return list(listed.values())


def _context_type(agent: AnyAgent) -> str:
    """The name of the class in `Agent[Context](...)`."""
    given = next(iter(get_args(getattr(agent, "__orig_class__", None))), None)
    return given.__name__ if isinstance(given, type) and given not in (Any, object, type(None)) else ""


def _is_sync(tool: FunctionTool) -> bool:
    """Where it is not a decorated function, it may have a sync one inside."""
    return not inspect.iscoroutinefunction(inspect.unwrap(cast(Any, tool)))
