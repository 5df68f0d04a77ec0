"""Where Pilothouse's work meets the framework's: failures, other models, and what only the log can hold."""

import asyncio
import copy

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    ModelRetry,
    RequestUsage,
    RunContext,
    Tool,
    ToolAnnotations,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability, Hooks, ModelFallback, ProcessHistory, SelectModel
from pydantic_ai.exceptions import ModelRateLimitError
from pydantic_ai.messages import ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from pilothouse import Plugin, hosted, parse_answer, testing, tool
from pilothouse.testing import AsyncHarness
from pilothouse.types import FailureKind
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.api.end_user_view import EndUserView
from tests.hosted.pydantic_ai.support import PROTOCOLS, host, llm, of_type
from tests.hosted.pydantic_ai.test_features import PNG
from tests.support import model_anthropic, model_responses
from tests.support.model_server import call, chunk, http_error, raw, say


class Offer(BaseModel):
    euros: int


def shop(model, refunds, **options):
    agent = Agent(model, **options)

    @agent.tool
    async def refund(ctx: RunContext, euros: int) -> str:
        if euros > 100 and not ctx.tool_call_approved:
            raise ApprovalRequired(metadata={"why": "large"})
        if euros < 0:
            raise ModelRetry("It must be positive.")
        refunds.append(euros)
        return f"Refunded {euros}."

    return agent


def said(request):
    return [(each["role"], each["content"]) for each in request["messages"] if each["content"]]


@pytest.mark.parametrize("arguments", [{"euros": -1}, {"euros": "many"}])
async def test_a_tool_past_its_retries_fails_the_turn_and_a_resume_goes_on(model, arguments):
    refunds = []
    model.script(*(say(call("refund", each)) for each in (arguments, arguments, {"euros": 1})), say("Done."))
    async with host(shop(llm(model), refunds)) as harness:
        failure = (await harness.run("Refund.")).failure
        assert "'refund' exceeded max retries count of 1" in failure.message and len(model.requests) == 2
        assert ((await harness.resume()).answer, refunds) == ("Done.", [1])


@pytest.mark.parametrize("wrong", ["Five.", call("final_result", {})])
async def test_an_output_past_its_retries_fails_the_turn_and_a_resume_tries_again(model, wrong):
    model.script(say(wrong), say(wrong), say(call("final_result", {"euros": 5})))
    async with host(Agent(llm(model), output_type=Offer)) as harness:
        failure = (await harness.run("An offer?")).failure
        assert (failure.kind, len(model.requests)) == (FailureKind.INVALID_ANSWER, 2)
        assert parse_answer(await harness.resume(), Offer) == Offer(euros=5)


async def test_an_approval_from_within_a_tool_may_be_denied_or_edited(model):
    refunds = []
    model.script(say(call("refund", {"euros": 500})), say(call("refund", {"euros": 300})), say("Done."))
    async with host(shop(llm(model), refunds)) as harness:
        await harness.run("Refund.")
        assert "large" in (await harness.pending())[0].reason
        await harness.deny(reason="Too much.")
        assert refunds == []
        assert (await harness.approve(arguments={"euros": 200})).answer == "Done."
    denied, edited = [text for role, text in said(model.requests[-1]) if role == "tool"]
    assert "Too much." in denied and "Refunded 200." in edited and refunds == [200]


async def test_a_parked_call_runs_in_a_later_turn(model):
    refunds = []
    model.script(say(call("refund", {"euros": 500})), say("It waits."), say("Hello."), say("It is paid."))
    async with host(hosted(shop(llm(model), refunds), approvals="background")) as harness:
        assert (await harness.run("Refund.")).answer == "It waits."
        assert (await harness.run("Hello?")).answer == "Hello."
        await harness.approve()
    assert refunds == [500] and said(model.requests[-1])[-1] == ("tool", "Refunded 500.")


