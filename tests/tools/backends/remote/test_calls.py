"""A worker's tools behave as any others do."""

import asyncio
import contextvars
import json
import threading

import pytest

from pilothouse import Client, ConfigError, Refused
from pilothouse._common.channels import bearer
from pilothouse._common.identity import Role
from pilothouse.tools import Attachment, Tool, ToolContext, ToolError, ToolOutput, tool
from pilothouse.types import RefusalReason
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import inventory_pb2
from pilothouse.v1 import remote_tools_pb2 as pb
from pilothouse.v1.remote_tools_pb2_grpc import RemoteToolServiceStub
from tests.support.drill import held, instant
from tests.support.model_server import call, say
from tests.support.rig import KEYS

pytestmark = pytest.mark.parametrize("store", ["sqlite"])
REQUEST = contextvars.ContextVar("request")


def shop(paid):
    def own_order(context, arguments):
        if arguments["order"] != context.metadata["order"]:
            raise ToolError(f"That is not an order of {context.user}.")

    @tool(check=own_order, ask_if=lambda _, given: given["amount"] >= 50, summary="Refund {amount}")
    async def refund(order: str, amount: int, context: ToolContext) -> str:
        """Refunds an order."""
        paid.append((context.user, amount, context.approved))
        return "Paid."

    return refund


async def test_hooks_run_in_the_worker_and_an_edited_approval_is_checked_there(desk, drill):
    await desk.start("refund", agent={"allow": []})
    client, paid = drill.client, []
    session_id = await client.create_session(user="customer-42", metadata={"order": "A1"})

    async def ask_for(order, amount):
        return await drill.begin(call("refund", {"order": order, "amount": amount}), session_id=session_id)

    async with client.serve_tools([shop(paid)]):
        assert await drill.status(await ask_for("B2", 80)) == "completed"
        assert drill.replies_seen() == ["Not run: That is not an order of customer-42."]
        assert await drill.status(await ask_for("A1", 20)) == "completed"
        turn = await ask_for("A1", 80)
        assert await drill.status(turn) == "suspended"
        [action] = await client.pending(session_id)
        assert action.summary == "Refund 80"
        with pytest.raises(Refused, match="not an order of customer-42"):
            await client.respond(
                session_id, action.request_id, approved=True, arguments={"order": "B2", "amount": 6}
            )
        await client.respond(
            session_id, action.request_id, approved=True, arguments={"order": "A1", "amount": 60}
        )
        assert await drill.status(turn) == "completed"
    assert paid == [("customer-42", 20, False), ("customer-42", 60, True)]


async def test_a_denied_call_never_reaches_the_worker(desk, drill):
    await desk.start("refund", agent={"deny": ["refund"]})
    seen = []

    @tool(check=lambda *given: seen.append(given))
    def refund() -> None:
        seen.append("ran")

    async with drill.client.serve_tools([refund]):
        turn = await drill.begin(call("refund", {}))
        await drill.status(turn)
    assert (await drill.results(turn), seen) == (["forbidden"], [])


async def test_tools_run_on_the_applications_loop_or_threads_with_its_context_variables(desk, drill):
    await desk.start("on_loop", "on_thread")
    loop = asyncio.get_running_loop()

    @tool
    async def on_loop() -> list:
        return [asyncio.get_running_loop() is loop, REQUEST.get()]

    @tool
    def on_thread() -> list:
        return [threading.current_thread() is threading.main_thread(), REQUEST.get()]

    REQUEST.set("r1")
    async with drill.client.serve_tools([on_loop, on_thread]):
        await drill.status(await drill.begin(call("on_loop", {}), call("on_thread", {})))
    assert list(map(json.loads, drill.replies_seen())) == [[True, "r1"], [False, "r1"]]


async def test_the_blocking_client_serves_tools(desk, drill):
    await desk.start("send_on_thread")
    drill.model.script(say(instant("send_on_thread")))

    def application():
        with Client(drill.client.address, KEYS.user) as client, desk.serve(client):
            return client.run("Go.").status

    assert await asyncio.to_thread(application) == ev.TURN_STATUS_COMPLETED
    assert drill.replies_seen() == ["did x"]


