"""Which failures are tried again, after how long, and on which model."""

import random
from collections.abc import Mapping

from pilothouse.config import ModelConfig
from pilothouse.limits import MAX_REASON_BYTES
from pilothouse.log.history import History
from pilothouse.provider import ModelFailure, Provider
from pilothouse.text import clip
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.endings import failed

_TRANSIENT = {
    ev.FAILURE_KIND_RATE_LIMIT,
    ev.FAILURE_KIND_SERVER,
    ev.FAILURE_KIND_TRANSPORT,
    ev.FAILURE_KIND_TIMEOUT,
    ev.FAILURE_KIND_TRUNCATED,
    ev.FAILURE_KIND_EMPTY,
}
_FOR_A_FALLBACK = {*_TRANSIENT, ev.FAILURE_KIND_AUTH, ev.FAILURE_KIND_QUOTA, ev.FAILURE_KIND_REFUSAL}
# Asked to wait longer, the turn fails instead, so that a person sees it and no runner is held.
MAX_RETRY_AFTER_SECONDS = 300


def retry_delay(config: ModelConfig, failure: ModelFailure, retry: int) -> float | None:
    """None when the request is not to be sent again."""
    asked = failure.retry_after or 0
    if (
        failure.kind not in _TRANSIENT
        or not failure.retryable
        or retry > config.retries
        or asked > MAX_RETRY_AFTER_SECONDS
    ):
        return None
    # The jitter keeps sessions that failed together from coming back together.
    backoff = config.first_retry_delay * 2.0 ** (retry - 1) * random.uniform(1, 1.25)
    return max(asked, min(backoff, config.max_retry_delay))


def retry_event(failure: ModelFailure, retry: int, delay: float = 0, fallback: str = "") -> ev.LlmRetry:
    logged = ev.Failure(
        kind=failure.kind, message=clip(failure.message, MAX_REASON_BYTES), usage=failure.usage
    )
    return ev.LlmRetry(failure=logged, retry=retry, delay_ms=round(delay * 1000), fallback=fallback)


def is_for_a_fallback(failure: ModelFailure) -> bool:
    return failure.kind in _FOR_A_FALLBACK


def provider_of(providers: Mapping[str, Provider], model: str) -> Provider:
    if model not in providers:
        lack = f"the config has no model {model!r}" if model else "no model is configured"
        raise failed(ev.FAILURE_KIND_CONFIG, f"{lack}; add it, then resume")
    return providers[model]


def chain(providers: Mapping[str, Provider], model: str) -> list[str]:
    """The model and its fallbacks, in order."""
    names: list[str] = []
    while model in providers and model not in names:
        names.append(model)
        model = providers[model].config.fallback
    return names


def fallback_for(providers: Mapping[str, Provider], history: History) -> str | None:
    """The next model for the open step. Past the chain's end come any that failed only in earlier steps."""
    assert history.step is not None
    current, tools = history.header.model, len(history.header.tools)
    tried = {current, *history.step.failed_models}
    names = (*chain(providers, current), *chain(providers, history.stand_ins.planned(current)))
    return next((name for name in names if name not in tried and takes(providers[name], tools)), None)


def takes(provider: Provider, tools: int) -> bool:
    return provider.config.max_tools is None or tools <= provider.config.max_tools
