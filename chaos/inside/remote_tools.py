"""The tools that each tenant's workers run."""

from typing import Any

from chaos.inside.effects import act, pass_point
from pilothouse.tools import ToolContext, tool


async def _check(context: ToolContext, arguments: dict[str, Any]) -> None:
    pass_point("ship-check", arguments["label"], context)


@tool(check=_check)
async def ship(label: str, seconds: float, context: ToolContext) -> str:
    """Ships an order."""
    return await act("ship", label, seconds, context)


@tool(ask_if=lambda context, arguments: True, summary="Refund {label}")
async def refund(label: str, seconds: float, context: ToolContext) -> str:
    """Refunds an order."""
    return await act("refund", label, seconds, context)


@tool(idempotent=True)
async def upsert(label: str, seconds: float, context: ToolContext) -> str:
    """Stores an address."""
    return await act("upsert", label, seconds, context)
