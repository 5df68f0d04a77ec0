"""Gives a session the notes about its user."""

from collections.abc import Sequence

from pilothouse._common.limits import MAX_NOTE_BYTES
from pilothouse._log.notes import OPENING_NOTES
from pilothouse.plugin import StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.notes_pb2 import ReadOpeningNotesRequest
from pilothouse.v1.notes_pb2_grpc import MemoryServiceStub
from pilothouse_runner.agents.base import RunContext
from pilothouse_runner.plugins.builtin import BuiltinPlugin


class OpeningNotes(BuiltinPlugin):
    """Adds them once, at the start of the first turn that finds any.

    They are a message and not part of the system prompt, where a user's words would have its authority.
    """

    name = OPENING_NOTES

    def __init__(self, run: RunContext) -> None:
        super().__init__(run.config, run.journal, run.resources.tools)
        self._session = run.resources.session

    @staticmethod
    def is_needed(run: RunContext) -> bool:
        memory, parent = run.config.memory, run.history.parent
        may_read = parent is None or "recall" in parent.tools
        return bool(memory.enabled and memory.opening_tokens and run.assignment.user and may_read)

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
