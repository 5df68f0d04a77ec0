"""A LangChain agent's steps: its models, its output, its hooks and its built-in middleware."""

import base64
import json
from pathlib import Path
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    AutoModeMiddleware,
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    FilesystemFileSearchMiddleware,
    LLMToolEmulator,
    LLMToolSelectorMiddleware,
    ModelCallLimitMiddleware,
    ModelChoice,
    ModelFallbackMiddleware,
    ModelRefusalMiddleware,
    ModelRetryMiddleware,
    ModelRouterMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
    ToolSearchMiddleware,
    after_agent,
    after_model,
    before_agent,
    before_model,
    dynamic_prompt,
    wrap_model_call,
)
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langchain.tools import tool
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.decisions import BaseDecisionModel, ClassifierResponse
from langgraph.graph import add_messages
from pydantic import BaseModel, Field

from pilothouse import testing
from pilothouse._hosted.langchain import LangChainAgent
from pilothouse.testing import AsyncHarness
from pilothouse.types import FailureKind, TurnStatus
from tests.hosted.langchain.support import PNG, assert_agrees, chat, pattern, running, texts
from tests.support.model_server import Thought, call, chunk, http_error, raw, say

pytestmark = pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")


@tool
async def look_up(order: int) -> str:
    """Finds an order."""
    return f"Order {order} is for bob@example.com."


class Review(BaseModel):
    """A product review."""

    stars: int = Field(le=5)


def looks(order=1):
    return say(call("look_up", {"order": order}))


def streamed(harness, part="text"):
    return [text for event in harness.events if (text := getattr(event.assistant_chunk, part))]


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
async def test_it_streams_counts_usage_and_takes_images(model, protocol):
    model.script(say(Thought("A dot."), "It is ", "a dot."), say("Yes."))
    graph = create_agent(chat(model, protocol, temperature=0.5), system_prompt="Look closely.")
    async with running(graph) as harness:
        turn = await harness.run("What is it?", images=[base64.b64decode(PNG)])
        assert "".join(streamed(harness)) == turn.answer == "It is a dot."
        # ChatOpenAI reads no reasoning from the chat protocol.
        assert "".join(streamed(harness, "reasoning")) == ("" if protocol == "chat" else "A dot.")
        assert turn.usage.input_tokens and turn.usage.output_tokens
        # Unlike Anthropic, the server counts the input only at the start of its stream.
        assert turn.usage.estimated == (protocol == "anthropic")
        header = next(event.request_header for event in harness.events if event.request_header.model)
        assert (header.system, json.loads(header.settings)["temperature"]) == ("Look closely.", 0.5)
        # The server checks that the signed reasoning comes back as it was.
        assert (await harness.run("Sure?")).answer == "Yes."
    assert PNG in json.dumps(model.requests[0])
    assert ("A dot." in json.dumps(model.requests[1])) == (protocol != "chat")


async def test_a_stream_that_stops_short_is_no_answer(model):
    model.script(raw(chunk({"role": "assistant", "content": "Refund"})), say("Refund denied."))
    async with running(create_agent(chat(model))) as harness:
        assert (await harness.run("Well?")).answer == "Refund denied."


@before_agent
async def add_the_policy(state, runtime):
    return {"messages": [HumanMessage("Policy: be kind.", id="policy")]}


@after_model(can_jump_to=["model"])
async def no_promises(state, runtime):
    if "promise" in state["messages"][-1].text:
        return {"messages": [HumanMessage("Promise nothing.")], "jump_to": "model"}
    if "swear" in state["messages"][-1].text:
        return {"messages": [RemoveMessage(state["messages"][-1].id)], "jump_to": "model"}
    return None


@after_agent
async def censor(state, runtime):
    if "secret" in state["messages"][-1].text:
        state["messages"][-1].content = "I cannot say."
    return {"messages": state["messages"][-1:]}


@before_agent(can_jump_to=["end"])
async def no_hacking(state, runtime):
    if "hack" in state["messages"][-1].text:
        return {"messages": [AIMessage("I will not.")], "jump_to": "end"}
    return None


@before_model(can_jump_to=["tools"])
async def look_first(state, runtime):
    if state["messages"][-1].type == "human":
        made = {"name": "look_up", "args": {"order": 9}, "id": f"own_{len(state['messages'])}"}
        return {"messages": [AIMessage("", tool_calls=[made])], "jump_to": "tools"}
    return None


