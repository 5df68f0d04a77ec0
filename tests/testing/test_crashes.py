"""A crash is as a process's: nothing more of it runs, and the next start has only the store."""

import asyncio
import gc
import threading
from contextlib import asynccontextmanager

import pytest

from pilothouse import Agent, tool
from pilothouse.testing import AsyncHarness, Harness, HarnessError, call, every_crash, failure, hold
from pilothouse.types import ActionKind, TurnStatus
from tests.support.scripted import AuditedHarness
from tests.testing.shop import REFUND, Shop


async def test_a_refund_is_paid_once_whichever_commit_the_crash_is_at():
    points, reconciled = [], []
    for crash in every_crash():
        shop = Shop(is_async=False)
        async with AuditedHarness(shop.agent, [failure(), REFUND, "Done."], crash=crash) as h:
            await h.run("Refund me.")
            turn = await h.approve()
            if await h.pending():
                reconciled.append((crash.after, crash.happened_at[0], len(shop.ledger)))
                turn = await (h.reconcile("Paid.") if shop.ledger else h.reconcile(run_again=True))
            assert (turn.answer, shop.ledger) == ("Done.", [(1, 20)])
            h.assert_called_once("refund")
        points.append(crash)

    assert reconciled == [(True, "tool/dispatch", 0), (False, "tool/result", 1)]
    assert "turn/end" in points[-2].happened_at
    assert not points[-1].happened_at


def test_an_idempotent_tool_runs_again_with_nobody_asked(harness):
    h = harness(Shop(idempotent=True, allow=["refund"]).agent, [REFUND, "Done."])
    h.crash_after_effect("refund")

    assert h.run("Go.").answer == "Done."
    assert h.calls[0].runs == 2


def test_several_crashes_in_one_turn(harness):
    h = harness(Shop(allow=["refund"]).agent, [REFUND, "Done."])
    h.crash_before("assistant/message")
    h.crash_before("assistant/message", nth=2)
    h.crash_before_effect("refund")

    h.run("Go.")

    assert [each.kind for each in h.pending()] == [ActionKind.RECONCILE]
    assert (len(h.requests), h.calls[0].runs, h.calls[0].status) == (3, 0, "unknown")
    assert h.reconcile(run_again=True).answer == "Done."


def test_nothing_of_a_killed_tool_runs_again_even_when_its_loop_closes():
    ran = []

    @asynccontextmanager
    async def transaction():
        try:
            yield
        finally:
            ran.append("rollback")

    async def scenario():
        started, go_on = asyncio.Event(), asyncio.Event()

        async def in_the_background():
            try:
                await go_on.wait()
            finally:
                ran.append("background")

        @tool
        async def pay() -> None:
            async with transaction(), asyncio.TaskGroup() as group:
                group.create_task(in_the_background())
                started.set()
                await go_on.wait()
                ran.append("effect")

        async with AsyncHarness(Agent("a", tools=[pay], allow=[pay]), [call("pay")]) as h:
            await h.client.submit(await h.new_session(), "Go.")
            await started.wait()
            assert (await h.restart()).status == TurnStatus.SUSPENDED
            go_on.set()
            await h.wait()

    asyncio.run(scenario())
    gc.collect()

    assert ran == []


@pytest.mark.parametrize("name", ["pay", "pay_later"])
async def test_a_restart_waits_for_a_tool_on_a_thread_and_loses_its_result(name):
    loop, started, go_on, ran = asyncio.get_running_loop(), asyncio.Event(), threading.Event(), []

    @tool
    def pay() -> None:
        loop.call_soon_threadsafe(started.set)
        go_on.wait()
        ran.append("effect")

    async def pay_later() -> None:
        await asyncio.to_thread(pay)

    async with AsyncHarness(Agent("a", tools=[pay, pay_later], allow=["*"]), [call(name)]) as h:
        await h.client.submit(await h.new_session(), "Go.")
        await started.wait()
        h._timeout = 0.05
        with pytest.raises(HarnessError, match="runs on a thread"):
            await h.restart()
        h._timeout = 30
        go_on.set()

        await h.wait()
        assert (ran, h.calls[0].status) == (["effect"], "unknown")


def test_a_restart_repeats_a_held_request_and_can_deploy_another_agent(harness):
    h = harness(Agent("a", instructions="Old."), [hold("Hi."), "Bye."])
    h.run("Go.")

    h.restart(Agent("a", instructions="New."))

    assert h.release().answer == "Hi."
    h.run("Go on.")
    assert [request.system for request in h.requests] == ["Old.", "Old.", "New."]


def test_a_failure_names_its_crash():
    with pytest.raises(AssertionError) as raised:
        for crash in every_crash():
            with Harness(Agent("a"), ["Hi."], crash=crash) as h:
                h.run("Go.")
                assert len(h.requests) == 1

    assert "-- crash just before commit 3 (" in raised.value.__notes__[0]


def test_a_crash_that_no_harness_gets_is_a_failure():
    with pytest.raises(HarnessError, match="saw no commit"):
        list(every_crash())
