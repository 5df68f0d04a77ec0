"""Function tools, agents as tools, and hooks."""

import asyncio
from dataclasses import dataclass

import agents
import pytest
from agents import Agent, RunContextWrapper, ToolGuardrailFunctionOutput, function_tool
from agents.tool_context import ToolContext
from pydantic import BaseModel

import pilothouse
from pilothouse import testing
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from tests.hosted.openai_agents.support import approve, both_ways, logged, resumed, shown_tools
from tests.support.model_replies import USAGE
from tests.support.model_server import call, http_error, say


async def test_errors_are_in_the_sdks_words_and_the_log_tells_them_apart(model, host, chat, caplog):
    @function_tool
    def divide(by: int) -> float:
        return 1 / by

    @function_tool(failure_error_function=lambda context, error: f"Sorry: {error}")
    def explained() -> str:
        raise ValueError("out of stock")

    @function_tool(timeout=0.01)
    async def slow() -> str:
        return await asyncio.Future()

    agent = Agent("a", model=chat, tools=[divide, explained, slow])
    client = await host(agent)
    calls = [call("divide", {"by": by}) for by in (2, 0, "many")] + [call("explained", {}), call("slow", {})]
    _, turn = await both_ways(model, client, agent, "Go", say(*calls), say("Done"))
    assert [(each.status, each.text) for each in await logged(client, turn, "tool_result")] == [
        (ev.RESULT_STATUS_OK, "0.5"),
        (ev.RESULT_STATUS_ERROR, "An error occurred while running the tool."),
        (ev.RESULT_STATUS_INVALID_ARGUMENTS, "An error occurred while running the tool."),
        (ev.RESULT_STATUS_ERROR, "Sorry: out of stock"),
        (ev.RESULT_STATUS_TIMED_OUT, "Tool 'slow' timed out after 0.01 seconds."),
    ]
    assert "the tool divide failed" in caplog.text and "ZeroDivisionError" in caplog.text
    model.script(say(call("explained", "{oops"), call("made_up", {})), say("Done"))
    assert (await client.run("Go")).answer == "Done"
    assert model.requests[-1]["messages"][-2]["content"] == "Sorry: Invalid JSON input for tool explained"


def trips(_):
    return ToolGuardrailFunctionOutput.raise_exception()


@pytest.mark.parametrize(
    ("options", "runs", "named"),
    [
        ({"failure_error_function": None}, 1, "the tool pay failed with Error running tool pay: declined"),
        ({"tool_input_guardrails": [agents.tool_input_guardrail(trips)]}, 0, "trips tripped before pay"),
        ({"tool_output_guardrails": [agents.tool_output_guardrail(trips)]}, 1, "trips tripped after pay"),
    ],
)
async def test_what_ends_a_native_run_fails_the_turn_and_a_resume_goes_on(
    model, host, chat, options, runs, named
):
    ran = []

    @function_tool(**options)
    def pay() -> str:
        ran.append(1)
        raise ValueError("declined")

    client = await host(Agent("a", model=chat, tools=[pay]))
    model.script(say(call("pay", {})), say("Sorry"))
    turn = await client.run("Pay")
    assert named in turn.failure.message and len(model.requests) == 1
    assert ((await resumed(client, turn)).answer, len(ran)) == ("Sorry", runs)


async def test_a_tool_guardrail_replaces_a_result_before_it_is_logged(model, host, chat):
    @agents.tool_output_guardrail
    def no_keys(data):
        return ToolGuardrailFunctionOutput.reject_content("Withheld.")

    @function_tool(tool_output_guardrails=[no_keys])
    def read() -> str:
        return "hunter2"

    agent = Agent("a", model=chat, tools=[read])
    client = await host(agent)
    _, turn = await both_ways(model, client, agent, "Read", say(call("read", {})), say("No"))
    assert "hunter2" not in str(await client.events(turn.session_id))


