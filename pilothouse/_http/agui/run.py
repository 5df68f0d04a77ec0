"""The AG-UI endpoint. It streams the changes of a run as AG-UI events."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from typing import assert_never

from ag_ui import core as ag
from starlette.requests import Request
from starlette.responses import Response

from pilothouse._http.agui.request import interrupt_for, parse
from pilothouse._http.conversation import changes as ch
from pilothouse._http.conversation.messages import read_request
from pilothouse._http.conversation.run import Run
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.grpc_client import GrpcClient
from pilothouse._http.routes import API, Handlers
from pilothouse._http.streams import Batches, EventStream, Item
from pilothouse._log.events import enum_word
from pilothouse.config import Config
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

Events = Iterator[ag.BaseEvent]

_RETRY_ADVICE = "send the same request again to go on from here"
# These are HTTP statuses, as on every other route, and not events of the run.
_HTTP_REFUSALS = (
    errors_pb2.REFUSAL_REASON_BAD_KEY,
    errors_pb2.REFUSAL_REASON_FORBIDDEN,
    errors_pb2.REFUSAL_REASON_RATE_LIMITED,
)
_WRITTEN: dict[ch.Writer, type[ag.UserMessage | ag.AssistantMessage | ag.ReasoningMessage]] = {
    "user": ag.UserMessage,
    "assistant": ag.AssistantMessage,
    "reasoning": ag.ReasoningMessage,
}


def routes(client: GrpcClient, config: Config) -> Handlers:
    return {f"{API}/ag-ui": {"POST": functools.partial(_run_agent, client, config)}}


async def _run_agent(client: GrpcClient, config: Config, request: Request) -> Response:
    key, (given, chat) = await read_request(client, config, request, parse)
    thread, agent = Thread(client, key), request.query_params.get("agent", "")
    run = Run(thread, chat)
    try:
        if await thread.open(given.thread_id, agent, create=chat.message is not None):
            await run.store()
    except Refused as refused:
        if refused.reason in _HTTP_REFUSALS:
            raise
        return EventStream(_items(given, refused), config.http)
    return EventStream(_items(given, run), config.http)


async def _items(request: ag.RunAgentInput, run: Run | Refused) -> Batches:
    started = ag.RunStartedEvent(
        thread_id=request.thread_id,
        run_id=request.run_id,
        parent_run_id=request.parent_run_id,
        protocol_version=ag.PROTOCOL_VERSION,
    )
    yield [_item(started)]
    if isinstance(run, Refused):
        yield [_item(_error(run))]
        return
    translator = _Translator(request)
    try:
        async with aclosing(run.changes()) as changes:
            async for change in changes:
                yield [_item(event) for event in translator.events(change)]
    except Refused as refused:
        yield [_item(_error(refused))]


def _item(event: ag.BaseEvent) -> Item:
    return Item(event.model_dump(mode="json", by_alias=True))


class _Translator:
    """It keeps a copy of the client's messages, since only a snapshot of them all can take any text back."""

    def __init__(self, request: ag.RunAgentInput) -> None:
        self._request = request
        self._messages = {message.id: message.model_copy() for message in request.messages}
        held = request.messages
        self._calls = {each.tool_call_id for each in held if isinstance(each, ag.ToolMessage)} | {
            call.id
            for each in held
            if isinstance(each, ag.AssistantMessage)
            for call in each.tool_calls or ()
        }

    def events(self, change: ch.Change) -> Events:
        match change:
            case ch.TextStart(name, "reasoning"):
                yield ag.ReasoningStartEvent(message_id=name)
                yield ag.ReasoningMessageStartEvent(message_id=name, role="reasoning")
            case ch.TextStart():
                yield ag.TextMessageStartEvent(
                    message_id=change.id, role="user" if change.role == "user" else "assistant"
                )
            case ch.TextDelta(name, role, delta):
                message = self._written(name, role)
                message.content = (message.content if isinstance(message.content, str) else "") + delta
                kind = ag.ReasoningMessageContentEvent if role == "reasoning" else ag.TextMessageContentEvent
                yield kind(message_id=name, delta=delta)
            case ch.TextEnd(name, "reasoning"):
                yield ag.ReasoningMessageEndEvent(message_id=name)
                yield ag.ReasoningEndEvent(message_id=name)
            case ch.TextEnd():
                yield ag.TextMessageEndEvent(message_id=change.id)
            case ch.Rewritten(name, role, text):
                self._written(name, role).content = text
                yield self._snapshot()
            case ch.Retracted(ids):
                self._retract(ids)
                yield self._snapshot()
            case ch.Call():
                yield from self._call(change)
            case ch.Result(call_id, text, status):
                name, metadata = f"{call_id}.result", {"status": status}
                self._messages[name] = ag.ToolMessage(
                    id=name, tool_call_id=call_id, content=text, metadata=metadata
                )
                yield ag.ToolCallResultEvent(
                    message_id=name, tool_call_id=call_id, content=text, role="tool", metadata=metadata
                )
            case ch.Sleep(call_id, wake_time):
                yield ag.CustomEvent(
                    name="pilothouse.timer", value={"toolCallId": call_id, "wakeTime": wake_time}
                )
            case ch.Triggered():
                yield ag.CustomEvent(name="pilothouse.trigger", value=change.facts)
            case ch.ModelWait():
                yield ag.CustomEvent(name="pilothouse.modelWait", value=change.facts)
            case ch.Completed() | ch.Stopped() | ch.Failed() | ch.Waiting():
                if isinstance(change, ch.Waiting) and change.others:
                    yield _waiting_event(change.others)
                last = self._last_event(change)
                last.usage = [_usage(model, used) for model, used in change.usage.items()] or None
                yield last
            case _:
                assert_never(change)

    def _written(
        self, name: str, role: ch.Writer
    ) -> ag.UserMessage | ag.AssistantMessage | ag.ReasoningMessage:
        message = self._messages.get(name)
        if not (
            isinstance(message, ag.UserMessage | ag.AssistantMessage | ag.ReasoningMessage)
            and message.role == role
        ):
            message = self._messages[name] = _WRITTEN[role](id=name, content="")
        return message

    def _retract(self, ids: Sequence[str]) -> None:
        removed = [self._messages.pop(each) for each in ids if each in self._messages]
        if not any(each.role == "reasoning" for each in self._messages.values()):
            # A client keeps all of its reasoning when a snapshot has none.
            for each in removed:
                if each.role == "reasoning":
                    self._messages[each.id] = ag.ReasoningMessage(id=each.id, content="")

    def _snapshot(self) -> ag.MessagesSnapshotEvent:
        return ag.MessagesSnapshotEvent(messages=[each.model_copy() for each in self._messages.values()])

    def _call(self, call: ch.Call) -> Events:
        """A client that has the call already keeps one copy."""
        if call.id not in self._calls:
            parent = self._messages.setdefault(call.message_id, ag.AssistantMessage(id=call.message_id))
            if isinstance(parent, ag.AssistantMessage):
                function = ag.FunctionCall(name=call.name, arguments=call.arguments)
                parent.tool_calls = [*(parent.tool_calls or ()), ag.ToolCall(id=call.id, function=function)]
        yield ag.ToolCallStartEvent(
            tool_call_id=call.id, tool_call_name=call.name, parent_message_id=call.message_id
        )
        yield ag.ToolCallArgsEvent(tool_call_id=call.id, delta=call.arguments)
        yield ag.ToolCallEndEvent(tool_call_id=call.id)

    def _last_event(self, ending: ch.Ending) -> ag.RunFinishedEvent | ag.RunErrorEvent:
        if isinstance(ending, ch.Failed):
            return ag.RunErrorEvent(code=ending.code, message=ending.message)
        outcome: ag.RunFinishedOutcome = ag.RunFinishedSuccessOutcome()
        if isinstance(ending, ch.Stopped):
            outcome = ag.RunFinishedCancelledOutcome()
        elif isinstance(ending, ch.Waiting) and ending.asks:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=[interrupt_for(ask) for ask in ending.asks])
        elif isinstance(ending, ch.Waiting) and ending.calls:
            outcome = ag.RunFinishedSuccessOutcome(
                pending_tool_call_ids=[each.call_id for each in ending.calls]
            )
        request = self._request
        finished = ag.RunFinishedEvent(thread_id=request.thread_id, run_id=request.run_id, outcome=outcome)
        if isinstance(ending, ch.Completed) and ending.cut:
            finished.metadata = {"answerCut": enum_word(ev.CutReason, ending.cut)}
        return finished


def _waiting_event(actions: Sequence[api.PendingAction]) -> ag.CustomEvent:
    """Not an interrupt, which a client must answer or cancel before it can send another message."""
    value = [{"kind": enum_word(api.ActionKind, each.kind), "tool": each.tool} for each in actions]
    return ag.CustomEvent(name="pilothouse.waiting", value=value)


def _error(refused: Refused) -> ag.RunErrorEvent:
    message = f"{refused.message}; {_RETRY_ADVICE}" if refused.retryable else str(refused)
    return ag.RunErrorEvent(code=errors_pb2.RefusalReason.Name(refused.reason), message=message)


def _usage(model: str, used: ev.Usage) -> ag.TokenUsage:
    return ag.TokenUsage(
        model=model or None,
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        total_tokens=used.input_tokens + used.output_tokens,
        reasoning_tokens=used.reasoning_tokens or None,
        cached_input_tokens=used.cached_tokens or None,
        cache_write_input_tokens=used.cache_write_tokens or None,
    )
