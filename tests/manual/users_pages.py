"""What the examples on the page about users need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/guides/users.md": Page(
        replies=[say(call("my_orders", {})), say("You have one order, A-17.")],
        run_by={"app.mount": "tests/http/rest/test_mounted.py"},
    )
}
