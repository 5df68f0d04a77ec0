"""Takes one tool call through its checks to its result.

After the checks in checks.py, the call is claimed at the session service, which checks any approval and lets
one claimant win. Only the winner runs it, on the tool's backend. The runner's word is taken for none of this.
"""

import asyncio
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._common.limits import ISOLATED_FROM_LEVEL
from pilothouse._common.redaction import loggable
from pilothouse._log.approvals import arguments_key
from pilothouse._server.crash_suspects import Retry, Suspects
from pilothouse._server.links import SessionLinks
from pilothouse.config import Config
from pilothouse.errors import Refused, unavailable
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.crashes_pb2 import Isolate
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_INTERNAL
from pilothouse.v1.tools_pb2 import Execute, ToolsReply
from pilothouse_tools.attempts import Attempt, Attempts, Requester, RunningCall
from pilothouse_tools.backends.base import NoWorker
from pilothouse_tools.checks import (
    Call,
    CallRefused,
    Checked,
    Checker,
    FaultHere,
    RefusedByTool,
    denied_by_guard,
    not_visible,
)
from pilothouse_tools.limits import Limits
from pilothouse_tools.policy import Ruling
from pilothouse_tools.registry import Registry
from pilothouse_tools.tenants import Tenants

# A read-only call that ends within this time commits its dispatch with its result.
_QUICK_SECONDS = 0.05
# A call that suspects hold back for longer is refused, and the runner asks again, perhaps of another replica.
_HELD_SECONDS = 1


@dataclass(slots=True, kw_only=True)
class _Call(Call):
    requester: Requester
    # Set while a call that is suspected of crashing this service is retried alone.
    retry: Retry | None = None


