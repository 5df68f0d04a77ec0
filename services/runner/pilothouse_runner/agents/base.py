"""The interface between the step loop and a kind of agent, and what an agent has to work with."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Protocol

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.limits import KIB, MAX_EVENT_BYTES
from pilothouse._gates.judge_client import Judge
from pilothouse._log.history import History
from pilothouse._server.replicas import Replicas
from pilothouse.config import Config
from pilothouse.model import Message
from pilothouse.plugin import StepContext
from pilothouse.provider import Completion, Provider
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.tools_pb2 import VisibleTool
from pilothouse_runner.journal import Journal
from pilothouse_runner.plugins.builtin import BuiltinPlugin, answer_schema
from pilothouse_runner.plugins.hooks import Hooks, UserPlugin
from pilothouse_runner.providers.pacing import Pacing
from pilothouse_runner.providers.retries import Retries
from pilothouse_runner.stopping import RunStopped, failed
from pilothouse_runner.tools_client import Tools, ToolsClient

AgentFactory = Callable[["RunContext"], "Agent"]

MAX_PARALLEL_CALLS = 10


class CallRunner(Protocol):
    """Takes the open step's calls through the hooks to their tools, and logs their results."""

    @property
    def is_draining(self) -> bool:
        """The runner is shutting down, and starts no more calls."""

    async def run_in_order(self) -> bool:
        """Runs all that are open. Whether each now has its result."""

    async def run_one(self, call: ev.ToolCall) -> bool:
        """False if it waits, as for an approval."""


@dataclass(frozen=True, slots=True)
class Answered(Completion):
    """A step that has the results of some of its calls already. They are logged in the same commit."""

    results: Sequence[ev.ToolResult] = ()


class Agent(ABC):
    """Given the history, takes one step. Only `step` has to be written.

    The loop does the rest: input, hooks, tool calls, approvals, limits, interrupts and recovery. An instance
    serves one run, and a turn may move to another runner at any point, so whatever a later step needs must
    be in the log.
    """

    # Calls to these go to `answer_call`, even if the tools service has a tool of the same name.
    reserved_tools: Collection[str] = ()

    def __init__(self, run: "RunContext", plugins: Sequence[BuiltinPlugin] = ()) -> None:
        """`plugins` are the kind's own, which run before the user's."""
        self.run = run
        self.hooks = Hooks((*plugins, *run.resources.plugins[run.assignment.agent]))

    @classmethod
    def prepare(cls, resources: "Resources", name: str) -> AgentFactory:
        """Called for each agent as the runner starts: the place to check it, and make what its runs share."""
        return cls

    async def plan(self, context: StepContext, inputs: Sequence[ev.Input]) -> ev.RequestHeader | None:
        """The header that is committed with the start of the step, or None if the last one still holds.

        The step may call only the tools in it. If input arrives meanwhile, the step is planned again.
        """
        run = self.run
        own = await run.own_tools()
        tools = [tool.schema for tool in (*own.values(), *run.client_tools(own, inputs).values())]
        header = ev.RequestHeader(answer_schema=answer_schema(run.config, [*run.history.asked, *inputs]))
        return header_if_changed(run.history, header, "", tools)

    @abstractmethod
    async def step(self, context: StepContext) -> Completion:
        """Streams any chunks with `run.journal.add_chunk`, then returns the step's text and calls.

        The loop logs them, gives an id to each call that has none, runs the calls, and asks for another step
        if there were any. To end the run in another way, raise RunStopped. A step may be cancelled at any
        await, and is then taken again, so commit to the journal before any effect.
        """

    async def has_work_left(self) -> bool:
        """Whether another step must follow one that made no calls."""
        return False

    async def run_calls(self, context: StepContext, runner: CallRunner) -> bool:
        """Takes the open step's calls as far as they go. Whether each now has its result."""
        return await runner.run_in_order()

    async def answer_call(
        self, context: StepContext, call: ev.ToolCall
    ) -> ev.ToolResult | ev.ToolDispatch | None:
        """The result of a tool that `plan` added and the agent itself runs, or else the wait that it starts.

        None if it has no such tool.
        """
        return None

    async def compact(self, input_seq: int, focus: str) -> None:
        """Serves a client's request to compact the history. By default, the history stays as it is."""
        self.run.journal.add(compaction_end=ev.CompactionEnd(input_seq=input_seq))
        await self.run.journal.commit()


