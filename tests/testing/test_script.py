"""The scripted model and judge, the clock, and what a test is told when it fails."""

import asyncio
import tomllib
from datetime import UTC, date, datetime, timedelta
from unittest.mock import ANY

import pytest
from pydantic import BaseModel

from pilothouse import Agent, AsyncClient, Config, ConfigError, ModelConfig, parse_answer, tool
from pilothouse.testing import AsyncHarness, Harness, HarnessError, always, call, failure, hold, outage, reply
from pilothouse.types import FailureKind, TurnStatus
from tests.support.scripted import AuditedHarness
from tests.support.user_code import documented
from tests.testing.shop import REFUND, Shop


def test_a_refund_waits_for_approval_and_is_paid_once(harness):
    shop = Shop()
    h = harness(shop.agent, [[call("find_order", order=1), REFUND], "Refunded."])

    assert h.run("Refund order 1.").status == TurnStatus.SUSPENDED
    h.assert_not_called("refund")
    assert h.approve(arguments={"order": 1, "amount": 15}).answer == "Refunded."

    assert h.assert_called_once("refund", amount=15, order=ANY).result == "Paid 15."
    h.assert_calls("find_order", "refund")
    assert shop.ledger == [(1, 15)]
    assert h.client.get_session(h.session_id).turn_status == TurnStatus.COMPLETED


async def test_each_kind_of_reply():
    class Offer(BaseModel):
        voucher: int

    priced = ModelConfig(model="real", price={"input": 1e6, "output": 2e6})
    agents = [Agent("chat", model=priced), Agent("typed", output_type=Offer)]
    script = {
        "chat": [
            reply("Hel", "lo.", reasoning="Greet.", input_tokens=3, output_tokens=4),
            always(lambda request: request.messages[-1].text.upper()),
        ],
        "typed": ["{", Offer(voucher=5)],
    }
    async with AuditedHarness(agents, script) as h:
        turn = await h.run("Hi.")
        assert (turn.answer, turn.usage.cost) == ("Hello.", 11)
        assert [e.assistant_message.reasoning[0].text for e in h.events if e.assistant_message.text] == [
            "Greet."
        ]
        assert [(await h.run(text)).answer for text in ("a", "b")] == ["A", "B"]
        assert len(h.requests[-1].messages) == 5

        assert parse_answer(await h.run("An offer?", agent="typed"), Offer) == Offer(voucher=5)


async def test_subagents_have_their_own_scripts_and_their_calls_are_approved_from_above():
    shop = Shop()
    desk = Agent("desk", subagents=[shop.agent])
    script = {"support": [REFUND, "Paid."], "desk": [call("delegate", agent="support", task="Pay."), "Done."]}
    async with AuditedHarness(desk, script) as h:
        await h.run("Refund me.")

        assert (await h.approve("refund")).answer == "Done."
        assert [(each.agent, each.tool, each.runs) for each in h.calls] == [
            ("desk", "delegate", 1),
            ("support", "refund", 1),
        ]


async def test_a_parked_call_is_one_call():
    async with AuditedHarness(Shop(approvals="background").agent, [REFUND, "Asked.", "Paid."]) as h:
        assert (await h.run("Refund me.")).answer == "Asked."
        assert (await h.approve()).answer == "Paid."
        assert [(each.runs, each.status) for each in h.calls] == [(1, "ok")]


async def test_a_held_request_can_be_steered_and_interrupted():
    async with AuditedHarness(Agent("a"), [hold("Tea."), "Coffee.", hold("Never."), "At last."]) as h:
        assert (await h.run("A drink.")).status == TurnStatus.RUNNING
        await h.steer("Make it coffee.")
        assert (await h.release()).answer == "Coffee."

        await h.run("Another.")
        assert (await h.interrupt()).status == TurnStatus.INTERRUPTED
        assert (await h.resume()).answer == "At last."


async def test_brief_retries_take_no_time_and_a_long_wait_needs_the_clock():
    script = [
        failure(),
        failure(),
        "One.",
        failure("rate_limit", retry_after=900),
        "Two.",
        failure("auth"),
    ]
    async with AuditedHarness(Agent("a"), script) as h:
        began = h.now
        assert (await h.run("Go.")).answer == "One."
        assert timedelta(seconds=1.5) <= h.now - began < timedelta(seconds=2)

        assert (await h.run("Go.")).wait.failure.kind == FailureKind.RATE_LIMIT
        assert (await h.advance(899)).status == TurnStatus.RUNNING
        assert (await h.advance(1)).answer == "Two."
        assert (await h.run("Go.")).failure.kind == FailureKind.AUTH


@pytest.mark.parametrize(("seconds", "status"), [(60, TurnStatus.COMPLETED), (600, TurnStatus.FAILED)])
async def test_an_outage_is_waited_out_up_to_the_models_limit(seconds, status):
    agent = Agent("a", model=ModelConfig(model="real", max_wait=100))
    async with AuditedHarness(agent, [outage(seconds), always("Back.")]) as h:
        assert (await h.run("Go.")).HasField("wait")
        assert (await h.advance(timedelta(minutes=2))).status == status


