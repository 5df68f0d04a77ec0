"""Chat models that ask the scripted server, and a run of a graph with LangChain alone."""

import json

from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from pilothouse import hosted
from pilothouse.testing import AsyncHarness
from pilothouse.types import TurnStatus
from tests.hosted.harness import Pattern

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def chat(model, protocol="chat", name="scripted", **options):
    """The scripted server only streams, so a native run must too."""
    options = {"model": name, "api_key": "test-key", "streaming": True, "max_retries": 0, **options}
    if protocol == "anthropic":
        return ChatAnthropic(base_url=model.url.removesuffix("/v1"), **options)
    if protocol == "responses":
        options |= {"use_responses_api": True, "store": False, "include": ["reasoning.encrypted_content"]}
    return ChatOpenAI(base_url=model.url, **options)


def running(graph, *replies, **keys):
    """With replies, a script stands in for the graph's model."""
    return AsyncHarness({"agent": hosted(graph, **keys)}, list(replies), own_models=not replies)


def pattern(graph, prompts, replies, effects=(), context=None, **keys):
    async def native(prompts):
        saved = graph.copy({"checkpointer": InMemorySaver()})
        config = {"configurable": {"thread_id": "native"}}
        for prompt in prompts:
            state = await saved.ainvoke({"messages": [("user", prompt)]}, config, context=context)
            while interrupts := state.get("__interrupt__"):
                approvals = [{"type": "approve"} for _ in interrupts[0].value["action_requests"]]
                state = await saved.ainvoke(Command(resume={"decisions": approvals}), config, context=context)
        return state.get("structured_response") or str(state["messages"][-1].text)

    subject = hosted(graph, **keys, **({"deps": lambda: context} if context else {}))
    return Pattern(subject, native, prompts, replies, [] if effects == () else effects)


async def assert_agrees(model, pattern):
    """Without the kills. Gives the requests."""
    model.script(*pattern.replies)
    expected = await pattern.native(pattern.prompts)
    native, effects = [_said(each) for each in model.requests], list(pattern.effects)
    assert len(native) == len(pattern.replies)
    model.requests.clear()
    pattern.effects.clear()
    model.script(*pattern.replies)
    async with AsyncHarness({"agent": pattern.subject}, own_models=True) as harness:
        for prompt in pattern.prompts:
            turn = await harness.run(prompt)
            assert turn.status == TurnStatus.COMPLETED, turn.failure
    assert [_said(each) for each in model.requests] == native
    assert pattern.effects == effects
    if isinstance(expected, str):
        assert turn.answer == expected
    else:
        assert json.loads(turn.answer) == (expected if isinstance(expected, dict) else expected.model_dump())
    return native


def _said(body):
    return {key: value for key, value in body.items() if key != "stream_options"}


def texts(request):
    return [message["content"] for message in request["messages"]]
