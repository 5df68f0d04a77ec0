"""A sync tool or an approval check never returns."""

import asyncio
import threading

import pytest

from pilothouse import tool
from pilothouse._common.identity import Role
from pilothouse_tools.limits import MAX_HUNG_THREADS
from tests.server.telemetry.receiver import metrics_of
from tests.support.model_server import call, say

pytestmark = pytest.mark.parametrize("store", ["sqlite"])


class Stuck:
    def __init__(self):
        self.release = threading.Event()
        self.entered = []

    def wait(self, *_):
        self.entered.append(1)
        self.release.wait()
        return ""

    def tool(self, **options):
        @tool(timeout=0.2, parallel_safe=True, **options)
        def hang() -> str:
            return self.wait() or "Late."

        return hang


@tool(read_only=True)
def healthy() -> str:
    return "Fine."


@pytest.fixture
def stuck(rig):
    """A request is a tool's name and how many calls to it the model makes."""

    def answer(body):
        if body["messages"][-1]["role"] == "tool":
            return say("Done.")
        name, count = body["messages"][-1]["content"].split()
        return say(*(call(name, {}) for _ in range(int(count))))

    rig.model.fallback = answer
    yield (made := Stuck())
    made.release.set()


async def results(client, name, count=1):
    session = await client.create_session()
    await client.wait(session, (await client.submit(session, f"{name} {count}")).turn_id)
    return [event.tool_result.text for event in await client.events(session) if event.HasField("tool_result")]


async def until_hung(rig, count):
    while (await metrics_of(rig.tools))("tool_threads_hung") != count:
        # A scrape of a service on this loop never yields to it.
        await asyncio.sleep(0.01)


async def test_a_hung_tool_gets_no_more_threads_until_they_end(rig, stuck, caplog):
    await rig.start(stuck.tool(read_only=True), healthy)
    timed_out = await results(rig.client, "hang", MAX_HUNG_THREADS)
    assert all(text.startswith("Timed out") for text in timed_out)
    await until_hung(rig, MAX_HUNG_THREADS)

    refused = await results(rig.client, "hang", 50)

    assert len(refused) == 50 and all(text.startswith("Not run: hang is not responding") for text in refused)
    assert len(stuck.entered) == MAX_HUNG_THREADS
    assert await results(rig.client, "healthy") == ["Fine."]
    assert (await metrics_of(rig.tools))("tool_threads_hung", tool="hang") == MAX_HUNG_THREADS
    assert caplog.text.count(f"the tool hang has {MAX_HUNG_THREADS} hung threads") == 1
    stuck.release.set()
    await until_hung(rig, 0)
    assert await results(rig.client, "hang") == ["Late."]
    assert "the tool hang takes calls again" in caplog.text


async def test_calls_that_come_at_once_get_no_more_than_max_threads(rig, stuck):
    await rig.start(stuck.tool(read_only=True), tools={"max_threads": 4})

    texts = await asyncio.gather(*(results(rig.client, "hang", 10) for _ in range(3)))

    starts = sorted(text.partition(":")[0] for each in texts for text in each)
    assert (starts, len(stuck.entered)) == (["Not run"] * 26 + ["Timed out"] * 4, 4)


async def test_calls_beyond_max_threads_wait_for_a_healthy_tool(rig, stuck):
    @tool(read_only=True, parallel_safe=True)
    def meet() -> str:
        pair.wait()
        return "Met."

    pair = threading.Barrier(2)
    await rig.start(meet, tools={"max_threads": 2})

    assert await results(rig.client, "meet", 10) == ["Met."] * 10


async def test_a_hung_tool_with_effects_is_refused_with_a_known_outcome(rig, stuck):
    await rig.start(stuck.tool(), agent={"allow": ["*"]}, tools={"max_threads": 1})
    assert await results(rig.client, "hang") == []
    await until_hung(rig, 1)

    [text] = await results(rig.client, "hang")

    assert text.startswith("Not run: hang is not responding") and len(stuck.entered) == 1


async def test_a_hung_approval_check_times_out_and_never_lets_the_body_run(rig, stuck):
    ran = []

    @tool(read_only=True, timeout=0.2)
    async def checked() -> None:
        ran.append(1)

    checked.ask_if = stuck.wait
    await rig.start(checked, tools={"max_threads": 2})

    first, second, third = await results(rig.client, "checked", 3)

    assert first == second and "the ask_if of checked took more than 0.2 seconds" in first
    assert third.startswith("Not run: checked is not responding")
    assert (len(stuck.entered), ran) == (2, [])


async def test_a_hung_tool_leaves_its_tenant_other_tools_and_other_tenants_that_tool(rig, stuck):
    config = {"access": {"multi_tenant": True}, "sandbox": {"calls_per_tenant": 4}}
    await rig.start(stuck.tool(read_only=True), healthy, **config)
    acme, globex = [
        rig.connect(rig.ports["session"], await rig.key(tenant, Role.ADMIN)) for tenant in ("acme", "globex")
    ]
    async with acme, globex:
        await results(acme, "hang", 10)

        assert len(stuck.entered) == 3
        assert await results(acme, "healthy") == ["Fine."]
        assert (await results(globex, "hang"))[0].startswith("Timed out")