async def test_an_approval_expires_by_a_clock_that_is_the_harnesss_alone():
    noon = datetime(2031, 5, 1, 12, tzinfo=UTC)
    agent = Shop(approval_expiry=3600, context={"time": True}).agent
    async with (
        AuditedHarness(agent, [REFUND, "Too late."], now=noon) as h,
        AsyncHarness(agent, [REFUND], now=noon) as other,
    ):
        await h.run("Refund me.")
        await other.run("Refund me.")

        assert (await h.advance(3599)).status == TurnStatus.SUSPENDED
        assert (await h.advance(1)).answer == "Too late."
        assert (h.calls[0].status, len(await other.pending())) == ("denied", 1)
        assert "2031-05-01" in str(h.requests[0].messages)


async def test_the_judge_answers_each_gate():
    @tool
    def shell(command: str) -> str:
        return "ran"

    @tool
    def other() -> None: ...

    models = {name: ModelConfig(model=name, description=name) for name in ("small", "large")}
    agent = Agent(
        "a",
        tools=[shell, other],
        router={"mode": "enforce"},
        tool_selection={"mode": "enforce", "top_k": 1},
        guard={"mode": "enforce", "tools": ["shell"], "shell_tools": []},
    )
    judge = {"router": "large", "tool_selection": ["shell"], "guard": lambda state: "tidy" in str(state)}
    script = [call("shell", command="tidy"), call("shell", command="wreck"), "Done."]
    async with AuditedHarness(agent, script, config=Config(models=models), judge=judge) as h:
        await h.run("Go.")

        assert [each.status for each in h.calls] == ["ok", "forbidden"]
        assert h.requests[0].model == "large"
        assert "other" not in [each.name for each in h.requests[0].tools]


async def test_a_gate_in_shadow_mode_needs_no_answer():
    models = {name: ModelConfig(model=name, description=name) for name in ("small", "large")}
    async with AuditedHarness(
        Agent("a", router={"mode": "shadow"}), ["Hi."], config=Config(models=models)
    ) as h:
        assert (await h.run("Go.")).answer == "Hi."


async def test_the_judge_chooses_a_decision_agents_action_and_its_parameter():
    keys = tomllib.loads(documented("guides/decision-agents.md", "toml", "[agents.desk.decision]"))
    actions = keys["agents"]["desk"]["decision"]["actions"]
    del keys["tools"], keys["agents"]["desk"]["allow"], actions["renew"]
    actions["hours"] |= {
        "parameters": {"day": {"choices": ["weekday", "weekend"], "ask": "Which day?"}},
        "reply": "Open on any {{ day }}.",
    }
    async with AuditedHarness(Config(**keys), judge={"action": "hours", "day": "weekend"}) as h:
        assert (await h.run("Open on Sunday?")).answer == "Open on any weekend."

        for unsure in ({"hours": 0.5}, failure()):
            h.script_judge({"action": unsure})
            await h.new_session()
            assert "librarian" in (await h.run("Hm?")).answer


async def test_each_kind_of_question_and_answers_that_do_not_fit():
    questions = {
        "odd": {"type": "noul", "instructions": "Odd?"},
        "team": {"type": "choice", "instructions": "Who?", "criteria": dict.fromkeys("abc")},
        "mood": {"type": "score", "instructions": "Mood?", "criteria": ["low", "fair", "high"]},
    }
    async with AsyncHarness(Agent("a"), judge={"odd": 0.9, "team": {"b": 0.5}, "mood": 2}) as h:
        answers = await h.client.decide("text", questions)
        assert (answers["odd"]["noul"], answers["mood"]["score"]) == (0.9, 2)
        assert answers["team"]["probabilities"] == {"a": 0.25, "b": 0.5, "c": 0.25}

        for name, wrong, said in [
            ("odd", 2, "sum to 1"),
            ("odd", "yes", "a probability"),
            ("team", "d", "a, b, c"),
        ]:
            h.script_judge({name: wrong})
            with pytest.raises(Exception, match="no usable answer"):
                await h.client.decide("text", {name: questions[name]})
            with pytest.raises(HarnessError, match=said):
                await h.pending()


def fails(*arguments, then, **keywords):
    with pytest.raises(HarnessError) as raised, Harness(*arguments, **keywords) as h:
        then(h)
    return str(raised.value)


def test_a_script_that_runs_out_fails_at_once_and_tells_what_happened():
    message = fails(Shop(allow=["refund"]).agent, [REFUND], then=lambda h: h.run("Refund me."))

    assert message.startswith(
        "The script ran out: support made model request 2, after the tool result 'Paid 20.', and no reply"
    )
    assert "\n  request: 'Refund me.'\n  call: refund(order=1, amount=20)\n  result of refund (ok)" in message


def test_it_fails_also_if_the_test_used_only_the_client():
    assert "ran out" in fails(Agent("a"), then=lambda h: h.client.run("Go."))


