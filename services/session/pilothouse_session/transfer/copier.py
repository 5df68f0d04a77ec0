"""Forks, exports and imports. Whatever grows with the log runs on a thread, a page at a time."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from google.protobuf.message import Message

from pilothouse._common.clock import now_ms
from pilothouse._common.identity import current_principal
from pilothouse._common.ids import mint_session_id
from pilothouse._common.limits import MAX_IMPORT_BYTES, MIB, PAGE_BYTES
from pilothouse._log.events import UnreadableLog
from pilothouse._server.database import Database
from pilothouse._server.request_checks import check_fields
from pilothouse._server.user_isolation import check_serves_users
from pilothouse.config import Config
from pilothouse.errors import Refused, invalid
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.errors_pb2 import (
    REFUSAL_REASON_NAME_TAKEN,
    REFUSAL_REASON_WRONG_STATUS,
)
from pilothouse.v1.events_pb2 import Event, EventBatch
from pilothouse_session.core import queries
from pilothouse_session.core.refusals import key_conflict, unknown_agent, unknown_session
from pilothouse_session.store import committer, deletion, reads, writes
from pilothouse_session.store.committer import Commit
from pilothouse_session.store.reader import Reader
from pilothouse_session.store.tables import commit_row
from pilothouse_session.store.writes import Write, write_of
from pilothouse_session.transfer import export_format
from pilothouse_session.transfer.copy_builder import CopyBuilder, FinishedCopy
from pilothouse_session.transfer.importer import ExportReader, Upload, too_large
from pilothouse_session.transfer.restore_detection import RestoreDetector
from pilothouse_session.v1.state_pb2 import State

# For each tenant, since a copy is held in memory until it is stored. Further ones wait.
_COPIES_AT_ONCE = 2
# There every other commit waits while a copy is stored, and must not wait for as long as a lease.
MAX_SQLITE_BYTES = 64 * MIB

CopyRequest = api.ForkSessionRequest | api.ImportSessionRequest


class Copier:
    def __init__(
        self,
        database: Database,
        config: Config,
        reader: Reader,
        *,
        outbox: bool,
        on_commit: Callable[[Commit], None],
        detector: RestoreDetector,
    ) -> None:
        self._database = database
        self._config = config
        self._agents = config.agents
        self._reader = reader
        self._store = CopyStore(database, on_commit, detector, outbox=outbox)
        self._slots: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_COPIES_AT_ONCE)
        )

    @property
    def _max_stored(self) -> int:
        return MAX_IMPORT_BYTES if self._database.is_postgres else MAX_SQLITE_BYTES

    async def fork(self, request: api.ForkSessionRequest) -> str:
        tenant = current_principal().tenant
        _check_names(request)
        if request.step and not request.turn_id:
            raise invalid("steps are counted within a turn", "name the turn too")
        if session_id := await self._store.made_before(tenant, request):
            return await self._store.replay(session_id, request)
        source = await self._reader.state(tenant, request.session_id)
        if request.turn_id:
            await self._reader.turn(source, request.turn_id)
        async with self._slots[tenant]:
            point = ForkPoint(request.turn_id, request.step)
            async for events in self._pages(source, source.seq):
                await asyncio.to_thread(point.scan, events)
            copy = _empty_copy(tenant, source.agent, request.name, source)
            async for events in self._pages(source, point.last_seq):
                await asyncio.to_thread(_add_all, copy, events)
                if copy.size > self._max_stored:
                    fault = f"the log up to that step is over {self._max_stored // MIB} MiB"
                    raise too_large(fault, "fork at an earlier step")
            finished = await asyncio.to_thread(copy.finish, source.session_id, now_ms(), imported=False)
            reply = api.ForkSessionResponse(session_id=finished.state.session_id)
            return await self._store.store(finished, request, reply)

    async def export(self, request: api.ExportSessionRequest) -> AsyncIterator[str]:
        """The log as it stood at the call, whatever is added meanwhile."""
        state = await self._reader.state(current_principal().tenant, request.session_id)
        yield export_format.header_line(state)
        async for events in self._pages(state, state.seq):
            for piece in await asyncio.to_thread(_export_pieces, events):
                yield piece

    async def import_session(self, pieces: AsyncIterator[api.ImportSessionRequest]) -> str:
        tenant = current_principal().tenant
        upload = await Upload.begin(pieces)
        request = upload.first
        _check_names(request)
        earlier_id = await self._store.made_before(tenant, request)
        export = ExportReader(lambda header: self._begin(tenant, request, header))
        async with self._slots[tenant]:
            async for text in upload.texts(MAX_IMPORT_BYTES):
                if not earlier_id:
                    await asyncio.to_thread(export.feed, text)
                if export.size > self._max_stored:
                    fault = f"the log is over {self._max_stored // MIB} MiB, the limit on SQLite"
                    raise too_large(fault, "import it into a deployment on PostgreSQL")
            if earlier_id:
                return await self._store.replay(earlier_id, upload.whole())
            finished = await asyncio.to_thread(export.finish, now_ms())
            reply = api.ImportSessionResponse(session_id=finished.state.session_id)
            return await self._store.store(finished, upload.whole(), reply)

    def _begin(
        self, tenant: str, request: api.ImportSessionRequest, header: export_format.Header
    ) -> CopyBuilder:
        agent = request.agent or header.agent
        if agent not in self._agents:
            raise unknown_agent(agent, self._agents, "import for")
        if header.user:
            check_serves_users(self._config, agent)
        return _empty_copy(tenant, agent, request.name, header)

    async def _pages(self, state: State, last_seq: int) -> AsyncIterator[list[Event]]:
        after = 0
        while after < last_seq:
            events = await reads.events_after(self._database, state.session_id, after)
            if not events:
                raise unknown_session(state.session_id)
            yield [event for event in events if event.seq <= last_seq]
            after = events[-1].seq


def _check_names(request: CopyRequest) -> None:
    check_fields(api.CreateSessionRequest(name=request.name, idempotency_key=request.idempotency_key))


def _empty_copy(tenant: str, agent: str, name: str, source: State | export_format.Header) -> CopyBuilder:
    state = State(session_id=mint_session_id(), tenant=tenant, agent=agent, name=name, created_ms=now_ms())
    state.user, state.metadata = source.user, source.metadata
    return CopyBuilder(state)


def _add_all(copy: CopyBuilder, events: Sequence[Event]) -> None:
    try:
        for event in events:
            copy.add(event)
    except UnreadableLog as error:
        raise _from_a_later_release(error) from None


def _export_pieces(events: Sequence[Event]) -> list[str]:
    try:
        text = "".join(map(export_format.event_line, events))
    except UnreadableLog as error:
        raise _from_a_later_release(error) from None
    # A character takes up to four bytes.
    length = PAGE_BYTES if text.isascii() else PAGE_BYTES // 4
    return [text[start : start + length] for start in range(0, len(text), length)]


def _from_a_later_release(error: UnreadableLog) -> Refused:
    return invalid(*str(error).split("; ", 1))


class ForkPoint:
    """Finds how much of a log a fork takes.

    That is the step's end, and what followed from it before the next step: a compaction, or the turn's end.
    With no turn named, later turns that ended without a step come too, such as one that only compacted.
    """

    def __init__(self, turn_id: str, step: int) -> None:
        self._turn_id = turn_id
        self._step = step
        self._seq = 0
        self._finished_steps = 0
        # The turn of the step at `_seq`, until it ends.
        self._open_turn_id = ""
        self._between_steps = False
        self._running_turn_id = ""

    def scan(self, events: Iterable[Event]) -> None:
        for event in events:
            match event.WhichOneof("body"):
                case "turn_start":
                    self._running_turn_id = event.turn_id
                case "step_start":
                    self._between_steps = False
                case "step_end" if self._turn_id in ("", event.turn_id):
                    self._finished_steps = event.step
                    if self._step in (0, event.step):
                        self._seq, self._open_turn_id, self._between_steps = event.seq, event.turn_id, True
                case "turn_end" if self._between_steps and event.turn_id == self._running_turn_id:
                    if self._open_turn_id or not self._turn_id:
                        self._seq, self._open_turn_id = event.seq, ""
                case _ if self._between_steps and self._open_turn_id:
                    self._seq = event.seq

    @property
    def last_seq(self) -> int:
        if self._seq:
            return self._seq
        whose = f"turn {self._turn_id}" if self._turn_id else "the session"
        if self._finished_steps:
            fault = f"step {self._step} of {whose} has not finished"
            way_out = f"fork at a step from 1 to {self._finished_steps}"
        else:
            fault, way_out = f"{whose} has no finished step", "wait for one, or create a new session"
        raise Refused(REFUSAL_REASON_WRONG_STATUS, fault, way_out)


class CopyStore:
    """Stores a finished copy, once for each idempotency key."""

    def __init__(
        self,
        database: Database,
        on_commit: Callable[[Commit], None],
        detector: RestoreDetector,
        *,
        outbox: bool,
    ) -> None:
        self._detector = detector
        self._database = database
        self._on_commit = on_commit
        self._outbox = outbox

    async def made_before(self, tenant: str, request: CopyRequest) -> str | None:
        """The session that has the request's key. Without one, the name must be free."""
        key, name = request.idempotency_key, request.name
        # The name first: a twin of this request that commits in between is then found by its key.
        named = await self._database.read(reads.find, tenant, "name", name) if name else None
        if key and (state := await self._database.read(reads.find, tenant, "create_key", key)):
            return state.session_id
        if named:
            raise Refused(REFUSAL_REASON_NAME_TAKEN, f"a session is named {name!r}", "choose another name")
        return None

    async def replay(self, session_id: str, request: CopyRequest) -> str:
        key = request.idempotency_key
        _, found = await self._database.read(reads.load, [session_id], [key])
        if (session_id, key) not in found:
            raise key_conflict()
        committer.replay_receipt(found[session_id, key], request)
        return session_id

    async def store(self, copy: FinishedCopy, request: CopyRequest, reply: Message) -> str:
        if user := copy.state.user:
            await deletion.admit_user(self._database, queries.tenant(copy.state), user)
            # The user may have been deleted while their session was read.
            if isinstance(request, api.ForkSessionRequest):
                source = await self._database.read(reads.find, None, "id", request.session_id)
                if source is None:
                    raise unknown_session(request.session_id)
        copy.state.generation = (await self._detector.fence()).generation
        write = _first_write(copy, request, reply)
        # PostgreSQL takes writers side by side, so a long copy holds up no other write.
        run = self._database.read if self._database.is_postgres else self._database.write
        while not await run(writes.commit_copy, write, copy.history, self._outbox):
            if session_id := await self.made_before(queries.tenant(copy.state), request):
                return await self.replay(session_id, request)
        # Listeners, like the stream, get the mark alone. The judge must not learn from what was copied.
        self._on_commit(Commit(copy.before, copy.state, [copy.mark]))
        return write.session_id


def _first_write(copy: FinishedCopy, request: CopyRequest, reply: Message) -> Write:
    state, key = copy.state, request.idempotency_key
    write = write_of(state, version=-1)
    write.commits = [
        commit_row(state.session_id, state.seq, state.seq, EventBatch(events=[copy.mark]).SerializeToString())
    ]
    write.turns = copy.turns
    write.create(state, key)
    write.queue_for_search(state)
    if key:
        receipt = committer.make_receipt(request, reply)
        write.receipts.append((state.session_id, key, receipt.digest, receipt.reply, committer.NEVER_OLD_MS))
    return write
