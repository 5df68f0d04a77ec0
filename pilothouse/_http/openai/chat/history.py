"""Finds the session whose log is the history that a client resends. The messages carry no ids.

A user's message is stored under a hash of itself and all before it. The sessions that may be one conversation
share the start of their names, and each is a branch of it.
"""

import asyncio
import dataclasses
import enum
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pilothouse._common.clock import now_ms
from pilothouse._common.limits import MAX_INPUTS_SOUGHT
from pilothouse._common.text import compact_json
from pilothouse._http.conversation.messages import Message
from pilothouse._http.conversation.stored import logged_id
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.openai.chat.request import Completion, digest
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import WhoAmIResponse
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_UNKNOWN_SESSION

# In a reply, it says that the turn had more to do.
WAITING = "Send another message later to get the outcome."
# After a workflow's question. The answer is logged as a call's result, so only this marks it as one.
ASKING = "[Your next message answers this.]"
METADATA_KEY = "openai_conversation"
_ID_PREFIX = "chat:"
# The latest sessions that are listed, and the likeliest of them that are read.
_PAGE_SIZE, _PAGES, _MOST_READ = 200, 5, 16
_LATEST_ENTRIES = 200
_MOST_SOUGHT = MAX_INPUTS_SOUGHT - 1


class Fit(enum.IntEnum):
    """Of a client's copy of an answer."""

    NONE = 0
    PART = 1
    WHOLE = 2


class History:
    """A request's messages, with the ids under which the user's are stored."""

    def __init__(self, completion: Completion, caller: WhoAmIResponse) -> None:
        given = completion.chat.messages
        self.is_named = bool(completion.conversation)
        # Without either, strangers who say the same things cannot be told apart.
        self.is_attributed = bool(self.is_named or caller.user or completion.user)
        first = next(index for index, each in enumerate(given) if each.role == "user")
        # An application may name the person only in its instructions.
        opening = [each for each in given[: first + 1] if each.role != "system" or not self.is_attributed]
        self.family = digest(
            ["user", caller.user] if caller.user else ["key", caller.name],
            completion.user,
            completion.body.safety_identifier,
            completion.body.model,
            completion.conversation or [_content(each) for each in opening],
        )
        self.messages: list[Message] = []
        chain = self.family
        for each in given:
            if each.role != "system" or not self.is_attributed:
                chain = digest(chain, _content(each))
            self.messages.append(dataclasses.replace(each, id=_ID_PREFIX + chain))
        self.instructions = [each for each in self.messages if each.role == "system"]
        self.said = [each for each in self.messages if each.role != "system"]
        # The messages with which it ends, if they are the results of calls.
        last = max(index for index, each in enumerate(self.said) if each.role != "tool")
        self.results = self.said[last + 1 :]
        self.last_user = next(each for each in reversed(self.said) if each.role == "user")
        # The agent answers only requests, so one stands in for a history that ends in anything else.
        if (end := self.said[-1]).role != "user":
            self.said.append(Message(end.id, "user", ["[Go on from there.]"]))
        self.message = self.said[-1]
        self.calls = {call.id for each in given for call in each.calls if call.id}
        self.follows_results = len(self.said) > 1 and self.said[-2].role == "tool" and not self.results

    @cached_property
    def earlier(self) -> list[int]:
        """Where in `said` the session's last request may be. Any after it never reached the session."""
        found, is_answered = [], False
        for index in reversed(range(len(self.said) - 1)):
            message = self.said[index]
            if message.id != self.message.id:
                found.append(index)
            if message.role == "user" and is_answered and not self.question_before(index):
                break
            is_answered |= message.role != "user"
        # Only one that a request stood in for can be anything but the user's.
        likeliest = sorted(found, key=lambda index: self.said[index].role != "user")[:_MOST_SOUGHT]
        return sorted(likeliest, reverse=True)

    def question_before(self, index: int) -> str:
        before = self.said[index - 1].text.strip() if index else ""
        return before if before.endswith(ASKING) else ""

    def answer_to(self, index: int) -> str:
        texts = (each.text.strip() for each in self.said[index + 1 :] if each.role == "assistant")
        return "\n\n".join(filter(None, texts))


def _content(message: Message) -> list[object]:
    text, images = message.as_request()
    return [message.role, text.strip(), [image.data for image in images], message.call_id]


