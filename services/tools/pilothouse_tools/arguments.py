"""Checks a model's arguments against a tool's schema. What is wrong is refused, never repaired."""

from itertools import islice
from typing import Any

from jsonschema.protocols import Validator

from pilothouse.nesting import nests_deeper
from pilothouse.schemas import NO_REMOTE_SCHEMAS, PROBLEM_BYTES, SHOWN_PROBLEMS, describe
from pilothouse.strict_json import read_json
from pilothouse.text import clip
from pilothouse.tools import Tool, ToolError
from pilothouse.tools.schemas import checked_dialect

MAX_DEPTH = 64


class ArgumentParser:
    def __init__(self, tool: Tool, validator: Validator | None = None) -> None:
        self._name = tool.name
        self._validator = validator or checked_dialect(tool)(tool.parameters, registry=NO_REMOTE_SCHEMAS)
        self._usage = _usage(tool)

    def parse(self, raw: bytes) -> dict[str, Any]:
        try:
            arguments = _decode(raw)
        except ValueError as error:
            raise self._refusal(clip(str(error), PROBLEM_BYTES)) from None
        try:
            errors = list(islice(self._validator.iter_errors(arguments), SHOWN_PROBLEMS))
        except Exception as error:
            # A reference can lead to a part of the schema that nothing has checked.
            raise self._refusal(f"it cannot be checked against its schema ({type(error).__name__})") from None
        if errors:
            raise self._refusal("; ".join(map(describe, errors)))
        return arguments

    def _refusal(self, problem: str) -> ToolError:
        return ToolError(f"Invalid arguments for {self._name}: {problem}. {self._usage}")


def _usage(tool: Tool) -> str:
    required = tool.parameters.get("required", [])
    keys = [key if key in required else f"{key} (optional)" for key in tool.parameters.get("properties", {})]
    return f"Call it again with one JSON object{' with the keys: ' + ', '.join(keys) if keys else ''}."


def _decode(raw: bytes) -> dict[str, Any]:
    arguments = read_json(raw) if raw.strip() else {}
    if not isinstance(arguments, dict):
        raise ValueError("it is not a JSON object")
    if raw.count(b"{") + raw.count(b"[") > MAX_DEPTH and nests_deeper(arguments, MAX_DEPTH):
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return arguments
