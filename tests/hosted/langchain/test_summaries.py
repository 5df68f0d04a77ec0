"""What middleware takes out of a message stays out, through a compaction too."""

import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware, before_agent, before_model
from langchain.messages import RemoveMessage
from langchain.tools import tool

from pilothouse.types import TurnStatus
from tests.hosted.langchain.support import chat, running, texts
from tests.support.model_server import call, http_error, say

LONG = "Fine. " * 400


@tool
async def look_up(order: int) -> str:
    """Finds an order."""
    return f"Order {order} has the PIN 4711. {LONG}"


@before_agent
async def hide_the_name(state, runtime):
    last = state["messages"][-1]
    return {"messages": [last.model_copy(update={"content": last.text.replace("Ada", "someone")})]}


@before_model
async def hide_the_pin(state, runtime):
    last = state["messages"][-1]
    last.content = last.text.replace("4711", "####")


async def compact(harness):
    await harness.client.compact(harness.session_id)
    await harness.wait()


async def test_edits_of_the_history_survive_a_summary(model):
    @before_model
    async def drop_the_greeting(state, runtime):
        return {"messages": [RemoveMessage(each.id) for each in state["messages"] if each.text == "Hi."]}

    graph = create_agent(chat(model), middleware=[PIIMiddleware("email"), drop_the_greeting])
    model.script(say("Hi."), say("Fine. " * 200), say("They said hello."), say("Bye."))
    async with running(graph) as harness:
        await harness.run("I am ada@example.com.")
        await harness.run("How are you?")
        await compact(harness)
        assert (await harness.run("Goodbye.")).answer == "Bye."
    assert "ada@" not in json.dumps(model.requests)
    assert "They said hello." in texts(model.requests[-1])[0]


async def test_personal_data_is_found_at_the_start_of_a_line_and_in_an_added_tools_result(model):
    in_results = PIIMiddleware("email", apply_to_input=False, apply_to_tool_results=True)
    graph = create_agent(chat(model), middleware=[PIIMiddleware("ip"), in_results])
    model.script(say(call("read_file", {"path": "note.txt"})), say(LONG), say("Hi."), say("They read."))
    async with running(graph, tools=["read_file"]) as harness:
        (harness.workspace / "note.txt").write_text("Write to ada@example.com.")
        await harness.run("I am at\n192.0.2.1.")
        await harness.run("Hello.")
        await compact(harness)
    assert "[REDACTED_IP]" in texts(model.requests[-1])[-1]
    assert "[REDACTED_EMAIL]" in texts(model.requests[-1])[-1]
    assert "ada@" not in json.dumps(model.requests) and "192.0" not in json.dumps(model.requests)


async def test_a_hooks_rewriting_holds_in_the_summary_and_right_after_it(model):
    graph = create_agent(chat(model), [look_up], middleware=[hide_the_name, hide_the_pin])
    model.script(say(call("look_up", {"order": 1})), *map(say, (LONG, "Hi.", "Ok.", "They asked.", "Bye.")))
    async with running(graph) as harness:
        await harness.run("I am Ada.")
        await harness.run("Greet Ada.")
        await harness.run("Thanks.")
        await compact(harness)
        await harness.run("Goodbye.")
    assert "I am someone." in texts(model.requests[-2])[-1] and "PIN ####" in texts(model.requests[-2])[-1]
    assert texts(model.requests[-1])[1:] == ["Greet someone.", "Hi.", "Thanks.", "Ok.", "Goodbye."]
    assert "Ada" not in json.dumps(model.requests) and "4711" not in json.dumps(model.requests)


@pytest.mark.parametrize("padding", [0, 70_000])
async def test_it_holds_for_the_request_that_is_repeated_after_a_summary_in_mid_turn(model, padding):
    too_long = http_error(400, {"error": {"code": "context_length_exceeded", "message": "Too long."}})
    looks = [say(LONG * (padding // 2000), call("look_up", {"order": order})) for order in range(4)]
    model.script(*looks, too_long)
    model.fallback = lambda body: say("Done." if "tools" in body else "They looked.")
    async with running(create_agent(chat(model), [look_up], middleware=[hide_the_name])) as harness:
        assert (await harness.run("I am Ada." + "." * padding)).status == TurnStatus.COMPLETED
        await harness.run("Goodbye.")
    for request in model.requests[-2:]:
        assert "They looked." in texts(request)[0] and texts(request)[1].startswith("I am someone.")
    assert "Ada" not in json.dumps(model.requests)
