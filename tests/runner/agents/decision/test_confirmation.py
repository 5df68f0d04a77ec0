"""A decision agent changes nothing without its user's yes or an operator's approval."""

from tests.runner.agents.decision.desk import REFUND, Desk

ASKS = "Refund an order (the order number: 1234567890). Shall I go ahead?"


async def test_an_action_with_effects_waits_for_a_yes_that_outlasts_the_runner(rig):
    desk = Desk(rig)
    await desk.start({"refund": {"confirm": None}})
    assert await desk.say(REFUND) == ASKS
    assert await desk.say("yes but 2222222222") == ASKS.replace("1234567890", "2222222222")
    await desk.restart_runner()
    assert desk.done == []
    assert await desk.say("Yes, please") == "Refunded 2222222222."
    assert desk.done == [("refund", "2222222222")]
