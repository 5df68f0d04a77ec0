"""asyncio's own tools work in a workflow, and give the same outcome when it runs again."""

import asyncio
import contextlib
import gc
import re
import threading
import time

import pytest

from pilothouse import Agent, CallFailed, ToolError, parse_answer, tool, workflow
from pilothouse.testing import AsyncHarness, always
from pilothouse.types import FailureKind, ResultStatus, TurnStatus
from pilothouse_runner.agents.workflow import execution
from tests.workflows.invoices import load


@tool(read_only=True)
async def double(n: int) -> int:
    return 2 * n


def statuses(h, name):
    names = {e.tool_call.call_id: e.tool_call.name for e in h.events}
    return [e.tool_result.status for e in h.events if names.get(e.tool_result.call_id) == name]


async def test_gather_runs_tools_together():
    barrier = asyncio.Barrier(3)

    async def meet(n: int) -> int:
        await barrier.wait()
        return n

    @workflow(tools=[meet], allow=[meet])
    async def together(flow):
        return await asyncio.gather(*(flow.call(meet, n) for n in range(3)))

    async with AsyncHarness(together) as h:
        assert parse_answer(await h.run("Go.")) == [0, 1, 2]


async def test_more_awaits_than_a_step_or_a_session_takes_at_once_wait_their_turn():
    @workflow(tools=[double], max_children=2)
    async def many(flow):
        start = flow.now()
        async with asyncio.TaskGroup() as group:
            sleeps = [group.create_task(flow.sleep(60)) for _ in range(130)]
            asks = [group.create_task(flow.ask("echo", str(n))) for n in range(5)]
            calls = [group.create_task(flow.call(double, n)) for n in range(5)]
        return [len(sleeps), [task.result() for task in asks + calls], (flow.now() - start).seconds]

    async with AsyncHarness([many, Agent("echo")], [always(lambda request: request.messages[-1].text)]) as h:
        await h.run("Go.")
        assert parse_answer(await h.advance(61)) == [130, [*"01234", 0, 2, 4, 6, 8], 60]


async def test_a_branch_goes_on_while_another_waits_for_a_person():
    @workflow(tools=[double, load])
    async def remind(flow):
        reminders = []

        async def keep_reminding():
            while True:
                await asyncio.sleep(3600)
                reminders.append(await flow.call(double, len(reminders)))

        task = asyncio.create_task(keep_reminding())
        both = await asyncio.gather(flow.wait_for_input("Well?"), flow.call(load, 5))
        task.cancel()
        return [*both, reminders]

    async with AsyncHarness(remind) as h:
        await h.run("Go.")
        assert (await h.advance(7300)).status == TurnStatus.SUSPENDED
        assert (await h.approve()).status == TurnStatus.SUSPENDED
        h.assert_called_once("load")
        await h.restart()
        assert parse_answer(await h.respond("Fine.")) == ["Fine.", "Loaded 5.", [0, 2]]
        assert statuses(h, "flow.sleep") == [ResultStatus.OK, ResultStatus.OK, ResultStatus.ABORTED]


async def test_a_timeout_withdraws_what_has_not_started_and_is_itself_withdrawn():
    @workflow(tools=[load])
    async def impatient(flow):
        try:
            await asyncio.wait_for(flow.call(load, 1), 60)
        except TimeoutError:
            async with asyncio.timeout(60):
                return await flow.call(load, 2)

    async with AsyncHarness(impatient) as h:
        await h.run("Go.")
        await h.advance(61)
        assert [action.arguments for action in await h.pending()] == [b'{"total":2}']
        await h.restart()
        assert (await h.approve()).answer == "Loaded 2."
        h.assert_called_once("load", total=2)


