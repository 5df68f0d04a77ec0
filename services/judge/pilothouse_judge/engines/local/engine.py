"""The local engine: a head answers if there is one, else the reader, else the encoder alone.

Each model is loaded on first use. The heavy libraries are imported only then, off the event loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pilothouse._common.tasks import on_daemon_thread
from pilothouse.config._judge import JudgeConfig
from pilothouse.errors import unavailable
from pilothouse_judge.engines.base import (
    UNTAUGHT,
    ActiveHead,
    HeadSource,
    Judgement,
    reading_within,
    stopping,
)
from pilothouse_judge.engines.local.files import EncoderFiles, find_encoder
from pilothouse_judge.engines.local.reader.loading import Loader
from pilothouse_judge.progress import Progress, ignore_progress
from pilothouse_judge.questions import READER, Content, Question

if TYPE_CHECKING:
    from pilothouse_judge.engines.local.loaded import LoadedEngine, Pinned
    from pilothouse_judge.engines.local.nli import Entailment
    from pilothouse_judge.engines.local.reader.reader import Reader


T = TypeVar("T")
_THREAD = "judge-download"


class LocalEngine:
    def __init__(self, config: JudgeConfig, folder: Path, heads: HeadSource | None = None) -> None:
        self._config = config
        self._folder = folder
        self._heads = heads
        self._loading: asyncio.Task[LoadedEngine] | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._watchers: list[Progress] = []
        self._closed = False
        self._reader_name = config.reader_name
        self._loader = Loader(self._reader_name, folder, config.reader_threads)
        self._reader: Reader | None = None

    @property
    def has_reader(self) -> bool:
        return bool(self._reader_name)

    async def load(self, question: Question | None, progress: Progress = ignore_progress) -> None:
        """Loads what the question needs, or with none every model. Raises Refused."""
        await self.warm(progress)

        async def load_reader(loaded: "LoadedEngine") -> None:
            if question is None or not (await loaded.has_head(question) or loaded.uses_nli(question)):
                with self._loader.watching(progress):
                    await self._loader.wait()

        if self.has_reader:
            await self.run(load_reader)

    async def warm(self, progress: Progress = ignore_progress) -> None:
        """Loads the encoder now, or raises Refused. `progress` follows a download."""
        self._watchers.append(progress)
        try:
            await self.run(lambda _: asyncio.sleep(0))
        finally:
            self._watchers.remove(progress)

    async def judge(
        self, state: Content, questions: Mapping[str, Question], pinned: "Pinned | None" = None
    ) -> Judgement:
        """With `pinned`, only those heads and the encoder answer, whatever has been promoted."""
        if pinned is not None:
            return await self.run(lambda loaded: loaded.judge(state, questions, pinned))
        return await self.run(lambda loaded: self._judge(loaded, state, questions, None))

    async def read(
        self, state: Content, questions: Mapping[str, Question], seconds: float | None = None
    ) -> Judgement:
        """Answers as if there were no heads. With `seconds`, it raises Refused unless the reader answers."""
        if seconds is None:
            return await self.run(lambda loaded: self._judge(loaded, state, questions, {}))
        with reading_within(seconds):
            judgement = await self.read(state, questions)
        for source in judgement.sources.values():
            if source.engine != READER:
                raise unavailable(source.unread or "the reader is off", "see judge.reader")
        return judgement

    async def pin(self, questions: Iterable[Question], heads: Mapping[str, ActiveHead]) -> "Pinned":
        """Opens the heads, which are by question key, and readies the questions to be answered at once."""
        return await self.run(lambda loaded: loaded.pin(questions, heads))

    async def close(self) -> None:
        self._closed = True
        for call in self._calls:
            call.cancel()
        await self._loader.close()
        if self._loading:
            self._loading.cancel()
            (loaded,) = await asyncio.gather(self._loading, return_exceptions=True)
            if not isinstance(loaded, BaseException):
                await loaded.close()

    async def run(self, work: Callable[["LoadedEngine"], Awaitable[T]]) -> T:
        """Runs `work` once the encoder is loaded."""
        if self._closed:
            raise stopping()
        # A task of its own lets `close` end the work and still give the caller a refusal.
        call = asyncio.create_task(self._load_and(work))
        self._calls.add(call)
        try:
            return await call
        except asyncio.CancelledError:
            if self._closed:
                raise stopping() from None
            raise
        finally:
            self._calls.remove(call)

    async def _judge(
        self,
        loaded: "LoadedEngine",
        state: Content,
        questions: Mapping[str, Question],
        pinned: "Pinned | None",
    ) -> Judgement:
        judgement = await loaded.judge(state, questions, pinned)
        untaught = {
            name: question
            for name, question in questions.items()
            if judgement.sources[name].head_version == UNTAUGHT and not loaded.uses_nli(question)
        }
        if not (untaught and self.has_reader):
            return judgement
        if self._reader is None:
            # Light, now that the encoder's libraries are in.
            from pilothouse_judge.engines.local.reader.reader import Reader

            # The rest of the judge's queue is kept for taught questions.
            self._reader = Reader(self._loader, self._reader_name, max(1, self._config.max_waiting * 3 // 4))
        return await self._reader.improve(judgement, state, untaught, loaded.similarities)

    async def _load_and(self, work: Callable[["LoadedEngine"], Awaitable[T]]) -> T:
        if self._loading is None:
            self._loading = asyncio.create_task(self._load())
            self._loading.add_done_callback(self._forget_failure)
        # The load is shared, and goes on when a caller gives up.
        return await work(await asyncio.shield(self._loading))

    async def _load(self) -> "LoadedEngine":
        loop = asyncio.get_running_loop()

        def report(stage: str, done: int, total: int) -> None:
            for watcher in tuple(self._watchers):
                loop.call_soon_threadsafe(watcher, stage, done, total)

        # A stalled download must not block the exit.
        files = await on_daemon_thread(
            lambda: find_encoder(self._config.encoder, self._folder, report), _THREAD
        )
        name = self._config.nli
        nli = await on_daemon_thread(lambda: _open_nli(name, self._folder), _THREAD) if name else None
        return await asyncio.to_thread(_open, files, self._heads, nli, self._config.max_head_bytes)

    def _forget_failure(self, loading: "asyncio.Task[LoadedEngine]") -> None:
        if loading.cancelled() or loading.exception():
            self._loading = None


def _open_nli(name: str, folder: Path) -> "Entailment":
    from pilothouse_judge.engines.local.nli import Entailment

    return Entailment(name, folder)


def _open(
    files: EncoderFiles, heads: HeadSource | None, nli: "Entailment | None", max_head_bytes: int
) -> "LoadedEngine":
    from pilothouse_judge.engines.local.encoder import Encoder
    from pilothouse_judge.engines.local.loaded import LoadedEngine

    return LoadedEngine(Encoder(files), files.name, heads, nli, max_head_bytes)
