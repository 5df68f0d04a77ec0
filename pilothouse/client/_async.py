"""`AsyncClient`. The docstrings and the headings in it make the client's reference page."""

import asyncio
import importlib.util
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, Self, TypedDict, TypeVar

import grpc

from pilothouse._common.answers import is_type
from pilothouse._common.channels import from_rpc_error
from pilothouse._common.data_folder import API_KEY_VARIABLE, DataFolder
from pilothouse._common.text import storable
from pilothouse._common.tls import Tls
from pilothouse._common.uploads import PIECE_BYTES, check_export_size, pieces, upload
from pilothouse._log.events import FINAL, HELD, unknown_event
from pilothouse.client._connection import ApiKey, Connection, new_idempotency_key
from pilothouse.client._corrections import corrected
from pilothouse.client._encoding import (
    Image,
    Priority,
    checked_approver,
    checked_user,
    json_object,
    owner_fields,
    request_fields,
    result_text,
    timestamp,
    turn_status,
)
from pilothouse.client._judge import JudgeClient
from pilothouse.client._tool_worker import ToolWorker
from pilothouse.errors import Refused, StartupError, invalid, one_line
from pilothouse.types import DeliveryStatus, FailureKind, HoldKind, InputKind, RefusalReason, TurnStatus
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import inventory_pb2, webhooks_pb2
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import CreateUserTokenRequest, WhoAmIRequest, WhoAmIResponse
from pilothouse.v1.access_pb2_grpc import AccessServiceStub
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_WRONG_STATUS
from pilothouse.v1.events_pb2 import Event
from pilothouse.v1.inventory_pb2_grpc import InventoryServiceStub
from pilothouse.v1.session_pb2_grpc import SessionServiceStub
from pilothouse.v1.webhooks_pb2_grpc import WebhookServiceStub

if TYPE_CHECKING:
    from pydantic import BaseModel

    from pilothouse.config import Agent, Config
    from pilothouse.plugin import Plugin
    from pilothouse.provider import Provider
    from pilothouse.tools import Tool

DEFAULT_ADDRESS = "127.0.0.1:7400"
_LONGEST_WAIT_MS = 2**32 - 1
_RATE_LIMIT_PAUSE_SECONDS = 0.25

# A path, or a file that is open in binary mode.
File = str | os.PathLike[str] | IO[bytes]
BulkResponse = TypeVar("BulkResponse", api.ResumeAllResponse, api.CancelAllResponse)


@dataclass(frozen=True)
class Sent:
    """A receipt: the message is stored."""

    # The turn that will read it.
    turn_id: str
    input_seq: int
    # False if it is the request of a new turn.
    steered: bool
    # The held turn that keeps a new one waiting.
    held_turn_id: str = ""


class BudgetLimits(TypedDict, total=False):
    """For a turn or a session. The keys are those of `[agents.NAME.budget.turn]`."""

    steps: int
    tokens: int
    cost: float
    seconds: float


