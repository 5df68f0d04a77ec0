"""The tools that the tools service runs itself."""

import os

from chaos.inside.effects import act, outside
from chaos.outside import CRASH_EXIT_CODE
from pilothouse.tools import ToolContext, tool


@tool
async def charge(label: str, seconds: float, context: ToolContext) -> str:
    """Charges a card."""
    return await act("charge", label, seconds, context)


@tool(parallel_safe=True)
async def notify(label: str, seconds: float, context: ToolContext) -> str:
    """Sends the customer a message."""
    return await act("notify", label, seconds, context)


@tool(read_only=True, parallel_safe=True)
async def lookup(label: str, seconds: float, context: ToolContext) -> str:
    """Reads an order."""
    return await act("lookup", label, seconds, context)


@tool(read_only=True)
async def scan(label: str, seconds: float, context: ToolContext) -> str:
    """Scans a receipt."""
    outside.crashes.add(call_id=context.call_id)
    os._exit(CRASH_EXIT_CODE)
