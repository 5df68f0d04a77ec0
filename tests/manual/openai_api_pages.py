"""What the example on the page about the OpenAI API needs."""

from tests.manual.reader import Page

ENTRIES = {"docs/guides/openai-api.md": Page(run_by={"OpenAI(base_url": "tests/http/chat/test_wire.py"})}
