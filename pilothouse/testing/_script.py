"""The scripted model: what a test can have it do, and the provider that does it."""

import asyncio
import inspect
import json
import math
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pilothouse._common.clock import now_ms
from pilothouse._common.ids import mint
from pilothouse._common.text import clip
from pilothouse._server.telemetry.ids import current_ids
from pilothouse.config import ModelConfig
from pilothouse.model import AssistantReply, ModelRequest, ToolReply
from pilothouse.provider import Completion, ModelFailure, Provider, StreamItem
from pilothouse.testing._failures import HarnessError, suggestion
from pilothouse.tools._json import to_json_data
from pilothouse.v1 import events_pb2 as ev

# The script of any agent that has none of its own.
ANY_AGENT = ""
_FAILURE_KINDS = [
    *("server", "rate_limit", "timeout", "transport", "truncated", "empty"),
    *("auth", "quota", "refusal", "invalid_request", "context_overflow"),
]
# A commit with one of these records how the session's latest request came out.
_OUTCOMES = {"assistant_message", "llm_retry", "llm_answer", "compaction_end", "turn_hold", "turn_end"}


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: str

    def __repr__(self) -> str:
        return f"call({self.name!r}, {self.arguments})"


@dataclass(frozen=True)
class _Reply:
    parts: Sequence[str | _Call]
    reasoning: str = ""
    usage: ev.Usage | None = None

    def __repr__(self) -> str:
        return ", ".join(map(repr, self.parts))


@dataclass(frozen=True)
class _Outage:
    seconds: float
    until_ms: int | None = None

    def __repr__(self) -> str:
        return f"outage({self.seconds:g})"


@dataclass(frozen=True)
class _Hold:
    then: object

    def __repr__(self) -> str:
        return f"hold({self.then!r})"


@dataclass(frozen=True)
class _Always:
    entry: object


def call(tool: str, arguments: Mapping[str, object] | str | None = None, /, **keywords: object) -> object:
    """A reply that calls a tool. Give its arguments as keywords or a dict, or as text, valid JSON or not."""
    name = getattr(tool, "name", None) or getattr(tool, "__name__", tool)
    if not isinstance(name, str):
        raise TypeError(f'{tool!r:.80} does not name a tool; write call("refund", amount=20)')
    if isinstance(arguments, str):
        if keywords:
            raise TypeError("the arguments are given both as text and as keywords; give one of them")
        return _Call(name, arguments)
    return _Call(name, _json({**(arguments or {}), **keywords}))


def reply(*parts: object, reasoning: str = "", input_tokens: int = 0, output_tokens: int = 0) -> object:
    """A reply of several parts. Each text is streamed as one chunk, and the calls are made in one step.

    Tokens that are not given are estimated from the size of the text. The cost follows the model's `price`.
    """
    counted = ev.Usage(input_tokens=input_tokens, output_tokens=output_tokens)
    return _Reply([_part(each) for each in parts], reasoning, counted if counted.ByteSize() else None)


def failure(kind: str = "server", message: str = "", *, retry_after: float | None = None) -> ModelFailure:
    """One request fails, and the runtime retries, falls back, waits or fails the turn as it would.

    `kind` is `server`, `rate_limit`, `timeout`, `transport`, `truncated`, `empty`, `auth`, `quota`,
    `refusal`, `invalid_request` or `context_overflow`.
    """
    if kind not in _FAILURE_KINDS:
        raise ValueError(f"{kind!r} is not a kind of failure; {suggestion(kind, _FAILURE_KINDS)}")
    number = ev.FailureKind.Value(f"FAILURE_KIND_{kind.upper()}")
    return ModelFailure(number, message or f"a scripted failure ({kind})", retry_after)


def outage(seconds: float) -> object:
    """Every request fails, from the first that meets this until the clock has moved on by `seconds`."""
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ValueError(f"an outage of {seconds!r} seconds makes no sense; give a number above 0")
    return _Outage(seconds)


def hold(then: object) -> object:
    """The request stays open until `release`, so that the test can steer, interrupt or crash meanwhile."""
    return _Hold(_entry(then))


def always(entry: object) -> object:
    """Answers every further request with this reply or function. It may be left unused."""
    return _Always(_entry(entry))


def _json(value: object) -> str:
    return json.dumps(to_json_data(value), ensure_ascii=False)


def _part(given: object) -> str | _Call:
    if isinstance(given, str | _Call):
        return given
    if (
        given is None
        or isinstance(given, _Reply | _Outage | _Hold | _Always | ModelFailure)
        or callable(given)
    ):
        raise TypeError(f"{given!r:.80} cannot be part of a reply; give text, a call(...) or a JSON value")
    return _json(given)


def _entry(given: object) -> object:
    if isinstance(given, _Reply | _Outage | _Hold | _Always | ModelFailure) or callable(given):
        return given
    if isinstance(given, list | tuple) and any(isinstance(each, _Call) for each in given):
        return reply(*given)
    return reply(given)


