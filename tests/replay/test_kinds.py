"""The config under test may hold another kind of agent than the one that made the record."""

from datetime import UTC, datetime
from typing import Literal

import pytest

from pilothouse import hosted, workflow
from pilothouse._common import clock
from pilothouse.types import TurnStatus
from pilothouse_judge.versions.chooser import Chooser
from pilothouse_session.store import committer
from tests.hosted import shops
from tests.http.rest.harness import DESK_AGENT, DESK_SPACE
from tests.replay.desk import LOOKUP, changes, notes, refunding, verdicts
from tests.support.hotel import hotel
from tests.support.model_server import Gate, call, say

REPLIES = [LOOKUP, refunding(20), say("Done."), say("Bye.")]
FRAMEWORKS = list(shops.FRAMEWORKS)


@pytest.mark.parametrize(
    ("old", "new"), list(zip(["model", *FRAMEWORKS], [*FRAMEWORKS, "model"], strict=True))
)
async def test_a_record_of_one_kind_is_replayed_on_another(desk, old, new):
    shop = shops.Shop()

    def program(kind):
        if kind == "model":
            agents = {"desk": {"tools": ["lookup", "refund"], "allow": ["refund"]}}
            return {"config": desk.config(agents=agents), "agents": [], "tools": desk.tools}
        agent = hosted(shops.FRAMEWORKS[kind](shop, desk.model.url), deps=shops.make_deps)
        return {"config": desk.config({"tools": [], "allow": []}), "agents": [agent], "tools": []}

    await desk.start(**program(old))
    turn = await desk.run("Refund me.", *REPLIES, agent="desk", user="ann")
    await desk.run("Thanks.", session_id=turn.session_id)
    refunds, history = list(shop.refunds), _said(desk.model.requests[-1])

    report = await desk.replay(*REPLIES, **program(new))
    assert (verdicts(report), _said(desk.model.requests[-1])) == (["same"], history), report

    # The second turn starts from the history that the other kind wrote.
    report = await desk.replay(refunding(30), say("Bye."), **program(new))
    assert [changes(each) for each in report.sessions[0].turns] == [{"calls", "divergence"}, set()], report
    assert (_said(desk.model.requests[-1]), shop.refunds) == (history, refunds)


async def test_a_frameworks_own_approval_flag_is_under_test(desk):
    shop = shops.Shop()

    def agents(asks):
        agent = shops.openai_agents(shop, desk.model.url)
        agent.tools[1].needs_approval = asks
        return [hosted(agent, deps=shops.make_deps)]

    await desk.start(desk.config({"tools": [], "allow": []}), agents=agents(True), tools=[])
    await desk.answer(await desk.run("Refund me.", *REPLIES[:3], user="ann"), approved=True)

    await desk.assert_replays_exactly(*REPLIES[:3])
    report = await desk.replay(*REPLIES[:3], agents=agents(False))

    assert (notes(report), shop.refunds) == ([("refund", "no longer needs an approval")], [("ann", 20)])


def _said(request):
    return [(m["role"], m.get("content") or "") for m in request["messages"] if m["role"] != "system"]


async def test_a_workflow_takes_the_place_of_a_model(desk):
    lookup, refund = desk.tools

    @workflow(tools=desk.tools, allow=[refund])
    async def settle(flow, text):
        await flow.call(lookup, "17")
        return await flow.call(refund, 20)

    await desk.start()
    await desk.run("Refund me.", *REPLIES[:3])

    report = await desk.replay(agents=[settle], with_agent="settle")

    (turn,) = report.sessions[0].turns
    assert (changes(turn), turn.new.answer, report.passed) == ({"answer"}, "Refunded 20.", True)
    assert (turn.old.spent.tokens, turn.new.spent.tokens) == (45, 0)


