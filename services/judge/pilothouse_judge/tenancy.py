"""Whose work is being done, and a semaphore that is fair to tenants.

A task inherits the current tenant. A function on a database thread gets it as an argument.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from contextvars import ContextVar

from pilothouse._common.identity import DEFAULT_TENANT, Principal, Role, acting_as, current_principal

# Owns what comes from the package or from the operator's config. No tenant can have this name.
SHARED = ""


_session: ContextVar[str | None] = ContextVar("judged_session", default=None)
_is_evaluating = ContextVar("is_evaluating", default=False)


def current_tenant() -> str:
    """Code that uses the judge as a library has no principal, and works for the default tenant."""
    try:
        return current_principal().tenant
    except LookupError:
        return DEFAULT_TENANT


def is_for_a_service() -> bool:
    try:
        return bool(current_principal().services)
    except LookupError:
        return False


def acting_for(tenant: str) -> AbstractContextManager[None]:
    """For work that no request brought, such as storing events."""
    return acting_as(Principal(tenant, Role.ADMIN, "judge"))


def current_session() -> str | None:
    """The session that a label kept now comes from. See `session_column` in store/tables.py."""
    return _session.get()


@contextmanager
def coming_from(session_id: str | None) -> Iterator[None]:
    token = _session.set(session_id)
    try:
        yield
    finally:
        _session.reset(token)


def is_evaluating() -> bool:
    """Whether the state is a row of an evaluation, which must teach nothing and not be looked up."""
    return _is_evaluating.get()


@contextmanager
def evaluating() -> Iterator[None]:
    token = _is_evaluating.set(True)
    try:
        yield
    finally:
        _is_evaluating.reset(token)


class FairSemaphore:
    """A free slot goes to the waiting tenant that holds the fewest, and among equals in rotation."""

    def __init__(self, slots: int, per_tenant: int | None = None) -> None:
        """`per_tenant` is the most that one tenant may hold, even while the others are free."""
        self._slots = slots
        self._each = per_tenant or slots
        self._held = Counter[str]()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        tenant, granted = current_tenant(), asyncio.Future[None]()
        self._waiting.setdefault(tenant, deque()).append(granted)
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._held -= Counter([tenant])
                self._grant()

    def _grant(self) -> None:
        while self._waiting and self._held.total() < self._slots:
            tenant = min(self._waiting, key=self._held.__getitem__)
            if self._held[tenant] >= self._each:
                return
            queue = self._waiting.pop(tenant)
            granted = queue.popleft()
            if queue:
                self._waiting[tenant] = queue
            if not granted.cancelled():
                self._held[tenant] += 1
                granted.set_result(None)
