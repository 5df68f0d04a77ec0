"""What the examples on the page about memory need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say

REMEMBER = call("remember", {"text": "Wants parcels left at the back door."})

ENTRIES = {"docs/guides/memory.md": Page(replies=[say(REMEMBER), say("I will."), say("At the back door.")])}
