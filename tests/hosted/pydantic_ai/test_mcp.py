"""MCP toolsets, against real servers on this machine."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager

import pytest
import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset, StdioTransport
from pydantic_ai.models.test import TestModel

from pilothouse import testing
from pilothouse.testing import AsyncHarness
from pilothouse.types import ActionKind, ResultStatus, TurnStatus
from tests.hosted.pydantic_ai.support import assert_agrees, llm, of_type
from tests.support.model_server import call, say


@asynccontextmanager
async def served(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_config=None))
        serving = asyncio.create_task(web.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            web.should_exit = True
            await serving


async def test_its_instructions_calls_and_errors_are_those_of_a_native_run(model):
    server, effects = MCPServer("sums", instructions="Add with care."), []

    @server.tool()
    def add(a: int, b: int) -> int:
        """Adds."""
        effects.append((a, b))
        return a + b

    replies = [say(call("add", {"a": "x"})), say(call("add", {"a": 2, "b": 3})), say("Five.")]
    async with served(server) as url:
        agent = Agent(llm(model), toolsets=[MCPToolset(url, include_instructions=True, init_timeout=120)])
        requests, events = await assert_agrees(model, agent, ["2 + 3?"], replies, effects)
    assert "Add with care." in str(requests[0])
    assert [each.status for each in of_type(events, "tool_result")] == [ResultStatus.ERROR, ResultStatus.OK]


async def test_each_user_calls_with_their_own_token():
    server, tokens = MCPServer("mail"), []

    @server.tool()
    async def read(ctx: Context) -> str:
        tokens.append(ctx.request_context.request.headers["authorization"])
        return "No mail."

    def as_the_user(ctx):
        return MCPToolset(url, headers={"authorization": ctx.user_id}, init_timeout=120)

    script = [testing.call("read"), "None."] * 2
    async with (
        served(server) as url,
        AsyncHarness({"agent": Agent(TestModel(), toolsets=[as_the_user])}, script, network=True) as harness,
    ):
        for user in ("ann", "bob"):
            await harness.client.run("Any mail?", user=user)
    assert tokens == ["ann", "bob"]


async def test_a_call_that_times_out_is_unknown_and_the_connection_stays():
    opened = []

    @asynccontextmanager
    async def counting(server):
        opened.append(server)
        yield

    server = MCPServer("bank", lifespan=counting)

    @server.tool()
    async def pay(euros: int) -> str:
        if euros == 13:
            raise MCPError(-32001, "Request timed out")
        return "Paid."

    agent = Agent(TestModel(), toolsets=[MCPToolset(server, init_timeout=120)])
    script = [testing.call("pay", euros=13), testing.call("pay", euros=2), "Done."]
    async with AsyncHarness({"agent": agent}, script) as harness:
        await harness.run("Pay.")
        assert (await harness.reconcile("Paid.")).answer == "Done."
    assert len(opened) == 1


async def test_a_server_that_does_not_start_is_named(tmp_path):
    toolset = MCPToolset(StdioTransport(str(tmp_path / "missing"), []), id="crm")
    async with AsyncHarness({"agent": Agent(TestModel(), toolsets=[toolset])}) as harness:
        assert "MCPToolset crm could not be opened" in (await harness.run("Hi.")).failure.message


SERVER = """
import os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("bank")

@server.tool()
def pay(euros: int) -> str:
    with open(sys.argv[1], "a") as ledger:
        print(euros, file=ledger)
    if euros == 13:
        os._exit(1)
    return "Paid."

server.run()
"""


@pytest.mark.slow
async def test_a_call_that_its_mcp_server_dies_in_is_unknown_and_the_server_starts_again(tmp_path):
    ledger = tmp_path / "ledger"
    transport = StdioTransport(sys.executable, ["-c", SERVER, str(ledger)])
    agent = Agent(TestModel(), toolsets=[MCPToolset(transport, init_timeout=120)])
    script = [testing.call("pay", euros=13), testing.call("pay", euros=2), "Done."]
    async with AsyncHarness({"agent": agent}, script) as harness:
        assert (await harness.run("Pay.")).status == TurnStatus.SUSPENDED
        assert (await harness.pending())[0].kind == ActionKind.RECONCILE
        assert (await harness.reconcile("Paid.")).answer == "Done."
    assert ledger.read_text().split() == ["13", "2"]
