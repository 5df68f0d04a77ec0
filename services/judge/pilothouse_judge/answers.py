"""What a cascade keeps and looks up. Neither a slow database nor training holds up its answers."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Collection

from cachetools import LRUCache

from pilothouse._common.clock import now_ms
from pilothouse._common.limits import KIB
from pilothouse._common.tasks import Tasks
from pilothouse._server.database import Database
from pilothouse.config._judge import JudgeConfig
from pilothouse.errors import Refused
from pilothouse_judge.questions import Content, Example, Question, question_key
from pilothouse_judge.store import answers, labels
from pilothouse_judge.store.decisions import DAY_MS
from pilothouse_judge.tenancy import current_session, current_tenant

log = logging.getLogger(__name__)

FIRST_TRAINING_LABELS = 50
# Growth by a share keeps the cost of all the training runs proportional to that of the last.
RETRAINING_GROWTH = 0.3
# As JSON. A longer state is not kept.
MAX_STATE_BYTES = 16 * KIB
# While the database is this far behind, answers are not kept.
MOST_UNWRITTEN = 256
_LOOKUP_SECONDS = 1
_SWEEP_SECONDS = 600
_TRACKED_QUESTIONS = 4096


class KeptAnswers:
    """Each call sees and changes only what the current tenant has."""

    def __init__(
        self, database: Database, config: JudgeConfig, train: Callable[[Question, str], None]
    ) -> None:
        """`train` starts to teach a head in the background. It is told whose answers have gathered."""
        self._database = database
        self._config = config
        self._train = train
        self._writes = Tasks()
        self._unwritten = 0
        # One at a time, so that other writes do not queue behind them all.
        self._writing = asyncio.Lock()
        # A run that fails stores no head, and is not to be tried again with every answer.
        self._tried = LRUCache[tuple[str, str], answers.Growth](_TRACKED_QUESTIONS)
        self._lookups = Tasks()
        self._overdue: asyncio.Task[None] | None = None

    def keep(self, question: Question, example: Example) -> None:
        """Stores it in the background, and trains when that is due."""
        size = len(json.dumps(example.state, ensure_ascii=False).encode(errors="replace"))
        if size <= MAX_STATE_BYTES and self._unwritten < MOST_UNWRITTEN:
            self._unwritten += 1
            self._writes.spawn(self._write(question, example))

    async def _write(self, question: Question, example: Example) -> None:
        tenant, most = current_tenant(), self._config.max_kept_answers
        try:
            async with self._writing:
                growth = await self._database.write(
                    answers.add, tenant, question, example, current_session(), most
                )
        except Refused as refused:
            log.debug("an answer was not kept: %s", refused)
            return
        finally:
            self._unwritten -= 1
        if growth and self._is_due((tenant, question_key(question)), growth):
            self._train(question, example.teacher)

    def _is_due(self, slot: tuple[str, str], growth: answers.Growth) -> bool:
        tried = self._tried.get(slot)
        known = growth.old + (
            tried.new if tried and tried.old == growth.old and tried.new <= growth.new else 0
        )
        is_due = growth.old + growth.new >= max(FIRST_TRAINING_LABELS, known * (1 + RETRAINING_GROWTH))
        if is_due:
            self._tried[slot] = growth
        return is_due

    async def peoples_labels(self, keys: Collection[str], state: Content) -> dict[str, str]:
        """What people said of this very state, by question key. Nothing while the database is away."""
        found: dict[str, str] = {}

        async def look_up() -> None:
            with contextlib.suppress(Refused):
                found.update(await self._database.read(labels.of_people, current_tenant(), keys, state))

        if self._overdue is None or self._overdue.done():
            lookup = self._lookups.spawn(look_up())
            await asyncio.wait([lookup], timeout=_LOOKUP_SECONDS)
            if not lookup.done():
                self._overdue = lookup
        return dict(found)

    async def sweep(self) -> None:
        oldest_ms = now_ms() - round(self._config.keep_answers_days * DAY_MS)
        await self._database.write(answers.sweep, oldest_ms, self._config.max_kept_answers)

    async def sweep_forever(self) -> None:
        while True:
            with contextlib.suppress(Refused):
                await self.sweep()
            await asyncio.sleep(_SWEEP_SECONDS)

    async def flush(self, seconds: float) -> None:
        await self._writes.wait(seconds)

    async def close(self) -> None:
        await self.flush(1)
        await self._writes.cancel()
        await self._lookups.cancel()
