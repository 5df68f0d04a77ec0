"""The built-in plugin of an agent whose approvals wait in the background."""

import json
from collections.abc import Sequence

from pilothouse._log.approvals import WITHDRAW_TOOL, quoted_arguments
from pilothouse._log.events import payload
from pilothouse._log.history import History
from pilothouse.config import AgentConfig
from pilothouse.plugin import StepContext
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.plugins.builtin import BuiltinPlugin

_PARAMETERS = {
    "type": "object",
    "properties": {"request_id": {"type": "string", "description": "As given when the call was parked."}},
    "required": ["request_id"],
}
# It lists no calls, since a schema that changed with them would spoil the provider's cache.
_SCHEMA = ev.ToolSchema(
    name=WITHDRAW_TOOL,
    description="Takes back a call that is parked for approval, so that it never runs. Use it as soon as the "
    "user no longer wants it, or wants it changed. With an empty request_id, it lists the parked calls.",
    parameters=json.dumps(_PARAMETERS, separators=(",", ":")).encode(),
)
_LISTED_BYTES = 400


class ParkedCalls(BuiltinPlugin):
    """Lets the model withdraw a parked call, and reminds it of one that a summary has replaced."""

    name = "ParkedCalls"

    @staticmethod
    def is_needed(agent: AgentConfig, history: History) -> bool:
        """A child's calls are never parked. Calls that were parked before a change of config still wait."""
        return bool(history.parked) or (agent.approvals == "background" and history.parent is None)

    def tools(self) -> Sequence[ev.ToolSchema]:
        return [_SCHEMA]

    async def pre_step(self, context: StepContext, inputs: Sequence[ev.Input]) -> str | None:
        parked = self.history.parked_call_in(inputs)
        if parked and not parked.may_run and parked.seq <= self.history.conversation.through_seq:
            return f"[The arguments of that call were {quoted_arguments(parked.call.arguments)}.]"
        return None

    async def answer_call(self, context: StepContext, call: ev.ToolCall) -> ev.ToolResult | None:
        if call.name != WITHDRAW_TOOL:
            return None
        given = payload(call.arguments)
        request_id = given.get("request_id") if isinstance(given, dict) and not call.cut_off else None
        parked = next((each for each in self.history.parked.values() if each.request_id == request_id), None)
        if parked is None:
            return ev.ToolResult(status=ev.RESULT_STATUS_INVALID_ARGUMENTS, text=self._listing())
        # It can start only in a turn of its own, so nothing gets ahead of this.
        withdrawn = ev.ApprovalDecided(call_id=parked.call.call_id, outcome=ev.APPROVAL_OUTCOME_WITHDRAWN)
        self.journal.add(approval_decided=withdrawn)
        text = f"Withdrawn: the call to {parked.call.name} has not run, and will not."
        return ev.ToolResult(status=ev.RESULT_STATUS_OK, text=text)

    def _listing(self) -> str:
        lines = [
            f"{each.request_id}: {each.call.name} {quoted_arguments(each.call.arguments, _LISTED_BYTES)}"
            for each in self.history.parked.values()
            if each.may_run
        ]
        if not lines:
            return "Nothing was withdrawn: no call is parked. One that has run cannot be taken back."
        return "\n".join(["Nothing was withdrawn. Give the request_id of one of these parked calls:", *lines])
