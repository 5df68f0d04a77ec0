"""The built-in agent as a newcomer meets it, and beside other agents."""

import re
import sys

import pytest

from pilothouse import AsyncClient, Config, Interrupt, Plugin, tool
from pilothouse.v1 import events_pb2 as ev
from tests.cli.harness import finish, read_until
from tests.support.model_server import call, say
from tests.support.servers import free_port

WHERE = "Where is order 1234567890?"
PACKED = "Order 1234567890 is being packed."
REFUND = "I want a refund for order 1234567890"
REFUNDED = "I have refunded 42.50 for order 1234567890."
HINT = "To add a model, set OPENAI_API_KEY"


@pytest.fixture
def bare(cli):
    cli.config_file.unlink()
    return cli


async def test_a_first_run_teaches_it_and_says_how_to_add_a_model(bare):
    first = await bare("run", WHERE, "--session", "s")
    assert (first.code, first.out[: len(PACKED)], first.err.count(HINT)) == (0, PACKED, 1)
    assert "Loading the encoder" in first.err
    assert re.search(r"^Action: query_order \(\d+%\)$", first.err, re.MULTILINE)

    later = await bare("run", WHERE, "--session", "s")
    assert later.out == first.out
    assert "Loading the encoder" not in later.err
    assert HINT not in later.err


async def test_chat_asks_for_the_order_and_for_approval_inline(bare, taught):
    terminal = await bare.in_terminal("chat")
    await terminal.expect("with support")
    terminal.type("I want my money back\r")
    await terminal.expect("What is the order number?")
    terminal.type("1234567890\r")
    await terminal.expect("Approve?")
    terminal.type("y\r")
    await terminal.expect(REFUNDED)
    terminal.type("\x04")
    assert await terminal.exit_code() == 0
    assert terminal.seen.count(HINT) == 1


async def test_a_refund_is_approved_or_denied_by_a_later_command(bare, taught):
    asked = await bare("run", REFUND, "--session", "s")
    assert asked.code == 3
    assert "was not approved" in (await bare(*asked.offered("deny"))).out
    assert (await bare("run", WHERE)).out.startswith(PACKED)

    assert (await bare("run", REFUND, "--session", "s")).code == 3
    assert (await bare("respond", "s", "--approve")).out.startswith(REFUNDED)
    assert (await bare("run", WHERE)).out.startswith("Order 1234567890 is refunded.")


async def test_an_address_changes_only_to_an_address_and_after_a_yes(taught):
    async with AsyncClient.embedded(Config(), data_dir=taught.path) as client:
        session = await client.create_session("support")

        async def where():
            return (await client.run("Where is order 5678901234?", agent="support")).answer

        await client.run("update the address for 5678901234", session_id=session)
        turn = await client.run("I'll know on 15 March", session_id=session)
        assert turn.status == ev.TURN_STATUS_COMPLETED and "230 Wharf Way" in await where()

        for said, reply in [
            ("Send 5678901234 to 9 Low Road, Ely", "Shall I send order 5678901234 to 9 Low Road, Ely?"),
            ("no", "leave things as they are"),
            ("Change the address of 5678901234 to 6 High Street, Ely", "to 6 High Street, Ely?"),
            ("No, 5 High Street, Ely", "to 5 High Street, Ely?"),
            ("Yes, it's all fine with me", "to 5 High Street, Ely? Please say yes or no."),
            ("yes", "will now go to 5 High Street, Ely"),
        ]:
            assert "230 Wharf Way" in await where()
            assert reply in (await client.run(said, session_id=session)).answer, said
        assert "5 High Street, Ely" in await where()


async def test_a_withheld_result_is_not_worded_as_the_handlers(taught):
    class Stops(Plugin):
        async def post_execute(self, context, call, result):
            if call.name == "end_conversation":
                raise Interrupt("not now")
            return result

    async with AsyncClient.embedded(Config(), data_dir=taught.path, plugins=[Stops()]) as client:
        turn = await client.run("Goodbye", agent="support")
        await client.resume(turn.session_id, turn.turn_id)
        assert "passed it to a person" in (await client.wait(turn.session_id, turn.turn_id)).answer


async def test_up_serves_it_as_the_default(bare, taught):
    address = f"127.0.0.1:{(port := free_port())}"
    server = await bare.spawn("up", "--port", port)
    await read_until(server.stdout, "API key")
    assert (await bare("run", WHERE, "--server", address)).out.startswith(PACKED)
    server.terminate()
    assert (await finish(server)).err.count(HINT) == 1


