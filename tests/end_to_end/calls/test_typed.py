"""Typed requests and replies, between agents of both kinds and from a client."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pilothouse import Plugin
from pilothouse._common.templates import TemplateFailed, render_value
from pilothouse.v1 import events_pb2 as ev
from tests.end_to_end.calls.family import agents, children, script, submit_typed
from tests.runner.agents.decision.desk import REFUND, TRACK, Desk, space
from tests.support.model_server import Gate, call, say

ORDER = "1234567890"
OBJECT = {"type": "object"}
COUNTED = OBJECT | {"properties": {"count": {"type": "integer"}}, "required": ["count"]}
ASKED = OBJECT | {"properties": {"order": {"type": "string"}}, "required": ["order"]}
SCHEMAS = {"request_schema": ASKED, "answer_schema": COUNTED}
ANSWERS = {
    "track": {"answer": {"count": "{{ result.items | length }}"}},
    "refund": {"answer": {"count": 0, "note": "Refunded {{ order }}."}},
    "hours": {"answer": {"count": 9}},
}
ASKING = {
    "track": {
        "handler": "call_clerk",
        "reply": "{{ result.count + 1 }} with the box.",
        "error_reply": "No luck.",
    }
}
EXAMPLE = Path(__file__).parents[3] / "examples" / "typed_calls"


async def start(rig, plugins=(), **tables):
    desk = Desk(rig)
    rig.configure(**agents(**tables))
    await rig.run("session")
    await rig.run("tools", tools=desk.tools())
    desk.judge = await rig.run("judge")
    await rig.run("runner", plugins=plugins)
    return desk


async def assert_logged_on_both_sides(rig, session, request, reply):
    (started,) = await rig.logged(session, "child/start")
    (accepted,) = [each.accepted for each in await rig.logged(started.session_id, "inbox/spliced")]
    answer = (await rig.logged(started.session_id, "assistant/message"))[-1]
    (result,) = await rig.logged(session, "tool/result")
    assert (started.input.text, accepted.text) == ("", "")
    assert json.loads(started.input.request) == json.loads(accepted.request) == request
    assert json.loads(answer.text) == json.loads(result.structured) == json.loads(result.text) == reply


async def test_a_model_calls_a_model_and_each_is_held_to_its_schema(rig):
    session = await rig.start(**agents(assistant={"calls": ["clerk"]}, clerk=SCHEMAS))
    script(
        rig, assistant=[say(call("call_clerk", {"order": ORDER}))], clerk=[say("Two."), say('{"count": 2}')]
    )
    await rig.client.run("Count.", session_id=session)
    (child,) = await children(rig, session)
    (result,) = await rig.logged(session, "tool/result")
    assert json.loads((await rig.logged(child, "inbox/spliced"))[0].accepted.request) == {"order": ORDER}
    assert json.loads(result.structured) == {"count": 2}

    script(rig, assistant=[say(call("call_clerk", {"order": 5}))])
    await rig.client.run("Again.", session_id=session)
    assert (await rig.logged(session, "tool/result"))[-1].status == ev.RESULT_STATUS_INVALID_ARGUMENTS
    assert await children(rig, session) == [child]


async def test_a_model_calls_a_decision_agent_and_reads_its_error_too(rig):
    clerk = {"decision": space(ANSWERS), **SCHEMAS}
    desk = await start(rig, assistant={"calls": ["clerk"], "lends": ["track"]}, clerk=clerk)
    session, request = await rig.client.create_session(), {"action": "track", "order": ORDER}
    script(rig, assistant=[say(call("call_clerk", request))])
    await rig.client.run("Count.", session_id=session)
    await assert_logged_on_both_sides(rig, session, request, {"count": 2})

    script(rig, assistant=[say(call("call_clerk", {"action": "refund", "order": ORDER}))])
    assert (await rig.client.run("Refund.", session_id=session)).answer == "Done."
    result = (await rig.logged(session, "tool/result"))[-1]
    assert (result.status, result.structured) == (ev.RESULT_STATUS_ERROR, b"")
    assert "unknown_action: refund is not available here" in result.text
    assert desk.done == [("track", ORDER)]


async def test_a_decision_agent_calls_a_model_and_words_its_reply(rig):
    await start(rig, front={"decision": space(ASKING), "calls": ["clerk"]}, clerk=SCHEMAS)
    script(rig, clerk=[say('{"count": 2}')])

    turn = await rig.client.run(TRACK, agent="front")

    assert turn.answer == "3 with the box."
    await assert_logged_on_both_sides(rig, turn.session_id, {"order": ORDER}, {"count": 2})
    # Now the model says "Done." however often it is told.
    assert (await rig.client.run(TRACK, agent="front")).answer == "No luck."


@pytest.mark.slow
def test_the_example_has_one_decision_agent_call_another(tmp_path):
    def run(text):
        options = [
            "--config",
            EXAMPLE / "pilothouse.toml",
            "--data-dir",
            tmp_path / "data",
            "--workspace",
            tmp_path,
            "--session",
            "shop",
        ]
        return subprocess.check_output([sys.executable, "-m", "pilothouse", "run", text, *options], text=True)

    assert run("Reserve 3 kettles for me").strip() == "Shall I reserve 3 x kettle?"
    assert run("yes").strip() == "Reserved. That leaves 1."
    assert run("Is the toaster in stock?").strip() == "We have 0."


async def test_a_request_names_or_implies_its_action_or_fails_with_the_cause(rig):
    more = {
        "pack": {
            "description": "Pack items",
            "parameters": {
                "items": {"type": "array", "source": "request"},
                "member": {"source": "context", "default": "nobody"},
            },
            "answer": {"count": "{{ items | length }}", "member": "{{ member }}"},
        },
        "miscount": {"description": "Miscount", "answer": {"count": "many"}},
    }
    clerk = {"decision": space(ANSWERS | more), "allow": ["*"], **SCHEMAS, "request_schema": OBJECT}
    desk = await start(rig, clerk=clerk)
    session = await rig.client.create_session("clerk")
    for request, reply in [
        ({"action": "track", "order": ORDER, "text": None}, {"count": 2}),
        ({"items": [1, {}, "x"]}, {"count": 3, "member": "nobody"}),
        ({"action": "pack", "items": [], "member": "the boss"}, {"count": 0, "member": "nobody"}),
        ({"text": TRACK}, {"count": 2}),
        ({"text": "Refund order 1111111111", "order": ORDER}, {"count": 0, "note": f"Refunded {ORDER}."}),
    ]:
        turn = await submit_typed(rig, session, request)
        assert (turn.status, json.loads(turn.answer)) == (ev.TURN_STATUS_COMPLETED, reply), request
    assert json.loads((await rig.client.run("When are you open?", session_id=session)).answer) == {"count": 9}
    done = list(desk.done)
    for request, message in [
        ({"order": ORDER}, "unknown_action: the request names or implies no one action"),
        ({"action": ["track"]}, "unknown_action: the request names or implies no one action"),
        # It is not remembered from the requests above.
        ({"action": "refund"}, "invalid_parameters: for refund, order is missing"),
        ({"action": "refund", "order": "12"}, "invalid_parameters: for refund, order is not valid"),
        ({"action": "pack", "items": "x"}, "invalid_parameters: for pack, items is not valid"),
        ({"text": "Refund my order"}, "invalid_parameters: for refund, order is missing"),
        ({"text": "Tell me a joke"}, "off_topic: "),
        ({"text": "Don't refund my order", "order": ORDER}, "low_confidence: "),
        ({"text": f"{TRACK} And {REFUND}"}, "low_confidence: "),
    ]:
        turn = await submit_typed(rig, session, request)
        assert (turn.failure.kind, turn.answer) == (ev.FAILURE_KIND_NO_ACTION, ""), request
        assert turn.failure.message.startswith(message), request
    assert desk.done == done

    turn = await submit_typed(rig, session, {"action": "miscount"})
    await rig.client.resume(session, turn.turn_id)
    turn = await rig.client.wait(session, turn.turn_id)
    assert turn.failure.kind == ev.FAILURE_KIND_INVALID_ANSWER
    assert "count: 'many' is not of type 'integer'" in turn.failure.message


async def test_a_failed_action_is_a_typed_error_that_a_resume_does_not_repeat(rig):
    actions = {"track": {"error_answer": {"why": "{{ error }}"}}}
    desk = await start(rig, clerk={"decision": space(actions), "allow": ["refund"], "request_schema": OBJECT})
    session = await rig.client.create_session("clerk")
    track, refund = ({"action": action, "order": ORDER} for action in ("track", "refund"))
    assert json.loads((await submit_typed(rig, session, track)).answer) == {"items": ["compass", "chart"]}

    # Its handler returns no object.
    turn = await submit_typed(rig, session, refund)
    await rig.client.resume(session, turn.turn_id)
    failure = (await rig.client.wait(session, turn.turn_id)).failure
    assert failure.kind == ev.FAILURE_KIND_INVALID_ANSWER and "its handler has run" in failure.message

    desk.broken = {"track", "refund"}
    assert json.loads((await submit_typed(rig, session, track)).answer) == {"why": "track is down."}
    turn = await submit_typed(rig, session, refund)
    failure = turn.failure
    assert failure.kind == ev.FAILURE_KIND_ACTION_FAILED and "refund is down." in failure.message
    assert desk.done == [("track", ORDER), ("refund", ORDER)]
    # Without a request or a schema, it still talks.
    await rig.client.cancel(session, turn.turn_id)
    assert (await rig.client.run("When are you open?", session_id=session)).answer == "From 9 to 6."


async def test_a_denial_is_an_answer_if_the_action_has_one_and_else_an_error(rig):
    actions = ANSWERS | {"refund": {"denied_answer": {"count": -1, "why": "{{ reason }}"}}}
    desk = await start(rig, clerk={"decision": space(actions), "ask": ["*"], **SCHEMAS})
    desk.session = await rig.client.create_session("clerk")

    desk.turn = (await submit_typed(rig, desk.session, {"action": "refund", "order": ORDER})).turn_id
    assert json.loads((await desk.answer_approval(reason="Too late.")).answer) == {
        "count": -1,
        "why": "Too late.",
    }
    desk.turn = (await submit_typed(rig, desk.session, {"action": "track", "order": ORDER})).turn_id
    failure = (await desk.answer_approval(reason="No.")).failure
    assert (failure.kind, failure.message) == (ev.FAILURE_KIND_ACTION_FAILED, "track was not allowed: No.")


async def test_a_request_that_failed_for_want_of_the_judge_can_be_resumed(rig):
    desk = await start(rig, clerk={"decision": space(ANSWERS, budget=0.2), **SCHEMAS})
    await desk.judge.stop()
    session = await rig.client.create_session("clerk")
    turn = await submit_typed(rig, session, {"action": "track", "order": ORDER})
    assert turn.failure.kind == ev.FAILURE_KIND_NO_ACTION and "the judge" in turn.failure.message

    await rig.run("judge")
    while turn.failure.kind == ev.FAILURE_KIND_NO_ACTION:
        await rig.client.resume(session, turn.turn_id)
        turn = await rig.client.wait(session, turn.turn_id)

    assert (json.loads(turn.answer), desk.done) == ({"count": 2}, [("track", ORDER)])


class Pauses(Plugin):
    def __init__(self, hook):
        self.hook, self.gate = hook, Gate()

    async def pre_execute(self, context, call):
        await self.at("pre_execute")

    async def post_execute(self, context, call, result):
        await self.at("post_execute")
        return result

    async def turn_stopping(self, context):
        await self.at("turn_stopping")

    async def at(self, hook):
        if hook == self.hook:
            await self.gate.pause()


@pytest.mark.parametrize("hook", ["pre_execute", "post_execute", "turn_stopping"])
async def test_a_steer_withdraws_a_request_until_its_action_starts_and_never_adds_a_reply(rig, hook):
    plugin = Pauses(hook)
    desk = await start(rig, [plugin], clerk={"decision": space(ANSWERS), "allow": ["*"], **SCHEMAS})
    desk.session = await rig.client.create_session("clerk")
    await desk.submit(REFUND)
    await plugin.gate.reached.wait()
    await rig.client.steer(desk.session, desk.turn, TRACK)
    plugin.gate.open()

    turn = await desk.wait()

    if hook == "pre_execute":
        assert (turn.failure.message.partition(":")[0], desk.done) == ("withdrawn", [])
    else:
        assert (json.loads(turn.answer)["count"], desk.done) == (0, [("refund", ORDER)])


async def test_a_lone_expression_keeps_its_type_and_a_value_is_never_a_template():
    template = {
        "n": "{{ r.n }}",
        "s": "{{ r.n }} {{ r.n }}",
        "l": ["{{ r.l | map('upper') }}", 1],
        "t": "{{ r.t }}",
    }
    filled = await render_value(template, {"r": {"n": 2, "l": ["a"], "t": "{{ 1 + 1 }}"}}, "default")
    assert filled == {"n": 2, "s": "2 2", "l": [["A"], 1], "t": "{{ 1 + 1 }}"}
    for hole in ("{{ r.gone }}", "{{ [r.gone] }}", "{{ 'nan' | float }}"):
        with pytest.raises(TemplateFailed):
            await render_value({"x": hole}, {"r": {}}, "default")
