"""Folds a stretch of the log into a response and its stream events.

It reads nothing but its arguments, so every replica gives the same events the same numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pilothouse._http.openai.request import usage_body
from pilothouse._http.openai.responses import items
from pilothouse._http.openai.responses.calls import Action, OpenCalls
from pilothouse._http.openai.responses.ids import ResponseId, approval_id, item_id
from pilothouse._http.openai.responses.items import Json
from pilothouse._http.openai.responses.request import Kept
from pilothouse._log.awaits import question_in
from pilothouse._log.events import add_usage, enum_word, payload, usage_in
from pilothouse._log.settings import NEUTRAL, given
from pilothouse.v1 import events_pb2 as ev

Events = Iterator[Json]

# OpenAI's codes are a closed list. `pilothouse.failure` has ours.
_ERROR_CODES = {
    "rate_limit": "rate_limit_exceeded",
    "context_overflow": "invalid_prompt",
    "refusal": "invalid_prompt",
    "rejected": "invalid_prompt",
}
_DECISIONS = (ev.APPROVAL_OUTCOME_ALLOWED, ev.APPROVAL_OUTCOME_DENIED)
_WAITS_FOR = {"approval": "an approval", "result": "its result"}
# A response must have these.
_FIXED: Json = {
    "parallel_tool_calls": True,
    "truncation": "auto",
    "service_tier": "default",
    "top_logprobs": 0,
    **dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key")),
}


@dataclass
class _Text:
    """A message or reasoning that is being streamed."""

    id: str
    index: int
    is_reasoning: bool
    pieces: list[str] = field(default_factory=list)

    @property
    def place(self) -> Json:
        return {"item_id": self.id, "output_index": self.index, "content_index": 0}

    def part(self) -> Json:
        return (items.reasoning_part if self.is_reasoning else items.text_part)("".join(self.pieces))

    def item(self, content: list[Json], status: str) -> Json:
        return (items.reasoning if self.is_reasoning else items.answer)(self.id, content, status)

    def event(self, stage: str, **fields: str) -> Json:
        if self.is_reasoning:
            return {"type": f"response.reasoning_text.{stage}", **self.place, **fields}
        return {"type": f"response.output_text.{stage}", **self.place, **fields, "logprobs": []}


class Output:
    def __init__(self, ref: ResponseId, request: ev.Event, agent: str, *, for_end_user: bool) -> None:
        """`request` is the event at `ref.input_seq`."""
        self.ref = ref
        self.agent = agent
        self.turn_id = request.turn_id
        self.request = request.inbox_spliced.accepted
        self.kept = Kept.of(self.request)
        self.open = OpenCalls()
        self.status = "in_progress"
        self.items: list[Json] = []
        # The seq of the event that ended it.
        self.end_seq = 0
        # The actions that it asks its client to answer, by the id under which the client does.
        self.asked: dict[str, Action] = {}
        # The answers with which it began, as input items.
        self.answers: list[Json] = []
        self.request_ms = request.time.ToMilliseconds()
        self.end_ms: int | None = None
        self._for_end_user = for_end_user
        self._created_at = 0 if ref.continues else request.time.seconds
        self._completed_at: int | None = None
        self._numbered = 0
        self._usage = ev.Usage()
        self._error: Json | None = None
        self._failure = self._cut = ""
        self._waiting: list[Action] | None = None
        self._owed: set[str] | None = None
        self._message: _Text | None = None
        self._reasoning: _Text | None = None
        # Of the first chunk of the answer under way.
        self._answer_seq = 0
        self._has_reasoned = False
        self._typed_answer: tuple[int, str] | None = None
        self._client_tools = {tool.name for tool in self.request.client_tools}

    def apply(self, event: ev.Event) -> list[Json]:
        """Takes the events in order, from the start of the step that `ref.after` is in."""
        if self.end_seq:
            return []
        if event.seq <= self.ref.after:
            self.open.apply(event)
            return []
        sent = [each | {"sequence_number": self._numbered + n} for n, each in enumerate(self._apply(event))]
        self._numbered += len(sent)
        return sent

    def body(self) -> Json:
        output, kept = list(self.items), self.kept
        for text in filter(None, [self._reasoning, self._message]):
            output[text.index] = text.item([text.part()], "in_progress")
        counts_usage = self.end_seq and not self._for_end_user
        return {
            "id": str(self.ref),
            "object": "response",
            "created_at": self._created_at,
            "completed_at": self._completed_at,
            "status": self.status,
            "model": self.agent,
            "output": output,
            "error": self._error,
            "incomplete_details": {"reason": self._cut} if self._cut else None,
            "usage": usage_body({"": self._usage}) if counts_usage else None,
            "background": self.ref.background,
            "store": self.ref.store,
            "previous_response_id": self.ref.previous if self.ref.continues else kept.previous_response_id,
            "conversation": {"id": kept.conversation} if kept.conversation else None,
            "instructions": kept.instructions,
            "metadata": kept.metadata,
            "text": {"format": self._format()},
            "tools": [_tool(tool) for tool in self.request.client_tools],
            "tool_choice": _tool_choice(self.request.client_tools),
            **_settings(self.request.model_settings),
            **_FIXED,
            "pilothouse": {
                "session_id": self.ref.session_id,
                "turn_id": self.turn_id,
                "failure": self._failure or None,
                "waiting": self._waiting is not None,
            },
        }

    def _format(self) -> Json:
        if not self.request.answer_schema or self.kept.format.get("type") == "json_object":
            return {"type": "json_object" if self.request.answer_schema else "text"}
        named = {"type": "json_schema", "name": "answer", "description": None, "strict": True}
        return named | self.kept.format | {"schema": payload(self.request.answer_schema)}

    def _apply(self, event: ev.Event) -> Events:
        if self._owed is None:
            self._owed = {each.request_id for each in self.open.actions if self._is_for_client(each)}
            self._created_at = self._created_at or event.time.seconds
            yield {"type": "response.created", "response": self.body()}
            yield {"type": "response.in_progress", "response": self.body()}
        add_usage(self._usage, usage_in(event))
        if self._owed and self.open.hold:
            self._note_answer(event)
        is_own = event.turn_id == self.turn_id
        match event.WhichOneof("body"):
            case "assistant_chunk":
                self._answer_seq = self._answer_seq or event.seq
                if is_own:
                    yield from self._chunk(event.seq, event.assistant_chunk)
            case "assistant_message" if event.assistant_message.rejection:
                yield from self._end_answer(keep=False)
            case "assistant_message":
                yield from self._whole_answer(event, is_own)
            case "llm_retry" | "run_end" | "step_end":
                yield from self._end_answer(keep=event.step_end.partial, status="incomplete")
            case "tool_result" if made := self.open.calls.get(event.tool_result.call_id):
                yield from self._agent_call(*made, event.tool_result)
            case "approval_asked" if (asked := event.approval_asked).background and self._approves:
                seq, call = self.open.calls[asked.call_id]
                name = approval_id(self.ref.session_id, seq, asked.request_id)
                yield from self._add(items.approval_request(name, self.agent, call))
        self.open.apply(event)
        if is_own and event.HasField("turn_end"):
            yield from self._turn_ended(event)
        elif self.open.hold and event.seq >= self.ref.input_seq and self._may_end_at(event):
            yield from self._turn_held(event, self.open.hold)

    # Text. A client cannot be made to take any back, so that of a failed attempt ends as an empty item.

    def _chunk(self, seq: int, chunk: ev.AssistantChunk) -> Events:
        if chunk.reasoning:
            if not self._reasoning:
                self._reasoning, self._has_reasoned = self._text("rs", seq), True
                yield from self._start(self._reasoning)
            yield _delta(self._reasoning, chunk.reasoning)
        # JSON is sent once it has been found to fit its schema.
        if chunk.text and not self.request.answer_schema:
            yield from self._end_reasoning()
            if not self._message:
                self._message = self._text("msg", self._answer_seq)
                yield from self._start(self._message)
            yield _delta(self._message, chunk.text)

    def _whole_answer(self, event: ev.Event, is_own: bool) -> Events:
        message, seq = event.assistant_message, self._answer_seq or event.seq
        if is_own and not self._has_reasoned:
            thought = "".join(each.text for each in message.reasoning)
            yield from self._chunk(seq, ev.AssistantChunk(reasoning=thought))
        status = "incomplete" if message.cut else "completed"
        streamed = "".join(self._message.pieces) if self._message else ""
        if self._message and message.text.startswith(streamed):
            if rest := message.text[len(streamed) :]:
                yield _delta(self._message, rest)
            yield from self._end_answer(keep=True, status=status)
            return
        yield from self._end_answer(keep=not streamed)
        if self.request.answer_schema:
            self._typed_answer = (seq, message.text) if is_own else None
        elif message.text:
            yield from self._say(event.seq if streamed else seq, message.text, status)

    def _end_answer(self, *, keep: bool, status: str = "completed") -> Events:
        yield from self._end_reasoning()
        text, self._message, self._answer_seq, self._has_reasoned = self._message, None, 0, False
        if text and keep:
            yield from self._end(text, status)
        elif text:
            yield self._done(text.index, text.item([], "incomplete"))

    def _end_reasoning(self) -> Events:
        text, self._reasoning = self._reasoning, None
        if text:
            yield from self._end(text, "completed")

    def _say(self, seq: int, words: str, status: str = "completed", *, suffix: str = "") -> Events:
        text = self._text("msg", seq, suffix)
        yield from self._start(text)
        yield _delta(text, words)
        yield from self._end(text, status)

    def _text(self, kind: str, seq: int, suffix: str = "") -> _Text:
        return _Text(item_id(kind, self.ref.session_id, seq, suffix), len(self.items), kind == "rs")

    def _start(self, text: _Text) -> Events:
        yield self._added(text.item([], "in_progress"))
        yield {"type": "response.content_part.added", **text.place, "part": text.part()}

    def _end(self, text: _Text, status: str) -> Events:
        part = text.part()
        yield text.event("done", text=part["text"])
        yield {"type": "response.content_part.done", **text.place, "part": part}
        yield self._done(text.index, text.item([part], status))

    # Calls.

    @property
    def _approves(self) -> bool:
        return self.ref.approves and not self._for_end_user

    def _is_for_client(self, action: Action) -> bool:
        may_answer = action.for_user or not (self.request.from_user or self._for_end_user)
        if action.kind == "result":
            return may_answer and not action.of_child and action.call.name in self._client_tools
        return may_answer if action.kind == "question" else action.kind == "approval" and self._approves

    def _note_answer(self, event: ev.Event) -> None:
        session_id, decided, result = self.ref.session_id, event.approval_decided, event.tool_result
        for action in self.open.actions:
            if action.request_id == decided.request_id and decided.outcome in _DECISIONS:
                self.answers.append(items.approval_response(session_id, action.seq, decided))
            elif (action.kind, action.call.call_id) == ("result", result.call_id) and not result.source:
                self.answers.append(items.function_output(session_id, action.seq, result))

    def _agent_call(self, seq: int, call: ev.ToolCall, result: ev.ToolResult) -> Events:
        if call.name not in self._client_tools and items.is_shown(call, result):
            name = item_id("mcp", self.ref.session_id, seq)
            yield from self._add(items.agent_call(name, self.agent, call, result))

    def _ask(self, action: Action) -> Events:
        session_id = self.ref.session_id
        if action.kind == "approval":
            name = approval_id(session_id, action.seq, action.request_id)
            yield from self._add(items.approval_request(name, self.agent, action.call))
        elif action.kind == "question":
            name = action.request_id
            question = question_in(action.call.name, action.call.arguments)
            yield from self._say(action.seq, question, suffix=f"q{len(self.asked)}")
        else:
            item, index = items.function_call(session_id, action.seq, action.call), len(self.items)
            name, place = item["call_id"], {"item_id": item["id"], "output_index": index}
            yield self._added(item | {"arguments": "", "status": "in_progress"})
            yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
            yield {
                "type": "response.function_call_arguments.done",
                **place,
                "name": item["name"],
                "arguments": item["arguments"],
            }
            yield self._done(index, item)
        self.asked[name] = action

    def _add(self, item: Json) -> Events:
        yield self._added(item)
        yield self._done(len(self.items) - 1, item)

    def _added(self, item: Json) -> Json:
        self.items.append(item)
        return {"type": "response.output_item.added", "output_index": len(self.items) - 1, "item": item}

    def _done(self, index: int, item: Json) -> Json:
        self.items[index] = item
        return {"type": "response.output_item.done", "output_index": index, "item": item}

    # The end.

    def _may_end_at(self, event: ev.Event) -> bool:
        """While a turn is held. An answer to one of several actions leaves it held, with no new hold."""
        if event.HasField("turn_hold") or event.seq == self.ref.input_seq:
            return True
        is_answer = (
            event.HasField("child_report")
            or (event.HasField("tool_result") and not event.tool_result.source)
            or event.approval_decided.outcome in _DECISIONS
        )
        waiting = {each.request_id for each in self.open.actions} if is_answer else set()
        return bool(waiting) and waiting.isdisjoint(self._owed or ())

    def _turn_ended(self, event: ev.Event) -> Events:
        end = event.turn_end
        if end.status == ev.TURN_STATUS_REJECTED:
            yield self._fail(event, "rejected", f"the input was rejected{end.reason and ': '}{end.reason}")
        elif end.status == ev.TURN_STATUS_CANCELLED:
            yield self._finish(event, "cancelled")
        else:
            if end.answer_cut:
                by_filter = end.answer_cut == ev.CUT_REASON_CONTENT_FILTER
                self._cut = "content_filter" if by_filter else "max_output_tokens"
            status = "incomplete" if self._cut else "completed"
            if self._typed_answer:
                yield from self._say(*self._typed_answer, status)
            yield self._finish(event, status)

    def _turn_held(self, event: ev.Event, hold: ev.TurnHold) -> Events:
        actions = self.open.actions
        if hold.status == ev.TURN_STATUS_FAILED:
            kind = enum_word(ev.FailureKind, hold.failure.kind)
            yield self._fail(event, kind, hold.failure.message or "the turn failed")
        elif hold.source == ev.STOP_SOURCE_RESTORE:
            words = hold.reason or "the conversation is paused until the application has looked at it"
            yield self._fail(event, "restored", words)
        elif hold.status == ev.TURN_STATUS_INTERRUPTED:
            yield self._finish(event, "cancelled")
        elif own := [each for each in actions if self._is_for_client(each)]:
            for action in own:
                yield from self._ask(action)
            yield self._finish(event, "completed")
        # A background response outlasts the wait.
        elif not self.ref.background:
            self._waiting = actions
            if not self.request.answer_schema:
                yield from self._say(event.seq, _waiting_words(actions), suffix="w")
            yield self._finish(event, "incomplete" if self.request.answer_schema else "completed")

    def _fail(self, event: ev.Event, kind: str, message: str) -> Json:
        self._failure = kind
        self._error = {"code": _ERROR_CODES.get(kind, "server_error"), "message": message}
        return self._finish(event, "failed")

    def _finish(self, event: ev.Event, status: str) -> Json:
        self.status, self.end_seq, self.end_ms = status, event.seq, event.time.ToMilliseconds()
        self._completed_at = event.time.seconds if status == "completed" else None
        # The API has no event for a response that was cancelled.
        kind = "incomplete" if status == "cancelled" else status
        return {"type": f"response.{kind}", "response": self.body()}


def _delta(text: _Text, piece: str) -> Json:
    text.pieces.append(piece)
    return text.event("delta", delta=piece)


def _settings(settings: ev.ModelSettings) -> Json:
    """As the request gave them, or else OpenAI's defaults. The agent's own are not shown."""
    asked = given(settings)
    effort = settings.reasoning_effort
    return {name: asked.get(name, neutral) for name, neutral in NEUTRAL.items()} | {
        "max_output_tokens": asked.get("max_tokens"),
        "reasoning": {"effort": effort, "summary": None} if effort else None,
    }


def _tool_choice(tools: Sequence[ev.ToolSchema]) -> str | Json:
    forced = [tool.name for tool in tools if tool.forced]
    if not forced:
        return "auto"
    return "required" if len(forced) == len(tools) else {"type": "function", "name": forced[0]}


def _tool(tool: ev.ToolSchema) -> Json:
    """A user token sees only the name."""
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description or None,
        "parameters": payload(tool.parameters) or None,
        "strict": True,
    }


def _waiting_words(actions: Iterable[Action]) -> str:
    waits = (f"{each.call.name} waits for {_WAITS_FOR.get(each.kind, 'a person')}" for each in actions)
    return f"[{'; '.join(dict.fromkeys(waits)) or 'This waits for a person'}. Ask again for the outcome.]"
