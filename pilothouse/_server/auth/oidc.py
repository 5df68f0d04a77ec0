"""Checks OIDC bearer tokens against their issuer's keys, and reads the caller from their claims.

No refusal quotes a token.
"""

import asyncio
import json
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import httpx
import jwt
from cachetools import LRUCache

from pilothouse._common.http_client import naming_a_bad_proxy
from pilothouse._common.identity import (
    DEFAULT_TENANT,
    Principal,
    Role,
    bad_key,
    check_length,
    checked_tenant,
    end_user,
    forbidden,
    wrong_key,
)
from pilothouse._common.limits import MAX_NAME_LENGTH, MIB
from pilothouse._server.auth.shared_lookup import SharedLookup
from pilothouse.config._deployment import OidcConfig, trusted_url
from pilothouse.errors import Refused, one_line, unavailable

log = logging.getLogger(__name__)

# Only asymmetric ones: with a symmetric one, whoever can read the issuer's keys could sign.
_ALGORITHMS = (*(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA")
# For clocks that differ.
LEEWAY_SECONDS: float = 30
_MAX_CACHED_TOKENS = 10_000
_MAX_NAME_LENGTH = 255

# At this age the issuer's keys are fetched again in the background, which drops any that it withdrew.
REFRESH_SECONDS: float = 60
# How long its keys are trusted while the issuer cannot be reached.
TRUSTED_SECONDS: float = 3600
SECONDS_BETWEEN_FETCHES: float = 2
_FETCH_SECONDS = 5
_MAX_DOCUMENT_BYTES = MIB

Jwk = dict[str, Any]


class TokenVerifier:
    def __init__(self, config: OidcConfig) -> None:
        self._config = config
        self._issuer = Issuer(config.issuer)
        # By digest, each with its expiry and the issuer's keys as they were when it was verified.
        self._verified = LRUCache[str, tuple[Principal, float, list[Jwk]]](_MAX_CACHED_TOKENS)

    async def identify(self, token: str, digest: str) -> Principal:
        if known := self._verified.get(digest):
            principal, expiry, keys = known
            if keys is await self._issuer.current_keys() and time.time() < expiry + LEEWAY_SECONDS:
                return principal
            self._verified.pop(digest, None)
        header = self._checked_header(token)
        keys = await self._issuer.current_keys()
        if (claims := self._verify(token, header, keys)) is None:
            # The issuer may have a new key, even under an old id.
            keys = await self._issuer.fresh_keys()
            if (claims := self._verify(token, header, keys)) is None:
                raise _bad_token("is not signed by a key of its issuer")
        principal = principal_from(claims, self._config)
        self._verified[digest] = (principal, int(claims["exp"]), keys)
        return principal

    async def close(self) -> None:
        await self._issuer.close()

    def _checked_header(self, token: str) -> dict[str, Any]:
        """Refuses a token that no key could verify, before any key is fetched."""
        check_length(token)
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            raise wrong_key() from None
        header: dict[str, Any] = unverified["header"]
        if header.get("alg") not in _ALGORITHMS:
            raise _bad_token("is not signed with RSA, ECDSA or EdDSA")
        if unverified["payload"].get("iss") != self._config.issuer:
            raise _bad_token("is from another issuer")
        return header

    def _verify(self, token: str, header: Mapping[str, Any], keys: list[Jwk]) -> dict[str, Any] | None:
        """None if none of the keys signed it."""
        algorithm = header["alg"]
        for key in keys:
            if header.get("kid") not in (None, key.get("kid")) or key.get("alg", algorithm) != algorithm:
                continue
            try:
                return jwt.decode(
                    token,
                    jwt.PyJWK(key, algorithm),
                    algorithms=[algorithm],
                    issuer=self._config.issuer,
                    audience=self._config.audience,
                    leeway=LEEWAY_SECONDS,
                    options={"require": ["exp", "iss", "aud"], "enforce_minimum_key_length": True},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError, ValueError, TypeError):
                continue
            except jwt.ExpiredSignatureError:
                raise _bad_token("has expired") from None
            except jwt.ImmatureSignatureError:
                raise _bad_token("is not valid yet") from None
            except jwt.InvalidAudienceError:
                raise _bad_token("is for another audience") from None
            except jwt.MissingRequiredClaimError as error:
                raise _bad_token(f"has no claim {error.claim}") from None
            except (jwt.PyJWTError, OverflowError):
                raise _bad_token("has a claim of the wrong type") from None
        return None


class Issuer:
    """An issuer's signing keys, found by OIDC discovery and followed as they rotate."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: list[Jwk] = []
        self._fetched_at = -math.inf
        self._fetches = SharedLookup(self._fetch, SECONDS_BETWEEN_FETCHES)
        with naming_a_bad_proxy():
            self._client = httpx.AsyncClient()
        self._problem = ""

    async def current_keys(self) -> list[Jwk]:
        """The same list, until its contents change."""
        age = time.monotonic() - self._fetched_at
        if age >= TRUSTED_SECONDS:
            return await self.fresh_keys()
        if age >= REFRESH_SECONDS:
            self._fetches.request()
        return self._keys

    async def fresh_keys(self) -> list[Jwk]:
        if not await asyncio.shield(self._fetches.request()):
            raise unavailable(
                "the token cannot be checked, since its issuer's keys cannot be fetched",
                "try again; if it lasts, see the server's log",
            )
        return self._keys

    async def close(self) -> None:
        await self._fetches.close()
        await self._client.aclose()

    async def _fetch(self) -> bool:
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                about = await self._get(self._url.rstrip("/") + "/.well-known/openid-configuration")
                if about.get("issuer") != self._url:
                    raise ValueError(f"it calls itself {str(about.get('issuer'))[:200]!r}")
                listed = (await self._get(trusted_url(str(about.get("jwks_uri"))))).get("keys")
            if not isinstance(listed, list):
                raise ValueError("its jwks_uri lists no keys")
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, TimeoutError) as error:
            if (problem := one_line(error)) != self._problem:
                log.warning("cannot fetch the keys of the issuer %s: %s", self._url, problem)
            self._problem = problem
            return False
        keys = [key for key in listed if isinstance(key, dict) and key.get("use", "sig") == "sig"]
        if keys != self._keys:
            self._keys = keys
        self._fetched_at, self._problem = time.monotonic(), ""
        return True

    async def _get(self, url: str) -> dict[str, Any]:
        body = bytearray()
        async with self._client.stream("GET", url) as response:
            if not response.is_success:
                raise ValueError(f"{url} answers HTTP {response.status_code}")
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > _MAX_DOCUMENT_BYTES:
                    raise ValueError(f"{url} sends over 1 MiB")
        if not isinstance(document := json.loads(body), dict):
            raise ValueError(f"{url} sends no JSON object")
        return document


def principal_from(claims: Mapping[str, Any], config: OidcConfig) -> Principal:
    if config.user_claim and not _roles(claims, config):
        user = _claim(claims, config.user_claim)
        # An issuer may give a customer's number as a number.
        user = _name(str(user) if type(user) is int else user, MAX_NAME_LENGTH, "user", config.user_claim)
        expiry = int(claims["exp"]) + LEEWAY_SECONDS
        return end_user(_tenant_of(claims, config), user, config.user_agents, expiry)
    name = _name(_claim(claims, config.name_claim), _MAX_NAME_LENGTH, "name", config.name_claim)
    return Principal(_tenant_of(claims, config), _role(claims, config), name)


def _name(given: object, max_length: int, what: str, claim: str) -> str:
    if not isinstance(given, str) or not 0 < len(given) <= max_length or not given.isprintable():
        raise _missing_claim(what, claim)
    return given


def _tenant_of(claims: Mapping[str, Any], config: OidcConfig) -> str:
    return _tenant(claims, config.tenant_claim) if config.tenant_claim else config.tenant or DEFAULT_TENANT


def _tenant(claims: Mapping[str, Any], claim: str) -> str:
    given = _claim(claims, claim)
    names = []
    # Keycloak gives a list of aliases, an object from each alias to its details, or a list of such objects.
    for each in given if isinstance(given, list) else [given]:
        is_by_alias = isinstance(each, dict) and all(isinstance(value, dict) for value in each.values())
        names += list(each) if is_by_alias else [each]
    if any(name != names[0] for name in names):
        raise forbidden(
            f"the token's claim {claim} names several tenants",
            "get a token for one of them; Keycloak gives one for the scope organization:ALIAS",
        )
    try:
        return checked_tenant(names[0])
    except ValueError as error:
        raise forbidden(f"the token's claim {claim} gives no valid tenant", str(error)) from None
    except (IndexError, TypeError):
        raise _missing_claim("tenant", claim) from None


def _role_names(config: OidcConfig) -> Mapping[str, str]:
    """Issuers often give customers a role called `user`, so beside end users only listed values count."""
    return config.roles if config.roles or config.user_claim else {role.label: role.label for role in Role}


def _roles(claims: Mapping[str, Any], config: OidcConfig) -> list[str]:
    given = _claim(claims, config.role_claim)
    if isinstance(given, str):
        # Only scopes are lists with spaces. A group's name may have spaces of its own.
        given = given.split() if config.role_claim in ("scope", "scp") else [given]
    return [name for value, name in _role_names(config).items() if isinstance(given, list) and value in given]


def _role(claims: Mapping[str, Any], config: OidcConfig) -> Role:
    """The highest that the claim gives."""
    found = _roles(claims, config)
    if _claim(claims, config.role_claim) is None and _is_left_out(claims, config.role_claim):
        # The groups that are left out might give less than the default.
        lowest = min(Role[name.upper()] for name in _role_names(config).values())
        if not config.default_role or Role[config.default_role.upper()] > lowest:
            raise forbidden(
                f"the issuer left the claim {config.role_claim} out of the token, as it has too many values",
                "have it send only the groups that are assigned to this application, or use app roles",
            )
    if config.default_role and not found:
        found.append(config.default_role)
    if not found:
        raise _missing_claim("role", config.role_claim)
    return max(Role[name.upper()] for name in found)


def _is_left_out(claims: Mapping[str, Any], claim: str) -> bool:
    """Past 200 groups, Entra sends only a note that there are some."""
    elsewhere = claims.get("_claim_names")
    return (isinstance(elsewhere, dict) and claim in elsewhere) or (
        claim == "groups" and "hasgroups" in claims
    )


def _claim(claims: Mapping[str, Any], path: str) -> Any:
    """A name may itself have dots, as a URL does."""
    if path in claims:
        return claims[path]
    head, _, rest = path.partition(".")
    inner = claims.get(head)
    return _claim(inner, rest) if isinstance(inner, dict) else None


def _bad_token(fault: str) -> Refused:
    return bad_key(f"the token {fault}", "get a new one from the issuer in the server's [access.oidc]")


def _missing_claim(what: str, claim: str) -> Refused:
    return forbidden(
        f"the token's claim {claim} gives no valid {what}", "have the issuer add one, or change [access.oidc]"
    )
