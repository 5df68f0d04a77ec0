"""What Pilothouse adds to an agent of any framework, with its own client on a real connection."""

import asyncio
import json
import random
import sqlite3
from contextlib import closing

import pytest
from pydantic import BaseModel, Field

from pilothouse import Agent, Config, ModelConfig, Plugin, hosted, parse_answer, tool
from pilothouse._log.requests import model_requests
from pilothouse.config import Price
from pilothouse.testing import AsyncHarness
from pilothouse.types import ActionKind, FailureKind, ResultStatus, TurnStatus
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.api.end_user_view import EndUserView
from tests.hosted import shops
from tests.hosted.shops import INSTRUCTIONS, MODEL, Shop, make_deps
from tests.support.model_server import Gate, call, chunk, http_error, raw, say

USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
REFUND = call("refund", {"euros": 20})


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture(params=shops.FRAMEWORKS)
def agent(request, shop, model):
    return shops.FRAMEWORKS[request.param](shop, model.url)


@pytest.fixture
def start(agent):
    def start(*, own=None, models=None, judge=None, **keys):
        models = {MODEL: ModelConfig(model=MODEL, protocol="hosted", **(own or {})), **(models or {})}
        subject = [hosted(agent, deps=make_deps, **keys)]
        return AsyncHarness(subject, config=Config(models=models), own_models=True, judge=judge)

    return start


def logged(harness, kind):
    return [getattr(event, kind) for event in harness.events if event.HasField(kind)]


def tools_in(request):
    return [each["function"]["name"] for each in request.get("tools", ())]


def said_in(request, role):
    return [each["content"] for each in request["messages"] if each["role"] == role]


async def test_a_turn_is_streamed_priced_and_logged_as_it_was_sent(start, model, shop):
    model.script(say(REFUND, usage=USAGE), say("All ", "done.", usage=USAGE))

    async with start(own={"price": Price(input=1, output=10)}, instructions="Be brief.") as harness:
        turn = await harness.run("Refund me.", user="ann")

    assert (turn.answer, shop.refunds) == ("All done.", [("ann", 20)])
    assert "".join(each.text for each in logged(harness, "assistant_chunk")) == "All done."
    assert (turn.usage.input_tokens, turn.usage.cost) == (2000, pytest.approx(0.004))
    rebuilt = [each.request for each in model_requests(harness.events)]
    assert len(rebuilt) == len(model.requests) == 2
    for ours, sent in zip(rebuilt, model.requests, strict=True):
        assert [ours.system] == said_in(sent, "system") == [f"{INSTRUCTIONS}\n\nBe brief."]
        assert [(each.name, each.description) for each in ours.tools] == [
            (each["function"]["name"], each["function"]["description"]) for each in sent["tools"]
        ]


async def test_it_is_steered_interrupted_and_resumed_in_mid_answer(start, model):
    first, second = Gate(), Gate()
    model.script(say("One", first), say("Two", second), say("Three"))

    async with start() as harness:
        client, session = harness.client, await harness.new_session()
        turn_id = (await client.submit(session, "Count.")).turn_id
        await first.reached.wait()
        await client.steer(session, turn_id, "Go on.")
        first.open()
        await second.reached.wait()
        await client.interrupt(session, turn_id)
        await second.abandoned.wait()
        assert (await harness.wait()).status == TurnStatus.INTERRUPTED
        assert (await harness.resume()).answer == "Three"

    assert said_in(model.requests[-1], "user")[:2] == ["Count.", "Go on."]


async def test_a_budget_stops_it(start, model):
    model.script(say(call("lookup", {"order": "1"}), usage=USAGE))

    async with start(own={"price": Price(input=1, output=10)}, budget={"turn": {"cost": 0.001}}) as harness:
        turn = await harness.run("Look.")

    assert (turn.failure.kind, len(model.requests)) == (FailureKind.BUDGET, 1)


