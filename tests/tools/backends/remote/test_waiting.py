"""With no worker, turns wait visibly and hold nothing."""

import asyncio
import contextlib

import pytest

from pilothouse import AsyncClient, Refused
from pilothouse.v1 import events_pb2 as ev
from tests.support.drill import instant
from tests.support.model_server import call, say

sqlite_only = pytest.mark.parametrize("store", ["sqlite"])


async def waiting_turns(drill):
    metrics = await drill.session.service.observer.collect()
    return (
        next(each for each in metrics if each.name == "pilothouse_tool_worker_queue_depth").samples[0].value
    )


async def test_a_turn_waits_for_a_declaration_and_after_a_restart_for_a_worker(desk, drill):
    await desk.start("send")
    client = drill.client
    assert [tool.undeclared for tool in (await client.agent_tools()).tools if tool.schema.name == "send"] == [
        True
    ]
    first = await drill.begin(instant("send", "first"))
    assert (await desk.until_waiting(first)).undeclared
    assert drill.model.requests == []
    async with desk.serve():
        assert await drill.status(first) == "completed"

    for service in (drill.runner, drill.tools, drill.session):
        await service.stop()
    await desk.start("send")
    second = await drill.begin(instant("send", "second"))
    wait = await desk.until_waiting(second)
    assert (wait.tools, wait.undeclared, wait.busy) == (["send"], False, False)
    turn = await client.get_turn(*second)
    assert (turn.status, turn.run_id, turn.wait) == (ev.TURN_STATUS_RUNNING, "", wait)
    assert (await client.get_session(second.session_id)).wait == wait
    assert (await drill.logged(second, "tool/dispatch"), await waiting_turns(drill)) == ([], 1)
    async with desk.serve():
        assert await drill.status(second) == "completed"
    assert drill.outside.labels == ["first", "second"]


@sqlite_only
async def test_a_waiting_call_can_be_interrupted_or_cancelled(desk, drill):
    await desk.start("send")
    async with desk.serve():
        pass
    for stop, status in ((drill.client.interrupt, "interrupted"), (drill.client.cancel, "cancelled")):
        await desk.until_waiting(turn := await drill.begin(instant("send")))
        await stop(*turn)
        assert (await drill.status(turn), await drill.results(turn)) == (status, ["not_started"])
    assert await waiting_turns(drill) == 0


@sqlite_only
@pytest.mark.parametrize("approvals", ["hold", "background"])
async def test_an_approval_given_with_no_worker_is_kept(desk, drill, approvals):
    await desk.start("send", agent={"allow": []} | ({"approvals": approvals} if approvals != "hold" else {}))
    client = drill.client
    async with desk.serve():
        await drill.status(turn := await drill.begin(instant("send")))
    [action] = await client.pending(turn.session_id)
    while (await client.agent_tools()).workers:
        pass
    with pytest.raises(Refused, match="no worker of send is connected"):
        async with AsyncClient(client.address, client._connection.api_key, retry_for=0) as impatient:
            await impatient.respond(
                turn.session_id, action.request_id, approved=True, arguments={"label": "y"}
            )
    await client.respond(turn.session_id, action.request_id, approved=True)
    await desk.until_waiting(turn)
    async with desk.serve():
        await drill.until(turn, "tool/result", where=lambda event: event.tool_result.text == "did x")
    assert drill.outside.labels == ["x"]


@sqlite_only
async def test_a_long_queue_holds_no_runner_and_drains_through_a_small_worker(desk, drill):
    await desk.start("send", runtime={"max_runs": 4}, agents={"plain": {"tools": []}})
    drill.model.fallback = lambda body: say(
        instant("send") if "tools" in body and body["messages"][-1]["role"] == "user" else "Done."
    )
    async with desk.serve():
        pass
    turns = [await drill.begin() for _ in range(40)]
    await asyncio.gather(*map(desk.until_waiting, turns))
    assert await drill.status(await drill.begin(agent="plain")) == "completed"
    async with desk.serve(max_calls=2):
        assert set(await asyncio.gather(*map(drill.status, turns))) == {"completed"}
    assert len({effect.call_id for effect in drill.outside.effects}) == len(drill.outside.effects) == 40


@sqlite_only
async def test_a_parent_shows_that_its_child_waits(desk, drill):
    agents = {"clerk": {"tools": ["send"], "allow": ["*"]}}
    await desk.start("send", agent={"tools": [], "subagents": ["clerk"], "lends": ["send"]}, agents=agents)
    drill.model.script(say(call("delegate", {"agent": "clerk", "task": "Send."})), say(instant("send")))
    turn = await drill.begin()
    await drill.until(turn, "child/report", where=lambda event: event.child_report.wait.tools == ["send"])
    async with desk.serve():
        assert await drill.status(turn) == "completed"
    assert drill.outside.labels == ["x"]


@sqlite_only
async def test_a_turn_goes_on_once_its_tool_is_no_longer_remote(desk, drill):
    await desk.start("send")
    await desk.until_waiting(turn := await drill.begin(instant("send")))
    for service in (drill.runner, drill.tools, drill.session):
        await service.stop()
    await drill.start()
    assert await drill.status(turn) == "completed"
    assert drill.outside.labels == ["x"]


@pytest.mark.parametrize("store", ["postgres"])
async def test_a_worker_at_one_all_in_one_process_gets_the_calls_of_another(desk, drill, tmp_path):
    desk.names = ["send"]
    drill.configure(agent={"allow": []}, tools={"python": [], "remote": desk.names})
    async with contextlib.AsyncExitStack() as stack:
        near, far = [
            await stack.enter_async_context(
                AsyncClient.embedded(
                    drill.rig.config_file, data_dir=tmp_path / name, database_url=drill.rig.database_url
                )
            )
            for name in ("near", "far")
        ]
        drill.model.script(say(instant("send")))
        async with desk.serve(near, name="only"):
            session_id = await far.create_session()
            turn = await far.run("Go.", session_id=session_id)
            [action] = await far.pending(session_id)
            await far.respond(session_id, action.request_id, approved=True, arguments={"label": "edited"})
            turn = await far.wait(session_id, turn.turn_id)
            assert [worker.name for worker in (await far.agent_tools()).workers] == ["only"]
    assert (turn.status, drill.outside.labels) == (ev.TURN_STATUS_COMPLETED, ["edited"])