@dataclass(frozen=True)
class Said:
    """A client's message, as a log has it."""

    seq: int
    turn_id: str
    id: str
    text: str
    idempotency_key: str = ""
    # The ids of the messages before it, if its session began by quoting them.
    quoted: Sequence[str] = ()


class Branch:
    """A session, and where the history stands in it."""

    def __init__(self, history: History, snapshot: api.GetSnapshotResponse) -> None:
        self.session, self.entries = snapshot.session, snapshot.entries
        self.holding = [action for action in snapshot.actions if not action.background]
        self.said = sorted(filter(None, map(_said, self.entries)), key=lambda each: each.seq)
        # The client's last message that the session has, and the client's copy of the answer to it.
        self.anchor: Said | None = None
        self.answer, self.fit = "", Fit.NONE
        self.unseen: Sequence[Message] = ()
        # The anchor was found by its id, and not only by its words.
        self.is_exact = False
        # It went on from the history's last answer, or from a later one, and has it only as a quotation.
        self.quotes = bool(self.said and history.earlier and history.said[-2].id in self.said[0].quoted)
        for index in () if self.quotes else history.earlier:
            if self._anchor_at(history, index):
                break
        self.later = [each for each in self.said if not self.anchor or each.seq > self.anchor.seq]
        # The request's own message, if the session has that too.
        self.own = next((each for each in reversed(self.said) if each.id == history.message.id), None)

    @property
    def rank(self) -> tuple[bool, Fit]:
        return self.is_exact, self.fit

    @property
    def goes_on(self) -> bool:
        """The session has had no message since the history's last answer."""
        return bool(self.anchor and not self.later)

    @property
    def idle_seconds(self) -> float:
        if self.session.turn_status == ev.TURN_STATUS_RUNNING:
            return 0
        return (now_ms() - self.session.update_time.ToMilliseconds()) / 1000

    def times_of(self, own: Said) -> tuple[int, int | None]:
        """When it was first sent, and by when its answer was ready, unless that is still being made."""
        sent = next(each.time for each in self.entries if each.seq == own.seq)
        is_running = self.session.turn_status == ev.TURN_STATUS_RUNNING
        return sent.ToMilliseconds(), None if is_running else self.session.update_time.ToMilliseconds()

    def seen(self, but: str = "") -> set[str]:
        """The ids of the texts that the client's last answer has, but for those of one turn."""
        since = self.anchor.seq if self.anchor else 0
        whole = (each for each in self.entries if each.answer.state == api.ANSWER_STATE_COMPLETE)
        return {
            logged_id(self.session.session_id, each.seq)
            for each in whole
            if each.seq > since and each.turn_id != but and each.answer.text.strip() in self.answer
        }

    def request_of(self, turn_id: str) -> ev.Input:
        of_turn = (each.input.input for each in self.entries if each.turn_id == turn_id)
        return next((sent for sent in of_turn if sent.kind == ev.INPUT_KIND_REQUEST), ev.Input())

    def has_failed(self, turn_id: str) -> bool:
        return (self.session.turn_id, self.session.turn_status) == (turn_id, ev.TURN_STATUS_FAILED)

    def waits_for_client(self, turn_id: str) -> bool:
        """The turn is held only by calls to the tools that its request brought."""
        tools = {tool.name for tool in self.request_of(turn_id).client_tools}
        is_own = [each.kind == api.ACTION_KIND_EXTERNAL and each.tool in tools for each in self.holding]
        return turn_id == self.session.turn_id and bool(is_own) and all(is_own)

    def has_ended(self, turn_id: str) -> bool:
        return any(each.turn_id == turn_id and each.HasField("end") for each in self.entries)

    def _anchor_at(self, history: History, index: int) -> bool:
        message = history.said[index]
        found = [each for each in self.said if each.id == message.id]
        if not found and history.is_named and message.role == "user" and not history.question_before(index):
            # A front end may drop old messages, and add documents to the latest one for just one request.
            text = message.as_request()[0].strip()
            found = [each for each in self.said if text and text in each.text]
        answer = history.answer_to(index) if found else ""
        for said in reversed(found):
            fit = self._fit(said, answer, history.is_named)
            # A call's id is unique, so whoever has one has had some of this turn.
            if not fit and any(
                e.turn_id == said.turn_id and e.call.call.call_id in history.calls for e in self.entries
            ):
                fit = Fit.PART
            if fit > self.fit and (said.id == message.id or answer):
                self.anchor, self.answer, self.fit = said, answer, fit
                self.is_exact = said.id == message.id
                later = range(index + 1, len(history.said) - 1)
                users = [
                    history.said[n]
                    for n in later
                    if history.said[n].role == "user" and not history.question_before(n)
                ]
                self.unseen = [*users, *history.results]
        return self.anchor is not None

    def _fit(self, said: Said, answer: str, is_named: bool) -> Fit:
        own = [each for each in self.entries if each.turn_id == said.turn_id and each.seq > said.seq]
        texts = [text for each in own if (text := each.answer.text.strip())]
        if answer.endswith((f"{WAITING}]", ASKING)):
            return Fit.WHOLE if any(each.HasField("hold") for each in self.entries) else Fit.NONE
        if not texts:
            is_complete = any(each.end.status == ev.TURN_STATUS_COMPLETED for each in own)
            return Fit.WHOLE if is_complete or not answer else Fit.PART
        if f"\n\n{texts[-1]}\n\n" in f"\n\n{answer}\n\n":
            return Fit.WHOLE
        # The client left in mid-answer, or has changed its spacing or added to it.
        whole, tail = _squeezed("".join(texts)), _squeezed(answer.rpartition("\n\n")[2])
        if is_named:
            return Fit.PART if tail in whole or _squeezed(texts[-1]) in _squeezed(answer) else Fit.NONE
        is_start = any(_squeezed(text).startswith(tail) for text in texts)
        return Fit.PART if answer and (is_start or whole.startswith(_squeezed(answer))) else Fit.NONE


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _said(entry: api.Entry) -> Said | None:
    sent = entry.input.input
    if sent.message_id.startswith(_ID_PREFIX) and entry.input.state != api.INPUT_STATE_REPLACED:
        kept = json.loads(sent.client_data or "{}")
        key, quoted = kept.get("idempotency_key", ""), kept.get("quoted")
        return Said(
            entry.seq,
            entry.turn_id,
            sent.message_id,
            sent.text,
            key,
            quoted if isinstance(quoted, list) else (),
        )
    return None


