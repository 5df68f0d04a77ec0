"""Turns a function's signature into a JSON Schema, and JSON arguments into typed values."""

import inspect
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from pilothouse.errors import ConfigError, one_line
from pilothouse.tools.definition import InvalidArguments, ToolContext

_SHOWN_PROBLEMS = 5


class _SchemaWithoutTitles(GenerateJsonSchema):
    """A field's title repeats its name, and would cost tokens in every request."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., object], tool_name: str) -> None:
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
            self._adapter = _adapter(shown)
            self.schema = self._adapter.json_schema(schema_generator=_SchemaWithoutTitles)
        except Exception as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise ConfigError(
                f"tool {tool_name}: a parameter's type cannot be read from JSON: {cause}; "
                "use plain types, enums, dates, dataclasses or pydantic models"
            ) from error

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        """The keyword arguments to call the function with."""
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


def _adapter(parameters: list[inspect.Parameter]) -> TypeAdapter[dict[str, Any]]:
    """Validates a call to a stand-in. A model would not do: it reserves names such as `json`."""

    def collect(**values: Any) -> dict[str, Any]:
        return values

    stand_in: Any = collect
    stand_in.__signature__ = inspect.Signature(parameters)
    stand_in.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return TypeAdapter(stand_in)
