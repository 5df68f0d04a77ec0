"""What the examples on the page about approvals need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/guides/approvals.md": Page(
        replies=[
            say(call("refund", {"order": "17", "amount": 120})),
            say("I refunded 80."),
            say("That covers the shade."),
            say(call("refund", {"order": "17", "amount": 120})),
            say("I have asked a supervisor."),
            say("At six."),
            say("Your refund is paid."),
        ]
    ),
}
