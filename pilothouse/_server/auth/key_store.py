"""The tables of API keys and user tokens. They hold digests, so each can be shown only when it is made."""

import json
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import sqlalchemy as sa

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import OWNER, Principal, Role, checked_tenant, digest_of, end_user
from pilothouse._server.database import Database
from pilothouse.errors import invalid, unavailable

T = TypeVar("T")

MIGRATIONS = Path(__file__).parent / "migrations"
_MAX_NAME_LENGTH = 128
_COLUMNS = ("id", "digest", "name", "tenant", "role", "created_ms", "expires_ms", "revoked_ms")
_keys = sa.table("api_keys", *map(sa.column, _COLUMNS))
_TOKEN_COLUMNS = ("digest", "tenant", "user_name", "agents", "key_id", "expires_ms")
_tokens = sa.table("access_user_tokens", *map(sa.column, _TOKEN_COLUMNS))
# A token ends with the stored key that made it.
_LIVE_TOKENS = (
    sa.select(_tokens, _keys.c.expires_ms.label("key_expires_ms"))
    .outerjoin(_keys, _keys.c.id == _tokens.c.key_id)
    .where(_tokens.c.digest.in_(sa.bindparam("digests", expanding=True)), _keys.c.revoked_ms.is_(None))
)
_PURGE_EVERY_MS = 10_000


@dataclass(frozen=True)
class StoredKey:
    id: str
    digest: str
    name: str
    tenant: str
    role: Role
    created_ms: int
    expires_ms: int | None = None
    revoked_ms: int | None = None

    @property
    def status(self) -> Literal["active", "expired", "revoked"]:
        if self.revoked_ms is not None:
            return "revoked"
        return "expired" if self.expires_ms is not None and self.expires_ms <= now_ms() else "active"


class KeyStore:
    """It connects, and migrates its table, on first use."""

    def __init__(self, location: str | Path) -> None:
        self._database = Database(location)
        self._migrated = False
        self._purged_ms = 0
        self.name = str(self._database.name)

    async def create(
        self, name: str, tenant: str, role: Role, expires_ms: int | None = None
    ) -> tuple[StoredKey, str]:
        """The record, and the key. Keys may share a name, so that one can replace another with no gap."""
        try:
            checked_tenant(tenant)
        except ValueError as error:
            raise invalid(f"{tenant[:80]!r} cannot be a tenant", str(error)) from None
        if not 0 < len(name := name.strip()) <= _MAX_NAME_LENGTH or not name.isprintable():
            raise invalid("the key's name is not valid", f"use 1 to {_MAX_NAME_LENGTH} printable characters")
        if name.casefold() == OWNER:
            raise invalid(f"the log calls the server's own key {OWNER}", "choose another name")
        key_id, key = new_stored_key()
        stored = StoredKey(key_id, digest_of(key), name, tenant, role, now_ms(), expires_ms)
        insert = _keys.insert().values(vars(stored) | {"role": role.label})
        await self._run(lambda connection: connection.execute(insert).close())
        return stored, key

    async def revoke(self, key_id: str) -> None:
        update = _keys.update().where(_keys.c.id == key_id, _keys.c.revoked_ms.is_(None))
        await self._free(update.values(revoked_ms=now_ms()))

    async def all(self) -> list[StoredKey]:
        return await self._select(sa.true())

    async def find(self, digests: Collection[str]) -> list[StoredKey]:
        return await self._select(_keys.c.digest.in_(digests))

    async def add_token(self, digest: str, holder: Principal, key_id: str) -> None:
        """It also removes those that have expired, so that no job has to."""
        row = (
            digest,
            holder.tenant,
            holder.user,
            json.dumps(holder.agents),
            key_id,
            round(holder.expiry * 1000),
        )
        values = dict(zip(_TOKEN_COLUMNS, row, strict=True))
        await self._run(lambda connection: connection.execute(_tokens.insert(), values).close())
        if (now := now_ms()) >= self._purged_ms + _PURGE_EVERY_MS:
            self._purged_ms = now
            await self._free(_tokens.delete().where(_tokens.c.expires_ms <= now))

    async def find_tokens(self, digests: Collection[str]) -> dict[str, Principal]:
        await self._open()
        rows = await self._database.read(
            lambda connection: connection.execute(_LIVE_TOKENS, {"digests": list(digests)}).all()
        )
        return {
            row.digest: end_user(
                row.tenant,
                row.user_name,
                json.loads(row.agents),
                min(row.expires_ms, row.key_expires_ms or row.expires_ms) / 1000,
            )
            for row in rows
        }

    async def delete_tokens(self, tenant: str, user: str) -> None:
        await self._free(_tokens.delete().where(_tokens.c.tenant == tenant, _tokens.c.user_name == user))

    async def aclose(self) -> None:
        await self._database.close()

    async def _select(self, condition: sa.ColumnElement[bool]) -> list[StoredKey]:
        query = sa.select(_keys).where(condition).order_by(_keys.c.tenant, _keys.c.created_ms)
        rows = await self._run(lambda connection: connection.execute(query).mappings().all())
        return [StoredKey(**{**row, "role": Role[row["role"].upper()]}) for row in rows]

    async def _run(self, work: Callable[[sa.Connection], T]) -> T:
        await self._open()
        return await self._database.write(work)

    async def _free(self, statement: sa.Update | sa.Delete) -> None:
        await self._open()
        await self._database.free(lambda connection: connection.execute(statement).close())

    async def _open(self) -> None:
        self._migrated = self._migrated or await self._database.migrate(MIGRATIONS)
        if not self._migrated:
            raise unavailable("the database is not available", "try again")


def new_stored_key() -> tuple[str, str]:
    """Its id, and the key."""
    key_id = secrets.token_hex(6)
    return key_id, f"phk_{key_id}_{secrets.token_hex(32)}"
