"""Points Pydantic AI at the scripted server, and compares its own run of an agent with a hosted one."""

import difflib
import json

from pydantic_ai import DeferredToolRequests
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_core import to_jsonable_python

from pilothouse import hosted
from pilothouse.testing import AsyncHarness
from pilothouse.types import TurnStatus
from tests.hosted.harness import Pattern

PROTOCOLS = ("chat", "responses", "anthropic")


def llm(server, protocol="chat", name=None):
    if protocol == "anthropic":
        provider = AnthropicProvider(base_url=server.url.removesuffix("/v1"), api_key="key")
        provider.client.max_retries = 0
        return AnthropicModel(name or "claude-sonnet-5-5", provider=provider)
    provider = OpenAIProvider(base_url=server.url, api_key="key")
    provider.client.max_retries = 0
    if protocol == "responses":
        return OpenAIResponsesModel(
            name or "gpt-6-luna",
            provider=provider,
            settings={"openai_store": False},
            profile={"openai_supports_strict_tool_definition": False},
        )
    return OpenAIChatModel(name or "gpt-4o", provider=provider)


async def _drain(context, events):
    """Makes the framework stream, which is all that the server does."""
    async for _ in events:
        pass


def native(agent, deps=None):
    async def run(prompts):
        history, given = None, {"deps": deps and deps(), "event_stream_handler": _drain}
        for prompt in prompts:
            result = await agent.run(prompt, message_history=history, **given)
            while isinstance(result.output, DeferredToolRequests):
                approved = result.output.build_results(approve_all=True)
                result = await agent.run(
                    message_history=result.all_messages(), deferred_tool_results=approved, **given
                )
            history = result.all_messages()
        return result.output

    return run


def pattern(agent, prompts, replies, effects=None, deps=None):
    subject = hosted(agent, deps=lambda context: deps()) if deps else agent
    return Pattern(subject, native(agent, deps), prompts, replies, [] if effects is None else effects)


def host(subject, **options):
    return AsyncHarness({"agent": subject}, own_models=True, **options)


async def assert_agrees(server, agent, prompts, replies, effects=None, deps=None):
    """Without the crashes. Returns the hosted run's requests and events."""
    given = pattern(agent, prompts, replies, effects, deps)
    server.script(*replies)
    answer = to_jsonable_python(await given.native(prompts))
    requests, effects = list(server.requests), list(given.effects)
    assert len(requests) == len(replies)
    server.requests.clear()
    given.effects.clear()
    server.script(*replies)
    async with host(given.subject) as harness:
        for prompt in prompts:
            turn = await harness.run(prompt)
            while await harness.pending():
                turn = await harness.approve()
            assert turn.status == TurnStatus.COMPLETED, turn.failure
        events = harness.events
    assert server.requests == requests, _difference(requests, server.requests)
    assert turn.answer == answer or json.loads(turn.answer) == answer
    assert given.effects == effects
    assert not of_type(events, "llm_answer"), "the model's own usage was counted twice"
    return requests, events


def _difference(*runs):
    lines = (json.dumps(requests, indent=1).splitlines() for requests in runs)
    return "\n".join(difflib.unified_diff(*lines, "native", "hosted", n=1, lineterm=""))


def of_type(events, name):
    return [getattr(event, name) for event in events if event.HasField(name)]