async def test_a_handoff_and_a_frameworks_mcp_tool_answer_from_the_record(awkward, desk):
    from agents import Agent, handoff
    from agents.mcp import MCPServerStreamableHttp

    shop, url = shops.Shop(), (await awkward.over("http"))["url"]

    def agents():
        clerk = shops.openai_agents(shop, desk.model.url)
        clerk.mcp_servers = [MCPServerStreamableHttp({"url": url}, client_session_timeout_seconds=60)]
        clerk.tool_use_behavior = "stop_on_first_tool"
        handing = handoff(clerk, on_handoff=lambda context: desk.ran.append("handoff"))
        return [hosted(Agent(name="front", model=clerk.model, handoffs=[handing]), deps=shops.make_deps)]

    replies = [say(call("transfer_to_desk", {})), say(call("act", {}))]
    await desk.start(desk.config({"tools": [], "allow": []}), agents=agents(), tools=[])
    assert "act" in (await desk.run("Act.", *replies)).answer

    await desk.assert_replays_exactly(*replies, agents=agents())

    assert (desk.ran, [line for line in awkward.notes if "called" in line]) == (["handoff"], ["called act"])


@pytest.mark.parametrize("in_text", [False, True])
async def test_an_output_function_answers_from_the_record(desk, in_text):
    from pydantic_ai import Agent, NativeOutput

    def book(total: int) -> dict[str, int]:
        desk.ran.append("book")
        return {"booked": total}

    agent = Agent(
        shops.pydantic_ai(shops.Shop(), desk.model.url).model,
        name="desk",
        output_type=NativeOutput(book) if in_text else book,
    )
    await desk.start(desk.config({"tools": [], "allow": []}), agents=[agent], tools=[])
    reply = say('{"total": 30}' if in_text else call("final_result", {"total": 30}))
    turn = await desk.run("Book it.", reply)

    report = await desk.assert_replays_exactly(reply)

    assert (desk.ran, report.sessions[0].turns[0].new.answer) == (["book"], turn.answer)


async def test_a_tool_that_failed_its_turn_fails_it_again(desk):
    from agents import function_tool

    @function_tool(failure_error_function=None)
    async def pay() -> str:
        desk.ran.append("pay")
        raise ValueError("the bank is shut")

    agent = shops.openai_agents(shops.Shop(), desk.model.url).clone(tools=[pay])
    await desk.start(desk.config({"tools": [], "allow": []}), agents=[agent], tools=[])
    paying = say(call("pay", {}))
    assert (await desk.run("Pay.", paying)).status == TurnStatus.FAILED

    await desk.assert_replays_exactly(paying)


async def test_a_frameworks_limit_on_retries_is_under_test(desk):
    from pydantic_ai import Agent

    async def refund(euros: int) -> str:
        return "Refunded."

    def agents(retries):
        model = shops.pydantic_ai(shops.Shop(), desk.model.url).model
        return [Agent(model, name="desk", tools=[refund], retries=retries)]

    replies = [refunding("much"), refunding("more")]
    await desk.start(desk.config({"tools": [], "allow": []}), agents=agents(1), tools=[])
    assert (await desk.run("Refund me.", *replies)).status == TurnStatus.FAILED

    await desk.assert_replays_exactly(*replies)
    report = await desk.replay(*replies, say("I cannot."), agents=agents(2))

    assert "status" in changes(report.sessions[0]), report


async def test_an_answers_ignored_key_is_ignored_in_a_rejected_attempt_too(desk):
    from pydantic import BaseModel
    from pydantic_ai import Agent, ModelRetry

    class Booking(BaseModel):
        number: int
        message: str

    agent = Agent(shops.pydantic_ai(shops.Shop(), desk.model.url).model, name="desk", output_type=Booking)

    @agent.output_validator
    async def exists(booking: Booking) -> Booking:
        if booking.number < 0:
            raise ModelRetry("No such booking.")
        return booking

    def attempts(first, message):
        return [say(call("final_result", {"number": each, "message": message})) for each in (first, 1)]

    await desk.start(desk.config({"tools": [], "allow": []}), agents=[agent], tools=[])
    await desk.run("Book it.", *attempts(-1, "Booked."))

    reworded = await desk.replay(*attempts(-1, "It is booked."), ignore="answer.message")
    other = await desk.replay(*attempts(-2, "Booked."), ignore="answer.message")

    assert (changes(reworded.sessions[0]), changes(other.sessions[0])) == ({"answer"}, {"calls"})