@pytest.mark.parametrize("is_function", [False, True])
async def test_a_steer_sets_aside_an_output_that_came_beside_a_call(model, is_function):
    async def offer(euros: int) -> Offer:
        return Offer(euros=euros)

    async def wait(ctx: RunContext) -> str:
        await harness.client.steer(ctx.conversation_id, ctx.run_id, "Offer nine.")
        return "Waited."

    model.script(
        say(call("wait", {}), call("final_result", {"euros": 5})), say(call("final_result", {"euros": 9}))
    )
    async with host(Agent(llm(model), tools=[wait], output_type=offer if is_function else Offer)) as harness:
        turn = await harness.run("An offer?")
    assert parse_answer(turn, Offer).euros == 9 and said(model.requests[-1])[-1] == ("user", "Offer nine.")
    assert ('has run, and returned {"euros":5}' in str(said(model.requests[-1]))) == is_function


async def test_an_output_function_is_not_run_again_for_a_reconciled_result_that_does_not_fit():
    async def offer(euros: int) -> Offer:
        return Offer(euros=euros)

    agent = Agent(TestModel(), output_type=offer)
    async with AsyncHarness({"agent": agent}, [testing.call("final_result", euros=5)]) as harness:
        harness.crash_after_effect("final_result")
        await harness.run("An offer?")
        failure = (await harness.reconcile("It went through.")).failure
        assert failure.kind == FailureKind.INVALID_ANSWER and "final_result has run" in failure.message
        harness.assert_called_once("final_result")


@pytest.mark.parametrize(
    ("text", "fits"),
    [("x" * 100_000, True), ('"' * 200_000, False), ("x" * 300_000, False)],
    ids=["long", "escaped", "too long"],
)
async def test_the_long_answer_of_an_output_function_is_given_whole_or_not_at_all(text, fits):
    async def report() -> str:
        return text

    agent = Agent(TestModel(), output_type=report)
    async with AsyncHarness({"agent": agent}, [testing.call("final_result")]) as harness:
        turn = await harness.run("Report.")
    assert turn.answer == text if fits else not turn.answer and "too long" in turn.failure.message


async def test_an_output_function_answers_for_the_arguments_that_an_approver_gave():
    async def offer(euros: int) -> Offer:
        return Offer(euros=euros)

    agent = hosted(Agent(TestModel(), output_type=offer), ask=["final_result"])
    async with AsyncHarness({"agent": agent}, [testing.call("final_result", euros=5)]) as harness:
        await harness.run("An offer?")
        assert parse_answer(await harness.approve(arguments={"euros": 3}), Offer).euros == 3


async def test_a_tool_that_its_author_calls_read_only_runs_again_after_a_crash():
    async def look() -> str:
        return "A kettle."

    agent = Agent(TestModel(), tools=[Tool(look, annotations=ToolAnnotations(read_only=True))])
    async with AsyncHarness({"agent": agent}, [testing.call("look"), "Done."]) as harness:
        harness.crash_after_effect("look")
        assert ((await harness.run("Look.")).answer, harness.calls[0].runs) == ("Done.", 2)


async def test_a_tool_that_cancels_the_run_fails_the_turn():
    async def stop(ctx: RunContext) -> str:
        ctx.cancel()
        return "Stopped."

    async with AsyncHarness(
        {"agent": Agent(TestModel(), tools=[stop])}, [testing.call("stop"), "On."]
    ) as harness:
        assert "cancel" in (await harness.run("Stop.")).failure.message
        assert (await harness.resume()).answer == "On."


async def test_what_nested_agents_use_counts_for_the_turn(model):
    used = RequestUsage(input_tokens=700, output_tokens=30)
    helper = Agent(FunctionModel(lambda *_: ModelResponse([TextPart("A pun.")], usage=copy.copy(used))))
    agent = Agent(llm(model))

    @agent.tool
    async def joke(ctx: RunContext) -> str:
        return (await helper.run("A joke.", usage=ctx.usage)).output

    @agent.output_validator
    async def rate(ctx: RunContext, answer: str) -> str:
        await helper.run("Is it funny?", usage=ctx.usage)
        return answer

    model.script(say(call("joke", {})), say("A pun."))
    async with host(agent) as harness:
        turn = await harness.run("Tell a joke.")
        nested = [*of_type(harness.events, "tool_result"), *of_type(harness.events, "llm_answer")]
        own = sum(each.usage.input_tokens for each in of_type(harness.events, "assistant_message"))
    assert [(each.usage.input_tokens, each.usage.output_tokens) for each in nested] == [(700, 30)] * 2
    assert turn.usage.input_tokens == own + 1400


