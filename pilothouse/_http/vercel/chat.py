"""What `useChat` does to a session: send, edit, regenerate, stop, resume, and load the messages."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from typing import Any

from pilothouse._common.limits import MAX_INPUT_BYTES
from pilothouse._common.text import clip
from pilothouse._http.conversation.effects import effects_after
from pilothouse._http.conversation.messages import IMAGE_ONLY, ChatRequest, Message
from pilothouse._http.conversation.run import Run
from pilothouse._http.conversation.stored import AGAIN_NOTE, StoredMessages, logged_id, shown_text
from pilothouse._http.conversation.thread import Thread
from pilothouse._http.conversation.view import is_by_a_person
from pilothouse._http.vercel.answer import Answer
from pilothouse._http.vercel.request import UiRequest
from pilothouse._log.events import FINAL, HELD
from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1.access_pb2 import ROLE_APPROVER

# How far back a resume looks for the user's last message.
_LATEST_ENTRIES = 200


class Chat:
    def __init__(self, thread: Thread) -> None:
        """The thread is open."""
        self._thread = thread

    async def may_approve(self) -> bool:
        return (await self._thread.caller()).role >= ROLE_APPROVER

    async def turn(self, turn_id: str) -> api.Turn:
        request = api.GetTurnRequest(session_id=self._thread.session_id, turn_id=turn_id)
        found: api.GetTurnResponse = await self._thread.call(request)
        return found.turn

    def _run(self, request: ChatRequest) -> Run:
        return Run(self._thread, request, hides_unchecked=True, catches_up=True)

    # Sending

    async def store(self, given: UiRequest, request: ChatRequest) -> Run:
        """Stores what is new in the request, and returns the run that answers it."""
        # Read before the messages, so that it lacks any turn that a racing copy of this request starts.
        session = (await self._thread.status()).session
        last, message = given.messages[-1], request.message
        if (continued := given.continued) and continued.fact("sessionId") == session.session_id:
            return await self._follow(request, await self.turn(continued.fact("turnId")))
        if given.regenerates and last.role == "assistant" and _open_turns(session):
            return await self._follow(_only(request), await self.turn(session.turn_id))
        if continued or last.role != "user" or not message:
            raise invalid(
                "the last message is neither the user's nor an answer that this chat can continue",
                "send a new message; only the answer to a user's message can be regenerated",
            )
        stored = await StoredMessages.look_up(self._thread, [message])
        if not (latest := stored.latest_of([message])):
            await (run := self._run(request)).store()
            return run
        turn, same, again = await self.turn(latest.turn_id), stored.find(message), _again(message)
        if same and latest in (same, stored.find(again)):
            if not (given.regenerates and await self._can_answer_again(session, turn)):
                return await self._follow(_only(request) if given.regenerates else request, turn)
            # No model has read a message whose turn never began.
            message = again if turn.steps or latest != same else message
        message.check_parts()
        for turn_id in reversed(_open_turns(session)):
            later = await self.turn(turn_id)
            if later.input_seq >= latest.input_seq and not later.HasField("trigger"):
                await self._cancel(turn_id, "the user replaced its message")
        await (run := self._run(_only(request, message))).store(replaces=latest.input_seq)
        return run

    async def _follow(self, request: ChatRequest, turn: api.Turn) -> Run:
        await (run := self._run(request)).store(turn_id=turn.turn_id, since=turn.input_seq)
        return run

    async def _can_answer_again(self, session: api.Session, turn: api.Turn) -> bool:
        """A page's button to retry also regenerates, so a turn that can go on is never started afresh."""
        if turn.status not in FINAL and turn.status != ev.TURN_STATUS_INTERRUPTED:
            return False
        # A new turn has the same tools, and a model that is asked not to repeat a call may still do so.
        effects = await effects_after(self._thread, turn.input_seq)
        if any(each.stands and each.turn_id == turn.turn_id for each in effects):
            return False
        if turn.status != ev.TURN_STATUS_COMPLETED:
            return True
        # These have no other answer to give, and would only make their calls again.
        listed: api.ListAgentsResponse = await self._thread.call(api.ListAgentsRequest())
        return not any(a.name == session.agent and (a.decides or a.is_workflow) for a in listed.agents)

    async def stop(self, message_id: str) -> None:
        """Ends the turn of this message, the user's or the answer. With none, it ends the current turn."""
        open_turns = _open_turns((await self._thread.status()).session)
        turn_id = message_id or next(iter(open_turns), "")
        if open_turns and turn_id not in open_turns:
            asked = [Message(message_id, "user")]
            found = (await StoredMessages.look_up(self._thread, asked)).latest_of(asked)
            turn_id = found.turn_id if found else ""
        if turn_id in open_turns:
            await self._cancel(turn_id, "the user stopped it")

    async def _cancel(self, turn_id: str, reason: str) -> None:
        await self._thread.send(api.CancelRequest(turn_id=turn_id, reason=reason))

    # Reading

    async def turns_after(self, cursor: int | None) -> list[str]:
        """Those that have gone on since the cursor, or else since the user's last message, in order."""
        session = (await self._thread.status()).session
        if not session.turn_id:
            return []
        after = await self._last_request_seq(session) - 1 if cursor is None else cursor
        open_turns, ended = _open_turns(session), []
        has_news = cursor is None or session.turn_status not in HELD
        async for event in self._thread.events(after):
            has_news = has_news or event.turn_id in open_turns
            if event.HasField("turn_end") and event.turn_id not in open_turns:
                ended.append(event.turn_id)
        return ended + (open_turns if has_news else [])

    async def _last_request_seq(self, session: api.Session) -> int:
        request = api.GetSnapshotRequest(session_id=session.session_id, latest=_LATEST_ENTRIES)
        latest: api.GetSnapshotResponse = await self._thread.call(request)
        seqs = [entry.seq for entry in latest.entries if _is_message(entry)]
        return max(seqs) if seqs else (await self.turn(session.turn_id)).input_seq

    async def join(self, turn: api.Turn) -> Run:
        """The page has a user's request as a message of its own, but not a timer's."""
        run = self._run(ChatRequest([]))
        await run.join(turn.turn_id, since=turn.input_seq - turn.HasField("trigger"))
        return run

    async def messages(self) -> list[dict[str, Any]]:
        snapshot, may_approve = await self._thread.snapshot(), await self.may_approve()
        session_id, run = self._thread.session_id, self._run(ChatRequest([]))
        requests: dict[str, api.Entry] = {}
        entries = defaultdict[str, list[api.Entry]](list)
        for entry in snapshot.entries:
            is_request = entry.input.input.kind == ev.INPUT_KIND_REQUEST
            if is_request and entry.input.state != api.INPUT_STATE_REPLACED:
                requests[entry.turn_id] = entry
            if not _is_message(entry):
                entries[entry.turn_id].append(entry)
        messages: dict[str, dict[str, Any]] = {}
        for turn_id, asked in sorted(requests.items(), key=lambda each: each[1].seq):
            if _is_message(asked):
                sent = asked.input.input
                name = sent.message_id or logged_id(session_id, asked.seq)
                # An edit or a regeneration drops all that followed the message, as it did in the page.
                while name in messages and next(reversed(messages)) != name:
                    messages.popitem()
                if not (name in messages and sent.text.startswith(AGAIN_NOTE)):
                    messages[name] = _user_message(name, sent)
            turn = api.Turn(session_id=session_id, turn_id=turn_id, input_seq=asked.seq)
            answer = Answer(turn, may_approve=may_approve)
            of_turn = api.GetSnapshotResponse(
                session=snapshot.session, watermark=snapshot.watermark, entries=entries[turn_id]
            )
            if turn_id == snapshot.session.turn_id:
                of_turn.actions.extend(snapshot.actions)
            for change in await run.so_far(turn_id, of_turn):
                list(answer.chunks(change))
            if (message := answer.as_message())["parts"] or _is_message(asked):
                messages[turn_id] = message
            # A long chat must not keep the loop from the runs that share it.
            await asyncio.sleep(0)
        return list(messages.values())


def _open_turns(session: api.Session) -> list[str]:
    current = [session.turn_id] if session.turn_id and session.turn_status not in FINAL else []
    return list(dict.fromkeys([*current, *session.queued_turn_ids]))


def _only(request: ChatRequest, *messages: Message) -> ChatRequest:
    """The page has dropped the messages that followed, and must not get them as turns that it missed."""
    return replace(
        request, messages=[*(each for each in request.messages if each.role == "system"), *messages]
    )


def _again(message: Message) -> Message:
    return Message(message.id, "user", [clip(AGAIN_NOTE + message.as_request()[0], MAX_INPUT_BYTES)])


def _is_message(entry: api.Entry) -> bool:
    return entry.input.input.kind == ev.INPUT_KIND_REQUEST and is_by_a_person(entry.input.input)


def _user_message(name: str, sent: ev.Input) -> dict[str, Any]:
    parts = [
        {"type": "file", "mediaType": image.media_type, "url": f"data:{image.media_type};base64,{image.data}"}
        for image in sent.images
    ]
    if not (parts and sent.text == IMAGE_ONLY):
        parts.append({"type": "text", "text": shown_text(sent)})
    return {"id": name, "role": "user", "parts": parts}
