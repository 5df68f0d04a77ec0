"""Who is calling: tenants, roles, principals and the shapes of keys."""

import enum
import hashlib
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from pilothouse.errors import Refused
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_BAD_KEY, REFUSAL_REASON_FORBIDDEN

DEFAULT_TENANT = "default"
# A service names with this metadata the tenant that it acts for. From a user it means nothing.
TENANT_HEADER = "pilothouse-tenant"
# The name of whoever holds PILOTHOUSE_API_KEY.
OWNER = "owner"
CALLING_SERVICES = frozenset({"session", "runner", "tools"})
_TENANT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


class Role(enum.IntEnum):
    """Each may do all that those before it may."""

    VIEWER = 1
    USER = 2
    APPROVER = 3
    ADMIN = 4

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, slots=True)
class Principal:
    tenant: str
    role: Role
    # What the log records: a key's name, a token's subject, or a service's name.
    name: str
    # The services that it may be: one for a service's own key, all for the shared key, none for a user.
    services: frozenset[str] = frozenset()
    # The id of its stored key, if it has one.
    key_id: str = field(default="", compare=False)
    # Set for an end user: one of the application's users, who reaches only their own sessions.
    user: str = ""
    # The agents that an end user may start. Empty stands for the default agent.
    agents: tuple[str, ...] = ()
    # When an end user's credential ends, in Unix seconds.
    expiry: float = math.inf


def end_user(tenant: str, user: str, agents: Iterable[str], expiry: float) -> Principal:
    """The name has a prefix, so that in the log a user cannot pass for a key of the same name."""
    return Principal(tenant, Role.USER, f"user:{user}", user=user, agents=tuple(agents), expiry=expiry)


def checked_tenant(name: str) -> str:
    if not _TENANT_NAME.fullmatch(name):
        raise ValueError(
            "a tenant's name is up to 63 of A-Z, a-z, 0-9, _, . and -, and starts with a letter or digit"
        )
    return name


def tenant_file_name(tenant: str) -> str:
    """No other tenant's, even on a disk that ignores case, and never that of a file such as `shop.py`."""
    capitals = sum(1 << place for place, letter in enumerate(tenant) if letter.isupper())
    return f"{tenant}+{capitals:x}" if capitals or "." in tenant else tenant


_current: ContextVar[Principal] = ContextVar("principal")


def current_principal() -> Principal:
    """Raises LookupError outside a handler. Pass the tenant on to work that outlives the call."""
    return _current.get()


@contextmanager
def acting_as(principal: Principal) -> Iterator[None]:
    token = _current.set(principal)
    try:
        yield
    finally:
        _current.reset(token)


# The prefix lets a secret scanner find one. The id after it is no secret.
STORED_KEY = re.compile(r"phk_([0-9a-f]{12})_[0-9a-f]{64}")
USER_TOKEN = re.compile(r"phu_[0-9a-f]{64}")
RUNTIME_KEY = re.compile(r"phr_[0-9a-f]{64}")
_TOKEN = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+")
# An Entra token with its full 200 groups has about 12 KiB, and more if they are names.
_MAX_KEY_KIB = 32
# For all of a request's headers or gRPC metadata, so that the longest key fits with room to spare.
MAX_HEADER_BYTES = 2 * _MAX_KEY_KIB * 1024


def is_personal(credential: str) -> bool:
    """A stored key, a user token or an OIDC token, which has a tenant and a role of its own."""
    return any(shape.fullmatch(credential) for shape in (STORED_KEY, USER_TOKEN, _TOKEN))


def digest_of(key: str) -> str:
    """A key is 256 random bits, so a slow hash would add nothing but time."""
    return "sha256:" + hashlib.sha256(key.encode(errors="replace")).hexdigest()


def bad_key(message: str, way_out: str) -> Refused:
    return Refused(REFUSAL_REASON_BAD_KEY, message, way_out)


def check_length(key: str) -> None:
    if len(key) > _MAX_KEY_KIB * 1024:
        raise bad_key(
            f"the key or token is over the limit of {_MAX_KEY_KIB} KiB",
            "have the issuer put fewer groups or other claims in it",
        )


def forbidden(message: str, way_out: str) -> Refused:
    return Refused(REFUSAL_REASON_FORBIDDEN, message, way_out)


def wrong_key(*, of_user: bool = True) -> Refused:
    variable = "PILOTHOUSE_API_KEY" if of_user else "PILOTHOUSE_SERVICE_KEY"
    return bad_key(
        "the bearer key is missing or wrong",
        f"set {variable} to the server's key, or pass the server's --data-dir",
    )
