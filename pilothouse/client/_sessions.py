"""The part of `AsyncClient` that makes, finds, copies and reads sessions."""

import asyncio
import json
import os
import shutil
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    nullcontext,
)
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Literal

import grpc

from pilothouse._common.channels import from_rpc_error
from pilothouse._common.text import storable
from pilothouse._common.uploads import PIECE_BYTES, check_export_size, pieces, upload
from pilothouse._log.events import unknown_event
from pilothouse.client._connection import Connection
from pilothouse.client._encoding import (
    checked_user,
    owner_fields,
    timestamp,
    turn_status,
)
from pilothouse.client._judge import JudgeClient
from pilothouse.errors import invalid
from pilothouse.types import TurnStatus
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import CreateUserTokenRequest
from pilothouse.v1.events_pb2 import Event
from pilothouse.v1.session_pb2_grpc import SessionServiceStub

# A path, or a file that is open in binary mode.
File = str | os.PathLike[str] | IO[bytes]


class SessionsClient(JudgeClient):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._sessions = SessionServiceStub(connection.channel)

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

    async def _reach(self, session_id: str) -> None:
        """A long call is silent while all is well, so a short one tells when an outage is over."""
        await self.get_session(session_id)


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
