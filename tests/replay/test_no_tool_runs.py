"""Every kind of tool answers from the record. `Desk.replay` checks that none of the desk's own ran."""

import pytest

from pilothouse import ConfigError, Plugin, hosted, tool
from pilothouse.tools import Tool
from pilothouse.types import ResultStatus, ToolResult
from tests.hosted import shops
from tests.replay.desk import LOOKUP, changes, notes, refunding, verdicts
from tests.support.model_server import call, say

DONE = say("Done.")


async def test_a_python_tool_and_its_hooks(desk):
    def noting(name, verdict):
        return lambda context, arguments: desk.ran.append(name) or verdict

    @tool(check=noting("check", None), ask_if=noting("ask_if", True), summary=noting("summary", "Pay."))
    def pay(euros: int) -> str:
        """Pays."""
        desk.ran.append("pay")
        return "Paid."

    replies = [say(call("pay", {"euros": 20})), DONE]
    await desk.start(desk.config({"tools": ["pay"], "allow": ["pay"]}), tools=[pay])
    await desk.answer(await desk.run("Pay me.", *replies), approved=True)
    assert set(desk.ran) == {"check", "ask_if", "summary", "pay"}

    report = await desk.assert_replays_exactly(*replies)

    assert "--run-ask-if" in report.notices[0]


async def test_a_call_with_no_record_diverges_and_the_next_turn_starts_from_the_record(desk):
    await desk.start()
    turn = await desk.run("Refund me.", LOOKUP, refunding(20), DONE)
    await desk.run("Thanks.", say("Bye."), session_id=turn.session_id)

    report = await desk.replay(LOOKUP, refunding(30), say("Bye."))

    assert [changes(each) for each in report.sessions[0].turns] == [{"calls", "divergence"}, set()]
    assert notes(report) == [("refund", "other arguments, no recorded result")]
    assert desk.model.requests[-1] == desk.recorded[-1]
    assert not report.passed


async def test_one_recorded_refund_does_not_answer_two(desk):
    await desk.start()
    await desk.run("Refund me.", LOOKUP, refunding(20), DONE)

    report = await desk.replay(LOOKUP, LOOKUP, refunding(20), refunding(20))

    assert notes(report) == [("lookup", "new"), ("refund", "new, no recorded result")]


async def test_built_in_tools(desk):
    names = ["write_file", "read_file", "bash"]
    replies = [
        say(call("write_file", {"path": "a.txt", "content": "One."})),
        say(call("read_file", {"path": "a.txt"})),
        say(call("bash", {"command": "touch b.txt"})),
        DONE,
    ]
    await desk.start(desk.config({"tools": names, "allow": names}))
    await desk.run("Write.", *replies)
    for name in ("a.txt", "b.txt"):
        (desk.folder / name).unlink()

    await desk.assert_replays_exactly(*replies)
    report = await desk.replay(say(call("write_file", {"path": "c.txt", "content": "Two."})))

    assert "divergence" in changes(report.sessions[0])
    assert list(desk.folder.glob("*.txt")) == []


async def test_an_mcp_servers_tools(awkward, desk):
    replies = [say(call("shop__act", {}), call("shop__look", {})), DONE]
    agent = {"tools": ["shop__*"], "allow": ["shop__*"]}
    await desk.start(desk.config(agent, mcp={"shop": await awkward.over("http")}))
    await desk.run("Act.", *replies)

    await desk.assert_replays_exactly(*replies)
    await awkward.kill()
    await desk.assert_replays_exactly(*replies, mcp=False)

    assert [line for line in awkward.notes if line.startswith("called")] == ["called act", "called look"]


async def test_a_workers_tool_though_the_worker_is_connected(desk):
    replies = [LOOKUP, refunding(20), DONE]
    client = await desk.start(desk.config(tools={"remote": ["lookup", "refund"]}), tools=[])
    async with client.serve_tools(desk.tools):
        await desk.run("Refund me.", *replies)
        assert len(desk.ran) == 2

        await desk.assert_replays_exactly(*replies)


