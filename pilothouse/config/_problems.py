"""Words a validation error as one line: the key, the cause and the fix."""

import difflib
import typing
from collections.abc import Sequence

from pydantic import BaseModel, ValidationError

from pilothouse.config._actions import ActionSpace


def describe(error: ValidationError, root: type[BaseModel], *, is_toml: bool = True) -> str:
    """`root` is the section that was validated."""
    # A misspelt key also shows up as a missing one, and the misspelling is the cause.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    location = [part for part in problem["loc"] if part != "[key]"]
    key = ".".join(str(part) if str(part).isprintable() else repr(part) for part in location)
    match problem["type"]:
        case "extra_forbidden" if location[:-2] == ["agents"] and location[-1] in ActionSpace.model_fields:
            return f"unknown key {key}; did you mean {key.rpartition('.')[0]}.decision.{location[-1]}?"
        case "extra_forbidden":
            return unknown_key(key, _keys_at(root, location[:-1]))
        case "missing":
            return f"{key} is missing; add it"
        case "list_type":
            return f'{key} must be a list; write it as ["..."]'
        case "model_type" | "dict_type":
            return f"{key} must be a table; write it as [{key}]" if is_toml else f"{key} must be a dict"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} is not valid; {message}" if key else message


def unknown_key(key: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(key.rpartition(".")[2].lower(), known, n=1)
    fix = f"did you mean {close[0]}?" if close else f"remove it, or use one of: {', '.join(known)}"
    return f"unknown key {key}; {fix}"


def _keys_at(root: type[BaseModel], location: list[int | str]) -> list[str]:
    """The keys of the section that a validation error points into."""
    section: typing.Any = root
    for part in location:
        if isinstance(section, type) and issubclass(section, BaseModel):
            section = typing.get_type_hints(section)[str(part)]
        else:
            section = typing.get_args(section)[-1]
        if type(None) in typing.get_args(section):
            section = typing.get_args(section)[0]
    return [field.alias or name for name, field in section.model_fields.items()]
