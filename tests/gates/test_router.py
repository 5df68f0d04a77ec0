"""The router, in real turns."""

import pytest

from pilothouse import ConfigError
from pilothouse.errors import unavailable
from pilothouse.v1 import events_pb2 as ev
from tests.support.model_server import call, say

WRITE = call("write_file", {"path": "a.txt", "content": "a"})


async def start(rig, mode="enforce", strong=None, **router):
    strong = {"base_url": rig.model.url, "model": "strong-1", "description": "Hard work.", **(strong or {})}
    agent = {"model": "main", "router": {"mode": mode, **router}}
    return await rig.start(agent=agent, model={"description": "Easy work."}, models={"strong": strong})


def models_asked(rig):
    return [request["model"] for request in rig.model.requests]


async def test_one_choice_holds_across_a_turns_runs_and_the_next_turn_gets_its_own(rig, judge):
    session = await start(rig)
    judge.answers = [{"strong": 0.9}, {"main": 0.8}]
    rig.model.script(say(WRITE), say("Done."), say("Hello."))

    turn = await rig.client.run("Prove it.", session_id=session)
    await rig.runner.stop()
    await rig.run("runner")
    [action] = await rig.client.pending(session)
    await rig.client.respond(session, action.request_id, approved=True)
    await rig.client.wait(session, turn.turn_id)
    await rig.client.run("Hi.", session_id=session)

    assert models_asked(rig) == ["strong-1", "strong-1", "scripted"]
    assert judge.states == ["Prove it.", "Hi."]
    first, _ = await rig.logged(session, "judge/decision")
    assert (first.gate, first.mode, first.verdict) == (ev.GATE_ROUTER, ev.GATE_MODE_ENFORCE, "strong")
    assert (first.applied, first.threshold, first.head_version) == (True, 0.6, "v7")
    assert dict(first.probabilities) == pytest.approx({"strong": 0.9, "main": 0.1})


@pytest.mark.parametrize(
    ("answer", "strong", "reason"),
    [
        ({"strong": 0.55}, {}, "low confidence"),
        ({"strong": 0.9}, {"max_tools": 0}, "strong cannot take 6 tools"),
        (unavailable("it is stopping"), {}, "the judge failed: it is stopping"),
    ],
)
async def test_the_default_model_is_used(rig, judge, answer, strong, reason):
    session = await start(rig, strong=strong)
    judge.answers = [answer]
    rig.model.script(say("Done."))

    await rig.client.run("Prove it.", session_id=session)

    [decision] = await rig.logged(session, "judge/decision")
    assert models_asked(rig) == ["scripted"]
    assert (decision.verdict, decision.applied, decision.reason) == ("main", False, reason)


@pytest.mark.parametrize(("sureness", "before"), [(0.9, ""), (0.55, "low confidence; ")])
async def test_the_decision_says_when_the_question_was_not_read(rig, judge, sureness, before):
    session = await start(rig)
    judge.answers, judge.unread = [{"strong": sureness}], "there was no time"
    rig.model.script(say("Done."))

    await rig.client.run("Prove it.", session_id=session)

    [decision] = await rig.logged(session, "judge/decision")
    assert decision.reason == f"{before}the question was not read: there was no time"


async def test_a_judge_past_its_budget_is_a_failure(rig, judge):
    session = await start(rig, budget=0.05)
    judge.answers = [{"strong": 0.9}]
    judge.may_answer.clear()
    rig.model.script(say("Done."))

    assert (await rig.client.run("Prove it.", session_id=session)).answer == "Done."

    [decision] = await rig.logged(session, "judge/decision")
    assert (decision.failed, decision.reason) == (True, "the judge took over 0.05 s")


async def test_shadow_holds_nothing_up_and_is_logged_after_the_turn(rig, judge):
    session = await start(rig, "shadow", budget=100)
    judge.answers = [{"strong": 0.9}]
    judge.may_answer.clear()
    rig.model.script(say("Done."))

    turn = await rig.client.run("Prove it.", session_id=session)
    judge.may_answer.set()
    event = await rig.until(session, "judge/decision")

    assert (turn.answer, models_asked(rig)) == ("Done.", ["scripted"])
    assert (await rig.types(session))[-2:] == ["turn/end", "judge/decision"]
    assert (event.turn_id, event.ignorable) == (turn.turn_id, True)
    decision = event.judge_decision
    assert (decision.mode, decision.verdict, decision.applied) == (ev.GATE_MODE_SHADOW, "strong", False)


@pytest.mark.parametrize("store", ["sqlite"])
@pytest.mark.parametrize(
    ("models", "problem"), [([], "nothing to choose between"), (["main", "typo"], "not a described model")]
)
async def test_bad_candidates_stop_the_start(rig, models, problem):
    with pytest.raises(ConfigError, match=problem):
        await rig.start(agent={"router": {"mode": "shadow", "models": models}}, model={"description": "Any."})
