"""Progress of long work, and the RPCs that stream it to their caller."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

# The reader's process imports this module, and would start more slowly with gRPC.
if TYPE_CHECKING:
    from pilothouse._server.grpc_server import Context

Service = TypeVar("Service")
Request = TypeVar("Request")
Response = TypeVar("Response")


# Gets the name of a stage, and how much of it is done out of how much. It may be called from any thread.
Progress = Callable[[str, int, int], None]


def ignore_progress(stage: str, done: int, total: int) -> None:
    pass


def streams_progress(
    response: Callable[..., Response],
) -> Callable[
    [Callable[[Service, Request, Progress], Coroutine[Any, Any, Response | None]]],
    Callable[[Service, Request, "Context"], AsyncIterator[Response]],
]:
    """Makes a streaming RPC of a method that takes a Progress and returns the last message, if there is one.

    Each whole percent is sent as `response(progress=...)`. The method is cancelled when the caller leaves.
    """

    def decorate(
        method: Callable[[Service, Request, Progress], Coroutine[Any, Any, Response | None]],
    ) -> Callable[[Service, Request, "Context"], AsyncIterator[Response]]:
        @functools.wraps(method)
        async def handle(service: Service, request: Request, context: "Context") -> AsyncIterator[Response]:
            updates = _Updates()
            task = asyncio.create_task(method(service, request, updates.report))
            task.add_done_callback(lambda _: updates.changed.set())
            try:
                while not task.done():
                    await updates.changed.wait()
                    updates.changed.clear()
                    while updates.unsent:
                        yield response(progress=updates.unsent.pop(next(iter(updates.unsent))))
                if (last := task.result()) is not None:
                    yield last
            finally:
                task.cancel()

        return handle

    return decorate


class _Updates:
    """Keeps only the latest of each stage, so that a slow reader gets fewer and holds nothing up."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.unsent: dict[str, dict[str, object]] = {}
        self._percents: dict[str, int] = {}
        self._loop = asyncio.get_running_loop()

    def report(self, stage: str, done: int, total: int) -> None:
        # A thread may outlive the loop.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._add, stage, done, total)

    def _add(self, stage: str, done: int, total: int) -> None:
        percent = 100 * done // total if total else done
        if self._percents.get(stage) != percent:
            self._percents[stage] = percent
            self.unsent[stage] = {"stage": stage, "done": done, "total": total}
            self.changed.set()
