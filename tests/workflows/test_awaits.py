"""What each of a flow's awaits gives, and what it raises."""

import datetime
import json
import re
from dataclasses import dataclass

import pytest
from pydantic import AliasChoices, BaseModel, Field, SecretStr, create_model

from pilothouse import (
    Agent,
    CallFailed,
    ConfigError,
    Plugin,
    Refused,
    ToolError,
    hosted,
    keep_secret,
    parse_answer,
    tool,
    workflow,
)
from pilothouse.testing import AsyncHarness, call
from pilothouse.tools import Attachment, ToolOutput
from pilothouse.types import ActionKind, FailureKind, ResultStatus, TurnStatus
from pilothouse.v1.events_pb2 import ToolResult
from tests.hosted.shops import FRAMEWORKS, Shop, make_deps
from tests.support.model_server import call as model_call
from tests.support.model_server import say
from tests.workflows.invoices import Invoice, extractor, ingest, load

TOTAL = '{"total": 30}'


async def test_a_workflow_asks_judges_waits_sleeps_and_calls_with_no_runner_held_between():
    async with AsyncHarness([ingest, extractor], [TOTAL], judge={"odd": 0.9}) as h:
        turn = await h.run("Invoice 7: 30 euros")
        [question] = await h.pending()
        assert (turn.status, turn.run_id) == (TurnStatus.SUSPENDED, "")
        assert (question.kind, question.summary) == (ActionKind.EXTERNAL, "Is this invoice right?")
        assert json.loads(h.requests[0].answer_schema) == Invoice.model_json_schema()

        turn = await h.respond("yes")
        wake_time = (await h.client.get_session(h.session_id)).wake_time.ToDatetime(datetime.UTC)
        assert (turn.status, turn.run_id) == (TurnStatus.RUNNING, "")
        assert 59.9 < (wake_time - h.now).total_seconds() <= 60
        events = len(h.events)
        await h.advance(59)
        assert len(h.events) == events

        await h.advance(1)
        h.assert_not_called("load")
        assert (await h.approve("load")).answer == "Loaded 30."


@dataclass
class Receipt:
    day: datetime.date


async def test_a_call_gives_what_the_tool_returned_in_its_own_type():
    def returning(name, value, annotation=None):
        async def function():
            return value

        function.__annotations__ = {"return": annotation} if annotation else {}
        return tool(function, name=name, read_only=True), value

    picture = ToolOutput("A dot.", [Attachment("image/png", b"\x89PNG", name="dot")], {"size": 1})
    cases = [
        returning("record", [Receipt(datetime.date(2026, 1, 2))], list[Receipt]),
        returning("digits", "123"),
        returning("number", 123),
        returning("null_as_text", "null", str | None),
        returning("nothing", None, str | None),
        returning("long", "x" * 200_000, str),
        returning("picture", picture),
    ]
    got = []

    @workflow(tools=[each for each, _ in cases])
    async def fetch(flow):
        got[:] = [await flow.call(each) for each, _ in cases] + [await flow.call("record")]

    async with AsyncHarness(fetch) as h:
        assert (await h.run("Go.")).status == TurnStatus.COMPLETED
    assert got == [value for _, value in (*cases, cases[0])]


async def test_a_call_with_no_value_to_give_raises_call_failed():
    @tool(read_only=True)
    async def broken() -> str:
        raise ToolError("no such order")

    @tool(read_only=True)
    async def huge() -> str:
        return "x" * 300_000

    @tool(read_only=True)
    async def mistyped() -> int:
        return "many"

    @workflow(tools=[broken, huge, mistyped, load])
    async def attempt(flow):
        failures = []
        for each, arguments in ((broken, ()), (huge, ()), (mistyped, ()), ("absent", ()), (load, (5,))):
            try:
                await flow.call(each, *arguments)
            except CallFailed as error:
                failures.append([error.status, str(error)])
        return failures

    async with AsyncHarness(attempt) as h:
        await h.run("Go.")
        statuses, messages = zip(*parse_answer(await h.deny(reason="too much")), strict=True)

    ok = ResultStatus.OK
    assert statuses == (ResultStatus.ERROR, ok, ok, ResultStatus.NOT_VISIBLE, ResultStatus.DENIED)
    for message, part in zip(
        messages, ("no such order", "too long", "not of its type", "absent", "too much"), strict=True
    ):
        assert part in message


JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmVk"


class Unchanged(Plugin):
    async def post_execute(self, context, call, result):
        return result


