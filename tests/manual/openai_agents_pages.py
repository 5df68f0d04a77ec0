"""What the examples on the page about the OpenAI Agents SDK need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/guides/openai-agents.md": Page(
        replies=[
            say(call("transfer_to_billing", {})),
            say(call("refund", {"order": "17", "euros": 20})),
            say("I have refunded 20 euros."),
        ]
    ),
}
