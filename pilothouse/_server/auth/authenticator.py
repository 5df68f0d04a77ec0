"""Turns a bearer credential into a principal, and decides whether its call may go ahead."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pilothouse._common.identity import (
    CALLING_SERVICES,
    DEFAULT_TENANT,
    OWNER,
    STORED_KEY,
    USER_TOKEN,
    Principal,
    Role,
    checked_tenant,
    digest_of,
    forbidden,
    wrong_key,
)
from pilothouse._common.redaction import keep_secret
from pilothouse._server.auth.key_cache import KeyCache
from pilothouse._server.auth.rules import Rule, not_for_end_users, require_role
from pilothouse.config import Config
from pilothouse.errors import ConfigError, Refused, invalid, unavailable
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_RATE_LIMITED

if TYPE_CHECKING:
    from pilothouse._server.auth.oidc import TokenVerifier

_MIN_PRUNED_BUCKETS = 1000
# A page asks for much at once as it loads, and one AG-UI run is a dozen calls.
_USER_BURST_SECONDS = 10


@dataclass(frozen=True)
class Keys:
    """This process's API key and service key. An empty one matches no caller."""

    user: str = field(repr=False)
    service: str = field(repr=False)


class Authenticator:
    def __init__(
        self, keys: Keys, config: Config | None = None, key_database: str | Path | None = None
    ) -> None:
        """Without `key_database`, it accepts no stored keys, user tokens or OIDC tokens."""
        if keys.user and keys.user == keys.service:
            raise ConfigError("PILOTHOUSE_API_KEY and PILOTHOUSE_SERVICE_KEY are the same; make them differ")
        keep_secret(keys.user, keys.service)
        config = config or Config()
        self._multi_tenant = config.access.multi_tenant
        limits = config.limits
        rate, user_rate = limits.requests_per_second, limits.user_requests_per_second
        self._tenant_rates = RateLimiter(rate, rate, "the tenant", "requests_per_second")
        self._user_rates = RateLimiter(
            min(user_rate, rate / 2),
            min(user_rate * _USER_BURST_SECONDS, rate / 2),
            "the user",
            "user_requests_per_second",
        )
        self._stored_keys = KeyCache(key_database) if key_database else None
        self._tokens: TokenVerifier | None = None
        if key_database and config.access.oidc:
            # Imported late, since it loads PyJWT and cryptography.
            from pilothouse._server.auth import oidc

            self._tokens = oidc.TokenVerifier(config.access.oidc)
        # Keys are compared by digest, so the time that it takes tells nothing about them.
        self._owner = digest_of(keys.user) if keys.user else None
        self._services = {
            digest: Principal(DEFAULT_TENANT, Role.ADMIN, name, frozenset({name}))
            for name, digests in config.access.services.items()
            for digest in digests
        }
        if keys.service and not self._services:
            shared = Principal(DEFAULT_TENANT, Role.ADMIN, "service", CALLING_SERVICES)
            self._services[digest_of(keys.service)] = shared

    async def admit(self, rule: Rule, doing: str, authorization: str, for_tenant: str = "") -> Principal:
        """`for_tenant` is the tenant that a service says it acts for. Raises Refused."""
        if rule.services and (service := self._services.get(digest_of(_credential(authorization)))):
            if not service.services & rule.services:
                raise forbidden(
                    f"{doing} is not for the {service.name} service", "give each service its own key"
                )
            return self._acting_for(service, for_tenant) if for_tenant else service
        if rule.role is None:
            raise wrong_key(of_user=False)
        user = await self.identify_user(authorization)
        if user.user:
            await self._admit_end_user(user, rule, doing, authorization)
        if not rule.uncounted:
            self._tenant_rates.count(user.tenant)
        require_role(user, rule.role, doing)
        return user

    async def _admit_end_user(self, user: Principal, rule: Rule, doing: str, authorization: str) -> None:
        """What it refuses costs the tenant none of its rate."""
        if not rule.uncounted:
            self._user_rates.count(f"{user.user} of {user.tenant}")
        if not rule.end_users:
            raise not_for_end_users(doing)
        if rule.role is not Role.VIEWER:
            # Or a user who was just deleted could leave a new session behind.
            await self.identify_user(authorization, fresh=True)

    async def identify_user(self, authorization: str, *, fresh: bool = False) -> Principal:
        credential = _credential(authorization)
        digest = digest_of(credential)
        if digest == self._owner:
            return Principal(DEFAULT_TENANT, Role.ADMIN, OWNER)
        if self._stored_keys and STORED_KEY.fullmatch(credential):
            user = await self._stored_keys.identify(digest)
        elif self._stored_keys and USER_TOKEN.fullmatch(credential):
            user = await self._stored_keys.identify_token(digest, fresh=fresh)
        elif self._tokens:
            user = await self._tokens.identify(credential, digest)
        else:
            raise wrong_key()
        self._require_tenant(user.tenant)
        return user

    @property
    def stored_keys(self) -> KeyCache:
        if not self._stored_keys:
            raise unavailable("this server has no database for user tokens", "call the session service")
        return self._stored_keys

    async def close(self) -> None:
        if self._stored_keys:
            await self._stored_keys.close()
        if self._tokens:
            await self._tokens.close()

    def _acting_for(self, service: Principal, tenant: str) -> Principal:
        try:
            self._require_tenant(checked_tenant(tenant))
        except ValueError as error:
            raise invalid("the tenant in the metadata is not valid", str(error)) from None
        return replace(service, tenant=tenant)

    def _require_tenant(self, tenant: str) -> None:
        if tenant != DEFAULT_TENANT and not self._multi_tenant:
            raise forbidden(
                f"the caller's tenant is {tenant}, and this server has only {DEFAULT_TENANT}",
                "set [access] multi_tenant = true in the server's config",
            )


class RateLimiter:
    """A token bucket for each tenant or user."""

    def __init__(self, per_second: float, burst: float, kind: str, config_key: str) -> None:
        self._per_second = per_second
        self._capacity = max(burst, 1)
        self._kind = kind
        self._config_key = config_key
        self._buckets: dict[str, tuple[float, float]] = {}
        self._prune_at = _MIN_PRUNED_BUCKETS

    def count(self, name: str) -> None:
        now = time.monotonic()
        left, then = self._buckets.get(name, (self._capacity, now))
        left = min(self._capacity, left + (now - then) * self._per_second)
        if left < 1:
            raise Refused(
                REFUSAL_REASON_RATE_LIMITED,
                f"{self._kind} {name} is past its {self._per_second:g} requests a second",
                f"wait and repeat it, or raise [limits] {self._config_key}",
            )
        self._buckets[name] = (left - 1, now)
        if len(self._buckets) > self._prune_at:
            full_since = now - self._capacity / self._per_second
            self._buckets = {key: bucket for key, bucket in self._buckets.items() if bucket[1] > full_since}
            self._prune_at = max(_MIN_PRUNED_BUCKETS, 2 * len(self._buckets))


def _credential(authorization: str) -> str:
    scheme, _, credential = authorization.partition(" ")
    return credential.strip() if scheme.lower() == "bearer" else ""
