"""Makes one attempt over HTTP, under its two timers."""

import asyncio
import functools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

import httpx
from pydantic import JsonValue

from pilothouse.config import ModelConfig
from pilothouse.model import ModelRequest
from pilothouse.provider import Completion, Provider, StreamItem
from pilothouse.v1.events_pb2 import AssistantChunk, Usage
from pilothouse_runner.providers import answer_format
from pilothouse_runner.providers.transport import failures
from pilothouse_runner.providers.transport.clients import Clients
from pilothouse_runner.providers.transport.endpoint import Endpoint
from pilothouse_runner.providers.transport.response import read_chunks
from pilothouse_runner.providers.transport.wire import Json

_CONNECT_SECONDS = 10
_parsed_url = functools.cache(httpx.URL)


class Assembler(Protocol):
    """Folds the chunks of one attempt. It does no I/O, and raises AttemptFailed."""

    # The model said that it had finished. Usage may still follow.
    finished: bool

    @property
    def size(self) -> int:
        """Grows when the answer makes progress, which an empty delta does not."""

    @property
    def usage(self) -> Usage | None:
        """As the server has reported it so far."""

    def add(self, chunk: Json) -> AssistantChunk | None:
        """Takes a chunk, or a whole unstreamed body. Returns what there is to show, if anything."""

    def flush(self) -> AssistantChunk | None:
        """Whatever was held back, so that the chunks add up to the message."""

    def completion(self) -> Completion: ...


class HttpProvider(Provider, ABC):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        connect = min(config.idle_timeout, _CONNECT_SECONDS)
        self._clients = Clients(config.base_url, httpx.Timeout(config.idle_timeout, connect=connect))

    @abstractmethod
    def _endpoint(self) -> Endpoint: ...

    @abstractmethod
    def _encode(self, request: ModelRequest) -> tuple[bytes, dict[str, str]]:
        """The body, and the protocol's own headers."""

    @abstractmethod
    def _assembler(self, request: ModelRequest) -> Assembler: ...

    def defaults(self) -> Mapping[str, JsonValue]:
        chosen = self.config.answer_format or ("native" if self.config.is_at_its_maker else None)
        return {**self.config.settings, answer_format.SETTING: chosen} if chosen else self.config.settings

    async def stream(self, request: ModelRequest) -> AsyncGenerator[StreamItem, None]:
        endpoint, answer = self._endpoint(), self._assembler(request)
        outcome: StreamItem
        try:
            try:
                async with aclosing(self._exchange(request, endpoint, answer)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            except (httpx.RequestError, TimeoutError) as error:
                # Once the model has finished, a lost connection costs only the usage.
                if not answer.finished:
                    raise self._explain(error) from None
            if held_back := answer.flush():
                yield held_back
            outcome = answer.completion()
        except failures.AttemptFailed as failed:
            outcome = replace(endpoint.report(failed), usage=answer.usage)
        yield outcome

    async def close(self) -> None:
        await self._clients.close()

    async def _exchange(
        self, request: ModelRequest, endpoint: Endpoint, answer: Assembler
    ) -> AsyncGenerator[AssistantChunk, None]:
        body, headers = self._encode(request)
        headers |= endpoint.headers()
        now, patience = asyncio.get_running_loop().time, self.config.progress_timeout
        async with self._clients.borrow() as client:
            sent = client.build_request("POST", _parsed_url(endpoint.url), headers=headers, content=body)
            deadline = now() + patience
            async with asyncio.timeout_at(deadline):
                response = await client.send(sent, stream=True)
            async with aclosing(response), aclosing(read_chunks(response)) as chunks:
                while True:
                    # No timer spans a yield, where it would cancel the caller's own work.
                    async with asyncio.timeout_at(deadline):
                        chunk = await anext(chunks, None)
                    if chunk is None:
                        return
                    size = answer.size
                    if shown := answer.add(chunk):
                        yield shown
                    if answer.size > size:
                        deadline = now() + patience

    def _explain(self, error: httpx.RequestError | TimeoutError) -> failures.AttemptFailed:
        if isinstance(error, TimeoutError):
            return failures.stalled(self.config.progress_timeout)
        if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
            return failures.silent(self.config.idle_timeout)
        return failures.broken_connection(error)
