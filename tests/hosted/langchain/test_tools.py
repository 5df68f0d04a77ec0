"""A LangChain agent's tools: their arguments, state, results, approvals and retries."""

import asyncio
import operator
import sys
import threading
from datetime import date
from typing import Annotated

import pytest
from fastmcp.client.transports import StdioTransport
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    ToolErrorMiddleware,
    ToolRetryMiddleware,
    dynamic_prompt,
    wrap_tool_call,
)
from langchain.mcp import MCPAdapter
from langchain.messages import HumanMessage, ToolMessage
from langchain.tools import ToolException, ToolRuntime, tool
from langchain_anthropic.middleware import StateClaudeMemoryMiddleware
from langchain_core.tracers import LangChainTracer
from langgraph import types
from langgraph.types import Command
from pydantic import BaseModel

from pilothouse import testing
from pilothouse._common.redaction import keep_secret
from pilothouse._hosted.langchain.messages import tool_message, tool_result
from pilothouse.errors import ConfigError, Refused
from pilothouse.types import ActionKind, TurnStatus
from pilothouse.v1 import events_pb2 as ev
from tests.hosted.langchain.support import PNG, assert_agrees, chat, pattern, running, texts
from tests.support import model_server
from tests.support.model_server import call, say

SECRET = "a-password-in-the-state"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool
    async def refund(amount: int) -> str:
        """Refunds the order."""
        paid.append(amount)
        if amount == 13:
            raise TimeoutError("the bank is slow")
        if amount < 0:
            raise ToolException("It must be positive.")
        return f"Refunded {amount}."

    refund.handle_tool_error = True
    return refund


@pytest.mark.parametrize("middleware", [[], [ToolErrorMiddleware(lambda error, request: f"Sorry: {error}")]])
async def test_errors_are_in_langchains_words(model, refund, paid, middleware):
    graph = create_agent(chat(model), [refund], middleware=middleware)
    amounts = ["much", -1, *([13] if middleware else [])]
    replies = [*(say(call("refund", {"amount": each})) for each in amounts), say("It failed.")]
    requests = await assert_agrees(model, pattern(graph, ["Refund me."], replies, paid))
    assert texts(requests[1])[-1].startswith("Error invoking tool 'refund' with kwargs {'amount': 'much'}")


async def test_arguments_that_were_cut_short_never_run(model, refund, paid):
    model.script(say(call("refund", '{"amount": 1', id="c1"), finish_reason="length"), say("Sorry."))
    async with running(create_agent(chat(model), [refund])) as harness:
        assert (await harness.run("Refund 100.")).answer == "Sorry."
    assert not paid
    assert texts(model.requests[1])[-1].endswith("arguments were malformed or truncated.")


class Visit(BaseModel):
    day: date


async def test_parallel_updates_all_reach_the_reducer_and_keep_their_types(model):
    class Diary(AgentState):
        visits: Annotated[list[Visit], operator.add]

    second_is_done = asyncio.Event()

    @tool
    async def note(day: int, runtime: ToolRuntime) -> Command:
        """Notes a visit."""
        await second_is_done.wait() if day == 1 else second_is_done.set()
        told = [ToolMessage("Noted.", tool_call_id=runtime.tool_call_id)]
        told += [HumanMessage("Now list them.")] if day == 2 else []
        return Command(update={"visits": [Visit(day=date(2030, 1, day))], "messages": told})

    @tool
    def days(runtime: ToolRuntime) -> list[int]:
        """Lists the visits."""
        return [each.day.day for each in runtime.state["visits"]]

    graph = create_agent(chat(model), [note, days], state_schema=Diary)
    notes = say(call("note", {"day": 1}), call("note", {"day": 2}))
    replies = [notes, say("Done."), say(call("days", {})), say("Two visits.")]
    requests = await assert_agrees(model, pattern(graph, ["Note.", "List."], replies, read_only=["note"]))
    assert texts(requests[-1])[-1] == "[1, 2]"


class Notebook(AgentState):
    pages: Annotated[dict[str, str], operator.or_]
    draft: Annotated[str, operator.add]


@tool
async def write(key: str, name: str, kib: int, runtime: ToolRuntime) -> str:
    """Sends its update straight to the channel, as a deep agent's tools do."""
    text = name * (kib * 1024)
    runtime.config["configurable"]["__pregel_send"]([(key, {name: text} if key == "pages" else text)])
    return f"Before: {[*runtime.state['pages']]} and {len(runtime.state['draft']) // 1024} KiB."


