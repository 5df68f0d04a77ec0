"""One run: the stretch of a turn that this runner works on under one lease.

It drives the loop, and commits how the run ended.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping

from pilothouse._common.redaction import redact_record
from pilothouse._server.crash_suspects import Retry, Suspects
from pilothouse._server.histories import HistoryCache
from pilothouse._server.links import SessionLinks
from pilothouse.errors import PilothouseError, Refused, one_line
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_runner.agents.base import AgentFactory, Resources, RunContext
from pilothouse_runner.journal import Journal
from pilothouse_runner.loop import Loop
from pilothouse_runner.stopping import Drain, RunDrain, RunStopped, failed

log = logging.getLogger(__name__)
log.addFilter(redact_record)

_LEASE_LOST = (errors_pb2.REFUSAL_REASON_STALE_RUN, errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION)


class Run:
    def __init__(
        self,
        resources: Resources,
        agents: Mapping[str, AgentFactory],
        session: SessionLinks,
        histories: HistoryCache,
        drain: Drain,
        notice: wk.WorkerReply,
        address: str,
        *,
        hand_back: bool,
        is_only_run: Callable[[], bool],
    ) -> None:
        """`notice` is the assignment, and `address` the replica that sent it.

        With `hand_back`, the runner has no room, and the run ends at once so that another takes the turn.
        """
        self.session_id = notice.session_id
        self.assignment = notice.assignment
        self._resources = resources
        self._agents = agents
        self._histories = histories
        self._drain = drain
        self._notice = notice
        self._hand_back = hand_back
        history = histories.take(self.session_id)
        self._journal = Journal(session, address, self.session_id, self.assignment, history, self._refused)
        self._over = False
        self._suspects = Suspects.of_process()
        self._retry: Retry | None = None
        if not hand_back:
            self._retry = self._suspects.queue_run(session, self.session_id, self.assignment, is_only_run)
        self.task = asyncio.create_task(self._work())

    def abandon(self) -> None:
        """The lease is gone. From here on the run touches neither the log nor its history."""
        self.task.cancel()
        self._release()

    def end_isolation(self) -> None:
        if self._retry:
            self._retry.leave()

    async def heartbeat(self) -> None:
        """Renews the lease. It does not wait for the last renewal, which a slow store may commit too late."""
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._journal.renew(), self._resources.config.runtime.lease)
        except Refused as refused:
            self._refused(refused)

    async def _work(self) -> None:
        try:
            if end := await self._drive():
                await self._journal.commit(end_run=end)
        except PilothouseError as error:
            self._report(error)
        finally:
            self._release()

    async def _drive(self) -> wk.EndRun | None:
        """The ending to commit. None if the turn is complete, or the lease is lost."""
        if self._hand_back:
            return wk.EndRun(outcome=ev.RUN_OUTCOME_DRAINED)
        try:
            async with self._drain.watching() as drain:
                # Work that may have crashed a runner is tried alone, and other runs wait for it.
                if self._retry or self._suspects.holds_work:
                    with drain.interruptible():
                        await (self._retry.begin() if self._retry else self._suspects.admit(self.session_id))
                await self._journal.begin(self._notice)
                await self._loop(drain).run()
        except RunStopped as stop:
            return stop.end
        except Refused as refused:
            if refused.reason in _LEASE_LOST:
                return None
            unknown_agent = refused.reason == errors_pb2.REFUSAL_REASON_UNKNOWN_AGENT
            return failed(
                ev.FAILURE_KIND_CONFIG if unknown_agent else ev.FAILURE_KIND_INTERNAL, str(refused)
            ).end
        except Exception as error:
            log.info("run %s failed", self.assignment.run_id, exc_info=error)
            return failed(
                ev.FAILURE_KIND_INTERNAL, f"the runner failed: {type(error).__name__}: {one_line(error)}"
            ).end
        return None

    def _loop(self, drain: RunDrain) -> Loop:
        name = self.assignment.agent
        if name not in self._agents:
            raise failed(
                ev.FAILURE_KIND_CONFIG, f"the config has no agent {name!r}; add it again, then resume"
            )
        context = RunContext(self._resources, self.session_id, self.assignment, self._journal)
        return Loop(context, self._agents[name](context), drain)

    def _refused(self, refused: Refused) -> None:
        self._report(refused)
        self.abandon()

    def _report(self, error: PilothouseError) -> None:
        if not (isinstance(error, Refused) and error.reason in _LEASE_LOST):
            log.error("run %s was given up: %s", self.assignment.run_id, error)

    def _release(self) -> None:
        if not self._over:
            self._over = True
            self.end_isolation()
            self._journal.close()
            self._histories.put_back(self.session_id, self._journal.history)