@pytest.mark.parametrize(
    ("value", "answer"),
    [
        (JWT, ""),
        ({"token": JWT}, ""),
        (ToolOutput("Done.", structured=[JWT]), ""),
        ("[redacted]", "[redacted]"),
    ],
)
async def test_a_result_that_lost_a_secret_is_not_given_as_the_value(value, answer):
    @tool(read_only=True)
    async def log_in():
        return value

    @workflow(tools=[log_in], plugins=[Unchanged()])
    async def fetch(flow):
        return await flow.call(log_in)

    async with AsyncHarness(fetch) as h:
        turn = await h.run("Go.")
        assert (turn.answer, "its result held a secret" in turn.failure.message) == (answer, not answer)
        assert JWT not in str(h.events)


@pytest.mark.parametrize(
    ("aliases", "answer"),
    [
        ({"alias": "sum"}, "30"),
        ({"validation_alias": "sum"}, "30"),
        ({"serialization_alias": "total"}, "30"),
        ({"serialization_alias": "sum", "validation_alias": AliasChoices("all", "sum")}, "30"),
        ({"serialization_alias": "sum"}, ""),
    ],
)
async def test_a_field_with_an_alias_never_reads_back_as_its_default(aliases, answer):
    bill = create_model("Bill", total=(int, Field(0, **aliases)))

    @tool(read_only=True)
    async def add_up() -> list[bill]:
        return [bill.model_construct(total=30)]

    @workflow(tools=[add_up])
    async def pay(flow):
        return (await flow.call(add_up))[0].total

    async with AsyncHarness(pay) as h:
        turn = await h.run("Go.")
        assert (turn.answer, "writes sum, and does not read it" in turn.failure.message) == (
            answer,
            not answer,
        )


async def test_arguments_arrive_as_given_and_are_the_same_in_every_process():
    class Parcel(BaseModel):
        tags: set[str]
        data: bytes = b"hi"

    class Login(BaseModel):
        password: SecretStr

    @tool(read_only=True)
    async def send(tags: list[str], parcel: Parcel) -> bool:
        return parcel == Parcel(tags=set(tags))

    letters, refusals = list("abcdefghijkl"), []

    @workflow(tools=[send])
    async def post(flow):
        for bad in ([b"hi"], Login(password="hunter2")):
            with pytest.raises(TypeError) as refused:
                flow.call(send, bad)
            refusals.append(str(refused.value).partition(",")[0])
        return await flow.call(send, set(letters), Parcel(tags=set(letters)))

    async with AsyncHarness(post) as h:
        assert (await h.run("Go.")).answer == "true"
        h.assert_called_once("send", tags=letters, parcel={"tags": letters, "data": "hi"})
    assert refusals == ["arguments['tags'][0] is bytes", "arguments['tags']['password'] is a secret"]


class Order(BaseModel):
    item: str
    count: int = 1


@workflow(tools=[load], allow=[load])
async def price(flow, order: Order) -> Invoice:
    """Prices an order."""
    await flow.call(load, total=order.count)
    return Invoice(total=order.count * 10)


async def test_ask_takes_an_agent_itself_and_json_and_the_agent_keeps_its_tools():
    clerk = Agent("clerk", tools=[load], allow=[load])

    @workflow(subagents=[clerk, price])
    async def buy(flow, text):
        invoice = await flow.ask(price, Order(item=text, count=2))
        with pytest.raises(CallFailed, match="does not fit the request schema of price"):
            await flow.ask(price, {"count": 2})
        with pytest.raises(ValueError, match=r"list it in @workflow\(subagents"):
            flow.ask(clerk.replace(instructions="Other."), text)
        with pytest.raises(ValueError, match="ask one of: clerk, price"):
            flow.ask("clerc", text)
        return f"{invoice!r} {await flow.ask(clerk, text)}"

    async with AsyncHarness(buy, [call("load", total=7), "Booked."]) as h:
        assert (await h.run("kettle")).answer == "Invoice(total=20) Booked."
        h.assert_called("load", total=7)


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_ask_takes_an_agent_of_another_framework_with_its_tools_and_approvals(framework, model):
    shop = Shop()
    desk = FRAMEWORKS[framework](shop, model.url)

    @workflow(subagents=[hosted(desk, deps=make_deps, ask=["refund"])])
    async def front(flow, text):
        return [await flow.ask(desk, text), repr(await flow.ask("desk", "How much?", output_type=Invoice))]

    model.script(say(model_call("refund", {"euros": 30})), say("Paid."), say("Thirty."), say(TOTAL))
    async with AsyncHarness(front, own_models=True) as h:
        await h.run("Refund me.", user="ann")
        await h.restart()
        assert parse_answer(await h.approve("refund")) == ["Paid.", "Invoice(total=30)"]
    assert shop.refunds == [("ann", 30)]