@wrap_model_call
async def add_context(request, handler):
    return await handler(request.override(messages=[*request.messages, {"role": "user", "content": "VIP."}]))


@wrap_model_call
async def from_a_cache(request, handler):
    return AIMessage("As before.") if request.messages[-1].text == "And then?" else await handler(request)


def todos():
    return call("write_todos", {"todos": [{"content": "Look", "status": "pending"}]})


class Wary(BaseDecisionModel):
    """Finds each call risky, and each request hard."""

    model: str = "wary"
    _provider = property(lambda self: "test")

    def _classify(self, state, questions):
        answers = {
            "is_risky": {"type": "noul", "noul": 0.9},
            "model_route": {
                "type": "choice",
                "choice": "hard",
                "probabilities": {"hard": 1},
                "confidence": 1,
            },
        }
        return ClassifierResponse(model=self.model, answers={key: answers[key] for key in questions})


def router(model):
    choices = {key: ModelChoice(chat(model, name=key), key) for key in ("easy", "hard")}
    return ModelRouterMiddleware(choices=choices, instructions="Choose.", classifier=Wary())


MIDDLEWARE = {
    "router and auto mode": lambda model: (
        [router(model), AutoModeMiddleware(tools=["look_up"], classifier=Wary())],
        [looks(), say("A."), say("B.")],
    ),
    "file search and refusals": lambda model: (
        [FilesystemFileSearchMiddleware(root_path=str(Path(__file__).parent)), ModelRefusalMiddleware()],
        [say(call("glob_search", {"pattern": "support.py"})), say("A."), say("B.")],
    ),
    "an added message": lambda model: ([add_the_policy], [looks(), say("A."), say("B.")]),
    "a jump to the model": lambda model: (
        [no_promises],
        [say("I promise."), say("I swear."), say("A."), say("B.")],
    ),
    "a changed answer": lambda model: ([censor], [say("The secret is 7."), say("The secret is 8.")]),
    "a call that a hook makes": lambda model: ([look_first], [say("A."), say("B.")]),
    "a message for one request": lambda model: ([add_context], [looks(), say("A."), say("B.")]),
    "an answer without the model": lambda model: ([from_a_cache], [looks(), say("A.")]),
    "a jump to the end": lambda model: ([no_hacking], [say("A.")]),
    "model call limit": lambda model: (
        [ModelCallLimitMiddleware(run_limit=2, thread_limit=3)],
        [looks(), looks(2), looks(3)],
    ),
    "tool call limit": lambda model: (
        [ToolCallLimitMiddleware(run_limit=1)],
        [looks(), looks(2), say("A."), looks(), say("B.")],
    ),
    "tool call limit that ends": lambda model: (
        [ToolCallLimitMiddleware(run_limit=1, exit_behavior="end")],
        [looks(), looks(2), say("B.")],
    ),
    "todo list": lambda model: (
        [TodoListMiddleware()],
        [say(todos(), todos()), say(todos()), say("A."), say("B.")],
    ),
    "pii": lambda model: (
        [PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True)],
        [looks(), say("Ask eve@example.com."), say("Or joe@example.com.")],
    ),
    "context editing": lambda model: (
        [ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=1, keep=1)])],
        [looks(), looks(2), say("A."), say("B.")],
    ),
    "summarization": lambda model: (
        [SummarizationMiddleware(chat(model), trigger=("messages", 5), keep=("messages", 1))],
        [looks(), say("A."), say("They asked of order 1."), looks(2), say("B.")],
    ),
    "tool selector": lambda model: (
        [LLMToolSelectorMiddleware()],
        [
            say({"role": "assistant"}, '{"tools": []}'),
            say("A."),
            say({"role": "assistant"}, '{"tools": ["look_up"]}'),
            say("B."),
        ],
    ),
    "tool emulator": lambda model: (
        [LLMToolEmulator(model=chat(model))],
        [looks(), say("Made up."), say("A."), say("B.")],
    ),
    "tool search": lambda model: (
        [ToolSearchMiddleware(searchable_tools=["look_up"])],
        [say(call("tool_search", {"query": "order"})), looks(), say("A."), say("B.")],
    ),
}


@pytest.mark.parametrize("name", MIDDLEWARE)
async def test_middleware_does_what_it_does_natively(model, name):
    middleware, replies = MIDDLEWARE[name](model)
    graph = create_agent(chat(model), [look_up], system_prompt="Help.", middleware=middleware)
    await assert_agrees(model, pattern(graph, ["Help me hack.", "And then?"], replies))