async def test_it_waits_out_an_outage_without_a_runner(start, model):
    model.script(http_error(429, {"error": {"message": "Slow down."}}, {"retry-after": "120"}), say("Back."))

    async with start() as harness:
        turn = await harness.run("Hello.")
        assert (turn.wait.failure.kind, list(turn.wait.models)) == (FailureKind.RATE_LIMIT, [MODEL])
        assert (await harness.advance(100)).answer == ""
        assert (await harness.advance(60)).answer == "Back."


async def test_a_stream_that_just_ends_is_no_answer_and_a_bad_key_is_named(start, model):
    model.script(raw(chunk({"role": "assistant", "content": "Half"})), http_error(401, {"error": "No."}))

    async with start() as harness:
        turn = await harness.run("Hello.")

    assert [each.failure.kind for each in logged(harness, "llm_retry")] == [FailureKind.TRUNCATED]
    assert turn.failure.kind == FailureKind.AUTH


async def test_a_model_of_the_config_takes_over_and_the_frameworks_own_comes_back(start, model, shop):
    model.script(http_error(500, "Down."), say(REFUND), say("Done."), say("Welcome."))
    backup = {"backup": ModelConfig(model="other", base_url=model.url)}

    async with start(own={"fallback": "backup", "retries": 0}, models=backup) as harness:
        assert (await harness.run("Refund me.")).answer == "Done."
        assert (await harness.run("Thanks.")).answer == "Welcome."

    assert [each["model"] for each in model.requests] == [MODEL, "other", "other", MODEL]
    assert (tools_in(model.requests[1]), len(shop.refunds)) == (["lookup", "refund"], 1)


@pytest.mark.parametrize("own", [{"context_window": 3000}, {}], ids=["known", "overflow"])
async def test_a_long_history_is_summarised_by_its_own_model_and_deps_outlast_that(start, model, own):
    model.window = 3000
    orders = iter(["first", *["long"] * 6, "last"])

    def answer(request):
        if not tools_in(request):
            return say("They looked at orders.")
        order = next(orders, None)
        return say(call("lookup", {"order": order})) if order else say("Done.")

    model.fallback = answer
    async with start(own=own, repeats={"enabled": False}) as harness:
        assert (await harness.run("Look.", user="ann")).answer == "Done."

    assert any(each.summary for each in logged(harness, "compaction_end"))
    assert bool(model.overflows) == (not own)
    assert "They looked at orders." in said_in(model.requests[-1], "user")[0]
    assert said_in(model.requests[-1], "tool")[-1].startswith("ann has looked at first and long")


async def test_policy_asks_edits_and_forbids(start, model, shop):
    model.script(say(call("lookup", {"order": "1"}), REFUND), say("Done."))

    async with start(ask=["refund"], deny=["lookup"]) as harness:
        await harness.run("Refund me.", user="ann")
        await harness.restart()
        with pytest.raises(Exception, match="do not fit refund"):
            await harness.approve(arguments={"euros": "many"})
        assert (await harness.approve(arguments={"euros": 5})).answer == "Done."

    assert shop.refunds == [("ann", 5)]
    assert logged(harness, "tool_result")[0].status == ResultStatus.FORBIDDEN


async def test_a_parked_call_runs_after_later_turns(start, model, shop):
    model.script(say(REFUND), say("It waits."), say("Hello."), say("Paid."))

    async with start(ask=["refund"], approvals="background") as harness:
        assert (await harness.run("Refund me.", user="ann")).answer == "It waits."
        assert (await harness.run("Hi.")).answer == "Hello."
        assert (await harness.approve()).answer == "Paid."

    assert shop.refunds == [("ann", 20)]


async def test_only_a_marked_tool_runs_again_by_itself(start, model, shop):
    model.script(say(call("lookup", {"order": "1"}), REFUND), say("Done."))

    async with start(idempotent=["look*"]) as harness:
        harness.crash_after_effect("lookup")
        harness.crash_after_effect("refund")
        await harness.run("Refund me.", user="ann")
        assert [(each.kind, each.tool) for each in await harness.pending()] == [
            (ActionKind.RECONCILE, "refund")
        ]
        assert (await harness.reconcile("Paid.")).answer == "Done."

    assert [each.runs for each in harness.calls] == [2, 1]
    assert said_in(model.requests[-1], "tool")[0] == "ann has looked at 1"


