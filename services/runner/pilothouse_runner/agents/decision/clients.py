"""A decision agent's requests to the judge and to models, each within a time limit."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from pydantic import JsonValue

from pilothouse._common.clock import pause
from pilothouse._common.limits import MAX_EVENT_BYTES, MAX_REPLY_LENGTH
from pilothouse._common.retry import backoff
from pilothouse._common.text import storable
from pilothouse._gates.judge_client import Judge
from pilothouse._log.requests import standalone_request
from pilothouse._server.replicas import Metadata
from pilothouse.errors import Refused
from pilothouse.provider import ModelFailure
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.actions_pb2_grpc import ChoiceServiceStub
from pilothouse_runner.agents.base import RunContext
from pilothouse_runner.providers.adaptations import AdaptableFailure, adapted
from pilothouse_runner.providers.attempt import Attempt, Outcome, whole_text
from pilothouse_runner.providers.retries import logged_failure, retry_delay
from pilothouse_runner.providers.settings import not_overridden
from pilothouse_runner.user_code import blaming

if TYPE_CHECKING:
    from pilothouse.v1.actions_pb2_grpc import ChoiceServiceAsyncStub

T = TypeVar("T")

_JUDGE_RETRIES = 5
_FIRST_RETRY_SECONDS = 0.1
_TRANSIENT = (errors_pb2.REFUSAL_REASON_UNAVAILABLE, errors_pb2.REFUSAL_REASON_OVERLOADED)

_REASONS = {
    ev.FAILURE_KIND_TIMEOUT: ev.FALLBACK_REASON_TIMEOUT,
    ev.FAILURE_KIND_EMPTY: ev.FALLBACK_REASON_EMPTY_ANSWER,
}
_OVERSIZED = ModelFailure(ev.FAILURE_KIND_OVERSIZED, f"the answer passed {MAX_REPLY_LENGTH} characters")


class DecisionError(Exception):
    """Something went wrong in a step, which then takes the agent's fallback action."""

    def __init__(self, reason: ev.FallbackReason.ValueType, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class TimedJudge:
    """Serves one choice, whose requests share one allowance of time."""

    def __init__(self, judge: Judge, tenant: str, seconds: float) -> None:
        self._tenant = tenant
        self._judge = judge
        self._seconds = self._left = seconds
        self.retries = 0

    @property
    def seconds_left(self) -> float:
        return max(0, self._left)

    async def call(
        self, request: Callable[["ChoiceServiceAsyncStub", Metadata], Awaitable[T]], *, timed: bool = True
    ) -> T:
        """Retries while the judge is away or busy. Raises Refused, or DecisionError when time is up."""
        clock = asyncio.get_running_loop().time
        started, retries = clock(), 0
        try:
            async with asyncio.timeout(self._left if timed else None):
                while True:
                    try:
                        return await self._judge.call(
                            self._tenant,
                            lambda channel, metadata: request(ChoiceServiceStub(channel), metadata),
                        )
                    except Refused as refused:
                        delay = backoff(retries, _FIRST_RETRY_SECONDS)
                        is_last = retries == _JUDGE_RETRIES or clock() + delay - started >= self._left
                        if is_last or refused.reason not in _TRANSIENT:
                            raise
                    retries += 1
                    self.retries += 1
                    await pause(delay)
        except TimeoutError:
            raise DecisionError(
                ev.FALLBACK_REASON_TIMEOUT, f"the judge took over {self._seconds:g} s"
            ) from None
        finally:
            self._left -= clock() - started if timed else 0


class ModelClient:
    """Asks a model one thing, apart from the conversation. Each attempt is logged before it is sent."""

    def __init__(self, run: RunContext) -> None:
        self._providers = run.resources.providers
        self._journal = run.journal
        self._retries = run.retries
        self.retries = 0

    def identity(self, model: str) -> list[str]:
        name = model or next(iter(self._providers), "")
        return [name, self._providers[name].config.model if name in self._providers else ""]

    async def ask(self, request: ev.LlmRequest, settings: Mapping[str, JsonValue], seconds: float) -> str:
        """Retries what is transient while there is time. Raises DecisionError."""
        request.model, request.provider_model = self.identity(request.model)
        if (provider := self._providers.get(request.model)) is None:
            raise DecisionError(
                ev.FALLBACK_REASON_FAILED, f"the config has no model for the {request.purpose}"
            )
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        for retry in itertools.count(1):
            with blaming(provider, "defaults"):
                request.settings = json.dumps(
                    {**not_overridden(provider.defaults(), settings), **settings}, allow_nan=False
                ).encode()
            if request.ByteSize() > MAX_EVENT_BYTES:
                raise DecisionError(
                    ev.FALLBACK_REASON_FAILED, f"the request for the {request.purpose} is too large"
                )
            if (permit := await self._retries.acquire_within(request.model, deadline - clock())) is None:
                busy = f"the model for the {request.purpose} had no room for another request in time"
                raise DecisionError(ev.FALLBACK_REASON_TIMEOUT, busy)
            self._journal.add(llm_request=request)
            await self._journal.commit()
            attempt = Attempt(provider, standalone_request(request), self._journal, permit)
            outcome = _as_answer(whole_text(await attempt.make(deadline=deadline), "answer"))
            if isinstance(outcome, ev.LlmAnswer):
                self._journal.add(llm_answer=outcome)
                return outcome.text.strip()
            failure = logged_failure(outcome)
            self._journal.add(llm_answer=ev.LlmAnswer(failure=failure))
            if isinstance(outcome, AdaptableFailure):
                settings = adapted(settings, outcome.adaptations)
                continue
            delay = retry_delay(provider.config, outcome, retry)
            if delay is None or clock() + delay >= deadline:
                break
            self.retries += 1
            await pause(delay)
        reason = _REASONS.get(failure.kind, ev.FALLBACK_REASON_FAILED)
        raise DecisionError(reason, f"the model for the {request.purpose} failed: {failure.message}")


def _as_answer(outcome: Outcome) -> ev.LlmAnswer | ModelFailure:
    if isinstance(outcome, ModelFailure):
        return outcome
    text, usage = outcome.message.text, outcome.message.usage
    if len(text) > MAX_REPLY_LENGTH:
        return replace(_OVERSIZED, usage=usage)
    return ev.LlmAnswer(text=storable(text), usage=usage)
