"""One attempt at a model request, whoever asks: how it came out, and what it used.

The stream of a provider or a hook is held to its contract here, before any of it is logged.
"""

import asyncio
import functools
import inspect
import json
import logging
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext
from copy import deepcopy
from dataclasses import replace

from pilothouse._common.finish_reasons import cut_by
from pilothouse._common.limits import KIB, MAX_ANSWER_BYTES, MAX_CALLS_PER_STEP
from pilothouse._common.redaction import redact
from pilothouse._common.text import byte_length
from pilothouse._log.conversation import BYTES_PER_TOKEN, rough_tokens
from pilothouse._log.events import cut_cause
from pilothouse.model import ModelRequest
from pilothouse.provider import Completion, ModelFailure, Provider, StreamItem
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.journal import Journal
from pilothouse_runner.providers.failures import unanswered
from pilothouse_runner.providers.pacing import Permit
from pilothouse_runner.providers.streaming import usage_listener
from pilothouse_runner.telemetry import AttemptObserver, observe_attempt
from pilothouse_runner.user_code import ContractViolation, TimeLimit, blaming

log = logging.getLogger(__name__)


_CLOSE_SECONDS = 5.0
_ITEMS_AHEAD = 16

Stream = Callable[[], AsyncGenerator[StreamItem, None]]

Outcome = Completion | ModelFailure
Wrapper = Callable[[Stream], AsyncGenerator[StreamItem, None]]
_NO_OUTCOME = ModelFailure(ev.FAILURE_KIND_TRUNCATED, "the stream ended with no answer")
_OVERSIZED = ModelFailure(
    ev.FAILURE_KIND_OVERSIZED,
    f"the answer passed {MAX_ANSWER_BYTES // KIB} KiB or {MAX_CALLS_PER_STEP} calls; set a lower max_tokens",
)


