"""With `approvals = "background"`, a call is parked and the conversation goes on."""

import json
from contextlib import aclosing

import pytest

from pilothouse import ConfigError, Refused, external_tool
from pilothouse._cli.explain import explain
from pilothouse._common.clock import now_ms
from pilothouse._log.approvals import MAX_PARKED_CALLS
from pilothouse.config import load_config
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from tests.end_to_end.approvals.shop import on_sqlite, refund, status_of
from tests.runner.agents.decision.desk import Desk
from tests.session.transfer.copies.calls import export, fork, take_in
from tests.support.drill import TurnRef, held, instant
from tests.support.model_replies import Thought
from tests.support.model_server import Gate, call, http_error, say

BACKGROUND = {"approvals": "background"}
PARKS_SEND = {"agent": {"allow": [], **BACKGROUND}}


def withdraw(action):
    return call("withdraw_call", {"request_id": action.request_id})


async def waiting(client):
    async with aclosing(client.list_waiting()) as found:
        return [each async for each in found]


async def busy_turn(shop, text, *rest):
    """A running turn, whose model says `rest` once the gate opens."""
    gate = Gate()
    shop.model.script(say(gate, *rest or ["Done."]))
    receipt = await shop.client.submit(shop.session, text)
    await gate.reached.wait()
    return receipt, gate


async def test_the_conversation_goes_on_and_the_approved_call_runs_once_in_a_later_turn(shop):
    await shop.start(**BACKGROUND)
    client, session = shop.client, shop.session

    first = await shop.say("Refund me.", refund())
    [action] = await shop.pending()
    assert (status_of(first), action.background, action.summary) == ("completed", True, "Refund 120")
    assert action.request_id in shop.read("tool")[0]
    assert (await shop.say("When are you open?")).answer == "Done."
    [listed] = await waiting(client)
    assert (listed.turn.turn_id, listed.session.pending_actions, shop.paid) == (first.turn_id, 1, [])

    shop.model.script(say("I refunded 80."))
    answer = {"approved": True, "arguments": {"order": "A1", "amount": 80}, "idempotency_key": "once"}
    replies = [await client.respond(session, action.request_id, **answer) for _ in range(2)]

    assert replies[0] == replies[1]
    assert (await shop.wait(replies[0])).answer == "I refunded 80."
    assert (shop.paid, await shop.pending(), await waiting(client)) == ([("A1", 80)], [], [])
    assert "approved with changed arguments" in shop.read("user")[-1]
    assert shop.read("tool")[-1] == "Refunded 80."
    assert len(shop.model.requests) == 4
    parked, ran = await shop.calls()
    assert (parked.result.status, parked.approval.outcome) == (
        ev.RESULT_STATUS_PARKED,
        ev.APPROVAL_OUTCOME_ALLOWED,
    )
    assert (ran.call.parked_call_id, json.loads(ran.call.arguments)["amount"]) == (action.call_id, 80)
    inputs = [e.input.input for e in (await client.snapshot(session)).entries if e.HasField("input")]
    assert [each.plugin for each in inputs] == ["", "", "Approvals"]
    assert "while it was parked" in str(explain(await client.events(session), replies[0].turn_id))
    with pytest.raises(Refused, match="not pending"):
        await shop.answer(action)


@on_sqlite
@pytest.mark.parametrize("protocol", ["anthropic", "openai-responses"])
async def test_each_protocol_takes_a_call_that_no_model_wrote(shop, protocol):
    await shop.start(**BACKGROUND, model={"protocol": protocol})

    turn = await shop.answer(await shop.ask(Thought("Hm."), refund()))

    assert (status_of(turn), shop.paid) == ("completed", [("A1", 120)])
    assert "Refunded 120." in json.dumps(shop.model.requests[-1])


@on_sqlite
async def test_a_denial_and_an_expiry_reach_the_model_and_the_webhook_is_told(shop, receiver):
    webhooks = {"ops": receiver.config(events=["action.pending"])}
    await shop.start(**BACKGROUND, webhooks=webhooks)
    action = await shop.ask()
    told = (await receiver.next()).verified()["data"]["action"]
    assert (told["requestId"], told["background"]) == (action.request_id, True)

    assert status_of(await shop.answer(action, approved=False, reason="Too late.")) == "completed"
    assert "was denied" in (note := shop.read("user")[-1]) and "Too late." in note

    shop.rig.configure(agent={"approval_expiry": 0.01, **BACKGROUND})
    await shop.deploy(shop.tool())
    await shop.say("Please?", refund())
    await shop.rig.until(shop.session, "turn/end", count=4)
    assert "not approved in time" in shop.read("user")[-1]
    assert (await shop.outcomes(), shop.paid) == (["denied", "expired"], [])


@on_sqlite
async def test_the_model_withdraws_a_call_and_can_list_them(shop):
    await shop.start(**BACKGROUND)
    action = await shop.ask()

    await shop.say("What waits?", call("withdraw_call", {"request_id": ""}))
    assert f'{action.request_id}: refund {{"order": "A1"' in shop.read("tool")[-1]
    await shop.say("Never mind.", withdraw(action))
    assert shop.read("tool")[-1].startswith("Withdrawn")
    await shop.say("Never mind, I said.", withdraw(action))
    assert "no call is parked" in shop.read("tool")[-1]

    with pytest.raises(Refused, match="not pending"):
        await shop.answer(action)
    assert (await shop.outcomes(), shop.paid) == (["withdrawn"], [])


