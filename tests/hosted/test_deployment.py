"""Each framework's agent from a config file, with the services apart, on PostgreSQL and NATS."""

import asyncio

import pytest

from pilothouse._log.events import readable
from pilothouse.types import TurnStatus
from tests.hosted.shops import FRAMEWORKS, INSTRUCTIONS
from tests.support.model_server import call, say

APP = """
from tests.hosted.shops import FRAMEWORKS, Shop, make_deps

class Ledger(Shop):
    def refund(self, deps, euros):
        with open({ledger!r}, "a") as file:
            print(deps.customer, euros, file=file)
        return "Refunded."

agent = FRAMEWORKS[{framework!r}](Ledger(), {url!r})
"""
USERS = ("ann", "bob", "cat")

pytestmark = pytest.mark.parametrize("store", ["postgres"])


def answer(request):
    """Looks at two orders, asks for a refund, looks again, and repeats what it read."""
    user = next(each["content"] for each in request["messages"] if each["role"] == "user")
    read = [each["content"] for each in request["messages"] if each["role"] == "tool"]
    if not read:
        return say(*(call("lookup", {"order": f"{user}{n}"}) for n in "12"), call("refund", {"euros": 20}))
    return say(call("lookup", {"order": "last"})) if len(read) == 3 else say(read[-1])


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_users_keep_their_own_state_through_new_services_and_in_copies(rig, model, tmp_path, framework):
    app, ledger = tmp_path / f"{framework}_app.py", tmp_path / "ledger"
    app.write_text(APP.format(ledger=str(ledger), framework=framework, url=model.url))
    desk = {"python": f"{app}:agent", "deps": f"{app}:make_deps", "ask": ["refund"]}
    await rig.start(agents={"desk": desk})
    # The audit knows only the wire format of Pilothouse's own providers.
    rig.check = lambda: None
    client, model.fallback = rig.client, answer

    turns = await asyncio.gather(*(client.run(user, agent="desk", user=user) for user in USERS))
    for name in ("runner", "tools"):
        await getattr(rig, name).stop()
        await rig.run(name)

    async def approve(turn, euros):
        [action] = await client.pending(turn.session_id)
        await client.respond(turn.session_id, action.request_id, approved=True, arguments={"euros": euros})
        return (await client.wait(turn.session_id, turn.turn_id)).answer

    assert {turn.status for turn in turns} == {TurnStatus.SUSPENDED}
    answers = await asyncio.gather(*map(approve, turns, (1, 2, 3)))
    assert answers == [f"{user} has looked at {user}1 and {user}2 and last" for user in USERS]

    ann = turns[0].session_id
    await client.export_session(ann, tmp_path / "copy")
    for copy in (await client.fork_session(ann), await client.import_session(tmp_path / "copy")):
        model.script(say(call("lookup", {"order": "more"})))
        assert (await client.run("Again.", session_id=copy)).answer.endswith("ann2 and last and more")
    assert sorted(ledger.read_text().splitlines()) == ["ann 1", "bob 2", "cat 3"]

    async with rig.connect(rig.ports["session"], await client.user_token("ann")) as as_ann:
        shown = str([*map(readable, await as_ann.events(ann))])
    assert "has looked at" in shown
    assert not [each for each in ("frameworkData", "stateChange", INSTRUCTIONS) if each in shown]