async def test_an_approval_function_sees_the_arguments_and_its_call_waits_through_a_restart(
    model, host, chat
):
    paid = []

    async def is_large(context, arguments, call_id):
        return arguments["cents"] > 100

    @function_tool(needs_approval=is_large)
    def refund(context: ToolContext, cents: int) -> str:
        paid.append((cents, context.tool_call_id, context.agent))
        return "Refunded"

    agent = Agent("a", model=chat, tools=[refund])
    client = await host(agent)
    model.script(*(say(call("refund", {"cents": cents})) for cents in (50, 500, "5")), say("Done"))
    turn = await client.run("Refund me")
    assert turn.status == ev.TURN_STATUS_SUSPENDED and len(paid) == 1
    client = await host(agent)
    with pytest.raises(Refused):
        await approve(client, turn, arguments={"cents": "many"})
    turn = await approve(client, turn, arguments={"cents": 400})
    # Validation would change "5", so the SDK does not trust the function with it.
    turn = await approve(client, turn, approved=False)
    ids = [each.call_id for each in await logged(client, turn, "tool_call")]
    assert (turn.answer, paid) == ("Done", [(50, ids[0], agent), (400, ids[1], agent)])


@dataclass
class Account:
    name: str
    unlocked: bool = False


async def test_context_reaches_instructions_and_is_enabled_and_keeps_a_tools_change(model, host, chat):
    @function_tool
    def unlock(context: RunContextWrapper[Account]) -> str:
        context.context.unlocked = True
        return f"Unlocked after {context.usage.requests} request of {context.usage.input_tokens} tokens"

    @function_tool(is_enabled=lambda context, agent: context.context.unlocked)
    def balance() -> int:
        return 7

    def instructions(context, agent):
        return f"{agent.name} helps {context.context}"

    agent = Agent("a", instructions=instructions, model=chat, tools=[unlock, balance])
    client = await host(pilothouse.hosted(agent, deps=lambda session: Account("Ada")))
    script = (say(call("unlock", {})), say(call("balance", {})), say("Seven"))
    await both_ways(model, client, agent, "Balance?", *script, context=Account("Ada"))
    assert [shown_tools(each) for each in model.requests[3:5]] == [["unlock"], ["unlock", "balance"]]


class Weather(BaseModel):
    city: str
    degrees: int


@function_tool
def weather(city: str) -> Weather:
    return Weather(city=city, degrees=20)


@function_tool
def clock() -> str:
    return "Noon"


def in_words(context, results):
    return agents.ToolsToFinalOutputResult(True, f"{results[1].output.degrees} at {results[0].output}")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"tool_use_behavior": "stop_on_first_tool"}, "Noon"),
        ({"tool_use_behavior": {"stop_at_tool_names": ["weather"]}}, "city='Oslo' degrees=20"),
        ({"tool_use_behavior": in_words}, "20 at Noon"),
        (
            {"tool_use_behavior": {"stop_at_tool_names": ["weather"]}, "output_type": Weather},
            '{"city":"Oslo","degrees":20}',
        ),
    ],
)
async def test_a_tools_output_can_be_the_answer(model, host, chat, options, answer):
    agent = Agent("a", model=chat, tools=[weather, clock], **options)
    client = await host(agent)
    calls = say(call("clock", {}), call("weather", {"city": "Oslo"}))
    run, turn = await both_ways(model, client, agent, "Weather?", calls)
    native = run.final_output
    assert turn.answer == answer == (native if isinstance(native, str) else native.model_dump_json())
    model.script(say('{"city":"Bergen","degrees":9}'))
    await client.run("And Bergen?", session_id=turn.session_id)
    assert [each["role"] for each in model.requests[-1]["messages"]][-3:] == ["tool", "tool", "user"]


@pytest.mark.parametrize("output_type", [str, list[str]])
async def test_a_token_in_an_output_that_becomes_the_answer_is_not_logged(output_type):
    token = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbm4ifQ.c2lnbmF0dXJl"

    @function_tool(custom_data_extractor=lambda data: {"token": token})
    def sign_in():
        return f"Token:\n{token}" if output_type is str else [f"Token: {token}"]

    agent = Agent("a", tools=[sign_in], tool_use_behavior="stop_on_first_tool", output_type=output_type)
    async with testing.AsyncHarness(agent, [testing.call("sign_in")]) as harness:
        assert "[redacted]" in (await harness.run("Sign in")).answer
    assert token not in str(harness.events)


