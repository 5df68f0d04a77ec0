"""Output functions that take the model's text run once, as logged calls."""

import pytest
from pydantic_ai import Agent, ModelRetry, NativeOutput, PromptedOutput, TextOutput
from pydantic_ai.messages import ModelResponse, NativeToolCallPart, NativeToolReturnPart, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

import pilothouse
from pilothouse import hosted, testing
from pilothouse.testing import AsyncHarness
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.api.end_user_view import EndUserView
from tests.hosted.harness import assert_agrees_and_survives
from tests.hosted.pydantic_ai.support import assert_agrees, host, llm, of_type, pattern
from tests.support.model_server import call, say

KETTLE, PAN = '{"item": "kettle"}', '{"item": "pan"}'


@pytest.fixture
def orders():
    return []


@pytest.fixture
def order(orders):
    async def order(item: str, count: int = 1) -> list[str]:
        """Orders the item."""
        if "pan" in item:
            raise ModelRetry("We sell no pans.")
        orders.append(item)
        return ["order-1"]

    return order


def on_text(order):
    async def order_text(text: str) -> list[str]:
        return await order(text)

    return TextOutput(order_text)


@pytest.mark.parametrize("mode", [on_text, NativeOutput])
async def test_its_effect_happens_once_whenever_the_process_dies(model, order, orders, mode):
    agent = Agent(llm(model), output_type=mode(order))
    await assert_agrees_and_survives(model, pattern(agent, ["A kettle."], [say(KETTLE)], orders))


@pytest.mark.parametrize("mode", [on_text, NativeOutput, PromptedOutput, lambda function: function])
async def test_the_model_reads_its_refusals_and_its_own_words_as_it_would_natively(
    model, order, orders, mode
):
    agent = Agent(llm(model), output_type=mode(order), retries=2)
    replies = [say(PAN), say("A pan?"), say(KETTLE), say('{"item": "cup"}')]
    _, events = await assert_agrees(model, agent, ["Something.", "More."], replies, orders)
    assert len(orders) == 2
    # Text that fits no function's arguments needs no call.
    assert len(of_type(events, "tool_call")) == (4 if mode is on_text else 3)


async def test_its_retries_run_out(model, order):
    model.script(say(PAN), say(PAN))
    async with host(Agent(llm(model), output_type=on_text(order))) as harness:
        assert "retries" in (await harness.run("A pan.")).failure.message


async def test_text_that_comes_beside_a_call_wins_early_and_only_if_it_fits(model, order, orders):
    async def look() -> str:
        orders.append("looked")
        return "In stock."

    agent = Agent(llm(model), output_type=NativeOutput(order), tools=[look], end_strategy="early")
    replies = [say("Wait.", call("look", {})), say(KETTLE, call("look", {})), say('{"item": "cup"}')]
    _, events = await assert_agrees(model, agent, ["A kettle.", "More."], replies, orders)
    assert [each.name for each in of_type(events, "tool_call")] == ["look", "final_result", "final_result"]


async def test_an_answer_in_text_does_not_get_past_the_rule_for_the_functions_tool(order, orders):
    agent = hosted(Agent(TestModel(), output_type=[order, int]), ask=["final_result_order"])
    reply = f'{{"result": {{"kind": "order", "data": {KETTLE}}}}}'
    async with AsyncHarness({"agent": agent}, [reply]) as harness:
        await harness.run("A kettle.")
        assert orders == []
        await harness.approve()
    assert orders == ["kettle"]


async def test_an_approver_denies_or_changes_the_text_and_a_user_token_never_sees_it(model, order, orders):
    model.script(say("secret kettle"), say("secret cup"))
    async with host(hosted(Agent(llm(model), output_type=on_text(order)), ask=["final_result"])) as harness:
        await harness.run("Something.", user="ann")
        await harness.deny(reason="Too dear.")
        assert "Too dear." in model.requests[-1]["messages"][-1]["content"]
        assert (await harness.approve(arguments={"text": "secret jug"})).answer == '["order-1"]'
    assert orders == ["secret jug"]
    shown = api.ReadEventsResponse(events=harness.events)
    EndUserView((), harness.session_id, "").restrict(shown)
    assert b"secret" not in shown.SerializeToString()


async def test_a_parked_call_gives_a_later_turns_answer(order, orders):
    agent = Agent(TestModel(), output_type=PromptedOutput([order, int]))
    replies = [f'{{"result": {{"kind": "order", "data": {KETTLE}}}}}']
    replies += ['{"result": {"kind": "int", "data": {"response": 0}}}']
    subject = hosted(agent, ask=["final_result"], approvals="background")
    async with AsyncHarness({"agent": subject}, replies) as harness:
        assert (await harness.run("A kettle.")).answer == "0"
        assert (await harness.approve()).answer == '["order-1"]'
    assert orders == ["kettle"]


async def test_after_a_steer_the_model_is_told_that_the_function_has_run(model):
    async def send(text: str) -> str:
        if text == "One.":
            turn_id = (await harness.client.get_session(harness.session_id)).turn_id
            await harness.client.steer(harness.session_id, turn_id, "Again.")
        return f"Sent {text}"

    model.script(say("One."), say("Two."))
    async with host(Agent(llm(model), output_type=TextOutput(send))) as harness:
        assert (await harness.run("Go.")).answer == "Sent Two."
    _, said, has_run, steer = (message["content"] for message in model.requests[-1]["messages"])
    assert (said, steer) == ("One.", "Again.") and "has run, and returned Sent One." in has_run


@pytest.mark.parametrize("in_text", [False, True])
async def test_an_output_function_runs_in_a_subagent(order, orders, in_text):
    buyer = Agent(TestModel(), name="buyer", output_type=on_text(order) if in_text else order)
    answer = "kettle" if in_text else testing.call("final_result", item="kettle")
    script = [testing.call("delegate", agent="buyer", task="Buy."), answer, "Bought."]
    async with AsyncHarness(pilothouse.Agent("desk", subagents=[buyer]), script) as harness:
        assert (await harness.run("A kettle.")).answer == "Bought."
    assert orders == ["kettle"]


async def test_a_subagent_that_is_not_lent_it_fails_with_the_way_out(order, orders):
    buyer = Agent(TestModel(), name="buyer", output_type=on_text(order))
    script = [testing.call("delegate", agent="buyer", task="Buy."), "kettle", "I could not."]
    async with AsyncHarness(pilothouse.Agent("desk", subagents=[buyer], lends=[]), script) as harness:
        await harness.run("A kettle.")
    assert orders == [] and 'lends = ["*"]' in of_type(harness.events, "tool_result")[-1].text


@pytest.mark.parametrize("after", [[], [TextPart("kettle")]])
async def test_it_gets_the_same_text_around_a_native_tools_call_as_natively(order, orders, after):
    search = [NativeToolCallPart("web_search", {}, "1"), NativeToolReturnPart("web_search", "Found.", "1")]
    model = FunctionModel(lambda *_: ModelResponse([TextPart("Searching."), *search, *after]))
    agent = Agent(model, output_type=on_text(order))
    await agent.run("Go.")
    async with host(agent) as harness:
        await harness.run("Go.")
    assert orders == ["kettle" if after else "Searching."] * 2
