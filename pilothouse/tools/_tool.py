"""What a tool is, what it gets and returns, and `@tool`, which makes one of a typed function."""

import functools
import inspect
import json
import math
import tempfile
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, TypeVar, overload

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.limits import TOOL_NAME
from pilothouse._common.tasks import on_daemon_thread
from pilothouse._common.text import storable
from pilothouse.errors import ConfigError, one_line
from pilothouse.tools._json import to_json_data
from pilothouse.v1.events_pb2 import ToolSchema

P = ParamSpec("P")
R = TypeVar("R")

_SHOWN_PROBLEMS = 5


class ToolError(Exception):
    """Fails a call. The message is the result that the model reads."""


class InvalidArguments(ToolError):
    """The arguments fit the schema but not the function's types, so it was not called."""


@dataclass(frozen=True)
class ToolContext:
    # The same on every attempt at one call, so it serves as an idempotency key.
    call_id: str
    session_id: str
    agent: str
    workspace: Path
    tenant: str = DEFAULT_TENANT
    _: KW_ONLY
    _temp_folder: Callable[[], Path | str] = field(default=tempfile.gettempdir, repr=False, compare=False)
    # A tool that is being cancelled may append what it has so far.
    partial_output: list[str] = field(default_factory=list, compare=False)
    # The call needed an approval, and has it.
    approved: bool = False
    # As the application gave them when it created the session.
    user: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def temp_folder(self) -> Path:
        """The session's own. It is made at its first use, and removed when the session is deleted."""
        return Path(self._temp_folder())


@dataclass(eq=False, kw_only=True)
class Tool:
    name: str
    description: str
    # The JSON Schema of the arguments.
    parameters: dict[str, Any]
    read_only: bool = False
    idempotent: bool = False
    parallel_safe: bool = False
    # In seconds. None means `[tools] timeout`.
    timeout: float | None = None
    # False when the body runs on a thread: cancelling it only stops the wait.
    stoppable: bool = True
    # A call goes on in a child session.
    starts_child: bool = False
    # The function that runs a call. None if a child session, a server or the application answers it.
    body: Callable[[dict[str, Any], ToolContext], Awaitable[object]] | None = None
    # Says why these arguments need an approval whatever policy allows, or gives "". It runs on a thread.
    approval_reason: Callable[[dict[str, Any], ToolContext], str] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and TOOL_NAME.fullmatch(self.name)):
            raise ConfigError(f"{self.name!r} cannot name a tool; use 1 to 64 letters, digits, _ and -")
        if not isinstance(self.description, str):
            raise ConfigError(f"tool {self.name}: its description is not text; give a string")
        if not (isinstance(self.parameters, dict) and self.parameters.get("type") == "object"):
            raise ConfigError(
                f"tool {self.name}: its parameters do not describe an object; "
                'give a JSON Schema whose type is "object", with the arguments as its properties'
            )
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf
        ):
            raise ConfigError(f"tool {self.name}: its timeout is {self.timeout!r}; give seconds, above 0")

    def schema(self) -> ToolSchema:
        parameters = json.dumps(self.parameters, separators=(",", ":")).encode()
        return ToolSchema(name=self.name, description=storable(self.description), parameters=parameters)


def external_tool(
    name: str,
    description: str,
    parameters: dict[str, Any],
    *,
    read_only: bool = False,
    parallel_safe: bool = False,
) -> Tool:
    """A tool with no body. A call suspends the turn until the application responds with its result."""
    return Tool(
        name=name,
        description=description,
        parameters=parameters,
        read_only=read_only,
        parallel_safe=parallel_safe,
    )


@dataclass(frozen=True)
class Attachment:
    """An image or a file, or with `uri` and no `data` a link to one."""

    media_type: str
    data: bytes = b""
    uri: str = ""
    name: str = ""


