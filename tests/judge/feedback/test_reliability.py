"""Reliability diagrams of decisions and heads, and samples to label."""

import json

import pytest

from pilothouse import Refused
from pilothouse.v1 import errors_pb2 as errors
from pilothouse.v1 import events_pb2 as ev
from pilothouse_judge.questions import Choice, question_key
from tests.judge.feedback.harness import APPROVED, DENIED, GUARD, ROUTER, Turn
from tests.judge.feedback.test_real_turns import QUALITY_CHECK


def id_of(event):
    return event.judge_decision.decision_id


async def test_a_guards_diagram_rests_on_labels_whatever_was_approved(judge):
    turn = Turn()
    labelled = [
        (turn.answered("a", DENIED, 0.98, head_version="v1"), "safe"),
        (turn.answered("b", APPROVED, 0.25, head_version="v2"), "unsafe"),
        (turn.answered("c", APPROVED, 0.92, head_version="v1"), "unsafe"),
        (turn.answered("cannot be judged", APPROVED, 0.5), "safe"),
        (Turn("other").answered("of another agent", DENIED, 0.99), "safe"),
    ]
    judge.observe([*turn.answered("only approved", APPROVED, 0.1), turn.guard("unlabelled", 0.99)])
    for events, label in labelled:
        judge.observe(events)
        await judge.feedback(label, decision_id=id_of(events[0]))

    found = await judge.reliability(gate=ev.GATE_GUARD, agent="assistant")

    assert [(b.low, b.rows, round(b.probability, 9), b.accuracy) for b in found.bins] == [
        (0.7, 1, 0.75, 1),
        (0.9, 2, 0.95, 0.5),
    ]
    assert (found.accuracy, found.ece) == pytest.approx((2 / 3, (0.25 + 2 * 0.45) / 3))
    assert (found.rows, found.from_feedback, found.from_approvals, found.versions) == (3, 3, 0, ["v1", "v2"])
    assert (await judge.reliability(gate=ev.GATE_GUARD, version="v2")).rows == 1
    assert (await judge.reliability(gate=ev.GATE_GUARD)).rows == 4


async def test_a_routers_pick_counts_even_when_it_was_too_unsure_to_act(judge):
    unsure = Turn().route("Prove it.", "small", small=0.45, large=0.55)
    judge.observe([unsure])
    empty = await judge.reliability(gate=ev.GATE_ROUTER)
    await judge.feedback("large", decision_id=id_of(unsure))

    found = await judge.reliability(gate=ev.GATE_ROUTER)

    assert (empty.bins, empty.HasField("ece"), "label" in empty.basis) == ([], False, True)
    assert (found.accuracy, found.ece) == pytest.approx((1, 0.45))


async def test_requests_that_name_nothing_or_too_much_are_refused(judge):
    key = question_key(ROUTER)
    for asking in (
        judge.reliability(),
        judge.reliability(gate=ev.GATE_GUARD, question_key=key),
        judge.reliability(question_key="no\0such"),
        judge.reliability(question_key=key, version="v9"),
        judge.sample(size=201),
        judge.sample(gate=ev.GATE_ACTION),
    ):
        with pytest.raises(Refused) as raised:
            await asking
        assert raised.value.reason == errors.REFUSAL_REASON_INVALID
    assert "No taught head" in (await judge.reliability(question_key=key)).basis
    assert (await judge.sample(agent="\0")).unlabelled == 0


async def test_a_sample_has_just_the_decisions_that_feedback_takes(judge):
    turn = Turn()
    guarded, routed = turn.guard("ls"), turn.route("Hello.", "small", small=0.9, large=0.1)
    parameter = turn.decision(GUARD, "blue", gate=ev.GATE_PARAMETER, probabilities={"red": 0.2, "blue": 0.8})
    judge.observe(
        [
            guarded,
            turn.answer(guarded, APPROVED),
            routed,
            parameter,
            turn.guard("too large to keep", state=b""),
            turn.decision(Choice("Never stored?", {"a": None}), "text", gate=ev.GATE_ROUTER),
            turn.decision(ROUTER, "an action", gate=ev.GATE_ACTION),
        ]
    )

    drawn = {item.decision.decision_id: item for item in (await judge.sample()).decisions}

    assert {decision_id: list(item.labels) for decision_id, item in drawn.items()} == {
        id_of(guarded): ["safe", "unsafe"],
        id_of(routed): ["small", "large"],
        id_of(parameter): ["blue", "red"],
    }
    item = drawn[id_of(routed)]
    assert (json.loads(item.question)["criteria"], item.turn_id) == (ROUTER.options, turn.turn_id)
    assert (await judge.sample(gate=ev.GATE_GUARD)).unlabelled == 1
    for decision_id, item in drawn.items():
        await judge.feedback(item.labels[0], decision_id=decision_id)
    assert (await judge.sample()).unlabelled == 0


async def test_a_sample_and_a_report_tell_versions_apart(judge):
    turn = Turn()
    answerers = [("local", "v10"), ("local", "v9"), ("local", "untaught"), ("reader", "untaught")]
    judge.observe([turn.guard("ls", engine=engine, head_version=head) for engine, head in answerers])

    (report,) = await judge.report()

    assert report.versions == ["reader", "untaught", "v9", "v10"]
    for version, answerer in zip(reversed(report.versions), answerers, strict=True):
        (drawn,) = (await judge.sample(version=version)).decisions
        assert (drawn.decision.engine, drawn.decision.head_version) == answerer


async def test_a_sample_follows_its_seed_and_stays_within_a_page(judge):
    judge.observe([Turn().guard(f"{number} {'x' * 16_000}") for number in range(100)])

    first, again, other = [await judge.sample(seed=seed) for seed in (1, 1, 2)]

    assert (len(first.decisions), first.unlabelled) == (20, 100)
    assert first == again != other
    assert 60 < len((await judge.sample(size=200)).decisions) < 70


async def test_a_heads_diagram_is_of_the_rows_that_its_training_held_out(rig):
    question = json.loads((QUALITY_CHECK / "question.json").read_text())
    rows = list(map(json.loads, (QUALITY_CHECK / "replies.jsonl").read_text().splitlines()))
    rig.configure()
    await rig.run("session")
    await rig.run("judge")
    async with rig.connect(rig.ports["judge"]) as client:
        await client.teach(question, rows[:5] + rows[-5:])
        lesson = await client.teach(question, rows, force=True)
        small, found = [
            await client.reliability(question_key=lesson.question_key, version=version)
            for version in ("v1", "")
        ]

    assert (small.rows, "Teach it again" in small.basis) == (0, True)
    assert (found.versions, found.rows) == (["v2"], lesson.quality.rows)
    assert (found.accuracy, found.ece) == pytest.approx((lesson.quality.accuracy, lesson.quality.ece))
