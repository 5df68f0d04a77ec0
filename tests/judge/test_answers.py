"""What a cascade keeps and teaches, with the real store, encoder and trainer. Its teacher is scripted."""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa
from starlette.responses import JSONResponse

from pilothouse._common.system_one import to_request
from pilothouse._server.database import Database
from pilothouse.config import Config, JudgeConfig
from pilothouse_judge import answers
from pilothouse_judge.engines.base import Judgement, Source
from pilothouse_judge.engines.cascade import MIN_CHECKS, REPEATS, Cascade, ReaderCascade
from pilothouse_judge.engines.local.engine import LocalEngine
from pilothouse_judge.feedback.erasure import erase
from pilothouse_judge.progress import ignore_progress
from pilothouse_judge.questions import Choice, Example, likeliest, question_key
from pilothouse_judge.registry import HeadRegistry, Trigger
from pilothouse_judge.store import tables
from pilothouse_judge.store.decisions import DAY_MS
from pilothouse_judge.tenancy import acting_for, coming_from
from pilothouse_judge.training.trainer import Trainer
from tests.judge.harness import READER, TEAM, serving
from tests.judge.remotes import Scripted, listening
from tests.judge.tickets import DESK, ROWS, SWAPPED

QUESTION = Choice(DESK["instructions"], DESK["criteria"])
KEY = question_key(QUESTION)
DESK_OF = {row["state"]: row["label"] for row in ROWS}
# The desks take turns.
STATES = [ROWS[at // 2 + at // 12 * 6 + at % 2 * 6]["state"] for at in range(len(ROWS))]

pytestmark = pytest.mark.usefixtures("encoder_files")


async def settle(registry):
    await registry.answers.flush(60)
    while registry._learning:
        await asyncio.sleep(0.01)


class Teacher:
    def __init__(self, engine):
        self.source = Source(engine, "untaught")

    async def judge(self, state, questions):
        north = 0.95 if DESK_OF.get(state) == "north" else 0.05
        return Judgement({"q": [north, 1 - north]}, "scripted", 0, {"q": self.source})


class Replica:
    def __init__(self, database, config, teacher):
        self.database, self.registry = database, HeadRegistry(database, config)
        self.local = LocalEngine(config, Path.cwd(), self.registry)
        self.read = Teacher(teacher).judge
        self.cascade = (
            ReaderCascade(self, self.registry, learns=True)
            if teacher == "reader"
            else Cascade(config.cascade, self, Teacher(teacher), self.registry)
        )

    async def judge(self, state, questions):
        if await self.registry.active_head(KEY):
            return await self.local.judge(state, questions)
        return await Teacher("reader").judge(state, questions)

    async def ask(self, states):
        """Who answered each and what, with storing and training finished in between."""
        answered = []
        for state in states:
            judgement = await self.cascade.judge(state, {"q": QUESTION})
            desk = ("north", "south")[likeliest(judgement.probabilities["q"])]
            answered.append((judgement.sources["q"].engine, desk))
            await settle(self.registry)
        return answered

    async def stored(self, column=tables.labels.c.state):
        return await self.database.read(lambda connection: connection.scalars(sa.select(column)).all())

    async def versions(self):
        described = await self.registry.describe(KEY)
        return described.serving, [head.version for head in described.heads]

    async def teach(self, rows, source="file", trigger=Trigger.TEACH):
        await self.registry.add_labels(QUESTION, [Example(**row) for row in rows], source)
        return await self.registry.learn(QUESTION, ignore_progress, trigger)

    async def learn_from(self, teacher, states=STATES):
        await self.registry.add_labels(QUESTION, [Example(each, DESK_OF[each]) for each in states], teacher)
        return await self.registry.learn(QUESTION, ignore_progress, Trigger.ANSWERS, teacher)


@asynccontextmanager
async def replica(location, teacher="reader", **settings):
    made = Replica(Database(location), JudgeConfig(**settings), teacher)
    trainer = Trainer(made.local)
    await made.registry.start(trainer)
    try:
        yield made
    finally:
        await made.registry.stop()
        await made.local.close()
        trainer.close()
        await made.database.close()


def engines(answered):
    return [engine for engine, _ in answered]


async def test_a_head_takes_over_but_on_each_replica_only_after_it_has_agreed(tmp_path):
    location = tmp_path / "judge.db"
    async with replica(location) as first:
        await first.ask(STATES[:REPEATS])
        assert await first.stored(tables.questions.c.key) == []
        await first.ask(STATES[REPEATS:150])
        answered = await first.ask(STATES[150:] + STATES[:30])
        assert engines(answered).count("local") > 30
        assert [desk for _, desk in answered] == ["north", "south"] * 30
        with acting_for("globex"):
            assert await first.versions() == ("untaught", [])
        async with replica(location) as second:
            answered = engines(await second.ask(STATES[:60]))
            assert (set(answered[:20]), "local" in answered) == ({"reader"}, True)


async def test_one_rollback_returns_to_the_reader_until_someone_asks_to_learn(location):
    async with replica(location) as judge:
        for _ in range(4):
            await judge.learn_from("reader", STATES[:100])
        assert await judge.versions() == ("v4", ["v2", "v3", "v4"])
        await judge.registry.roll_back(QUESTION, "v4")
    async with replica(location) as judge:
        assert set(engines(await judge.ask(STATES[100:]))) == {"reader"}
        assert len(await judge.stored()) == 100
        assert not (await judge.learn_from("reader")).promoted
        assert (await judge.registry.learn(QUESTION, ignore_progress)).promoted
        assert (await judge.learn_from("reader")).promoted


async def test_answers_that_a_head_cannot_follow_promote_none(tmp_path):
    async with replica(tmp_path / "judge.db") as judge:
        noise = [Example(state, ("north", "south")[at % 7 % 2]) for at, state in enumerate(STATES)]
        await judge.registry.add_labels(QUESTION, noise, "reader")
        assert not (await judge.registry.learn(QUESTION, ignore_progress, Trigger.ANSWERS, "reader")).promoted


async def test_what_people_teach_replaces_the_readers_head_and_is_not_mixed_with_it(tmp_path):
    async with replica(tmp_path / "judge.db") as judge:
        await judge.learn_from("reader")
        lesson = await judge.teach(SWAPPED[:12])
        assert (lesson.promoted, lesson.labels) == (True, 12)
        assert not (await judge.learn_from("reader")).promoted
        assert await judge.ask(STATES[-2:]) == [("local", "south"), ("local", "north")]


async def test_a_few_corrections_outweigh_many_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "_LOOKUP_SECONDS", 60)
    about_fees = [state for state in STATES if "the fee" in state]
    async with replica(tmp_path / "judge.db") as judge:
        await judge.registry.add_labels(
            QUESTION, [Example(each, "south") for each in about_fees[:3] + about_fees[-2:]], "feedback"
        )
        await judge.registry.promote(QUESTION, (await judge.learn_from("reader")).version)
        assert await judge.ask(about_fees[:1]) == [("label", "south")]
        judgement = await judge.local.judge("Help me with the fee", {"q": QUESTION})
        assert judgement.probabilities["q"][1] > 0.95


@pytest.mark.parametrize("taught", [12, 72])
async def test_a_remote_engines_answers_do_not_undo_what_people_taught(tmp_path, taught):
    async with replica(tmp_path / "judge.db", "upstream") as judge:
        await judge.teach(SWAPPED[:taught])
        await judge.learn_from("upstream")
        with_labels = [row["state"] + "!" for row in SWAPPED[:12]]
        assert await judge.ask(with_labels) == [("local", row["label"]) for row in SWAPPED[:12]]


async def test_answers_go_with_their_session_and_the_head_with_their_user(location):
    async with replica(location) as judge:
        await judge.ask(STATES[:REPEATS])
        with coming_from("ses_a"):
            await judge.ask(["A doomed parcel"])
            await judge.learn_from("reader", STATES[:1] * 2 + STATES[1:2])
        await judge.learn_from("reader")
        await judge.teach(ROWS[:12])
        await judge.registry.roll_back(QUESTION, "v3")
        assert "doomed" in str(await judge.stored())
        await judge.database.write(erase, "default", "ses_a")
        with coming_from("ses_a"):
            await judge.ask(["A doomed parcel"])
        assert "doomed" not in str(await judge.stored())
        await judge.registry.unlearn()
        assert await judge.versions() == ("untaught", ["v3"])


async def test_answers_are_bounded_in_size_number_and_age_and_peoples_labels_are_not(location, monkeypatch):
    async with replica(location, max_kept_answers=100) as judge:
        await judge.registry.add_labels(QUESTION, [Example("a person's", "south")], "feedback")
        await judge.ask([*(f"state {n}" for n in range(150)), "long " * 4000])
        kept = await judge.stored()
        assert 90 <= len(kept) <= 101
        assert (b'"state 149"' in kept, b'"state 20"' in kept, "long" in str(kept)) == (True, False, False)

        many = [Example(str(n), "north") for n in range(100)]
        for number in range(11):
            await judge.registry.add_labels(Choice(number, QUESTION.options), many, "reader")
        with acting_for("globex"):
            await judge.registry.add_labels(QUESTION, many, "upstream")
        await judge.registry.answers.sweep()
        owners = await judge.stored(tables.labels.c.tenant)
        assert (owners.count("default"), owners.count("globex")) == (901, 100)

        later = answers.now_ms() + 31 * DAY_MS
        monkeypatch.setattr(answers, "now_ms", lambda: later)
        await judge.registry.answers.sweep()
        assert await judge.stored() == [b'"a person\'s"']


async def test_a_head_whose_answers_expired_still_goes_when_a_user_is_deleted(tmp_path):
    async with replica(tmp_path / "judge.db", keep_answers_days=1e-9) as judge:
        await judge.learn_from("reader")
        await judge.registry.answers.sweep()
        assert await judge.versions() == ("v1", ["v1"])
        await judge.registry.unlearn()
        assert await judge.versions() == ("untaught", [])


async def test_training_runs_grow_rarer_and_a_restart_adds_none(tmp_path):
    trained_at = []
    for states in (STATES[:70], STATES[70:90]):
        async with replica(tmp_path / "judge.db", "upstream") as judge:
            for state in states:
                judge.registry.keep_answer(QUESTION, Example(state, DESK_OF[state], "upstream"))
                await settle(judge.registry)
                if len((await judge.versions())[1]) > len(trained_at):
                    trained_at.append(STATES.index(state) + 1)
    assert trained_at == [50, 65, 85]


async def test_answers_do_not_wait_for_a_database_that_stalls(tmp_path, monkeypatch):
    async with replica(tmp_path / "judge.db") as judge:
        released = threading.Event()
        for name in ("read", "write"):
            real = getattr(judge.database, name)
            monkeypatch.setattr(judge.database, name, lambda *_, real=real: real(lambda _: released.wait()))
        monkeypatch.setattr(answers, "_LOOKUP_SECONDS", 0.01)
        try:
            for state in itertools.islice(itertools.cycle(STATES), 400):
                assert (await judge.cascade.judge(state, {"q": QUESTION})).sources["q"].engine == "reader"
            assert judge.registry.answers._unwritten == answers.MOST_UNWRITTEN
        finally:
            await judge.registry.answers._writes.cancel()
            await judge.registry._tasks.cancel()
            await judge.registry.answers._lookups.cancel()
            released.set()


def reading(is_right):
    async def read(state, questions):
        north = (DESK_OF[state] == "north") == is_right(state)
        return Judgement({"q": [float(north), float(not north)]}, "reader", 0)

    return read


def is_about_money(state):
    return DESK_OF[state] == "north"


# Corrections that a head cannot tell from the answers that were right.
NOISY = [
    {**row, "label": "south"} if is_about_money(row["state"]) and at % 5 < 2 else row
    for at, row in enumerate(ROWS)
]


@pytest.mark.parametrize(
    ("rows", "is_right", "reason"),
    [
        (ROWS, lambda _: True, "it is no better"),
        (ROWS, lambda _: False, "label some right answers too"),
        (NOISY, is_about_money, "that the reader gets right"),
        (ROWS, is_about_money, "it is better"),
    ],
    ids=["confirmations", "corrections", "worse elsewhere", "both"],
)
async def test_feedback_replaces_the_reader_only_by_doing_better(tmp_path, rows, is_right, reason):
    async with replica(tmp_path / "judge.db", reader=READER) as judge:
        judge.local.read = reading(is_right)
        lesson = await judge.teach(rows, "feedback", Trigger.FEEDBACK)
    assert reason in lesson.reason
    assert (lesson.promoted, lesson.compared_with) == (reason == "it is better", "reader")


async def test_feedback_does_not_replace_a_reader_that_is_away(tmp_path):
    async with replica(tmp_path / "judge.db", reader=str(tmp_path)) as judge:
        lesson = await judge.teach(ROWS[:72], "feedback", Trigger.FEEDBACK)
    assert (lesson.promoted, lesson.reason) == (False, "the reader could not be loaded to compare it with")


async def test_a_lesson_names_what_it_was_compared_with_and_a_head_its_teacher(tmp_path):
    async with replica(tmp_path / "judge.db") as judge:
        await judge.learn_from("reader", STATES[:100])
        lessons = [await judge.teach(ROWS[:72]), await judge.teach(ROWS[:72])]
        described = await judge.registry.describe(KEY)
    assert [(each.previous_version, each.compared_with) for each in lessons] == [
        ("v1", "untaught"),
        ("v2", "v2"),
    ]
    assert [head.teacher for head in described.heads] == ["reader", "people", "people"]


async def until_a_head_answers(judge, question, states):
    """Returns the engines that answered before. The question's first option is the north desk's."""
    engines = []
    for state in states:
        answer = (await judge.send(to_request(state, {"q": question}))).answers["q"]
        if answer.head_version.startswith("v"):
            assert (answer.choice.choice == next(iter(question["criteria"]))) == (DESK_OF[state] == "north")
            return engines
        engines.append(answer.engine)
        await settle(judge.service.registry)
    pytest.fail("no head answered")


@pytest.mark.models(reader=READER)
async def test_the_real_readers_answers_teach_a_head_by_default():
    asked = {**TEAM, "criteria": {name: TEAM["criteria"][name] for name in ("billing", "shipping")}}
    question, teams = (
        Choice(asked["instructions"], asked["criteria"]),
        {"north": "billing", "south": "shipping"},
    )
    async with serving(Config(judge={"reader": READER})) as judge:
        # As if it had given these before a restart, which saves half a minute.
        earlier = [Example(state, teams[DESK_OF[state]]) for state in STATES[:100]]
        await judge.service.registry.add_labels(question, earlier, "reader")
        engines = await until_a_head_answers(judge, asked, STATES[100:])
    assert set(engines) == {"reader"}
    assert len(engines) > REPEATS + MIN_CHECKS


async def test_a_chat_model_without_logprobs_teaches_a_head():
    def write(body):
        desk = DESK_OF[body["messages"][-1]["content"].split('"')[1]]
        return JSONResponse({"choices": [{"message": {"content": f"<think>Hm.</think>{desk}"}}]})

    async with listening(Scripted(write).app) as url:
        settings = {"engine": "cascade", "logprobs": {"base_url": url, "model": "chat"}}
        async with serving(Config(judge=settings)) as judge:
            assert set(await until_a_head_answers(judge, DESK, STATES)) == {"logprobs"}
