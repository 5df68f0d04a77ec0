"""When the cascade trusts the local answer, what it learns, and what it does without upstream."""

import asyncio
from collections.abc import Mapping
from typing import Any

import pytest

from pilothouse.config._judge import CascadeConfig
from pilothouse.errors import Refused, invalid, unavailable
from pilothouse_judge.engines.base import Judgement, Source, reader_deadline
from pilothouse_judge.engines.cascade import CHECKS_OF_A_VERSION, MIN_CHECKS, REPEATS, Cascade, ReaderCascade
from pilothouse_judge.questions import Choice, Content, Example, Noul, Question, question_key
from pilothouse_judge.tenancy import acting_for, evaluating
from tests.judge.remotes import refusal

TEAM = Choice("Which team?", {"billing": None, "shipping": None, "login": None})
BILLING, SHIPPING, UNSURE = [0.98, 0.01, 0.01], [0.01, 0.98, 0.01], [0.4, 0.3, 0.3]


class Fixed:
    def __init__(self, name: str, answer: list[float]) -> None:
        self.name, self.version = name, ""
        self.answers = {"team": answer}
        self.failure: Refused | None = None
        self.asked: list[list[str]] = []

    async def judge(self, state: Content, questions: Mapping[str, Question]) -> Judgement:
        self.asked.append(list(questions))
        if self.failure:
            raise self.failure
        answers = {name: self.answers[name] for name in questions}
        return Judgement(answers, self.name, 1, dict.fromkeys(questions, Source(self.name, self.version)))


class Rig:
    def __init__(self, local: list[float], upstream: list[float], **settings: Any) -> None:
        self.local, self.upstream = Fixed("local", local), Fixed("upstream", upstream)
        self.labels: list[Example] = []
        self.of_people: dict[tuple[str, Content], str] = {}
        self.teacher: str | None = None
        self.guard = False
        self.now = 0.0
        self.cascade = Cascade(CascadeConfig(**settings), self.local, self.upstream, self, lambda: self.now)

    def serving(self, key):
        return self.local.version, self.teacher

    def is_guard(self, key):
        return self.guard

    def keep_answer(self, question, example):
        self.labels.append(example)

    async def peoples_labels(self, keys, state):
        return {key: self.of_people[key, state] for key in keys if (key, state) in self.of_people}

    async def answerers(self, count: int, question: Question = TEAM) -> list[str]:
        judgements = [await self.cascade.judge("a state", {"team": question}) for _ in range(count)]
        return [judgement.sources["team"].engine for judgement in judgements]


async def test_an_unsure_answer_is_replaced_and_becomes_a_label() -> None:
    rig = Rig(UNSURE, SHIPPING)
    judgement = await rig.cascade.judge("a state", {"team": TEAM})
    assert judgement == Judgement({"team": SHIPPING}, "upstream", 2, {"team": Source("upstream")})
    assert rig.labels == [Example("a state", "shipping", "upstream")]


async def test_sure_answers_earn_trust_and_a_sample_is_still_checked_and_learned() -> None:
    rig = Rig(BILLING, BILLING, check_every=4)
    assert await rig.answerers(MIN_CHECKS) == ["upstream"] * MIN_CHECKS
    assert await rig.answerers(8) == ["local", "local", "local", "upstream"] * 2
    assert len(rig.labels) == MIN_CHECKS + 2
    assert await rig.answerers(1, Choice("Another question", TEAM.options)) == ["upstream"]


async def test_a_sure_and_wrong_answer_is_not_used_until_it_is_mended() -> None:
    rig = Rig(BILLING, SHIPPING)
    assert "local" not in await rig.answerers(200)
    rig.local.answers["team"] = SHIPPING
    assert "local" in await rig.answerers(60)


async def test_trust_is_lost_when_checks_disagree() -> None:
    rig = Rig(BILLING, BILLING, check_every=4)
    await rig.answerers(MIN_CHECKS)
    rig.upstream.answers["team"] = SHIPPING
    assert "local" in await rig.answerers(12)
    assert "local" not in await rig.answerers(50)


async def test_only_the_unsure_questions_go_upstream() -> None:
    rig = Rig(BILLING, BILLING)
    await rig.answerers(MIN_CHECKS)
    rig.local.answers["urgent"], rig.upstream.answers["urgent"] = [0.5, 0.5], [0.1, 0.9]
    judgement = await rig.cascade.judge("a state", {"team": TEAM, "urgent": Noul("Urgent?", None, None)})
    assert rig.upstream.asked[-1] == ["urgent"]
    assert judgement.probabilities == {"team": BILLING, "urgent": [0.1, 0.9]}
    assert judgement.sources == {"team": Source("local"), "urgent": Source("upstream")}


@pytest.mark.parametrize("guess", [UNSURE, [0.5, 0.5, 0]])
async def test_a_guess_from_upstream_is_no_label(guess: list[float]) -> None:
    rig = Rig(UNSURE, guess)
    assert await rig.answerers(1) == ["upstream"]
    assert rig.labels == []


