"""Handoffs, and the guardrails of the agents that they lead to."""

import json

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, function_tool, handoff
from agents.extensions.handoff_filters import remove_all_tools
from pydantic import BaseModel

import pilothouse
from pilothouse.v1 import events_pb2 as ev
from tests.hosted.openai_agents.support import approve, both_ways, logged, resumed, shown_tools
from tests.support.model_server import Thought, call, say


def lookup_that_says(text, **options):
    return function_tool(lambda: text, name_override="lookup", **options)


@pytest.fixture
def team(chat, openai_client):
    small = agents.OpenAIChatCompletionsModel("small", openai_client)
    billing = Agent("billing", instructions="Bill.", model=small, tools=[lookup_that_says("an invoice")])
    triage = Agent("triage", instructions="Sort.", model=chat, tools=[lookup_that_says("a secret")])
    triage.handoffs, billing.handoffs = [billing], [triage]
    return triage, billing


@pytest.mark.usefixtures("lenient")
async def test_each_agent_of_a_cycle_has_its_own_model_and_its_own_tool_of_one_name(model, host, team):
    client = await host(team[0])
    script = (
        # The tool belongs to the agent that called it, and runs before the handoff.
        say(call("transfer_to_billing", {}), call("lookup", {})),
        say(call("lookup", {}), call("transfer_to_triage", {})),
        say("Done"),
    )
    _, turn = await both_ways(model, client, team[0], "Help", *script)
    assert [each["model"] for each in model.requests[3:]] == ["scripted", "small", "scripted"]
    results = [each.text for each in await logged(client, turn, "tool_result")]
    assert results == ["a secret", '{"assistant": "billing"}', "an invoice", '{"assistant": "triage"}']


@pytest.mark.usefixtures("lenient")
async def test_only_the_first_of_two_handoffs_is_taken(model, host, team, chat):
    taken = []
    team[0].handoffs.append(handoff(Agent("sales", model=chat), on_handoff=taken.append))
    script = (say(call("transfer_to_billing", {}), call("transfer_to_sales", {})), say("Done"))
    await both_ways(model, await host(team[0]), team[0], "Help", *script)
    assert model.requests[-1]["model"] == "small" and not taken


async def test_the_active_agent_outlasts_the_turn_a_compaction_and_a_restart(model, host, team, chat):
    client = await host(team[0])
    model.script(say(call("transfer_to_billing", {})), say("Hello " * 500), say("They talked."), say("Yes"))
    turn = await client.run("Help")
    await client.wait(turn.session_id, await client.compact(turn.session_id))
    client = await host(team[0])
    assert (await client.run("Still there?", session_id=turn.session_id)).answer == "Yes"
    system, summary, _ = model.requests[-1]["messages"]
    assert system["content"] == "Bill." and "They talked." in summary["content"]

    client = await host(Agent("triage", instructions="Alone.", model=chat))
    model.script(say("It has gone"))
    await client.run("And billing?", session_id=turn.session_id)
    assert model.requests[-1]["messages"][0]["content"] == "Alone."


class Reason(BaseModel):
    why: str


async def test_on_handoff_gets_its_input_and_invalid_input_transfers_nothing(model, host, team):
    triage, billing = team
    reasons = []
    triage.handoffs = [
        handoff(
            billing,
            input_type=Reason,
            on_handoff=lambda context, reason: reasons.append(reason.why),
            failure_error_function=agents.default_tool_error_function,
        ),
        handoff(Agent("closed"), is_enabled=lambda context, agent: False),
    ]
    script = (
        say(call("transfer_to_billing", {})),
        say(call("transfer_to_billing", {"why": "money"})),
        say("Hi"),
    )
    await both_ways(model, await host(triage), triage, "Help", *script)
    assert reasons == ["money", "money"]
    assert shown_tools(model.requests[-2]) == ["lookup", "transfer_to_billing"]


async def test_policy_applies_to_a_handoff(model, host, team):
    client = await host(pilothouse.hosted(team[0], ask=["transfer_to_billing"]))
    model.script(say(call("transfer_to_billing", {})), say("I cannot transfer you."))
    await approve(client, await client.run("Help"), approved=False)
    assert model.requests[-1]["model"] == "scripted"


async def test_a_hand_written_handoff_chooses_among_known_agents(model, host, team, chat):
    triage, billing = team
    sales = Agent("sales", instructions="Sell.", model=chat)

    async def choose(context, arguments):
        return {"sales": sales}.get(json.loads(arguments)["to"]) or Agent("stranger")

    schema = {"type": "object", "properties": {"to": {"type": "string"}}}
    route = agents.Handoff("route", "Routes", schema, choose, "billing", strict_json_schema=False)
    triage.handoffs = [route, handoff(billing, is_enabled=False), handoff(sales, is_enabled=False)]
    client = await host(triage)
    await both_ways(model, client, triage, "Help", say(call("route", {"to": "sales"})), say("Buy!"))
    model.script(say(call("route", {"to": "other"})))
    assert "returned the agent 'stranger'" in (await client.run("Help")).failure.message


