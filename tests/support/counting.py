"""A long task for the scripted model. It knows only what a request says: a bad summary loses the count."""

import json
import re

from pilothouse import tool
from tests.support.model_server import call, say


@tool(read_only=True)
async def tally(number: int, size: int = 400) -> str:
    """Counts one more."""
    return f"Reached {number}. " + "." * size


def is_for_a_summary(body):
    return "You summarise" in json.dumps(
        [body.get("system"), body.get("instructions") or body.get("messages", [""])[0]]
    )


def counter(size=400, summariser=None):
    """For `model.fallback`. It works on the latest request of the form "Count to 9."."""

    def reply(body):
        text = json.dumps(body.get("messages") or body["input"])
        reached = max(map(int, re.findall(r"Reached (\d+)\.", text)), default=0)
        if is_for_a_summary(body):
            return (summariser and summariser(body)) or say(f"Reached {reached}.")
        if reached >= int(re.findall(r"Count to (\d+)\.", text)[-1]):
            return say("Done.")
        return say(call("tally", {"number": reached + 1, "size": size}))

    return reply


async def numbers_counted(rig, session):
    return [json.loads(made.arguments)["number"] for made in await rig.logged(session, "tool/call")]
