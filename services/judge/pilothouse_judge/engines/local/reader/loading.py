"""Loads the reader when it is first needed, and again if its process ends."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pilothouse.errors import Refused, one_line, unavailable
from pilothouse_judge.engines.local.files import READER_ROLE, cannot_load
from pilothouse_judge.engines.local.reader.files import needs_download
from pilothouse_judge.engines.local.reader.process import ReaderProcess
from pilothouse_judge.progress import Progress

if TYPE_CHECKING:
    from pilothouse_judge.engines.local.reader.probe import Probe
    from pilothouse_judge.engines.local.reader.tokens import Tokens

log = logging.getLogger(__name__)

# A download that nobody waits for starts only after this long. A short command would exit and discard it.
DOWNLOAD_DELAY_SECONDS = 15
# After a failure, only a caller that waits tries again so soon.
RETRY_SECONDS = 60
# More gain little on a short prompt.
_MOST_THREADS = 4


@dataclass(frozen=True)
class LoadedReader:
    process: ReaderProcess
    tokens: "Tokens"
    probe: "Probe | None"


class Loader:
    def __init__(self, name: str, folder: Path, threads: int | None) -> None:
        self._name = name
        self._folder = folder
        self._threads = threads or min(os.cpu_count() or 1, _MOST_THREADS)
        self._loading: asyncio.Task[LoadedReader] | None = None
        self._process: ReaderProcess | None = None
        self._failed_at = 0.0
        self._is_slow = asyncio.Event()
        self._is_awaited = asyncio.Event()
        self._watchers: list[Progress] = []
        self._logged: tuple[str, int] | None = None

    @contextlib.contextmanager
    def watching(self, progress: Progress) -> Iterator[None]:
        self._watchers.append(progress)
        try:
            yield
        finally:
            self._watchers.remove(progress)

    async def wait(self) -> LoadedReader:
        """Waits for any download. Raises Refused."""
        self._is_awaited.set()
        # The load is shared, and goes on when a caller gives up.
        return await asyncio.shield(self._start(retry_after=0))

    async def wait_briefly(self) -> LoadedReader:
        """Waits for a model that only needs opening. Otherwise it starts the work, and raises Refused."""
        loading = self._start(retry_after=RETRY_SECONDS)
        if not loading.done():
            slow = asyncio.create_task(self._is_slow.wait())
            try:
                await asyncio.wait([loading, slow], return_when=asyncio.FIRST_COMPLETED)
            finally:
                slow.cancel()
        if not loading.done():
            raise unavailable(
                "the reader is not downloaded yet", "run `pilothouse judge load` to wait for it"
            )
        return loading.result()

    async def close(self) -> None:
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        if self._process:
            await self._process.close()

    def _start(self, retry_after: float) -> "asyncio.Task[LoadedReader]":
        if last := self._loading:
            if not last.done():
                return last
            if last.exception() and time.monotonic() < self._failed_at + retry_after:
                return last
            if not last.exception() and not last.result().process.has_ended:
                return last
        self._is_slow.clear()
        self._loading = asyncio.create_task(self._load())
        self._loading.add_done_callback(self._note_failure)
        return self._loading

    async def _load(self) -> LoadedReader:
        if await asyncio.to_thread(needs_download, self._name, self._folder):
            self._is_slow.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_awaited.wait(), DOWNLOAD_DELAY_SECONDS)
        if self._process:
            await self._process.close()
        process = self._process = await ReaderProcess.start(self._name, self._folder, self._threads)
        tokenizer = await process.loaded(self._report)
        try:
            tokens = await asyncio.to_thread(_open_tokenizer, tokenizer)
        except Exception as error:  # The library has no narrower base class.
            await process.close()
            cause = f"{tokenizer.name} is unusable ({one_line(error)})"
            raise cannot_load(self._name, cause, role=READER_ROLE) from None
        from pilothouse_judge.engines.local.reader.probe import probe_for

        return LoadedReader(process, tokens, await probe_for(process, tokens))

    def _note_failure(self, loading: "asyncio.Task[LoadedReader]") -> None:
        if not loading.cancelled() and (error := loading.exception()):
            self._failed_at = time.monotonic()
            log.warning("%s", error, exc_info=None if isinstance(error, Refused) else error)

    def _report(self, stage: str, done: int, total: int) -> None:
        self._is_slow.set()
        for watcher in self._watchers:
            watcher(stage, done, total)
        step = stage, 10 * done // total if total else 0
        if not self._watchers and step != self._logged and total > 10:
            self._logged = step
            # A warning, so that a program that has set up no logging still shows why it waits.
            log.warning("%s: %s of %s", stage, f"{done:,}", f"{total:,}")


def _open_tokenizer(path: Path) -> "Tokens":
    from pilothouse_judge.engines.local.reader.tokens import Tokens

    return Tokens(path)
