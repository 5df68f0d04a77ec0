import json

from pilothouse._log.notes import OPENING_NOTES
from tests.support.model_server import call, say

MEMORY = {"memory": True, "tools": []}


async def use(rig, session, tool, **arguments):
    """Has the model make one call in a new turn, and returns its result."""
    rig.model.script(say(call(tool, arguments)), say("Done."))
    assert (await rig.client.run("Go on.", session_id=session)).answer == "Done."
    return (await rig.logged(session, "tool/result"))[-1]


async def texts(client, user=None):
    return [note.text async for note in client.list_notes(user)]


async def openings(client, session):
    inputs = [event.inbox_spliced.accepted for event in await client.events(session)]
    return [each.text for each in inputs if each.plugin == OPENING_NOTES]


def quoted(text):
    """The notes in what a model reads."""
    return [json.loads(line)["text"] for line in text.splitlines() if line.startswith("{")]
