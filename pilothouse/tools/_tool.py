"""What a tool is, what it gets and returns, and `@tool`, which makes one of a typed function."""

import functools
import inspect
import json
import math
import re
import string
import tempfile
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, overload
from weakref import WeakKeyDictionary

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
# In the order in which they run.
HOOKS = ("check", "ask_if", "summary")
# Set in a workflow. There, a tool that is called as a function would pass no check, and be repeated.
on_direct_call: ContextVar[Callable[[str], None] | None] = ContextVar("on_direct_call", default=None)


class ToolError(Exception):
    """Fails a call. The message is the result that the model reads."""


class InvalidArguments(ToolError):
    """The arguments fit the schema but not the function's types, so it was not called."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        # What is wrong, without the advice to the model.
        self.problem = problem or message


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


Hook: TypeAlias = Callable[[ToolContext, dict[str, Any]], R | Awaitable[R]]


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
    # Cleared for the runtime's own tools whose effects stay within it. The agent's lists still apply.
    needs_approval: bool = True
    # The function that runs a call. None if a child session, a server or the application answers it.
    body: Callable[[dict[str, Any], ToolContext], Awaitable[object]] | None = None
    # Gives the values that the function would get for these arguments. Raises InvalidArguments.
    convert: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    # See `tool` for these four.
    check: Hook[bool | str | None] | None = None
    ask_if: Hook[bool | str | None] | None = None
    summary: Hook[str] | str | None = None
    aliases: Sequence[str] = ()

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
        self._validate_aliases()
        for name in HOOKS:
            if name == "summary" and isinstance(self.summary, str):
                self._validate_template(self.summary)
            elif (hook := getattr(self, name)) is not None and not _takes_two_arguments(hook):
                raise ConfigError(
                    f"tool {self.name}: its {name} cannot be called as {name}(context, arguments); "
                    "give a function with those two parameters"
                )

    def _validate_aliases(self) -> None:
        if not isinstance(self.aliases, list | tuple) or not all(
            isinstance(alias, str) and TOOL_NAME.fullmatch(alias) for alias in self.aliases
        ):
            raise ConfigError(
                f"tool {self.name}: its aliases are {self.aliases!r}; give a list of its earlier names"
            )
        if len(set(self.names)) < len(self.names):
            raise ConfigError(f"tool {self.name}: its aliases repeat a name; give each earlier name once")

    def _validate_template(self, template: str) -> None:
        known = self.parameters.get("properties", {})
        try:
            fields = [part[1] for part in string.Formatter().parse(template) if part[1] is not None]
        except ValueError as error:
            raise ConfigError(f"tool {self.name}: its summary has {error}; double a literal brace") from None
        for each in fields:
            if re.split(r"[.\[]", each)[0] not in known:
                raise ConfigError(
                    f"tool {self.name}: its summary has {{{each}}}, which is not a parameter; "
                    f"use one of: {', '.join(known) or 'none'}"
                )

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def hooks(self) -> tuple[str, ...]:
        """Those of HOOKS that it has."""
        return tuple(name for name in HOOKS if getattr(self, name) is not None)

    @property
    def uses_threads(self) -> bool:
        return not self.stoppable or any(
            callable(hook) and not inspect.iscoroutinefunction(hook)
            for hook in (self.check, self.ask_if, self.summary)
        )

    def schema(self) -> ToolSchema:
        parameters = json.dumps(self.parameters, separators=(",", ":")).encode()
        return ToolSchema(name=self.name, description=storable(self.description), parameters=parameters)


def _takes_two_arguments(hook: Any) -> bool:
    try:
        inspect.signature(hook).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True


def external_tool(
    name: str,
    description: str,
    parameters: dict[str, Any],
    *,
    read_only: bool = False,
    parallel_safe: bool = False,
    check: Hook[bool | str | None] | None = None,
    ask_if: Hook[bool | str | None] | None = None,
    summary: Hook[str] | str | None = None,
    aliases: Sequence[str] = (),
) -> Tool:
    """A tool with no body. A call suspends the turn until the application responds with its result.

    The options are those of `tool`. A client tool cannot have the last four.
    """
    return Tool(
        name=name,
        description=description,
        parameters=parameters,
        read_only=read_only,
        parallel_safe=parallel_safe,
        check=check,
        ask_if=ask_if,
        summary=summary,
        aliases=aliases,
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
        if not self.read_only and (refuse := on_direct_call.get()):
            refuse(self.name)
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
    check: Hook[bool | str | None] | None = None,
    ask_if: Hook[bool | str | None] | None = None,
    summary: Hook[str] | str | None = None,
    aliases: Sequence[str] = (),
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
    check: Hook[bool | str | None] | None = None,
    ask_if: Hook[bool | str | None] | None = None,
    summary: Hook[str] | str | None = None,
    aliases: Sequence[str] = (),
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
    check: Hook[bool | str | None] | None = None,
    ask_if: Hook[bool | str | None] | None = None,
    summary: Hook[str] | str | None = None,
    aliases: Sequence[str] = (),
) -> object:
    """Makes a tool of a sync or async function. Its signature is the schema, its docstring the description.

    `read_only`: it changes nothing, so it needs no approval and may run again after a crash.
    `idempotent`: repeating it with the same `ToolContext.call_id` is harmless, so it too may run again.
    `parallel_safe`: it may overlap other such calls of the same step.
    `aliases`: its earlier names, so that it takes the calls that were logged under them.

    Three hooks, sync or async, get `(context, arguments)`, with the values that the function would get:
    `check` refuses a call before anyone is asked, and again before it starts, by raising ToolError or by
    returning a message or False. None and True let it pass.
    `ask_if` returns True or a reason to ask for an approval, False to run unasked, or None to leave it to
    the agent's policy. The agent's `deny` and `ask` lists and its guard still win.
    `summary` words the request for the approver. It may be a format string, such as "Refund {amount}".
    """

    def define(function: Callable[P, R]) -> FunctionTool[P, R]:
        if not inspect.isroutine(function):
            raise ConfigError(f"@tool got {function!r}; put it on a function, with options by keyword")
        tool_name = function.__name__ if name is None else name
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"tool {tool_name}: it is a generator; return one result instead of yielding")
        signature = _signature_of(function, tool_name)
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
            parameters=deepcopy(signature.schema),
            read_only=read_only,
            idempotent=idempotent,
            parallel_safe=parallel_safe,
            timeout=timeout,
            stoppable=is_async,
            body=body,
            convert=signature.convert,
            check=check,
            ask_if=ask_if,
            summary=summary,
            aliases=aliases,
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
        return self.convert(arguments) | dict.fromkeys(self._context_names, context)

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """In the parameters' own types, and with their defaults."""
        from pydantic_core import ValidationError, to_json

        try:
            # As JSON, since a strict model takes a string for a date or an enum only from JSON.
            return self._adapter.validate_json(to_json(arguments))
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
                for problem in error.errors()[:_SHOWN_PROBLEMS]
            )
            message = f"Invalid arguments: {problems}. Correct them and call again."
            raise InvalidArguments(message, problems) from None


_OF_METHODS: WeakKeyDictionary[object, _Signature] = WeakKeyDictionary()


def _signature_of(function: Callable[..., object], tool_name: str) -> _Signature:
    """A method's is the same for every instance. Each start makes the built-in tools of methods."""
    if not (inspect.ismethod(function) and inspect.isfunction(function.__func__)):
        return _Signature(function, tool_name)
    if function.__func__ not in _OF_METHODS:
        _OF_METHODS[function.__func__] = _Signature(function, tool_name)
    return _OF_METHODS[function.__func__]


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
