"""Runs that the agent's own code starts count in the turn's usage and its budgets."""

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, function_tool

from pilothouse import Config, ModelConfig, hosted
from pilothouse.config import Price
from pilothouse.testing import AsyncHarness
from pilothouse.types import FailureKind, TurnStatus
from tests.hosted.openai_agents.support import natively
from tests.support.model_server import call, say


def using(tokens, part):
    return say(part, usage={"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1})


@pytest.fixture(params=["chat", "responses"])
def start(request, openai_client, chat, responses):
    inner = Agent("checker", model=chat if request.param == "chat" else responses)

    async def check(context, agent, text):
        run = await natively(inner, str(text))
        return GuardrailFunctionOutput(None, tripwire_triggered=run.final_output == "Bad.")

    @function_tool
    async def research() -> str:
        return (await natively(inner, "Look.")).final_output

    agent = Agent("a", model=chat, tools=[research, inner.as_tool("consult", "", on_stream=lambda _: None)])
    agent.input_guardrails = [agents.input_guardrail(check)]
    agent.output_guardrails = [agents.output_guardrail(check)]
    priced = ModelConfig(model="scripted", protocol="hosted", price=Price(input=1e6, output=0))
    config = Config(models={"scripted": priced})
    return lambda **keys: AsyncHarness([hosted(agent, **keys)], config=config, own_models=True)


async def test_each_request_counts_once(start, model):
    calls = (call("research", {}), call("consult", {"input": "Look."}))
    parts = ("Fine.", calls[0], "Found.", calls[1], "Found.", "Done.", "Fine.")
    model.script(*(using(10**power, part) for power, part in enumerate(parts)))

    async with start() as harness:
        turn = await harness.run("Go.")

    assert (turn.answer, turn.usage.input_tokens, turn.usage.output_tokens) == ("Done.", 1_111_111, 7)
    assert turn.usage.cost == pytest.approx(1_111_111)


@pytest.mark.parametrize(
    ("parts", "status", "tokens"),
    [(["Bad."], TurnStatus.REJECTED, 1), (["Fine.", "Done.", "Bad."], TurnStatus.FAILED, 111)],
)
async def test_a_guardrail_that_trips_counts_too(start, model, parts, status, tokens):
    model.script(*(using(10**power, part) for power, part in enumerate(parts)))

    async with start() as harness:
        turn = await harness.run("Go.")

    assert (turn.status, turn.usage.input_tokens, turn.usage.cost) == (status, tokens, pytest.approx(tokens))


async def test_a_guardrail_can_spend_the_budget(start, model):
    model.script(using(1000, "Fine."), using(1, call("unknown", {})))

    async with start(budget={"turn": {"tokens": 500}}) as harness:
        assert (await harness.run("Go.")).failure.kind == FailureKind.BUDGET
