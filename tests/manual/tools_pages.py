"""What the examples on the pages about tools and deploys need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/guides/tools.md": Page(
        replies=[
            say(call("price", {"item": "gin"})),
            say(call("order", {"item": "cake"})),
            say("I ordered a cake."),
            say(call("refund", {"order": "18", "amount": 90})),
            say(call("refund", {"order": "17", "amount": 20})),
            say(call("refund", {"order": "17", "amount": 80})),
        ]
    ),
    "docs/guides/deploys.md": Page(
        replies=[say(call("refund", {"order": "17", "cents": 500})), say("I refunded it.")]
    ),
}
