"""Bounds the calls of each tenant and the threads of each tool, so that none can starve the others.

Python cannot stop a thread. So a call keeps its places until every thread that it started has ended, even one
that was left behind.
"""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence

from pilothouse._common.tasks import watching_threads
from pilothouse.config import Config
from pilothouse.errors import unavailable
from pilothouse.tools import Tool
from pilothouse.v1.tools_pb2 import Execute

log = logging.getLogger(__name__)

# With this many of a tool's threads past their timeout, it gets no more.
MAX_HUNG_THREADS = 32
# For a place. After that the runner asks again, perhaps of another replica.
_WAIT_SECONDS = 2


class Limits:
    def __init__(self, config: Config) -> None:
        self._default_timeout = config.tools.timeout
        self._multi_tenant = config.access.multi_tenant
        slots, threads = config.sandbox.calls_per_tenant, config.tools.max_threads
        if self._multi_tenant:
            # A thread keeps its tenant's slot, and some must be left for the tenant's other tools.
            threads = min(threads, max(1, slots * 3 // 4))
        self._slots: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(slots))
        self._pools: defaultdict[tuple[str, str], _Pool] = defaultdict(lambda: _Pool(threads))

    def tenant_slot(self, tenant: str) -> contextlib.AbstractAsyncContextManager[None]:
        return self._tenant_slot(tenant) if self._multi_tenant else contextlib.nullcontext()

    def threads(
        self, tool: Tool | None, request: Execute
    ) -> "contextlib.AbstractAsyncContextManager[CallThreads | None]":
        """Reserves a thread, if the tool or one of its hooks is sync."""
        if tool is None or not tool.uses_threads:
            return contextlib.nullcontext()
        return self._threads(tool, request)

    def hung_threads(self) -> Counter[str]:
        """By tool, for those that have ever had one."""
        counts = Counter[str]()
        for (_, tool), pool in self._pools.items():
            if pool.has_hung:
                counts[tool] += pool.hung
        return counts

    @contextlib.asynccontextmanager
    async def _tenant_slot(self, tenant: str) -> AsyncIterator[None]:
        slots = self._slots[tenant]
        await _acquire(slots, "the tenant has too many tool calls under way")
        threads: list[asyncio.Future[None]] = []
        try:
            with watching_threads(threads.append):
                yield
        finally:
            _release_after(threads, slots)

    @contextlib.asynccontextmanager
    async def _threads(self, tool: Tool, request: Execute) -> AsyncIterator["CallThreads"]:
        pool = self._pools[request.tenant, tool.name]
        threads = CallThreads(pool, request, tool.timeout or self._default_timeout)
        if pool.is_stopped:
            threads.refusal = (
                f"{tool.name} is not responding, and {pool.hung} earlier calls to it are still stuck past "
                "their timeout. Try it later, or go on without it"
            )
            yield threads
            return
        await _acquire(pool.free, "the tool has too many calls under way")
        try:
            yield threads
        finally:
            _release_after(threads.started, pool.free)


async def _acquire(places: asyncio.Semaphore, cause: str) -> None:
    try:
        async with asyncio.timeout(_WAIT_SECONDS if places.locked() else None):
            await places.acquire()
    except TimeoutError:
        raise unavailable(cause) from None


def _release_after(threads: Sequence[asyncio.Future[None]], places: asyncio.Semaphore) -> None:
    if running := [ended for ended in threads if not ended.done()]:
        asyncio.gather(*running).add_done_callback(lambda _: places.release())
    else:
        places.release()


class _Pool:
    """One tool's threads for one tenant, so that no tenant's arguments take a tool from the others."""

    def __init__(self, size: int) -> None:
        self.free = asyncio.Semaphore(size)
        self.hung = 0
        self.has_hung = False
        self._most_hung = min(size, MAX_HUNG_THREADS)

    @property
    def is_stopped(self) -> bool:
        return self.hung >= self._most_hung


class CallThreads:
    """The threads of one call, which has at most one at a time."""

    def __init__(self, pool: _Pool, request: Execute, timeout: float) -> None:
        self._pool = pool
        self._request = request
        self._timeout = timeout
        self.started: list[asyncio.Future[None]] = []
        # Why it may start none, if it may not.
        self.refusal = ""

    def watching(self) -> contextlib.AbstractContextManager[object]:
        """Around the start of the tool's own code."""
        return watching_threads(self._watch)

    def _watch(self, ended: asyncio.Future[None]) -> None:
        self.started.append(ended)
        timer = asyncio.get_running_loop().call_later(self._timeout, self._hang, ended)
        ended.add_done_callback(lambda _: timer.cancel())

    def _hang(self, ended: asyncio.Future[None]) -> None:
        pool, call = self._pool, self._request.call
        was_stopped = pool.is_stopped
        pool.hung += 1
        pool.has_hung = True
        ended.add_done_callback(self._recover)
        if not was_stopped:
            log.warning(
                "the tool %s is past its timeout of %g s in call %s of session %s, and its thread goes on",
                *(call.name, self._timeout, call.call_id, self._request.session_id),
            )
            if pool.is_stopped:
                log.error(
                    "the tool %s has %d hung threads, so its calls are refused until one ends; "
                    "give what it waits for a timeout",
                    *(call.name, pool.hung),
                )

    def _recover(self, _: object) -> None:
        was_stopped = self._pool.is_stopped
        self._pool.hung -= 1
        if was_stopped and not self._pool.is_stopped:
            log.warning("the tool %s takes calls again, as hung threads have ended", self._request.call.name)
