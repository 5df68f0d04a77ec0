"""Asks for an answer that fits a schema: always in the prompt, and natively where that is safe."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from pilothouse._common.limits import MAX_SCHEMA_BYTES
from pilothouse._common.schemas.pointers import pointed_at
from pilothouse.model import ModelRequest
from pilothouse_runner.providers.wire import Json

# The setting by which the model's `answer_format` reaches the log. No server gets it.
SETTING = "answer_format"
_INSTRUCTION = (
    "Your final answer must fit this JSON Schema:\n{}\n"
    "Write one JSON value that holds your answer: not the schema, no other text and no code fence."
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
# With any of these, a subset could shut out every answer that fits.
_INEXPRESSIBLE = (
    *("allOf", "if", "patternProperties", "prefixItems", "minProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"),
)
_MAX_DEPTH = 10
_MAX_PARTS = 1000
# What OpenAI's strict mode enforces beyond the shape, and its limit on one schema.
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems")
_MAX_ENUM_VALUES = 250


def system_prompt(request: ModelRequest) -> str:
    """Some servers ignore a native schema, and others enforce it without showing it to the model."""
    return with_schema_note(request.system, request.answer_schema)


def with_schema_note(system: str, schema: str) -> str:
    return "\n\n".join(filter(None, (system, _INSTRUCTION.format(schema)))) if schema else system


def tools_prevent_native_schema(request: ModelRequest) -> bool:
    """Many servers cannot call a tool while they enforce a schema, or refuse to be given both."""
    return bool(request.tools) and request.settings.get(SETTING) not in ("native", "prompt")


def native_schema(request: ModelRequest) -> Json | None:
    if not request.answer_schema or request.settings.get(SETTING) == "prompt":
        return None
    return None if tools_prevent_native_schema(request) else json.loads(request.answer_schema)


def openai_format(request: ModelRequest) -> Json | None:
    """Its protocols take only an object, and in strict mode only one with no optional property."""
    if not (schema := native_schema(request)):
        return None
    closed = subset(schema, also=_BOUNDS)
    if closed and closed.get("type") == "object":
        parts = list(parts_of(closed))
        all_required = all(
            len(part["properties"]) == len(part["required"]) for part in parts if "properties" in part
        )
        if all_required and sum(len(part.get("enum", ())) for part in parts) <= _MAX_ENUM_VALUES:
            return {"name": "answer", "schema": closed, "strict": True}
    return {"name": "answer", "schema": schema, "strict": False} if schema.get("type") == "object" else None


def subset(schema: Json, also: Collection[str] = ()) -> Json | None:
    """The schema in the keywords that both providers enforce and those in `also`, if it has such a form.

    Objects are closed and references written out. What is left out is still checked by the runner.
    """
    try:
        return _Subset(schema, also).of(schema, depth=0)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return None


def parts_of(schema: Json) -> Iterator[Json]:
    """Of a subset: itself, and every schema within it."""
    yield schema
    items = [schema["items"]] if "items" in schema else []
    for part in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *items):
        yield from parts_of(part)


class _Subset:
    def __init__(self, root: Json, also: Collection[str]) -> None:
        self._root = root
        self._also = also
        self._parts = 0
        self._written_out = 0

    def of(self, part: Any, depth: int) -> Json:
        self._parts += 1
        if not isinstance(part, dict) or depth > _MAX_DEPTH or self._parts > _MAX_PARTS:
            raise ValueError("open, recursive or too large")
        if any(word in part for word in _INEXPRESSIBLE):
            raise ValueError("inexpressible")
        notes = {word: part[word] for word in ("title", "description") if word in part}
        choices = part.get("anyOf") or part.get("oneOf")
        if ("$ref" in part or choices) and ("properties" in part or "required" in part):
            raise ValueError("two shapes at once")
        if "$ref" in part:
            return self.of(self._target(part["$ref"]), depth) | notes
        if choices:
            return {"anyOf": [self.of(choice, depth) for choice in choices], **notes}
        if "enum" in part or "const" in part:
            return _literals([part["const"]] if "const" in part else part["enum"]) | notes
        return self._typed(part, depth) | notes

    def _typed(self, part: Json, depth: int) -> Json:
        types = part["type"] if isinstance(part["type"], list) else [part["type"]]
        if not all(name in _TYPES for name in types):
            raise ValueError("unknown type")
        kept = {word: value for word, value in part.items() if word == "type" or word in self._also}
        if part.get("format") in _FORMATS:
            kept["format"] = part["format"]
        if "array" in types:
            kept["items"] = self.of(part["items"], depth + 1)
        if "object" in types:
            properties, required = part.get("properties", {}), part.get("required", [])
            if part.get("additionalProperties", not properties) is not False or {*required} - {*properties}:
                raise ValueError("it has keys that it does not list")
            inner = {name: self.of(value, depth + 1) for name, value in properties.items()}
            kept |= {"properties": inner, "required": required, "additionalProperties": False}
        return kept

    def _target(self, reference: str) -> Any:
        target = pointed_at(self._root, reference)
        self._written_out += len(json.dumps(target))
        if self._written_out > MAX_SCHEMA_BYTES:
            raise ValueError("its references multiply it")
        return target


def _literals(values: list[Any]) -> Json:
    names = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(names[type(value)], []).append(value)
    choices = [{"type": name, "enum": listed} for name, listed in by_type.items()]
    return {"anyOf": choices} if len(choices) > 1 else choices[0]