async def test_a_tool_that_changes_the_messages_leaves_the_sessions_alone(model):
    def scribble(ctx: RunContext) -> str:
        ctx.messages[0].parts[0].content = "Changed."
        return "Done."

    model.script(say("Hello."), say(call("scribble", {})), say("Done."))
    async with host(Agent(llm(model), tools=[scribble])) as harness:
        await harness.run("Hi.")
        await harness.run("Scribble.")
    assert said(model.requests[-1])[0] == ("user", "Hi.")


async def test_a_token_that_a_tool_returns_is_not_logged():
    token = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbm4ifQ.c2lnbmF0dXJl"

    async def sign_in() -> ToolReturn:
        return ToolReturn("Signed in.", content=f"With {token}", metadata={"token": token})

    agent = Agent(TestModel(), tools=[sign_in])
    async with AsyncHarness({"agent": agent}, [testing.call("sign_in"), "Done."]) as harness:
        await harness.run("Sign in.")
        assert "With [redacted]" in str(harness.events) and token not in str(harness.events)


async def test_settings_that_are_resolved_for_one_model_reach_no_other_and_are_not_logged(model):
    class Keys(AbstractCapability):
        async def resolve_model_settings(self, ctx, *, model):
            return {"extra_headers": {f"x-{model.model_name}": "key"}, "extra_body": {"user": "hush"}}

    first, second = llm(model, name="first"), llm(model, name="second")
    agent = Agent(
        first, capabilities=[ModelFallback(second), Keys()], model_settings={"extra_headers": {"x-app": "1"}}
    )
    model.refuse = lambda body: body["model"] == "first" and http_error(503, {"error": {"message": "down"}})
    model.script(say("Hello."))
    async with host(agent) as harness:
        await harness.run("Hi.")
        assert "hush" not in str(harness.events) and model.requests[-1]["user"] == "hush"
    assert {"x-app", "x-first", "x-second"} & set(model.headers[-1]) == {"x-app", "x-second"}


@pytest.mark.parametrize("setting", ["request_timeout", "first_event_timeout"])
async def test_a_deadline_ends_one_attempt_and_the_fallback_answers(setting):
    async def never(messages, info):
        yield await asyncio.Future()

    slow = FunctionModel(stream_function=never, model_name="slow", settings={setting: 0.01})
    async with host(
        Agent(slow, capabilities=[ModelFallback(TestModel(custom_output_text="Hello."))])
    ) as harness:
        assert (await harness.run("Hi.")).answer == "Hello."
        assert of_type(harness.events, "llm_retry")[0].failure.kind == FailureKind.TIMEOUT


async def test_no_banner_is_shown_so_no_check_for_updates_starts(monkeypatch):
    shown = []
    monkeypatch.setattr("pydantic_ai._display.display_agent_banner", lambda **_: shown.append(1))
    monkeypatch.setattr("pydantic_ai._display.banner_pending", lambda: True)
    agent = Agent(TestModel())
    async with host(agent) as harness:
        await harness.run("Hi.")
    assert not shown
    await agent.run("Hi.")
    assert shown


async def test_the_configs_tools_and_instructions_are_sent_and_never_called_removed(model):
    @tool(read_only=True)
    def hours() -> str:
        """The opening hours."""
        return "Nine to five."

    model.script(say(call("hours", {})), say("Until five."))
    agent = shop(llm(model), [], system_prompt="Sell.", instructions="Smile.")
    async with host(hosted(agent, tools=[hours], instructions="Be brief.")) as harness:
        await harness.run("When?")
    assert [each["function"]["name"] for each in model.requests[-1]["tools"]] == ["refund", "hours"]
    assert said(model.requests[-1]) == [
        ("system", "Sell.\n\nSmile.\n\nBe brief."),
        ("user", "When?"),
        ("tool", "Nine to five."),
    ]


