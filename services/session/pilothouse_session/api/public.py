"""SessionService, the API for clients. session.proto says what each RPC promises.

A command is validated here and handed to the committer, which answers once its events are stored.
A read goes to the store through the reader.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

from google.protobuf.message import Message

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import current_principal
from pilothouse._log.events import FINAL
from pilothouse._server.grpc_server import Context, current_interceptor
from pilothouse._server.packed_calls import serve_calls
from pilothouse._server.request_checks import check_documents
from pilothouse.config import Config
from pilothouse.config._deployment import LimitsConfig
from pilothouse.config._sources import changed_names
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import CreateUserTokenRequest, CreateUserTokenResponse
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_RATE_LIMITED
from pilothouse.v1.session_pb2_grpc import SessionServiceServicer
from pilothouse_session.api import catalog, history, model_requests
from pilothouse_session.api.bulk import BulkCommands
from pilothouse_session.api.catalog import Catalog
from pilothouse_session.api.end_users import EndUserGuard
from pilothouse_session.api.validation import check_for_agent, depends_on_agent, validate
from pilothouse_session.core import queries
from pilothouse_session.core.change import convert, timestamp
from pilothouse_session.core.decide import ClientCommand
from pilothouse_session.core.refusals import TurnNotLive, unknown_agent, wrong_status
from pilothouse_session.delivery.children import AnswerForwarder
from pilothouse_session.jobs.indexer import Indexer
from pilothouse_session.jobs.retention import Deleter
from pilothouse_session.store.committer import Committer, Outcome
from pilothouse_session.store.reader import Reader
from pilothouse_session.transfer.copier import Copier
from pilothouse_session.v1.state_pb2 import State

Reply = TypeVar("Reply", bound=Message)
_ABORT_WAIT_SECONDS = 1
_TOKEN_SECONDS = 900
_MAX_TOKEN_SECONDS = 86_400


class PublicApi(SessionServiceServicer):
    def __init__(
        self,
        catalog: Catalog,
        committer: Committer,
        reader: Reader,
        indexer: Indexer,
        deleter: Deleter,
        copier: Copier,
        config: Config,
        forwarder: AnswerForwarder,
    ) -> None:
        self._catalog = catalog
        self._committer = committer
        self._reader = reader
        self._indexer = indexer
        self._deleter = deleter
        self._copier = copier
        self._config = config
        self._forwarder = forwarder
        self._limits = config.limits
        self._watchers = WatcherLimit(config.limits)
        self._bulk = BulkCommands(catalog, committer, config)
        self.end_users = EndUserGuard(catalog, reader, config)

    # Starting a turn, and following it.

    async def Submit(self, request: api.SubmitRequest, _: Context) -> api.SubmitResponse:
        return await self._mutate(request, api.SubmitResponse)

    async def _mutate(self, request: ClientCommand, _: type[Reply]) -> Reply:
        return cast(Reply, (await self._commit(request)).reply)

    async def _commit(self, request: ClientCommand) -> Outcome:
        await self._check(request)
        if isinstance(request, api.RespondRequest | api.ReconcileRequest):
            return await self._forwarder.answer(request, current_principal())
        try:
            return await self._committer.submit(request.session_id, request, current_principal())
        except TurnNotLive as refused:
            # The state has only live turns. One that has ended gets a better refusal than "unknown".
            ended = await self._reader.turn(
                await self._reader.state(_tenant(), request.session_id), refused.turn_id
            )
            raise wrong_status(ended.turn_id, ended.status) from None

    async def _check(self, request: ClientCommand | api.RunRequest) -> None:
        validate(request, self._limits)
        await check_documents(request, _tenant(), self._limits.json_depth)
        if depends_on_agent(request):
            if isinstance(request, api.RunRequest):
                agent = request.agent or self._config.default_agent
            else:
                agent = (await self._reader.state(_tenant(), request.session_id)).agent
            await check_for_agent(request, agent, self._config, _tenant())

    async def Run(self, request: api.RunRequest, _: Context) -> api.RunResponse:
        await self._check(request)
        # The slot comes first, since a refusal must have stored nothing.
        with self._watchers.slot(_tenant()):
            return await self._run(request)

    async def _run(self, request: api.RunRequest) -> api.RunResponse:
        submit = convert(request, api.SubmitRequest)
        creation = convert(request, api.CreateSessionRequest)
        session_id, outcome = await self._catalog.create_with(creation, submit)
        # A repeat finds the first call's receipt.
        outcome = outcome or await self._committer.submit(session_id, submit, current_principal())
        turn_id = cast(api.SubmitResponse, outcome.reply).turn_id
        turn = await self._reader.await_turn(
            _tenant(), api.AwaitRequest(session_id=session_id, turn_id=turn_id)
        )
        return api.RunResponse(turn=turn, done=turn.status in FINAL)

    async def Await(self, request: api.AwaitRequest, _: Context) -> api.AwaitResponse:
        validate(request, self._limits)
        turn = await self._reader.await_turn(_tenant(), request, self._watchers.slot(_tenant()))
        return api.AwaitResponse(turn=turn, done=turn.status in FINAL)

    async def Watch(self, request: api.WatchRequest, _: Context) -> AsyncIterator[api.WatchResponse]:
        validate(request, self._limits)
        tenant = _tenant()
        with self._watchers.slot(tenant):
            watch = self._reader.watch(tenant, request.session_id, request.after_seq)
            async with contextlib.aclosing(watch) as batches:
                async for events in batches:
                    yield api.WatchResponse(events=events)

    async def ReadEvents(self, request: api.ReadEventsRequest, _: Context) -> api.ReadEventsResponse:
        validate(request, self._limits)
        events, last_seq = await self._reader.events(_tenant(), request.session_id, request.after_seq)
        return api.ReadEventsResponse(events=events, last_seq=last_seq)

    async def GetTurn(self, request: api.GetTurnRequest, _: Context) -> api.GetTurnResponse:
        return api.GetTurnResponse(turn=await self._reader.turn(await self._state(request), request.turn_id))

    async def _state(self, request: Message) -> State:
        """For any read that names a session."""
        validate(request, self._limits)
        return await self._reader.state(_tenant(), request.session_id)  # type: ignore[attr-defined]

    # Commands on work that is under way.

    async def Steer(self, request: api.SteerRequest, _: Context) -> api.SteerResponse:
        return await self._mutate(request, api.SteerResponse)

    async def Inject(self, request: api.InjectRequest, _: Context) -> api.InjectResponse:
        return await self._mutate(request, api.InjectResponse)

    async def Interrupt(self, request: api.InterruptRequest, _: Context) -> api.InterruptResponse:
        def tools_stopped(state: State) -> bool:
            return not any(call.stopped_by for call in queries.running_calls(state))

        if not tools_stopped((await self._commit(request)).commit.state):
            # The interrupt is stored, so nothing that happens in this wait makes it a refusal.
            with contextlib.suppress(Refused):
                await self._reader.until(_tenant(), request.session_id, tools_stopped, _ABORT_WAIT_SECONDS)
        return api.InterruptResponse()

    async def Resume(self, request: api.ResumeRequest, _: Context) -> api.ResumeResponse:
        return await self._mutate(request, api.ResumeResponse)

    async def Respond(self, request: api.RespondRequest, _: Context) -> api.RespondResponse:
        return await self._mutate(request, api.RespondResponse)

    async def Reconcile(self, request: api.ReconcileRequest, _: Context) -> api.ReconcileResponse:
        return await self._mutate(request, api.ReconcileResponse)

    async def Cancel(self, request: api.CancelRequest, _: Context) -> api.CancelResponse:
        return await self._mutate(request, api.CancelResponse)

    async def ResumeAll(self, request: api.ResumeAllRequest, _: Context) -> api.ResumeAllResponse:
        validate(request, self._limits)
        return await self._bulk.page(request, api.ResumeAllResponse())

    async def CancelAll(self, request: api.CancelAllRequest, _: Context) -> api.CancelAllResponse:
        validate(request, self._limits)
        return await self._bulk.page(request, api.CancelAllResponse())

    async def Start(self, request: api.StartRequest, _: Context) -> api.StartResponse:
        return await self._mutate(request, api.StartResponse)

    async def EditInput(self, request: api.EditInputRequest, _: Context) -> api.EditInputResponse:
        edit = await catalog.with_original(self._reader, await self._state(request), request)
        return await self._mutate(edit, api.EditInputResponse)

    async def RemoveInput(self, request: api.RemoveInputRequest, _: Context) -> api.RemoveInputResponse:
        return await self._mutate(request, api.RemoveInputResponse)

    async def ListTimers(self, request: api.ListTimersRequest, _: Context) -> api.ListTimersResponse:
        validate(request, self._limits)
        return await self._catalog.timers(request)

    async def CancelTimer(self, request: api.CancelTimerRequest, _: Context) -> api.CancelTimerResponse:
        return await self._mutate(request, api.CancelTimerResponse)

    async def Compact(self, request: api.CompactRequest, _: Context) -> api.CompactResponse:
        return await self._mutate(request, api.CompactResponse)

    async def SetGoal(self, request: api.SetGoalRequest, _: Context) -> api.SetGoalResponse:
        return await self._mutate(request, api.SetGoalResponse)

    async def ClearGoal(self, request: api.ClearGoalRequest, _: Context) -> api.ClearGoalResponse:
        return await self._mutate(request, api.ClearGoalResponse)

    async def SetBudget(self, request: api.SetBudgetRequest, _: Context) -> api.SetBudgetResponse:
        return await self._mutate(request, api.SetBudgetResponse)

    # Sessions.

    async def CreateSession(self, request: api.CreateSessionRequest, _: Context) -> api.CreateSessionResponse:
        validate(request, self._limits)
        return api.CreateSessionResponse(session_id=await self._catalog.create(request))

    async def GetSession(self, request: api.GetSessionRequest, _: Context) -> api.GetSessionResponse:
        return api.GetSessionResponse(
            session=self._catalog.describe(await self._catalog.get(request.session_id))
        )

    async def ListSessions(self, request: api.ListSessionsRequest, _: Context) -> api.ListSessionsResponse:
        validate(request, self._limits)
        return await self._catalog.page(request)

    async def ListAgents(self, request: api.ListAgentsRequest, _: Context) -> api.ListAgentsResponse:
        changed = [] if current_principal().user else changed_names(self._config)
        return api.ListAgentsResponse(agents=self._catalog.agents(), changed_files=changed)

    async def ListWaiting(self, request: api.ListWaitingRequest, _: Context) -> api.ListWaitingResponse:
        return await catalog.list_waiting(self._reader, self._catalog, _tenant(), request)

    async def DeleteSession(self, request: api.DeleteSessionRequest, _: Context) -> api.DeleteSessionResponse:
        validate(request, self._limits)
        await self._deleter.delete(_tenant(), request)
        return api.DeleteSessionResponse()

    async def DeleteUser(self, request: api.DeleteUserRequest, _: Context) -> api.DeleteUserResponse:
        validate(request, self._limits)
        # The tokens go first, so that none can start a session behind the deletion.
        await current_interceptor.get().authenticator.stored_keys.revoke_tokens(_tenant(), request.user)
        return api.DeleteUserResponse(sessions=await self._deleter.delete_user(_tenant(), request.user))

    async def GetUsage(self, request: api.GetUsageRequest, _: Context) -> api.GetUsageResponse:
        validate(request, self._limits)
        return await self._catalog.usage(request)

    async def PreviewDeletion(
        self, request: api.PreviewDeletionRequest, _: Context
    ) -> api.PreviewDeletionResponse:
        state = await self._state(request)
        preview = await self._deleter.preview(state)
        preview.session.CopyFrom(self._catalog.describe(state))
        preview.actions.extend(await self._reader.pending(state))
        # A child works in its root's workspace.
        preview.erases_workspace = self._config.sandbox.workspace_per_session and not state.HasField("parent")
        return preview

    async def ForkSession(self, request: api.ForkSessionRequest, _: Context) -> api.ForkSessionResponse:
        validate(request, self._limits)
        return api.ForkSessionResponse(session_id=await self._copier.fork(request))

    async def ExportSession(
        self, request: api.ExportSessionRequest, _: Context
    ) -> AsyncIterator[api.ExportSessionResponse]:
        validate(request, self._limits)
        async for text in self._copier.export(request):
            yield api.ExportSessionResponse(text=text)

    async def ImportSession(
        self, pieces: AsyncIterator[api.ImportSessionRequest], _: Context
    ) -> api.ImportSessionResponse:
        return api.ImportSessionResponse(session_id=await self._copier.import_session(pieces))

    # The application's users.

    async def CreateUserToken(self, request: CreateUserTokenRequest, _: Context) -> CreateUserTokenResponse:
        validate(request, self._limits)
        if not request.user:
            raise invalid("the user is blank", "name the user that the token is for")
        if request.expires_in > _MAX_TOKEN_SECONDS:
            raise invalid(
                f"expires_in is {request.expires_in}",
                f"ask for at most {_MAX_TOKEN_SECONDS} seconds, and make another token when it ends",
            )
        for agent in request.agents:
            if agent not in self._config.agents:
                raise unknown_agent(agent, self._config.agents)
        expires_ms = now_ms() + (request.expires_in or _TOKEN_SECONDS) * 1000
        token = await current_interceptor.get().authenticator.stored_keys.create_token(
            current_principal(), request.user, list(dict.fromkeys(request.agents)), expires_ms
        )
        return CreateUserTokenResponse(token=token, expire_time=timestamp(expires_ms))

    # Other reads.

    async def ListInputs(self, request: api.ListInputsRequest, _: Context) -> api.ListInputsResponse:
        return await catalog.list_inputs(self._reader, await self._state(request), request.page_token)

    async def ListPending(self, request: api.ListPendingRequest, _: Context) -> api.ListPendingResponse:
        return api.ListPendingResponse(actions=await self._reader.pending(await self._state(request)))

    async def GetTranscript(self, request: api.GetTranscriptRequest, _: Context) -> api.GetTranscriptResponse:
        return await history.transcript_page(self._indexer, await self._state(request), request.page_token)

    async def GetSnapshot(self, request: api.GetSnapshotRequest, _: Context) -> api.GetSnapshotResponse:
        state = await self._state(request)
        page = await history.transcript_page(self._indexer, state, latest=request.latest)
        return api.GetSnapshotResponse(
            session=self._catalog.describe(state),
            watermark=page.watermark,
            entries=page.entries,
            actions=await self._reader.pending(state),
            next_page_token=page.next_page_token,
            own_budget=state.budget if request.latest else None,
        )

    async def GetModelRequest(
        self, request: api.GetModelRequestRequest, _: Context
    ) -> api.GetModelRequestResponse:
        return await model_requests.page(self._reader, self._indexer, await self._state(request), request)

    async def GetTurnEvents(self, request: api.GetTurnEventsRequest, _: Context) -> api.GetTurnEventsResponse:
        return await history.turn_events_page(
            self._reader, self._indexer, await self._state(request), request
        )

    async def FindInputs(self, request: api.FindInputsRequest, _: Context) -> api.FindInputsResponse:
        return await history.find_inputs(self._indexer, await self._state(request), request)

    async def SessionCalls(
        self, frames: AsyncIterator[api.SessionCallsRequest], context: Context
    ) -> AsyncIterator[api.SessionCallsResponse]:
        service = api.DESCRIPTOR.services_by_name["SessionService"]
        calls = (frame.calls async for frame in frames)
        async with contextlib.aclosing(serve_calls(service, self, calls, context)) as packs:
            async for replies in packs:
                yield api.SessionCallsResponse(replies=replies)


class WatcherLimit:
    """Limits the calls that stay open to follow a session, for each tenant and each end user."""

    def __init__(self, limits: LimitsConfig) -> None:
        self._for_tenant = limits.watchers
        self._for_user = max(1, min(limits.user_watchers, limits.watchers // 2))
        self._open: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def slot(self, tenant: str) -> Iterator[None]:
        holders = [(tenant, "")]
        if user := current_principal().user:
            holders.append((tenant, user))
            if self._open[tenant, user] >= self._for_user:
                raise _too_many_watchers("user", self._for_user, "user_watchers")
        if self._open[tenant, ""] >= self._for_tenant:
            raise _too_many_watchers("tenant", self._for_tenant, "watchers")
        for holder in holders:
            self._open[holder] += 1
        try:
            yield
        finally:
            for holder in holders:
                self._open[holder] -= 1
                if not self._open[holder]:
                    del self._open[holder]


def _too_many_watchers(holder: str, limit: int, config_key: str) -> Refused:
    return Refused(
        REFUSAL_REASON_RATE_LIMITED,
        f"this {holder} already has {limit} watchers (open Watch, Await and Run calls)",
        f"close some and repeat it, or raise [limits] {config_key}",
    )


def _tenant() -> str:
    return current_principal().tenant
