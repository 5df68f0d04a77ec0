"""What the example on the page about the Responses API needs."""

from tests.manual.reader import Page

ENTRIES = {
    "docs/guides/responses-api.md": Page(run_by={"OpenAI(base_url": "tests/http/responses/test_responses.py"})
}
