"""Checks JSON against a JSON Schema, with bounded work and without fetching anything."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import referencing
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from pydantic_core import SchemaError as PatternError
from pydantic_core import SchemaValidator, core_schema
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, SchemaResource

from pilothouse.errors import one_line
from pilothouse.strict_json import read_json
from pilothouse.text import clip

# jsonschema's default registry downloads what it lacks. This one has no way to.
NO_REMOTE_SCHEMAS: referencing.Registry[Any] = referencing.Registry()
# A small schema can take for ever, through references that branch.
_KEYWORD_CHECKS = 20_000
SHOWN_PROBLEMS = 5
PROBLEM_BYTES = 400

_checks_left: ContextVar[Iterator[int]] = ContextVar("checks_left")

Schema = bytes | Mapping[str, Any]


def misfit(schema: Schema, document: bytes) -> str | None:
    """Why the document is not JSON that fits the schema, such as `age: 'x' is not of type 'integer'`."""
    try:
        value = read_json(document)
    except ValueError as error:
        return clip(str(error), PROBLEM_BYTES)
    try:
        parsed = json.loads(schema) if isinstance(schema, bytes) else dict(schema)
        validator = bounded_validator(parsed, _KEYWORD_CHECKS + len(document))
        errors = list(itertools.islice(validator.iter_errors(value), SHOWN_PROBLEMS))
    except (OverflowError, RecursionError):
        return "checking it against the schema takes too many steps"
    except Exception as error:
        # A reference can lead to a part of the schema that nothing has checked.
        return clip(f"it cannot be checked against the schema ({one_line(error)})", PROBLEM_BYTES)
    return "; ".join(map(describe, errors)) or None


def schema_fault(schema: Schema, *, trusted: bool = True) -> str | None:
    """Why it is not a JSON Schema that stands on its own. An untrusted one must also match in linear time."""
    try:
        parsed = read_json(schema if isinstance(schema, bytes) else json.dumps(dict(schema)).encode())
        if not isinstance(parsed, dict):
            return "it is not a JSON object"
        check_schema(parsed)
        if not trusted:
            json.loads(json.dumps(parsed), object_hook=_refuse_backtracking)
    except SchemaError as error:
        return clip(f"it is not a valid JSON Schema at {error.json_path}: {error.message}", PROBLEM_BYTES)
    except Unresolvable as error:
        return clip(f"it refers to {error.ref}, which is not part of it and is never fetched", PROBLEM_BYTES)
    except (TypeError, ValueError, AttributeError, RecursionError, OverflowError) as error:
        return clip(str(error), PROBLEM_BYTES)
    return None


def check_schema(schema: dict[str, Any]) -> type[Validator]:
    """Its dialect. Raises SchemaError, or Unresolvable for a `$ref` that leads out of it."""
    dialect = _dialect(schema)
    dialect.check_schema(schema)
    resource = referencing.Resource.from_contents(schema, DRAFT202012)
    _resolve_references(resource, NO_REMOTE_SCHEMAS.resolver_with_root(resource))
    return dialect


def bounded_validator(schema: dict[str, Any], max_checks: int = _KEYWORD_CHECKS) -> Validator:
    """For one document, to be checked at once. It raises OverflowError after that many keywords."""
    _checks_left.set(itertools.count(max_checks, -1))
    # A `$schema` would switch back to the validator that does not count.
    plain = json.loads(json.dumps(schema), object_hook=functools.partial(without_text, "$schema"))
    return _counting(_dialect(schema))(plain, registry=NO_REMOTE_SCHEMAS)


@functools.cache
def _counting(dialect: Any) -> Callable[..., Validator]:
    """Making the class costs more than most checks."""

    def counted(check: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            if next(_checks_left.get()) < 0:
                raise OverflowError
            return check(*arguments)

        return run

    keywords = {word: counted(check) for word, check in (dialect.VALIDATORS | {"pattern": _pattern}).items()}
    counting: type[Validator] = validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]
    return counting


def describe(error: ValidationError) -> str:
    # For `anyOf` and its kin, the branch that came closest says most.
    error = best_match([error]) or error
    where = ".".join(map(str, error.absolute_path))
    return clip(f"{where}: {error.message}" if where else error.message, PROBLEM_BYTES)


def without_text(keyword: str, part: dict[str, Any]) -> dict[str, Any]:
    """A property of that name stays, since its value is a schema."""
    return {key: value for key, value in part.items() if key != keyword or not isinstance(value, str)}


def _dialect(schema: dict[str, Any]) -> type[Validator]:
    return validators.validator_for({"$schema": str(schema.get("$schema"))}, default=Draft202012Validator)


def _resolve_references(resource: SchemaResource, resolver: Any) -> None:
    """Finds a dead `$ref` at once, where its author sees it, instead of at some later check."""
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for part in resource.subresources():
        _resolve_references(part, resolver.in_subresource(part))


def _pattern(validator: Validator, pattern: str, value: object, schema: Any) -> Iterator[ValidationError]:
    if (linear := _linear_matcher(pattern)) is None:
        yield from Draft202012Validator.VALIDATORS["pattern"](validator, pattern, value, schema)
    elif isinstance(value, str) and not linear.isinstance_python(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


@functools.lru_cache(maxsize=256)
def _linear_matcher(pattern: str) -> SchemaValidator | None:
    """Python's own engine backtracks, so one pattern could stall the service."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except PatternError:
        return None


def _refuse_backtracking(part: dict[str, Any]) -> dict[str, Any]:
    if "patternProperties" in part:
        raise ValueError("it has patternProperties, where only propertyNames is supported")
    if isinstance(pattern := part.get("pattern"), str) and _linear_matcher(pattern) is None:
        raise ValueError(f"the pattern {pattern!r} looks around, refers back or is too large")
    return part
