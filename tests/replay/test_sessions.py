"""Whatever people did to a recorded session is done to its replay."""

import base64

from pilothouse import Agent
from pilothouse.types import TurnStatus
from tests.replay.desk import LOOKUP, changes, notes, refunding, verdicts
from tests.support.model_server import Gate, call, http_error, say

DONE = say("Done.")
ASKS = {"allow": []}
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


async def test_approvals_are_given_edited_and_denied_as_they_were(desk):
    await desk.start(desk.config(ASKS))
    answers = [
        {"approved": True},
        {"approved": True, "arguments": {"euros": 5}},
        {"approved": False, "reason": "Too late."},
    ]
    for answer in answers:
        await desk.answer(await desk.run("Refund me.", refunding(20), DONE), **answer)

    await desk.assert_replays_exactly(*[refunding(20), DONE] * 3)

    # Unasked, the edited and the denied call would have paid 20, and nobody knows what comes of that.
    report = await desk.replay(refunding(20), DONE, refunding(20), refunding(20), config=desk.config())
    assert [changes(each) for each in report.sessions] == [{"approvals"}, *[{"approvals", "divergence"}] * 2]


async def test_a_new_rule_shows_as_a_change(desk):
    await desk.start()
    await desk.run("Refund me.", refunding(20), DONE)

    asking = await desk.replay(refunding(20), DONE, config=desk.config(ASKS))
    denying = await desk.replay(refunding(20), DONE, config=desk.config(ASKS | {"deny": ["refund"]}))

    assert notes(asking) == [("refund", "now needs an approval")]
    assert [changes(each) for each in denying.sessions] == [{"calls"}]


async def test_a_parked_call_is_answered_where_it_was(desk):
    replies = [refunding(20), say("I have asked."), say("Not yet."), say("It is paid.")]
    await desk.start(desk.config(ASKS | {"approvals": "background"}))
    turn = await desk.run("Refund me.", *replies)
    await desk.run("Any news?", session_id=turn.session_id)
    assert (await desk.answer(turn, approved=True)).answer == "It is paid."

    report = await desk.replay(*replies)

    assert (verdicts(report), len(report.sessions[0].turns)) == (["same"], 3)
    assert "Refunded 20." in str(desk.model.requests[-1])


async def test_steers_and_injected_text_reach_the_same_steps(desk):
    client, gate = await desk.start(), Gate()
    session = await client.create_session()
    await client.inject(session, "The shop is closed.")
    desk.model.script(say(call("lookup", {"order": "17"}), gate), refunding(10), DONE)
    turn = await client.submit(session, "Refund me.")
    await gate.reached.wait()
    await client.steer(session, turn.turn_id, "Only 10.")
    gate.open()
    await client.wait(session, turn.turn_id)

    report = await desk.assert_replays_exactly(LOOKUP, refunding(10), DONE)

    assert report.sessions[0].turns[0].inputs == ["The shop is closed.", "Only 10."]


async def test_a_request_keeps_its_images_context_schema_user_and_metadata(desk):
    agent = Agent("desk", instructions=lambda context: f"{context.user} is on {context.metadata['plan']}.")
    await desk.start(agents=[agent])
    schema = {"type": "object", "properties": {"total": {"type": "integer"}, "why": {"type": "string"}}}
    carried = {"images": [PNG], "context": {"page": "cart"}, "answer_schema": schema}
    answer = say('{"total": 30, "why": "It says so."}')
    await desk.run("Read it.", answer, user="ann", metadata={"plan": "gold"}, **carried)

    await desk.assert_replays_exactly(answer)

    assert "ann is on gold." in str(desk.model.requests[0])
    reworded = await desk.replay(say('{"total": 30, "why": "I read it."}'), ignore="answer.why")
    other = await desk.replay(say('{"total": 31, "why": "It says so."}'), ignore="answer.why")
    assert (changes(reworded.sessions[0]), changes(other.sessions[0])) == ({"answer"}, {"output"})


async def test_a_compaction_is_made_again(desk):
    replies = [say("Long. " * 500), say("Longer. " * 500), say("They talked."), DONE]
    client = await desk.start()
    session = (await desk.run("One.", *replies)).session_id
    await client.run("Two.", session_id=session)
    await client.wait(session, await client.compact(session))
    await client.run("Three.", session_id=session)
    assert "They talked." in str(desk.model.requests[-1])

    await desk.assert_replays_exactly(*replies)


async def test_a_goals_rounds_are_played_again(desk):
    replies = [say("Working."), say(call("finish_goal", {"status": "met", "reason": "Paid."})), DONE]
    client = await desk.start()
    desk.model.script(*replies)
    session = await client.create_session()
    await client.set_goal(session, "Settle the claim.", max_rounds=3)
    await client.wait_for_goal(session)

    report = await desk.assert_replays_exactly(*replies)

    assert len(report.sessions[0].turns) == 2


async def test_a_fork_is_replayed_whole(desk):
    replies = [refunding(20), DONE, say("Bye.")]
    client = await desk.start()
    fork = await client.fork_session((await desk.run("Refund me.", *replies)).session_id)
    await client.run("Thanks.", session_id=fork)

    await desk.assert_replays_exactly(*replies, sessions=[fork])


async def test_an_unfinished_turn_goes_as_far_as_its_record_and_an_empty_session_is_skipped(desk):
    client, gate = await desk.start(desk.config(ASKS)), Gate()
    assert (await desk.run("Refund me.", LOOKUP, refunding(20))).status == TurnStatus.SUSPENDED
    desk.model.script(say(gate))
    turn = await client.submit(session := await client.create_session(), "Hello.")
    await gate.reached.wait()
    await client.cancel(session, turn.turn_id)
    await client.wait(session, turn.turn_id, until_final=True)
    empty = await client.create_session()

    report = await desk.replay(LOOKUP, refunding(20))

    assert (verdicts(report), report.passed) == (["same", "skipped", "skipped"], True)
    assert "was not finished" in report.sessions[0].turns[0].note
    text = report.text()
    assert f"{session}  skipped\n  It was stopped before its first step was answered." in text
    assert f"{empty}  skipped\n  It has no turn." in text
    assert (await desk.replay(sessions=[session, empty])).failures == ["no session could be compared"]


async def test_a_model_that_is_down_compares_nothing_and_ends_the_replay_early(desk):
    await desk.start()
    for _ in range(9):
        await desk.run("Hello.", DONE)

    report = await desk.replay(*[http_error(401, {"error": {"message": "bad key"}})] * 8, threshold=1)

    assert verdicts(report) == ["error"] * 8
    assert "bad key" in report.sessions[0].error
    assert report.failures == [
        "it stopped after 8 of 9 sessions, as 8 in a row could not be compared",
        "no session could be compared",
    ]
