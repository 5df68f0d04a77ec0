"""Keeps an end user to their own sessions. Each of their calls to SessionService passes through here.

The protos say which RPCs are open to them. This says which fields they may set, and `end_user_view` which
they may read. When they may stop a turn is in `core.end_users`.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from google.protobuf.message import Message

from pilothouse._common.dates import TIME_ZONE_KEY
from pilothouse._common.identity import Principal, current_principal, forbidden
from pilothouse._common.ids import is_session_id
from pilothouse._common.limits import KIB, MAX_NAME_LENGTH
from pilothouse._server.auth.rules import not_for_end_users
from pilothouse.config import Config
from pilothouse.config._agents import CALL_PREFIX, DELEGATE
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import session_pb2 as api
from pilothouse_session.api.catalog import Catalog
from pilothouse_session.api.end_user_view import EndUserView, keep_only
from pilothouse_session.api.validation import check_time_zone, validate
from pilothouse_session.core import queries
from pilothouse_session.core.refusals import unknown_session
from pilothouse_session.store.reader import Reader
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import State

# Not `request`, whose values an agent trusts. Of `context`, only the time zone. `validation` narrows
# `answer_schema` and `model_settings` by the agent.
_MESSAGE = "text context images client_tools answer_schema priority idempotency_key"
_SETTABLE_FIELDS: dict[type[Message], str] = {
    api.CreateSessionRequest: "agent name user idempotency_key",
    api.GetSessionRequest: "session_id",
    api.ListSessionsRequest: "page_size page_token parent_session_id user agent status since until text",
    api.ListAgentsRequest: "",
    api.RunRequest: f"agent user {_MESSAGE}",
    api.SubmitRequest: f"""session_id supersede replaces_turn_id message_id after at client_data
        model_settings {_MESSAGE}""",
    api.SteerRequest: "session_id turn_id text idempotency_key",
    api.InterruptRequest: "session_id turn_id run_id reason idempotency_key",
    api.ResumeRequest: "session_id turn_id if_held idempotency_key",
    api.RespondRequest: "session_id request_id result is_error reason idempotency_key",
    api.CancelRequest: "session_id turn_id reason if_held idempotency_key",
    api.ListInputsRequest: "session_id page_token",
    api.EditInputRequest: "session_id input_seq text idempotency_key",
    api.RemoveInputRequest: "session_id input_seq idempotency_key",
    api.ListTimersRequest: "session_id user page_size page_token",
    api.CancelTimerRequest: "session_id timer_id reason idempotency_key",
    api.GetTurnRequest: "session_id turn_id",
    api.AwaitRequest: "session_id turn_id timeout_ms until_final",
    api.ListPendingRequest: "session_id",
    api.GetTranscriptRequest: "session_id page_token",
    api.GetSnapshotRequest: "session_id latest",
    api.GetTurnEventsRequest: "session_id turn_id page_token",
    api.FindInputsRequest: "session_id message_ids input_seqs latest_injected page_token",
    api.ReadEventsRequest: "session_id after_seq",
    api.WatchRequest: "session_id after_seq",
}
SETTABLE = {kind: frozenset(names.split()) for kind, names in _SETTABLE_FIELDS.items()}
# The rest of a name's length is for its suffix.
_MAX_NAME_LENGTH = MAX_NAME_LENGTH - 20
# The context has not been checked yet, and may not be JSON at all.
_ONLY_A_TIME_ZONE = re.compile(rb'\s*\{\s*"%b"\s*:\s*(?:"[^"]*"|null)\s*\}\s*' % TIME_ZONE_KEY.encode())
_BYTES_ON_THE_LOOP = 32 * KIB
_ABOUT_WHAT_WAITS = (
    api.EditInputRequest,
    api.RemoveInputRequest,
    api.CancelRequest,
    api.CancelTimerRequest,
    api.RespondRequest,
)


class EndUserGuard:
    def __init__(self, catalog: Catalog, reader: Reader, config: Config) -> None:
        self._catalog = catalog
        self._reader = reader
        self._config = config
        self._calling_tools = {DELEGATE, *(CALL_PREFIX + agent for agent in config.agents)}

    async def answer(self, handler: Callable[[Any], Awaitable[Any]], request: Any) -> Any:
        user = current_principal()
        response = await self._admit(user, request) or await handler(request)
        if isinstance(response, api.ListSessionsResponse):
            keep_only(
                response.sessions, lambda each: each.user == user.user and not each.copied.HasField("bounds")
            )
        elif isinstance(response, api.ListAgentsResponse):
            keep_only(response.agents, lambda agent: agent.name in self._agents_of(user))
        elif external := [a for a in getattr(response, "actions", ()) if a.kind == api.ACTION_KIND_EXTERNAL]:
            own = await self._own_requests(await self._reader.state(user.tenant, request.session_id))
            for action in external:
                action.for_user = action.request_id in own
        return await _restricted(self._view(user, request), response)

    async def stream(self, handler: Callable[[Any], Any], request: Any) -> AsyncGenerator[Any, None]:
        user = current_principal()
        await self._admit(user, request)
        view = self._view(user, request)
        async with aclosing(handler(request)) as responses:
            async for response in responses:
                yield await _restricted(view, response)

    def _view(self, user: Principal, request: Message) -> EndUserView:
        return EndUserView(self._calling_tools, getattr(request, "session_id", ""), _name_suffix(user))

    async def _admit(self, user: Principal, request: Any) -> Message | None:
        """Refuses the request, or narrows it to the user. It returns the response if it has that already."""
        _check_fields(user, request)
        validate(request, self._config.limits)
        if context := getattr(request, "context", b""):
            if not _ONLY_A_TIME_ZONE.fullmatch(context):
                raise not_for_end_users(f"setting context, other than its {TIME_ZONE_KEY},")
            check_time_zone(context)
        if getattr(request, "idempotency_key", ""):
            request.idempotency_key = "user:" + _digest(user.user, request.idempotency_key)
        match request:
            case api.CreateSessionRequest():
                return await self._admit_creation(user, request)
            case api.RunRequest():
                self._start_as(user, request)
            case api.ListSessionsRequest() if request.parent_session_id:
                await self._require(user, request.parent_session_id)
                return api.ListSessionsResponse()
            case api.ListSessionsRequest():
                request.user = user.user
            case api.ListTimersRequest() if not request.session_id:
                request.user = user.user
            case api.GetSessionRequest():
                request.session_id = (await self._require(user, request.session_id)).session_id
            case api.ListAgentsRequest():
                pass
            case _:
                owner = await self._reader.owner(request.session_id)
                if (owner.tenant, owner.user) != (user.tenant, user.user) or owner.HasField("parent"):
                    raise unknown_session(request.session_id)
                await self._check_command(user, request)
        return None

    # Names. Those that a user gives get a suffix, so they can neither take nor probe anybody else's.

    async def _require(self, user: Principal, id_or_name: str) -> State:
        if state := await self._find(user, id_or_name):
            return state
        raise unknown_session(id_or_name)

    async def _find(self, user: Principal, id_or_name: str) -> State | None:
        """A name that the application gave to one of the user's sessions comes first."""
        for name in [id_or_name] + [id_or_name + _name_suffix(user)] * (not is_session_id(id_or_name)):
            try:
                state = await self._catalog.get(name)
            except Refused as refused:
                if refused.reason != errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION:
                    raise
            else:
                # A child's conversation is between two agents, and starts with a task that a model wrote.
                if state.user == user.user and not queries.bounds(state):
                    return state
        return None

    async def _admit_creation(self, user: Principal, request: api.CreateSessionRequest) -> Message | None:
        if name := request.name:
            if state := await self._find(user, name):
                if request.agent not in ("", state.agent):
                    raise Refused(
                        errors_pb2.REFUSAL_REASON_NAME_TAKEN,
                        f"session {name!r} belongs to the agent {state.agent!r}",
                        "use that agent, or another name",
                    )
                return api.CreateSessionResponse(session_id=state.session_id)
            if len(name) > _MAX_NAME_LENGTH:
                raise invalid("the name is too long", f"use at most {_MAX_NAME_LENGTH} characters")
            request.name += _name_suffix(user)
        self._start_as(user, request)
        return None

    def _start_as(self, user: Principal, request: api.CreateSessionRequest | api.RunRequest) -> None:
        agents = self._agents_of(user)
        if not request.agent and self._config.default_agent not in agents:
            request.agent = agents[0]
        if request.agent and request.agent not in agents:
            raise forbidden(
                f"this token may start only {', '.join(agents)}, and not {request.agent[:80]!r}",
                "make the token with agents=[...], or for OIDC set [access.oidc] user_agents",
            )
        request.user = user.user

    def _agents_of(self, user: Principal) -> tuple[str, ...]:
        return user.agents or (self._config.default_agent,)

    # In their session, a user may change only what they sent, and answer only their own tools and questions.

    async def _check_command(self, user: Principal, request: Message) -> None:
        """What is checked here cannot change before the command is decided."""
        if not isinstance(request, _ABOUT_WHAT_WAITS):
            return
        state = await self._reader.state(user.tenant, request.session_id)
        if isinstance(request, api.CancelTimerRequest | api.CancelRequest):
            named = request.turn_id if isinstance(request, api.CancelRequest) else request.timer_id
            for timer in queries.unstarted_timers(state):
                if named in (timer.timer_id, timer.turn_id) and not timer.from_user:
                    raise not_for_end_users("cancelling a timer that the application or the agent has set")
        if isinstance(request, api.CancelTimerRequest):
            return
        if isinstance(request, api.RespondRequest):
            await self._check_result(state, request.request_id)
            return
        if isinstance(request, api.CancelRequest):
            seqs = [item.seq for item in queries.queue(state) if item.turn_id == request.turn_id]
        elif request.input_seq > state.seq:
            # It could be the application's by the time of the command.
            raise Refused(
                errors_pb2.REFUSAL_REASON_UNKNOWN_INPUT,
                f"no input {request.input_seq} is waiting",
                "list the inputs again",
            )
        else:
            seqs = [item.seq for item in state.inbox if item.seq == request.input_seq]
        if seqs and not await self._is_from_user(state, seqs[0]):
            raise not_for_end_users("changing or removing what the application has queued")

    async def _check_result(self, state: State, request_id: str) -> None:
        """One that is not pending is a repeat, or will be refused as unknown."""
        is_pending = any(action.request_id == request_id for action in queries.pending_actions(state))
        if is_pending and request_id not in await self._own_requests(state):
            raise not_for_end_users(
                "answering a call, except to a tool that its own request brought or a question for it"
            )

    async def _own_requests(self, state: State) -> list[str]:
        ids = [
            c.request_id for c in state.calls if c.stage == st.CALL_STAGE_EXTERNAL and c.dispatch.client_tool
        ]
        brought = ids if ids and await self._is_from_user(state, state.turn.input_seq) else []
        return brought + [action.request_id for action in queries.pending_actions(state) if action.for_user]

    async def _is_from_user(self, state: State, input_seq: int) -> bool:
        [event] = await self._reader.events_at(state, [input_seq])
        return event.inbox_spliced.accepted.from_user


async def _restricted(view: EndUserView, response: Message) -> Message:
    """A full page of events takes long enough to hold up other users' turns."""
    if response.ByteSize() > _BYTES_ON_THE_LOOP:
        await asyncio.to_thread(view.restrict, response)
    else:
        view.restrict(response)
    return response


def _check_fields(user: Principal, request: Message) -> None:
    for field, value in request.ListFields():
        if field.name not in SETTABLE[type(request)]:
            raise not_for_end_users(f"setting {field.name}")
        if field.name == "user" and value != user.user:
            raise not_for_end_users("naming another user")


def _name_suffix(user: Principal) -> str:
    return "~" + _digest(user.user)[:16]


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