class Attempt:
    def __init__(
        self,
        provider: Provider,
        request: ModelRequest,
        journal: Journal,
        permit: Permit,
        input_tokens: int | None = None,
    ) -> None:
        """`input_tokens` is an estimate, for when the provider reports none."""
        self._provider = provider
        self._request = request
        self._journal = journal
        self._permit = permit
        self._input_tokens = input_tokens
        self._provider_outcome: Outcome | None = None
        self._output_bytes = 0
        self._was_sent = self._ended = False
        self._usage: ev.Usage | None = None
        self._read_usage: Callable[[], ev.Usage] = ev.Usage

    async def make(
        self,
        wrap: Wrapper = lambda stream: stream(),
        *,
        logs_chunks: bool = False,
        deadline: float | None = None,
    ) -> Outcome:
        """`wrap` puts the hooks around the provider's stream.

        The caller logs the outcome's usage. If this raises, the end of the run records it instead.
        """
        with observe_attempt(self._provider, self._request) as observer, self._permit.sending():
            try:
                async with asyncio.timeout_at(deadline) if deadline else nullcontext():
                    outcome = await self._read(wrap(self._from_the_provider), observer, logs_chunks)
            except TimeoutError:
                outcome = ModelFailure(ev.FAILURE_KIND_TIMEOUT, "it did not answer in time")
            if isinstance(outcome, ModelFailure) and outcome.usage is None:
                outcome = replace(outcome, usage=self.usage())
            observer.ended(outcome)
        await self._permit.settle(self._provider_outcome)
        self._journal.end_attempt()
        return outcome

    async def _read(
        self, items: AsyncGenerator[StreamItem, None], observer: AttemptObserver, logs_chunks: bool
    ) -> Outcome:
        outcome: Outcome = _NO_OUTCOME
        streamed = 0
        async with aclosing(items):
            # Read to the end, so that a hook's code after its last yield runs.
            async for item in items:
                if not isinstance(item, ev.AssistantChunk):
                    outcome = item
                elif size := _chunk_size(item):
                    if streamed + size > MAX_ANSWER_BYTES:
                        return _OVERSIZED
                    observer.streamed()
                    if logs_chunks:
                        self._journal.add_chunk(item, first=not streamed)
                    streamed += size
        return _checked_completion(outcome) if isinstance(outcome, Completion) else outcome

    def usage(self) -> ev.Usage | None:
        """What the attempt has used so far."""
        if self._ended or not self._was_sent:
            return self._usage
        return self._estimate(self._read_usage(), self._output_bytes)

    def _track_usage(self, read_usage: Callable[[], ev.Usage]) -> None:
        self._read_usage = read_usage
        self._journal.track_attempt(self.usage)

    async def _from_the_provider(self) -> AsyncGenerator[StreamItem, None]:
        self._was_sent, self._ended = True, False
        self._track_usage(ev.Usage)
        usage_listener.set(self._track_usage)
        async with aclosing(provider_stream(self._provider, self._request)) as items:
            async for item in items:
                if isinstance(item, ev.AssistantChunk):
                    self._permit.answer_began()
                    self._output_bytes += _chunk_size(item)
                    yield item
                else:
                    self._provider_outcome = outcome = self._with_usage(item)
                    yield outcome

    def _with_usage(self, outcome: Outcome) -> Outcome:
        """Estimates the usage if the provider reported none."""
        self._ended = True
        if isinstance(outcome, ModelFailure):
            usage = outcome.usage
            if not _is_reported(usage) and (usage or self._output_bytes):
                usage = self._estimate(usage or ev.Usage(), self._output_bytes)
            self._usage = usage
            return replace(outcome, usage=usage)
        message = outcome.message
        if (cut := message.cut or cut_by(message.finish_reason)) or not _is_reported(message.usage):
            message = deepcopy(message)
            message.cut = cut
            if not _is_reported(message.usage):
                output_bytes = max(self._output_bytes, _stored_size(outcome))
                message.usage.CopyFrom(self._estimate(message.usage, output_bytes))
            outcome = replace(outcome, message=message)
        self._usage = message.usage
        return outcome

    def _estimate(self, known: ev.Usage, output_bytes: int) -> ev.Usage:
        usage = ev.Usage(estimated=True)
        usage.MergeFrom(known)
        usage.input_tokens = usage.input_tokens or self._estimated_input()
        usage.output_tokens = usage.output_tokens or math.ceil(output_bytes / BYTES_PER_TOKEN)
        if price := self._provider.config.price:
            usage.cost = price.of(usage)
        return usage

    def _estimated_input(self) -> int:
        if self._input_tokens is None:
            system = byte_length(self._request.system) // BYTES_PER_TOKEN
            self._input_tokens = system + sum(map(rough_tokens, self._request.messages))
        return self._input_tokens


def whole_text(outcome: Outcome, what: str, if_too_long: str = "") -> Outcome:
    """For a request whose text is all that counts. One that is empty or cut short is a failure."""
    if isinstance(outcome, ModelFailure):
        return outcome
    cut, usage = outcome.message.cut, outcome.message.usage
    if cut:
        message = f"its {what} was cut short {cut_cause(cut)}"
        if cut == ev.CUT_REASON_LENGTH:
            return ModelFailure(ev.FAILURE_KIND_OVERSIZED, message + if_too_long, usage=usage)
        return ModelFailure(ev.FAILURE_KIND_REFUSAL, message, usage=usage)
    if not outcome.message.text.strip():
        return ModelFailure(ev.FAILURE_KIND_EMPTY, f"its {what} was empty", usage=usage)
    return outcome


def _is_reported(usage: ev.Usage | None) -> bool:
    return usage is not None and not usage.estimated and usage.ByteSize() > 0


def _chunk_size(chunk: ev.AssistantChunk) -> int:
    return byte_length(chunk.text) + byte_length(chunk.reasoning)


def _stored_size(completion: Completion) -> int:
    return sum(part.ByteSize() for part in (completion.message, *completion.calls))


def _checked_completion(completion: Completion) -> Outcome:
    message = completion.message
    usage = message.usage if message.HasField("usage") else None
    if len(completion.calls) > MAX_CALLS_PER_STEP or _stored_size(completion) > MAX_ANSWER_BYTES:
        return replace(_OVERSIZED, usage=usage)
    # A framework has its own use for an answer with no text, such as a search that the provider ran.
    is_frameworks = message.framework_data and not message.cut
    if not (completion.calls or message.text.strip() or is_frameworks):
        failed = unanswered(message.cut)
        return ModelFailure(failed.kind, f"{failed.cause}; {failed.fix}", None, usage, failed.retryable)
    return completion


