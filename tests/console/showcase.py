"""A small deployment in every state that the console shows, for screenshots and accessibility checks."""

from pilothouse import tool
from tests.cli.harness import until
from tests.support.model_server import call, http_error, say


@tool(read_only=True)
def find_charges(order: str) -> str:
    """Lists an order's charges."""
    return '[{"id": "ch_4417", "cents": 12900}, {"id": "ch_4418", "cents": 12900}]'


@tool
def refund(charge: str, cents: int) -> str:
    """Refunds a charge."""
    return f"Refunded {cents} cents of {charge}."


TOOLS = (find_charges, refund)


def with_helper_and_fallback(model, **agent):
    """For `Console.start`. A token costs 0.001."""
    priced = {"base_url": model.url, "model": "scripted", "price": {"input": 1000, "output": 1000}}
    main = priced | {"first_retry_delay": 0.01, "fallback": "spare"}
    assistant = {"tools": ["*"], "subagents": ["helper"], "allow": ["delegate"], **agent}
    agents = {"assistant": {"model": "main"} | assistant, "helper": {"model": "main", "tools": ["*"]}}
    return {"models": {"main": main, "spare": priced}, "agents": agents}


FINDING = """\
Order 88213 was **charged twice**, four seconds apart. I will refund the second charge.

| Charge | Time | Card | Amount |
|---|---|---|--:|
| `ch_4417` | 09:14:02 | Visa 4242 | $129.00 |
| `ch_4418` | 09:14:06 | Visa 4242 | $129.00 |
"""

QUERY = """\
## Refunds this week

There were **31**, most of them for late deliveries:

1. Late delivery: 19
2. Damaged in transit: 12

```sql
SELECT reason, count(*) FROM refunds WHERE day > current_date - 7 GROUP BY reason;
```

> The [refund policy](https://example.com/policy) allows 30 days.
"""


async def stage(client, model):
    """Returns the ids of a finished session and of one that waits for an approval."""

    async def turn(text, *replies, **owner):
        model.script(*replies)
        session_id = await client.create_session(**owner)
        await client.wait(session_id, (await client.submit(session_id, text)).turn_id)
        return session_id

    await turn("Draft a reply to the carrier about lost parcels", http_error(401, "The key has expired."))
    finished = await turn("How many refunds did we give this week?", say({"reasoning": "Count them."}, QUERY))
    waiting = await turn(
        "A customer says they paid twice for order 88213. Can you sort it out?",
        say({"reasoning": "The charges come first."}, call("find_charges", {"order": "88213"})),
        say(FINDING, call("refund", {"charge": "ch_4418", "cents": 12900})),
        user="customer-42",
        metadata={"plan": "pro"},
    )
    await until(client, waiting, "turn/hold")
    await client.submit(waiting, "Then draft an apology to the customer.")
    return finished, waiting
