"""Client tools: external tools that a request brings for its own turn."""

import functools
from collections.abc import Sequence
from typing import Any

from pilothouse._common.limits import KIB, MAX_CLIENT_TOOL_BYTES, MAX_CLIENT_TOOLS
from pilothouse._log.events import SEARCH_TOOL, payload
from pilothouse.errors import ConfigError, Refused, invalid
from pilothouse.tools._tool import Tool, external_tool
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_TOO_LARGE
from pilothouse.v1.events_pb2 import ToolSchema


def check_client_tools(schemas: Sequence[ToolSchema], kind: str = "client") -> None:
    """All but whether their parameters are valid schemas."""
    size = sum(schema.ByteSize() for schema in schemas)
    if len(schemas) > MAX_CLIENT_TOOLS or size > MAX_CLIENT_TOOL_BYTES:
        raise Refused(
            REFUSAL_REASON_TOO_LARGE,
            f"the request has {len(schemas)} {kind} tools in {size} bytes",
            f"send at most {MAX_CLIENT_TOOLS}, within {MAX_CLIENT_TOOL_BYTES // KIB} KiB together",
        )
    taken = {SEARCH_TOOL}
    for schema in schemas:
        if schema.name in taken:
            raise invalid(f"the {kind} tool name {schema.name} is reserved or given twice", "rename the tool")
        taken.add(schema.name)
        try:
            client_tool(schema)
        except ConfigError as error:
            cause, _, way_out = str(error).rpartition("; ")
            raise invalid(cause, way_out) from None


def client_tool(schema: ToolSchema) -> Tool:
    """Nothing runs on the server, so it counts as read-only."""
    return _tool(schema.name, schema.description, schema.parameters)


# A front end sends the same tools with every request.
@functools.lru_cache(maxsize=256)
def _tool(name: str, description: str, parameters: bytes) -> Tool:
    given: Any = payload(parameters) if parameters.decode(errors="replace").encode() == parameters else None
    return external_tool(name, description, given, read_only=True, parallel_safe=True)
