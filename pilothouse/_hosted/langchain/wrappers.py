"""Runs a middleware's `wrap_model_call` or `wrap_tool_call` in a graph of ours, be it sync or async."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware

from pilothouse._common.tasks import on_daemon_thread
from pilothouse._hosted.langchain.parts import Middleware, overrides

Handler = Callable[[Any], Awaitable[Any]]
Wrapper = Callable[[Any, Handler], Awaitable[Any]]


def as_middleware(name: str, hook: str, wrapper: Wrapper, trace_policy: object = None) -> Middleware:
    """One that has this hook and no other."""

    async def method(self: Middleware, request: Any, handler: Handler) -> Any:
        return await wrapper(request, handler)

    made: Middleware = type(name, (AgentMiddleware,), {f"a{hook}": method, "trace_policy": trace_policy})()
    return made


def only(middleware: Middleware, hook: str) -> Middleware:
    return as_middleware(middleware.name, hook, wrapper_of(middleware, hook), middleware.trace_policy)


def wrapper_of(middleware: Middleware, hook: str) -> Wrapper:
    wrapper: Wrapper = getattr(middleware, f"a{hook}")
    # `dynamic_prompt` would call a sync function on the event loop.
    if overrides(middleware, f"a{hook}") and getattr(wrapper, "__name__", "") != "async_wrapped_from_sync":
        return wrapper
    return functools.partial(_on_a_thread, getattr(middleware, hook))


async def _on_a_thread(wrapper: Callable[[Any, Any], Any], request: Any, handler: Handler) -> Any:
    """Its handler runs back on the event loop, and only for as long as someone waits for the outcome."""
    loop = asyncio.get_running_loop()
    running: set[asyncio.Task[Any] | None] = set()
    is_over = False

    async def handle(request: Any) -> Any:
        if is_over:
            raise asyncio.CancelledError
        running.add(asyncio.current_task())
        return await handler(request)

    def wait_for_handler(request: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(handle(request), loop).result()

    try:
        return await on_daemon_thread(lambda: wrapper(request, wait_for_handler), "middleware")
    finally:
        is_over = True
        for task in filter(None, running):
            task.cancel()