@dataclass
class Script:
    """It outlives crashes. A reply that a crash kept from the log is given again."""

    # Takes a session's id.
    agent_of: Callable[[str], str]
    fail: Callable[[BaseException], None]
    on_hold: Callable[[], None]
    requests: list[ModelRequest] = field(default_factory=list)
    # By session, the requests that wait for `release`.
    held: dict[str, asyncio.Event] = field(default_factory=dict)
    _entries: dict[str, deque[object]] = field(default_factory=lambda: defaultdict(deque))
    # By session, the entry that it took last, until the log has the outcome, and the queue that it was in.
    _unlogged: dict[str, tuple[deque[object], object]] = field(default_factory=dict)

    def add(self, agent: str, entries: Iterable[object]) -> None:
        queue = self._entries[agent]
        for entry in [_entry(each) for each in entries]:
            if queue and isinstance(queue[-1], _Always):
                raise ValueError(f"{entry!r:.80} comes after always(...), so it would never be used")
            queue.append(entry)

    def on_commit(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            if event.WhichOneof("body") in _OUTCOMES:
                self._unlogged.pop(event.session_id, None)

    def on_crash(self) -> None:
        for queue, entry in reversed(self._unlogged.values()):
            queue.appendleft(entry)
        self._unlogged.clear()
        self.held.clear()

    def unused(self) -> list[str]:
        left = [
            f"{entry!r:.200}" + (f" (for {agent})" if agent else "")
            for agent, entries in self._entries.items()
            for entry in entries
            if not (isinstance(entry, _Always) or (isinstance(entry, _Outage) and entry.until_ms))
        ]
        return left + ["a hold(...) that was not released"] * len(self.held)

    async def answer(self, request: ModelRequest) -> _Reply | ModelFailure:
        request = replace(request, messages=list(request.messages))
        self.requests.append(request)
        session_id = current_ids().session_id
        try:
            entry = self._take(session_id, request)
            while not isinstance(entry, _Reply | ModelFailure):
                entry = await self._resolve(entry, session_id, request)
        except Exception as error:
            self.fail(error)
            return ModelFailure(ev.FAILURE_KIND_INVALID_REQUEST, "the script has no reply", retryable=False)
        return entry

    def _take(self, session_id: str, request: ModelRequest) -> object:
        agent = self.agent_of(session_id)
        queue = self._entries[agent if agent in self._entries else ANY_AGENT]
        while queue and isinstance(down := queue[0], _Outage):
            until_ms = down.until_ms or now_ms() + round(down.seconds * 1000)
            if now_ms() < until_ms:
                queue[0] = replace(down, until_ms=until_ms)
                return ModelFailure(ev.FAILURE_KIND_SERVER, "a scripted outage", is_outage=True)
            queue.popleft()
        if not queue:
            raise HarnessError(
                f"The script ran out: {agent} made model request {len(self.requests)}, after "
                f"{_last_message(request)}, and no reply is left for it. Add one to the script."
            )
        if isinstance(queue[0], _Always):
            return queue[0].entry
        self._unlogged.pop(session_id, None)
        self._unlogged[session_id] = (queue, queue[0])
        return queue.popleft()

    async def _resolve(self, entry: Any, session_id: str, request: ModelRequest) -> object:
        if isinstance(entry, _Hold):
            released = self.held[session_id] = asyncio.Event()
            self.on_hold()
            try:
                await released.wait()
            finally:
                self.held.pop(session_id, None)
            if taken := self._unlogged.get(session_id):
                # A crash from here on must not hold it a second time.
                self._unlogged[session_id] = (taken[0], entry.then)
            return entry.then
        if not callable(entry):
            raise TypeError("outage(...) and always(...) go directly in the script; here, use failure(...)")
        made = entry(request)
        return _entry(await made if inspect.isawaitable(made) else made)


def _last_message(request: ModelRequest) -> str:
    match request.messages[-1] if request.messages else None:
        case None:
            return "no message"
        case ToolReply(result):
            return f"the tool result {clip(result.text, 200)!r}"
        case AssistantReply(text):
            return f"its own reply {clip(text, 200)!r}"
        case message:
            return f"the message {clip(message.text, 200)!r}"


class ScriptedModel(Provider):
    """Stands in for one configured model, and keeps its name, price, window, retries and fallback."""

    def __init__(self, config: ModelConfig, script: Script) -> None:
        super().__init__(config)
        self._script = script

    async def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        answer = await self._script.answer(request)
        if isinstance(answer, ModelFailure):
            yield answer
            return
        texts = [part for part in answer.parts if isinstance(part, str)]
        message = ev.AssistantMessage(text="".join(texts), usage=answer.usage)
        if answer.reasoning:
            message.reasoning.add(field="reasoning_content", text=answer.reasoning)
            yield ev.AssistantChunk(reasoning=answer.reasoning)
        for text in texts:
            yield ev.AssistantChunk(text=text)
        calls = [
            ev.ToolCall(name=part.name, arguments=part.arguments.encode(), provider_id=mint("call"))
            for part in answer.parts
            if isinstance(part, _Call)
        ]
        message.finish_reason = "tool_calls" if calls else "stop"
        yield Completion(message, calls)
