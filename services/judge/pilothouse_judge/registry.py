"""The questions, labels and heads that all replicas share: training a new head, and promoting it.

Each replica polls the database for promotions, and keeps the heads that it used most recently in memory.
"""

import asyncio
import contextlib
import dataclasses
import enum
import functools
import logging
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from pilothouse._common import system_one
from pilothouse._common.tasks import Tasks
from pilothouse._gates import guard
from pilothouse._server.database import Database
from pilothouse.config._judge import JudgeConfig
from pilothouse.errors import Refused, invalid, unavailable
from pilothouse.v1 import judge_pb2 as pb
from pilothouse_judge import shipped
from pilothouse_judge.answers import KeptAnswers
from pilothouse_judge.cache import AsyncCache
from pilothouse_judge.engines.base import SHIPPED, UNTAUGHT, ActiveHead
from pilothouse_judge.progress import Progress, ignore_progress
from pilothouse_judge.questions import PEOPLE, READER, UPSTREAM, Content, Example, Question, question_key
from pilothouse_judge.store import MIGRATIONS, heads, labels
from pilothouse_judge.tenancy import acting_for, current_session, current_tenant
from pilothouse_judge.training.trainer import Trainer
from pilothouse_judge.validation import read_question

if TYPE_CHECKING:
    from pilothouse_judge.training.pipeline import TrainedHead


log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.5
# What lists or trains on labels first waits this long for the answers that are being stored.
_FLUSH_SECONDS = 30
_UNLEARN_RETRY_SECONDS = 60
# A head that the reader taught needs this many held-out rows on which it is sure, and this share right.
_LEAST_SURE_ROWS = 5
_SURE, _LEAST_AGREEMENT = 0.9, 0.9
# To replace the reader, a head needs this many held-out rows that the reader gets right, and this share.
_LEAST_READER_ROWS, _LEAST_KEPT_RIGHT = 8, 0.95
# A tenant, and the key of a question.
_Slot = tuple[str, str]
# Every answer looks for one, and they do not change while the process runs.
_shipped_head = functools.lru_cache(maxsize=4096)(shipped.shipped_head)


class Trigger(enum.Enum):
    """Why a head was trained."""

    # Someone asked for it, from the labels that have gathered.
    LEARN = enum.auto()
    # Enough feedback has gathered.
    FEEDBACK = enum.auto()
    # Enough of a model's answers have.
    ANSWERS = enum.auto()
    # From rows that someone has just given.
    TEACH = enum.auto()
    FORCE = enum.auto()