class Family:
    """The sessions that may hold one conversation."""

    def __init__(self, thread: Thread, history: History, agent: str, *, for_end_user: bool) -> None:
        self.prefix = f"chat-{history.family}-"
        self._thread = thread
        self._history = history
        # A user token can neither set metadata nor look for it, but lists only its own sessions.
        metadata = b"" if for_end_user else compact_json({METADATA_KEY: history.family}).encode()
        self._filter = api.ListSessionsRequest(agent=agent, metadata=metadata, page_size=_PAGE_SIZE)

    async def branches(self, *, only_failed: bool) -> AsyncIterator[Branch]:
        """First those whose last words are the history's, and then the most recently active."""
        request = api.ListSessionsRequest(
            status=ev.TURN_STATUS_FAILED if only_failed else ev.TURN_STATUS_UNSPECIFIED
        )
        request.MergeFrom(self._filter)
        sessions: list[api.Session] = []
        for _ in range(_PAGES):
            page: api.ListSessionsResponse = await self._thread.call(request)
            sessions += [each for each in page.sessions if each.name.startswith(self.prefix)]
            request.page_token = page.next_page_token
            if not page.next_page_token or len(sessions) >= _PAGE_SIZE:
                break
        if len(sessions) > _MOST_READ:
            recent = "".join(each.text for each in self._history.said[-3:])
            sessions[1:] = sorted(sessions[1:], key=lambda each: each.preview not in recent)
        for session in sessions[:_MOST_READ]:
            try:
                branch = await self.read(session.session_id)
            except Refused as refused:
                if refused.reason != REFUSAL_REASON_UNKNOWN_SESSION:
                    raise
            else:
                yield branch

    async def read(self, session_id: str) -> Branch:
        history, thread = self._history, self._thread.beside(session_id)
        snapshot = await thread.call(api.GetSnapshotRequest(session_id=session_id, latest=_LATEST_ENTRIES))
        if snapshot.next_page_token:
            ids = [history.said[index].id for index in (*history.earlier, -1)]
            seqs = {each.seq for each in snapshot.entries}
            found = await thread.find(api.FindInputsRequest(message_ids=ids))
            if any(each.input_seq not in seqs for each in found) or (history.is_named and not found):
                snapshot = await thread.snapshot()
        return await asyncio.to_thread(Branch, history, snapshot)
