"""What the examples on the runtime's pages need, and which of them are not run with their page."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

ENTRIES = {
    "docs/reference/http.md": Page(
        replies=[say(call("write_file", {"path": "note.txt", "content": "hello"})), say("Written.")]
    ),
}
