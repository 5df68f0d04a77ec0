"""Checks a tool's JSON Schema."""

import json

from jsonschema import SchemaError
from jsonschema.protocols import Validator
from referencing.exceptions import Unresolvable

from pilothouse.errors import ConfigError, one_line
from pilothouse.schemas import check_schema
from pilothouse.tools.definition import Tool


def checked_dialect(tool: Tool) -> type[Validator]:
    """Raises ConfigError unless the tool's schema is valid and stands on its own."""
    schema = tool.parameters
    try:
        json.dumps(schema, allow_nan=False)
        return check_schema(schema)
    except SchemaError as error:
        raise ConfigError(
            f"tool {tool.name}: its parameters are not a valid JSON Schema at {error.json_path}: "
            f"{error.message}; correct that part"
        ) from None
    except Unresolvable as error:
        raise ConfigError(
            f"tool {tool.name}: its schema refers to {error.ref}, which is not part of it and is "
            "never fetched; put the definition under $defs"
        ) from None
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"tool {tool.name}: its parameters are not JSON: {one_line(error)}; use plain values"
        ) from None
