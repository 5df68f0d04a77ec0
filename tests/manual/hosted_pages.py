"""What the examples on the page about hosted agents need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/guides/hosted-agents.md": Page(
        replies=[
            say(call("refund", {"order": "17", "euros": 30})),
            say("I have refunded 30 euros."),
            say(call("my_orders", {})),
            say("A kettle."),
        ]
    ),
}