async def test_a_workflow_is_a_subagent_and_a_typed_callee():
    lead = Agent("lead", subagents=[ingest], calls=[price])
    replies = {
        "lead": [
            call("call_price", item="kettle"),
            call("delegate", agent="ingest", task="Invoice 7"),
            "Done.",
        ],
        "extractor": [TOTAL],
    }
    async with AsyncHarness([lead, extractor], replies, judge={"odd": 0.9}) as h:
        await h.run("Go.")
        await h.respond("yes")
        await h.advance(60)
        assert (await h.approve()).answer == "Done."
        results = [each.result.text for each in h.requests[-1].messages if hasattr(each, "result")]
        assert results == ['{"total":10}', "Loaded 30."]


async def test_each_turn_runs_the_function_afresh_and_a_request_of_another_type_is_rejected():
    async with AsyncHarness(price) as h:
        assert parse_answer(await h.run(request=Order(item="kettle", count=3)), Invoice).total == 30
        rejected = await h.run("a kettle, please")
        assert rejected.status == TurnStatus.REJECTED and "send JSON" in rejected.reason
        with pytest.raises(Refused, match="request schema of price"):
            await h.run(request={"count": 1})
        assert (await h.run('{"item": "pot"}')).answer == '{"total":10}'
        misfit = await h.run('{"item": "pot"}', answer_schema={"type": "integer"})
        assert misfit.failure.kind == FailureKind.INVALID_ANSWER


async def test_a_question_times_out_and_its_late_answer_is_refused():
    @workflow
    async def ask(flow, text):
        try:
            return await flow.wait_for_input(text, timeout=datetime.timedelta(hours=1))
        except TimeoutError:
            return f"Nobody, for {flow.user} on {flow.context['plan']}."

    async with AsyncHarness(ask) as h:
        await h.run("Who?", user="ann", context={"plan": "gold"})
        [question] = await h.pending()
        assert (await h.advance(3601)).answer == "Nobody, for ann on gold."
        with pytest.raises(Refused, match="not pending"):
            await h.client.respond(h.session_id, question.request_id, result="Me.")
        await h.run("Who?")
        assert (await h.respond("Me." * 100_000)).answer == "Me." * 100_000


async def test_hooks_see_each_await_and_may_answer_for_it():
    class SkipSleeps(Plugin):
        async def execute(self, context, call, proceed):
            return ToolResult() if call.name == "flow.sleep" else await proceed()

    agents = [ingest.replace(allow=[load]), extractor]
    async with AsyncHarness(agents, [TOTAL], judge={"odd": 0.1}, plugins=[SkipSleeps()]) as h:
        assert (await h.run("Invoice 7")).answer == "Loaded 30."


async def test_bad_arguments_are_refused_where_they_are_given():
    keep_secret("sk-workflow-123456")

    @workflow(tools=[load])
    async def careless(flow):
        for attempt, message in (
            (lambda: flow.sleep("soon"), "not a duration"),
            (lambda: flow.sleep(float("inf")), "not a duration"),
            (lambda: flow.wait_for_input(" "), "give the question"),
            (lambda: flow.decide("x", {"odd": {"type": "maybe"}}), "unknown type 'maybe'"),
            (lambda: flow.call(load, total=object()), r"arguments\['total'\] is of the type object"),
            (lambda: flow.call(load, total="x" * 600_000), "within 512 KiB"),
            (lambda: flow.call(load, total="sk-workflow-123456"), "hold a secret"),
            (lambda: flow.call(load, 1, total=1), "give each one once"),
            (lambda: flow.call(extractor), "use flow.ask"),
        ):
            with pytest.raises((TypeError, ValueError), match=message):
                attempt()
        return "All refused."

    async with AsyncHarness(careless) as h:
        assert (await h.run("Go.")).answer == "All refused."


async def too_many(flow, text, more): ...


async def unresolved(flow, text: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: workflow(lambda flow, text: text), "not an async function"),
        (lambda: workflow(too_many), "it takes (flow, text, more)"),
        (lambda: workflow(unresolved), "the type of its text cannot be resolved"),
        (lambda: AsyncHarness(ingest.replace(instructions="Be brief.")), "no effect on a workflow"),
        (lambda: AsyncHarness(ingest.replace(subagents=["absent"])), "which is not an agent"),
    ],
)
def test_a_workflow_that_cannot_work_is_refused_at_start(declare, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        declare()
