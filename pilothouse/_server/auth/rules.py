"""Who may call each RPC, as its `(access)` option in the protos says."""

from dataclasses import dataclass

from google.protobuf.descriptor import MethodDescriptor

from pilothouse._common.identity import Principal, Role, forbidden
from pilothouse.errors import Refused
from pilothouse.v1 import access_pb2, http_pb2


@dataclass(frozen=True)
class Rule:
    """See AccessRule in access.proto. The default lets nobody in."""

    role: Role | None = None
    services: frozenset[str] = frozenset()
    carries_calls: bool = False
    end_users: bool = False
    uncounted: bool = False
    # Its stream may never end, so the caller's key is checked again before each response.
    endless: bool = False
    # It may stay open for as long as a turn takes.
    waits: bool = False


def rule_of(rpc: MethodDescriptor) -> Rule:
    option = rpc.GetOptions().Extensions[access_pb2.access]
    return Rule(
        Role(option.role) if option.role else None,
        frozenset(option.services),
        carries_calls=option.carries_calls,
        end_users=option.end_users,
        uncounted=option.uncounted or option.carries_calls,
        endless=option.endless or (option.role == access_pb2.ROLE_VIEWER and not option.carries_calls),
        waits=rpc.GetOptions().Extensions[http_pb2.http].cancel_on_disconnect,
    )


def not_for_end_users(doing: str) -> Refused:
    return forbidden(f"a user token does not allow {doing}", "have the application do it, with its own key")


def require_role(principal: Principal, role: Role, doing: str) -> None:
    if principal.role < role:
        if principal.user:
            raise not_for_end_users(doing)
        raise forbidden(
            f"{doing} needs the role {role.label}, and {principal.name} has the role {principal.role.label}",
            "ask someone who has it, or use a key that does",
        )
