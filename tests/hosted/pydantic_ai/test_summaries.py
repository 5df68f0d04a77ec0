"""What the agent keeps from its model is also kept from a request for a summary."""

import itertools

import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import ProcessHistory

from tests.hosted.pydantic_ai.support import host, llm, of_type
from tests.support.model_server import call, http_error, say


def mask(messages):
    for part in (part for message in messages for part in message.parts):
        if part.part_kind in ("user-prompt", "tool-return"):
            part.content = part.content.replace("hush", "****")
    return messages


def desk(model, *processors):
    def look(page: int) -> str:
        return f"Page {page} says hush. " + "x " * 1500

    return Agent(llm(model), tools=[look], capabilities=[*map(ProcessHistory, processors)])


def summarised(model):
    return str([each for each in model.requests if "tools" not in each])


async def test_summaries_within_a_turn_and_in_the_next_get_the_masked_text(model):
    model.window, pages = 3000, itertools.count(1)

    def answer(request):
        if "tools" not in request:
            return say("They read pages.")
        return say(call("look", {"page": page})) if (page := next(pages)) % 6 else say("Done.")

    model.fallback = answer
    async with host(desk(model, mask)) as harness:
        for prompt in ("My word is hush.", "Go on."):
            assert (await harness.run(prompt)).answer == "Done."
        assert len(of_type(harness.events, "compaction_end")) > 1
    assert "My word is ****." in summarised(model) and "Page 1 says ****." in summarised(model)
    assert "hush" not in str(model.requests)


@pytest.mark.parametrize("processors", [[mask, lambda messages: messages[-3:]], []], ids=["masked", "plain"])
async def test_a_summary_on_request_gets_only_what_has_passed_the_processors(model, processors):
    model.script(say(call("look", {"page": 1})), say("Read."), say(call("look", {"page": 2})))
    model.script(http_error(401, {"error": {}}), say("They read pages."))
    async with host(desk(model, *processors)) as harness:
        await harness.run("My word is hush.")
        failed = await harness.run("Go on.")
        await harness.client.cancel(failed.session_id, failed.turn_id)
        await harness.client.wait(failed.session_id, await harness.client.compact(failed.session_id))
    word = "****" if processors else "hush"
    assert all(text in summarised(model) for text in (f"word is {word}", f"Page 1 says {word}", "Go on."))
    assert ("Page 2 says" in summarised(model)) == ("hush" in str(model.requests)) == (not processors)
