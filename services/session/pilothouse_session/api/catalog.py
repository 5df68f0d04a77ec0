"""Creates, finds and lists the sessions of the caller's tenant, and lists what waits in them."""

import json
from collections.abc import Callable, Sequence

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import current_principal
from pilothouse._common.ids import is_session_id, mint_session_id
from pilothouse._common.limits import PAGE_BYTES, page_size
from pilothouse._server.database import Database
from pilothouse._server.user_isolation import check_serves_users
from pilothouse.config import Config
from pilothouse.config._memory import MemoryConfig
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_SESSION
from pilothouse_session.api.search import Search, parse_time_token
from pilothouse_session.api.timers import list_timers
from pilothouse_session.api.validation import request_options
from pilothouse_session.core import queries, restores, views
from pilothouse_session.core.change import convert
from pilothouse_session.core.decide import Command
from pilothouse_session.core.queries import queue_order
from pilothouse_session.core.recovery import Repair
from pilothouse_session.core.refusals import bad_page_token, key_conflict, unknown_agent, unknown_session
from pilothouse_session.jobs.search_indexer import SearchIndexer
from pilothouse_session.store import deletion, reads
from pilothouse_session.store.committer import Committer, Outcome
from pilothouse_session.store.reader import Reader
from pilothouse_session.v1.commands_pb2 import EditInputRequest
from pilothouse_session.v1.state_pb2 import State


class Catalog:
    def __init__(self, database: Database, config: Config, committer: Committer) -> None:
        self.search_indexer = SearchIndexer(database)
        self._search = Search(database, self.search_indexer)
        self._database = database
        self._config = config
        self._committer = committer
        self.on_default_agent: Callable[[], None] = lambda: None

    async def create(self, request: api.CreateSessionRequest) -> str:
        # With nothing to repair, that command only stores the session.
        session_id, _ = await self.create_with(request, Repair())
        return session_id

    async def create_with(
        self, request: api.CreateSessionRequest, command: Command
    ) -> tuple[str, Outcome | None]:
        """The command shares the creation's commit. There is no outcome if the session was already there."""
        agent = request.agent or self._config.default_agent
        if request.user:
            await deletion.admit_user(self._database, current_principal().tenant, request.user)
        while True:
            if agent in self._config.agents:
                if request.user:
                    check_serves_users(self._config, agent)
                state = State(
                    session_id=mint_session_id(),
                    tenant=current_principal().tenant,
                    agent=agent,
                    name=request.name,
                    user=request.user,
                    metadata=request.metadata,
                    created_ms=now_ms(),
                )
                try:
                    outcome = await self._committer.create(
                        state, request.idempotency_key, command, current_principal()
                    )
                    if request.name:
                        self.search_indexer.note(state.session_id)
                    if not request.agent:
                        self.on_default_agent()
                    return state.session_id, outcome
                except Refused as refused:
                    if refused.reason != errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION:
                        raise
            if existing := await self._existing(request, agent):
                return existing.session_id, None
            if agent not in self._config.agents:
                raise unknown_agent(agent, self._config.agents)

    async def _existing(self, request: api.CreateSessionRequest, agent: str) -> State | None:
        key, name = request.idempotency_key, request.name
        if key and (state := await self._find("create_key", key)):
            if (state.name, state.agent, state.user, state.metadata) != (
                name,
                agent,
                request.user,
                request.metadata,
            ):
                raise key_conflict()
            return state
        if name and (state := await self._find("name", name)):
            # The user first, since the other refusal tells of the session.
            if request.user not in ("", state.user):
                raise Refused(
                    errors_pb2.REFUSAL_REASON_NAME_TAKEN,
                    f"session {name!r} is not this user's",
                    "use another name",
                )
            if request.agent not in ("", state.agent):
                raise Refused(
                    errors_pb2.REFUSAL_REASON_NAME_TAKEN,
                    f"session {name!r} belongs to the agent {state.agent!r}",
                    "use that agent, or another name",
                )
            return state
        return None

    async def _find(self, column: str, value: str) -> State | None:
        return await self._database.read(reads.find, current_principal().tenant, column, value)

    async def get(self, id_or_name: str) -> State:
        column = "id" if is_session_id(id_or_name) else "name"
        state = await self._find(column, id_or_name) if id_or_name.isprintable() else None
        if state is None:
            raise unknown_session(id_or_name)
        return state

    def describe(self, state: State) -> api.Session:
        return views.session(state, self._committer.agent_limits(state.agent))

    async def page(self, request: api.ListSessionsRequest) -> api.ListSessionsResponse:
        caller = current_principal()
        parent_id = request.parent_session_id and (await self.get(request.parent_session_id)).session_id
        return await self._search.sessions(
            caller.tenant, parent_id, request, self.describe, include_internal=not caller.user
        )

    async def timers(self, request: api.ListTimersRequest) -> api.ListTimersResponse:
        return await list_timers(self._database, current_principal().tenant, request)

    async def usage(self, request: api.GetUsageRequest) -> api.GetUsageResponse:
        return await self._search.usage(current_principal().tenant, request)

    async def longest_waiting(
        self, tenant: str, after: tuple[int, str], limit: int
    ) -> list[tuple[int, State]]:
        """An end user gets only their own."""
        return await self._database.read(
            reads.longest_waiting, tenant, after, limit, current_principal().user
        )

    async def waiting_until(
        self, cutoff_ms: int | None, after: tuple[int, str], limit: int
    ) -> tuple[int, list[tuple[int, State]]]:
        return await self._database.read(
            reads.waiting_until, current_principal().tenant, cutoff_ms, after, limit
        )

    def agents(self) -> list[api.AgentSummary]:
        return [
            api.AgentSummary(
                name=name,
                decides=bool(agent.kind.actions),
                is_workflow=agent.code.workflow is not None,
                model=agent.kind.main_model(self._config.models),
                description=agent.description,
                request_schema=_schema(agent.request_schema),
                answer_schema=_schema(agent.answer_schema),
                declared_in_python=agent.is_from_code,
                hooks=[hook for hook in ("instructions", "validate") if getattr(agent.code, hook)],
                background_approvals=agent.approvals == "background",
                follow_ups=api.FollowUpLimits(**agent.follow_ups.model_dump()) if agent.follow_ups else None,
                memory=_memory_limits(agent.memory),
                request_options=request_options(agent, self._config),
            )
            for name, agent in self._config.agents.items()
        ]