async def test_results_and_errors_are_those_of_a_local_tool(desk, drill):
    outcomes = {
        "rich": ToolOutput("Here.", [Attachment("text/csv", b"a,b", name="a.csv")], {"total": 3}),
        "long": "x" * 2_000_000,
        "refusing": ToolError("No such order."),
        "broken": KeyError("id"),
        "odd": object(),
    }

    async def give(kind: str) -> object:
        if isinstance(outcomes[kind], Exception):
            raise outcomes[kind]
        return outcomes[kind]

    await desk.start("far", extra_tools=[tool(give, name="near")])
    async with drill.client.serve_tools([tool(give, name="far")]):
        turn = await drill.begin(
            *(call(name, {"kind": kind}) for kind in outcomes for name in ("near", "far"))
        )
        assert await drill.status(turn) == "completed"
    results = await drill.logged(turn, "tool/result")
    for result in results:
        result.call_id = ""
    assert results[::2] == results[1::2]
    assert [result.unexpected for result in results[1::2]] == [False, False, False, True, True]


async def test_an_interrupt_stops_an_async_tool_and_waits_for_a_thread(desk, drill):
    await desk.start("send", "send_on_thread")
    async with desk.serve():
        for name, status in (("send", "aborted"), ("send_on_thread", "ok")):
            turn, effect = await drill.mid_body(name)
            await drill.client.interrupt(*turn)
            if name == "send_on_thread":
                effect.finish()
            await effect.ended.wait()
            await drill.until(turn, "tool/result")
            assert await drill.results(turn) == [status]


@pytest.mark.slow
async def test_a_timeout_stops_an_async_tool_and_leaves_a_thread_unknown_until_it_ends(desk, drill):
    await desk.start("send", "send_on_thread", tools={"timeout": 0.5})
    async with desk.serve():
        stopped, _ = await drill.mid_body("send")
        assert await drill.status(stopped) == "completed"
        assert await drill.results(stopped) == ["timed_out"]
        turn, effect = await drill.mid_body("send_on_thread")
        assert (await drill.until(turn, "tool/lost")).tool_lost.cause == ev.LOSS_CAUSE_TIMEOUT
        effect.finish()
        await drill.until(turn, "turn/end")
    assert await drill.results(turn) == ["ok"]


async def test_leaving_the_block_finishes_running_calls_and_takes_no_more(desk, drill):
    await desk.start("send")
    worker = desk.serve()
    await worker.__aenter__()
    first, effect = await drill.mid_body("send", "first")
    leaving = asyncio.create_task(worker.__aexit__(None, None, None))
    await desk.until_waiting(await drill.begin(instant("send", "second")))
    assert not leaving.done()
    effect.finish()
    await leaving
    assert await drill.status(first) == "completed"
    assert (await drill.results(first), drill.outside.labels) == (["ok"], ["first"])


async def test_a_call_that_outlasts_the_grace_is_unknown(desk, drill):
    await desk.start("send")
    async with desk.serve(grace=0):
        turn, _ = await drill.mid_body("send")
    assert await drill.status(turn) == "suspended"


async def test_workers_share_the_calls_within_their_limits(desk, drill):
    await desk.start("send_beside")
    async with desk.serve(max_calls=1), desk.serve(max_calls=2):
        turn = await drill.begin(*(held("send_beside", label) for label in "abc"))
        effects = [await drill.outside.next_held() for _ in "abc"]
        late = await drill.begin(instant("send_beside", "d"))
        assert (await desk.until_waiting(late)).busy
        effects[0].finish()
        assert await drill.status(late) == "completed"
        drill.outside.finish_all()
        assert await drill.status(turn) == "completed"
    assert sorted(drill.outside.labels) == list("abcd")


async def test_two_versions_each_get_the_calls_that_fit_them(desk, drill):
    await desk.start("refund")

    @tool(name="refund")
    async def old(order: str) -> str:
        return "old"

    @tool(name="refund")
    async def new(order: str, reason: str) -> str:
        return "new"

    def shown():
        return next(
            t["function"]["parameters"]["required"]
            for t in drill.model.requests[-1]["tools"]
            if t["function"]["name"] == "refund"
        )

    async with drill.client.serve_tools([old]), drill.client.serve_tools([new]):
        calls = call("refund", {"order": "A"}), call("refund", {"order": "A", "reason": "late"})
        await drill.status(await drill.begin(*calls))
        assert (drill.replies_seen(), shown()) == (["old", "new"], ["order", "reason"])


