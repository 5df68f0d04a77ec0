"""Runs a middleware's `wrap_model_call` or `wrap_tool_call` in a graph of ours, be it sync or async."""

import ast
import asyncio
import functools
import inspect
import textwrap
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, dynamic_prompt

from pilothouse._common.tasks import on_daemon_thread
from pilothouse._hosted.langchain.parts import Middleware, overrides

Handler = Callable[[Any], Awaitable[Any]]
Wrapper = Callable[[Any, Handler], Awaitable[Any]]

_SYNC_PROMPT = dynamic_prompt(lambda _: "").awrap_model_call.__code__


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
    if overrides(middleware, f"a{hook}") and getattr(wrapper, "__code__", None) is not _SYNC_PROMPT:
        return wrapper
    return functools.partial(_on_a_thread, getattr(middleware, hook))


def may_change_the_answer(middleware: Middleware) -> bool:
    """False if the source of its `wrap_model_call` uses the handler only as in `return handler(request)`."""
    hook = "awrap_model_call" if overrides(middleware, "awrap_model_call") else "wrap_model_call"
    function = getattr(type(middleware), hook)
    try:
        if function.__qualname__.startswith("wrap_model_call.<locals>"):
            function = inspect.getclosurevars(function).nonlocals["func"]
        # What another decorator does with the answer is not in this source.
        if inspect.unwrap(function) is not function:
            return True
        *_, handler = inspect.signature(function).parameters
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError, ValueError):
        return True
    # An inner function returns the answer to code that may read it.
    is_flat = sum(isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) for each in nodes) == 1
    returned = (each.value for each in nodes if isinstance(each, ast.Return))
    calls = (each.value if isinstance(each, ast.Await) else each for each in returned)
    passed_on = {each.func for each in calls if isinstance(each, ast.Call)}
    uses = {each for each in nodes if isinstance(each, ast.Name) and each.id == handler}
    return not (is_flat and uses and uses <= passed_on)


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
