"""Runs a dispatched call until its outcome is in the log, with or without its runner.

An `Attempt` holds the dispatch: it renews its lease, follows the session service's orders and delivers the
result. A `RunningCall` is the backend's task, which ends in a result whatever happens.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from pilothouse._common.redaction import loggable, redact_record, withheld
from pilothouse._log.events import enum_word
from pilothouse._server.crash_suspects import Retry
from pilothouse._server.links import SessionLinks
from pilothouse.errors import Refused
from pilothouse.tools import ToolContext, ToolError
from pilothouse.tools._json import NotSerializable
from pilothouse.tools._results import result_of_error
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_SESSION
from pilothouse.v1.tools_pb2 import ToolsReply
from pilothouse_tools.backends.base import OutcomeUnknown
from pilothouse_tools.registry import Registered

log = logging.getLogger(__name__)
log.addFilter(redact_record)

# How long a cancelled call gets to clean up.
_UNWIND_SECONDS = 2
# A dispatch that took longer may have been overtaken by a reconciliation, as when this process was paused.
_FRESH_DISPATCH_SECONDS = 0.5


class Requester:
    """The runner's end of one Execute. It is answered at most once."""

    def __init__(self, send: Callable[[ToolsReply], None], is_connected: Callable[[], bool]) -> None:
        self._send = send
        self.is_connected = is_connected
        self.answered = False

    def answer(self, reply: ToolsReply) -> None:
        if not self.answered:
            self.answered = True
            self._send(reply)


class RunningCall:
    def __init__(
        self,
        registered: Registered,
        arguments: dict[str, Any],
        context: ToolContext,
        timeout: float,
        result_limit: int,
    ) -> None:
        tool, self._backend = registered
        self.repeatable = tool.read_only or tool.idempotent
        self._tool = tool
        self._context = context
        self._timeout = timeout
        self._result_limit = result_limit
        self._stopped_as: ev.ToolResult | None = None
        self._is_lost = self._runs_again = False
        self.deadline = asyncio.get_running_loop().time() + timeout
        self.task = asyncio.create_task(self._run(arguments))

    @property
    def can_stop(self) -> bool:
        """A thread cannot be stopped. It can be left behind only if its outcome does not matter."""
        return self._tool.stoppable or self.repeatable

    async def ends_within(self, seconds: float) -> bool:
        # One that never waits is done after a pass of the loop, and needs no timer.
        await asyncio.sleep(0)
        if not self.task.done():
            await asyncio.wait([self.task], timeout=seconds)
        return self.task.done()

    def abort(self, source: ev.StopSource.ValueType) -> None:
        text = f"Aborted: the {enum_word(ev.StopSource, source)} stopped this call after it had started."
        self._stop(ev.ToolResult(status=ev.RESULT_STATUS_ABORTED, text=text, source=source))

    def time_out(self) -> None:
        text = f"Timed out: this call was stopped after {self._timeout:g} seconds."
        self._stop(ev.ToolResult(status=ev.RESULT_STATUS_TIMED_OUT, text=text))

    def _stop(self, result: ev.ToolResult) -> None:
        if self.can_stop and self._stopped_as is None:
            self._stopped_as = result
            self.task.cancel()

    def outcome(self) -> ev.ToolResult | None:
        """None if it may have had its effect in another process, unseen, so that a person must say.

        Also None for a repeatable call that is to run again.
        """
        if self._runs_again and self.repeatable:
            return None
        result = self.result()
        timed_out_elsewhere = self._backend.is_remote and result.status == ev.RESULT_STATUS_TIMED_OUT
        if (self._is_lost or timed_out_elsewhere) and not self.repeatable:
            log.warning("the outcome of a call to %s is unknown: %s", self._tool.name, result.text)
            return None
        return result

    @property
    def loss_cause(self) -> ev.LossCause.ValueType:
        """Why it has no outcome, if it has none."""
        return ev.LOSS_CAUSE_DISCONNECTED if self._is_lost else ev.LOSS_CAUSE_TIMEOUT

    def result(self) -> ev.ToolResult:
        """The tool's own result if it gave one, and otherwise how it was stopped."""
        if self.task.done() and not self.task.cancelled():
            return self.task.result()
        stopped = self._stopped_as or ev.ToolResult(
            status=ev.RESULT_STATUS_ERROR, text="Error: it was cancelled.", unexpected=True
        )
        text = stopped.text if self._tool.read_only else f"{stopped.text} It may have taken effect in part."
        if output := "".join(self._context.partial_output):
            text += f" Its output so far:\n{output}"
        result = self._result(stopped.status, text, unexpected=stopped.unexpected)
        result.source = stopped.source
        return result

    async def _run(self, arguments: dict[str, Any]) -> ev.ToolResult:
        try:
            value = await self._backend.run(self._tool, arguments, self._context)
            result = self._backend.result_of(value, self._result_limit)
        except OutcomeUnknown as error:
            self._is_lost, self._runs_again = True, error.runs_again
            effect = "" if self._tool.read_only else " It may have taken effect."
            return self._result(
                ev.RESULT_STATUS_ERROR, f"Error: its server gave no answer ({error}).{effect}"
            )
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            if not isinstance(error, ToolError | NotSerializable):
                log.info("the tool %s raised", self._tool.name, exc_info=error)
            result = result_of_error(error, self._result_limit)
        result.call_id = self._context.call_id
        return result

    def _result(
        self, status: ev.ResultStatus.ValueType, text: str, *, unexpected: bool = False
    ) -> ev.ToolResult:
        text = loggable(text, self._result_limit)
        return ev.ToolResult(call_id=self._context.call_id, status=status, text=text, unexpected=unexpected)


