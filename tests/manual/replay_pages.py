"""What the examples on the page about replays need."""

from tests.manual.reader import Page
from tests.support.model_server import call, say


def refunding(euros):
    return say(call("refund", {"order": "A-17", "euros": euros}))


AS_RECORDED = [refunding(20), say("I have refunded 20 euros.")]

ENTRIES = {"docs/guides/replay.md": Page(replies=[*AS_RECORDED, refunding(30), *AS_RECORDED * 2])}