def test_all_that_was_left_unused_is_named():
    def act(h):
        h.crash_after_effect("refund")
        h.run("Go.")

    message = fails(Shop().agent, {"support": [hold("Hi."), REFUND]}, judge={"odd": 1}, then=act)

    assert message.splitlines()[1:5] == [
        """  call('refund', {"order": 1, "amount": 20}) (for support)""",
        "  a hold(...) that was not released",
        "  the judge's answer to 'odd'",
        "  a crash just before commit 1 with tool/result of refund",
    ]


def test_a_question_with_no_answer_fails_although_the_gate_would_go_on():
    agent = Shop(guard={"mode": "enforce", "tools": ["refund"]}).agent

    assert 'Add judge={"guard": 0.9}' in fails(agent, [REFUND], then=lambda h: h.run("Go."))


def test_an_error_in_a_reply_function_is_the_tests(harness):
    h = harness(Agent("a"), [lambda request: 1 / 0])

    with pytest.raises(ZeroDivisionError):
        h.run("Go.")


def test_assertions_fail_with_the_calls_that_were_made(harness):
    h = harness(Shop(allow=["refund"]).agent, [REFUND, call("refund", order=2, amount=5), "Done."])
    h.run("Go.")

    for check, said in [
        (
            lambda: h.assert_called("refund", amount=25),
            r"amount=25\) did not run.\nCalls:\n  refund\(order=1",
        ),
        (lambda: h.assert_called_once("refund", amount=20), "ran 2 times"),
        (lambda: h.assert_not_called("refund", order=2), r"refund\(order=2, amount=5\) ran"),
        (lambda: h.assert_not_called("refnd"), "did you mean refund"),
        (lambda: h.assert_not_called("refund", amout=20), "no argument 'amout'.*did you mean amount"),
        (lambda: h.assert_not_called("find_order", ordr=1), "no argument 'ordr'.*did you mean order"),
        (lambda: h.assert_calls("refund"), r"are \['refund', 'refund'\]"),
        (h.approve, "No approval action is pending"),
        (h.release, "No request to the model is held"),
    ]:
        with pytest.raises(HarnessError, match=said):
            check()


def test_an_argument_that_was_left_out_counts_with_its_default(harness):
    @tool(read_only=True)
    async def search(text: str, everywhere: bool = True) -> str:
        return "Nothing."

    h = harness(Agent("support", tools=[search]), [call("search", text="kettle"), "Done."])
    h.run("Go.")

    h.assert_called("search", everywhere=True)
    with pytest.raises(HarnessError, match=r"search\(text='kettle'\) ran"):
        h.assert_not_called("search", everywhere=True)


def test_a_parked_call_has_its_place_where_it_ran(harness):
    replies = [REFUND, call("find_order", order=1), "I have asked.", "It is paid."]
    h = harness(Shop(approvals="background").agent, replies)
    h.run("Go.")
    h.approve()

    h.assert_calls("find_order", "refund")


def test_arguments_are_compared_as_they_were_sent(harness):
    @tool(read_only=True)
    def book(day: date, seats: list[int]) -> None: ...

    h = harness(Agent("a", tools=[book]), [call(book, day=date(2030, 1, 2), seats=(1, 2)), "Done."])
    h.run("Go.")

    h.assert_called_once("book", day=date(2030, 1, 2), seats=(1, ANY))


async def test_a_tool_that_hangs_fails_the_test_by_name():
    started = asyncio.Event()

    @tool(read_only=True)
    async def stuck() -> None:
        started.set()
        await asyncio.Event().wait()

    async with AsyncHarness(Agent("a", tools=[stuck]), [call("stuck")]) as h:
        assert isinstance(h.client, AsyncClient)
        await h.client.submit(await h.new_session(), "Go.")
        await started.wait()
        h._timeout = 0.05

        with pytest.raises(HarnessError, match=r"raise timeout=\.\n  a is in stuck"):
            await h.wait()


@pytest.mark.parametrize(
    ("make", "error", "said"),
    [
        (lambda: Harness(Agent("a"), "Hi."), TypeError, "even for one"),
        (lambda: Harness(Agent("a"), [None]), TypeError, "give text"),
        (lambda: Harness(Agent("a"), [always("x"), "y"]), ValueError, "never be used"),
        (lambda: Harness(Agent("support"), {"suport": []}), ConfigError, "did you mean support"),
        (lambda: Harness(3), ConfigError, "not an agent"),
        (lambda: Harness(Agent("a")).run("Go."), RuntimeError, "within `with`"),
        (lambda: Harness(Agent("a")).crash_after("tool/reslt"), ValueError, "did you mean tool/result"),
        (lambda: failure("ratelimit"), ValueError, "did you mean rate_limit"),
        (lambda: outage(0), ValueError, "above 0"),
    ],
)
def test_a_mistake_names_its_fix(make, error, said):
    with pytest.raises(error, match=said):
        make()