class AsyncClient(JudgeClient):
    """Every method raises `Refused` when the server says no.

    While the server is away a call is repeated for `retry_for` seconds. Each change gets an
    idempotency key, so that is safe; pass your own to make it safe across your program's restarts.
    """

    # Connecting

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        api_key: ApiKey | None = None,
        *,
        retry_for: float = 30,
        tls: Tls | bool | None = None,
        pack_calls: bool = True,
    ) -> None:
        """Connects at the first call.

        `api_key` is a key, a token, or a function that returns the present one. It defaults to
        PILOTHOUSE_API_KEY, then to the key in `./.pilothouse`. `tls` defaults to the PILOTHOUSE_TLS
        variables, and `True` trusts the public authorities. With `pack_calls`, many small calls at once share
        a stream, which saves CPU on both sides: clear it if a gRPC proxy or interceptor must see each call.
        """
        if tls is None:
            tls = Tls.from_environment()
        self.address = address
        key = api_key or DataFolder().find_key(API_KEY_VARIABLE) or ""
        connection = Connection(address, key, retry_for, Tls() if tls is True else tls or None, pack_calls)
        super().__init__(connection)
        self._sessions = SessionServiceStub(connection.channel)

    @classmethod
    @asynccontextmanager
    async def embedded(
        cls,
        config: "Config | Path | str | None" = None,
        *,
        database_url: str | None = None,
        data_dir: Path | str | None = None,
        workspace: Path | str | None = None,
        agents: "Sequence[Agent] | Mapping[str, Agent]" = (),
        tools: "Sequence[Tool]" = (),
        plugins: "Sequence[Plugin]" = (),
        providers: "Mapping[str, Provider] | None" = None,
    ) -> AsyncIterator[Self]:
        """Runs all of Pilothouse inside your program, until the `with` block ends.

        `config` is a file or a `Config`. `agents` are added to its own, and the first of them is the default.
        An agent sees those `tools` that it names; with no agent declared, the built-in one sees all.
        `plugins` apply to every agent, and `providers` add or replace models by name.
        Unfinished turns go on at the next start, so pass the same tools each time.
        With a PostgreSQL `database_url`, which may be your application's own, any number of processes can run
        at once. Without one here or in the settings, one process at a time uses SQLite in `data_dir`.
        """
        if not importlib.util.find_spec("pilothouse._launcher"):
            raise StartupError(
                "pilothouse-client only connects to a server; to embed one, install the full package instead"
            )
        from pilothouse._launcher.embedded import embedded
        from pilothouse.config import find_config

        config = find_config(config, agents)
        runtime = embedded(
            config,
            database_url=database_url,
            data_dir=data_dir,
            workspace=workspace,
            tools=tools,
            plugins=plugins,
            providers=providers,
        )
        async with runtime as listening, cls(listening.address, listening.api_key, tls=False) as client:
            yield client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection. Turns go on."""
        await self._connection.close()

    async def who_am_i(self) -> WhoAmIResponse:
        """Your key's name, tenant and role."""
        return await self._call(AccessServiceStub(self._connection.channel).WhoAmI, WhoAmIRequest())

    # Turns

    async def run(
        self,
        text: str = "",
        *,
        session_id: str = "",
        agent: str = "",
        user: str | None = None,
        metadata: Mapping[str, object] | None = None,
        request: "Mapping[str, object] | BaseModel | None" = None,
        images: Sequence[Image] = (),
        answer_schema: Mapping[str, object] | type | None = None,
        context: Mapping[str, object] | None = None,
        client_tools: "Sequence[Tool]" = (),
        priority: Priority = "normal",
        idempotency_key: str = "",
    ) -> api.Turn:
        """Submits a request, in a new session unless one is given, and waits as `wait` does.

        If `answer_schema` is a type, an answer that fails its validators is sent back in a new turn, up to
        three times, and then raises `Refused`.
        """
        if session_id and (agent or user is not None or metadata):
            named = "agent" if agent else "metadata" if user is None else "user"
            raise invalid(
                f"a session keeps the {named} that it was made for", f"give session_id or {named}, not both"
            )
        fields = request_fields(text, request, images, answer_schema, context, client_tools, priority)
        fields["idempotency_key"] = idempotency_key
        if not session_id:
            fields |= owner_fields(user, metadata)
            turn = (await self._call(self._sessions.Run, api.RunRequest(agent=agent, **fields))).turn
        else:
            turn = await self._submit_and_wait(session_id, fields)
        if answer_schema is str or not is_type(answer_schema):
            return turn

        async def ask_again(correction: str, key: str) -> api.Turn | None:
            name = (await self.get_session(turn.session_id)).agent
            # A decision agent would take it for a new request, and might act on it.
            if any(each.decides for each in await self.list_agents() if each.name == name):
                return None
            again = request_fields(correction, None, (), answer_schema, None, client_tools, priority)
            return await self._submit_and_wait(turn.session_id, again | {"idempotency_key": key})

        return await corrected(turn, answer_schema, ask_again)

    async def _submit_and_wait(self, session_id: str, fields: Mapping[str, Any]) -> api.Turn:
        receipt = await self._call(self._sessions.Submit, api.SubmitRequest(session_id=session_id, **fields))
        return await self.wait(session_id, receipt.turn_id)

    async def submit(
        self,
        session_id: str,
        text: str = "",
        *,
        request: "Mapping[str, object] | BaseModel | None" = None,
        images: Sequence[Image] = (),
        answer_schema: Mapping[str, object] | type | None = None,
        context: Mapping[str, object] | None = None,
        client_tools: "Sequence[Tool]" = (),
        message_id: str = "",
        supersede: bool = False,
        replaces_turn_id: str = "",
        priority: Priority = "normal",
        idempotency_key: str = "",
    ) -> api.SubmitResponse:
        """Queues a turn, and returns a receipt with its `turn_id` once it is stored.

        `request` is a typed request in place of the text, and `answer_schema` the form of the answer: each is
        a dict, or made with pydantic. `images` are bytes or paths. `priority="batch"` yields to other work.
        """
        submission = api.SubmitRequest(
            session_id=session_id,
            message_id=storable(message_id),
            supersede=supersede,
            replaces_turn_id=replaces_turn_id,
            idempotency_key=idempotency_key,
            **request_fields(text, request, images, answer_schema, context, client_tools, priority),
        )
        return await self._call(self._sessions.Submit, submission)

    async def send(self, session_id: str, text: str, *, idempotency_key: str = "") -> Sent:
        """Steers the running turn or, if none is running, submits a new one. Use it for a person's messages.

        A repeat with the same key gives the first receipt, even if the session has moved on since.
        """
        key = idempotency_key or new_idempotency_key()
        session = await self.get_session(session_id)
        if session.turn_status == TurnStatus.RUNNING and (
            sent := await self._try_to_steer(session_id, session.turn_id, text, key)
        ):
            return sent
        try:
            receipt = await self.submit(session_id, text, idempotency_key=key)
        except Refused as refused:
            if refused.reason == RefusalReason.KEY_CONFLICT and (
                sent := await self._repeat_an_earlier_steer(session_id, text, key)
            ):
                return sent
            raise
        return Sent(receipt.turn_id, receipt.input_seq, steered=False, held_turn_id=receipt.held_turn_id)

    async def _try_to_steer(self, session_id: str, turn_id: str, text: str, key: str) -> Sent | None:
        """None if the turn has stopped, or if the key was used for something else."""
        try:
            receipt = await self.steer(session_id, turn_id, text, idempotency_key=key)
        except Refused as refused:
            if refused.reason in (RefusalReason.WRONG_STATUS, RefusalReason.KEY_CONFLICT):
                return None
            raise
        return Sent(turn_id, receipt.input_seq, steered=True)

    async def _repeat_an_earlier_steer(self, session_id: str, text: str, key: str) -> Sent | None:
        """The key is used, so these attempts store nothing. Only the turn that it steered gives a receipt."""
        for event in reversed(await self.events(session_id)):
            accepted = event.inbox_spliced.accepted
            is_alike = accepted.kind == InputKind.STEER and accepted.text == storable(text)
            if is_alike and (sent := await self._try_to_steer(session_id, event.turn_id, text, key)):
                return sent
        return None

    async def steer(
        self, session_id: str, turn_id: str, text: str, *, idempotency_key: str = ""
    ) -> api.SteerResponse:
        """Gives a running turn a message, which the model reads at its next step."""
        request = api.SteerRequest(
            session_id=session_id,
            turn_id=turn_id,
            text=storable(text),
            idempotency_key=idempotency_key,
        )
        return await self._call(self._sessions.Steer, request)

    async def inject(self, session_id: str, text: str, *, idempotency_key: str = "") -> api.InjectResponse:
        """Leaves a note for the model's next step. It starts no turn."""
        request = api.InjectRequest(
            session_id=session_id, text=storable(text), idempotency_key=idempotency_key
        )
        return await self._call(self._sessions.Inject, request)

    async def interrupt(
        self, session_id: str, turn_id: str, *, run_id: str = "", reason: str = "", idempotency_key: str = ""
    ) -> None:
        """Stops a turn, so that it can be resumed or cancelled."""
        request = api.InterruptRequest(
            session_id=session_id,
            turn_id=turn_id,
            run_id=run_id,
            reason=storable(reason),
            idempotency_key=idempotency_key,
        )
        await self._call(self._sessions.Interrupt, request)

    async def resume(self, session_id: str, turn_id: str, *, idempotency_key: str = "") -> api.ResumeResponse:
        """Continues an interrupted or failed turn."""
        request = api.ResumeRequest(session_id=session_id, turn_id=turn_id, idempotency_key=idempotency_key)
        return await self._call(self._sessions.Resume, request)

    async def cancel(
        self, session_id: str, turn_id: str, *, reason: str = "", idempotency_key: str = ""
    ) -> None:
        """Ends a turn for good."""
        request = api.CancelRequest(
            session_id=session_id,
            turn_id=turn_id,
            reason=storable(reason),
            idempotency_key=idempotency_key,
        )
        await self._call(self._sessions.Cancel, request)

    async def start(self, session_id: str, *, idempotency_key: str = "") -> list[str]:
        """Runs the turns that are queued under `dispatch = "manual"`, and returns their ids."""
        request = api.StartRequest(session_id=session_id, idempotency_key=idempotency_key)
        return list((await self._call(self._sessions.Start, request)).released_turn_ids)

    async def resume_all(
        self,
        *,
        held: HoldKind = HoldKind.FAILED,
        agent: str = "",
        failure_kinds: Sequence[FailureKind] = (),
        dry_run: bool = False,
        cutoff: str = "",
        idempotency_key: str = "",
    ) -> api.ResumeAllResponse:
        """Resumes each matching turn of your tenant once, and does not wait for them.

        A dry run changes nothing. Pass its `cutoff` to leave out the turns that were held after it.
        """
        request = api.ResumeAllRequest(
            filter=api.HeldTurnFilter(held=held, agent=storable(agent), failure_kinds=failure_kinds),
            dry_run=dry_run,
            cutoff=cutoff,
            idempotency_key=idempotency_key,
        )
        return await self._every_page(self._sessions.ResumeAll, request, api.ResumeAllResponse())

    async def cancel_all(
        self,
        *,
        held: HoldKind = HoldKind.FAILED,
        agent: str = "",
        failure_kinds: Sequence[FailureKind] = (),
        reason: str = "",
        dry_run: bool = False,
        cutoff: str = "",
        idempotency_key: str = "",
    ) -> api.CancelAllResponse:
        """Ends the matching turns for good. They are chosen as for `resume_all`."""
        request = api.CancelAllRequest(
            filter=api.HeldTurnFilter(held=held, agent=storable(agent), failure_kinds=failure_kinds),
            reason=storable(reason),
            dry_run=dry_run,
            cutoff=cutoff,
            idempotency_key=idempotency_key,
        )
        return await self._every_page(self._sessions.CancelAll, request, api.CancelAllResponse())

    async def _every_page(
        self,
        method: Callable[..., Awaitable[BulkResponse]],
        request: api.ResumeAllRequest | api.CancelAllRequest,
        total: BulkResponse,
    ) -> BulkResponse:
        while True:
            try:
                page = await self._call(method, request)
            except Refused as refused:
                # The pages alone may pass the tenant's request rate.
                if refused.reason != RefusalReason.RATE_LIMITED:
                    raise
                await asyncio.sleep(_RATE_LIMIT_PAUSE_SECONDS)
                continue
            total.MergeFrom(page)
            if not page.next_page_token:
                total.ClearField("next_page_token")
                return total
            request.page_token = page.next_page_token

    async def get_turn(self, session_id: str, turn_id: str) -> api.Turn:
        """The turn as it stands, with its `status`, `answer`, `failure` and `usage`."""
        request = api.GetTurnRequest(session_id=session_id, turn_id=turn_id)
        return (await self._call(self._sessions.GetTurn, request)).turn

    async def wait(
        self, session_id: str, turn_id: str, *, timeout: float | None = None, until_final: bool = False
    ) -> api.Turn:
        """Waits until the turn ends, is held, is behind a held one, or the time is up. Check its `status`."""
        ends_at = None if timeout is None else time.monotonic() + timeout
        request = api.AwaitRequest(session_id=session_id, turn_id=turn_id, until_final=until_final)
        connection = self._connection
        if not connection.has_answered:
            await self._reach(session_id)
        while True:
            if ends_at is not None:
                left_ms = min((ends_at - time.monotonic()) * 1000, _LONGEST_WAIT_MS)
                request.timeout_ms = max(1, math.ceil(left_ms))
            try:
                return (await connection.call_once(self._sessions.Await, request)).turn
            except Refused as refused:
                await connection.pause_or_raise(refused)
            await self._reach(session_id)

    async def _reach(self, session_id: str) -> None:
        """A long call is silent while all is well, so a short one tells when an outage is over."""
        await self.get_session(session_id)

    # Approvals and external results

    async def pending(self, session_id: str) -> list[api.PendingAction]:
        """What the turn and its subagents wait for: each `kind` is APPROVAL, EXTERNAL or RECONCILE."""
        return list(
            (
                await self._call(self._sessions.ListPending, api.ListPendingRequest(session_id=session_id))
            ).actions
        )

    async def respond(
        self,
        session_id: str,
        request_id: str,
        *,
        approved: bool | None = None,
        arguments: Mapping[str, object] | None = None,
        on_behalf_of: str = "",
        result: object = None,
        reason: str = "",
        is_error: bool = False,
        idempotency_key: str = "",
    ) -> api.RespondResponse:
        """Answers a pending action: `approved` for an approval, or a `result` for an external tool.

        The model reads the `reason` of a denial. A result is text, or any JSON value but `None`.
        With an approval, `arguments` replace all of the model's. `on_behalf_of` names the person who decided,
        for the log.
        """
        if approved not in (None, True, False):
            raise invalid(f"approved is {approved!r}", "give True or False")
        if approved is not None and result is not None:
            raise invalid("the answer is of two kinds", "give either approved or result, not both")
        request = api.RespondRequest(
            session_id=session_id,
            request_id=request_id,
            reason=storable(reason),
            is_error=is_error,
            arguments=json_object(arguments, "argument list", 'a dict such as {"cents": 500}'),
            on_behalf_of=checked_approver(on_behalf_of),
            idempotency_key=idempotency_key,
        )
        if approved is not None:
            request.approved = approved
        elif result is not None:
            request.result = result_text(result)
        return await self._call(self._sessions.Respond, request)

    async def reconcile(
        self,
        session_id: str,
        request_id: str,
        *,
        reason: str,
        result: object = None,
        run_again: bool = False,
        is_error: bool = False,
        on_behalf_of: str = "",
        idempotency_key: str = "",
    ) -> api.ReconcileResponse:
        """Settles a call that a crash cut off: give its `result`, or `run_again` if it took no effect."""
        if run_again and result is not None:
            raise invalid("the call has two outcomes", "give either result or run_again, not both")
        request = api.ReconcileRequest(
            session_id=session_id,
            request_id=request_id,
            reason=storable(reason),
            is_error=is_error,
            on_behalf_of=checked_approver(on_behalf_of),
            idempotency_key=idempotency_key,
        )
        if run_again:
            request.run_again = True
        elif result is not None:
            request.result = result_text(result)
        return await self._call(self._sessions.Reconcile, request)

    # Sessions

    async def create_session(
        self,
        agent: str = "",
        *,
        name: str = "",
        user: str | None = None,
        metadata: Mapping[str, object] | None = None,
        idempotency_key: str = "",
    ) -> str:
        """Returns its id. Given a name that is in use, returns the id of that session.

        `user` is your own name for the person whose session it is, and `metadata` a dict of your own. Tools,
        plugins and instructions find both in their context. Neither can change.
        """
        request = api.CreateSessionRequest(
            agent=agent, name=name, idempotency_key=idempotency_key, **owner_fields(user, metadata)
        )
        return (await self._call(self._sessions.CreateSession, request)).session_id

    async def get_session(self, id_or_name: str) -> api.Session:
        """No other method takes a session's name."""
        return (
            await self._call(self._sessions.GetSession, api.GetSessionRequest(session_id=id_or_name))
        ).session

    def list_sessions(
        self,
        *,
        user: str | None = None,
        agent: str = "",
        status: TurnStatus | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        metadata: Mapping[str, object] | None = None,
        text: str = "",
        page_size: int = 0,
    ) -> AsyncGenerator[api.Session, None]:
        """Iterates over the sessions that match, the most recently active first. Subagents' are left out.

        `status` is that of the current or last turn, and `since` and `until` bound the latest activity. The
        session must have each value in `metadata`, and its conversation each word in `text`.
        """
        request = api.ListSessionsRequest(
            agent=storable(agent),
            status=turn_status(status),
            since=timestamp(since, "since"),
            until=timestamp(until, "until"),
            text=storable(text),
            page_size=page_size,
            **owner_fields(user, metadata),
        )
        return self._each(self._sessions.ListSessions, request, "sessions")

    def list_children(self, session_id: str, *, page_size: int = 0) -> AsyncGenerator[api.Session, None]:
        """Iterates over the sessions that this one started, newest first."""
        request = api.ListSessionsRequest(parent_session_id=session_id, page_size=page_size)
        return self._each(self._sessions.ListSessions, request, "sessions")

    def list_waiting(self, *, page_size: int = 0) -> AsyncGenerator[api.Waiting, None]:
        """Iterates over the sessions with a pending action or a held turn, the longest waiting first."""
        return self._each(self._sessions.ListWaiting, api.ListWaitingRequest(page_size=page_size), "waiting")

    async def delete_session(self, session_id: str, *, idempotency_key: str = "") -> None:
        """Deletes a session and all that it holds. Refused while a turn runs."""
        request = api.DeleteSessionRequest(session_id=session_id, idempotency_key=idempotency_key)
        await self._call(self._sessions.DeleteSession, request)

    async def fork_session(
        self, session_id: str, *, turn_id: str = "", step: int = 0, name: str = "", idempotency_key: str = ""
    ) -> str:
        """Returns the id of a copy that ends at that step, by default the last that has finished."""
        request = api.ForkSessionRequest(
            session_id=session_id,
            turn_id=turn_id,
            step=step,
            name=name,
            idempotency_key=idempotency_key,
        )
        return (await self._call(self._sessions.ForkSession, request)).session_id

    async def export_session(self, session_id: str, file: File) -> None:
        """Writes JSONL to a path or a binary file, which is not touched until all has arrived."""

        async def download(request: api.ExportSessionRequest, metadata: Any) -> None:
            spool.seek(0)
            spool.truncate()
            stream = self._sessions.ExportSession(request, metadata=metadata)
            try:
                async for piece in stream:
                    spool.write(piece.text.encode())
            finally:
                stream.cancel()

        # By way of a temporary file, so that the transfer can start again after an outage.
        with tempfile.TemporaryFile() as spool:
            await self._call(download, api.ExportSessionRequest(session_id=session_id))
            await asyncio.to_thread(_copy_out, spool, file)

    async def import_session(
        self, file: File, *, name: str = "", agent: str = "", idempotency_key: str = ""
    ) -> str:
        """Returns the new session's id. `agent` defaults to the export's."""

        async def chunks() -> AsyncIterator[bytes]:
            spool.seek(0)
            while chunk := spool.read(PIECE_BYTES):
                yield chunk

        async def send(first: api.ImportSessionRequest, metadata: Any) -> str:
            call = self._sessions.ImportSession(metadata=metadata)
            reply: api.ImportSessionResponse = await upload(call, pieces(first, chunks()))
            return reply.session_id

        # By way of a temporary file, so that the transfer can start again after an outage.
        with tempfile.TemporaryFile() as spool:
            await asyncio.to_thread(_copy_in, file, spool)
            first = api.ImportSessionRequest(name=name, agent=agent, idempotency_key=idempotency_key)
            return await self._call(send, first)

    # Users and usage

    async def user_token(self, user: str, expires_in: int = 900, *, agents: Sequence[str] = ()) -> str:
        """A credential for a user's browser or phone, which reaches only that user's sessions.

        It lasts `expires_in` seconds. `agents` are those for which it may create sessions: without any,
        only the default agent.
        """
        if not (isinstance(expires_in, int) and 0 < expires_in < 2**32):
            raise invalid(f"expires_in is {expires_in!r}", "give a whole number of seconds, above 0")
        if isinstance(agents, str):
            raise invalid("agents is not a list", "write agents=[...], even for one")
        request = CreateUserTokenRequest(user=checked_user(user), expires_in=expires_in, agents=agents)
        return (await self._call(self._sessions.CreateUserToken, request)).token

    async def delete_user(self, user: str) -> int:
        """Deletes a user's sessions, files, labels and tokens. Returns how many sessions there were."""
        request = api.DeleteUserRequest(user=checked_user(user))
        return (await self._call(self._sessions.DeleteUser, request)).sessions

    async def usage(
        self,
        group_by: Literal["user", "agent", "model", "day"] = "day",
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        user: str | None = None,
        agent: str = "",
    ) -> list[api.UsageRow]:
        """The tokens and cost of model requests. Each row has its group's `key`, `usage` and `requests`."""
        request = api.GetUsageRequest(
            group_by=group_by,
            since=timestamp(since, "since"),
            until=timestamp(until, "until"),
            user="" if user is None else checked_user(user),
            agent=storable(agent),
            page_size=4000,
        )
        return [row async for row in self._each(self._sessions.GetUsage, request, "rows")]

    # The queue

    async def inputs(self, session_id: str) -> list[api.QueuedInput]:
        """The inputs that no model has seen yet, in the order that they wait."""
        request = api.ListInputsRequest(session_id=session_id)
        return [each async for each in self._each(self._sessions.ListInputs, request, "inputs")]

    async def edit_input(
        self, session_id: str, input_seq: int, text: str, *, idempotency_key: str = ""
    ) -> int:
        """Changes a waiting input, which keeps its place. Returns its new seq."""
        request = api.EditInputRequest(
            session_id=session_id,
            input_seq=input_seq,
            text=storable(text),
            idempotency_key=idempotency_key,
        )
        return (await self._call(self._sessions.EditInput, request)).input_seq

    async def remove_input(self, session_id: str, input_seq: int, *, idempotency_key: str = "") -> None:
        """Removes a waiting input. Removing a request cancels its turn."""
        request = api.RemoveInputRequest(
            session_id=session_id, input_seq=input_seq, idempotency_key=idempotency_key
        )
        await self._call(self._sessions.RemoveInput, request)

    async def compact(self, session_id: str, focus: str = "", *, idempotency_key: str = "") -> str:
        """Queues a turn that summarises the history, and returns its id. `focus` says what to keep."""
        request = api.CompactRequest(
            session_id=session_id, focus=storable(focus), idempotency_key=idempotency_key
        )
        return (await self._call(self._sessions.Compact, request)).turn_id

    # Goals and budgets

    async def set_goal(
        self, session_id: str, objective: str, *, max_rounds: int = 0, idempotency_key: str = ""
    ) -> api.Goal:
        """The session then submits turns to itself, 20 at most unless `max_rounds` says otherwise."""
        request = api.SetGoalRequest(
            session_id=session_id,
            objective=storable(objective),
            max_rounds=max_rounds,
            idempotency_key=idempotency_key,
        )
        return (await self._call(self._sessions.SetGoal, request)).goal

    async def clear_goal(self, session_id: str, *, reason: str = "", idempotency_key: str = "") -> None:
        """Ends the session's goal."""
        request = api.ClearGoalRequest(
            session_id=session_id, reason=storable(reason), idempotency_key=idempotency_key
        )
        await self._call(self._sessions.ClearGoal, request)

    async def wait_for_goal(
        self, session_id: str, *, timeout: float | None = None, until_final: bool = False
    ) -> api.Goal:
        """Waits until the goal ends and its last turn stops. A held turn or a timeout leaves it active."""
        session = await self.get_session(session_id)
        if not session.HasField("goal"):
            raise Refused(REFUSAL_REASON_WRONG_STATUS, f"session {session_id} has no goal", "set one first")
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._until_goal_stops(session, until_final)
        return (await self.get_session(session_id)).goal

    async def _until_goal_stops(self, session: api.Session, until_final: bool) -> None:
        while session.goal.status == ev.GOAL_STATUS_ACTIVE:
            if session.turn_status in HELD and not until_final:
                return
            async with aclosing(self.watch(session.session_id, session.last_seq)) as events:
                async for event in events:
                    if event.HasField("goal_end") or event.HasField("turn_hold"):
                        break
            session = await self.get_session(session.session_id)
        if session.turn_id and session.turn_status not in FINAL | {ev.TURN_STATUS_QUEUED}:
            await self.wait(session.session_id, session.turn_id, until_final=until_final)

    async def set_budget(
        self,
        session_id: str,
        *,
        turn: BudgetLimits | None = None,
        session: BudgetLimits | None = None,
        reset: bool = False,
        idempotency_key: str = "",
    ) -> ev.Budget:
        """Sets the limits that it names, and returns all in force. `reset` first restores the agent's.

        `turn` and `session` are dicts with any of `steps`, `tokens`, `cost` and `seconds`.
        """
        try:
            budget = ev.Budget(
                turn=ev.Allowance(**turn) if turn else None,
                session=ev.Allowance(**session) if session else None,
            )
        except (TypeError, ValueError) as error:
            raise invalid(
                f"the limits are not valid ({one_line(error)})",
                'give a dict such as {"steps": 50, "tokens": 200_000, "cost": 1.5, "seconds": 600}',
            ) from None
        request = api.SetBudgetRequest(
            session_id=session_id, budget=budget, reset=reset, idempotency_key=idempotency_key
        )
        return (await self._call(self._sessions.SetBudget, request)).budget

    # Reading

    async def transcript(self, session_id: str) -> list[api.Entry]:
        """The conversation, as a list of entries."""
        return list((await self.snapshot(session_id)).entries)

    async def snapshot(self, session_id: str) -> api.GetSnapshotResponse:
        """The session, its transcript and its pending actions, all as of the event `watermark`."""
        snapshot = await self._call(self._sessions.GetSnapshot, api.GetSnapshotRequest(session_id=session_id))
        while snapshot.next_page_token:
            request = api.GetTranscriptRequest(session_id=session_id, page_token=snapshot.next_page_token)
            page = await self._call(self._sessions.GetTranscript, request)
            snapshot.entries.extend(page.entries)
            snapshot.next_page_token = page.next_page_token
        return snapshot

    async def events(self, session_id: str, after: int = 0) -> list[Event]:
        """The log as it stands, after a seq."""
        events: list[Event] = []
        while True:
            request = api.ReadEventsRequest(
                session_id=session_id, after_seq=events[-1].seq if events else after
            )
            page = await self._call(self._sessions.ReadEvents, request)
            for event in page.events:
                unknown_event(event)
                events.append(event)
            if not page.events or events[-1].seq >= page.last_seq:
                return events

    async def turn_events(self, session_id: str, turn_id: str) -> list[Event]:
        """A turn's events as they stand, with the few others that explain them."""
        request = api.GetTurnEventsRequest(session_id=session_id, turn_id=turn_id)
        events: list[Event] = [
            each async for each in self._each(self._sessions.GetTurnEvents, request, "events")
        ]
        for event in events:
            unknown_event(event)
        return events

    async def watch(self, session_id: str, after: int = 0) -> AsyncGenerator[Event, None]:
        """Iterates over each event after a seq, once and in order, across reconnections, until you stop."""
        connection = self._connection
        if not connection.has_answered:
            await self._reach(session_id)
        while True:
            request = api.WatchRequest(session_id=session_id, after_seq=after)
            stream = self._sessions.Watch(request, metadata=(presented := connection.metadata))
            try:
                async for batch in stream:
                    for event in batch.events:
                        unknown_event(event)
                        after = event.seq
                        yield event
            except grpc.aio.AioRpcError as error:
                # A token that expired under the stream may have a successor.
                if error.code() is not grpc.StatusCode.UNAUTHENTICATED or presented == connection.metadata:
                    await connection.pause_or_raise(from_rpc_error(error, connection.address))
            finally:
                stream.cancel()
            await self._reach(session_id)

    async def follow(
        self, session_id: str, turn_id: str, after: int | None = None
    ) -> AsyncGenerator[Event, None]:
        """Iterates over a turn's events, from its first or after a seq, until `wait` would return."""
        turn = await self.get_turn(session_id, turn_id)
        after = turn.input_seq - 1 if after is None else after
        # A hold in the log may have been lifted since. Only the present one ends the stream.
        last_seq = await self._seq_if_stopped(session_id, turn_id)
        if last_seq is not None and after >= last_seq:
            return
        async with aclosing(self.watch(session_id, after)) as events:
            async for event in events:
                if event.turn_id == turn_id:
                    yield event
                if event.turn_id == turn_id and event.HasField("turn_end"):
                    return
                if last_seq is None and event.HasField("turn_hold"):
                    last_seq = await self._seq_if_stopped(session_id, turn_id)
                if last_seq is not None and event.seq >= last_seq:
                    return

    async def _seq_if_stopped(self, session_id: str, turn_id: str) -> int | None:
        """The end of the log, if the turn is now final, held or behind a held one."""
        # One read, so that the status and the seq are of the same moment.
        session = await self.get_session(session_id)
        current = turn_id == session.turn_id and session.turn_status not in FINAL
        live = current or turn_id in session.queued_turn_ids
        return session.last_seq if not live or session.turn_status in HELD else None

    async def model_request(self, session_id: str, turn_id: str, step: int) -> dict[str, Any]:
        """What the model got in a step, counted from 1, rebuilt from the log."""
        request = api.GetModelRequestRequest(session_id=session_id, turn_id=turn_id, step=step)
        messages: list[object] = []
        while True:
            page = await self._call(self._sessions.GetModelRequest, request)
            document: dict[str, Any] = json.loads(page.request)
            messages += document["messages"]
            if not page.next_page_token:
                return document | {"messages": messages}
            request.page_token = page.next_page_token

    # Agents and webhooks

    async def list_agents(self) -> list[api.AgentSummary]:
        """The server's agents, the default first."""
        return list((await self._call(self._sessions.ListAgents, api.ListAgentsRequest())).agents)

    def serve_tools(
        self, tools: "Sequence[Tool]", *, max_calls: int = 32, name: str = "", grace: float = 20
    ) -> AbstractAsyncContextManager[None]:
        """Runs the calls of these tools in your process, until the `with` block ends. It needs an admin key.

        The server's config lists them in `[tools] remote`. Async tools run on this event loop, and sync ones
        on threads, at most `max_calls` at once. `name` is for the inventory: by default, the host and process
        id. On exit, running calls get `grace` seconds to finish.
        """
        return ToolWorker(self._connection, tools, max_calls, name, grace)

    async def agent_tools(self, agent: str = "") -> inventory_pb2.ListAgentToolsResponse:
        """An agent's `tools`, and the state of the MCP `servers` that some of them come from."""
        stub = InventoryServiceStub(self._connection.channel)
        return await self._call(stub.ListAgentTools, inventory_pb2.ListAgentToolsRequest(agent=agent))

    def list_deliveries(
        self,
        *,
        session_id: str = "",
        status: webhooks_pb2.DeliveryStatus.ValueType = DeliveryStatus.UNSPECIFIED,
        page_size: int = 0,
    ) -> AsyncGenerator[webhooks_pb2.Delivery, None]:
        """Iterates over the deliveries to webhooks, newest first."""
        request = webhooks_pb2.ListDeliveriesRequest(
            session_id=session_id, status=status, page_size=page_size
        )
        return self._each(WebhookServiceStub(self._connection.channel).ListDeliveries, request, "deliveries")

    async def redeliver(self, delivery_id: str) -> webhooks_pb2.Delivery:
        """Sends a delivery again."""
        request = webhooks_pb2.RedeliverRequest(delivery_id=delivery_id)
        return (await self._call(WebhookServiceStub(self._connection.channel).Redeliver, request)).delivery

    async def _each(
        self, method: Callable[..., Awaitable[Any]], request: Any, field: str
    ) -> AsyncGenerator[Any, None]:
        """The items in that field of each page, which is fetched only when it is reached."""
        while True:
            page = await self._call(method, request)
            for item in getattr(page, field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _copy_out(spool: IO[bytes], file: File) -> None:
    spool.seek(0)
    with _opened(file, "wb") as target:
        shutil.copyfileobj(spool, target)
        target.flush()


def _copy_in(file: File, spool: IO[bytes]) -> None:
    with _opened(file, "rb") as source:
        while chunk := source.read(PIECE_BYTES):
            spool.write(chunk)
            check_export_size(spool.tell())


def _opened(file: File, mode: str) -> AbstractContextManager[IO[bytes]]:
    return Path(file).expanduser().open(mode) if isinstance(file, str | os.PathLike) else nullcontext(file)
