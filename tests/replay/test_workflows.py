"""A workflow is replayed with the recorded results, answers, times and chance, and without its waits."""

import asyncio
import datetime

import pytest

from pilothouse import Agent, Plugin, tool, workflow
from pilothouse.replay import replay_async
from pilothouse.testing import AsyncHarness
from tests.judge.tickets import DESK, PARCEL
from tests.replay.desk import changes, notes, refunding, verdicts
from tests.support.model_server import say


@pytest.fixture
def record(desk):
    """Under the harness, whose clock can be moved. Gives a function that replays the export."""

    async def record(flow, drive):
        async with AsyncHarness({"job": flow}) as harness:
            await harness.run("Go.")
            await drive(harness)
            with (desk.folder / "job.jsonl").open("wb") as file:
                await harness.client.export_session(harness.session_id, file)

        async def replay(changed=flow):
            ran = list(desk.ran)
            report = await replay_async(
                "job.jsonl", desk.config(), agents={"job": changed}, tools=desk.tools, timeout=60
            )
            assert desk.ran == ran
            return report

        return replay

    return record


async def test_each_kind_of_await(desk):
    lookup, refund = desk.tools
    clerk = Agent("clerk", tools=[refund], allow=[refund])

    def settling(euros):
        @workflow(tools=[lookup, refund], subagents=[clerk], allow=[refund])
        async def settle(flow, text):
            found, said = await asyncio.gather(flow.call(lookup, "17"), flow.ask(clerk, text))
            right = await flow.wait_for_input("Is this right?")
            return [found, said, right, await flow.call(refund, euros)]

        return [settle]

    await desk.start(agents=settling(1))
    turn = await desk.run("Settle it.", refunding(20), say("Paid."))
    assert "Refunded 1." in (await desk.answer(turn, result="Yes.")).answer

    assert verdicts(await desk.replay(refunding(20), say("Paid."))) == ["same"]
    report = await desk.replay(refunding(20), say("Paid."), agents=settling(2))
    assert notes(report) == [("refund", "other arguments, no recorded result")]


async def test_it_sees_the_recorded_times_ids_and_chance_and_never_sleeps(desk, record):
    _lookup, refund = desk.tools

    @workflow(tools=desk.tools, allow=[refund])
    async def job(flow):
        deadline = flow.now() + datetime.timedelta(hours=1.5)
        while flow.now() < deadline:
            await asyncio.sleep(3600)
        return await flow.call(refund, 1, f"{flow.uuid()} {flow.now()} {flow.session_id} {flow.turn_id}")

    async def drive(harness):
        await harness.advance(3600)
        assert (await harness.advance(3600)).answer == "Refunded 1."

    report = await (await record(job, drive))()

    assert verdicts(report) == ["same"], report


async def test_a_timeout_fires_only_if_it_did(desk, record):
    lookup, _refund = desk.tools

    def asking(first_sleep=0, patience=3600):
        @workflow(tools=desk.tools)
        async def job(flow):
            async def ask():
                await flow.call(lookup, "17")
                await flow.call(lookup, "18")
                return await flow.wait_for_input("Sure?")

            if first_sleep:
                await flow.sleep(first_sleep)
            answers = []
            for _ in range(2):
                try:
                    answers.append(await asyncio.wait_for(ask(), patience))
                except TimeoutError:
                    answers.append("Too late.")
            return answers

        return job

    async def drive(harness):
        await harness.respond("Yes.")
        assert (await harness.advance(3600)).answer == '["Yes.","Too late."]'

    replay = await record(asking(), drive)

    assert verdicts(report := await replay()) == ["same"], report
    assert notes(await replay(asking(first_sleep=86_400))) == [("flow.sleep", "new")]


async def test_a_race_has_the_recorded_winner(desk):
    fast_ended = asyncio.Event()

    @tool(read_only=True)
    async def quote(shop: str) -> str:
        """Asks for a price."""
        desk.ran.append(shop)
        if shop == "slow":
            await fast_ended.wait()
        if shop == "after":
            fast_ended.set()
        return shop

    @workflow(tools=[quote])
    async def job(flow):
        calls = [asyncio.ensure_future(flow.call(quote, shop)) for shop in ("slow", "fast")]
        (first,), _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        await flow.call(quote, "after")
        await asyncio.gather(*calls)
        return first.result()

    await desk.start(agents=[job])
    assert (await desk.run("Go.")).answer == "fast"

    assert verdicts(report := await desk.replay()) == ["same"], report


async def test_a_call_that_moves_past_a_gather_is_a_change_but_the_order_within_one_is_not(desk):
    lookup, refund = desk.tools

    def paying(amounts, *, checks_first):
        @workflow(tools=desk.tools, allow=[refund])
        async def job(flow):
            if checks_first:
                await flow.call(lookup, "17")
            await asyncio.gather(*(flow.call(refund, each) for each in amounts))
            if not checks_first:
                await flow.call(lookup, "17")

        return [job]

    await desk.start(agents=paying([1, 2], checks_first=True))
    await desk.run("Go.")

    assert verdicts(await desk.replay(agents=paying([2, 1], checks_first=True))) == ["same"]
    report = await desk.replay(agents=paying([1, 2], checks_first=False))
    assert (changes(report.sessions[0]), notes(report)) == ({"calls"}, [("lookup", "made later than before")])


async def test_another_return_value_is_a_change_of_output(desk):
    lookup, _ = desk.tools

    def totalling(extra):
        @workflow(tools=[lookup])
        async def job(flow):
            return {"found": await flow.call(lookup, "17"), "extra": extra}

        return [job]

    await desk.start(agents=totalling(1))
    await desk.run("Go.")

    assert changes((await desk.replay(agents=totalling(2))).sessions[0]) == {"output"}


@pytest.mark.parametrize("delay", [0, 0.6], ids=["as it ran", "before it started"])
async def test_a_tool_that_outlasted_a_timeout_does_so_again(desk, delay):
    gave_up = asyncio.Event()

    class Delaying(Plugin):
        async def pre_execute(self, context, call):
            await asyncio.sleep(delay * (b"slow" in call.arguments))

    @tool(read_only=True)
    async def step(name: str) -> str:
        """Is slow, or gives up."""
        desk.ran.append(name)
        await gave_up.wait() if name == "slow" else gave_up.set()
        return name

    @workflow(tools=[step])
    async def job(flow):
        try:
            return await asyncio.wait_for(flow.call(step, "slow"), 0.2)
        except TimeoutError:
            return await flow.call(step, "give up")

    await desk.start(agents=[job], plugins=[Delaying()])
    assert (await desk.run("Go.")).answer == "give up"

    assert verdicts(report := await desk.replay(plugins=[])) == ["same"], report


async def test_a_judgement_is_asked_again(desk):
    def sorting(question):
        @workflow()
        async def job(flow, text):
            return {"desk": (await flow.decide(text, {"desk": question}))["desk"]["choice"]}

        return [job]

    await desk.start(agents=sorting(DESK))
    await desk.run(PARCEL)

    assert verdicts(report := await desk.replay()) == ["same"], report
    report = await desk.replay(agents=sorting(DESK | {"criteria": {"east": None, "west": None}}))
    assert changes(report.sessions[0]) == {"calls", "output"}