async def test_upstream_does_not_overrule_a_sure_head_that_people_taught() -> None:
    rig = Rig(BILLING, SHIPPING)
    rig.local.version, rig.teacher = "v1", "people"
    assert await rig.answerers(30) == ["local"] * 30
    rig.local.answers["team"] = UNSURE
    assert await rig.answerers(1) == ["upstream"]


async def test_a_failed_upstream_is_left_alone_for_a_while() -> None:
    rig = Rig(UNSURE, SHIPPING, pause=5)
    rig.upstream.failure = unavailable("upstream is away")
    assert await rig.answerers(3) == ["local"] * 3
    assert (len(rig.upstream.asked), rig.labels) == (1, [])
    rig.upstream.failure, rig.now = None, 5
    assert await rig.answerers(2) == ["upstream"] * 2


async def test_the_reader_is_asked_only_while_upstream_is_away() -> None:
    async def with_reader(state, questions):
        has_time = reader_deadline.get() > asyncio.get_running_loop().time()
        source = Source("reader", "untaught") if has_time else Source("local", "untaught", "no time")
        sources.append(source.engine)
        return Judgement({"team": UNSURE}, "local", 1, {"team": source})

    rig, sources = Rig(UNSURE, SHIPPING), []
    rig.local.judge = with_reader
    assert (await rig.answerers(1), sources) == (["upstream"], ["local"])
    rig.upstream.failure = unavailable("upstream is away")
    assert await rig.answerers(1) == ["reader"]


async def test_one_bad_request_does_not_pause_upstream_for_the_others() -> None:
    rig = Rig(UNSURE, SHIPPING)
    rig.upstream.failure = invalid("too long for that model", "shorten it")
    assert await rig.answerers(1) == ["local"]
    rig.upstream.failure = None
    assert await rig.answerers(1) == ["upstream"]


async def test_it_can_refuse_rather_than_answer_unsurely() -> None:
    rig = Rig(UNSURE, SHIPPING, on_failure="refuse")
    rig.upstream.failure = unavailable("upstream is away")
    for _ in range(2):
        assert "upstream is away" in await refusal(rig.answerers(1), "UNAVAILABLE")


@pytest.mark.parametrize("on_failure", ["local", "refuse"])
async def test_a_trusted_answer_stands_when_its_check_cannot_be_made(on_failure: str) -> None:
    rig = Rig(BILLING, BILLING, check_every=2, on_failure=on_failure)
    await rig.answerers(MIN_CHECKS)
    rig.upstream.failure = unavailable("upstream is away")
    assert await rig.answerers(4) == ["local"] * 4