@dataclass(frozen=True)
class Resources:
    """What all of a runner's runs share."""

    config: Config
    # By model name.
    providers: Mapping[str, Provider]
    # The user's, by agent name.
    plugins: Mapping[str, Sequence[UserPlugin]]
    pacing: Pacing
    tools: ToolsClient
    judge: Judge
    # For the session service's unary RPCs.
    session: Replicas
    # Closed when the runner stops, before any of the above.
    on_stop: AsyncExitStack = field(default_factory=AsyncExitStack)


class RunContext:
    """What one run has to work with."""

    def __init__(
        self, resources: Resources, session_id: str, assignment: wk.Assignment, journal: Journal
    ) -> None:
        self.resources = resources
        self.config = resources.config.agents[assignment.agent]
        self.session_id = session_id
        self.assignment = assignment
        self.journal = journal
        self.history = journal.history
        self.retries = Retries(resources.pacing, session_id, assignment, journal.history)
        # The conversation's messages, one for one, without what the agent keeps from its models.
        self.for_summary: Callable[[Sequence[Message]], Sequence[Message]] = lambda messages: messages

    def step_context(self, step: int, messages: Callable[[], Sequence[Message]] | None = None) -> StepContext:
        run = self.assignment
        return StepContext(
            self.session_id,
            run.agent,
            run.turn_id,
            run.run_id,
            step,
            messages or self.journal.messages,
            run.tenant or DEFAULT_TENANT,
            run.user,
            json.loads(run.metadata) if run.metadata else {},
        )

    def step_limit_failure(self) -> RunStopped:
        message = (
            f"the turn reached its limit of {self.config.max_steps} steps; resume it, or raise max_steps"
        )
        return failed(ev.FAILURE_KIND_STEP_LIMIT, message)

    async def own_tools(self) -> Tools:
        """Those that the config gives the agent, less any that a parent withholds or a user must not have."""
        if not self.config.needs_tools_service:
            return {}
        run, parent = self.assignment, self.history.parent
        tools = await self.resources.tools.visible(run.agent, run.tenant, parent.tools if parent else None)
        if self.assignment.user:
            tools = {name: tool for name, tool in tools.items() if not tool.not_for_users}
        return {name: tool for name, tool in tools.items() if name in parent.tools} if parent else tools

    def client_tools(self, own: Tools, inputs: Sequence[ev.Input] = ()) -> Tools:
        """Those that the turn's request brought, except any named like one of the agent's own."""
        if not self.config.takes_client_tools:
            return {}
        return {
            schema.name: VisibleTool(schema=schema, parallel_safe=True)
            for item in (*self.history.asked, *inputs)
            for schema in item.client_tools
            if schema.name not in own
        }


def header_if_changed(
    history: History, header: ev.RequestHeader, system: str, tools: list[ev.ToolSchema]
) -> ev.RequestHeader | None:
    """Adds the system prompt and the tools, by reference where the log has them already.

    None if this run has logged the same header.
    """
    last = history.header
    if last.system_seq and system == last.system:
        header.system_seq = last.system_seq
    else:
        header.system = system
    if last.tools_seq and tools == list(last.tools):
        header.tools_seq = last.tools_seq
    else:
        header.tools.extend(tools)
    if header.ByteSize() > MAX_EVENT_BYTES:
        limit = MAX_EVENT_BYTES // KIB
        message = f"the instructions and tool schemas pass {limit} KiB; shorten them, then resume"
        raise failed(ev.FAILURE_KIND_CONFIG, message)
    return None if history.header_in_run and header == repeat_header(history) else header


def repeat_header(history: History) -> ev.RequestHeader:
    """The last header, referring to its system prompt and tools where they are stored."""
    last = history.header
    return ev.RequestHeader(
        model=last.model,
        provider_model=last.provider_model,
        system_seq=last.system_seq,
        tools_seq=last.tools_seq,
        settings=last.settings,
        defaults=last.defaults,
        answer_schema=last.answer_schema,
        text_only=last.text_only,
        excerpt_bytes=last.excerpt_bytes,
        omitted_tools=last.omitted_tools,
        is_workflow=last.is_workflow,
    )