async def test_never_mind_wins_over_an_approval_that_came_after_it(shop):
    await shop.start(**BACKGROUND)
    action = await shop.ask()
    _, gate = await busy_turn(shop, "One moment.")
    await shop.client.submit(shop.session, "Never mind.")
    shop.model.script(say(withdraw(action)))

    reply = await shop.client.respond(shop.session, action.request_id, approved=True)
    gate.open()

    later = await shop.wait(reply)
    assert (status_of(reply), status_of(later)) == ("queued", "cancelled")
    assert later.reason == "the model withdrew the call"
    assert (await shop.outcomes(), shop.paid) == (["allowed", "withdrawn"], [])


@on_sqlite
async def test_one_wish_is_parked_once_and_parked_calls_are_bounded(shop):
    await shop.start(shop.tool(parallel_safe=True), **BACKGROUND)
    reordered = call("refund", '{"amount":120,  "order":"A1"}')
    action = await shop.ask(refund(), reordered)
    _, gate = await busy_turn(shop, "Is it done?", refund())
    reply = await shop.client.respond(shop.session, action.request_id, approved=True)
    gate.open()
    await shop.wait(reply)
    assert sum("already parked" in text for text in shop.read("tool")) == 2
    assert (shop.paid, await shop.pending()) == ([("A1", 120)], [])

    turn = await shop.say("Refund it all.", *map(refund, range(MAX_PARKED_CALLS + 1)))

    assert (status_of(turn), len(await shop.pending())) == ("completed", MAX_PARKED_CALLS)
    assert sum("which is the limit" in text for text in shop.read("tool")) == 1


@on_sqlite
async def test_a_full_inbox_and_manual_dispatch_do_not_keep_an_answer_out(shop):
    await shop.start(**BACKGROUND, dispatch="manual", limits={"waiting_inputs": 1})
    client, session = shop.client, shop.session
    shop.model.script(say(refund(), refund(60)))
    first = await client.submit(session, "Refund me.")
    await client.start(session)
    await shop.wait(first)
    one, other = await shop.pending()
    assert status_of(await shop.answer(one)) == "completed"

    await client.submit(session, "Hello?")
    reply = await client.respond(session, other.request_id, approved=True)
    assert (status_of(reply), shop.paid) == ("queued", [("A1", 120)])
    await client.start(session)

    assert (status_of(await shop.wait(reply)), shop.paid) == ("completed", [("A1", 120), ("A1", 60)])


@on_sqlite
async def test_a_cancel_of_either_turn_cancels_the_call_and_the_model_learns_of_it(shop):
    await shop.start(**BACKGROUND)
    client, session = shop.client, shop.session
    action = await shop.ask()
    shop.model.script(say(refund(60)), http_error(401, "no key"))
    assert status_of(await shop.say("And the other.")) == "failed"
    for each in await shop.pending():
        reply = await client.respond(session, each.request_id, approved=True)
        if each.request_id == action.request_id:
            seq = (await client.get_turn(session, reply.turn_id)).input_seq
            with pytest.raises(Refused, match="not a client's"):
                await client.edit_input(session, seq, "Pay more.")
            await client.remove_input(session, seq)

    await shop.wait(await client.submit(session, "Forget that.", supersede=True))

    assert (await shop.outcomes(), shop.paid) == (["allowed", "cancelled"] * 2, [])
    assert "\n".join(shop.read("user")).count("It will not run") == 2


@on_sqlite
async def test_a_spent_budget_holds_the_approved_call_until_the_resume(shop):
    await shop.start(**BACKGROUND, agent={"budget": {"session": {"steps": 2}}})

    later = await shop.answer(await shop.ask())
    assert (later.failure.kind, shop.paid) == (ev.FAILURE_KIND_BUDGET, [])
    await shop.client.set_budget(shop.session, session={"steps": 9})
    await shop.client.resume(shop.session, later.turn_id)

    assert (status_of(await shop.wait(later)), shop.paid) == ("completed", [("A1", 120)])


@on_sqlite
async def test_a_goal_spends_no_rounds_on_waiting(shop):
    await shop.start(**BACKGROUND)
    shop.model.script(say(refund()))
    await shop.client.set_goal(shop.session, "Settle the order.", max_rounds=2)
    await shop.rig.until(shop.session, "turn/end")
    session = await shop.client.get_session(shop.session)
    assert (session.goal.rounds, session.turn_status) == (1, ev.TURN_STATUS_COMPLETED)

    await shop.answer((await shop.pending())[0])

    await shop.rig.until(shop.session, "goal/end")
    assert ((await shop.client.get_session(shop.session)).goal.rounds, len(shop.paid)) == (2, 1)


