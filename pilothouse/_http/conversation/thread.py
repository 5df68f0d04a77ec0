"""A client's thread is a session. This reads it and sends it commands, through the public gRPC API."""

import asyncio
import copy
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from google.protobuf.message import Message

from pilothouse._common.ids import is_session_id
from pilothouse._http.grpc_client import GrpcClient
from pilothouse._http.routes import ACCESS, SESSION
from pilothouse._log.transcript import PartialTranscript
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import WhoAmIRequest, WhoAmIResponse
from pilothouse.v1.events_pb2 import Event

Command = (
    api.SubmitRequest
    | api.InjectRequest
    | api.ResumeRequest
    | api.RespondRequest
    | api.ReconcileRequest
    | api.CancelRequest
)

# These mean that another request, a person or an expiry came first. The next snapshot shows what happened.
_LOST_A_RACE = (
    errors_pb2.REFUSAL_REASON_UNKNOWN_REQUEST,
    errors_pb2.REFUSAL_REASON_WRONG_STATUS,
    errors_pb2.REFUSAL_REASON_KEY_CONFLICT,
)


class Thread:
    def __init__(self, client: GrpcClient, key: str) -> None:
        self.session_id = ""
        # The caller has a user token. It is known once the status has been read.
        self.for_end_user = False
        self._caller: WhoAmIResponse | None = None
        self._client = client
        self._key = key

    async def open(self, thread_id: str, agent: str, *, create: bool) -> bool:
        """False if there is no such thread, and none is to be made."""
        if not thread_id:
            await self._client.check_key(self._key)
            raise invalid("the threadId is empty", "give each conversation one of its own")
        if is_session_id(thread_id) or not create:
            try:
                found = await self.call(api.GetSessionRequest(session_id=thread_id))
            except Refused as refused:
                if create or refused.reason != errors_pb2.REFUSAL_REASON_UNKNOWN_SESSION:
                    raise
                return False
            if agent not in ("", found.session.agent):
                message = f"session {thread_id!r} belongs to the agent {found.session.agent!r}"
                raise Refused(
                    errors_pb2.REFUSAL_REASON_NAME_TAKEN, message, "use that agent, or another name"
                )
            self.session_id = found.session.session_id
        else:
            creation = api.CreateSessionRequest(agent=agent, name=thread_id)
            self.session_id = (await self.call(creation)).session_id
        return True

    def beside(self, session_id: str) -> "Thread":
        """Another session, for the same caller."""
        other = copy.copy(self)
        other.session_id = session_id
        return other

    async def status(self) -> api.GetSnapshotResponse:
        """A snapshot with no entries."""
        snapshot = await self._first_page(latest=1)
        snapshot.ClearField("entries")
        return snapshot

    async def _first_page(self, latest: int = 0) -> api.GetSnapshotResponse:
        """Its actions are only those that hold the turn: a parked call interrupts no run."""
        snapshot: api.GetSnapshotResponse = await self.call(
            api.GetSnapshotRequest(session_id=self.session_id, latest=latest)
        )
        self.for_end_user = bool(snapshot.session.user and (await self.caller()).user)
        if any(action.background for action in snapshot.actions):
            holding = [action for action in snapshot.actions if not action.background]
            snapshot.ClearField("actions")
            snapshot.actions.extend(holding)
        return snapshot

    async def snapshot_of(self, turn_ids: Collection[str]) -> tuple[api.GetSnapshotResponse, set[int]]:
        """A snapshot with the entries of these turns, and the seqs of their events."""
        snapshot = await self.status()
        events: dict[int, Event] = {}
        for turn_id in filter(None, turn_ids):
            async for page in self.pages(api.GetTurnEventsRequest(turn_id=turn_id)):
                events |= {event.seq: event for event in page.events if event.seq <= snapshot.watermark}
        snapshot.entries.extend(await asyncio.to_thread(entries_of, events))
        return snapshot, {seq for seq, event in events.items() if event.turn_id in turn_ids}

    async def find(self, request: api.FindInputsRequest) -> list[api.QueuedInput]:
        return [found async for page in self.pages(request) for found in page.inputs]

    async def snapshot(self) -> api.GetSnapshotResponse:
        """A snapshot with every entry."""
        snapshot = await self._first_page()
        while snapshot.next_page_token:
            rest = api.GetTranscriptRequest(session_id=self.session_id, page_token=snapshot.next_page_token)
            page = await self.call(rest)
            snapshot.entries.extend(page.entries)
            snapshot.next_page_token = page.next_page_token
        return snapshot

    async def agent_of(self, session_id: str) -> str:
        found: api.GetSessionResponse = await self.call(api.GetSessionRequest(session_id=session_id))
        return found.session.agent

    async def send(self, command: Command) -> None:
        command.session_id = self.session_id
        try:
            await self.call(command)
        except Refused as refused:
            if refused.reason not in _LOST_A_RACE:
                raise

    async def events(self, after_seq: int) -> AsyncGenerator[Event, None]:
        """Up to the end of the log as it is now."""
        page = await self.call(api.ReadEventsRequest(session_id=self.session_id, after_seq=after_seq))
        last_seq = page.last_seq
        while page.events:
            for event in page.events:
                yield event
            if event.seq >= last_seq:
                return
            page = await self.call(api.ReadEventsRequest(session_id=self.session_id, after_seq=event.seq))

    async def watch(self, after_seq: int) -> AsyncGenerator[Sequence[Event], None]:
        request = api.WatchRequest(session_id=self.session_id, after_seq=after_seq)
        async with aclosing(
            self._client.stream(SESSION.methods_by_name["Watch"], [request], self._key)
        ) as replies:
            async for reply in replies:
                yield reply.events

    async def caller(self) -> WhoAmIResponse:
        caller: WhoAmIResponse = self._caller or await self._client.call(
            ACCESS.methods_by_name["WhoAmI"], WhoAmIRequest(), self._key
        )
        self._caller = caller
        return caller

    async def pages(
        self, request: api.GetTurnEventsRequest | api.FindInputsRequest | api.ListInputsRequest
    ) -> AsyncIterator[Any]:
        request.session_id = self.session_id
        while True:
            yield (page := await self.call(request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def call(self, request: Message) -> Any:
        """Any unary RPC of SessionService, found by the type of its request."""
        rpc = SESSION.methods_by_name[request.DESCRIPTOR.name.removesuffix("Request")]
        return await self._client.call(rpc, request, self._key)


def entries_of(events: Mapping[int, Event]) -> list[api.Entry]:
    transcript = PartialTranscript()
    for seq in sorted(events):
        transcript.apply(events[seq])
    return transcript.entries
