"""Python types as the form of an answer. The runner and the clients read an answer the same way."""

from typing import TYPE_CHECKING, Any, get_origin

from pilothouse._common.text import clip

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MAX_CORRECTIONS = 3
CORRECTION = "[Your answer was not accepted: {}. Answer again, in full.]"

_SHOWN_PROBLEMS = 5
_PROBLEM_BYTES = 2048


def adapter_for(answer_type: Any) -> "TypeAdapter[Any]":
    # Imported late, so that a program with no such types never loads pydantic.
    from pydantic import TypeAdapter

    return TypeAdapter(answer_type)


def is_type(given: object) -> bool:
    """Such as a class, `list[Order]` or `Order | None`, as opposed to a JSON Schema."""
    return isinstance(given, type) or get_origin(given) is not None


def problem_in(error: Exception) -> str:
    """What a validator raised, worded for the model."""
    from pydantic import ValidationError

    said = str(error)
    if isinstance(error, ValidationError):
        problems = []
        for problem in error.errors(include_url=False, include_input=False)[:_SHOWN_PROBLEMS]:
            place = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
            problems.append(f"{place}: {message}" if place else message)
        said = "; ".join(problems)
    return clip(said.strip().rstrip("."), _PROBLEM_BYTES) or "it is not valid"
