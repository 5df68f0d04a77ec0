"""Removes what came from a deleted session. erasure.proto says what that promises."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator

import sqlalchemy as sa

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._server.database import Database, transaction
from pilothouse._server.grpc_server import Context
from pilothouse.errors import invalid
from pilothouse.v1 import erasure_pb2 as pb
from pilothouse.v1 import erasure_pb2_grpc
from pilothouse.v1.events_pb2 import JudgeDecision
from pilothouse_judge.engines.base import stopping
from pilothouse_judge.store import answers, heads
from pilothouse_judge.store.decisions import DAY_MS, KEEP_MS
from pilothouse_judge.store.labels import state_digest
from pilothouse_judge.store.tables import (
    approvals,
    calls,
    decisions,
    erased,
    labels,
    mark_erased,
    marks,
    settled,
)
from pilothouse_judge.tenancy import acting_for
from pilothouse_judge.validation import is_name
from pilothouse_judge.versions.declaration import text_digest

_SWEPT_MS = DAY_MS // 24
_OF_A_SESSION = (decisions, approvals, calls, labels, marks, settled)


class ErasureApi(erasure_pb2_grpc.JudgeErasureServiceServicer):
    def __init__(
        self, database: Database, require_open: Callable[[], None], unlearn: Callable[[], Awaitable[None]]
    ) -> None:
        """`unlearn` replaces the current tenant's heads that learned from what has been erased."""
        self._database = database
        self._require_open = require_open
        self._unlearn = unlearn
        self._unlearning: dict[str, asyncio.Task[None]] = {}

    async def EraseLabels(self, request: pb.EraseLabelsRequest, context: Context) -> pb.EraseLabelsResponse:
        tenant = request.tenant or DEFAULT_TENANT
        if not (
            is_name(tenant) and (is_name(request.session_id) or (request.retrain and not request.session_id))
        ):
            raise invalid("the request names no session", "give its tenant and its id")
        self._require_open()
        if request.session_id:
            await self._database.free(erase, tenant, request.session_id)
        if request.retrain:
            await self._database.free(answers.erase_unattributed, tenant)
            # A run that is under way may have looked before this erasure, so a second follows it.
            if tenant in self._unlearning:
                await self._join_unlearning(tenant)
            await self._join_unlearning(tenant)
        return pb.EraseLabelsResponse()

    async def _join_unlearning(self, tenant: str) -> None:
        """Training may outlast the caller's deadline. It goes on, and the caller's next try waits for it."""

        async def run() -> None:
            try:
                with acting_for(tenant):
                    await self._unlearn()
            finally:
                del self._unlearning[tenant]

        if tenant not in self._unlearning:
            self._unlearning[tenant] = asyncio.create_task(run())
        task = self._unlearning[tenant]
        # With nobody waiting, a failure is met again by the next caller.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])
        if task.cancelled():
            raise stopping()
        task.result()

    async def close(self) -> None:
        tasks = list(self._unlearning.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def erase(connection: sa.Connection, tenant: str, session_id: str) -> None:
    with transaction(connection):
        mark_erased(connection, tenant, session_id)
        doomed = [
            *_by_content(connection, tenant, session_id),
            *((table, table.c.session_id == session_id) for table in _OF_A_SESSION),
        ]
        for table, match in doomed:
            if table is labels:
                heads.erase_labels(connection, tenant, match)
            else:
                connection.execute(table.delete().where(table.c.tenant == tenant, match))


def _by_content(
    connection: sa.Connection, tenant: str, session_id: str
) -> Iterator[tuple[sa.Table, sa.ColumnElement[bool]]]:
    """A row whose session is not known goes if one of this session's decisions could have made it."""
    logged = sa.select(decisions.c.body).filter_by(tenant=tenant, session_id=session_id)
    for body in connection.scalars(logged).all():
        decision = JudgeDecision.FromString(body)
        choice = decision.choice
        matches = [(approvals, approvals.c.call_id == decision.call_id)]
        if decision.state:
            judged = labels.c.state_digest == state_digest(json.loads(decision.state))
            matches.append(
                (labels, (labels.c.key == decision.question_key) & judged & (labels.c.source != "file"))
            )
        if choice.text:
            matches.append(
                (marks, (marks.c.agent == decision.agent) & (marks.c.digest == text_digest(choice.text)))
            )
        if choice.state_hash and choice.version[1:].isdecimal():
            of_version = (settled.c.agent == decision.agent) & (settled.c.version == int(choice.version[1:]))
            matches.append((settled, of_version & (settled.c.state_hash == choice.state_hash)))
        for table, match in matches:
            yield table, table.c.session_id.is_(None) & match


def sweep_erased(connection: sa.Connection, now_ms: int) -> None:
    """Deletes settled choices that raced with an erasure, as settling takes no lock, and old erasures."""
    lately = sa.select(erased.c.session_id, erased.c.tenant).where(erased.c.time_ms > now_ms - _SWEPT_MS)
    connection.execute(settled.delete().where(sa.tuple_(settled.c.session_id, settled.c.tenant).in_(lately)))
    connection.execute(erased.delete().where(erased.c.time_ms < now_ms - KEEP_MS))
