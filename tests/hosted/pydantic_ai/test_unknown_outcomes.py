"""What the model reads of a call that may have taken effect."""

import asyncio

from pydantic_ai import Agent

from pilothouse.testing import AsyncHarness
from tests.hosted.pydantic_ai.support import llm
from tests.support.model_server import call, say


async def test_a_call_that_a_cancel_cut_off_is_not_shown_as_an_error(model):
    agent, started = Agent(llm(model)), asyncio.Event()

    @agent.tool_plain
    async def pay() -> str:
        started.set()
        await asyncio.Event().wait()

    model.script(say(call("pay", {})), say("I will check."))
    async with AsyncHarness({"desk": agent}, own_models=True) as harness:
        session = await harness.client.create_session()
        turn = await harness.client.submit(session, "Pay.")
        await started.wait()
        await harness.client.cancel(session, turn.turn_id)
        assert (await harness.client.run("Did you?", session_id=session)).answer == "I will check."

    [result] = [each["content"] for each in model.requests[-1]["messages"] if each["role"] == "tool"]
    assert result.startswith("Outcome unknown")
