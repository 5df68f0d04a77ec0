"""A model that a hosted agent's framework asks with its own client. Its errors are read like ours."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

from pilothouse._common.limits import MAX_REASON_BYTES
from pilothouse._common.redaction import loggable, redact_record
from pilothouse._common.retry import read_retry_after
from pilothouse.config import ModelConfig
from pilothouse.errors import one_line
from pilothouse.model import ModelRequest
from pilothouse.provider import ModelFailure, Provider, StreamItem
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.providers import failures
from pilothouse_runner.providers.failures import TRY_AGAIN, AttemptFailed

log = logging.getLogger(__name__)
log.addFilter(redact_record)

_Stream = Callable[[ModelRequest], AsyncGenerator[StreamItem, None]]
# By the names of their classes, since each client brings its own copy of httpx or a library like it.
_NEVER_CONNECTED = {"ConnectError", "ConnectTimeout", "ProxyError", "ConnectionRefusedError", "gaierror"}
_TIMED_OUT = {"TimeoutException", "TimeoutError", "APITimeoutError", "ReadTimeoutError"}
_BROKEN = {"TransportError", "ConnectionError", "APIConnectionError", "ClientConnectionError"}
_MAX_CAUSES = 20


class HostedModel(Provider):
    def __init__(self, config: ModelConfig, stream: _Stream | None = None) -> None:
        """Without a `stream`, it is only a price and limits, for a model that an agent picks as it runs."""
        super().__init__(config)
        self._stream = stream

    async def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        seconds = self.config.progress_timeout
        if self._stream is None:
            message = f"only a hosted agent's framework can ask {self.config.model}; use another model"
            yield ModelFailure(ev.FAILURE_KIND_CONFIG, message)
            return
        async with aclosing(self._stream(request)) as items:
            while True:
                try:
                    async with asyncio.timeout(seconds) as limit:
                        item = await anext(items)
                except StopAsyncIteration:
                    return
                except Exception as error:
                    log.info("the model %s failed", self.config.model, exc_info=error)
                    yield self._report(failures.stalled(seconds) if limit.expired() else _read(error))
                    return
                yield item

    def _report(self, failed: AttemptFailed) -> ModelFailure:
        quote = loggable(" ".join(failed.quote.split()), MAX_REASON_BYTES // 8).rstrip(".")
        message = f"{self.config.model}: {failed.cause}{f': {quote}' if quote else ''}; {failed.fix}"
        return ModelFailure(
            failed.kind, message, failed.retry_after, retryable=failed.retryable, is_outage=failed.is_outage
        )


def _read(error: Exception) -> AttemptFailed:
    causes = list(_causes(error))
    # An outer exception may have reworded the client's, and the HTTP library's inside it has no body.
    bodies = (getattr(each, "body", None) for each in reversed(causes))
    body = next(filter(None, bodies), None)
    for each in reversed(causes):
        response = getattr(each, "response", None)
        status = getattr(each, "status_code", None) or getattr(response, "status_code", None)
        if isinstance(status, int):
            headers = getattr(response, "headers", None) or getattr(each, "headers", None) or {}
            return failures.classify(body or str(error), status, read_retry_after(headers))
    names = {kind.__name__ for each in causes for kind in type(each).__mro__}
    said = one_line(error)
    if names & _NEVER_CONNECTED:
        fix = "start the model server, or check the address that the agent gives its model"
        return AttemptFailed(ev.FAILURE_KIND_TRANSPORT, "cannot connect", fix, said, is_outage=True)
    if names & _TIMED_OUT:
        return AttemptFailed(ev.FAILURE_KIND_TIMEOUT, "it did not answer in time", TRY_AGAIN, said)
    if names & _BROKEN:
        return AttemptFailed(ev.FAILURE_KIND_TRANSPORT, "the connection broke", TRY_AGAIN, said)
    # An error in the middle of a stream has no status.
    if body:
        return failures.classify(body)
    cause = f"its client raised {type(error).__name__}"
    return AttemptFailed(ev.FAILURE_KIND_INVALID_REQUEST, cause, "fix the agent's model, then resume", said)


def _causes(error: BaseException) -> Iterator[BaseException]:
    waiting = [error]
    for each in waiting:
        yield each
        # Of a model with fallbacks, the last to fail.
        inner = each.exceptions[-1] if isinstance(each, BaseExceptionGroup) else each.__cause__
        if (inner := inner or each.__context__) and len(waiting) < _MAX_CAUSES:
            waiting.append(inner)