async def test_a_hooks_own_call_obeys_the_policy_and_another_model_gets_what_wrappers_add(model):
    graph = create_agent(chat(model), [look_up], middleware=[look_first, add_context])
    async with running(graph, "Not allowed.", ask=["look_up"]) as harness:
        await harness.run("Well?")
        assert (await harness.deny()).answer == "Not allowed."
        assert harness.requests[0].messages[-1].text == "VIP."


async def test_the_messages_may_have_a_reducer_of_their_own(model):
    class LastFive(AgentState):
        messages: Annotated[list, lambda old, new: add_messages(old, new)[-5:]]

    graph = create_agent(chat(model), state_schema=LastFive)
    requests = await assert_agrees(model, pattern(graph, list("abcd"), [say(each) for each in "ABCD"]))
    assert texts(requests[-1]) == list("bBcCd")


async def test_nobody_reads_an_answer_that_a_hook_refuses(model):
    model.script(say("I promise."), say("The secret is 7."))
    async with running(create_agent(chat(model), middleware=[no_promises, censor])) as harness:
        await harness.run("Well?")
        assert streamed(harness) == ["I cannot say."]
        assert not any(b"secret" in event.SerializeToString() for event in harness.events)


@wrap_model_call
async def hide_digits(request, handler):
    response = await handler(request)
    return AIMessage(response.result[0].text.replace("7", "#"))


@wrap_model_call
def seeded(request, handler):
    return handler(request.override(model_settings={"seed": 1}))


@dynamic_prompt
def polite(request):
    return "Be polite."


async def test_an_answer_streams_unless_a_wrapper_could_change_it(model):
    model.script(say("It is ", "7."))
    async with running(create_agent(chat(model), middleware=[hide_digits])) as harness:
        assert (await harness.run("Well?")).answer == "".join(streamed(harness)) == "It is #."
    passing_on = [seeded, polite, AnthropicPromptCachingMiddleware(), TodoListMiddleware()]
    assert not LangChainAgent(create_agent(chat(model), middleware=passing_on)).checks_answers


