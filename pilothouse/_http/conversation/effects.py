"""What an agent did in the part of a conversation that an edit or a regenerate leaves behind."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pilothouse._common.limits import KIB
from pilothouse._common.text import clip
from pilothouse._http.conversation.thread import Thread
from pilothouse._log.events import enum_word
from pilothouse.v1 import events_pb2 as ev

_NOTE = (
    "[The user went back to this point of the conversation. These calls were made after it, and were not "
    "undone. Do not repeat one unless the user asks for it a second time.]\n\n{}"
)
_MOST_LISTED = 50


@dataclass
class Effect:
    """A call that may have changed something, or that a person was asked to approve."""

    call: ev.ToolCall
    turn_id: str
    step: int
    started: bool = False
    asked: bool = False
    result: ev.ToolResult | None = None

    @property
    def stands(self) -> bool:
        """It ran, or still may."""
        return self.started or self.result is None or self.result.status == ev.RESULT_STATUS_PARKED


async def effects_after(thread: Thread, seq: int, kept_turns: Collection[str] = ()) -> list[Effect]:
    """A client's own tools are left out, since it knows what it ran."""
    calls: dict[str, Effect] = {}
    async for event in thread.events(seq):
        dispatch = event.tool_dispatch
        if event.HasField("tool_call") and event.turn_id not in kept_turns:
            calls[event.tool_call.call_id] = Effect(event.tool_call, event.turn_id, event.step)
        elif effect := calls.get(dispatch.call_id):
            effect.started = not (dispatch.read_only or dispatch.client_tool or dispatch.HasField("wait"))
        elif effect := calls.get(event.approval_asked.call_id):
            effect.asked = True
        elif effect := calls.get(event.tool_result.call_id):
            effect.result = event.tool_result
    return [each for each in calls.values() if each.started or each.asked]


def note_of(effects: Sequence[Effect], *, names_only: bool = False) -> str:
    """For the model of the new branch."""
    lines = [each.call.name if names_only else _line(each) for each in effects[-_MOST_LISTED:]]
    return _NOTE.format("\n".join(lines))


def _line(effect: Effect) -> str:
    result = effect.result
    described = {
        "tool": effect.call.name,
        "arguments": clip(effect.call.arguments.decode(errors="replace"), KIB),
        "status": enum_word(ev.ResultStatus, result.status) if result else "unknown",
        "result": clip(result.text, KIB) if result else "",
    }
    return json.dumps(described, ensure_ascii=False)
