"""A real MCP server, in a process of its own."""

import sys

import pytest
from agents import Agent
from agents.mcp import MCPServerStdio, create_static_tool_filter

from pilothouse.testing import AsyncHarness, call
from pilothouse.types import ActionKind
from tests.hosted.openai_agents.support import both_ways, shown_tools
from tests.support import model_server
from tests.support.model_server import say

pytestmark = pytest.mark.slow

# Written by hand, since MCP's own server takes a second to import. `wait` answers as a timeout does.
SERVER = """
import json, os, sys

NAMES = ["stock", "order", "order_and_die", "wait", "pid", "admin"]
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
for line in sys.stdin:
    request = json.loads(line)
    name = request.get("params", {}).get("name", "")
    if name.startswith("order"):
        with open("orders", "a") as orders:
            orders.write("x")
    match request["method"], name:
        case "initialize", _:
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shop", "version": "1"}}
            reply = {"result": {"protocolVersion": request["params"]["protocolVersion"], **about}}
        case "tools/list", _:
            reply = {"result": {"tools": [{"name": each, "inputSchema": SCHEMA} for each in NAMES]}}
        case "tools/call", "order_and_die":
            os._exit(1)
        case "tools/call", "wait":
            reply = {"error": {"code": -32001, "message": "Timed out"}}
        case "tools/call", _:
            text = str(os.getpid()) if name == "pid" else f"{name} is done"
            reply = {"result": {"content": [{"type": "text", "text": text}]}}
        case _:
            reply = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


@pytest.fixture
def shop(tmp_path):
    def shop(**options):
        params = {"command": sys.executable, "args": ["-S", "-c", SERVER], "cwd": tmp_path}
        return MCPServerStdio(params, name="shop", client_session_timeout_seconds=120, **options)

    return shop


def results(harness):
    return [event.tool_result.text for event in harness.events if event.HasField("tool_result")]


@pytest.mark.usefixtures("lenient")
async def test_its_tools_are_offered_as_natively_and_whoever_connects_it_closes_it(model, host, chat, shop):
    async with shop(tool_filter=create_static_tool_filter(["stock"])) as server:
        agent = Agent("a", model=chat, mcp_servers=[server])
        agent.mcp_config = {"include_server_in_tool_names": True, "convert_schemas_to_strict": True}
        script = (say(model_server.call("mcp_shop__stock", {"item": "kettles"})), say("Three"))
        await both_ways(model, await host(agent), agent, "Stock?", *script)
        assert shown_tools(model.requests[-1]) == ["mcp_shop__stock"]
        await host(Agent("another", model=chat))
        assert await server.list_tools()
    model.script(*script)
    assert (await (await host(agent)).run("Stock?")).answer == "Three"
    await host(Agent("another", model=chat))
    assert server.session is None


@pytest.mark.parametrize(
    ("of_server", "of_agent"),
    [
        ({"require_approval": {"order": "always"}}, {}),
        ({}, {"tool_needs_approval": lambda context, server, tool: tool.name == "order"}),
    ],
)
async def test_an_approval_waits_through_a_crash(shop, tmp_path, of_server, of_agent):
    agent = Agent("a", mcp_servers=[shop(**of_server)], mcp_config=of_agent)
    async with AsyncHarness(agent, [call("stock"), call("order", item="kettle"), "Ordered"]) as harness:
        await harness.run("Order one")
        assert [each.tool for each in await harness.pending()] == ["order"]
        harness.crash_after("approval/decided")
        assert (await harness.approve()).answer == "Ordered"
    assert results(harness) == ["stock is done", "order is done"]
    assert (tmp_path / "orders").read_text() == "x"


async def test_a_dropped_call_is_never_repeated_and_agents_that_share_the_server_both_go_on(shop, tmp_path):
    server = shop()
    agents = {name: Agent(name, mcp_servers=[server]) for name in "ab"}
    replies = {"a": [call("stock"), "One", call("stock"), "Two"], "b": [call("order_and_die"), "Ordered"]}
    async with AsyncHarness(agents, replies) as harness:
        await harness.run("Stock?", agent="a")
        await harness.run("Order one", agent="b")
        assert [each.kind for each in await harness.pending()] == [ActionKind.RECONCILE]
        assert (await harness.reconcile("In the books")).answer == "Ordered"
        assert (await harness.run("Stock?", agent="a")).answer == "Two"
    assert results(harness)[-1] == "stock is done" and (tmp_path / "orders").read_text() == "x"


async def test_a_timeout_is_an_unknown_outcome_and_leaves_the_server_running(shop):
    replies = [call("pid"), call("wait"), call("pid"), "Done"]
    async with AsyncHarness(Agent("a", mcp_servers=[shop()]), replies) as harness:
        await harness.run("Go")
        assert (await harness.reconcile("It ended")).answer == "Done"
    assert results(harness)[0] == results(harness)[-1]


async def test_a_server_that_does_not_start_fails_the_turn_by_name_until_it_does(shop, tmp_path):
    server = shop()
    server.params.cwd = tmp_path / "missing"
    async with AsyncHarness(Agent("a", mcp_servers=[server]), ["Hello"]) as harness:
        assert "the MCP server shop did not connect" in (await harness.run("Hi")).failure.message
        server.params.cwd.mkdir()
        assert (await harness.resume()).answer == "Hello"
