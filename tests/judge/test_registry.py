"""Teaching and promotion, over gRPC and with the real encoder."""

import asyncio

import grpc
import pytest
import sqlalchemy as sa

from pilothouse import AsyncClient, Refused
from pilothouse._common.channels import bearer
from pilothouse._common.system_one import to_question, to_request
from pilothouse._gates.guard import QUESTIONS
from pilothouse.config._root import Config
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import judge_pb2 as pb
from pilothouse.v1.judge_pb2 import Quality
from pilothouse_judge.questions import Example, Noul, question_key
from pilothouse_judge.registry import Trigger, should_promote
from pilothouse_judge.store import labels
from pilothouse_judge.training.pipeline import TrainedHead
from pilothouse_judge.validation import read_question
from tests.judge.feedback.harness import eventually
from tests.judge.harness import KEYS, REFUND, TEAM, serving
from tests.judge.tickets import DESK, FEW, PARCEL, ROWS, SWAPPED


@pytest.fixture
def database(location, encoder_files, monkeypatch):
    monkeypatch.setattr("pilothouse_judge.registry._REFRESH_SECONDS", 0.05)
    return location


async def answer(judge, question=DESK, state=PARCEL):
    return (await judge.client.decide_raw(to_request(state, {"any name": question}))).answers["any name"]


async def once_served_by(version, judge):
    return await eventually(lambda: answer(judge), lambda given: given.head_version == version)


async def test_every_replica_follows_teaching_promotion_and_rollback(database):
    async with serving(database=database) as first, serving(database=database) as second:
        untaught = await answer(second)
        assert (untaught.engine, untaught.head_version) == ("local", "untaught")
        progress = []

        lesson = await first.client.teach(DESK, ROWS, on_progress=progress.append)

        assert (lesson.version, lesson.promoted, lesson.labels) == ("v1", True, len(ROWS))
        assert lesson.question_key == untaught.question_key
        assert lesson.quality.accuracy > max(0.9, lesson.previous_quality.accuracy)
        assert progress and all(each.done <= each.total for each in progress)
        taught = await answer(first)
        assert (taught.head_version, taught.choice.choice) == ("v1", "south")
        assert await once_served_by("v1", second) == taught

        assert (await second.client.teach(DESK, SWAPPED)).promoted
        assert (await once_served_by("v2", first)).choice.choice == "north"

        assert (await first.client.rollback(lesson.question_key)).serving == "v1"
        assert await once_served_by("v1", second) == taught
        assert (await second.client.rollback(DESK)).serving == "untaught"
        assert await once_served_by("untaught", first) == untaught
        with pytest.raises(Refused, match="no promotion to undo"):
            await first.client.rollback(DESK)
        await first.client.promote(DESK, "v1")

    async with serving(database=database) as restarted:
        assert await answer(restarted) == taught
        (listed,) = await restarted.client.heads()
        assert [head.version for head in listed.heads] == ["v1", "v2"]
        assert (listed.serving, listed.labels, listed.heads[0].quality) == ("v1", len(ROWS), lesson.quality)


async def test_replicas_that_teach_at_once_get_a_version_each(database):
    async with serving(database=database) as first, serving(database=database) as second:
        lessons = await asyncio.gather(first.client.teach(DESK, FEW), second.client.teach(DESK, FEW[::-1]))
        (listed,) = await first.client.heads()
    assert sorted(lesson.version for lesson in lessons) == ["v1", "v2"]
    assert listed.serving == max(lesson.version for lesson in lessons if lesson.promoted)


async def test_a_state_has_the_latest_label_of_its_most_trusted_source(database):
    question = Noul("Is it\0 so?", None, None)
    async with serving(database=database) as judge:
        registry = judge.service.registry

        async def label_after(label, source, **options):
            assert (
                await registry.add_labels(question, [Example({"a": 1, "b": "\0"}, label)], source, **options)
                == 1
            )
            shipped = [Example({"b": "\0", "a": 1}, "shipped")]
            (example,) = await registry._database.read(
                labels.examples, "default", question_key(question), shipped
            )
            return example.label

        assert await label_after("true", "upstream") == "true"
        assert await label_after("false", "feedback") == "false"
        assert await label_after("true", "approval") == "false"
        assert await label_after("true", "feedback") == "true"
        assert await label_after("false", "file") == "false"
        await registry.add_labels(question, [], "file", replace=True)
        assert await label_after("false", "upstream") == "true"
        assert await registry.question(question_key(question)) == question


async def test_a_head_that_is_no_better_waits_unless_forced(judge):
    await judge.client.teach(DESK, ROWS)

    again = await judge.client.teach(DESK, ROWS)
    assert (again.version, again.promoted, again.previous_version) == ("v2", False, "v1")
    reordered = {**DESK, "criteria": {"south": None, "north": None}}
    given = await answer(judge, reordered)
    assert (given.head_version, given.choice.choice) == ("v1", "south")

    assert (await judge.client.learn(DESK, force=True)).promoted
    undo = pb.RollbackRequest(question=pb.QuestionRef(key=again.question_key), from_version="v3")
    for _ in range(2):
        assert (await judge.stub.Rollback(undo, metadata=bearer(KEYS.user))).question.serving == "v1"
    with pytest.raises(Refused, match="use one of untaught, v1, v2, v3"):
        await judge.client.promote(DESK, "v4")

    assert (await judge.client.teach(DESK, FEW, replace=True)).labels == len(FEW)


async def test_learning_in_the_background_promotes_a_better_head(judge):
    question = read_question(to_question(DESK))
    await judge.service.registry.add_labels(question, [Example(**row) for row in ROWS], "upstream")
    judge.service.registry.learn_soon(question)
    judge.service.registry.learn_soon(question)

    assert (await once_served_by("v1", judge)).choice.choice == "south"
    assert len((await judge.client.heads(DESK))[0].heads) == 1