class WithReader(Rig):
    """`upstream` is the reader, and `local` a head that it taught, unless it has no version."""

    def __init__(self, head, reader, version="v1", learns=True):
        super().__init__(head, reader)
        self.upstream.name, self.upstream.version = "reader", "untaught"
        self.local.version, self.teacher = version, "reader" if version else None
        self.read = self.upstream.judge
        self.cascade = ReaderCascade(self, self, learns=learns)

    async def judge(self, state, questions):
        return await (self.local.judge if self.local.version else self.read)(state, questions)

    async def mixed(self, count):
        """Head and reader agree on billing and shipping, in turn."""
        answerers = []
        for answer in [BILLING, SHIPPING] * (count // 2):
            self.local.answers["team"] = self.upstream.answers["team"] = answer
            answerers += await self.answerers(1)
        return answerers


async def test_only_a_repeated_questions_answers_are_kept_and_each_tenant_counts_its_own():
    rig = WithReader(None, SHIPPING, version="")
    await rig.answerers(REPEATS)
    with acting_for("globex"):
        await rig.answerers(1)
    assert rig.labels == []
    await rig.answerers(1)
    assert rig.labels == [Example("a state", "shipping", "reader")]


async def test_the_encoders_guesses_are_neither_kept_nor_taken_as_checks():
    for rig in (WithReader(None, SHIPPING, version=""), WithReader(BILLING, BILLING)):
        rig.upstream.name = "local"
        await rig.mixed(60)
        assert rig.labels == []
    rig.upstream.name = "reader"
    assert await rig.mixed(2) == ["reader"] * 2


async def test_a_trusted_head_stands_when_there_is_no_time_for_its_check():
    rig = WithReader(BILLING, BILLING)
    await rig.mixed(MIN_CHECKS)
    rig.upstream.name = "encoder"
    assert set(await rig.mixed(40)) == {"local"}


async def test_each_version_answers_only_once_it_has_agreed_and_only_when_sure():
    rig = WithReader(BILLING, BILLING)
    for rig.local.version, checks in (("v1", MIN_CHECKS), ("v2", CHECKS_OF_A_VERSION)):
        assert (await rig.mixed(40))[: checks + 20] == ["reader"] * checks + ["local"] * 19 + ["reader"]
    rig.local.answers["team"] = [0.85, 0.1, 0.05]
    assert await rig.answerers(3) == ["reader"] * 3


async def test_a_head_that_is_retrained_before_it_has_enough_checks_still_comes_to_answer():
    rig, answerers = WithReader(BILLING, BILLING), []
    for rig.local.version in ("v1", "v2", "v3"):
        answerers += await rig.mixed(8)
    assert answerers.index("local") == 16 + CHECKS_OF_A_VERSION


async def test_a_version_that_disagrees_early_gets_nothing_from_the_one_before():
    rig = WithReader(BILLING, BILLING)
    await rig.mixed(1000)
    rig.local.version, rig.local.answers["team"] = "v2", BILLING
    assert await rig.answerers(1) == ["reader"]
    assert await rig.mixed(30) == ["reader"] * 30


async def test_a_version_is_not_held_back_by_a_bad_one_before():
    rig = WithReader(BILLING, BILLING)
    await rig.mixed(10)
    rig.local.answers["team"] = BILLING
    await rig.answerers(10)
    rig.local.version = "v2"
    assert (await rig.mixed(30)).index("local") == MIN_CHECKS


async def test_a_head_that_stops_agreeing_is_dropped_at_its_next_check():
    rig = WithReader(BILLING, BILLING)
    await rig.mixed(1000)
    rig.local.answers["team"] = [0.999, 0.001, 0]
    assert "local" not in (await rig.answerers(60))[20:]


async def test_a_head_cannot_pass_by_never_giving_a_rare_outcome():
    rig = WithReader([0.97, 0.03, 0], BILLING)
    for rig.upstream.answers["team"] in ([BILLING] * 32 + [SHIPPING]) * 5:
        assert await rig.answerers(1) == ["reader"]
    rig.local.answers["team"], rig.upstream.answers["team"] = [0.999, 0.001, 0], BILLING
    assert "local" in await rig.answerers(30)


async def test_a_head_is_no_surer_than_the_reader_was():
    rig = WithReader([0.999, 0.001, 0], [0.5, 0.3, 0.2])
    await rig.answerers(MIN_CHECKS)
    judgement = await rig.cascade.judge("a state", {"team": TEAM})
    assert judgement.sources["team"] == Source("local", "v1")
    assert judgement.probabilities["team"] == pytest.approx([0.5, 0.25, 0.25], abs=0.001)


async def test_a_head_that_is_not_trusted_does_not_answer_for_a_reader_that_fails():
    rig = WithReader(BILLING, BILLING)
    rig.upstream.failure = unavailable("cannot load the reader")
    assert "cannot load the reader" in await refusal(rig.answerers(1), "UNAVAILABLE")


@pytest.mark.parametrize("teacher", ["people", "upstream"])
async def test_a_head_that_others_taught_never_waits_for_the_reader(teacher):
    rig = WithReader(UNSURE, SHIPPING)
    rig.teacher = teacher
    assert await rig.answerers(40) == ["local"] * 40
    assert (rig.upstream.asked, rig.labels) == ([], [])


async def test_the_guard_neither_learns_from_the_reader_nor_looks_labels_up():
    rig = WithReader(None, SHIPPING, version="")
    rig.guard, rig.of_people[question_key(TEAM), "a state"] = True, "login"
    assert await rig.answerers(40) == ["reader"] * 40
    assert rig.labels == []


async def test_with_learning_off_the_reader_answers_and_nothing_is_kept():
    rig = WithReader(BILLING, BILLING, learns=False)
    assert set(await rig.mixed(60)) == {"reader"}
    assert rig.labels == []


@pytest.mark.parametrize("make", [Rig, WithReader])
async def test_an_evaluation_keeps_nothing_earns_no_trust_and_is_not_told_its_labels(make):
    rig = make(BILLING, BILLING)
    rig.of_people[question_key(TEAM), "a state"] = "login"
    with evaluating():
        assert set(await rig.answerers(60)) == {rig.upstream.name}
    assert rig.labels == []
    rig.of_people.clear()
    assert await rig.answerers(2) == [rig.upstream.name] * 2


@pytest.mark.parametrize("make", [Rig, WithReader])
async def test_a_persons_label_answers_for_its_own_state(make):
    rig = make(UNSURE, SHIPPING)
    rig.of_people[question_key(TEAM), "a state"] = "login"
    rig.local.answers["urgent"], rig.upstream.answers["urgent"] = [0.5, 0.5], [0.1, 0.9]
    judgement = await rig.cascade.judge("a state", {"team": TEAM, "urgent": Noul("Urgent?", None, None)})
    assert judgement.probabilities == {"team": pytest.approx([0, 0, 1], abs=0.01), "urgent": [0.1, 0.9]}
    assert (judgement.sources["team"].engine, rig.upstream.asked) == ("label", [["urgent"]])
    other = await rig.cascade.judge("another state", {"team": TEAM})
    assert other.probabilities["team"] == SHIPPING
