"""`@tool`: makes a tool of a typed function."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, overload

from pilothouse.errors import ConfigError
from pilothouse.tools.data import as_data
from pilothouse.tools.definition import Tool, ToolContext
from pilothouse.tools.output import ToolOutput
from pilothouse.tools.threads import on_daemon_thread

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(eq=False, kw_only=True)
class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called as the function that it was made from."""

    function: Callable[P, R]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    parallel_safe: bool = False,
    timeout: float | None = None,
) -> FunctionTool[P, R]: ...


@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    parallel_safe: bool = False,
    timeout: float | None = None,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    parallel_safe: bool = False,
    timeout: float | None = None,
) -> object:
    """Makes a tool of a sync or async function. Its signature is the schema, its docstring the description.

    `read_only`: it changes nothing, so it needs no approval and may run again after a crash.
    `idempotent`: repeating it with the same `ToolContext.call_id` is harmless, so it too may run again.
    `parallel_safe`: it may overlap other such calls of the same step.
    """

    def define(function: Callable[P, R]) -> FunctionTool[P, R]:
        # Imported late, since it loads pydantic.
        from pilothouse.tools.signature import Signature

        if not inspect.isroutine(function):
            raise ConfigError(f"@tool got {function!r}; put it on a function, with options by keyword")
        tool_name = function.__name__ if name is None else name
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"tool {tool_name}: it is a generator; return one result instead of yielding")
        signature = Signature(function, tool_name)
        is_async = inspect.iscoroutinefunction(function)

        async def body(arguments: dict[str, Any], context: ToolContext) -> object:
            call = functools.partial(function, **signature.bind(arguments, context))
            result = (
                call() if is_async else await on_daemon_thread(lambda: _read_out(call()), f"tool-{tool_name}")
            )
            try:
                # A sync decorator around an async function also gives an awaitable.
                return await result if inspect.isawaitable(result) else result
            except SystemExit as error:  # It would stop the loop that every session shares.
                raise RuntimeError(f"the function raised {error!r}") from error

        made: FunctionTool[P, R] = FunctionTool(
            name=tool_name,
            description=(inspect.getdoc(function) or "") if description is None else description,
            parameters=signature.schema,
            read_only=read_only,
            idempotent=idempotent,
            parallel_safe=parallel_safe,
            timeout=timeout,
            stoppable=is_async,
            body=body,
            function=function,
        )
        functools.update_wrapper(made, function, updated=())
        return made

    return define if function is None else define(function)


def _read_out(result: object) -> object:
    """On the function's own thread, as a generator may block and a SQLite cursor works on no other."""
    if isinstance(result, str | bytes | bytearray | memoryview | ToolOutput) or inspect.isawaitable(result):
        return result
    data = as_data(result)
    # A date, say, is shown as JSON, unlike text that the function returned.
    return result if isinstance(data, str) else data
