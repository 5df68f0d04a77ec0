"""The agent and its tools. `context.user` is the signed-in customer, which no model can change."""

from typing import Any

from pydantic import PositiveInt
from shop import Order, Refund, Session
from sqlalchemy import select

from pilothouse import Agent, ToolContext, ToolError, tool


@tool(read_only=True)
def my_orders(context: ToolContext) -> list[dict[str, object]]:
    """Lists the customer's orders, with what they cost and what has been refunded."""
    with Session() as db:
        mine = db.scalars(select(Order).filter_by(customer=context.user))
        return [{"order": o.number, "item": o.item, "cents": o.cents, "refunded": o.refunded()} for o in mine]


def is_refundable(context: ToolContext, arguments: dict[str, Any]) -> None:
    with Session() as db:
        order = db.get(Order, arguments["order"])
        if order is None or order.customer != context.user:
            raise ToolError("the customer has no such order")
        if arguments["cents"] > (left := order.cents - order.refunded(besides=context.call_id)):
            raise ToolError(f"only {left} cents are left to refund")


def is_large(context: ToolContext, arguments: dict[str, Any]) -> bool:
    """Earlier refunds count, or several small ones would add up to a large one."""
    with Session() as db:
        earlier = db.get_one(Order, arguments["order"]).refunded(besides=context.call_id)
        return bool(earlier + arguments["cents"] >= 5000)


@tool(idempotent=True, check=is_refundable, ask_if=is_large)
def refund(order: str, cents: PositiveInt, context: ToolContext) -> str:
    """Refunds part or all of one of the customer's orders."""
    with Session.begin() as db:
        # Under the lock, since another of the customer's chats may have been paid since the checks.
        db.get_one(Order, order, with_for_update=True)
        is_refundable(context, arguments := {"order": order, "cents": cents})
        if is_large(context, arguments) and not context.approved:
            raise ToolError("the order has just had another refund; ask again")
        db.merge(Refund(reference=context.call_id, order=order, cents=cents))
    return f"refunded {cents} cents"


help_desk = Agent(
    "help_desk",
    instructions=(
        "You are a shop's help desk. Look at the orders first, and refund only what is asked for. "
        "After a refund, or when the customer asks, set a follow-up to see that all is well. "
        "Remember what would help you to serve this customer another day."
    ),
    tools=[my_orders, refund],
    approvals="background",
    memory=True,
    # The shortest delay is a minute by default, which is long to wait when you try it.
    follow_ups={"min_delay": 1},
)
