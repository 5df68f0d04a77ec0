"""The event loop of one workflow's function. It has no clock, sockets or threads, and runs only when told to.

So tasks, `gather`, locks and queues work as they always do, and in the same order each time.
"""

import asyncio
import contextvars
import itertools
import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Collection, Set
from types import FrameType
from typing import Any, NoReturn, TypeVarTuple

from pilothouse._common.redaction import redact_record

log = logging.getLogger(__name__)
log.addFilter(redact_record)

Ts = TypeVarTuple("Ts")
# Starts a logged timer of so many seconds, which ends by calling the function. Returns what cancels it.
StartTimer = Callable[[float, Callable[[], object]], Callable[[], object]]

# The loop's methods that reach outside the log, by what they are used for.
_OUTSIDE = {
    "a thread": "run_in_executor call_soon_threadsafe",
    "a subprocess": "subprocess_exec subprocess_shell connect_read_pipe connect_write_pipe",
    "a signal": "add_signal_handler",
    "the network": """getaddrinfo getnameinfo create_connection create_server create_unix_connection
        create_unix_server create_datagram_endpoint start_tls add_reader add_writer sock_connect sock_accept
        sock_recv sock_recv_into sock_recvfrom sock_sendall sock_sendto""",
}


class NotDurable(RuntimeError):
    """The function used something whose result would not be in the log."""

    def __init__(self, did: str, fix: str) -> None:
        super().__init__(did)
        self.fix = fix


class _Task(asyncio.Task[Any]):
    """Hashed by its number, so that a set of tasks, as from `asyncio.wait`, has the same order each time."""

    def __init__(self, number: int, *args: Any, **kwargs: Any) -> None:
        self._number = number
        super().__init__(*args, **kwargs)

    def __hash__(self) -> int:
        return self._number


class FlowLoop(asyncio.AbstractEventLoop):
    def __init__(self, start_timer: StartTimer) -> None:
        # Since the turn began, by the log.
        self.seconds = 0.0
        # Those that are not done, in the order of their creation.
        self.tasks: dict[asyncio.Task[Any], None] = {}
        # It fails the turn even if the function catches it, since a fallback would hide the mistake.
        self.fault: BaseException | None = None
        self.is_abandoned = False
        self._start_timer = start_timer
        self._ready: deque[tuple[asyncio.Handle, Callable[[], object]]] = deque()
        self._timers: dict[int, Callable[[], object]] = {}
        self._numbers = itertools.count(1)
        # By coroutine, the tasks that `as_completed` has yet to ask for.
        self._made_ahead: dict[object, asyncio.Task[Any]] = {}

    def run_until_idle(self, most: float = math.inf) -> None:
        """Unless it has a limit on callbacks, it also stops when it is abandoned."""
        asyncio._set_running_loop(self)
        try:
            while self._ready and most > 0 and not (self.is_abandoned and most == math.inf):
                handle, run = self._ready.popleft()
                most -= 1
                try:
                    if not handle.cancelled():
                        run()
                except BaseException as error:
                    self.fault = self.fault or error
        finally:
            asyncio._set_running_loop(None)

    def run_now(self, callback: Callable[[], object], context: contextvars.Context) -> None:
        """In place of all that is ready."""
        self._ready.clear()
        self.call_soon(callback, context=context)
        self.run_until_idle(1)

    def refuse(self, did: str, fix: str) -> NoReturn:
        error = NotDurable(did, fix)
        self.fault = self.fault or error
        raise error

    def call_soon(self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None) -> asyncio.Handle:
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append((handle, lambda: context.run(callback, *args)))
        return handle

    def call_later(
        self, delay: float, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.TimerHandle:
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.TimerHandle(self.seconds + delay, callback, args, self, context)

        def fire() -> None:
            self._timers.pop(id(handle), None)
            self._ready.append((handle, lambda: context.run(callback, *args)))

        if delay <= 0:
            fire()
        elif delay != math.inf:
            self._timers[id(handle)] = self._start_timer(delay, fire)
        return handle

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.TimerHandle:
        return self.call_later(when - self.seconds, callback, *args, context=context)

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if cancel := self._timers.pop(id(handle), None):
            cancel()

    def time(self) -> float:
        return self.seconds

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if not self._made_ahead and (given := _given_to_as_completed()) is not None:
            # It starts its coroutines in the order of their addresses. After a restart, two that make the
            # same call would get each other's results.
            if not isinstance(given, Collection) or isinstance(given, Set):
                self.refuse("gave as_completed coroutines in no fixed order", "give it a list")
            # Any other kind of awaitable comes in a coroutine of asyncio's own.
            if coro in given:
                coroutines = dict.fromkeys(filter(asyncio.iscoroutine, given))
                self._made_ahead = {each: self._new_task(each) for each in coroutines}
        return self._made_ahead.pop(coro, None) or self._new_task(coro, **options)

    def _new_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = _Task(next(self._numbers), coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def get_task_factory(self) -> None:
        return None

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.is_abandoned:
            log.warning("in a workflow: %s", context["message"], exc_info=context.get("exception"))


def _given_to_as_completed() -> object:
    """Its argument, if it is what asks for a task. asyncio has no hook that would tell."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals is vars(asyncio.tasks):
        # The second since Python 3.13.
        for name, argument in (("as_completed", "fs"), ("_AsCompletedIterator.__init__", "aws")):
            if frame.f_code.co_qualname == name:
                return frame.f_locals[argument]
        frame = frame.f_back
    return None


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(self: FlowLoop, *_: object, **__: object) -> NoReturn:
        self.refuse(
            f"awaited {what}, whose result would not be in the log", "do that in a tool, with flow.call"
        )

    return refuse


for _what, _methods in _OUTSIDE.items():
    for _method in _methods.split():
        setattr(FlowLoop, _method, _refusal(_what))
