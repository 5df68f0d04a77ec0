"""What the examples on the page about LangChain need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/guides/langchain.md": Page(
        replies=[say(call("refund", {"order": "1001", "amount": 20})), say("I refunded 20.")],
        variables={"OPENAI_API_KEY": "unused"},
    ),
}
