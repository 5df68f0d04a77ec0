"""What the examples on the page about timers need."""

from tests.manual.reader import Page
from tests.support.model_server import say

ENTRIES = {"docs/guides/timers.md": Page(replies=[say("Has your parcel arrived?")])}