class HeadRegistry:
    """A HeadSource and a cascade's Memory. Each call sees and changes only what the current tenant has."""

    def __init__(self, database: Database, config: JudgeConfig | None = None) -> None:
        self._database = database
        of_guard = [read_question(system_one.to_question(question)) for question in guard.QUESTIONS]
        self._guard_questions = {question_key(question): question for question in of_guard}
        self._trainer: Trainer | None = None
        config = config or JudgeConfig()
        self._serving = _ServingHeads(database, config.max_head_bytes)
        self._has_reader = config.engine == "local" and bool(config.reader_name)
        self.answers = KeptAnswers(database, config, self.learn_soon)
        self._remembered: set[_Slot] = set()
        self._unwritten: dict[_Slot, Question] = {}
        self._training_locks = WeakValueDictionary[_Slot, asyncio.Lock]()
        self._learning: set[tuple[_Slot, str]] = set()
        self._writes = Tasks()
        self._tasks = Tasks()

    async def start(self, trainer: Trainer) -> None:
        """Waits for the database. The trainer comes only now, since its engine needs this registry."""
        while not await self._database.migrate(MIGRATIONS):
            await asyncio.sleep(0.5)
        await self._serving.refresh()
        self._trainer = trainer
        self._tasks.spawn(self._refresh_forever())
        self._tasks.spawn(self._unlearn_approvals())
        self._tasks.spawn(self.answers.sweep_forever())

    async def stop(self) -> None:
        self._trainer = None
        await self._tasks.cancel()
        await self.answers.close()
        await self._writes.wait(1)
        await self._writes.cancel()
        self._serving.close()

    def remember(self, key: str, question: Question) -> None:
        """Stores it in the background, once, so that a slow database holds up no answer."""
        slot = current_tenant(), key
        if slot not in self._remembered and slot not in self._unwritten:
            self._unwritten[slot] = question
            self._writes.spawn(self._write_question(slot, question))

    async def _write_question(self, slot: _Slot, question: Question) -> None:
        # After a failure, the next request that asks it tries again.
        with contextlib.suppress(Refused):
            await self._database.write(labels.add_question, current_tenant(), question)
            self._remembered.add(slot)
        del self._unwritten[slot]

    async def question(self, key: str) -> Question | None:
        in_memory = self._unwritten.get((current_tenant(), key)) or self._guard_questions.get(key)
        return in_memory or await self._database.read(labels.find_question, current_tenant(), key)

    async def keys(self) -> list[str]:
        await asyncio.gather(self._writes.wait(1), self.answers.flush(_FLUSH_SECONDS))
        return await self._database.read(labels.question_keys, current_tenant())

    async def add_labels(
        self, question: Question, examples: Sequence[Example], source: str, *, replace: bool = False
    ) -> int:
        return await self._database.write(
            labels.add, current_tenant(), question, examples, source, replace, current_session()
        )

    async def active_head(self, key: str) -> ActiveHead | None:
        tenant = current_tenant()
        return await self._serving.head(tenant, key, self._serving.version(tenant, key))

    def serving(self, key: str) -> tuple[str, str | None]:
        """The name of the version that serves, and who taught it if it is a stored one."""
        tenant = current_tenant()
        return _serving_name(key, self._serving.version(tenant, key)), self._serving.teacher(tenant, key)

    def is_guard(self, key: str) -> bool:
        return key in self._guard_questions

    def keep_answer(self, question: Question, example: Example) -> None:
        self.answers.keep(question, example)

    async def peoples_labels(self, keys: Collection[str], state: Content) -> dict[str, str]:
        return await self.answers.peoples_labels(keys, state)

    async def _refresh_forever(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            # While the database is away, the heads in memory go on serving.
            with contextlib.suppress(Refused):
                await self._serving.refresh()

    def learn_soon(self, question: Question, teacher: str = PEOPLE) -> None:
        """`teacher` is whose labels have gathered."""
        slot = current_tenant(), question_key(question)
        if self._trainer and (slot, teacher) not in self._learning:
            self._learning.add((slot, teacher))
            self._tasks.spawn(self._learn_quietly(slot, question, teacher))

    async def _learn_quietly(self, slot: _Slot, question: Question, teacher: str) -> None:
        trigger = Trigger.FEEDBACK if teacher == PEOPLE else Trigger.ANSWERS
        try:
            await self.learn(question, ignore_progress, trigger, teacher)
        except Refused as refused:
            log.info("%s did not learn question %s: %s", *slot, refused)
        finally:
            self._learning.discard((slot, teacher))

    async def learn(
        self, question: Question, progress: Progress, trigger: Trigger = Trigger.LEARN, teacher: str = PEOPLE
    ) -> pb.Lesson:
        """Trains on its labels, stores a new version, and promotes it if `should_promote` says so.

        Only with the reader as `teacher`, or with nothing else to learn from, are its answers among them.
        """
        tenant, key = current_tenant(), question_key(question)
        async with self._training_locks.setdefault((tenant, key), asyncio.Lock()):
            trainer = self._running_trainer()
            if is_asked_for := trigger in (Trigger.LEARN, Trigger.FORCE):
                await self.answers.flush(_FLUSH_SECONDS)
                await self._database.write(heads.hold, tenant, key, False)
            erasures = await self._database.read(labels.erasures, tenant, key)
            examples = await self._examples(key, teacher)
            if is_asked_for and not _can_teach(examples):
                examples = max(examples, await self._examples(key, READER), key=len)
            if not examples:
                raise invalid(f"question {key} has no labels", "teach it, or give feedback first")
            await self._serving.refresh()
            previous, rival = self._serving.version(tenant, key), self._serving.teacher(tenant, key)
            current = await self._serving.head(tenant, key, previous)
            by_reader = any(example.teacher == READER for example in examples)
            if (rival == READER and not by_reader) or (rival == UPSTREAM and trigger is Trigger.TEACH):
                # It only stands in for its teacher, so people's labels need not beat it.
                current = None
            trained = await trainer.train(question, examples, current.data if current else None, progress)
            replaces_reader = self._has_reader and not (current or by_reader or self.is_guard(key))
            must_beat_reader = replaces_reader and trigger in (Trigger.LEARN, Trigger.FEEDBACK)
            if must_beat_reader and trained.held_out:
                trained = await trainer.compared_with_reader(question, trained, progress)
            if trained.teacher == UPSTREAM and (rival == PEOPLE or trigger is Trigger.TEACH):
                # Or the remote engine would overrule what people taught, as soon as the two disagreed.
                trained = dataclasses.replace(trained, teacher=PEOPLE)
            await self._database.write(labels.add_question, tenant, question)
            version = await self._database.write(heads.add, tenant, key, trained, erasures)
            if by_reader and rival not in (None, READER):
                promoted, reason = False, "the reader's answers do not replace a head that others taught"
            elif must_beat_reader and trained.held_out and (fault := _falls_short_of_reader(trained)):
                promoted, reason = False, fault
            else:
                promoted, reason = should_promote(
                    trained, trigger, has_head=current is not None, is_guard=self.is_guard(key)
                )
            if promoted and not await self._database.write(
                heads.promote_over, tenant, key, version, previous, trigger is Trigger.ANSWERS
            ):
                promoted, reason = False, "another version was chosen while this one was trained"
            await self._serving.refresh()
        outcome = "promoted" if promoted else "not promoted"
        log.info("question %s of %s has head v%d, %s: %s", key, tenant, version, outcome, reason)
        return pb.Lesson(
            question_key=key,
            version=heads.version_name(version),
            promoted=promoted,
            reason=reason,
            labels=len(examples),
            trained_rows=trained.trained_rows,
            quality=trained.quality,
            previous_version=_serving_name(key, previous),
            previous_quality=trained.current_quality,
            compared_with=(trained.compared_with or _serving_name(key, previous)) if trained.held_out else "",
        )

    async def _examples(self, key: str, teacher: str, as_of: int | None = None) -> list[Example]:
        shipped_examples = await asyncio.to_thread(shipped.shipped_examples, key)
        return await self._database.read(
            labels.examples, current_tenant(), key, shipped_examples, as_of, teacher
        )

    def _running_trainer(self) -> Trainer:
        if self._trainer is None:
            raise unavailable("the judge is starting or stopping", "try again")
        return self._trainer

    async def unlearn(self) -> None:
        """Removes the heads that learned from an erased label. One that serves is first taught again."""
        tenant = current_tenant()
        while outdated := await self._database.read(heads.outdated, tenant):
            for key, versions in outdated.items():
                async with self._training_locks.setdefault((tenant, key), asyncio.Lock()):
                    for version in versions:
                        await self._database.free(heads.remove, tenant, key, version)
                    await self._serving.refresh()
                    if (serving := self._serving.version(tenant, key)) in versions:
                        await self._teach_again(key, serving, versions[serving], "had erased labels")
                        await self._serving.refresh()

    async def _unlearn_approvals(self) -> None:
        """Replaces each promoted head that release 0.1.0 taught from approvals. Until then none serves."""
        while True:
            try:
                for tenant, key, version, as_of in await self._database.read(heads.promoted_from_approvals):
                    with acting_for(tenant):
                        async with self._training_locks.setdefault((tenant, key), asyncio.Lock()):
                            await self._teach_again(key, version, as_of, "had learned from approvals")
                return
            except Refused as refused:
                log.warning("a guard's head that learned from approvals is not replaced yet: %s", refused)
                await asyncio.sleep(_UNLEARN_RETRY_SECONDS)

    async def _teach_again(self, key: str, version: int, as_of: int, cause: str) -> None:
        """On what is left of its own labels, so that it needs no review, even if it is the guard's."""
        tenant, question = current_tenant(), await self.question(key)
        assert question is not None, "it has a head"
        erasures = await self._database.read(labels.erasures, tenant, key)
        # The reader takes over from its own head, and teaches another by itself. With no labels left, the
        # shipped guard is better than a copy of it, since it asks about programs that it does not know.
        by_reader = self._serving.teacher(tenant, key) == READER
        is_needed = not by_reader and await self._database.read(labels.count, tenant, key) > 0
        examples = await self._examples(key, PEOPLE, as_of) if is_needed else []
        trained = None
        if _can_teach(examples):
            old = await self._database.read(heads.data, tenant, key, version)
            trained = await self._running_trainer().train(question, examples, old)
        await self._database.write(heads.replace, tenant, key, version, trained, erasures, as_of)
        outcome = "was taught again" if trained else "was removed"
        log.info("head v%d of question %s of %s %s, and %s", version, key, tenant, cause, outcome)

    async def describe(self, key: str) -> pb.QuestionHeads:
        """Without the question itself."""
        await self.answers.flush(_FLUSH_SECONDS)
        await self._serving.refresh()
        serving = self._serving.version(current_tenant(), key)
        return pb.QuestionHeads(
            question_key=key,
            serving=_serving_name(key, serving),
            labels=await self._database.read(labels.count, current_tenant(), key),
            heads=(await self._database.read(heads.describe, current_tenant(), key)).values(),
        )

    async def held_out(self, key: str, version: str) -> list[pb.ReliabilityBin]:
        """Empty unless it is a taught head for which rows were held out."""
        number = await self._version_number(key, version)
        if number is None:
            return []
        return await self._database.read(heads.reliability, current_tenant(), key, number)

    async def promote(self, question: Question, version: str) -> None:
        key = question_key(question)
        number = await self._version_number(key, version)
        await self._database.write(labels.add_question, current_tenant(), question)
        await self._database.write(heads.promote, current_tenant(), key, number)
        await self._serving.refresh()

    async def roll_back(self, question: Question, leaving: str) -> None:
        """Does nothing unless `leaving` is what serves."""
        key = question_key(question)
        number = await self._version_number(key, leaving)
        await self._database.write(labels.add_question, current_tenant(), question)
        if not await self._database.write(heads.roll_back, current_tenant(), key, number):
            raise invalid(f"question {key} has no promotion to undo", "promote the version that you want")
        await self._serving.refresh()

    async def _version_number(self, key: str, name: str) -> int | None:
        stored = await self._database.read(heads.describe, current_tenant(), key)
        numbers = {_serving_name(key, number): number for number in (None, *stored)}
        if name not in numbers:
            raise invalid(f"question {key} has no version {name[:40]!r}", f"use one of {', '.join(numbers)}")
        return numbers[name]


def should_promote(
    trained: "TrainedHead", trigger: Trigger, *, has_head: bool, is_guard: bool
) -> tuple[bool, str]:
    """Whether a new head takes over from the one that serves, and why."""
    if is_guard:
        return False, "only an operator promotes a guard's head"
    if trigger is Trigger.FORCE:
        return True, "it was forced"
    if trained.overrules_people:
        return False, "it does worse on people's labels"
    if trained.teacher == READER:
        sure = [each for each in trained.reliability if each.low >= _SURE and each.rows >= _LEAST_SURE_ROWS]
        if sure and all(each.accuracy >= _LEAST_AGREEMENT for each in sure):
            return True, "where it is sure of a held-out row, it agrees with the reader"
        return False, "it is not both sure and right on enough held-out rows"
    taught = trigger is Trigger.TEACH
    if taught and not has_head:
        return True, "no head was serving"
    new, current = trained.quality, trained.current_quality
    if new is None or current is None:
        return taught, "there are no held-out rows to compare on"
    if new.log_loss < current.log_loss and new.accuracy >= current.accuracy:
        return True, "it is better on the held-out rows"
    return False, "it is no better on the held-out rows"


def _falls_short_of_reader(trained: "TrainedHead") -> str:
    """Feedback is mostly corrections, on which any head beats the reader. So it must keep the rest too."""
    kept = trained.right_where_reader_is
    if trained.compared_with != READER:
        return "the reader could not be loaded to compare it with"
    if len(kept) < _LEAST_READER_ROWS:
        return "too few held-out labels confirm the reader's answer, so label some right answers too"
    if sum(kept) < _LEAST_KEPT_RIGHT * len(kept):
        return (
            f"it is wrong on {kept.count(False)} of the {len(kept)} held-out rows that the reader gets right"
        )
    return ""


def _can_teach(examples: Sequence[Example]) -> bool:
    return len({example.label for example in examples}) > 1


class _ServingHeads:
    """Which version serves each tenant's questions, and a cache of the heads' bytes."""

    def __init__(self, database: Database, max_bytes: int) -> None:
        self._database = database
        self._versions: dict[_Slot, heads.Serving] = {}
        self._data = AsyncCache[bytes](max_bytes, len)
        self._refreshing = asyncio.Lock()

    def version(self, tenant: str, key: str) -> int | None:
        serving = self._versions.get((tenant, key))
        return serving.version if serving else None

    def teacher(self, tenant: str, key: str) -> str | None:
        serving = self._versions.get((tenant, key))
        return serving.teacher if serving else None

    async def head(self, tenant: str, key: str, version: int | None) -> ActiveHead | None:
        """With no version, the shipped one if there is one."""
        if version is None:
            data = _shipped_head(key)
            return None if data is None else ActiveHead(SHIPPED, data)

        async def read() -> bytes:
            if (stored := await self._database.read(heads.data, tenant, key, version)) is None:
                raise unavailable(f"head v{version} of question {key} is gone", "promote another version")
            return stored

        data = await self._data.get((tenant, key, version), read)
        return ActiveHead(heads.version_name(version), data, tenant)

    async def refresh(self) -> None:
        """Reads new heads ahead while there is room, so that they answer when the database is away."""
        # One at a time, or an older result could replace a newer one.
        async with self._refreshing:
            versions = await self._database.read(heads.promoted)
            for (tenant, key), (version, _) in versions.items() - self._versions.items():
                if not self._data.has_overflowed:
                    # It is read again when it is asked for, and must not hold up the others.
                    with contextlib.suppress(Refused):
                        await self.head(tenant, key, version)
            self._versions = versions

    def close(self) -> None:
        self._data.cancel()


def _serving_name(key: str, version: int | None) -> str:
    if version is not None:
        return heads.version_name(version)
    return UNTAUGHT if _shipped_head(key) is None else SHIPPED