class Executor:
    def __init__(
        self,
        config: Config,
        registry: Registry,
        checker: Checker,
        tenants: Tenants,
        limits: Limits,
        attempts: Attempts,
        session: SessionLinks,
        worker_id: str,
    ) -> None:
        self._config = config
        self._registry = registry
        self._checker = checker
        self._tenants = tenants
        self._limits = limits
        self._attempts = attempts
        self._session = session
        self._worker_id = worker_id
        self._open_calls = 0

    async def execute(self, agent: str, request: Execute, requester: Requester) -> None:
        """Answers with a result, or with nothing if the call waits. It may go on after it has answered."""
        request.tenant = request.tenant or DEFAULT_TENANT
        is_plain = request.anonymous and not request.has_parent
        owner = await self._tenants.confirm(request.session_id, request.tenant, agent, is_plain=is_plain)
        call = _Call(request, owner, requester=requester)
        self._open_calls += 1
        try:
            if request.breaks or request.suspicion.level >= ISOLATED_FROM_LEVEL:
                await self._execute_suspect(call)
            else:
                await self._execute(call)
        except CallRefused as refused:
            requester.answer(self._reply_to(call, refused))
        except NoWorker as absent:
            requester.answer(ToolsReply(wait=absent.wait))
        finally:
            call.cleanup.close()
            self._open_calls -= 1
        requester.answer(ToolsReply())

    def _reply_to(self, call: Call, refused: CallRefused) -> ToolsReply:
        """A result for the model, unless that would close a call that has to stay open."""
        request, found = call.request, call.registered
        # A request that was sent twice may be running on another replica.
        if request.breaks and found and found.runs and not found.tool.read_only:
            if isinstance(refused, RefusedByTool):
                # Its check may be seeing that attempt's effect. The next run waits for the attempt.
                return ToolsReply()
            if isinstance(refused, FaultHere) and found.has_effects:
                raise Refused(REFUSAL_REASON_INTERNAL, refused.cause, "resume the turn")
        if request.approved and not isinstance(refused, RefusedByTool):
            raise refused.for_approver()
        text = loggable(refused.text, self._config.tools.max_result_bytes)
        result = refused.result or ev.ToolResult()
        result.call_id, result.status, result.text = request.call.call_id, refused.status, text
        result.unexpected |= isinstance(refused, FaultHere) and refused.status == ev.RESULT_STATUS_ERROR
        return ToolsReply(result=result)

    async def _execute(self, call: _Call) -> None:
        request = call.request
        if request.approved and request.check_only:
            # There is nothing left to ask, and it is checked when its turn comes.
            return
        found = self._registry.find(call.owner.agent, request.call.name)
        if call.retry is None and Suspects.of_process().holds_work:
            # Before the checks, which may ask the judge, and would do so again after each refusal.
            await _wait_for_suspects(request, has_effects=found is not None and found.has_effects)
        # In this order, so that calls that wait for one tool take no slots from their tenant's others.
        async with (
            self._limits.threads(found.tool if found else None, request) as call.threads,
            self._limits.tenant_slot(request.tenant),
        ):
            await self._dispatch(call, await self._checker.check(call))

    async def _dispatch(self, call: _Call, checked: Checked) -> None:
        """A tool with side effects starts only after the log records that it is about to run."""
        request, registered, permission = call.request, checked.registered, checked.permission
        tool = registered.tool
        if request.approved and checked.decision and checked.decision.failed:
            # Logged, the denial would outlast the judge's outage.
            raise FaultHere(ev.RESULT_STATUS_ERROR, permission.reason)
        needs_no_commit = permission.ruling is Ruling.ALLOW and checked.decision is None
        if request.check_only and needs_no_commit:
            return
        # The session service lets no such call start until it is approved.
        context = replace(checked.context, approved=permission.ruling is Ruling.ASK)

        def start() -> RunningCall:
            limit = self._config.tools.max_result_bytes
            with call.watching_threads():
                return RunningCall(registered, checked.arguments, context, checked.timeout, limit)

        dispatch = ev.ToolDispatch(
            call_id=request.call.call_id,
            attempt_id=call.attempt_id,
            worker_id=self._worker_id,
            repeatable=tool.read_only or tool.idempotent,
            read_only=tool.read_only,
            client_tool=call.of_client,
        )
        running = None
        # A read-only call may start before its dispatch. Not a suspect: another crash must leave a record.
        is_early = tool.read_only and registered.runs and registered.backend.starts_reads_early
        if is_early and needs_no_commit and not request.suspicion.crashes:
            running = start()
            if await running.ends_within(min(checked.timeout, _QUICK_SECONDS)):
                call.requester.answer(ToolsReply(result=running.result(), dispatch=dispatch))
                return
        claim = self._claim(call, checked, dispatch)
        if permission.ruling is Ruling.DENY:
            # It dispatches nothing, and only logs the guard's verdict.
            await self._session.call(wk.WorkerRequest(session_id=request.session_id, dispatch=claim))
            raise denied_by_guard(permission)
        if not registered.has_effects or claim.check_only:
            await self._run_if_won(call, claim, running, start, call.retry)
            return
        if call.retry:
            # Only its checks were in doubt.
            await call.retry.finish()
        suspects = Suspects.of_process()
        if suspects.holds_work:
            await _wait_for_suspects(request, has_effects=True)
        with suspects.protecting(checked.timeout):
            await self._run_if_won(call, claim, running, start, None)

    def _claim(self, call: _Call, checked: Checked, dispatch: ev.ToolDispatch) -> wk.Dispatch:
        request, permission = call.request, checked.permission
        expiries = [
            self._config.agents[name].approval_expiry
            for name in (call.owner.agent, *call.owner.parent.lineage)
        ]
        asks, owner = permission.ruling is Ruling.ASK, call.owner
        # A client's tool lasts only for its turn, so no later one could run it.
        background = self._config.agents[owner.agent].approvals == "background" and not call.of_client
        return wk.Dispatch(
            epoch=request.epoch,
            agent=call.owner.agent,
            tenant=request.tenant,
            name=request.call.name,
            arguments_hash=hashlib.sha256(request.call.arguments).hexdigest(),
            dispatch=dispatch,
            approval_reason=permission.reason if asks else "",
            approval_summary=checked.summary,
            approval_ttl_ms=math.ceil(min(filter(None, expiries), default=0) * 1000),
            check_only=request.check_only or permission.ruling is Ruling.DENY,
            guard=checked.decision,
            external=not checked.registered.runs and checked.child is None,
            child=checked.child,
            background=background,
            arguments_key=arguments_key(request.call.arguments) if asks or background else "",
            anonymous=not (owner.user or owner.metadata),
        )

    async def _run_if_won(
        self,
        call: _Call,
        claim: wk.Dispatch,
        running: RunningCall | None,
        start: Callable[[], RunningCall],
        retry: Retry | None,
    ) -> None:
        session_id, attempt_id = call.request.session_id, claim.dispatch.attempt_id
        attempt = Attempt(
            self._session,
            session_id,
            attempt_id,
            call.requester,
            has_result_hooks=call.request.has_result_hooks,
            retry=retry,
        )
        # Held from before the dispatch, since an order may follow it at once.
        with self._attempts.hold(attempt_id, attempt):
            try:
                reply = await self._session.call(wk.WorkerRequest(session_id=session_id, dispatch=claim))
                if reply.verdict == wk.VERDICT_NOT_VISIBLE:
                    raise not_visible(claim.agent, claim.name)
                if reply.verdict == wk.VERDICT_RUN:
                    await attempt.run(running, start)
            finally:
                if running:
                    running.abort(ev.STOP_SOURCE_DISPOSE)

    async def _execute_suspect(self, call: _Call) -> None:
        """Has the crashes that the runner saw counted. After several, the call waits to run alone."""
        request, session_id = call.request, call.request.session_id
        subject = Isolate(epoch=request.epoch, call_id=request.call.call_id, breaks=request.breaks)
        reply = await self._session.call(wk.WorkerRequest(session_id=session_id, isolate=subject))
        if reply.verdict == wk.VERDICT_WAIT:
            return
        request.suspicion.CopyFrom(reply.suspicion)
        found = self._registry.find(call.owner.agent, request.call.name)
        name = found.tool.name if found else "of a client"
        retry = call.retry = Suspects.of_process().queue_call(
            self._session, session_id, subject, name, reply.suspicion, lambda: self._open_calls == 1
        )
        if retry is None:
            await self._execute(call)
            return
        try:
            await retry.begin()
            await self._execute(call)
        except Exception:
            await retry.finish()
            raise
        else:
            await retry.finish()
        finally:
            retry.leave()


async def _wait_for_suspects(request: Execute, *, has_effects: bool) -> None:
    try:
        async with asyncio.timeout(_HELD_SECONDS):
            await Suspects.of_process().admit(request.session_id, has_effects=has_effects)
    except TimeoutError:
        raise unavailable("the suspects of a crash are being retried here") from None
