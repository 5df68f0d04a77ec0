"""What the example on the page about search needs."""

from tests.manual.reader import Page
from tests.support.model_server import say

ENTRIES = {"docs/guides/search.md": Page(replies=[say("It ships today."), say("好的。")])}