async def test_the_gates_hide_tools_route_and_guard(start, model, shop):
    model.script(say(call("search_tools", {"query": "pay"})), say(REFUND), say("Done."))
    models = {"small": ModelConfig(model="small", base_url=model.url, description="For easy requests.")}
    gates = {
        "router": {"mode": "enforce", "models": [MODEL, "small"]},
        "tool_selection": {"mode": "enforce", "top_k": 1},
        "guard": {"mode": "enforce", "tools": ["refund"]},
    }
    judge = {"router": "small", "tool_selection": "lookup", "guard": 0.5}

    async with start(own={"description": "For hard ones."}, models=models, judge=judge, **gates) as harness:
        await harness.run("Refund me.")
        assert not shop.refunds
        assert (await harness.approve()).answer == "Done."

    assert {each["model"] for each in model.requests} == {"small"}
    assert [tools_in(each) for each in model.requests[:2]] == [
        ["lookup", "search_tools"],
        ["lookup", "refund", "search_tools"],
    ]


async def test_plugins_and_added_tools_reach_its_own_model(start, model):
    class Censor(Plugin):
        async def request(self, context, plan):
            return type(plan)(plan.model, plan.system.upper(), ["lookup", "weather"], {"temperature": 0.5})

        async def post_execute(self, context, call, result):
            result.text = result.text.replace("ann", "somebody")
            return result

    @tool(read_only=True)
    def weather() -> str:
        """Tells the weather."""
        return "Rain."

    model.script(say(call("lookup", {"order": "1"}), call("weather", {}), REFUND), say("Done."))
    async with start(plugins=[Censor()], tools=[weather]) as harness:
        assert (await harness.run("Look.", user="ann")).answer == "Done."
        harness.assert_calls("lookup", "weather")

    last = model.requests[-1]
    assert (tools_in(last), last["temperature"]) == (["lookup", "weather"], 0.5)
    assert said_in(last, "system") == [INSTRUCTIONS.upper()]
    assert said_in(last, "tool")[:2] == ["somebody has looked at 1", "Rain."]


async def test_a_request_may_ask_for_a_typed_answer(start, model):
    class Total(BaseModel):
        euros: int

    model.script(say("Twenty."), say('```json\n{"euros": 20}\n```'))
    async with start() as harness:
        turn = await harness.run("How much?", answer_schema=Total)

    assert parse_answer(turn, Total) == Total(euros=20)
    assert '"euros"' in said_in(model.requests[0], "system")[0]
    assert "does not fit" in said_in(model.requests[1], "user")[-1]


async def test_it_is_a_subagent_with_its_own_tools_and_its_callers_user(agent, model, shop):
    lead = Agent(
        "lead", model=ModelConfig(model="lead", base_url=model.url), subagents=[hosted(agent, deps=make_deps)]
    )
    model.script(
        say(call("delegate", {"agent": "desk", "task": "Pay."})), say(REFUND), say("Paid."), say("OK.")
    )

    async with AsyncHarness(lead, own_models=True) as harness:
        assert (await harness.run("Refund me.", user="ann")).answer == "OK."

    assert shop.refunds == [("ann", 20)]


async def test_a_fork_keeps_what_tools_noted_in_the_deps(start, model):
    model.script(*(say(each) for order in "12" for each in (call("lookup", {"order": order}), "Seen.")))

    async with start() as harness:
        await harness.run("Look.", user="ann")
        harness.session_id = await harness.client.fork_session(harness.session_id)
        await harness.run("Again.")

    assert said_in(model.requests[-1], "tool")[-1] == "ann has looked at 1 and 2"
    assert json.loads(logged(harness, "tool_result")[-1].state_change)["deps.notes"]["value"] == ["1", "2"]


