"""What the examples on the pages about agents in Python need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/quick-start.md": Page(
        replies=[
            reply
            for order, amount in (("1002", 100), ("1003", 80), ("1001", 20))
            for reply in (
                say(call("refund", {"order": order, "amount": amount})),
                say(f"I refunded {amount}."),
            )
        ],
        run_by={"@tool(check=check_refund": "tests/cli/commands/test_init.py"},
    ),
    "docs/guides/agents.md": Page(
        replies=[
            say(call("last_order", {})),
            say('{"voucher": 25}'),
            say('{"voucher": 10}'),
            say("I guarantee Friday."),
            say("Probably on Friday."),
            say("How can I help?"),
        ]
    ),
}
