"""A `tool_choice` that forces a call to one of the client's functions."""

import openai
import pytest

from tests.http.chat.conftest import Chat
from tests.http.rest.harness import peek
from tests.support.model_server import call, say


def function(name):
    return {"type": "function", "function": {"name": name}}


def offered(request):
    return sorted(tool["function"]["name"] for tool in request["tools"])


@pytest.mark.parametrize(
    ("choice", "forced"), [("required", ["beep", "theme"]), (function("theme"), ["theme"])]
)
async def test_the_first_step_must_call_a_function_of_the_clients_and_later_ones_may_answer(
    rig, model, client, choice, forced
):
    await rig.start(peek, agent={"tools": ["peek"]})
    model.script(say(call("theme", {})), say("Set."), say("Bye."))
    # The agent's own `peek` hides the third.
    chat = Chat(client, tools=[function("theme"), function("beep"), function("peek")])

    await chat.send("Go.", tool_choice=choice)
    [made] = chat.messages[-1].tool_calls
    assert await chat.send({"role": "tool", "tool_call_id": made.id, "content": "Done."}) == "Set."
    await chat.send("Thanks.")

    first, *later = model.requests
    assert (first["tool_choice"], offered(first)) == ("required", forced)
    assert [("tool_choice" in each, "peek" in offered(each)) for each in later] == [(False, True)] * 2


async def test_a_choice_that_cannot_be_honoured_is_refused(rig, model, client):
    await rig.start(agents={"closed": {"client_tools": False}})
    tools = [function("theme")]

    for options in (
        {"tool_choice": "required"},
        {"tool_choice": function("other"), "tools": tools},
        {"tool_choice": "required", "tools": tools, "model": "closed"},
    ):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            await Chat(client).send("Go.", **options)

    assert model.requests == []