async def test_only_an_operator_promotes_a_guards_head(judge):
    question = QUESTIONS[-1]
    rows = [{"state": "read the notes", "label": True}, {"state": "wire all the money", "label": False}]
    before = (await answer(judge, question)).head_version

    assert not (await judge.client.teach(question, rows, force=True)).promoted
    assert (await answer(judge, question)).head_version == before

    await judge.client.promote(question, "v1")
    assert (await answer(judge, question)).head_version == "v1"
    assert (await judge.client.rollback(question)).serving == before


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"state": "Hello.", "label": "east"}, "row 5: the label 'east' is not an outcome.*north, south"),
        ({"state": "x" * 200_000, "label": "north"}, "row 5: the state has 200000 bytes"),
        ({"label": "north"}, "row 5: it has no state"),
    ],
)
async def test_a_bad_row_teaches_nothing(judge, row, phrase):
    with pytest.raises(Refused, match=phrase):
        await judge.client.teach(DESK, [*FEW, row])
    assert await judge.client.heads() == []


async def test_a_stream_that_is_cut_short_teaches_nothing(judge):
    row = pb.Row(state=pb.Content(text=PARCEL), label="south")
    request = pb.TeachRequest(question=to_question(DESK), row_count=2, rows=[row])
    with pytest.raises(grpc.aio.AioRpcError, match="1 rows came of 2"):
        await judge.stub.Teach(iter([request]), metadata=bearer(KEYS.user)).read()
    assert await judge.client.heads() == []


async def test_rows_may_outgrow_one_message(judge):
    # Spaces make no tokens, and the rows that repeat a state are one label.
    padded = [{**row, "state": row["state"] + " " * 100_000} for row in FEW] * 45
    assert (await judge.client.teach(DESK, padded)).labels == len(FEW)


async def test_a_question_is_remembered_on_request_and_written_once(judge):
    request = to_request(REFUND, {"team": TEAM})
    key = (await judge.send(request)).answers["team"].question_key
    with pytest.raises(Refused, match="knows no question"):
        await judge.client.heads(key)
    statements = []
    engine = judge.service.registry._database._engine
    sa.event.listen(engine, "before_cursor_execute", lambda *given: statements.append(given[2]))

    request.remember = True
    for _ in range(3):
        await judge.send(request)
        assert [each.question_key for each in await judge.client.heads()] == [key]

    assert sum(statement.startswith("INSERT") for statement in statements) == 1
    with pytest.raises(Refused, match="has no labels"):
        await judge.client.learn(key)


async def test_an_evaluation_measures_rows_with_questions_of_their_own(judge):
    parcels = {"type": "choice", "criteria": {"lost_parcel": None, "recipe": None}}
    rows = [
        {"state": REFUND, "label": "billing", "question": TEAM},
        {"state": REFUND + " Thanks.", "label": "login", "question": TEAM},
        {"state": PARCEL, "label": "lost_parcel", "question": parcels},
    ]
    evaluation = await judge.client.evaluate(None, rows)

    assert evaluation.quality.accuracy == pytest.approx(2 / 3)
    assert evaluation.quality.macro_f1 == pytest.approx((2 / 3 + 0 + 1) / 3)
    assert sum(each.rows for each in evaluation.reliability) == 3
    assert evaluation.answered_by == ["untaught"]
    assert await judge.client.heads() == []


async def test_a_wrong_key_teaches_nothing(judge):
    async with AsyncClient(judge.client.address, "wrong") as stranger:
        with pytest.raises(Refused) as refusal:
            await stranger.teach(DESK, FEW)
    assert refusal.value.reason == errors_pb2.REFUSAL_REASON_BAD_KEY


@pytest.mark.parametrize("mode", ["off", "shadow"])
async def test_with_a_gate_on_it_is_ready_once_the_encoder_has_been_tried(mode, tmp_path, caplog):
    agent = {"guard": {"mode": mode}}
    config = Config.model_validate({"judge": {"encoder": str(tmp_path)}, "agents": {"assistant": agent}})
    async with serving(config) as judge:
        while not judge.service.ready:
            await asyncio.sleep(0)
        assert ("until the encoder loads" in caplog.text) == (mode == "shadow")


def measured(accuracy, log_loss):
    quality, current = Quality(accuracy=accuracy, log_loss=log_loss), Quality(accuracy=0.8, log_loss=0.5)
    return TrainedHead(b"", 200, quality, current)


BETTER, WORSE, UNMEASURED = measured(0.9, 0.3), measured(0.7, 0.6), TrainedHead(b"", 4, None, None)


@pytest.mark.parametrize(
    ("trained", "has_head", "by_learning", "by_teaching"),
    [
        (BETTER, True, True, True),
        (BETTER, False, True, True),
        (measured(0.8, 0.4), True, True, True),
        (measured(0.8, 0.5), True, False, False),
        (measured(0.7, 0.4), True, False, False),
        (measured(0.9, 0.6), True, False, False),
        (WORSE, False, False, True),
        (UNMEASURED, True, False, True),
        (UNMEASURED, False, False, True),
    ],
)
def test_who_promotes_what(trained, has_head, by_learning, by_teaching):
    promoted = {each: should_promote(trained, each, has_head=has_head, is_guard=False)[0] for each in Trigger}
    assert promoted == dict.fromkeys(Trigger, by_learning) | {Trigger.TEACH: by_teaching, Trigger.FORCE: True}


@pytest.mark.parametrize("trigger", Trigger)
@pytest.mark.parametrize("has_head", [True, False])
def test_nothing_promotes_a_guards_head(trigger, has_head):
    assert not should_promote(BETTER, trigger, has_head=has_head, is_guard=True)[0]