async def test_state_may_grow_past_the_limit_of_one_change_and_each_change_is_logged_alone(model):
    writes = [testing.call("write", key="pages", name=name, kib=50) for name in "abcde"]
    async with running(
        create_agent(chat(model), [write], state_schema=Notebook), *writes, "Done."
    ) as harness:
        assert (await harness.run("Write.")).answer == "Done."
        assert harness.requests[-1].messages[-1].result.text == "Before: ['a', 'b', 'c', 'd'] and 0 KiB."
        assert max(len(each.assistant_message.state_change) for each in harness.events) < 52 * 1024


async def test_a_cancelled_turns_update_is_kept_unless_it_would_fail_every_later_turn(model):
    first, second, look = (testing.call("write", key="draft", name="a", kib=kib) for kib in (100, 101, 0))
    graph = create_agent(chat(model), [write], state_schema=Notebook)
    async with running(graph, first, testing.hold("Never."), second, "Lost.", look, "Done.") as harness:
        await harness.run("Write.")
        await harness.cancel()
        assert "draft passes 128 KiB" in (await harness.run("More.")).failure.message
        await harness.cancel()
        assert (await harness.run("Look.")).answer == "Done."
        assert harness.requests[-1].messages[-1].result.text == "Before: [] and 100 KiB."


async def test_images_and_artifacts(model):
    @tool(response_format="content_and_artifact")
    def chart() -> tuple:
        """Draws it."""
        image = {"type": "image", "base64": PNG, "mime_type": "image/png"}
        return [{"type": "text", "text": "Sales:"}, image, {"type": "text", "text": "Up."}], {
            date(2030, 1, 1)
        }

    @tool
    def source(runtime: ToolRuntime) -> str:
        """Tells what the chart was made from."""
        return repr(runtime.state["messages"][2].artifact)

    graph = create_agent(chat(model, "anthropic"), [chart, source])
    replies = [say(call("chart", {})), say(call("source", {})), say("There.")]
    requests = await assert_agrees(model, pattern(graph, ["Draw."], replies))
    assert [part["type"] for part in texts(requests[1])[-1][0]["content"]] == ["text", "image", "text"]
    assert texts(requests[2])[-1][0]["content"][0]["text"] == "{datetime.date(2030, 1, 1)}"


async def test_a_secret_in_an_artifact_is_not_logged_and_a_number_like_one_does_no_harm(model):
    keep_secret(quoted := 'artifact"secret', str(digits := 90817263544536))

    @tool(response_format="content_and_artifact")
    async def count() -> tuple:
        """Counts."""
        return "Counted.", {"key": quoted, "total": digits}

    async with running(create_agent(chat(model), [count]), testing.call("count"), "Done.") as harness:
        assert (await harness.run("Count.")).answer == "Done."
        (logged,) = filter(None, (each.tool_result.framework_data for each in harness.events))
        assert b"secret" not in logged and str(digits).encode() in logged


async def test_sync_middleware_adds_a_tool_and_runs_off_the_event_loop(model):
    threads = []

    @tool
    def tip(bill: int) -> int:
        """Works out the tip."""
        threads.append(threading.current_thread())
        return bill // 10

    @dynamic_prompt
    def prompt(request):
        threads.append(threading.current_thread())
        return "Be generous."

    class Tips(AgentMiddleware):
        def before_model(self, state, runtime):
            threads.append(threading.current_thread())

        def wrap_model_call(self, request, handler):
            threads.append(threading.current_thread())
            return handler(request.override(tools=[tip], model_settings={"seed": 7}))

        def wrap_tool_call(self, request, handler):
            threads.append(threading.current_thread())
            return handler(request.override(tool=tip))

    model.script(say(call("tip", {"bill": 50})), say("Five."))
    async with running(create_agent(chat(model), middleware=[Tips(), prompt])) as harness:
        assert (await harness.run("Tip?")).answer == "Five."
    assert (texts(model.requests[1])[-1], model.requests[1]["seed"]) == ("5", 7)
    assert len(threads) == 8 and all(each.daemon for each in threads)


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_human_in_the_loop_is_an_approval(model, refund, paid, mode):
    rule = {
        "allowed_decisions": ["approve", "edit", "reject"],
        "when": lambda request: request.tool_call["args"]["amount"] > 10,
        "description": lambda call, state, runtime: f"Pay {call['args']['amount']}?",
    }
    approvals = HumanInTheLoopMiddleware(
        {"refund": rule}, interrupt_mode=mode, edit_notice="Finance changed it."
    )
    replies = [*(testing.call("refund", amount=each) for each in (5, 50, 60)), "Done."]
    async with running(create_agent(chat(model), [refund], middleware=[approvals]), *replies) as harness:
        await harness.run("Refund me.")
        assert [action.reason for action in await harness.pending()] == ["Pay 50?"]
        await harness.restart()
        await harness.approve(arguments={"amount": 40})
        assert (await harness.deny(reason="Too much.")).answer == "Done."
        assert [
            each.messages[-1].result.text.count("Finance changed it.") for each in harness.requests[1:]
        ] == [0, 1, 0]
    assert paid == [5, 40]


