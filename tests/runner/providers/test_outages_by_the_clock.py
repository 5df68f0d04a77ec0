"""Outages with the default delays, on a clock that the test moves."""

import pytest

from pilothouse import Agent, Config, ModelConfig
from pilothouse._cli.explain import explain
from pilothouse.provider import ModelFailure
from pilothouse.testing import always, outage
from pilothouse.types import FailureKind, TurnStatus
from tests.support.scripted import AuditedHarness

DOWN = ModelFailure(FailureKind.SERVER, "not now", is_outage=True)


async def submit_many(h, count):
    sessions = [await h.new_session() for _ in range(count)]
    turns = [(each, (await h.client.submit(each, "hi")).turn_id) for each in sessions]
    await h.wait()
    return turns


async def described(h, turns):
    return [await h.client.get_turn(*turn) for turn in turns]


async def test_a_lone_turn_waits_past_its_retries_and_across_a_restart():
    config = Config(models={"main": ModelConfig(model="real")})
    async with AuditedHarness(Agent("a"), [outage(120), "back"], config=config) as h:
        turn = await h.run("hi")
        assert (turn.wait.failed_attempts, turn.wait.HasField("retry_time")) == ({"main": 6}, True)
        assert "waits for the model main" in explain(h.events, turn.turn_id).stopped

        await h.restart()
        turn = await h.advance(600)
        assert (turn.answer, turn.steps, turn.HasField("wait")) == ("back", 1, False)


@pytest.mark.parametrize("count", [1, 6])
async def test_turns_fail_after_max_wait_and_can_be_resumed(count):
    agent = Agent("a", model=ModelConfig(model="real", max_wait=300))
    async with AuditedHarness(agent, [outage(900), always("back")]) as h:
        turns = await submit_many(h, count)
        await h.advance(200)
        assert {turn.status for turn in await described(h, turns)} == {TurnStatus.RUNNING}

        await h.advance(800)
        for turn in await described(h, turns):
            assert (turn.status, turn.failure.kind) == (TurnStatus.FAILED, FailureKind.SERVER)
            assert "max_wait of 300 s" in turn.failure.message

        for turn in turns:
            await h.client.resume(*turn)
        await h.advance(120)
        assert {turn.answer for turn in await described(h, turns)} == {"back"}


async def test_a_fallback_takes_over_and_a_chain_that_is_down_waits_for_either():
    models = {"main": ModelConfig(model="main", fallback="spare"), "spare": ModelConfig(model="spare")}
    up = {"spare"}
    script = [always(lambda request: request.model if request.model in up else DOWN)]
    async with AuditedHarness(Agent("a", model="main"), script, config=Config(models=models)) as h:
        assert {turn.answer for turn in await described(h, await submit_many(h, 6))} == {"spare"}
        assert sum(event.HasField("run_start") for event in h.events) == 6

        for back in ("spare", "main"):
            up.clear()
            turns = await submit_many(h, 6)
            assert all(set(turn.wait.models) == {"main", "spare"} for turn in await described(h, turns))
            up.add(back)
            await h.advance(600)
            assert {turn.answer for turn in await described(h, turns)} == {back}
