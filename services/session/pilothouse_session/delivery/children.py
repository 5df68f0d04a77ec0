"""Carries orders to child sessions, reports to their parents, and answers to the descendant that asked.

A message is committed with its cause, and marked as delivered only after the other session has stored it.
Any replica may deliver it any number of times, and the sweep finds what a dead replica left.
"""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import Principal
from pilothouse._common.limits import MAX_REASON_BYTES, MAX_RESULT_BYTES
from pilothouse._common.tasks import Tasks
from pilothouse._common.text import clip
from pilothouse._log.events import NO_ANSWER, cut_note, enum_word
from pilothouse._server.database import Database
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_REQUEST, REFUSAL_REASON_UNKNOWN_SESSION
from pilothouse_session.core import children, queries
from pilothouse_session.core.children import Delivered, Forwarded
from pilothouse_session.core.recovery import Repair
from pilothouse_session.core.refusals import AskedByDescendant
from pilothouse_session.core.restores import ApprovalHeld
from pilothouse_session.store import reads
from pilothouse_session.store.committer import Committer, Outcome
from pilothouse_session.store.reader import Reader
from pilothouse_session.v1.state_pb2 import WISH_CANCEL, Order, State

_FINISH_SECONDS = 2


class ChildRelay:
    def __init__(
        self, committer: Committer, reader: Reader, discard: Callable[[State], Awaitable[None]]
    ) -> None:
        """`discard` deletes a child that was created just as its parent was deleted."""
        self._committer = committer
        self._reader = reader
        self._discard = discard
        # For each session that is being served: a later state, if that has messages too.
        self._next: dict[str, State | None] = {}
        self._tasks = Tasks()

    def deliver_soon(self, state: State) -> None:
        has_messages = queries.has_undelivered_messages(state)
        if state.session_id in self._next:
            self._next[state.session_id] = state if has_messages else None
        elif has_messages:
            self._next[state.session_id] = state
            self._tasks.spawn(self._serve(state.session_id))

    async def finish(self) -> None:
        """So that a process that only lives to cancel a turn reaches the descendants too."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FINISH_SECONDS):
                while self._next:
                    await self._tasks.wait(_FINISH_SECONDS)

    async def close(self) -> None:
        await self._tasks.cancel()

    async def pass_down(self, state: State) -> State:
        """The session's state once every descendant has its orders."""
        if not state.agenda.orders:
            return state
        taken = {}
        for order in state.agenda.orders:
            child = await self.pass_down(await self._order(state, order))
            taken[order.session_id] = (order.number, queries.session_spending(child))
        return (await self._committer.submit(state.session_id, Delivered(taken))).commit.state

    async def pass_up(self, state: State) -> None:
        """Returns when every ancestor knows of this state."""
        while state.HasField("parent"):
            state = await self._report(state)

    async def _serve(self, session_id: str) -> None:
        try:
            # What is refused stays in the index of deadlines.
            with contextlib.suppress(Refused):
                while state := self._next[session_id]:
                    self._next[session_id] = None
                    await self._deliver(state)
        finally:
            del self._next[session_id]

    async def _deliver(self, state: State) -> None:
        taken = {}

        async def send_order(order: Order) -> State:
            child = await self._order(state, order)
            if order.wish == WISH_CANCEL:
                # What it has spent is final only once its descendants have stopped too.
                child = await self.pass_down(child)
            taken[order.session_id] = (order.number, queries.session_spending(child))
            return child

        sends = [send_order(order) for order in state.agenda.orders if not order.delivered]
        if state.agenda.unreported_seq:
            sends.append(self._report(state))
        for outcome in await asyncio.gather(*sends, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        reported_seq = state.seq if state.agenda.unreported_seq else 0
        await self._committer.submit(state.session_id, Delivered(taken, reported_seq))

    async def _order(self, parent: State, order: Order) -> State:
        """The child's state afterwards."""
        try:
            return (await self._committer.submit(order.session_id, children.ApplyOrder(order))).commit.state
        except Refused as refused:
            if refused.reason != REFUSAL_REASON_UNKNOWN_SESSION:
                raise
        start = await self._start_of(parent, order)
        child = State(
            session_id=order.session_id,
            tenant=parent.tenant,
            user=parent.user,
            metadata=parent.metadata,
            agent=start.agent,
            created_ms=now_ms(),
        )
        creation = children.ApplyOrder(order, (children.parent_link(parent, start), start.input))
        return (await self._committer.create(child, "", creation, None)).commit.state

    async def _report(self, child: State) -> State:
        """The parent's state afterwards."""
        if not child.turn.turn_id:
            # Its last word must include what its own children spent until they were cancelled.
            child = await self.pass_down(child)
        try:
            failure = child.turn.failure if child.turn.HasField("failure") else None
            result = await self._result(child) if child.agenda.over else None
            reported = children.ApplyReport(children.make_report(child), child.seq, result, failure)
            return (await self._committer.submit(child.parent.session_id, reported)).commit.state
        except Refused as refused:
            if refused.reason == REFUSAL_REASON_UNKNOWN_SESSION:
                await self._discard(child)
            raise

    async def _result(self, child: State) -> ev.ToolResult:
        turn = children.only_turn(child)
        if turn.status != ev.TURN_STATUS_COMPLETED:
            return _stopped_result(child)
        [asked] = await self._reader.events_at(child, [turn.input_seq])
        schema = asked.inbox_spliced.accepted.answer_schema
        if not schema:
            ended = await self._reader.turn(child, turn.turn_id)
            return text_result(ended.answer, ended.answer_cut)
        [answer] = await self._reader.events_at(child, [turn.answer_seq])
        return await typed_result(answer.assistant_message.text, schema, child.tenant)

    async def _start_of(self, parent: State, order: Order) -> ev.ChildStart:
        [event] = await self._reader.events_at(parent, [order.start_seq])
        return event.child_start


# A child's end, as the result of its parent's call.


def text_result(answer: str, cut: ev.CutReason.ValueType = ev.CUT_REASON_UNSPECIFIED) -> ev.ToolResult:
    text = clip(answer + (cut_note(cut) if cut else ""), MAX_RESULT_BYTES) or NO_ANSWER
    return ev.ToolResult(status=ev.RESULT_STATUS_OK, text=text)


async def typed_result(reply: str, schema: bytes, tenant: str) -> ev.ToolResult:
    # Only now, since it loads the validator.
    from pilothouse._common.schemas.checking import schema_of

    document = reply.strip().encode()
    if len(document) > MAX_RESULT_BYTES:
        problem: str | None = f"it has {len(document)} bytes, over the limit of {MAX_RESULT_BYTES}"
    else:
        problem = await schema_of(schema).misfit(document, tenant)
    if problem:
        text = f"The agent's reply does not fit its schema: {problem}"
        return ev.ToolResult(status=ev.RESULT_STATUS_ERROR, text=text)
    return ev.ToolResult(status=ev.RESULT_STATUS_OK, text=document.decode(), structured=document)


def _stopped_result(child: State) -> ev.ToolResult:
    """For a child that did not complete."""
    turn = children.only_turn(child)
    if turn.status == ev.TURN_STATUS_FAILED:
        how, why = f"failed ({enum_word(ev.FailureKind, turn.failure.kind)})", turn.failure.message
    else:
        how = f"was {enum_word(ev.TurnStatus, turn.status)} by a {enum_word(ev.StopSource, turn.source)}"
        why = turn.reason
    text = f"The agent {child.agent} {how}" + (f": {clip(why, MAX_REASON_BYTES)}" if why else ".")
    if child.abandoned:
        text += "\nThe outcome of a call that it had started is unknown. It may have taken effect."
        return ev.ToolResult(status=ev.RESULT_STATUS_UNKNOWN, text=text, source=turn.source)
    if turn.steps:
        text += "\nPart of the work may be done."
    if turn.status in (ev.TURN_STATUS_FAILED, ev.TURN_STATUS_REJECTED):
        return ev.ToolResult(status=ev.RESULT_STATUS_ERROR, text=text, no_effect=not turn.answer_seq)
    return ev.ToolResult(status=ev.RESULT_STATUS_ABORTED, text=text, source=turn.source)


class AnswerForwarder:
    """Takes an answer to the session that asked, whichever of its ancestors it was sent to."""

    def __init__(self, database: Database, committer: Committer, child_relay: ChildRelay) -> None:
        self._database = database
        self._committer = committer
        self._child_relay = child_relay

    async def answer(self, request: api.RespondRequest | api.ReconcileRequest, caller: Principal) -> Outcome:
        """When it returns, no ancestor shows the request any more."""
        try:
            return await self._commit(request.session_id, request, caller)
        except Refused as refused:
            below = copy.deepcopy(request)
            if request.idempotency_key:
                # Apart from the keys that were sent to the descendant itself.
                below.idempotency_key = f"{request.session_id}/{request.idempotency_key}"
            if not (asker := await self._asker(refused, below)):
                raise
        await self._commit(asker, below, caller)
        return await self._committer.submit(request.session_id, Forwarded(request), caller)

    async def _commit(
        self, session_id: str, request: api.RespondRequest | api.ReconcileRequest, caller: Principal
    ) -> Outcome:
        try:
            outcome = await self._committer.submit(session_id, request, caller)
        except ApprovalHeld as held:
            if held.root_id == session_id:
                raise
            # A resume that has just returned may still be on its way down.
            await self._child_relay.pass_down(
                (await self._committer.submit(held.root_id, Repair())).commit.state
            )
            outcome = await self._committer.submit(session_id, request, caller)
        await self._child_relay.pass_up(outcome.commit.state)
        return outcome

    async def _asker(self, refused: Refused, below: api.RespondRequest | api.ReconcileRequest) -> str | None:
        if isinstance(refused, AskedByDescendant):
            return refused.session_id
        if refused.reason == REFUSAL_REASON_UNKNOWN_REQUEST and below.idempotency_key:
            # An earlier try may have got as far as the descendant.
            return await self._database.read(
                reads.descendant_with_receipt, below.session_id, below.idempotency_key
            )
        return None
