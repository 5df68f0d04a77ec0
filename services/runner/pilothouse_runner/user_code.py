"""Contains the faults of a user's plugin, provider or function: exceptions, hangs and a blocked loop."""

import asyncio
import contextlib
import functools
import inspect
import logging
import sys
import threading
import traceback
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pilothouse._common.redaction import redact_record
from pilothouse._common.tasks import on_daemon_thread
from pilothouse.config._code import Callback
from pilothouse.errors import one_line
from pilothouse.plugin import Interrupt, StepContext
from pilothouse.provider import StreamItem
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.stopping import RunStopped, failed, stopped

log = logging.getLogger(__name__)
log.addFilter(redact_record)


T = TypeVar("T")

# For the `finally` blocks of user code that has been cancelled.
_CLEAN_UP_SECONDS = 2.0

BLOCKED_SECONDS = 2.0

# A thread cannot be stopped, so this bounds those of one plugin or function that outlive their calls.
_MAX_HUNG_THREADS = 32


class ContractViolation(Exception):
    """A hook or a provider gave what it may not. The message follows the method's name."""


@contextmanager
def blaming(owner: object, method: str) -> Iterator[None]:
    """Stops the run in the name of a plugin or a provider, whatever goes wrong in its method."""
    try:
        yield
    except Interrupt as interrupt:
        raise stopped(ev.RUN_OUTCOME_INTERRUPTED, str(interrupt)) from None
    except RunStopped:
        raise
    # Let through, an exit would stop every session, and a stray cancellation would pass for a crash.
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
            raise
        where = _name_of(owner, method)
        log.info("%s failed", where, exc_info=error)
        did = (
            error
            if isinstance(error, ContractViolation)
            else f"raised {type(error).__name__}: {one_line(error)}"
        )
        raise failed(ev.FAILURE_KIND_PLUGIN, f"{where} {did}; fix it, then resume") from None


def _name_of(owner: object, method: str) -> str:
    """An owner is a plugin or a provider, or the name of an agent's table."""
    return f"{owner if isinstance(owner, str) else type(owner).__name__}.{method}"


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class TimeLimit:
    """Limits one call of a user's method, apart from the tool or the model that it wraps.

    The call runs in a task of its own, which can be left behind if it ignores its cancellation. RunStopped is
    raised when the time is up.
    """

    def __init__(self, owner: object, method: str, seconds: float, setting: str) -> None:
        self._name = _name_of(owner, method)
        self._seconds = self._left = seconds
        self._setting = setting
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._pauses = 0
        self._is_up = self._is_over = False
        self._changed = asyncio.Event()

    async def call(self, work: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await work()

        task = self._start(run())
        try:
            await self._wait_until(task.done)
            if not task.done():
                raise self._failure("did not finish within")
            return task.result()
        finally:
            await self._stop(task)

    async def stream(
        self, items: AsyncGenerator[StreamItem, None], *, ahead: int = 1
    ) -> AsyncGenerator[StreamItem, None]:
        """The time starts again with each chunk that adds to the answer.

        Up to `ahead` items are read early. Those that are ready together then share a commit.
        """
        offered: deque[StreamItem] = deque()
        taken = asyncio.Event()

        async def produce() -> None:
            async with aclosing(items):
                async for item in items:
                    offered.append(item)
                    self._changed.set()
                    if len(offered) >= ahead:
                        taken.clear()
                        await taken.wait()

        task = self._start(produce())
        try:
            while True:
                await self._wait_until(lambda: bool(offered) or task.done())
                if task.done() and not offered:
                    task.result()
                    return
                if self._is_up and not task.done() and not (offered and _adds_to_the_answer(offered[0])):
                    raise self._failure("added nothing to the answer for")
                # One pause for all that are ready, since each costs a timer.
                with self._paused():
                    for _ in range(len(offered)):
                        if _adds_to_the_answer(offered[0]):
                            self._set_left(self._seconds)
                        yield offered.popleft()
                if not offered:
                    taken.set()
        finally:
            await self._stop(task)

    async def excluding(self, wrapped: Callable[[], Awaitable[T]]) -> T:
        """Awaits the tool or the model, whose time does not count."""
        # A hook that lives on after its turn has failed must not start either.
        if self._is_over:
            raise asyncio.CancelledError
        with self._paused():
            return await wrapped()

    async def excluding_stream(self, items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
        async with aclosing(items):
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield await self.excluding(items.__anext__)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=self._name)
        task.add_done_callback(self._ended)
        self._set_left(self._seconds)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        # Marks its error as seen, since nobody may be waiting any more.
        if not task.cancelled():
            task.exception()
        self._changed.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Or until the time is up."""
        while not (condition() or self._is_up):
            self._changed.clear()
            await self._changed.wait()

    async def _stop(self, task: asyncio.Task[Any]) -> None:
        self._is_over = True
        try:
            if task.cancel():
                self._set_left(_CLEAN_UP_SECONDS)
                await self._wait_until(task.done)
        finally:
            if task.cancel() and self._is_up:
                log.warning("%s goes on although it was cancelled, and is left behind", self._name)
            self._pauses += 1
            self._stop_the_timer()

    def _failure(self, did: str) -> RunStopped:
        message = f"{self._name} {did} {self._seconds:g} s; fix it or raise {self._setting}, then resume"
        log.warning("%s", message)
        return failed(ev.FAILURE_KIND_PLUGIN, message)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._pauses += 1
        self._stop_the_timer()
        try:
            yield
        finally:
            self._pauses -= 1
            self._start_the_timer()

    def _set_left(self, seconds: float) -> None:
        self._stop_the_timer()
        self._left, self._is_up = seconds, False
        self._start_the_timer()

    def _start_the_timer(self) -> None:
        if not self._pauses:
            self._since = self._loop.time()
            self._timer = self._loop.call_later(self._left, self._run_out)

    def _stop_the_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._left -= self._loop.time() - self._since
            # A hook that never waits for long would stop each timer before it could fire.
            if self._left <= 0 and not self._is_over:
                self._run_out()

    def _run_out(self) -> None:
        self._is_up = True
        self._changed.set()


def _adds_to_the_answer(item: StreamItem) -> bool:
    return isinstance(item, ev.AssistantChunk) and bool(item.text or item.reasoning)


def own_copy(context: StepContext) -> StepContext:
    """What one hook or function does to its context then reaches no other, and not the loop."""
    return replace(context, metadata=deepcopy(context.metadata))


class Threads:
    """Calls a user's functions: a plain one on a thread, since a hang on the loop would hold every turn."""

    def __init__(self, of: str) -> None:
        self._of = of
        self._hung: set[threading.Event] = set()

    async def call(self, function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
        bound = functools.partial(function, *arguments, **keywords)
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function)):
            outcome = bound()
        else:
            outcome = await self._on_a_thread(bound)
        return await outcome if inspect.isawaitable(outcome) else outcome

    async def _on_a_thread(self, call: Callable[[], object]) -> object:
        self._hung = {ended for ended in self._hung if not ended.is_set()}
        if len(self._hung) >= _MAX_HUNG_THREADS:
            raise ContractViolation(f"was not called, as {_MAX_HUNG_THREADS} calls of {self._of} still hang")
        ended = threading.Event()

        def run() -> tuple[object, BaseException | None]:
            try:
                return call(), None
            except BaseException as error:
                return None, error
            finally:
                ended.set()

        try:
            outcome, error = await on_daemon_thread(run, "hook")
        except asyncio.CancelledError:
            self._hung.add(ended)
            raise
        if error:
            raise error
        return outcome


