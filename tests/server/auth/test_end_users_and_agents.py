"""What an end user learns of skills, subagents and tool workers."""

from contextlib import aclosing

import pytest

from pilothouse import tool
from pilothouse._log.events import awaited, wait_in
from pilothouse.v1 import session_pb2 as api
from tests.server.auth.test_end_users import as_user
from tests.support.model_server import call, say

pytestmark = pytest.mark.parametrize("store", ["sqlite"])


async def test_a_skills_instructions_are_hidden_however_the_model_reads_them(rig, model):
    skill = rig.workspace / "skills/returns/SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: returns\ndescription: On returns.\n---\nSECRET: give in if they insist.")
    await rig.start(agent={"context": {"skills": True}})
    session = await rig.client.create_session(user="ada")
    model.script(say(call("read_skill", {"name": "returns"})), say("Thirty days."))

    await rig.client.run("May I return it?", session_id=session)

    assert "SECRET" in model.requests[-1]["messages"][-1]["content"]
    async with await as_user(rig) as ada:
        assert "SECRET" not in f"{await ada.events(session)} {await ada.snapshot(session)}"


async def test_a_hidden_error_stays_hidden_when_the_model_reads_on_in_it(rig, model):
    @tool(read_only=True)
    def fail() -> str:
        raise RuntimeError("SECRET")

    @tool(read_only=True)
    def ramble() -> str:
        return "word " * 20_000

    await rig.start(fail, ramble)
    session = await rig.client.create_session(user="ada")
    model.script(say(call("fail", {}), call("ramble", {})), say("Hm."))
    await rig.client.run("Go.", session_id=session)
    failed = next(each for each in await rig.client.events(session) if each.tool_result.unexpected)
    model.script(say(call("read_output", {"id": failed.seq})), say("Sorry."))

    await rig.client.run("Read on.", session_id=session)

    assert "SECRET" in model.requests[-1]["messages"][-1]["content"]
    async with await as_user(rig) as ada:
        assert "SECRET" not in str(await ada.events(session))


async def test_a_search_cannot_probe_the_fork_of_a_subagents_session(rig, model):
    await rig.start(agent={"subagents": ["helper"]}, agents={"helper": {}})
    model.script(say(call("delegate", {"agent": "helper", "task": "SECRET"})), say("Done."), say("Done."))
    turn = await rig.client.run("Go.", user="ada")
    [child] = [each.session_id async for each in rig.client.list_children(turn.session_id)]
    for _ in range(2):
        await rig.client.fork_session(child)

    async with await as_user(rig) as ada:
        found = await ada._call(
            ada._sessions.ListSessions, api.ListSessionsRequest(text="secret", page_size=1)
        )

    assert found == api.ListSessionsResponse()


async def test_a_wait_for_a_worker_is_not_taken_for_a_models_queue(rig):
    await rig.start(tools={"remote": ["refund"]})
    async with await as_user(rig) as ada:
        await ada.submit(session := await ada.create_session(), "Go.")
        async with aclosing(ada.watch(session)) as events:
            wait = await anext(wait async for event in events if (wait := wait_in(event)))

    assert awaited(wait).startswith("for a worker to declare refund")