def is_user_defined(provider: Provider, method: str) -> bool:
    """Only a user's method needs a TimeLimit, since the built-in providers have their own timers."""
    module = getattr(getattr(provider, method), "__module__", None) or ""
    return module != Provider.__module__ and not module.startswith("pilothouse_runner.")


def provider_stream(provider: Provider, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
    items = checked_stream(provider, "stream", functools.partial(provider.stream, request))
    if is_user_defined(provider, "stream"):
        return _limit(provider, "stream").stream(items, ahead=_ITEMS_AHEAD)
    return items


async def refresh_server_limits(provider: Provider) -> None:
    method = "refresh_server_limits"

    async def refresh() -> None:
        with blaming(provider, method):
            await provider.refresh_server_limits()

    await (_limit(provider, method).call(refresh) if is_user_defined(provider, method) else refresh())


async def close_provider(provider: Provider) -> None:
    """One that fails or hangs must not keep the runner from stopping."""

    async def close_it() -> None:
        with blaming(provider, "close"):
            await provider.close()

    closing = asyncio.create_task(close_it())
    await asyncio.wait([closing], timeout=_CLOSE_SECONDS)
    if closing.cancel() or closing.exception():
        log.warning("%s.close failed, or took over %g s", type(provider).__name__, _CLOSE_SECONDS)


def _limit(provider: Provider, method: str) -> TimeLimit:
    return TimeLimit(provider, method, provider.config.progress_timeout, "progress_timeout")


async def checked_stream(owner: object, method: str, stream: Stream) -> AsyncGenerator[StreamItem, None]:
    with blaming(owner, method):
        items: object = stream()
        if not isinstance(items, AsyncGenerator):
            if inspect.iscoroutine(items):
                items.close()
            raise ContractViolation(f"returned {type(items).__name__}, not an async generator")
        async with aclosing(items):
            async for item in items:
                yield _checked_item(_priced(item, owner) if isinstance(owner, Provider) else item)


def _priced(item: object, provider: Provider) -> object:
    match item:
        case Completion(ev.AssistantMessage() as message) if price := provider.config.price:
            if message.HasField("usage"):
                message = deepcopy(message)
                message.usage.cost = price.of(message.usage)
            return replace(item, message=message)
        case ModelFailure(usage=ev.Usage() as usage) if price := provider.config.price:
            usage = deepcopy(usage)
            usage.cost = price.of(usage)
            return replace(item, usage=usage)
    return item


def _checked_item(item: object) -> StreamItem:
    match item:
        case ev.AssistantChunk():
            return item
        case Completion(ev.AssistantMessage() as message, list() | tuple() as calls) if all(
            isinstance(call, ev.ToolCall) for call in calls
        ):
            # These are parsed for every later request, so one bad value would end the session.
            if not all(_is_json(part.data, object) for part in message.reasoning):
                raise ContractViolation("yielded reasoning whose data is not JSON")
            if not all(_is_json(call.provider_data, dict) for call in calls):
                raise ContractViolation("yielded a call whose provider_data is not a JSON object")
            _check_cost(message.usage)
            return item
        case Completion():
            raise ContractViolation(
                "yielded a Completion that is not an AssistantMessage and a list of ToolCall"
            )
        case ModelFailure(int(kind), str(), None | int() | float(), None | ev.Usage()) if (
            kind in ev.FailureKind.values()
        ):
            _check_cost(item.usage)
            return replace(item, message=redact(item.message))
        case ModelFailure():
            raise ContractViolation("yielded a ModelFailure that is not a FailureKind, a message and seconds")
    raise ContractViolation(f"yielded {type(item).__name__}, not AssistantChunk, Completion or ModelFailure")


def _check_cost(usage: ev.Usage | None) -> None:
    if usage and not 0 <= usage.cost < math.inf:
        raise ContractViolation("yielded a cost that is negative or not finite")


def _is_json(data: bytes, kind: type) -> bool:
    try:
        return not data or isinstance(json.loads(data), kind)
    except ValueError:
        return False
