"""Keeps the histories of recent sessions in a worker's memory."""

import asyncio

from cachetools import TLRUCache
from google.protobuf.message import Message as ProtoMessage

from pilothouse._log.conversation import BYTES_PER_TOKEN
from pilothouse._log.history import History

_CACHED_SESSIONS = 2000
_CACHED_BYTES = 256 * 1024 * 1024
_CACHE_SECONDS: float = 600


class HistoryCache:
    """The histories of recent sessions, so that a worker reads only the tail of a log."""

    def __init__(self) -> None:
        self._cache: TLRUCache[str, History] = TLRUCache(_CACHED_BYTES, _kept_until, getsizeof=_cache_cost)

    def take(self, session_id: str) -> History:
        """The caller owns it until it puts it back."""
        return self._cache.pop(session_id, None) or History()

    def peek(self, session_id: str) -> History | None:
        return self._cache.get(session_id)

    def put_back(self, session_id: str, history: History) -> None:
        self._cache[session_id] = history

    async def expire_forever(self) -> None:
        """The cache drops nothing while it is not used, and an idle session should take no memory."""
        while True:
            await asyncio.sleep(_CACHE_SECONDS / 10)
            self._cache.expire()


def _kept_until(_: str, history: History, now: float) -> float:
    """Longer for a workflow the further it has come, or each long sleep would cost all its earlier awaits."""
    records = len(history.awaits.records) if history.awaits else 0
    return now + _CACHE_SECONDS * (1 + records / 4)


def _cache_cost(history: History) -> int:
    """The floor bounds the number of sessions. The ceiling lets a huge history be kept, alone."""
    return min(max(bytes_held(history), _CACHED_BYTES // _CACHED_SESSIONS), _CACHED_BYTES)


def bytes_held(history: History) -> int:
    """Roughly, and without going over its messages."""
    conversation = history.conversation
    tokens = history.rough_header_tokens + conversation.rough_tokens
    size = tokens * BYTES_PER_TOKEN + conversation.uncounted_bytes
    if conversation.memo.encoding or conversation.memo.hosted:
        size *= 2
    parts: list[ProtoMessage] = [*history.asked, *(item for _, item, _ in history.inbox.values())]
    if history.awaits:
        size += history.awaits.step_bytes
    elif step := history.step:
        parts += filter(None, (step.answer, *step.calls, *step.results.values()))
    return size + sum(part.ByteSize() for part in parts)
