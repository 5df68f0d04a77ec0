"""Words a turn as one assistant message, which is all that Chat Completions can carry."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from pilothouse._http.conversation import changes as ch
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.openai.chat.history import ASKING, WAITING
from pilothouse._http.openai.chat.placing import Placed, asks_the_user
from pilothouse._http.openai.chat.request import Completion
from pilothouse._http.openai.errors import turn_error
from pilothouse._http.openai.request import usage_body
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

_RETRACTED = "[Disregard the text above: that attempt failed.]"
_STOPPED = "[The agent was stopped before it had finished.]"
_STANDS = "[Going back does not undo what the agent had already done with: {}.]"
_WAITS = {
    api.ACTION_KIND_APPROVAL: "The call to {} is waiting for approval.",
    api.ACTION_KIND_EXTERNAL: "The call to {} is waiting for its result.",
    api.ACTION_KIND_RECONCILE: "The call to {} may have taken effect, and is waiting for a person to check.",
}
_FINISH_REASONS = {ev.CUT_REASON_LENGTH: "length", ev.CUT_REASON_CONTENT_FILTER: "content_filter"}

Delta = dict[str, Any]


@dataclass
class Outcome:
    finish_reason: str = "stop"
    # An end user is not told.
    usage: dict[str, Any] | None = None
    # Without any that were retracted.
    content: dict[str, str] = field(default_factory=dict)
    reasoning_content: dict[str, str] = field(default_factory=dict)
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def message(self) -> dict[str, Any]:
        content, reasoning = ("\n\n".join(each.values()) for each in (self.content, self.reasoning_content))
        return {
            "role": "assistant",
            "content": content or (None if self.tool_calls or self.refusal else ""),
            "refusal": self.refusal,
            "annotations": [],
            **({"reasoning_content": reasoning} if reasoning else {}),
            **({"tool_calls": self.tool_calls} if self.tool_calls else {}),
        }


class Reply:
    """`outcome` is whole once `deltas` has ended."""

    def __init__(self, thread: Thread, completion: Completion, placed: Placed, *, is_json: bool) -> None:
        """JSON is sent only when it has been accepted, with no other words."""
        self.outcome = Outcome()
        self._thread = thread
        self._completion = completion
        self._placed = placed
        self._is_json = is_json
        # By field, the id of the text that was sent last.
        self._writing: dict[str, str] = {}

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._placed.run.changes()) as changes:
            async for change in changes:
                for delta in await self._end(change) if isinstance(change, ch.Ending) else self._show(change):
                    yield delta

    def _show(self, change: ch.Change) -> list[Delta]:
        """The agent's own calls are left out, since a client would try to run them."""
        match change:
            case ch.TextDelta(name, "reasoning", delta) if name.rpartition(".")[0] not in self._placed.seen:
                return self._write("reasoning_content", name, delta)
            case ch.TextDelta(name, "assistant", delta) if (
                name not in self._placed.seen and not self._is_json
            ):
                return self._write("content", name, delta)
            case ch.Rewritten(name, "assistant", text) if not self._is_json:
                return [*self._retract([name]), *self._write("content", name, text)]
            case ch.Retracted(ids):
                return self._retract(ids)
        return []

    def _write(self, key: str, name: str, text: str) -> list[Delta]:
        deltas = []
        if key == "content" and (stands := self._placed.stands) and not self._is_json:
            self._placed.stands = ()
            deltas = self._write(key, "stands", _STANDS.format(", ".join(dict.fromkeys(stands))))
        texts = self.outcome.content if key == "content" else self.outcome.reasoning_content
        texts[name] = texts.get(name, "") + text
        gap = "" if self._writing.get(key, name) == name else "\n\n"
        self._writing[key] = name
        return [*deltas, {key: gap + text}] if text else deltas

    def _retract(self, ids: Sequence[str]) -> list[Delta]:
        """A stream can take nothing back, so it says so."""
        for name in ids:
            self.outcome.reasoning_content.pop(name, None)
        if not [name for name in ids if self.outcome.content.pop(name, "")]:
            return []
        self._writing["content"] = "retracted"
        return [{"content": f"\n\n{_RETRACTED}"}]

    async def _end(self, ending: ch.Ending) -> list[Delta]:
        if not self._thread.for_end_user:
            self.outcome.usage = usage_body(ending.usage, "prompt", "completion")
        match ending:
            case ch.Failed():
                raise turn_error(ending)
            case ch.Stopped():
                return self._say(_STOPPED)
            case ch.Waiting():
                return self._wait(ending)
        self.outcome.finish_reason = _FINISH_REASONS.get(ending.cut, "stop")
        if not self._is_json:
            return []
        request = api.GetTurnRequest(session_id=self._thread.session_id, turn_id=self._placed.run.turn_id)
        return self._write("content", "answer", (await self._thread.call(request)).turn.answer)

    def _wait(self, waiting: ch.Waiting) -> list[Delta]:
        offered = {tool.name for tool in self._completion.chat.tools}
        # One of the agent's own external tools is for the application to answer, through the API.
        if calls := [each for each in waiting.calls if each.tool in offered]:
            self.outcome.finish_reason = "tool_calls"
            at_once = calls if self._completion.body.parallel_tool_calls else calls[:1]
            self.outcome.tool_calls = [_tool_call(each) for each in at_once]
            return [{"tool_calls": [{"index": i, **each}]} for i, each in enumerate(self.outcome.tool_calls)]
        actions = [*(ask.action for ask in waiting.asks), *waiting.calls, *waiting.others]
        questions = [each for each in actions if asks_the_user(each)]
        if questions:
            return self._say(f"{questions[0].summary}\n\n{ASKING}")
        sentences = dict.fromkeys(_WAITS[each.kind].format(each.tool) for each in actions)
        return self._say(f"[{' '.join([*sentences, WAITING])}]")

    def _say(self, words: str) -> list[Delta]:
        if not self._is_json:
            return self._write("content", "ending", words)
        self.outcome.refusal = words
        return [{"refusal": words}]


def _tool_call(action: api.PendingAction) -> dict[str, Any]:
    function = {"name": action.tool, "arguments": action.arguments.decode(errors="replace").strip() or "{}"}
    return {"id": action.call_id, "type": "function", "function": function}
