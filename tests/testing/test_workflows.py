"""A workflow under the harness: its agents and its judge are scripted, and its timers follow the clock."""

import asyncio
from datetime import timedelta

import pytest

from pilothouse import workflow
from pilothouse.testing import Harness, HarnessError, every_crash
from pilothouse.types import ActionKind, TurnStatus
from tests.support.scripted import AuditedHarness
from tests.workflows.invoices import Invoice, extractor, ingest, load, loaded

ingestion = ingest.replace(allow=[load], subagents=[extractor])


def test_each_kind_of_await(harness):
    h = harness(ingestion, [Invoice(total=30)], judge={"odd": 0.9})

    assert h.run("An invoice.").status == TurnStatus.SUSPENDED
    h.respond("Yes.")
    assert h.advance(59).status == TurnStatus.RUNNING
    h.assert_not_called("load")

    assert h.advance(1).answer == "Loaded 30."
    h.assert_calls("delegate", "load")
    h.assert_called_once("flow.sleep", seconds=60)
    h.assert_called_once("flow.wait_for_input", prompt="Is this invoice right?")
    h.assert_called_once("flow.decide", state="An invoice.")


def test_an_await_that_was_never_reached_can_be_asserted(harness):
    h = harness(ingestion, [Invoice(total=30)], judge={"odd": 0.1})
    h.run("An invoice.")

    h.assert_not_called("flow.wait_for_input")
    h.assert_called("flow.sleep")


async def test_one_move_of_the_clock_passes_each_timer_at_its_own_time():
    @workflow
    async def remind(flow, text):
        began = flow.now()

        async def after(*hours):
            for each in hours:
                await flow.sleep(timedelta(hours=each))
            return (flow.now() - began) // timedelta(hours=1)

        try:
            await flow.wait_for_input("Paid?", timeout=timedelta(days=1))
        except TimeoutError:
            return await asyncio.gather(after(1, 1, 1), after(2))

    async with AuditedHarness(remind) as h:
        await h.run("Go.")
        assert (await h.advance(timedelta(days=30))).answer == "[27,26]"


def test_a_timer_of_a_millisecond_needs_the_clock_like_any_other(harness):
    @workflow
    async def nap(flow, text):
        await flow.sleep(0.001)
        return "Awake."

    h = harness(nap)
    h.run("Go.")
    assert h.advance(0.001).answer == "Awake."


def test_a_question_with_no_answer_fails_the_test():
    with (
        pytest.raises(HarnessError, match=r'Add judge={"odd": 0\.9}'),
        Harness(ingestion, [{"total": 1}]) as h,
    ):
        h.run("An invoice.")


def test_a_workflows_own_error_is_told_with_the_failure(harness):
    @workflow
    async def broken(flow, text):
        return {}["total"]

    h = harness(broken)
    assert h.run("Go.").status == TurnStatus.FAILED
    with pytest.raises(HarnessError, match=r"turn failed: .*KeyError"):
        h.approve()


@pytest.mark.slow
async def test_it_loads_once_whichever_commit_the_crash_is_at():
    for crash in every_crash():
        loaded.clear()
        async with AuditedHarness(ingestion, [Invoice(total=30)], judge={"odd": 1}, crash=crash) as h:
            await h.run("An invoice.")
            await h.respond("Yes.")
            turn = await h.advance(60)
            if actions := await h.pending():
                assert actions[0].kind == ActionKind.RECONCILE
                turn = await (h.reconcile("Loaded 30.") if loaded else h.reconcile(run_again=True))
            assert (turn.answer, loaded) == ("Loaded 30.", [30])
            h.assert_calls("delegate", "load")
