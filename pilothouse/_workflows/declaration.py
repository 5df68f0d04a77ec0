"""`@workflow`, which makes an agent of an async function."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, Generic, ParamSpec, TypeVar, overload

from pilothouse._workflows.results import annotation_of
from pilothouse.config._code import WorkflowCode
from pilothouse.config._declarations import Agent, schema_of_type
from pilothouse.errors import ConfigError, one_line
from pilothouse.tools import Tool

P = ParamSpec("P")
R = TypeVar("R")
_Function = Callable[P, Coroutine[Any, Any, R]]
_Tools = Sequence[Tool | Callable[..., Any] | str]

# A step costs no model request, so the limit only has to end a loop that never would.
MAX_STEPS = 10_000
_USAGE = "write it as async def name(flow, text)"


class Workflow(Agent, Generic[P, R]):
    """An agent whose steps are a function's awaits. Called with a `flow`, it runs as part of that one."""

    def __init__(self, function: _Function[P, R], /, name: str | None = None, **keys: Any) -> None:
        if not inspect.iscoroutinefunction(function) or not inspect.isroutine(function):
            raise ConfigError(f"@workflow got {function!r:.80}, which is not an async function; {_USAGE}")
        self._function: _Function[P, R] = function
        self._keys = keys
        name = function.__name__ if name is None else name
        try:
            code, defaults = _read_signature(function)
        except ValueError as error:
            raise ConfigError(f"workflow {name}: {error}") from error.__cause__
        description = (inspect.getdoc(function) or "").partition("\n\n")[0]
        defaults |= {"description": description, "max_steps": MAX_STEPS}
        super().__init__(name, **defaults | keys)
        self._declaration = replace(self._declaration, code=replace(self._declaration.code, workflow=code))
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        return self._function(*args, **kwargs)

    def replace(self, **changes: Any) -> "Workflow[P, R]":
        """A copy with these arguments changed."""
        return Workflow(self._function, **{"name": self.name, **self._keys, **changes})

    def __repr__(self) -> str:
        return f"Workflow({self.name!r})"


@overload
def workflow(function: _Function[P, R], /) -> Workflow[P, R]: ...


@overload
def workflow(
    *, name: str | None = None, tools: _Tools = (), **keys: Any
) -> Callable[[_Function[P, R]], Workflow[P, R]]: ...


def workflow(
    function: _Function[P, R] | None = None, /, *, name: str | None = None, tools: _Tools = (), **keys: Any
) -> object:
    """Makes an agent of `async def name(flow, input)`, which runs once for each turn. Raises ConfigError.

    The input and the answer are text, unless they are annotated with other types. `tools` are those that it
    may call. It may ask any other agent of the config, unless `subagents` lists some. `keys` are those of
    `[agents.NAME]`, such as `allow` or `budget`.
    """
    define = functools.partial(Workflow, name=name, tools=tools, **keys)
    return define if function is None else define(function)


def _read_signature(function: Callable[..., Any]) -> tuple[WorkflowCode, dict[str, Any]]:
    """With the keys that its annotations stand for."""
    signature = inspect.signature(function)
    count = next((count for count in (2, 1) if _takes(signature, count)), 0)
    if not count:
        raise ValueError(f"it takes ({', '.join(signature.parameters)}); {_USAGE}")
    defaults: dict[str, Any] = {}
    if (returned := _annotation(function, "return")) not in (Any, object, type(None)):
        schema_of_type("its return type", returned)
        defaults["output_type"] = returned
    if count == 1:
        return WorkflowCode(function, takes_input=False), defaults
    given = _annotation(function, list(signature.parameters)[:2][-1])
    if given in (Any, object, str):
        return WorkflowCode(function, wants_text=given is str), defaults
    adapter, schema = schema_of_type("its input's type", given)
    if schema.get("type") == "object":
        defaults["request_schema"] = schema
    return WorkflowCode(function, input_type=adapter), defaults


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _annotation(function: Callable[..., Any], name: str) -> Any:
    try:
        return annotation_of(function, name)
    except Exception as error:
        raise ValueError(
            f"the type of its {name} cannot be resolved: {one_line(error)}; define or import it above"
        ) from error
