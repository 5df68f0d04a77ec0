"""An agent of each framework, with the script in place of its own model."""

import sys
from unittest.mock import Mock

import pytest
from pydantic import BaseModel

from pilothouse import Config, ToolError, hosted, parse_answer
from pilothouse.testing import AsyncHarness, call, failure, reply
from tests.hosted.shops import FRAMEWORKS, INSTRUCTIONS, MODEL, Shop, make_deps

pytestmark = pytest.mark.slow


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture(params=FRAMEWORKS)
def agent(request, shop, model):
    yield hosted(FRAMEWORKS[request.param](shop, model.url), deps=make_deps, ask=["refund"])
    assert model.requests == []


def test_a_refund_is_approved_and_paid_once_through_a_crash(harness, agent, shop):
    h = harness(agent, [failure(), reply("One moment.", call("refund", euros=20)), "Done."])
    h.run("Refund me.", user="ann")
    h.assert_not_called("refund")
    h.crash_after_effect("refund")
    h.approve()

    assert h.reconcile("Refunded.").answer == "Done."
    h.assert_called_once("refund", euros=20)
    assert shop.refunds == [("ann", 20)]
    sent = h.requests[0]
    assert (sent.model, sent.system, [tool.name for tool in sent.tools]) == (
        MODEL,
        INSTRUCTIONS,
        ["lookup", "refund"],
    )


def test_its_tools_are_replaced_and_keep_their_validation(harness, agent, shop):
    pay = Mock(return_value={"paid": True})
    script = [call("lookup", order="1"), call("refund", euros="many"), call("refund", euros=20), "Done."]
    h = harness(agent, script, replace={"lookup": ToolError("Gone."), "refund": pay})
    h.run("Refund me.")

    assert h.approve().answer == "Done."
    assert [(each.runs, each.status) for each in h.calls] == [
        (1, "error"),
        (0, "invalid_arguments"),
        (1, "ok"),
    ]
    assert h.requests[-1].messages[-1].result.text == '{"paid": true}'
    assert shop.refunds == []
    pay.assert_called_once_with(euros=20)


def test_each_request_has_the_name_and_the_price_of_the_model_that_the_agent_picked(harness):
    from agents import Agent

    desk = Agent("desk", model="small", handoffs=[Agent("billing", model="large")])
    prices = {
        name: {"price": {"input": each, "output": 0}} for name, each in (("small", 1e6), ("large", 1e7))
    }
    script = [reply(call("transfer_to_billing"), input_tokens=1), reply("Paid.", input_tokens=1)]
    h = harness(desk, script, config=Config(models=prices, agents={"desk": desk}))

    assert h.run("My bill?").usage.cost == 11
    assert [each.model for each in h.requests] == ["small", "large"]
    h.assert_calls("transfer_to_billing")


def test_the_frameworks_own_fallback_takes_over(harness, model):
    from pydantic_ai import Agent
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=model.url, api_key="unused")
    chain = FallbackModel(*(OpenAIChatModel(name, provider=provider) for name in ("first", "second")))
    h = harness(Agent(chain), [failure("quota"), "Hi."])

    assert h.run("Go.").answer == "Hi."
    assert [each.model for each in h.requests] == ["first", "second"]


def test_a_typed_answer_that_comes_through_a_tool_is_scripted_as_a_call(harness, model):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy
    from langchain_openai import ChatOpenAI

    class Offer(BaseModel):
        voucher: int

    chat = ChatOpenAI(model=MODEL, base_url=model.url, api_key="unused")
    h = harness(create_agent(chat, response_format=ToolStrategy(Offer)), [call("Offer", voucher=5)])

    assert parse_answer(h.run("An offer?"), Offer) == Offer(voucher=5)


MCP_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("bank")
server.tool(name="pay")(lambda: "Paid.")
server.run()
"""


async def test_a_frameworks_mcp_server_works_after_a_crash():
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset

    transport = StdioTransport(sys.executable, ["-c", MCP_SERVER])
    agent = Agent("test", toolsets=[MCPToolset(transport)])
    try:
        async with AsyncHarness(agent, [call("pay"), "One.", call("pay"), "Two."], timeout=120) as h:
            h.crash_before("assistant/message", nth=2)
            await h.run("Pay.")
            await h.restart()
            await h.run("Pay again.")

            assert [each.result for each in h.calls] == ["Paid.", "Paid."]
    finally:
        await transport.close()
