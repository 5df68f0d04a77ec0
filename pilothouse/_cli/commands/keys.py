"""`pilothouse keys` and `whoami`. `keys` works on the database itself, so it needs no key of its own."""

import datetime
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pilothouse._cli.connection import server_client, store_of
from pilothouse._cli.options import AsJson, Setup, Target
from pilothouse._cli.render.output import Output, brief
from pilothouse._common.clock import now_ms
from pilothouse._common.identity import DEFAULT_TENANT, STORED_KEY, Role, digest_of
from pilothouse._log.events import readable
from pilothouse.errors import ConfigError, invalid

if TYPE_CHECKING:
    from pilothouse._server.auth.key_store import KeyStore, StoredKey

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_MAX_LIFETIME_SECONDS = 100 * 365 * 86400
OfTenant = Annotated[str, Option(metavar="NAME", help="Only this tenant's keys.", show_default=False)]


async def create(
    setup: Setup,
    name: Annotated[str, Argument(metavar="NAME", help="Who holds it. The log records this name.")],
    tenant: Annotated[
        str, Option(metavar="NAME", help="The tenant whose sessions it can use.")
    ] = DEFAULT_TENANT,
    role: Annotated[
        Literal["viewer", "user", "approver", "admin"], Option(help="What the key may do.")
    ] = "user",
    expires: Annotated[
        str | None, Option(metavar="AFTER", help="Its lifetime, such as 12h or 90d.", show_default="never")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Create an API key and print it. It cannot be shown again.

    A viewer reads sessions, a user also runs turns, an approver also approves calls and sets budgets, and an
    admin also deletes sessions and teaches the judge.
    """
    from pilothouse.config import find_config

    if tenant != DEFAULT_TENANT and not find_config(setup.config).access.multi_tenant:
        raise ConfigError(
            f"the only tenant is {DEFAULT_TENANT}; "
            "set [access] multi_tenant = true, or pass the server's --config"
        )
    expires_ms = None if expires is None else now_ms() + 1000 * _lifetime(expires)
    async with _store(setup) as store:
        stored, key = await store.create(name, tenant, Role[role.upper()], expires_ms)
    out = Output()
    if as_json:
        out.json(_described(stored) | {"key": key})
        return
    out.line(key)
    out.notice(
        f"This is the key {stored.id} for {stored.name}, with the role {role} in the tenant {tenant}.\n"
        f"Keep it now: {store.name} holds only its digest."
    )


async def list_keys(setup: Setup, tenant: OfTenant = "", as_json: AsJson = False) -> None:
    """List the API keys."""
    async with _store(setup) as store:
        keys = [key for key in await store.all() if tenant in ("", key.tenant)]
    out = Output()
    if as_json:
        for key in keys:
            out.json(_described(key))
    elif not keys:
        out.notice(f"There are no such keys in {store.name}. Make one with `pilothouse keys create NAME`.")
    else:
        rows = [
            (
                key.id,
                brief(key.name, 200),
                key.tenant,
                key.role.label,
                key.status,
                _time(key.expires_ms) or "never",
            )
            for key in keys
        ]
        out.table(("ID", "NAME", "TENANT", "ROLE", "STATUS", "EXPIRES"), rows)


async def revoke(
    setup: Setup,
    which: Annotated[str, Argument(metavar="KEY", help="The key's id, or its name if no other has it.")],
    tenant: OfTenant = "",
) -> None:
    """Revoke an API key. Every replica refuses it within 5 seconds."""
    if pasted := STORED_KEY.search(which):
        which = pasted[1]
    async with _store(setup) as store:
        keys = [key for key in await store.all() if tenant in ("", key.tenant)]
        named = [key for key in keys if key.name == which.strip()]
        active = [key for key in named if key.status == "active"]
        found = [key for key in keys if key.id == which.strip()] or active or named[-1:]
        if not found:
            # It is not quoted, since it may be a mistyped key.
            raise invalid(f"no key in {store.name} has that id or name", "see `pilothouse keys list`")
        if found[1:]:
            ids = ", ".join(f"{key.id} ({key.tenant})" for key in found)
            raise invalid(f"{len(found)} keys have that name", f"give one of the ids {ids}")
        await store.revoke(found[0].id)
    Output().line(f"The key {found[0].id} for {found[0].name} is revoked.")


async def service(
    _: Setup,
    name: Annotated[Literal["session", "runner", "tools"], Argument(help="The service that will hold it.")],
    as_json: AsJson = False,
) -> None:
    """Create a key for one service, and print the digest to add to the config. Nothing is stored."""
    out, key = Output(), secrets.token_hex(32)
    if as_json:
        out.json({"service": name, "key": key, "digest": digest_of(key)})
        return
    out.line(key)
    out.notice(
        f"Give this to the {name} service as PILOTHOUSE_SERVICE_KEY, and add to every service's config:\n"
        f'[access.services]\n{name} = ["{digest_of(key)}"]'
    )


async def whoami(target: Target, as_json: AsJson = False) -> None:
    """Show the name, role and tenant of your key or token.

    --server defaults to 127.0.0.1:7400.
    """
    from pilothouse.client._async import DEFAULT_ADDRESS

    async with server_client(target, target.server or DEFAULT_ADDRESS) as client:
        caller = await client.who_am_i()
    if as_json:
        Output().json(readable(caller))
    else:
        Output().line(f"{caller.name}, with the role {Role(caller.role).label} in the tenant {caller.tenant}")


@asynccontextmanager
async def _store(setup: Setup) -> AsyncIterator["KeyStore"]:
    from pilothouse._server.auth.key_store import KeyStore

    found = store_of(setup)
    if not found.url:
        found.folder.create()
    async with aclosing(KeyStore(found.keys)) as store:
        yield store


def _lifetime(text: str) -> int:
    written = re.fullmatch(r"([0-9]{1,10}) ?([smhdw])", text.strip().lower())
    if (
        not written
        or not 0 < (seconds := int(written[1]) * _UNIT_SECONDS[written[2]]) <= _MAX_LIFETIME_SECONDS
    ):
        raise invalid(f"--expires {text[:40]!r} is not a lifetime", "write one such as 30m, 12h or 90d")
    return seconds


def _described(key: "StoredKey") -> dict[str, Any]:
    times = {"createTime": key.created_ms, "expireTime": key.expires_ms, "revokeTime": key.revoked_ms}
    facts = {
        "id": key.id,
        "name": key.name,
        "tenant": key.tenant,
        "role": key.role.label,
        "status": key.status,
    }
    return facts | {name: _time(ms) for name, ms in times.items() if ms}


def _time(ms: int | None) -> str:
    return f"{datetime.datetime.fromtimestamp(ms / 1000, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}" if ms else ""
