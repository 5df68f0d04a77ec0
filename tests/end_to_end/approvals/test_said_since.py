"""An approver sees what the user has sent that the model had not read."""

from contextlib import aclosing

from pilothouse._common.limits import KIB, MIB
from tests.end_to_end.approvals.shop import on_sqlite, refund
from tests.support.model_server import Gate, say


async def test_unread_messages_show_as_they_stand_wherever_the_action_does(shop):
    await shop.start()
    client, session, gate = shop.client, shop.session, Gate()
    shop.model.script(say(gate, refund()))
    turn = await client.submit(session, "Refund me.")
    await gate.reached.wait()
    await client.steer(session, turn.turn_id, "Wait.")
    gate.open()
    await shop.wait(turn)
    removed = await client.submit(session, "Removed.")
    edited = await client.submit(session, "Never mnid.")
    await client.inject(session, "A note from the application.")
    await client.compact(session)
    await client.remove_input(session, removed.input_seq)
    await client.edit_input(session, edited.input_seq, "Never mind.")

    [action] = await shop.pending()

    assert action.said_since == ["Wait.", "Never mind."]
    assert list((await client.snapshot(session)).actions) == [action]
    async with aclosing(client.list_waiting()) as waiting:
        assert [list(each.actions) async for each in waiting] == [[action]]


@on_sqlite
async def test_a_parked_call_shows_messages_that_were_answered_but_none_from_before_it(shop):
    await shop.start(approvals="background")
    await shop.ask()
    await shop.say("Any news?")
    await shop.ask(refund(60))
    await shop.say("Hello?")

    assert [action.said_since for action in await shop.pending()] == [
        ["Any news?", "Refund me.", "Hello?"],
        ["Hello?"],
    ]


@on_sqlite
async def test_many_long_messages_and_many_calls_make_a_bounded_reply(shop):
    await shop.start()
    await shop.ask(*(refund(amount) for amount in range(1, 41)))
    for number in range(22):
        await shop.client.submit(shop.session, f"{number} " + "é" * 4 * KIB)

    actions = await shop.pending()

    assert [text.split()[0] for text in actions[0].said_since] == [str(number) for number in range(2, 22)]
    assert MIB / 2 < sum(len(text.encode()) for action in actions for text in action.said_since) <= MIB
