"""One run of a workflow's function, which only the log's records move on.

It gets one result at a time, in the log's order, and then runs until every task waits again. So it takes
the same path whether the records come as they are logged, or all at once after a restart.
"""

import asyncio
import bisect
import contextlib
import contextvars
import ctypes
import functools
import heapq
import inspect
import itertools
import json
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pilothouse._common.limits import MAX_CALLS_PER_STEP
from pilothouse._log.approvals import arguments_key
from pilothouse._log.awaits import SLEEP, Outcome
from pilothouse._workflows.flow import sleep_arguments
from pilothouse._workflows.results import text_of
from pilothouse.tools._tool import on_direct_call
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.workflow.event_loop import FlowLoop

T = TypeVar("T")

# A function may catch its cancellation and await again, as in `finally`, or do so without end.
_CANCELLATIONS = 20
_CALLBACKS_PER_TASK = 100
# How long a function that is put aside may take to reach an await, before it is stopped where it is.
_GRACE_SECONDS = 2.0
# Timers leave room in the step, or the timeouts of many calls would keep those calls from starting.
_MAX_TIMERS = MAX_CALLS_PER_STEP // 2
# Places that only a timer may take, if it ends before all that are logged.
_SPARE_PLACES = 8


class _PutAside(BaseException):
    """Raised in a function that goes on although nobody waits for it."""


@dataclass(slots=True, eq=False)
class Request:
    """A call that the function awaits."""

    number: int
    name: str
    arguments: bytes
    result: asyncio.Future[ev.ToolResult]
    # By this machine's clock. A timer that has to wait for room in the step counts from here.
    made_ms: int
    # How many records had been read.
    position: int
    # For a timer: when it ends, by the function's clock.
    due_ms: float | None


def _by_number(request: Request) -> int:
    return request.number


def _by_end(timer: Request) -> tuple[float, int]:
    return timer.due_ms or 0, timer.number


@dataclass(frozen=True, slots=True)
class Mismatch:
    """The log has a call that the function has not asked for."""

    logged: ev.ToolCall
    # The likeliest to have taken its place. None if the function asks for nothing more.
    asked: Request | None


