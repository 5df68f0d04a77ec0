"""What the examples on the page about schedules need."""

from tests.manual.reader import Page
from tests.support.model_server import say

ENTRIES = {"docs/guides/schedules.md": Page(replies=[say("Twelve tickets came in, and all are answered.")])}
