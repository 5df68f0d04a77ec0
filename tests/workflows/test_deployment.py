"""Workflows from a config file, with the services apart and on both stores."""

import pytest

from pilothouse import Agent, AsyncClient, ModelConfig, Refused, tool
from pilothouse.types import ActionKind, FailureKind, TurnStatus
from tests.support import audit
from tests.support.model_server import say
from tests.workflows import shipping
from tests.workflows.shipping import AGENTS, ingest

DESK = {
    "fallback": "hours",
    "actions": {"hours": {"description": "Asks when we are open.", "reply": "Nine to five."}},
}


@pytest.fixture
def start(rig):
    async def started(**agents):
        await rig.start(agents={"extractor": {}, **AGENTS, **agents})
        return rig.client

    return started


async def until_asleep(rig, agent, text, **owner):
    session_id = await rig.client.create_session(agent, **owner)
    turn_id = (await rig.client.submit(session_id, text)).turn_id
    await rig.until(session_id, "run/end")
    return session_id, turn_id


async def test_each_kind_of_await_works_through_new_runners_and_in_copies(rig, model, start, tmp_path):
    client = await start()
    await rig.run("judge")
    model.script(say('{"total": 30}'))
    turn = await client.run("Invoice 7", agent="ingest")
    await client.export_session(turn.session_id, tmp_path / "copy")
    copies = [await client.fork_session(turn.session_id), await client.import_session(tmp_path / "copy")]
    await rig.runner.stop()
    await rig.run("runner")

    for session_id in (turn.session_id, *copies):
        if session_id in copies:
            await client.resume(session_id, turn.turn_id)
        for kind, answer in (
            (ActionKind.EXTERNAL, {"result": "yes"}),
            (ActionKind.APPROVAL, {"approved": True}),
        ):
            assert (await client.wait(session_id, turn.turn_id)).status == TurnStatus.SUSPENDED
            [action] = await client.pending(session_id)
            assert action.kind == kind
            await client.respond(session_id, action.request_id, **answer)
        assert (await client.wait(session_id, turn.turn_id)).answer == "Loaded 30."
    assert len(model.requests) == 1


async def test_each_kind_of_await_works_embedded(model, tmp_path):
    model.script(say('{"total": 30}'))
    agents = [ingest, Agent("extractor", model=ModelConfig(base_url=model.url, model="scripted"))]
    async with AsyncClient.embedded(agents=agents, data_dir=tmp_path) as client:
        turn = await client.run("Invoice 7")
        for answer in ({"result": "yes"}, {"approved": True}):
            [action] = await client.pending(turn.session_id)
            await client.respond(turn.session_id, action.request_id, **answer)
            turn = await client.wait(turn.session_id, turn.turn_id)
    assert turn.answer == "Loaded 30."


async def test_a_sleep_outlasts_an_interrupt_and_a_spent_budget_holds_the_next_call(rig, start):
    client = await start()
    session_id, _ = ids = await until_asleep(rig, "ship", "Sleep.")
    wake_time = (await client.get_session(session_id)).wake_time
    await client.interrupt(*ids)
    assert (await client.wait(*ids)).status == TurnStatus.INTERRUPTED
    await client.resume(*ids)
    assert (await client.get_session(session_id)).wake_time == wake_time
    assert len(await rig.logged(session_id, "tool/call")) == 1

    session_id = await client.create_session("confirm")
    await client.set_budget(session_id, turn={"steps": 1})
    turn = await client.run("Go.", session_id=session_id)
    assert (turn.failure.kind, await client.pending(session_id)) == (FailureKind.BUDGET, [])
    await client.set_budget(session_id, turn={"steps": 5})
    await client.resume(session_id, turn.turn_id)
    assert (await client.wait(session_id, turn.turn_id)).status == TurnStatus.SUSPENDED
    calls = [each.name for each in await rig.logged(session_id, "tool/call")]
    assert calls == ["load", "flow.wait_for_input", "flow.wait_for_input"]


@pytest.mark.parametrize("store", ["sqlite"])
async def test_it_asks_a_decision_agent(rig, start):
    client = await start(desk={"decision": DESK})
    await rig.run("judge")
    assert (await client.run("desk When are you open?", agent="relay")).answer == "Nine to five."


async def test_a_sleeping_workflow_and_its_parent_are_deleted_with_their_user_or_after_a_cancel(rig, start):
    client = await start()
    session_id, turn_id = await until_asleep(rig, "ship", "Sleep.")
    with pytest.raises(Refused, match="cancel"):
        await client.delete_session(session_id)
    await client.cancel(session_id, turn_id)
    await client.delete_session(session_id)

    parent_id, _ = await until_asleep(rig, "relay", "ship Sleep.", user="ada")
    await rig.until(parent_id, "child/report", where=lambda event: event.child_report.spent.steps)
    await until_asleep(rig, "ship", "Sleep.", user="ada")
    assert await client.delete_user("ada") >= 2
    assert [each.agent async for each in client.list_sessions()] == ["assistant"]
    assert not audit.query(rig.database, "SELECT id FROM sessions WHERE due_ms IS NOT NULL")


@pytest.mark.parametrize(("agent", "text"), [("confirm", "Fail."), ("relay", "confirm Go.")])
async def test_a_user_token_reads_and_answers_only_the_question_that_is_for_it(rig, start, agent, text):
    client = await start()
    token = await client.user_token("ada", agents=[agent])
    async with AsyncClient(f"127.0.0.1:{rig.ports['session']}", token) as ada:
        turn = await ada.run(text, agent=agent)
        ids = turn.session_id, turn.turn_id
        ours, hers = waiting = await ada.pending(turn.session_id)
        assert [(each.summary, each.for_user) for each in waiting] == [("", False), ("Sure?", True)]
        with pytest.raises(Refused, match="user token"):
            await ada.respond(turn.session_id, ours.request_id, result="Forged.")
        seen = [waiting, await ada.snapshot(turn.session_id)]

        await ada.respond(turn.session_id, hers.request_id, result="Yes.")
        await client.respond(turn.session_id, ours.request_id, result="INTERNAL")
        await rig.until(turn.session_id, "step/end", count=2)
        turn = await ada.wait(*ids)
        seen += [turn, await ada.snapshot(turn.session_id), await ada.events(turn.session_id)]

    assert turn.failure.kind == FailureKind.WORKFLOW if agent == "confirm" else turn.answer == "Confirmed."
    assert "INTERNAL" not in str(seen) and "987654321987654321" not in str(seen)


@pytest.mark.parametrize("store", ["sqlite"])
async def test_a_remote_tools_value_keeps_its_type(rig):
    values = iter([{"count": 3}, None, "null", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmVk"])

    @tool(read_only=True)
    async def stock():
        return next(values)

    await rig.start(agents={"count": {"python": f"{shipping.__file__}:count"}}, tools={"remote": ["stock"]})
    async with rig.client.serve_tools([stock]):
        turns = [await rig.client.run("Go.", agent="count") for _ in range(4)]
    assert [turn.answer for turn in turns] == ["{'count': 3}", "None", "'null'", ""]
    assert "held a secret" in turns[-1].failure.message
