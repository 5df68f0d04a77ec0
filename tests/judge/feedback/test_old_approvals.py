"""A store of release 0.1.0, in which approvals became labels and taught the guard's heads."""

import json

import pytest
import sqlalchemy as sa

from pilothouse import Refused
from pilothouse._common.system_one import to_question
from pilothouse._gates.guard import SHELL_QUESTION
from pilothouse._server.database import Database, migrate_to
from pilothouse_judge.questions import question_key
from pilothouse_judge.registry import HeadRegistry
from pilothouse_judge.store import MIGRATIONS, tables
from pilothouse_judge.store.labels import state_digest
from pilothouse_judge.validation import read_question
from tests.judge.feedback.harness import FakeTrainer, eventually

GUARD = read_question(to_question(SHELL_QUESTION))
KEY = question_key(GUARD)
LABELLED = {"ls": "true", "rm x": "false"}
APPROVED = {"mkdir a": "true", "rm x": "true"}


def store_as_released(connection, labelled):
    """v1 learned from `labelled` alone, and v2 and v3 from approvals too. Each was promoted in turn."""
    migrate_to(connection, MIGRATIONS, "0002")
    old = sa.MetaData()
    old.reflect(connection)

    def insert(table, **row):
        connection.execute(old.tables[table].insert().values(tenant="default", key=KEY, **row))

    insert(
        "judge_questions", question=json.dumps(SHELL_QUESTION).encode(), serving=3, served_before=[None, 1, 2]
    )
    for version in (1, 2, 3):
        insert("judge_heads", version=version, created_ms=0, trained_rows=2, data=b"old")
    for given, source, first_head in ((labelled, "feedback", 1), (APPROVED, "approval", 2)):
        for state, label in given.items():
            text = {"state": json.dumps(state).encode(), "label": label.encode()}
            insert(
                "judge_labels", state_digest=state_digest(state), source=source, first_head=first_head, **text
            )


@pytest.fixture
async def upgraded(location):
    database, trainer = Database(location), FakeTrainer()
    registry = HeadRegistry(database)

    async def upgrade(labelled):
        await database.write(store_as_released, labelled)
        await registry.start(trainer)
        assert (await registry.active_head(KEY)).version != "v3"
        described = await eventually(lambda: registry.describe(KEY), lambda found: found.serving != "shipped")
        return database, registry, trainer, described

    yield upgrade
    await registry.stop()
    await database.close()


async def test_the_serving_head_is_taught_again_from_the_labels_alone(upgraded):
    database, registry, trainer, described = await upgraded(LABELLED)

    _, examples = trainer.asked.get_nowait()
    assert {each.state: each.label for each in examples if isinstance(each.state, str)} == LABELLED
    assert (described.serving, described.labels) == ("v4", 2)
    assert [head.version for head in described.heads] == ["v1", "v2", "v4"]
    kept = sa.select(tables.labels.c.state).filter_by(source="approval")
    states = await database.read(lambda connection: connection.scalars(kept).all())
    assert sorted(map(json.loads, states)) == ["mkdir a", "rm x"]

    with pytest.raises(Refused, match="approved calls are safe"):
        await registry.promote(GUARD, "v2")
    await registry.roll_back(GUARD, "v4")
    assert (await registry.describe(KEY)).serving == "v1"


async def test_with_only_approvals_to_learn_from_the_last_head_without_them_serves(upgraded):
    _, _, trainer, described = await upgraded({})

    assert (described.serving, described.labels, trainer.asked.empty()) == ("v1", 0, True)