class Attempt:
    def __init__(
        self,
        session: SessionLinks,
        session_id: str,
        attempt_id: str,
        requester: Requester,
        *,
        has_result_hooks: bool = False,
        retry: Retry | None = None,
    ) -> None:
        self._retry = retry
        self._has_result_hooks = has_result_hooks
        self._session = session
        self._session_id = session_id
        self._attempt_id = attempt_id
        self._requester = requester
        self._order = wk.BodyOrder(kind=wk.BODY_ORDER_KIND_CONTINUE)
        self._changed = asyncio.Event()
        self._shutting_down = False
        self._dispatched = False
        self._asked_at = asyncio.get_running_loop().time()

    def apply_order(self, order: wk.BodyOrder) -> None:
        # Orders only grow in finality, and a heartbeat's reply may be older than a notice.
        if order.kind > self._order.kind:
            self._order = order
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    def shut_down(self) -> None:
        """The process is about to exit."""
        self._shutting_down = True
        self.wake()

    async def heartbeat(self, lease: float) -> None:
        """Renews the lease. It does not wait for the last renewal, which a slow store may commit too late."""
        if self._dispatched:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._renew(), lease)

    async def _renew(self) -> None:
        request = wk.WorkerRequest(
            session_id=self._session_id, renew_body=wk.RenewBody(attempt_id=self._attempt_id)
        )
        try:
            self.apply_order((await self._session.call(request)).body_order)
        except Refused as refused:
            if refused.reason != REFUSAL_REASON_UNKNOWN_SESSION:
                raise
            self.apply_order(wk.BodyOrder(kind=wk.BODY_ORDER_KIND_FORGET))

    async def run(self, running: RunningCall | None, start: Callable[[], RunningCall]) -> None:
        """Call it once the dispatch is committed. `running` is a read-only call that is already under way."""
        self._dispatched = True
        if running is None and (refusal := await self._reason_not_to_start()):
            await self._commit(refusal)
            return
        running = running or start()
        running.task.add_done_callback(lambda _: self.wake())
        await self._wait_for(running, running.deadline)
        if not running.task.done() and not self._shutting_down:
            running.time_out()
            if running.can_stop:
                await running.ends_within(_UNWIND_SECONDS)
            if not running.task.done() and not running.repeatable:
                await self._commit(None, ev.LOSS_CAUSE_TIMEOUT, still_running=True)
                await self._wait_for(running, None)
        if self._retry:
            await self._retry.finish()
        if self._shutting_down and not running.task.done():
            await self._abandon(running)
        elif (result := running.outcome()) is not None:
            await self._deliver(result)
        else:
            await self._commit(None, running.loss_cause)

    async def _reason_not_to_start(self) -> ev.ToolResult | None:
        if asyncio.get_running_loop().time() - self._asked_at > _FRESH_DISPATCH_SECONDS:
            await self._renew()
        if self._order.kind >= wk.BODY_ORDER_KIND_ABORT:
            cause, source = "the turn", self._order.source
        elif self._shutting_down:
            cause, source = "the tools service", ev.STOP_SOURCE_DISPOSE
        else:
            return None
        text = f"Not run: {cause} stopped before this call started."
        return ev.ToolResult(status=ev.RESULT_STATUS_NOT_STARTED, text=text, source=source)

    async def _wait_for(self, running: RunningCall, deadline: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not running.task.done() and not self._shutting_down:
                    if self._order.kind >= wk.BODY_ORDER_KIND_ABORT:
                        running.abort(self._order.source or ev.STOP_SOURCE_HOOK)
                    await self._next_change()

    async def _abandon(self, running: RunningCall) -> None:
        """Cutting a call short leaves its outcome unknown, which a result would hide from any person."""
        running.abort(ev.STOP_SOURCE_DISPOSE)
        if running.can_stop:
            await running.ends_within(_UNWIND_SECONDS)
        if running.task.done() and not running.task.cancelled():
            await self._commit(running.outcome(), running.loss_cause)
        else:
            await self._commit(None, ev.LOSS_CAUSE_SHUTDOWN, still_running=not running.task.done())

    async def _deliver(self, result: ev.ToolResult) -> None:
        """The runner commits the result with its next step, and FORGET says that it has."""
        if not self._requester.answered and self._runner_will_commit():
            self._requester.answer(ToolsReply(result=result))
            while self._runner_will_commit():
                await self._next_change()
        if self._order.kind != wk.BODY_ORDER_KIND_FORGET:
            await self._commit(result)

    def _runner_will_commit(self) -> bool:
        return (
            self._order.kind == wk.BODY_ORDER_KIND_CONTINUE
            and self._requester.is_connected()
            and not self._shutting_down
        )

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def _commit(
        self,
        result: ev.ToolResult | None,
        cause: ev.LossCause.ValueType = ev.LOSS_CAUSE_UNSPECIFIED,
        *,
        still_running: bool = False,
    ) -> None:
        if self._has_result_hooks and result and result.status != ev.RESULT_STATUS_NOT_STARTED:
            result = withheld(result, "its run was over before a plugin could check it")
        finish = wk.FinishBody(
            attempt_id=self._attempt_id, result=result, still_running=still_running, cause=cause
        )
        await self._session.call(wk.WorkerRequest(session_id=self._session_id, finish_body=finish))
        self._requester.answer(ToolsReply())


class Attempts:
    """The attempts that this process holds."""

    def __init__(self) -> None:
        self._held: dict[str, Attempt] = {}

    def __iter__(self) -> Iterator[Attempt]:
        return iter(list(self._held.values()))

    @contextlib.contextmanager
    def hold(self, attempt_id: str, attempt: Attempt) -> Iterator[Attempt]:
        self._held[attempt_id] = attempt
        try:
            yield attempt
        finally:
            del self._held[attempt_id]

    def on_notice(self, notice: wk.WorkerReply, _address: str) -> None:
        if attempt := self._held.get(notice.body_order.attempt_id):
            attempt.apply_order(notice.body_order)