def _memory_limits(memory: MemoryConfig) -> api.MemoryLimits | None:
    return api.MemoryLimits(**memory.model_dump(exclude={"enabled"})) if memory.enabled else None


def _schema(schema: object) -> bytes:
    return b"" if schema is None else json.dumps(schema).encode()


async def list_waiting(
    reader: Reader, catalog: Catalog, tenant: str, request: api.ListWaitingRequest
) -> api.ListWaitingResponse:
    size = page_size(request.page_size)
    after = parse_time_token(request.page_token) if request.page_token else (-1, "")
    found = await catalog.longest_waiting(tenant, after, size + 1)
    response = api.ListWaitingResponse()
    token, used = "", 0
    for place, (since_ms, state) in enumerate(found):
        if place == size or used >= PAGE_BYTES:
            response.next_page_token = token
            break
        token = f"{since_ms}.{state.session_id}"
        try:
            actions = await reader.pending(state)
        except Refused as refused:
            # It was deleted a moment ago.
            if refused.reason == REFUSAL_REASON_UNKNOWN_SESSION:
                continue
            raise
        turn = await reader.turn(state, queries.waiting_turn_id(state))
        used += response.waiting.add(session=catalog.describe(state), turn=turn, actions=actions).ByteSize()
    return response


# The inputs in one inbox. The state has only their seqs, so they are read from the log.


async def list_inputs(reader: Reader, state: State, token: str) -> api.ListInputsResponse:
    inbox = sorted(state.inbox, key=queue_order)
    seqs = [item.seq for item in inbox]
    listed, size = api.ListInputsResponse(), 0
    for index in range(_first_input(state, seqs, token), len(seqs)):
        [event] = await reader.events_at(state, [seqs[index]])
        size += event.ByteSize()
        if listed.inputs and size > PAGE_BYTES:
            listed.next_page_token = f"{seqs[index]}.{min(seqs[index:])}"
            break
        queued = listed.inputs.add(
            input_seq=event.seq, turn_id=event.turn_id, input=event.inbox_spliced.accepted
        )
        queued.input.manual = inbox[index].manual
    return listed


async def with_original(reader: Reader, state: State, request: api.EditInputRequest) -> EditInputRequest:
    """Whether or not the input still waits, so that a repeat is the same command as the first."""
    edit = convert(request, EditInputRequest)
    if 0 < request.input_seq <= state.seq and not restores.gap_at(state, request.input_seq):
        [event] = await reader.events_at(state, [request.input_seq])
        if event.inbox_spliced.HasField("accepted"):
            edit.original.CopyFrom(event.inbox_spliced.accepted)
    return edit


def _first_input(state: State, seqs: Sequence[int], token: str) -> int:
    """A token has the next input, and the oldest of the rest: if the next has gone, none is passed over."""
    if not token:
        return 0
    following, _, oldest = token.partition(".")
    if len(token) > 21 or not (following.isdecimal() and oldest.isdecimal() and int(oldest)):
        raise bad_page_token()
    restores.check_cursor(state, int(following), state.generation)
    if int(following) in seqs:
        return seqs.index(int(following))
    return next((index for index, seq in enumerate(seqs) if seq >= int(oldest)), len(seqs))