async def test_races_have_the_same_winners_after_a_restart():
    @workflow(tools=[double])
    async def race(flow):
        async def runner(n):
            await flow.sleep(100 - n)
            return await flow.call(double, n)

        order = [await each for each in asyncio.as_completed([runner(n) for n in range(6)])]
        tasks = [asyncio.create_task(flow.call(double, n)) for n in order]
        done, _ = await asyncio.wait(tasks)
        seen = [task.result() for task in done] + [str(flow.uuid()), flow.random.random(), str(flow.now())]
        await flow.wait_for_input(repr(seen))
        return order

    async with AsyncHarness(race) as h:
        await h.run("Go.")
        await h.advance(101)
        await h.restart()
        assert parse_answer(await h.respond("Seen.")) == [10, 8, 6, 4, 2, 0]


async def test_as_completed_gives_each_branch_its_own_result_after_a_restart():
    tickets = iter(range(100))

    @tool(read_only=True)
    async def ticket() -> int:
        return next(tickets)

    @workflow(tools=[ticket])
    async def queue(flow):
        async def one(n):
            return n, str(flow.uuid()), await flow.call(ticket)

        coroutines = [one(n) for n in range(12)]
        # In no order of their addresses.
        given = [coroutines[n * 5 % 12] for n in range(12)]
        seen = [await each for each in asyncio.as_completed(given)]
        await flow.wait_for_input(repr(seen))
        return [n for n, _, _ in sorted(seen, key=lambda each: each[2])]

    async with AsyncHarness(queue) as h:
        await h.run("Go.")
        await h.restart()
        assert parse_answer(await h.respond("Seen.")) == [n * 5 % 12 for n in range(12)]


async def test_the_timeouts_of_many_calls_leave_room_for_the_calls():
    @workflow(tools=[double])
    async def many(flow):
        return sum(await asyncio.gather(*(asyncio.wait_for(flow.call(double, 1), 60) for _ in range(130))))

    async with AsyncHarness(many) as h:
        assert (await h.run("Go.")).answer == "260"


@pytest.mark.parametrize("crowd", ["sleeps", "questions"])
async def test_a_short_timer_ends_on_time_however_much_is_open(crowd):
    @workflow
    async def crowded(flow):
        for _ in range(130):
            waits.append(
                asyncio.create_task(flow.sleep(86_400) if crowd == "sleeps" else flow.wait_for_input("?"))
            )
        await asyncio.sleep(0)
        await flow.sleep(60)
        await flow.sleep(60)
        return "On time."

    waits = []
    async with AsyncHarness(crowded) as h:
        await h.run("Go.")
        assert (await h.advance(121)).answer == "On time."


async def test_a_timer_that_waits_for_room_keeps_its_end_through_a_restart():
    @workflow
    async def many(flow):
        await asyncio.gather(*(flow.sleep(3600) for _ in range(130)))

    async with AsyncHarness(many) as h:
        await h.run("Go.")
        await h.advance(3000)
        await h.restart()
        assert (await h.advance(599)).status == TurnStatus.RUNNING
        assert (await h.advance(2)).status == TurnStatus.COMPLETED


async def test_a_loop_with_no_await_is_stopped_when_its_turn_fails(monkeypatch):
    monkeypatch.setattr(execution, "_GRACE_SECONDS", 0.01)
    stopped, test_is_over = threading.Event(), threading.Event()

    @workflow(hook_timeout=1)
    async def spin(flow):
        try:
            while not test_is_over.is_set():
                time.sleep(0.001)
        finally:
            stopped.set()

    try:
        async with AsyncHarness(spin) as h:
            assert "did not finish within" in (await h.run("Go.")).failure.message
            assert await asyncio.to_thread(stopped.wait, 30)
    finally:
        test_is_over.set()