async def test_a_deploy_that_breaks_a_waiting_call_refuses_its_approval_and_an_alias_mends_it(desk, drill):
    await desk.start("refund", "pay_back", agent={"allow": []})
    client = drill.client

    async def before(order: str) -> str:
        return "Paid."

    async def after(order: str, reason: str) -> str:
        return "Paid."

    other = tool(before, name="pay_back")
    async with client.serve_tools([tool(before, name="refund"), other]):
        turn = await drill.begin(call("refund", {"order": "A"}))
        await drill.status(turn)
    [action] = await client.pending(turn.session_id)
    async with client.serve_tools([tool(after, name="refund"), other]):
        with pytest.raises(Refused, match="'reason' is a required"):
            await client.respond(turn.session_id, action.request_id, approved=True)
    async with client.serve_tools([tool(before, name="pay_back", aliases=["refund"])]):
        await client.respond(turn.session_id, action.request_id, approved=True)
        assert await drill.status(turn) == "completed"
    assert drill.replies_seen() == ["Paid."]


async def test_a_worker_serves_and_declares_only_for_its_own_tenant(desk, drill):
    await desk.start("refund", agent={"allow": []}, access={"multi_tenant": True})
    rig = drill.rig

    async def refund(context: ToolContext) -> str:
        return context.tenant

    async with rig.connect(rig.ports["session"], await rig.key("acme", Role.ADMIN)) as acme:
        async with drill.client.serve_tools([tool(refund)]):
            pass
        async with acme.serve_tools([tool(refund, read_only=True, description="Acme's.")], name="acme-1"):
            turn = await drill.begin(call("refund", {}))
            await desk.until_waiting(turn)
            ours, theirs = await drill.client.agent_tools(), await acme.agent_tools()
            drill.model.script(say(call("refund", {})))
            await acme.run("Go.")
            assert drill.replies_seen() == ["acme"]
    assert [(each.name, each.tools, each.max_calls) for each in theirs.workers] == [
        ("acme-1", ["refund"], 32)
    ]
    assert not ours.workers
    remote = [
        t for each in (ours, theirs) for t in each.tools if t.origin == inventory_pb2.TOOL_ORIGIN_REMOTE
    ]
    assert [(each.read_only, each.schema.description) for each in remote] == [(False, ""), (True, "Acme's.")]
    assert await drill.logged(turn, "tool/dispatch") == []


async def test_another_tenant_cannot_claim_or_finish_a_call(desk, drill):
    await desk.start("send", access={"multi_tenant": True})
    rig = drill.rig
    stub, ours = RemoteToolServiceStub(drill.client._connection.channel), bearer(KEYS.user)
    theirs = bearer(await rig.key("acme", Role.ADMIN))
    declared = pb.RemoteTool(schema=ev.ToolSchema(name="send", parameters=b'{"type":"object"}'))
    stream = stub.ServeTools(pb.ServeToolsRequest(tools=[declared]), metadata=ours)
    await stream.read()
    turn = await drill.begin(instant("send"))
    ticket = (await stream.read()).call.ticket
    claim = pb.ClaimToolCallRequest(ticket=ticket)
    assert not (await stub.ClaimToolCall(claim, metadata=theirs)).granted
    assert (await stub.ClaimToolCall(claim, metadata=ours)).granted
    for text, key in (("Forged.", theirs), ("Sent.", ours)):
        await stub.FinishToolCall(
            pb.FinishToolCallRequest(ticket=ticket, result={"text": text}), metadata=key
        )
    await drill.status(turn)
    stream.cancel()
    assert drill.replies_seen() == ["Sent."]


async def test_a_worker_that_is_refused_says_why_on_entry(desk, drill):
    await desk.start("send")
    rig = drill.rig

    async def nothing(*_):
        pass

    async def refusal(name="send", key=KEYS.user, **schema):
        served = Tool(name=name, description="", parameters={"type": "object", **schema}, body=nothing)
        with pytest.raises(Refused) as raised:
            async with rig.connect(rig.ports["session"], key) as client, client.serve_tools([served]):
                pass
        return raised.value

    assert 'add "bash" to [tools] remote' in str(await refusal("bash"))
    assert "its schema cannot be used" in str(await refusal(properties=3))
    assert (await refusal(key="wrong")).reason == RefusalReason.BAD_KEY
    assert "needs the role admin" in str(await refusal(key=await rig.key("default", Role.APPROVER)))
    assert (await refusal(key=await drill.client.user_token("customer-42"))).reason == RefusalReason.FORBIDDEN
    with pytest.raises(ConfigError, match="decorate it with @tool"):
        drill.client.serve_tools([nothing])
