"""What the examples on the page about workflows need."""

from tests.manual.reader import Page
from tests.support.model_server import say

ENTRIES = {"docs/guides/workflows.md": Page(replies=[say('{"total": 30}')])}
