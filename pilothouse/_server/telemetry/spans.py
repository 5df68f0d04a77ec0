"""Starts OpenTelemetry spans in the trace of the current run, whose ids every service derives alike."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind

from pilothouse._common.tasks import on_daemon_thread
from pilothouse._log.events import enum_word
from pilothouse._server.telemetry.ids import Ids, carrying, current_ids, root_span_ids
from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import RefusalReason

Value = str | bool | int | float | Sequence[str]
Attributes = Mapping[str, Value]

_NO_SPAN = nullcontext(trace.INVALID_SPAN)
# A collector that is away must not hold up a drain.
_FLUSH_SECONDS = 2
# Set for a runtime under test, whose spans must not reach the collector that the environment names.
untraced = ContextVar("untraced", default=False)


def annotate(span: Span, attributes: Attributes) -> None:
    """Leaves out empty strings."""
    if span.is_recording():
        span.set_attributes({key: value for key, value in attributes.items() if value != ""})


def mark_failed(span: Span, error_type: str) -> None:
    """One word from a fixed set. An error's message may quote a user, so no span has it."""
    if span.is_recording():
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)


class Tracer:
    def __init__(self, service: str) -> None:
        endpoint = _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("OTEL_EXPORTER_OTLP_ENDPOINT")
        is_off = _variable("OTEL_SDK_DISABLED") == "true" or _variable("OTEL_TRACES_EXPORTER") == "none"
        self.enabled = bool(endpoint) and not is_off and not untraced.get()
        if self.enabled:
            # The SDK and its exporter are slow to import.
            from pilothouse._server.telemetry.otlp import tracer_provider

            self._provider = tracer_provider(service, endpoint)
            self._tracer = self._provider.get_tracer("pilothouse", version("pilothouse"))

    def span(self, name: str, kind: SpanKind = SpanKind.INTERNAL) -> AbstractContextManager[Span]:
        """A child of the span in the current ids. The block may end it early."""
        return self._current_span(name, kind) if self.enabled else _NO_SPAN

    @contextmanager
    def _current_span(self, name: str, kind: SpanKind) -> Iterator[Span]:
        ids = current_ids()
        span = self._tracer.start_span(name, self._parent(ids), kind, _id_attributes(ids))
        made = span.get_span_context()
        traceparent = f"00-{made.trace_id:032x}-{made.span_id:016x}-{int(made.trace_flags.sampled):02x}"
        try:
            # Made current for OpenTelemetry too, so that a tool's own spans fall under it.
            with (
                carrying(ids._replace(traceparent=traceparent)),
                trace.use_span(span, record_exception=False, set_status_on_exception=False),
            ):
                yield span
        except Refused as refused:
            mark_failed(span, enum_word(RefusalReason, refused.reason))
            raise
        except asyncio.CancelledError:
            annotate(span, {"pilothouse.cancelled": True})
            raise
        except Exception as error:
            mark_failed(span, type(error).__name__)
            raise
        finally:
            if span.is_recording():
                span.end()

    def record(
        self,
        ids: Ids,
        name: str,
        times_ns: tuple[int, int],
        attributes: Attributes,
        *,
        root: bool = False,
        error_type: str = "",
        caller: str = "",
    ) -> None:
        """A span of a run that is already over, if `enabled`. `caller` is a traceparent to link to."""
        if not self.enabled:
            return
        links = [trace.Link(self._remote(Ids(traceparent=caller)))] if caller else []
        token = root_span_ids.set(ids if root else None)
        parent = Context() if root else self._parent(ids)
        span = self._tracer.start_span(name, parent, links=links, start_time=times_ns[0])
        root_span_ids.reset(token)
        annotate(span, {**_id_attributes(ids), **attributes})
        if error_type:
            mark_failed(span, error_type)
        # Another replica's clock may have set the start.
        span.end(max(times_ns))

    async def flush(self) -> None:
        """Gives the spans that wait a moment to be sent."""
        if self.enabled:
            with suppress(TimeoutError):
                await asyncio.wait_for(on_daemon_thread(self._provider.force_flush, "spans"), _FLUSH_SECONDS)

    def _parent(self, ids: Ids) -> Context:
        if not (ids.traceparent or ids.run_id):
            return Context()
        return trace.set_span_in_context(trace.NonRecordingSpan(self._remote(ids)), Context())

    def _remote(self, ids: Ids) -> trace.SpanContext:
        trace_id = int(ids.trace_id, 16)
        if ids.traceparent:
            sampled = bool(int(ids.traceparent[-2:], 16) & trace.TraceFlags.SAMPLED)
        else:
            # The standard samplers go by the trace id, so each service decides as the root's will.
            decision = self._provider.sampler.should_sample(Context(), trace_id, "").decision
            sampled = decision is decision.RECORD_AND_SAMPLE
        return trace.SpanContext(trace_id, int(ids.span_id, 16), True, trace.TraceFlags(sampled))


def _id_attributes(ids: Ids) -> dict[str, Value]:
    attributes = {
        "gen_ai.conversation.id": ids.session_id,
        "gen_ai.tool.call.id": ids.call_id,
        "pilothouse.tenant": ids.tenant,
        "pilothouse.turn.id": ids.turn_id,
        "pilothouse.run.id": ids.run_id,
    }
    return {key: value for key, value in attributes.items() if value}


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
