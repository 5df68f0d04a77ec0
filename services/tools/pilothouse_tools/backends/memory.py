"""The tools of an agent that has `memory`. The session service keeps the notes, and knows whose they are."""

from typing import Annotated, Any

from pydantic import Field

from pilothouse._log.notes import recalled_text
from pilothouse._server.replicas import Replicas
from pilothouse.errors import Refused
from pilothouse.tools import Tool, ToolContext, ToolError, tool
from pilothouse.tools._results import InternalText
from pilothouse.v1 import notes_pb2 as pb
from pilothouse.v1.inventory_pb2 import TOOL_ORIGIN_BUILT_IN
from pilothouse.v1.notes_pb2_grpc import MemoryServiceStub
from pilothouse_tools.backends.base import Backend, Setup

_WORDS_ONLY = "\n[Only the query's own words could be matched just now. Other words may find more.]"


class MemoryBackend(Backend):
    origin = TOOL_ORIGIN_BUILT_IN

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._session = Replicas(setup.config.cluster.session, setup.service_key)
        self._tools = {
            name: self._make_tools(agent.memory.recall_limit)
            for name, agent in setup.config.agents.items()
            if agent.memory.enabled
        }

    def agent_tools(self, agent: str) -> list[Tool]:
        return self._tools.get(agent, [])

    async def close(self) -> None:
        await self._session.close()

    def _make_tools(self, limit: int) -> list[Tool]:
        @tool(idempotent=True)
        async def remember(
            context: ToolContext,
            text: Annotated[str, Field(description="One fact, in a sentence that makes sense on its own")],
        ) -> str:
            """Keep a note about this user for later conversations: a lasting fact, preference or decision.

            Keep no passwords or card numbers. When a fact changes, also forget the old note.
            """
            request = pb.RememberRequest(session_id=context.session_id, call_id=context.call_id, text=text)
            return f"Remembered as {(await self._ask(context, 'Remember', request)).note.note_id}."

        @tool(read_only=True, parallel_safe=True)
        async def recall(
            context: ToolContext, query: Annotated[str, Field(description="A question, or a few words")]
        ) -> str:
            """Search the notes about this user, by their words and their meaning."""
            request = pb.RecallRequest(session_id=context.session_id, query=query, limit=limit)
            found: pb.RecallResponse = await self._ask(context, "Recall", request)
            text = recalled_text(found.notes) if found.notes else "No note matches."
            # It may quote notes that are not shared with the user.
            return InternalText(text + _WORDS_ONLY * found.words_only)

        @tool(idempotent=True)
        async def forget(context: ToolContext, id: Annotated[str, Field(description="The note's id")]) -> str:
            """Erase a note about this user, because it is wrong or out of date, or because they ask."""
            await self._ask(context, "Forget", pb.ForgetRequest(session_id=context.session_id, note_id=id))
            return "Forgotten."

        remember.needs_approval = forget.needs_approval = False
        return [remember, recall, forget]

    async def _ask(self, context: ToolContext, rpc: str, request: object) -> Any:
        try:
            return await self._session.call_until_answered(
                context.tenant,
                lambda channel, metadata: getattr(MemoryServiceStub(channel), rpc)(
                    request, metadata=metadata
                ),
            )
        except Refused as refused:
            raise ToolError(f"Not done: {refused.message}; {refused.way_out}.") from None