class Execution:
    def __init__(self, start_ms: int, child_tools: Collection[str]) -> None:
        """`child_tools` are those whose calls start a child session."""
        self.now_ms = self._start_ms = start_ms
        # How many records it has read.
        self.position = 0
        self.mismatch: Mismatch | None = None
        # The requests that the log has a call for, and no result, by call id.
        self.logged: dict[str, Request] = {}
        self._child_tools = child_tools
        self._loop = FlowLoop(self._start_timer)  # type: ignore[abstract]  # The rest refuse.
        self._main: asyncio.Task[str] | None = None
        self._context = contextvars.Context()
        self._has_returned = False
        self._wall_ms = 0
        self._time_of: Callable[[Outcome], int] = lambda outcome: outcome.time_ms
        self._numbers = itertools.count(1)
        # Those that it has no call for, by number: apart for children, whose limit holds back no other call.
        self._queues: tuple[OrderedDict[int, Request], ...] = (OrderedDict(), OrderedDict())
        # And apart for timers, by their ends.
        self._timers: list[Request] = []
        # The same by name and arguments. A cancelled one stays, since its call may be on its way to the log.
        self._unlogged: dict[tuple[str, str], dict[int, Request]] = {}
        self._unstarted: dict[object, tuple[str, Coroutine[Any, Any, Any]]] = {}
        self._in_use = threading.Lock()
        # The id of the thread that runs the function, while one does.
        self._thread_id: int | None = None
        self._thread_lock = threading.Lock()

    # What the function calls.

    def call(self, name: str, arguments: bytes, read: Callable[[ev.ToolResult], T]) -> Coroutine[Any, Any, T]:
        async def awaited() -> T:
            del self._unstarted[token]
            return read(await self._request(name, arguments).result)

        token, coroutine = object(), awaited()
        self._unstarted[token] = (name, coroutine)
        return coroutine

    def use_clock(self, start_ms: int, time_of: Callable[[Outcome], int]) -> None:
        """For a replay, whose function is to see the times of the recorded turn."""
        self.now_ms = self._start_ms = start_ms
        self._time_of = time_of

    def _start_timer(self, seconds: float, fire: Callable[[], object]) -> Callable[[], object]:
        def ended(result: asyncio.Future[ev.ToolResult]) -> None:
            if not result.cancelled():
                text_of(SLEEP, result.result())
                fire()

        result = self._request(SLEEP, sleep_arguments(seconds)).result
        result.add_done_callback(ended)
        return result.cancel

    def _refuse_direct_call(self, name: str) -> None:
        self._loop.refuse(f"called the tool {name} as a function", f"write await flow.call({name}, ...)")

    def _request(self, name: str, arguments: bytes) -> Request:
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("a flow works only in its own function, and in the tasks that that starts")
        due_ms = self.now_ms + 1000 * json.loads(arguments)["seconds"] if name == SLEEP else None
        result = self._loop.create_future()
        request = Request(next(self._numbers), name, arguments, result, self._wall_ms, self.position, due_ms)
        result.add_done_callback(lambda _: self._dequeue(request))
        self._enqueue(request)
        return request

    def _enqueue(self, request: Request) -> None:
        if request.due_ms is None:
            self._queue_of(request)[request.number] = request
        else:
            bisect.insort(self._timers, request, key=_by_end)
        self._unlogged.setdefault((request.name, arguments_key(request.arguments)), {})[request.number] = (
            request
        )

    def _dequeue(self, request: Request) -> None:
        if request.due_ms is None:
            self._queue_of(request).pop(request.number, None)
            return
        at = bisect.bisect_left(self._timers, _by_end(request), key=_by_end)
        if self._timers[at : at + 1] == [request]:
            del self._timers[at]

    @property
    def _queued(self) -> list[Request]:
        return [*self._queues[0].values(), *self._queues[1].values(), *self._timers]

    def _queue_of(self, request: Request) -> OrderedDict[int, Request]:
        return self._queues[request.name in self._child_tools]

    # What the runner calls. All but `start` and `read` only look.

    def start(self, function: Callable[[], Coroutine[Any, Any, str]], wall_ms: int) -> None:
        """It runs the user's code, so call it on a thread."""
        with self._running(wall_ms):
            if self._loop.is_abandoned:
                return
            self._context = contextvars.copy_context()
            self._context.run(on_direct_call.set, self._refuse_direct_call)
            self._main = self._loop.create_task(function(), context=self._context)
            self._run_until_idle()

    def read(self, records: Sequence[ev.ToolCall | Outcome], wall_ms: int, seconds: float = math.inf) -> None:
        """It runs the user's code if there is an outcome among them. After `seconds` it leaves the rest."""
        ends_at = time.monotonic() + seconds
        with self._running(wall_ms):
            for record in records:
                if self.mismatch or self._loop.is_abandoned:
                    return
                if isinstance(record, Outcome):
                    self._settle(record)
                else:
                    self._match(record)
                self.position += 1
                if time.monotonic() > ends_at:
                    return

    @contextlib.contextmanager
    def _running(self, wall_ms: int) -> Iterator[None]:
        with self._in_use:
            self._wall_ms, self._thread_id = wall_ms, threading.get_ident()
            try:
                yield
            finally:
                with self._thread_lock:
                    self._thread_id = None

    def _match(self, call: ev.ToolCall) -> None:
        """By its content first, since requests that are made together may be made in another order."""
        key = (call.name, arguments_key(call.arguments))
        if not (alike := self._unlogged.get(key)):
            asked = min(self._queued, key=lambda each: abs(each.number - call.await_number), default=None)
            self.mismatch = Mismatch(call, asked)
            return
        request = alike.get(call.await_number) or min(alike.values(), key=lambda each: each.result.done())
        del alike[request.number]
        if not alike:
            del self._unlogged[key]
        self._dequeue(request)
        self.logged[call.call_id] = request

    def _settle(self, outcome: Outcome) -> None:
        request = self.logged.pop(outcome.result.call_id)
        if request.result.cancelled():
            return
        if outcome.is_void:
            self._enqueue(request)
            return
        self.now_ms = max(self.now_ms, self._time_of(outcome))
        self._loop.seconds = (self.now_ms - self._start_ms) / 1000
        request.result.set_result(outcome.result)
        self._run_until_idle()

    def _run_until_idle(self) -> None:
        """When the function returns, its other tasks are cancelled, as by `asyncio.run`."""
        self._loop.run_until_idle()
        if self._main and self._main.done() and not (self._has_returned or self.error):
            self._has_returned = True
            for task in list(self._loop.tasks):
                task.cancel()
            self._loop.run_until_idle()
        if self._has_returned and not self._loop.tasks:
            for request in (*self.logged.values(), *self._queued):
                request.result.cancel()
            self._loop.run_until_idle()

    @property
    def error(self) -> BaseException | None:
        """What ended the function, if it failed."""
        if self._loop.fault or not (self._main and self._main.done()):
            return self._loop.fault
        return asyncio.CancelledError() if self._main.cancelled() else self._main.exception()

    @property
    def answer(self) -> str | None:
        return self._main.result() if self._main and self._has_returned and not self._loop.tasks else None

    @property
    def never_awaited(self) -> list[str]:
        made = self._unstarted.values()
        return [name for name, each in made if inspect.getcoroutinestate(each) == inspect.CORO_CREATED]

    def unlogged(self, open_calls: int, max_children: int) -> list[Request]:
        """The earliest requests that the log has no call for, as far as there is room for them."""
        children = sum(each.name in self._child_tools for each in self.logged.values())
        ends = [_by_end(each) for each in self.logged.values() if each.due_ms is not None]
        merged = heapq.merge(
            self._queues[0].values(),
            itertools.islice(self._queues[1].values(), max(0, max_children - children)),
            sorted(self._timers[: max(0, _MAX_TIMERS - len(ends))], key=_by_number),
            key=_by_number,
        )
        room = MAX_CALLS_PER_STEP - open_calls
        taken = list(itertools.islice(merged, max(0, room - _SPARE_PLACES)))
        for first in self._timers[:1]:
            if room > 0 and first not in taken and all(_by_end(first) < end for end in ends):
                taken.append(first)
        return taken

    # Putting it aside.

    def abandon(self) -> None:
        """Its `finally` blocks run on a thread, and nothing that they await is logged or made."""
        self._loop.is_abandoned = True
        if self._loop.tasks or self._unstarted or self._in_use.locked():
            # No thread starts while Python exits.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._unwind, name="workflow", daemon=True).start()

    def _unwind(self) -> None:
        while not self._in_use.acquire(timeout=_GRACE_SECONDS):
            # A loop with no await would take the interpreter from all other turns, for good.
            with self._thread_lock:
                if self._thread_id is not None:
                    raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
                    raise_in_thread(ctypes.c_ulong(self._thread_id), ctypes.py_object(_PutAside))
        try:
            tasks = self._loop.tasks
            for _ in range(_CANCELLATIONS):
                for task in list(tasks):
                    task.cancel()
                self._loop.run_until_idle(_CALLBACKS_PER_TASK * len(tasks))
            for task in list(tasks):
                self._loop.run_now(functools.partial(_end, task), self._context)
            for _, coroutine in list(self._unstarted.values()):
                if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                    coroutine.close()
        finally:
            self._in_use.release()


def _end(task: asyncio.Task[Any]) -> None:
    """For one that ignores its cancellation."""
    coroutine: Any = task.get_coro()
    with contextlib.suppress(BaseException):
        coroutine.throw(_PutAside())
        # It catches everything, and awaits again. The garbage collector would run it on any thread, also at
        # exit, where each await raises at once and its loop never ends. So it is never collected.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(coroutine))
