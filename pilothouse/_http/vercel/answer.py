"""An assistant's message, as the chunks that make it and as the parts that the client then has.

The SDK sends a request by itself whenever the calls of a message's last step look answered, and only then.
So the state that each call is left in decides whether a chat goes on, hangs or loops.
"""

from collections.abc import Iterator, Sequence
from typing import Any, assert_never

from pilothouse._http.conversation import changes as ch
from pilothouse._http.conversation.stored import AGAIN_NOTE
from pilothouse._http.conversation.view import REASONING
from pilothouse._http.vercel.request import ANSWERED, PROVIDER, Approval, UiMessage, UiPart
from pilothouse._log.events import enum_word, payload
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

Chunk = dict[str, Any]
Chunks = Iterator[Chunk]

RETRACTION = "\n\n[The text above was withdrawn, and the answer starts again.]\n\n"
_TEXTS = ("text", "reasoning")
_CUTS = {ev.CUT_REASON_LENGTH: "length", ev.CUT_REASON_CONTENT_FILTER: "content-filter"}


class Answer:
    """It is one turn's, and has the turn's id."""

    def __init__(
        self,
        turn: api.Turn,
        *,
        may_approve: bool,
        may_reset: bool = False,
        held: Sequence[UiMessage] = (),
        continued: UiMessage | None = None,
    ) -> None:
        """`held` are the client's messages. With `may_reset`, it knows the chunk that takes a step back."""
        self._id = turn.turn_id
        self._may_approve, self._may_reset = may_approve, may_reset
        self._metadata: dict[str, Any] = {
            "sessionId": turn.session_id,
            "turnId": turn.turn_id,
            "inputSeq": turn.input_seq,
            "status": "running",
            "cursor": max(turn.input_seq - 1, 0),
        }
        self._parts = list(continued.parts) if continued else []
        self._calls = {part.tool_call_id: part for part in self._parts if part.tool_call_id}
        self._data = {part.id: part for part in self._parts if part.type.startswith("data-")}
        # A stream can change only one message.
        self._elsewhere = {
            part.tool_call_id or part.origin.id or part.id
            for each in held
            if each is not continued
            for part in each.parts
        }
        steps = [index for index, part in enumerate(self._parts) if part.type == "step-start"]
        self._step_start = steps[-1] + 1 if steps else None
        self._step_id = next((_step_of(part.origin.id) for part in self._step if part.origin.id), "")

    def start(self) -> Chunk:
        return {"type": "start", "messageId": self._id, "messageMetadata": dict(self._metadata)}

    def as_message(self) -> dict[str, Any]:
        parts = [part.model_dump(by_alias=True, exclude_unset=True) for part in self._parts]
        return {"id": self._id, "role": "assistant", "metadata": self._metadata, "parts": parts}

    def chunks(self, change: ch.Change) -> Chunks:
        match change:
            case (
                ch.TextStart(name)
                | ch.TextDelta(name)
                | ch.TextEnd(name)
                | ch.Rewritten(name)
                | ch.Triggered(name)
                | ch.Call(name)
                | ch.Result(name)
                | ch.Sleep(name)
            ) if name in self._elsewhere:
                pass
            case ch.TextDelta(name, "user", text) if not text.startswith(AGAIN_NOTE):
                yield from self._set_data("message", name, {"text": text})
            case (
                ch.TextStart(_, "user")
                | ch.TextDelta(_, "user")
                | ch.TextEnd(_, "user")
                | ch.Rewritten(_, "user")
            ):
                pass
            case ch.TextStart(name, role):
                if _step_of(name) != self._step_id:
                    self._step_id = _step_of(name)
                    yield from self._new_step()
                yield self._start_text(_kind_of(role), id=name)
            case ch.TextDelta(delta=delta):
                yield self._add_text(delta)
            case ch.TextEnd():
                yield self._end_text()
            case ch.Rewritten(name, role, text):
                yield from self._take_back([name])
                yield from self._whole_text(_kind_of(role), text, id=name)
            case ch.Retracted(ids):
                yield from self._take_back(ids)
            case ch.Call():
                # Whether the page must run it is known once the turn waits.
                if change.id not in self._calls:
                    yield from self._new_step() if self._step_start is None else ()
                    yield self._show_call(change.id, change.name, payload(change.arguments.encode()))
            case ch.Result():
                if part := self._calls.get(change.call_id):
                    yield self._show_result(part, change)
            case ch.Sleep(call_id, wake_time):
                yield _transient("sleep", {"toolCallId": call_id, "wakeTime": wake_time})
            case ch.Triggered():
                yield from self._set_data("trigger", change.id, change.facts)
            case ch.ModelWait():
                yield _transient("modelWait", change.facts)
            case ch.Completed() | ch.Stopped() | ch.Failed() | ch.Waiting():
                yield from self._end(change)
            case _:
                assert_never(change)

    # Steps and text. A step begins with its text, so one that has only calls joins the step before it.

    @property
    def _step(self) -> list[UiPart]:
        return [] if self._step_start is None else self._parts[self._step_start :]

    def _new_step(self) -> Chunks:
        if self._step_start == len(self._parts):
            return
        if self._step_start is not None:
            yield {"type": "finish-step"}
        self._parts.append(UiPart(type="step-start"))
        self._step_start = len(self._parts)
        yield {"type": "start-step"}

    def _start_text(self, kind: str, **origin: Any) -> Chunk:
        metadata = {PROVIDER: origin}
        self._parts.append(
            UiPart.model_validate(
                {"type": kind, "text": "", "state": "streaming", "providerMetadata": metadata}
            )
        )
        return self._text_chunk("start", providerMetadata=metadata)

    def _add_text(self, delta: str) -> Chunk:
        self._parts[-1].text = (self._parts[-1].text or "") + delta
        return self._text_chunk("delta", delta=delta)

    def _end_text(self) -> Chunk:
        self._parts[-1].state = "done"
        return self._text_chunk("end")

    def _text_chunk(self, stage: str, **fields: Any) -> Chunk:
        """The open text is always the last part."""
        part = self._parts[-1]
        return {"type": f"{part.type}-{stage}", "id": part.origin.id or "retraction", **fields}

    def _whole_text(self, kind: str, text: str, **origin: Any) -> Chunks:
        yield self._start_text(kind, **origin)
        yield self._add_text(text)
        yield self._end_text()

    def _take_back(self, ids: Sequence[str]) -> Chunks:
        void = [part for part in self._parts if part.type in _TEXTS and part.origin.id in ids]
        step = self._step
        is_only_text = all(part.type in _TEXTS and part.origin.id for part in step)
        if void and self._may_reset and is_only_text and all(part in step for part in void):
            del self._parts[self._step_start :]
            yield {"type": "reset-step"}
            for part in step:
                if part not in void:
                    yield from self._whole_text(part.type, part.text or "", id=part.origin.id)
        elif void:
            kind = "text" if any(part.type == "text" for part in void) else "reasoning"
            yield from self._whole_text(kind, RETRACTION, retracts=list(ids))

    def _set_data(self, kind: str, name: str, data: object) -> Chunks:
        """A part with the same id is replaced."""
        if name not in self._data:
            self._data[name] = UiPart(type=f"data-{kind}", id=name)
            self._parts.append(self._data[name])
        if self._data[name].data != data:
            self._data[name].data = data
            yield {"type": f"data-{kind}", "id": name, "data": data}

    # Calls. One that is marked as run by the provider is none of the page's business.

    def _show_call(
        self, call_id: str, tool: str, arguments: object, *, for_page: bool = False, of_subagent: bool = False
    ) -> Chunk:
        origin = {"ofSubagent": of_subagent}
        if call_id not in self._calls:
            self._calls[call_id] = UiPart.model_validate(
                {"type": f"tool-{tool}", "toolCallId": call_id, "callProviderMetadata": {PROVIDER: origin}}
            )
            self._parts.append(self._calls[call_id])
        part = self._calls[call_id]
        part.state, part.input, part.provider_executed = "input-available", arguments, not for_page
        return {
            "type": "tool-input-available",
            "toolCallId": call_id,
            "toolName": tool,
            "input": arguments,
            "providerExecuted": not for_page,
            "providerMetadata": {PROVIDER: origin},
        }

    def _show_result(self, part: UiPart, result: ch.Result) -> Chunk:
        if result.status == "denied":
            return self._deny(part)
        if result.status == "parked":
            return self._set_output(part, {"status": "parked"})
        if result.status != "ok":
            return self._set_error(part, result.text)
        value = payload(result.text.encode())
        return self._set_output(part, value if isinstance(value, dict | list) else result.text)

    def _set_output(self, part: UiPart, output: object) -> Chunk:
        part.state, part.output, part.provider_executed = "output-available", output, True
        return _about(part, "tool-output-available", output=output, providerExecuted=True)

    def _set_error(self, part: UiPart, text: str) -> Chunk:
        part.state, part.error_text, part.provider_executed = "output-error", text, True
        return _about(part, "tool-output-error", errorText=text, providerExecuted=True)

    def _deny(self, part: UiPart) -> Chunk:
        part.state = "output-denied"
        # The SDK's types give every denied call an approval.
        part.approval = Approval(
            id=part.approval.id if part.approval else part.tool_call_id or "", approved=False
        )
        return _about(part, "tool-output-denied")

    # The end of a stream

    def _end(self, ending: ch.Ending) -> Chunks:
        waiting = ending if isinstance(ending, ch.Waiting) else ch.Waiting()
        own = [each for each in waiting.own if self._can_answer(each)]
        others = [*waiting.others, *(each for each in waiting.own if not self._can_answer(each))]
        yield from self._settle_calls(own)
        yield from self._ask([each for each in own if each.call_id not in self._elsewhere])
        if others or "waiting" in self._data:
            waits = [{"kind": enum_word(api.ActionKind, each.kind), "tool": each.tool} for each in others]
            yield from self._set_data("waiting", "waiting", waits)
        if self._step_start is not None:
            yield {"type": "finish-step"}
        self._metadata |= {"status": type(ending).__name__.lower(), "cursor": ending.seq}
        if ending.end and (used := ending.end.usage).ListFields():
            self._metadata["usage"] = {"inputTokens": used.input_tokens, "outputTokens": used.output_tokens}
        yield {"type": "message-metadata", "messageMetadata": dict(self._metadata)}

    def _can_answer(self, action: api.PendingAction) -> bool:
        is_approval = action.kind == api.ACTION_KIND_APPROVAL
        return action.kind == api.ACTION_KIND_EXTERNAL or (is_approval and self._may_approve)

    def _settle_calls(self, own: Sequence[api.PendingAction]) -> Chunks:
        """Marks the client's answers as taken. Otherwise it would send them again at once, and for ever."""
        pending = {each.call_id for each in own}
        still_asks = any(each.kind == api.ACTION_KIND_APPROVAL for each in own)
        in_step = {part.tool_call_id for part in self._step}
        for call_id, part in self._calls.items():
            if call_id in pending or (part.state in ANSWERED and part.provider_executed):
                continue
            if part.state == "output-available":
                yield self._set_output(part, part.output)
            elif part.state == "output-error":
                yield self._set_error(part, part.error)
            elif part.approval and part.approval.approved is False:
                yield self._deny(part)
            elif part.origin.of_subagent:
                yield self._set_output(part, {"status": "answered"})
            elif still_asks and part.state == "approval-responded":
                # In any other state, it would keep the next answer from being sent.
                pass
            elif call_id in in_step and (part.state, part.provider_executed) != ("input-available", True):
                yield self._show_call(call_id, part.tool, part.input)

    def _ask(self, actions: Sequence[api.PendingAction]) -> Chunks:
        pending = {each.call_id for each in actions}
        step = [part for part in self._step if part.tool_call_id]
        # A call that is still at work, such as a subagent's, would keep its step from looking answered.
        is_busy = any(part.state == "input-available" for part in step)
        if (
            actions
            and not any(part.tool_call_id in pending for part in step)
            and (is_busy or self._step_start is None)
        ):
            yield from self._new_step()
        for action in actions:
            part, is_approval = self._calls.get(action.call_id), action.kind == api.ACTION_KIND_APPROVAL
            if is_approval and part and part.approval and part.approval.id == action.request_id:
                continue
            # The page would run its tool again.
            if not is_approval and part and not part.provider_executed:
                continue
            yield self._show_call(
                action.call_id,
                action.tool,
                payload(action.arguments or b"{}"),
                for_page=not is_approval,
                of_subagent=action.session_id not in ("", self._metadata["sessionId"]),
            )
            if is_approval:
                part = self._calls[action.call_id]
                part.state, part.approval = "approval-requested", Approval(id=action.request_id)
                yield _about(part, "tool-approval-request", approvalId=action.request_id)


def last_chunks(ending: ch.Ending) -> Chunks:
    match ending:
        case ch.Failed():
            yield {"type": "error", "errorText": ending.message}
        case ch.Completed():
            yield {"type": "finish", "finishReason": _CUTS.get(ending.cut, "stop")}
        case ch.Waiting():
            yield {"type": "finish", "finishReason": "tool-calls"}
        case ch.Stopped():
            yield {"type": "finish", "finishReason": "other"}
        case _:
            assert_never(ending)


def _about(part: UiPart, kind: str, **fields: Any) -> Chunk:
    return {"type": kind, "toolCallId": part.tool_call_id, **fields}


def _transient(kind: str, data: object) -> Chunk:
    return {"type": f"data-{kind}", "data": data, "transient": True}


def _kind_of(role: ch.Writer) -> str:
    return "reasoning" if role == "reasoning" else "text"


def _step_of(text_id: str) -> str:
    return text_id.removesuffix(REASONING)