@pytest.mark.parametrize("new", [*shops.FRAMEWORKS, "own"])
async def test_a_waiting_call_runs_once_after_a_deploy_to_any_other_kind_of_agent(start, model, shop, new):
    model.script(say(call("lookup", {"order": "1"}), REFUND), say("Done."), say("Welcome."))

    def refund(euros: int) -> str:
        """Pays money back."""
        return shop.refund(shops.Deps("ann"), euros)

    if new == "own":
        deployed = Agent("desk", model=ModelConfig(model=MODEL, base_url=model.url), tools=[refund])
    else:
        deployed = hosted(shops.FRAMEWORKS[new](shop, model.url), deps=make_deps, ask=["refund"])
    async with start(ask=["refund"]) as harness:
        await harness.run("Refund me.", user="ann")
        await harness.restart([deployed])
        assert (await harness.approve()).answer == "Done."
        assert (await harness.run("Thanks.")).answer == "Welcome."

    assert shop.refunds == [("ann", 20)]
    assert said_in(model.requests[-1], "tool") == ["ann has looked at 1", "Refunded."]
    assert said_in(model.requests[-1], "user") == ["Refund me.", "Thanks."]


async def test_a_secret_in_a_changed_field_is_neither_logged_nor_replaced_unnoticed(agent, model):
    token = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbm4ifQ.c2lnbmF0dXJl"
    model.script(say(call("lookup", {"order": "1"})), say("Done."))
    subject = hosted(agent, deps=lambda context: shops.Deps(context.user, [token]))

    async with AsyncHarness([subject], own_models=True) as harness:
        await harness.run("Look.", user="ann")

    assert "its change to deps.notes holds a secret" in said_in(model.requests[-1], "tool")[0]
    assert token not in str(harness.events)


# The OpenAI Agents SDK refuses such an answer itself.
@pytest.mark.parametrize("agent", ["pydantic_ai", "langchain"], indirect=True)
async def test_calls_with_one_id_get_their_own(start, model, shop):
    twins = [
        {"index": n, "id": "same", "function": {"name": "refund", "arguments": f'{{"euros": {n}}}'}}
        for n in (0, 1)
    ]
    model.script(
        raw(chunk({"role": "assistant", "tool_calls": twins}), chunk({}, "tool_calls")), say("Done.")
    )

    async with start() as harness:
        assert (await harness.run("Refund me.", user="ann")).answer == "Done."

    assert shop.refunds == [("ann", 0), ("ann", 1)]
    assert len({each.provider_id for each in logged(harness, "tool_call")}) == 2


class Quote(BaseModel):
    euros: int = Field(lt=100)
    note: str


def quoting(framework, euros):
    quote = {"euros": euros, "note": "OK"}
    tool = {"pydantic_ai": "final_result", "langchain": "Quote"}.get(framework)
    return say(call(tool, quote) if tool else json.dumps(quote))


@pytest.mark.parametrize("framework", shops.FRAMEWORKS)
async def test_a_type_that_its_own_output_cannot_fit_is_refused_at_once(framework, shop, model):
    class Total(BaseModel):
        euros: int

    class Address(BaseModel):
        street: str = ""

    subject = hosted(shops.FRAMEWORKS[framework](shop, model.url, Quote), deps=make_deps)
    model.script(quoting(framework, 1), quoting(framework, 2))

    async with AsyncHarness([subject], own_models=True) as harness:
        for other in (Address, list[int]):
            assert (await harness.run("Where?", answer_schema=other)).status == TurnStatus.REJECTED
        assert "its own output type" in logged(harness, "turn_end")[-1].reason
        assert not model.requests
        for euros, kind in enumerate((Quote, Total), 1):
            assert parse_answer(await harness.run("How much?", answer_schema=kind), kind).euros == euros


