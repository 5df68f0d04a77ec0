"""What the unfinished turns of all tenants still need from a config. It only reads.

It names only columns that every release has, so a store need not be migrated first.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

import sqlalchemy as sa

from pilothouse._log.history import History
from pilothouse._server.database import Database
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.worker_pb2 import Owner
from pilothouse_session.core import queries
from pilothouse_session.store import reads
from pilothouse_session.store.tables import sessions
from pilothouse_session.v1 import state_pb2 as st

_SESSIONS_PER_READ = 200


@dataclass
class UnfinishedCall:
    # With the approver's arguments, if they changed them.
    call: ev.ToolCall
    # Set while a person has to answer.
    request_id: str


@dataclass
class UnfinishedTurn:
    session_id: str
    session_name: str
    owner: Owner
    turn_id: str
    # Unspecified for a parked call, whose turn may have ended.
    status: ev.TurnStatus.ValueType
    # Those that the tools service has yet to start.
    calls: list[UnfinishedCall] = field(default_factory=list)
    # Those of its calls' tools that its request brought.
    client_tools: set[str] = field(default_factory=set)
    # The model of a request that is logged and unanswered, which will be sent again.
    model: str = ""
    # The session's, as JSON.
    metadata: bytes = b""
    # Whether a workflow took its first step. None before that step.
    by_workflow: bool | None = None


async def has_sessions_table(database: Database) -> bool:
    return await database.read(lambda connection: sa.inspect(connection).has_table(sessions.name))


async def unfinished_turns(database: Database) -> AsyncIterator[UnfinishedTurn]:
    ids = await database.read(_not_idle)
    for start in range(0, len(ids), _SESSIONS_PER_READ):
        for state, turn in await database.read(_load, ids[start : start + _SESSIONS_PER_READ]):
            if not turn.status:
                # A workflow parks no call.
                turn.by_workflow = False
            elif turn.turn_id == state.turn.turn_id:
                turn.by_workflow = await _began_as_workflow(database, state)
                if _awaits_answer(state):
                    turn.model = await _latest_model(database, state)
            yield turn


async def history_of(database: Database, session_id: str) -> History:
    history = History()
    while events := await reads.events_after(database, session_id, history.seq):
        for event in events:
            history.apply(event)
    return history


def _not_idle(connection: sa.Connection) -> list[str]:
    """With those that have a deadline, which may be a timer's."""
    is_active = sa.or_(sessions.c.activity > int(queries.Activity.IDLE), sessions.c.due_ms.is_not(None))
    return sorted(connection.scalars(sa.select(sessions.c.id).where(is_active)))


def _load(connection: sa.Connection, ids: list[str]) -> list[tuple[st.State, UnfinishedTurn]]:
    stored, _ = reads.load(connection, ids)
    states = [stored[each].state for each in ids if each in stored]
    return [(state, turn) for state in states for turn in _turns_of(connection, state)]


def _turns_of(connection: sa.Connection, state: st.State) -> Iterator[UnfinishedTurn]:
    owner = Owner(
        tenant=queries.tenant(state), agent=state.agent, parent=queries.bounds(state), user=state.user
    )

    def turn(
        turn_id: str, status: ev.TurnStatus.ValueType, calls: list[UnfinishedCall] | None = None
    ) -> UnfinishedTurn:
        return UnfinishedTurn(
            state.session_id, state.name, owner, turn_id, status, calls or [], metadata=state.metadata
        )

    if state.turn.turn_id:
        to_start = [
            call for call in state.calls if _has_to_start(call) and queries.may_call(state, call.name)
        ]
        current = turn(state.turn.turn_id, state.turn.status, _calls(connection, state, to_start))
        seq = state.turn.input_seq
        if to_start and (asked := reads.events_at(connection, state.session_id, [seq]).get(seq)):
            current.client_tools = {tool.name for tool in asked.inbox_spliced.accepted.client_tools}
        yield current
    for item in queries.queue(state):
        yield turn(item.turn_id, ev.TURN_STATUS_QUEUED)
    for timer in state.timers:
        yield turn(timer.turn_id, ev.TURN_STATUS_QUEUED)
    for parked in state.parked_calls:
        if parked.call.approved or not parked.later_turn_id:
            calls = _calls(connection, state, [parked.call])
            yield turn(parked.call.turn_id, ev.TURN_STATUS_UNSPECIFIED, calls)


def _has_to_start(call: st.OpenCall) -> bool:
    """A call whose outcome is unknown may be told to run again. An external one needs only its result."""
    if call.stage == st.CALL_STAGE_RUNNING:
        return call.dispatch.repeatable
    return call.stage in (st.CALL_STAGE_READY, st.CALL_STAGE_ASKED, st.CALL_STAGE_UNKNOWN)


def _calls(connection: sa.Connection, state: st.State, calls: list[st.OpenCall]) -> list[UnfinishedCall]:
    seqs = {seq for call in calls for seq in (call.seq, call.edited_seq) if seq}
    events = reads.events_at(connection, state.session_id, seqs)
    if not events.keys() >= seqs:  # The session has just been deleted.
        return []
    found = []
    for call in calls:
        made = events[call.seq].tool_call
        if call.edited_seq:
            made.arguments = events[call.edited_seq].approval_decided.arguments
        if not made.cut_off:
            found.append(UnfinishedCall(made, "" if call.approved else call.request_id))
    return found


def _awaits_answer(state: st.State) -> bool:
    return state.step_stage in (st.STEP_STAGE_ASKING, st.STEP_STAGE_STREAMING)


async def _began_as_workflow(database: Database, state: st.State) -> bool | None:
    async with aclosing(_headers(database, state)) as headers:
        first = await anext(headers, None)
    return None if first is None else first.is_workflow


async def _latest_model(database: Database, state: st.State) -> str:
    models = [header.model async for header in _headers(database, state)]
    return models[-1] if models else ""


async def _headers(database: Database, state: st.State) -> AsyncGenerator[ev.RequestHeader, None]:
    """Those of the current turn."""
    after = state.turn.input_seq
    while after < state.seq and (events := await reads.events_after(database, state.session_id, after)):
        for event in events:
            if event.HasField("request_header") and event.turn_id == state.turn.turn_id:
                yield event.request_header
        after = events[-1].seq
