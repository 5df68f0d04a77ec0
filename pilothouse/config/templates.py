"""A decision agent's templates and conditions. Values are never read as templates themselves."""

import functools
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jinja2 import ChainableUndefined, Template, TemplateSyntaxError, meta
from jinja2.environment import TemplateExpression
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import JsonValue

from pilothouse.errors import PilothouseError, one_line
from pilothouse.limits import MAX_REPLY_LENGTH
from pilothouse.text import storable

VARIABLES = ("parameters", "result", "context", "error", "reason", "fallback_reason", "candidates", "invalid")
_MAX_EXPONENT = 100


class TemplateFailed(PilothouseError):
    """A template could not be filled in with these values."""


class _Missing(ChainableUndefined):
    """It may be tested for, but a reply with a hole in it is never sent."""

    __slots__ = ()
    __str__ = __iter__ = __len__ = ChainableUndefined._fail_with_undefined_error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`result.items` is the key, if there is one, and not the method."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Either side may be a number that a user typed."""
        if operator == "**" and abs(right) > _MAX_EXPONENT:
            raise SecurityError(f"an exponent is over {_MAX_EXPONENT}")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sequence) and len(repeated) * times > MAX_REPLY_LENGTH:
                raise SecurityError(f"a repetition is longer than {MAX_REPLY_LENGTH}")
        return super().call_binop(context, operator, left, right)


def _as_text(value: object) -> object:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value


_SANDBOX = _Sandbox(undefined=_Missing, finalize=_as_text)


@functools.lru_cache(maxsize=4096)
def _template(source: str) -> Template:
    return _SANDBOX.from_string(source)


@functools.lru_cache(maxsize=4096)
def _condition(source: str) -> TemplateExpression:
    return _SANDBOX.compile_expression(source)


def render(source: str, variables: Mapping[str, object]) -> str:
    pieces, length = [], 0
    try:
        for piece in _template(source).generate(variables):
            if (length := length + len(piece)) > MAX_REPLY_LENGTH:
                raise SecurityError(f"it is longer than {MAX_REPLY_LENGTH} characters")
            pieces.append(piece)
    except Exception as error:
        raise TemplateFailed(one_line(error)) from error
    return storable("".join(pieces).strip())


def render_value(template: JsonValue, variables: Mapping[str, object]) -> JsonValue:
    """Fills in each string. One that is a single `{{ expression }}` keeps the type of its value."""
    if isinstance(template, dict):
        return {key: render_value(part, variables) for key, part in template.items()}
    if isinstance(template, list):
        return [render_value(part, variables) for part in template]
    if not isinstance(template, str):
        return template
    if (expression := _sole_expression(template)) is None:
        return render(template, variables)
    try:
        text = json.dumps(expression(**variables), allow_nan=False, default=_as_list)
    except Exception as error:
        raise TemplateFailed(one_line(error)) from error
    value: JsonValue = json.loads(text)
    return value


@functools.lru_cache(maxsize=4096)
def _sole_expression(source: str) -> TemplateExpression | None:
    if not (braced := re.fullmatch(r"\s*\{\{[-+]?(.*?)-?\}\}\s*", source, re.S)):
        return None
    try:
        return _SANDBOX.compile_expression(braced[1], undefined_to_none=False)
    except TemplateSyntaxError:
        # As in "{{ first }} {{ last }}".
        return None


def _as_list(value: Iterable[object]) -> list[object]:
    """Filters such as `map` give generators. A missing value fails here."""
    return list(value)


def holds(condition: str, context: Mapping[str, object]) -> bool:
    """False too if the context lacks what it takes to say."""
    try:
        return bool(_condition(condition)(context=context))
    except Exception:
        return False


def check_template(source: str, variables: Collection[str]) -> None:
    """Raises ValueError."""
    try:
        used = meta.find_undeclared_variables(_SANDBOX.parse(source))
    except TemplateSyntaxError as error:
        raise ValueError(
            f"is not a valid template (line {error.lineno}: {error.message}); correct it"
        ) from None
    if unknown := sorted(used.difference(variables)):
        raise ValueError(f"uses {unknown[0]}, which it does not have; use one of: {', '.join(variables)}")


def check_condition(source: str) -> None:
    """Raises ValueError."""
    try:
        _condition(source)
    except TemplateSyntaxError as error:
        raise ValueError(
            f"""is not a valid condition ({error.message}); write one such as "context.tier == 'gold'\""""
        ) from None
    check_template(f"{{{{ {source} }}}}", ["context"])