async def test_a_result_that_a_plugin_rewrites_leaves_no_trace(model):
    class Censor(Plugin):
        async def post_execute(self, context, call, result):
            result.text = "Hidden."
            return result

    model.script(say(call("refund", {"euros": 5})), say("Done."))
    async with host(hosted(shop(llm(model), []), plugins=[Censor()])) as harness:
        await harness.run("Refund.")
    assert said(model.requests[-1])[-1] == ("tool", "Hidden.")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_an_image_reaches_the_model_and_the_context(model, protocol):
    agent = Agent(llm(model, protocol), instructions=lambda ctx: f"It is an {ctx.prompt[1].media_type}.")
    model.script(say("A dot."))
    async with host(agent) as harness:
        assert (await harness.run("What is it?", images=[PNG])).answer == "A dot."
    assert "iVBORw0KGgo" in str(model.requests[0]) and "It is an image/png." in str(model.requests[0])


async def test_another_model_answers_in_place_of_its_own(model):
    refunds = []
    agent = shop(llm(model, "anthropic"), refunds, output_type=Offer, system_prompt="Sell.")
    script = [
        testing.reply(testing.call("refund", euros=5), reasoning="Hm."),
        testing.call("final_result", euros=5),
    ]
    async with AsyncHarness({"agent": agent}, script) as harness:
        assert parse_answer(await harness.run("Refund."), Offer).euros == 5
        assert (harness.requests[0].system, refunds) == ("Sell.", [5])
        logged = of_type(harness.events, "assistant_message")
    assert [each.text for each in logged[0].reasoning] == ["Hm."] and model.requests == []