@dataclass(frozen=True)
class ToolOutput:
    text: str = ""
    attachments: Sequence[Attachment] = ()
    # Anything that can be JSON. It is logged for applications, and the model reads it if there is no text.
    structured: object = None
    is_error: bool = False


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
        if not inspect.isroutine(function):
            raise ConfigError(f"@tool got {function!r}; put it on a function, with options by keyword")
        tool_name = function.__name__ if name is None else name
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"tool {tool_name}: it is a generator; return one result instead of yielding")
        signature = _Signature(function, tool_name)
        is_async = inspect.iscoroutinefunction(function)

        async def body(arguments: dict[str, Any], context: ToolContext) -> object:
            call = functools.partial(function, **signature.bind(arguments, context))
            result = (
                call()
                if is_async
                else await on_daemon_thread(lambda: _materialize(call()), f"tool-{tool_name}")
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


def _materialize(result: object) -> object:
    """On the function's own thread, as a generator may block and a SQLite cursor works on no other."""
    if isinstance(result, str | bytes | bytearray | memoryview | ToolOutput) or inspect.isawaitable(result):
        return result
    data = to_json_data(result)
    # A date, say, is shown as JSON, unlike text that the function returned.
    return result if isinstance(data, str) else data


class _Signature:
    """A function's parameters. It imports pydantic late, so that importing this package stays quick."""

    def __init__(self, function: Callable[..., object], tool_name: str) -> None:
        from pydantic import TypeAdapter
        from pydantic.json_schema import GenerateJsonSchema

        class WithoutTitles(GenerateJsonSchema):
            """A field's title repeats its name, and would cost tokens in every request."""

            def field_title_should_be_set(self, schema: object) -> bool:
                return False

        parameters = [
            _typed(parameter, function, tool_name)
            for parameter in inspect.signature(function).parameters.values()
        ]
        self._context_names = [
            parameter.name
            for parameter in parameters
            if parameter.annotation in (ToolContext, ToolContext | None)
        ]
        shown = [parameter for parameter in parameters if parameter.name not in self._context_names]
        try:
            self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(_collector(shown))
            self.schema = self._adapter.json_schema(schema_generator=WithoutTitles)
        except Exception as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise ConfigError(
                f"tool {tool_name}: a parameter's type cannot be read from JSON: {cause}; "
                "use plain types, enums, dates, dataclasses or pydantic models"
            ) from error

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        """The keyword arguments to call the function with."""
        from pydantic_core import ValidationError, to_json

        try:
            # As JSON, since a strict model takes a string for a date or an enum only from JSON.
            values = self._adapter.validate_json(to_json(arguments))
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
                for problem in error.errors()[:_SHOWN_PROBLEMS]
            )
            raise InvalidArguments(f"Invalid arguments: {problems}. Correct them and call again.") from None
        return values | dict.fromkeys(self._context_names, context)


def _typed(
    parameter: inspect.Parameter, function: Callable[..., object], tool_name: str
) -> inspect.Parameter:
    """The parameter as a keyword, with any quoted annotation resolved."""
    where = f"tool {tool_name}: parameter {parameter.name}"
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ConfigError(f"{where} is {parameter.kind.description}; give each argument a plain name")
    if parameter.annotation is parameter.empty:
        fix = "pass a bound method, as in tool(shop.refund)" if parameter.name == "self" else "annotate it"
        raise ConfigError(f"{where} has no type; {fix}")
    # One at a time, so that a return type imported only for type checkers does no harm.
    holder = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        annotation = typing.get_type_hints(holder, namespace, include_extras=True)[parameter.name]
    except Exception as error:
        raise ConfigError(
            f"{where} has a type that cannot be resolved: {one_line(error)}; "
            "define or import it at the top of the module"
        ) from error
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation)


def _collector(parameters: list[inspect.Parameter]) -> Any:
    """A function that takes these and returns them. A pydantic model would reserve names such as `json`."""

    def collect(**values: Any) -> dict[str, Any]:
        return values

    collector: Any = collect
    collector.__signature__ = inspect.Signature(parameters)
    collector.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return collector
