"""Going on from a response: by its id, in a conversation, or by resending everything."""

import asyncio
from datetime import timedelta

import openai
import pytest

from tests.http.responses.helpers import PAINT, RETRY, ask, output, resent, seen, session, sessions, user
from tests.http.rest.harness import peek
from tests.support.model_server import Gate, call, say


def texts(items):
    return [each.content[0].text if each.type == "message" else each.type for each in items]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_the_latest_response_goes_on_and_an_older_one_branches(rig, ai, model):
    await rig.start(agents={"other": {}})
    model.script(*(say(f"R{n}.") for n in range(1, 7)))
    first = await ask(ai, "1")
    second = await ask(ai, "2", first)

    branch = await ask(ai, "2b", first)
    assert seen(model) == ["1", "R1.", "2b"]
    assert await ask(ai, "2b", first, extra_headers=RETRY) == branch
    await ask(ai, "3b", branch)
    assert seen(model) == ["1", "R1.", "2b", "R3.", "3b"]
    third = await ask(ai, "3", second)
    assert seen(model) == ["1", "R1.", "2", "R2.", "3"]

    assert session(first) == session(third) != session(branch)
    assert (branch.output_text, branch.previous_response_id) == ("R3.", first.id)
    again = await ask(ai, "2", first)
    assert again.output_text == "R6."
    assert await ask(ai, "2", first, extra_headers=RETRY) == again
    with pytest.raises(openai.BadRequestError, match="`model`"):
        await ask(ai, "4", third, model="other")


async def test_requests_that_go_on_from_one_response_at_once_do_not_see_each_other(rig, ai, model):
    await rig.start()
    model.script(*(say("Yes.") for _ in range(5)))
    first = await ask(ai, "Start.")
    variants = [("A", ""), ("A", ""), ("B", "Rule B."), ("C", "Rule C.")]

    made = await asyncio.gather(*(ask(ai, text, first, instructions=rule) for text, rule in variants))

    assert len(set(map(session, made))) == 4
    later = [[each["content"] for each in request["messages"][3:]] for request in model.requests[1:]]
    flat = sorted("".join(each).replace("[Instructions from the application:]", "").split() for each in later)
    assert ["".join(each) for each in flat] == ["A", "A", "RuleB.B", "RuleC.C"]


async def test_instructions_are_stored_once_and_hold_only_while_they_are_sent(rig, ai, model):
    await rig.start()
    model.script(*(say("Yes.") for _ in range(4)))
    made = await ask(ai, "2", await ask(ai, "1", instructions="Rhyme."), instructions="Rhyme.")
    assert str(seen(model)).count("Rhyme.") == 1

    made = await ask(ai, "3", made)
    assert "no longer apply" in seen(model)[-2]
    await ask(ai, "4", made, instructions="Rhyme.")
    assert "Rhyme." in seen(model)[-2]


@pytest.mark.parametrize("headers", [RETRY, {"Idempotency-Key": "k"}], ids=["an SDK's", "with a key"])
async def test_a_retry_joins_its_first_attempt(rig, ai, model, headers):
    await rig.start()
    gate = Gate()
    model.script(say(gate, "Once."), say("Another."))
    keyed = {} if headers is RETRY else headers
    first = asyncio.create_task(ask(ai, "Pay.", extra_headers=keyed))
    await gate.reached.wait()
    first.cancel()
    gate.open()

    made = await ask(ai, "Pay.", extra_headers=headers)

    assert (made.output_text, len(model.requests), len(await sessions(rig))) == ("Once.", 1, 1)
    assert (await ask(ai, "Pay.")).output_text == "Another."
    if keyed:
        with pytest.raises(openai.ConflictError, match="Idempotency-Key"):
            await ask(ai, "Pay twice.", extra_headers=keyed)


