"""Whether a call could run if it were approved, which the session service asks before it logs an approval."""

from collections.abc import Callable

from pilothouse.errors import Refused, unavailable
from pilothouse.v1.tools_pb2 import CheckCallRequest, Execute
from pilothouse_tools.checks import Call, CallRefused, Checker, denied_by_guard
from pilothouse_tools.limits import Limits
from pilothouse_tools.policy import Ruling
from pilothouse_tools.registry import Registry


class ApprovalChecker:
    def __init__(
        self, registry: Registry, checker: Checker, limits: Limits, connect: Callable[[], None]
    ) -> None:
        """`connect` opens the stream to the session service, unless it is open."""
        self._connect = connect
        self._registry = registry
        self._checker = checker
        self._limits = limits

    async def obstacle(self, request: CheckCallRequest) -> Refused | None:
        """CANNOT_RUN, or None if nothing is in the way. Raises Refused if it cannot tell."""
        self._connect()
        try:
            await self._check(request)
        except CallRefused as refused:
            return refused.for_approver(edited=request.edited)
        return None

    async def _check(self, request: CheckCallRequest) -> None:
        owner = request.owner
        execute = Execute(
            session_id=request.session_id, tenant=owner.tenant, call=request.call, approved=True
        )
        call, found = Call(execute, owner), self._registry.find(owner.agent, request.call.name)
        async with (
            self._limits.threads(found.tool if found else None, execute) as call.threads,
            self._limits.tenant_slot(owner.tenant),
        ):
            with call.cleanup:
                checked = await self._checker.check(call, edited=request.edited)
        if checked.decision and checked.decision.failed:
            raise unavailable(f"the guard could not judge the call: {checked.decision.reason}")
        if checked.permission.ruling is Ruling.DENY:
            raise denied_by_guard(checked.permission)