async def test_a_clients_tool_and_an_external_one(desk):
    replies = [say(call("locate", {})), say(call("sign", {})), DONE]
    agent = {"tools": ["sign"], "allow": ["sign"], "client_tools": True}
    await desk.start(desk.config(agent, tools={"external": {"sign": {}}}))
    locate = Tool(name="locate", description="Where the user is.", parameters={"type": "object"})
    turn = await desk.run("Where am I?", *replies, client_tools=[locate])
    await desk.answer(turn, result="Paris.")
    assert (await desk.answer(turn, result="Signed.")).answer == "Done."

    await desk.assert_replays_exactly(*replies)


async def test_a_plugin_that_does_a_tools_work(desk):
    class Doing(Plugin):
        async def execute(self, context, call, proceed):
            desk.ran.append("plugin")
            return ToolResult(status=ResultStatus.OK, text="By the plugin.")

    await desk.start(plugins=[Doing()])
    await desk.run("Refund me.", refunding(20), DONE)

    await desk.assert_replays_exactly(refunding(20), DONE)


async def test_a_subagents_tools(desk):
    def delegating(task):
        return say(call("delegate", {"agent": "clerk", "task": task}))

    clerk = {"instructions": "Refund.", "tools": ["refund"]}
    await desk.start(desk.config({"subagents": ["clerk"], "allow": []}, agents={"clerk": clerk}))
    replies = [delegating("Refund 20."), refunding(20), say("Refunded."), DONE]
    turn = await desk.run("Refund me.", *replies)
    await desk.answer(turn, approved=True)
    assert desk.ran == [("refund", 20)]

    report = await desk.replay(*replies)
    assert verdicts(report) == ["same"]
    assert (report.totals.old_spent.steps, report.totals.new_spent.steps) == (4, 4)

    report = await desk.replay(delegating("Please refund."), refunding(25))
    assert notes(report) == [("refund", "other arguments, no recorded result")]
    assert 'clerk: refund {"euros": 25}' in report.text()


@pytest.mark.parametrize("framework", shops.FRAMEWORKS)
async def test_a_hosted_agents_tools(desk, framework):
    shop = shops.Shop()
    agent = hosted(shops.FRAMEWORKS[framework](shop, desk.model.url), deps=shops.make_deps)
    replies = [LOOKUP, refunding("much"), refunding(20), DONE, say("Bye.")]
    await desk.start(agents=[agent], tools=[], config=desk.config({"tools": [], "allow": []}))
    turn = await desk.run("Refund me.", *replies, user="ann")
    await desk.run("Thanks.", session_id=turn.session_id)

    await desk.assert_replays_exactly(*replies)
    report = await desk.replay(refunding(30), say("Bye."))

    assert [changes(each) for each in report.sessions[0].turns] == [{"calls", "divergence"}, set()]
    assert shop.refunds == [("ann", 20)]


async def test_an_agent_that_is_used_as_a_tool(desk):
    shop = shops.Shop()
    agent = shops.openai_agents(shop, desk.model.url)
    agent.tools = [
        shops.openai_agents(shop, desk.model.url).as_tool("clerk", "Refunds.", on_stream=lambda _: None)
    ]
    asking = say(call("clerk", {"input": "Refund 20."}))
    await desk.start(desk.config({"tools": [], "allow": []}), agents=[hosted(agent, deps=shops.make_deps)])
    await desk.run("Refund me.", asking, refunding(20), say("Refunded."), DONE, user="ann")

    report = await desk.replay(asking, DONE)

    assert (verdicts(report), shop.refunds) == (["same"], [("ann", 20)])


async def test_mcp_servers_that_the_provider_would_call_are_refused(desk):
    await desk.start()
    await desk.run("Hello.", DONE)
    remote = {"settings": {"mcp_servers": [{"type": "url", "name": "shop", "url": desk.model.url}]}}

    for config in (desk.config(agent=remote), desk.config(model=remote)):
        with pytest.raises(ConfigError, match="has mcp_servers in its settings"):
            await desk.replay(config=config)
        assert desk.model.requests == []


async def test_no_webhook_is_sent(desk, receiver):
    await desk.start(desk.config(webhooks={"ops": receiver.config(events=["turn.completed"])}))
    await desk.run("Hello.", DONE)
    await receiver.next()

    await desk.assert_replays_exactly(DONE)

    later = await desk.run("Again.", DONE)
    assert later.turn_id.encode() in (await receiver.next()).body
    assert receiver.received["/hook/"].empty()