def source_line(error: Exception) -> str:
    """The line that it came from, in the function that `Threads` called."""
    frames = traceback.extract_tb(error.__traceback__)
    # Below the last call that this file makes, whether on the loop or on a thread.
    ours = max(
        (
            index
            for index, frame in enumerate(frames)
            if frame.name in ("call", "run") and frame.filename == __file__
        ),
        default=0,
    )
    frame = frames[: ours + 2][-1]
    return f"line {frame.lineno} of {Path(frame.filename).name}"


class UserFunction:
    """An agent's own function, held to the same limits as a plugin's hook."""

    def __init__(self, owner: str, key: str, callback: Callback, timeout: float) -> None:
        self.owner = owner
        self.key = key
        self._callback = callback
        self._timeout = timeout
        self._threads = Threads("it")

    async def call(
        self, context: StepContext, *values: object, passing: tuple[type[Exception], ...] = ()
    ) -> object:
        """An exception stops the run, unless it is among `passing`."""
        arguments, keywords = self._callback.arguments(own_copy(context), values)

        async def checked() -> object:
            with blaming(self.owner, self.key):
                try:
                    return await self._threads.call(self._callback.function, *arguments, **keywords)
                except passing as error:
                    passed = error
            raise passed

        return await TimeLimit(self.owner, self.key, self._timeout, "hook_timeout").call(checked)


async def watch_for_blocking(owners: Iterable[object], functions: Mapping[str, Callable[..., Any]]) -> None:
    """Until cancelled, logs which of the user's code blocks the event loop. Only a thread can see that."""
    methods: list[tuple[str, Any]] = [
        (_name_of(owner, name), method)
        for owner in owners
        for name, method in inspect.getmembers_static(type(owner), inspect.isfunction)
    ]
    names = {
        code: name
        for name, function in (*methods, *functions.items())
        if (code := getattr(inspect.unwrap(function), "__code__", None))
    }
    if not names:
        return
    loop, loop_thread = asyncio.get_running_loop(), threading.get_ident()
    stopped = threading.Event()

    def report() -> None:
        frame = sys._current_frames().get(loop_thread)
        for each, line in traceback.walk_stack(frame) if frame else ():
            if name := names.get(each.f_code):
                log.error(
                    "%s has blocked the event loop for %g s, at line %d of %s, and every turn on this runner "
                    "waits for it; move that work to asyncio.to_thread",
                    *(name, BLOCKED_SECONDS, line, each.f_code.co_filename),
                )
                return

    def watch() -> None:
        answered = threading.Event()
        # The loop may have closed.
        with contextlib.suppress(RuntimeError):
            while not stopped.wait(BLOCKED_SECONDS / 4):
                answered.clear()
                loop.call_soon_threadsafe(answered.set)
                if not answered.wait(BLOCKED_SECONDS):
                    report()
                    answered.wait()

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        await loop.create_future()
    finally:
        stopped.set()
