"""A set of tasks that can be killed as a process is: none of their code runs again, not even a `finally`.

A task belongs to the process in whose context it was created. Its coroutine is wrapped, so that a kill can
end the task and leave the coroutine where it stands.
"""

import asyncio
import contextvars
import ctypes
import functools
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

current_process = contextvars.ContextVar["Process | None"]("process", default=None)

# Python runs the `finally` blocks of a coroutine that it frees, so these are never freed, even at exit.
_abandoned: list[Coroutine[Any, Any, Any]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_abandoned))
# A wake-up may pass through callbacks and futures for this many turns of the loop before a task runs.
_QUIET_TURNS = 6


class Process:
    def __init__(self, prepare: Callable[[], object]) -> None:
        """`prepare` sets the context variables that all its tasks have."""
        self._loop = loop = asyncio.get_running_loop()
        if not isinstance(loop.get_task_factory(), _TaskFactory):
            loop.set_task_factory(_TaskFactory(loop.get_task_factory()))
            wrappers: dict[str, Callable[..., Any]] = {
                "connect_write_pipe": _open_for_process,
                "subprocess_exec": _open_for_process,
                "run_in_executor": _run_for_process,
            }
            for name, wrapper in wrappers.items():
                setattr(loop, name, functools.partial(wrapper, getattr(loop, name)))
        self._prepare = prepare
        self.tasks: set[asyncio.Task[Any]] = set()
        # To its child processes.
        self.pipes: list[asyncio.BaseTransport] = []
        # The functions that it has running in an executor, which a kill cannot stop.
        self.threads: list[object] = []
        # Those of `entered_outside`, which a kill cancels in the usual way.
        self.holders: set[asyncio.Task[None]] = set()
        self.steps = 0
        self.is_dead = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        context = contextvars.copy_context()
        context.run(self.enter)
        return self._loop.create_task(work, context=context)

    def enter(self) -> None:
        current_process.set(self)
        self._prepare()

    def kill(self) -> None:
        self.is_dead = True
        for task in (*self.tasks, *(each for each in self.holders if not each.cancelling())):
            task.cancel()
        # As the system would. An MCP server then reads the end of its input, and exits.
        while self.pipes:
            self.pipes.pop().close()

    async def until_idle(self) -> None:
        """Returns when all its tasks wait for something."""
        quiet = 0
        while quiet < _QUIET_TURNS:
            before = self.steps
            await asyncio.sleep(0)
            quiet = quiet + 1 if self.steps == before else 0


async def _open_for_process(open_pipe: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    transport, protocol = await open_pipe(*args, **kwargs)
    if process := current_process.get():
        process.pipes.append(transport)
    return transport, protocol


def _run_for_process(
    run: Callable[..., Any], executor: object, function: Callable[..., T], *args: Any
) -> Any:
    if (process := current_process.get()) is None:
        return run(executor, function, *args)

    def unless_dead() -> T | None:
        process.threads.append(function)
        try:
            return None if process.is_dead else function(*args)
        finally:
            process.threads.remove(function)

    return run(executor, unless_dead)


async def never() -> NoReturn:
    while True:
        await asyncio.Future()


def outside(work: Coroutine[Any, Any, T], context: contextvars.Context) -> asyncio.Task[T]:
    """Starts a task that belongs to no process, also from within one."""
    context = context.copy()
    context.run(current_process.set, None)
    return asyncio.create_task(work, context=context)


@asynccontextmanager
async def entered_outside(manager: AbstractAsyncContextManager[object]) -> AsyncIterator[None]:
    """Enters it for the current process, in a task that still leaves it if the process is killed."""
    process, owner = current_process.get(), asyncio.current_task()
    assert process and owner
    entered = asyncio.Event()

    async def hold() -> None:
        async with manager:
            entered.set()
            await never()

    def stop_the_owner(_: object) -> None:
        owner.cancel()

    holder = outside(hold(), contextvars.copy_context())
    process.holders.add(holder)
    holder.add_done_callback(process.holders.discard)
    holder.add_done_callback(stop_the_owner)
    try:
        await entered.wait()
        yield
    finally:
        holder.remove_done_callback(stop_the_owner)
        holder.cancel()
        await asyncio.wait([holder])
        if not holder.cancelled():
            holder.result()


class _TaskFactory:
    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, /, **options: Any) -> asyncio.Task[Any]:
        process, context = current_process.get(), options.get("context")
        if context is not None and current_process in context:
            process = context[current_process]
        elif context is not None and process:
            context.run(process.enter)
        if process is None:
            make = self._previous or (lambda loop, coro, **given: asyncio.Task(coro, loop=loop, **given))
            plain: asyncio.Task[Any] = make(loop, coro, **options)
            return plain
        task = asyncio.Task(_Mortal(coro, process), loop=loop, **options)
        process.tasks.add(task)
        task.add_done_callback(process.tasks.discard)
        return task


class _Mortal(Coroutine[Any, Any, Any]):
    def __init__(self, inner: Coroutine[Any, Any, Any], process: Process) -> None:
        self._inner = inner
        self._process = process

    def send(self, value: Any) -> Any:
        return self._step(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._inner.throw, *error)

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        if self._process.is_dead:
            _abandoned.append(self._inner)
            raise asyncio.CancelledError
        self._process.steps += 1
        hooks = sys.get_asyncgen_hooks()
        # The loop would otherwise close its generators when it shuts down.
        sys.set_asyncgen_hooks(firstiter=None)
        try:
            return resume(*arguments)
        finally:
            sys.set_asyncgen_hooks(firstiter=hooks.firstiter)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        """AnyIO and debuggers read a task's frame."""
        return getattr(self._inner, name)
