"""Refuses an approval of a call that could not run, so that the request stays pending."""

import logging

from pilothouse._common.identity import Principal
from pilothouse._log.approvals import arguments_key
from pilothouse._server.database import Database
from pilothouse.errors import Refused
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.events_pb2 import ToolCall
from pilothouse.v1.tools_pb2 import CheckCallRequest
from pilothouse.v1.tools_pb2_grpc import ToolsServiceStub
from pilothouse_session.api.tools_client import ToolsClient
from pilothouse_session.delivery.children import AnswerForwarder, ChildRelay
from pilothouse_session.store.committer import Committer, Outcome
from pilothouse_session.store.reader import Reader

log = logging.getLogger(__name__)


class CheckingForwarder(AnswerForwarder):
    """Asks the tools service just before an approval is committed to the session whose call it is."""

    def __init__(
        self, database: Database, committer: Committer, relay: ChildRelay, reader: Reader, tools: ToolsClient
    ) -> None:
        super().__init__(database, committer, relay)
        self._reader = reader
        self._tools = tools

    async def _commit(
        self, session_id: str, request: api.RespondRequest | api.ReconcileRequest, caller: Principal
    ) -> Outcome:
        approves = isinstance(request, api.RespondRequest) and request.approved
        # For a request that is not pending, the committer has the first answer to repeat, or a refusal.
        if approves and (action := await self._pending(caller.tenant, session_id, request.request_id)):
            assert isinstance(request, api.RespondRequest)
            try:
                await self._check(action, request.arguments)
            except Refused:
                # The same command may have been committed meanwhile, and its call have run.
                if await self._pending(caller.tenant, session_id, request.request_id):
                    raise
        return await super()._commit(session_id, request, caller)

    async def _pending(self, tenant: str, session_id: str, request_id: str) -> api.PendingAction | None:
        wanted = (session_id, request_id, api.ACTION_KIND_APPROVAL)
        actions = await self._reader.pending(await self._reader.state(tenant, session_id))
        return next(
            (each for each in actions if (each.session_id, each.request_id, each.kind) == wanted), None
        )

    async def _check(self, action: api.PendingAction, arguments: bytes) -> None:
        edited = bool(arguments) and arguments_key(arguments) != arguments_key(action.arguments)
        request = CheckCallRequest(
            session_id=action.session_id,
            owner=await self._reader.owner(action.session_id),
            call=ToolCall(call_id=action.call_id, name=action.tool, arguments=arguments or action.arguments),
            edited=edited,
        )
        try:
            reply = await self._tools.ask(
                lambda channel: ToolsServiceStub(channel).CheckCall,
                request,
                "the tools service could not check the arguments",
            )
        except Refused as refused:
            if edited:
                raise
            # The model's own arguments were checked before it asked, and are again before the call starts.
            log.info("request %s is approved unchecked, as %s", action.request_id, refused.message)
            return
        if reply.HasField("refusal"):
            raise Refused.from_proto(reply.refusal)