def without_the_request(data):
    assert data.input_history == "Help"
    return remove_all_tools(data).clone(input_history="A customer needs billing.")


@pytest.mark.parametrize("protocol", ["chat", "responses"])
@pytest.mark.parametrize(
    "options",
    [
        {"input_filter": remove_all_tools},
        {"input_filter": without_the_request},
        {"nest_handoff_history": True},
    ],
)
@pytest.mark.usefixtures("lenient")
async def test_a_filter_shapes_every_later_request(model, host, team, request, protocol, responses, options):
    triage, billing = team
    triage.model = billing.model = request.getfixturevalue(protocol)
    triage.handoffs = [handoff(billing, **options)]
    script = (
        say(Thought("Hm."), "Looking.", call("lookup", {})),
        say(call("transfer_to_billing", {})),
        say(call("lookup", {})),
        say("Paid"),
    )
    _, turn = await both_ways(model, await host(triage), triage, "Help", *script)
    model.script(say("Yes"))
    await (await host(triage)).run("Sure?", session_id=turn.session_id)
    before, after = (each.get("messages") or each["input"] for each in model.requests[-2:])
    assert after[:-2] == before


async def test_another_model_gets_no_more_than_the_filter_leaves(model, host, team, tmp_path):
    triage, billing = team
    triage.handoffs = [handoff(billing, input_filter=remove_all_tools)]
    config = tmp_path / "other.toml"
    config.write_text(
        f'[models.other]\nmodel = "x"\nbase_url = "{model.url}"\n[agents.support]\nmodel = "other"'
    )
    lookups = [say(call("lookup", {})) for _ in range(2)]
    model.script(lookups[0], say("One moment.", call("transfer_to_billing", {})), lookups[1], say("Paid"))
    assert (await (await host(triage, config)).run("Help")).answer == "Paid"
    said = [each["content"] for each in model.requests[-1]["messages"]]
    assert said == ["Bill.", "Help", "One moment.", "an invoice"]


async def test_a_parked_call_runs_the_tool_of_the_agent_that_made_it(model, host, team):
    triage, _ = team
    triage.tools = [lookup_that_says("a secret", needs_approval=True)]
    client = await host(pilothouse.hosted(triage, approvals="background"))
    model.script(say(call("lookup", {})), say(call("transfer_to_billing", {})), say("Hello"), say("Found"))
    turn = await client.run("Help")
    await approve(client, turn)
    async for event in client.watch(turn.session_id):
        if event.assistant_message.text == "Found":
            break
    assert [model.requests[-1]["messages"][at]["content"] for at in (0, -1)] == ["Bill.", "a secret"]


def refuses(word):
    def no_secrets(context, agent, text):
        return GuardrailFunctionOutput(output_info=text, tripwire_triggered=word in text)

    return no_secrets


async def test_input_guardrails_keep_a_message_from_every_model_also_after_a_handoff(model, host, team):
    triage, billing = team
    triage.input_guardrails = [agents.input_guardrail(refuses("homework"))]
    billing.input_guardrails = [agents.input_guardrail(refuses("weather"))]
    client = await host(triage)
    model.script(say(call("transfer_to_billing", {})), say("Hello"), say("Bye"))
    session = (await client.run("Nice weather")).session_id
    for text in ("Do my homework", "How is the weather?"):
        turn = await client.run(text, session_id=session)
        assert turn.status == ev.TURN_STATUS_REJECTED and "no_secrets" in turn.reason
    await client.run("Bye", session_id=session)
    assert len(model.requests) == 3 and "homework" not in json.dumps(model.requests)


async def test_an_answer_that_trips_a_guardrail_is_never_logged(model, host, team):
    triage, billing = team
    billing.output_guardrails = [agents.output_guardrail(refuses("hunter2"))]
    client = await host(triage)
    model.script(say(call("transfer_to_billing", {})), say("It is ", "hunter2"), say("I cannot say."))
    turn = await client.run("The password?")
    assert turn.failure.kind == ev.FAILURE_KIND_INVALID_ANSWER and "no_secrets" in turn.failure.message
    turn = await resumed(client, turn)
    assert (turn.answer, turn.usage.output_tokens) == ("I cannot say.", 15)
    assert "hunter2" not in str(await client.events(turn.session_id))
