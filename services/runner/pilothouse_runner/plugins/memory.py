"""Gives a session the notes about its user."""

from collections.abc import Sequence

from pilothouse._common.limits import MAX_NOTE_BYTES
from pilothouse._log.history import History
from pilothouse._log.notes import OPENING_NOTES
from pilothouse._server.replicas import Replicas
from pilothouse.config import AgentConfig
from pilothouse.plugin import StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.notes_pb2 import ReadOpeningNotesRequest
from pilothouse.v1.notes_pb2_grpc import MemoryServiceStub
from pilothouse_runner.journal import Journal
from pilothouse_runner.plugins.builtin import BuiltinPlugin
from pilothouse_runner.tools_client import ToolsClient


class OpeningNotes(BuiltinPlugin):
    """Adds them once, at the start of the first turn that finds any.

    They are a message and not part of the system prompt, where a user's words would have its authority.
    """

    name = OPENING_NOTES

    def __init__(self, agent: AgentConfig, journal: Journal, tools: ToolsClient, session: Replicas) -> None:
        super().__init__(agent, journal, tools)
        self._session = session

    @staticmethod
    def is_needed(agent: AgentConfig, history: History, user: str) -> bool:
        may_read = history.parent is None or "recall" in history.parent.tools
        return bool(agent.memory.enabled and agent.memory.opening_tokens and user and may_read)

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | None:
        if context.step > 1 or self.name in self.history.conversation.pinned:
            return None
        said = "\n".join(
            item.text or item.request.decode() for item in inputs if item.kind != ev.INPUT_KIND_INJECT
        )
        request = ReadOpeningNotesRequest(
            session_id=context.session_id,
            query=said.encode()[:MAX_NOTE_BYTES].decode(errors="ignore"),
            tokens=self.agent.memory.opening_tokens,
        )
        reply = await self._session.call_until_answered(
            context.tenant,
            lambda channel, metadata: MemoryServiceStub(channel).ReadOpeningNotes(request, metadata=metadata),
        )
        return reply.text
