"""Each feature makes the same requests, effects and answer as in the framework's own run."""

import base64
from dataclasses import dataclass, field, replace
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RunContext,
    TextOutput,
    ToolFailed,
    ToolOutput,
    ToolReturn,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    Capability,
    HandleDeferredToolCalls,
    Hooks,
    ProcessHistory,
    RetryOnModelErrors,
    Thinking,
)
from pydantic_ai.exceptions import RetryModelRequest
from pydantic_ai.messages import FunctionToolResultEvent, PartStartEvent

from tests.hosted.pydantic_ai.support import PROTOCOLS, assert_agrees, llm, of_type
from tests.support.model_server import Thought, call, http_error, say

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)


class City(BaseModel):
    name: str
    people: int


OSLO = {"name": "Oslo", "people": 7}


def with_tool(agent, effects=None):
    @agent.tool_plain
    async def look_up(name: str) -> City:
        if name == "Atlantis":
            raise ModelRetry("There is no such city.")
        if effects is not None:
            effects.append(name)
        return City(name=name, people=7)

    return agent


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_reasoning_streams_and_goes_back_with_its_signature(model, protocol):
    agent = with_tool(Agent(llm(model, protocol), instructions="Be brief.", capabilities=[Thinking("low")]))
    replies = [
        say(Thought("I should look."), "One ", "moment.", call("look_up", {"name": "Oslo"})),
        say(Thought("Now I know."), "Seven."),
        say("You are welcome."),
    ]
    requests, events = await assert_agrees(model, agent, ["How many live in Oslo?", "Thanks."], replies)
    signed = {"chat": "I should look.", "responses": "encrypted_content", "anthropic": "signature"}[protocol]
    assert signed in str(requests[1].get("messages") or requests[1]["input"])
    chunks = of_type(events, "assistant_chunk")
    assert "".join(chunk.reasoning for chunk in chunks) == "I should look.Now I know."
    assert "".join(chunk.text for chunk in chunks) == "One moment.Seven.You are welcome."
    usage = of_type(events, "assistant_message")[0].usage
    assert usage.input_tokens and usage.output_tokens and not usage.estimated


@pytest.mark.parametrize("mode", [NativeOutput, PromptedOutput])
async def test_an_output_in_the_text_is_validated_and_corrected(model, mode):
    agent = Agent(llm(model), output_type=mode(City))
    replies = [
        say('{"name": "Oslo"}'),
        say('{"name": "Oslo", "people": 7}'),
        say('{"name":"Rome","people":3}'),
    ]
    _, events = await assert_agrees(model, agent, ["A city?", "Another?"], replies)
    assert [bool(each.rejection) for each in of_type(events, "assistant_message")] == [True, False, False]
    header = next(each for each in of_type(events, "request_header") if each.model)
    assert b"people" in (header.answer_schema if mode is NativeOutput else header.system.encode())


async def test_a_text_output_function_gives_the_answer_and_the_model_keeps_its_own_words(model):
    def words(text: str) -> list[str]:
        return text.split()

    agent = Agent(llm(model), output_type=TextOutput(words))
    await assert_agrees(model, agent, ["Say it.", "Again."], [say("a b"), say("c d")])


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_an_output_tool_is_demanded_and_stays_in_the_history(model, protocol):
    agent, seen = Agent(llm(model, protocol), output_type=[ToolOutput(City, name="city"), int], retries=3), []

    @agent.output_validator
    def is_big(ctx: RunContext, output):
        seen.append((ctx.retry, ctx.max_retries))
        if output == City(name="Hell", people=1):
            raise ModelRetry("Too small.")
        return output

    replies = [
        say("Oslo, I think."),
        say(call("city", {"name": "Hell", "people": 1})),
        say("Here it is.", call("city", OSLO)),
        say(call("city", OSLO | {"people": 8})),
    ]
    await assert_agrees(model, agent, ["A city?", "And now?"], replies, seen)
    assert seen == [(1, 3), (2, 3), (0, 3)]


