"""The current tenant's versions of every decision agent: declaring, training and loading them."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from pilothouse._common.limits import KIB
from pilothouse._server.database import Database
from pilothouse.config._actions import NO_ACTION, ActionSpace
from pilothouse.config._judge import JudgeConfig
from pilothouse.config._root import Config
from pilothouse.errors import Refused, invalid
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_AGENT
from pilothouse.v1.events_pb2 import ActionChoice
from pilothouse_judge.cache import AsyncCache
from pilothouse_judge.engines.base import ActiveHead, stopping
from pilothouse_judge.progress import Progress, ignore_progress
from pilothouse_judge.questions import question_key
from pilothouse_judge.store.heads import version_name
from pilothouse_judge.tenancy import SHARED, acting_for, current_tenant
from pilothouse_judge.training.trainer import Trainer
from pilothouse_judge.validation import is_name
from pilothouse_judge.versions import store
from pilothouse_judge.versions.chooser import Chooser, VersionEngines
from pilothouse_judge.versions.declaration import (
    ActionQuestions,
    Declaration,
    TrainingSet,
    has_heads,
    read_declaration,
)
from pilothouse_judge.versions.traffic import TrafficSplit

log = logging.getLogger(__name__)

_KEPT_VERSIONS = 256
# What a version that is ready to answer counts as, besides its heads.
_CHOOSER_BYTES = 256 * KIB
_NAMED_AGENTS = 10
# Another replica may have taught a tenant's own version again.
_REREAD_SECONDS = 10


@dataclass(frozen=True)
class Version:
    agent: str
    number: int
    stored: store.VersionRecord
    space: ActionSpace
    settings: JudgeConfig
    read_at: float = field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        return version_name(self.number)


def head_name(training_key: str) -> str:
    return training_key[:12]


class VersionCatalog:
    def __init__(
        self, database: Database, config: Config, trainer: Trainer, require_open: Callable[[], None]
    ) -> None:
        self._database = database
        self._judge = config.judge
        self._require_open = require_open
        self._engines = VersionEngines(config.judge, config.folder, trainer)
        self._jobs = TrainingJobs(database)
        self._versions = AsyncCache[Version](_KEPT_VERSIONS)
        self._choosers = AsyncCache[Chooser](
            config.judge.max_head_bytes, lambda chooser: chooser.head_bytes + _CHOOSER_BYTES
        )

    async def declare(
        self, agent: str, space: bytes, progress: Progress, *, from_config: bool = False
    ) -> Version:
        """Returns once the version, and the others that have a share, can answer at once.

        Heads that are taught `from_config` hold nothing of the tenant, so they serve the others too.
        """
        self._require_open()
        declared = await asyncio.to_thread(read_declaration, agent, space, self._judge)
        key, owner = await self._reusable_training(agent, declared) or await self._train(
            declared, from_config, progress
        )
        # Only for a caller that is still there: abandoned training must not displace a later space.
        record = store.VersionRecord(
            declared.digest, declared.space.model_dump_json().encode(), declared.engine, key, owner
        )
        summaries = await self._database.read(store.summaries, current_tenant(), agent)
        derived = {
            each.number for each in summaries if each.learned_from and each.declaration == declared.digest
        }
        number = await self._database.write(
            store.add_version,
            current_tenant(),
            agent,
            record,
            lambda before, number: before.after_declaring(number, declared.space.rollout, derived),
        )
        version = await self.version(agent, version_name(number))
        await self.chooser(version)
        await self._warm_serving(agent)
        return version

    async def _train(self, declared: Declaration, from_config: bool, progress: Progress) -> tuple[str, str]:
        """Returns the key and the owner of the training set."""
        training_set, tenant = declared.training_set, current_tenant()
        owner = await self._database.read(store.training_owner, tenant, training_set.key)
        if owner is None:
            owner = SHARED if from_config else tenant
        with acting_for(owner):
            await self._jobs.ensure(
                training_set, ActionQuestions.of(declared.space), self._engines.trainer(self._judge), progress
            )
        return training_set.key, owner

    async def _reusable_training(self, agent: str, declared: Declaration) -> tuple[str, str] | None:
        """The leading version's training set, if its examples are the same, so that its marks stay."""
        traffic = await self._database.read(store.traffic, current_tenant(), agent)
        if traffic is None:
            return None
        summaries = await self._database.read(store.summaries, current_tenant(), agent)
        (leader,) = (summary for summary in summaries if summary.number == traffic.leader)
        if leader.unmarked_key != declared.training_set.key:
            return None
        return leader.training_key, leader.training_owner

    async def _warm_serving(self, agent: str) -> None:
        for number in (await self.traffic(agent)).shares:
            try:
                await self.chooser(await self.version(agent, version_name(number)))
            except Refused as refused:
                log.warning("v%d of %s has a share, but cannot answer: %s", number, agent, refused)

    async def learn(
        self, base: Version, marks: Mapping[str, str], share: float, progress: Progress
    ) -> Version:
        """`marks` are labels by text."""
        if not has_heads(base.settings):
            raise invalid(
                f"{base.name} of {base.agent} asks a remote engine, and has no head to teach",
                'start from a version whose engine is "local" or "cascade"',
            )
        known = {*base.space.actions, NO_ACTION}
        usable = {text: label for text, label in marks.items() if label in known}
        if not usable:
            raise invalid(
                f"{base.agent} has no marks to learn from",
                f"mark some decisions with `pilothouse agent review {base.agent}`",
            )
        # It may have been taught again since it was read.
        base = await self._reread(base)
        taught = await self._database.read(
            store.training_set_of, base.stored.training_owner, base.stored.training_key
        )
        training_set = taught.with_marks(usable)
        await self._jobs.ensure(
            training_set, ActionQuestions.of(base.space), self._engines.trainer(base.settings), progress
        )
        number = await self._database.write(
            store.add_version,
            current_tenant(),
            base.agent,
            replace(
                base.stored,
                training_key=training_set.key,
                training_owner=current_tenant(),
                learned_from=base.number,
            ),
            lambda before, number: (
                before if number == base.number else before.after_sharing(number, share) or before
            ),
        )
        return await self.version(base.agent, version_name(number))

    async def unlearn(self) -> None:
        """Teaches again each version that learned from an erased mark. It keeps its name and its sessions."""
        tenant = current_tenant()
        while outdated := await self._database.read(store.outdated_training, tenant):
            version = await self.version(outdated.agent, version_name(outdated.number))
            owner = await self._database.read(store.training_owner, tenant, outdated.remaining.key)
            if owner is None:
                questions, trainer = (
                    ActionQuestions.of(version.space),
                    self._engines.trainer(version.settings),
                )
                await self._jobs.ensure(outdated.remaining, questions, trainer, ignore_progress)
                owner = tenant
            for number in await self._database.write(store.replace_training, tenant, outdated, owner):
                self._versions.drop((tenant, outdated.agent, version_name(number)))
                log.info("v%d of %s had erased marks, and was taught again", number, outdated.agent)

    async def traffic(self, agent: str) -> TrafficSplit:
        self._require_open()
        if is_name(agent) and (found := await self._database.read(store.traffic, current_tenant(), agent)):
            return found
        known = await self._database.read(store.agent_names, current_tenant(), _NAMED_AGENTS)
        raise Refused(
            REFUSAL_REASON_UNKNOWN_AGENT,
            f"the judge knows no decision agent {agent[:80]!r}"
            + (f" (it has {', '.join(known)})" if known else ""),
            "run a turn of it, or `pilothouse agent teach` it first",
        )

    async def version(self, agent: str, name: str) -> Version:
        async def read() -> Version:
            named = is_name(agent) and re.fullmatch(r"v([1-9][0-9]{0,8})", name)
            if named and (
                stored := await self._database.read(store.record_of, current_tenant(), agent, int(named[1]))
            ):
                space = await asyncio.to_thread(ActionSpace.model_validate_json, stored.space)
                return Version(
                    agent, int(named[1]), stored, space, JudgeConfig.model_validate_json(stored.engine)
                )
            await self.traffic(agent)
            raise invalid(f"{agent} has no version {name[:40]!r}", f"see `pilothouse agent versions {agent}`")

        self._require_open()
        key = current_tenant(), agent, name
        version = await self._versions.get(key, read)
        if version.stored.training_owner != SHARED and time.monotonic() > version.read_at + _REREAD_SECONDS:
            self._versions.drop(key)
            return await self._versions.get(key, read)
        return version

    async def _reread(self, version: Version) -> Version:
        self._versions.drop((current_tenant(), version.agent, version.name))
        return await self.version(version.agent, version.name)

    async def chooser(self, version: Version) -> Chooser:
        owner, key = version.stored.training_owner, version.stored.training_key

        async def load() -> Chooser:
            if (found := await self._database.read(store.training_of, owner, key)) is None:
                return await self.chooser(await self._reread(version))
            taught, stored = found
            heads = {question: ActiveHead(head_name(key), data, owner) for question, data in stored.items()}
            return await self._engines.chooser(
                version.settings, ActionQuestions.of(version.space), heads, taught
            )

        return await self._choosers.get((owner, key, version.stored.engine), load)

    async def settle(self, version: Version, session_id: str | None, choice: ActionChoice) -> ActionChoice:
        return await self._database.write(
            store.settle, current_tenant(), session_id, version.agent, version.number, choice
        )

    async def close(self) -> None:
        await self._jobs.close()
        self._versions.cancel()
        self._choosers.cancel()
        await self._engines.close()