@pytest.mark.parametrize("framework", ["pydantic_ai", "langchain"])
async def test_a_user_token_does_not_see_a_refused_answer_in_an_output_tools_call(framework, shop, model):
    subject = hosted(shops.FRAMEWORKS[framework](shop, model.url, Quote), deps=make_deps)
    model.script(say(REFUND), quoting(framework, 7_654_321), quoting(framework, 20))

    async with AsyncHarness([subject], own_models=True) as harness:
        assert parse_answer(await harness.run("How much?", user="ann"), Quote).euros == 20
    shown = api.ReadEventsResponse(events=harness.events)
    assert b"7654321" in shown.SerializeToString()
    EndUserView((), harness.session_id, "").restrict(shown)

    assert b"7654321" not in shown.SerializeToString()
    assert [bool(e.tool_call.arguments) for e in shown.events if e.HasField("tool_call")][:2] == [True, False]


async def test_async_tools_can_use_a_connection_that_a_sync_deps_function_opened(agent, model, shop):
    def connect():
        with closing(sqlite3.connect(":memory:")) as database:
            deps = shops.Deps("ann")
            deps.database = database
            yield deps

    shop.lookup = lambda deps, order: deps.database.execute("SELECT 'A kettle.'").fetchone()[0]
    model.script(say(call("lookup", {"order": "1"})), say("Done."))

    async with AsyncHarness([hosted(agent, deps=connect)], own_models=True) as harness:
        assert (await harness.run("Look.")).answer == "Done."

    assert said_in(model.requests[-1], "tool") == ["A kettle."]


@pytest.mark.parametrize("framework", shops.FRAMEWORKS)
async def test_only_a_tool_that_its_framework_may_ask_about_is_listed_so(framework, shop, model):
    subject = hosted(shops.FRAMEWORKS[framework](shop, model.url, asks=True), deps=make_deps)

    async with AsyncHarness([subject], own_models=True) as harness:
        listed = (await harness.client.agent_tools()).tools

    assert {each.schema.name: [*each.hooks] for each in listed} == {"lookup": [], "refund": ["ask_if"]}


async def test_an_interrupt_inside_a_tool_stops_it_and_repeats_nothing(start, model, shop):
    began, stopped = asyncio.Event(), asyncio.Event()

    async def pay(deps, euros):
        shop.refund(deps, euros)
        began.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    shop.pay = pay
    model.script(say(call("lookup", {"order": "1"}), REFUND), say(call("lookup", {"order": "2"})), say("OK."))

    async with start() as harness:
        client, session = harness.client, await harness.new_session(user="ann")
        turn_id = (await client.submit(session, "Refund me.")).turn_id
        await began.wait()
        await client.steer(session, turn_id, "Look again.")
        await client.interrupt(session, turn_id)
        await stopped.wait()
        assert (await harness.wait()).status == TurnStatus.INTERRUPTED
        assert (await harness.resume()).answer == "OK."

    assert (shop.refunds, said_in(model.requests[-1], "user")[-1]) == ([("ann", 20)], "Look again.")
    assert said_in(model.requests[-1], "tool")[::2] == ["ann has looked at 1", "ann has looked at 1 and 2"]


@pytest.mark.slow
@pytest.mark.parametrize("approvals", ["hold", "background"])
async def test_a_session_goes_on_after_any_mix_of_cancels_answers_and_summaries(
    start, model, shop, approvals
):
    draw, approved = random.Random(1), 0

    def answer(body):
        if "tools" not in body or draw.random() < 0.35:
            return say("Fine. " * 30)
        calls = [call("refund", {"euros": len(model.requests)}), call("lookup", {"order": "1"})]
        return say(*draw.sample(calls, draw.randint(1, 2)))

    model.fallback = answer
    async with start(ask=["refund"], approvals=approvals) as harness:
        turn = await harness.run("Help.")
        for _ in range(40):
            choices = ["cancel"] if turn.status == TurnStatus.SUSPENDED else ["run", "run", "compact"]
            choices += ["approve", "deny"] * bool(await harness.pending())
            match action := draw.choice(choices):
                case "compact":
                    await harness.client.compact(harness.session_id)
                    turn = await harness.wait()
                case "run":
                    turn = await harness.run("And now?")
                case _:
                    approved += action == "approve"
                    turn = await getattr(harness, action)()
            assert turn.status != TurnStatus.FAILED, turn.failure

    assert 0 < len(shop.refunds) == len(set(shop.refunds)) <= approved