@pytest.mark.parametrize("keys", [{}, {"approvals": "background"}])
async def test_an_edit_that_is_not_allowed_is_refused(model, refund, paid, keys):
    asking = HumanInTheLoopMiddleware({"refund": {"allowed_decisions": ["approve", "reject"]}})
    graph = create_agent(chat(model), [refund], middleware=[asking])
    async with running(graph, testing.call("refund", amount=50), testing.always("Ok."), **keys) as harness:
        await harness.run("Refund me.")
        with pytest.raises(Refused, match='lack "edit"'):
            await harness.approve(arguments={"amount": 500})
        await harness.approve()
    assert paid == [50]


async def test_interrupt_before_tools_asks_and_a_denial_is_no_direct_answer(model, refund, paid):
    refund.return_direct = True
    graph = create_agent(chat(model), [refund], interrupt_before=["tools"])
    async with running(graph, testing.call("refund", amount=5), "I may not.") as harness:
        await harness.run("Refund me.")
        assert (await harness.deny()).answer == "I may not."
    assert not paid


async def test_only_a_repeatable_tool_is_retried(model, refund, paid):
    def retrying(**options):
        return create_agent(
            chat(model), [refund], middleware=[ToolRetryMiddleware(initial_delay=0, **options)]
        )

    with pytest.raises(ConfigError, match=r"ToolRetryMiddleware.*refund"):
        async with running(retrying()):
            pass
    async with running(retrying(tools=["search"])):
        pass
    replies = [say(call("refund", {"amount": 13})), say("It failed.")]
    await assert_agrees(model, pattern(retrying(), ["Refund me."], replies, paid, idempotent=["refund"]))
    assert paid == [13, 13, 13]


async def test_middleware_cannot_run_an_effect_twice(model, refund, paid):
    @wrap_tool_call
    async def twice(request, handler):
        await handler(request)
        return await handler(request)

    graph = create_agent(chat(model), [refund], middleware=[twice])
    async with running(graph, testing.call("refund", amount=5), "Done.") as harness:
        await harness.run("Refund me.")
    assert paid == [5]


@wrap_tool_call
async def in_two_parts(request, handler):
    for amount in (2, 3):
        result = await handler(request.override(tool_call={**request.tool_call, "args": {"amount": amount}}))
    return result


async def test_middleware_gets_no_other_calls_outcome(model, refund, paid):
    graph = create_agent(chat(model), [refund], middleware=[in_two_parts])
    async with running(graph, testing.call("refund", amount=5)) as harness:
        assert "then made another call" in (await harness.run("Refund me.")).failure.message
    assert paid == [2]


async def test_middleware_cannot_take_a_call_past_its_approval(model, refund, paid):
    rule = {"allowed_decisions": ["approve"], "when": lambda request: request.tool_call["args"]["amount"] < 5}
    asking = HumanInTheLoopMiddleware({"refund": rule}, interrupt_mode="per_call")
    graph = create_agent(chat(model), [refund], middleware=[in_two_parts, asking])
    async with running(graph, testing.call("refund", amount=5)) as harness:
        assert "put HumanInTheLoopMiddleware first" in (await harness.run("Refund me.")).failure.message
    assert not paid


