"""Workers and servers that are killed, paused or restarted, with no effect twice."""

import asyncio
import signal

import pytest

from pilothouse.tools import tool
from pilothouse.v1 import events_pb2 as ev
from tests.support.drill import LEASE, instant
from tests.support.model_server import call
from tests.support.servers import free_port

sqlite_only = pytest.mark.parametrize("store", ["sqlite"])


@sqlite_only
async def test_a_killed_worker_leaves_an_effect_unknown_and_an_idempotent_call_runs_again(desk, drill):
    await desk.start("send", "upsert", lease=LEASE)
    process = await desk.spawn()
    sent, _ = await drill.mid_body("send", "once")
    upserted, first = await drill.mid_body("upsert", "again")
    process.kill()
    async with desk.serve():
        second = await drill.outside.next_held()
        second.finish()
        assert await drill.status(upserted) == "completed"
        assert await drill.status(sent) == "suspended"
    [action] = await drill.client.pending(sent.session_id)
    assert action.loss_cause == ev.LOSS_CAUSE_DISCONNECTED
    assert (drill.outside.labels, second.call_id) == (["once", "again", "again"], first.call_id)


@sqlite_only
async def test_a_paused_worker_starts_no_call_from_its_buffer_and_settles_the_one_that_it_ran(desk, drill):
    await desk.start("send", lease=LEASE)
    process = await desk.spawn()
    running, effect = await drill.mid_body("send", "running")
    process.send_signal(signal.SIGSTOP)
    buffered = await drill.begin(instant("send", "buffered"))
    await desk.until_waiting(buffered)
    assert await drill.logged(buffered, "tool/dispatch") == []
    async with desk.serve():
        assert await drill.status(buffered) == "completed"
    assert await drill.status(running) == "suspended"
    effect.finish()
    process.send_signal(signal.SIGCONT)
    await drill.until(running, "turn/end")
    assert await drill.results(running) == ["ok"]
    # It has connected again, and has been through its buffer by the time that it has drained.
    assert await drill.status(await drill.begin(instant("send", "later"))) == "completed"
    process.terminate()
    assert await process.wait() == 0
    assert drill.outside.labels == ["running", "buffered", "later"]


@sqlite_only
async def test_a_grant_that_is_read_after_its_call_was_given_up_starts_nothing(desk, drill):
    await desk.start("send", lease=1)
    worker = desk.serve()
    granted, wake = asyncio.Event(), asyncio.Event()
    claim, renew = worker._stub.ClaimToolCall, worker._stub.RenewToolCall

    async def claim_then_pause(*request, **options):
        answer = await claim(*request, **options)
        granted.set()
        await wake.wait()
        return answer

    async def renew_unless_paused(*request, **options):
        if granted.is_set():
            await wake.wait()
        return await renew(*request, **options)

    worker._stub.ClaimToolCall, worker._stub.RenewToolCall = claim_then_pause, renew_unless_paused
    async with worker:
        turn = await drill.begin(instant("send"))
        assert await drill.status(turn) == "suspended"
        wake.set()
        await drill.until(turn, "turn/end")
    assert (await drill.results(turn), drill.outside.labels) == (["not_started"], [])


@sqlite_only
async def test_a_call_that_keeps_killing_its_workers_fails(desk, drill):
    await desk.start("fragile")
    runs = []

    @tool(idempotent=True)
    async def fragile() -> None:
        runs.append(1)
        raise asyncio.CancelledError

    async with drill.client.serve_tools([fragile]):
        turn = await drill.begin(call("fragile", {}))
        assert await drill.status(turn) == "completed"
    assert (await drill.results(turn), len(runs)) == (["error"], 3)


@sqlite_only
@pytest.mark.parametrize("service", ["session", "tools"])
async def test_a_call_outlives_a_killed_service_and_its_worker_connects_again(desk, drill, service):
    await desk.start("send", apart=service)
    async with desk.serve():
        turn, effect = await drill.mid_body("send", "before")
        drill.process.kill()
        await drill.process.wait()
        effect.finish()
        await drill.rig.spawn(service)
        await drill.until(turn, "turn/end")
        assert await drill.results(turn) == ["ok"]
        assert await drill.status(await drill.begin(instant("send", "after"))) == "completed"
    assert drill.outside.labels == ["before", "after"]


@pytest.mark.parametrize("store", ["postgres"])
async def test_a_workers_requests_may_reach_any_session_replica(desk, drill):
    ports = [drill.rig.ports["session"], free_port()]
    desk.names = ["send"]
    addresses = [f"127.0.0.1:{port}" for port in ports]
    drill.configure(tools={"python": [], "remote": desk.names}, cluster={"session": addresses})
    for port in ports:
        await drill.rig.run("session", port=port)
    await drill.rig.run("tools")
    await drill.rig.run("runner")
    worker, other = desk.serve(), desk.serve(drill.connect(ports[1]))
    other._stub.ServeTools = worker._stub.ServeTools
    async with other:
        for label in "abc":
            assert await drill.status(await drill.begin(instant("send", label))) == "completed"
    assert drill.outside.labels == list("abc")


@sqlite_only
async def test_a_call_whose_tools_service_dies_before_the_grant_arrives_is_given_up(desk, drill):
    await desk.start("send", apart="tools", lease=LEASE)
    worker = desk.serve(max_calls=1)
    claim, killed = worker._stub.ClaimToolCall, asyncio.Event()

    async def lose_the_first_grant(*request, **options):
        answer = await claim(*request, **options)
        if killed.is_set():
            return answer
        drill.process.kill()
        await drill.process.wait()
        killed.set()
        raise ConnectionError

    worker._stub.ClaimToolCall = lose_the_first_grant
    # Well within the tool's timeout, which is all that would end the call otherwise.
    async with worker, asyncio.timeout(60):
        turn = await drill.begin(instant("send", "lost"))
        await killed.wait()
        await drill.rig.spawn("tools")
        await drill.until(turn, "turn/end")
        assert await drill.results(turn) == ["not_started"]
        assert await drill.status(await drill.begin(instant("send", "next"))) == "completed"
    assert drill.outside.labels == ["next"]
