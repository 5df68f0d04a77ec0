"""A tool's check, ask_if and summary: what each answer means, and how they meet policy."""

import asyncio
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator

from pilothouse import ConfigError, Refused, ToolContext, ToolError, tool
from pilothouse.config import Config
from pilothouse.tools import external_tool
from pilothouse.tools._hooks import Review, review
from pilothouse.tools._tool import HOOKS
from pilothouse.v1 import events_pb2 as ev
from pilothouse_tools.registry import Registry
from tests.gates.conftest import judge  # noqa: F401
from tests.support.model_server import call, say
from tests.tools.backends.mcp.harness import inventory

on_sqlite = pytest.mark.parametrize("store", ["sqlite"])


def refund(amount: int, fee: Decimal = Decimal("0.5")) -> str:
    return f"Refunded {amount}."


def answering(answer):
    def hook(context, arguments):
        if isinstance(answer, BaseException):
            raise answer
        return answer

    return hook


async def reviewed(context, **hooks):
    return await review(tool(refund, **hooks), {"amount": 1}, context, HOOKS)


async def stopped(rig, name="refund", agent="", **arguments):
    """A new session whose turn makes one call, once that turn has stopped."""
    session = await rig.client.create_session(agent, user="customer-1")
    rig.model.script(say(call(name, arguments)), say("Done."))
    await rig.client.run("Go.", session_id=session)
    return session


async def outcome(rig, name, agent="", **arguments):
    """It leaves no scripted reply behind."""
    session = await stopped(rig, name, agent, **arguments)
    for action in await rig.client.pending(session):
        await rig.client.respond(session, action.request_id, approved=False)
        await rig.until(session, "turn/end")
        return "asked"
    [result] = await rig.logged(session, "tool/result")
    return "ran" if result.status == ev.RESULT_STATUS_OK else "refused"


async def test_check_lets_only_none_and_true_pass(context):
    for answer in (None, True):
        assert await reviewed(context, check=answering(answer)) == Review()
    for answer in ("Not yours.", ToolError("Not yours.")):
        assert await reviewed(context, check=answering(answer)) == Review(refusal="Not yours.")
    for answer in (False, "", ToolError()):
        assert (await reviewed(context, check=answering(answer))).refusal
    for answer in (0, 1, [], object(), KeyError("order"), SystemExit()):
        assert "the check of refund failed" in (await reviewed(context, check=answering(answer))).failure


async def test_ask_if_lets_only_false_run_unasked(context):
    answers = [(False, False), (None, None), ("", None), (True, True), ("It is large.", True)]
    answers += [(odd, True) for odd in (0, [], ValueError("down"), ToolError("no"), SystemExit())]
    for answer, asks in answers:
        assert (await reviewed(context, ask_if=answering(answer))).ask is asks, answer
    assert "ValueError: down" in (await reviewed(context, ask_if=answering(ValueError("down")))).reason


@pytest.mark.parametrize("amount", [50, 50.0, "50"])
async def test_a_hook_gets_the_values_that_the_function_would(context, amount):
    seen = []

    async def note(context, arguments):
        seen.append([(value, type(value)) for value in arguments.values()])

    await review(
        tool(refund, check=note, ask_if=lambda *both: note(*both)), {"amount": amount}, context, HOOKS
    )

    assert seen == [[(50, int), (Decimal("0.5"), Decimal)]] * 2


async def test_a_summary_is_a_function_or_a_format_and_its_failure_stops_nothing(context):
    assert (await reviewed(context, summary="Refund {amount} less {fee:.2f}")).summary == "Refund 1 less 0.50"
    assert (await reviewed(context, summary=answering("Refund it"))).summary == "Refund it"
    for answer in (None, KeyError("order")):
        assert await reviewed(context, summary=answering(answer)) == Review()
    schema = {"type": "object", "properties": {"to": {}, "by": {"default": "post"}}}
    send = external_tool("send", "", schema, summary="To {to} by {by}")
    assert (await review(send, {"to": "{by}"}, context, HOOKS)).summary == "To {by} by post"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ask_if": True}, "ask_if.context, arguments"),
        ({"check": lambda arguments: None}, "check.context, arguments"),
        ({"summary": "Refund {amuont}"}, "use one of: amount, fee"),
        ({"summary": "Refund {amount"}, "double a literal brace"),
        ({"aliases": "pay"}, "give a list"),
        ({"aliases": ["refund"]}, "repeat a name"),
    ],
)
def test_a_mistake_is_refused_where_the_tool_is_made(options, message):
    with pytest.raises(ConfigError, match=message):
        tool(refund, **options)


