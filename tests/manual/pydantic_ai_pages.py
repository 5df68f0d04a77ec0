"""What the examples on the page about Pydantic AI need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/guides/pydantic-ai.md": Page(
        replies=[
            say(call("block_card", {"last_digits": "1234"})),
            say(call("final_result", {"text": "Your card is blocked.", "risk": 8})),
        ]
    )
}
