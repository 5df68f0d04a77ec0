"""The shop's own records, and the tools that the agent has for them."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

from pydantic import Field

from pilothouse import ToolContext, ToolError, tool

TABLES = """
CREATE TABLE IF NOT EXISTS orders (number TEXT PRIMARY KEY, item TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS tickets (ticket TEXT PRIMARY KEY, number TEXT);
CREATE TABLE IF NOT EXISTS refunds (call_id TEXT PRIMARY KEY, number TEXT, cents INTEGER);
INSERT OR IGNORE INTO orders VALUES ('17', 'kettle', 2500), ('18', 'toaster', 4000);
"""
ORDER_OF_TICKET = """
SELECT *, (SELECT coalesce(sum(cents), 0) FROM refunds WHERE number = orders.number) AS refunded_cents
FROM orders WHERE number = (SELECT number FROM tickets WHERE ticket = ?)
"""


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("shop.db")) as records, records:
        records.row_factory = sqlite3.Row
        yield records


def set_up() -> None:
    with transaction() as records:
        records.executescript(TABLES)


def has_order(number: str) -> bool:
    with transaction() as records:
        return bool(records.execute("SELECT 1 FROM orders WHERE number = ?", [number]).fetchone())


def file_ticket(ticket: str, number: str) -> None:
    with transaction() as records:
        records.execute("INSERT OR IGNORE INTO tickets VALUES (?, ?)", [ticket, number])


def order_of(ticket: str) -> dict[str, Any]:
    with transaction() as records:
        return dict(records.execute(ORDER_OF_TICKET, [ticket]).fetchone())


def pay_back(ticket: str, cents: int, call_id: str) -> None:
    """Once for each `call_id`. A payment provider would take that as its idempotency key."""
    number = order_of(ticket)["number"]
    with transaction() as records:
        records.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", [call_id, number, cents])
        order = records.execute(ORDER_OF_TICKET, [ticket]).fetchone()
        if (excess := order["refunded_cents"] - order["cents"]) > 0:
            raise ToolError(f"only {cents - excess} cents are left to refund")


# The order comes from the session, so no customer can talk the model into using another.
@tool(read_only=True)
def look_at_order(context: ToolContext) -> dict[str, Any]:
    """Gives the customer's order, and how much of it has been refunded."""
    return order_of(context.session_id)


# It is not read-only, so each call waits for approval. It is idempotent, so after a crash it runs again.
@tool(idempotent=True)
def refund(cents: Annotated[int, Field(gt=0)], context: ToolContext) -> str:
    """Refunds part or all of the customer's order."""
    pay_back(context.session_id, cents, context.call_id)
    return f"refunded {cents} cents"
