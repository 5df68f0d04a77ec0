"""Gets one answer from a model: streams it to the log, and retries, compacts or falls back as it must."""

import asyncio
import functools
import itertools
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace

from pilothouse.limits import KIB, MAX_ANSWER_BYTES, MAX_CALLS_PER_STEP
from pilothouse.model import ModelRequest
from pilothouse.plugin import StepContext
from pilothouse.provider import Completion, ModelFailure, Provider
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.compacting.compactor import Compactor
from pilothouse_runner.endings import failed
from pilothouse_runner.headers import Headers
from pilothouse_runner.hooks import Hooks
from pilothouse_runner.journal import Journal
from pilothouse_runner.observing import Chat, chat
from pilothouse_runner.providers.contract import checked_stream
from pilothouse_runner.retries import (
    MAX_RETRY_AFTER_SECONDS,
    fallback_for,
    is_for_a_fallback,
    provider_of,
    retry_delay,
    retry_event,
)

MAX_OVERFLOWS = 4
_OVERSIZED = ModelFailure(
    ev.FAILURE_KIND_OVERSIZED,
    f"the answer passed {MAX_ANSWER_BYTES // KIB} KiB or {MAX_CALLS_PER_STEP} calls; set a lower max_tokens",
)


class Asker:
    """Of one run."""

    def __init__(
        self,
        providers: Mapping[str, Provider],
        journal: Journal,
        hooks: Hooks,
        headers: Headers,
        compactor: Compactor,
    ) -> None:
        self._providers = providers
        self._journal = journal
        self._history = journal.history
        self._hooks = hooks
        self._headers = headers
        self._compactor = compactor

    async def ask(self, context: StepContext) -> Completion:
        while True:
            outcome, attempts = await self._ask_one_model(context)
            if isinstance(outcome, Completion):
                return outcome
            fallback = fallback_for(self._providers, self._history) if is_for_a_fallback(outcome) else None
            if fallback is None:
                raise failed(outcome.kind, self._last_words(outcome), outcome.usage)
            header = self._headers.moved_to(fallback)
            self._journal.add(llm_retry=retry_event(outcome, attempts, fallback=fallback))
            self._journal.add(request_header=header)
            await self._journal.commit()

    async def _ask_one_model(self, context: StepContext) -> tuple[Completion | ModelFailure, int]:
        journal, model = self._journal, self._history.header.model
        provider = provider_of(self._providers, model)
        overflows = 0
        await self._compactor.make_room(provider)
        for attempt in itertools.count(1):
            request = self._history.request()
            with chat(provider, request) as watched:
                outcome = await _attempt(journal, provider, self._hooks, context, request, watched)
                watched.ended(outcome)
            if isinstance(outcome, Completion):
                break
            if outcome.kind == ev.FAILURE_KIND_CONTEXT_OVERFLOW and overflows < MAX_OVERFLOWS:
                overflows += 1
                await self._compactor.after_overflow(provider, outcome, attempt)
                # This step's results must already suit the window that the overflow showed.
                if (header := self._headers.moved_to(model)) != self._headers.same_again():
                    journal.add(request_header=header)
                    await journal.commit()
            elif (delay := retry_delay(provider.config, outcome, attempt - overflows)) is not None:
                journal.add(llm_retry=retry_event(outcome, attempt, delay))
                await journal.commit()
                await asyncio.sleep(delay)
            else:
                break
        return outcome, attempt

    def _last_words(self, failure: ModelFailure) -> str:
        history, words = self._history, failure.message
        if failure.retry_after and failure.retry_after > MAX_RETRY_AFTER_SECONDS:
            words += f"; the provider asks for a wait of {failure.retry_after:.0f} s"
        if failure.kind == ev.FAILURE_KIND_CONTEXT_OVERFLOW:
            words += f"; {MAX_OVERFLOWS} compactions were not enough, so resume to compact further"
        if history.step and (others := history.step.failed_models):
            return f"after {', '.join(others)}, the model {history.header.model} failed too: {words}"
        return words


async def _attempt(
    journal: Journal,
    provider: Provider,
    hooks: Hooks,
    context: StepContext,
    request: ModelRequest,
    watched: Chat,
) -> Completion | ModelFailure:
    outcome: Completion | ModelFailure = ModelFailure(
        ev.FAILURE_KIND_TRUNCATED, "the stream ended with no answer"
    )
    stream = functools.partial(checked_stream, provider, "stream", lambda: provider.stream(request))
    streamed_bytes = 0
    async with aclosing(hooks.llm_stream(context, request, stream)) as items:
        # Read to the end, so that a hook's code after its last yield runs.
        async for item in items:
            if not isinstance(item, ev.AssistantChunk):
                outcome = item
            elif size := len(item.text.encode()) + len(item.reasoning.encode()):
                if streamed_bytes + size > MAX_ANSWER_BYTES:
                    return _OVERSIZED
                watched.streamed()
                journal.add_chunk(item, first=not streamed_bytes)
                streamed_bytes += size
    return _within_limits(outcome) if isinstance(outcome, Completion) else outcome


def _within_limits(completion: Completion) -> Completion | ModelFailure:
    sizes = [part.ByteSize() for part in (completion.message, *completion.calls)]
    if len(completion.calls) > MAX_CALLS_PER_STEP or sum(sizes) > MAX_ANSWER_BYTES:
        return replace(_OVERSIZED, usage=completion.message.usage)
    if not completion.calls and not completion.message.text.strip():
        return ModelFailure(
            ev.FAILURE_KIND_EMPTY, "the model's answer was empty", usage=completion.message.usage
        )
    return completion
