"""An approval is accepted only if its call could run, and a deploy closes no approved call quietly."""

import asyncio

import pytest

from pilothouse import AsyncClient, Refused, ToolContext, tool
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_CANNOT_RUN, REFUSAL_REASON_UNAVAILABLE
from tests.gates.conftest import judge  # noqa: F401
from tests.support.model_server import call, say
from tests.support.rig import KEYS
from tests.tools.backends.mcp.harness import shown

on_sqlite = pytest.mark.parametrize("store", ["sqlite"])


class Shop:
    def __init__(self, rig):
        self.rig = rig
        self.paid = []
        self.limit = 100

    def refund(self, **options):
        def refund(context: ToolContext, amount: int) -> str:
            self.paid.append((amount, context.approved))
            return "Paid."

        def check(context, arguments):
            return (not self.paid and arguments["amount"] <= self.limit) or "That is more than is left."

        return tool(refund, **{"check": check, "ask_if": lambda _, given: given["amount"] > 50} | options)

    async def ask(self, *before, after=1, **config):
        """Starts, and runs a turn until the refund waits."""
        self.session = await self.rig.start(self.refund(), **config)
        self.rig.model.script(*before, say(call("refund", {"amount": 80})), *[say("Done.")] * after)
        await self.rig.client.run("Go.", session_id=self.session)
        [self.action] = await self.rig.client.pending(self.session)

    async def deploy(self, *tools, **config):
        await self.rig.tools.stop()
        self.rig.configure(**config)
        self.rig.tools = await self.rig.run("tools", tools=tools)

    async def approve(self, **options):
        return await self.rig.client.respond(self.session, self.action.request_id, approved=True, **options)

    async def refusal(self, reason=REFUSAL_REASON_CANNOT_RUN, **options):
        with pytest.raises(Refused) as refused:
            await self.approve(**options)
        assert refused.value.reason == reason
        assert await self.rig.client.pending(self.session) == [self.action]
        return str(refused.value)

    async def ends(self, count=1):
        await self.rig.until(self.session, "turn/end", count=count)


@pytest.fixture
def shop(rig):
    return Shop(rig)


@tool(name="refund")
def with_reason(amount: int, reason: str) -> None: ...


async def test_an_approval_that_a_deploy_has_voided_is_refused_until_that_is_put_right(rig, shop):
    await shop.ask()

    await shop.deploy(shop.refund(name="pay"))
    assert 'no tool called refund; give the agent that tool, with aliases=["refund"]' in await shop.refusal()
    await shop.deploy(with_reason)
    assert "reason" in await shop.refusal()
    await shop.deploy(shop.refund(), agent={"tools": ["read_file"]})
    assert "no tool called refund" in await shop.refusal()
    await shop.deploy(shop.refund(name="pay", aliases=["refund"]), agent={"deny": ["pay"]})
    assert "deny list has pay" in await shop.refusal()

    await shop.deploy(shop.refund(name="pay", aliases=["refund"]))
    await shop.approve()
    await shop.ends()
    assert shop.paid == [(80, True)]
    assert {"pay", "refund"}.intersection(shown(rig.model.requests[-1])) == {"pay"}


@on_sqlite
async def test_an_edit_is_validated_and_checked_and_a_repeat_gets_its_first_answer(shop):
    await shop.ask()

    assert "do not fit refund" in await shop.refusal(arguments={"amount": "all"})
    assert "more than is left; approve it with other arguments" in await shop.refusal(
        arguments={"amount": 101}
    )
    shop.limit = 60
    assert "more than is left" in await shop.refusal()

    first = await shop.approve(arguments={"amount": 40}, idempotency_key="once")
    await shop.ends()
    assert await shop.approve(arguments={"amount": 40}, idempotency_key="once") == first
    assert shop.paid == [(40, True)]


@on_sqlite
async def test_a_repeat_that_is_checked_while_the_first_runs_gets_its_answer(shop):
    await shop.ask()
    entered, paid = asyncio.Event(), asyncio.Event()

    async def slow_at_first(context, arguments):
        if not entered.is_set():
            entered.set()
            await paid.wait()
        return not shop.paid

    await shop.deploy(shop.refund(check=slow_at_first))
    slow = asyncio.create_task(shop.approve(idempotency_key="once"))
    await entered.wait()
    first = await shop.approve(idempotency_key="once")
    await shop.ends()
    paid.set()

    assert await slow == first


@on_sqlite
@pytest.mark.parametrize("whose", ["child", "parked"])
async def test_a_childs_call_and_a_parked_one_are_checked_too(shop, whose):
    if whose == "child":
        config = {"agent": {"subagents": ["clerk"]}, "agents": {"clerk": {"tools": ["*"]}}}
        await shop.ask(say(call("delegate", {"agent": "clerk", "task": "Refund."})), after=2, **config)
    else:
        config = {"agent": {"approvals": "background"}}
        await shop.ask(after=2, **config)
        assert shop.action.background

    await shop.deploy(shop.refund(name="pay"), **config)
    assert "no tool called refund" in await shop.refusal()
    await shop.deploy(shop.refund(name="pay", aliases=["refund"]), **config)
    assert "more than is left" in await shop.refusal(arguments={"amount": 101})

    await shop.approve(arguments={"amount": 70})
    await shop.ends(1 if whose == "child" else 2)
    assert shop.paid == [(70, True)]


@on_sqlite
async def test_the_guard_judges_an_edit_afresh(shop, judge):  # noqa: F811
    judge.answers = [0.5]
    await shop.ask(agent={"guard": {"mode": "enforce", "tools": ["refund"]}})

    judge.answers = [0]
    assert "the guard puts the chance" in await shop.refusal(arguments={"amount": 99})

    await shop.approve()
    await shop.ends()
    assert shop.paid == [(80, True)]


def crash(context, arguments):
    raise OSError("the database is down")


@on_sqlite
@pytest.mark.parametrize(
    ("options", "agent", "cause"),
    [
        ({"name": "pay"}, {}, "no tool called refund"),
        ({}, {"deny": ["refund"]}, "policy forbids refund"),
        ({"check": crash}, {}, "the database is down"),
    ],
)
async def test_a_call_that_was_approved_unchecked_and_cannot_run_asks_again(rig, shop, options, agent, cause):
    await shop.ask()
    await rig.client.close()
    rig.client = AsyncClient(rig.session.address, KEYS.user, retry_for=0)
    await rig.tools.stop()

    assert "tools service" in await shop.refusal(REFUSAL_REASON_UNAVAILABLE, arguments={"amount": 70})
    await shop.approve()
    await shop.deploy(shop.refund(**options), agent=agent)

    await rig.until(shop.session, "approval/asked", count=2)
    [shop.action] = await rig.client.pending(shop.session)
    assert cause in shop.action.reason and "tool/result" not in await rig.types(shop.session)
    await shop.deploy(shop.refund())
    await shop.approve()
    await shop.ends()
    assert shop.paid == [(80, True)]


@on_sqlite
async def test_check_runs_again_before_an_approved_call_starts(rig, shop):
    await shop.ask()
    await rig.runner.stop()
    await shop.approve()
    shop.limit = 10

    await rig.run("runner")

    await shop.ends()
    [result] = await rig.logged(shop.session, "tool/result")
    assert (result.status, shop.paid) == (ev.RESULT_STATUS_FORBIDDEN, [])