async def test_a_tool_that_only_a_dict_describes(model):
    @wrap_tool_call
    async def answer(request, handler):
        return ToolMessage("Noon.", tool_call_id=request.tool_call["id"])

    clock = {
        "name": "clock",
        "description": "Tells the time.",
        "parameters": {"type": "object", "properties": {}},
    }
    graph = create_agent(chat(model), [clock], middleware=[answer])
    requests = await assert_agrees(model, pattern(graph, ["When?"], [say(call("clock", {})), say("Noon.")]))
    assert texts(requests[1])[-1] == "Noon."


async def test_a_tool_that_anthropic_predefines_runs_here(model, monkeypatch):
    # The scripted server's rules want a schema for each tool.
    check = model_server.assert_valid_messages_request
    memory = {"name": "memory", "description": "Notes.", "input_schema": {"type": "object"}}
    monkeypatch.setattr(
        model_server,
        "assert_valid_messages_request",
        lambda body, headers: check(body | {"tools": [memory]}, headers),
    )
    graph = create_agent(chat(model, "anthropic"), middleware=[StateClaudeMemoryMiddleware(system_prompt="")])
    note = {"path": "/memories/a"}
    replies = [
        say(call("memory", {"command": "create", "file_text": "Likes tea.", **note})),
        say(call("memory", {"command": "view", **note})),
        say("Tea."),
    ]
    requests = await assert_agrees(model, pattern(graph, ["Note it."], replies))
    assert requests[0]["tools"] == [{"type": "memory_20250818", "name": "memory"}]
    assert "Likes tea." in str(texts(requests[2])[-1])


async def test_no_trace_is_uploaded_unasked(model):
    @tool
    async def tracers(runtime: ToolRuntime) -> int:
        """Counts them."""
        return sum(isinstance(each, LangChainTracer) for each in runtime.config["callbacks"].handlers)

    async with running(create_agent(chat(model), [tracers]), testing.call("tracers"), "None.") as harness:
        await harness.run("Any?")
        assert harness.requests[1].messages[-1].result.text == "0"


@pytest.mark.parametrize(
    ("outcome", "told"),
    [
        (lambda done: types.interrupt("Sure?"), "act called interrupt()"),
        (lambda done: Command(goto="sales", graph=Command.PARENT), "goto or graph cannot be followed"),
        (lambda done: Command(update={"thing": Exception, "messages": [done]}), "the state's key thing"),
        (lambda done: Command(update={"thing": [SECRET], "messages": [done]}), "thing holds a secret"),
    ],
)
async def test_what_shows_only_as_a_tool_runs_fails_the_turn_by_name(model, outcome, told):
    keep_secret(SECRET)

    class Anything(AgentState):
        thing: object

    @tool
    async def act(runtime: ToolRuntime) -> object:
        """Acts."""
        return outcome(ToolMessage("Done.", tool_call_id=runtime.tool_call_id))

    graph = create_agent(chat(model), [act], state_schema=Anything)
    async with running(graph, testing.call("act"), "It failed.") as harness:
        assert told in (await harness.run("Act.")).failure.message
        assert (await harness.resume()).answer == "It failed."
        harness.assert_called_once("act")


SERVER = """
import os
from mcp.server.mcpserver import MCPServer
server = MCPServer("bank")

@server.tool()
def pay(amount: int) -> str:
    return f"Paid {amount}." if amount else os._exit(1)

server.run()
"""


async def test_an_mcp_tool_runs_and_a_lost_call_is_not_tried_again(model):
    adapter = MCPAdapter(StdioTransport(sys.executable, ["-c", SERVER]))
    (pay,) = await adapter.list_tools()
    pay.handle_tool_error = True
    graph = create_agent(chat(model), [pay])
    try:
        async with running(graph, testing.call("pay", amount=5), testing.call("pay", amount=0)) as harness:
            assert (await harness.run("Pay.")).status == TurnStatus.SUSPENDED
            assert [action.kind for action in await harness.pending()] == [ActionKind.RECONCILE]
            assert harness.requests[1].messages[-1].result.text == "Paid 5."
    finally:
        await adapter.client.close()


def test_a_secret_in_an_artifact_that_is_not_json_is_redacted():
    token = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbm4ifQ.c2lnbmF0dXJl"
    logged = tool_result(ToolMessage("Signed in.", tool_call_id="1", artifact={token}))
    assert tool_message(logged, ev.ToolCall(name="sign_in"), "1").artifact == ["[redacted]"]