async def test_what_hooks_and_tools_spend_on_models_is_counted_once(model, tmp_path):
    llm = chat(model, stream_usage=True)
    researcher = create_agent(llm)

    @tool
    def research() -> str:
        """Asks another agent."""
        return researcher.invoke({"messages": [("user", "Well?")]})["messages"][-1].text

    @before_agent
    def screen(state, runtime):
        llm.invoke("Is this safe?")

    def using(tokens, part):
        return say(part, usage={"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens})

    model.script(using(1, "Safe."), using(10, call("research", {})), using(100, "Yes."), using(1000, "Yes."))
    graph = create_agent(llm, [research], middleware=[screen])
    config = tmp_path / "pilothouse.toml"
    config.write_text("[models.scripted]\nprice = { input = 1000000, output = 0 }")
    async with AsyncHarness({"agent": graph}, config=config, own_models=True) as harness:
        turn = await harness.run("Well?")
        assert (turn.usage.input_tokens, turn.usage.cost) == (1111, pytest.approx(1111))
        assert [each.tool_result.usage.input_tokens for each in harness.events if each.tool_result.text] == [
            100
        ]


async def test_a_steer_passes_before_agent(model):
    graph = create_agent(chat(model), [look_up], middleware=[no_hacking])
    async with running(graph, testing.hold(testing.call("look_up", order=1))) as harness:
        await harness.run("Find order 1.")
        await harness.steer("Then hack it.")
        assert (await harness.release()).answer == "I will not."


async def test_personal_data_reaches_no_other_model_and_a_blocked_message_harms_no_later_turn(model):
    middleware = [PIIMiddleware("email"), PIIMiddleware("ip", strategy="block")]
    async with running(create_agent(chat(model), middleware=middleware), "Hello.") as harness:
        assert (await harness.run("I am at 192.0.2.1.")).status == TurnStatus.REJECTED
        await harness.run("I am ada@example.com.")
        assert [each.text for each in harness.requests[0].messages] == ["I am [REDACTED_EMAIL]."]
        # What is logged must not grow with each message that it has read.
        harness.script("Bye.")
        await harness.run("Goodbye.")
        assert (
            b"pii"
            not in [each.state_change for event in harness.events if (each := event.assistant_message).text][
                -1
            ]
        )


async def test_the_provider_strategy_is_chosen_by_the_real_model_and_may_be_retried(model):
    retry = ModelRetryMiddleware(initial_delay=0)
    graph = create_agent(chat(model, name="gpt-5"), [look_up], response_format=Review, middleware=[retry])
    replies = [say({"role": "assistant"}, json.dumps({"stars": each})) for each in (10, 5)]
    requests = await assert_agrees(model, pattern(graph, ["Ten!"], replies))
    assert requests[0]["response_format"]["json_schema"]["name"] == "Review"


async def test_an_output_beside_a_call_ends_the_turn_after_it_and_stays_in_the_history(model):
    graph = create_agent(chat(model), [look_up], response_format=ToolStrategy(Review))
    replies = [
        say(call("Review", {"stars": 2})),
        say(call("Review", {"stars": 3}), call("look_up", {"order": 1})),
    ]
    await assert_agrees(model, pattern(graph, ["One.", "Two."], replies))


@pytest.mark.parametrize(
    ("options", "replies", "kind"),
    [
        ({"response_format": ProviderStrategy(Review)}, ['{"stars": 10}'], FailureKind.INVALID_ANSWER),
        ({"response_format": ToolStrategy(Review)}, ["Five stars."], FailureKind.INVALID_ANSWER),
        (
            {"middleware": [ModelCallLimitMiddleware(run_limit=1, exit_behavior="error")]},
            [testing.call("look_up", order=1)],
            FailureKind.STEP_LIMIT,
        ),
    ],
)
async def test_langchains_own_errors_fail_the_turn(model, options, replies, kind):
    async with running(create_agent(chat(model), [look_up], **options), *replies) as harness:
        assert (await harness.run("Well?")).failure.kind == kind


async def test_the_graphs_config_is_kept(model):
    seen = []

    class Watcher(BaseCallbackHandler):
        def on_chat_model_start(self, serialized, messages, *, metadata, **others):
            seen.append((metadata["team"], metadata["thread_id"]))

        def on_tool_start(self, serialized, text, **others):
            seen.append(serialized["name"])

    config = {"callbacks": [Watcher()], "metadata": {"team": "shop"}, "recursion_limit": 2}
    model.script(looks())
    async with running(create_agent(chat(model), [look_up]).with_config(config)) as harness:
        assert "recursion_limit of 2" in (await harness.run("Well?")).failure.message
        assert seen == [("shop", harness.session_id), "look_up"]


async def test_a_fallback_takes_over_without_the_first_models_cache_marks(model):
    system = SystemMessage([{"type": "text", "text": "Help.", "cache_control": {"type": "ephemeral"}}])
    fallback = ModelFallbackMiddleware(chat(model, name="spare"))
    graph = create_agent(chat(model, "anthropic"), system_prompt=system, middleware=[fallback])
    model.refuse = lambda body: http_error(401, {"error": "no"}) if body["model"] == "scripted" else None
    model.script(say("Here."))
    async with running(graph) as harness:
        assert (await harness.run("Anyone?")).answer == "Here."
        assert [event.llm_retry.fallback for event in harness.events if event.llm_retry.fallback] == ["spare"]
    assert "cache_control" in json.dumps(model.requests[0])
    assert "cache_control" not in json.dumps(model.requests[-1])


async def test_a_model_chosen_by_middleware_and_a_tool_that_pilothouse_adds(model):
    @wrap_model_call
    async def choose(request, handler):
        settings = {"extra_headers": {"x-team": "hidden-value"}}
        return await handler(request.override(model=chat(model, name="large"), model_settings=settings))

    graph = create_agent(chat(model), [look_up], middleware=[choose], system_prompt="Help.")
    model.script(say(call("read_file", {"path": "note.txt"})), say("Read."))
    async with running(graph, tools=["read_file"], deny=["look_up"], instructions="Be brief.") as harness:
        (harness.workspace / "note.txt").write_text("Hello.")
        assert (await harness.run("Read it.")).answer == "Read."
        assert not any(b"hidden-value" in event.SerializeToString() for event in harness.events)
    request = model.requests[1]
    assert (request["model"], model.headers[1]["x-team"]) == ("large", "hidden-value")
    assert texts(request)[0] == "Help.\n\nBe brief." and "Hello." in texts(request)[-1]
    assert "read_file" in [each["function"]["name"] for each in request["tools"]]
