"""What the examples on the page about remote tools need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/guides/remote-tools.md": Page(
        replies=[say(call("refund", {"order": "17", "amount": 20})), say("I refunded 20.")]
    )
}
