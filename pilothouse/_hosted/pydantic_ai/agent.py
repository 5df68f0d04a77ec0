"""An agent of Pydantic AI behind the interface for hosted agents."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from pydantic import JsonValue

from pilothouse._hosted.base import Ask, CallReview, HostedAgent, Reply, Session
from pilothouse._hosted.pydantic_ai import calls, inspection, summaries
from pilothouse._hosted.pydantic_ai.internals import check_internals
from pilothouse._hosted.pydantic_ai.models import Models
from pilothouse._hosted.pydantic_ai.run import Runs
from pilothouse._hosted.pydantic_ai.step import Step
from pilothouse.errors import one_line
from pilothouse.model import Message
from pilothouse.v1 import events_pb2 as ev


class PydanticAIAgent(HostedAgent):
    framework = "Pydantic AI"

    def __init__(self, agent: object) -> None:
        check_internals()
        self._agent = own = inspection.check_agent(agent)
        self.name, self.description = own.name or "", own.description or ""
        self.tools, self.has_unlisted_tools = inspection.tools_of(own)
        self._plain_tools = {} if self.has_unlisted_tools else inspection.plain_tools(own)
        self.answer_schema = inspection.answer_schema_of(own)
        self.checks_answers = inspection.checks_answers(own)
        self.needs_deps = inspection.needed_deps(own)
        self._models = Models(own)
        self.models = self._models.providers
        self._runs = Runs(own, self._models.stand_in)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for toolset in self._agent.toolsets:
                try:
                    await stack.enter_async_context(toolset)
                except Exception as error:
                    name = " ".join(filter(None, (type(toolset).__name__, toolset.id)))
                    raise ConnectionError(f"its {name} could not be opened: {one_line(error)}") from error
            if not self._models.stand_in:
                await stack.enter_async_context(self._agent)
            yield

    def for_summary(self, messages: Sequence[Message], state: Mapping[str, JsonValue]) -> Sequence[Message]:
        return summaries.as_read(messages, state, may_rewrite=inspection.may_rewrite_messages(self._agent))

    async def step(self, session: Session, ask: Ask) -> Reply:
        schema = None if self.answer_schema is None else dict(self.answer_schema)
        return await Step(self._runs, self._models, session, ask, schema).take()

    async def review_call(self, session: Session, call: ev.ToolCall, *, approved: bool) -> CallReview:
        if calls.needs_no_review(self._plain_tools, session, call):
            return CallReview()
        return await calls.review(self._runs, session, call, approved=approved)

    async def run_call(self, session: Session, call: ev.ToolCall, *, approved: bool) -> ev.ToolResult:
        is_typed = self.answer_schema is not None
        return await calls.run_once(self._runs, session, call, approved=approved, is_typed=is_typed)
