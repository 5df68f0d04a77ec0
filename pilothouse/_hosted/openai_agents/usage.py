"""Counts the requests of runs that a guardrail, a hook or a tool starts by itself.

Such a run has a context of its own, so only its spans show it. The SDK fills those in even with tracing off.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from agents import (
    GenerationSpanData,
    ResponseSpanData,
    Span,
    SpanData,
    Usage,
    set_trace_provider,
)
from agents.tracing import TraceProvider, get_trace_provider
from agents.tracing.provider import DefaultTraceProvider

from pilothouse._log.events import add_usage
from pilothouse.v1 import events_pb2 as ev

_SHUTDOWN_SECONDS = 5

_requests: ContextVar[list[GenerationSpanData | ResponseSpanData] | None] = ContextVar(
    "pilothouse_requests", default=None
)


class _Watching:
    """The program's trace provider, which it leaves to do all that it did."""

    def __init__(self, provider: TraceProvider) -> None:
        self._provider = provider

    def __getattr__(self, name: str) -> Any:
        return getattr(self._provider, name)

    def create_span(self, span_data: SpanData, *args: Any, **kwargs: Any) -> Span[Any]:
        requests = _requests.get()
        if requests is not None and isinstance(span_data, GenerationSpanData | ResponseSpanData):
            requests.append(span_data)
        span: Span[Any] = self._provider.create_span(span_data, *args, **kwargs)
        return span

    def shutdown(self) -> None:
        """At exit, the SDK limits the wait only for a provider of its own class."""
        if isinstance(self._provider, DefaultTraceProvider):
            self._provider.shutdown(timeout=_SHUTDOWN_SECONDS)
        else:
            self._provider.shutdown()


@contextmanager
def counting(total: ev.Usage) -> Iterator[None]:
    """Adds to `total` at the end, except for the requests that an inner `counting` has taken."""
    if not isinstance(provider := get_trace_provider(), _Watching):
        set_trace_provider(cast(TraceProvider, _Watching(provider)))
    requests: list[GenerationSpanData | ResponseSpanData] = []
    token = _requests.set(requests)
    try:
        yield
    finally:
        _requests.reset(token)
        for request in requests:
            add_usage(total, logged_usage(request.usage or {}))


def logged_usage(usage: Any) -> ev.Usage:
    """Of the SDK's `Usage`, OpenAI's, or a span's dict."""
    given, written = _part(usage, "input_tokens_details"), _part(usage, "output_tokens_details")
    return ev.Usage(
        input_tokens=_part(usage, "input_tokens"),
        output_tokens=_part(usage, "output_tokens"),
        cached_tokens=_part(given, "cached_tokens"),
        cache_write_tokens=_part(given, "cache_write_tokens"),
        reasoning_tokens=_part(written, "reasoning_tokens"),
    )


def _part(whole: Any, name: str) -> Any:
    return whole.get(name) if isinstance(whole, dict) else getattr(whole, name, None)


def sdk_usage(usage: ev.Usage, requests: int) -> Usage:
    counted = Usage(
        requests=requests,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.input_tokens + usage.output_tokens,
    )
    counted.input_tokens_details.cached_tokens = usage.cached_tokens
    counted.output_tokens_details.reasoning_tokens = usage.reasoning_tokens
    return counted
