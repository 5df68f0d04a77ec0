"""Client tools: external tools that a request brings for its own turn."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from jsonschema.protocols import Validator

from pilothouse.errors import ConfigError, Refused, invalid, one_line
from pilothouse.limits import KIB, MAX_CLIENT_TOOL_BYTES, MAX_CLIENT_TOOLS
from pilothouse.log.gated import SEARCH_TOOL
from pilothouse.log.readable import payload
from pilothouse.schemas import bounded_validator, without_text
from pilothouse.tools.definition import Tool, external_tool
from pilothouse.tools.schemas import checked_dialect
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE
from pilothouse.v1.events_pb2 import ToolSchema


def check_client_tools(schemas: Sequence[ToolSchema]) -> None:
    size = sum(schema.ByteSize() for schema in schemas)
    if len(schemas) > MAX_CLIENT_TOOLS or size > MAX_CLIENT_TOOL_BYTES:
        raise Refused(
            REFUSAL_REASON_TOO_LARGE,
            f"the request has {len(schemas)} client tools in {size} bytes",
            f"send at most {MAX_CLIENT_TOOLS}, within {MAX_CLIENT_TOOL_BYTES // KIB} KiB together",
        )
    taken = {SEARCH_TOOL}
    for schema in schemas:
        if schema.name in taken:
            raise invalid(f"the client tool name {schema.name} is reserved or given twice", "rename the tool")
        taken.add(schema.name)
        try:
            _checked(schema.name, schema.parameters)
        except ConfigError as error:
            cause, _, way_out = str(error).rpartition("; ")
            raise invalid(cause, way_out) from None
        except (RecursionError, AttributeError) as error:
            raise invalid(
                f"tool {schema.name}: its schema cannot be read ({one_line(error)})", "simplify it"
            ) from None


def client_tool(schema: ToolSchema) -> tuple[Tool, Validator]:
    """The tool, and a validator for one call. Nothing runs on the server, so it counts as read-only."""
    parameters = _checked(schema.name, schema.parameters)
    tool = external_tool(schema.name, schema.description, parameters, read_only=True, parallel_safe=True)
    return tool, bounded_validator(parameters)


# A front end sends the same tools with every request.
@functools.lru_cache(maxsize=256)
def _checked(name: str, parameters: bytes) -> dict[str, Any]:
    given = payload(parameters) if parameters.decode(errors="replace").encode() == parameters else None
    tool = external_tool(name, "", json.loads(json.dumps(given), object_hook=_without_patterns))
    checked_dialect(tool)
    return tool.parameters


def _without_patterns(part: dict[str, Any]) -> dict[str, Any]:
    """A client's regular expressions are in its own language's dialect, and one could stall the service."""
    if part.pop("patternProperties", None) is not None:
        part.pop("additionalProperties", None)
        part.pop("unevaluatedProperties", None)
    return without_text("pattern", part)