@pytest.mark.parametrize("caught", [asyncio.CancelledError, BaseException])
async def test_one_that_ignores_its_cancellation_never_runs_on_another_thread(caught):
    threads, before = set(), set(threading.enumerate())

    @workflow
    async def stubborn(flow):
        try:
            # With no end, this loop would hang whichever thread collected it.
            for _ in range(1000):
                with contextlib.suppress(caught):
                    return await flow.sleep(60)
        finally:
            threads.add(threading.current_thread().name)

    async with AsyncHarness(stubborn) as h:
        await h.run("Go.")
    for thread in set(threading.enumerate()) - before:
        if thread.name == "workflow":
            await asyncio.to_thread(thread.join)
    del h
    gc.collect()
    assert threads == ({"workflow"} if caught is asyncio.CancelledError else set())


async def test_a_task_group_that_fails_cancels_its_child_sessions():
    @tool(read_only=True)
    async def broken() -> str:
        raise ToolError("no")

    @workflow
    async def slow(flow):
        await flow.sleep(3600)

    @workflow(tools=[broken])
    async def parent(flow):
        async def fail_later():
            await flow.sleep(60)
            await flow.call(broken)

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(flow.ask(slow, "Go."))
                group.create_task(fail_later())
        except* CallFailed:
            pass
        return "Gave up."

    async with AsyncHarness([parent, slow]) as h:
        await h.run("Go.")
        assert (await h.advance(61)).answer == "Gave up."
        ends = [event.turn_end.status for event in h.events if event.HasField("turn_end")]
        assert sorted(ends) == [TurnStatus.COMPLETED, TurnStatus.CANCELLED]


async def on_a_thread(flow):
    try:
        await asyncio.to_thread(sum, [1])
    except Exception:
        return "A fallback hides nothing."


async def direct(flow):
    await double(1)
    await load(total=1)


async def stuck(flow):
    await asyncio.Event().wait()


async def forgetful(flow):
    flow.sleep(1)


async def unordered(flow):
    for each in asyncio.as_completed({asyncio.create_task(asyncio.sleep(0))}):
        await each
    for each in asyncio.as_completed({flow.sleep(1), flow.sleep(2)}):
        await each


async def endless(flow):
    while True:
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        (on_a_thread, {}, r"awaited a thread, .* at line \d+ of test_concurrency.py; do that in a tool"),
        (direct, {}, r"called the tool load as a function at line \d+ .*; write await flow.call\(load, "),
        (stuck, {}, "waits for something that none of the flow's calls will bring"),
        (forgetful, {}, "never awaited its call to flow.sleep"),
        (unordered, {}, r"gave as_completed coroutines in no fixed order at line \d+ .*; give it a list"),
        (endless, {"hook_timeout": 0.05}, "did not finish within 0.05 s"),
    ],
)
async def test_what_cannot_be_logged_fails_the_turn(function, keys, message):
    async with AsyncHarness(workflow(**keys)(function)) as h:
        turn = await h.run("Go.")
        assert turn.status == TurnStatus.FAILED
        assert re.search(message, turn.failure.message)


async def test_sleeping_and_waiting_spend_none_of_a_budgets_seconds():
    @workflow(budget={"turn": {"seconds": 60}})
    async def patient(flow):
        await flow.sleep(3600)
        return await flow.wait_for_input("Well?")

    async with AsyncHarness(patient) as h:
        await h.run("Go.")
        await h.advance(7200)
        assert (await h.respond("Fine.")).answer == "Fine."


@pytest.mark.parametrize(
    ("keys", "kind"),
    [({"max_steps": 4}, FailureKind.STEP_LIMIT), ({"budget": {"turn": {"steps": 4}}}, FailureKind.BUDGET)],
)
async def test_limits_end_a_loop_even_within_one_step(keys, kind):
    @workflow(tools=[double], **keys)
    async def spin(flow):
        question = asyncio.create_task(flow.wait_for_input("Stop?"))
        while not question.done():
            await flow.call(double, 1)

    async with AsyncHarness(spin) as h:
        turn = await h.run("Go.")
        assert (turn.failure.kind, turn.steps, len(statuses(h, "double"))) == (kind, 1, 4)
