"""Checks stored API keys and user tokens against a cache, which it fills from the database in batches."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import Principal, bad_key, digest_of, end_user, wrong_key
from pilothouse._server.auth.shared_lookup import SharedLookup
from pilothouse.errors import PilothouseError, Refused, unavailable

if TYPE_CHECKING:
    from pilothouse._server.auth.key_store import KeyStore, StoredKey

log = logging.getLogger(__name__)

T = TypeVar("T")

# A cached key is trusted for this long, so a revocation takes effect within it.
TRUSTED_SECONDS: float = 5
# A key in use is read again in the background before that, so no call waits for it.
REFRESH_SECONDS: float = 2
SECONDS_BETWEEN_QUERIES: float = 0.1
# Shorter, since most tokens are used too seldom to stay cached, and a person waits for each.
_SECONDS_BETWEEN_TOKEN_QUERIES = 0.003
_MAX_UNKNOWN_PER_QUERY = 5000
_KEPT_SECONDS = 600


class KeyCache:
    def __init__(self, location: str | Path) -> None:
        self._location = location
        self._opened: KeyStore | None = None
        self._keys = _Cache(self._find_keys, SECONDS_BETWEEN_QUERIES)
        self._tokens = _Cache(self._find_tokens, _SECONDS_BETWEEN_TOKEN_QUERIES)

    async def identify(self, digest: str) -> Principal:
        if not (key := await self._keys.get(digest)):
            raise wrong_key()
        if key.status != "active":
            raise bad_key(f"the key is {key.status}", "ask for a new one, from `pilothouse keys create`")
        return Principal(key.tenant, key.role, key.name, key_id=key.id)

    async def identify_token(self, digest: str, *, fresh: bool) -> Principal:
        """With `fresh`, a revocation on another replica counts at once."""
        user = await self._tokens.get(digest, fresh=fresh)
        if not user or user.expiry * 1000 <= now_ms():
            raise ended_token()
        return user

    async def create_token(self, maker: Principal, user: str, agents: Sequence[str], expires_ms: int) -> str:
        token = f"phu_{secrets.token_hex(32)}"
        holder = end_user(maker.tenant, user, agents, expires_ms / 1000)
        await self._store.add_token(digest_of(token), holder, maker.key_id)
        return token

    async def revoke_tokens(self, tenant: str, user: str) -> None:
        await self._store.delete_tokens(tenant, user)
        await self._tokens.refresh(lambda holder: holder.user == user)

    async def close(self) -> None:
        await self._keys.close()
        await self._tokens.close()
        if self._opened:
            await self._opened.aclose()

    @property
    def _store(self) -> "KeyStore":
        # Imported late, so that the runner and the tools service never load SQLAlchemy.
        from pilothouse._server.auth.key_store import KeyStore

        self._opened = self._opened or KeyStore(self._location)
        return self._opened

    async def _find_keys(self, digests: Collection[str]) -> Mapping[str, "StoredKey"]:
        return {key.digest: key for key in await self._store.find(digests)}

    async def _find_tokens(self, digests: Collection[str]) -> Mapping[str, Principal]:
        return await self._store.find_tokens(digests)


def ended_token() -> Refused:
    return bad_key("the user token has expired or was revoked", "get a new one from the application")


class _Cache(Generic[T]):
    """Rows by digest. Those that were not found are not kept, so wrong keys cannot fill it."""

    def __init__(self, find: Callable[[Collection[str]], Awaitable[Mapping[str, T]]], pause: float) -> None:
        self._find = find
        # Each with when it was read, the oldest first.
        self._known: OrderedDict[str, tuple[T, float]] = OrderedDict()
        self._wanted: set[str] = set()
        self._queries = SharedLookup(self._read_wanted, pause)

    async def get(self, digest: str, *, fresh: bool = False) -> T | None:
        known = self._known.get(digest)
        age = time.monotonic() - known[1] if known else TRUSTED_SECONDS
        if fresh or age >= TRUSTED_SECONDS:
            if not known and len(self._wanted) >= _MAX_UNKNOWN_PER_QUERY:
                raise unavailable("too many keys wait to be checked", "try again")
            if not await asyncio.shield(self._request_lookup(digest)):
                raise unavailable("the key cannot be checked, since the database is not available")
            known = self._known.get(digest)
        elif age >= REFRESH_SECONDS:
            self._request_lookup(digest)
        return known[0] if known else None

    async def refresh(self, matches: Callable[[T], bool]) -> None:
        """Reads these again now."""
        self._wanted.update(digest for digest, (row, _) in self._known.items() if matches(row))
        await asyncio.shield(self._queries.request())

    async def close(self) -> None:
        await self._queries.close()

    def _request_lookup(self, digest: str) -> asyncio.Future[bool]:
        self._wanted.add(digest)
        return self._queries.request()

    async def _read_wanted(self) -> bool:
        digests, self._wanted = self._wanted, set()
        asked_at = time.monotonic()
        try:
            found = await self._find(digests)
        except PilothouseError as error:
            if not isinstance(error, Refused):
                log.warning("cannot check stored keys: %s", error)
            return False
        for digest in digests:
            self._known.pop(digest, None)
        self._known.update({digest: (row, asked_at) for digest, row in found.items()})
        while self._known and next(iter(self._known.values()))[1] < asked_at - _KEPT_SECONDS:
            self._known.popitem(last=False)
        return True