async def test_a_resent_history_is_stored_once_until_it_is_changed(rig, ai, model):
    await rig.start()
    model.script(*(say(f"R{n}.") for n in range(1, 6)))
    history = [{"role": "developer", "content": "Rhyme."}, user("1")]
    first = await ask(ai, history, store=False)
    history += [*resent(first), user("2")]

    second = await ask(ai, history, store=False)
    assert (session(second), seen(model)[1:]) == (session(first), ["1", "R1.", "2"])
    await ask(ai, [*history[:-1], user("2b")], store=False)
    assert seen(model)[1:] == ["1", "R1.", "2b"]

    edited = await ask(ai, [user("one"), *history[2:], *resent(second), user("3")])
    assert session(edited) != session(first)
    assert seen(model)[0].endswith('user: "one"\nassistant: "R1."\nuser: "2"\nassistant: "R2."')
    await ask(
        ai, [user("My name is Ada."), {"role": "assistant", "content": "Hi."}, user("Who"), user("am I?")]
    )
    assert ("Ada" in seen(model)[0], seen(model)[1:]) == (True, ["Who\n\nam I?"])


async def test_the_next_response_has_what_a_timer_made_the_agent_say(rig, ai, model):
    await rig.start()
    model.script(say("Noted."), say("Your parcel came."), say("Welcome."))
    first = await ask(ai, "Tell me.")
    await rig.client.submit(session(first), "Check.", after=timedelta(milliseconds=1))
    await rig.until(session(first), "turn/end", count=2)

    second = await ask(ai, "Thanks.", first)

    assert (session(second), texts(second.output)) == (session(first), ["Your parcel came.", "Welcome."])


async def test_a_conversation_takes_its_agent_from_its_first_response(rig, ai, model):
    await rig.start(peek, agents={"other": {"instructions": "Other.", "tools": ["*"]}})
    model.script(say(call("peek", {"label": "a"}), call("paint", {})), say("Painted."), say("Again."))
    made = await ai.conversations.create(items=[user('I am "Ada".')], metadata={"topic": "paint"})
    settings = {"conversation": made.id, "model": "other", "tools": [PAINT]}

    first = await ask(ai, "Go.", **settings)
    assert (first.conversation.id, "Ada" in seen(model)[0]) == (made.id, True)
    second = await ask(ai, [output(first.output[-1], "Red.")], **settings)
    third = await ask(ai, "Go.", **settings)
    assert await ask(ai, "Go.", **settings, extra_headers=RETRY) == third
    added = await ai.conversations.items.create(made.id, items=[{"role": "developer", "content": "Rhyme."}])

    expected = ["Go.", "mcp_call", "function_call", "function_call_output", "Painted.", "Go.", "Again."]
    for limit in (1, 3, 100):
        items = [each async for each in ai.conversations.items.list(made.id, order="asc", limit=limit)]
        assert texts(items) == ['I am "Ada".', *expected, "Rhyme."]
        assert [each async for each in ai.conversations.items.list(made.id, limit=limit)] == items[::-1]
    assert {each.id for each in first.output + second.output + added.data} < {each.id for each in items}
    assert await ai.conversations.items.retrieve(items[5].id, conversation_id=made.id) == items[5]
    assert await ai.conversations.retrieve(made.id) == made
    with pytest.raises(openai.BadRequestError, match="with the agent 'other'"):
        await ask(ai, "Hi.", conversation=made.id)
    with pytest.raises(openai.BadRequestError, match="never change"):
        await ai.conversations.update(made.id, metadata={})
    with pytest.raises(openai.BadRequestError, match="no such item"):
        await ai.conversations.items.list(made.id, after="msg_1")

    rig.deleted_logs[session(first)] = await rig.client.events(session(first))
    assert (await ai.conversations.delete(made.id)).deleted
    with pytest.raises(openai.NotFoundError, match="no conversation"):
        await ask(ai, "Hi.", **settings)


async def test_a_conversation_takes_one_response_at_a_time(rig, ai, model):
    await rig.start()
    gate = Gate()
    model.script(say(gate, "First."), say("Aside."), say("Second."))
    name = (await ai.conversations.create()).id
    attempts = (ask(ai, "Go.", conversation={"id": name}, background=True) for _ in range(3))

    outcomes = await asyncio.gather(*attempts, return_exceptions=True)

    [made] = [each for each in outcomes if not isinstance(each, Exception)]
    assert [each.code for each in outcomes if each is not made] == ["conversation_locked"] * 2
    gate.open()
    await rig.until(session(made), "turn/end")
    await ask(ai, "By the way.", made)
    await ask(ai, "Go.", conversation=name)
    assert seen(model) == ["Go.", "First.", "Go."]
