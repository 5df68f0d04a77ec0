"""Defines tools: typed Python functions, and external ones whose result an application supplies."""

from pilothouse.tools.decorator import FunctionTool, tool
from pilothouse.tools.definition import Tool, ToolContext, ToolError, external_tool
from pilothouse.tools.output import Attachment, ToolOutput

__all__ = [
    "Attachment",
    "FunctionTool",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolOutput",
    "external_tool",
    "tool",
]