@dataclass
class _Broadcast:
    """Passes a job's progress on to all who wait for it."""

    listeners: list[Progress] = field(default_factory=list)
    latest: tuple[str, int, int] | None = None

    def report(self, stage: str, done: int, total: int) -> None:
        self.latest = stage, done, total
        for listener in tuple(self.listeners):
            listener(stage, done, total)


class TrainingJobs:
    """Trains each training set once. A job goes on when those who wait for it leave."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._running: dict[tuple[str, str], tuple[asyncio.Task[None], _Broadcast]] = {}

    async def ensure(
        self, training_set: TrainingSet, questions: ActionQuestions, trainer: Trainer, progress: Progress
    ) -> None:
        """Returns once its heads are stored, for the current tenant."""
        key = current_tenant(), training_set.key
        if key not in self._running:
            broadcast = _Broadcast()
            task = asyncio.create_task(self._train(training_set, questions, trainer, broadcast.report))
            task.add_done_callback(lambda _: self._forget(key))
            self._running[key] = task, broadcast
        task, broadcast = self._running[key]
        if broadcast.latest:
            progress(*broadcast.latest)
        broadcast.listeners.append(progress)
        try:
            await asyncio.wait([task])
        finally:
            broadcast.listeners.remove(progress)
        if task.cancelled():
            raise stopping()
        task.result()

    def _forget(self, key: tuple[str, str]) -> None:
        task, _ = self._running.pop(key)
        # With nobody waiting, a failure is met again by the next caller.
        if not task.cancelled():
            task.exception()

    async def _train(
        self, training_set: TrainingSet, questions: ActionQuestions, trainer: Trainer, progress: Progress
    ) -> None:
        if await self._database.read(store.has_training_set, current_tenant(), training_set.key):
            return
        by_question = (
            await asyncio.to_thread(training_set.by_question, questions) if training_set.encoder else []
        )
        if by_question:
            progress("loading the encoder", 0, 0)
            await trainer.engine.warm(progress)
        heads = {}
        for done, (question, examples) in enumerate(by_question):
            is_first = question is questions.first
            if not is_first:
                progress("teaching the groups", done, len(by_question))
            report = progress if is_first else ignore_progress
            trained = await trainer.train(question, examples, progress=report, measured=False)
            heads[question_key(question)] = trained.data
        await self._database.write(store.add_training_set, current_tenant(), training_set, heads)

    async def close(self) -> None:
        tasks = [task for task, _ in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
