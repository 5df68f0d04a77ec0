"""The TypeScript tool worker, against a real server."""

import json
from asyncio.subprocess import PIPE

import pytest

from pilothouse.types import TurnStatus
from tests.clients.harness import CHECKOUT, KEY, TSX, Example, Server
from tests.support.model_server import call, say

WORKER = ("node", "--import", TSX.as_uri(), CHECKOUT / "examples/typescript/worker.ts")


@pytest.fixture
async def server(cli):
    cli.configure(tools={"remote": ["refund"]})
    made = Server(cli)
    await made.start()
    yield made
    await made.client.close()


async def start_worker(cli, server, key=KEY):
    process = await cli.spawn("--server", server.address, program=WORKER, stdin=PIPE, PILOTHOUSE_API_KEY=key)
    return Example(process)


async def test_it_checks_asks_and_refunds_and_outlives_its_server(server, cli, model):
    client, worker = server.client, await start_worker(cli, server)
    await worker.prints("[serving refund]\n")
    session_id = await client.create_session(user="customer-42")

    async def ask_for(order, amount):
        model.script(say(call("refund", {"order": order, "amount": amount})), say("Done."))
        return await client.run("Refund it.", session_id=session_id)

    await ask_for("B2", 10)
    await ask_for("A17", 10)
    turn = await ask_for("A17", 80)
    [action] = await client.pending(session_id)
    assert (action.summary, json.loads(action.arguments)["amount"]) == ("Refund 80 on A17", 80)

    server.process.terminate()
    await server.process.wait()
    await server.start()
    await worker.prints("[serving refund]\n")
    await client.respond(
        session_id, action.request_id, approved=True, arguments={"order": "A17", "amount": 60}
    )
    assert (await client.wait(session_id, turn.turn_id)).status == TurnStatus.COMPLETED

    worker.process.terminate()
    ended = await worker.finish()
    assert ended.code == 0, ended.err
    assert [line for line in ended.out.splitlines() if "refunded" in line] == [
        "[refunded 10 on A17]",
        "[refunded 60 on A17]",
    ]
    assert cli.logged("tool/result")[0].text == "Not run: B2 is not this customer's order."


async def test_it_says_why_it_is_refused(server, cli):
    ended = await (await start_worker(cli, server, "wrong")).finish()

    assert (ended.code, "REFUSAL_REASON_BAD_KEY" in ended.err) == (1, True)