@on_sqlite
async def test_after_a_summary_the_model_is_reminded_which_call_was_denied(shop):
    await shop.start(**BACKGROUND)
    action = await shop.ask()
    await shop.say("Something else. " * 200)
    await shop.say("And more.")
    await shop.client.wait(shop.session, await shop.client.compact(shop.session))
    assert (await shop.logged("compaction/end"))[-1].summary

    await shop.answer(action, approved=False)

    assert not shop.read("tool")
    assert '{"order": "A1", "amount": 120}' in "".join(shop.read("user"))


@on_sqlite
async def test_a_renamed_tool_runs_by_its_alias_and_a_missing_one_is_parked_again(shop):
    await shop.start(**BACKGROUND)
    action = await shop.ask()
    _, gate = await busy_turn(shop, "Well?")
    reply = await shop.client.respond(shop.session, action.request_id, approved=True)
    await shop.deploy(shop.tool(name="pay_back"))
    gate.open()

    assert (status_of(await shop.wait(reply)), shop.paid) == ("completed", [])
    [again] = await shop.pending()
    assert again.background and again.reason.startswith("it was approved, but cannot run: ")

    await shop.deploy(shop.tool(name="pay_back", aliases=["refund"]))
    assert (status_of(await shop.answer(again)), shop.paid) == ("completed", [("A1", 120)])


@on_sqlite
async def test_a_clients_tool_holds_since_no_later_turn_has_it(shop):
    await shop.start(**BACKGROUND, agent={"ask": ["*"]})
    shop.model.script(say(call("confirm", {})))
    confirm = external_tool("confirm", "Confirms.", {"type": "object"})

    turn = await shop.wait(await shop.client.submit(shop.session, "Go.", client_tools=[confirm]))

    assert (status_of(turn), [each.background for each in await shop.pending()]) == ("suspended", [False])


@on_sqlite
async def test_a_copy_has_no_parked_call_and_its_model_is_told(shop, rig):
    await shop.start(**BACKGROUND)
    await shop.answer(await shop.ask(refund(1)))
    approved = await shop.ask(refund(), refund(60))
    await busy_turn(shop, "Well?")
    await shop.client.respond(shop.session, approved.request_id, approved=True)

    for copy in (await fork(rig, shop.session), await take_in(rig, await export(rig, shop.session))):
        assert await shop.client.pending(copy) == []
        with pytest.raises(Refused, match="not pending"):
            await shop.client.respond(copy, approved.request_id, approved=True)
        await shop.client.wait(copy, (await shop.client.submit(copy, "Hello.", supersede=True)).turn_id)
        assert "\n".join(shop.read("user")).count("It will not run in this conversation") == 2
    assert shop.paid == [("A1", 1)]


@on_sqlite
async def test_retention_counts_a_session_with_a_parked_call_as_held(shop, rig):
    await shop.start(**BACKGROUND, retention={"days": 1})
    await shop.ask()
    idle = await shop.client.create_session()

    await rig.session.service._deleter.expire(now_ms() + 2 * 86_400_000)

    assert len(await shop.pending()) == 1
    with pytest.raises(Refused, match="no session"):
        await shop.client.get_session(idle)


async def park_send(drill, made):
    turn = await drill.begin(made)
    assert await drill.status(turn) == "completed"
    [action] = await drill.client.pending(turn.session_id)

    async def approve():
        reply = await drill.client.respond(turn.session_id, action.request_id, approved=True)
        return TurnRef(turn.session_id, reply.turn_id)

    return turn, approve


@on_sqlite
async def test_a_lost_call_has_an_unknown_outcome_as_any_other(drill, rig):
    await drill.start(**PARKS_SEND, runtime={"grace": 0.01})
    _, approve = await park_send(drill, held("send"))
    later = await approve()
    await drill.outside.next_held()
    await drill.tools.stop()
    await rig.run("tools")

    assert await drill.status(later) == "suspended"
    [lost] = await rig.client.pending(later.session_id)
    assert (lost.kind, lost.background) == (api.ACTION_KIND_RECONCILE, False)
    await rig.client.reconcile(later.session_id, lost.request_id, result="Sent.", reason="I looked.")
    assert (await drill.status(later), drill.outside.labels) == ("completed", ["x"])


@on_sqlite
async def test_after_a_restore_an_approval_pays_nothing_until_a_person_resumes(restorer, drill):
    await drill.start(**PARKS_SEND)
    turn, approve = await park_send(drill, instant("send"))
    await restorer.back_up()
    assert await drill.status(await approve()) == "completed"
    await restorer.restore(**PARKS_SEND)
    await drill.client.inject(turn.session_id, "Any command notices the restore.")

    [action] = await drill.client.pending(turn.session_id)
    later = await approve()

    assert "may have been approved and run already" in action.reason
    await restorer.assert_held([later])
    assert drill.outside.labels == ["x"]
    await drill.client.resume(*later)
    assert await drill.status(later) == "completed"
    first, second = drill.outside.effects
    assert first.call_id == second.call_id


@on_sqlite
def test_a_decision_agent_cannot_park(rig):
    Desk(rig).configure(agent=BACKGROUND)

    with pytest.raises(ConfigError, match=r"agents\.desk\.approvals has no effect on a decision agent"):
        load_config(rig.config_file)