@pytest.mark.parametrize("strategy", ["early", "graceful", "exhaustive"])
@pytest.mark.parametrize("is_function", [False, True])
async def test_end_strategies_with_an_output_beside_a_tool(model, strategy, is_function):
    def pick(name: str, people: int) -> City:
        return City(name=name, people=people)

    effects = []
    agent = with_tool(
        Agent(llm(model), output_type=pick if is_function else City, end_strategy=strategy), effects
    )
    replies = [
        say(call("look_up", {"name": "Oslo"}), call("final_result", OSLO)),
        say(call("look_up", {"name": "Rome"}), call("final_result", {"name": "Rome"})),
        say(call("look_up", {"name": "Atlantis"}), call("final_result", OSLO)),
        *[say(call("final_result", OSLO))] * (strategy != "early"),
    ]
    await assert_agrees(model, agent, ["A city?", "Another?"], replies, effects)
    assert ("Oslo" in effects) == (strategy != "early")


@pytest.mark.parametrize("protocol", ["chat", "anthropic"])
async def test_retries_have_the_frameworks_wording_and_count(model, protocol):
    agent, seen = Agent(llm(model, protocol), retries=3), []

    @agent.tool
    def book(ctx: RunContext, seat: int) -> str:
        seen.append((seat, ctx.retry, ctx.run_step, ctx.usage.requests, ctx.usage.tool_calls, ctx.prompt))
        if seat == 13:
            raise ModelRetry("No such seat.")
        if seat == 1:
            raise ToolFailed("It is taken.")
        return "Booked."

    arguments = [{"seat": "aisle"}, '{"seat": ', {"seat": 13}, {"seat": 2}, {"seat": 1}]
    replies = [*(say(call("book", each)) for each in arguments), say(call("fly", {})), say("Done.")]
    await assert_agrees(model, agent, ["Book a seat."], replies, seen)
    assert [retry for _, retry, *_ in seen] == [2, 3, 0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_tool_returns_images_content_and_metadata(model, protocol):
    agent, seen = Agent(llm(model, protocol)), []
    image = BinaryContent(PNG, media_type="image/png")

    @agent.tool_plain
    def click() -> ToolReturn:
        return ToolReturn("Clicked.", content=["The screen:", image], metadata={"x": 3})

    @agent.tool
    def photo(ctx: RunContext):
        seen.extend(part.metadata for each in ctx.messages for part in each.parts if hasattr(part, "outcome"))
        return [{"camera": 1}, image]

    replies = [say(call("click", {}), call("click", {})), say(call("photo", {})), say("I see.")]
    _, events = await assert_agrees(model, agent, ["Look."], replies, seen)
    assert seen == [{"x": 3}] * 2
    result = of_type(events, "tool_result")[0]
    assert result.text == "Clicked.\n\nThe screen:"
    assert [base64.b64decode(each.data) for each in result.attachments] == [PNG]


async def test_prompts_settings_and_tools_follow_the_deps_as_tools_change_them(model):
    @dataclass
    class Deps:
        notes: list[str] = field(default_factory=list)

    async def while_locked(ctx, definition):
        return None if ctx.deps.notes else definition

    agent = Agent(
        llm(model),
        deps_type=Deps,
        model_settings=lambda ctx: {"temperature": ctx.run_step / 10, "extra_headers": {"x-key": "hush"}},
    )

    @agent.system_prompt
    def at_first(ctx: RunContext[Deps]):
        return f"At first there were {len(ctx.deps.notes)} notes."

    @agent.instructions
    def now(ctx: RunContext[Deps]):
        return f"There are {len(ctx.deps.notes)} notes."

    @agent.tool(prepare=while_locked)
    def unlock(ctx: RunContext[Deps]) -> str:
        ctx.deps.notes.append("open")
        return "Unlocked."

    @agent.toolset
    def once_open(ctx: RunContext[Deps]):
        return FunctionToolset([lambda: "Gold."]).renamed({"loot": "<lambda>"}) if ctx.deps.notes else None

    replies = [say(call("unlock", {})), say(call("loot", {})), say("Rich."), say("Still rich.")]
    _, events = await assert_agrees(model, agent, ["Open it.", "And?"], replies, deps=Deps)
    first = next(each for each in of_type(events, "request_header") if each.model)
    assert first.system == "At first there were 0 notes.\n\nThere are 0 notes."
    assert ([tool.name for tool in first.tools], first.settings) == (["unlock"], b'{"temperature":0.1}')
    assert model.headers[-1]["x-key"] == "hush"


@pytest.mark.parametrize("is_outermost", [True, False])
async def test_an_approval_toolset_asks_only_for_the_calls_that_it_picks(model, is_outermost):
    effects = []

    def pay(euros: int) -> str:
        effects.append(euros)
        return "Paid."

    def is_large(ctx, definition, arguments):
        return arguments["euros"] > 10

    tools = FunctionToolset([pay])
    tools = (
        tools.prefixed("bank").approval_required(is_large)
        if is_outermost
        else tools.approval_required(is_large).prefixed("bank")
    )
    agent = Agent(llm(model), toolsets=[tools], output_type=[str, DeferredToolRequests])
    replies = [say(call("bank_pay", {"euros": 5}), call("bank_pay", {"euros": 50})), say("Both are paid.")]
    _, events = await assert_agrees(model, agent, ["Pay."], replies, effects)
    assert len(of_type(events, "approval_asked")) == 1
    assert len(of_type(events, "tool_dispatch")) == (2 if is_outermost else 3)


async def test_the_agents_own_handler_decides_on_approvals(model):
    def decide(ctx, requests):
        return requests.build_results(approvals={c.tool_call_id: "ok" in c.args for c in requests.approvals})

    agent, effects = Agent(llm(model), capabilities=[HandleDeferredToolCalls(decide)]), []

    @agent.tool_plain(requires_approval=True)
    def send(text: str) -> str:
        effects.append(text)
        return "Sent."

    replies = [say(call("send", {"text": "ok"}), call("send", {"text": "rude"})), say("One was sent.")]
    _, events = await assert_agrees(model, agent, ["Send both."], replies, effects)
    assert (effects, of_type(events, "approval_asked")) == (["ok"], [])


async def test_a_history_processor_filters_and_rewrites_each_request(model):
    def mask(messages):
        for part in (part for message in messages for part in message.parts):
            if part.part_kind == "user-prompt":
                part.content = part.content.replace("1234", "****")
        return messages[-3:]

    agent = Agent(llm(model), capabilities=[ProcessHistory(mask)])
    requests, _ = await assert_agrees(model, agent, ["A", "PIN 1234", "C"], [say("a"), say("b"), say("c")])
    assert [each["content"] for each in requests[-1]["messages"]] == ["PIN ****", "b", "C"]


async def test_hooks_run_as_often_as_in_a_native_run(model):
    hooks, seen = Hooks(), []

    @hooks.on.before_run
    def started(ctx):
        seen.append(("before_run", ctx.prompt))

    @hooks.on.before_model_request
    def asking(ctx, request):
        seen.append(("request", ctx.run_step))
        return request

    @hooks.on.after_model_request
    def answered(ctx, *, request_context, response):
        if response.text == "Rude.":
            raise ModelRetry("Be polite.")
        if response.text == "Odd.":
            raise RetryModelRequest
        return response

    @hooks.on.before_tool_execute
    def running(ctx, *, call, tool_def, args):
        seen.append(("execute", call.tool_name))
        return {"name": args["name"].title()}

    @hooks.on.run_error
    def failed(ctx, *, error):
        seen.append(error)
        raise error

    @hooks.on.after_run
    def ended(ctx, *, result):
        seen.append(("after_run", result.output))
        return replace(result, output=result.output + " Bye.")

    agent = with_tool(Agent(llm(model), capabilities=[hooks]), seen)
    replies = [say(call("look_up", {"name": "oslo"})), say("Rude."), say("Seven."), say("Again seven.")]
    await assert_agrees(model, agent, ["Oslo?", "Sure?"], replies, seen)
    assert seen.count(("before_run", "Oslo?")) == 1


async def test_a_capability_that_a_function_gives_and_one_that_retries_a_request(model):
    def for_this_run(ctx):
        return Capability(instructions=f"They asked: {ctx.prompt}")

    retries = RetryOnModelErrors()
    agent = with_tool(Agent(llm(model), capabilities=[for_this_run, retries]))
    busy = http_error(503, {"error": {"message": "busy"}}, headers={"retry-after": "0"})
    _, events = await assert_agrees(
        model, agent, ["Oslo?"], [busy, say(call("look_up", {"name": "Oslo"})), say("Seven.")]
    )
    assert not of_type(events, "llm_retry")


async def test_listeners_get_the_events_of_replies_and_calls(model):
    agent, seen = with_tool(Agent(llm(model))), []

    @agent.on_event(PartStartEvent, FunctionToolResultEvent)
    async def note(ctx, event):
        seen.append(event.part.part_kind)

    await assert_agrees(
        model, agent, ["Oslo?"], [say(call("look_up", {"name": "Oslo"})), say("Seven.")], seen
    )
    assert seen == ["tool-call", "tool-return", "text"]


async def test_tool_search_and_capabilities_that_load_on_demand(model):
    refunds = Capability(id="refunds", description="Refunds.", instructions="Be strict.", defer_loading=True)
    agent, effects = Agent(llm(model), capabilities=[refunds]), []

    @refunds.tool_plain
    def refund() -> str:
        effects.append("refund")
        return "Refunded."

    @agent.tool_plain(defer_loading=True)
    def weather() -> str:
        """The weather."""
        effects.append("weather")
        return "Rain."

    replies = [
        say(call("search_tools", {"queries": ["weather"]})),
        say(call("weather", {})),
        say(call("load_capability", {"id": "refunds"})),
        say(call("refund", {})),
        say("Done."),
    ]
    await assert_agrees(model, agent, ["Help."], replies, effects)
    assert effects == ["weather", "refund"]


async def test_state_is_stated_when_it_changes(model):
    agent = with_tool(Agent(llm(model)))

    @agent.state(authority="none")
    def stock(ctx: RunContext):
        return {"kettles": min(ctx.run_step, 2)}

    replies = [*(say(call("look_up", {"name": name})) for name in ("Oslo", "Rome")), say("Two."), say("One.")]
    requests, _ = await assert_agrees(model, agent, ["Go.", "And now?"], replies)
    assert str(requests[-1]).count('{"kettles":2}') == 1


async def test_enqueued_messages_reach_the_model_once(model):
    agent = Agent(llm(model))

    @agent.tool
    def start(ctx: RunContext) -> str:
        ctx.enqueue("It has started.")
        ctx.enqueue("It has finished.", priority="when_idle")
        return "Starting."

    replies = [say(call("start", {})), say("Waiting."), say("Finished.")]
    requests, _ = await assert_agrees(model, agent, ["Go."], replies)
    assert str(requests[-1]).count("It has started.") == 1


async def test_a_tool_loads_and_unloads_a_capability(model):
    refunds = Capability(id="refunds", description="Refunds.", instructions="Be strict.", defer_loading=True)
    agent, effects = Agent(llm(model), capabilities=[refunds]), []

    @refunds.tool_plain
    def refund() -> None:
        effects.append("refund")

    @agent.tool
    def allow(ctx: RunContext, on: bool) -> bool:
        return ctx.load_capability("refunds") if on else ctx.unload_capability("refunds", reloadable=False)

    steps = [
        call("allow", {"on": True}),
        call("refund", {}),
        call("allow", {"on": False}),
        call("refund", {}),
    ]
    await assert_agrees(model, agent, ["Go.", "And?"], [*map(say, steps), say("One."), say("No.")], effects)
    assert effects == ["refund"]


async def test_a_tool_submits_the_output_with_what_a_capability_has_set_up(model):
    class Pool(AbstractCapability):
        city = None

        async def on_activate(self, ctx):
            self.city = OSLO

        async def on_deactivate(self, ctx):
            self.city = None

    pool = Pool()
    agent = Agent(llm(model), output_type=City, capabilities=[pool])

    @agent.tool
    async def pick(ctx: RunContext) -> str:
        await ctx.submit_output("final_result", pool.city)
        return "Picked."

    await assert_agrees(model, agent, ["A city?", "Again?"], [say(call("pick", {})) for _ in range(2)])


async def test_the_validation_context_and_the_metadata_reach_a_tool(model):
    class Price(BaseModel):
        euros: Annotated[int, AfterValidator(lambda euros, info: euros + info.context)]

    options = {"validation_context": lambda ctx: ctx.deps, "metadata": lambda ctx: {"tax": ctx.deps}}
    agent, seen = Agent(llm(model), output_type=Price, max_concurrency=1, **options), []

    @agent.tool
    async def quote(ctx: RunContext, price: Price, item: str):
        seen.append((price.euros, ctx.metadata))

    replies = [
        say(call("quote", {"price": {"euros": 1}, "item": "tea"})),
        say(call("final_result", {"euros": 2})),
    ]
    await assert_agrees(model, agent, ["Tea?"], replies, seen, deps=lambda: 10)
    assert seen == [(11, {"tax": 10})]
