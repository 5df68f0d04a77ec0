"""Finds the response that an earlier attempt at a request began, so that a retry repeats no effect.

A request is stored under its Idempotency-Key, or else under a digest of its caller and body. The SDKs send no
key, but they say which attempt it is. Without that, an equal request is a new one.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from pilothouse._common.text import compact_json
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.openai.errors import ApiError
from pilothouse._http.openai.responses.reader import Reader
from pilothouse._http.openai.responses.request import Kept, Params, digest
from pilothouse._http.openai.retries import Retry
from pilothouse._log.events import payload
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import WhoAmIResponse

_PAGE_SIZE, _MOST_READ = 200, 20
# The key in a session's metadata by which a retry finds the session that its first attempt made.
_FIRST_REQUEST = "openai_request"

# Opens the request's response, from its session, its input's seq and the seq after which it begins.
Opener = Callable[[Thread, int, int], Awaitable[Reader]]


class Attempt:
    def __init__(
        self,
        thread: Thread,
        caller: WhoAmIResponse,
        params: Params,
        headers: Mapping[str, str],
        opener: Opener,
    ) -> None:
        key = headers.get("idempotency-key", "")
        self.key = key and "responses:" + digest([caller.name, caller.user, key])
        self.message_id = self.key or "responses:" + digest([caller.name, caller.user, params.digest])
        self._retry = None if key else Retry.of(headers)
        self.may_repeat = bool(key or self._retry)
        # For a new session. A user token can set none, but lists only its own sessions.
        self.metadata = b"" if caller.user else _mark(self.message_id)
        self._thread = thread
        self._for_end_user = bool(caller.user)
        self._params = params
        self._open = opener

    async def in_session(self, session_id: str) -> Reader | None:
        if not self.may_repeat:
            return None
        thread = self._thread.beside(session_id)
        if not (found := await thread.find(api.FindInputsRequest(message_ids=[self.message_id]))):
            return None
        kept = Kept.of(found[-1].input)
        if kept.body != self._params.digest:
            message = "the Idempotency-Key was used for another request"
            raise ApiError(409, message, "use a new key", code="key_conflict")
        reader = await self._open(thread, found[-1].input_seq, kept.after)
        if self.key:
            return reader
        # A client that has gone on from it has had its answer.
        if not await reader.is_latest():
            return None
        # `reader` must stay at the start, for a stream.
        whole = await self._open(thread, found[-1].input_seq, kept.after)
        return reader if await self.may_have_begun(whole, reader.output.request_ms) else None

    async def may_have_begun(self, response: Reader, sent_ms: int) -> bool:
        """Whether an earlier attempt can have been sent at that time, and missed this response."""
        if not self._retry:
            return bool(self.key)
        if self._retry.is_too_late_for(sent_ms):
            return False
        # These are answered at once, and an SDK does not retry a stream that has begun.
        if self._params.background or self._params.stream:
            return self._retry.may_follow(sent_ms, sent_ms)
        return self._retry.may_follow(sent_ms, (await response.caught_up()).output.end_ms)

    async def in_new_session(self) -> tuple[Reader | None, str]:
        """Also a session that an earlier attempt has made and not yet used, since it may be about to."""
        request = api.ListSessionsRequest(agent=self._params.model, metadata=self.metadata)
        sessions = (await self._recent(request))[:_MOST_READ]
        unused = (each.session_id for each in sessions if self.metadata and not each.turn_id)
        return await self._latest(sessions), next(unused, "")

    async def in_branch_of(self, session: api.Session) -> Reader | None:
        """Or in that session itself. A user token's branches are new sessions, and not forks."""
        request = api.ListSessionsRequest(agent=session.agent, user=session.user)
        if isinstance(marks := payload(session.metadata), dict) and _FIRST_REQUEST in marks:
            request.metadata = _mark(marks[_FIRST_REQUEST])
        branches = [
            each
            for each in await self._recent(request)
            if self._for_end_user or each.copied.source_session_id == session.session_id
        ]
        return await self._latest([session, *branches[:_MOST_READ]])

    async def _recent(self, request: api.ListSessionsRequest) -> list[api.Session]:
        """With a key there is no need to look: a session that is made under it again is the same one."""
        if not self._retry:
            return []
        request.since.FromMilliseconds(self._retry.earliest_ms)
        request.page_size = _PAGE_SIZE
        return list((await self._thread.call(request)).sessions)

    async def _latest(self, sessions: Sequence[api.Session]) -> Reader | None:
        found = [reader for each in sessions if (reader := await self.in_session(each.session_id))]
        # A fork has copies of its source's requests, with their times.
        return max(
            found,
            key=lambda each: (each.output.request_ms, -each.session.create_time.ToMicroseconds()),
            default=None,
        )


def _mark(name: object) -> bytes:
    return compact_json({_FIRST_REQUEST: name}).encode()