def test_an_alias_that_clashes_is_refused_at_the_start():
    first, second = (tool(refund, name=name, aliases=["pay"]) for name in ("first", "second"))
    with pytest.raises(ConfigError, match="second has the alias pay, which first has too"):
        Registry(Config(), [first, second])
    with pytest.raises(ConfigError, match="alias bash, which is a tool's name"):
        Registry(Config(), [tool(refund, aliases=["bash"])])


@on_sqlite
async def test_ask_if_decides_unless_a_list_asks_or_denies(rig):
    def large(context, arguments):
        return arguments["amount"] > 50

    tools = (
        tool(refund, ask_if=large, aliases=["pay"]),
        tool(refund, name="look", ask_if=large, read_only=True),
    )
    lists = {key: {"tools": ["*"], key: ["pay", "look"]} for key in ("allow", "ask", "deny")}
    await rig.start(*tools, agents=lists)

    for agent, expected in {
        "assistant": ["ran", "asked"],
        "allow": ["ran", "asked"],
        "ask": ["asked", "asked"],
        "deny": ["refused", "refused"],
    }.items():
        for name in ("refund", "look"):
            assert [await outcome(rig, name, agent, amount=each) for each in (50, 51)] == expected, (
                agent,
                name,
            )
    listed = next(each for each in (await inventory(rig)).tools if each.hooks)
    assert (listed.schema.name, listed.hooks, listed.aliases) == ("refund", ["ask_if"], ["pay"])


@on_sqlite
@pytest.mark.parametrize(("lists", "asked"), [({}, 0), ({"ask": ["refund"]}, 1)])
async def test_only_an_ancestors_explicit_ask_outweighs_ask_if(rig, lists, asked):
    session = await rig.start(
        tool(refund, ask_if=answering(False)),
        agent={"subagents": ["clerk"], **lists},
        agents={"clerk": {"tools": ["refund"]}},
    )
    delegate = call("delegate", {"agent": "clerk", "task": "Refund."})
    rig.model.script(say(delegate), say(call("refund", {"amount": 1})), say("Done."), say("Done."))

    await rig.client.run("Go.", session_id=session)

    assert len(await rig.client.pending(session)) == asked


@on_sqlite
async def test_the_guard_outweighs_ask_if_and_does_not_lift_it(rig, judge):  # noqa: F811
    guard = {"mode": "enforce", "tools": ["pay"]}
    made = tool(refund, ask_if=lambda _, arguments: arguments["amount"] > 50, aliases=["pay"])
    await rig.start(made, agent={"guard": guard})

    for safe, amount, expected in (
        (0.999, 1, "ran"),
        (0.999, 99, "asked"),
        (0.5, 1, "asked"),
        (0, 1, "refused"),
    ):
        judge.answers = [safe]
        assert await outcome(rig, "refund", amount=amount) == expected


@on_sqlite
async def test_nobody_is_asked_about_a_call_that_check_or_the_types_refuse(rig):
    def even(number):
        assert number % 2 == 0, "it is odd"
        return number

    def own_order(context, arguments):
        return arguments["order"] == context.user or "That is not your order."

    @tool(check=own_order, summary="Cancel {order}")
    def cancel(order: str) -> None: ...

    @tool
    def split(parts: Annotated[int, AfterValidator(even)]) -> None: ...

    await rig.start(cancel, split)

    foreign = await stopped(rig, "cancel", order="customer-2")
    odd = await stopped(rig, "split", parts=3)
    own = await stopped(rig, "cancel", order="customer-1")

    for session, text in ((foreign, "Not run: That is not your order."), (odd, "it is odd")):
        assert "approval/asked" not in await rig.types(session)
        assert text in (await rig.logged(session, "tool/result"))[0].text
    assert [action.summary for action in await rig.client.pending(own)] == ["Cancel customer-1"]


@on_sqlite
async def test_a_check_that_sees_an_idempotent_calls_own_effect_does_not_refuse_its_repeat(rig):
    paid, started = set(), asyncio.Event()

    @tool(idempotent=True, check=lambda context, arguments: not paid or "It is already refunded.")
    async def pay(context: ToolContext) -> str:
        paid.add(context.call_id)
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return "Paid."

    session = await rig.start(pay, agent={"allow": ["pay"]}, runtime={"grace": 0.01})
    rig.model.script(say(call("pay", {})), say("Done."))
    await rig.client.submit(session, "Go.")
    await started.wait()

    await rig.tools.stop()
    await rig.run("tools", tools=[pay])

    assert (await rig.until(session, "tool/result")).tool_result.text == "Paid." and len(paid) == 1
    await rig.until(session, "turn/end")


@on_sqlite
async def test_a_client_tool_cannot_have_a_check_that_nothing_would_run(rig):
    checked = external_tool("look", "", {"type": "object"}, check=answering(False))
    with pytest.raises(Refused, match="a request cannot carry"):
        await rig.client.run("Go.", client_tools=[checked])
