"""The three sets, the order of the checks, policy and approvals."""

import hashlib

import pytest

from pilothouse import Refused, tool
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from tests.support.model_server import call, say

WRITE = call("write_file", {"path": "a.txt", "content": "a"})


async def results_by_call(rig, session):
    return [entry.call.result for entry in await rig.client.transcript(session) if entry.HasField("call")]


async def test_the_first_check_that_fails_gives_the_result(rig):
    agent = {"tools": ["*_file"], "deny": ["bash", "edit_file"], "allow": ["*"], "ask": ["write_file"]}
    session = await rig.start(agent=agent)
    edit = {"path": "a.txt", "old_text": "a", "new_text": "b"}
    expected = [
        (call("unregistered", "{"), ev.RESULT_STATUS_NOT_VISIBLE),
        (call("bash", "{"), ev.RESULT_STATUS_NOT_VISIBLE),
        (call("list_files", {}), ev.RESULT_STATUS_NOT_VISIBLE),
        (call("edit_file", "{"), ev.RESULT_STATUS_INVALID_ARGUMENTS),
        (call("edit_file", edit | {"path": 7}), ev.RESULT_STATUS_INVALID_ARGUMENTS),
        (call("write_file", {"path": "a.txt"}), ev.RESULT_STATUS_INVALID_ARGUMENTS),
        (call("edit_file", edit), ev.RESULT_STATUS_FORBIDDEN),
    ]
    rig.model.script(say(*(made for made, _ in expected)), say("Done."))

    turn = await rig.client.run("Go.", session_id=session)

    shown = [entry["function"]["name"] for entry in rig.model.requests[0]["tools"]]
    assert (turn.answer, shown) == ("Done.", ["read_file", "write_file", "edit_file"])
    results = await results_by_call(rig, session)
    assert [result.status for result in results] == [status for _, status in expected]
    read = [message["content"] for message in rig.model.requests[1]["messages"][3:]]
    assert read == [result.text for result in results]
    assert not {"approval/asked", "tool/dispatch"} & set(await rig.types(session))


async def test_an_agent_without_tools_is_shown_none_and_can_call_none(rig):
    session = await rig.start(agent={"tools": [], "allow": ["*"]})
    rig.model.script(say(WRITE), say("Done."))

    await rig.client.run("Go.", session_id=session)

    assert "tools" not in rig.model.requests[0]
    assert [result.status for result in await results_by_call(rig, session)] == [ev.RESULT_STATUS_NOT_VISIBLE]


async def test_deny_beats_ask_which_beats_allow_and_by_default_only_reading_runs(rig):
    @tool(read_only=True)
    async def look() -> str:
        return "seen"

    @tool(idempotent=True)
    async def touch() -> str:
        return "touched"

    cases = [
        ("look", {}, "ran"),
        ("look", {"ask": ["l*"]}, "asked"),
        ("look", {"deny": ["look"]}, "forbidden"),
        ("touch", {}, "asked"),
        ("touch", {"allow": ["t*"]}, "ran"),
        ("touch", {"allow": ["touch"], "ask": ["*"]}, "asked"),
        ("touch", {"allow": ["touch"], "ask": ["touch"], "deny": ["*"]}, "forbidden"),
    ]
    agents = {f"agent{index}": {"tools": ["*"], **rules} for index, (_, rules, _) in enumerate(cases)}
    await rig.start(look, touch, agents=agents)
    rig.model.fallback = lambda _: say("Done.")
    words = {ev.RESULT_STATUS_OK: "ran", ev.RESULT_STATUS_FORBIDDEN: "forbidden"}

    for agent, (name, rules, expected) in zip(agents, cases, strict=True):
        rig.model.script(say(call(name, {})))
        turn = await rig.client.run("Go.", agent=agent)
        [result] = await results_by_call(rig, turn.session_id)
        outcome = "asked" if turn.status == ev.TURN_STATUS_SUSPENDED else words[result.status]
        assert outcome == expected, (name, rules)


async def test_an_approval_is_for_one_call_and_a_denial_tells_the_model_why(rig):
    session = await rig.start()
    rig.model.script(say(WRITE), say(WRITE), say("Done."))
    turn = await rig.client.run("Go.", session_id=session)
    [first] = await rig.client.pending(session)
    assert list(rig.workspace.iterdir()) == []

    await rig.client.respond(session, first.request_id, approved=True)
    await rig.client.wait(session, turn.turn_id)
    (rig.workspace / "a.txt").unlink()
    [second] = await rig.client.pending(session)
    await rig.client.respond(session, second.request_id, approved=False, reason="Once is enough.")

    assert (await rig.client.wait(session, turn.turn_id)).answer == "Done."
    assert list(rig.workspace.iterdir()) == []
    asked = await rig.logged(session, "approval/asked")
    assert [each.arguments_hash for each in asked] == [
        hashlib.sha256(WRITE.arguments.encode()).hexdigest()
    ] * 2
    assert (await results_by_call(rig, session))[1].status == ev.RESULT_STATUS_DENIED
    assert rig.model.requests[2]["messages"][-1]["content"].endswith("denied. Reason: Once is enough.")


async def test_an_expired_approval_continues_the_turn_as_a_denial(rig):
    # Under a millisecond, which must not round down to "never".
    session = await rig.start(agent={"approval_expiry": 0.0005})
    rig.model.script(say(WRITE), say("Done."))

    receipt = await rig.client.submit(session, "Go.")
    turn = await rig.client.wait(session, receipt.turn_id, until_final=True)

    [decided] = await rig.logged(session, "approval/decided")
    assert (turn.answer, decided.outcome) == ("Done.", ev.APPROVAL_OUTCOME_EXPIRED)
    assert "expired" in rig.model.requests[1]["messages"][-1]["content"]
    with pytest.raises(Refused) as late:
        await rig.client.respond(session, decided.request_id, approved=True)
    assert late.value.reason == errors_pb2.REFUSAL_REASON_UNKNOWN_REQUEST
    assert list(rig.workspace.iterdir()) == []