async def test_four_services_serve_it(cli, taught):
    ports = {name: free_port() for name in ("session", "tools", "judge")}
    cli.configure(cluster={name: [f"127.0.0.1:{port}"] for name, port in ports.items()})
    for name, port in (ports | {"runner": 0}).items():
        await read_until((await cli.spawn("serve", name, "--port", port)).stdout, "Service key")
    ran = await cli("run", WHERE, "--agent", "support", "--server", f"127.0.0.1:{ports['session']}")
    assert ran.out.startswith(PACKED)


async def test_it_never_replaces_an_agent_that_was_declared(cli, taught):
    cli.config_file.write_text('[agents.mine]\ninstructions = "Be brief."\n')
    (await cli("run", WHERE, "--session", "s")).assert_refused(2, "no model is configured", "start Ollama")
    assert not cli.logs
    named = await cli("run", WHERE, "--agent", "support")
    assert named.out.startswith(PACKED)
    assert HINT not in named.err


async def test_a_session_whose_model_has_gone_is_refused_and_keeps_its_agent(bare, model):
    model.script(say("Hello."))
    await bare("run", "Hi", "--session", "s", OPENAI_BASE_URL=model.url)
    (await bare("run", WHERE, "--session", "s")).assert_refused(2, "no model is configured")
    assert len(bare.logged("turn/start")) == 1


async def test_a_server_that_was_named_and_is_down_is_an_error(bare):
    ran = await bare("run", WHERE, OPENAI_BASE_URL=f"http://127.0.0.1:{free_port()}/v1")
    ran.assert_refused(2, "check OPENAI_BASE_URL")


async def test_an_agent_of_the_same_name_replaces_it(cli, model):
    cli.configure(agents={"support": {"tools": ["*"]}})
    model.script(say("Mine."))
    assert (await cli("run", WHERE, "--agent", "support")).out == "Mine.\n"
    assert "query_order" not in str(model.requests[0]["tools"])


async def test_other_agents_neither_see_its_tools_nor_pay_for_it(cli, model):
    model.script(say(call("initiate_refund", {"order": "1234567890"})), say("No such tool."))
    ran = await cli("run", REFUND, program=(sys.executable, "-X", "importtime", "-m", "pilothouse"))
    assert ran.out == "No such tool.\n"
    assert [result.status for result in cli.logged("tool/result")] == [ev.RESULT_STATUS_NOT_VISIBLE]
    imported = set(re.findall(r"\| +(\w+)$", ran.err, re.MULTILINE))
    assert "grpc" in imported
    assert imported.isdisjoint({"onnxruntime", "tokenizers", "sklearn", "huggingface_hub", "jinja2", "nats"})
    assert not cli.data.shop_database.exists()


async def test_a_program_gets_it_beside_a_tool_of_the_same_name(taught, caplog):
    @tool(read_only=True)
    def query_order(order: str) -> str:
        return "the program's own"

    async with AsyncClient.embedded(Config(), data_dir=taught.path, tools=[query_order]) as client:
        assert (await client.run(WHERE, agent="support")).answer.startswith(PACKED)
        # The program's tools are meant for its assistant, so `support` does not replace that.
        assert (await client.run(WHERE)).failure.kind == ev.FAILURE_KIND_CONFIG
    assert "assistant cannot run: no model is configured" in caplog.text


async def test_a_program_hears_of_the_missing_model_once_and_only_if_it_names_no_agent(taught, caplog):
    async with AsyncClient.embedded(Config(), data_dir=taught.path) as client:
        await client.run(WHERE, agent="support")
        assert HINT not in caplog.text
        await client.run(WHERE)
        await client.create_session()
        assert caplog.text.count(HINT) == 1


@pytest.mark.parametrize("command", ["submit", "inject"])
async def test_a_command_that_only_stores_has_the_same_default_as_run(bare, taught, command):
    stored = await bare(command, "s", "Hello")
    assert (stored.code, stored.err.count(HINT)) == (0, 1)
    assert PACKED in (await bare("run", WHERE, "--session", "s")).out


async def test_storing_needs_no_model_even_for_an_agent_that_does(bare):
    down = f"http://127.0.0.1:{free_port()}/v1"
    for environment in ({"OPENAI_BASE_URL": down}, {}):
        stored = await bare("submit", "s", "Hello", **environment)
        assert (stored.code, stored.err.count(HINT)) == (0, 0)
    (await bare("run", WHERE, "--session", "s")).assert_refused(2, "no model is configured")
