"""Folds a log into the calls that are open, and what each waits for."""

from dataclasses import dataclass
from typing import Literal

from pilothouse._log.approvals import with_arguments
from pilothouse.v1 import events_pb2 as ev

# `other` is a reconciliation, or an action of a child whose log cannot be read.
Kind = Literal["result", "approval", "question", "other"]


@dataclass(frozen=True)
class Action:
    request_id: str
    kind: Kind
    # As it will run.
    call: ev.ToolCall
    # Of the event that made the call, or for a child's action, of the one that reported it.
    seq: int
    # The request brought the tool, or the question is for the end user.
    for_user: bool = False
    of_child: bool = False


class OpenCalls:
    """It may begin at the start of any step."""

    def __init__(self) -> None:
        self.hold: ev.TurnHold | None = None
        self.held_turn_id = ""
        self.calls: dict[str, tuple[int, ev.ToolCall]] = {}
        # By request id. A report does not say what a child's actions are, so the reader looks them up.
        self.of_children: dict[str, Action] = {}
        self._actions: dict[str, list[Action]] = {}

    @property
    def actions(self) -> list[Action]:
        """Those that keep the turn waiting, in call order."""
        return [action for call_id in self.calls for action in self._actions.get(call_id, ())]

    def apply(self, event: ev.Event) -> None:
        match event.WhichOneof("body"):
            case "tool_call":
                self.calls[event.tool_call.call_id] = event.seq, event.tool_call
            case "approval_asked" if not event.approval_asked.background:
                self._wait(event.approval_asked.call_id, event.approval_asked.request_id, "approval")
            case "approval_decided" if (decided := event.approval_decided).call_id in self.calls:
                seq, call = self.calls[decided.call_id]
                self.calls[call.call_id] = seq, with_arguments(call, decided.arguments)
                self._actions.pop(call.call_id, None)
            case "tool_dispatch" if (sent := event.tool_dispatch).request_id:
                kind: Kind = "question" if sent.wait.for_input else "result"
                self._wait(sent.call_id, sent.request_id, kind, sent.client_tool or sent.wait.for_user)
            case "tool_lost" if event.tool_lost.request_id:
                self._wait(event.tool_lost.call_id, event.tool_lost.request_id, "other")
            case "tool_reconciled":
                self._actions.pop(event.tool_reconciled.call_id, None)
            case "child_report":
                report = event.child_report
                known = {each.request_id: each for each in self._actions.get(report.call_id, ())}
                self._actions[report.call_id] = [
                    known.get(each.request_id) or self._reported(each, event.seq) for each in report.actions
                ]
            case "tool_result":
                self.calls.pop(event.tool_result.call_id, None)
                self._actions.pop(event.tool_result.call_id, None)
            case "turn_hold":
                self.hold, self.held_turn_id = event.turn_hold, event.turn_id
            case "turn_resume" | "turn_end" if event.turn_id == self.held_turn_id:
                self.hold, self.held_turn_id = None, ""

    def _wait(self, call_id: str, request_id: str, kind: Kind, for_user: bool = False) -> None:
        if call_id in self.calls:
            seq, call = self.calls[call_id]
            self._actions[call_id] = [Action(request_id, kind, call, seq, for_user)]

    def _reported(self, action: ev.ChildAction, seq: int) -> Action:
        found = self.of_children.get(action.request_id)
        kind, call = (found.kind, found.call) if found else ("other", ev.ToolCall(name=action.tool))
        return Action(action.request_id, kind, call, seq, action.for_user, of_child=True)
