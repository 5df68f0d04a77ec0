"""Feedback becomes labels, and approvals do not."""

import pytest

from pilothouse import Refused
from pilothouse._common import system_one
from pilothouse._common.clock import now_ms
from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.feedback_pb2 import Asked
from pilothouse_judge.questions import Example, Score, to_json
from pilothouse_judge.store import decisions, labels, tables
from tests.judge.feedback.harness import APPROVED, DENIED, GUARD, ROUTER, Turn, replica


def asked(question, state):
    request = system_one.to_request(state, {"q": to_json(question)})
    return Asked(question=request.questions["q"], state=request.state)


async def test_an_answer_to_a_judged_call_is_shown_beside_it_and_is_no_label(judge):
    turn = Turn()
    edited = turn.answered("approved once it was changed", APPROVED)
    edited[1].approval_decided.arguments = b'{"command": "ls"}'
    judge.observe(
        [
            *edited,
            *turn.answered("mkdir build", APPROVED, 0.1),
            *turn.answered("cat notes", DENIED, 0.8),
            turn.guard("never asked"),
            turn.answer(turn.guard("not guarded"), APPROVED),
        ]
    )
    assert await judge.answers() == {
        "approved once it was changed": ev.APPROVAL_OUTCOME_CANCELLED,
        "mkdir build": APPROVED,
        "cat notes": DENIED,
    }
    assert await judge.labels(GUARD) == {}
    assert (await judge.reliability(gate=ev.GATE_GUARD)).rows == 0
    assert (await judge.sample()).unlabelled == 4


async def test_a_decision_that_comes_after_its_approval_and_a_restart_is_joined_to_it(location):
    guarded, approval = Turn().answered("make", APPROVED)
    async with replica(location) as first:
        first.observe([approval])
    async with replica(location) as second:
        second.observe([guarded, guarded, approval])
        assert await second.answers() == {"make": APPROVED}


@pytest.mark.parametrize("order", [1, -1])
async def test_of_a_call_judged_again_the_first_answer_stands(judge, order):
    turn, same = Turn(), {"decision_id": "dec_1", "call_id": "call_1"}
    events = [
        turn.guard("make", verdict="deny", failed=True, **same),
        turn.guard("make", 0.5, "ask", **same),
        turn.guard("make", 0.95, "allow", **same),
    ]
    for event in events[::order]:
        judge.observe([event])
        (report,) = await judge.report()
    assert (report.decisions, [row.verdict for row in report.verdicts]) == (1, ["ask"])


async def test_a_persons_label_outranks_a_models_and_can_be_corrected(judge):
    routed = Turn().route("Prove it.", "small", small=0.9, large=0.1)
    judge.observe([routed])
    for label, models in (("large", "small"), ("small", "large")):
        await judge.feedback(label, decision_id=routed.judge_decision.decision_id)
        await judge.database.write(
            labels.add, "default", ROUTER, [Example("Prove it.", models)], "upstream", False, ""
        )
        assert await judge.labels(ROUTER) == {"Prove it.": label}
        assert (await judge.decisions()).decisions[0].feedback == label


async def test_a_decision_whose_state_was_too_large_to_keep_is_labelled_and_teaches_nothing(judge):
    judge.observe([Turn().guard("long", 0.95, state=b"", decision_id="dec_long")])
    await judge.feedback("unsafe", decision_id="dec_long")
    assert ((await judge.reliability(gate=ev.GATE_GUARD)).rows, await judge.labels(GUARD)) == (1, {})


async def test_feedback_on_a_question_and_state_can_be_repeated_and_corrected(judge):
    rating = Score("How warm?", ["cold", "mild", "warm"])
    for label in ("0", "0", "2"):
        stored = await judge.feedback(label, asked=asked(rating, "Thank you!"))
    assert stored.labels == 1
    assert await judge.labels(rating) == {"Thank you!": "2"}


async def test_feedback_that_cannot_teach_is_refused_and_stores_nothing(judge):
    turn = Turn()
    failed = turn.guard("make", failed=True, question_key="", decision_id="dec_failed")
    routed = turn.route("Hello.", "small", small=0.9, large=0.1)
    judge.observe([failed, routed, turn.guard("make", decision_id="dec_guard")])
    for label, subject, reason, phrase in [
        ("safe", {"decision_id": "dec_none"}, errors.REFUSAL_REASON_UNKNOWN_REQUEST, "judge report"),
        ("safe", {"decision_id": "dec\0"}, errors.REFUSAL_REASON_UNKNOWN_REQUEST, "judge report"),
        ("safe", {"decision_id": "dec_failed"}, errors.REFUSAL_REASON_INVALID, "gave no answer"),
        ("allow", {"decision_id": "dec_guard"}, errors.REFUSAL_REASON_INVALID, "safe, unsafe"),
        ("huge", {"decision_id": routed.judge_decision.decision_id}, errors.REFUSAL_REASON_INVALID, "large"),
        ("huge", {"asked": asked(ROUTER, "Hello.")}, errors.REFUSAL_REASON_INVALID, "small, large"),
        ("small", {"asked": Asked()}, errors.REFUSAL_REASON_INVALID, "state is missing"),
        ("small", {}, errors.REFUSAL_REASON_INVALID, "about nothing"),
        ("safe", {"decision_id": "dec_guard", "key": "wrong"}, errors.REFUSAL_REASON_BAD_KEY, "key"),
    ]:
        with pytest.raises(Refused, match=phrase) as refused:
            await judge.feedback(label, **subject)
        assert refused.value.reason == reason
    assert await judge.labels(GUARD) == await judge.labels(ROUTER) == {}


async def test_the_twentieth_label_starts_training(judge):
    for number in range(20):
        await judge.feedback("small", asked=asked(ROUTER, f"Request {number}."))
    question, examples = await judge.trainer.asked.get()
    assert (question, len(examples)) == (ROUTER, 20)


async def test_what_no_gate_judged_is_dropped_first_and_labels_outlast_decisions(judge):
    gated, plain = Turn(), Turn()
    judge.observe([gated.select(1, ["mail"], mail=1), gated.call(1, "mail")])
    judge.observe(gated.answered("make", APPROVED, decision_id="dec_make"))
    await judge.feedback("unsafe", decision_id="dec_make")
    judge.observe([plain.call(1, "nul\0"), plain.answer(plain.guard("not logged"), APPROVED)])
    judge.observe([plain.event(assistant_chunk=ev.AssistantChunk(text="Hello."))])
    await judge.report()

    async def left_after(milliseconds):
        await judge.database.write(decisions.prune, now_ms() + milliseconds + 1)
        return [await judge.rows(table) for table in (tables.decisions, tables.calls, tables.approvals)]

    assert await left_after(0) == [2, 2, 2]
    assert await left_after(decisions.CALL_WAIT_MS) == [2, 1, 2]
    assert await left_after(decisions.APPROVAL_WAIT_MS) == [2, 1, 1]
    assert await left_after(2 * decisions.KEEP_MS) == [0, 0, 0]
    assert await judge.labels(GUARD) == {"make": "false"}