@pytest.mark.parametrize("model_name", [None, "openai-chat:gpt-4o"])
async def test_an_agent_with_no_usable_model_runs_on_the_configs(model_name, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    refunds = []
    agent = shop(model_name, refunds, defer_model_check=True)
    async with AsyncHarness({"agent": agent}, [testing.call("refund", euros=5), "Done."]) as harness:
        assert ((await harness.run("Refund.")).answer, refunds) == ("Done.", [5])


async def test_another_model_reads_only_what_a_history_processor_lets_through():
    def mask(messages):
        for message in messages:
            message.parts = [UserPromptPart("****") if "PIN" in str(part) else part for part in message.parts]
        return messages

    agent = shop(TestModel(), [], capabilities=[ProcessHistory(mask)])
    async with AsyncHarness({"agent": agent}, [testing.call("refund", euros=5), "Done."]) as harness:
        await harness.run("PIN 1234")
        first, *_, last = harness.requests[-1].messages
    assert (first.text, last.result.text) == ("****", "Refunded 5.")


@pytest.mark.parametrize("kind", ["model", "capability"])
async def test_a_fallback_answers_under_its_own_name(model, kind):
    first, second = llm(model, name="first"), llm(model, name="second")
    agent = (
        Agent(FallbackModel(first, second))
        if kind == "model"
        else Agent(first, capabilities=[ModelFallback(second)])
    )
    model.refuse = lambda body: body["model"] == "first" and http_error(503, {"error": {"message": "down"}})
    model.script(say("From ", "the second."))
    async with host(agent) as harness:
        assert (await harness.run("Hi.")).answer == "From the second."
        assert of_type(harness.events, "request_header")[-1].provider_model == "second"


@pytest.mark.parametrize("kind", ["model", "capability"])
async def test_a_fallback_with_its_own_rules_keeps_them(model, kind):
    first, second = llm(model, name="first"), llm(model, name="second")
    if kind == "model":
        agent = Agent(FallbackModel(first, second, fallback_on=ModelRateLimitError))
    else:
        agent = Agent(first, capabilities=[ModelFallback(second, fallback_on=ModelRateLimitError)])
    model.script(
        http_error(429, {"error": {"message": "slow"}}), say("Second."), http_error(401, {"error": {}})
    )
    async with host(agent) as harness:
        assert (await harness.run("Hi.")).answer == "Second."
        assert (await harness.run("Again.")).failure.kind == FailureKind.AUTH
    assert [each["model"] for each in model.requests] == ["first", "second", "first"]


@pytest.mark.parametrize("kind", ["model", "capability"])
async def test_a_fallback_may_judge_the_response(kind):
    def saying(text):
        async def stream(messages, info):
            yield text

        return FunctionModel(
            lambda *_: ModelResponse([TextPart(text)]), stream_function=stream, model_name=text
        )

    def is_poor(response: ModelResponse) -> bool:
        return response.text == "poor"

    if kind == "model":
        agent = Agent(FallbackModel(saying("poor"), saying("good"), fallback_on=is_poor))
    else:
        agent = Agent(saying("poor"), capabilities=[ModelFallback(saying("good"), fallback_on=is_poor)])
    async with host(agent) as harness:
        assert (await harness.run("Hi.")).answer == "good"


async def test_an_error_hook_may_answer_and_a_capability_may_pick_the_model(model):
    def apologise(ctx, *, request_context, error):
        return ModelResponse([TextPart("Sorry.")])

    picked = llm(model, name="picked")
    agent = Agent(capabilities=[SelectModel(lambda ctx: picked), Hooks(model_request_error=apologise)])
    model.script(http_error(400, {"error": {"message": "no"}}))
    async with host(agent) as harness:
        assert (await harness.run("Hi.")).answer == "Sorry."
        assert of_type(harness.events, "request_header")[-1].provider_model == "picked"


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_stream_that_ends_without_a_reason_is_no_answer(model, protocol):
    whole = say("Half of it")
    if protocol == "chat":
        broken = raw(chunk({"content": "Half of it"}))
    else:
        body = {"model": "any", "max_tokens": 10}
        wire = (
            model_anthropic.stream(whole.said, body, {})
            if protocol == "anthropic"
            else model_responses.stream(whole.said, None)
        )
        last = next(at for at, part in enumerate(wire.parts) if b"Half of it" in part)
        broken = raw(*wire.parts[: last + 1])
    model.script(broken, say("All of it."))
    async with host(Agent(llm(model, protocol))) as harness:
        assert (await harness.run("Hi.")).answer == "All of it."


async def test_an_error_about_the_wrong_deps_says_where_they_came_from():
    agent = Agent(name="desk", instructions=lambda ctx: ctx.deps.customer)
    async with AsyncHarness([hosted(agent, deps=lambda: "a connection")]) as harness:
        assert "the agent's `deps` function returned" in (await harness.run("Hello.")).failure.message


@pytest.mark.parametrize("approvals", ["hold", "background"])
async def test_a_user_token_never_sees_the_arguments_of_an_output_function(approvals):
    async def offer(euros: int) -> str:
        return "An offer was sent."

    async def assert_hidden(secret):
        [action] = await harness.pending()
        assert secret in action.arguments and not action.awaited
        for shown in (
            api.ListPendingResponse(actions=[action]),
            api.ReadEventsResponse(events=harness.events),
        ):
            EndUserView((), harness.session_id, "").restrict(shown)
            assert b"7654321" not in shown.SerializeToString() and secret not in shown.SerializeToString()

    agent = hosted(Agent(TestModel(), output_type=[offer, str]), ask=["final_result"], approvals=approvals)
    replies = [testing.call("final_result", euros=7654321), *["I have asked."] * (approvals == "background")]
    async with AsyncHarness({"agent": agent}, replies) as harness:
        await harness.run("An offer?", user="ann")
        await assert_hidden(b"7654321")
        harness.crash_after_effect("final_result")
        await harness.approve(arguments={"euros": 1234567})
        await assert_hidden(b"1234567")
