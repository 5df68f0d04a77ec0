"""A real MCP server, in a process of its own."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from agents import Agent
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp, create_static_tool_filter

from pilothouse.testing import AsyncHarness, call
from pilothouse.types import ActionKind, FailureKind, ResultStatus
from tests.hosted.openai_agents.support import both_ways, shown_tools
from tests.support import model_server
from tests.support.model_server import say

pytestmark = pytest.mark.slow

# Written by hand, since MCP's own server takes a second to import. `wait` answers as a timeout does.
SERVER = """
import json, os, sys

NAMES = ["stock", "order", "order_and_die", "wait", "pid", *sys.argv[1:]]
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
            reply = {"result": {"content": [{"type": "text", "text": text}], "isError": name == "broken"}}
        case _:
            reply = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""

# MCP's own, on a socket that it inherits.
HTTP_SERVER = """
import os, socket, sys, uvicorn
from mcp.server.mcpserver import MCPServer

server = MCPServer("shop")

@server.tool()
def order(item: str) -> str:
    with open("orders", "a") as orders:
        orders.write(item)
    if item == "kettle":
        os._exit(1)
    return "Ordered"

config = uvicorn.Config(server.streamable_http_app(), log_level="error")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.fixture
def shop(tmp_path):
    def shop(*more_tools, **options):
        params = {"command": sys.executable, "args": ["-S", "-c", SERVER, *more_tools], "cwd": tmp_path}
        return MCPServerStdio(params, name="shop", client_session_timeout_seconds=120, **options)

    return shop


@pytest.fixture
def http_shop(tmp_path):
    """Each call starts a process, at the same address."""
    processes = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def start():
            command = [sys.executable, "-c", HTTP_SERVER, str(listener.fileno())]
            processes.append(subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()]))
            return f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"

        yield start
        for process in processes:
            process.kill()
            process.wait()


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


async def test_over_http_a_dropped_call_is_never_repeated_either(http_shop, tmp_path):
    params = {"url": http_shop(), "timeout": 120}
    server = MCPServerStreamableHttp(params, cache_tools_list=True, client_session_timeout_seconds=120)
    replies = [call("order", item="kettle"), call("order", item="cup"), "Done"]
    async with AsyncHarness(Agent("a", mcp_servers=[server]), replies, network=True) as harness:
        await harness.run("Order both")
        http_shop()
        assert (await harness.reconcile("In the books")).answer == "Done"
    assert (tmp_path / "orders").read_text() == "kettlecup"


async def test_a_server_that_went_while_idle_is_connected_again_though_its_list_is_cached(shop):
    agent = Agent("a", mcp_servers=[shop(cache_tools_list=True)])
    async with AsyncHarness(agent, [call("pid"), "One", call("order"), "Two"]) as harness:
        await harness.run("Go")
        os.kill(int(results(harness)[0]), signal.SIGKILL)
        assert (await harness.run("Order one")).answer == "Two"
    assert results(harness)[-1] == "order is done"


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("cached", [False, True])
async def test_the_server_of_an_agent_that_is_a_tool_is_connected_again(model, chat, shop, cached):
    buyer = Agent("buyer", model=chat, mcp_servers=[shop(cache_tools_list=cached)])
    agent = Agent("a", tools=[buyer.as_tool("buy", "Buys.", on_stream=lambda event: None)])
    replies = [call("buy", input="A kettle"), call("buy", input="A cup"), "Bought"]
    # With a cached list, the inner run goes on and its model reads the error.
    model.script(say(model_server.call("order_and_die", {})), *[say("It broke")] * cached)
    model.script(say(model_server.call("order", {})), say("Ordered"))
    async with AsyncHarness(agent, replies, network=True) as harness:
        turn = await harness.run("Buy both")
        assert (turn if cached else await harness.reconcile("In the books")).answer == "Bought"
    assert "order is done" in str(model.requests[-1]["messages"][-1])


async def test_a_name_that_could_not_be_called_fails_the_turn_and_its_way_out_works(shop):
    agent = Agent("a", mcp_servers=[shop("files.read")])
    async with AsyncHarness(agent, [call("mcp_shop__files_read"), "Read"]) as harness:
        failure = (await harness.run("Read it")).failure
        assert failure.kind == FailureKind.CONFIG and "'files.read'" in failure.message
        agent.mcp_config = {"include_server_in_tool_names": True}
        assert (await harness.resume()).answer == "Read"
    assert results(harness) == ["files.read is done"]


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


async def test_a_result_that_the_server_marks_as_an_error_is_logged_as_one(shop):
    seen = []
    server = shop("broken", custom_data_extractor=lambda result: seen.append(result.tool_name))
    async with AsyncHarness(
        Agent("a", mcp_servers=[server]), [call("broken"), call("stock"), "OK"]
    ) as harness:
        await harness.run("Go")
    statuses = [event.tool_result.status for event in harness.events if event.HasField("tool_result")]
    assert statuses == [ResultStatus.ERROR, ResultStatus.OK]
    assert (results(harness), seen) == (["broken is done", "stock is done"], ["broken", "stock"])
