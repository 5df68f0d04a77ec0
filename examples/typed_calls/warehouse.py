"""The stock agent's tools."""

from pilothouse import ToolError, tool

SHELVES = {"kettle": 4, "toaster": 0}


@tool(read_only=True)
def count_stock(item: str) -> int:
    """Counts what is on the shelf."""
    return SHELVES[item]


@tool
def take_stock(item: str, quantity: int) -> int:
    """Takes items off the shelf, and says how many are left."""
    if quantity > SHELVES[item]:
        raise ToolError(f"only {SHELVES[item]} in stock")
    SHELVES[item] -= quantity
    return SHELVES[item]
