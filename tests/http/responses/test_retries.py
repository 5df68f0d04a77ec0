"""Which earlier request an SDK's retry is taken for, in both of OpenAI's APIs."""

import asyncio

import pytest

from pilothouse import workflow
from pilothouse._common.clock import now_ms
from pilothouse._http.openai import retries
from pilothouse._http.openai.responses.create import Creation
from tests.http.responses.helpers import RETRY, ask, events, sessions, user
from tests.support.model_server import Gate, say


@pytest.fixture
def later(monkeypatch):
    """Makes retries arrive this many seconds from now."""
    return lambda seconds: monkeypatch.setattr(retries, "now_ms", lambda: now_ms() + seconds * 1000)


@pytest.mark.parametrize(
    ("count", "timeout", "answered", "arrived", "follows"),
    [
        (1, "600", 5, 6, True),
        (1, "600", 5, 62, True),
        (1, "600", 5, 90, False),
        (2, "600", 5, 130, True),
        (2, "600", 5, 300, False),
        (1, "600", 300, 601, True),
        (1, "600.0", 5, 601, True),
        (1, "600", 5, 900, False),
        (2, "600", 5, 1202, True),
        (1, "5", 5, 601, False),
        (1, "", 5, 601, False),
        (1, "", None, 5000, True),
        ("9" * 5000, "9" * 5000, 5, 6, True),
    ],
    ids=lambda value: str(value)[:5],
)
def test_a_retry_follows_a_failure_or_a_timeout(monkeypatch, count, timeout, answered, arrived, follows):
    monkeypatch.setattr(retries, "now_ms", lambda: arrived * 1000)
    for name in ("x-stainless-read-timeout", "x-stainless-timeout"):
        retry = retries.Retry.of({"x-stainless-retry-count": str(count), name: timeout})
        assert retry.may_follow(0, answered and answered * 1000) == follows


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_a_retry_does_not_get_an_answer_that_was_ready_minutes_ago(rig, ai, model, later, api):
    await rig.start()
    model.script(say("First."), say("Second."))

    async def pay(headers):
        if api == "responses":
            return (await ask(ai, "Pay.", extra_headers=headers)).output_text
        made = await ai.chat.completions.create(
            model="assistant", messages=[user("Pay.")], extra_headers=headers
        )
        return made.choices[0].message.content

    assert await pay({}) == await pay(RETRY) == "First."
    # The answer was lost on its way, and the SDK has waited for its whole timeout.
    later(600)
    assert await pay(RETRY) == "First."
    later(200)
    assert await pay(RETRY) == "Second."


async def test_a_response_at_work_is_joined_only_by_a_client_that_can_have_waited(rig, ai, model, later):
    await rig.start()
    gate = Gate()
    model.script(say(gate, "First."), say("Second."), say("Third."))
    first = await ask(ai, "Pay.", background=True)
    await gate.reached.wait()
    assert (await ask(ai, "Pay.", background=True, extra_headers=RETRY)).id == first.id

    later(200)
    *_, end = await events(ask(ai, "Pay.", background=True, stream=True, extra_headers=RETRY))

    assert end["response"]["output"][0]["content"][0]["text"] == "Second."
    gate.open()


async def test_a_retry_does_not_get_a_response_that_its_client_has_gone_on_from(rig, ai, model):
    await rig.start()
    model.script(say("First."), say("Welcome."), say("Second."))
    await ask(ai, "Thanks.", await ask(ai, "Pay."))

    assert (await ask(ai, "Pay.", extra_headers=RETRY)).output_text == "Second."


async def test_a_retry_that_overtakes_its_first_attempt_runs_once(rig, ai, model, monkeypatch):
    await rig.start()
    model.script(say("Once."))
    begin = Creation._begin
    is_slow, may_go_on = asyncio.Event(), asyncio.Event()

    async def slow_at_first(*args):
        if not is_slow.is_set():
            is_slow.set()
            await may_go_on.wait()
        return await begin(*args)

    monkeypatch.setattr(Creation, "_begin", slow_at_first)
    first = asyncio.create_task(ask(ai, "Pay."))
    await is_slow.wait()

    assert (await ask(ai, "Pay.", extra_headers=RETRY)).output_text == "Once."
    may_go_on.set()
    await asyncio.gather(first, return_exceptions=True)
    assert len(await sessions(rig)) == 1


@workflow
async def confirm(flow, text: str) -> str:
    answers = [await flow.wait_for_input(f"{number}?", for_user=True) for number in (1, 2)]
    return " ".join(answers)


async def test_the_same_reply_much_later_answers_a_workflows_next_question(rig, ai, later):
    await rig.start(agents={"confirm": {"python": f"{__name__}:confirm"}})
    settings = {"model": "confirm", "conversation": (await ai.conversations.create()).id}
    await ask(ai, "Start.", **settings)
    assert (await ask(ai, "yes", **settings)).output_text == "2?"
    assert (await ask(ai, "yes", **settings, extra_headers=RETRY)).output_text == "2?"

    later(200)

    assert (await ask(ai, "yes", **settings, extra_headers=RETRY)).output_text == "yes yes"
