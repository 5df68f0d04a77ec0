"""An approver changes a call's arguments, and an approved call outlives a deploy."""

import json

from pilothouse import external_tool, tool
from pilothouse.plugin import Plugin
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from tests.end_to_end.approvals.shop import on_sqlite, refund, status_of
from tests.end_to_end.family.household import delegate
from tests.runner.agents.decision.conftest import shared_encoder  # noqa: F401
from tests.runner.agents.decision.desk import REFUND, Desk
from tests.support.drill import held, instant
from tests.support.model_server import call, say

LOWERED = {"order": "A1", "amount": 80}


class Watches(Plugin):
    def __init__(self):
        self.amounts = []

    async def pre_execute(self, context, call):
        self.amounts.append(json.loads(call.arguments)["amount"])


async def test_the_call_runs_with_the_edit_the_log_keeps_both_and_the_model_is_told(shop):
    await shop.start(plugins=[watches := Watches()])
    action = await shop.ask()
    assert (action.summary, action.background) == ("Refund 120", False)
    # A new runner knows only the log.
    await shop.rig.runner.stop()
    await shop.rig.run("runner", plugins=[watches])

    turn = await shop.answer(action, arguments=LOWERED, reason="Used once.", on_behalf_of="dana")

    assert (status_of(turn), shop.paid, watches.amounts) == ("completed", [("A1", 80)], [120, 80])
    [entry] = await shop.calls()
    assert json.loads(entry.call.arguments)["amount"] == 120
    assert (json.loads(entry.approval.arguments), entry.approval.on_behalf_of) == (LOWERED, "dana")
    assert entry.result.text == "Refunded 80."
    edited = entry.approval.arguments.decode()
    assert shop.read("tool") == [
        f"[The approver changed this call's arguments to {edited}. Reason: Used once.]\n\nRefunded 80."
    ]


@on_sqlite
async def test_the_same_arguments_written_differently_are_no_edit(shop):
    await shop.start()

    await shop.answer(await shop.ask(), arguments={"amount": 120, "order": "A1"})

    assert [decided.arguments for decided in await shop.logged("approval/decided")] == [b""]
    assert shop.read("tool") == ["Refunded 120."]


@on_sqlite
async def test_an_external_call_is_handed_over_with_the_edit(shop):
    await shop.start(external_tool("refund", "Refunds.", {"type": "object"}))

    await shop.answer(await shop.ask(), arguments=LOWERED)

    [action] = await shop.pending()
    assert (action.kind, json.loads(action.arguments)) == (api.ACTION_KIND_EXTERNAL, LOWERED)


@on_sqlite
async def test_a_lost_call_shows_the_edit_and_runs_again_with_it(drill, rig):
    await drill.start(agent={"allow": []}, runtime={"grace": 0.01})
    turn = await drill.begin(held("send", "original"))
    await drill.status(turn)
    [asked] = await rig.client.pending(turn.session_id)
    edit = {"label": "edited", "hold": True}
    await rig.client.respond(turn.session_id, asked.request_id, approved=True, arguments=edit)
    await drill.outside.next_held()
    await drill.tools.stop()
    await rig.run("tools")
    await drill.until(turn, "turn/hold", count=2)

    [lost] = await rig.client.pending(turn.session_id)
    await rig.client.reconcile(turn.session_id, lost.request_id, run_again=True, reason="It never left.")
    await drill.outside.next_held()

    assert (lost.kind, json.loads(lost.arguments)) == (api.ACTION_KIND_RECONCILE, edit)
    assert drill.outside.labels == ["edited", "edited"]


@on_sqlite
async def test_a_childs_call_is_edited_through_its_parent_and_shows_what_the_parent_was_told(home, drill):
    await home.start(agent={"ask": ["send"], "approvals": "background"}, helper={"approvals": "background"})
    home.part("a", say(instant("send", "original")))
    parent = await home.begin(say(delegate("a")))
    assert await drill.status(parent) == "suspended"
    child = await home.child(parent)
    await home.client.submit(parent.session_id, "Never mind.")

    for session_id in (parent.session_id, child.session_id):
        [action] = await home.client.pending(session_id)
        assert (action.background, action.said_since) == (False, ["Never mind."])
    edit = {"label": "edited"}
    await home.client.respond(parent.session_id, action.request_id, approved=True, arguments=edit)

    assert await drill.status(parent) == "completed"
    assert drill.outside.labels == ["edited"]
    assert "The approver changed" in home.read["a"][0]


@on_sqlite
async def test_a_decision_agent_says_what_really_ran(rig):
    desk = Desk(rig)
    await desk.start(agent={"allow": [], "ask": ["refund"]})
    await desk.submit(REFUND)
    await desk.wait()
    [action] = await rig.client.pending(desk.session)

    await rig.client.respond(
        desk.session, action.request_id, approved=True, arguments={"order": "5555555555"}
    )

    assert ((await desk.wait()).answer, desk.done) == ("Refunded 5555555555.", [("refund", "5555555555")])


@on_sqlite
async def test_an_approved_call_that_a_deploy_breaks_is_pending_again_and_keeps_its_edit(shop):
    @tool(name="refund")
    async def stricter(order: str, amount: int, why: str) -> None:
        """Refunds an order."""

    await shop.start()
    first = await shop.ask(refund(), refund(5, "B2"))
    await shop.rig.runner.stop()
    for action in await shop.pending():
        edit = None if action == first else LOWERED
        reply = await shop.client.respond(shop.session, action.request_id, approved=True, arguments=edit)
    await shop.deploy(stricter)
    await shop.rig.run("runner")

    assert status_of(await shop.wait(reply)) == "suspended"
    [again] = await shop.pending()
    assert json.loads(again.arguments) == LOWERED
    assert again.reason.startswith("it was approved, but cannot run: ") and "why" in again.reason
    assert not await shop.logged("tool/result")

    await shop.deploy(shop.tool())
    assert status_of(await shop.answer(again)) == "completed"
    assert shop.paid == [("A1", 80), ("B2", 5)]
    assert json.loads((await shop.calls())[0].approval.arguments) == LOWERED
    assert "The approver changed" in shop.read("tool")[0]


@on_sqlite
async def test_entries_have_the_times_of_the_events_that_opened_them(shop):
    await shop.start()
    await shop.answer(await shop.ask(call("refund", LOWERED)))

    times = {event.seq: event.time for event in await shop.client.events(shop.session)}
    entries = (await shop.client.snapshot(shop.session)).entries
    assert [entry.time for entry in entries] == [times[entry.seq] for entry in entries]
    assert entries[-1].end.status == ev.TURN_STATUS_COMPLETED