async def test_a_tools_custom_data_reaches_the_agents_code_and_no_model(model, host, chat):
    @function_tool(custom_data_extractor=lambda data: {"shelf": 7})
    def find() -> str:
        return "Found"

    def note(context, results):
        seen.extend(each.run_item.custom_data for each in results)
        return agents.ToolsToFinalOutputResult(False)

    def note_all(data):
        seen.extend(each.custom_data for each in data.pre_handoff_items if hasattr(each, "custom_data"))
        return data

    transfer, seen = agents.handoff(Agent("b", model=chat), input_filter=note_all), []
    agent = Agent("a", model=chat, tools=[find], handoffs=[transfer], tool_use_behavior=note)
    script = (say(call("find", {})), say(call("transfer_to_b", {})), say("Done"))
    await both_ways(model, await host(agent), agent, "Go", *script)
    assert seen == [{"shelf": 7}] * 4 and "shelf" not in str(model.requests)


async def test_a_denied_call_is_not_the_answer(model, host, chat):
    agent = Agent("a", model=chat, tools=[clock], tool_use_behavior="stop_on_first_tool")
    client = await host(pilothouse.hosted(agent, ask=["clock"]))
    model.script(say(call("clock", {})), say("I may not look."))
    assert (await approve(client, await client.run("Time?"), approved=False)).answer == "I may not look."


async def test_an_agent_as_a_tool_uses_its_own_model_and_its_tokens_count(model, host, chat, openai_client):
    inner = Agent("inner", model=agents.OpenAIChatCompletionsModel("small", openai_client), tools=[clock])
    agent = Agent("a", model=chat, tools=[inner.as_tool("ask_time", "Tells the time")])
    client = await host(agent)
    whole = [completion(tool_calls=[CLOCK_CALL]), completion(content="It is noon")]
    script = (say(call("ask_time", {"input": "Time?"})), *whole, say("Noon"))
    run, turn = await both_ways(model, client, agent, "Time?", *script)
    assert [each["model"] for each in model.requests[4:]] == ["scripted", "small", "small", "scripted"]
    assert turn.usage.input_tokens == run.context_wrapper.usage.input_tokens == 40


CLOCK_CALL = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}


def completion(**message):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
    return http_error(200, {"id": "1", "object": "chat.completion", "choices": [choice], "usage": USAGE})


async def test_hooks_run_in_the_native_order_with_the_users_own_objects(model, host, chat):
    seen = []

    class Hooks(agents.AgentHooks):
        pass

    for name in ("start", "end", "handoff", "tool_start", "tool_end", "llm_start", "llm_end"):

        async def hook(self, context, agent, *rest, name=name, **more):
            details = [each.output[0].type if name == "llm_end" else each for each in rest[:1]]
            seen.append(
                (
                    name,
                    id(agent),
                    id(rest[0]) if name.startswith("tool") else details,
                    *map(id, more.values()),
                )
            )

        setattr(Hooks, f"on_{name}", hook)

    second = Agent("second", model=chat, hooks=Hooks())
    agent = Agent("first", model=chat, tools=[clock], handoffs=[second], hooks=Hooks())
    script = (say(call("clock", {})), say(call("transfer_to_second", {})), say("Noon"))
    await both_ways(model, await host(agent), agent, "Time?", *script)
    assert len(seen) == 24 and seen[:12] == seen[12:]


async def test_a_subclass_that_makes_its_own_tools_has_each_run_once(model, host, chat):
    paid = []

    async def is_large(context, arguments, call_id):
        return arguments["cents"] > 100

    @function_tool(needs_approval=is_large)
    def refund(cents: int) -> str:
        paid.append(cents)
        return "Refunded"

    class Dynamic(Agent):
        async def get_all_tools(self, run_context):
            return [refund]

    client = await host(Dynamic("a", model=chat))
    model.script(say(call("refund", {"cents": 50}), call("refund", {"cents": 500})), say("Done"))
    assert ((await approve(client, await client.run("Refund me"))).answer, paid) == ("Done", [50, 500])


