"""The work of an await does not grow with the awaits before it."""

import asyncio
from collections import Counter

import pytest
from cachetools import TLRUCache

from pilothouse import workflow
from pilothouse._log.history import History
from pilothouse._server import histories
from pilothouse.testing import AsyncHarness
from tests.workflows.invoices import load

AWAITS = 20


@pytest.fixture
def work(monkeypatch):
    counts, apply = Counter(), History.apply

    def counted(history, event):
        counts["events read"] += 1
        apply(history, event)

    monkeypatch.setattr(History, "apply", counted)
    return counts


@pytest.mark.parametrize("kind", ["sleeps", "approvals", "approvals in one step"])
async def test_each_event_is_read_and_each_await_made_once_and_once_more_after_a_restart(kind, work):
    @workflow(tools=[load])
    async def long(flow):
        async with asyncio.timeout(86_400 if "one step" in kind else None):
            for n in range(AWAITS):
                work["awaits"] += 1
                await (flow.sleep(60) if kind == "sleeps" else flow.call(load, n))
            return await flow.wait_for_input("Done?")

    async with AsyncHarness(long) as h:
        await h.run("Go.")
        for _ in range(AWAITS):
            await (h.advance(60) if kind == "sleeps" else h.approve())
        assert work["awaits"] == AWAITS
        assert 0 < work["events read"] <= len(h.events) < 15 * AWAITS

        await h.restart()
        assert (await h.respond("Yes.")).answer == "Yes."
        assert work["awaits"] == 2 * AWAITS
        assert work["events read"] <= 2 * len(h.events)


async def test_a_runner_keeps_a_long_workflow_through_sleeps_that_outlast_other_histories(monkeypatch, work):
    @workflow
    async def hourly(flow):
        for n in range(2 * AWAITS):
            work["awaits"] += 1
            await flow.sleep(60 if n < AWAITS else 3600)

    h = AsyncHarness(hourly)

    def on_the_tests_clock(*args, **keys):
        return TLRUCache(*args, timer=lambda: h.now.timestamp(), **keys)

    monkeypatch.setattr(histories, "TLRUCache", on_the_tests_clock)
    async with h:
        await h.run("Go.")
        await h.advance(86_400)
    assert work["awaits"] == 2 * AWAITS