@pytest.mark.parametrize(("kind", "old", "new"), [(bool, True, False), (Literal["yes", "no"], "yes", "no")])
async def test_a_typed_answer_of_one_value_counts_as_output(desk, kind, old, new):
    from pydantic_ai import Agent

    agent = Agent(shops.pydantic_ai(shops.Shop(), desk.model.url).model, name="desk", output_type=kind)
    await desk.start(desk.config({"tools": [], "allow": []}), agents=[agent], tools=[])
    await desk.run("Is it fraud?", say(call("final_result", {"response": old})))

    report = await desk.replay(say(call("final_result", {"response": new})))

    assert (changes(report.sessions[0]), report.passed) == ({"output"}, False)


async def test_a_workflows_number_counts_as_output(desk):
    def totalling(euros):
        @workflow
        async def total(flow, text):
            return euros

        return [total]

    await desk.start(agents=totalling(20))
    await desk.run("Add it up.", agent="total")

    report = await desk.replay(agents=totalling(30))

    assert (changes(report.sessions[0]), report.passed) == ({"output"}, False)


async def test_json_that_has_turned_into_words_counts_as_output(desk):
    await desk.start()
    await desk.run("Add it up.", say('{"total": 20}'))

    report = await desk.replay(say("The total is 20."))

    assert changes(report.sessions[0]) == {"output"}


async def test_a_decision_agent_reads_tomorrow_as_of_the_recorded_day(desk, monkeypatch):
    await desk.start(hotel(), tools=[])
    a_week_ago = clock.now_ms() - 7 * 86_400_000
    with monkeypatch.context() as patch:
        patch.setattr(committer, "now_ms", lambda: a_week_ago)
        turn = await desk.run("A single for 2 nights tomorrow")
        assert (await desk.run("yes", session_id=turn.session_id)).answer.startswith("Booked")
    day = datetime.fromtimestamp(a_week_ago // 1000 + 86400, UTC)
    assert f"{day.day} {day:%B %Y}" in turn.answer

    assert verdicts(await desk.replay()) == ["same"]


@pytest.mark.parametrize("when", ["late", "queued", "steering"])
async def test_a_yes_that_did_not_count_does_not_count_in_a_replay(desk, monkeypatch, when):
    client, gate, choose = await desk.start(hotel(budget=600), tools=[]), Gate(), Chooser.choose

    async def slowly(*args):
        await gate.pause()
        return await choose(*args)

    session, an_hour_ago = await client.create_session(), clock.now_ms() - 3_600_000
    with monkeypatch.context() as patch:
        patch.setattr(Chooser, "choose", slowly)
        if when == "late":
            patch.setattr(committer, "now_ms", lambda: an_hour_ago)
        turn_id = (await client.submit(session, "A single for 2 nights tomorrow")).turn_id
        await client.start(session)
        await gate.reached.wait()
        if when == "steering":
            await client.steer(session, turn_id, "yes")
        elif when == "queued":
            turn_id = (await client.submit(session, "yes")).turn_id
        gate.open()
        turn = await client.wait(session, turn_id)
    if when == "late":
        turn = await client.run("yes", session_id=session)
    assert turn.answer.endswith("?")
    assert (await client.run("yes", session_id=session)).answer.startswith("Booked")

    assert verdicts(await desk.replay()) == ["same"]


async def test_a_decision_agent(desk):
    await desk.start(desk.config(agents=DESK_AGENT))
    await desk.run("When do you open?", agent="desk")
    actions = DESK_SPACE["actions"]
    later = DESK_SPACE | {"actions": actions | {"hours": actions["hours"] | {"reply": "From ten."}}}

    same = await desk.replay()
    changed = await desk.replay(config=desk.config(agents={"desk": {"decision": later}}))

    assert verdicts(same) == ["same"], same
    (turn,) = changed.sessions[0].turns
    assert (turn.old.answer, turn.new.answer) == ("From nine to five.", "From ten.")
