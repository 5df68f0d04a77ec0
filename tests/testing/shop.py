"""An agent to test, with a ledger of what its tools did."""

from pilothouse import Agent, tool
from pilothouse.testing import call

REFUND = call("refund", order=1, amount=20)


class Shop:
    def __init__(self, *, idempotent=False, is_async=True, **keys):
        self.ledger = ledger = []

        @tool(read_only=True)
        def find_order(order: int) -> dict:
            return {"order": order, "total": 30}

        def pay(order: int, amount: int) -> str:
            ledger.append((order, amount))
            return f"Paid {amount}."

        async def pay_async(order: int, amount: int) -> str:
            return pay(order, amount)

        refund = tool(pay_async if is_async else pay, name="refund", idempotent=idempotent)
        self.agent = Agent("support", tools=[find_order, refund], **keys)
