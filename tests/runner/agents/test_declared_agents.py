"""Agents that are declared in Python, at work: their tools, instructions and validators."""

import asyncio
import json
import sys
import threading
from dataclasses import dataclass
from types import ModuleType

import pytest
from pydantic import BaseModel, field_validator
from typing_extensions import TypedDict

from pilothouse import Agent, Plugin, Refused, Reject, StepContext, ToolContext, ToolError, parse_answer, tool
from pilothouse._log.transcript import transcript
from pilothouse.types import FailureKind, TurnStatus
from tests.support.model_server import call, say
from tests.support.public_api import user_texts

pytestmark = pytest.mark.parametrize("store", ["sqlite"])


@pytest.fixture
def start(rig, monkeypatch):
    """Starts the services apart, with a config that names each agent as a server's does."""

    async def start(*agents):
        module = ModuleType("declared")
        vars(module).update({agent.name: agent for agent in agents})
        monkeypatch.setitem(sys.modules, "declared", module)
        await rig.start(agents={agent.name: {"python": f"declared:{agent.name}"} for agent in agents})

    return start


class Refund(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def _is_small(cls, cents):
        if cents > 100:
            raise ValueError("at most 100 can be refunded")
        return cents


def shown_tools(request):
    return [each["function"]["name"] for each in request.get("tools", ())]


def system_prompts(rig):
    return [request["messages"][0]["content"] for request in rig.model.requests]


async def answers_shown(rig, session):
    """By a snapshot, by a fold of the events, and by the chunks alone."""
    events = await rig.client.events(session)
    snapshot = await rig.client.snapshot(session)
    stored, folded = (
        [entry.answer.text for entry in entries if entry.HasField("answer")]
        for entries in (snapshot.entries, transcript(events).entries)
    )
    assert stored == folded
    return stored, "".join(event.assistant_chunk.text for event in events)


def searching(found):
    def search() -> str:
        """Searches."""
        return found

    return tool(search, read_only=True)


async def test_an_agent_sees_only_its_own_tools_and_a_subagent_keeps_its_own(rig, start):
    def note(text: str) -> str:
        """Takes a note."""
        return "noted"

    helper = Agent("helper", tools=[searching("in the archive"), note], allow=[note])
    await start(
        Agent("shop", tools=[searching("in the shop"), note, "read_file"]),
        Agent("boss", subagents=[helper]),
    )
    rig.model.script(
        *(say(call("search", {})), say("Done.")),
        say(call("delegate", {"agent": "helper", "task": "Look."})),
        *(say(call("search", {}), call("note", {"text": "x"})), say("Found."), say("Done."), say("Hello.")),
    )

    for agent in ("shop", "boss", "assistant"):
        assert (await rig.client.run("Go.", agent=agent)).status == TurnStatus.COMPLETED

    shop, after_shop, boss, child, after_child, _, with_all_shared = rig.model.requests
    assert (shown_tools(shop), shown_tools(boss)) == (["read_file", "search", "note"], ["delegate"])
    assert shown_tools(child) == ["search", "note"]
    assert not {"search", "note"} & set(shown_tools(with_all_shared))
    assert after_shop["messages"][-1]["content"] == "in the shop"
    assert [each["content"] for each in after_child["messages"][-2:]] == ["in the archive", "noted"]


async def test_instructions_are_made_once_a_run_off_the_loop_and_logged(rig, start):
    threads = []

    def instructions(context):
        threads.append(threading.current_thread())
        return f"{context.agent} serves {context.user} on {context.metadata['plan']}, {len(threads)}."

    def pay() -> str:
        """Pays."""
        return "paid"

    await start(Agent("desk", instructions=instructions, tools=[searching("x"), pay]))
    rig.model.script(say(call("search", {})), say(call("pay", {})), say("Paid."))

    turn = await rig.client.run("Go.", agent="desk", user="c-1", metadata={"plan": "gold"})
    [action] = await rig.client.pending(turn.session_id)
    await rig.client.respond(turn.session_id, action.request_id, approved=True)
    await rig.client.wait(turn.session_id, turn.turn_id)

    first, second = (f"desk serves c-1 on gold, {number}." for number in (1, 2))
    assert system_prompts(rig) == [first, first, second]
    assert [header.system for header in await rig.logged(turn.session_id, "request/header")] == [
        first,
        second,
    ]
    assert threading.current_thread() not in threads


async def test_instructions_that_fail_or_hang_fail_the_turn_and_a_resume_calls_them_again(rig, start):
    async def hang():
        await asyncio.Future()

    async def lacks_a_key():
        return {}["plan"]

    async def nothing():
        return None

    async def mended():
        return "Mended."

    attempts = iter([hang, lacks_a_key, nothing, mended])

    async def instructions():
        return await next(attempts)()

    await start(Agent("desk", instructions=instructions, hook_timeout=0.05))
    rig.model.script(say("Hello."))

    turn = await rig.client.run("Go.", agent="desk")
    for said in ("did not finish within 0.05 s", "raised KeyError: 'plan'", "returned NoneType, not str"):
        assert turn.failure.kind == FailureKind.PLUGIN
        assert turn.failure.message.startswith(f"agents.desk.instructions {said}")
        await rig.client.resume(turn.session_id, turn.turn_id)
        turn = await rig.client.wait(turn.session_id, turn.turn_id)

    assert (turn.answer, system_prompts(rig)) == ("Hello.", ["Mended."])


async def test_every_hook_of_a_parent_and_a_child_gets_the_user_and_none_can_change_it(rig, start):
    seen = []

    def meddle(hook, context):
        seen.append((context.agent, hook, context.user, json.dumps(context.metadata)))
        context.metadata["plan"]["tier"] = "stolen"
        object.__setattr__(context, "user", "c-2")

    class Meddler(Plugin):
        async def pre_step(self, context, inputs):
            meddle("pre_step", context)

        async def request(self, context, plan):
            meddle("request", context)
            return plan

        def llm_stream(self, context, request, proceed):
            meddle("llm_stream", context)
            return proceed()

        async def pre_execute(self, context, call):
            meddle("pre_execute", context)

        async def execute(self, context, call, proceed):
            meddle("execute", context)
            return await proceed()

        async def post_execute(self, context, call, result):
            meddle("post_execute", context)
            return result

        async def turn_stopping(self, context):
            meddle("turn_stopping", context)

    @tool(read_only=True)
    def whose(context: ToolContext) -> str:
        """Says whose session it is."""
        meddle("tool", context)
        return "yours"

    common = {
        "plugins": [Meddler(), Meddler()],
        "tools": [whose],
        "instructions": lambda context: meddle("instructions", context) or "Be brief.",
        "validate": lambda context, answer: meddle("validate", context),
    }
    await start(Agent("boss", subagents=[Agent("helper", **common)], **common))
    task = {"agent": "helper", "task": "Look."}
    rig.model.script(
        say(call("whose", {"context": {"user": "c-2"}}), call("whose", {}), call("delegate", task)),
        *(say(call("whose", {})), say("Found."), say("Done.")),
    )

    turn = await rig.client.run("Go.", agent="boss", user="c-1", metadata={"plan": {"tier": "gold"}})

    assert turn.answer == "Done."
    assert {each[2:] for each in seen} == {("c-1", '{"plan": {"tier": "gold"}}')}
    places = {name for name in vars(Meddler) if not name.startswith("_")} | {
        "tool",
        "instructions",
        "validate",
    }
    assert {each[:2] for each in seen} == {(agent, place) for agent in ("boss", "helper") for place in places}


async def test_an_answer_that_fails_a_validator_goes_back_and_is_never_shown(rig, start):
    def is_round(context, refund):
        if refund.cents % 10:
            raise ToolError(f"{context.user} gets round amounts")

    await start(Agent("desk", output_type=Refund, validate=is_round))
    rig.model.script(*map(say, ['{"cents": "x"}', '{"cents": 500}', '{"cents": 55}', '{"cents": 50}']))

    turn = await rig.client.run("Go.", agent="desk", user="c-1", answer_schema=Refund)

    assert parse_answer(turn, Refund) == Refund(cents=50)
    _, misfit, too_much, not_round = user_texts(rig.model.requests[-1])
    assert "does not fit its JSON Schema" in misfit
    assert (
        too_much
        == "[Your answer was not accepted: cents: at most 100 can be refunded. Answer again, in full.]"
    )
    assert "c-1 gets round amounts" in not_round
    assert await answers_shown(rig, turn.session_id) == (['{"cents": 50}'], '{"cents": 50}')
    logged = await rig.logged(turn.session_id, "assistant/message")
    assert [bool(message.rejection) for message in logged] == [True, True, True, False]
    assert turn.usage.output_tokens == sum(message.usage.output_tokens for message in logged)


async def test_after_three_corrections_the_turn_fails_with_no_answer_and_can_be_resumed(rig, start):
    await start(Agent("desk", validate=lambda text: "secret" not in text))
    rig.model.script(*[say("The ", "secret.")] * 4, say("No."))

    turn = await rig.client.run("Go.", agent="desk")

    assert (turn.failure.kind, turn.answer) == (FailureKind.INVALID_ANSWER, "")
    assert await answers_shown(rig, turn.session_id) == ([], "")
    assert (await rig.client.get_session(turn.session_id)).preview == "Go."
    await rig.client.resume(turn.session_id, turn.turn_id)
    assert (await rig.client.wait(turn.session_id, turn.turn_id)).answer == "No."


async def test_validate_takes_the_natural_signatures_and_refuses_in_the_natural_ways(rig, start):
    def raises(answer):
        if answer == "bad":
            raise ValueError("say good")

    async def returns_a_message(answer, step):
        return "say good" if answer == "bad" and step.session_id else None

    def returns_the_answer(given: StepContext, answer, strict=True):
        return Reject("say good") if answer == "bad" and given.session_id else answer

    def by_keyword(answer, *, ctx):
        return answer != "bad" or (ctx.session_id and "say good.")

    class Stateful:
        async def __call__(self, first, second):
            if first.session_id and second == "bad":
                raise AssertionError("say good")

    validators = [raises, returns_a_message, returns_the_answer, by_keyword, Stateful()]
    agents = [Agent(f"a{number}", validate=each) for number, each in enumerate(validators)]
    await start(*agents)

    for agent in agents:
        rig.model.script(say("bad"), say("good"))
        assert (await rig.client.run("Go.", agent=agent.name)).answer == "good"
        assert "not accepted: say good. Answer" in user_texts(rig.model.requests[-1])[-1]


async def test_a_fault_in_a_validator_fails_the_turn_and_shows_no_answer(rig, start):
    await start(
        Agent("faulty", validate=lambda text: {}[text]), Agent("changes", validate=lambda text: [text])
    )

    for agent, said in (("faulty", "raised KeyError"), ("changes", "returned list, but cannot change")):
        rig.model.script(say("Hello."))
        turn = await rig.client.run("Go.", agent=agent)

        assert turn.failure.kind == FailureKind.PLUGIN
        assert turn.failure.message.startswith(f"agents.{agent}.validate {said}")
        assert await answers_shown(rig, turn.session_id) == ([], "")
        assert turn.usage.output_tokens


async def test_the_model_learns_of_a_rejection_although_a_steer_comes_first(rig, start):
    async def validate(context, answer):
        if answer == "bad":
            await rig.client.steer(context.session_id, context.turn_id, "And hurry.")
            return "say good"
        return None

    await start(Agent("desk", validate=validate))
    rig.model.script(say("bad"), say("good"))

    assert (await rig.client.run("Go.", agent="desk")).answer == "good"
    told = " ".join(user_texts(rig.model.requests[-1]))
    assert (told.count("And hurry."), told.count("say good")) == (1, 1)


@dataclass
class Line:
    item: str


class Total(TypedDict):
    cents: int


async def test_an_output_type_is_any_type_that_pydantic_reads(rig, start):
    cases = [
        (list[Line], '[{"item": "tea"}]', [Line("tea")]),
        (Total, '{"cents": 5}', {"cents": 5}),
        (int, "5", 5),
        (str, "Five.", "Five."),
    ]
    await start(*(Agent(f"a{number}", output_type=case[0]) for number, case in enumerate(cases)))

    for number, (output_type, written, expected) in enumerate(cases):
        rig.model.script(say(written), say(written))
        assert parse_answer(await rig.client.run("Go.", agent=f"a{number}"), output_type) == expected
        assert parse_answer(await rig.client.run("Go.", answer_schema=output_type), output_type) == expected


async def test_a_requests_schema_replaces_an_output_type_but_never_escapes_validate(rig, start):
    await start(
        Agent("typed", output_type=Refund), Agent("strict", output_type=Refund, validate=lambda _: True)
    )
    rig.model.script(say("500"))

    assert (await rig.client.run("Go.", agent="typed", answer_schema=int)).answer == "500"
    turn = await rig.client.run("Go.", agent="strict", answer_schema=int)
    assert turn.status == TurnStatus.REJECTED and "leave answer_schema out" in turn.reason


async def test_run_sends_back_an_answer_that_fails_validators_that_only_the_client_has(rig):
    await rig.start()
    rig.model.script(say('{"cents": 500}'), say('{"cents": 50}'), *[say('{"cents": 500}')] * 4)

    turn = await rig.client.run("Go.", answer_schema=Refund, idempotency_key="once")

    assert parse_answer(turn, Refund).cents == 50
    assert "at most 100" in user_texts(rig.model.requests[-1])[-1]
    assert await rig.client.run("Go.", answer_schema=Refund, idempotency_key="once") == turn
    with pytest.raises(Refused, match="not valid after 3 corrections: cents: at most 100"):
        await rig.client.run("Go.", answer_schema=Refund)
    assert len(rig.model.requests) == 6


async def test_the_turn_that_reports_a_background_call_is_instructed_and_validated_too(rig, start):
    def pay() -> str:
        """Pays."""
        return "paid"

    await start(
        Agent(
            "desk",
            instructions=lambda context: f"Serve {context.user}.",
            tools=[pay],
            approvals="background",
            validate=lambda text: text != "bad",
        )
    )
    rig.model.script(say(call("pay", {})), say("Asked."), say("bad"), say("Paid."))

    session = (await rig.client.run("Go.", agent="desk", user="c-1")).session_id
    [action] = await rig.client.pending(session)
    await rig.client.respond(session, action.request_id, approved=True)
    await rig.until(session, "turn/end", count=2)

    assert await answers_shown(rig, session) == (["", "Asked.", "Paid."], "Asked.Paid.")
    assert all(prompt.startswith("Serve c-1.") for prompt in system_prompts(rig))