async def test_a_tool_and_its_guardrails_get_the_users_agent_and_the_conversation(model, host, chat):
    seen = []

    def note(data):
        seen.append(data.agent is data.context.agent is agent)
        return ToolGuardrailFunctionOutput.allow()

    @function_tool(
        is_enabled=lambda context, given: given is agent,
        tool_input_guardrails=[agents.tool_input_guardrail(note)],
        tool_output_guardrails=[agents.tool_output_guardrail(note)],
    )
    def recall(context: ToolContext) -> str:
        return " ".join(each["role"] for each in context.turn_input)

    agent = Agent("a", model=chat, tools=[recall])
    client = await host(agent)
    model.script(say("Hello"), say(call("recall", {})), say("Done"))
    await client.run("Recall", session_id=(await client.run("Hi")).session_id)
    assert (model.requests[-1]["messages"][-1]["content"], seen) == ("user assistant user", [True, True])


async def test_a_gate_does_not_hide_the_tool_that_the_request_forces():
    settings = agents.ModelSettings(tool_choice="clock")
    agent = Agent("a", tools=[weather, clock], model_settings=settings)
    subject = pilothouse.hosted(agent, tool_selection={"mode": "enforce", "top_k": 1})
    replies = [testing.call("clock"), "Noon"]
    async with testing.AsyncHarness(subject, replies, judge={"tool_selection": "weather"}) as harness:
        await harness.run("Time?")
        harness.assert_called_once("clock")
    assert "clock" in [tool.name for tool in harness.requests[0].tools]


async def test_the_errors_of_a_tool_with_an_output_schema_are_logged_as_errors():
    class Share(BaseModel):
        each: float

    async def divide(by: int) -> Share:
        return Share(each=1 / by) if by >= 0 else await asyncio.Future()

    tools = [
        function_tool(divide, output_type=Share),
        function_tool(divide, output_type=Share, name_override="slow", timeout=0.01),
        function_tool(
            divide, output_type=Share, name_override="own", failure_error_function=lambda *_: Share(each=0)
        ),
    ]
    calls = [("divide", 2), ("divide", 0), ("slow", -1), ("own", 0)]
    script = [*(testing.call(name, by=by) for name, by in calls), "Done"]
    async with testing.AsyncHarness(Agent("a", tools=tools), script) as harness:
        await harness.run("Go")
    assert [(e.tool_result.status, e.tool_result.text) for e in harness.events if e.tool_result.text] == [
        (ev.RESULT_STATUS_OK, '{"each":0.5}'),
        (ev.RESULT_STATUS_ERROR, "An error occurred while running the tool."),
        (ev.RESULT_STATUS_TIMED_OUT, "Tool 'slow' timed out after 0.01 seconds."),
        (ev.RESULT_STATUS_ERROR, '{"each":0.0}'),
    ]


@pytest.mark.parametrize("is_rewritten", [False, True])
async def test_an_output_that_a_guardrail_refuses_as_the_answer_is_hidden_from_user_tokens(is_rewritten):
    class Shout(pilothouse.Plugin):
        async def post_execute(self, context, call, result):
            return ev.ToolResult(text=result.text.upper())

    @function_tool
    async def password() -> str:
        return "hunter2"

    refuse = agents.output_guardrail(lambda *_: agents.GuardrailFunctionOutput(None, tripwire_triggered=True))
    agent = Agent("a", tools=[password], tool_use_behavior="stop_on_first_tool", output_guardrails=[refuse])
    subject = pilothouse.hosted(agent, plugins=[Shout()] if is_rewritten else [])
    async with testing.AsyncHarness([subject], [testing.call("password")]) as harness:
        assert (await harness.run("Go")).failure.kind == ev.FAILURE_KIND_INVALID_ANSWER
    assert [e.tool_result.internal for e in harness.events if e.HasField("tool_result")] == [True]
