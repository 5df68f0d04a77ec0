"""A harness runs the user's own config, and reaches nothing that it names."""

import asyncio
import socket
import sys
from pathlib import Path
from unittest.mock import Mock

import httpx
import psutil
import pytest

from pilothouse import Agent, Config, ConfigError, ModelConfig, ToolContext, ToolError, tool
from pilothouse.testing import AsyncHarness, Harness, HarnessError, call
from tests.support.model_server import say
from tests.testing.shop import REFUND, Shop

MCP_SERVER = Path(__file__).parents[1] / "tools/backends/mcp/unruly.py"


@pytest.fixture
def listener():
    """Stands for every real server."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(BlockingIOError):
            server.accept()


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_a_deployments_config_reaches_none_of_its_servers_or_folders(tmp_path, monkeypatch, listener):
    monkeypatch.chdir(tmp_path)
    Path("pilothouse.toml").write_text(f"""
        models.real = {{ model = "real", base_url = "http://{listener}/v1", api_key_env = "UNSET_KEY" }}
        agents.support = {{ tools = ["write_file"], allow = ["write_file"] }}
        webhooks.crm = {{ url = "http://{listener}/hook", secret_env = "UNSET_SECRET" }}
        judge = {{ engine = "system_one", system_one.base_url = "http://{listener}" }}
        sandbox.sessions_folder = "sessions"
        [cluster]
        database_url = "postgresql://{listener}/real"
        nats_url = "nats://{listener}"
        session = ["{listener}"]
        tools = ["{listener}"]
        judge = ["{listener}"]
        """)
    monkeypatch.setenv("PILOTHOUSE_DATABASE_URL", f"postgresql://{listener}/real")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{listener}")
    ports = listening()

    with Harness("pilothouse.toml", [call("write_file", path="a", content="a"), "Done."], network=True) as h:
        assert h.run("Go.").answer == "Done."
        assert (h.requests[0].model, (h.workspace / "a").read_text()) == ("real", "a")
        assert listening() <= ports

    assert [path.name for path in tmp_path.iterdir()] == ["pilothouse.toml"]
    assert not h.workspace.parent.exists()


def test_no_model_is_looked_for_in_the_environment(harness, monkeypatch, listener):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{listener}/v1")

    assert harness(Agent("a"), ["Hi."], own_models=True).run("Go.").answer == "Hi."


@pytest.mark.parametrize("name", ["on_the_loop", "on_a_thread"])
@pytest.mark.parametrize("loop", ["the client's", "asyncio's"])
def test_a_tools_connection_is_refused_and_fails_the_test(listener, name, loop):
    async def on_the_loop() -> None:
        host, port = listener.split(":")
        await asyncio.open_connection(host, int(port))

    def on_a_thread() -> None:
        httpx.get(f"http://{listener}", trust_env=False, verify=False)

    arguments = (Agent("a", tools=[on_the_loop, on_a_thread], allow=["*"]), [call(name), "Done."])

    async def in_an_async_test():
        async with AsyncHarness(*arguments) as h:
            await h.run("Go.")

    with pytest.raises(HarnessError, match=f"tried to connect to {listener}"):
        if loop == "asyncio's":
            asyncio.run(in_an_async_test())
        with Harness(*arguments) as h:
            h.run("Go.")


async def test_own_models_are_asked_only_if_the_test_says_so(model):
    agent = Agent("a", model=ModelConfig(model="real", base_url=model.url))
    model.script(say("Real."))

    async with AsyncHarness(agent, ["Scripted."]) as h:
        assert (await h.run("Go.")).answer == "Scripted."
    async with AsyncHarness(agent, own_models=True) as h:
        assert (await h.run("Go.")).answer == "Real."


def test_a_replaced_tool_keeps_its_schema_and_its_approval(harness):
    def with_context(order: int, amount: int, context: ToolContext):
        return f"{context.user} got {amount!r}"

    for stand_in, status, result in [
        ({"id": 7}, "ok", '{"id": 7}'),
        (ToolError("Declined."), "error", "Error: Declined."),
        (Mock(return_value="Mocked."), "ok", "Mocked."),
        (with_context, "ok", "ann got 20"),
    ]:
        shop = Shop()
        h = harness(shop.agent, [call("refund", order="x"), REFUND, "Done."], replace={"refund": stand_in})
        h.run("Go.", user="ann")
        h.approve()

        assert [each.status for each in h.calls] == ["invalid_arguments", status]
        assert (h.calls[1].result, shop.ledger) == (result, [])


def test_a_misspelt_replacement_is_refused_before_the_real_tool_can_run(harness):
    with pytest.raises(ConfigError, match="did you mean refund"):
        harness(Shop().agent, replace={"refnd": "Paid."})


def test_remote_tools_run_here_and_a_tool_stands_in_for_its_mcp_server(harness, listener):
    @tool(read_only=True)
    def crm__lookup() -> str:
        return "Ann"

    config = Config(
        tools={"remote": ["refund"]},
        mcp={"crm": {"url": f"http://{listener}/mcp"}},
        agents={"support": {"tools": ["refund", "crm__*"], "allow": ["refund"]}},
    )
    h = harness(Shop().agent, [call("crm__lookup"), REFUND, "Done."], config=config, tools=[crm__lookup])
    h.run("Go.")

    assert [each.result for each in h.calls] == ["Ann", "Paid 20."]


@pytest.mark.slow
@pytest.mark.cold_start
def test_an_mcp_server_dies_with_the_runtime_and_its_tools_can_be_replaced():
    def servers():
        return [each for each in psutil.Process().children() if str(MCP_SERVER) in each.cmdline()]

    config = Config(
        mcp={"odd": {"command": [sys.executable, str(MCP_SERVER)], "legacy": True}},
        agents={"a": {"tools": ["odd__*"], "allow": ["*"]}},
    )
    with Harness(config, [call("odd__nonsense"), "Done."], replace={"odd__nonsense": "Sense."}) as h:
        (first,) = servers()
        h.restart()
        first.wait()
        h.run("Go.")

        assert h.calls[0].result == "Sense."
    assert servers() == []
